"""Torch and Transformers make a million objects that never die. Each full collection would walk them all."""

import gc
from contextlib import contextmanager


@contextmanager
def lasting_imports():
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()
