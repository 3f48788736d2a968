"""Deciding whether an earlier trace holds for a new call. Start at `signature.py`."""
