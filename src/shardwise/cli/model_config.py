"""Reading a Hugging Face config for `shardwise plan`, and refusing sizes that cannot be planned."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import Error, FormatError

MAX_CONFIG_BYTES = 2**24
MAX_LAYERS = 1024
MAX_EXPERTS = 2**16
MAX_COUNT = 2**20
MAX_SIZE = 2**31

# The range of a setting, by the first pattern that its name matches. Models have many names for each.
_LIMITS = [
    (r"(num_hidden|num|n|(num_)?(en|de)coder)_layers?", 1, MAX_LAYERS),
    (r"(num|n)_.*(layers|blocks)|depths?|.*_depths?|attention_types", 0, MAX_LAYERS),
    (r"(num|n)_.*experts|num_experts_per_tok|num_labels", 0, MAX_EXPERTS),
    (r"num_attention_heads|num_key_value_heads|n_heads?|num_heads", 1, MAX_COUNT),
    (r"vocab_size|hidden_size|intermediate_size|head_dim|d_model|d_ff|n_embd", 1, MAX_SIZE),
    (r"(num|n)_.*", -1, MAX_COUNT),
    (r".*_(size|dim)", -1, MAX_SIZE),
]


def read_config(name: str) -> Any:
    """Return transformers' config object for a name on the hub, a folder or a file, after checking its sizes."""
    import transformers

    settings = _read_settings(transformers, name)
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise FormatError(
            f'{name} needs a "model_type" that transformers {transformers.__version__} knows, such as "llama", and has '
            f"{kind!r}. Pass the model's config.json, or upgrade transformers."
        )
    check_sizes(settings, name)  # First, since a config's constructor makes lists with an item for each layer or label.
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:
        raise FormatError(f"{name} is not a valid {kind} config: {error}. Correct it.") from error


def check_sizes(settings: dict[str, Any], name: str) -> None:
    """Raise `FormatError` if any number in the config is outside its range in `_LIMITS`."""
    for path, key, number in _numbers(settings):
        for pattern, least, most in _LIMITS:
            if re.fullmatch(pattern, key):
                if not least <= number <= most:
                    raise FormatError(
                        f"{name} has {path} = {number}, but at least {least} and at most {most} can be planned. "
                        "Correct the config."
                    )
                break


def _numbers(settings: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    """Yield the dotted path, the name of the setting and the value of each number, also in nested configs and lists."""
    waiting = [(key, key, value) for key, value in settings.items()]
    while waiting:
        path, key, value = waiting.pop()
        if isinstance(value, dict):
            waiting += [(f"{path}.{inner}", str(inner), item) for inner, item in value.items()]
        elif isinstance(value, list):
            waiting += [(path, key, item) for item in value]
        elif type(value) in (int, float):
            yield path, key, value


def _read_settings(transformers: Any, name: str) -> Any:
    """Find the config's file, and return its parsed JSON."""
    path = Path(name).expanduser()
    if path.is_dir():
        path = path / "config.json"
    elif not path.exists() and path.suffix.lower() != ".json":
        try:
            path = Path(transformers.utils.cached_file(name, "config.json"))
        except Exception as error:
            reason = str(error).splitlines()[0]
            raise Error(f"{name} is no file or folder, and Hugging Face does not give its config: {reason}") from error
    with open(path, "rb") as file:
        text = file.read(MAX_CONFIG_BYTES + 1)
    if len(text) > MAX_CONFIG_BYTES:
        raise FormatError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB. Pass the model's config.json or its folder.")
    try:
        return json.loads(text, object_hook=_special_float)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}. Correct it, or pass the model's config.json.") from None


def _special_float(entries: dict[str, Any]) -> Any:
    """A hook for `json.loads` that decodes `{"__float__": "Infinity"}`, which is how transformers writes infinity."""
    if entries.keys() == {"__float__"} and isinstance(entries["__float__"], str):
        return float(entries["__float__"])
    return entries
