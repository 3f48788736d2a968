"""`.check`, which compares a plan with plain PyTorch. Start at `paths.py`, which calls `check.py`."""
