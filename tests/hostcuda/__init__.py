"""Four imitated "cuda" devices, with real values, for the CPU build of torch. Import this before torch.

Autograd has its device threads, mixing devices is an error, and ranks use the device transport, over gloo. There are no
streams, no NCCL and no sparse tensors, and only 16-bit attention is fused. A pass here is no run on a GPU.
"""

import ctypes
import fcntl
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path


def _built():
    """Once for each source and installation of torch."""
    source, root = Path(__file__).with_name("device.cpp"), Path(importlib.util.find_spec("torch").origin).parent
    library = Path(tempfile.gettempdir(), f"shardwise-hostcuda-{zlib.crc32(bytes(root) + source.read_bytes()):x}.so")
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
            subprocess.run(["g++", source, *flags, "-ltorch_cpu", "-lc10", "-o", f"{library}.new"], check=True)
            Path(f"{library}.new").replace(library)
    return library


assert "torch" not in sys.modules, "torch looks for CUDA only once, so import hostcuda first"
os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when torch imports it.
native = ctypes.CDLL(str(_built()))
for _name in ("runtime", "attention", "batch_norm", "other_kernels"):
    importlib.import_module(f"hostcuda.{_name}")
