"""Deciding whether an earlier trace holds for a new call. There are two checks.

The *signature* is read before the step runs, by a walk from its arguments and its function. It finds the call's tensors
and state, and is the key under which traces are kept. Start at `signature.py`; `walker.py` has the walk.

A trace's own *guards* cover whatever else the step read. They are found by observing the code that runs while it is
traced. Start at `reads.py`; `observed.py` checks them.
"""
