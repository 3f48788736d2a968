"""What `_torch/checkpoint.py` and `_torch/dataloader.py` assume of torch."""

import inspect
import io
import multiprocessing
import pickletools
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

from shardwise._torch import checkpoint, dataloader
from shardwise.io.checkpoint.metadata import parse_metadata


def names_in(value):
    torch.save(value, buffer := io.BytesIO())
    data = zipfile.ZipFile(buffer).read("archive/data.pkl")
    return [argument.replace(" ", ".") for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"]


def test_the_functions_that_a_tensors_pickle_names():
    tensor, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    for plain in (tensor, parameter, tensor.to_sparse(), tensor.to("meta"), tensor.to(torch.uint16)):
        assert names_in(plain)[0] in checkpoint.TENSOR_MAKERS
    assert checkpoint.dtype_of_storage_class(names_in(tensor)[1].removeprefix("torch.")) == torch.float32
    storage = checkpoint.typed_storage(tensor.untyped_storage(), torch.float32)
    assert checkpoint.TENSOR_MAKERS[names_in(tensor)[0]](storage, 1, (1,), (1,), False, {}).tolist() == [1]
    tensor.label = parameter.label = "a"
    assert [names_in(tensor)[0], names_in(parameter)[0]] == [
        checkpoint.TENSOR_WITH_STATE,
        checkpoint.PARAMETER_WITH_STATE,
    ]


def test_torchs_list_of_contents_holds_only_the_classes_that_we_know(tmp_path):
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"weight": torch.ones(2), "step": 1}, checkpoint_id=tmp_path)
    metadata, _ = parse_metadata((tmp_path / ".metadata").read_bytes())
    assert metadata.state_dict_metadata["weight"].properties.dtype == torch.float32


def test_a_worker_is_a_process_that_runs_the_loop_and_sets_its_handlers_first():
    with (
        mock.patch.object(multiprocessing.process.BaseProcess, "start", autospec=True, side_effect=OSError) as start,
        pytest.raises(OSError),
    ):
        iter(DataLoader([0], num_workers=1))
    assert dataloader.is_worker_loop(start.call_args.args[0]._target) and not dataloader.is_worker_loop(print)
    source = inspect.getsource(worker._worker_loop)
    assert source.index("signal_handling._set_worker_signal_handlers()") < source.index("init_fn(worker_id)")
