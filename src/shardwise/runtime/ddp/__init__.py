"""`sw.DistributedDataParallel`: what torch's DDP computes, with sharded state. Start at `wrapper.py`."""
