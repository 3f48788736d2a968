"""The text that `shardwise explain` shows for a package. None of the package's code is loaded."""

import os
from typing import Any

from shardwise.io.package.arguments import FunctionParameters
from shardwise.io.package.file import PathLike, open_package
from shardwise.io.package.variant import Variant
from shardwise.units import format_bytes


def explain_package(path: PathLike) -> str:
    """Describe what a package needs in order to run, what it takes and holds, and the plan of each of its calls."""
    with open_package(path) as package:
        manifest = package.manifest()
        state = manifest["state"]
        held_bytes = sum(package.unverified(name).nbytes for name in state["devices"])
    variants = [Variant(index, data) for index, data in enumerate(manifest["variants"])]
    parameters = FunctionParameters(manifest["parameters"])
    holds = f"{format_bytes(held_bytes)} in {len(state['devices'])} tensors"
    if owners := [name or "the module" for name in [*state["modules"], *state["optimizers"]]]:
        holds += f" of {', '.join(owners)}"
    lines = [
        f"Package of {manifest['name']}{parameters}: {format_bytes(os.path.getsize(path))}, format version "
        f"{package.version}.",
        f"Needs {', '.join(_requirements(manifest, variants[0].plan.mesh.size))}.",
        f"Holds {holds}.",
    ]

    # By the text of the arguments, and then by the fingerprint of the code: the first variant with both.
    calls: dict[str, dict[str, Variant]] = {}
    for variant in variants:
        arguments = "\n".join(_argument_lines(variant, parameters))
        calls.setdefault(arguments, {}).setdefault(variant.data["code"], variant)
    for count, (arguments, programs) in enumerate(calls.items(), 1):
        first, *others = programs.values()
        lines.append("")
        if arguments:
            lines += [f"Call {count} of {len(calls)} takes:", arguments]
        else:
            lines.append("The call takes no arguments.")
        lines.append(str(first.plan))
        if others:
            causes = "other sizes or later forms of the state" if first.variables else "later forms of the state"
            lines.append(f"For {causes}, this call has {len(others)} more.")
    return "\n".join(lines)


def _requirements(manifest: dict[str, Any], ranks: int) -> list[str]:
    target = manifest["target"]
    return [
        "1 rank" if ranks == 1 else f"{ranks} ranks",
        f"torch {target['torch']}",
        target["system"],
        f"a processor with the instructions of {target['processor'] or 'the one that built it'}",
        *(f"a GPU of compute capability {capability}" for capability in target["cuda"]),
        *(f"the operator {name}" for name in manifest["operators"]),
    ]


def _argument_lines(variant: Variant, parameters: FunctionParameters) -> list[str]:
    """Return a line for each leaf of the arguments that does not have its default value."""
    lines = []
    for path, text in variant.arguments.items():
        if path in variant.fixed_floats:
            text = repr(variant.fixed_floats[path])
        elif path in variant.rows:
            text += f", {variant.rows[path]} rows in all"
        if path not in parameters.defaults or text != repr(parameters.defaults[path]):
            lines.append(f"  {path}: {text}")
    return lines
