"""*Descent*: what a compiled function falls back to when it cannot be traced.

The function's Python then runs on whole tensors, and each module that it calls is compiled instead. Such a module is
called a *layer*. A layer that cannot be traced either runs as Python in turn, and so on downwards. Every rank runs the
same Python.

This file decides what runs as Python, and remembers that. `run.py` runs it, `calls.py` intercepts its calls of modules,
`borders.py` converts its arguments and results, `state.py` shards its parameters, and `budget.py` divides the memory
among the layers.
"""

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import CodeType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import interrupts
from shardwise.compiler.options import Options
from shardwise.errors import TraceError
from shardwise.frontend.call import Args, Kwargs
from shardwise.frontend.guards.bytecode import names_in
from shardwise.frontend.stats import Stats
from shardwise.runtime.arguments.parts import Part
from shardwise.runtime.fallback.budget import Budget
from shardwise.runtime.fallback.calls import calls_going_to
from shardwise.runtime.fallback.garbage import Garbage
from shardwise.runtime.fallback.run import CompiledUnit, PythonRun, kind_of
from shardwise.runtime.fallback.state import DescentState
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.programs import Compilations, LayerContext, Programs, SimulatedPrograms
from shardwise.source import capture_error_message, reason_in, user_stacklevel
from shardwise.trees import leaves

_COST = (
    "That is right but slower: every rank runs that Python on the whole batch, and nothing is fused or overlapped "
    "across it. sw.stats(...).eager lists all that runs so, and fullgraph=True makes it an error."
)


class Descent:
    """Runs the calls of one `sw.compile`. It holds the programs of the function, and of every layer below it."""

    def __init__(self, function: Callable[..., object], options: Options) -> None:
        self.function, self.options = function, options
        self._table_class = SimulatedPrograms if options.backend == "simulator" else Programs
        self.root = self._unit(self._table_class(function, options))
        self.state = DescentState(options, function)
        self.budget = Budget(options, self.state)
        self.layers: dict[nn.Module, CompiledUnit] = {}
        self.functions: dict[Callable[..., Any], nn.Module] = {}  # Functions of torch that are compiled like modules.
        self._untraced: set[Hashable] = set()  # The kinds of call that have turned out to need Python.
        self._shared: dict[str, Compilations] = {}  # For each description of a layer.
        # The name of all that runs as Python, with the reason. A reason is "" until that Python has run to its end.
        self._eager: dict[str, str] = {}
        self._has_warned = False
        self._garbage = Garbage()

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        """Call the function: as one graph if all ranks can, and otherwise as Python."""
        self._garbage.collect()
        return self.call(self.root, args, kwargs, partial(self._run_root, args, kwargs), kind_of(self.function, kwargs))

    def call(self, unit: CompiledUnit, args: Args, kwargs: Kwargs, python: Callable[[], Any], kind: Hashable) -> Any:
        """Run the unit's program, or `python` if it cannot be traced. Later calls of that `kind` go straight there."""
        if (unit, kind) in self._untraced:
            unit.programs.note_call()
            return python()
        fall_back = partial(self._fall_back, unit.name, (unit, kind), python)
        return unit.dispatch(args, kwargs, None if self.options.fullgraph else fall_back)

    def attempt(self, name: str, kind: Hashable, compiled: Callable[[], Any], python: Callable[[], Any]) -> Any:
        """Like `call`, for programs that the caller keeps. `compiled` must fail on all ranks, or on none."""
        if (name, kind) in self._untraced:
            return python()
        try:
            return compiled()
        except TraceError as error:
            if self.options.fullgraph:
                raise
            failure = error
        return self._fall_back(name, (name, kind), python, failure)

    def _fall_back(self, name: str, key: Hashable, python: Callable[[], Any], error: TraceError) -> Any:
        """Run `python` after a trace has failed. If that succeeds, do not trace calls with this `key` again."""
        self._garbage.exists = True
        with self._recording_fallback(name, str(error)):
            result = python()
            self._untraced.add(key)  # Not before: a call that fails in eager too says nothing about the next.
        return result

    def call_method(self, method: MethodType, args: Args, kwargs: Kwargs) -> Any:
        """Run one of the module's other methods as Python, around compiled layers.

        One rank alone may call a method that only looks something up, such as a count of parameters. So the ranks wait
        for each other only when the method first calls a module. If it is likely to call one, they do so at its start,
        before it can draw random numbers.
        """
        name = f"{self.root.name}.{method.__name__}"
        code = getattr(inspect.unwrap(method), "__code__", None)
        with self._running(name) as run:
            if any(type(leaf) is Part for leaf in leaves((args, kwargs))):
                result = run.call_with_borders(method, args, kwargs, self.options.outputs)
            else:
                has_tensor = any(isinstance(value, Tensor) for value in [*args, *kwargs.values()])
                if name in self._eager or (has_tensor and code and _mentions_weights(code, method.__self__)):
                    run.meet()
                result = method(*args, **kwargs)
        if run.has_called_a_module and name not in self._eager:
            place = [f"{code.co_filename}:{code.co_firstlineno}"] if code else []
            self._record_fallback(name, capture_error_message("only a module's forward is traced.", place))
        return result

    def run_python(
        self, name: str, function: Callable[..., Any], args: Args, kwargs: Kwargs, is_untraced: bool = False
    ) -> Any:
        """Run code that all ranks call together as Python, around compiled layers. Its results stay whole.

        `is_untraced` says that `function` is a module that is known to need its Python, so no trace is tried.
        """
        with self._running(name) as run:
            run.entered = function if is_untraced else None
            return run.call_with_borders(function, args, kwargs, "whole")

    def stats(self) -> Stats:
        """Return the function's statistics, with the traces and programs of the layers below it added in."""
        total = deepcopy(self.root.programs.stats)
        for unit in self.layers.values():
            own = unit.programs.stats
            total.traces += own.traces
            total.plans += own.plans
            total.programs += own.programs
            total.reasons += [f"{unit.name}: {reason}" for reason in own.reasons]
        total.eager = [f"{name}: {reason}" for name, reason in self._eager.items() if reason]
        return total

    def layer(self, module: nn.Module) -> CompiledUnit:
        """Return the unit for a module. Layers that look alike share their programs, and so are compiled only once."""
        if module in self.layers:
            return self.layers[module]
        pins = self.state.pins_within(module)
        options = replace(
            self.options,
            mesh=self.state.pinned_mesh or self.options.mesh,
            outputs="whole",
            plan=None,
            pins=pins,
            dynamic=self.options.dynamic if isinstance(self.options.dynamic, bool) else None,
            optimizer=self.state.optimizer_copies,
        )
        description = repr((type(module), pins, [(x.shape, x.dtype) for x in self.state.parameters_of(module)]))
        context = LayerContext(
            compilations=self._shared.setdefault(description, Compilations()),
            budgets=partial(self.budget.for_layer, module),
            room_to_keep=partial(self.budget.room_to_keep, module),
            splits=partial(self.budget.splits, module),
        )
        self.layers[module] = self._unit(self._table_class(module, options, layer=context), self.state.name_of(module))
        return self.layers[module]

    def _unit(self, programs: Programs, name: str | None = None) -> CompiledUnit:
        unit = CompiledUnit(programs, name)
        programs.traces.on_second_derivative = partial(self._note_second_derivative, unit.name)
        return unit

    def _run_root(self, args: Args, kwargs: Kwargs) -> Any:
        """Run the compiled function itself as Python."""
        with (
            one_at_a_time,
            interrupts.held(most=1),
            torch.autograd.set_multithreading_enabled(False),  # A GPU's thread for backward would wait for the lock.
            self._running(self.root.name) as run,
        ):
            run.entered = self.function
            self.state.find(self.root.programs.traces, args, kwargs)
            return run.call_with_borders(self.function, args, kwargs, self.options.outputs)

    @contextmanager
    def _running(self, name: str) -> Iterator[PythonRun]:
        """Make a run, and send this thread's calls of modules to it for the length of the block."""
        with ExitStack() as ending, calls_going_to(run := PythonRun(self, name, ending)):
            yield run

    def call_in_backward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Take a call of a layer that comes from backward, when a checkpointed block runs again."""
        with self._running(self.root.name) as run:
            run.resume()
            return run.call_module(module, *args, **kwargs)

    @contextmanager
    def _recording_fallback(self, name: str, message: str) -> Iterator[None]:
        """Wrap the first run of some Python, and record why it was needed unless it fails.

        Outer functions are listed before inner ones, and only the outermost gives the warning.
        """
        is_outermost = all(self._eager.values())
        is_new = name not in self._eager
        if is_new:
            self._eager[name] = ""
        try:
            yield
        except BaseException:
            if is_new:
                del self._eager[name]
            raise
        if is_new:
            self._eager[name] = reason_in(message)
        if is_outermost:
            self._warn_once(name)

    def _record_fallback(self, name: str, message: str) -> None:
        """Record why some Python was needed, when it has run already."""
        with self._recording_fallback(name, message):
            pass

    def _note_second_derivative(self, name: str, message: str) -> None:
        self._record_fallback(f"the backward of {name}", message)

    def _warn_once(self, name: str) -> None:
        if not self._has_warned and self._eager[name]:
            self._has_warned = True
            what = f"sw.compile runs {name} as Python, around compiled modules, because {self._eager[name]}"
            warnings.warn(f"{what}\n{_COST}", stacklevel=user_stacklevel())


def _mentions_weights(code: CodeType, module: Any) -> bool:
    """Whether the code mentions a parameter of the module by name, or a child that has parameters."""
    holders = {name.partition(".")[0] for name, _ in module.named_parameters()}
    return not holders.isdisjoint(names_in(code))
