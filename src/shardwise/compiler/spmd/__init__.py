"""From a graph and its sharding to one rank's program: local operators, starts and waits, in a good order."""
