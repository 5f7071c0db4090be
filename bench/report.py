"""Turn samples into medians, spreads and ratios, and those into tables."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from .cases import CASES
from .entrants import ENTRANTS
from .tables import Table
from .trials import Trial

Row = dict[str, Any]

# Each column's heading, the row's key and the number's format.
RATES = [("steps/s", "steps_per_second", ",.0f"), ("spread", "spread", ".0%"), ("seconds", "seconds", ".3f")]
LATENCIES = [("p50 ms", "p50_ms", ".2f"), ("spread", "spread", ".0%"), ("p99 ms", "p99_ms", ".2f")]
RATIO = [("ratio", "ratio", ".2f")]
BYTES = [("bytes an item", "bytes_per_item", ",.0f")]
GROWTH = [
    ("time growth", "seconds_growth", ".1f"),
    ("peak MB", "peak_mb", ".0f"),
    ("added MB", "added_mb", ".1f"),
    ("memory growth", "added_mb_growth", ".1f"),
]


def summarize(case_name: str, trials: Sequence[Trial]) -> dict[str, Any]:
    case = CASES[case_name]
    rows = [_medians(trial, "p50_ms" if case.one_at_a_time else "steps_per_second") for trial in trials]
    measured = [row for row in rows if row["samples"]]

    def speed(row: Row) -> float:
        return 1 / row["p50_ms"] if case.one_at_a_time else row["steps_per_second"]

    fastest = max(
        (row for row in measured if ENTRANTS[row["entrant"]].role == "peer"), key=speed, default=None
    )
    for row in measured:
        if fastest:
            row["ratio"] = speed(row) / speed(fastest)
        # Kept with the row, so that merging runs never divides a figure by one from another run.
        row["against"] = {
            other["entrant"]: speed(row) / speed(other)
            for other in measured
            if ENTRANTS[other["entrant"]].role != "ours"
        }
        smallest = next(other for other in measured if other["entrant"] == row["entrant"])
        for key in ("seconds", "added_mb"):
            if case.group == "scaling" and row is not smallest and smallest[key]:
                row[f"{key}_growth"] = row[key] / smallest[key]
    return {"fastest_peer": fastest["entrant"] if fastest else None, "rows": rows}


def _medians(trial: Trial, headline: str) -> Row:
    row = asdict(trial)
    if samples := row["samples"]:
        row |= {
            key: median(s[key] for s in samples) for key, value in samples[0].items() if value is not None
        }
        row["repeats"] = sum(sample["repeats"] for sample in samples)
        if len(figures := [sample[headline] for sample in samples]) > 1:
            row["spread"] = (max(figures) - min(figures)) / row[headline]
    return row


def describe_machine() -> str:
    processor = platform.processor() or platform.machine()
    if (listing := Path("/proc/cpuinfo")).exists():
        models = (line for line in listing.read_text().splitlines() if line.startswith("model name"))
        processor = next((line.partition(":")[2].strip() for line in models), processor)
    python = f"{platform.python_implementation()} {platform.python_version()}"
    load = f"load average {os.getloadavg()[0]:.1f} at the start"
    return f"{processor}, {os.cpu_count()} CPUs, {platform.system()}, {python}, {load}"


def describe_entrant(name: str) -> str:
    entrant = ENTRANTS[name]
    return f"{version(entrant.package)}; {entrant.settings}" if entrant.package else entrant.settings


def case_table(name: str, summary: dict[str, Any]) -> Table:
    case, peer = CASES[name], summary["fastest_peer"]
    columns = [
        *(LATENCIES if case.one_at_a_time else RATES),
        *(RATIO if peer else []),
        *(GROWTH if case.group == "scaling" else []),
        *(BYTES if case.counts_bytes else []),
    ]
    title = name + (f" (ratio: times the speed of {peer}, the fastest peer)" if peer else "")
    table = Table(title, ["entrant", case.unit, *(heading for heading, _, _ in columns)])
    for row in summary["rows"]:
        figures = (format(row[key], style) if key in row else "-" for _, key, style in columns)
        table.rows.append([row["entrant"], f"{row['size']:,}", *figures])
        who, rounds = f"{row['entrant']} at {row['size']:,}", len(row["samples"]) + len(row["failures"])
        for failure in dict.fromkeys(row["failures"]):
            table.notes.append(f"{who}, in {row['failures'].count(failure)} of {rounds} rounds, {failure}")
        if row.get("repeats"):
            table.notes.append(f"{who} ran a step again {row['repeats']} times")
    return table
