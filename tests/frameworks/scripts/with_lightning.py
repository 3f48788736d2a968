"""Lightning's DDP strategy."""

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from harness import case, described, main
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

GENERATOR = torch.Generator().manual_seed(0)
ROWS = list(zip(torch.randn(17, 6, generator=GENERATOR), torch.randint(3, (17,), generator=GENERATOR), strict=True))


class Classifier(lightning.LightningModule):
    def __init__(self, is_manual=False):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1))
        self.heads, self.scale = nn.ModuleList([nn.Linear(8, 3)]), nn.Parameter(torch.ones(()))
        self.seen, self.automatic_optimization, self.gathered = torchmetrics.SumMetric(), not is_manual, []

    def forward(self, x):
        return self.heads[0](self.net(x)) * self.scale

    def training_step(self, batch, index):
        loss = F.cross_entropy(self(batch[0]), batch[1]) / (1 + self.global_step)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.gathered.append(self.all_gather(loss))
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch, index):
        self.seen.update(len(batch[0]))
        self.log("right", (self(batch[0]).argmax(1) == batch[1]).sum().float(), reduce_fx="sum", sync_dist=True)
        self.log("seen", self.seen)

    test_step = validation_step

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)


class Counting(lightning.Callback):
    def __init__(self):
        self.rows, self.totals = torchmetrics.SumMetric(), []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.rows.update(len(batch[0]))
        self.description = described(trainer.model)

    def on_train_epoch_end(self, trainer, module):
        self.totals.append(self.rows.compute())


class OwnRows(IterableDataset):
    def __iter__(self):
        return iter(ROWS[dist.get_rank() : 16 : dist.get_world_size()])


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, labels) for x, labels in super().__iter__())


def fitted(model, loader, checkpoint=None, **settings):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [counting := Counting(), ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1)]
    ranks = {"accelerator": "cpu", "devices": dist.get_world_size(), "strategy": "ddp"}
    trainer, plain = lightning.Trainer(**ranks, callbacks=callbacks, **quiet, **settings), DataLoader(ROWS, 3)
    trainer.fit(model, loader, plain, ckpt_path=checkpoint)
    seen = dict(trainer.callback_metrics), counting.totals, model.gathered
    results = trainer.test(model, plain, verbose=False), trainer.predict(model, plain)
    return {"seen": seen, "results": results, "weights": model.state_dict(), **counting.description}


@case
def accumulation_clipping_and_resuming():
    settings = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    fitted(Classifier(), DataLoader(ROWS[:15], 3, shuffle=True), max_epochs=1, **settings)
    return fitted(Classifier(), DataLoader(ROWS[:15], 3), "checkpoints/epoch=0.ckpt", max_epochs=2, **settings)


@case
def manual_optimisation_on_a_stream_and_an_own_loader():
    return fitted(Classifier(is_manual=True), Doubling(OwnRows(), 2), max_epochs=2)


main()
