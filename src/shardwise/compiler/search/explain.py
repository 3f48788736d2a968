"""Describing a plan in a screenful of text. `page.py` uses the same formats and groupings."""

import math
import os
import re
from collections.abc import Callable
from typing import Any

from shardwise.compiler.search.prediction import Collective, Pieces, Prediction
from shardwise.units import format_bytes

# The most entries of each kind that are printed.
_MOST_LAYOUTS = 20
_MOST_COLLECTIVES = 10
_MOST_PARTS = 5  # Loops, and parts of the peak.
_MOST_NAMED = 3  # Assumed branches, and repeated operators.
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # A part of a dotted name that is all digits.


def explain(plan: Prediction) -> str:
    """Return the text that `print(plan)` shows."""
    lines = [
        f"Plan for {plan.mesh}. Predicted for each rank: {format_seconds(plan.seconds)} a step "
        f"({format_seconds(plan.waiting_seconds)} waiting on transfers), {format_bytes(plan.peak_bytes)} at peak, "
        f"{format_flops(plan.flops)}.",
        "Layouts, one entry for each mesh axis (R: replicated; S0: split along dimension 0):",
        *_table(_layout_rows(plan), _MOST_LAYOUTS, "plan.layouts"),
        "Collectives:" if plan.collectives else "Collectives: none.",
        *_table(_collective_rows(plan), _MOST_COLLECTIVES, "plan.collectives"),
    ]
    if plan.loops:
        lines.append("Loops, which do work a piece at a time:")
        lines += _table(loop_rows(plan), _MOST_PARTS, "plan.loops")
    return "\n".join(lines + caveats(plan))


def caveats(plan: Prediction) -> list[str]:
    """Return a sentence for each thing that a reader of the figures should know, such as work that ranks repeat."""
    lines = []
    if plan.sizes:
        lines.append(f"Sizes vary. The figures are for {', '.join(f'{name} = {n}' for name, n in plan.sizes.items())}.")
    if plan.assumed:
        branches = ", ".join(plan.assumed[:_MOST_NAMED])
        if len(plan.assumed) > _MOST_NAMED:
            branches += f" and {len(plan.assumed) - _MOST_NAMED} more"
        lines.append(
            "The step branches on tensors. This is the default path, that of finite numbers and full masks: "
            f"{branches}."
        )
    if plan.recomputed_flops:
        lines.append(f"To save memory, {plan.recomputed_flops / plan.flops:.0%} of the arithmetic is recomputation.")
    if plan.repeated:
        named = [
            f"{each.operator} at {os.path.basename(each.source)}, on {each.ranks} ranks ({each.flops / plan.flops:.0%})"
            for each in plan.repeated[:_MOST_NAMED]
        ]
        if len(plan.repeated) > _MOST_NAMED:
            named.append(f"and {len(plan.repeated) - _MOST_NAMED} more")
        share = sum(each.flops for each in plan.repeated) / plan.flops
        lines.append(f"Ranks repeat {share:.0%} of the arithmetic: {'; '.join(named)}.")
    if plan.fallbacks:
        lines.append(f"Run whole, for lack of a rule: {', '.join(plan.fallbacks)}")
    if plan.timed_out:
        lines.append(f"The search ran out of time. The best plan may cost up to {plan.gap:.0%} less.")
    return lines


def explain_misfit(smallest: Prediction, memory: int, verdict: str) -> str:
    """Write the error for a plan that exceeds `memory`: the `verdict`, what takes the room, and what would help."""
    parts = [f"{format_bytes(size)} is {name}" for name, size in list(smallest.peak_parts.items())[:_MOST_PARTS]]
    state = sum(smallest.peak_parts.get(name, 0) for name in ("parameters", "gradients", "optimizer state"))
    ranks = smallest.mesh.size * 2 ** math.ceil(math.log2(smallest.peak_bytes / memory))
    other = "a smaller dtype or optimizer" if 2 * state > smallest.peak_bytes else "smaller samples or a smaller dtype"
    unit, name = (2**30, "GiB") if smallest.peak_bytes > 2**34 else (2**20, "MiB")
    return (
        f"{verdict} in {format_bytes(memory)} per rank on {smallest.mesh}; the smallest needs "
        f"{format_bytes(smallest.peak_bytes)}.\n  {', '.join(parts)}.\n"
        f'  Use more ranks ({ranks} may do), {other}, or memory="{math.ceil(smallest.peak_bytes / unit)}{name}".'
    )


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} us"


def format_flops(flops: float) -> str:
    return f"{flops / 1e12:,.1f} TFLOP" if flops >= 1e12 else f"{flops / 1e9:.4g} GFLOP"


def without_layer_numbers(text: str) -> str:
    """Turn `blocks.3.weight` into `blocks.*.weight`."""
    return _LAYER_NUMBER.sub("*", text)


def folded_layouts(plan: Prediction) -> list[tuple[str, list[str]]]:
    """Group the tensors of repeated layers that have one type and layout. Return each group's pattern and names."""
    names: dict[tuple[str, str, str], list[str]] = {}
    for name, layout in plan.layouts.items():
        names.setdefault((without_layer_numbers(name), layout, plan._types.get(name, "")), []).append(name)
    return [(pattern if len(members) > 1 else members[0], members) for (pattern, *_), members in names.items()]


def grouped_collectives(plan: Prediction, key: Callable[[Collective], Any]) -> list[list[Collective]]:
    """Group the collectives that have the same kind, axes and `key`. The group that takes longest comes first."""
    groups: dict[Any, list[Collective]] = {}
    for collective in plan.collectives:
        groups.setdefault((collective.kind, collective.axes, key(collective)), []).append(collective)
    return sorted(groups.values(), key=lambda members: -sum(collective.seconds for collective in members))


def format_axes(plan: Prediction, axes: tuple[int, ...]) -> str:
    return "axis " + "+".join(plan.mesh.names[axis] if plan.mesh.names else str(axis) for axis in axes)


def format_source(collective: Collective) -> str:
    return os.path.basename(collective.source) or "(the step's inputs or checks)"


def _layout_rows(plan: Prediction) -> list[list[str]]:
    """If there are too many rows to show, those of split tensors come first."""
    rows = [
        [pattern, plan.layouts[members[0]], f"x{len(members)}" if len(members) > 1 else ""]
        for pattern, members in folded_layouts(plan)
    ]
    return sorted(rows, key=lambda row: "S" not in row[1]) if len(rows) > _MOST_LAYOUTS else rows


def loop_rows(plan: Prediction) -> list[list[str]]:
    """Return the rows of the table of loops. Equal loops, as in repeated layers, share a row."""
    groups: dict[tuple[int, int, str, str], list[Pieces]] = {}
    for loop in plan.loops:
        groups.setdefault((loop.depth, loop.passes, loop.tensor, loop.source), []).append(loop)
    rows = []
    for (depth, passes, tensor, source), members in groups.items():
        what = f"{len(members)} of {passes} passes"
        if depth:
            what += " inside another"
        seconds = format_seconds(sum(loop.seconds for loop in members))
        rows.append([what, f"never holding all of {tensor}", seconds, os.path.basename(source)])
    return rows


def _collective_rows(plan: Prediction) -> list[list[str]]:
    return [
        [
            f"{len(members)} {members[0].kind}",
            format_axes(plan, members[0].axes),
            format_bytes(sum(collective.bytes for collective in members)),
            format_seconds(sum(collective.seconds for collective in members)),
            format_source(members[0]),
        ]
        for members in grouped_collectives(plan, lambda collective: collective.source)
    ]


def _table(rows: list[list[str]], most: int, where: str) -> list[str]:
    """Align at most `most` rows in columns. If there are more, say that the rest are in `where`."""
    shown = rows[:most]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if len(rows) > most:
        lines.append(f"  and {len(rows) - most} more rows; see {where}")
    return lines
