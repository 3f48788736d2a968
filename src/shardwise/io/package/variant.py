"""A variant: the program for one kind of call in one form of the state, as JSON and back.

Loading rebuilds a `Trace` and a `Compilation`. Their graphs have inputs and outputs, but native code for nodes.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.eager import Runner
from shardwise.backends.executable import Executable
from shardwise.backends.script import script_of
from shardwise.compiler.compilation import Compilation
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.planning import Planned, Team
from shardwise.compiler.search.plan import plan_from_json, plan_to_json
from shardwise.compiler.search.task import Task
from shardwise.compiler.spmd.program import Program, RuntimeChecks, Undo, Update
from shardwise.frontend.scalars.program import ScalarProgram
from shardwise.frontend.trace.captured import Captured, Effect, Setting, Target
from shardwise.frontend.trace.trace import Trace
from shardwise.io.package.arguments import Variables
from shardwise.io.package.scripts import graph_of, script_from_json, script_to_json, type_from_json, type_to_json
from shardwise.io.package.values import builder
from shardwise.ir.graph import Graph, Value
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.size_text import parse_size
from shardwise.ir.layout.sizes import map_sizes
from shardwise.ir.roles import Input, Output, Role, Rows
from shardwise.tensor.shards import Placement


def constant_name(code: str, index: int) -> str:
    return f"shardwise/{code}.constant{index}"


def program_to_json(names: list[str], planned: Planned) -> dict[str, Any]:
    """The part of a variant that comes from its plan. `names` are the inputs'."""
    spec, task, program = planned.spec, planned.spec.task, planned.program
    script = script_of(program.graph)
    return {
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
        **({} if script.is_one_graph else {"script": script_to_json(script)}),
    } | ({"patched": program.patched, "undos": program.undos} if program.patched else {})


class Variant:
    def __init__(self, index: int, data: dict[str, Any]) -> None:
        self.index, self.data = index, data
        self.arguments: dict[str, str] = data["arguments"]  # By path, as `Leaves.described` gives them.
        self.tensors: dict[str, str] = data["tensors"]  # By path, the input's name.
        self.floats: dict[str, str] = data["floats"]  # By path, the live number's name.
        self.fixed_floats: dict[str, float] = data["fixed_floats"]
        self.variables: Variables = data.get("variables", {})
        self.conditions = [Condition(parse_size(test), text) for test, text in data.get("conditions", ())]
        self.floats |= {path: path for path, pattern in self.variables.items() if not pattern}
        self.rows: dict[str, int] = data["rows"]  # Of each `from_local` argument, over all ranks.
        self.numbers: dict[str, float] = data["numbers"]  # As they were at export.
        self.state: dict[str, str] = data["state"]
        self.settings: dict[str, str] = data["settings"]
        self.phase: int = data["phase"]
        self.next_phase: int = data["next_phase"]
        self.plan = plan_from_json(data["plan"])
        sharding = self.plan._sharding
        self.placements = [Placement.of(sharding.mesh, layout) for layout in sharding.arriving]
        self.inputs = [Input(name, Role[role], owner) for name, role, owner, *_ in data["inputs"]]
        written = {name for name, *_, is_written in data["inputs"] if is_written}
        self.written_arguments = {name for name in self.tensors.values() if name in written}
        # These follow the package's own tensors and its phase.
        places = [place for target, place, *_ in data["effects"] if target == Target.HOLDER.name and place is not None]
        self.namespaces: list[str] = list(dict.fromkeys(places))

    def sizes_in(self, values: Mapping[str, Any]) -> dict[str, int]:
        """For arguments that fit its description."""
        pairs = (zip(pattern, values[path].shape, strict=True) for path, pattern in self.variables.items() if pattern)
        return {symbol: size for sizes in pairs for symbol, size in sizes if isinstance(symbol, str)}

    @cached_property
    def trace(self) -> Trace:
        data = self.data
        graph = Graph([_value(type) for *_, type, _ in data["inputs"]])
        graph.outputs = [_value(type) for *_, type in data["outputs"]]
        graph.writes = {value: value for value, input in zip(graph.inputs, data["inputs"], strict=True) if input[-1]}
        new_phase = Effect(Target.HOLDER, 1, "phase", builder(self.next_phase))
        place = 2 + len(self.namespaces)
        stored = [Effect(Target.HOLDER, place, name, builder(value)) for name, value in data.get("stored", {}).items()]
        captured = Captured(
            graph,
            self.inputs,
            [Output(owner, is_returned) for owner, is_returned, _ in data["outputs"]],
            builder(data["result"]),
            ScalarProgram.from_data(data["arithmetic"]),
            [*(self._effect(*effect) for effect in data["effects"]), *stored, new_phase],
            data["registers"],
            data["counters"],
            {name: builder(fill)((), ()) for name, fill in data["fills"].items()},
            settings=[Setting(place, key, builder(value)) for place, key, value in data.get("tensor_settings", ())],
            orders=dict(data.get("orders", ())),
        )
        return Trace(f"variant {self.index}", captured, graph, self.inputs)

    def _effect(self, name: str, place: Any, key: object, *value: object) -> Effect:
        if Target[name] is Target.HOLDER:
            place = 0 if place is None else 2 + self.namespaces.index(place)
        return Effect(Target[name], place, builder(key)((), ()), builder(value[0]) if value else None)

    def compilation(self, team: Team, runners: Mapping[str, Runner], constants: Mapping[str, Tensor]) -> Compilation:
        data, sharding = self.data, self.plan._sharding
        in_flight = frozenset(data["in_flight"])
        task = Task(self.trace.graph, self.inputs, self.trace.captured.outputs)
        spec = IOSpec(
            task,
            [sharding.mesh],
            in_flight,
            {i: Rows(*map_sizes(rows, parse_size, str)) for i, rows in data["local_outputs"]},
        )
        graph = graph_of(data["code"])
        graph.inputs = list(map(_value, data["shards"]))
        graph.constants = {
            _value(type): constants[constant_name(data["code"], index)] for index, type in enumerate(data["constants"])
        }
        updates = [Update(graph_of(code), operands) for code, operands in data["updates"]]
        checks = data["verdict"] and RuntimeChecks(*data["verdict"])
        devices = list(map(torch.device, data["devices"]))
        program = Program(sharding.mesh, graph, devices, updates, checks, {}, in_flight, {})
        program.patched, program.undos = data.get("patched", ()), [Undo(*undo) for undo in data.get("undos", ())]
        script = script_from_json(data["script"]) if "script" in data else None
        executable = Executable(program, team.rank, lambda graph, _: runners[graph.fingerprint], script)
        return Compilation(self.trace.name, Planned(spec, self.plan, program), lambda _: executable, team)


def _type_to_json(value: Value) -> list[Any]:
    return type_to_json(value.type)


def _value(data: list[Any]) -> Value:
    return Value(type_from_json(data))
