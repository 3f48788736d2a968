"""SmolLM2-135M with weights of few bits: a QLoRA step, the bytes that a rank holds, and generating from int8 weights.

`step` is a plain loop on 2 x 128 tokens a rank, with NF4 weights, double quantisation, and LoRA on all linear layers.
FSDP2 shards only floats, so it gets the packed bytes disguised as float32, as its users do.
`int8` needs `--llama-cpp`, a folder with llama.cpp's programs, and the `gguf` package, to time that too.
"""

import argparse
import atexit
import json
import os
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import generate
import torch
import torch.distributed as dist
from contest import contest, print_table, print_times
from sft import NAME
from systems import System, device_mesh

import shardwise as sw
from shardwise.quantised.parts import is_composite, parts_of

# Assumed for consumer cards on PCIe. 22 GiB is what such a card has left once CUDA has started.
TWO_CARDS = sw.Hardware(1e14, 8e11, 1.2e10, 2e-5, device="cuda", memory="22GiB", launch_latency=5e-6)


@dataclass(frozen=True)
class QLoRA:
    rows: int = 2
    length: int = 128


def nf4(storage=torch.uint8):
    from transformers import BitsAndBytesConfig

    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": storage}
    return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **options), "dtype": torch.float32}


def with_adapter(model):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()


def loaded(storage=torch.uint8):
    import transformers

    return with_adapter(transformers.AutoModelForCausalLM.from_pretrained(NAME, device_map="cpu", **nf4(storage)))


def train_step(model, optimizer, ids):
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def arguments_for(model, workload):
    ids = torch.randint(100, 5000, (workload.rows, workload.length), generator=torch.Generator().manual_seed(0))
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4), ids + dist.get_rank()


def ddp(workload):
    return partial(train_step, *arguments_for(torch.nn.parallel.DistributedDataParallel(loaded()), workload))


def fsdp2(workload):
    from torch.distributed.fsdp import fully_shard

    model = loaded(torch.float32)
    for block in (module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")):
        fully_shard(block, mesh=device_mesh())
    return partial(train_step, *arguments_for(fully_shard(model, mesh=device_mesh()), workload))


def wrapper(workload):
    model = sw.DistributedDataParallel(with_adapter(sw.hf.from_pretrained(NAME, **nf4())))
    atexit.register(print_share, model, "after the wrapper's steps", dist.get_rank(), dist.get_world_size())
    return partial(train_step, *arguments_for(model, workload))


def print_share(model, when, rank, ranks):
    parts = [part for weight in model.parameters() if is_composite(weight) for part in parts_of(weight).values()]
    whole, held = sum(x.nbytes for x in parts), sum(getattr(x, "local", x).nbytes for x in parts)
    if rank == 0:
        share = f"{held * ranks / whole:.3f} of an even share"
        print(f"{ranks} ranks, {when}: {held / 2**20:.1f} of {whole / 2**20:.1f} packed MiB, {share}")


def shares(workload):
    model = with_adapter(sw.hf.from_pretrained(NAME, **nf4()))
    print_share(model, "after loading", dist.get_rank(), dist.get_world_size())
    train_step(*arguments_for(sw.DistributedDataParallel(model, backend="eager"), QLoRA(1, 16)))
    print_share(model, "after a step", dist.get_rank(), dist.get_world_size())
    return partial(torch.zeros, ())


def in_int8(workload):
    """As in llama.cpp's format, the output layer is quantised too."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := generate.loaded(workload), Int8WeightOnlyConfig(set_inductor_config=False))
    return generate.generating(sw.compile(model, fullgraph=True), workload)


def write_gguf(path):
    """SmolLM2 in Q8_0. Only the speed is looked at, so it has no tokenizer, and its heads keep their order."""
    import gguf

    model = generate.loaded(generate.Generating("smollm2", 1))
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, weight in model.named_parameters():
        values, name = weight.detach().numpy(), names.get_name(name, try_suffixes=(".weight",))
        if weight.ndim == 2:
            writer.add_tensor(name, gguf.quants.quantize(values, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_rate(folder, path):
    """With the prompt's time included, as for the others."""
    lengths = ["-p", "0", "-n", "0", "-pg", f"{generate.PROMPT},{generate.TOKENS}"]
    command = [Path(folder, "llama-bench"), "-m", path, "-t", "2", "-r", "2", "-o", "json", *lengths]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return generate.TOKENS / (result["avg_ns"] / 1e9)


def time_generating(rounds, llama_cpp):
    rates = {}
    with contest(generate.Generating("smollm2", 1)) as turns, tempfile.TemporaryDirectory() as folder:
        turns.enter(System("shardwise, float32", generate.shardwise, is_peer=False))
        turns.enter(System("shardwise, int8", in_int8, is_peer=False, agrees=False))
        if llama_cpp:
            write_gguf(path := Path(folder, "q8_0.gguf"))
        for _ in range(rounds):
            for contender in turns.contenders:
                contender.run(1)
            if llama_cpp:
                rates.setdefault("llama.cpp, Q8_0", []).append(llama_cpp_rate(llama_cpp, path))
    rates = {each.system.name: [generate.TOKENS / time for time in each.times] for each in turns.contenders} | rates
    rows = [[name, f"{statistics.median(own):.1f}", f"{min(own):.1f} to {max(own):.1f}"] for name, own in rates.items()]
    print_table("One row", ["System", "Tokens a second", "Range"], rows)


def predict_70b():
    """The planner's figures for QLoRA of Llama-3 70B on two 24 GB cards. Nothing runs."""
    import bitsandbytes as bnb
    from planning import step_arguments

    model, *_ = step_arguments("70B")
    bnb.functional.quantize_blockwise(torch.ones(256))  # The library makes a table at its first use, from real numbers.
    with torch.device("meta"):
        for name, linear in list(model.model.named_modules()):
            if isinstance(linear, torch.nn.Linear):
                layer = bnb.nn.Linear4bit(
                    linear.in_features, linear.out_features, False, torch.bfloat16, quant_type="nf4"
                )
                layer.weight.data = linear.weight.data
                layer.weight._quantize("meta")
                model.model.set_submodule(name, layer)
        model.is_loaded_in_4bit = True
        model, ids = with_adapter(model).to(torch.bfloat16), torch.zeros(1, 512, dtype=torch.int64)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    plan = sw.compile(train_step, 2, hardware=TWO_CARDS).plan(model, optimizer, ids)
    print(*str(plan).splitlines()[:8], sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step", "shares", "int8"], help="of step, shares, int8 and 70B")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-cpp")
    options = parser.parse_args()
    os.environ.update(SHARDWISE_QUIET="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    if "step" in options.parts:
        with contest(QLoRA()) as turns:
            for system in (System("DDP", ddp), System("FSDP2", fsdp2), System("The wrapper", wrapper, is_peer=False)):
                turns.enter(system)
            for contender in turns.contenders * options.rounds:
                contender.run(2)
        print_times("A QLoRA step", turns.contenders)
    if "shares" in options.parts:
        with contest(QLoRA()) as turns:
            turns.enter(System("shares", shares, ranks=4))
    if "70B" in options.parts:
        predict_70b()
    if "int8" in options.parts:
        time_generating(options.rounds, options.llama_cpp)
