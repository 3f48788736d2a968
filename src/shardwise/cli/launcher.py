"""`shardwise run`: torchrun, with each rank's script started by `cli/rank.py`."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.distributed import run as torchrun

from shardwise.cli import rank, run_rank
from shardwise.comm.launch import export_variables, launch

# If any of these flags of torchrun is given, the user wants this process to start ranks.
_STARTS_RANKS = ("nnodes", "nproc_per_node", "standalone", "rdzv_endpoint")
_DESCRIPTION = "Start a script as torchrun does, with its DistributedDataParallel sharded and compiled."


def run(arguments: Sequence[str], add_own_flags: Callable[[argparse.ArgumentParser], None]) -> None:
    """Parse torchrun's arguments and ours, and start the ranks.

    If a launcher such as Slurm has started this process as a rank already, and no flag asks for ranks, the script runs
    here.
    """
    parser = torchrun.get_args_parser()
    parser.prog, parser.description, parser.epilog = "shardwise run", _DESCRIPTION, None
    add_own_flags(parser)
    given = parser.parse_args(arguments)
    if given.module and given.no_python:
        parser.error("use either --module or --no-python")
    if not (given.module or given.no_python or os.path.exists(given.training_script)):
        parser.error(f"there is no script {given.training_script}")
    settings = {name: getattr(given, name) for name in ("memory", "backend", "hardware", "reduce_dtype")}
    os.environ[rank.SETTINGS] = json.dumps(settings | {"pins": dict(given.pin)})
    script = [given.training_script, *given.training_script_args]
    if given.module:
        script.insert(0, "-m")

    found = launch()
    starts_ranks = any(getattr(given, name) != parser.get_default(name) for name in _STARTS_RANKS)
    if found is not None and found.rank is not None and not starts_ranks and not given.no_python:
        export_variables(found)
        rank.main(script)
        return
    if given.no_python:  # The first Python that the command starts will import `startup/sitecustomize.py`.
        folders = [str(Path(__file__).with_name("startup"))]
        if os.environ.get("PYTHONPATH"):
            folders.append(os.environ["PYTHONPATH"])
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    else:
        given.module, given.run_path = True, False
        given.training_script, given.training_script_args = run_rank.__name__, script
    sys.argv = ["torchrun", *arguments]
    torchrun.run(given)
