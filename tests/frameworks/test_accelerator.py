"""`sw.hf.Accelerator`, beside the plain one under DDP; and saves that are cut off."""

import pytest
import torch
from ddp.twins import alone_in_a_job, mlp
from frameworks.tiny import OPTIONS, as_launched, is_sharded, llama, texts, tokenizer
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardwise as sw

accelerate = pytest.importorskip("accelerate")


def collate(samples):
    batch = dict(tokenizer()(samples, padding=True, return_tensors="pt", return_token_type_ids=False))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def test_a_loop_with_accumulation_and_clipping(ranks):
    def train(accelerator):
        model, loader, seen = llama(), DataLoader(texts(15), 2, collate_fn=collate), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                seen += [
                    loss,
                    accelerator.clip_grad_norm_(model.parameters(), 0.5) if accelerator.sync_gradients else 0,
                ]
                optimizer.step()
                optimizer.zero_grad()
        assert type(accelerator.unwrap_model(model)) is type(llama())
        return model, sw.gather((seen, accelerator.get_state_dict(model)))

    def run():
        as_launched()
        _, expected = train(accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2))
        options = OPTIONS | {"dynamic": True, "pins": {"*_proj.weight": "S0"}}
        model, found = train(sw.hf.Accelerator(cpu=True, gradient_accumulation_steps=2, shardwise=options))
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
        assert is_sharded(model) and model.generate.__self__ is model.module

    ranks(2, alone_in_a_job, run, timeout=200)


def test_settings_that_conflict():
    with pytest.raises(ValueError, match="Remove fsdp_plugin="):
        sw.hf.Accelerator(fsdp_plugin=object())
    with pytest.raises(TypeError, match="the keywords of"):
        sw.hf.Accelerator(shardwise={"memroy": 1})


class CutOff(Exception):
    pass


def cut_off(*_):
    raise CutOff


def prepared(**settings):
    as_launched()
    accelerator = sw.hf.Accelerator(cpu=True, shardwise=OPTIONS, **settings)
    return accelerator, accelerator.prepare(mlp())


@pytest.mark.parametrize("second", ["checkpoint-2", "checkpoint-1", None])
def test_a_save_that_is_cut_off_leaves_only_the_whole_one(tmp_path, second):
    def run():
        project = accelerate.utils.ProjectConfiguration(tmp_path, automatic_checkpoint_naming=not second, total_limit=1)
        accelerator, model = prepared(project_config=project)
        first, saved = accelerator.save_state(second and tmp_path / "checkpoint-1"), sw.gather(model)
        torch.nn.init.zeros_(model.module[0].weight)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CutOff):
            patch.setattr(torch, "save", cut_off)  # After the weights have been written.
            accelerator.save_state(second and tmp_path / second)
        assert list(first.parent.glob("checkpoint*")) == [first]
        accelerator.load_state(second and first)
        assert_close(model.state_dict(), saved)
        last = accelerator.save_state(second and tmp_path / second)
        assert (last / "model.safetensors").exists() and first.exists() == bool(second)
        assert not list(tmp_path.rglob(".*"))

    alone_in_a_job(run)


def test_a_save_that_is_cut_off_while_it_replaces_files_is_finished_by_the_load(tmp_path):
    def run():
        accelerator, model = prepared()
        accelerator.save_state(tmp_path / "last")
        torch.nn.init.zeros_(weight := model.module[0].weight)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CutOff):
            patch.setattr("os.replace", cut_off)
            accelerator.save_state(tmp_path / "last")
        torch.nn.init.ones_(weight)
        accelerator.load_state(tmp_path / "last")
        assert not weight.any()

    alone_in_a_job(run)
