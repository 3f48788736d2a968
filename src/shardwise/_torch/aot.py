"""AOTInductor, torch's ahead-of-time compiler: from an FX graph to a shared library, and from that to a callable."""

import functools
import itertools
import json
import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwise import cache
from shardwise._torch.inductor import Types, compiling
from shardwise._torch.kernels import toolchain
from shardwise._torch.patching import replaced_attribute
from shardwise._torch.tracing import OpOverload
from shardwise.folders import explaining_folders, temporary_folder
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.sizes import Size

_SETTINGS: dict[str, Any] = {
    "cpp.dynamic_threads": True,  # The ranks will not have the exporting process's number of threads.
    "aot_inductor.embed_kernel_binary": True,
}

_COMMENT = re.compile(r"^\s*//.*$", re.M)  # They name the graph's nodes.

_COLLECTIVES = ("shardwise::start", "shardwise::wait", "shardwise::exchange")

_twins, _twin_numbers = torch.library.Library("shardwise_package", "FRAGMENT"), itertools.count()
_raised = threading.local()

Tensors = list[torch.Tensor]


class Library(NamedTuple):
    """A graph that AOTInductor has compiled. It holds only at sizes that meet its `conditions`."""

    binary: bytes
    calls: bytes  # JSON that describes the operators which the binary calls through the dispatcher.
    conditions: Sequence[Condition] = ()


@explaining_folders()
def generate(
    module: torch.fx.GraphModule,
    types: Types,
    borders: Collection[OpOverload],
    any_length: bool,
    unknowns: Sequence[Size] = (),
) -> Library:
    """Compile a graph to a shared library. `types`, `borders` and `any_length` are as in `inductor.compiling`.

    The library takes only tensors. So it takes each symbolic size in `unknowns` as a last input of shape [0, size].
    """
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_aot

    settings = _SETTINGS | {"aot_inductor.enable_line_tables": False}
    if not hasattr(config.aot_inductor, "enable_line_tables"):  # Before torch 2.12.
        settings = _SETTINGS
    with temporary_folder() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of its deprecated class.
        binary = folder / "model.so"
        types = [*types, *(((0, size), torch.uint8, torch.device("cpu")) for size in unknowns)]
        with compiling(types, borders, any_length) as (inputs, symbols), _reusing_builds(binary):
            compile_fx_aot(module, [*inputs], config_patches=settings | {"aot_inductor.output_path": str(binary)})
        calls = [path.read_bytes() for path in folder.glob("*.wrapper.json")]
        conditions = symbols.conditions(only_for_values=True) if unknowns else []
        return Library(binary.read_bytes(), calls[0] if calls else b'{"nodes": []}', conditions)


@contextmanager
def _reusing_builds(binary: Path) -> Iterator[None]:
    """Have AOTInductor pass its generated C++ to `_build`, which looks in our cache first."""
    from torch._inductor.codecache import AotCodeCompiler

    with replaced_attribute(AotCodeCompiler, "compile", functools.partial(_build, AotCodeCompiler.compile, binary)):
        yield


def _build(
    run_compiler: Callable[..., Any],
    binary: Path,
    graph: Any,
    wrapper: str,
    kernels: str,
    calls: str | None,
    **options: Any,
) -> Any:
    """Make `binary`, or take it from the cache if this C++ was built before, for any graph and by any release."""
    from torch._inductor import config

    if options["device_type"] != "cpu" or graph.constants:  # Then the text is not all that goes into it.
        return run_compiler(graph, wrapper, kernels, calls, **options)
    texts = [_COMMENT.sub("", text) for text in (wrapper, kernels)]
    path = cache.entry("libraries", texts, toolchain(), _SETTINGS, config.aot_inductor.compile_wrapper_opt_level)
    if (saved := cache.read(path)) is None:
        result = run_compiler(graph, wrapper, kernels, calls, **options)
        cache.write(path, binary.read_bytes())
        return result
    binary.write_bytes(saved)
    if calls:
        binary.with_suffix(".wrapper.json").write_text(calls)
    return str(binary)


def called_operators(library: Library) -> set[str]:
    """Return the names of the operators that the library calls through the dispatcher."""
    return {entry["node"]["target"] for entry in json.loads(library.calls)["nodes"]}


def with_specs(library: Library, specs: Mapping[str, str]) -> Library:
    """Return the library with other descriptions of its collectives. `specs` maps each old one to the new.

    Nothing is compiled again, since strings are kept in `calls` and not in the binary.
    """
    calls = json.loads(library.calls)
    for call in (entry["node"] for entry in calls["nodes"]):
        if call["target"].partition(".")[0].removesuffix("_rows") in _COLLECTIVES:
            (spec,) = (given["arg"] for given in call["inputs"] if given["name"] == "spec")
            spec["as_string"] = specs[spec["as_string"]]
    return library._replace(calls=json.dumps(calls).encode())


def load(
    library: Library, device: torch.device, kernel_of: Callable[[OpOverload], Callable[..., Any]]
) -> Callable[[Tensors], Tensors]:
    """Load a library, and return a function from its input tensors to its outputs.

    That function checks nothing, and holds the GIL except while one of our operators waits. `kernel_of` says what to
    call for an operator that is not ATen's. We cannot use torch's `aoti_load_package`, since it imports Inductor and
    runs the C++ compiler to learn about the processor.
    """
    calls = json.loads(library.calls)
    for call in (entry["node"] for entry in calls["nodes"]):
        empty = frozenset(given["name"] for given in call["inputs"] if [] in given["arg"].values())
        if empty or not call["target"].startswith("aten::"):
            op = find_operator(call["target"])
            call["target"] = _twin(op, kernel_of(op), empty)
    runner_class = getattr(torch._C._aoti, f"AOTIModelContainerRunner{device.type.capitalize()}")
    with temporary_folder() as folder:
        binary = folder / "model.so"
        binary.write_bytes(library.binary)
        binary.with_suffix(".json").write_text(json.dumps(calls))
        runner = runner_class(str(binary), 1, *([] if device.type == "cpu" else [str(device)]))

    def run(inputs: Tensors) -> Tensors:
        try:
            outputs: Tensors = runner.run(inputs)
            return outputs
        except RuntimeError:
            if "error" not in vars(_raised):
                raise
        raise vars(_raised).pop("error")

    return run


def find_operator(name: str) -> OpOverload:
    """Return the overload with a name such as `aten::sort.stable`, or raise AttributeError if there is none."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@functools.cache
def _twin(op: OpOverload, kernel: Callable[..., Any], empty: frozenset[str]) -> str:
    """Register an operator that has the schema of `op` and calls `kernel`, and return its name.

    It works around two faults of torch's native runner, which turns any exception into a RuntimeError, and passes None
    for an empty list. `empty` names the arguments that are empty lists.
    """
    places = [place for place, argument in enumerate(op._schema.arguments) if argument.name in empty]

    def run(*args: object, **kwargs: object) -> Any:
        if places:
            args = tuple([] if place in places else value for place, value in enumerate(args))
        if kwargs:
            kwargs |= dict.fromkeys(empty & kwargs.keys(), ())
        try:
            return kernel(*args, **kwargs)
        except BaseException as error:
            _raised.error = error
            raise

    name = _twins.define(f"twin{next(_twin_numbers)}({str(op._schema).partition('(')[2]}")
    _twins.impl(name, run, "CompositeExplicitAutograd")
    return f"{_twins.ns}::{name}"
