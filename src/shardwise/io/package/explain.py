"""A package in a screenful of text, without loading its code."""

import os

from shardwise.io.package.arguments import Parameters
from shardwise.io.package.file import PathLike, open_package
from shardwise.io.package.variant import Variant
from shardwise.units import format_bytes


def explain_package(path: PathLike) -> str:
    """What a package needs in order to run, what it takes and holds, and the plan of each of its calls."""
    with open_package(path) as package:
        manifest = package.manifest()
        state = manifest["state"]
        held = sum(package.unverified(name).nbytes for name in state["devices"])
    variants = [Variant(index, data) for index, data in enumerate(manifest["variants"])]
    parameters, target = Parameters(manifest["parameters"]), manifest["target"]
    needs = [
        f"{variants[0].plan.mesh.size} rank{'s' * (variants[0].plan.mesh.size > 1)}",
        f"torch {target['torch']}",
        target["system"],
        f"a processor with the instructions of {target['processor'] or 'the one that built it'}",
        *(f"a GPU of compute capability {capability}" for capability in target["cuda"]),
        *(f"the operator {name}" for name in manifest["operators"]),
    ]
    owners = [name or "the module" for name in [*state["modules"], *state["optimizers"]]]
    lines = [
        f"Package of {manifest['name']}{parameters}: {format_bytes(os.path.getsize(path))}, format version "
        f"{package.version}.",
        f"Needs {', '.join(needs)}.",
        f"Holds {format_bytes(held)} in {len(state['devices'])} tensors{' of ' * bool(owners)}{', '.join(owners)}.",
    ]
    calls: dict[str, dict[str, Variant]] = {}
    for variant in variants:
        calls.setdefault("\n".join(_inputs(variant, parameters)), {}).setdefault(variant.data["code"], variant)
    for count, (inputs, programs) in enumerate(calls.items(), 1):
        first, *others = programs.values()
        lines += ["", f"Call {count} of {len(calls)} takes:" if inputs else "The call takes no arguments."]
        lines += [*filter(None, [inputs]), str(first.plan)]
        causes = "other sizes or later forms of the state" if first.variables else "later forms of the state"
        lines += [f"For {causes}, this call has {len(others)} more."] * bool(others)
    return "\n".join(lines)


def _inputs(variant: Variant, parameters: Parameters) -> list[str]:
    lines = []
    for path, text in variant.arguments.items():
        if path in variant.fixed_floats:
            text = repr(variant.fixed_floats[path])
        elif path in variant.rows:
            text += f", {variant.rows[path]} rows in all"
        if path not in parameters.defaults or text != repr(parameters.defaults[path]):
            lines.append(f"  {path}: {text}")
    return lines
