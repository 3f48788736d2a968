"""transformers' `generate` on a sharded model. That library is imported only when it runs."""

import functools
from collections.abc import Callable
from typing import Any

from shardwise.frontend.call import runs_plainly
from shardwise.runtime.fallback.descent import Descent
from shardwise.tensor.gather import is_gathered
from shardwise.tensor.ledger import section


class Generate:
    """For one compiled module, whose `descent` counts these programs too, and runs what cannot be traced."""

    def __init__(self, module: Any, descent: Descent) -> None:
        self._module, self._descent = module, descent
        self._decoder: Any = None

    def in_place_of(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A `generate` that is not transformers' stays as it is."""

        @functools.wraps(original)
        def generate(*args: Any, **kwargs: Any) -> Any:
            from shardwise.runtime.generation.decoder import Decoder
            from shardwise.runtime.generation.loop import generate
            from shardwise.runtime.generation.ranks import own_rows

            if runs_plainly() or is_gathered(self._module) or "adapter_names" in kwargs:
                args, kwargs = own_rows((args, kwargs))
                return original(*args, **kwargs)
            with section("generate", descent.root.programs.job()):
                if self._decoder is None or self._decoder.model is not model:
                    self._decoder = Decoder(model, self._module, descent.options, descent.root.programs.stats)
                return generate(self._decoder, descent, args, kwargs)

        model, descent = _generating_model(self._module), self._descent
        return original if model is None else generate


def _generating_model(module: Any) -> Any:
    """PEFT's layers lie inside the model. Its learnt prompts, and adapters that a token wakes, need its own loop."""
    if _is_a(module, "PeftModel") and type(module).__module__.startswith("peft."):
        config = module.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            return None
        module = module.get_base_model()
    return module if _is_a(module, "GenerationMixin") and "generate" not in vars(module) else None


def _is_a(module: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)
