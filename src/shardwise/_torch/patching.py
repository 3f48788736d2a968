"""Replacing functions of torch, for the length of a `with` block or for the rest of the process.

A patch that lasts changes torch for all other code too, so there are few. Each passes on every call that is not ours.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

# Every attribute that is replaced for the rest of the process, and what brings that about.
PROCESS_PATCHES = {
    "BaseProcess.start": "Importing shardwise. DataLoader workers must survive a notice of preemption.",
    "torch.utils.data._utils.signal_handling._set_worker_signal_handlers": "The same, inside such a worker.",
    "torch._C._select_conv_backend": "The first trace. The choice of a kernel must not fix variable sizes.",
    "Module._compiled_call_impl": "The first step that runs as Python, whose calls of modules are compiled.",
    "GradScaler.scale": "Embedding tables that update in backward, and cannot have their gradients scaled.",
    "GradScaler._unscale_grads_": "Sharded embedding tables. All ranks must skip the same steps.",
    "torch.nn.parallel.DistributedDataParallel": "`shardwise run`, which gives that name to our wrapper.",
    "torch.nn.parallel.distributed.DistributedDataParallel": "The same.",
}


def patch_for_process(owner: Any, name: str, value: object) -> None:
    """Replace an attribute of a class or module for good. It must exist, and be listed in `PROCESS_PATCHES`."""
    assert f"{owner.__name__}.{name}" in PROCESS_PATCHES, f"{owner.__name__}.{name} is not in PROCESS_PATCHES"
    getattr(owner, name)
    setattr(owner, name, value)


@contextmanager
def replaced_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a class or module, and put the old one back afterwards.

    It fails if the attribute does not exist, so that a release of torch that renames it cannot go unnoticed.
    """
    getattr(owner, name)
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:  # It was inherited.
            delattr(owner, name)


@contextmanager
def replaced_entries(table: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> Iterator[None]:
    """Set some entries of a dict, and put the old ones back afterwards."""
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries:
            del table[key]
        table.update(before)
