"""The live tensors of modules and optimizers once they are sharded, and what eager code can do with them.

- `sharded.py` defines `ShardedTensor`. `shards.py` cuts and joins shards, and `gather.py` makes tensors whole.
- `place.py` and `aliases.py` change the layout of a live tensor. `facts.py` records what is known about each.
- `eager_ops.py` runs operators on sharded tensors. `optimizers.py` and `gradients.py` serve eager training loops.
- `ledger.py`, `recipes.py` and `alone.py` let one rank read sharded state while the others do something else.
"""

# Importing these installs `Sharded.run_operator` and `ledger.make_plain`, which lower modules call.
from shardwise.tensor import (
    eager_ops,  # noqa: F401
    private,  # noqa: F401
)
