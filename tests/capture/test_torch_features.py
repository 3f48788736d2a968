"""Parts of torch that need more than recording their operators."""

import pytest
import torch
import torch.nn.functional as F
from plans import is_split
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from toys import batch, simulated

import shardwise as sw

X = batch(0, rows=5)


def assert_trains(function, model=None):
    def step(model, x):
        result = function(model, x)
        result.sin().sum().backward()
        return result.detach()

    torch.manual_seed(0)
    report = simulated(step, pins={"x": "S0"}).check(model or nn.Linear(6, 6), X)
    assert is_split(report.plan) and report.plan.fallbacks == []
    assert any(name.endswith(".grad") for name in report.errors)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, dropout=0.5, batch_first=True, proj_size=2),
        lambda: nn.GRU(3, 4, 2, dropout=0.5, bidirectional=True),
        lambda: nn.RNN(3, 4, 3, dropout=0.5, bias=False, batch_first=True),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_keep_their_dropout_and_final_states(make):
    def function(model, x):
        output, final = model(x.view(5, 2, 3))
        return torch.cat([part.flatten() for part in (output, *final)])

    assert_trains(function, make())


def test_an_lstm_is_split_for_inference_too():
    with torch.no_grad():
        report = simulated(nn.LSTM(3, 4).eval(), pins={"input": "S1"}).check(X.view(2, 5, 3))
    assert is_split(report.plan) and report.plan.fallbacks == []


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0]


def _penalty(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(F.gelu(model(x)).softmax(1).square().sum(), x, create_graph=True)[0]


LABEL_LISTS = torch.tensor(
    [[3, 0, -1, 1, 1, 1], [-1] * 6, [0, 1, 2, 3, 4, 5], [2, 2, -1, 0, 0, 0], [5, -1, 5, 0, 0, 0]]
)
FEATURES = {
    "custom function": lambda model, x: _Rounded.apply(model(x)),
    "new parameter": lambda model, x: model(x) * nn.Parameter(model.bias),
    "second derivative": _penalty,
    "vmap": lambda model, x: torch.vmap(lambda row: model(row) @ row)(x),
    "func.grad": lambda model, x: torch.func.grad(lambda x: model(x).tanh().sum())(x),
    "torch.compile": lambda model, x: torch.compile(model, backend="eager")(x),
    "distributions": lambda model, x: kl_divergence(Normal(model(x), x.exp()), Normal(0.0, 1.0)),
    "sampling": lambda model, x: (policy := Categorical(logits=model(x))).log_prob(policy.sample()),
    "tensor of tensors": lambda model, x: model(x) * torch.tensor([[x.mean()], [1], [x[0, :1]], [2.5], [x.argmax()]]),
    "known mask": lambda model, x: model(x)[torch.arange(5) != 2],
    "label lists": lambda model, x: F.multilabel_margin_loss(model(x), LABEL_LISTS, reduction="none"),
    "channels last": lambda model, x: F.adaptive_avg_pool2d(model(x).view(5, 1, 2, 3).permute(0, 3, 1, 2), 1),
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_trains_as_in_eager(name):
    assert_trains(FEATURES[name])


@pytest.mark.parametrize("normalised", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_parametrised_weights(normalised):
    assert_trains(lambda model, x: model(x), normalised(nn.Linear(6, 4)))


def test_operators_that_take_a_function_are_refused_with_a_way_out():
    def loop(x):
        return torch.ops.higher_order.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,), ())

    with pytest.raises(sw.CaptureError, match="write a Python loop"):
        simulated(loop)(X)
