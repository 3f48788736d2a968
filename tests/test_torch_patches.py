"""The patches that last for the whole process: what they assume of torch, and that there are no others."""

import ast
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import shardwise
from shardwise._torch import patching
from shardwise._torch.modules import CALL_SLOT

PACKAGE = Path(shardwise.__file__).parent

COMPARE_AROUND_THE_IMPORT = """
import builtins, torch, torch.distributed, torch.utils.data._utils.signal_handling as signal_handling
from multiprocessing.process import BaseProcess
owners = [builtins, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, BaseProcess]
owners += [torch, torch._C, torch.nn, torch.nn.functional, torch.nn.parallel, torch.distributed, signal_handling]
before = [dict(vars(owner)) for owner in owners]
import shardwise
for owner, old in zip(owners, before):
    print(*(f"{owner.__name__}.{name}" for name, value in old.items() if vars(owner)[name] is not value))
# Older builds of the solver leave pybind11's registry there.
print(*(name for name in vars(builtins).keys() - before[0].keys() if "pybind11" not in name))
"""


def test_the_import_replaces_only_the_start_of_processes():
    run = subprocess.run([sys.executable, "-c", COMPARE_AROUND_THE_IMPORT], capture_output=True, text=True, timeout=120)
    assert run.stdout.split() == ["BaseProcess.start"], run.stderr


def test_only_the_torch_folder_assigns_to_torch():
    found = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and ast.unparse(node).startswith(("torch.", "nn.", "dist.", "Tensor.", "BaseProcess.")):
                found.append(path.parent.name)
    assert set(found) == {"_torch"}


def test_a_lasting_patch_must_be_listed_and_must_replace_something():
    with pytest.raises(AssertionError, match="not in PROCESS_PATCHES"):
        patching.patch_for_process(torch.nn.Module, "forward", None)
    with pytest.raises(AttributeError):
        patching.patch_for_process(SimpleNamespace(__name__="GradScaler"), "scale", None)


def test_a_module_is_called_through_the_slot_that_module_compile_uses():
    module = torch.nn.Identity()
    setattr(module, CALL_SLOT, lambda x: x + 1)
    assert module(1) == 2 and module._call_impl(1) == 1


def test_both_of_torchs_names_for_ddp_are_one_class():
    assert torch.nn.parallel.DistributedDataParallel is torch.nn.parallel.distributed.DistributedDataParallel


def test_a_patch_for_a_block_is_undone_even_by_an_error():
    class Base:
        inherited = 1

    class Owner(Base):
        own = staticmethod(len)

    before, table = dict(vars(Owner)), {"kept": 1, "replaced": 2}
    with (
        pytest.raises(ZeroDivisionError),
        patching.replaced_attribute(Owner, "own", 3),
        patching.replaced_attribute(Owner, "inherited", 4),
        patching.replaced_entries(table, {"replaced": 5, "added": 6}),
    ):
        assert (Owner.own, Owner.inherited, table) == (3, 4, {"kept": 1, "replaced": 5, "added": 6})
        raise ZeroDivisionError
    assert dict(vars(Owner)) == before and table == {"kept": 1, "replaced": 2}
