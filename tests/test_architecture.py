import ast
import graphlib
import importlib
import re
from collections import Counter, defaultdict
from pathlib import Path

import shardwise
from shardwise import extend

PACKAGE = Path(shardwise.__file__).parent
# Each layer imports only from itself and from those before it. A module is in the longest name that fits it.
LAYERS = [
    *("errors", "source", "units", "folders", "cache", "paths", "trees", "old_pickles", "ir.layout", "_torch", "comm"),
    *("stages", "measurements", "quantised", "ir", "compiler.moe.ops"),
    *("compiler.rules", "compiler.moe.rules", "compiler.search", "compiler.spmd", "compiler.schedule", "compiler.moe"),
    *("compiler.memory", "backends", "frontend", "tensor", "init", "io", "compiler", "runtime", "runtime.fallback"),
    *("io.package", "runtime.generation", "runtime.ddp", "api", "embedding", "remote", "testing", "extend"),
    *("integrations", "hf", "lightning", "cli", "__main__", "__init__"),
]


def layer_of(name):
    """The layer of a dotted name below `shardwise`."""
    return max((layer for layer in LAYERS if f"{name}.".startswith(f"{layer}.")), key=len)


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports():
    """Yield the file, its layer and the name for every import, even in functions and under TYPE_CHECKING."""
    for path in PACKAGE.rglob("*.py"):
        part = layer_of(".".join(path.relative_to(PACKAGE).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, part, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, part, alias.name) for alias in node.names)


def test_folders_import_only_from_earlier_ones():
    own = [
        (path, part, layer_of(name.partition(".")[2]))
        for path, part, name in imports()
        if name.startswith("shardwise.")
    ]
    assert len(own) > 100
    assert [(path, used) for path, part, used in own if LAYERS.index(used) > LAYERS.index(part)] == []
    assert [path for path, _, name in imports() if name == "shardwise"] == []


def test_integrations_use_only_public_names():
    """A public name is imported from the module that has it, since importing the top package would be circular."""

    def is_public(name):
        module, _, attribute = name.rpartition(".")
        if attribute not in shardwise.__all__:
            return False
        return getattr(importlib.import_module(module), attribute) is getattr(shardwise, attribute)

    used = {name for _, part, name in imports() if part == "integrations" and name.startswith("shardwise.")}
    outside = {name for name in used if not name.startswith("shardwise.integrations.")}
    assert {name for name in outside if not is_public(name)} <= {"shardwise.extend"}

    attributes = {
        node.attr
        for path in (PACKAGE / "integrations").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "extend"
    }
    assert attributes and attributes <= set(extend.__all__)


def test_no_modules_import_each_other_in_a_circle():
    modules, uses = set(map(module_name, PACKAGE.rglob("*.py"))), defaultdict(set)
    for path, _, name in imports():
        uses[module_name(path)] |= {name if name in modules else name.rpartition(".")[0]} & modules
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) > 100


def test_only_the_top_imports_our_modules_by_name():
    by_name = re.compile(r"(import_module|__import__|sys\.modules)\W*(get\W*)?f?\W*shardwise(?!\.comm\._core)")
    found = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if by_name.search(path.read_text())}
    assert found == {"__init__.py", "old_pickles.py"}


def test_layouts_need_no_torch():
    assert [name for _, part, name in imports() if part == "ir.layout" and name.startswith("torch")] == []


def test_private_torch_names_stay_in_one_folder():
    private = re.compile(r"\btorch(?!\.ops\b)(\.[a-z]\w*)*\._[a-zA-Z]")
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"]
    assert [path for path in outside if private.search(path.read_text())] == []
    assert [path for path, part, name in imports() if part != "_torch" and private.match(name)] == []


def test_the_product_uses_no_test_tools():
    assert [path for path, _, name in imports() if name.startswith(("unittest", "pytest"))] == []


def test_no_two_classes_have_one_name():
    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    # One of these is public, and users have pickled the other.
    assert [name for name, count in names.items() if count > 1] == ["Shard"]
