"""Libraries take the paths that they take in eager code."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models.zoo import DECODERS, text
from torch.testing import assert_close
from toys import eager_ranks, simulated

import shardwise as sw
from shardwise.compiler.rules.rule import named_arguments

transformers = pytest.importorskip("transformers")


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))


def backward(model, **batch):
    (loss := model(**batch, labels=batch["input_ids"], use_cache=False).loss).backward()
    return loss.item()


def attention_of(step):
    graph = step._programs._compilations[0].planned.spec.task.graph
    calls = [named_arguments(node) for node in graph.nodes if "attention" in str(node.op)]
    return {(bool(call["is_causal"]), call.get("attn_mask") is not None) for call in calls}


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_causal_kernel_is_used_unless_the_mask_has_padding(ranks, dynamic):
    def run():
        model, ids = llama(), torch.randint(20, (4, 6), generator=torch.Generator().manual_seed(0))
        plain, step = copy.deepcopy(model), eager_ranks(backward, dynamic=dynamic)
        full, padded, kernels = torch.ones_like(ids), F.pad(torch.ones(4, 4, dtype=torch.int64), (2, 0)), []
        for mask in ({}, {"attention_mask": full}, {"attention_mask": padded}, {"attention_mask": full}):
            batch = {"input_ids": ids} | mask
            own = sw.from_local({name: x.chunk(2)[dist.get_rank()] for name, x in batch.items()})
            assert step(model, **own) == pytest.approx(backward(plain, **batch), rel=1e-5)
            assert_close([sw.gather(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])
            model.zero_grad()
            plain.zero_grad()
            kernels.append(attention_of(step))
        return kernels, sw.stats(step)

    causal, masked = {(True, False)}, {(False, True)}
    kernels, stats = ranks(2, run)[0]
    assert kernels == [causal, causal, masked, causal]
    assert stats.traces == 3 + dynamic, stats.reasons


def test_causal_attention_is_priced_at_half():
    x = torch.ones(2, 2, 64, 8)
    flops = [
        simulated(lambda x, c=c: F.scaled_dot_product_attention(x, x, x, is_causal=c), 1).plan(x).flops
        for c in (False, True)
    ]
    assert flops == [4 * x.numel() * 64, 2 * x.numel() * 64]


def test_a_library_that_cannot_be_traced_as_eager_is_told(tmp_path):
    scope = {"torch": torch}
    source = "def doubled(x):\n    return x * 2 if torch.compiler.is_compiling() else torch.from_numpy(x.numpy() * 2)"
    exec(compile(source, str(tmp_path / "site-packages" / "library.py"), "exec"), scope)
    assert_close(simulated(lambda x: scope["doubled"](x))(torch.ones(2)), torch.full((2,), 2.0))


def test_a_schedule_of_transformers_steps_inside():
    def step(scheduler):
        scheduler.optimizer.step()
        scheduler.step()

    ours, theirs = (
        transformers.get_cosine_schedule_with_warmup(torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1), 3, 12)
        for _ in range(2)
    )
    compiled = simulated(step)
    for _ in range(14):
        compiled(ours)
        step(theirs)
        assert ours.state_dict() == theirs.state_dict()
    assert sw.stats(compiled).traces <= 4


@pytest.mark.full
def test_the_manuals_step_is_one_graph_on_llama_at_two_lengths():
    manual = (Path(__file__).parents[2] / "docs" / "values.md").read_text()
    source = manual.partition("```python\n")[2].partition("```")[0].replace("@sw.compile\n", "")
    results = []
    for wrap in (partial(simulated, pins={"model.*.q_proj.weight": "S0"}), lambda function: function):
        exec(source, scope := {"torch": torch, "losses": []})
        torch.manual_seed(0)
        step, model = wrap(scope["train_step"]), DECODERS["llama"]()[0]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        for length in (8, 11, 9):
            step(model, optimizer, scheduler, text(length=length))
        results.append((torch.tensor(scope["losses"]), model.state_dict()))
    assert_close(*results)
