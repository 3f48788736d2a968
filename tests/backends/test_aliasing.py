"""Results must have memory of their own. Compiling is slow, so each graph holds many cases."""

from unittest import mock

import pytest
import torch
from plans import FREE_LINKS
from torch import nn

import shardwise as sw
from shardwise.backends import aliasing

pytestmark = pytest.mark.timeout(900)

_library = torch.library.Library("aliasing_tests", "DEF")
_library.define("clipped(Tensor x) -> Tensor")
# Against its schema, it returns its operand, but only for some values.
_library.impl("clipped", lambda x: x if x.max() < 100 else x.clamp(max=100), "CompositeExplicitAutograd")
torch.library.register_fake("aliasing_tests::clipped", torch.empty_like, lib=_library)
clipped = torch.ops.aliasing_tests.clipped


def hazards(state, x):
    """A step whose results a compiler could alias to inputs or to each other. In eager, each is a new tensor."""
    ones, zeros, product, inner = torch.ones_like(x), torch.zeros_like(x), x @ x.t(), x.sin()
    results = [x * 1, x + 0, x**1, x * ones, zeros + x, x - zeros, x / ones, x[0].expand_as(x) * ones]
    results += [x.to(torch.float32, copy=True), x.double().float(), torch.cat([x]), torch.cat([x, x[:0]])]
    results += [x[:].clone(), nn.functional.pad(x, (0, 0)), x.repeat(1, 1), zeros.copy_(x), x.slice_scatter(x)]
    results += [zeros + state.a.detach(), product, product * torch.ones(2, 2), x @ x.t(), x.sin()]
    results += [inner, torch.cat([inner, x.cos()]), torch.zeros(3), torch.zeros(3), torch.tensor([1.0, 2.0]) * 1]
    results += [clipped(x) + 1, torch.ops.aten._unsafe_view(x, [-1]).clone(), x.unsafe_split(1)[1] * 1]
    results += [clipped(x * 2) @ x.t(), (x * 3) @ x.t()]
    results += torch.autograd.grad(((state.a + state.b * ones) * x).square().sum(), [state.a, state.b])
    with torch.no_grad():
        first, second = state.a.clone(), state.b**1
        state.a.copy_(second)
        state.b.copy_(first)
    return results


def new_state():
    return nn.ParameterDict({"a": torch.ones(2, 4), "b": torch.arange(8.0).view(2, 4)})


def assert_like_eager(step, state):
    """Compare with eager. Each result is kept and changed in place, which would show in whatever shares its memory."""
    outcomes, plain = [], new_state()
    for run, own in [(step, state), (lambda x: hazards(plain, x), plain)]:
        batches = [torch.arange(8.0).view(2, 4) * scale for scale in (32, 1, 2)]
        kept = [result.add_(place) for x in batches for place, result in enumerate(run(x), 1)]
        outcomes.append([kept, batches, dict(own.state_dict())])
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("backend", ["inductor", "eager", "simulator"])
def test_results_share_no_memory(backend):
    step, state = sw.compile(hazards, 1, backend=backend, hardware=FREE_LINKS), new_state()
    assert_like_eager(lambda x: step(state, x), state)


@pytest.mark.full
def test_a_packages_results_share_no_memory(tmp_path):
    sw.compile(hazards, 1, hardware=FREE_LINKS).export(tmp_path / "step.swpkg", new_state(), torch.ones(2, 4))
    program = sw.load_program(tmp_path / "step.swpkg")
    assert_like_eager(program, program.state)


@pytest.mark.parametrize("backend", ["eager", "simulator"])
def test_an_operator_that_returns_its_operand_gives_a_copy(backend):
    x = torch.ones(3)
    step = sw.compile(
        lambda x: (clipped(x), torch.ops.aten._unsafe_view(x, [3])), 1, backend=backend, hardware=FREE_LINKS
    )
    for result in step(x):
        result.zero_()
    assert x.tolist() == [1, 1, 1]


@pytest.mark.full
def test_both_halves_of_a_module_keep_their_results_apart():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

        def forward(self, x):
            return (self.a + self.b * torch.ones_like(x)) * x, torch.zeros_like(x) + self.a

    outcomes = []
    for module in (Gate(), sw.compile(Gate(), 1, hardware=FREE_LINKS)):
        for _ in range(2):
            gated, weight = module(torch.ones(4))
            gated.square().sum().backward()
            weight.detach().zero_()
        outcomes.append([module.a, module.a.grad, module.b.grad])
    torch.testing.assert_close(*outcomes)


def test_only_the_first_call_looks_and_only_shared_results_are_copied():
    constant, made = torch.ones(2), []

    def code(inputs, sizes):
        made.append(inputs.pop() + 1)  # Frees the input, whose address the next result may get.
        return made[-1], torch.ones(2), made[-1][:1], constant, torch.ones(()).expand(2), inputs.pop()

    run = aliasing.separating(code, [constant])
    with mock.patch.object(aliasing, "indices_to_copy", wraps=aliasing.indices_to_copy) as looked:
        for _ in range(3):
            results = run([x := torch.ones(2), torch.ones(2)])
            assert results[0] is made[-1] and results[4].is_contiguous()
            assert len({tensor.data_ptr() for tensor in [*results, constant, x]}) == 8
    assert looked.call_count == 1
