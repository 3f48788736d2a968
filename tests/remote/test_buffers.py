import torch

from shardwise.remote import buffers
from shardwise.remote.tensors import restore, snapshot


def test_memory_is_used_again_only_once_every_view_of_it_has_gone():
    tensor = restore(*snapshot(torch.ones(2**18 + 1)))
    address, view = tensor.data_ptr(), tensor[5:].numpy()
    del tensor
    other = restore(*snapshot(torch.zeros(2**18 + 1)))
    assert other.data_ptr() != address and view.all()
    del view
    assert restore(*snapshot(other)).data_ptr() == address


def test_only_so_much_is_kept(monkeypatch):
    monkeypatch.setattr(buffers, "_MAX_KEPT_BYTES", 5 * 2**20)
    for extra in range(8):
        buffers.new_buffer(2**20 + extra)
    assert 2**20 < sum(map(len, buffers._freed)) <= 5 * 2**20
