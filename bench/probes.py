"""Run the capacity probes of `capacity.py`, once each, and tabulate their figures."""

import argparse
import sys
import time

from .tables import Table
from .trials import empty_place, run_module

# Each probe's function in `capacity.py`.
PROBES = {"slow-flush": "slow_flush", "churn": "churn", "stalls": "fan_out"}
_LIMITS_PER_PROBE = 5

LABELS = {
    "usual_flush_rate": "order, steps/s",
    "slow_flush_rate": "order with 5 ms added to every commit, steps/s",
    "finished_steps": "Finished steps",
    "early_mb": "Finished: peak MB after a fifth of them",
    "late_mb": "Finished: peak MB after all",
    "checkpoint_stall_ms": "Longest stall meanwhile, checkpoints included, ms",
    "fan_out_items": "Fan-out items",
    "start_stall_ms": "Longest stall as it starts, ms",
    "items_stall_ms": "Longest stall while its items run, ms",
    "end_stall_ms": "Longest stall as it ends, ms",
    "read_stall_ms": "Longest stall reading its result, ms",
    "read_stored_stall_ms": "Longest stall reading it back from the store, ms",
    "cancel_stall_ms": "Longest stall cancelling it, ms",
}


def measure_capacity(names: list[str], options: argparse.Namespace, failures: list[str]) -> dict[str, float]:
    figures = {}
    for name in names:
        with empty_place(options.dir, postgres=False) as place:
            start, limit = time.monotonic(), options.time_limit * _LIMITS_PER_PROBE
            outcome = run_module(["bench.capacity", PROBES[name], str(options.scale)], place, limit)
        print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
        if isinstance(outcome, str):
            failures.append(f"{name}: {outcome}")
        else:
            figures |= outcome
    return figures


def number(value: float) -> str:
    return format(value, ",.0f" if value >= 100 else ".1f" if value >= 3 else ".2f")


def capacity_tables(figures: dict[str, float]) -> list[Table]:
    rows = [[label, number(figures[key])] for key, label in LABELS.items() if key in figures]
    return [Table("Capacity", ["", "measured"], rows)] if rows else []
