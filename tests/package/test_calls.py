import dataclasses
import enum
from collections import UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from package.interpreted import program_for
from torch import nn
from toys import batch, mlp, regression_step

import shardwise as sw

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    gain: float


class Mode(enum.Enum):
    FAST = "fast"


def test_arguments_are_those_of_the_function_less_its_state():
    def function(x, model, activation, shift=0.5, *rest, flip=False, **extra):
        y = activation(model(x)) + shift + sum(rest) + extra["bias"]
        return y.flip(0) if flip else y

    model, x, y = mlp(), batch(0), batch(1)
    program = program_for(lambda: None, ())  # A step may take and give nothing.
    assert program() is None
    program = program_for(function, {"x": x, "model": model, "activation": torch.relu, "shift": 1.0, "bias": x[0, 0]})
    for shift in (1.0, -3.5, 2):
        expected = function(y, model, torch.relu, shift, bias=y[0, 0])
        torch.testing.assert_close(program(y, shift, bias=y[0, 0]), expected)
        torch.testing.assert_close(program(bias=y[0, 0], flip=False, shift=shift, x=y), expected)
    torch.testing.assert_close(program(y, bias=y[0, 0]), function(y, model, torch.relu, bias=y[0, 0]))
    with pytest.raises(ValueError, match="flip is True, but was False at export"):
        program(y, bias=y[0, 0], flip=True)
    with pytest.raises(ValueError, match=r"bias is missing, but was float32\[\] at export"):
        program(y)
    with pytest.raises(ValueError, match=r"rest.0 is 7, but was absent at export"):
        program(y, 1.0, 7, bias=y[0, 0])
    with pytest.raises(TypeError, match=r"leave out the Sequential. It takes \(x, shift, \*rest, flip, \*\*extra\)"):
        program(y, model)


def test_a_decorated_function_keeps_its_parameters_and_live_floats():
    @torch.no_grad()
    def function(model, x, scale):
        return model(x) * scale

    model = mlp()
    program = program_for(function, (model, batch(0), 2.0))
    torch.testing.assert_close(program(scale=3.0, x=batch(1)), function(model, batch(1), 3.0))


def test_floats_that_were_compiled_in_must_not_change():
    def function(sample, p, default=1.5):
        return sample.x * sample.gain * default if p > 0 else -sample.x

    program = program_for(function, (Sample(batch(0), 2.0), 1.0))
    x = batch(1)
    torch.testing.assert_close(program({"x": x, "gain": 3.0}, 9.0), x * 4.5)
    with pytest.raises(ValueError, match=r"p is -1.0, not 1.0"):
        program(SimpleNamespace(x=x, gain=2.0), -1.0)
    with pytest.raises(ValueError, match=r"default is 2.5, not 1.5"):
        program(Sample(x, 2.0), 1.0, 2.5)
    both = program_for(function, (Sample(x, 2.0), 1.0), (Sample(x, 2.0), -1.0))
    torch.testing.assert_close([both(Sample(x, 2.0), p) for p in (5.0, -5.0)], [x * 3, -x])


@pytest.mark.parametrize("container", [dict, UserDict])
def test_one_tensor_passed_twice_may_become_two_and_the_batch_may_be_changed(container):
    def function(batch):
        labels = batch.pop("labels")
        batch["error"] = batch["inputs"] - labels
        return batch["error"].sum()

    x = batch(0)
    example = container(inputs=x, labels=x)
    program = program_for(function, (example,))
    assert list(example) == ["inputs", "labels"]
    given = {"labels": batch(1), "inputs": batch(2)}
    torch.testing.assert_close(program(given), (batch(2) - batch(1)).sum())
    torch.testing.assert_close(given, {"inputs": batch(2), "error": batch(2) - batch(1)})


def test_results_are_rebuilt_without_their_classes():
    from transformers.modeling_outputs import CausalLMOutput

    def function(x, scale):
        plain = [None, "text", 3, float("inf"), torch.float16, x.shape, Mode.FAST, {1: b"\0"}]
        return CausalLMOutput(logits=x + 1), Pair(x * 2, scale / 2), Sample(-x, 0.25), x.max(0), plain

    x = batch(1)
    output, pair, sample, largest, plain = program_for(function, (batch(0), 1.0))(x, 5.0)
    assert output.logits is output["logits"] is output[0] and output.loss is None and list(output) == ["logits"]
    torch.testing.assert_close((output.logits, pair.first, sample.x, largest.values), (x + 1, x * 2, -x, x.amax(0)))
    assert (pair.second, sample.gain) == (2.5, 0.25)
    assert plain == [None, "text", 3, float("inf"), torch.float16, torch.Size([8, 6]), "fast", {1: b"\0"}]


def test_a_mapping_that_is_no_dict_keeps_its_entries():
    def function(x, scale):
        return UserDict(doubled=x * 2, nested=[x + 1, scale / 2], name="text")

    x = batch(1)
    result = program_for(function, (batch(0), 1.0))(x, 5.0)
    assert list(result) == ["doubled", "nested", "name"] and result["name"] == "text"
    torch.testing.assert_close((result["doubled"], result["nested"]), (x * 2, [x + 1, 2.5]))


def test_a_shape_with_a_variable_size_can_be_returned():
    program = program_for(lambda x: (x + 1, x.shape), batch(0), dynamic={"x": {0: 16}})
    assert program(batch(0, 5))[1] == torch.Size([5, 6])


def test_tensors_that_the_function_refers_to_are_held():
    model, offset, count = mlp(), torch.arange(4.0), torch.zeros(())

    def function(x):
        count.add_(1)
        return model(x) + offset + count + torch.tensor([1.0, 2, 3, 4])

    program = program_for(function, batch(0))
    for seed in range(2):
        torch.testing.assert_close(program(batch(seed)), function(batch(seed)))
    assert program.state_dict()["count"] == 2 and "offset" not in program.state_dict()


def test_gradients_reach_the_arguments():
    def function(model, x):
        model(x).square().sum().backward()
        model.zero_grad()

    model = mlp()
    program = program_for(function, (model, batch(0).requires_grad_()), (model, batch(0).requires_grad_() * 1))
    for history in (lambda x: x, torch.sin):
        ours, theirs = batch(1).requires_grad_(), batch(1).requires_grad_()
        program(history(ours))
        function(model, history(theirs))
        torch.testing.assert_close(ours.grad, theirs.grad)
    with pytest.raises(ValueError, match=r"requires grad and has a \.grad"):
        program(ours)


def test_shapes_share_their_weights_on_a_mesh_of_two_axes(ranks):
    def run():
        model = mlp()
        program = program_for(model, batch(0, 8), batch(0, 1), mesh=sw.Mesh(2, 2), pins={"0.weight": "S0,S1"})
        shards = [getattr(tensor, "local", tensor).data_ptr() for tensor in program.state_dict().values()]
        for rows in (1, 8, 1):
            torch.testing.assert_close(program(batch(rows, rows)), model(batch(rows, rows)))
        assert shards == [getattr(tensor, "local", tensor).data_ptr() for tensor in program.state_dict().values()]
        assert program.state_dict()["0.weight"].local.shape == (5, 3)
        torch.testing.assert_close(sw.gather(program), model.state_dict())
        with pytest.raises(ValueError, match=r"float32\[3, 6\].*\n  input: float32\[8, 6\]\n  input: float32\[1, 6\]"):
            program(batch(0, 3))

    ranks(4, run)


def test_each_rank_may_pass_its_own_rows(ranks):
    def run():
        model, x, rank = mlp(), batch(1), dist.get_rank()
        program = program_for(model, sw.from_local(batch(0, 4)), outputs="local")
        for first in (4, 7, 0):
            own = slice(first, None) if rank else slice(first)
            torch.testing.assert_close(program(sw.from_local(x[own])), model(x)[own])
        with pytest.raises(ValueError, match=r"rows add up to \{'input': 8\}, not \{'input': 6\}"):
            program(sw.from_local(x[:3]))
        with pytest.raises(ValueError, match=r"was float32\[from_local, 6\] at export"):
            program(x)

    ranks(2, run)


def test_dtensors_go_in_and_come_out(ranks):
    def run():
        from torch.distributed.tensor import Shard, distribute_tensor

        model, x = mlp(), batch(1)
        program = program_for(model, batch(0), outputs="dtensor", pins={"input": "S0"})
        result = program(distribute_tensor(x, dist.device_mesh.init_device_mesh("cpu", (2,)), [Shard(1)]))
        torch.testing.assert_close(result.full_tensor(), model(x))

    ranks(2, run)


def test_ranks_that_disagree_are_told_how(ranks):
    def run():
        model, rank = mlp(), dist.get_rank()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        program = program_for(regression_step, *[(model, optimizer, batch(0, rows)) for rows in (8, 5)])
        with pytest.raises(sw.RankError, match=r"x: float32\[8, 6\] on rank 0; float32\[5, 6\] on rank 1"):
            program(batch(0, 5 if rank else 8))
        with pytest.raises(sw.RankError, match="x holds different data on rank 1"):
            program(batch(rank))
        program.optimizer.param_groups[0]["lr"] = 0.1 + rank
        with pytest.raises(sw.RankError, match=r"lr: 0.1 on rank 0; 1.1 on rank 1"):
            program(batch(0))
        torch.testing.assert_close(sw.gather(program.model), model.state_dict())
        with pytest.raises(sw.RankError, match="the package's checksum"):
            program_for(mlp(seed=rank), batch(0))(batch(0))

    ranks(2, run)


def test_export_refuses_what_a_package_cannot_hold():
    model, x = mlp(), batch(0)
    with torch.device("meta"):
        empty = nn.Linear(6, 2)
    for function, calls, error, message in [
        (lambda model, x: model, [(model, x)], sw.CaptureError, "its result holds a Sequential"),
        (lambda x, y: x, [(x, object())], sw.CaptureError, "y is a object, which a loaded program could not"),
        (lambda model, x: model(x), [(model, model[0].weight)], sw.CaptureError, "x is also model.0.weight"),
        (lambda model, x: model(x), [(model, x), (mlp(), x)], ValueError, "pass the same modules"),
        (lambda model, x: model(x), [(empty, x.to("meta"))], sw.CaptureError, "on the meta device"),
        (lambda x: x.numpy(), [x], sw.CaptureError, "needs a tensor's memory"),
        (torch.sin, [], ValueError, "1 to 64 calls, not 0"),
    ]:
        with pytest.raises(error, match=message):
            program_for(function, *calls)
    with pytest.raises(TypeError, match="path first"):
        sw.compile(model).export(x)
