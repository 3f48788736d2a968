"""Fine-tune an unmodified Hugging Face language model on a text file.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py distilbert/distilgpt2 book.txt --output tuned

With --plain it runs in ordinary PyTorch on one device. With --no-dropout as well, both print the same losses.
"""

import argparse
import codecs
import os
import sys
import time
from pathlib import Path

import torch
import transformers

import shardwise as sw

MAX_TEXT_BYTES = 2**26  # The whole file is tokenised in memory.


def train_step(model, optimizer, batch):
    loss = model(**batch, use_cache=False).loss
    loss.backward()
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
    marks = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
    marks |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    encoding = encoding or next((name for mark, name in marks.items() if data.startswith(mark)), "utf-8")
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path}, line {line}, is not {encoding} text. {remedy}")
    except LookupError:
        sys.exit(f"there is no encoding called {encoding!r}. {remedy}")
    if "\0" in text:
        sys.exit(f"{path} holds zero bytes, so it is not {encoding} text. {remedy}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").strip()


def load_model(name, dropout):
    config = transformers.AutoConfig.from_pretrained(name)
    for key, value in config.to_dict().items():
        if not dropout and "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32).train()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--encoding", help="of the text file, if it is not UTF-8 and has no byte order mark")
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--batch", type=positive, default=4, help="sequences in a step, over all ranks")
    parser.add_argument("--seq", type=positive, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--plain", action="store_true", help="run on one device, without shardwise")
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    is_first = int(os.environ.get("RANK", 0)) == 0
    if not is_first:
        transformers.logging.disable_progress_bar()
    if arguments.output and arguments.output.is_file():
        sys.exit(f"--output needs a folder, but {arguments.output} is a file")
    text = read_text(arguments.text, arguments.encoding)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.int64)
    if len(tokens) < arguments.seq:
        sys.exit(f"{arguments.text} has {len(tokens)} tokens, fewer than one sequence. Lower --seq, or add text.")

    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus) if gpus else torch.device("cpu")
    torch.manual_seed(0)
    model = load_model(arguments.model, not arguments.no_dropout).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, arguments.steps // 10, arguments.steps)
    step = train_step if arguments.plain else sw.compile(train_step, backend=arguments.backend)

    order = torch.Generator().manual_seed(0)  # Every rank draws the same global batch.
    for index in range(arguments.steps):
        starts = torch.randint(len(tokens) - arguments.seq + 1, (arguments.batch, 1), generator=order)
        ids = tokens[starts + torch.arange(arguments.seq)].to(device)
        batch = {"input_ids": ids, "labels": ids}
        began = time.perf_counter()
        loss = step(model, optimizer, batch).item()
        seconds = time.perf_counter() - began
        scheduler.step()
        if is_first and index == 0 and not arguments.plain:
            print(step.plan(model, optimizer, batch))
        if is_first:
            print(f"step {index + 1:4}  loss {loss:.5f}  {seconds:.2f} s", flush=True)

    if arguments.output:
        weights = sw.gather(model)  # Every rank takes part.
        if is_first:
            model.save_pretrained(arguments.output, state_dict=weights)
            tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
