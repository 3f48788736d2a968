"""A variant as JSON and back. A variant is the program for one kind of call, in one form of the state.

Loading rebuilds the `Trace` and the `Compilation` that the runtime expects. Their graphs have inputs and outputs but no
nodes, since the work is in native code.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.eager import Runner
from shardwise.backends.executable import Executable
from shardwise.backends.script import Script
from shardwise.compiler.compilation import Compilation
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.planning import Planned, Team
from shardwise.compiler.search.plan import plan_from_json, plan_to_json
from shardwise.compiler.search.task import Task
from shardwise.compiler.spmd.program import Program, RuntimeChecks, Undo, Update
from shardwise.frontend.scalars.program import ScalarProgram
from shardwise.frontend.trace.captured import Captured, Effect, Setting, Target
from shardwise.frontend.trace.results import Constant
from shardwise.frontend.trace.trace import Trace
from shardwise.io.package.arguments import Variables
from shardwise.io.package.scripts import empty_graph, script_from_json, script_to_json, type_from_json, type_to_json
from shardwise.io.package.values import tree_from_json, value_from_json
from shardwise.ir.graph import Graph, Value
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.size_text import parse_size
from shardwise.ir.layout.sizes import map_sizes
from shardwise.ir.roles import Input, Output, Role, Rows
from shardwise.tensor.shards import Placement

# A loaded program's assignments go to these namespaces, which `VariantTable` lists in this order: the tensors that the
# package holds, the attributes of its state, each container among the arguments that the step changes, and the numbers
# that the package holds.
_HELD_TENSORS, _STATE_ATTRIBUTES, _FIRST_ARGUMENT = range(3)


def constant_name(code: str, index: int) -> str:
    """Return the name in the file of a constant of the graph whose fingerprint is `code`."""
    return f"shardwise/{code}.constant{index}"


def program_to_json(names: list[str], planned: Planned, script: Script) -> dict[str, Any]:
    """Return the part of a variant that comes from its plan. `names` are the inputs' names in the package."""
    spec, task, program = planned.spec, planned.spec.task, planned.program
    data: dict[str, Any] = {
        "inputs": [
            [name, input.role.name, input.owner, _type_to_json(value), value in task.graph.writes]
            for name, input, value in zip(names, task.inputs, task.graph.inputs, strict=True)
        ],
        "outputs": [[*output, _type_to_json(v)] for output, v in zip(task.outputs, task.graph.outputs, strict=True)],
        "in_flight": sorted(spec.in_flight),
        "local_outputs": list(spec.local_outputs.items()),
        "plan": plan_to_json(planned.plan),
        "code": program.graph.fingerprint,
        "shards": list(map(_type_to_json, program.graph.inputs)),
        "constants": list(map(_type_to_json, program.graph.constants)),
        "devices": [device.type for device in program.devices],
        "updates": [[update.kernel.fingerprint, update.operands] for update in program.updates],
        "verdict": program.checks,
    }
    if not script.is_one_graph:
        data["script"] = script_to_json(script)
    if program.patched:
        data["patched"] = program.patched
        data["undos"] = program.undos
    return data


class Variant:
    """One variant of a loaded package: the calls and the state that it is for, and the means to run it.

    A *path* names a leaf of the arguments, as in `batch.labels`.
    """

    def __init__(self, index: int, data: dict[str, Any]) -> None:
        self.index = index
        self.data = data
        self.arguments: dict[str, str] = data["arguments"]  # By path, as `Leaves.descriptions` gives them.
        self.tensors: dict[str, str] = data["tensors"]  # By path, the name of the graph's input.
        self.floats: dict[str, str] = data["floats"]  # By path, the name of the traced scalar. Ints are added below.
        self.fixed_floats: dict[str, float] = data["fixed_floats"]  # By path, the value that is compiled in.
        self.variables: Variables = data.get("variables", {})  # A variant of fixed sizes has none, and no conditions.
        self.conditions = [Condition(parse_size(test), text) for test, text in data.get("conditions", ())]
        self.floats |= {path: path for path, pattern in self.variables.items() if not pattern}
        self.rows: dict[str, int] = data["rows"]  # Of each `from_local` argument, over all ranks.
        self.numbers: dict[str, float] = data["numbers"]  # The scalar program's inputs, as they were at export.
        self.state: dict[str, str] = data["state"]  # As `state_form` gives it.
        self.settings: dict[str, str] = data["settings"]  # As `optimizer_settings` gives them.
        self.phase: int = data["phase"]  # explore.py says what a phase is.
        self.next_phase: int = data["next_phase"]

        self.plan = plan_from_json(data["plan"])
        sharding = self.plan._sharding
        self.placements = [Placement.of(sharding.mesh, layout) for layout in sharding.arriving]
        self.inputs = [Input(name, Role[role], owner) for name, role, owner, *_ in data["inputs"]]
        written = {name for name, *_, is_written in data["inputs"] if is_written}
        self.written_arguments = {name for name in self.tensors.values() if name in written}
        paths = [place for target, place, *_ in data["effects"] if target == Target.HOLDER.name and place is not None]
        self.changed_containers: list[str] = list(dict.fromkeys(paths))  # The paths of those among the arguments.

    def sizes_in(self, values: Mapping[str, Any]) -> dict[str, int]:
        """Return the value of each variable size, for arguments that fit this variant. `values` is by path."""
        sizes = {}
        for path, pattern in self.variables.items():
            if pattern:
                for symbol, size in zip(pattern, values[path].shape, strict=True):
                    if isinstance(symbol, str):
                        sizes[symbol] = size
        return sizes

    @cached_property
    def trace(self) -> Trace:
        """The trace as the runtime needs it: the types of inputs and outputs, and what to do after a run."""
        data = self.data
        graph = Graph([_new_value(type) for *_, type, _ in data["inputs"]])
        graph.outputs = [_new_value(type) for *_, type in data["outputs"]]
        for value, (*_, is_written) in zip(graph.inputs, data["inputs"], strict=True):
            if is_written:
                graph.writes[value] = value

        effects = [self._effect_from_json(*effect) for effect in data["effects"]]
        held_numbers = _FIRST_ARGUMENT + len(self.changed_containers)
        for name, number in data.get("stored", {}).items():
            effects.append(Effect(Target.HOLDER, held_numbers, name, tree_from_json(number)))
        effects.append(Effect(Target.HOLDER, _STATE_ATTRIBUTES, "phase", Constant(self.next_phase)))

        captured = Captured(
            graph,
            self.inputs,
            [Output(owner, is_returned) for owner, is_returned, _ in data["outputs"]],
            tree_from_json(data["result"]),
            ScalarProgram.from_data(data["arithmetic"]),
            effects,
            data["registers"],
            data["counters"],
            {name: value_from_json(fill) for name, fill in data["fills"].items()},
            settings=[Setting(place, key, tree_from_json(value)) for place, key, value in data["tensor_settings"]],
            orders=dict(data["orders"]),
        )
        return Trace(f"variant {self.index}", captured, graph, self.inputs)

    def _effect_from_json(self, target_name: str, place: Any, key: object, *value: object) -> Effect:
        """Decode an effect. One that has no value is a deletion."""
        target = Target[target_name]
        if target is Target.HOLDER:
            place = _HELD_TENSORS if place is None else _FIRST_ARGUMENT + self.changed_containers.index(place)
        return Effect(target, place, value_from_json(key), tree_from_json(value[0]) if value else None)

    def compilation(self, team: Team, runners: Mapping[str, Runner], constants: Mapping[str, Tensor]) -> Compilation:
        """Make this variant ready to run. `runners` has the native code of each graph, by its fingerprint."""
        data, mesh = self.data, self.plan._sharding.mesh
        in_flight = frozenset(data["in_flight"])
        task = Task(self.trace.graph, self.inputs, self.trace.captured.outputs)
        local_outputs = {index: Rows(*map_sizes(rows, parse_size, str)) for index, rows in data["local_outputs"]}
        spec = IOSpec(task, [mesh], in_flight, local_outputs)

        graph = empty_graph(data["code"])
        graph.inputs = list(map(_new_value, data["shards"]))
        for index, type in enumerate(data["constants"]):
            graph.constants[_new_value(type)] = constants[constant_name(data["code"], index)]
        updates = [Update(empty_graph(code), operands) for code, operands in data["updates"]]
        checks = RuntimeChecks(*data["verdict"]) if data["verdict"] else None
        devices = list(map(torch.device, data["devices"]))
        program = Program(mesh, graph, devices, updates, checks, {}, in_flight, {})
        if "patched" in data:
            program.patched = data["patched"]
            program.undos = [Undo(*undo) for undo in data["undos"]]

        script = script_from_json(data["script"]) if "script" in data else None
        executable = Executable(program, team.rank, lambda graph, _: runners[graph.fingerprint], script)
        return Compilation(self.trace.name, Planned(spec, self.plan, program), lambda _: executable, team)


def _type_to_json(value: Value) -> list[Any]:
    return type_to_json(value.type)


def _new_value(data: list[Any]) -> Value:
    return Value(type_from_json(data))
