"""`sw.lightning.Strategy`. `test_unchanged_scripts.py` compares Lightning's loops with those under DDP."""

import os

import pytest
import torch
import torch.distributed as dist
from ddp.twins import alone_in_a_job, mlp
from frameworks.tiny import OPTIONS, is_sharded
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardwise as sw

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fitted(folder, strategy_class, epochs, checkpoint=None, **options):
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, index):
            return (self.net(batch) - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)

    torch.manual_seed(0)
    os.environ["LOCAL_RANK"], size = str(dist.get_rank()), dist.get_world_size()
    strategy = strategy_class(cluster_environment=LightningEnvironment(), **options)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=size, strategy=strategy, max_epochs=epochs, **quiet)
    trainer.fit(model := Regression(), DataLoader(torch.randn(6, 8), 6 // size), ckpt_path=checkpoint)
    trainer.save_checkpoint(folder / f"after-{epochs}.ckpt")
    return model, strategy


@pytest.mark.full(but=["2"])
@pytest.mark.parametrize("later", [2, 3])
def test_it_trains_and_resumes_as_ddp_does(ranks, tmp_path, later):
    def ours(epochs, checkpoint=None):
        options = OPTIONS | {"pins": {"net.0.weight": "S0"}}
        model, strategy = fitted(tmp_path, sw.lightning.Strategy, epochs, checkpoint, **options)
        assert is_sharded(model) and sw.stats(strategy.compiled["net"]).programs == 1
        return sw.gather(model)

    ranks(2, alone_in_a_job, ours, 2)
    resumed = ranks(later, alone_in_a_job, ours, 4, tmp_path / "after-2.ckpt")
    expected = ranks(2, lambda: fitted(tmp_path, lightning.pytorch.strategies.DDPStrategy, 4)[0].state_dict())
    assert_close(resumed[0], expected[0], rtol=1e-4, atol=1e-5)


def test_a_wrong_keyword_is_found_at_once():
    with pytest.raises(TypeError, match="the keywords of"):
        sw.lightning.Strategy(memroy="1GiB")
