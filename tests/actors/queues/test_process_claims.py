"""A worker is given no more process jobs than it has processes."""

import asyncio
import time
from pathlib import Path

import pytest
from callboard import App, Engine, RemoteWorker
from callboard.actors.contract.requests import WorkerProfile
from callboard.actors.worker import worker

from tests.actors.leader_rig import payloads
from tests.behaviour.stage import PATIENCE
from tests.transport.rpc.rig import WORKER, server_on

app = App()


@app.task(executor="process")
def crunch(gate: str) -> None:
    while not Path(gate).exists():
        time.sleep(0.005)


@app.task
async def quick() -> None: ...


@pytest.mark.parametrize("where", ["local", "following", "remote"])
async def test_the_rest_stay_in_the_queue_and_leave_the_slots_to_other_tasks(tmp_path, monkeypatch, where):
    monkeypatch.setattr(worker, "usable_cpus", lambda: 1)
    store, gate = tmp_path / "store.db", tmp_path / "gate"
    if where == "local":
        first = engine = Engine(store, app, concurrency=3, drain_timeout=0)
    else:
        first = server_on(store)
        engine = first._engine
    async with first:
        second = {
            "local": asyncio.Lock,
            "following": lambda: Engine(store, app, concurrency=3, drain_timeout=0),
            "remote": lambda: RemoteWorker(first.url, WORKER, app, concurrency=3, drain_timeout=0),
        }[where]()
        async with second:
            jobs = await engine.enqueue_many(crunch, [{"gate": str(gate)}] * 4)
            assert (await (await engine.enqueue(quick)).wait(PATIENCE)).state == "completed"
            assert [(await job.get()).state for job in jobs] == ["running", "pending", "pending", "pending"]
            urgent = await engine.enqueue(crunch, {"gate": str(gate)}, priority=9)
            gate.touch()
            views = [await job.wait(PATIENCE) for job in (jobs[0], urgent, *jobs[1:])]
            assert views == sorted(views, key=lambda view: view.started_at)


async def test_the_count_outlasts_a_change_of_leader_and_follows_every_ending(rig):
    async def claim():
        await rig.work.attach(
            WorkerProfile("w", None, (crunch.declaration,), 100, None, None, ("crunch",), 2)
        )
        return await rig.work.claim("w", 100, 30, 0)

    await (await rig.start()).enqueue_many("crunch", [{"n": n} for n in range(9)])
    held = await claim()
    engine = await rig.start()
    assert (payloads(held), await claim()) == ([0, 1], [])
    await rig.report(held[:1], "failed")
    await engine.job(held[1].job_id).cancel()
    assert payloads(await rig.work.claim("w", 100, 30, 0)) == [2, 3]
