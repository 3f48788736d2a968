"""Running a task on all workers as one job. At all other times, each worker is a job of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.comm.job import Job, current_job, leave_job, stand_in
from shardwise.comm.remote_error import RemoteError
from shardwise.errors import RankError
from shardwise.remote.failures import Inherited, root_cause
from shardwise.remote.mailbox import Mailbox

_NOT_TOGETHER = "this needs all workers. Use cluster.submit, or call backward() on the whole of its result."


class JointJob:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._job, self._alone = current_job(), Job(alone=True)
        self._ready: dict[int, dict[int, tuple[bool, RemoteError | None]]] = {}
        self._last = -1
        mailbox.handlers["ready"] = self._on_ready
        self._is_sound = True  # Whether the job's calls can still be paired.
        self._step_aside()

    def meet(self, number: int, error: RemoteError | None) -> None:
        """Wait for all workers to reach this task, so that a busy one is no stall. Raises if any lacks its inputs."""
        mailbox = self._mailbox
        for rank in range(mailbox.size):
            mailbox.send(rank, ("ready", number, mailbox.rank, self._is_sound, error))
        try:
            mailbox.until(lambda: len(self._ready.get(number, ())) == mailbox.size, range(mailbox.size))
        finally:
            with mailbox.lock:
                self._last, ready = number, self._ready.pop(number, {})
                mailbox.flush()
        if errors := [error for _, (_, error) in sorted(ready.items()) if error is not None]:
            raise Inherited(root_cause(errors))
        if not all(is_sound for is_sound, _ in ready.values()):
            with self.as_job():
                leave_job(RankError("an earlier call failed"))
                self._job = current_job()

    @contextmanager
    def as_job(self) -> Iterator[None]:
        stand_in(None)
        if self._is_sound:
            self._job.watchdog.failure = None
        try:
            yield
        except BaseException as error:
            leave_job(error)  # Others may be waiting for this worker in a collective.
            raise
        finally:
            self._step_aside()

    def _step_aside(self) -> None:
        """Whatever still holds the job, as a compiled module's backward does, must not wait for the others now."""
        self._job.finish_background()
        watchdog = self._job.watchdog
        self._is_sound, watchdog.failure = watchdog.failure is None, watchdog.failure or _NOT_TOGETHER
        stand_in(self._alone)

    def lose(self, rank: int) -> None:
        """The job's own watchdog would take minutes to give up on a frozen rank."""
        self._job.watchdog.gone.setdefault(rank, "was lost to the cluster")

    def _on_ready(self, number: int, rank: int, is_sound: bool, error: RemoteError | None) -> None:
        if number > self._last:
            self._ready.setdefault(number, {})[rank] = is_sound, error
