"""`.check`: a plan beside plain PyTorch."""
