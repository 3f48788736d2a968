"""The `shardwise` command: its parser, and the subcommands `plan`, `explain`, `cache` and `worker`.

`run` is in `launcher.py`. In the others, an expected error becomes one message and an exit code, with no traceback.
"""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from shardwise import cache
from shardwise.api import compile
from shardwise.cli import language_model
from shardwise.compiler.options import SEARCH_SECONDS
from shardwise.compiler.search.hardware import Hardware
from shardwise.compiler.search.pins import candidate_meshes, pinned_axes
from shardwise.compiler.search.plan import Plan
from shardwise.errors import Error
from shardwise.ir.layout.mesh import Mesh
from shardwise.measurements import stored_measurements
from shardwise.units import format_bytes, parse_bytes

MAX_RANKS = 2**16
MAX_AXES = 3  # The choices for an operator multiply with each axis.
MAX_MESHES = 40  # Each is a search of its own.

_PIN_HELP = "fix the layout of the tensors whose names match; may be repeated"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or by default with those of the process."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments[:1]) == ["run"]:  # It has torchrun's parser, and its script's errors are the script's own.
        from shardwise.cli import launcher  # Slow to import.

        return launcher.run(arguments[1:], _add_flags_of_run)
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except Error as error:
        sys.exit(f"shardwise: {error}")
    except OSError as error:
        sys.exit(f"shardwise: {error.filename}: {error.strerror}" if error.filename else f"shardwise: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    text = "Run a DDP script sharded, plan a training step, read a saved plan, look after the cache, or be a worker."
    parser = argparse.ArgumentParser(prog="shardwise", description=text)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("run", help="start a DDP script as torchrun does, sharded and compiled")

    text = "predict the best sharding of a language model's AdamW step, without weights or devices"
    plan = commands.add_parser("plan", help=text, description=text)
    plan.set_defaults(run=_plan)
    plan.add_argument("model", metavar="MODEL", help="a Hugging Face name, a folder or a config.json")
    where = plan.add_mutually_exclusive_group(required=True)
    where.add_argument(
        "--ranks",
        dest="mesh",
        metavar="N",
        type=_type(_ranks),
        help="the number of ranks; the planner chooses the mesh",
    )
    where.add_argument("--mesh", type=_type(_mesh), help="a fixed shape, such as 8x8")
    plan.add_argument("--batch", type=_type(_positive), help="sequences in a step, over all ranks (default: 1 a rank)")
    plan.add_argument("--seq", type=_type(_positive), help="tokens in a sequence (default: at most 2048)")
    plan.add_argument("--memory", type=_type(parse_bytes), help="per rank, such as 80GiB (default: the hardware's)")
    plan.add_argument("--hardware", type=_type(Hardware.preset), help="a100 or h100 (default: this machine's CPU)")
    plan.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        default="bfloat16",
        help="the dtype of the weights, gradients and optimizer state",
    )
    plan.add_argument("--pin", type=_type(_pin), action="append", default=[], metavar="GLOB=LAYOUT", help=_PIN_HELP)
    plan.add_argument("--search-seconds", type=_type(_positive), default=SEARCH_SECONDS, metavar="N")
    plan.add_argument("--json", type=_type(_output_path(".json")), metavar="FILE", help="save the plan")

    text = "print a saved plan, or the plans and inputs of a package"
    explain = commands.add_parser("explain", help=text, description=text)
    explain.set_defaults(run=_explain)
    explain.add_argument("file", metavar="FILE")
    for command in (plan, explain):
        command.add_argument("--html", type=_type(_output_path(".html", ".htm")), metavar="FILE", help="write a page")

    text = "print the cache's folder, its size and the stored measurements of this machine"
    cache_command = commands.add_parser("cache", help=text, description=text)
    cache_command.set_defaults(run=_cache)
    cache_command.add_argument(
        "--clear", action="store_true", help="empty it; later runs measure, plan and compile afresh"
    )

    text = "serve a driver that connects with sw.remote.Cluster.connect; torchrun starts one for each rank"
    secret = "The workers and the driver need the same secret, in SHARDWISE_SECRET or in a file."
    worker = commands.add_parser("worker", help=text, description=text, epilog=secret)
    worker.set_defaults(run=_worker)
    worker.add_argument("--host", default="127.0.0.1", help="0.0.0.0 admits other machines (default: loopback)")
    worker.add_argument("--port", type=_type(_port), help="the first worker's; 0 picks a free one (default: 29600)")
    worker.add_argument("--secret-file", type=Path, metavar="FILE")
    return parser


def _plan(options: argparse.Namespace) -> None:
    """Plan a language model's training step on the meta device, and print the plan."""
    _refuse_long_search(options.mesh, dict(options.pin))
    step = compile(
        language_model.train_step,
        options.mesh,
        memory=options.memory,
        pins=dict(options.pin),
        hardware=options.hardware,
        search_seconds=options.search_seconds,
    )
    ranks = options.mesh.size if isinstance(options.mesh, Mesh) else options.mesh
    batch = options.batch or ranks
    dtype = getattr(torch, options.dtype)
    arguments = language_model.step_arguments(options.model, dtype, batch, options.seq)
    _show(step.plan(*arguments), options.json, options.html)


def _refuse_long_search(mesh: Mesh | int, pins: dict[str, str]) -> None:
    """Raise if the mesh has too many axes, or the ranks form too many meshes, to search in reasonable time."""
    axes = mesh.ndim if isinstance(mesh, Mesh) else pinned_axes(pins)
    if axes is not None and axes > MAX_AXES:
        raise Error(f"a mesh of at most {MAX_AXES} axes can be planned, but --mesh or --pin asks for {axes}.")
    if isinstance(mesh, int) and (count := len(candidate_meshes(mesh, axes))) > MAX_MESHES:
        raise Error(f"{mesh} ranks form {count} meshes, and at most {MAX_MESHES} are tried. Choose one with --mesh.")


def _explain(options: argparse.Namespace) -> None:
    """Print a saved plan, or a description of a package."""
    from shardwise.io import package

    if not package.is_package(options.file):
        _show(Plan.load(options.file), options.html)
    elif options.html:
        raise Error(f"{options.file} is a package, and --html takes a saved plan. Save one with .plan(...).save(...).")
    else:
        _print(package.explain_package(options.file))


def _cache(options: argparse.Namespace) -> None:
    """Print what the cache holds, after emptying it if that was asked for."""
    try:
        limit = cache.limit()
    except ValueError as error:
        raise Error(str(error)) from None
    if options.clear:
        cache.clear()
    entries, measurements = cache.entries(), stored_measurements()
    size = format_bytes(sum(entry.size for entry in entries))
    _print(f"Folder: {cache.folder()}")
    _print(f"Size: {size} in {len(entries)} entries, of at most {format_bytes(limit)}")
    _print("Measurements:" if measurements else "Measurements: none")
    for measurement in measurements:
        _print(f"  {measurement.taken}  {measurement.summary}")


def _worker(options: argparse.Namespace) -> None:
    """Serve a remote driver as one worker."""
    from shardwise.remote import keys, serving, wire  # Only this command needs ZeroMQ.

    try:
        secret = None if options.secret_file is None else options.secret_file.expanduser().read_bytes()
        known = keys.Keys(secret)
    except ValueError as error:
        raise Error(str(error)) from None
    os.environ.pop(keys.SECRET_VARIABLE, None)  # Calls and their subprocesses have no use for it.
    port = wire.DEFAULT_PORT if options.port is None else options.port
    serving.serve_at(known, options.host, port, lambda at: print(f"Waiting for a driver at {at}", flush=True))


def _show(plan: Plan, *paths: Path | None) -> None:
    """Print the plan, and save it to each of the paths that is given."""
    _print(str(plan))
    for path in filter(None, paths):
        plan.save(path)
        print(f"Wrote {path}")


def _print(text: str) -> None:
    """Print text with its control characters escaped.

    Names come from the user's files, and must not reach a terminal as commands.
    """
    encoding = sys.stdout.encoding or "utf-8"
    shown = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    print(shown.encode(encoding, "backslashreplace").decode(encoding))


def _type(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Make a `type=` for argparse that keeps the message of a ValueError. argparse would replace it with its own."""

    def read(text: str) -> Any:
        try:
            return convert(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def _positive(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text) or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number from 1 to 999999999")
    return int(text)


def _port(text: str) -> int:
    if not re.fullmatch(r"\d{1,5}", text) or int(text) >= 2**16:
        raise ValueError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _ranks(text: str) -> int:
    if _positive(text) > MAX_RANKS:
        raise ValueError(f"at most {MAX_RANKS} ranks can be planned")
    return int(text)


def _mesh(text: str) -> Mesh:
    mesh = Mesh(*(_positive(size.strip()) for size in re.split("[xX,]", text)))
    _ranks(str(mesh.size))
    return mesh


def _add_flags_of_run(parser: argparse.ArgumentParser) -> None:
    """Add our own flags to torchrun's parser, for `shardwise run`."""
    own = parser.add_argument_group("sharding")
    own.add_argument("--memory", type=_type(parse_bytes), help="the most that a rank may hold, such as 70GiB")
    own.add_argument(
        "--pin", type=_type(_checked_pin), action="append", default=[], metavar="GLOB=LAYOUT", help=_PIN_HELP
    )
    own.add_argument("--backend", choices=["inductor", "eager"], help="eager needs no compiler (default: inductor)")
    own.add_argument(
        "--hardware", type=_type(_checked_preset), help="a100 or h100 (default: measure the job's machines)"
    )
    own.add_argument(
        "--reduce-dtype", choices=["bfloat16", "float16", "float32"], help="the dtype in which gradients are sent"
    )


def _checked_preset(name: str) -> str:
    """Check the name of a hardware preset, and return the name, which is what the ranks are sent."""
    Hardware.preset(name)
    return name


def _checked_pin(text: str) -> tuple[str, str]:
    """Parse a pin and check its layout, so that a mistake is found before any rank starts."""
    pattern, layout = _pin(text)
    pinned_axes({pattern: layout})
    return pattern, layout


def _pin(text: str) -> tuple[str, str]:
    pattern, equals, layout = text.rpartition("=")
    if not equals:
        raise ValueError(f"write {text!r} as GLOB=LAYOUT, such as '*.mlp.*.weight=S0'")
    return pattern.strip(), layout


def _output_path(*suffixes: str) -> Callable[[str], Path]:
    """Make a parser for the path of a file to write, which must have one of these suffixes."""

    def checked(text: str) -> Path:
        path = Path(text).expanduser()
        if path.suffix.lower() not in suffixes:
            raise ValueError(f"{text!r} must end in {suffixes[0]}")
        if not os.access(path.parent, os.W_OK) or path.is_dir():
            raise ValueError(f"{text!r} cannot be written. Name a file in a folder that exists.")
        return path

    return checked
