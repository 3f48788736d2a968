"""A package holds our own CPU kernels, and the code of repeated layers once."""

import copy
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from shardwise.backends.cpu import building
from shardwise.backends.cpu.choice import Kernels
from shardwise.io.package import native
from shardwise.io.package.file import open_package

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

DEPTH = 56


class Deep(nn.Module):
    """All layers write to one cache. The ends are large enough for our kernels."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(512, 128), nn.Linear(128, 1024)
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128)) for _ in range(DEPTH))
        self.register_buffer("cache", torch.zeros(DEPTH, 4, 128))

    def forward(self, x, position):
        x = self.first(x)[None, None]
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)[0, 0, -4:]
        for slot, layer in enumerate(self.layers):
            self.cache[slot].index_copy_(0, position, x[:1])
            x = x + F.gelu(layer(x + self.cache[slot].mean(0))) / 4
        return self.last(x)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The folder of the package, with a file of calls and of eager PyTorch's answers to them."""
    folder = tmp_path_factory.mktemp("deep")
    torch.manual_seed(0)
    model = Deep().requires_grad_(False)
    eager, calls = copy.deepcopy(model), [(torch.randn(64, 512), torch.tensor([place])) for place in (0, 2, 3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "fastest_kernels", lambda: Kernels("tiled", tiles_attention=True))
        sw.compile(model, 1).export(folder / "deep.swpkg", *calls[0])
    torch.save([(call, eager(*call)) for call in calls], folder / "calls.pt")
    return folder


def test_it_gives_eagers_answers_with_no_compiler(exported):
    script = """if True:
        import torch, shardwise as sw
        program = sw.load_program("deep.swpkg")
        for call, answer in torch.load("calls.pt"):
            torch.testing.assert_close(program(*call), answer)
    """
    bare = {"PATH": "", "CXX": "/no/such/compiler", "SHARDWISE_CACHE": "empty"}
    subprocess.run([sys.executable, "-c", script], cwd=exported, env=bare, check=True, timeout=300)


def test_it_holds_our_kernels_and_one_layer(exported):
    with open_package(exported / "deep.swpkg") as package:
        manifest = package.manifest()
    assert set(manifest["kernels"]) == {"tiles", "few_rows"}
    steps = manifest["variants"][0]["script"]["steps"]
    assert max(Counter(step["code"] for step in steps).values()) >= DEPTH - 4 and len(manifest["code"]) <= 4


def test_kernels_of_another_release_are_refused(exported, monkeypatch):
    monkeypatch.setattr(building, "source_hash", lambda library: "another")
    with pytest.raises(sw.FormatError, match=r"kernels of another release.*export it again"):
        sw.load_program(exported / "deep.swpkg")
