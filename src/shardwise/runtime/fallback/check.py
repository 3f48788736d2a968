"""`.check` for a function that runs as Python: each module that it calls is checked on the arguments that it gets."""

import fnmatch
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwise._torch.dynamo import ignoring_torch_compile
from shardwise._torch.modules import call_past_overrides
from shardwise.comm.job import job_size
from shardwise.compiler.options import Options
from shardwise.errors import CaptureError, TraceError
from shardwise.frontend.call import Args, Kwargs, running_uncompiled
from shardwise.frontend.effects.callbacks import deferring_callbacks
from shardwise.frontend.guards.kinds import join
from shardwise.ir.recorder import Untraceable
from shardwise.runtime.arguments.parts import Part, count_as_equal
from shardwise.runtime.arguments.simulated import whole_of
from shardwise.runtime.checking.check import CheckReport
from shardwise.runtime.checking.paths import check_call
from shardwise.runtime.checking.reference import copy_of, on_copies
from shardwise.runtime.fallback.calls import calls_going_to
from shardwise.runtime.programs import Compilations, LayerContext, Programs
from shardwise.runtime.traces import Traces
from shardwise.tensor import random_state


def check_by_descent(
    function: Callable[..., object], options: Options, traces: Traces, args: Args, kwargs: Kwargs
) -> CheckReport:
    """Run the function's Python once, on copies of its state, and check each layer. `traces` are the function's."""
    signature, invoke = traces.read(args, kwargs)
    count_as_equal({name: x for name, x in signature.tensors.items() if type(x) is Part}, options.ranks(job_size()))
    copies = {id(x): copy_of(whole_of(name, x), x) for name, x in signature.tensors.items()}
    generators = list(filter(random_state.is_generator, signature.objects))
    checker = _Checker(function, options, signature.persistent.walk.visited)
    with ExitStack() as undo:
        for get_state, set_state in random_state.accessors(torch.device("cpu"), generators):
            undo.callback(set_state, get_state())
        undo.enter_context(on_copies(signature, copies, set(map(id, generators))))
        try:
            with deferring_callbacks(lambda *call: None), ignoring_torch_compile(), calls_going_to(checker):
                invoke()
        except Untraceable as error:
            raise CaptureError(f"the step cannot be checked without a change to its state: {error}") from None
    return checker.report()


class _Checker:
    """Takes the function's calls of modules and checks them. `names` has the modules' names, by their ids."""

    def __init__(self, function: object, options: Options, names: dict[int, str]) -> None:
        self.entered, self._options, self._names = function, options, names
        self._reports: dict[nn.Module, CheckReport | None] = {}  # None for a module that runs as Python.

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Check a module at its first call. The step then goes on with eager's results."""
        needs_python = self.entered is module
        self.entered = None
        if module not in self._reports:
            self._reports[module] = None if needs_python else self._check(module, args, kwargs)
        if self._reports[module] is None:
            return call_past_overrides(module)(*args, **kwargs)
        with running_uncompiled():
            return call_past_overrides(module)(*args, **kwargs)

    def report(self) -> CheckReport:
        """Return one report, with all layers' differences and the plan of the layer that does the most work."""
        reports = {self._name_of(module): report for module, report in self._reports.items() if report is not None}
        plans = [report.plan for report in reports.values() if report.plan is not None]
        errors = {join(name, key): error for name, report in reports.items() for key, error in report.errors.items()}
        return CheckReport(max(plans, key=lambda plan: plan.flops, default=None), errors)

    def _check(self, module: nn.Module, args: Args, kwargs: Kwargs) -> CheckReport | None:
        """Check one layer, with the pins that fall within it. Returns None if it cannot be traced."""
        given = self._options.plan.layouts if self._options.plan else self._options.pins
        pins = {}
        for pattern, text in given.items():
            for name, _ in [*module.named_parameters(), *module.named_buffers()]:
                if fnmatch.fnmatchcase(join(self._name_of(module), name), pattern):
                    pins[name] = text
        options = replace(self._options, outputs="whole", plan=None, pins=pins, dynamic=None)
        programs = Programs(
            module, options, layer=LayerContext(Compilations(), lambda task, is_frugal: [options.memory])
        )
        try:
            return check_call(module, options, programs, args, kwargs)
        except TraceError:
            return None

    def _name_of(self, module: nn.Module) -> str:
        return self._names.get(id(module), type(module).__name__)
