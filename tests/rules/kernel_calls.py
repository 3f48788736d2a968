"""Small calls that reach the rules of quantised products."""

import bitsandbytes.functional as bnb_functional
import torch
from rules.calls import floats, ints

bnb = torch.ops.bitsandbytes
SHAPE = [5, 256]
PACKED, _state = bnb_functional.quantize_4bit(floats(*SHAPE), blocksize=64, quant_type="nf4")
SCALES = _state.absmax


def int8s(*shape):
    return ints(100, *shape, low=-100).to(torch.int8)


def float8_product(a, b, scale_a, scale_b):
    return torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.float32)


FLOAT8S = floats(5, 64).to(torch.float8_e4m3fn), floats(32, 64).to(torch.float8_e4m3fn)
# By the rule's name. These are traced as a step is, since that puts our operators in place of the libraries' calls.
KERNEL_CALLS = {
    "_dequantize_4bit": (lambda *w: bnb.dequantize_4bit(*w, 64, "nf4", SHAPE, torch.float32), PACKED, SCALES),
    "_quantise_rows": (lambda x: bnb.int8_vectorwise_quant(x)[:2], floats(5, 8).half()),
    "_integer_product": (torch._int_mm, int8s(5, 16), int8s(16, 8)),
    "_float8_product": (float8_product, *FLOAT8S, torch.tensor(0.5), torch.tensor(2.0)),
}
# On the CPU, a trace rewrites these into other operators.
REWRITTEN_CALLS = {
    "_gemm_4bit": (bnb.gemm_4bit.default, floats(5, 256), PACKED, SHAPE, SCALES, 64, "nf4"),
    "_int8_product": (bnb.int8_scaled_mm.default, int8s(5, 16), int8s(4, 16), floats(5), floats(4), floats(4)),
}
# Besides those, the rules that no call of `calls.py` reaches. The last is given its equation by each 8-bit optimizer.
NOT_IN_CALLS = {*KERNEL_CALLS, "_flex_attention", "_varlen_attention", *REWRITTEN_CALLS}
NOT_IN_CALLS |= {"_read", "_grouped", "_stacked", "_attention_with_dropout", "_pure_call"}
