"""Applying transformers' weight conversions to tensors that are still in their files.

Transformers renames, stacks, splits and permutes tensors as it loads a model. Here its own converters run twice. A run
on the meta device gives the names and shapes of the results, and finds any error before a weight has changed. The real
run happens when a rank reads a result, for one group of tensors at a time. A result that was only stacked or joined
needs no real run: it is a list of places in the files, so each rank reads just its own part.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.errors import FormatError
from shardwise.io.safetensors import has_state_dict_keys
from shardwise.io.stored import StoredTensor
from shardwise.ir.layout.layout import Shape

Weights = dict[str, StoredTensor]


def is_transformers_model(module: object) -> bool:
    """Whether it is a `PreTrainedModel`. This does not import transformers."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def convert_weights(
    model: Any, live: dict[str, Any], stored: Weights, key_mapping: dict[str, str] | None = None
) -> Weights:
    """Return the stored tensors under the names, and with the shapes, that they have in the model.

    `live` is the model's state dict. No values are read.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms: list[Any] = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    converter_for = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix = model.base_model_prefix
    is_converted_already = has_state_dict_keys(stored)

    named: Weights = {}
    groups: dict[str, _ConversionGroup] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, live)
        own_name, _ = loading.rename_source_key(key, [], [], prefix, live)
        if own_name in live and (is_converted_already or name not in live):
            named[own_name] = stored[key]
        elif pattern is None or name not in live:
            named[name] = stored[key]
        else:
            if name not in groups:
                groups[name] = _ConversionGroup(model, converter_for[pattern], name, live[name].dtype)
            groups[name].sources.append((pattern, stored[key]))

    results = _LatestResults()
    for group in groups.values():
        named |= _results_of(group, results)
    return named


@dataclass(eq=False)
class _ConversionGroup:
    """The stored tensors that one converter turns into one or more of the model's."""

    model: Any
    converter: Any
    name: str  # The name of the first result.
    dtype: torch.dtype
    sources: list[tuple[str, StoredTensor]] = field(default_factory=list)  # Each with the pattern that matched it.

    def convert(self, tensor_for: Callable[[StoredTensor, torch.dtype], Tensor]) -> dict[str, Tensor]:
        """Run the converter on the tensors that `tensor_for` makes from the sources, and return its results by name."""
        converter = copy.deepcopy(self.converter)
        for pattern, source in self.sources:
            # Quantised weights keep their dtype, so that they are refused later and not mistaken for plain numbers.
            is_plain_float = source.dtype.is_floating_point and source.dtype.itemsize > 1
            dtype = self.dtype if is_plain_float else source.dtype
            converter.add_tensor(self.name, source.name, pattern, tensor_for(source, dtype))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class _LatestResults:
    """Caches the results of the last group that was converted.

    One is enough, since a model's tensors are read in order and those of a group are next to each other.
    """

    def __init__(self) -> None:
        self._group: _ConversionGroup | None = None
        self._results: dict[str, Tensor] = {}

    def get(self, group: _ConversionGroup, name: str) -> Tensor:
        if group is not self._group:
            self._group, self._results = None, {}  # Free the old results before making new ones.
            self._results = group.convert(_read_whole)
            self._group = group
        return self._results[name]


def _read_whole(stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=dtype, device="cpu")
    stored.read_into(tensor)
    return tensor


class _ConvertedTensor(StoredTensor):
    """The result of a conversion that needs its sources whole. Its `pieces` are the first source's."""

    group: _ConversionGroup
    results: _LatestResults

    def read_box(self, offset: Shape, out: Tensor) -> None:
        box = tuple(slice(start, start + size) for start, size in zip(offset, out.shape, strict=True))
        out.copy_(self.results.get(self.group, self.name)[box])

    def verify(self, tensor: Tensor) -> None:
        """Safetensors files have no checksums, and their sizes were checked when they were opened."""


def _results_of(group: _ConversionGroup, results: _LatestResults) -> Weights:
    """Run the group's converter on the meta device, and return a stored tensor for each of its results."""
    first, tracker = group.sources[0][1], _JoinTracker()
    try:
        with tracker:
            metas = group.convert(tracker.meta_tensor)
    except Exception as error:
        raise FormatError(
            f"transformers cannot make {group.name} from {first.name} and the tensors that belong with it: {error}. "
            "Check the model's config, and that the files are complete."
        ) from error
    found: Weights = {}
    for name, meta in metas.items():
        if meta in tracker.stored:
            found[name] = tracker.stored[meta]
        else:
            tensor = _ConvertedTensor(name, tuple(meta.shape), meta.dtype, first.pieces)
            tensor.group, tensor.results = group, results
            found[name] = tensor
    return found


class _JoinTracker(TorchFunctionMode):
    """Follows meta tensors through `torch.stack` and `torch.cat`, and notes where the results lie in the files."""

    def __init__(self) -> None:
        super().__init__()
        self.stored = WeakIdKeyDictionary()  # For each meta tensor that is followed, its stored tensor.

    def meta_tensor(self, stored: StoredTensor, dtype: torch.dtype) -> Tensor:
        """Make a meta tensor that stands for a stored one, and start to follow it."""
        tensor = torch.empty(stored.shape, dtype=dtype, device="meta")
        self.stored[tensor] = stored
        return tensor

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        parts = []
        if func in (torch.stack, torch.cat) and len(args) == 1:
            parts = [self.stored.get(tensor) for tensor in args[0]]
        if parts and all(part is not None and part.dtype == parts[0].dtype for part in parts):
            dim = (kwargs or {}).get("dim", 0) % result.ndim
            if func is torch.stack:
                parts = [_unsqueezed(part, dim) for part in parts]
            self.stored[result] = _concatenated(parts, dim)
        elif args and isinstance(args[0], Tensor):
            # Any other function might write to its first argument, or return a view through which it is written.
            self.stored.pop(args[0], None)
        return result


def _unsqueezed(tensor: StoredTensor, dim: int) -> StoredTensor:
    """Return the stored tensor with a new dimension of size 1, as `torch.unsqueeze` would."""

    def inserted(numbers: Shape, new: int) -> Shape:
        return (*numbers[:dim], new, *numbers[dim:])

    pieces = [each._replace(offset=inserted(each.offset, 0), shape=inserted(each.shape, 1)) for each in tensor.pieces]
    return tensor._replace(shape=inserted(tensor.shape, 1), pieces=pieces)


def _concatenated(tensors: list[StoredTensor], dim: int) -> StoredTensor:
    """Return one stored tensor that consists of the pieces of all of these, as `torch.cat` would join them."""

    def replaced(numbers: Shape, new: int) -> Shape:
        return (*numbers[:dim], new, *numbers[dim + 1 :])

    pieces, length = [], 0
    for tensor in tensors:
        pieces += [each._replace(offset=replaced(each.offset, each.offset[dim] + length)) for each in tensor.pieces]
        length += tensor.shape[dim]
    return tensors[0]._replace(shape=replaced(tensors[0].shape, length), pieces=pieces)
