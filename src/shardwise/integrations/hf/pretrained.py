"""`sw.hf.from_pretrained`: loading a Hugging Face model, with no rank holding all of it.

Transformers first loads the model from meta tensors that have the names, shapes and dtypes of those in the files. So it
decides the class, every dtype and which weights are new, and it reports what does not fit. Then each rank reads its
share of the values. With options or files that this cannot serve, transformers loads each weight whole, and we cut it.
"""

import copy
import inspect
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise.comm.devices import device
from shardwise.comm.job import Job, current_job
from shardwise.init.materialize import fill_by, fill_modules
from shardwise.init.on_demand import Workbench
from shardwise.integrations.hf.in_shares import IS_INITIALISED, load_in_shares
from shardwise.integrations.hf.large_models import take_over_saving
from shardwise.io.checkpoint.conversions import Weights, converted
from shardwise.io.checkpoint.matching import Matcher
from shardwise.io.checkpoint.objects import module_state
from shardwise.io.checkpoint.pretrained import open_weights
from shardwise.io.safetensors import file_of, has_state_dict_keys
from shardwise.tensor.agreement import agree_on
from shardwise.tensor.boxes import is_whole
from shardwise.tensor.ledger import section
from shardwise.tensor.place import mark_agreed
from shardwise.tensor.random_state import rank_0s_random_numbers
from shardwise.tensor.sharded import replace_contents

_HUB_DEFAULTS = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "revision": "main",
    "subfolder": "",
    "token": None,
}
# The options of transformers' `from_pretrained` that mean the same for a model that is loaded in shares.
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

    take_over_saving(transformers.PreTrainedModel)
    job = current_job()
    wants_report = options.pop("output_loading_info", False)
    if options.get("dtype") is None and options.get("torch_dtype") is None:
        options["dtype"] = torch.float32
    loading = _Loading(os.fspath(name), cls, options.copy())
    with section("sw.hf.from_pretrained", job), torch.inference_mode(False), torch.no_grad():
        if not all(job.collect(loading.build)):
            if loading.is_quantised:  # Such a model cannot always be moved later.
                options.setdefault("device_map", {"": device()})
            load = partial(loading.kind.from_pretrained, name, **options, output_loading_info=True)
            with rank_0s_random_numbers(job, device()):
                model, report = load_in_shares(load, lambda nbytes: True)
            model = model if options.get("device_map") else model.to(device())
            return (model, report) if wants_report else model
        model = loading.model
        facts = {key: f"{tensor.dtype}{list(tensor.shape)}" for key, tensor in _tensors_of(model).items()}
        agree_on(facts, "what to load", job)
        with device():
            job.collect(lambda: loading.read(job))
        _initialise_the_rest(model, loading.missing, job)
    if wants_report:
        return model, loading.report
    return model


class _Loading:
    """The steps of `from_pretrained` that each rank takes by itself."""

    kind: Any  # The model's class.
    is_quantised: bool
    model: Any
    report: dict[str, Any]  # Transformers' loading info.
    missing: set[str]  # The keys of the model's state that the files did not fill.

    def __init__(self, name: str, cls: Any, options: dict[str, Any]) -> None:
        self._name, self._cls = name, cls
        self._hub = {key: options.pop(key, default) for key, default in _HUB_DEFAULTS.items()}
        self._trusts_code = options.pop("trust_remote_code", False)
        self._options = {key: options.pop(key) for key in _LOADING_OPTIONS if key in options}
        self._config = options.pop("config", None)
        self._config_options = options

    def build(self) -> bool:
        """Let transformers load the model onto the meta device. False if only its own loading can do what is asked."""
        config, unused = self._read_config()
        example = self._example_model(config)
        self.kind = type(example)
        constructor = inspect.signature(type(example).__init__).parameters
        self.is_quantised = bool(getattr(config, "quantization_config", None) or unused.get("quantization_config"))
        if self.is_quantised or any(key not in constructor for key in unused):
            return False
        path = self._folder() / (getattr(config, "transformers_weights", None) or "")
        if path.is_dir() and not any(path.glob("*.safetensors")):
            return False

        self._stored = open_weights(path)
        with torch.random.fork_rng(devices=[]):  # New weights are drawn for real later.
            self.model, self.report = type(example).from_pretrained(
                None,
                config=example.config,
                state_dict=_on_meta_device(self._stored, example),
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

    def read(self, job: Job) -> None:
        """Fill this rank's share of each tensor that the files have. Weights are left untied."""
        model = self.model
        for key in model.all_tied_weights_keys:  # The files may hold either of two tied weights, or both.
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copy.deepcopy(model.get_parameter_or_buffer(key)))

        live = module_state(model)
        named = converted(model, live, self._stored, self._options.get("key_mapping"))
        mismatched = {key for key, *_ in self.report["mismatched_keys"]}
        found = {key: named[key] for key in live if key in named and key not in mismatched}
        self.missing = live.keys() - named.keys()

        matcher = Matcher(self._name, job)
        state = matcher.match("model", model, live | found, {})
        for fill in matcher.fills.values():
            fill.sources[0].read_into(fill.target)
            tensor = fill.target
            if fill.replaces is not None:
                replace_contents(fill.replaces, fill.target)
                tensor = fill.replaces
            if is_whole(tensor):
                mark_agreed(tensor)
        if extra_state := {key: state[key] for key in found if key.endswith("_extra_state")}:
            model.load_state_dict(extra_state, strict=False)

    def _read_config(self) -> tuple[Any, dict[str, Any]]:
        """The config, and the options that are not the config's."""
        import transformers

        if isinstance(self._config, transformers.PreTrainedConfig):
            config, unused = copy.deepcopy(self._config), self._config_options
        else:
            kind = getattr(self._cls, "config_class", None) or transformers.AutoConfig
            options = self._hub | self._config_options | {"trust_remote_code": self._trusts_code}
            config, unused = kind.from_pretrained(self._config or self._name, return_unused_kwargs=True, **options)
        return config, {
            key: value for key, value in unused.items() if key in self._config_options and value is not None
        }

    def _example_model(self, config: Any) -> Any:
        """A model on the meta device. It shows which class, and which part of the config, an auto class chooses."""
        import transformers
        from transformers.initialization import meta_device_safe_creation_ops

        cls = self._cls or getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
        with torch.random.fork_rng(devices=[]), torch.device("meta"), meta_device_safe_creation_ops():
            if hasattr(cls, "from_config"):
                return cls.from_config(config, trust_remote_code=self._trusts_code)
            return cls(config)

    def _folder(self) -> Path:
        from huggingface_hub import snapshot_download

        hub = self._hub.copy()
        subfolder = hub.pop("subfolder") or ""
        if os.path.isdir(self._name):
            return Path(self._name, subfolder)
        wanted = Path(subfolder, "model*.safetensors*").as_posix()
        return Path(snapshot_download(self._name, allow_patterns=wanted, **hub), subfolder)


def _on_meta_device(stored: Weights, model: Any) -> dict[str, torch.Tensor]:
    """The checkpoint as transformers would see it, without the values."""
    from transformers.core_model_loading import revert_weight_conversion

    # The order matters: if the config names no dtype, transformers takes that of the first float in the first file.
    keys = sorted(stored, key=lambda key: (file_of(stored[key]), key))
    tensors = {key: torch.empty(stored[key].shape, dtype=stored[key].dtype, device="meta") for key in keys}
    if has_state_dict_keys(stored):
        own = {key: tensors.pop(key) for key in model.state_dict() if key in tensors}
        tensors |= revert_weight_conversion(model, own)
    return tensors


def _initialise_the_rest(model: Any, missing: set[str], job: Job) -> None:
    """Set new weights and the buffers that no file holds, and tie weights. This is how transformers ends a load."""
    for module in model.modules():
        vars(module).pop(IS_INITIALISED, None)
    for tensor in _tensors_of(model).values():
        if not tensor.is_meta:
            setattr(tensor, IS_INITIALISED, True)

    def initialise(_: object) -> None:
        for key in model.all_tied_weights_keys:
            setattr(model.get_parameter_or_buffer(key), IS_INITIALISED, True)
        model.initialize_weights()

    with job.busy(), rank_0s_random_numbers(job, device()):
        fill_by(initialise, model, Workbench(job, device()))
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    # What transformers' initialisers miss, it leaves as uninitialised memory. The module's own initialiser is better.
    fill_modules({"model": model}, device(), must_fill_all=False)


def _tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])
