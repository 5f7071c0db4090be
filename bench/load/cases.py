"""The table of cases, and one of them in this process: python -m bench.load.cases CASE SCALE FOLDER [URL]

It writes FOLDER/sample.json, with the figures that it got as far as, even if it fails.
"""

import asyncio
import json
import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from ..measure import SAMPLE_FILE
from . import backlogs, fairness, handlers, ledger, values
from .rig import Rig


@dataclass(frozen=True)
class Case:
    run: Callable[[Rig], Awaitable[None]]
    seconds: int
    """Roughly how long it takes at full size, on one store and two quiet cores."""

    def time_limit(self, scale: float) -> float:
        return 45 + 2.5 * self.seconds * max(scale, 0.5)


CASES = {
    "cpu-handlers": Case(handlers.cpu_handlers, 20),
    "cpu-handlers-embedded": Case(partial(handlers.cpu_handlers, embedded=True), 25),
    "gil-job": Case(handlers.gil_job, 15),
    "gil-job-embedded": Case(partial(handlers.gil_job, embedded=True), 15),
    "process-slots": Case(handlers.process_slots, 6),
    "process-slots-embedded": Case(partial(handlers.process_slots, embedded=True), 6),
    "overload": Case(handlers.overload, 20),
    "large-requests": Case(fairness.large_requests, 15),
    "many-queues": Case(fairness.many_queues, 20),
    "streams": Case(fairness.streams, 10),
    "children": Case(fairness.children, 40),
    "limit-backlog": Case(backlogs.limit_backlog, 25),
    "large-rate": Case(values.large_rate, 4),
    "large-value": Case(values.large_value, 15),
    "large-fan": Case(values.large_fan, 25),
    "large-chains": Case(values.large_chains, 25),
    "large-jobs": Case(values.large_jobs, 40),
    "stats": Case(fairness.stats, 90),
    "backlog": Case(backlogs.backlog, 420),
}


async def main(name: str, scale: str, folder: str, postgres_url: str | None = None) -> None:
    os.environ[ledger.FOLDER_VARIABLE] = folder
    case, failure = CASES[name], None
    async with AsyncExitStack() as stack:
        rig, limit = Rig(Path(folder), postgres_url, float(scale), stack), case.time_limit(float(scale))
        running = asyncio.create_task(case.run(rig))
        await asyncio.wait([running], timeout=limit)
        if not running.done():
            failure = f"not finished after {limit:.0f} s, at {_waiting_at(running)}"
            running.cancel()
        elif error := running.exception():
            failure = "".join(traceback.format_exception(error, limit=-3))[-2000:].strip()
        try:
            await asyncio.wait_for(rig.conclude(), 10)
        except TimeoutError:
            failure = failure or "no process leads at the end"
        sample = {"figures": [asdict(figure) for figure in rig.figures], "failure": failure}
        Path(folder, SAMPLE_FILE).write_text(json.dumps(sample))


def _waiting_at(task: asyncio.Task) -> str:
    frame = task.get_stack()[0]
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
