import ast
import re
from pathlib import Path

import shardwise

PACKAGE = Path(shardwise.__file__).parent
# Each imports only from those before it.
ORDER = [
    *("errors", "source", "cache", "layout", "_torch", "comm", "graph", "capture", "rules", "planner", "lowering"),
    *("backends", "state", "checkpoint", "runtime", "package", "embedding", "remote", "testing"),
    *("cli", "__main__", "__init__"),
]


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((path, part, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, part, alias.name) for alias in node.names)


def test_folders_import_only_from_earlier_ones():
    own = [(path, part, name.split(".")[1]) for path, part, name in imports() if name.startswith("shardwise.")]
    assert len(own) > 100
    assert [(path, used) for path, part, used in own if ORDER.index(used) > ORDER.index(part)] == []


def test_layouts_need_no_torch():
    assert [name for _, part, name in imports() if part == "layout" and name.startswith("torch")] == []


def test_private_torch_names_stay_in_one_folder():
    private = re.compile(r"\btorch(?!\.ops\b)(\.[a-z]\w*)*\._[a-zA-Z]")
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"]
    assert [path for path in outside if private.search(path.read_text())] == []
    assert [path for path, part, name in imports() if part != "_torch" and private.match(name)] == []
