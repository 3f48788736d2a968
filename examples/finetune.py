"""Fine-tune an unmodified Hugging Face language model on a text file.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/finetune.py \\
        HuggingFaceTB/SmolLM2-135M-Instruct book.txt --output tuned

Each rank reads only its share of the weights. A checkpoint goes to tuned/checkpoint every --save-every steps, and
the same command resumes from it, on any number of ranks. At the end, `from_pretrained("tuned")` opens the result.

With --plain it runs in ordinary PyTorch on one device. With --no-dropout as well, both print the same losses.
"""

import argparse
import functools
import hashlib
import json
import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers

import shardwise as sw

MAX_TEXT_BYTES = 2**26  # The whole file is tokenised in memory.
HELD_OUT = 0.1  # At most this part of the text, at its end, is kept for evaluation.


def loss_on(model, ids, bf16):
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=bf16):
        return model(input_ids=ids, labels=ids, use_cache=False).loss


def train_step(model, optimizer, ids, bf16, parts, is_last):
    """One of the `parts` batches of a step. Gradients add up until the last."""
    loss = loss_on(model, ids, bf16) / parts
    loss.backward()
    if is_last:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def read_text(path, encoding=None):
    """The file's text with plain line ends. Without `encoding` it is UTF-8, or what its byte order mark says."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if len(data) > MAX_TEXT_BYTES:
        sys.exit(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB, the most that this example reads. Pass a part of it.")
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path}, line {line}, is not {error.encoding} text. {remedy}")
    except LookupError:
        sys.exit(f"there is no encoding called {encoding!r}. {remedy}")
    if "\0" in text:
        sys.exit(f"{path} holds zero bytes, so it is not plain text. {remedy}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").strip()


class Batches:
    """The text as sequences, shuffled anew in each epoch. A batch depends only on its number, so runs can resume."""

    def __init__(self, tokens, arguments, device):
        sequences = tokens[: len(tokens) // arguments.seq * arguments.seq].view(-1, arguments.seq)
        self.size, self.seed, self.device = arguments.batch, arguments.seed, device
        held_out = min(arguments.eval_batches, max(int(HELD_OUT * len(sequences) / self.size), 1))
        if len(sequences) < (held_out + 1) * self.size:
            sys.exit(
                f"{arguments.text} has {len(tokens)} tokens, but {held_out + 1} batches of {self.size} x "
                f"{arguments.seq} are needed. Lower --batch or --seq, pass --eval-batches 0, or add text."
            )
        self.training, rest = sequences.tensor_split([len(sequences) - held_out * self.size])
        self.evaluation = rest.view(held_out, self.size, arguments.seq).to(device)

    def __getitem__(self, number):
        """The global batch, which every rank passes."""
        epoch, place = divmod(number, len(self.training) // self.size)
        order = shuffled(len(self.training), self.seed + epoch)
        return self.training[order[place * self.size :][: self.size]].to(self.device)


@functools.lru_cache(1)
def shuffled(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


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
            loss = torch.stack([compiled_loss(model, ids, bf16) for ids in batches]).mean()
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
    add("text", type=Path, help="a text file")
    add("--encoding", help="of the text file, if it is not UTF-8 and has no byte order mark")
    add("--output", type=Path, help="a folder for checkpoints and the tuned model; without it nothing is saved")
    add("--steps", type=at_least(1), default=50, help="updates of the weights (default: 50)")
    add("--batch", type=at_least(1), default=4, help="sequences in a batch, over all ranks (default: 4)")
    add("--seq", type=at_least(2), default=128, help="tokens in a sequence (default: 128)")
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
    batches = Batches(torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.int64), arguments, device)

    torch.manual_seed(arguments.seed)
    model, weights = build_model(arguments)
    if weights is None:
        model.to(device)
    optimizer, scheduler = build_optimizer(model.train(), arguments)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    fixed = ("model", "steps", "batch", "seq", "accumulate", "lr", "warmup", "weight_decay", "seed", "eval_batches")
    recipe = {key: vars(arguments)[key] for key in fixed}
    recipe["text_hash"] = hashlib.sha256(text.encode()).hexdigest()[:12]
    checkpoint = arguments.output and arguments.output / "checkpoint"
    done = 0
    with device:  # Where tensors go when they leave the meta device.
        if checkpoint and (checkpoint / ".metadata").exists():
            done = resume(checkpoint, state, recipe)
        elif weights is not None:
            sw.load(weights, model=model)

    step, eval_loss = (
        f if arguments.plain else sw.compile(f, backend=arguments.backend) for f in (train_step, loss_on)
    )
    parts, last = arguments.accumulate, arguments.steps
    for number in range(done + 1, last + 1):
        began, rate, loss = time.perf_counter(), scheduler.get_last_lr()[0], 0.0
        for part in range(parts):
            ids = batches[(number - 1) * parts + part]
            loss += step(model, optimizer, ids, arguments.bf16, parts, part == parts - 1).item()
        scheduler.step()
        seconds = time.perf_counter() - began
        if not math.isfinite(loss):  # Before a checkpoint could replace the last good one.
            sys.exit(f"the loss is {loss} at step {number}. Lower --lr.")
        if number == done + 1 and is_first() and not arguments.plain:
            print(step.plan(model, optimizer, ids, arguments.bf16, parts, parts == 1))
        speed = f"{seconds:.2f} s  {parts * ids.numel() / seconds:.0f} tokens/s"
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
