"""Fitting a rank's program into its memory budget, by recomputing values and by looping over pieces."""
