"""A model that is larger than its budget loads by name, trains, saves and resumes. Each phase reports its peak."""

import ctypes
import os
import sys

import accelerate
import torch
import transformers
from frameworks.tiny import tokenised, tokenizer
from harness import QUIET

HELD, PEAK = (ctypes.c_long.in_dll(ctypes.CDLL(None), name) for name in ("tensor_bytes", "peak_tensor_bytes"))
library, name, checkpoint = sys.argv[1], sys.argv[2], next(iter(sys.argv[3:]), None)
extra = {}


def measured(phase, function):
    """How much more than it ends with the phase holds at most."""

    def run(*args, **kwargs):
        PEAK.value = HELD.value
        result = function(*args, **kwargs)
        extra[phase] = max(extra.get(phase, 0), PEAK.value - HELD.value)
        return result

    return run


# It is loaded before the process group exists.
model = measured("load", transformers.AutoModelForCausalLM.from_pretrained)(name, dtype=torch.float32)
held = HELD.value
rows = 6 // int(os.environ["WORLD_SIZE"])
collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
data = [{"input_ids": (sample["input_ids"] * 2)[:6]} for sample in tokenised(12)]
if library == "trainer":
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": rows}
    args = transformers.TrainingArguments("output", **QUIET | settings, train_sampling_strategy="sequential")
    trainer = transformers.Trainer(model, args, collator, data)
    for method in ("_save_checkpoint", "_load_from_checkpoint", "_load_optimizer_and_scheduler"):
        setattr(trainer, method, measured(method, getattr(trainer, method)))
    trainer.train(checkpoint)
    measured("save", trainer.save_model)("final")
else:
    accelerator = accelerate.Accelerator(cpu=True)
    wrapper, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4))
    if checkpoint:
        measured("load_state", accelerator.load_state)(checkpoint)
    for step in range(bool(checkpoint), 2):
        first = 6 * step + rows * accelerator.process_index
        accelerator.backward(wrapper(**collator(data[first : first + rows])).loss)
        optimizer.step()
        optimizer.zero_grad()
        measured("save_state", accelerator.save_state)(f"output/checkpoint-{step + 1}")
    measured("save", accelerator.save_model)(wrapper, "final")
torch.save({"held": held, "extra": extra}, f"rank{os.environ['RANK']}.pt")
