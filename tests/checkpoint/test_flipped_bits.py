"""A flipped bit in `.metadata` is refused, or does no harm."""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise as sw

FLIPS = int(os.environ.get("FLIPS", 500))  # For each version. More than the file has bits makes it try every one.


def loaded(folder):
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    values = sw.load(folder, model=model, optimizer=optimizer, scheduler=scheduler)
    tensors = [model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()]
    return tensors, [values, optimizer.state_dict()["param_groups"], scheduler.state_dict()]


@pytest.mark.parametrize("version", [1, 2])
def test_any_flipped_bit(tmp_path, version):
    folder = shutil.copytree(Path(__file__).with_name(f"version_{version}"), tmp_path / "copy")
    data, (tensors, values) = (folder / ".metadata").read_bytes(), loaded(folder)
    bits, refused = range(8 * len(data)), 0
    tried = {*random.Random(0).sample(bits, min(FLIPS, len(bits))), 3505, 7041}  # Those move a chunk onto another.
    for bit in tried:
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        (folder / ".metadata").write_bytes(damaged)
        try:
            found = loaded(folder)
        except sw.FormatError as error:
            assert str(folder) in str(error)
            refused += 1
        else:
            assert_close(found[0], tensors, rtol=0, atol=0, msg=f"bit {bit}")
            assert found[1] == values, f"bit {bit}"
    assert refused > len(tried) * (0.99 if version > 1 else 0.5)
