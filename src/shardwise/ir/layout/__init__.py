"""Meshes, layouts, symbolic sizes, and the cheapest route between two layouts. Nothing here imports torch."""
