"""Small calls that between them reach every rule. Sizes of 4 and 6 split evenly or not, depending on the mesh."""

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  Defines its grouped product.

aten = torch.ops.aten
_generator = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=_generator)


def ints(high, *shape, low=0):
    return torch.randint(low, high, shape, generator=_generator)


def with_gradients(function):
    """Also gives the gradient of each float argument, for an upstream gradient that differs everywhere."""

    def both(*args):
        sources = [arg.requires_grad_() for arg in args if torch.is_tensor(arg) and arg.is_floating_point()]
        with torch.enable_grad():
            result = function(*args)
            upstream = torch.arange(result.numel()).reshape(result.shape).sin().to(result)
            return result.detach(), *torch.autograd.grad(result, sources, upstream)

    return both


def _assigned(tensor, key, value):
    tensor = tensor.clone()
    tensor[key] = value
    return tensor


def _routed(rows, weights, ids):
    ids = ids[torch.arange(rows.shape[0]) % ids.shape[0]]
    made = torch.ops.shardwise.routed_mm(rows, weights, ids, [])
    return made, torch.ops.shardwise.routed_outer(rows, made, ids, weights.shape[0], [])


def _for_some_rows(x):
    kernel = "_scaled_dot_product_flash_attention_for_cpu"
    return torch.ops.shardwise.attend_rows(kernel, x, x * 2, x + 1, torch.arange(x.shape[2]) % 3, None)


def _uniform(seed, like):
    return torch.ops.shardwise.uniform(seed, [like.shape[0], 1, like.shape[1]], torch.float32)


X, CUBE, IMAGES = floats(5, 4), floats(2, 6, 4), floats(2, 4, 4, 4)
SQUARES = floats(5, 3, 3) + 4 * torch.eye(3)
LABELS = torch.tensor([3, -100, 0, 0, 2])
OFFSETS = torch.tensor([1, 1, 4], dtype=torch.int32)
ATTENDED = floats(2, 4, 5, 2), floats(2, 2, 3, 2), floats(2, 2, 3, 2)

_DIFFERENTIABLE = {
    "broadcast": (lambda a, b: (a * b - a / 3 + b).tanh(), X, floats(4)),
    "division": (torch.div, X, floats(5, 1)),
    "cast": (lambda x: x.double(), X),
    "mm": (torch.addmm, floats(6), X, floats(4, 6)),
    "bmm": (torch.bmm, CUBE, floats(2, 4, 3)),
    "vectors": (lambda a, v: (a @ v) @ a[:, 0], X, floats(4)),
    "addbmm": (lambda *args: torch.addbmm(*args, beta=0.5, alpha=2), floats(3), CUBE, floats(2, 4, 3)),
    "bilinear": (F.bilinear, X, floats(5, 2), floats(3, 4, 2)),
    "einsum": (lambda *args: torch.einsum("ij,jk,kl->il", *args), X, floats(4, 6), floats(6, 3)),
    "experts": (torch.ops.transformers.grouped_mm_fallback, X[:4], floats(3, 4, 6), OFFSETS),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), *ATTENDED),
    "causal attention": (lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True), ATTENDED[0]),
    "masked attention": (
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        *ATTENDED,
        ints(3, 2, 1, 5, 3).bool(),
    ),
    "convolution": (lambda *args: F.conv2d(*args, padding=1), IMAGES, floats(5, 4, 3, 3), floats(5)),
    "grouped convolution": (lambda *args: F.conv1d(*args, groups=3), CUBE, floats(6, 2, 2)),
    "transposed convolution": (lambda *args: F.conv_transpose1d(*args, stride=2), CUBE, floats(6, 4, 2)),
    "grouped and transposed": (lambda *args: F.conv_transpose1d(*args, groups=2), CUBE, floats(6, 2, 2)),
    "pooling": (lambda x: F.max_pool2d(x, 2), IMAGES),
    "pooling in 3d": (lambda x: F.avg_pool3d(x, 2), floats(2, 2, 2, 2, 4)),
    "reflection": (lambda x: F.pad(x, (1, 2), "reflect"), CUBE),
    "smooth resizing": (lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True), IMAGES),
    "grid sample": (lambda *args: F.grid_sample(*args, align_corners=False), IMAGES, floats(2, 3, 2, 2)),
    "embedding": (lambda ids, table: F.embedding(ids, table, 1, scale_grad_by_freq=True), ints(5, 2, 3), X),
    "bags": (
        lambda ids, x, w: F.embedding_bag(ids, x, mode="sum", per_sample_weights=w),
        ints(5, 2, 3),
        X,
        floats(2, 3),
    ),
    "gather": (torch.gather, X, 1, ints(4, 5, 6)),
    "index_select": (torch.index_select, X, 0, ints(5, 4)),
    "index": (lambda x, i, j: x[i, :, j], CUBE, ints(2, 3, 1, low=-2), ints(4, 2)),
    "take": (torch.take, X, ints(20, 4)),
    "index_fill": (lambda x, index: x.index_fill(1, index, 2.0), X, torch.tensor([-1, 1])),
    "index_add": (torch.index_add, X, 0, ints(5, 3), floats(3, 4)),
    "scatter_add": (torch.scatter_add, X, 1, ints(4, 5, 2), floats(5, 2)),
    "masked write": (lambda x, mask: _assigned(x, mask, 1.0), X, ints(2, 5).bool()),
    "mean": (lambda x: x.mean((0, 2)), CUBE),
    "variance": (lambda x: x.var(0, keepdim=True), X),
    "norms": (lambda x: x.norm() + x.norm(torch.inf) + x.norm(3, 0), X),
    "extremes": (lambda x: x.amax(1) + x.min(), -X.abs()),
    "cumsum": (lambda x: x.cumsum(1), X),
    "softmax": (lambda x: x.softmax(0), X),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4,), w, b), X, floats(4), floats(4)),
    "group norm": (lambda x, w: F.group_norm(x, 2, w), CUBE, floats(6)),
    "batch norm": (lambda x, w: F.batch_norm(x, None, None, w, training=True), X, floats(4)),
    "weight norm": (torch._weight_norm, X, floats(5, 1), 0),
    "cross entropy": (lambda x, y: F.cross_entropy(x, y, torch.arange(1.0, 5)), X, LABELS),
    "binary cross entropy": (F.binary_cross_entropy, X.sigmoid(), floats(5, 4).sigmoid()),
    "merge and cut": (lambda x: x.reshape(2 * x.shape[0], 3, -1).permute(2, 0, 1).reshape(-1), CUBE),
    "expand": (lambda x: x[:, None].expand(2, -1, 3, -1), X),
    "thirds": (lambda x: x[:, 4:8] * x[:, 8:], floats(2, 12)),
    "steps": (lambda x: x[1::2], X),
    "select": (lambda x: x[:, -1], CUBE),
    "written parts": (lambda x, a, b: _assigned(_assigned(x, 1, a), (..., slice(2)), b), X, floats(4), floats(5, 2)),
    "cat": (lambda a, b: torch.cat([a, b, a], 1), X, floats(5, 8)),
    "stack and repeat": (lambda x: torch.stack([x, -x], 1).repeat(2, 1, 1), X),
    "padding": (lambda x: F.pad(x, (2, -2, 1, 0), value=3.0), X),
    "diagonal": (lambda x: x.diagonal(1, 1, 2), CUBE),
    "solve": (torch.linalg.solve, SQUARES, floats(5, 3)),
    "distances": (lambda a, b: torch.cdist(a, b, 1), floats(2, 3, 2), floats(2, 4, 2)),
}
CALLS = {name: (with_gradients(function), *args) for name, (function, *args) in _DIFFERENTIABLE.items()} | {
    "integer division": (lambda a, b: a // b + a % b, ints(9, 5, 4), ints(4, 5, 4, low=1)),
    "integer sums": (lambda a: (-a * 3).sum(0) + a.amin(0), ints(9, 5, 4, low=1)),
    "truth": (lambda mask: (mask.any(1), mask.all(0), mask.sum()), ints(4, 5, 4).bool()),
    "short floats": (lambda x: (x.mean(0), x.float().sum()), X.bfloat16()),
    "first of equal extremes": (lambda x: (x.argmax(1), x.argmin()), ints(2, 5, 4).float()),
    "sorting": (lambda x: (*x.topk(2), *x.sort(0), *x.max(1)), X),
    "histogram": (lambda x: x.histc(4, -1, 1), X),
    "fill": (lambda x: torch.full_like(x, 2), X),
    "uniform": (_uniform, torch.tensor(2**40 + 7), X),
    "unfold": (lambda x: x.unfold(1, 3, 2), CUBE),
    "bits": (lambda x: (x.view(torch.int32), x.view(torch.int16)), X),
    "complex": (lambda x: torch.view_as_real(torch.fft.fft(torch.view_as_complex(x))), floats(5, 4, 2)),
    "search": (lambda x, y: (torch.searchsorted(x, y), torch.bucketize(y, x[0])), X.sort().values, floats(5, 2)),
    "native experts": (torch._grouped_mm, floats(4, 16).bfloat16(), floats(3, 16, 24).bfloat16(), OFFSETS),
    "routed": (_routed, X, floats(4, 4, 6), torch.tensor([3, 0, 4, 3, -1])),
    "attention for some rows": (_for_some_rows, ATTENDED[0]),
    "inverse": (torch.linalg.inv, SQUARES),
    "cholesky": (torch.linalg.cholesky, SQUARES @ SQUARES.mT),
    "determinant": (torch.linalg.det, SQUARES),
}
