"""One capacity probe, in this process: python -m bench.capacity PROBE SCALE FOLDER

It writes its figures to FOLDER/sample.json.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from callboard import App, Engine, Workflow
from callboard.persistence.open import open_store

from .entrants import embedded
from .features.faces import Awaited
from .features.workloads import Lap, expect, order
from .measure import SAMPLE_FILE, peak_mb
from .shapes import ORDER, Result, expected_result, trace

Figures = dict[str, float]
QUIET_SECONDS = 5
"""Long enough for the two checkpoints after which finished work has left memory."""
FLUSH_SECONDS = 0.005
SLOW_FLUSH_SLOTS = 2000


class Stalls:
    """The longest that a task which is ready has had to wait for the loop, in each phase."""

    def __init__(self, phase: str) -> None:
        self.phase = phase
        self.longest_ms: Figures = defaultdict(float)

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._watch())
        await asyncio.sleep(0)
        yield
        await self.enter(self.phase)
        watcher.cancel()

    async def enter(self, phase: str) -> None:
        await asyncio.sleep(0.005)  # so that a stall which has just ended counts for the phase that had it
        self.phase = phase

    async def _watch(self) -> None:
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            key = f"{self.phase}_stall_ms"
            self.longest_ms[key] = max(self.longest_ms[key], (time.perf_counter() - due) * 1000)


async def churn(store: str, scale: float) -> Figures:
    """Order runs, 200 at a time. A checkpoint comes every few waves."""
    wave, stalls, peaks = 200, Stalls("checkpoint"), []
    waves = max(5, round(1_000_000 * scale / len(ORDER) / wave + 0.5))
    async with Engine(store, embedded.app) as engine, stalls.watching():
        for _ in range(waves):
            await order(Lap(Awaited(engine), wave, seed=0))
            trace.clear()
            peaks.append(peak_mb())
    return {
        "finished_steps": waves * wave * len(ORDER),
        "early_mb": peaks[waves // 5],
        "late_mb": peaks[-1],
        **stalls.longest_ms,
    }


async def fan_out(store: str, scale: float) -> Figures:
    count, app, stalls = round(100_000 * scale), App(), Stalls("start")
    joined = asyncio.Event()

    @app.task
    async def item(number: int) -> Result:
        if number in (count // 10, count - 1):
            stalls.phase = "end" if number == count - 1 else "items"
        return expected_result(number, "item")

    @app.task
    async def join(results: list[Result]) -> int:
        joined.set()
        return len(results)

    def fan(task: Any) -> Any:
        return Workflow("fan").fan_out("item", task, items_from="numbers").fan_in("join", join, after="item")

    context = {"numbers": list(range(count))}
    async with Engine(store, app) as engine, stalls.watching():
        run = await engine.submit(fan(item), context)
        await joined.wait()
        await stalls.enter("read")
        views = [await run.wait()]
        await stalls.enter("end")
        await asyncio.sleep(QUIET_SECONDS)
        await stalls.enter("read_stored")
        views.append(await run.get())

        await stalls.enter("start")
        waiting = await engine.submit(fan(embedded.UNSERVED), context)
        queued, before = 0, -1
        while not queued or queued > before:  # until it has made all the jobs that it is going to
            await asyncio.sleep(0.5)
            queued, before = sum(queue.pending for queue in await engine.list_queues()), queued
        await stalls.enter("cancel")
        await waiting.cancel()
        expect((await waiting.wait()).state, "cancelled", "the cancelled run")
        await asyncio.sleep(QUIET_SECONDS)
    for view in views:
        expect(view.context["item"]["results"], [expected_result(n, "item") for n in range(count)], "results")
    return {"fan_out_items": count, **stalls.longest_ms}


class SlowFlush:
    """A store whose every commit takes longer, as on a network disk."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def commit(self, batch: Any) -> None:
        await self._store.commit(batch)
        await asyncio.sleep(FLUSH_SECONDS)


async def slow_flush(store: str, scale: float) -> Figures:
    async def rate(engine: Engine) -> float:
        async with engine:
            lap = Lap(Awaited(engine), max(2, round(10_000 * scale)), seed=0)
            return await order(lap) / lap.seconds

    slow = SlowFlush(await open_store(f"{store}-slow"))
    return {
        "usual_flush_rate": await rate(Engine(store, embedded.app)),
        "slow_flush_rate": await rate(Engine(slow, embedded.app, concurrency=SLOW_FLUSH_SLOTS)),
    }


PROBES = {probe.__name__: probe for probe in (churn, fan_out, slow_flush)}


async def main(probe: str, scale: str, folder: str) -> None:
    figures = await PROBES[probe](str(Path(folder, "callboard.db")), float(scale))
    Path(folder, SAMPLE_FILE).write_text(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
