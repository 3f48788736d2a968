"""A script (backends/script.py) as JSON and back. A script lists a program's compiled parts and the loops around them.

The graphs of a loaded script are empty. Their fingerprints name the native code that runs in their place.
"""

from typing import Any

import torch

from shardwise.backends.loop_runner import LoopSpec
from shardwise.backends.script import Script, ScriptStep
from shardwise.ir.graph import Graph, TensorType
from shardwise.ir.layout.layout import Split
from shardwise.ir.layout.size_text import parse_size


def empty_graph(fingerprint: str) -> Graph:
    """Return a graph with no nodes, which stands for the native code of this name."""
    graph = Graph()
    graph.fingerprint = fingerprint
    return graph


def type_to_json(type: TensorType) -> list[Any]:
    return [type.shape, str(type.dtype).removeprefix("torch."), type.device.type]


def type_from_json(data: list[Any]) -> TensorType:
    shape, dtype, device = data
    return TensorType(tuple(map(parse_size, shape)), getattr(torch, dtype), torch.device(device))


def script_to_json(script: Script) -> dict[str, Any]:
    steps = []
    for operands, results, code, names, numbers, passes, body, handed_over in script.steps:
        step: dict[str, Any] = {"operands": operands, "results": results}
        if code is not None:
            step["code"] = code.fingerprint
            step["names"] = names
            step["numbers"] = dict(numbers)
            step["handed_over"] = handed_over
        elif passes is not None and body is not None:
            step["passes"] = _loop_to_json(passes)
            step["body"] = script_to_json(body)
        steps.append(step)
    return {"steps": steps, "outputs": script.outputs, "lengths": list(script.lengths.items()), "inputs": script.inputs}


def script_from_json(data: dict[str, Any]) -> Script:
    return Script(list(map(_step_from_json, data["steps"])), data["outputs"], dict(data["lengths"]), data["inputs"])


def _step_from_json(data: dict[str, Any]) -> ScriptStep:
    operands, results = data["operands"], data["results"]
    if "code" in data:
        code = empty_graph(data["code"])
        return ScriptStep(operands, results, code, data["names"], data["numbers"], handed_over=data["handed_over"])
    if "passes" in data:
        return ScriptStep(
            operands, results, passes=_loop_from_json(data["passes"]), body=script_from_json(data["body"])
        )
    return ScriptStep(operands, results)


def _loop_to_json(loop: LoopSpec) -> list[Any]:
    count, takes, gives, types, devices = loop
    return [count, takes, gives, list(map(type_to_json, types)), [device.type for device in devices]]


def _loop_from_json(data: list[Any]) -> LoopSpec:
    count, takes, gives, types, devices = data
    return LoopSpec(
        count,
        list(map(_split_from_json, takes)),
        list(map(_split_from_json, gives)),
        list(map(type_from_json, types)),
        list(map(torch.device, devices)),
    )


def _split_from_json(data: Any) -> Any:
    """Decode how a loop splits an operand or a result. One that is not split has None or a string instead."""
    if not isinstance(data, list):
        return data
    return Split(data[0], parse_size(data[1]), parse_size(data[2]), tuple(data[3]))
