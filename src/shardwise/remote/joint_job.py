"""Lets a worker run a task with all the others, as one job. At other times, each worker is a job of one rank."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.comm.job import Job, current_job, leave_job, override_job
from shardwise.comm.remote_error import RemoteError
from shardwise.errors import RankError
from shardwise.remote.failures import InheritedError, root_cause
from shardwise.remote.mailbox import WorkerMailbox

_NEEDS_ALL_WORKERS = "this needs all workers. Use cluster.submit, or call backward() on the whole of its result."


class JointJob:
    """The job of all workers, which is suspended between the tasks that they run together."""

    def __init__(self, mailbox: WorkerMailbox) -> None:
        self._mailbox = mailbox
        self._job, self._alone = current_job(), Job(alone=True)
        # For each task, the workers that have reached it: whether each one's job is healthy, and any error it has.
        self._ready: dict[int, dict[int, tuple[bool, RemoteError | None]]] = {}
        self._last_met = -1
        mailbox.handlers["ready"] = self._on_ready
        self._is_healthy = True  # Whether the job's collectives still pair up.
        self._suspend()

    def meet(self, number: int, error: RemoteError | None) -> None:
        """Wait until all workers have reached task `number`, so that one that is still busy is not taken for a stall.

        `error` says why this worker cannot run the task. If any worker has one, all raise. If an earlier task has
        broken the job, the workers join a new one.
        """
        mailbox = self._mailbox
        for rank in range(mailbox.size):
            mailbox.send(rank, ("ready", number, mailbox.rank, self._is_healthy, error))
        try:
            mailbox.wait_until(lambda: len(self._ready.get(number, ())) == mailbox.size, range(mailbox.size))
        finally:
            with mailbox.lock:
                self._last_met, ready = number, self._ready.pop(number, {})
                mailbox.flush()
        if errors := [error for _, (_, error) in sorted(ready.items()) if error is not None]:
            raise InheritedError(root_cause(errors))
        if not all(is_healthy for is_healthy, _ in ready.values()):
            with self.as_job():
                leave_job(RankError("an earlier call failed"))
                self._job = current_job()

    @contextmanager
    def as_job(self) -> Iterator[None]:
        """Make the job of all workers the current job for this block. An exception in the block ends that job."""
        override_job(None)
        if self._is_healthy:
            self._job.watchdog.failure = None
        try:
            yield
        except BaseException as error:
            leave_job(error)  # Others may be waiting for this worker in a collective.
            raise
        finally:
            self._suspend()

    def _suspend(self) -> None:
        """Make this worker a job of one rank, and mark the joint job as failed until `as_job` resumes it.

        Something may still hold the joint job, as a compiled module's backward does. It must then raise, and not wait
        for workers that are doing other things.
        """
        self._job.finish_background()
        watchdog = self._job.watchdog
        failure = watchdog.failure
        self._is_healthy = failure is None
        watchdog.failure = failure or _NEEDS_ALL_WORKERS
        override_job(self._alone)

    def lose(self, rank: int) -> None:
        """Tell the job that the driver has given up on a worker. Its watchdog would take minutes to do the same."""
        self._job.watchdog.gone.setdefault(rank, "was lost to the cluster")

    def _on_ready(self, number: int, rank: int, is_healthy: bool, error: RemoteError | None) -> None:
        if number > self._last_met:
            self._ready.setdefault(number, {})[rank] = is_healthy, error
