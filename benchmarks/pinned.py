"""The usual hand-made layouts of a Llama-style decoder, as pins. The planner still chooses what lies between them."""

COLUMNS = ["q", "k", "v", "gate", "up", "head", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"]
ROWS = ["o", "down", "o_proj", "down_proj"]


def pins_for(names, data, tensor_parallel=False):
    """`data` is the layout of weights along the batch's axis, or None for no such axis. Tensor parallelism adds one."""
    pins = {}
    for name in names:
        module = name.split(".")[-2] if "." in name else None
        if name.endswith(".weight"):
            split = "S0" if module in COLUMNS or "embed" in module else "S1" if module in ROWS else "R"
            entries = [data, tensor_parallel and split]
        else:
            entries = [data and ("S0" if name == "tokens" else "R"), tensor_parallel and "R"]
        pins[name] = ",".join(filter(None, entries))
    return pins
