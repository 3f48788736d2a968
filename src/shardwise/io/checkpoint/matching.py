"""Pairing stored tensors with the tensors that they will fill, and checking that they fit. Nothing is filled here.

A "live" tensor is one that an object holds now. Where there is none, or it is on the meta device, a new one is made.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm.job import Job
from shardwise.errors import Error, FormatError
from shardwise.io.checkpoint.composites import flatten_composites
from shardwise.io.checkpoint.objects import (
    OBJECT,
    OPTIM_CLASSES,
    common_tensors,
    has_state,
    kind_of,
    optimizers_of,
    parameter_shapes,
    state_of,
)
from shardwise.io.checkpoint.pickles.names import Refused, name_of
from shardwise.io.checkpoint.pickles.ordinary import replaces_a_method
from shardwise.io.checkpoint.pickles.unpickler import iterable_class_in
from shardwise.io.checkpoint.traits import tensor_for
from shardwise.io.checkpoint.trees import KeyPath, key_of, map_tree, tensors_of
from shardwise.io.stored import StoredTensor
from shardwise.tensor.boxes import is_whole
from shardwise.tensor.regions import RegionTensor, region_of
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.unplanned import default_device, empty_in_placement, unplanned_placement

# A load converts between the dtypes within each of these sets.
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}  # Shorter ones need their scales.
_INTEGERS = {torch.int16, torch.int32, torch.int64}


class Fill(NamedTuple):
    """One tensor to be read from files."""

    target: Tensor
    sources: list[StoredTensor]  # One for each of a tied tensor's keys.
    is_live: bool  # Whether an object holds `target` already.
    replaces: Tensor | None  # The meta tensor that is to become `target`.


class Matcher:
    """Collects the fills of one load. `where` names the checkpoint in error messages."""

    def __init__(self, where: str, job: Job) -> None:
        self._where, self._job = where, job
        self._module_tensors: set[int] = set()  # The ids of the matched modules' parameters and buffers.
        self.fills: dict[int, Fill] = {}  # By the id of the tensor that the object will hold.

    def match(self, name: str, obj: object, saved: Any, content: dict[str, Any], differs_by_rank: bool = False) -> Any:
        """Check that a saved state fits an object, and return the state to give to it once the fills are done.

        `content` is the checkpoint's description of the object. Where `saved` has a tensor in place of a stored one,
        that tensor stays as it is. Modules must be matched before their optimizers.
        """
        live, is_module = state_of(obj), isinstance(obj, torch.nn.Module)
        if content.get("kind", kind_of(obj)) != kind_of(obj) and isinstance(obj, OPTIM_CLASSES):
            raise self._mismatch(f"{name} was saved from {content['kind']}, but this is {kind_of(obj)}")
        if isinstance(live, (dict, list)) and not isinstance(saved, dict if isinstance(live, dict) else list):
            raise self._mismatch(f"{name} was saved as {type(saved).__name__}, but this is {type(obj).__name__}")
        # A module's extra state may have any form, and an optimizer's is made at its first step.
        tensors = {key: tensor for key, tensor in tensors_of(live, name).items() if "._extra_state" not in key}
        parameter_of: dict[str, Tensor] = {}  # By the key of an optimizer's state, its parameter.
        for path, optimizer in optimizers_of(obj).items():
            key = key_of((name, *path))
            own = saved.get(path[0]) if path else saved
            parameter_of |= self._parameters_of_state(key, optimizer, own, content.get("shapes", {}).get(path))
            own.setdefault("state", {})
            for entry, tensor in tensors_of(flatten_composites(optimizer.state_dict()), key).items():
                if entry not in parameter_of or tensor.is_meta:
                    tensors.pop(entry, None)
        if is_module:
            self._require_keys([f"{name}.{key}" for key in live], [f"{name}.{key}" for key in saved])
            saved = OrderedDict((str(key), value) for key, value in saved.items())
            vars(saved).update(getattr(live, "__dict__", {}))  # The modules' versions.
            self._module_tensors.update(map(id, common_tensors(obj)))
        stored = tensors_of(saved, name)
        # The state of a data loader, say, changes its form as it goes. Only its owner can say what suits it.
        is_custom_object = kind_of(obj) == OBJECT and not optimizers_of(obj)
        if is_custom_object or (differs_by_rank and not torch.is_tensor(obj)):
            tensors = {key: t for key, t in tensors.items() if self._must_fill_in_place(t) or _fits(stored.get(key), t)}
        self._require_keys(tensors, tensors.keys() & stored)

        def pair(path: KeyPath, leaf: object) -> Any:
            if not isinstance(leaf, StoredTensor):
                self._require_harmless(obj, path, leaf)
                return leaf
            if (key := key_of(path)) in tensors:
                is_computed = is_module and id(tensors[key]) not in self._module_tensors
                return self._fill(tensors[key], leaf, is_live=not tensors[key].is_meta, is_computed=is_computed)
            new = self._new_state(leaf, parameter_of.get(key))
            if new is None:
                new = tensor_for(leaf, content.get("traits", {}).get(key, {}))
            return self._fill(new, leaf)

        return map_tree(saved, (name,), pair)

    def gradient(self, key: str, parameter: Tensor, stored: StoredTensor | None, differs_by_rank: bool) -> Tensor:
        """Make a gradient that is sharded as the parameter will be after the load. `stored` will fill it, if given."""
        filled = self._after_the_load(parameter)
        if filled.is_meta and id(parameter) not in self._module_tensors:
            raise Error(f"the parameter of {key} is on the meta device. Load the model with it, or before it.")
        dtype = getattr(parameter, "grad_dtype", parameter.dtype)
        if dtype is None:  # The parameter accepts gradients of any dtype.
            dtype = parameter.dtype if stored is None else stored.dtype
        new: Tensor
        if (region := region_of(filled)) is not None:
            new = RegionTensor(filled.new_empty(region.size, dtype=dtype), region)
        elif not is_whole(filled) and not isinstance(filled, ShardedTensor):
            new = torch.empty_like(filled, dtype=dtype)
        else:
            device = default_device() if filled.is_meta else filled.device
            new = empty_in_placement(
                filled, dtype, device, None if differs_by_rank else placement_of(filled), self._job
            )
        return new if stored is None else self._fill(new, stored)

    def _after_the_load(self, parameter: Tensor) -> Tensor:
        """Return the tensor that will hold the parameter's values. It is another if the parameter is on meta."""
        return self.fills[id(parameter)].target if id(parameter) in self.fills else parameter

    def _require_harmless(self, obj: object, path: KeyPath, value: object) -> None:
        """Refuse a value that torch's own `load_state_dict` methods would call."""
        # A scheduler copies its state into its `__dict__`.
        if has_state(obj) and replaces_a_method(type(obj), str(path[-1]), value):
            raise self._mismatch(f"{key_of(path)} would replace a method of {path[0]}")
        # An optimizer copies an iterable by calling its class.
        if isinstance(obj, torch.optim.Optimizer) and path[1] == "state" and (cls := iterable_class_in(value)):
            refusal = Refused(name_of(cls), "the optimizer would call")
            raise FormatError(f"{key_of(path)} in {self._where} is not loaded: {refusal}.")

    def _must_fill_in_place(self, tensor: Tensor) -> bool:
        """Whether the tensor must be filled in place, since it is sharded, a parameter, or held by a module."""
        return not is_whole(tensor) or isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._module_tensors

    def _fill(self, tensor: Tensor, stored: StoredTensor, is_live: bool = False, is_computed: bool = False) -> Tensor:
        """Check that `stored` fits the tensor, note the fill, and return the tensor that the object's state should
        have.

        `is_computed` means that a module's `state_dict` made the tensor, and the module does not hold it. Then only the
        module's `load_state_dict` knows where the values go.
        """
        if torch.nn.parameter.is_lazy(tensor):
            raise Error(f"{stored.name} belongs to a lazy module and has no shape yet. Call the model once first.")
        if (shape := tuple(tensor.shape)) != stored.shape:
            raise self._mismatch(f"{stored.name} was saved with shape {list(stored.shape)}, but has {list(shape)} here")
        if not _fits(stored, tensor):
            raise self._mismatch(f"{stored.name} was saved as {stored.dtype}, but is {tensor.dtype} here")
        if tensor.is_meta and not is_whole(tensor):
            raise Error(f"{stored.name} is split, but on the meta device. Call to_empty on its module first.")
        if id(tensor) not in self.fills:
            target = tensor
            if tensor.is_meta:
                placement = unplanned_placement(shape, self._job.size)
                target = empty_in_placement(tensor, tensor.dtype, default_device(), placement, self._job)
            if is_computed:
                tensor = target
            self.fills[id(tensor)] = Fill(target, [], is_live, tensor if tensor.is_meta else None)
        self.fills[id(tensor)].sources.append(stored)
        return tensor

    def _new_state(self, stored: StoredTensor, parameter: Tensor | None) -> Tensor | None:
        """Make a tensor for an optimizer's state that is sharded like its parameter, or None if their shapes differ.

        This way no rank holds all of an optimizer's state.
        """
        region = region_of(parameter)
        if parameter is not None and region is not None and stored.shape:
            part = region.leading(len(stored.shape))
            if part.shape == stored.shape:
                return RegionTensor(parameter.new_empty(part.size, dtype=stored.dtype), part)
        if parameter is None or tuple(parameter.shape) != stored.shape or not stored.shape:  # It may be a step count.
            return None
        if not is_whole(parameter) and not isinstance(parameter, ShardedTensor):
            return torch.empty_like(parameter, dtype=stored.dtype)
        placement = placement_of(parameter) or unplanned_placement(stored.shape, self._job.size)
        device = default_device() if parameter.is_meta else parameter.device
        return empty_in_placement(parameter, stored.dtype, device, placement, self._job)

    def _parameters_of_state(self, name: str, optimizer: Any, saved: Any, saved_shapes: Any) -> dict[str, Tensor]:
        """Check that a saved optimizer has the same parameters as this one.

        Returns, by the key of each tensor in the saved state, its parameter as it will be after the load.
        """
        groups = saved.get("param_groups") if isinstance(saved, dict) else None
        shapes = parameter_shapes(optimizer)
        if not isinstance(groups, list) or not _is_optimizer_state(groups, saved.get("state", {})):
            raise self._mismatch(f"it has no optimizer's state under {name}")
        counts, own_counts = [len(group["params"]) for group in groups], list(map(len, shapes))
        if counts != own_counts:
            raise self._mismatch(f"{name} was saved with {counts} parameters in its groups, but has {own_counts} here")
        for group, (before, now) in enumerate(zip(saved_shapes or shapes, shapes, strict=True)):
            for index, (old, new) in enumerate(zip(before, now, strict=True)):
                if old != new:
                    raise self._mismatch(f"parameter {index} of {name}'s group {group} had shape {old}, but has {new}")
        found: dict[str, Tensor] = {}
        for saved_group, group in zip(groups, optimizer.param_groups, strict=True):
            for index, parameter in zip(saved_group["params"], group["params"], strict=True):
                filled = self._after_the_load(parameter)
                keys = tensors_of(saved.get("state", {}).get(index), f"{name}.state.{index}")
                if keys and filled.is_meta and id(parameter) not in self._module_tensors:
                    raise Error(f"{name}'s parameters are on the meta device. Load the model with it, or before it.")
                found |= dict.fromkeys(keys, filled)
        return found

    def _require_keys(self, live: Iterable[str], saved: Iterable[str]) -> None:
        """Raise `FormatError` unless the live keys and the saved keys are the same."""
        live, saved = dict.fromkeys(live), dict.fromkeys(saved)
        causes = []
        if lacking := [key for key in live if key not in saved]:
            causes.append(f"it lacks {format_keys(lacking)}")
        if surplus := [key for key in saved if key not in live]:
            causes.append(f"nothing here takes its {format_keys(surplus)}")
        if causes:
            raise self._mismatch(", and ".join(causes))

    def _mismatch(self, cause: str) -> FormatError:
        return FormatError(f"{self._where} does not fit: {cause}. Build the objects as they were when it was saved.")


def _is_optimizer_state(groups: list[Any], state: object) -> bool:
    has_parameters = all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    return has_parameters and isinstance(state, dict)


def _fits(stored: StoredTensor | None, tensor: Tensor) -> bool:
    """Whether `stored` can fill the tensor: the shapes are equal, and the dtypes are equal or may be converted."""
    if stored is None or stored.shape != tuple(tensor.shape):
        return False
    dtypes = {tensor.dtype, stored.dtype}
    return len(dtypes) == 1 or dtypes <= _FLOATS or dtypes <= _INTEGERS


def format_keys(keys: list[str]) -> str:
    """Join the first three keys for a message, and say how many more there are."""
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
