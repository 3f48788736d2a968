"""Ordering a rank's program so that its collectives overlap with its work, and predicting how long it takes."""
