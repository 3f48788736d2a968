"""Costs, the search for the cheapest sharding, and the Plan that reports it."""
