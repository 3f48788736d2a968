"""The batches of finetune.py: a text cut into sequences, or JSON Lines with a sample on each line."""

import functools
import json
import sys

import torch
from torch.nn.utils.rnn import pad_sequence

MAX_TEXT_BYTES = 2**26  # The whole file is tokenised in memory.
HELD_OUT = 0.1  # At most this part of the samples, at the file's end, is kept for evaluation.
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
IGNORED = -100  # The label that transformers leaves out of the loss.
FORMS = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [{"role": ..., "content": ...}]}'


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
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def sequences_of(text, tokenizer, length):
    """Pairs of token ids and labels."""
    tokens = torch.tensor(tokenizer(text.strip(), verbose=False).input_ids, dtype=torch.int64)
    return [(ids, ids) for ids in tokens.split(length) if len(ids) == length]


def samples_of(text, tokenizer, longest, path):
    """Pairs of token ids and labels, cut to `longest`, and how many samples have nothing to learn within that."""
    samples, empty = [], 0
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            prompt, rest = tokens_of(json.loads(line), tokenizer)
        except (json.JSONDecodeError, RecursionError):
            sys.exit(f"{path}, line {number}, is not JSON. Put one whole object on each line: {FORMS}.")
        except ValueError as error:
            sys.exit(f"{path}, line {number}: {error}")
        ids, labels = (prompt + rest)[:longest], ([IGNORED] * len(prompt) + rest)[:longest]
        if len(ids) > max(len(prompt), 1):
            samples.append((torch.tensor(ids), torch.tensor(labels)))
        else:
            empty += 1
    return samples, empty


def tokens_of(record, tokenizer):
    """Those that are only read, and those that are learnt."""

    def encoded(text, is_start=False):
        text.encode()  # Half of a surrogate pair is a ValueError here, and something obscure in the tokenizer.
        return tokenizer(text, add_special_tokens=is_start, verbose=False).input_ids

    def without_end(ids):
        return ids[:-1] if ids[-1:] == end else ids

    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    match record:
        case {"messages": [_, *_] as messages} if all(map(is_message, messages)):
            if tokenizer.chat_template is None:
                raise ValueError('this model has no chat template for "messages". Use "text", or another model.')
            return [], encoded(tokenizer.apply_chat_template(messages, tokenize=False))
        case {"prompt": str(prompt), "completion": str(completion)}:
            return without_end(encoded(prompt, is_start=True)), encoded(completion) + end
        case {"text": str(text)}:
            return [], without_end(encoded(text, is_start=True)) + end
    raise ValueError(f"a sample is one of {FORMS}, with strings for the dots.")


def is_message(message):
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def labels_in(batch):
    """How many tokens the loss is the mean of. The first of a sample is never predicted."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


class Batches:
    """The samples, shuffled anew in each epoch. A batch depends only on its number, so runs can resume."""

    def __init__(self, samples, arguments, device):
        self.size, self.seed, self.device = arguments.batch, arguments.seed, device
        held_out = min(arguments.eval_batches, max(int(HELD_OUT * len(samples) / self.size), 1))
        if len(samples) < (held_out + 1) * self.size:
            sys.exit(
                f"{arguments.text} gives {len(samples)} sequences, but {held_out + 1} batches of {self.size} are "
                "needed. Lower --batch or --seq, pass --eval-batches 0, or add text."
            )
        cut = len(samples) - held_out * self.size
        self.training, self.vary = samples[:cut], len({len(ids) for ids, _ in samples}) > 1
        self.evaluation = [self.collated(samples[i : i + self.size]) for i in range(cut, len(samples), self.size)]

    def __getitem__(self, number):
        """The global batch, which every rank passes."""
        epoch, place = divmod(number, len(self.training) // self.size)
        order = shuffled(len(self.training), self.seed + epoch)
        return self.collated([self.training[i] for i in order[place * self.size :][: self.size]])

    def collated(self, samples):
        """As long as its longest sample. Padding needs no mask, since no token of a causal model looks ahead."""
        ids, labels = map(list, zip(*samples, strict=True))
        ids, labels = pad_sequence(ids, batch_first=True), pad_sequence(labels, True, padding_value=IGNORED)
        return {"input_ids": ids.to(self.device), "labels": labels.to(self.device)}


@functools.lru_cache(1)
def shuffled(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
