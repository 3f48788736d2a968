"""What torchrun starts for each rank of `shardwise run`. The script takes this module's place as `__main__`."""

import sys

from shardwise.cli import rank

if __name__ == "__main__":
    rank.main(sys.argv[1:])
