"""Four steps with each adapter, with a checkpoint after the second. Each takes the checkpoint to resume from, if any.

`checkpoints-of-45a2c64` has those that that release wrote on two ranks, and the weights that it ended with.
"""

import os

import torch
import torch.distributed as dist
from frameworks.tiny import OPTIONS, as_launched, llama, texts, tokenizer
from torch.utils.data import DataLoader, TensorDataset

import shardwise as sw

SHARDING = OPTIONS | {"pins": {"*.up_proj*weight": "S0"}}


def model_of(has_lora):
    import peft

    model = llama()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up_proj"])) if has_lora else model


def trained(model):
    return {name: sw.gather(weight) for name, weight in model.named_parameters() if weight.requires_grad}


def with_trainer(folder, has_lora, checkpoint=None):
    import transformers

    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "max_steps": 4, "save_steps": 2}
    settings |= {"learning_rate": 0.01, "adam_epsilon": 1e-4, "per_device_train_batch_size": 4 // as_launched()}
    args = transformers.TrainingArguments(str(folder), **settings, train_sampling_strategy="sequential")
    data = [{"input_ids": ids} for ids in tokenizer()(texts(16)).input_ids]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    trainer = sw.hf.sharded(transformers.Trainer, **SHARDING)(model := model_of(has_lora), args, collator, data)
    trainer.train(checkpoint and str(checkpoint))
    return trained(model)


def with_accelerator(folder, has_lora, checkpoint=None):
    rows = 4 // as_launched()
    accelerator, bare = sw.hf.Accelerator(cpu=True, shardwise=SHARDING), model_of(has_lora)
    optimizer = torch.optim.AdamW([p for p in bare.parameters() if p.requires_grad], 0.01, eps=1e-4)
    model, optimizer = accelerator.prepare(bare, optimizer)
    if checkpoint:
        accelerator.load_state(checkpoint)
    for step in range(2 if checkpoint else 0, 4):
        ids = (torch.arange(24).view(4, 6) * (step + 2) % 21 + 3).split(rows)[accelerator.process_index]
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            accelerator.save_state(folder / "checkpoint-2")
    return trained(bare)


def with_lightning(folder, checkpoint=None):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.ModuleDict({"up_proj": torch.nn.Linear(4, 4)})

        def training_step(self, batch, index):
            return (self.net.up_proj(batch[0]) - batch[0].flip(1)).square().mean()

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(folder / f"checkpoint-{self.global_step}.ckpt")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)

    size = dist.get_world_size()
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    torch.manual_seed(0)
    strategy = sw.lightning.Strategy(**SHARDING, cluster_environment=LightningEnvironment())
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=size, strategy=strategy, max_epochs=4, **quiet)
    loader = DataLoader(TensorDataset(torch.arange(24.0).view(6, 4).cos()), 6 // size)
    trainer.fit(model := Regression(), loader, ckpt_path=checkpoint)
    return trained(model)
