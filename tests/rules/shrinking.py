"""Calls with a dimension cut down to no elements or to one, on simulated ranks beside eager."""

import warnings
from typing import NamedTuple

import torch
from plans import FREE_LINKS

import shardwise as sw


class Variant(NamedTuple):
    args: list
    cut: tuple  # The dimensions that were cut, each as (argument, dimension).

    def __str__(self):
        return " ".join(str(list(arg.shape)) for arg in self.args if torch.is_tensor(arg))


def variants(args, size):
    """Each dimension alone, and all those of one length together, since an operator may need them to agree."""
    places = [(index, dim) for index, arg in enumerate(args) if torch.is_tensor(arg) for dim in range(arg.ndim)]
    lengths = {(index, dim): args[index].shape[dim] for index, dim in places}
    cuts = [tuple(other for other in places if lengths[other] == lengths[place]) for place in places]
    cuts += [
        tuple(other for other in places if other[1] == place[1] and lengths[other] == lengths[place])
        for place in places
    ]
    cuts += [(place,) for place in places]
    for cut in dict.fromkeys([tuple(places), *cuts]):
        if any(lengths[place] > size for place in cut):
            yield Variant(_shrunk(args, cut, size), cut)


def _shrunk(args, cut, size):
    args = list(args)
    for index, dim in cut:
        args[index] = args[index].detach().narrow(dim, 0, min(size, args[index].shape[dim]))
    if size == 1:  # Otherwise nearly every index would be out of range.
        args = [arg.clamp(max=0) if torch.is_tensor(arg) and arg.dtype == torch.int64 else arg for arg in args]
    return args


def _copies(args):
    return [arg.detach().clone() if torch.is_tensor(arg) else arg for arg in args]


def pins_for(variant):
    """A dimension that was cut, so that a rank's piece is empty; and the longest one, so that work is really split."""
    places = [(i, dim) for i, arg in enumerate(variant.args) if torch.is_tensor(arg) for dim in range(arg.ndim)]
    longest = max(places, key=lambda place: variant.args[place[0]].shape[place[1]])
    return [{f"args.{index}": f"S{dim}"} for index, dim in dict.fromkeys([variant.cut[0], longest])]


def fault_of(function, variant, pins):
    """How the compiled call differs from eager's, or None. If eager raises, so must it."""

    def step(args):
        return function(*args)

    compiled = sw.compile(step, 2, backend="simulator", hardware=FREE_LINKS, pins=pins, fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = step(_copies(variant.args))
        except Exception as error:
            try:
                compiled(_copies(variant.args))
            except Exception:
                return None
            return f"only eager raises {error!r}"
        try:
            torch.testing.assert_close(compiled(_copies(variant.args)), expected, equal_nan=True)
        except Exception as error:
            return repr(error)
    return None
