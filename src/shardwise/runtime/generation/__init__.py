"""transformers' `generate` on a compiled, sharded model. That library is imported only when it runs.

The library's own loop runs on every rank (`loop.py`, `ranks.py`), and its calls of the model go to our programs
(`decoder.py`, `steps.py`). The cache of keys and values is sharded (`store.py`), and the weights may take other layouts
meanwhile (`weights.py`). `joined.py` serves the DDP wrapper, under which each rank has a loop of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

from shardwise.frontend.call import runs_uncompiled
from shardwise.runtime.fallback.descent import Descent
from shardwise.tensor.gather import is_gathered
from shardwise.tensor.ledger import section


class CompiledGenerate:
    """Provides `generate` for one compiled module. `descent` counts its programs, and runs untraceable code."""

    def __init__(self, module: Any, descent: Descent) -> None:
        self._module, self._descent = module, descent
        self._decoder: Any = None

    def in_place_of(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return our version of the module's `generate`, or `original` itself if that is not transformers'."""

        model, descent = _generating_model(self._module), self._descent
        if model is None:
            return original

        @functools.wraps(original)
        def generate(*args: Any, **kwargs: Any) -> Any:
            from shardwise.runtime.generation.decoder import Decoder
            from shardwise.runtime.generation.loop import generate
            from shardwise.runtime.generation.ranks import own_rows

            if runs_uncompiled() or is_gathered(self._module) or "adapter_names" in kwargs:
                args, kwargs = own_rows((args, kwargs))
                return original(*args, **kwargs)
            with section("generate", descent.root.programs.job()):
                if self._decoder is None or self._decoder.model is not model:
                    self._decoder = Decoder(model, self._module, descent.options, descent.root.programs.stats)
                return generate(self._decoder, descent, args, kwargs)

        return generate


def _generating_model(module: Any) -> Any:
    """Return the transformers model whose `generate` we can run for this module, if there is one.

    PEFT's layers lie inside the model that it wraps. But its learnt prompts, and adapters that a token activates, need
    PEFT's own loop.
    """
    if _is_a(module, "PeftModel") and type(module).__module__.startswith("peft."):
        config = module.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            return None
        module = module.get_base_model()
    return module if _is_a(module, "GenerationMixin") and "generate" not in vars(module) else None


def _is_a(module: object, name: str) -> bool:
    """Like `isinstance`, by the class's name, so that its library need not be imported."""
    return any(kind.__name__ == name for kind in type(module).__mro__)
