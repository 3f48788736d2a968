"""Showing a plan as one self-contained HTML page. It has no scripts, and loads nothing."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files

from shardwise.compiler.search import explain
from shardwise.compiler.search.explain import format_axes, format_flops, format_seconds, format_source
from shardwise.compiler.search.prediction import Collective, Prediction
from shardwise.units import format_bytes

# The charts' measures, in SVG units.
_LEFT = 80  # The margin for labels.
_WIDTH = 960
_LANE = 26  # The height of one row of the timeline.
_CHART_HEIGHT = 130
_TICKS = 4  # How many intervals the time axis has.


class _Markup(str):
    """HTML that `_tag` made. Every other string is text, and is escaped."""


def _tag(name: str, /, *children: object, **attributes: object) -> _Markup:
    """Make an HTML element. In the name of an attribute, a trailing `_` is dropped and any other becomes `-`."""

    def text(item: object) -> str:
        if isinstance(item, _Markup):
            return item
        return escape(f"{item:.2f}" if isinstance(item, float) else str(item))

    opening = "".join(f' {key.strip("_").replace("_", "-")}="{text(value)}"' for key, value in attributes.items())
    return _Markup(f"<{name}{opening}>{''.join(map(text, children))}</{name}>")


def page(plan: Prediction) -> str:
    """Return the HTML that `plan.save("plan.html")` writes."""
    title = f"Plan for {plan.mesh}"
    hardware = plan.hardware
    figures = {
        "A step": format_seconds(plan.seconds),
        "Waiting on collectives": format_seconds(plan.waiting_seconds),
        "Peak memory": format_bytes(plan.peak_bytes),
        "Arithmetic": format_flops(plan.flops),
        "Collectives": f"{len(plan.collectives):,}",
    }
    kinds = sorted({collective.kind for collective in plan.collectives})
    keys = {"compute": "compute", "stall": "waiting", **{kind: kind for kind in kinds}}
    parts = [
        [name, format_bytes(size), _tag("meter", value=size, max=plan.peak_bytes)]
        for name, size in plan.peak_parts.items()
    ]
    body = _tag(
        "body",
        _tag("h1", title),
        _tag(
            "p",
            f"Predictions for one of {plan.mesh.size} ranks, each with {format_flops(hardware.flops)}/s and a link of "
            f"{format_bytes(hardware.link_bandwidth)}/s. Nothing here was measured.",
        ),
        _tag("dl", *(_tag("div", _tag("dt", name), _tag("dd", value)) for name, value in figures.items())),
        *(_tag("p", caveat, class_="caveat") for caveat in explain.caveats(plan)),
        _tag("h2", "Timeline"),
        _tag("p", *(_tag("span", text, class_=f"key {name}") for name, text in keys.items()), "Click a collective."),
        _timeline(plan),
        _tag("h2", "Memory"),
        _memory_chart(plan),
        _table("peak", ["At the peak", "Size", "Share"], parts),
        *_loops(plan),
        _tag("h2", "Layouts"),
        _tag("p", "One entry for each mesh axis. R is replicated, and S0 is split along dimension 0."),
        _layouts(plan),
        _tag("h2", "Collectives"),
        *_collectives(plan),
    )
    style = _tag("style", _Markup(files("shardwise.compiler.search").joinpath("page.css").read_text(encoding="utf-8")))
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"{_tag('title', title)}{style}</head>{body}</html>"
    )


def _x(plan: Prediction, seconds: float) -> float:
    """Return the horizontal position of a time in the step."""
    return _LEFT + _WIDTH * seconds / (plan.seconds or 1)


def _chart(plan: Prediction, name: str, height: int, marks: Iterable[_Markup]) -> _Markup:
    """Make an SVG chart of `marks`, whose horizontal axis is the step's time."""
    axis = []
    for tick in range(_TICKS + 1):
        seconds = plan.seconds * tick / _TICKS
        x = _x(plan, seconds)
        anchor = "end" if tick == _TICKS else "middle"
        axis += [_tag("line", x1=x, x2=x, y1=0, y2=height + 3)]
        axis += [_tag("text", format_seconds(seconds) if tick else "0", x=x, y=height + 16, text_anchor=anchor)]
    box = f"0 0 {_LEFT + _WIDTH + 4} {height + 20}"
    return _tag("svg", *axis, *marks, id=name, viewBox=box, role="group", aria_label=f"{name} of the step")


def _timeline(plan: Prediction) -> _Markup:
    """Draw one lane for compute, one for each set of mesh axes that communicates, and one for each depth of loops."""
    lanes = {axes: lane for lane, axes in enumerate(sorted({c.axes for c in plan.collectives}), 1)}

    def bar(lane: int, begins: float, lasts: float, kind: str, min_width: float = 0.0) -> _Markup:
        width = max(_x(plan, lasts) - _LEFT, min_width)
        return _tag("rect", x=_x(plan, begins), y=lane * _LANE + 3, width=width, height=_LANE - 6, class_=kind)

    marks = [_tag("text", "compute", x=0, y=17), bar(0, 0, plan.seconds, "compute")]
    marks += [_tag("text", format_axes(plan, axes), x=0, y=lane * _LANE + 17) for axes, lane in lanes.items()]
    for index, each in enumerate(plan.collectives):
        tip = _tag("title", f"{each.kind}, {format_bytes(each.bytes)}, {format_seconds(each.seconds)}. {each.reason}")
        collective = bar(lanes[each.axes], each.ends_at - each.seconds, each.seconds, each.kind, min_width=0.6)
        stall = [bar(0, *each.stall, "stall")] if each.stall[1] else []
        marks.append(_tag("a", tip, collective, *stall, href=f"#collective-{index}"))
    for loop in plan.loops:
        tip = _tag("title", f"{loop.passes} passes, never holding all of {loop.tensor}.")
        marks.append(
            _tag("a", tip, bar(len(lanes) + 1 + loop.depth, loop.begins_at, loop.seconds, "loop", 0.6), href="#loops")
        )
    depths = sorted({loop.depth for loop in plan.loops})
    marks += [_tag("text", "loops", x=0, y=(len(lanes) + 1 + depth) * _LANE + 17) for depth in depths]
    return _chart(plan, "timeline", (len(lanes) + 1 + len(depths)) * _LANE, marks)


def _memory_chart(plan: Prediction) -> _Markup:
    """Draw the memory held over the step, with the budget if that is near enough to show."""
    budget = plan.memory if plan.memory and plan.memory < 2 * plan.peak_bytes else 0
    top = 1.1 * max(plan.peak_bytes, budget, 1)

    def y(size: float) -> float:
        return _CHART_HEIGHT * (1 - size / top)

    steps = "".join(f"H{_x(plan, seconds):.1f}V{y(size):.1f}" for seconds, size in plan._memory_curve)
    marks = [_tag("path", d=f"M{_LEFT} {y(0)}{steps}H{_LEFT + _WIDTH}V{y(0)}Z", class_="memory")]
    for size in (plan.peak_bytes, plan.peak_bytes / 2):
        marks.append(_tag("text", format_bytes(size), x=0, y=y(size) + 4))
    if budget:
        marks.append(_tag("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=y(budget), y2=y(budget), class_="budget"))
        label = f"budget: {format_bytes(budget)}"
        marks.append(_tag("text", label, x=_LEFT + _WIDTH - 4, y=y(budget) + 14, text_anchor="end"))
    return _chart(plan, "memory", _CHART_HEIGHT, marks)


def _loops(plan: Prediction) -> list[_Markup]:
    if not plan.loops:
        return []
    return [_tag("h2", "Loops"), _table("loops", ["Loops", "Why", "Time", "Source"], explain.loop_rows(plan))]


def _layouts(plan: Prediction) -> _Markup:
    rows = []
    for pattern, members in explain.folded_layouts(plan):
        module, _, tensor = pattern.rpartition(".")
        kind, layout = plan._types.get(members[0], ""), plan.layouts[members[0]]
        rows.append([_tag("code", module), _tag("code", tensor), len(members), kind, _tag("b", layout)])
    return _table("layouts", ["Module", "Tensor", "Count", "Type", "Layout"], rows)


def _collectives(plan: Prediction) -> list[_Markup]:
    """Make a table of the collectives grouped over repeated layers, and a collapsed one that lists each."""

    def row(members: list[Collective], reason: str) -> list[object]:
        first = members[0]
        return [
            _tag("span", first.kind, class_=f"key {first.kind}"),
            format_axes(plan, first.axes),
            format_bytes(sum(each.bytes for each in members)),
            format_seconds(sum(each.seconds for each in members)),
            format_seconds(sum(each.stall[1] for each in members)),
            _tag("span", format_source(first), title=first.source),
            reason,
        ]

    fold = explain.without_layer_numbers
    groups = explain.grouped_collectives(plan, lambda each: (each.source, fold(each.reason)))
    folded = []
    for group in groups:
        reason = fold(group[0].reason) if len(group) > 1 else group[0].reason
        folded.append([len(group), *row(group, reason)])
    every = [[each.tensors, *row([each], each.reason)] for each in plan.collectives]
    headings = ["Kind", "Among", "Size", "Time", "Waiting", "Source", "Why"]
    return [
        _table("group", ["Count", *headings], folded),
        _tag("details", _tag("summary", "Each one, in order"), _table("collective", ["Tensors", *headings], every)),
    ]


def _table(name: str, headings: list[str], rows: Iterable[Iterable[object]]) -> _Markup:
    head = _tag("thead", _tag("tr", *(_tag("th", heading) for heading in headings)))
    lines = (_tag("tr", *(_tag("td", cell) for cell in row), id=f"{name}-{index}") for index, row in enumerate(rows))
    return _tag("div", _tag("table", head, _tag("tbody", *lines), id=name), class_="scrolls")
