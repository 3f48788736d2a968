"""`generate` on a wrapped model gives each rank what it would under DDP."""

import pytest
import torch
import torch.distributed as dist
from ddp.twins import alone_in_a_job, ours
from frameworks.tiny import is_sharded, llama, t5
from torch.testing import assert_close

from shardwise.runtime.ddp import generating
from shardwise.runtime.generation.joined import JoinedBatch

transformers = pytest.importorskip("transformers")


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 12}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=24, **sizes, eos_token_id=1, bos_token_id=0))


def growing_rope():
    return llama(max_position_embeddings=4, rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0})


def own_options(rank):
    """Each rank has other rows, lengths and options. The first fills all of GPT-2's positions."""
    ids = torch.arange(3, 3 + (rank + 1) * (7 - 2 * rank)).view(rank + 1, -1)
    mask = (torch.arange(ids.shape[1]) >= torch.arange(len(ids))[:, None]).long()
    sampling = {"do_sample": rank != 1, "pad_token_id": 0}
    sampling |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), 5 + 2 * rank)
    return {"input_ids": ids, "attention_mask": mask} | sampling


CASES = {  # What makes the model, options of the last rank's own, and whether the ranks join.
    "llama": (lambda: llama().eval(), {}, True),
    "gpt2": (lambda: gpt2().eval(), {"repetition_penalty": 2.0}, True),
    "t5": (lambda: t5().eval(), {}, True),
    "dropout": (gpt2, {}, False),
    "positions of other rows": (lambda: growing_rope().eval(), {}, False),
    "beams": (lambda: llama().eval(), {"num_beams": 2}, False),
    "own code": (lambda: llama().eval(), {"prefix_allowed_tokens_fn": lambda *_: [3, 4]}, False),
}


@pytest.mark.full(but=["llama-2", "beams-2"])
@pytest.mark.parametrize(("name", "count"), [*((name, 2) for name in CASES), ("llama", 3)])
def test_each_rank_gets_its_own_tokens(ranks, name, count):
    make, of_the_last, joins = CASES[name]

    def run():
        rank, results, batches = dist.get_rank(), [], []
        options = own_options(rank) | (of_the_last if rank == count - 1 else {})
        wrapper = ours(make(), pins={"*.weight": "S0"})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(generating, "JoinedBatch", lambda *args: batches.append(args) or JoinedBatch(*args))
            for model in (make(), wrapper.module):
                torch.manual_seed(rank)
                results.append([model.generate(**options), model.generate(**options), torch.rand(1)])
        assert_close(*results)
        assert is_sharded(wrapper) and len(batches) == 2 * joins

    ranks(count, alone_in_a_job, run)


@pytest.mark.full
def test_an_error_in_one_ranks_loop_leaves_the_others_alone(ranks):
    def run():
        model, options = ours(llama().eval(), pins={"*.weight": "S0"}).module, own_options(0) | {"do_sample": False}
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match="vocabulary size"):
                model.generate(**options, bad_words_ids=[[99]])
        else:
            assert_close(model.generate(**options), llama().eval().generate(**options))

    ranks(2, alone_in_a_job, run)
