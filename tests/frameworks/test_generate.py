"""`generate` on a compiled model, beside transformers' own on one device."""

import inspect
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from frameworks.tiny import OPTIONS, is_sharded
from plans import random_plans
from torch.profiler import profile
from torch.testing import assert_close

import shardwise as sw
from shardwise.runtime.generation import steps, store, weights
from shardwise.tensor import place
from shardwise.tensor.sharded import placement_of

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 6}
SIZES |= {"num_key_value_heads": 3, "head_dim": 4, "vocab_size": 31, "initializer_range": 0.5}
TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SLOW_LINKS = sw.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e9, link_latency=1e-3)
SCORED = {"return_dict_in_generate": True, "output_logits": True}


def tiny(kind):
    torch.manual_seed(0)
    t = transformers
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4, "vocab_size": 31}
        return t.T5ForConditionalGeneration(
            t.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=2.0)
        ).eval()
    if kind == "gpt2":
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 4, "vocab_size": 31, "initializer_range": 0.5}
        return t.GPT2LMHeadModel(t.GPT2Config(**sizes, **TOKENS)).eval()
    if kind == "windows":
        windows = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
        return t.Qwen2ForCausalLM(t.Qwen2Config(**SIZES, **TOKENS, **windows)).eval()
    return t.LlamaForCausalLM(t.LlamaConfig(**SIZES | {"num_hidden_layers": 1}, **TOKENS)).eval()


def prompts(*lengths, seed=0):
    """Padded on the left."""
    ids = torch.randint(3, 31, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def beside_one_device(ranks, kind, run, count=2, **options):
    def on_ranks():
        model = sw.compile(tiny(kind), **OPTIONS | options)
        found = run(model)
        assert is_sharded(model)
        return found, sw.stats(model)

    expected = run(tiny(kind))
    results = ranks(count, on_ranks, timeout=280)
    for found, _ in results:
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
    return results[0][1]


def scored(model, **options):
    result = model.generate(**SCORED | {"max_new_tokens": 6} | options)
    return result.sequences, result.logits


@pytest.mark.full(but=["llama"])
@pytest.mark.filterwarnings("error:generate runs")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "windows", "t5"])
def test_every_way_to_decode_runs_on_one_program_for_prompts_and_one_for_tokens(ranks, kind):
    def run(model):
        found = [scored(model, **prompts(4, 2, 3)), scored(model, **prompts(2, 2), max_new_tokens=12)]
        found.append(scored(model, **prompts(7, 3, 5, 6, 7), cache_implementation="static", repetition_penalty=1.5))
        found.append(scored(model, **prompts(3, 5), num_beams=3, num_return_sequences=2))
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        found.append(scored(model, **prompts(5), do_sample=True, top_k=9, temperature=3.0, num_return_sequences=3))
        return found

    stats = beside_one_device(ranks, kind, run)
    assert stats.programs == (4 if kind == "t5" else 2), stats.reasons  # The encoder has had one row, and several.


@pytest.mark.full
@pytest.mark.filterwarnings("error:generate runs")
@pytest.mark.parametrize(("kind", "seed"), [("windows", 0), ("windows", 1), ("gpt2", 2), ("t5", 3)])
def test_any_layout_of_the_cache_grows_serves_beams_and_is_handed_back(ranks, kind, seed):
    def run(model):
        with random_plans(seed), mock.patch.object(store, "_FIRST_ROOM", 1):
            batch = prompts(2, 3, 3)
            found = [scored(model, **batch, num_beams=2, max_new_tokens=8)]
            config = model.config.get_text_config(decoder=True)
            caches = [None] if kind == "t5" else [None, transformers.StaticCache(config, 20)]
            for cache in caches:
                first = model.generate(**batch, **SCORED, max_new_tokens=3, cache=cache)
                found.append([sw.gather(x.keys) for x in store.sides_of(first.cache)[-1].layers if not x.is_sliding])
                more = torch.cat([first.sequences, batch["input_ids"] + 1], 1).clamp(3, 30)
                mask = torch.cat([batch["attention_mask"], torch.ones_like(more)[:, 3:]], 1)
                if kind != "t5":
                    found.append(scored(model, input_ids=more, attention_mask=mask, cache=first.cache))
        return found

    beside_one_device(ranks, kind, run, count=2 + seed % 2)


@pytest.mark.full
def test_the_cache_is_split_and_a_token_does_not_copy_it(ranks):
    def run():
        model, batch = sw.compile(tiny("gpt2"), **OPTIONS), prompts(600, 500)
        keys = model.generate(**batch, **SCORED, max_new_tokens=2).cache.layers[0].keys
        assert keys.local.numel() == keys.numel() // 2
        watch = profile(profile_memory=True)

        def during_a_token(ids, scores):
            {601: watch.start, 602: watch.stop}.get(ids.shape[1], bool)()
            return scores

        model.generate(**batch, min_new_tokens=3, max_new_tokens=3, logits_processor=[during_a_token])
        assert 0 < max(event.cpu_memory_usage for event in watch.events()) < keys.local.nbytes * 0.6

    ranks(2, run, timeout=200)


class Streamed(list):
    def put(self, tokens):
        self.extend(tokens.flatten().tolist())

    def end(self):
        self.append("end")


@pytest.mark.full
@pytest.mark.parametrize("outputs", ["whole", "local"])
def test_ranks_bring_their_own_prompts_and_end_when_they_like(ranks, outputs):
    batch, counts = prompts(3, 5), (2, 7)

    def run():
        rank, model, streamer = dist.get_rank(), sw.compile(tiny("llama"), **OPTIONS, outputs=outputs), Streamed()
        own = {name: x[rank : rank + 1, 2 * (1 - rank) :] for name, x in batch.items()}
        own = sw.from_local(own, pad=0, pad_side="left")
        tokens = model.generate(**own, max_new_tokens=counts[rank], streamer=streamer)

        def on_rank_1(ids, scores):
            return torch.full((len(ids),), rank == 1 and ids.shape[1] == 7)

        assert model.generate(**batch, max_new_tokens=9, stopping_criteria=[on_rank_1]).shape == (2, 7)
        with pytest.raises(sw.RankError, match="from_local"):
            model.generate(**prompts(4, 4, seed=rank))
        with sw.gathered(model):
            alone = model.generate(**batch, max_new_tokens=7) if rank else None
        assert is_sharded(model)
        return tokens, list(streamer), alone

    expected = tiny("llama").generate(**batch, max_new_tokens=7)
    (first, streamed, _), (second, _, alone) = ranks(2, run, timeout=200)
    assert_close(alone, expected)
    expected[0, 7:] = 0
    assert_close([first, second], [expected[:1, 2:7], expected[1:]] if outputs == "local" else [expected] * 2)
    assert outputs == "whole" or streamed == [*expected[0, 2:].tolist(), "end"]


@pytest.mark.full
@pytest.mark.parametrize(("memory", "generates_first"), [(None, False), ("1GiB", False), (None, True)])
def test_training_and_generating_take_turns_and_weights_move_once(ranks, memory, generates_first):
    def train(model, optimizer, batch):
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def run(is_compiled=True):
        model, found, counts = tiny("llama"), [], []
        optimizer, step, talker = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), train, model
        if is_compiled:
            step = sw.compile(train, **OPTIONS, pins={"model.model.layers.*.weight": "R", "model.lm_head.weight": "S1"})
            talker = sw.compile(model, **OPTIONS | ({} if generates_first else {"hardware": SLOW_LINKS}), memory=memory)
        for turn in range(3):
            if turn or not generates_first:
                step(model, optimizer, prompts(4, 4, seed=turn))
            before, moves = [placement_of(weight) for weight in model.parameters()], mock.Mock(wraps=place.moved)
            with mock.patch.object(weights, "moved", moves), mock.patch.object(place, "moved", moves):
                found.append(scored(talker, **prompts(3, 4 + turn), max_new_tokens=3 + 3 * turn))
            if is_compiled and turn:
                assert before == [placement_of(weight) for weight in model.parameters()]
                counts.append((sw.stats(step).programs, sw.stats(talker).programs, moves.call_count))
        assert not is_compiled or (counts[0] == counts[1] and counts[0][:2] == (1, 2) and counts[0][2])
        return found, sw.gather(model)

    for found in ranks(2, run, timeout=200):
        assert_close(found, run(is_compiled=False), rtol=1e-3, atol=1e-3)


@pytest.mark.full
@pytest.mark.filterwarnings("error:generate runs")
@pytest.mark.parametrize("backend", ["inductor", "simulator"])
def test_on_other_back_ends_and_with_one_prompt(ranks, backend):
    def run(wrap):
        model = wrap(tiny("llama"))
        return [scored(model, input_ids=prompts(length)["input_ids"]) for length in (4, 7)], model

    def compiled():
        found, model = run(lambda model: sw.compile(model, 2, **OPTIONS | {"backend": backend}))
        assert sw.stats(model).programs == 2 and is_sharded(model) == (backend == "inductor")
        return found

    found = compiled() if backend == "simulator" else ranks(2, compiled, timeout=280)[1]
    assert_close(found, run(lambda model: model)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.full
@pytest.mark.filterwarnings("error:generate runs")
def test_less_common_ways_agree_too(ranks):
    def run(model):
        batch, one = prompts(4, 5), {"input_ids": prompts(3)["input_ids"].repeat(1, 3)}
        embedded = {"inputs_embeds": torch.linspace(-1, 1, 2 * 5 * 24).view(2, 5, 24).sin()}
        states = model.generate(**batch, **SCORED, max_new_tokens=2, output_hidden_states=True).hidden_states
        return [
            *(scored(model, **batch, **way) for way in ({"use_cache": False}, {"prefill_chunk_size": 3})),
            *(scored(model, **one, **way) for way in ({"prompt_lookup_num_tokens": 2}, {"guidance_scale": 1.5})),
            scored(model, **embedded),
            states,
        ]

    beside_one_device(ranks, "llama", run)


@pytest.mark.full
@pytest.mark.filterwarnings("error:generate runs")
def test_a_compiled_assistant_gives_one_devices_tokens_on_few_programs(ranks):
    def run(wrap):
        model, assistant = tiny("gpt2"), tiny("gpt2")
        assistant.transformer.wpe.weight.data *= 0.9  # So that some of its tokens are rejected.
        assistant.generation_config.update(
            num_assistant_tokens=1, num_assistant_tokens_schedule="heuristic", assistant_confidence_threshold=0.0
        )
        for each in (model, assistant):  # It is a `hash()`, but forked ranks hash alike.
            each.generation_config._original_object_hash = os.getpid()
        model, assistant = wrap(model), wrap(assistant)
        options = {"assistant_model": assistant, "max_new_tokens": 12, "eos_token_id": 31}
        return [scored(model, **prompts(length), **options) for length in (9, 40)], model, assistant

    def on_ranks():
        found, model, assistant = run(lambda model: sw.compile(model, **OPTIONS))
        assert is_sharded(model) and is_sharded(assistant)
        return found, sw.stats(model)

    for found, stats in ranks(2, on_ranks, timeout=280):
        assert_close(found, run(lambda model: model)[0], rtol=1e-4, atol=1e-4)
        assert stats.programs <= 5, stats.reasons


def test_a_cache_of_each_ranks_own_is_refused(ranks):
    def run():
        def cache_for(seed):
            cache = transformers.DynamicCache()
            tiny("gpt2")(prompts(3, seed=seed)["input_ids"], **{name: cache})
            return {name: cache}

        model = sw.compile(tiny("gpt2"), **OPTIONS)
        name = steps.cache_name(tiny("gpt2"))
        with pytest.raises(sw.RankError, match="cache holds different data on rank 1") as raised:
            model.generate(**prompts(4), **cache_for(dist.get_rank()), max_new_tokens=1)
        with pytest.raises(ValueError, match="the cache has 1 rows, but the batch has 2"):
            model.generate(**sw.from_local(prompts(4)), **cache_for(0), max_new_tokens=1)
        return str(raised.value)

    assert len(set(ranks(2, run))) == 1


@pytest.mark.full
def test_lora_generates_with_its_adapter_and_without(ranks):
    peft = pytest.importorskip("peft")

    def run(wrap):
        model = peft.get_peft_model(
            tiny("llama"), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
        talker = wrap(model)
        with model.disable_adapter():
            without = scored(talker, **prompts(3, 4))
        return scored(talker, **prompts(3, 4)), without, talker

    def on_ranks():
        *found, model = run(lambda model: sw.compile(model, **OPTIONS))
        assert is_sharded(model) and sw.stats(model).programs == 4
        return found

    assert_close(ranks(2, on_ranks, timeout=200)[1], run(lambda model: model)[:2], rtol=1e-4, atol=1e-4)


def test_the_private_methods_that_the_loop_overrides_are_as_it_expects():
    prepare = inspect.signature(transformers.GenerationMixin._prepare_cache_for_generation).parameters
    assert list(prepare)[1:] == [
        "generation_config",
        "model_kwargs",
        "generation_mode",
        "batch_size",
        "max_cache_length",
    ]
    loop = inspect.getsource(inspect.unwrap(transformers.GenerationMixin.generate))
    assert "self._prepare_cache_for_generation(" in loop and "self._get_stopping_criteria(" in loop
