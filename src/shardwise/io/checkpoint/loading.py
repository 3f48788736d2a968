"""`sw.load`. It checks everything on every rank before it changes anything, so a refused load changes nothing."""

import copy
import os
import warnings
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from shardwise.comm.job import Job, current_job
from shardwise.comm.progress import Progress
from shardwise.comm.rendezvous import name_ranks
from shardwise.errors import Error, FormatError
from shardwise.init.materialize import fill_by_calling, fill_modules
from shardwise.init.on_demand import WorkingSet
from shardwise.io.checkpoint import generators, gradients, per_rank, pretrained
from shardwise.io.checkpoint.folder import METADATA, Folder
from shardwise.io.checkpoint.matching import Fill, Matcher
from shardwise.io.checkpoint.objects import device_of, has_state, set_state, state_of, unwrapped
from shardwise.io.checkpoint.trees import key_of, map_tree, tensors_of
from shardwise.io.checkpoint.visibility import wait_visible
from shardwise.io.stored import StoredTensor
from shardwise.paths import local_path
from shardwise.tensor.agreement import agree_on
from shardwise.tensor.aliases import moving
from shardwise.tensor.boxes import boxes_of, is_whole
from shardwise.tensor.ledger import section
from shardwise.tensor.optimizers import install_optimizer_hooks
from shardwise.tensor.place import mark_agreed
from shardwise.tensor.unplanned import default_device


def load(path: str | os.PathLike[str], **objects: object) -> per_rank.Loaded:
    """Fill objects in place from what `sw.save` wrote, on any number of ranks. Every rank calls it.

    The objects may be sharded, plain or on the meta device, and may be fewer than were saved. The random state
    of torch, Python and NumPy is restored too, and with an optimizer its parameters' gradients. What differed by rank
    goes back to each rank. `path` may also be a Hugging Face folder or a safetensors file, which fills one module.

    No function that the checkpoint names is called, unless `torch.serialization.add_safe_globals` has allowed it.

    Returns:
        The saved plain values by keyword, as in `sw.load("ckpt", model=model)["step"]`. For one that
        differed between another number of ranks, the result's `by_rank["step"]` lists each rank's.

    Raises:
        FormatError: The checkpoint is missing, damaged or for other objects, or needs allowing. Nothing has changed.
    """
    location, job = local_path(path, reads=True), current_job()
    job.finish_background()
    _require_on_every_rank(location, job)
    loading = _Load(location, {name: unwrapped(obj) for name, obj in objects.items()}, job)
    with section("sw.load", job), torch.inference_mode(False), torch.no_grad():
        job.collect(loading.check)
        agree_on(loading.facts, "what to load", job)
        if loading.warning:
            warnings.warn(loading.warning, stacklevel=2)
        loading.choose_random_state()
        with loading.undo:
            job.collect(loading.try_states)
            loading.undo.pop_all()
        job.collect(loading.fill)
        loading.initialise_the_rest()
        job.collect(loading.load_states)
        loading.restore_random_state()
    job.progress = Progress()
    values = per_rank.Loaded((name, x) for name, x in loading.states.items() if not has_state(objects.get(name)))
    values.by_rank = loading.by_rank
    return values


def _require_on_every_rank(location: Path, job: Job) -> None:
    """Raise `FormatError` unless every rank can see the checkpoint. A network file system gets time to catch up."""

    def look() -> tuple[bool, int]:
        with suppress(OSError):
            return True, zlib.crc32((location / METADATA).read_bytes())
        return os.path.exists(location), 0

    views = wait_visible(location, look, job)
    lacking = [rank for rank, (exists, _) in enumerate(views) if not exists]
    if len(lacking) == job.size:
        raise FormatError(f"there is no checkpoint at {location}: it does not exist.")
    if lacking:
        raise FormatError(
            f"the checkpoint {location} is missing on {name_ranks(lacking)}, but not on the others. Put it on a file "
            "system that all ranks share, or copy the whole folder to every machine."
        )


class _Load:
    """One load, on one rank. `load` calls the public methods in order, and those before `fill` can all be undone."""

    def __init__(self, location: Path, objects: dict[str, Any], job: Job) -> None:
        self._location, self._job = location, job
        self._modules = {name: obj for name, obj in objects.items() if isinstance(obj, torch.nn.Module)}
        self._objects = self._modules | objects  # Modules come first, as `Matcher` needs.
        self._matcher = Matcher(str(location), job)
        self._randoms: dict[str, list[Any]] = {}
        self._own_randoms: generators.States = {}
        self._saved_ranks: int | None = None
        # Each parameter, with its loaded gradient and the description of that.
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None, dict[str, Any]]] = []
        self._is_pretrained = not os.path.exists(location / METADATA)
        self._from_meta: set[str] = set()  # Keywords of objects, other than modules, that have meta tensors.
        self._differing: set[str] = set()  # The keys whose values differed between the ranks that saved.
        self.warning = ""
        self.undo = ExitStack()
        self.states: dict[str, Any] = {}
        self.by_rank: dict[str, list[Any]] = {}
        self.facts = {"the keywords": ", ".join(sorted(objects))}  # What must be the same on all ranks.

    def check(self) -> None:
        """Pair the stored tensors with the objects', and verify their checksums. Only new tensors are filled here."""
        if self._is_pretrained:
            self._match_pretrained()
        else:
            self._match_checkpoint()
        for fill in self._matcher.fills.values():
            for source in {tuple(source.pieces): source for source in fill.sources}.values():
                source.verify(fill.target)
                if source.pieces != fill.sources[0].pieces:
                    _require_equal(fill, source, self._location)
            if not fill.is_live:
                fill.sources[0].read_into(fill.target)

    def _match_checkpoint(self) -> None:
        """Match the objects, and all saved plain values, with a folder that `sw.save` or torch wrote."""
        folder = Folder(self._location)
        folder.check_files()
        self.facts["the checkpoint"] = f"the save with id {folder.save_id}"
        contents = folder.open_for(self._job.rank, self._job.size)
        if absent := [name for name in self._objects if name not in contents]:
            raise FormatError(f"{folder.path} has nothing under the keyword {absent[0]!r}, only {', '.join(contents)}.")
        self._randoms, self._saved_ranks = folder.random_states(), folder.rank_count
        names = list(dict.fromkeys([*self._objects, *folder.plain_keywords(contents)]))
        self._differing = {key for name in names for key in folder.differing.get(name, ())}
        objects = {name: self._objects.get(name) for name in names}
        read_by_rank, self.warning = per_rank.keywords_to_read_by_rank(folder, objects, self._job.size)
        for name, obj in objects.items():
            if name not in read_by_rank:
                saved = folder.state(name, contents[name]["tree"])
                self.states[name] = self._matcher.match(name, obj, saved, contents[name], name in folder.differing)
        for name, obj in self._objects.items():
            if "gradients" in contents[name]:
                self._match_gradients(folder, name, obj, contents[name]["gradients"])
        if read_by_rank:
            self.by_rank = per_rank.match_every_rank(folder, read_by_rank, self._matcher)
            self.states |= {name: values[0] for name, values in self.by_rank.items()}

    def _match_gradients(self, folder: Folder, name: str, obj: object, described: dict[str, Any]) -> None:
        """Decide on the gradient of each parameter of the object's optimizers: a new tensor, or None."""
        for path, parameter in gradients.parameters_of(name, obj):
            key, gradient = key_of(path), None
            if key in described and parameter.requires_grad:  # Given a gradient, a frozen one would be stepped.
                stored = folder.leaf(key) if described[key]["holds"] == gradients.VALUES else None
                if stored is not None and type(stored) is not StoredTensor:
                    raise FormatError(f"{folder.path} is damaged: {key} is not a tensor.")
                gradient = self._matcher.gradient(key, parameter, stored, key in self._differing)
            self._gradients.append((parameter, gradient, described.get(key, {})))

    def _match_pretrained(self) -> None:
        """Match the one module with a Hugging Face folder or a safetensors file."""
        stored = pretrained.open_weights(self._location)
        if len(self._objects) != 1 or not self._modules:
            raise FormatError(f"{self._location} holds only a model's weights. Load it as sw.load(path, model=model).")
        ((name, module),) = self._modules.items()
        saved = pretrained.state_for(module, stored, self._location)
        self.states[name] = self._matcher.match(name, module, saved, {})

    def try_states(self) -> None:
        """Let each object other than modules and optimizers try its new state, and note in `undo` how to go back.

        Only such an object can say whether a state suits it. The state still has the object's own tensors, which are
        not yet filled.
        """
        self._try_random_state()
        for name, obj in self._objects.items():
            if has_state(obj) and not isinstance(obj, (torch.nn.Module, torch.optim.Optimizer)):
                before = map_tree(state_of(obj), (), _copy_unless_tensor)
                if any(tensor.is_meta for tensor in tensors_of(before, name).values()):
                    self._from_meta.add(name)
                self.undo.callback(set_state, obj, before)
                try:
                    set_state(obj, map_tree(self.states[name], (), lambda _, leaf: leaf))
                except Exception as error:
                    raise FormatError(
                        f"{self._location} does not fit: {name} refused its state ({error!r})."
                    ) from error

    def choose_random_state(self) -> None:
        """Choose the generators' states that this rank will restore. Every rank calls it."""
        self._own_randoms = generators.states_for_this_rank(self._randoms, self._saved_ranks, self._job)

    def _try_random_state(self) -> None:
        """Check that the generators accept the chosen states, and leave them as they were."""
        cpu = torch.device("cpu")
        before = generators.current(cpu)
        try:
            generators.restore(self._own_randoms, cpu)
        except Exception as error:
            raise FormatError(f"{self._location} does not fit: a generator refused its state ({error!r}).") from error
        finally:
            generators.restore(before, cpu)

    def fill(self) -> None:
        """Read the values of the objects' own tensors, and replace meta tensors by the new ones that `check` filled."""
        try:
            fills = self._matcher.fills.values()
            with moving(fill.replaces for fill in fills if fill.replaces is not None) as mover:
                for target, sources, is_live, meta in fills:
                    if is_live:
                        sources[0].read_into(target)
                    if meta is not None:
                        mover.move(meta, target)
                    tensor = target if meta is None else meta
                    if is_whole(tensor) and sources[0].name not in self._differing:
                        mark_agreed(tensor)
        except FormatError as error:
            raise Error(
                f"{self._location} changed or failed while it was being read, so the objects are partly loaded. Load "
                f"again. The cause: {error}"
            ) from error

    def initialise_the_rest(self) -> None:
        """Set what no file holds, such as rotary frequencies, as a constructor would have before the load."""
        fill_modules(self._modules, default_device(), must_fill_all=False)

    def load_states(self) -> None:
        """Call each object's `load_state_dict` with its filled state, and restore the gradients."""
        for name, obj in self._objects.items():
            try:
                self._load_state(name, obj, self.states[name])
            except Error:
                raise
            except Exception as error:
                raise Error(f"{name} refused its state ({error!r}), so the objects are partly loaded.") from error
            if isinstance(obj, torch.optim.Optimizer) and self._job.size > 1:
                # The state may never be passed to a compiled function, which would lay it out.
                install_optimizer_hooks()
            if name in self._from_meta and any(t.is_meta for t in tensors_of(state_of(obj), name).values()):
                raise Error(
                    f"{name} is still on the meta device, since its load_state_dict copies into its tensors. Save its "
                    "modules under keywords of their own, or call sw.materialize on them before the load."
                )
        for parameter, gradient, description in self._gradients:
            gradients.restore(parameter, gradient, description)

    def _load_state(self, name: str, obj: Any, state: Any) -> None:
        """Give one object its state. A module's `load_state_dict` may write to tensors that are still on meta."""
        if name not in self._modules:
            return set_state(obj, state)
        may_split = not any(key.startswith(f"{name}.") for key in self._differing)

        def write(placeholders: Mapping[int, torch.Tensor]) -> None:
            """Meanwhile the module holds placeholders for its meta tensors, so the state must have those too."""
            set_state(obj, map_tree(state, (), lambda _, leaf: placeholders.get(id(leaf), leaf)))

        fill_by_calling(write, obj, WorkingSet(self._job, default_device(), may_split))

    def restore_random_state(self) -> None:
        """Set the generators. This comes last, since initialisers may draw random numbers."""
        device = device_of(tensor for module in self._modules.values() for tensor in module.parameters())
        generators.restore(self._own_randoms, device)


def _copy_unless_tensor(_: object, leaf: object) -> object:
    return leaf if torch.is_tensor(leaf) else copy.copy(leaf)


def _require_equal(fill: Fill, other: StoredTensor, location: Path) -> None:
    """Raise `FormatError` unless two stored tensors that fill one tied tensor are equal in this rank's shard."""
    for offset, box in boxes_of(fill.target):
        first, second = (torch.empty(box.shape, dtype=box.dtype, device="cpu") for _ in range(2))
        fill.sources[0].read_box(offset, first)
        other.read_box(offset, second)
        if not torch.equal(first.view(-1).view(torch.uint8), second.view(-1).view(torch.uint8)):
            raise FormatError(
                f"{location} does not fit: {fill.sources[0].name} and {other.name} differ there, but are one tied "
                "tensor here. Build the model without the tie."
            )
