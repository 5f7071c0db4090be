"""Handlers that keep a process, its GIL or its slots busy."""

import asyncio
import time
from typing import Any

from callboard import Workflow

from ..features.workloads import expect
from . import ledger, tasks
from .rig import SLOTS, Rig

CHAIN_STEPS = 20
OVERLOAD = 5


async def _run_all(rig: Rig, task: Any, count: int, seconds: float) -> None:
    jobs = await rig.client.enqueue_many(task, [{"number": n, "seconds": seconds} for n in range(count)])
    views = await asyncio.gather(*(job.wait() for job in jobs))
    expect([view.result for view in views], list(range(count)), "the results")


async def cpu_handlers(rig: Rig, embedded: bool = False) -> None:
    await rig.start(embedded=embedded, standby_works=True)
    count = rig.size(100)
    async with rig.probed(f"{count} `def` jobs of 0.2 s CPU", room=False):
        await _run_all(rig, tasks.compute, count, 0.2)


async def gil_job(rig: Rig, embedded: bool = False) -> None:
    await rig.start(embedded=embedded)
    seconds = rig.size(10)
    async with rig.probed(f"A job holds the GIL for {seconds} s"):
        await asyncio.sleep(0.5)
        await _run_all(rig, tasks.hold_gil, 1, seconds)


async def process_slots(rig: Rig, embedded: bool = False) -> None:
    await rig.start(embedded=embedded)
    slow, quick = rig.size(1000, least=2 * SLOTS), rig.size(2000)
    await rig.client.enqueue_many(tasks.render, [{"number": n} for n in range(slow)])
    await ledger.reach("render", 1)
    async with rig.probed(f"{slow:,} process jobs wait"):
        start = time.monotonic()
        await rig.client.enqueue_many(tasks.instant, [{"number": n} for n in range(quick)], priority=100)
        await ledger.reach("instant", quick)
        rig.figure(f"{quick:,} instant jobs on another queue, s", time.monotonic() - start, most=8)


async def overload(rig: Rig) -> None:
    await rig.start()
    client, workflow, jobs = rig.client, Workflow("long").step("s0", tasks.work), 30 * SLOTS
    for step in range(1, CHAIN_STEPS):
        workflow.step(f"s{step}", tasks.work, after=f"s{step - 1}", payload={"step": step})

    await client.enqueue_many(tasks.work, [{"number": -1 - n} for n in range(jobs)])
    await ledger.reach("work", jobs)
    starts = [entry.at for entry in ledger.entries("work")]
    possible = (jobs - SLOTS) / (starts[-1] - starts[0]) / CHAIN_STEPS

    seconds, runs = rig.size(15, least=6), []
    async with rig.probed(f"Runs come at {OVERLOAD} times capacity", room=False):
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds:
            due = range(len(runs), int(elapsed * possible * OVERLOAD))
            runs += await asyncio.gather(*(client.submit(workflow, {"number": n}) for n in due))
            await asyncio.sleep(0.02)
        end = time.monotonic()
    window = seconds / 2
    finished = [
        entry.number // tasks.MOST_STEPS
        for entry in ledger.entries("work", jobs)
        if entry.number % tasks.MOST_STEPS == CHAIN_STEPS - 1 and end - window < entry.at <= end
    ]
    views = await asyncio.gather(*(runs[number].wait() for number in finished))
    expect({view.state for view in views} - {"completed"}, set(), "other endings than completed")
    rig.figure("Runs a second that the slots allow", possible)
    rig.figure("Runs a second offered", len(runs) / (end - start))
    rig.figure("Share of the possible runs that finish", len(finished) / window / possible, least=0.8)
