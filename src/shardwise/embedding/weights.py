"""This rank's shard of one table: its parameter, its initial values, and its entry in a `state_dict`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm.transports.shm import prefer_huge_pages
from shardwise.embedding.plan import Shard, TablePlacement
from shardwise.embedding.table import Table
from shardwise.errors import Error
from shardwise.tensor.dtensors import is_dtensor
from shardwise.tensor.regions import Region, RegionTensor, mark_region, region_of, unwrap_region, wrap_region

_BLOCK_ELEMENTS = 2**18  # The elements that are drawn from one seed.
_HUGE_PAGE_BYTES = 2**22


class TableWeight(nn.Module):
    """The module whose `weight` is this rank's part of one table. That part has no rows if the rank holds nothing.

    The weight is a plain parameter. Unless it is the whole table, it is marked with its *region*, the block of the
    table that it covers, by which checkpoints and `sw.gather` know where it belongs.
    """

    weight: nn.Parameter

    def __init__(self, placed: TablePlacement, rank: int, ranks: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        empty_shard = Shard(rank, range(0), range(placed.shape[1]))
        _, rows, columns = next((shard for shard in placed.shards if shard.rank == rank), empty_shard)
        row_holders = placed.ranks if placed.sharding == "column" and len(placed.ranks) > 1 else ()
        self._region = Region(placed.shape, (rows.start, columns.start), (len(rows), len(columns)), row_holders)
        self._is_whole = ranks == 1 or placed.sharding == "replicate"
        self._summary = f"{placed.shape[0]}, {placed.shape[1]}, sharding={placed.sharding!r}, held={self._region.size}"
        values = torch.empty(self._region.size, device=device, dtype=dtype)
        if values.is_cpu and values.nbytes >= _HUGE_PAGE_BYTES:  # Rows are read at random, so pages miss the TLB.
            prefer_huge_pages(values)
        # This avoids `register_parameter`, or sw.build_sharded would treat it as a parameter that all ranks have alike.
        self._parameters["weight"] = nn.Parameter(values)
        self._mark_region()

    def fill(self, table: Table, seed: int) -> int:
        """Initialise this rank's part, and return the seed for the next table.

        Each block of rows is drawn whole, from a seed of its own, so the values do not depend on the placement.
        """
        (first_row, first_column), (rows, columns) = self._region.offset, self._region.size
        block_rows = max(_BLOCK_ELEMENTS // table.dim, 1)
        wide = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for start in range(first_row - first_row % block_rows, first_row + rows, block_rows):
                torch.default_generator.manual_seed(seed + start // block_rows)
                block = torch.zeros(min(block_rows, table.rows - start), table.dim, dtype=wide, device="cpu")
                returned = (table.init or nn.init.normal_)(block)
                if isinstance(returned, Tensor):
                    block.copy_(returned)  # This has an effect only if `init` made a new tensor.
                own = block[max(first_row - start, 0) : first_row + rows - start, first_column : first_column + columns]
                self.weight.narrow(0, max(start - first_row, 0), len(own)).copy_(own)
        return seed + -(-table.rows // block_rows)

    def _mark_region(self) -> None:
        """Mark the parameter with its region. Call this after anything that may have replaced the parameter."""
        if not self._is_whole:
            mark_region(self.weight, self._region)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TableWeight":
        super()._apply(fn, recurse)
        self._mark_region()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_region()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_whole:
            raise RegionTensor.refusal("Saving or pickling the module")
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableWeight":
        """Copy the module. Unlike a pickle, a copy stays on this rank, so it may hold only a part of the table."""
        duplicate = memo[id(self)] = TableWeight.__new__(TableWeight)
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and is_dtensor(value):
            raise Error(
                "an embedding table is sharded already, and cannot become a DTensor. Give fully_shard only the dense "
                "submodules, or name the tables in its ignored_params."
            )
        if name == "weight" and (shape := getattr(value, "shape", None)) != self._region.size:
            raise ValueError(
                f"this rank holds {list(self._region.size)} of the table, not {shape}. To set a table's values, "
                "pass whole tensors to load_state_dict."
            )
        super().__setattr__(name, value)
        if name == "weight":
            self._mark_region()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = (
            self.weight if keep_vars and self._is_whole else wrap_region(self.weight).detach()
        )

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *reports: Any) -> None:
        """Load either a whole table, or what `state_dict` returned on this rank."""
        key, errors = prefix + "weight", reports[-1]
        value = unwrap_region(state.get(key))
        if isinstance(value, Tensor):
            region = region_of(value)
            if region is not None and region != self._region:
                errors.append(f"{key} is a part from another placement. Use sw.gather, or sw.save and sw.load.")
                return
            if region is None and value.shape != self._region.shape:
                errors.append(f"{key} has shape {list(value.shape)}, but the table {list(self._region.shape)}.")
                return
            if region is None and not self._is_whole:
                value = self._region.cut(value.detach())
                if metadata.get("assign_to_params_buffers"):
                    value = value.clone()  # A view would keep the whole table alive.
            state = {**state, key: value}
        super()._load_from_state_dict(state, prefix, metadata, *reports)

    def extra_repr(self) -> str:
        return self._summary
