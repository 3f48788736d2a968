"""AOTInductor as a function from an FX graph to a shared library, and from that library to a callable."""

import tempfile
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwise._torch.inductor import compiling

_SETTINGS: dict[str, Any] = {
    "cpp.dynamic_threads": True,  # The ranks will not have the exporting process's number of threads.
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.embed_kernel_binary": True,
}


class Library(NamedTuple):
    binary: bytes
    calls: bytes  # JSON that describes the operators which the binary calls through the dispatcher.


def generate(module: torch.fx.GraphModule, types: list[Any], borders: Collection[Any], any_length: bool) -> Library:
    """Takes what `inductor.generate` takes."""
    from torch._inductor.compile_fx import compile_fx_aot

    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of its deprecated class.
        binary = Path(folder, "model.so")
        with compiling(types, borders, any_length) as inputs:
            compile_fx_aot(module, [*inputs], config_patches=_SETTINGS | {"aot_inductor.output_path": str(binary)})
        calls = [path.read_bytes() for path in Path(folder).glob("*.wrapper.json")]
        return Library(binary.read_bytes(), calls[0] if calls else b'{"nodes": []}')


def load(library: Library, device: torch.device) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """The callable checks nothing, and holds the GIL. `torch._inductor.aoti_load_package` would run a compiler."""
    runner = getattr(torch._C._aoti, f"AOTIModelContainerRunner{device.type.capitalize()}")
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        binary = Path(folder, "model.so")
        binary.write_bytes(library.binary)
        binary.with_suffix(".json").write_bytes(library.calls)
        where = () if device.type == "cpu" else (str(device),)
        run: Callable[[list[torch.Tensor]], list[torch.Tensor]] = runner(str(binary), 1, *where).run
    return run


def schema_after_name(op: Any) -> str:
    """The operator's arguments and results, as `Library.define` takes them."""
    return "(" + str(op._schema).partition("(")[2]
