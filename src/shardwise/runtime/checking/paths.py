"""The entry to `.check`: finding the branches that a call's values take, and checking the plan for that path."""

from collections.abc import Callable
from dataclasses import replace

from shardwise.compiler.options import Options
from shardwise.errors import MismatchError
from shardwise.frontend.call import Args, CallState, Kwargs
from shardwise.frontend.paths import MOST_GUESSES
from shardwise.frontend.scalars.branch_hints import WrongGuess
from shardwise.frontend.variables import variables_of
from shardwise.runtime.autograd.attach import backward_from
from shardwise.runtime.checking.check import CheckReport, check
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.programs import Compilations, LayerContext, Programs


def check_call(
    function: Callable[..., object], options: Options, programs: Programs, args: Args, kwargs: Kwargs
) -> CheckReport:
    """Compare one call of a function or a module with eager PyTorch. `programs` is its table, for those options."""
    call_state = CallState(evaluates_branches=True)
    for _ in range(MOST_GUESSES):
        try:
            with one_at_a_time:
                return _check_path(function, options, programs, (args, kwargs, call_state))
        except WrongGuess as wrong:  # Sharding has rounded a value to the other side of a branch.
            call_state.known = wrong.known
    raise MismatchError("the sharded step never takes the path that it takes on one device")


def _check_path(
    function: Callable[..., object], options: Options, programs: Programs, arguments: tuple[Args, Kwargs, CallState]
) -> CheckReport:
    """Check the path that the call is now expected to take. Raises `WrongGuess` if the sharded run takes another."""
    call, planned = programs.planned_call(*arguments)
    if planned.spec.first_gradient is not None:  # A module is checked as a whole step, with a made-up loss.
        whole = replace(options, mesh=planned.plan.mesh, pins=planned.plan.layouts, plan=None)
        whole = replace(whole, dynamic=variables_of(call.signature))
        layer = None if programs.layer is None else LayerContext(Compilations(), programs.layer.budgets)
        call, planned = Programs(function, whole, backward_from, layer=layer).planned_call(*arguments)
    return check(call, planned, options.backend)
