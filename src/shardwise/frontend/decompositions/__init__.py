"""Functions that a trace replaces with others, because they have no sharding rule or cannot be traced as they are.

`functions.py` and `operators.py` have the tables that frontend/trace/calls.py looks a call up in. A replacement takes
the original's arguments. It may return NotImplemented, and then the original is traced after all.
"""
