"""One outermost call of Python that descends, and the calls of modules that it makes."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import next_node_number
from shardwise._torch.dynamo import ignoring_torch_compile
from shardwise._torch.modules import call_past_overrides
from shardwise.compiler.options import Options
from shardwise.frontend.call import Args, Kwargs
from shardwise.runtime.arguments.whole import counted_parts, made_whole
from shardwise.runtime.dispatch import Dispatcher
from shardwise.runtime.fallback import borders
from shardwise.runtime.fallback.budget import Budget
from shardwise.runtime.fallback.calls import send_calls_in_backward
from shardwise.runtime.fallback.functions import FunctionModule, LargeCalls
from shardwise.runtime.fallback.saved import bytes_saved, note_whole_arguments, shard_saved_tensors
from shardwise.runtime.fallback.state import State
from shardwise.runtime.fallback.weights import gathered_weights
from shardwise.runtime.programs import Programs
from shardwise.tensor import loans
from shardwise.tensor.ledger import section
from shardwise.tensor.random_state import rank_0s_random_numbers
from shardwise.trees import leaves

_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class Unit:
    """One function or module, and its programs."""

    def __init__(self, programs: Programs, name: str | None = None) -> None:
        self.programs, self.dispatch, self.name = programs, Dispatcher(programs), name or programs.name


class Owner(Protocol):
    """What a run needs of its `Descent`."""

    options: Options
    root: Unit
    state: State
    budget: Budget
    functions: dict[Callable[..., Any], nn.Module]

    def layer(self, module: nn.Module) -> Unit: ...
    def call(self, unit: Unit, args: Args, kwargs: Kwargs, python: Callable[[], Any], kind: Hashable) -> Any: ...
    def call_in_backward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...


class Run:
    """One outermost call of Python. `ending` is closed when that returns."""

    def __init__(self, descent: Owner, name: str, ending: ExitStack) -> None:
        self._descent, self._name, self._ending = descent, name, ending
        self._has_joined, self._depth = False, 0
        self.has_called_a_module = False
        self._large_calls = LargeCalls(self._call_function)
        self.entered: object = None  # A module that is about to be called, and is known to need its Python.

    def call_with_borders(self, function: Callable[..., Any], args: Args, kwargs: Kwargs, outputs: str) -> Any:
        """Call it on whole arguments, and give its results in the form that `outputs` names."""
        state, job = self._descent.state, self._descent.root.programs.job()
        borders.agree_on_arguments(self._name, args, kwargs, job)
        parts = counted_parts((args, kwargs), job, self._descent.options.ranks(job.size))
        args, kwargs = borders.whole_arguments((args, kwargs), job)
        self._join(args, kwargs)
        first = next_node_number()
        with self._compiling_large_calls(function):
            result = function(*args, **kwargs)
        return borders.finish_outputs(result, outputs, list(parts.values()), first, state, job)

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._large_calls.suspended():
            return self._call_module(module, args, kwargs)

    def _call_function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        descent = self._descent
        unit = descent.layer(module := descent.functions.setdefault(function, FunctionModule(function)))
        unit.name = function.__name__
        return self._call_unit(unit, args, kwargs, partial(function, *args, **kwargs), kind_of(module, kwargs))

    def _compiling_large_calls(self, caller: object) -> AbstractContextManager[object]:
        """Under any mode, torch's transformer layers would leave their fast paths, which give other values."""
        descent = self._descent
        if descent.options.ranks(descent.root.programs.job().size) == 1 or isinstance(caller, _HAVE_FAST_PATHS):
            return nullcontext()
        return self._large_calls.resumed()

    def _call_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        descent, is_entered = self._descent, self.entered is module
        self.entered, self.has_called_a_module = None, True
        self.meet()
        send_calls_in_backward(module, descent.call_in_backward)
        descent.state.adopt(module)
        python = partial(self._run_module, module, args, kwargs)
        if is_entered:
            return python()
        unit = descent.layer(module)
        descent.state.keep_layouts_in_use(module)
        with loans.using_shards(writes=True):
            return self._call_unit(unit, args, kwargs, python, kind_of(module, kwargs))

    def _call_unit(self, unit: Unit, args: Args, kwargs: Kwargs, python: Callable[[], Any], kind: Hashable) -> Any:
        first, fell_back = next_node_number(), []

        def noted() -> Any:
            fell_back.append(True)
            return python()

        result = self._descent.call(unit, args, kwargs, noted, kind)
        if self._depth and not fell_back:
            note_whole_arguments(first, (args, kwargs), result)
        return result

    def meet(self) -> None:
        """Join the other ranks, unless this call has done so."""
        if not self._has_joined:
            borders.agree_on_arguments(self._name, (), {}, self._descent.root.programs.job())
            self._join((), {})

    def resume(self) -> None:
        """For a call in backward. Its forward has joined the ranks, and a checkpoint restores the random numbers."""
        self._has_joined = True
        self._ending.enter_context(loans.lending())

    def _join(self, args: Args, kwargs: Kwargs) -> None:
        """From here on the ranks run as one, with the same state and the same random numbers."""
        state, job = self._descent.state, self._descent.root.programs.job()
        self._has_joined = True
        self._ending.enter_context(section(f"the call of {self._name}", job))
        state.settle(job)
        self._descent.budget.prepare(job)
        if job.size > 1:
            self._ending.enter_context(rank_0s_random_numbers(job, state.device, state.generators(args, kwargs)))
        self._ending.enter_context(ignoring_torch_compile())
        self._ending.enter_context(loans.lending())

    def _run_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        descent, job = self._descent, self._descent.root.programs.job()
        counted_parts((args, kwargs), job, descent.options.ranks(job.size))
        args, kwargs = made_whole((args, kwargs), job)
        first = next_node_number()
        self._depth += 1
        try:
            with gathered_weights(module) as weights, self._compiling_large_calls(module):
                result = call_past_overrides(module)(*args, **kwargs)
        finally:
            self._depth -= 1
        outputs = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        if job.size > 1:
            shard_saved_tensors(first, outputs, weights, job)
        if not self._depth and descent.options.memory and descent.state.is_real:
            descent.budget.check(self._name, bytes_saved(first, outputs), outputs, job)
        return result


def kind_of(function: object, kwargs: Kwargs) -> Hashable:
    """Evaluation can often be traced where training cannot, and a call without labels where one with them cannot."""
    given = frozenset(name for name, value in kwargs.items() if value is not None)
    return torch.is_grad_enabled(), getattr(function, "training", None), given
