"""Plays seeds for as long as wanted, and prints what happened in them."""

import argparse
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count

from tests.simulation.dice import FAULTS
from tests.simulation.world import simulate

_MOST_VIOLATIONS = 10


def play(options, share):
    """Every seed that falls to this process. Gives their counts."""
    counts = Counter()
    deadline = options.minutes and time.monotonic() + 60 * options.minutes
    for seed in count(options.first + share, options.processes):
        if time.monotonic() > deadline if deadline else seed >= options.first + options.seeds:
            break
        try:
            dice = simulate(seed)
        except Exception as violation:
            dice = violation.dice
            counts["violations"] += 1
            print(f"Seed {seed} failed:", *traceback.format_exception(violation, limit=-4), flush=True)
        if options.trace:
            print(*dice.story(), sep="\n")
        if options.trace or options.digests:
            print(f"seed {seed} digest {dice.digest()}")
        counts.update(dice.counts, seeds=1)
        if counts["violations"] >= _MOST_VIOLATIONS:
            break
    return counts


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seeds", type=int, default=300, metavar="N")
    length.add_argument("--minutes", type=float, metavar="M")
    parser.add_argument("--from", type=int, default=0, dest="first", metavar="SEED")
    parser.add_argument("--processes", type=int, default=1, metavar="P")
    parser.add_argument("--trace", action="store_true", help="print everything that happens")
    parser.add_argument("--digests", action="store_true", help="print a digest of each seed's trace")
    options = parser.parse_args()
    if options.processes < 1:
        parser.error("--processes must be at least 1")

    if options.processes == 1:
        counts = play(options, 0)
    else:
        with ProcessPoolExecutor(options.processes) as pool:
            counts = sum(pool.map(partial(play, options), range(options.processes)), Counter())
    first = ("seeds", "violations", "runs", "jobs", "crashes")
    for group in (first, sorted(counts.keys() - {*first, *FAULTS}), FAULTS):
        print(*(f"{counts[name]:>11,}  {name}" for name in group), "", sep="\n")
    return 1 if counts["violations"] else 0


if __name__ == "__main__":
    sys.exit(main())
