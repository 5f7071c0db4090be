"""Runs each case in a fresh process on an empty store, and prints its figures as it ends."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

from ..features.table import STORES
from ..probes import number
from ..targets import Target
from ..trials import empty_place, run_module
from .cases import CASES

_SECONDS_TO_STOP = 30
_LOG_LINES = 12


def parse() -> argparse.Namespace:
    times = ", ".join(f"{name} ({case.seconds} s)" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench.load",
        description=__doc__,
        epilog=f"Cases, and their time on one store: {times}",
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="all of them by default")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after each case")
    parser.add_argument("--dir", type=Path, default=Path(__file__).parent.parent, help="for the SQLite files")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}: choose from {', '.join(CASES)}")
    if not options.scale > 0:
        parser.error("--scale must be above 0")
    if sys.platform != "linux":
        parser.error("this needs Linux: it reads memory and CPU time from /proc")
    return options


def measure(name: str, store: str, options: argparse.Namespace) -> dict[str, Any]:
    start, limit = time.monotonic(), CASES[name].time_limit(options.scale) + _SECONDS_TO_STOP
    try:
        with empty_place(options.dir, postgres=store == "postgres") as place:
            outcome = run_module(["bench.load.cases", name, str(options.scale)], place, limit)
            log = Path(place[0], "stderr.txt").read_text(errors="replace").splitlines()
    except (OSError, RuntimeError) as error:  # such as a full disk, or no PostgreSQL
        outcome, log = str(error), []
    if isinstance(outcome, str):
        outcome = {"figures": [], "failure": outcome}
    return {
        "case": name,
        "store": store,
        "seconds": time.monotonic() - start,
        "log": log[-_LOG_LINES:],
    } | outcome


def show(result: dict[str, Any]) -> list[str]:
    """Prints a case's figures, and gives its misses."""
    title, misses = f"{result['case']} on {result['store']}", []
    print(f"\n{title} ({result['seconds']:.0f} s)")
    for target in (Target(**figure) for figure in result["figures"]):
        shown = f"{target.figure:,}" if isinstance(target.figure, int) else number(target.figure)
        line = f"  {shown:>9}  {target.what}"
        if target.least is not None or target.most is not None:
            line += f"  [{target.bound}: {'met' if target.met else 'MISSED'}]"
            misses += [] if target.met else [f"{title}: {target.what}: {shown}, for {target.bound}"]
        print(line)
    if result["failure"]:
        print(f"  FAILED: {result['failure']}", *(f"  | {line[:300]}" for line in result["log"]), sep="\n")
    sys.stdout.flush()
    return misses


def main() -> int:
    options, results, misses = parse(), [], []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that processes and files are cleaned up
    for name in options.cases or CASES:
        for store in options.stores:
            results.append(measure(name, store, options))
            misses += show(results[-1])
            if options.json:
                options.json.write_text(json.dumps({"scale": options.scale, "cases": results}, indent=1))
    failed = [f"{result['case']} on {result['store']}" for result in results if result["failure"]]
    print(f"\n{len(results)} cases, scale {options.scale:g}: {len(failed)} failed, {len(misses)} missed")
    for line in [*(f"FAILED {title}" for title in failed), *(f"MISSED {miss}" for miss in misses)]:
        print(f"  {line}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
