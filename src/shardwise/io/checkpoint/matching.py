"""Pairing saved tensors with the live ones that they fill. Nothing is changed here."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm.job import Job
from shardwise.errors import Error, FormatError
from shardwise.io.checkpoint.composites import flattened
from shardwise.io.checkpoint.objects import (
    OBJECT,
    OF_TORCH_OPTIM,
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
from shardwise.tensor.regions import Outline, region_of
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.unplanned import blank, default_device, unplanned_placement

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}  # Shorter ones come with scales.
_INTEGERS = {torch.int16, torch.int32, torch.int64}


class Fill(NamedTuple):
    target: Tensor
    sources: list[StoredTensor]  # One for each of a tied tensor's keys.
    is_live: bool  # Whether an object holds `target` already.
    replaces: Tensor | None  # The meta tensor that is to become `target`.


class Matcher:
    def __init__(self, where: str, job: Job) -> None:
        self._where, self._job = where, job
        self._of_modules: set[int] = set()  # The ids of the matched modules' parameters and buffers.
        self.fills: dict[int, Fill] = {}  # By the id of the tensor that the object will hold.

    def match(
        self, name: str, thing: object, saved: Any, content: dict[str, Any], differs_by_rank: bool = False
    ) -> Any:
        """The state to give to `thing` once the fills are done. Modules must come before their optimizers.

        Where `saved` has a tensor in place of a stored one, that tensor stays as it is.
        """
        live, is_module = state_of(thing), isinstance(thing, torch.nn.Module)
        if content.get("kind", kind_of(thing)) != kind_of(thing) and isinstance(thing, OF_TORCH_OPTIM):
            raise self._mismatch(f"{name} was saved from {content['kind']}, but this is {kind_of(thing)}")
        if isinstance(live, (dict, list)) and not isinstance(saved, dict if isinstance(live, dict) else list):
            raise self._mismatch(f"{name} was saved as {type(saved).__name__}, but this is {type(thing).__name__}")
        # A module's extra state may have any form, and an optimizer's is made at its first step.
        tensors = {key: tensor for key, tensor in tensors_of(live, name).items() if "._extra_state" not in key}
        made_like: dict[str, Tensor] = {}
        for path, optimizer in optimizers_of(thing).items():
            key, own = key_of((name, *path)), saved.get(path[0]) if path else saved
            made_like |= self._parameters_of_state(key, optimizer, own, content.get("shapes", {}).get(path))
            own.setdefault("state", {})
            for entry, tensor in tensors_of(flattened(optimizer.state_dict()), key).items():
                if entry not in made_like or tensor.is_meta:
                    tensors.pop(entry, None)
        if is_module:
            self._require_keys([f"{name}.{key}" for key in live], [f"{name}.{key}" for key in saved])
            saved = OrderedDict((str(key), value) for key, value in saved.items())
            vars(saved).update(getattr(live, "__dict__", {}))  # The modules' versions.
            self._of_modules.update(map(id, common_tensors(thing)))
        stored = tensors_of(saved, name)
        # The state of a data loader, say, changes its form as it goes. Only its owner can say what suits it.
        if (kind_of(thing) == OBJECT and not optimizers_of(thing)) or (differs_by_rank and not torch.is_tensor(thing)):
            tensors = {key: t for key, t in tensors.items() if self._is_fixed(t) or _suits(stored.get(key), t)}
        self._require_keys(tensors, tensors.keys() & stored)

        def paired(path: KeyPath, leaf: object) -> Any:
            if not isinstance(leaf, StoredTensor):
                self._require_harmless(thing, path, leaf)
                return leaf
            if (key := key_of(path)) in tensors:
                is_computed = is_module and id(tensors[key]) not in self._of_modules
                return self._fill(tensors[key], leaf, is_live=not tensors[key].is_meta, is_computed=is_computed)
            new = self._new_state(leaf, made_like.get(key))
            return self._fill(tensor_for(leaf, content.get("traits", {}).get(key, {})) if new is None else new, leaf)

        return map_tree(saved, (name,), paired)

    def gradient(self, key: str, parameter: Tensor, stored: StoredTensor | None, differs_by_rank: bool) -> Tensor:
        """A new tensor that is laid out like the parameter after the load. Without `stored`, nothing will fill it."""
        filled = self.fills[id(parameter)].target if id(parameter) in self.fills else parameter
        if filled.is_meta and id(parameter) not in self._of_modules:
            raise Error(f"the parameter of {key} is on the meta device. Load the model with it, or before it.")
        dtype = getattr(parameter, "grad_dtype", parameter.dtype) or (stored.dtype if stored else parameter.dtype)
        new: Tensor
        if (region := region_of(filled)) is not None:
            new = Outline(filled.new_empty(region.size, dtype=dtype), region)
        elif not is_whole(filled) and not isinstance(filled, ShardedTensor):
            new = torch.empty_like(filled, dtype=dtype)
        else:
            device = default_device() if filled.is_meta else filled.device
            new = blank(filled, dtype, device, None if differs_by_rank else placement_of(filled), self._job)
        return new if stored is None else self._fill(new, stored)

    def _require_harmless(self, thing: object, path: KeyPath, value: object) -> None:
        """Refuse a value that torch's own `load_state_dict` methods would call."""
        # A scheduler copies its state into its `__dict__`.
        if has_state(thing) and replaces_a_method(type(thing), str(path[-1]), value):
            raise self._mismatch(f"{key_of(path)} would replace a method of {path[0]}")
        # An optimizer copies an iterable by calling its class.
        if isinstance(thing, torch.optim.Optimizer) and path[1] == "state" and (cls := iterable_class_in(value)):
            refusal = Refused(name_of(cls), "the optimizer would call")
            raise FormatError(f"{key_of(path)} in {self._where} is not loaded: {refusal}.")

    def _is_fixed(self, tensor: Tensor) -> bool:
        return not is_whole(tensor) or isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._of_modules

    def _fill(self, tensor: Tensor, stored: StoredTensor, is_live: bool = False, is_computed: bool = False) -> Tensor:
        """A module's `state_dict` may compute a tensor. Then only its `load_state_dict` knows where the values go."""
        if torch.nn.parameter.is_lazy(tensor):
            raise Error(f"{stored.name} belongs to a lazy module and has no shape yet. Call the model once first.")
        if (shape := tuple(tensor.shape)) != stored.shape:
            raise self._mismatch(f"{stored.name} was saved with shape {list(stored.shape)}, but has {list(shape)} here")
        if not _suits(stored, tensor):
            raise self._mismatch(f"{stored.name} was saved as {stored.dtype}, but is {tensor.dtype} here")
        if tensor.is_meta and not is_whole(tensor):
            raise Error(f"{stored.name} is split, but on the meta device. Call to_empty on its module first.")
        if id(tensor) not in self.fills:
            target = tensor
            if tensor.is_meta:
                placement = unplanned_placement(shape, self._job.size)
                target = blank(tensor, tensor.dtype, default_device(), placement, self._job)
            tensor = target if is_computed else tensor
            self.fills[id(tensor)] = Fill(target, [], is_live, tensor if tensor.is_meta else None)
        self.fills[id(tensor)].sources.append(stored)
        return tensor

    def _new_state(self, stored: StoredTensor, parameter: Tensor | None) -> Tensor | None:
        """What has a parameter's shape is split, so that no rank holds all of an optimizer's state."""
        region = region_of(parameter)
        if parameter is not None and region is not None and stored.shape:
            part = region.leading(len(stored.shape))
            if part.shape == stored.shape:
                return Outline(parameter.new_empty(part.size, dtype=stored.dtype), part)
        if parameter is None or tuple(parameter.shape) != stored.shape or not stored.shape:  # It may be a step count.
            return None
        if not is_whole(parameter) and not isinstance(parameter, ShardedTensor):
            return torch.empty_like(parameter, dtype=stored.dtype)
        placement = placement_of(parameter) or unplanned_placement(stored.shape, self._job.size)
        device = default_device() if parameter.is_meta else parameter.device
        return blank(parameter, stored.dtype, device, placement, self._job)

    def _parameters_of_state(self, name: str, optimizer: Any, saved: Any, saved_shapes: Any) -> dict[str, Tensor]:
        """For each saved tensor of an optimizer's state, its parameter as it will be after the load."""
        groups, shapes = saved.get("param_groups") if isinstance(saved, dict) else None, parameter_shapes(optimizer)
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
                filled = self.fills[id(parameter)].target if id(parameter) in self.fills else parameter
                keys = tensors_of(saved.get("state", {}).get(index), f"{name}.state.{index}")
                if keys and filled.is_meta and id(parameter) not in self._of_modules:
                    raise Error(f"{name}'s parameters are on the meta device. Load the model with it, or before it.")
                found |= dict.fromkeys(keys, filled)
        return found

    def _require_keys(self, live: Iterable[str], saved: Iterable[str]) -> None:
        live, saved = dict.fromkeys(live), dict.fromkeys(saved)
        lacking, surplus = [key for key in live if key not in saved], [key for key in saved if key not in live]
        causes = [f"it lacks {listed(lacking)}"] if lacking else []
        causes += [f"nothing here takes its {listed(surplus)}"] if surplus else []
        if causes:
            raise self._mismatch(", and ".join(causes))

    def _mismatch(self, cause: str) -> FormatError:
        return FormatError(f"{self._where} does not fit: {cause}. Build the objects as they were when it was saved.")


def _is_optimizer_state(groups: list[Any], state: object) -> bool:
    has_parameters = all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    return has_parameters and isinstance(state, dict)


def _suits(stored: StoredTensor | None, tensor: Tensor) -> bool:
    if stored is None or stored.shape != tuple(tensor.shape):
        return False
    dtypes = {tensor.dtype, stored.dtype}
    return len(dtypes) == 1 or dtypes <= _FLOATS or dtypes <= _INTEGERS


def listed(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
