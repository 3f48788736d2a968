"""The decoder and AdamW in JAX, from the PyTorch model's weights, on two CPU devices. Needs `pip install jax`."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pinned import COLUMNS, ROWS

RATE, BETA1, BETA2, EPSILON, DECAY = 1e-3, 0.9, 0.999, 1e-8, 1e-2  # The defaults of torch.optim.AdamW.


def logits_of(weights, tokens, workload):
    def norm(name, x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + np.finfo(np.float32).eps) * weights[name]

    x = weights["embed"][tokens]
    for block in (f"blocks.{index}" for index in range(workload.layers)):
        h = norm(f"{block}.norm1", x)
        q, k, v = ((h @ weights[f"{block}.{name}"]).reshape(*tokens.shape, -1, workload.head_dim) for name in "qkv")
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights[f"{block}.o"]
        h = norm(f"{block}.norm2", x)
        x = x + (jax.nn.silu(h @ weights[f"{block}.gate"]) * (h @ weights[f"{block}.up"])) @ weights[f"{block}.down"]
    return norm("norm", x) @ weights["head"]


def loss_of(weights, tokens, workload):
    scores = jax.nn.log_softmax(logits_of(weights, tokens[:, :-1], workload))
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()


def adamw_step(state, count, tokens, workload):
    weights, means, squares = state
    loss, grads = jax.value_and_grad(loss_of)(weights, tokens, workload)
    means = jax.tree.map(lambda mean, grad: BETA1 * mean + (1 - BETA1) * grad, means, grads)
    squares = jax.tree.map(lambda square, grad: BETA2 * square + (1 - BETA2) * grad * grad, squares, grads)

    def updated(weight, mean, square):
        change = mean / (1 - BETA1**count) / (jnp.sqrt(square / (1 - BETA2**count)) + EPSILON)
        return weight * (1 - RATE * DECAY) - RATE * change

    return (jax.tree.map(updated, weights, means, squares), means, squares), loss


def jax_step(model, workload, split):
    """`split` is "batch" or "weights"."""
    mesh = Mesh(np.array(jax.devices()[:2]), ("ranks",))

    def placed(tensor, *axes):
        return jax.device_put(tensor.detach().contiguous().numpy(), NamedSharding(mesh, PartitionSpec(*axes)))

    def weight(name, tensor):
        layer = name.rpartition(".")[2]
        by_column = layer in COLUMNS or (layer == "embed" and workload.train)
        axes = () if split == "batch" else (None, "ranks") if by_column else ("ranks",) if layer in ROWS else ()
        return placed(tensor.t() if layer in COLUMNS + ROWS else tensor, *axes)

    named = {name.removesuffix(".weight"): tensor for name, tensor in model.named_parameters()}
    weights = {name: weight(name, tensor) for name, tensor in named.items()}
    tokens = placed(workload.new_batch()["tokens"].int(), *(["ranks"] if split == "batch" else []))
    if not workload.train:
        forward = jax.jit(lambda weights, tokens: logits_of(weights, tokens[:, :-1], workload))
        return lambda: torch.tensor(np.asarray(forward(weights, tokens)))

    state, count = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2))), 0
    layouts = jax.tree.map(lambda array: array.sharding, state), NamedSharding(mesh, PartitionSpec())
    train = jax.jit(adamw_step, static_argnums=3, donate_argnums=0, out_shardings=layouts)

    def step():
        nonlocal state, count
        count += 1
        state, loss = jax.block_until_ready(train(state, np.float32(count), tokens, workload))
        return torch.tensor(float(loss))

    return step
