"""Each kind of code that cannot be traced trains as on one device, with its state sharded."""

import ctypes
import random

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from descent.pairs import WIDTH, Around, eager_names, on_the_simulator, rows, sgd, train_beside_eager, train_step
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from toys import assert_same_state, mlp, simulated

import shardwise as sw
from shardwise.tensor.gather import is_split

BATCHES = [rows(seed) for seed in range(3)]
PINS = {"*.0.weight": "S0", "*scale": "S1"}


def floats_at(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


class Kernel(torch.autograd.Function):
    """The product of `x` and a square `weight`, through raw pointers."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        result = torch.empty_like(x)
        floats_at(result)[:] = (floats_at(x).reshape(-1, WIDTH) @ floats_at(weight).reshape(WIDTH, WIDTH)).ravel()
        return result

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ torch.tensor(floats_at(weight)).view(WIDTH, WIDTH).T, x.T @ grad


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return result * 2 if function is F.linear else result


def caught(model, y):
    try:
        count = y.round().unique().numel()
    except Exception:
        count = 1
    return y / count


def caught_bare(model, y):
    try:
        return y * float(y.detach().numpy().max())
    except BaseException:
        return y


def ctc(model, y):
    lengths = torch.tensor([len(y)]), torch.tensor([2])
    return y * F.ctc_loss(y.log_softmax(1)[:, None], torch.tensor([[1, 2]]), *lengths)


def sparse(model, y):
    return torch.sparse.mm((y.detach() @ y.detach().T > 0).float().to_sparse(), y)


def weighted_selection(model, y):
    kept = y[:, 0] > y[:, 0].min()
    return y * F.mse_loss(y[kept], y[kept].sin(), weight=y[kept].detach().exp()) + F.normalize(y[kept]).sum(0)


KINDS = {
    "NumPy": lambda model, y: y * torch.from_numpy(np.sign(y.detach().numpy())),
    "SciPy": lambda model, y: y + torch.as_tensor(scipy.special.erf(y.detach().numpy())),
    "Python's random numbers": lambda model, y: y * random.random(),
    "NumPy's random numbers": lambda model, y: y[np.random.permutation(len(y))] * np.random.rand(),
    "a branch on torch's random numbers": lambda model, y: y if torch.rand([]) < 0.5 else y * torch.rand(WIDTH),
    "a shape from the data": lambda model, y: y[y[:, 0] > y[:, 0].median()].sort(0).values,
    "a weighted loss on a selection": weighted_selection,
    "ctc_loss": ctc,
    "a sparse tensor": sparse,
    "raw pointers": lambda model, y: Kernel.apply(y, model.scale),
    "a failure that is caught": caught,
    "a failure under a bare except": caught_bare,
    "text from a value": lambda model, y: y * len(f"{y.sum().item() * 50:.0f}"),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_step_on_two_ranks(ranks, name):
    def run():
        step, texts = train_beside_eager(model := Around(KINDS[name]), BATCHES, pins=PINS)
        assert all(map(is_split, (model.first[0].weight, model.second[0].weight, model.scale)))
        assert eager_names(step) == ["train_step", "model"] and len(texts) == 1 and __file__ in texts[0]

    ranks(2, run)


@pytest.mark.full(but=["raw pointers"])
@pytest.mark.parametrize("name", KINDS)
def test_a_module_on_three_ranks(ranks, name):
    def run():
        module, texts = train_beside_eager(model := Around(KINDS[name]), BATCHES, whole_step=False, pins=PINS)
        assert is_split(model.scale) and eager_names(module) == ["Around"] and len(texts) == 1

    ranks(3, run)


@pytest.mark.parametrize("name", KINDS)
def test_fullgraph_refuses_with_the_line_and_changes_nothing(name):
    if name == "a branch on torch's random numbers":  # Each of its paths can be traced.
        return
    ours, theirs = ((model, sgd(model)) for model in (Around(KINDS[name]), Around(None)))
    for refused in (simulated(train_step), on_the_simulator(train_step).plan):
        with pytest.raises(sw.CaptureError, match=r"test_kinds_of_code.py:\d+"):
            refused(*ours, BATCHES[0])
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("backend", ["simulator", pytest.param("inductor", marks=pytest.mark.full)])
def test_the_other_back_ends(ranks, backend):
    def run():
        step, _ = train_beside_eager(Around(KINDS["NumPy"]), BATCHES, mesh=2, backend=backend, pins=PINS)
        return sw.stats(step).programs

    assert min(ranks(2, run) if backend == "inductor" else [run()]) > 0


def test_a_step_of_one_graph_lists_nothing_and_does_not_warn():
    step, texts = train_beside_eager(Around(lambda model, y: y.sin()), BATCHES, mesh=2, backend="simulator", pins=PINS)
    assert sw.stats(step).eager == texts == []


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.lstm, self.head = nn.Linear(2, 6), nn.LSTM(6, 10, batch_first=True), nn.Linear(10, 3)

    def forward(self, x):
        lengths = (x[:, :4] > 0).sum(1).clamp(min=1)
        packed = pack_padded_sequence(self.embed(x.view(-1, 4, 2)), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0])[0]).square().mean()


class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, edges):
        edges = edges[:, edges[0] != edges[1]]
        source, target = torch.cat([edges, torch.arange(int(edges.max()) + 1).repeat(2, 1)], 1)
        weights = torch.bincount(target, minlength=len(x)).clamp(min=1).rsqrt()
        messages = self.linear(x)[source] * (weights[source] * weights[target])[:, None]
        return torch.zeros_like(x).index_add(0, target, messages)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolutions, self.mix = nn.ModuleList(GraphConvolution() for _ in range(2)), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        adjacency = x @ x.T > 0
        edges = adjacency.nonzero().T
        for convolution in self.convolutions:
            x = convolution(x, edges).tanh()
        return torch.sparse.mm(adjacency.float().to_sparse(), self.mix(x)).square().mean()


@pytest.mark.parametrize(("make", "weight"), [(Packed, "lstm.weight_hh_l0"), (GraphNetwork, "mix.weight")])
def test_packed_sequences_and_a_graph_network(ranks, make, weight):
    def run():
        batches = [rows(seed, 6 + seed) for seed in range(4)]
        train_beside_eager(model := make(), batches, pins={f"model.{weight}": "S0"})
        assert is_split(model.get_parameter(weight))

    ranks(2, run)


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12))

    def forward(self, x):
        x = x.clone().requires_grad_()
        for layer in self.layers:
            if torch.rand([]) > 0.3:
                x = x + layer(x) / 4
        return x.square().mean()


def test_twelve_layers_with_layer_drop_compile_once(ranks):
    def run():
        step, _ = train_beside_eager(model := LayerDrop(), [rows(seed) for seed in range(8)], pins={"*.weight": "S0"})
        assert all(is_split(layer.weight) for layer in model.layers)
        return sw.stats(step).plans, sw.stats(step).programs

    assert ranks(2, run) == [(1, 1)] * 2


def test_an_argument_whose_class_overrides_an_operator(ranks):
    def run():
        model, x = mlp(), torch.ones(4, 6).as_subclass(Doubling)
        expected, module = mlp()(x), sw.compile(model, backend="eager", pins={"0.weight": "S0"})
        with pytest.warns(UserWarning, match="Doubling"):
            assert_close(module(x), expected)
        assert is_split(model[0].weight) and not torch.allclose(expected, mlp()(torch.ones(4, 6)))

    ranks(2, run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_forward_that_converts_a_layer(ranks, dtype):
    class Converting(nn.Sequential):
        def forward(self, x):
            return self[0].to(dtype)(x.to(dtype)).square().mean()

    def run():
        torch.manual_seed(0)
        module, _ = train_beside_eager(Converting(nn.Linear(WIDTH, 4)), BATCHES, False, pins={"0.weight": "S0"})
        assert module[0].weight.dtype == dtype and is_split(module[0].weight)

    ranks(2, run)


def test_a_lazy_module_gets_rank_0s_weights(ranks):
    def run():
        torch.manual_seed(torch.distributed.get_rank())
        module = sw.compile(nn.Sequential(nn.LazyLinear(4), nn.Tanh()), backend="eager")
        with pytest.warns(UserWarning, match="lazy"):
            return module(BATCHES[0]).detach(), module(BATCHES[0]).detach()

    first, second = ranks(2, run)
    assert_close((first, first[0]), (second, first[1]))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:sw.compile has traced")
@pytest.mark.parametrize(
    "function", [lambda x, name: x[: int(x[0])].sum(), lambda x, name: x * len(name)], ids=["paths", "traces"]
)
def test_what_keeps_multiplying_ends_in_python(function):
    step, is_by_name = on_the_simulator(function), function(torch.ones(2), "").ndim
    with pytest.warns(UserWarning, match="multiply"):
        for n in range(40):
            arguments = torch.full((64,), float(n)), "a" * n * is_by_name
            assert_close(step(*arguments), function(*arguments))
    assert sw.stats(step).traces < 20 and sw.stats(step).calls == 40


def test_evaluation_stays_one_graph_when_only_training_needs_python():
    def forward(model, y):
        return y * random.random() if model.training else y

    module, _ = train_beside_eager(model := Around(forward), BATCHES, False, mesh=2, backend="simulator")
    before = sw.stats(module).programs
    with torch.no_grad():
        assert_close(module.eval()(BATCHES[0]), model(BATCHES[0]))
    assert sw.stats(module).programs == before + 1


def test_an_error_of_eager_code_is_raised_as_it_is_and_leaves_the_step_compiled():
    step, model = on_the_simulator(lambda model, x: model(x).sum()), mlp()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        step(model, torch.ones(2, 5))
    assert_close(step(model, torch.ones(2, 6)), model(torch.ones(2, 6)).sum())
    assert sw.stats(step).eager == []
