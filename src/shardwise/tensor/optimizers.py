"""Global hooks that let any optimizer's eager `step` work on sharded parameters."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise._torch.autograd import version_of
from shardwise._torch.dynamo import ignoring_torch_compile
from shardwise.comm.job import joined_job
from shardwise.errors import Error
from shardwise.tensor import replicas
from shardwise.tensor.aliases import moving
from shardwise.tensor.foreach_batches import in_batches
from shardwise.tensor.ledger import Section, section
from shardwise.tensor.new_state import follow_parameters, splitting_new_state
from shardwise.tensor.regions import mark_optimizer_regions
from shardwise.tensor.sharded import placement_of

# Other modules add callbacks to these lists. These run at the start of each eager step.
before_steps: list[Callable[[torch.optim.Optimizer], None]] = []
# These run once the step's gradients exist: after its closure, if it has one.
before_updates: list[Callable[[torch.optim.Optimizer], None]] = []


@cache
def install_optimizer_hooks() -> None:
    """Register the hooks, once.

    After that, each eager `step` runs in a section (see `ledger.py`), has its state sharded like its parameters, runs
    in batches where that is faster, and counts as an update in the job's progress.
    """

    def enter(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        for prepare in before_steps:
            prepare(optimizer)
        args, kwargs = _begin_section(optimizer, args, kwargs)
        fill_meta_state(optimizer)
        _refuse_meta_state(optimizer)
        _follow_parameters(optimizer)
        mark_optimizer_regions(optimizer)
        _restore_sparse_momentum(optimizer)
        if (job := joined_job()) and any(map(replicas.is_tracked, _parameters(optimizer))):
            job.progress.begin_update()
        return (in_batches(optimizer), *args[1:]), kwargs  # The first argument is `self`.

    def leave(optimizer: torch.optim.Optimizer, _: object, kwargs: dict[str, Any]) -> None:
        if type(kwargs) is _KwargsWithSection:
            kwargs.sections.pop().close()
        if not torch.compiler.is_compiling():
            mark_optimizer_regions(optimizer)
            if replicas.mark_synced(_parameters(optimizer)) and (job := joined_job()):
                job.progress.end_update()

    register_optimizer_step_pre_hook(enter)
    register_optimizer_step_post_hook(leave)


class _KwargsWithSection(dict[str, Any]):
    """The keyword arguments of a step, which carry its open section from the pre-hook to the post-hook.

    No hook runs if the step raises. But these are dropped then, and that ends the section too.
    """

    sections: list["Section | _ThirdPartySection"]


class _ThirdPartySection:
    """The section for a step of an optimizer from outside torch. Like a `Section`, it ends when closed or dropped.

    It also turns `torch.compile` off, and shards new state as that is created.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(section("the optimizer's step"))
        self._stack.enter_context(ignoring_torch_compile())  # It cannot take sharded tensors.
        self._stack.enter_context(splitting_new_state(optimizer))

    def close(self) -> None:
        self._stack.close()

    def __del__(self) -> None:
        self._stack.__exit__(GeneratorExit, GeneratorExit(), None)  # As after an error, so without a collective.


def _begin_section(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Begin a section for a step, if it has sharded parameters, and return the arguments that the step should get.

    A closure is the user's own code, so it is wrapped to run outside the section.
    """
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    keywords = _KwargsWithSection(kwargs)
    sections = keywords.sections = list[Section | _ThirdPartySection]()

    def begin(has_gradients: bool) -> None:
        if has_gradients:
            for prepare in before_updates:
                prepare(optimizer)
        if not any(map(placement_of, _parameters(optimizer))):
            sections.append(Section(None))
        elif type(optimizer).__module__.startswith("torch."):
            sections.append(section("the optimizer's step"))
        else:
            sections.append(_ThirdPartySection(optimizer))

    begin(has_gradients=not callable(closure))
    if not callable(closure):
        return args, keywords

    def closure_outside_section(*own: Any, **options: Any) -> Any:
        sections.pop().close()
        result = closure(*own, **options)
        begin(has_gradients=True)
        return result

    if len(args) > 1:
        return (args[0], closure_outside_section, *args[2:]), keywords
    keywords["closure"] = closure_outside_section
    return args, keywords


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _restore_sparse_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Make SGD's momentum sparse again where the gradient is sparse and Nesterov's rule is in use.

    A checkpoint holds that momentum as a dense tensor, which the rule cannot add to a sparse one.
    """
    for group in optimizer.param_groups:
        if not group.get("nesterov"):
            continue
        for parameter in group["params"]:
            momentum = optimizer.state.get(parameter, {}).get("momentum_buffer")
            grad = parameter.grad
            if momentum is not None and grad is not None and grad.is_sparse and not momentum.is_sparse:
                optimizer.state[parameter]["momentum_buffer"] = momentum.to_sparse(grad.sparse_dim())


def fill_meta_state(optimizer: torch.optim.Optimizer) -> None:
    """Give values to Adagrad's state if that is on the meta device, and its parameters no longer are.

    Adagrad creates its state in its constructor, which may run before the model is materialised.
    """
    if not isinstance(optimizer, torch.optim.Adagrad):
        return
    start = optimizer.defaults["initial_accumulator_value"]
    for parameter, key, meta in _meta_state(optimizer):
        if key not in ("step", "sum") or version_of(meta):  # Then something else has made it, or written to it.
            continue
        with torch.inference_mode(False), moving([meta]) as mover:
            if key == "step":
                value = torch.zeros_like(meta, device=parameter.device if optimizer.defaults.get("fused") else "cpu")
            else:
                value = torch.full_like(parameter.detach(), complex(start, start) if parameter.is_complex() else start)
            mover.move(meta, value)


def _meta_state(optimizer: torch.optim.Optimizer) -> list[tuple[Tensor, Any, Tensor]]:
    """List the state that is on the meta device though its parameter is not, as (parameter, key, tensor)."""
    return [
        (parameter, key, value)
        for parameter in _parameters(optimizer)
        for key, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor) and value.is_meta and not parameter.is_meta
    ]


def _refuse_meta_state(optimizer: torch.optim.Optimizer) -> None:
    if found := _meta_state(optimizer):
        _, key, _ = found[0]
        raise Error(
            f"the state {key!r} of {type(optimizer).__name__} was made on the meta device, and holds no values. Call "
            "sw.materialize(model) or sw.load before making the optimizer."
        )


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    states = ((parameter, optimizer.state.get(parameter, {})) for parameter in _parameters(optimizer))
    follow_parameters([(parameter, value) for parameter, state in states for value in state.values()])
