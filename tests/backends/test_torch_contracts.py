"""What the back ends assume of torch. The tests of generated code, in test_inductor.py, hold the rest."""

import weakref

import pytest
import torch


def test_a_weak_reference_to_a_storage_lasts_as_long_as_its_memory():
    view = (tensor := torch.ones(4))[1:]
    reference = weakref.ref(tensor.untyped_storage())
    del tensor
    assert reference() is view.untyped_storage()
    del view
    assert reference() is None


def test_a_method_that_inductors_wrapper_lacks_cannot_be_overridden():
    from shardwise._torch import wrapper  # This checks all that it overrides.

    def write_preamble(self): ...

    with pytest.raises(ImportError, match=r'has no write_preamble.*backend="eager"'):
        wrapper._override(write_preamble)
