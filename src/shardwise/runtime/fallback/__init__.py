"""Running what cannot be traced as Python, with the modules that it calls compiled. Start at `descent.py`."""
