"""`sw.hf.from_pretrained`: loading a Hugging Face model, with no rank holding all of it.

Transformers first loads the model from meta tensors that have the names, shapes and dtypes of those in the files. So it
decides the class, every dtype and which weights are new, and it reports what does not fit. Then each rank reads its
shards of the values. With options or files that this cannot serve, transformers loads each weight whole, and we shard
it at once.
"""

import copy
import inspect
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise import extend
from shardwise.comm.devices import device
from shardwise.integrations.hf.large_models import (
    IS_INITIALISED,
    is_loaded,
    patch_save_pretrained,
    reading_one_at_a_time,
)

# The options that say where the files are, with their defaults.
_HUB_DEFAULTS = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "revision": "main",
    "subfolder": "",
    "token": None,
}
# The options of transformers' `from_pretrained` that mean the same for a model that is built on the meta device.
_LOADING_OPTIONS = (
    "attn_implementation",
    "dtype",
    "experts_implementation",
    "generation_config",
    "ignore_mismatched_sizes",
    "key_mapping",
    "low_cpu_mem_usage",
    "torch_dtype",
    "use_safetensors",
)


def from_pretrained(name: str | os.PathLike[str], cls: Any = None, **options: Any) -> Any:
    """As `cls.from_pretrained(name, **options)`, but each rank keeps only its share. Every rank calls it.

    `cls` is by default the class that the model's config names. `dtype` is by default float32, which training needs;
    "auto" takes the checkpoint's. Weights that the checkpoint lacks, such as a new head, are initialised from rank 0's
    seed.
    """
    import transformers

    patch_save_pretrained(transformers.PreTrainedModel)
    wants_report = options.pop("output_loading_info", False)
    if options.get("dtype") is None and options.get("torch_dtype") is None:
        options["dtype"] = torch.float32
    loader = _Loader(os.fspath(name), cls, options.copy())
    with extend.in_lockstep("sw.hf.from_pretrained"), torch.inference_mode(False), torch.no_grad():
        if all(extend.run_on_every_rank(loader.build)):
            model, report = loader.model, loader.report
            missing = loader.read_weights()
            _initialise_the_rest(model, missing)
        else:
            if loader.is_quantised:  # Such a model cannot always be moved later.
                options.setdefault("device_map", {"": device()})
            load = partial(loader.model_class.from_pretrained, name, **options, output_loading_info=True)
            with reading_one_at_a_time():
                model, report = extend.load_sharded(load, is_loaded)
            if not options.get("device_map"):
                model = model.to(device())
    if wants_report:
        return model, report
    return model


class _Loader:
    """Builds a model on the meta device and then fills it. `build` sets the attributes below."""

    model_class: Any
    is_quantised: bool
    model: Any
    report: dict[str, Any]  # Transformers' loading info.

    def __init__(self, name: str, cls: Any, options: dict[str, Any]) -> None:
        self._name, self._cls = name, cls
        self._hub = {key: options.pop(key, default) for key, default in _HUB_DEFAULTS.items()}
        self._trusts_code = options.pop("trust_remote_code", False)
        self._options = {key: options.pop(key) for key in _LOADING_OPTIONS if key in options}
        self._config = options.pop("config", None)
        self._config_options = options

    def build(self) -> bool:
        """Let transformers load the model onto the meta device, without involving other ranks.

        Returns False if only transformers' own loading can do what is asked. Then only `model_class` and `is_quantised`
        are set.
        """
        config, unused = self._read_config()
        example = self._example_model(config)
        self.model_class = type(example)
        constructor = inspect.signature(type(example).__init__).parameters
        self.is_quantised = bool(getattr(config, "quantization_config", None) or unused.get("quantization_config"))
        if self.is_quantised or any(key not in constructor for key in unused):
            return False
        path = self._folder() / (getattr(config, "transformers_weights", None) or "")
        if path.is_dir() and not any(path.glob("*.safetensors")):
            return False

        self._path = path
        with torch.random.fork_rng(devices=[]):  # New weights are drawn for real later.
            self.model, self.report = type(example).from_pretrained(
                None,
                config=example.config,
                state_dict=extend.peek_weights(path, example),
                device_map="meta",
                use_kernels=False,
                output_loading_info=True,
                **self._options,
                **unused,
            )
        self.model.name_or_path = self.model.config.name_or_path = self._name
        if self.model.can_generate() and self._options.get("generation_config") is None:
            hub = {"proxies": None, "trust_remote_code": self._trusts_code, **self._hub}
            self.model.adjust_generation_fn(None, False, None, self._name, **hub, **self._config_options)
        return True

    def read_weights(self) -> set[str]:
        """Fill this rank's shard of each tensor that the files have, and return the keys that they lack.

        Every rank calls this. It unties the model's weights, since the files may hold either of two, or both.
        """
        model = self.model
        for key in model.all_tied_weights_keys:
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copy.deepcopy(model.get_parameter_or_buffer(key)))
        mismatched = {key for key, *_ in self.report["mismatched_keys"]}
        return extend.load_weights(model, self._path, skip=mismatched, key_mapping=self._options.get("key_mapping"))

    def _read_config(self) -> tuple[Any, dict[str, Any]]:
        """Return the config, and the options that it did not use."""
        import transformers

        if isinstance(self._config, transformers.PreTrainedConfig):
            config, unused = copy.deepcopy(self._config), self._config_options
        else:
            kind = getattr(self._cls, "config_class", None) or transformers.AutoConfig
            options = self._hub | self._config_options | {"trust_remote_code": self._trusts_code}
            config, unused = kind.from_pretrained(self._config or self._name, return_unused_kwargs=True, **options)
        given = {key: value for key, value in unused.items() if key in self._config_options and value is not None}
        return config, given

    def _example_model(self, config: Any) -> Any:
        """Build a model on the meta device, to see which class and which part of the config an auto class chooses."""
        import transformers
        from transformers.initialization import meta_device_safe_creation_ops

        cls = self._cls
        if cls is None:
            architecture = config.architectures[0] if config.architectures else ""
            cls = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
        with torch.random.fork_rng(devices=[]), torch.device("meta"), meta_device_safe_creation_ops():
            if hasattr(cls, "from_config"):
                return cls.from_config(config, trust_remote_code=self._trusts_code)
            return cls(config)

    def _folder(self) -> Path:
        """Return the local folder that has the weights. For a name on the hub, download its safetensors files first."""
        from huggingface_hub import snapshot_download

        hub = self._hub.copy()
        subfolder = hub.pop("subfolder") or ""
        if os.path.isdir(self._name):
            return Path(self._name, subfolder)
        wanted = Path(subfolder, "model*.safetensors*").as_posix()
        return Path(snapshot_download(self._name, allow_patterns=wanted, **hub), subfolder)


def _initialise_the_rest(model: Any, missing: set[str]) -> None:
    """Set new weights and the buffers that no file holds, and tie weights. This is how transformers ends a load."""
    for module in model.modules():
        vars(module).pop(IS_INITIALISED, None)
    for tensor in [*model.parameters(), *model.buffers()]:
        if not tensor.is_meta:
            setattr(tensor, IS_INITIALISED, True)

    def initialise() -> None:
        for key in model.all_tied_weights_keys:
            setattr(model.get_parameter_or_buffer(key), IS_INITIALISED, True)
        model.initialize_weights()

    extend.initialise_missing(model, initialise)
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    # What transformers' initialisers miss, it leaves as uninitialised memory. The module's own initialiser is better.
    extend.initialise_missing(model)
