"""`sw.DistributedDataParallel`: DDP's meaning on sharded state. Start at `wrapper.py`."""
