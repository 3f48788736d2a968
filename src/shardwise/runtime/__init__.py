"""Finding the program for a call, and running it, on real or simulated ranks. Start at `dispatch.py`."""
