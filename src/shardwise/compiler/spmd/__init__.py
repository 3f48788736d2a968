"""From a graph and its sharding to the program that every rank runs: local operators, collectives and updates."""
