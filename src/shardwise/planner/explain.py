"""A plan in a screenful of text."""

import os
import re
from typing import TYPE_CHECKING

from shardwise.planner.hardware import format_bytes

if TYPE_CHECKING:
    from shardwise.planner.plan import Collective, Plan

_MOST_LAYOUTS, _MOST_COLLECTIVES = 20, 10
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def explain(plan: "Plan") -> str:
    lines = [
        f"Plan for {plan.mesh}. Predicted for each rank: {format_seconds(plan.seconds)} a step "
        f"({format_seconds(plan.waiting_seconds)} of it on transfers), {format_bytes(plan.peak_bytes)} at peak, "
        f"{plan.flops / 1e9:,.4g} GFLOP.",
        "Layouts, one entry for each mesh axis (R: replicated; S0: split along dimension 0):",
        *_table(_layout_rows(plan.layouts), _MOST_LAYOUTS, "plan.layouts"),
        "Collectives:" if plan.collectives else "Collectives: none.",
        *_table(_collective_rows(plan), _MOST_COLLECTIVES, "plan.collectives"),
    ]
    if plan.fallbacks:
        lines.append(f"Run whole, for lack of a rule: {', '.join(plan.fallbacks)}")
    if plan.gap > 0.01:
        lines.append(f"The search ran out of time. The best plan may be up to {plan.gap:.0%} faster.")
    return "\n".join(lines)


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} us"


def _layout_rows(layouts: dict[str, str]) -> list[list[str]]:
    """Repeated layers that are laid out alike fold into one row."""
    names: dict[tuple[str, str], list[str]] = {}
    for name, layout in layouts.items():
        names.setdefault((_LAYER_NUMBER.sub("*", name), layout), []).append(name)
    rows = [
        [pattern, layout, f"x{len(members)}"] if len(members) > 1 else [members[0], layout, ""]
        for (pattern, layout), members in names.items()
    ]
    return sorted(rows, key=lambda row: "S" not in row[1]) if len(rows) > _MOST_LAYOUTS else rows


def _collective_rows(plan: "Plan") -> list[list[str]]:
    groups: dict[tuple[str, tuple[int, ...], str], list[Collective]] = {}
    for collective in plan.collectives:
        groups.setdefault((collective.kind, collective.axes, collective.source), []).append(collective)
    rows = []
    for (kind, axes, source), members in sorted(groups.items(), key=lambda item: -sum(c.seconds for c in item[1])):
        names = [plan.mesh.names[axis] if plan.mesh.names else str(axis) for axis in axes]
        size, seconds = sum(c.bytes for c in members), sum(c.seconds for c in members)
        where = os.path.basename(source) or "(the step's inputs or checks)"
        rows.append(
            [f"{len(members)} {kind}", f"axis {'+'.join(names)}", format_bytes(size), format_seconds(seconds), where]
        )
    return rows


def _table(rows: list[list[str]], most: int, where: str) -> list[str]:
    shown = rows[:most]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    return lines + ([f"  and {len(rows) - most} more rows; see {where}"] if len(rows) > most else [])
