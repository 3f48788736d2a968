"""Supervised fine-tuning with TRL, with no line about sharding.

    shardwise run --standalone --nproc-per-node 2 examples/sft.py HuggingFaceTB/SmolLM2-135M-Instruct samples.jsonl

Each line of the file is a sample in one of TRL's formats, such as {"text": ...}. It needs trl, and peft for --lora.
"""

import argparse

import datasets
import torch
import trl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("samples", help="a JSON Lines file")
parser.add_argument("--output", default="tuned", help="a folder for checkpoints and the result (default: tuned)")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--lora", action="store_true", help="train only an adapter")
arguments = parser.parse_args()

has_gpu, adapter = torch.cuda.is_available(), None
if arguments.lora:
    import peft

    adapter = peft.LoraConfig(target_modules="all-linear")
config = trl.SFTConfig(
    arguments.output,
    max_steps=arguments.steps,
    per_device_train_batch_size=2,
    logging_steps=1,
    use_cpu=not has_gpu,
    bf16=has_gpu,
    gradient_checkpointing=False,  # The planner recomputes by itself, when memory is short.
    report_to="none",
)
data = datasets.Dataset.from_json(arguments.samples)
trainer = trl.SFTTrainer(arguments.model, config, train_dataset=data, peft_config=adapter)
trainer.train()
trainer.save_model()
