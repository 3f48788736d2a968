"""Seeded sequences of what people do to one model, played on a sharded model and on a plain one."""

import copy
import random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from toys import eager_ranks

import shardwise as sw
from shardwise.tensor.sharded import ShardedTensor

OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3, fused=True),
    lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-3, foreach=True),
    lambda parameters: torch.optim.RMSprop(parameters, 0.01, eps=1e-3),
]
SPLITS = {
    "conv.weight": (0, 1),
    "hidden.weight": (0, 1),
    "head.weight": (0, 1),
    "norm.running_mean": (0,),
    "gain": (0,),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm1d(12)
        self.hidden, self.head = nn.Linear(12, 7), nn.Linear(7, 5)
        self.gain = nn.Parameter(torch.rand(7))

    def encode(self, x):
        return self.hidden(self.norm(self.conv(x).flatten(1))).tanh()

    def forward(self, x):
        return self.head(self.encode(x))


def backward(model, optimizer, x):
    loss = (model(x) - 1).square().mean() + model.gain.square().mean()
    loss.backward()
    return loss.detach()


def whole_step(model, optimizer, x):
    loss = backward(model, optimizer, x)
    update(model, optimizer, x)
    return loss


def update(model, optimizer, x):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


class Run:
    """The sharded or the plain side. Both draw the same choices from `seed`; only the sharded one compiles."""

    def __init__(self, seed, folder, is_sharded):
        self.random, self.folder, self.is_sharded = random.Random(seed), folder, is_sharded
        self.make_optimizer = self.random.choice(OPTIMIZERS)
        self.memory_format = self.random.choice([torch.contiguous_format, torch.channels_last])
        self.axes = self.random.choice([1, 2]) if dist.get_world_size() == 4 else 1
        self.has_saved, self.was_split = False, False
        torch.manual_seed(seed)
        self.start(Model())
        self.average = copy.deepcopy(self.model)

    def start(self, model):
        self.model = model.double().to(memory_format=self.memory_format)
        self.optimizer, self.compiled = self.make_optimizer(model.parameters()), {}

    def compile(self, function, **options):
        """Each has pins of its own, so the state moves between them."""
        prefix = "" if function is self.model else "model."
        pins = {}
        for name, dims in SPLITS.items():
            entries = [f"S{self.random.choice(dims)}", "R"][: self.axes]
            self.random.shuffle(entries)
            pins[prefix + name] = ",".join(entries if self.random.random() < 0.8 else "R" * self.axes)
        if not self.is_sharded:
            return function
        return self.compiled.setdefault((function, *options.values()), eager_ranks(function, pins=pins, **options))

    def batch(self):
        return torch.randn(self.random.choice([5, 8]), 2, 3, 3).double()

    def own(self, tensor, cuts):
        return tensor.tensor_split(cuts)[dist.get_rank()] if self.is_sharded else tensor

    def cuts(self, x):
        return sorted(self.random.randint(0, len(x)) for _ in range(dist.get_world_size() - 1))

    def parameter(self):
        return self.random.choice(list(self.model.parameters()))

    def compiled_step(self):
        function, x = self.random.choice([whole_step, whole_step, backward, update]), self.batch()
        rows = self.own(x, self.cuts(x))
        x = sw.from_local(rows) if self.random.random() < 0.3 and self.is_sharded else x
        return self.compile(function)(self.model, self.optimizer, x)

    def own_loop(self):
        y = self.compile(self.model)(self.batch())
        loss = F.linear(y, self.model.head.weight.t()).sin().mean() if self.random.random() < 0.5 else y.square().mean()
        loss.backward()
        return loss.detach()

    def local_loss(self):
        x, module = self.batch(), self.compile(self.model, outputs="local")
        rows = self.own(x, self.cuts(x))
        y = module(sw.from_local(rows) if self.is_sharded else rows)
        ((y @ self.model.head.weight * self.model.gain).square().sum() / len(x)).backward()

    def eager_step(self):
        return self.random.choice([whole_step, backward, update, update])(self.model, self.optimizer, self.batch())

    def evaluate(self):
        module = self.compile(self.model)
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            return module(self.batch()), self.model.encode(self.batch()), self.average(self.batch())

    def read(self):
        p = self.parameter()
        reads = [lambda: p.abs().max(), lambda: p[-1] * 2, lambda: p.flatten().cumsum(0), lambda: p.norm(), p.tolist]
        return self.random.choice(reads)()

    @torch.no_grad()
    def write(self):
        p = self.parameter()
        noise = torch.randn(p.shape).double() / 4
        writes = [
            lambda: p.mul_(0.9),
            lambda: p.data.add_(noise),
            lambda: p[0].zero_(),
            lambda: p.data[..., ::2].copy_(noise[..., ::2]),
            lambda: p.copy_(p.flip(0)),
            lambda: nn.init.uniform_(p, -0.5, 0.5),
            lambda: setattr(p, "data", p.data * 0.8),
            lambda: setattr(p, "data", torch.empty_like(p).copy_(noise)),
            lambda: setattr(p, "data", noise.clone(memory_format=self.memory_format if p.ndim == 4 else None)),
            lambda: p.grad is None or p.grad.clamp_(-0.1, 0.1),
            lambda: setattr(p, "grad", torch.empty_strided(p.shape, p.stride(), dtype=p.dtype).copy_(noise)),
            self.model.hidden.reset_parameters,
        ]
        self.random.choice(writes)()

    def switch(self):
        self.model.train(self.random.random() < 0.6)
        self.model.hidden.requires_grad_(self.random.random() < 0.7)
        self.model.zero_grad(set_to_none=self.random.random() < 0.5)
        self.optimizer.param_groups[0]["lr"] *= 0.9

    @torch.no_grad()
    def keep_an_average(self):
        way = self.random.randrange(4)
        if way == 0:
            self.average = copy.deepcopy(self.model)
        for average, p in zip(self.average.parameters(), self.model.parameters(), strict=True):
            if way == 1:
                average.data = 0.5 * average.data + 0.5 * p.data
            elif way == 2:
                average.lerp_(p, 0.25)
        if way == 3:
            self.model.load_state_dict(self.average.state_dict())

    def work_on_the_whole(self):
        with sw.gathered(self.model):
            return self.random.choice([self.write, self.read, self.eager_step])()

    def save(self):
        self.has_saved = True
        if self.is_sharded:
            sw.save(self.folder / "ours", model=self.model, optimizer=self.optimizer)
            dcp.save(self.model.state_dict(), checkpoint_id=self.folder / "torch")
        else:
            self.saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
            self.saved_gradients = copy.deepcopy([parameter.grad for parameter in self.model.parameters()])

    def load(self):
        way = self.random.choice(["in place", "into new objects", "with torch"])
        if not self.has_saved:
            return self.save()
        if way == "into new objects":
            self.start(Model())
        if not self.is_sharded:
            self.model.load_state_dict(self.saved[0])
            if way != "with torch":
                self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
                for parameter, gradient in zip(self.model.parameters(), self.saved_gradients, strict=True):
                    parameter.grad = copy.deepcopy(gradient)
        elif way == "with torch":
            dcp.load(self.model.state_dict(), checkpoint_id=self.folder / "torch")
        else:
            sw.load(self.folder / "ours", model=self.model, optimizer=self.optimizer)

    def act(self, action, seed):
        """What the action gave, and all that it left."""
        torch.manual_seed(seed)
        result, parameters = action(self), list(self.model.parameters())
        self.was_split |= ShardedTensor in map(type, parameters)
        state = [self.model, self.average, self.optimizer.state_dict()["state"], [p.grad for p in parameters]]
        return sw.gather([result, *state]), [(p.requires_grad, p.stride()) for p in parameters]


ACTIONS = [
    *(Run.compiled_step, Run.compiled_step, Run.own_loop, Run.local_loss, Run.eager_step, Run.evaluate, Run.read),
    *(Run.write, Run.write, Run.switch, Run.keep_an_average, Run.work_on_the_whole, Run.save, Run.load),
]


def compare_history(seed, folder, length=12):
    """Runs on every rank, and returns whether the model was split at some time."""
    ours, theirs = Run(seed, folder, True), Run(seed, folder, False)
    actions = [Run.own_loop, *random.Random(seed).choices(ACTIONS, k=length)]
    for count, action in enumerate(actions, 1):
        try:
            assert_close(ours.act(action, seed * 100 + count), theirs.act(action, seed * 100 + count))
        except Exception as error:
            raise AssertionError(f"seed {seed}, after {[each.__name__ for each in actions[:count]]}") from error
    return ours.was_split
