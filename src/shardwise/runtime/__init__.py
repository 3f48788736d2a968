"""`sw.compile`: the stages joined up, and what happens at every call."""
