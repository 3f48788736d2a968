"""`sw.save` and `sw.load`. A checkpoint is a folder in the format of torch.distributed.checkpoint."""

from shardwise.io.checkpoint.loading import load
from shardwise.io.checkpoint.saving import save, save_async

__all__ = ["load", "save", "save_async"]
