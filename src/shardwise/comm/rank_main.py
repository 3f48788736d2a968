"""The main loop of a process that `spawn` started."""

import os
import pickle
from multiprocessing.connection import Connection

import torch.distributed as dist

from shardwise.comm.devices import device
from shardwise.comm.job import current_job, destroy_at_exit, leave_job
from shardwise.comm.launch import init_process_group
from shardwise.comm.pickling import dumps
from shardwise.comm.remote_error import RemoteError
from shardwise.errors import RankError


def serve(caller: Connection) -> None:
    """Join the job, then run each task from the caller and send back its pickled result, until the last or an error."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.set_inheritable(caller.fileno(), False)
    try:
        task, last = caller.recv()
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        device()
        init_process_group(store, rank, size, is_local=True)
        destroy_at_exit()
        job = current_job()  # Join at once, so that the others notice if this rank dies before its first collective.
        while True:
            with job.busy():  # Unpickling imports the function's modules, which may be slow but is not a stall.
                fn, args = pickle.loads(task)
            result = dumps(fn(*args))
            if last:
                leave_job()
                caller.send(result)
                return
            caller.send(result)
            task, last = caller.recv()
    except BaseException as error:
        report = error
        if not isinstance(error, Exception):  # Raised as it is, SystemExit would silently end the caller.
            report = RankError(f"rank {rank} ended with {error!r} before it returned")
            report.__cause__ = error
        caller.send(RemoteError(report, rank))
        leave_job(error)
