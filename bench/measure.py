"""One measurement, in this process: python -m bench.measure ENTRANT CASE SIZE FOLDER [POSTGRES_URL]

It writes FOLDER/sample.json. Run it under a profiler to see where an entrant's time goes.
"""

import asyncio
import gc
import importlib
import json
import math
import resource
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter_ns

from .cases import CASES, Case
from .entrants import ENTRANTS, Entrant, Place
from .shapes import GRAPHS, WrongOutcome, check_results, check_stored, check_trace

WARM_UP = range(3)
SAMPLE_FILE = "sample.json"


@dataclass(frozen=True)
class Sample:
    seconds: float
    steps_per_second: float
    peak_mb: float
    added_mb: float
    """How far the peak rose while the clock ran."""
    repeats: int
    """Calls of a handler beyond each step's first."""
    p50_ms: float | None = None
    p99_ms: float | None = None
    bytes_per_item: float | None = None


async def measure(entrant: Entrant, case: Case, size: int, place: Place) -> Sample:
    module = importlib.import_module(f"bench.entrants.{entrant.module}")
    batches = [range(number, number + 1) for number in range(size)] if case.one_at_a_time else [range(size)]
    options = {**entrant.options, **({"count_bytes": True} if case.counts_bytes else {})}
    async with module.start(place, **options) as driver:
        run = getattr(driver, case.shape)
        await run(WARM_UP)
        gc.collect()
        idle_mb = peak_mb()
        bytes_before = driver.bytes_moved if case.counts_bytes else 0

        fetches, laps = [], []
        start = end = perf_counter_ns()
        for batch in batches:
            fetches.append(await run(batch))
            previous, end = end, perf_counter_ns()
            laps.append((end - previous) / 1e6)

        busy_mb = peak_mb()
        bytes_per_item = (driver.bytes_moved - bytes_before) / size if case.counts_bytes else None
        results = [result for fetch in fetches for result in await fetch()]

    graph = GRAPHS[case.shape](size)
    if case.shape == "enqueue":
        repeats = 0
        check_stored(size, results)
    else:
        repeats = check_trace(graph, start, end)
        check_results(graph, results, passed_along=entrant.passes_results)
    if repeats and entrant.role == "ours":
        raise WrongOutcome(f"{repeats} steps ran again, though nothing failed")
    seconds = (end - start) / 1e9
    percentiles = [_percentile(laps, 50), _percentile(laps, 99)] if case.one_at_a_time else [None, None]
    return Sample(
        seconds, len(graph) / seconds, busy_mb, busy_mb - idle_mb, repeats, *percentiles, bytes_per_item
    )


def _percentile(values: list[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def peak_mb() -> float:
    bytes_in_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_in_unit / 1e6


def main(name: str, case: str, size: str, folder: str, postgres_url: str | None = None) -> None:
    entrant, place = ENTRANTS[name], Place(Path(folder), postgres_url)
    run = importlib.import_module("uvloop").run if entrant.uvloop else asyncio.run
    sample = run(measure(entrant, CASES[case], int(size), place))
    (place.folder / SAMPLE_FILE).write_text(json.dumps(asdict(sample)))


if __name__ == "__main__":
    main(*sys.argv[1:])
