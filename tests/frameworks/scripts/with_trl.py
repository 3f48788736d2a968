"""TRL's trainers, and PEFT's methods."""

import datasets
import peft
import torch
import transformers
import trl
from frameworks.tiny import llama, texts
from harness import CASES, QUIET, case, logs_of, main, saved


def table(*keys, **columns):
    made = {key: [f"{text} " for text in texts(14 + i, i)[i:]] for i, key in enumerate(keys)}
    return datasets.Dataset.from_dict(made | columns)


def trained(kind, config, data, settings=None, **options):
    args = config("output", **QUIET | {"max_steps": 3} | (settings or {}))
    trainer = kind(saved(llama(), "llama"), args=args, train_dataset=data, **options)
    trainer.train()
    trainer.save_model("final")
    return logs_of(trainer)


def reward(completions, **_):
    return [float(text.count("a") + len(text) % 3) for text in completions]


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options)


@case
def sft():
    settings = {"eval_strategy": "steps", "eval_steps": 2}
    return trained(trl.SFTTrainer, trl.SFTConfig, table("text"), settings, eval_dataset=table("text"))


@case
def sft_packed():
    return trained(trl.SFTTrainer, trl.SFTConfig, table("text"), {"packing": True, "max_length": 16})


ADAPTERS = {
    "lora": lambda: lora(lora_dropout=0.1, modules_to_save=["norm"]),
    "dora": lambda: lora(use_dora=True),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "prompt_tuning": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix_tuning": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}
for name, adapter in ADAPTERS.items():
    CASES[f"sft_{name}"] = lambda name=name, adapter=adapter: trained(
        trl.SFTTrainer, trl.SFTConfig, table("text"), {"gradient_checkpointing": name == "lora"}, peft_config=adapter()
    )


@case
def sft_quantised():
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    settings = {"model_init_kwargs": {"quantization_config": quantisation, "device_map": "cpu"}}
    found = trained(trl.SFTTrainer, trl.SFTConfig, table("text"), settings, peft_config=lora())
    assert any(weight.dtype == torch.uint8 for weight in found["weights"].values())
    return found


@case
def dpo():
    return trained(trl.DPOTrainer, trl.DPOConfig, table("prompt", "chosen", "rejected"))


@case
def dpo_lora():
    return trained(trl.DPOTrainer, trl.DPOConfig, table("prompt", "chosen", "rejected"), peft_config=lora())


@case
def kto():
    return trained(trl.KTOTrainer, trl.KTOConfig, table("prompt", "completion", label=[True, False] * 7))


@case
def reward_model():
    return trained(trl.RewardTrainer, trl.RewardConfig, table("prompt", "chosen", "rejected"))


GENERATING = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.7, "max_steps": 4}


@case
def grpo():
    settings = GENERATING | {"gradient_accumulation_steps": 2, "num_iterations": 2, "beta": 0.1}
    return trained(trl.GRPOTrainer, trl.GRPOConfig, table("prompt"), settings, reward_funcs=reward)


@case
def grpo_lora():
    settings = GENERATING | {"beta": 0.1}
    return trained(trl.GRPOTrainer, trl.GRPOConfig, table("prompt"), settings, reward_funcs=reward, peft_config=lora())


@case
def rloo():
    return trained(trl.RLOOTrainer, trl.RLOOConfig, table("prompt"), GENERATING, reward_funcs=reward)


@case
def distillation():
    settings = {"max_completion_length": 5}
    return trained(
        trl.DistillationTrainer,
        trl.DistillationConfig,
        table("prompt"),
        settings,
        teacher_model=saved(llama(1), "teacher"),
    )


main()
