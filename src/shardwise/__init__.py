"""Write a PyTorch step for one device; run it sharded on many."""
