"""What the adapters of release 45a2c64 wrote on two ranks resumes, and ends with the weights that it ended with."""

from pathlib import Path

import numpy as np
import pytest
from ddp.twins import alone_in_a_job
from frameworks import resumable
from safetensors.torch import load_file
from torch.testing import assert_close

pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STORED = Path(__file__).with_name("checkpoints-of-45a2c64")


@pytest.mark.full(but=["2-trainer"])
@pytest.mark.parametrize("name", ["trainer", "trainer-lora", "accelerator", "accelerator-lora", "lightning"])
@pytest.mark.parametrize("count", [1, 2])
def test_it_resumes(ranks, tmp_path, name, count):
    if np.__version__.startswith("1.") and name.startswith("trainer"):
        pytest.skip("under NumPy 1, Trainer cannot read the random state that it stored under NumPy 2")
    (checkpoint,) = (STORED / name).glob("checkpoint-2*")
    library, _, adapter = name.partition("-")
    arguments = [] if library == "lightning" else [bool(adapter)]
    found = ranks(count, alone_in_a_job, getattr(resumable, f"with_{library}"), tmp_path, *arguments, checkpoint)
    assert_close(found[0], load_file(STORED / name / "after-4-steps.safetensors"), rtol=1e-4, atol=1e-5)
