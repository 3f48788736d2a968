"""Opening a checkpoint calls no function that the file chooses, and ordinary values still load."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import pathlib
import pickle
import random
import re
import sys
import types
import typing
import uuid
import warnings
import zipfile
import zoneinfo
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close
from toys import mlp

import shardwise as sw
from shardwise.io.checkpoint import inventory, writing
from shardwise.io.checkpoint.pickles.archives import read_archive

CALLS = []


def mark(*arguments):
    CALLS.append(arguments)


@pytest.fixture(autouse=True)
def _no_calls_yet():
    CALLS.clear()


class Reduces:
    """Is pickled as it is told."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


class Colour(enum.Enum):
    RED, MIXED = 1, (2, 3)

    @classmethod
    def _missing_(cls, value):
        mark(value)


class Access(enum.IntFlag):
    READ, WRITE = 1, 2


class Point(typing.NamedTuple):
    x: int
    y: object = None


@dataclasses.dataclass
class Config:
    @dataclasses.dataclass(frozen=True, slots=True)
    class Part:
        name: str

    parts: object = None


class Guarded:
    """Ordinary, though none of these methods may run in a load."""

    def __init__(self, value):
        mark()
        self.value = value

    def __setattr__(self, name, value):
        mark()
        vars(self)[name] = value

    def __eq__(self, other):
        return self.value == other.value

    def run(self):
        pass

    __call__ = __iter__ = __index__ = __getitem__ = __contains__ = mark


class History(collections.OrderedDict):
    pass


def having(method, base=object):
    name = f"Has{method}{base.__name__}"
    globals()[name] = type(name, (base,), {method: lambda *args: mark() or 0})
    return globals()[name]


PLAIN = {
    "containers": [{1, 2}, frozenset("a"), range(1, 9, 2), slice(1, None), collections.deque([1], 3), (), ...],
    "dicts": (collections.OrderedDict(a=1), collections.defaultdict(list, a=[1]), collections.Counter("aab")),
    "numbers": [1j, 2**80, decimal.Decimal("1.5"), fractions.Fraction(1, 3), b"", b"\xff", bytearray(b"a")],
    "times": [datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.date.min, datetime.timedelta(1)],
    "zone": datetime.time(1, tzinfo=zoneinfo.ZoneInfo("UTC")),
    "names": [pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/a"), uuid.UUID(int=5), re.compile("a+", re.I)],
    "enums": [Colour.RED, Colour.MIXED, Access.READ | Access.WRITE, {Colour.RED}],
    "namespaces": [argparse.Namespace(lr=0.1, items=3), types.SimpleNamespace(a=Point(1)), array.array("i", [1])],
    "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2]), torch.__version__],
    "numpy": [np.float32(1.5), np.bool_(True), np.str_("a"), np.datetime64("2020"), np.dtype(">i2"), np.float16, int],
    "instances": Config([Config.Part("a"), {Config.Part("b"): Guarded(1)}, collections.deque([Guarded(2)])]),
    "subclasses": Config([History(a=Point(1, Guarded(3))), torch.sparse_coo]),
}


def write(folder, writer, **values):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sw.save(folder, **values) if writer == "ours" else dcp.save(values, checkpoint_id=folder)
    CALLS.clear()


@pytest.mark.parametrize("writer", ["ours", "torch"])
def test_plain_data_and_ordinary_instances_load(tmp_path, writer):
    write(tmp_path, writer, value=Config(PLAIN))
    loaded = sw.load(tmp_path, value=None)["value"].parts
    assert CALLS == [] and loaded == PLAIN and repr(loaded["numpy"]) == repr(PLAIN["numpy"])
    assert loaded["dicts"][1].default_factory is list and type(loaded["subclasses"].parts[0]) is History


@pytest.mark.filterwarnings("error")
def test_arrays_tensors_and_generators_load_and_a_save_says_nothing(tmp_path):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(["ab"]), np.array([Config(1), None]), np.zeros((0, 2))]
    arrays += [np.ones(2, [("a", "i1"), ("b", "f8", (2,)), ("c", "O")]), np.ones(1, np.dtype("i1,f8", align=True))]
    arrays += [np.ones(1, "i1,f8")[0], np.array([3], "m8[s]")]
    weight, image = nn.Parameter(torch.ones(2)), torch.arange(6).view(2, 3).t()
    weight.decays = image.label = Point(1)
    tensors = [weight, image, image[1], torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.uint16), torch.ones(0)]
    drawers = [random.Random(1), np.random.RandomState(1), np.random.default_rng(1)]
    drawers.append(np.random.Generator(np.random.Philox(1)))
    generator, cycle = torch.Generator().manual_seed(1), Config()
    cycle.parts = [cycle]
    others = {"best": torch.ones(2).max(0), "point": Point(torch.ones(1)), **PLAIN}
    sw.save(tmp_path, value=Config([arrays, tensors, drawers, generator, cycle]), **others)

    loaded = sw.load(tmp_path, best=None, point=None)
    new_arrays, new_tensors, new_drawers, new_generator, new_cycle = loaded["value"].parts
    assert [(x.dtype, repr(x)) for x in new_arrays] == [(x.dtype, repr(x)) for x in arrays]
    assert_close([new_tensors, loaded["best"], loaded["point"]], [tensors, others["best"], others["point"]])
    assert type(new_tensors[0]) is nn.Parameter and new_tensors[0].decays == new_tensors[1].label == Point(1)
    assert new_tensors[1].untyped_storage().data_ptr() == new_tensors[2].untyped_storage().data_ptr()
    assert [each.random() for each in new_drawers] == [each.random() for each in drawers]
    assert torch.equal(new_generator.get_state(), generator.get_state()) and new_cycle.parts[0] is new_cycle


@pytest.mark.filterwarnings("error")
def test_configs_and_schedulers_load(tmp_path):
    transformers = pytest.importorskip("transformers")
    configs = [transformers.LlamaConfig(num_hidden_layers=3), transformers.GenerationConfig(max_new_tokens=4)]

    def scheduler():
        optimizer, kinds = torch.optim.SGD(mlp().parameters(), 0.1), torch.optim.lr_scheduler
        parts = [kinds.OneCycleLR(optimizer, 1, 9), kinds.MultiStepLR(optimizer, [2]), kinds.CyclicLR(optimizer, 0, 1)]
        return kinds.SequentialLR(optimizer, [*parts, kinds.LambdaLR(optimizer, functools.partial(max, 1))], [1, 2, 3])

    saved, other = scheduler(), scheduler()
    saved.last_epoch = 2
    sw.save(tmp_path, configs=configs, scheduler=saved)
    assert sw.load(tmp_path, scheduler=other)["configs"] == configs and other.state_dict() == saved.state_dict()


def instance(cls, **attributes):
    made = cls.__new__(cls)
    vars(made).update(attributes)
    return made


def with_attribute(name, value):
    tensor = torch.ones(1)
    vars(tensor)[name] = value
    return tensor


def saved_bytes(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


CALLABLE, OBJECTS = Guarded(0), np.array([None])
HOOKED = (*torch.ones(1).__reduce_ex__(2)[1][:5], collections.OrderedDict({0: CALLABLE}))
REFUSED = {
    "a function": (Reduces(mark, (1,)), "mark"),
    "a function as a value": (Config(mark), "mark"),
    "a class that is called": (Reduces(Guarded, (1,)), "Guarded"),
    "a class as a value": (Config([Guarded]), "Guarded"),
    "a class as a factory": (Config(collections.defaultdict(Guarded)), "Guarded"),
    "an instance as a factory": (Config(collections.defaultdict(CALLABLE)), "Guarded"),
    "a method of a class": (Reduces(Guarded.__call__, ()), "mark"),
    "a method by its dotted name": (Reduces(Guarded.__init__, (CALLABLE, 1)), "Guarded.__init__"),
    "a bound method": (CALLABLE.run, "getattr"),
    "a partial": (functools.partial(mark), "partial"),
    "__new__": (object.__new__(having("__new__")), "Has__new__"),
    "__setstate__": (instance(having("__setstate__"), a=1), "Has__setstate__"),
    "__del__": (having("__del__")(), "Has__del__"),
    "a dict's __setitem__": (Config(having("__setitem__", dict)(a=1)), "Has__setitem__"),
    "a list's __init__": (Config(instance(having("__init__", list))), "Has__init__"),
    "a key's __hash__": (Config({having("__hash__")(): 1}), "Has__hash__"),
    "__hash__ within a key": (Config({(Config.Part(globals()["Has__hash__object"]()),)}), "Has__hash__"),
    "an attribute over a method": (instance(Guarded, run=CALLABLE), "Guarded.*method run"),
    "an attribute over a tensor's method": (Config(with_attribute("copy_", CALLABLE)), "Tensor.*method copy_"),
    "an instance that is iterated": (Reduces(set, (CALLABLE,)), "Guarded"),
    "an instance as a number": (Reduces(torch.Size, ([CALLABLE],)), "Guarded"),
    "an instance within a namespace": (Reduces(dict, (types.SimpleNamespace(keys=CALLABLE),)), "Guarded"),
    "an enum's _missing_": (Reduces(Colour, (7,)), "Colour"),
    "a tensor's hook": (Reduces(torch._utils._rebuild_tensor_v2, HOOKED), "Guarded"),
    "a tensor's maker": (Reduces(torch._tensor._rebuild_from_type_v2, (mark, torch.Tensor, (), {})), "mark"),
    "a nested torch.load": (Reduces(torch.storage._load_from_bytes, (saved_bytes(Reduces(mark, ())),)), "from_bytes"),
    "a nested pickle": (Reduces(pickle.loads, (pickle.dumps(Reduces(mark, ())),)), "loads"),
    "an array of objects": (np.array([Reduces(mark, ())]), "mark"),
    "an array over raw bytes": (Reduces(np.ndarray, ((1,), "O", bytes(8))), "ndarray"),
}


@pytest.mark.parametrize("writer", ["ours", "torch"])
@pytest.mark.parametrize("case", REFUSED)
def test_anything_else_is_refused_by_name(tmp_path, case, writer):
    value, name = REFUSED[case]
    write(tmp_path, writer, model=mlp().state_dict(), value=value)
    model = mlp(1)
    with pytest.raises(sw.FormatError, match=f"value in .* needs .*{name}.*add_safe_globals"):
        sw.load(tmp_path, model=model, value=None)
    assert CALLS == []
    assert_close(model.state_dict(), mlp(1).state_dict())


def archive_of(data, *more):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in ("data.pkl", *more):
            archive.writestr(f"archive/{name}", data)
    return buffer


def test_crafted_pickles_change_no_class_and_import_no_module(tmp_path, monkeypatch):
    (tmp_path / "not_imported_yet.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    here, change = __name__.encode(), b"N}Vchanged\nK\x01s\x86b."
    flagless = (3, "|", None, None, None, -1, -1, 0)
    for data, cause in [
        (b"cnot_imported_yet\nThing\n)\x81.", "has not imported"),
        (b"(i" + here + b"\nmark\n.", "mark"),
        (b"(c" + here + b"\nGuarded\nK\x01o.", "Guarded"),
        (b"c" + here + b"\nConfig\n" + change, "changes"),
        (b"cfractions\nFraction\n" + change, "changes"),
        (b"c" + here + b"\nColour\nK\x01\x85R" + change, "changes"),
        (pickle.dumps(Reduces(Guarded.__init__, ()), 4), "Guarded.__init__"),
        (pickle.dumps(Reduces(np.dtype, ("O8", False, True), flagless), 2), "contradicts"),
        (pickle.dumps(Reduces(*OBJECTS.__reduce__()[:2], (1, (9,), OBJECTS.dtype, False, [])), 2), "wrong number"),
        (pickle.dumps(Reduces(collections.defaultdict, (), (None, {"default_factory": CALLABLE})), 2), "no slot"),
    ]:
        with pytest.raises(Exception, match=cause):
            read_archive(archive_of(data))
    assert read_archive(archive_of(pickle.dumps(1), "constants.pkl")) == 1  # torch.load would take it for TorchScript.
    assert CALLS == [] and "not_imported_yet" not in sys.modules
    assert not any(hasattr(each, "changed") for each in (Config, fractions.Fraction, Colour.RED))


def test_the_list_of_contents_calls_nothing_and_changes_no_class(tmp_path):
    write(tmp_path, "ours", step=1)
    for data, cause in [
        (pickle.dumps(Reduces(mark, ())), "needs .*mark"),
        (writing.metadata_bytes(Reduces(Guarded, (1,))), "needs .*Guarded"),
        (b"ctorch.distributed.checkpoint.metadata\nMetadata\nN}Vchanged\nK\x01s\x86b.", "damaged"),
    ]:
        (tmp_path / ".metadata").write_bytes(data)
        with pytest.raises(sw.FormatError, match=cause):
            sw.load(tmp_path)
    sw.save(tmp_path, step=2)  # A save reads it too.
    assert CALLS == [] and not hasattr(dcp.Metadata, "changed") and sw.load(tmp_path) == {"step": 2}


def test_a_tensors_record_and_our_own_records_call_nothing(tmp_path):
    save, pickled = torch.save, inventory._pickled
    with mock.patch.object(torch, "save", lambda _, file: save(Reduces(mark, ()), file)):
        write(tmp_path, "torch", weight=torch.ones(2))
    with pytest.raises(sw.FormatError, match=r"weight in .* needs .*mark"):
        sw.load(tmp_path, weight=None)
    for key in ("version", "ranks", "contents", "python_random_state"):
        replaced = lambda name, value, key=key: pickled(name, CALLABLE if name == f"shardwise.{key}" else value)  # noqa: E731
        with mock.patch.object(inventory, "_pickled", replaced):
            write(tmp_path, "ours", step=1)
        with pytest.raises(sw.FormatError, match=key):
            sw.load(tmp_path)
        assert CALLS == []


def test_stored_state_replaces_no_method_of_an_object_or_a_tensor(tmp_path):
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters()), 1)
    write(tmp_path, "torch", scheduler={"load_state_dict": CALLABLE})
    with pytest.raises(sw.FormatError, match="would replace a method of scheduler"):
        sw.load(tmp_path, scheduler=scheduler)
    state = scheduler.optimizer.state_dict() | {"state": {0: {"history": [CALLABLE]}}}
    write(tmp_path, "torch", optimizer=state)
    with pytest.raises(sw.FormatError, match="Guarded, which the optimizer would call"):
        sw.load(tmp_path, optimizer=scheduler.optimizer)
    write(tmp_path, "ours", weight=with_attribute("copy_", CALLABLE))
    with pytest.raises(sw.FormatError, match="would replace a method"):
        sw.load(tmp_path, weight=None)
    assert CALLS == []


class Restoring:
    def __setstate__(self, state):
        vars(self).update(state, restored=True)


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_a_save_warns_and_allowing_makes_it_load(tmp_path):
    value = [instance(Restoring, act=nn.ReLU), Config(torch.ones(1).as_subclass(Tagged)), np.matrix([[1]])]
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=r"value is saved, but .*\[.*Restoring\]"):
        warnings.simplefilter("error")
        sw.save(tmp_path, value=value)
    with torch.serialization.safe_globals([Restoring]), pytest.raises(sw.FormatError, match="ReLU"):
        sw.load(tmp_path)
    with torch.serialization.safe_globals([Restoring, nn.ReLU, Tagged, np.matrix]), warnings.catch_warnings():
        warnings.simplefilter("error")
        restoring, config, matrix = sw.load(tmp_path)["value"]
        sw.save(tmp_path, value=value)
    assert vars(restoring) == {"act": nn.ReLU, "restored": True} and type(config.parts) is Tagged
    assert type(matrix) is np.matrix and matrix.tolist() == [[1]]


def test_what_one_rank_refuses_all_refuse(ranks, tmp_path):
    def run():
        write(tmp_path, "ours", model=mlp(), value=Reduces(print, ()) if dist.get_rank() else 0)
        model = mlp(1)
        with pytest.raises(sw.FormatError, match=r"needs builtins\.print"):
            sw.load(tmp_path, model=model)
        assert_close(model.state_dict(), mlp(1).state_dict())

    ranks(2, run)
