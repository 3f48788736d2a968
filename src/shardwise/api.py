"""`sw.compile`, and the functions and modules that it returns. `runtime/dispatch.py` shows what a call of one does."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any

import torch

from shardwise._torch.autograd import is_transformed
from shardwise._torch.distributed import running_ddp
from shardwise._torch.dynamo import not_compiled
from shardwise._torch.tracing import MODULE_CONTENTS
from shardwise.compiler.options import SEARCH_SECONDS, Options, checked_options
from shardwise.compiler.search.hardware import Hardware
from shardwise.compiler.search.plan import Plan
from shardwise.errors import Error, TraceError
from shardwise.frontend.call import Args, Kwargs, runs_uncompiled
from shardwise.frontend.guards.kinds import TensorLike
from shardwise.frontend.stats import Stats
from shardwise.frontend.variables import Dynamic
from shardwise.ir.layout.mesh import Mesh
from shardwise.runtime.arguments.remote import with_remote_values
from shardwise.runtime.checking.check import CheckReport
from shardwise.runtime.checking.paths import check_call
from shardwise.runtime.ddp.wrapper import DistributedDataParallel, stats_of
from shardwise.runtime.fallback.calls import is_descending
from shardwise.runtime.fallback.check import check_by_descent
from shardwise.runtime.fallback.descent import Descent
from shardwise.runtime.fallback.run import CompiledUnit
from shardwise.runtime.generation import CompiledGenerate
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.module_order_check import note_compiled
from shardwise.tensor.gather import is_gathered
from shardwise.trees import leaves


def compile(
    fn: Callable[..., Any] | None = None,
    mesh: Mesh | int | Any | None = None,
    *,
    backend: str = "inductor",
    memory: int | str | None = None,
    pins: Mapping[str, str] | None = None,
    outputs: str = "whole",
    hardware: Hardware | str | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    search_seconds: float = SEARCH_SECONDS,
    reduce_dtype: torch.dtype | None = None,
    dynamic: Dynamic = None,
    optimizer: torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | float | None = None,
    fullgraph: bool = False,
) -> Any:
    """Shard a function that is written for one device. Also a decorator, with or without arguments.

    Args:
        fn: A function or a module. The modules and optimizers that it takes or refers to are its state, and are
            sharded in place at the first call, from rank 0's values.
        mesh: A `Mesh` or `DeviceMesh`; or a number of ranks, with the shape left to the planner; or None for all
            ranks of the job, likewise.
        backend: "inductor"; "eager", which needs no compiler; or "simulator", which plays all ranks in one process.
        memory: The most bytes that a rank may hold, as an int or as text such as "8GiB". By default, the hardware's.
        pins: Globs on tensors' names, to layouts with one entry for each mesh axis: `{"model.*.q.weight": "S0"}`.
        outputs: "whole" for plain tensors on every rank, "local" for this rank's rows, or "dtensor".
        hardware: What to plan for. By default this job's machines are measured, once.
        plan: A saved plan, or its path, to run instead of searching.
        search_seconds: After this long, the solver settles for the best plan that it has.
        reduce_dtype: The type in which sums of parameters' gradients travel. By default, the gradients' own.
        dynamic: Which sizes of the data are variables, so that one program serves them all. By default, each that has
            changed. True is all, False none, and `{"batch.*": {1: 2048}}` names dimensions and their largest sizes.
        optimizer: One that runs outside, and for which `memory` must leave room: itself, its class, or how many copies
            of the parameters it holds.
        fullgraph: Whether code that cannot be traced is a `CaptureError`. By default it runs as Python, and the modules
            that it calls are compiled in its place.
    """
    options = checked_options(
        mesh,
        backend,
        memory,
        pins,
        outputs,
        hardware,
        plan,
        search_seconds,
        reduce_dtype,
        dynamic,
        optimizer,
        fullgraph,
    )

    def wrap(function: Callable[..., Any]) -> Any:
        if not callable(function):
            raise TypeError(f"sw.compile takes a function or a module, not {function!r}. To decorate, write mesh=...")
        if isinstance(function, torch.nn.Module):
            return CompiledModule(function, Compiled(function, options))
        return functools.update_wrapper(Compiled(function, options), function, updated=())

    return wrap if fn is None else wrap(fn)


def stats(compiled: object) -> Stats:
    """How often a compiled function or module has been called, traced, planned and compiled so far, and why."""
    if isinstance(compiled, DistributedDataParallel):
        return stats_of(compiled)
    if isinstance(compiled, CompiledUnit):
        return copy.deepcopy(compiled.programs.stats)
    function = compiled._compiled if isinstance(compiled, (CompiledModule, _BoundCompiled)) else compiled
    if not isinstance(function, Compiled):
        raise TypeError(
            f"sw.stats takes what sw.compile returned, or a sw.DistributedDataParallel, not {type(compiled).__name__}"
        )
    return function._descent.stats()


class _Exports:
    """The methods that write a package, for `sw.load_program`. They need no job, and change no state."""

    def export(self, path: str | os.PathLike[str], /, *args: object, **kwargs: object) -> None:
        """Compile ahead of time for calls like this one, and write the code and the state to one file."""
        self._export(path, [(args, kwargs)])

    def export_many(self, path: str | os.PathLike[str], calls: Iterable[Any]) -> None:
        """`export` for several calls that share their state. Each is a tuple of arguments, or a dict of keywords."""
        self._export(path, map(_as_arguments, calls))

    def _export(self, path: str | os.PathLike[str], calls: Iterable[tuple[Args, Kwargs]]) -> None:
        from shardwise.io.package.export import export  # Slow to import, and seldom needed.

        calls = [with_remote_values(*call) for call in calls]
        with one_at_a_time:
            export(path, *self._exported(), calls)

    def _exported(self) -> tuple[Callable[..., object], Options, Args]:
        """Return the plain function, its options, and any arguments that go before the caller's, such as `self`."""
        raise NotImplementedError


def _as_arguments(call: object) -> tuple[Args, Kwargs]:
    """Turn one of `export_many`'s calls into positional and keyword arguments."""
    if isinstance(call, Mapping):
        return (), dict(call)
    if isinstance(call, (tuple, list)):
        return tuple(call), {}
    return (call,), {}


class Compiled(_Exports):
    """A function that runs sharded. Every rank calls it, with the same arguments."""

    def __init__(self, function: Callable[..., object], options: Options) -> None:
        self.__wrapped__, self._options = function, options
        self._descent = Descent(function, options)
        self._programs = self._descent.root.programs
        if isinstance(function, torch.nn.Module):
            note_compiled(function)

    @not_compiled
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if runs_uncompiled() or is_descending():  # It becomes part of the compiled function that calls it.
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = with_remote_values(args, kwargs)
        if is_transformed():
            return self._run_transformed(args, kwargs)
        return self._descent(args, kwargs)

    @functools.cached_property
    def _generate(self) -> CompiledGenerate:
        return CompiledGenerate(self.__wrapped__, self._descent)

    def _attribute(self, module: torch.nn.Module, name: str) -> Any:
        """Get an attribute of the module that this compiles.

        A method is wrapped, so that it runs as Python and the modules that it calls are compiled. transformers'
        `generate` is replaced by one that runs on our programs.
        """
        found = getattr(module, name)
        if name == "generate" and (ours := self._generate.in_place_of(found)) is not found:
            return ours
        if type(found) is not MethodType or not isinstance(found.__self__, torch.nn.Module):
            return found

        @functools.wraps(found)
        @not_compiled
        def method(*args: Any, **kwargs: Any) -> Any:
            if runs_uncompiled() or is_descending() or is_transformed() or is_gathered(module):
                return found(*args, **kwargs)
            return self._descent.call_method(found, *with_remote_values(args, kwargs))

        vars(method).update(__self__=found.__self__, __func__=found.__func__)
        return method

    def _run_transformed(self, args: Args, kwargs: Kwargs) -> object:
        """Run the function eagerly on the sharded state, under forward-mode autograd or `torch.func`.

        A compiled program would drop their tangents and batch dimensions.
        """
        if self._options.outputs != "whole" or any(isinstance(x, TensorLike) for x in leaves((args, kwargs))):
            raise Error(
                "under forward-mode differentiation or a transform of torch.func, a compiled function runs eagerly, so "
                "its arguments and outputs must be whole. Or compile a function that has the transform inside it."
            )
        return self.__wrapped__(*args, **kwargs)

    def plan(self, /, *args: object, **kwargs: object) -> Plan:
        """The plan for a call with these arguments. Needs no job, and changes no state."""
        with one_at_a_time:
            call, planned = self._programs.planned_call(*with_remote_values(args, kwargs))
        path, assumed = call.trace.captured.scalar_program.path, sorted(call.trace.captured.default_guesses)
        if not assumed or self._programs.paths.was_taken(path):
            return planned.plan
        branches = [f"{path[place].outcome} at {path[place].line}" for place in assumed]
        return replace(planned.plan, assumed=list(dict.fromkeys(branches)))

    def check(self, /, *args: object, **kwargs: object) -> CheckReport:
        """Run the plan on simulated ranks beside eager PyTorch, or raise `MismatchError`. Changes no state."""
        args, kwargs = with_remote_values(args, kwargs)
        try:
            return check_call(self.__wrapped__, self._options, self._programs, args, kwargs)
        except TraceError:
            if self._options.fullgraph:
                raise
        with one_at_a_time:
            return check_by_descent(self.__wrapped__, self._options, self._programs.traces, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _BoundCompiled(self, instance)

    def __reduce__(self) -> Any:
        return Compiled, (self.__wrapped__, self._options)

    def _exported(self) -> tuple[Callable[..., object], Options, Args]:
        return self.__wrapped__, self._options, ()


class _BoundCompiled(_Exports):
    """A compiled method that is bound to an instance."""

    def __init__(self, compiled: Compiled, instance: object) -> None:
        self._compiled, self._instance = compiled, instance

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._compiled(self._instance, *args, **kwargs)

    def _exported(self) -> tuple[Callable[..., object], Options, Args]:
        return *self._compiled._exported()[:2], (self._instance,)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._compiled, name)
        return MethodType(attribute, self._instance) if name in ("plan", "check") else attribute


_SHARED = {*MODULE_CONTENTS, *(name for name in vars(torch.nn.Module()) if "state_dict" in name)}
# The methods of every module that the original may have its own version of.
_DELEGATED = (
    *("state_dict", "load_state_dict", "_load_from_state_dict", "get_extra_state", "set_extra_state", "extra_repr"),
    *("train", "eval", "to", "_apply", "apply", "zero_grad", "requires_grad_", "__getitem__", "__delattr__"),
    *("parameters", "named_parameters", "buffers", "named_buffers"),
)


class _WithOriginalSignature:
    """Makes `CompiledModule.forward` show the signature of the original module's `forward`.

    Trainers choose a data set's columns by the names of its parameters.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self._function
        method: Any = functools.partial(self._function, module)
        method.__wrapped__, method.__self__, method.__name__ = module.__wrapped__.forward, module, "forward"
        return method


class CompiledModule(torch.nn.Module, _Exports):
    """A module that runs sharded, and whose outputs are differentiable.

    It shares the original's parameters, under their own names, and its attributes.
    """

    _compiled: Compiled

    def __init__(self, module: torch.nn.Module, compiled: Compiled) -> None:
        super().__init__()
        shared = {name: value for name, value in vars(module).items() if name in _SHARED}
        vars(self).update(shared, __wrapped__=module, _compiled=compiled)
        del vars(self)["training"]

    @_WithOriginalSignature
    @not_compiled
    def forward(self, /, *args: object, **kwargs: object) -> Any:
        if (wrapper := running_ddp()) is not None and torch.distributed.get_world_size() > 1:
            self._refuse(wrapper)
        return self._compiled(*args, **kwargs)

    def _refuse(self, wrapper: torch.nn.Module) -> None:
        """Raise if torch's DDP wrapper would average gradients that this module has summed already."""
        if not set(map(id, wrapper.parameters())).isdisjoint(id(p) for p in self.parameters() if p.requires_grad):
            raise Error(
                "a compiled module is wrapped in DistributedDataParallel, but it sums its own gradients. Remove the "
                "wrapper. If a trainer added that, remove sw.compile, and start the script with shardwise run."
            )

    def plan(self, /, *args: object, **kwargs: object) -> Plan:
        """The plan for a call with these arguments. Needs no job, and changes no state."""
        return self._compiled.plan(*args, **kwargs)

    def check(self, /, *args: object, **kwargs: object) -> CheckReport:
        """Run the plan on simulated ranks beside eager PyTorch, or raise `MismatchError`. Changes no state."""
        return self._compiled.check(*args, **kwargs)

    def _exported(self) -> tuple[Callable[..., object], Options, Args]:
        return self._compiled._exported()

    def __getattr__(self, name: str) -> Any:
        if "__wrapped__" not in vars(self):  # While it is being copied.
            raise AttributeError(name)
        return self._compiled._attribute(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["__wrapped__"], name, value)


def _delegate(name: str) -> None:
    """Give `CompiledModule` a method that calls the original module's method of this name."""

    def method(self: CompiledModule, /, *args: object, **kwargs: object) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    method.__name__ = name
    setattr(CompiledModule, name, method)


for _name in _DELEGATED:
    _delegate(_name)
