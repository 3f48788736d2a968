"""`sw.hf.sharded` on real ranks, beside the plain trainer under DDP. `test_unchanged_scripts.py` has more cases."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ddp.twins import alone_in_a_job
from frameworks.tiny import OPTIONS, as_launched, is_sharded, llama, texts, tokenised, tokenizer
from torch.testing import assert_close

import shardwise as sw

transformers = pytest.importorskip("transformers")
pytest.importorskip("trl")

COMMON = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "dataloader_pin_memory": False}
COMMON |= {"learning_rate": 0.01, "adam_epsilon": 1e-4, "max_grad_norm": 0.5, "bf16": False, "save_strategy": "no"}
PINS = {"*.o_proj.weight": "S0", "*.down_proj*weight": "S1"}


def arguments(kind, folder, **settings):
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 4 // as_launched())
    return kind(str(folder), **COMMON | sizes | settings)


def figures(trainer):
    logs = [
        {k: v for k, v in log.items() if "second" not in k and "time" not in k} for log in trainer.state.log_history
    ]
    return [{key: float(value) for key, value in log.items()} for log in logs], sw.gather(trainer.model)


def ours(kind, **options):
    return sw.hf.sharded(kind, **OPTIONS | {"pins": PINS} | options)


def beside_ddp(ranks, run, tolerance=1e-4, **options):
    """`run` takes what makes a trainer's class, and gives the trainer after it has run."""

    def on_ranks():
        expected = figures(run(lambda kind: kind, "plain"))
        trainer = run(lambda kind: ours(kind, **options), "ours")
        assert is_sharded(trainer.model) and len(expected[0]) > 1
        assert_close(figures(trainer), expected, rtol=tolerance, atol=tolerance)

    ranks(2, alone_in_a_job, on_ranks, timeout=280)


def collator():
    return transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)


def saved_llama(folder, **settings):
    llama(**settings).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    return str(folder / "model")


@pytest.mark.full(but=["False"])
@pytest.mark.parametrize("in_bfloat16", [False, True])
def test_evaluating_before_and_during_training(ranks, tmp_path, in_bfloat16):
    def run(make, name):
        settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "bf16": in_bfloat16}
        args = arguments(transformers.TrainingArguments, tmp_path / name, **settings)
        trainer = make(transformers.Trainer)(llama(), args, collator(), tokenised(7), tokenised(5, 1))
        if name == "ours":
            trainer.evaluate()
            assert is_sharded(trainer.model)
        trainer.train()
        if name == "ours":
            assert sw.stats(trainer.model_wrapped.compiled).programs == 2
            assert trainer.accelerator.num_processes == 2
        return trainer

    beside_ddp(ranks, run, tolerance=0.03 if in_bfloat16 else 1e-4)


@pytest.mark.full
def test_models_that_are_given_by_name_load_in_shares_with_the_librarys_options(ranks, tmp_path):
    name = saved_llama(tmp_path, intermediate_size=1024)

    def run(make, folder):
        import datasets
        import trl

        keys = enumerate(("prompt", "chosen", "rejected"))
        data = datasets.Dataset.from_dict({key: [f"{text} " for text in texts(10 + i, i)[i:]] for i, key in keys})
        options = {"attn_implementation": "eager", "rms_norm_eps": 0.1}
        args = arguments(trl.DPOConfig, tmp_path, max_steps=2, model_init_kwargs=options, gradient_checkpointing=False)
        trainer = make(trl.DPOTrainer)(name, args=args, train_dataset=data)
        assert is_sharded(trainer.model) == is_sharded(trainer.ref_model) == (folder == "ours")
        trainer.train()
        return trainer

    beside_ddp(ranks, run, tolerance=3e-4)


def test_a_model_that_is_given_by_name_is_float32_as_in_trl(tmp_path):
    import datasets
    import trl

    as_launched()
    name, data = saved_llama(tmp_path), datasets.Dataset.from_dict({"text": texts(4)})
    llama().bfloat16().save_pretrained(name)
    for options, dtype in [(None, torch.float32), ({"dtype": "auto"}, torch.bfloat16)]:
        for kind in (trl.SFTTrainer, sw.hf.sharded(trl.SFTTrainer, **OPTIONS)):
            args = arguments(trl.SFTConfig, tmp_path / "out", model_init_kwargs=options)
            assert kind(name, args, train_dataset=data).model.dtype == dtype


def trained_alone(kind, folder, prepare=lambda args: None):
    prepare(args := arguments(transformers.TrainingArguments, folder, max_steps=2))
    (trainer := kind(llama(), args, collator(), tokenised(16))).train()
    return trainer


@pytest.mark.full
def test_one_process(tmp_path):
    trainer = alone_in_a_job(trained_alone, ours(sw.hf.Trainer, pins=None), tmp_path)
    assert_close(figures(trainer), figures(trained_alone(transformers.Trainer, tmp_path)), rtol=1e-4, atol=1e-4)
    assert sw.stats(trainer.model_wrapped).programs == 1 and trainer.model_wrapped.config is trainer.model.config


def test_one_process_with_several_gpus_keeps_the_librarys_own_way(tmp_path):
    def with_two_gpus(args):
        args._n_gpu = 2

    trainers = [trained_alone(kind, tmp_path, with_two_gpus) for kind in (sw.hf.Trainer, transformers.Trainer)]
    assert type(trainers[0].model_wrapped) is torch.nn.DataParallel
    assert_close(*map(figures, trainers))


def test_settings_that_conflict(tmp_path):
    for name in ("fsdp", "deepspeed"):
        args = arguments(transformers.TrainingArguments, tmp_path)
        setattr(args, name, True)
        with pytest.raises(ValueError, match=f"Remove {name}="):
            sw.hf.Trainer(llama(), args)
    with pytest.raises(TypeError, match="the keywords of"):
        sw.hf.sharded(transformers.Trainer, memroy="1GiB")


@pytest.mark.full
@pytest.mark.parametrize("resumes_by", ["True", "path"])
def test_a_save_that_was_cut_off_is_passed_over_and_the_rest_resumes_on_fewer_ranks(ranks, tmp_path, resumes_by):
    def run(kind, folder, checkpoint=None):
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "train_sampling_strategy": "sequential"}
        args = arguments(transformers.TrainingArguments, tmp_path / folder, **settings)
        (trainer := kind(llama(), args, collator(), tokenised(16))).train(checkpoint)
        return sw.gather(trainer.model)

    ranks(2, alone_in_a_job, lambda: run(ours(transformers.Trainer), "ours"))
    (cut_off := tmp_path / "ours/checkpoint-4").joinpath("trainer_state.json").unlink()
    (cut_off / "optimizer.pt").write_bytes(b"PK")
    with pytest.warns(match="was cut off, so training resumes from .*checkpoint-2"):
        checkpoint = resumes_by == "True" or str(cut_off)
        resumed = alone_in_a_job(run, ours(transformers.Trainer, pins=None), "ours", checkpoint)
    assert_close(resumed, run(transformers.Trainer, "plain"), rtol=1e-4, atol=1e-4)


@pytest.mark.full
def test_the_example_runs_under_shardwise_run(tmp_path):
    (tmp_path / "samples.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(8)))
    launch = [
        sys.executable,
        "-m",
        "shardwise",
        "run",
        "--backend=eager",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    launch += [Path(__file__).parents[2] / "examples/sft.py", saved_llama(tmp_path), "samples.jsonl"]
    options = {"cwd": tmp_path, "env": os.environ | {"HF_HOME": str(tmp_path)}, "timeout": 280}
    run = subprocess.run([*launch, "--steps=2"], capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stderr
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert 0 < (tuned.lm_head.weight - llama().lm_head.weight).abs().max() < 1e-3


def test_a_compiled_module_in_ddp_is_an_error(ranks):
    def run():
        wrapped = torch.nn.parallel.DistributedDataParallel(sw.compile(torch.nn.Linear(2, 2), **OPTIONS))
        with pytest.raises(sw.Error, match="Remove the wrapper"):
            wrapped(torch.ones(2, 2))

    ranks(2, run)


def test_a_failed_save_leaves_the_old_weights(tmp_path, monkeypatch):
    sw.hf.save_pretrained(model := llama(), tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sw.hf.save_pretrained(model.double(), tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before and not list(tmp_path.glob(".*"))
    assert_close(sw.hf.from_pretrained(tmp_path).state_dict(), llama().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "parameters", "caller"),
    [
        ("_save_checkpoint", ["model", "trial"], "_maybe_log_save_evaluate"),
        ("_save", ["output_dir", "state_dict"], "save_model"),
        ("_load_optimizer_and_scheduler", ["checkpoint"], "_prepare_for_training"),
    ],
)
def test_the_private_methods_that_are_overridden_are_still_called(name, parameters, caller):
    assert list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:] == parameters
    assert f"self.{name}(" in inspect.getsource(getattr(transformers.Trainer, caller))
