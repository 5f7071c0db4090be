"""Callboard as two processes on one store: this one, and one that opened the store first and so leads."""

import asyncio
import json
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from callboard import Engine

from .. import shapes
from ..shapes import Result, WrongOutcome, work
from . import Fetch, Place, embedded
from .embedded import app

CPU_CONCURRENCY = 8
"""Enough to have a job to compute while others are fetched: a busy interpreter makes each fetch slow."""


@app.task
def compute(number: int) -> Result:
    shapes.burn()
    return work(number, "job")


class Driver(embedded.Driver):
    async def _jobs_of(self, task: Any, numbers: range) -> Fetch:
        handles = await self.engine.enqueue_many(task, [{"number": number} for number in numbers])
        views = await asyncio.gather(*(handle.wait() for handle in handles))

        async def fetch() -> list[Any]:
            return [view.result for view in views]

        return fetch

    async def jobs(self, numbers: range) -> Fetch:
        return await self._jobs_of(embedded.job, numbers)


class Computing(Driver):
    async def jobs(self, numbers: range) -> Fetch:
        return await self._jobs_of(compute, numbers)


class TakingOver(Driver):
    """After the warm-up, signals the leader, and runs the job as soon as this process leads."""

    def __init__(self, engine: Engine, leader: asyncio.subprocess.Process, ending: signal.Signals) -> None:
        super().__init__(engine)
        self._leader, self._ending, self._warm = leader, ending, False

    async def jobs(self, numbers: range) -> Fetch:
        if self._warm:
            self._leader.send_signal(self._ending)
            while self.engine.role != "leader":
                await asyncio.sleep(0.001)
        self._warm = True
        return await super().jobs(numbers)


@asynccontextmanager
async def _leader(store: str, concurrency: int, trace: Path) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, store, str(concurrency), trace, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert process.stdout is not None
        if await process.stdout.readline() != b"leader\n":
            raise WrongOutcome("the other process does not lead")
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()
    if trace.exists():
        shapes.trace.extend(map(tuple, json.loads(trace.read_text())))


@asynccontextmanager
async def start(place: Place, computing: int = 0, ending: str | None = None) -> AsyncIterator[Driver]:
    """`computing` is the number of processes that run CPU-bound jobs. `ending` names the leader's signal."""
    store, trace = place.postgres_url or str(place.folder / "callboard.db"), place.folder / "trace.json"
    if computing == 1:
        async with Engine(store, app, concurrency=CPU_CONCURRENCY) as engine:
            yield Computing(engine)
    elif computing:
        async with (
            _leader(store, CPU_CONCURRENCY, trace),
            Engine(store, app, concurrency=CPU_CONCURRENCY) as engine,
        ):
            yield Computing(engine)
    else:
        async with _leader(store, 0, trace) as leader, Engine(store, app) as engine:
            yield Driver(engine) if ending is None else TakingOver(engine, leader, signal.Signals[ending])


async def _lead(store: str, concurrency: str, trace: str) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with Engine(store, app, concurrency=int(concurrency)) as engine:
        print(engine.role, flush=True)
        await stopping.wait()
    Path(trace).write_text(json.dumps(shapes.trace))


if __name__ == "__main__":
    asyncio.run(_lead(*sys.argv[1:]))
