"""Finds the tensors that PEFT adds to a model, and how to initialise them.

PEFT's layers initialise their children in their own way, once, as they are made. So the children's `reset_parameters`
would not give the right values. PEFT is never imported: its layers are recognised by the attribute that lists what they
add.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn


class Adapter(NamedTuple):
    """What one adapter adds to one layer."""

    modules: list[nn.Module]
    tensors: list[Tensor]
    initialise: Callable[[], None] | None  # Gives the tensors their first values. None if only PEFT's constructor can.
    reads_base: bool  # Whether its first values may depend on the layer's own.


def adapters_of(module: Any, configs: Mapping[str, Any] | None = None) -> Iterator[Adapter]:
    """Yield the adapters in a module and its descendants, in the order in which PEFT makes them.

    `configs` has PEFT's configuration of each adapter by name, from the enclosing model.
    """
    configs = getattr(module, "peft_config", None) or configs or {}
    if hasattr(type(module), "adapter_layer_names"):
        holders = [attrgetter(name)(module) for name in module.adapter_layer_names]
        holders = [holder for holder in holders if isinstance(holder, (nn.ModuleDict, nn.ParameterDict))]
        for name in dict.fromkeys(name for holder in holders for name in holder):
            parts = [(holder, holder[name]) for holder in holders if name in holder]
            yield _collect_adapter(parts, *_initialiser_of(module, name, configs.get(name)))
    prompts = dict(module.named_children()).get("prompt_encoder") if configs else None
    if isinstance(prompts, nn.ModuleDict):
        for name, encoder in prompts.items():
            is_random = getattr(configs.get(name), "prompt_tuning_init", "RANDOM") == "RANDOM"
            initialise = partial(_reset_all, encoder) if is_random else None
            yield _collect_adapter([(prompts, encoder)], initialise, reads_base=not is_random)
    for child in module.children():
        yield from adapters_of(child, configs)


def _collect_adapter(parts: list[tuple[Any, Any]], initialise: Callable[[], None] | None, reads_base: bool) -> Adapter:
    """Make an `Adapter` from pairs of a `ModuleDict` or `ParameterDict` and the adapter's entry in it."""
    modules: list[nn.Module] = []
    tensors: list[Tensor] = []
    for holder, part in parts:
        if isinstance(part, Tensor):
            modules.append(holder)
            tensors.append(part)
        else:
            modules += part.modules()
            tensors += [*part.parameters(), *part.buffers()]
    return Adapter(modules, tensors, initialise, reads_base)


def _initialiser_of(layer: Any, name: str, config: Any) -> tuple[Callable[[], None] | None, bool]:
    """Return `Adapter.initialise` and `Adapter.reads_base` for the layer's adapter of this name."""
    if "modules_to_save" in layer.adapter_layer_names:
        return partial(_copy_state, layer.original_module, layer.modules_to_save[name]), True
    method = getattr(config, "peft_type", None)
    if method == "LORA" and config.init_lora_weights in (True, False, "gaussian"):
        variant = layer.lora_variant.get(name)
        if variant is None or type(variant).__name__.startswith("Dora"):
            return partial(_initialise_lora, layer, name, config), variant is not None
    if method == "IA3" and config.init_ia3_weights:
        return partial(layer.reset_ia3_parameters, name), False
    return None, True


def _reset_all(module: Any) -> None:
    module.apply(lambda each: each.reset_parameters() if hasattr(each, "reset_parameters") else None)


def _copy_state(original: nn.Module, copy: nn.Module) -> None:
    values = dict([*original.named_parameters(), *original.named_buffers()])
    for name, tensor in [*copy.named_parameters(), *copy.named_buffers()]:
        tensor.copy_(values[name])


def _initialise_lora(layer: Any, name: str, config: Any) -> None:
    """Repeat what PEFT does as it makes a LoRA adapter, with the same random draws in the same order."""
    for holder in (layer.lora_A, layer.lora_B):
        if name in holder:
            _reset_all(holder[name])
    for holder in (layer.lora_embedding_A, layer.lora_embedding_B):
        if name in holder:
            holder[name].data.normal_()  # PEFT creates these at random. With `.data`, no write is counted.
    layer.reset_lora_parameters(name, config.init_lora_weights)
    if name in layer.lora_variant:  # DoRA makes its vector anew, but optimizers may hold the present one.
        magnitude = layer.lora_magnitude_vector[name]
        try:
            layer.lora_variant[name].init(layer, adapter_name=name, config=config)
            magnitude.weight.copy_(layer.lora_magnitude_vector[name].weight)
        finally:
            layer.lora_magnitude_vector[name] = magnitude
