"""The benchmark's command line: take every measurement, round by round, and report."""

import argparse
import json
import math
import signal
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from tests.postgres import HOW_TO_GET_IT, find_binaries

from . import report
from .cases import CASES
from .entrants import ENTRANTS
from .trials import Trial, plan, take_sample

GROUPS = {
    group: [name for name, case in CASES.items() if group in (case.group, "all")]
    for group in ("peers", "scaling", "http", "processes", "all")
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python bench/run.py", description="Time Callboard and its peers.")
    add = parser.add_argument
    shapes = ", ".join([*CASES, *GROUPS])
    add("--shapes", nargs="+", default=["peers"], metavar="NAME", help=f"of {shapes} (default: peers)")
    add("--entrants", nargs="+", default=list(ENTRANTS), metavar="NAME", help=f"of {', '.join(ENTRANTS)}")
    add("--rounds", type=int, default=5, help="measurements behind each median (default: 5)")
    add("--scale", type=float, default=1.0, help="multiplies every size (default: 1)")
    add("--time-limit", type=float, default=60.0, metavar="SECONDS", help="for one measurement (default: 60)")
    add("--dir", type=Path, help="where the stores go; it must be on a real disk (default: bench/)")
    add("--json", type=Path, metavar="FILE", help="also write the summary and every sample to FILE")
    options = parser.parse_args()

    def chosen(words: Sequence[str], known: Collection[str]) -> list[str]:
        names = [name for word in words for name in word.split(",") if name]
        if unknown := [name for name in names if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(names))

    shapes = chosen(options.shapes, [*CASES, *GROUPS])
    options.shapes = list(dict.fromkeys(name for shape in shapes for name in GROUPS.get(shape, [shape])))
    options.entrants = chosen(options.entrants, ENTRANTS)
    # Not the temporary folder: that is often in memory, where a flush costs nothing.
    options.dir = (options.dir or Path(__file__).parent).resolve()
    if not all(0 < number < math.inf for number in (options.rounds, options.scale, options.time_limit)):
        parser.error("--rounds, --scale and --time-limit must be positive")
    for folder in [options.dir, *([options.json.parent] if options.json else [])]:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if options.json and options.json.is_dir():
        parser.error(f"{options.json} is a folder")
    return options


def run_rounds(cases: dict[str, list[Trial]], options: argparse.Namespace) -> None:
    for number in range(options.rounds):
        for trials in cases.values():
            # The order rotates, so that no entrant is always measured first.
            turn = number % len(trials)
            for trial in trials[turn:] + trials[:turn]:
                outcome = take_sample(trial, options.dir, options.time_limit)
                if isinstance(outcome, str):
                    trial.failures.append(outcome)
                else:
                    trial.samples.append(outcome)
                    outcome = f"{outcome.steps_per_second:,.0f} steps/s"
                label = f"{number + 1}/{options.rounds} {trial.case} {trial.entrant} {trial.size:,}"
                print(f"{label}: {outcome}", file=sys.stderr)


def main() -> int:
    options = parse_arguments()
    cases = {
        name: trials for name in options.shapes if (trials := plan(name, options.entrants, options.scale))
    }
    trials = [trial for planned in cases.values() for trial in planned]
    if not trials:
        sys.exit("None of those entrants runs any of those shapes.")
    needing = [trial.entrant for trial in trials if ENTRANTS[trial.entrant].needs_postgres]
    if needing and not find_binaries():
        sys.exit(f"{HOW_TO_GET_IT}. Or leave {needing[0]} out of --entrants.")
    machine = report.describe_machine()
    run_rounds(cases, options)

    summary = {
        "machine": machine,
        "rounds": options.rounds,
        "scale": options.scale,
        "entrants": {trial.entrant: report.describe_entrant(trial.entrant) for trial in trials},
        "cases": {name: report.summarize(name, planned) for name, planned in cases.items()},
    }
    report.show(summary)
    if options.json:
        options.json.write_text(json.dumps(summary, indent=2) + "\n")
    # A peer may hang now and then. Callboard may not, and a peer with no figure leaves the ratios in doubt.
    return int(any(not t.samples or (t.failures and ENTRANTS[t.entrant].role == "ours") for t in trials))


if __name__ == "__main__":
    # Unwind as for Ctrl-C, so that the measured process and PostgreSQL are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
