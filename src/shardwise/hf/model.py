"""What a prepared model is: a wrapper, as DDP's is, that calls the compiled model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise.api import compile
from shardwise.errors import Error
from shardwise.hf.token_scores import token_scores


class Prepared(torch.nn.Module):
    """It has the attributes of `module`, which keeps its class and holds the shards."""

    def __init__(self, module: torch.nn.Module, options: Mapping[str, Any], outputs: str) -> None:
        super().__init__()
        if "__wrapped__" in vars(module):
            raise Error("this model will be compiled here. Remove sw.compile, and pass its keywords instead.")
        self.module = module
        del vars(self)["training"]
        vars(self).update(__wrapped__=module, compiled=compile(_Traced(module), outputs=outputs, **options))
        self.wants_only_the_loss = self.scores_tokens = False
        self.scoring: dict[str, Any] = {}  # Keywords of `token_scores`.
        vars(self)["_generate"] = self.compiled._compiled._generate.for_module(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.scores_tokens and kwargs.get("fused_lm_head"):
            return self.compiled(*args, **kwargs, **self.scoring, _result="scores")
        return self.compiled(*args, **kwargs, _result="loss" if self.wants_only_the_loss else "all")

    def train(self, mode: bool = True) -> "Prepared":
        self.module.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self)["__wrapped__"]
        return self.compiled._compiled._attribute(module, name, self._generate)


class _Traced(torch.nn.Module):
    """The model, less the results that nobody will look at."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        vars(self)[""] = model  # With no name, it adds nothing to those that pins use.

    def forward(self, *args: Any, _result: str, **kwargs: Any) -> Any:
        model = vars(self)[""]
        if _result == "scores":
            return token_scores(model, *args, **kwargs)
        outputs = model(*args, **kwargs)
        if _result == "loss" and isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
            return {"loss": outputs["loss"]}
        return outputs
