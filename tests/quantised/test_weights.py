"""Quantised weights from bitsandbytes and torchao, beside the library on one device."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from ddp.twins import beside_ddp
from plans import FREE_LINKS, is_split, with_a_random_plan
from quantised.formats import FORMATS, Model, assert_same_weights, rows, sgd, share_held, train_step
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from torch.testing import assert_close
from toys import eager_ranks, simulated

import shardwise as sw
from shardwise.quantised.parts import named_weights

PINS = {"*up.weight": "S0", "*down.weight": "S0"}


def trained(model, step=train_step, count=3):
    optimizer = sgd(model)
    return [step(model, optimizer, rows(seed)) for seed in range(count)]


@pytest.mark.parametrize("mesh", [3, (2, 2)])
@pytest.mark.parametrize("format", FORMATS)
def test_random_plans(format, mesh):
    def splits_a_packed_weight(plan):
        return is_split(plan) and "S" in plan.layouts["model.up.weight"]

    model = Model(format)
    model(rows(0))  # A layer's first call changes its settings.
    mesh = sw.Mesh(*mesh) if isinstance(mesh, tuple) else mesh
    step = with_a_random_plan(
        0, splits_a_packed_weight, lambda: simulated(train_step, mesh), model, sgd(model), rows(0)
    )
    assert_close(trained(model, step, 1), trained(plain := Model(format), count=1))
    assert_same_weights(model, plain)


@pytest.mark.parametrize("format", ["bnb_nf4", "bnb_int8", "ao_int8"])
def test_the_plan_counts_packed_bytes_and_never_sends_unpacked_ones(format):
    model = Model(format)
    packed = sum(x.nbytes for name, x in named_weights(model).items() if name.startswith(("up", "down")))
    assert packed < {"bnb_nf4": 0.16}.get(format, 0.27) * 2 * 128 * 384 * 4
    slow_links = sw.Hardware(1e12, 1e12, 1e6, 0)
    with torch.no_grad():
        plan = sw.compile(model, 2, hardware=slow_links, pins=PINS).plan(sw.from_local(rows(0, 4096)))
    gathered = [each.bytes for each in plan.collectives if each.kind == "all_gather"]
    assert gathered and sum(gathered) < packed + 8192 * 8 * 4, str(plan)


@pytest.mark.full(but=["bnb_nf4-step", "ao_int8-module", "bnb_int8-python"])
@pytest.mark.parametrize("kind", ["step", "module", "python"])
@pytest.mark.parametrize("format", FORMATS)
def test_real_ranks_hold_a_share(ranks, format, kind):
    def untraceable(model, optimizer, x):
        return train_step(model, optimizer, torch.from_numpy(x.numpy()))

    def run():
        model, plain = Model(format), Model(format)
        if kind == "python":
            with pytest.warns(match="sw.compile runs"):
                losses = trained(model, eager_ranks(untraceable, fullgraph=False, pins=PINS))
        elif kind == "step":
            (step := eager_ranks(train_step, pins=PINS)).check(model, sgd(model), rows(0))
            losses = trained(model, step)
        else:
            losses = trained(eager_ranks(model, pins=PINS))
        assert_close(losses, trained(plain))
        assert_same_weights(model, plain)
        ours, theirs = type(model.up.weight), type(plain.up.weight)
        assert issubclass(ours, theirs) and ours.__name__ == theirs.__name__
        assert_close(model(rows(0)), plain(rows(0)))  # Eager code.
        with sw.gathered(model):
            assert share_held(model) == 1
        return share_held(model)

    assert max(ranks(2, run)) < 0.6


@pytest.mark.full(but=["bnb_nf4-own"])
@pytest.mark.parametrize("shapes", ["equal", "own"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_wrapper(ranks, format, shapes):
    def script(wrap):
        model, rank = wrap(Model(format), init_sync=False), dist.get_rank()  # Torch's cannot send torchao's weights.
        optimizer = sgd(model)
        losses = [train_step(model, optimizer, rows(2 * i + rank, 4 + rank * (shapes == "own"))) for i in range(3)]
        with torch.no_grad():
            alone = model.module(rows(9)) if rank == 0 else None
        return losses, alone, model.module.first.state_dict()

    def check(wrapper):
        assert share_held(wrapper.module) < 0.6 and not sw.stats(wrapper).eager

    beside_ddp(ranks, 2, script, check, memory="1GiB", pins=PINS)


@pytest.mark.full(but=["bnb_nf4", "ao_int8"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_checkpoint_holds_packed_bytes_and_resumes_on_other_ranks(ranks, tmp_path, format):
    def save():
        trained(model := Model(format), eager_ranks(train_step, pins=PINS))
        sw.save(tmp_path, model=model)

    def resume():
        model, step = Model(format, seed=1), eager_ranks(train_step, pins=PINS)
        trained(model, step, 1)
        sw.load(tmp_path, model=model)
        trained(plain := Model(format))
        assert_same_weights(model, plain)
        assert_close(trained(model, step, 1), trained(plain, count=1))
        return share_held(model)

    ranks(2, save)
    entries = FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    tensors = [entry for key, entry in entries.items() if key.startswith("model.") and hasattr(entry, "size")]
    stored = sum(entry.size.numel() * entry.properties.dtype.itemsize for entry in tensors)
    torch.save(Model(format).state_dict(), by_torch := io.BytesIO())
    assert 0.7 * by_torch.tell() < stored < by_torch.tell()
    assert max(ranks(3, resume)) < 0.45
    sw.load(tmp_path, model=(alone := Model(format, seed=1)))
    trained(plain := Model(format))
    assert_close(alone(rows(0)), plain(rows(0)))


def test_a_checkpoint_of_another_format_is_refused(tmp_path):
    sw.save(tmp_path, model=Model("bnb_nf4"))
    other = Model("bnb_nf4")
    other.up.weight.quant_state.quant_type = "fp4"
    for model in (other, Model("ao_int8")):
        with pytest.raises(sw.FormatError, match="does not fit"):
            sw.load(tmp_path, model=model)


@pytest.mark.full(but=["bnb_nf4"])
@pytest.mark.parametrize("format", ["bnb_nf4", "bnb_int8", "ao_int8"])
def test_copies_and_pickles_by_one_rank(ranks, format):
    def run():
        model, plain = Model(format), Model(format)
        with torch.no_grad():
            eager_ranks(model, pins=PINS)(rows(0))
        assert_close(copy.deepcopy(model).to("cpu")(rows(0)), plain(rows(0)))
        if dist.get_rank() == 0:
            vars(model.up).pop("extra_repr", None)  # torchao's cannot be unpickled.
            torch.save(model.up, file := io.BytesIO())
            assert b"shardwise" not in file.getvalue()
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            assert type(loaded.weight) is type(plain.up.weight)
            assert_close(loaded(torch.ones(1, 128)), plain.up(torch.ones(1, 128)))
            assert sw.gather(model).keys() == plain.state_dict().keys()
        dist.barrier()

    ranks(2, run)


def test_int8_with_outliers_runs_as_python_on_a_share(ranks):
    def run():
        model, plain = Model("bnb_int8").eval(), Model("bnb_int8").eval()
        for layer in (model.up, model.down, plain.up, plain.down):
            layer.state.threshold = 1.0
        with torch.no_grad(), pytest.warns(match="sw.compile runs"):
            assert_close(eager_ranks(model, fullgraph=False, pins=PINS)(rows(0)), plain(rows(0)))
        return share_held(model)

    assert max(ranks(2, run)) < 0.6


def test_int8_products_in_evaluation_are_split():
    model = Model("bnb_int8").eval()
    with torch.no_grad():
        step = simulated(model, pins=PINS)
        assert_close(step(rows(0)), Model("bnb_int8").eval()(rows(0)))
        assert not step.plan(rows(0)).repeated


def test_a_subclass_that_requires_grad_runs_as_python():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model := nn.Sequential(nn.Linear(8, 8)), int8_weight_only_quantized_training())
    with pytest.warns(match="that requires grad"):
        simulated(model, fullgraph=False)(rows(0)).sum().backward()
    assert_close(model[0].weight.grad, rows(0).sum(0).expand(8, 8))


@pytest.mark.full(but=["bnb_nf4"])
@pytest.mark.parametrize("format", ["bnb_nf4", "ao_int8"])
def test_inductor(ranks, format):
    def run():
        model, plain = Model(format), Model(format)
        model(rows(0))
        assert_close(trained(model, sw.compile(train_step, hardware=FREE_LINKS, pins=PINS), 1), trained(plain, count=1))
        return share_held(model)

    assert max(ranks(2, run)) < 0.6


@pytest.mark.full
@pytest.mark.parametrize("format", ["bnb_nf4", "ao_int8"])
def test_a_package(ranks, tmp_path, format):
    model = Model(format)
    with torch.no_grad():
        expected = model(rows(0))
        sw.compile(lambda model, x: model(x), 2, hardware=FREE_LINKS, pins=PINS).export(tmp_path / "p", model, rows(0))

    def run():
        import bitsandbytes  # noqa: F401

        return sw.load_program(tmp_path / "p")(rows(0))

    assert_close(ranks(2, run), [expected] * 2)


@pytest.mark.parametrize("count", [1, 5])
def test_few_rows_are_multiplied_by_int8_weights_as_they_are(count):
    """The sizes are no multiples of the kernel's vectors or runs."""
    from plans import program_of

    from shardwise.backends.inductor import generated_code

    layer, x = FORMATS["ao_int8"](nn.Linear(203, 51, bias=False)), torch.randn(count, 203)
    with torch.no_grad():
        assert_close((step := sw.compile(lambda layer, x: layer(x), 1, hardware=FREE_LINKS))(layer, x), layer(x))
        source = generated_code(program_of(step, layer, x).graph, False).source
    assert (
        "few_rows" in source
        and "(203, 51), (1, 203), torch.float32" not in source
        and "(51, 203), (203, 1), torch.float32" not in source
    )


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_our_kernel_unpacks_4_bits_as_the_library_does(kind):
    import bitsandbytes.functional as library

    import shardwise.backends.cpu.four_bits  # noqa: F401

    packed, state = library.quantize_4bit(torch.randn(5, 192), blocksize=32, quant_type=kind)
    found = torch.ops.shardwise.unpacked(packed, state.absmax, 32, kind, [5, 192])
    assert torch.equal(found, library.dequantize_4bit(packed, state))
