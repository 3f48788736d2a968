"""A script as JSON and back. Loaded, its graphs are only the names of their native code."""

from typing import Any

import torch

from shardwise.backends.loop_runner import Passes
from shardwise.backends.script import Script, Step
from shardwise.ir.graph import Graph, TensorType
from shardwise.ir.layout.layout import Split
from shardwise.ir.layout.size_text import parse_size


def graph_of(code: str) -> Graph:
    graph = Graph()
    graph.fingerprint = code
    return graph


def type_to_json(type: TensorType) -> list[Any]:
    return [type.shape, str(type.dtype).removeprefix("torch."), type.device.type]


def type_from_json(data: list[Any]) -> TensorType:
    shape, dtype, device = data
    return TensorType(tuple(map(parse_size, shape)), getattr(torch, dtype), torch.device(device))


def script_to_json(script: Script) -> dict[str, Any]:
    steps = []
    for operands, results, code, names, passes, body in script.steps:
        step: dict[str, Any] = {"operands": operands, "results": results}
        if code is not None:
            step |= {"code": code.fingerprint, "names": names}
        elif passes is not None and body is not None:
            types, devices = list(map(type_to_json, passes.types)), [device.type for device in passes.devices]
            step |= {"passes": [*passes[:3], types, devices], "body": script_to_json(body)}
        steps.append(step)
    return {"steps": steps, "outputs": script.outputs, "lengths": list(script.lengths.items()), "inputs": script.inputs}


def script_from_json(data: dict[str, Any]) -> Script:
    return Script(list(map(_step, data["steps"])), data["outputs"], dict(data["lengths"]), data["inputs"])


def _step(data: dict[str, Any]) -> Step:
    step = Step(data["operands"], data["results"])
    if "code" in data:
        return step._replace(code=graph_of(data["code"]), names=data["names"])
    if "passes" not in data:
        return step
    count, takes, gives, types, devices = data["passes"]
    ends = list(map(_split, takes)), list(map(_split, gives))
    passes = Passes(count, *ends, list(map(type_from_json, types)), list(map(torch.device, devices)))
    return step._replace(passes=passes, body=script_from_json(data["body"]))


def _split(data: Any) -> Any:
    return Split(data[0], parse_size(data[1]), parse_size(data[2]), tuple(data[3])) if isinstance(data, list) else data
