"""Scripts that were written for DDP give the same losses, weights and files under `shardwise run`."""

from pathlib import Path

import pytest
import torch
from ddp.launching import LAUNCHERS, succeeds
from safetensors.torch import load_file
from torch.testing import assert_close

SCRIPTS = Path(__file__).with_name("scripts")
NAMES = sorted({path.stem for path in SCRIPTS.glob("*.py")} - {"all", "common"})


def contents(path):
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".json":
        return path.read_text()
    assert b"shardwise" not in path.read_bytes()
    found = torch.load(path, weights_only=False)
    return found.state_dict() if isinstance(found, torch.nn.Module) else found


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected.keys() - {"kinds"}:
            assert_same(found[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, (torch.Tensor, float)):
        assert type(found) is type(expected)
        assert_close(torch.as_tensor(found), torch.as_tensor(expected))
    else:
        assert found == expected


@pytest.mark.full(but=["quick"])
@pytest.mark.parametrize(
    ("names", "ranks", "backend"),
    [(NAMES, 2, "eager"), (NAMES, 3, "eager"), (["gpt", "cnn"], 2, "inductor"), (["gpt", "diffusion"], 2, "eager")],
    ids=["two ranks", "three ranks", "inductor", "quick"],
)
def test_both_launchers_agree(tmp_path, names, ranks, backend):
    assert len(NAMES) == 12
    for launcher in LAUNCHERS:
        (tmp_path / launcher).mkdir()
        own = ["--backend", backend, "--pin", "*.weight*=S0"] if launcher == "shardwise" else []
        succeeds(launcher, *own, SCRIPTS / "all.py", *names, ranks=ranks, RESULTS=str(tmp_path / launcher))
    theirs, ours = ({x.relative_to(root) for x in root.rglob("*.*")} for root in map(tmp_path.joinpath, LAUNCHERS))
    assert ours == theirs and len(ours) >= len(names) * (ranks + 1)
    for name in sorted(ours):
        expected, found = (contents(tmp_path / launcher / name) for launcher in LAUNCHERS)
        try:
            assert_same(found, expected)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
        assert ".rank" not in name.name or "ShardedTensor" in found["kinds"]
