import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import shardwise

PACKAGE = Path(shardwise.__file__).parent
# Each imports only from those before it.
ORDER = [
    *("errors", "source", "units", "folders", "cache", "paths", "trees", "layout", "_torch", "comm", "stages"),
    *("measurements", "quantised", "graph", "decompositions", "capture", "rules"),
    *(
        "planner",
        "lowering",
        "backends",
        "state",
        "checkpoint",
        "compiler",
        "runtime",
        "descent",
        "package",
        "generation",
        "ddp",
    ),
    *("api", "embedding", "remote", "testing", "hf", "lightning", "cli", "__main__", "__init__"),
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports():
    """Those in functions and under TYPE_CHECKING too."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, part, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, part, alias.name) for alias in node.names)


def test_folders_import_only_from_earlier_ones():
    own = [(path, part, name.split(".")[1]) for path, part, name in imports() if name.startswith("shardwise.")]
    assert len(own) > 100
    assert [(path, used) for path, part, used in own if ORDER.index(used) > ORDER.index(part)] == []
    assert [path for path, _, name in imports() if name == "shardwise"] == []


def test_no_modules_import_each_other_in_a_circle():
    modules, uses = set(map(module_name, PACKAGE.rglob("*.py"))), defaultdict(set)
    for path, _, name in imports():
        uses[module_name(path)] |= {name if name in modules else name.rpartition(".")[0]} & modules
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) > 100


def test_only_the_top_imports_our_modules_by_name():
    by_name = re.compile(r"(import_module|__import__|sys\.modules)\W*(get\W*)?f?\W*shardwise(?!\.comm\._core)")
    assert [path for path in PACKAGE.rglob("*.py") if by_name.search(path.read_text())] == [PACKAGE / "__init__.py"]


def test_layouts_need_no_torch():
    assert [name for _, part, name in imports() if part == "layout" and name.startswith("torch")] == []


def test_private_torch_names_stay_in_one_folder():
    private = re.compile(r"\btorch(?!\.ops\b)(\.[a-z]\w*)*\._[a-zA-Z]")
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"]
    assert [path for path in outside if private.search(path.read_text())] == []
    assert [path for path, part, name in imports() if part != "_torch" and private.match(name)] == []
