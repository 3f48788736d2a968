"""Prepares a rank of `shardwise run --no-python`, which puts this folder first on PYTHONPATH.

Python imports `sitecustomize` as it starts. This one takes its folder off the path, so that it does not act in child
processes too.
"""

import importlib
import importlib.util
import os
import sys

from shardwise.cli import rank

_FOLDER = os.path.dirname(__file__)

sys.path.remove(_FOLDER)
os.environ["PYTHONPATH"] = os.pathsep.join(x for x in os.environ["PYTHONPATH"].split(os.pathsep) if x != _FOLDER)
_own = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__) is not None:  # The machine's own, which this one has hidden.
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _own)
rank.prepare()
