"""What _torch/tracing.py and fast_paths.py rely on. If a new torch breaks one, those are the places to mend."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode

from shardwise._torch import fast_paths, tracing
from shardwise.ir.graph import TensorType
from shardwise.ir.recorder import Recorder

aten = torch.ops.aten


def test_schemas_tell_views_writes_and_defaults():
    view, write, out = map(tracing.schema_of, (aten.slice.Tensor, aten.add_.Tensor, aten.add.out))
    assert (view.namespace, view.name, view.returns, view.is_view) == ("aten", "slice", ("Tensor",), True)
    assert [parameter.default for parameter in view.parameters[1:]] == [0, None, None, 1]
    assert write.is_mutating and write.parameters[0].is_written and not write.is_view
    assert out.parameters[-1].is_out and out.parameters[-1].keyword_only


def test_overloads_and_decompositions_are_found():
    @torch.library.custom_op("tests::contract", mutates_args=())
    def custom(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    assert tracing.overloads_of(custom) == [torch.ops.tests.contract.default]
    assert aten.add.Tensor in tracing.overloads_of(aten.add)
    assert tracing.decomposition_of(aten.silu.default)(torch.zeros(1)) == 0
    assert tracing.decomposition_of(torch.ops.tests.contract.default) is None


def test_fake_tensors_raise_where_they_would_need_data():
    library = torch.library.Library("tests", "FRAGMENT")
    library.define("cpu_only(Tensor x) -> Tensor")
    library.impl("cpu_only", torch.clone, "CPU")
    with tracing.new_fake_mode():
        x = torch.empty(3, 3)
        assert isinstance(x, tracing.FakeTensor)
        with pytest.raises(tracing.DataDependentOutputException):
            x.sum().item()
        with pytest.raises(tracing.DynamicOutputShapeException):
            x.nonzero()
        with pytest.raises(tracing.UnsupportedOperatorException):
            torch.ops.tests.cpu_only(x)


def test_a_small_constant_is_followed_until_it_is_forgotten():
    with tracing.new_fake_mode():
        constant = torch.tensor(2.0)
        view = constant.view(1)
        assert view.item() == 2
        tracing.forget_constant(constant)
        with pytest.raises(tracing.DataDependentOutputException):
            view.item()


def test_real_work_can_be_done_in_the_middle_of_a_trace():
    def inner(row):
        assert tracing.is_traced(row) and not isinstance(row, tracing.FakeTensor)
        with tracing.outside_tracing():
            real = torch.ones(2).requires_grad_()
            assert not tracing.is_traced(real) and real.sum().item() == 2
        return row

    with tracing.new_fake_mode():
        assert torch.vmap(inner)(torch.empty(2, 3)).shape == (2, 3)


def test_the_python_dispatcher_shows_that_batch_norm_writes():
    seen = []

    class Watch(tracing.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with tracing.enable_python_dispatcher(), Watch():
        torch.nn.BatchNorm1d(2)(torch.randn(3, 2))
    assert aten._native_batch_norm_legit.default in seen


def test_libraries_are_told_that_a_trace_is_running():
    with tracing.compiling(), ThreadPoolExecutor(1) as pool:
        assert torch.compiler.is_compiling() and (False | torch.compiler.is_compiling()) is True
        assert not pool.submit(lambda: bool(torch.compiler.is_compiling())).result()
    assert torch.compiler.is_compiling() is False


def test_a_fake_tensor_is_the_real_tensor_to_other_threads():
    with tracing.new_fake_mode():
        fake = torch.empty(2)
    tracing.share_with_threads(fake, lambda: torch.ones(2))
    assert tracing.is_traced(fake * 2) and tracing.attributes_set_on(fake) == tracing.attributes_set_on(fake * 2) == {}
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.cat([fake, fake * 2]).tolist()).result() == [1, 1, 2, 2]


def test_shared_hooks_run_until_their_handle_removes_them():
    original, substitute = (torch.ones((), requires_grad=True) for _ in range(2))
    with original.register_hook(torch.neg), original.register_post_accumulate_grad_hook(lambda t: t.grad.mul_(3).grad):
        tracing.share_hooks(original, substitute)
        substitute.clone().backward()
    substitute.clone().backward()
    assert substitute.grad == -2


def test_backward_leaves_a_function_mode_on():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x = torch.ones(2, requires_grad=True)
    x.register_hook(torch.neg)
    loss = x.sum()
    with Watch():
        tracing.run_backward((loss,), (None,), False, False, ())
    assert torch.neg in seen and x.grad.tolist() == [-1, -1]
    assert [list(hooks.values()) if hooks else None for hooks in tracing.tensor_hooks(x)] == [[torch.neg], None]


def test_a_fake_tensor_can_pass_for_a_parameter():
    with tracing.new_fake_mode():
        fake = torch.empty(2)
    tracing.mark_like(fake, torch.nn.Parameter(torch.ones(2)))
    assert isinstance(fake, torch.nn.Parameter)


def test_a_modules_own_entries_are_known():
    entries = vars(torch.nn.Module()).keys()
    assert set(tracing.MODULE_CONTENTS) <= entries
    assert "_state_dict_hooks" in tracing.MODULE_BOOKKEEPING
    assert {"training", "_forward_hooks", "_backward_hooks"} <= entries - tracing.MODULE_BOOKKEEPING


def test_remembered_results_are_those_of_the_fake_mode():
    def operations(x, y):
        t, row = x.t(), x[2]
        views = [t, row, x[:, 1:3], x.view(-1), x.detach(), row.expand(3, 6), aten._unsafe_view(x, [24])]
        return [*views, t + 1, x + 1, x + 1.0, y + 1, y + 1.0, t.contiguous(), x @ t, x.sum(0), x.sum(0, True), x * y]

    def described(results, x):
        storages = [result.untyped_storage()._cdata for result in (x, *results)]
        types = [(r.shape, r.stride(), r.storage_offset(), r.dtype, r.device, r._is_view()) for r in results]
        return types, [storages.index(storage) for storage in storages]

    aten, recorder = torch.ops.aten, Recorder()
    real = torch.ones(4, 6), torch.ones(4, 6, dtype=torch.int64)
    fakes = [recorder.new_input(TensorType.of(x)) for x in real]
    with recorder.fake_mode, recorder:
        first, again = (described(operations(*fakes), fakes[0]) for _ in range(2))
    assert first == again == described(operations(*real), real[0])
    assert sum(map(bool, recorder._fake_results._known.values())) >= 14


def test_transformer_modules_call_their_fused_kernels_unless_a_function_mode_is_active():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.add(function)
            return function(*args, **kwargs or {})

    called, mode, x = set(), Noting(), torch.ones(1, 3, 4)
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    fused = {fast_paths.FUSED_ATTENTION, fast_paths.FUSED_ENCODER_LAYER}
    with torch.no_grad(), mode:
        layer(x), layer.self_attn(x, x, x)
        assert not fused & called
        with fast_paths.allowing_fused_kernels(mode):
            layer(x), layer.self_attn(x, x, x)
        assert fused <= called


def test_the_encoders_forward_takes_the_arguments_that_its_replacement_passes_on():
    parameters = inspect.signature(torch.nn.TransformerEncoder.forward).parameters
    assert list(parameters) == ["self", "src", "mask", "src_key_padding_mask", "is_causal"]
    with fast_paths.replacing_encoder_forward(lambda *args: args):
        assert torch.nn.TransformerEncoder.forward("self", "src", is_causal=True) == ("self", "src", None, None, True)
