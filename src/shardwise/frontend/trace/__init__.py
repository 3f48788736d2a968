"""Running a step once on fake tensors, and recording its operators. Start at `tracer.py`."""
