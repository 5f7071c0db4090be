"""What `--json` writes: merging several, and finding figures in one."""

import json
import sys
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Row = dict[str, Any]


def merge(files: list[Path]) -> Results:
    """Where two files measured the same thing, the later one stands. Ratios stay those of their own run."""
    merged: Results = {
        "runs": [],
        "entrants": {},
        "cases": {},
        "features": [],
        "capacity": {},
        "failures": [],
    }
    for file in files:
        try:
            _add(merged, json.loads(file.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"{file} cannot be read as the output of --json: {error!r}")
    return merged


def _add(merged: Results, new: Results) -> None:
    for key in ("runs", "failures"):
        merged[key] += new[key]
    for key in ("entrants", "capacity"):
        merged[key] |= new[key]
    merged["features"] = _replaced(merged["features"], new["features"], "feature", "face", "store")
    for name, summary in new["cases"].items():
        old = merged["cases"].get(name, summary)
        merged["cases"][name] = {
            "fastest_peer": summary["fastest_peer"] or old["fastest_peer"],
            "rows": _replaced(old["rows"], summary["rows"], "entrant"),
        }


def _replaced(old: list[Row], new: list[Row], *keys: str) -> list[Row]:
    again = [[row[key] for key in keys] for row in new]
    return [row for row in old if [row[key] for key in keys] not in again] + new


def rows_of(results: Results, case: str, entrant: str | None) -> list[Row]:
    """Those that have a figure, smallest first."""
    rows = results["cases"].get(case, {}).get("rows", [])
    return [row for row in rows if row["entrant"] == entrant and row["samples"]]


def fastest_peer(results: Results, case: str) -> Row | None:
    rows = rows_of(results, case, results["cases"].get(case, {}).get("fastest_peer"))
    return rows[0] if rows else None
