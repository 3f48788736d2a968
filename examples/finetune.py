"""Fine-tune an unmodified Hugging Face language model on a text file, or on samples in JSON Lines.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/finetune.py \\
        HuggingFaceTB/SmolLM2-135M-Instruct book.txt --output tuned

A file whose name ends in .jsonl has a sample on each line: {"text": ...}, {"messages": [...]} for the model's chat
template, or {"prompt": ..., "completion": ...}, of which only the completion is learnt. Lengths may differ.

Each rank reads only its share of the weights. A checkpoint goes to tuned/checkpoint every --save-every steps, and
the same command resumes from it, on any number of ranks. At the end, `from_pretrained("tuned")` opens the result.

With --plain it runs in ordinary PyTorch on one device. With --no-dropout as well, both print the same losses.
"""

import argparse
import hashlib
import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from finetune_data import JSON_SUFFIXES, Batches, labels_in, read_text, samples_of, sequences_of

import shardwise as sw


def loss_on(model, batch, num_items_in_batch, bf16):
    """The batch's share of the mean over that many tokens, so that every token weighs the same in whichever batch."""
    with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=bf16):
        return model(**batch, use_cache=False).loss * labels_in(batch) / num_items_in_batch


def train_step(model, optimizer, batch, num_items_in_batch, bf16, is_last):
    """One of the batches of a step. Gradients add up until the last."""
    loss = loss_on(model, batch, num_items_in_batch, bf16)
    loss.backward()
    if is_last:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def build_batches(text, tokenizer, arguments, device):
    if arguments.text.suffix.lower() not in JSON_SUFFIXES:
        return Batches(sequences_of(text, tokenizer, arguments.seq), arguments, device)
    samples, empty = samples_of(text, tokenizer, arguments.seq, arguments.text)
    if empty:
        report(f"left out {empty} samples that have nothing to learn in their first {arguments.seq} tokens (--seq)")
    return Batches(samples, arguments, device)


def build_model(arguments):
    """The model, and the safetensors that are still to fill it, if it is on the meta device."""
    name = arguments.model
    config = transformers.AutoConfig.from_pretrained(name)
    for key, value in config.to_dict().items():
        if arguments.no_dropout and "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    if (longest := getattr(config, "max_position_embeddings", arguments.seq)) < arguments.seq:
        sys.exit(f"{name} takes at most {longest} tokens in a sequence. Lower --seq.")
    if arguments.plain or (weights := find_safetensors(name)) is None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32), None
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with suppress(OSError):  # Not every model has one.
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model, weights


def find_safetensors(name):
    from huggingface_hub import snapshot_download

    folder = Path(name if os.path.isdir(name) else snapshot_download(name, allow_patterns="model*.safetensors*"))
    return folder if any(folder.glob("model*.safetensors")) else None


def build_optimizer(model, arguments):
    """AdamW without decay of biases and norms, with a linear warm-up and then a cosine decay."""
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, arguments.lr, weight_decay=arguments.weight_decay)
    warmup = arguments.steps // 10 if arguments.warmup is None else arguments.warmup
    return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, warmup, arguments.steps)


def resume(checkpoint, state, recipe):
    """The number of steps that are done. `recipe` is what must not change in the course of a run."""
    earlier = sw.load(checkpoint)["recipe"]
    if changed := [f"{key} was {earlier.get(key)}" for key in recipe if earlier.get(key) != recipe[key]]:
        sys.exit(f"{checkpoint} is from another run: {', '.join(changed)}. Remove it, or choose another --output.")
    done = sw.load(checkpoint, **state)["step"]
    report(f"resumed from {checkpoint} after step {done}")
    return done


def evaluate(compiled_loss, model, batches, bf16):
    if len(batches):
        model.eval()
        with torch.no_grad():
            count = int(sum(map(labels_in, batches)))
            loss = sum(compiled_loss(model, batch, count, bf16) for batch in batches)
        report(f"evaluation loss {loss:.5f}  perplexity {loss.exp():.2f}")
        model.train()


def is_first():
    """After `sw.device()`, every launcher has set this."""
    return int(os.environ.get("RANK", 0)) == 0


def report(text):
    if is_first():
        print(text, flush=True)


def at_least(lowest, kind=int):
    def number(text):
        if not lowest <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return kind(text)

    return number


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("text", type=Path, help="a text file, or a .jsonl file of samples")
    add("--encoding", help="of the text file, if it is not UTF-8 and has no byte order mark")
    add("--output", type=Path, help="a folder for checkpoints and the tuned model; without it nothing is saved")
    add("--steps", type=at_least(1), default=50, help="updates of the weights (default: 50)")
    add("--batch", type=at_least(1), default=4, help="sequences in a batch, over all ranks (default: 4)")
    add("--seq", type=at_least(2), default=128, help="tokens in a sequence; a longer sample is cut (default: 128)")
    add("--accumulate", type=at_least(1), default=1, help="batches in a step (default: 1)")
    add("--lr", type=at_least(0, float), default=5e-5, help="the highest learning rate (default: 5e-5)")
    add("--warmup", type=at_least(0), help="steps in which the rate rises from 0 (default: a tenth)")
    add("--weight-decay", type=at_least(0, float), default=0.01)
    add("--seed", type=at_least(0), default=0)
    add("--bf16", action="store_true", help="compute in bfloat16; weights and optimizer state stay float32")
    add("--no-dropout", action="store_true")
    add("--eval-every", type=at_least(1), default=25, help="steps; there is also one at the end (default: 25)")
    add("--eval-batches", type=at_least(0), default=4, help="held out from the end of the text (default: 4)")
    add("--save-every", type=at_least(1), default=25, help="steps (default: 25)")
    add("--plain", action="store_true", help="run on one device, uncompiled")
    add("--backend", choices=["inductor", "eager"], default="inductor", help="eager starts sooner, and runs slower")
    arguments = parser.parse_args(argv)
    if arguments.output and arguments.output.is_file():
        parser.error(f"--output needs a folder, but {arguments.output} is a file")
    if arguments.plain and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("--plain runs on one device. Start it with python, not torchrun.")
    return arguments


def main(argv=None):
    device, arguments = sw.device(), parse_arguments(argv)
    if not is_first():
        transformers.logging.disable_progress_bar()
    text = read_text(arguments.text, arguments.encoding)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    batches = build_batches(text, tokenizer, arguments, device)

    torch.manual_seed(arguments.seed)
    model, weights = build_model(arguments)
    if weights is None:
        model.to(device)
    optimizer, scheduler = build_optimizer(model.train(), arguments)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    fixed = ("model", "steps", "batch", "seq", "accumulate", "lr", "warmup", "weight_decay", "seed", "eval_batches")
    recipe = {key: vars(arguments)[key] for key in fixed}
    recipe["text_hash"] = hashlib.sha256(text.strip().encode()).hexdigest()[:12]
    checkpoint = arguments.output and arguments.output / "checkpoint"
    done = 0
    with device:  # Where tensors go when they leave the meta device.
        if checkpoint and (checkpoint / ".metadata").exists():
            done = resume(checkpoint, state, recipe)
        elif weights is not None:
            sw.load(weights, model=model)

    # Lengths are found to vary at the second batch anyway. Saying so saves a compilation, and plans for the longest.
    dynamic = {"batch.*": {1: arguments.seq}} if batches.vary else None
    step, eval_loss = (
        f if arguments.plain else sw.compile(f, backend=arguments.backend, dynamic=dynamic)
        for f in (train_step, loss_on)
    )
    parts, last = arguments.accumulate, arguments.steps
    for number in range(done + 1, last + 1):
        began, rate, loss = time.perf_counter(), scheduler.get_last_lr()[0], 0.0
        group = [batches[(number - 1) * parts + part] for part in range(parts)]
        count = int(sum(map(labels_in, group)))
        for batch in group:
            loss += step(model, optimizer, batch, count, arguments.bf16, batch is group[-1]).item()
        scheduler.step()
        seconds = time.perf_counter() - began
        if not math.isfinite(loss):  # Before a checkpoint could replace the last good one.
            sys.exit(f"the loss is {loss} at step {number}. Lower --lr.")
        if number == done + 1 and is_first() and not arguments.plain:
            print(step.plan(model, optimizer, group[0], count, arguments.bf16, parts == 1))
        speed = f"{seconds:.2f} s  {count / seconds:.0f} tokens/s"
        left = f"  {(last - number) * seconds / 60:.1f} min left" if number > done + 1 else ""
        report(f"step {number}/{last}  loss {loss:.5f}  lr {rate:.2e}  {speed}{left}")
        if number % arguments.eval_every == 0 or number == last:
            evaluate(eval_loss, model, batches.evaluation, arguments.bf16)
        if checkpoint and (number % arguments.save_every == 0 or number == last):
            sw.save(checkpoint, **state, step=number, recipe=recipe)
            report(f"saved {checkpoint}")

    if arguments.output:
        with sw.gathered(model):
            if is_first():
                model.save_pretrained(arguments.output)
                tokenizer.save_pretrained(arguments.output)
        report(f"wrote the tuned model to {arguments.output}")


if __name__ == "__main__":
    main()
