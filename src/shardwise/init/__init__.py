"""Gives a model its first weights already sharded, so that no rank holds all of them.

`materialize.py` fills a model that was built on the meta device, and `build.py` runs a constructor for real. Both rest
on `on_demand.py`.
"""
