"""SIGKILL at random instants, with hundreds of runs in flight. CALLBOARD_TEST_KILLS sets how often."""

import asyncio
import os
import signal
from collections import Counter
from random import Random

import anyio
import pytest

from tests.crash.victim import ORDER_STEPS

KILLS = int(os.environ.get("CALLBOARD_TEST_KILLS", "15"))
CALLERS = 300


async def everything(listing, **filters):
    page = await listing(limit=100, **filters)
    items = page.items
    while page.next_cursor:
        page = await listing(limit=100, cursor=page.next_cursor, **filters)
        items += page.items
    return items


@pytest.mark.timeout(120 + 5 * KILLS)
async def test_no_kill_loses_a_run_doubles_a_join_or_repeats_a_recorded_step(site):
    random = Random(0)
    orders = list(range(CALLERS))
    acknowledged, seen, begun = {}, [], Counter()
    in_flight = []

    for kill in range(KILLS):
        # Small checkpoints make it likely that a kill falls in one.
        site.launch(
            orders=orders.copy(),
            callers=CALLERS,
            dawdle=0.004,
            checkpoint_rows=random.choice([50, 500, 4096]),
        )
        if kill % 5 == 4:
            # While it opens the store and recovers.
            await site.until(lambda: site.notes("opening"))
            await anyio.sleep(random.random() * 0.06)
        else:
            steps = random.randrange(150, 1200)
            await site.until(lambda steps=steps: len(site.notes("began")) >= steps)
        assert site.end() == -signal.SIGKILL

        for order, id in site.notes("acknowledged"):
            assert acknowledged.setdefault(order, id) == id
        for (order,) in site.notes("finished"):
            orders[order % CALLERS] = order + CALLERS
        began = [job_id for _, job_id, _, _ in site.notes("began")]
        assert len(set(began)) == len(began)
        begun.update(began)
        seen += site.notes("saw")
        in_flight.append(len(site.notes("acknowledged")) - len(site.notes("finished")))

    assert max(in_flight) >= 200 and max(begun.values()) > 1
    async with site.inspect() as engine:
        live = await everything(engine.list_runs, state="running")
    site.launch()
    ends = {run.id for run in live}
    await site.until(lambda: ends <= {run for name, _, run, _ in site.notes("began") if name == "confirm"})
    assert site.end(signal.SIGTERM) == 0
    seen += site.notes("saw")

    async with site.inspect() as engine:
        views = await asyncio.gather(
            *[engine.run(run.id).get() for run in await everything(engine.list_runs)]
        )
        runs = {run.id: run for run in views}
        jobs = await everything(engine.list_jobs)
    assert {run.state for run in runs.values()} == {"completed"}
    assert len({run.idempotency_key for run in runs.values()}) == len(runs)
    for order, id in acknowledged.items():
        assert [runs[id].context[step]["order"] for step in ORDER_STEPS] == [order] * 5
    assert Counter((job.run_id, job.step) for job in jobs) == {(id, s): 1 for id in runs for s in ORDER_STEPS}
    assert {(job.state, job.retry_count) for job in jobs} == {("completed", 0)}
    for job in jobs:
        endings = [attempt.ending for attempt in job.attempts]
        assert endings == ["lost"] * (job.delivery_count - 1) + ["completed"], "a recorded step ran again"
    assert set(begun) <= {job.id for job in jobs}
    assert all(begun[job.id] <= job.delivery_count for job in jobs), (
        "a handler began before its claim was stored"
    )
    for id, inputs in seen:
        assert {step: runs[id].context[step]["stamp"] for step in inputs} == inputs
    print(f"{KILLS} kills, {len(runs)} runs, {sum(job.delivery_count - 1 for job in jobs)} lost deliveries")
