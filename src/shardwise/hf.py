"""Sharded training, loading and saving with Hugging Face's transformers, TRL and Accelerate.

Each library is imported only when a name that needs it is used.
"""

from typing import TYPE_CHECKING, Any

from shardwise.integrations.hf.pretrained import from_pretrained
from shardwise.integrations.hf.saving import save_pretrained

if TYPE_CHECKING:
    from shardwise.integrations.hf.accelerator import Accelerator
    from shardwise.integrations.hf.trainer import Trainer, sharded

__all__ = ["Accelerator", "Trainer", "from_pretrained", "save_pretrained", "sharded"]


def __getattr__(name: str) -> Any:
    if name == "Accelerator":
        from shardwise.integrations.hf.accelerator import Accelerator

        return Accelerator
    if name in ("Trainer", "sharded"):
        from shardwise.integrations.hf.trainer import Trainer, sharded

        return Trainer if name == "Trainer" else sharded
    raise AttributeError(f"module 'shardwise.hf' has no attribute {name!r}")
