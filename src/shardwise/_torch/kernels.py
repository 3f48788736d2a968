"""Building and loading the C++ kernels that Inductor generates, many in one library.

Inductor would build each kernel alone, and then most of the time goes to reading its headers again.
"""

import ctypes
import functools
import hashlib
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shutil import which
from typing import Any

import torch

from shardwise import cache
from shardwise.folders import temporary_folder

# Without this setting, Inductor compiles a test program for each instruction set that the processor has.
NO_PROBES = {"cpp.vec_isa_ok": True}

_INCLUDE = re.compile(r"^#include .*$", re.M)
_LIBRARIES_BEFORE_PRECOMPILING = 4
_LEAST_SHARE = 40_000  # Characters of kernels that take about as long to compile as the headers do.
# Kernels call Sleef. conda-forge's torch has it in a library of its own, which they reach only through torch's.
_LINK_FLAGS = ["-Wl,--no-as-needed"] if sys.platform == "linux" else []
_BINDINGS = Path(__file__).with_suffix(".h")


def name_of(text: str) -> str:
    """Return the name of the kernel with this C++ text.

    Equal kernels of several graphs share a name, and are built once.
    """
    return f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:24]}"


def toolchain() -> tuple[object, ...]:
    """Return all that a library depends on besides its kernels' text. That includes this very processor."""
    from torch._inductor import config

    rounding = config.cpp.enable_unsafe_math_opt_flag, config.cpp.enable_floating_point_contract_flag
    return _platform(), rounding


@functools.cache
def _platform() -> tuple[object, ...]:
    processor = sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()
    recipe = hashlib.sha256(Path(__file__).read_bytes() + _BINDINGS.read_bytes()).hexdigest()
    return recipe, torch.__version__, processor, sysconfig.get_config_var("EXT_SUFFIX"), platform.libc_ver()


def libraries_for(texts: Iterable[str], share_of_cores: float = 1) -> list[bytes]:
    """Return shared libraries that together hold the kernels with these C++ texts, each under its `name_of`.

    Only kernels that the cache lacks are built. The key is the text itself, so other graphs find a kernel again, and so
    does another release of shardwise.
    """
    libraries: dict[str, bytes | None] = {}  # By their entries' names.
    missing: dict[str, str] = {}
    for name, text in {name_of(text): text for text in texts}.items():
        holder = (cache.read(_index_entry(name)) or b"").decode()
        if holder and holder not in libraries:
            libraries[holder] = cache.read(cache.entry("libraries", holder))
        if libraries.get(holder) is None:
            missing[name] = text
    built = build(missing, share_of_cores) if missing else []
    for library, names in built:
        holder = hashlib.sha256(library).hexdigest()
        libraries[holder] = library
        cache.write(cache.entry("libraries", holder), library)
        for name in names:
            cache.write(_index_entry(name), holder.encode())
    return [library for library in libraries.values() if library is not None]


def _index_entry(name: str) -> Path:
    """Return the cache file that says which library holds the kernel of this name."""
    return cache.entry("index", name, toolchain())


def build(
    kernels: dict[str, str], share_of_cores: float = 1, common: str = "", flags: Sequence[str] = ()
) -> list[tuple[bytes, list[str]]]:
    """Compile kernels, given by name, into as many libraries as are worth compiling in parallel.

    Returns each library's bytes with the names of its kernels. `common` is C++ text that all of them use. With `flags`
    of their own, they cannot use precompiled headers.
    """
    from torch._inductor import config
    from torch._inductor.async_compile import get_compile_threads
    from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    cores = max(round(share_of_cores * get_compile_threads()), 1)
    count = min(cores, len(kernels), 1 + sum(map(len, kernels.values())) // _LEAST_SHARE)
    shares: list[dict[str, str]] = [{} for _ in range(count)]
    for name in sorted(kernels, key=lambda name: -len(kernels[name])):
        min(shares, key=lambda share: sum(map(len, share.values())))[name] = kernels[name]
    with config.patch(NO_PROBES):
        settings: dict[str, Any] = {
            "vec_isa": pick_vec_isa(),
            "include_pytorch": False,
            "device_type": "cpu",
            "shared": True,
        }
    header = _precompiled_header(settings) if shares and not flags else None
    with temporary_folder() as folder:
        builders = []
        for index, share in enumerate(shares):
            (path := Path(folder, f"kernels{index}.cpp")).write_text(_translation_unit(share, common))
            options = CppTorchDeviceOptions(**settings, extra_flags=[*_LINK_FLAGS, *flags])
            options.precompiled_header = header
            builders.append(CppBuilder(path.stem, str(path), options, str(folder)))
        with ThreadPoolExecutor(max(count, 1)) as pool:
            list(pool.map(CppBuilder.build, builders))
        binaries = [Path(builder.get_target_file_path()).read_bytes() for builder in builders]
    return list(zip(binaries, map(list, shares), strict=True))


def _precompiled_header(settings: dict[str, Any]) -> str | None:
    """Return the path of Inductor's precompiled header, or None to go without.

    Making it takes as long as it saves in two builds, so we wait until the cache holds a few libraries. Inductor needs
    the `openssl` program to name it.
    """
    from torch._inductor import codecache, config
    from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions

    built = [path for path in cache.entry("libraries").parent.glob("*") if not path.suffix]
    if len(built) < _LIBRARIES_BEFORE_PRECOMPILING or not config.cpp_cache_precompile_headers or not which("openssl"):
        return None
    command = CppBuilder("o", "i", CppTorchDeviceOptions(**settings)).get_command_line()
    return codecache._precompile_header("torch/csrc/inductor/cpp_prefix.h", command, **settings)


@functools.lru_cache(128)  # Programs and their parts share libraries, and a loaded one is never unloaded.
def load(library: bytes) -> dict[str, Callable[..., None]]:
    """Load a library from its bytes, and return its kernels by name."""
    parent = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # Where users point Inductor if /tmp forbids execution.
    parent = parent if parent and os.access(parent, os.W_OK) else None
    with temporary_folder(parent) as folder:
        (path := Path(folder, "kernels.so")).write_bytes(library)
        kernels_of = ctypes.PyDLL(str(path)).shardwise_kernels
    kernels_of.argtypes, kernels_of.restype = [ctypes.c_void_p], ctypes.py_object
    guards: Any = torch._C._dynamo.guards
    kernels: dict[str, Callable[..., None]] = kernels_of(guards._torchinductor_pyobject_tensor_data_ptr)
    return kernels


def _translation_unit(kernels: dict[str, str], common: str) -> str:
    """Join kernels into one C++ file, each in a namespace of its own.

    Inductor's code for a kernel defines `extern "C" kernel`. If it ever does otherwise, the file does not compile.
    """
    includes = dict.fromkeys(line for code in kernels.values() for line in _INCLUDE.findall(code))
    parts = [*includes, _BINDINGS.read_text(), common]
    for name, code in kernels.items():
        body = _INCLUDE.sub("", code).replace('extern "C"', "static")
        parts.append(f"namespace {name} {{{body}}}")
    methods = "".join(f'method<{name}::kernel>("{name}"),\n' for name in kernels)
    return "\n".join([*parts, f"PyMethodDef shardwise::methods[] = {{\n{methods}{{}}}};"])
