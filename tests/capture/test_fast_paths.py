"""In inference, torch's transformer modules take fast paths that give other values than their ordinary ones."""

import contextlib
import threading

import pytest
import torch
from plans import is_split
from torch import nn
from torch.testing import assert_close
from toys import eager_ranks, simulated, trace_count

from shardwise.frontend.decompositions.fast_paths import taking_fast_paths

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:.*mismatched")

AT_THE_ENDS = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]]).bool()
WITH_GAPS = torch.tensor([[0, 1, 0, 0, 1], [1, 0, 0, 0, 0], [0, 1, 1, 1, 1]]).bool()
A_WHOLE_ROW = torch.tensor([[0, 0, 0, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]]).bool()
CAUSAL = torch.ones(5, 5).triu(1).bool()


def tokens(rows=3, length=5):
    return torch.randn(rows, length, 8, generator=torch.Generator().manual_seed(0))


def randomised(module):
    """With biases that are not zero, so that a norm of zeros shows."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module.eval()


def layer(**options):
    return randomised(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, **options))


def encoder(norm=None, **options):
    return randomised(nn.TransformerEncoder(layer(), 2, norm, **options))


def encode(model, x, padding):
    return model(x, src_key_padding_mask=padding)


def compare(function, model, x, *masks):
    """With the batch split, and one trace for all the masks."""
    step = simulated(function, pins={"x": "S0"})
    for mask in masks:
        assert_close(step(model, x, mask), function(model, x, mask), equal_nan=True)
    plan = step.plan(model, x, masks[0])
    assert plan.layouts["x"] == "S0" and is_split(plan) and not plan.fallbacks and trace_count(step) == 1


@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(8)}, {"mask_check": False}], ids=str)
@torch.no_grad()
def test_an_encoder_zeroes_padded_positions_for_the_masks_for_which_eager_does(options):
    compare(encode, encoder(**options), tokens(), AT_THE_ENDS, WITH_GAPS, A_WHOLE_ROW)


@torch.no_grad()
def test_what_lies_in_dropped_positions_reaches_nothing():
    x = tokens().masked_fill(AT_THE_ENDS[..., None], torch.nan)
    assert not encode(encoder(), x, AT_THE_ENDS).isnan().any()
    compare(encode, encoder(), x, AT_THE_ENDS)


@torch.no_grad()
def test_float_padding_and_a_stored_forward():
    model = nn.ModuleList([encoder()])
    model.run = model[0].forward
    compare(lambda model, x, mask: model.run(x, None, mask), model, tokens(), AT_THE_ENDS * -3.0, WITH_GAPS * -3.0)


@contextlib.contextmanager
def no_fast_paths():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@contextlib.contextmanager
def default_device():
    with torch.device("cpu"), torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("model", "context", "mask", "has_zeros"),
    [
        pytest.param(encoder().requires_grad_(False), torch.enable_grad, None, True, id="frozen"),
        pytest.param(encoder(), torch.inference_mode, None, True, id="inference mode"),
        pytest.param(encoder(), torch.enable_grad, None, False, id="gradients"),
        pytest.param(encoder().train(), torch.no_grad, None, False, id="training"),
        pytest.param(encoder(enable_nested_tensor=False), torch.no_grad, None, False, id="not nested"),
        pytest.param(encoder(), torch.no_grad, CAUSAL, False, id="two masks"),
        pytest.param(encoder(), no_fast_paths, None, False, id="switched off"),
        pytest.param(encoder(), default_device, None, False, id="another function mode"),
    ],
)
def test_an_encoder_drops_padding_only_where_eager_does(model, context, mask, has_zeros):
    def function(model, x, padding):
        with context():
            return model(x, mask, padding, is_causal=mask is not None).detach()

    assert function(model, tokens(), AT_THE_ENDS)[AT_THE_ENDS].eq(0).all() == has_zeros
    compare(function, model, tokens(), AT_THE_ENDS)


@torch.no_grad()
def test_a_batch_of_nothing_but_padding_raises_as_in_eager():
    for function in (encode, simulated(encode)):
        with pytest.raises(RuntimeError, match=r"non-zero numel|is padding"):
            function(encoder(), tokens(), torch.ones(3, 5, dtype=torch.bool))


@torch.no_grad()
def test_a_decoder_attends_to_the_zeros_of_its_encoder():
    model = randomised(nn.Transformer(8, 2, 1, 1, 12, batch_first=True))
    compare(lambda model, x, mask: model(x, x[:, :2], src_key_padding_mask=mask), model, tokens(), AT_THE_ENDS)


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": nn.GELU("tanh")}], ids=str)
@torch.no_grad()
def test_a_layer_computes_what_its_fused_kernel_does(options):
    def function(model, x, padding):
        return (
            model(x, src_key_padding_mask=padding),
            model(x, CAUSAL * 0.5),
            model(x, CAUSAL, padding),
            model(x, is_causal=True),
        )

    compare(function, layer(**options), tokens(), WITH_GAPS, A_WHOLE_ROW)


@torch.no_grad()
def test_a_layer_with_a_hook_runs_it():
    model = layer()
    model.linear2.register_forward_hook(lambda module, args, result: result * 2)
    compare(encode, model, tokens(), A_WHOLE_ROW)


@torch.no_grad()
def test_a_layer_under_autocast_gives_eagers_type():
    model = layer()
    with torch.autocast("cpu"):
        assert_close(
            simulated(encode)(model, tokens(), WITH_GAPS), encode(model, tokens(), WITH_GAPS), atol=0.03, rtol=0
        )


@torch.no_grad()
def test_attention_computes_what_its_fused_kernel_does():
    def function(model, x, padding):
        return (
            model(x, x, x, padding, need_weights=False)[0].view(-1),  # The ordinary path's result is transposed.
            model(x, x, x, padding),
            model(x, x, x, attn_mask=CAUSAL.expand(6, 5, 5), average_attn_weights=False),
            model(x, x + 1, x, padding, need_weights=False),
            model(empty := x[:0], empty, empty),
        )

    compare(function, layer().self_attn, tokens(), WITH_GAPS, A_WHOLE_ROW)


@torch.no_grad()
def test_one_program_serves_all_sizes_and_passes_check():
    model, step = encoder(), simulated(encode, dynamic=True, pins={"x": "S0"})
    for rows, length in (3, 5), (2, 4):
        given = model, tokens(rows, length), AT_THE_ENDS[:rows, :length].clone()
        assert_close(step(*given), encode(*given))
    assert trace_count(step) == 1
    step.check(*given)


@torch.no_grad()
def test_a_patched_forward_is_noticed(monkeypatch):
    model, step = encoder(), simulated(encode)
    step(model, tokens(), AT_THE_ENDS)
    monkeypatch.setattr(nn.TransformerEncoder, "forward", lambda self, x, **_: x + 1)
    assert_close(step(model, tokens(), AT_THE_ENDS), tokens() + 1)


@torch.no_grad()
def test_other_threads_and_later_calls_get_torchs_own_modules():
    model, found = encoder().requires_grad_(False), []
    before = nn.TransformerEncoder.forward.__code__, torch.overrides.has_torch_function
    with taking_fast_paths(object()):
        thread = threading.Thread(target=lambda: found.append(encode(model, tokens(), AT_THE_ENDS)))
        thread.start()
        thread.join()
    assert torch.equal(found[0], encode(model, tokens(), AT_THE_ENDS))
    assert (nn.TransformerEncoder.forward.__code__, torch.overrides.has_torch_function) == before


def _as_a_compiled_module():
    model, x = encoder(), tokens()
    compiled = eager_ranks(model, pins={"*.linear1.weight": "S0"})
    with torch.no_grad():
        expected = encode(model, x, AT_THE_ENDS).mean(1)
        assert_close(encode(compiled, x, AT_THE_ENDS).mean(1), expected)
        assert model.layers[0].linear1.weight.local.shape == (6, 8)
        assert_close(encode(model, x, AT_THE_ENDS).mean(1), expected)


def test_a_compiled_encoder_on_real_ranks(ranks):
    ranks(2, _as_a_compiled_module)
