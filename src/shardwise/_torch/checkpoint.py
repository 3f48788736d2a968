"""Private names of torch.distributed.checkpoint, which is slow to import."""

from typing import Any

from torch.distributed.checkpoint.filesystem import _StorageInfo


def storage_info(file: str, offset: int, length: int) -> Any:
    """How `.metadata` says where a record lies. It has `relative_path`, `offset` and `length`."""
    return _StorageInfo(file, offset, length)
