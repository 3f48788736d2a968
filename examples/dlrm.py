"""Train DLRM, a click model whose embedding tables are spread over ranks.

    python examples/dlrm.py                  # generated clicks with a planted signal, on two local ranks
    python examples/dlrm.py day_0.gz         # one pass over a file in Criteo's format
    torchrun --standalone --nproc-per-node 4 examples/dlrm.py day_0.gz

A line of the file has a label (0 or 1), 13 counts and 26 hexadecimal categories, parted by tabs, commas or semicolons.
Any field but the label may be empty. The file may have a header, and may be compressed with gzip. It is streamed.

Every sample is scored before the model trains on it, so the loss and the AUC are those of unseen data.
"""

import argparse
import csv
import gzip
import itertools
import math
import os
import re
import sys
import time
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwise as sw

COUNTS, CATEGORIES = 13, 26
FIELDS = 1 + COUNTS + CATEGORIES
NAMES = [f"C{index + 1}" for index in range(CATEGORIES)]
MISSING = -1
LONGEST_LINE = 10_000
WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(\.0)?")  # pandas writes 5.0 in a column that has gaps.
HEXADECIMAL = re.compile(r"(0[xX])?[0-9a-fA-F]+")


class Dense(nn.Module):
    """All of DLRM but its tables."""

    def __init__(self, dim):
        super().__init__()
        vectors = CATEGORIES + 1
        first, second = torch.triu_indices(vectors, vectors, 1)
        self.register_buffer("pairs", first * vectors + second, persistent=False)
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, dim), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(dim + len(first), 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, counts, pooled):
        hidden = self.bottom(counts.clamp(min=0).log1p())  # This runs while the pooled vectors travel.
        pooled = pooled.wait() if isinstance(pooled, sw.comm.Pending) else pooled  # sw.compile places the wait itself.
        vectors = torch.cat([hidden, pooled], 1).unflatten(1, (CATEGORIES + 1, -1))
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([hidden, products], 1))[:, 0]


def summed_loss(scores, labels):
    return F.binary_cross_entropy_with_logits(scores, labels, labels != MISSING, reduction="sum")


def train_step(dense, optimizer, counts, pooled, labels, batch):
    """As for one device and the whole batch."""
    scores = dense(counts, pooled)
    (summed_loss(scores, labels) / batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    return scores.detach()


def step_under_shardwise(dense, optimizer, options):
    compiled = sw.compile(train_step, backend=options.backend, outputs="local")
    return lambda *own: compiled(dense, optimizer, *sw.from_local(own), options.batch)


def step_under_torch(dense, optimizer, options):
    """Each rank has a copy of the dense model, so their gradients are summed by hand."""
    compiled = torch.compile(dense, fullgraph=True, backend=options.backend)

    def step(counts, pooled, labels):
        scores = compiled(counts, pooled)
        (summed_loss(scores, labels) / options.batch).backward()
        for parameter, total in [(each, sw.comm.all_reduce(each.grad)) for each in dense.parameters()]:
            parameter.grad = total.wait()
        optimizer.step()
        optimizer.zero_grad()
        return scores.detach()

    return step


class Samples(NamedTuple):
    """One rank's part of a batch. An empty category is MISSING, and so are the labels that pad the last batch."""

    labels: torch.Tensor
    counts: torch.Tensor
    ids: torch.Tensor

    def bags(self):
        present = self.ids.t() != MISSING
        return sw.embedding.Jagged.from_keyed(NAMES, self.ids.t()[present], present.flatten().long())


def generated(options, own):
    """Clicks that depend on two counts and four categories. The batches are the same for any number of ranks."""
    generator = torch.Generator().manual_seed(1)
    while True:
        counts = torch.randn(options.batch, COUNTS, generator=generator).add(1).exp().floor()
        ids = (options.rows ** torch.rand(options.batch, CATEGORIES, generator=generator) - 1).long()  # Zipf's law.
        ids[torch.rand(ids.shape, generator=generator) < 0.05] = MISSING
        odds = (ids[:, :4] * torch.arange(2, 6) + 1).sin().sum(1) + counts[:, 0].log1p() - counts[:, 1].log1p() - 1
        labels = torch.bernoulli(odds.sigmoid(), generator=generator)
        yield Samples(labels[own], counts[own], ids[own])


class BadFile(Exception):
    pass


def records(path):
    """Each line that holds a sample, as its number, its text and the file's delimiter."""
    number, delimiter = 0, None
    try:
        with open(path, "rb") as file:
            start = file.read(2)
        encoding = "utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        with (gzip.open if start == b"\x1f\x8b" else open)(path, "rt", encoding=encoding, errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise BadFile(f"{path}, line {number}: it has over {LONGEST_LINE:,} characters")
                if not line.strip(" \t,;\n"):
                    continue
                if delimiter is None:
                    delimiter = max("\t,;", key=line.count)
                    if is_header(fields_of(line, delimiter)):
                        continue
                yield number, line, delimiter
    except (OSError, EOFError, UnicodeError, csv.Error, zlib.error) as error:
        where = f" after line {number}" if number else ""
        raise BadFile(f"cannot read {path}{where}: {getattr(error, 'strerror', None) or error}") from None


def fields_of(line, delimiter):
    fields = [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return fields if any(fields[FIELDS:]) else fields[:FIELDS]  # Spreadsheets may end a line with a delimiter.


def is_header(fields):
    """Names, or column numbers as pandas writes them. A first line that only has a bad label is no header."""
    is_names = all(field and not WHOLE_NUMBER.fullmatch(field) for field in fields[: 1 + COUNTS])
    return len(fields) == FIELDS and (is_names or fields == [str(index) for index in range(FIELDS)])


def parse(fields, rows):
    if len(fields) != FIELDS:
        raise ValueError(f"it has {len(fields)} fields, not a label, {COUNTS} counts and {CATEGORIES} categories")
    label, counts, categories = fields[0], fields[1 : 1 + COUNTS], fields[1 + COUNTS :]
    if not WHOLE_NUMBER.fullmatch(label) or float(label) not in (0, 1):
        raise ValueError(f"the label is {label!r}, not 0 or 1")
    for index, text in enumerate(counts, 1):
        if text and not WHOLE_NUMBER.fullmatch(text):
            raise ValueError(f"count {index} is {text!r}, not a whole number or an empty field")
    for index, text in enumerate(categories, 1):
        if text and not HEXADECIMAL.fullmatch(text):
            raise ValueError(f"category {index} is {text!r}, not hexadecimal digits or an empty field")
    ids = [int(text, 16) % rows if text else MISSING for text in categories]
    return float(label), [float(text or 0) for text in counts], ids


def from_file(options, own):
    """Every rank reads all lines, and parses only its own."""
    lines, padding = records(options.file), (float(MISSING), [0.0] * COUNTS, [MISSING] * CATEGORIES)
    while batch := list(itertools.islice(lines, options.batch)):
        samples = []
        for number, line, delimiter in batch[own]:
            try:
                samples.append(parse(fields_of(line, delimiter), options.rows))
            except (ValueError, csv.Error) as error:
                raise BadFile(f"{options.file}, line {number}: {error}") from None
        samples += [padding] * (own.stop - own.start - len(samples))
        yield Samples(*map(torch.tensor, zip(*samples, strict=True)))


def auc(scores, labels):
    """The chance that a click scores above a sample with none. Ties count half."""
    others = scores[labels == 0].sort().values
    below = sum(torch.searchsorted(others, scores[labels == 1], right=side) for side in (False, True))
    return (below.double().mean() / 2 / len(others)).item() if len(others) else math.nan


def train(options):
    torch.manual_seed(0)
    table = sw.embedding.Table(options.rows, options.dim, init=lambda block: block.normal_(std=0.05))
    share = options.batch // options.ranks
    bags = sw.embedding.EmbeddingBags(dict.fromkeys(NAMES, table), batch=share, memory=options.memory)
    bags.update_in_backward(sw.embedding.RowwiseAdagrad(bags.parameters(), lr=0.05))
    dense, rank = Dense(options.dim), dist.get_rank() if options.ranks > 1 else 0
    optimizer = torch.optim.Adam(dense.parameters(), lr=3e-3)
    step = (step_under_torch if options.compiler == "torch" else step_under_shardwise)(dense, optimizer, options)

    source = (from_file if options.file else generated)(options, slice(rank * share, (rank + 1) * share))
    batches = ((each, bags.prefetch(each.bags())) for each in itertools.islice(source, options.steps))
    recent, seen, began = [], 0, time.perf_counter()
    # Pairing each batch with the next sends that one's ids a step early.
    for index, ((samples, ahead), upcoming) in enumerate(itertools.pairwise(itertools.chain(batches, [None])), 1):
        if index == 1 and rank == 0:
            print(f"{bags.plan}\n\n  step      samples     loss     AUC   samples/s", flush=True)
        recent.append(torch.stack([step(samples.counts, bags(ahead), samples.labels), samples.labels]))
        if index % options.report_every == 0 or upcoming is None:
            scores, labels = sw.comm.all_gather(torch.cat(recent, 1), dim=1).wait()
            count, seconds = int((labels != MISSING).sum()), time.perf_counter() - began
            recent, seen, began = [], seen + count, time.perf_counter()
            if rank == 0:
                figures = f"{summed_loss(scores, labels) / count:8.4f} {auc(scores, labels):7.4f}"
                print(f"{index:6} {seen:12,} {figures} {count / seconds:11,.0f}", flush=True)
    if not seen:
        raise BadFile(f"{options.file} holds no samples")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", help="in Criteo's format; without one, clicks are generated")
    parser.add_argument("--ranks", type=positive, default=2, help="how many to start, unless torchrun has")
    parser.add_argument("--steps", type=positive, help="by default the whole file, or 300 of generated clicks")
    parser.add_argument("--batch", type=positive, default=1024, help="over all ranks")
    parser.add_argument("--rows", type=positive, default=100_000, help="of each table; categories are hashed into them")
    parser.add_argument("--dim", type=positive, default=16)
    parser.add_argument("--memory", help="for the tables' weights on each rank, such as 2GiB")
    parser.add_argument("--compiler", choices=["shardwise", "torch"], default="shardwise", help="of the dense model")
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--report-every", type=positive, default=50, metavar="STEPS")
    options = parser.parse_args(arguments)
    options.ranks = int(os.environ.get("WORLD_SIZE", options.ranks))
    options.steps = options.steps or (None if options.file else 300)
    if options.batch % options.ranks:
        parser.error(f"--batch {options.batch} does not divide among {options.ranks} ranks")
    if options.file and os.path.exists(options.file) and not os.path.isfile(options.file):
        parser.error(f"{options.file} is not a regular file, which each rank could read from its start")
    return options


if __name__ == "__main__":
    given = parse_options()
    if "WORLD_SIZE" in os.environ:
        train(given)  # The other ranks are told of an error that is left uncaught.
    else:
        try:
            sw.spawn(train, given.ranks, given)
        except (BadFile, sw.PlanError) as problem:
            sys.exit(str(problem))
