"""The `Plan`, which is a sharding with its predicted costs, and the JSON file in which it is saved.

A run follows only the file's sharding and its memory budget. The other fields describe that sharding, so editing one
would have no effect. They carry checksums, so that such an edit is refused instead of ignored.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from shardwise.compiler.search.explain import explain
from shardwise.compiler.search.hardware import Hardware
from shardwise.compiler.search.page import page
from shardwise.compiler.search.prediction import Collective, Pieces, Prediction, Repetition
from shardwise.compiler.search.task import Sharding
from shardwise.compiler.search.verify import EDIT_REMEDY
from shardwise.errors import FormatError, PlanError
from shardwise.folders import replace_file
from shardwise.ir.layout.layout import Layout, Split
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.size_text import is_symbol_name, parse_size
from shardwise.ir.layout.sizes import Symbol, map_sizes
from shardwise.paths import local_path
from shardwise.units import parse_bytes

FORMAT = "shardwise plan"
# Plans are written in this version, and all earlier ones load. Version 2 added variable sizes, and version 3 added
# loops, repeated work and experts.
FORMAT_VERSION = 3
MAX_FILE_BYTES = 2**28


@dataclass(frozen=True, repr=False)
class Plan(Prediction):
    """How a step is sharded. All figures are predictions, for one rank and one call."""

    _sharding: Sharding

    def __post_init__(self) -> None:
        if self.mesh.shape != self._sharding.mesh.shape:
            raise PlanError(f"a plan for {self._sharding.mesh} cannot run on {self.mesh}. {EDIT_REMEDY}")
        # The sharding shares the `layouts` dictionary, so that an edit of it is found when the plan is verified.
        object.__setattr__(self, "_sharding", self._sharding._replace(shown=self.layouts))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def sizes(self) -> dict[str, int]:
        """For each variable size, by its name in the printed plan, the value that the figures are for."""
        return {symbol.name: symbol.planned for symbol in self._sharding.symbols}

    def __str__(self) -> str:
        return explain(self)

    def __repr__(self) -> str:
        return f"<Plan on {self.mesh}: {len(self.collectives)} collectives, {self.seconds * 1e3:.3g} ms>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as `.json`, for `Plan.load`, or as one self-contained `.html` page, for people."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".json", ".html", ".htm"):
            raise ValueError(f"a plan is saved as JSON or as a page, so {os.fspath(path)!r} must end in .json or .html")
        text = json.dumps(_with_checksums(plan_to_json(self))) if suffix == ".json" else page(self)
        replace_file(local_path(path), text.encode(errors="backslashreplace") + b"\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Read a saved plan. Pass it to `sw.compile(..., plan=plan)` to run it without a search."""
        name = os.fspath(path)
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise FormatError(f"{name} is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a plan")
        try:
            data = json.loads(Path(path).read_bytes())
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise FormatError(f"{name} is not a shardwise plan. Pass a file that Plan.save wrote.")
            if data["version"] > FORMAT_VERSION:
                raise FormatError(
                    f"{name} has format version {data['version']}, and this shardwise reads up to {FORMAT_VERSION}. "
                    "Upgrade shardwise."
                )
            plan = plan_from_json(data)
            if edited := _edited_fields(data, plan):
                raise FormatError(
                    f"{name} was edited or damaged in {', '.join(map(repr, edited))}, which a run would not follow. "
                    f"{EDIT_REMEDY}"
                )
            return plan
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
            raise FormatError(f"{name} is damaged ({type(error).__name__}: {error}). Save the plan again.") from None


# The names of a Plan's numbers, of its lists that are stored only if they have entries, and of a Sharding's lists.
_FIGURES = ("seconds", "waiting_seconds", "peak_bytes", "flops", "gap", "recomputed_flops")
_NOTES = ("loops", "repeated")
_LAYOUT_LISTS = ("arriving", "held", "strategies", "outputs")


def _with_checksums(data: dict[str, Any]) -> dict[str, Any]:
    """Add a checksum for each field that only describes the plan. A run obeys the budget and verifies the sharding."""
    text = json.dumps(data | {"mesh": data["sharding"]["mesh"], "sharding": None})
    checksums = {
        name: hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=4).hexdigest()
        for name, value in json.loads(text, parse_int=float).items()  # Tools that rewrite JSON turn 1.0 into 1.
        if name not in ("format", "version", "memory", "sharding")
    }
    return data | {"checksums": checksums}


def _edited_fields(data: dict[str, Any], plan: Plan) -> list[str]:
    """Return the names of the file's fields that were changed or added since it was saved."""
    saved = dict(data.get("checksums", {}))  # Some files of version 1 have none.
    found = _with_checksums(data)["checksums"]
    edited = {name for name in saved if found.get(name) != saved[name]}
    if plan.layouts.keys() != plan._types.keys():
        edited.add("layouts")
    unknown = data.keys() - {*plan_to_json(plan), "checksums"}
    return sorted(edited | unknown)


def sharding_to_json(sharding: Sharding) -> dict[str, Any]:
    """Convert a sharding to plain data. Each distinct layout is stored once, in a table that the lists point into."""
    table: dict[Layout, int] = {}
    indices = {}
    for name in _LAYOUT_LISTS:
        indices[name] = [table.setdefault(layout, len(table)) for layout in getattr(sharding, name)]
    mesh = sharding.mesh
    data = {"mesh": mesh.shape, "axis_names": mesh.names, "table": map_sizes(list(table), str), **indices}
    if sharding.symbols:
        data["symbols"] = sharding.symbols
    return data


def sharding_from_json(data: dict[str, Any], symbols: dict[str, Symbol] | None = None) -> Sharding:
    """Rebuild a sharding from plain data. If `symbols` are given, its variable sizes are those, not the stored ones."""
    own = {name: Symbol(name, int(seen), int(planned)) for name, seen, planned in data.get("symbols", ())}
    if not all(map(is_symbol_name, own)):
        raise ValueError(f"{list(own)} are not the names of sizes")

    def split(dim: int, outer: int | str, inner: int | str, axes: list[int]) -> Split:
        return Split(
            int(dim), parse_size(outer, symbols or own), parse_size(inner, symbols or own), tuple(map(int, axes))
        )

    names = data["axis_names"]
    mesh = Mesh(**dict(zip(names, data["mesh"], strict=True))) if names else Mesh(*data["mesh"])
    table = [Layout.of([split(*entry) for entry in splits], map(int, pending)) for splits, pending in data["table"]]
    arriving, held, strategies, outputs = ([table[index] for index in data[name]] for name in _LAYOUT_LISTS)
    return Sharding(mesh, arriving, held, strategies, outputs, symbols=tuple(own.values()))


def plan_to_json(plan: Plan) -> dict[str, Any]:
    """Convert a plan to plain data, in the current format."""
    notes = {name: list(map(asdict, entries)) for name in _NOTES if (entries := getattr(plan, name))}
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        **notes,
        "fingerprint": plan.fingerprint,
        **{
            name: getattr(plan, name)
            for name in (*_FIGURES, "layouts", "fallbacks", "timed_out", "memory", "peak_parts")
        },
        "memory_curve": plan._memory_curve,
        "types": plan._types,
        "hardware": asdict(plan.hardware),
        "collectives": [asdict(collective) for collective in plan.collectives],
        "sharding": sharding_to_json(plan._sharding),
    }


def plan_from_json(data: dict[str, Any]) -> Plan:
    """Rebuild a plan from any version's data. Raise ValueError, LookupError or TypeError if that is malformed."""
    sharding = sharding_from_json(data["sharding"])
    return Plan(
        mesh=sharding.mesh,
        layouts=_texts(data["layouts"]),
        collectives=[_collective(entry, sharding.mesh) for entry in data["collectives"]],
        fallbacks=list(map(str, data["fallbacks"])),
        hardware=Hardware(**data["hardware"]),
        timed_out=bool(data["timed_out"]),
        fingerprint=str(data["fingerprint"]),
        memory=parse_bytes(data["memory"]),
        peak_parts={name: _amount(size) for name, size in dict(data["peak_parts"]).items()},
        _memory_curve=[(_amount(time), _amount(size)) for time, size in data["memory_curve"]],
        _types=_texts(data["types"]),
        _sharding=sharding,
        **{name: _amount(data[name]) for name in _FIGURES},
        loops=tuple(_note(Pieces, entry) for entry in data.get("loops", ())),
        repeated=tuple(_note(Repetition, entry) for entry in data.get("repeated", ())),
    )


def _note(kind: Any, entry: dict[str, Any]) -> Any:
    """Rebuild a `Pieces` or a `Repetition`, whose fields are all strings or amounts."""
    values = [str(entry[field.name]) if field.type is str else _amount(entry[field.name]) for field in fields(kind)]
    return kind(*values)


def _collective(entry: dict[str, Any], mesh: Mesh) -> Collective:
    begins, lasts = map(_amount, entry["stall"])
    known = {name: _amount(entry[name]) for name in ("bytes", "seconds", "tensors", "ends_at")}
    known |= {name: str(entry[name]) for name in ("kind", "source", "reason")}
    axes = tuple(range(mesh.ndim)[axis] for axis in entry["axes"])  # Indexing refuses an axis that the mesh lacks.
    return Collective(axes=axes, stall=(begins, lasts), **known)


def _amount(number: Any) -> Any:
    """Return a number from the file, after checking that it is neither negative nor absurdly large."""
    if not 0 <= number < 1e30:
        raise ValueError(f"{number!r} is not an amount")
    return number


def _texts(entries: Any) -> dict[str, str]:
    return {str(name): str(text) for name, text in dict(entries).items()}
