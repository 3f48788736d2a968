"""Running untraceable code as Python, and compiling the modules that it calls. `descent.py` has the overview."""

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
from shardwise.runtime.fallback.state import DescentState
from shardwise.runtime.fallback.weights import gathered_weights
from shardwise.runtime.programs import Programs
from shardwise.tensor import loans
from shardwise.tensor.ledger import section
from shardwise.tensor.random_state import rank_0s_random_numbers
from shardwise.trees import leaves

# Under any `TorchFunctionMode` these leave their fast paths, which give other values.
_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class CompiledUnit:
    """One function or module that is compiled as a whole: its table of programs, and the dispatcher that runs them."""

    def __init__(self, programs: Programs, name: str | None = None) -> None:
        self.programs = programs
        self.dispatch = Dispatcher(programs)
        self.name = name or programs.name


class RunOwner(Protocol):
    """What a run needs of its `Descent`, which this module cannot import."""

    options: Options
    root: CompiledUnit
    state: DescentState
    budget: Budget
    functions: dict[Callable[..., Any], nn.Module]

    def layer(self, module: nn.Module) -> CompiledUnit: ...
    def call(
        self, unit: CompiledUnit, args: Args, kwargs: Kwargs, python: Callable[[], Any], kind: Hashable
    ) -> Any: ...
    def call_in_backward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...


class PythonRun:
    """One outermost call that runs as Python. It receives every call of a module that this Python makes.

    The caller closes `ending` when the Python returns, which ends all that the run has begun.
    """

    def __init__(self, descent: RunOwner, name: str, ending: ExitStack) -> None:
        self._descent, self._name, self._ending = descent, name, ending
        self._has_joined = False  # Whether the ranks have met, and run as one.
        self._depth = 0  # How many layers that run as Python it is inside.
        self.has_called_a_module = False
        self._large_calls = LargeCalls(self._call_function)
        self.entered: object = None  # A module that is about to be called, and is known to need its Python.

    def call_with_borders(self, function: Callable[..., Any], args: Args, kwargs: Kwargs, outputs: str) -> Any:
        """Call the function on whole arguments, and return its results in the form that the option `outputs` names."""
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
        """Take a call of a module: run its program, or else its Python."""
        with self._large_calls.suspended():
            return self._call_module(module, args, kwargs)

    def _call_function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Take a large call of one of torch's functions, and compile it as if it were a layer."""
        descent = self._descent
        module = descent.functions.setdefault(function, FunctionModule(function))
        unit = descent.layer(module)
        unit.name = function.__name__
        return self._call_unit(unit, args, kwargs, partial(function, *args, **kwargs), kind_of(module, kwargs))

    def _compiling_large_calls(self, caller: object) -> AbstractContextManager[object]:
        """Return a context in which large losses and attentions are compiled, unless that is useless or harmful."""
        descent = self._descent
        if descent.options.ranks(descent.root.programs.job().size) == 1 or isinstance(caller, _HAVE_FAST_PATHS):
            return nullcontext()
        return self._large_calls.resumed()

    def _call_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        descent = self._descent
        needs_python = self.entered is module
        self.entered = None
        self.has_called_a_module = True
        self.meet()
        send_calls_in_backward(module, descent.call_in_backward)
        descent.state.adopt(module)
        python = partial(self._run_module, module, args, kwargs)
        if needs_python:
            return python()
        unit = descent.layer(module)
        descent.state.keep_layouts_in_use(module)
        with loans.using_shards(writes=True):
            return self._call_unit(unit, args, kwargs, python, kind_of(module, kwargs))

    def _call_unit(
        self, unit: CompiledUnit, args: Args, kwargs: Kwargs, python: Callable[[], Any], kind: Hashable
    ) -> Any:
        """Run the unit's program, or else `python`. The arguments that a program saves may be sharded later."""
        first = next_node_number()
        fell_back = False

        def fall_back() -> Any:
            nonlocal fell_back
            fell_back = True
            return python()

        result = self._descent.call(unit, args, kwargs, fall_back, kind)
        if self._depth and not fell_back:
            note_whole_arguments(first, (args, kwargs), result)
        return result

    def meet(self) -> None:
        """Wait for the other ranks and begin to run as one with them, unless this call has done so already."""
        if not self._has_joined:
            borders.agree_on_arguments(self._name, (), {}, self._descent.root.programs.job())
            self._join((), {})

    def resume(self) -> None:
        """Begin a run inside backward. Its forward has joined the ranks, and a checkpoint restores the generators."""
        self._has_joined = True
        self._ending.enter_context(loans.lending())

    def _join(self, args: Args, kwargs: Kwargs) -> None:
        """Make the ranks run as one until the call ends, with the same state and the same random numbers."""
        state, job = self._descent.state, self._descent.root.programs.job()
        self._has_joined = True
        self._ending.enter_context(section(f"the call of {self._name}", job))
        state.synchronise(job)
        self._descent.budget.prepare(job)
        if job.size > 1:
            self._ending.enter_context(rank_0s_random_numbers(job, state.device, state.generators(args, kwargs)))
        self._ending.enter_context(ignoring_torch_compile())
        self._ending.enter_context(loans.lending())

    def _run_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Run a layer as Python, on whole arguments and weights. Then shard what it has saved for backward."""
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
    """Return what tells calls apart that may differ in whether they can be traced.

    Evaluation can often be traced where training cannot, and a call without labels where one with them cannot.
    """
    given = frozenset(name for name, value in kwargs.items() if value is not None)
    return torch.is_grad_enabled(), getattr(function, "training", None), given
