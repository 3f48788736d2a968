"""Time a click model's training step under shardwise and under TorchRec, and check that they agree.

26 tables of 100,000 x 64, bags of 0 to 10 ids, a global batch of 4,096, an MLP of 1664-256-1, and SGD, on two ranks.
TorchRec is skipped unless it can be imported. To put it beside this torch, in a folder of its own:

    pip install --no-deps --target peer torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 \\
        tqdm pyre-extensions typing-inspect mypy-extensions lightning-utilities pyvers orjson iopath portalocker
    PYTHONPATH=peer python benchmarks/clicks.py
"""

import argparse
import importlib.util
import re

from click_systems import OURS, PEERS, Clicks, tenfold
from contest import contest, print_times


def measure(ids, systems, options):
    with contest(Clicks(ids == "skewed"), options.link) as turns:
        for system in systems:
            turns.enter(system)
        turns.run(options.rounds)
    print_times(f"clicks, {ids} ids", turns.contenders)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ids", nargs="+", choices=["uniform", "skewed"], default=["uniform", "skewed"])
    parser.add_argument("--systems", default="", help="a regular expression on their names")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--link", help="put the ranks across a link of this rate, such as 1gbit; needs root")
    parser.add_argument("--tenfold", action="store_true", help="instead, time shardwise at ten times the rows (8 GB)")
    arguments = parser.parse_args()
    has_peer = importlib.util.find_spec("torchrec") is not None
    if not (has_peer or arguments.tenfold):
        print("TorchRec is not installed, so only shardwise runs. --help says how to install it.")
    peers, ours = ([each for each in side if re.search(arguments.systems, each.name)] for side in (PEERS, OURS))
    for kind in arguments.ids:
        for entered in [[each, tenfold(each)] for each in ours] if arguments.tenfold else [peers * has_peer + ours]:
            measure(kind, entered, arguments)
