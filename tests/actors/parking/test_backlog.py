"""A run whose only work is a job deep in a backlog leaves memory with that job."""

import pytest
from callboard import Workflow
from callboard.actors.leader import supervisor
from callboard.actors.paging import overflow
from callboard.actors.parking import child_orders
from callboard.actors.runtime import turns
from callboard.workflow.rules import fan_out, machine

from tests.actors.parking.test_families import WORKING, crash, fan


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    for name in ("WAITING_BYTES", "HEADS_BYTES", "PAGE_BYTES", "LEAST_PAGE_BYTES"):
        monkeypatch.setattr(overflow, name, 4096)
    monkeypatch.setattr(overflow, "SHORT_LANE", 0)


async def queued(rig, workflow=WORKING):
    engine = await rig.start()
    runs = [await engine.submit(workflow) for _ in range(20)]
    for _ in range(2):
        await rig.evict()
    assert len(rig.hub.runs) <= 5
    assert runs[-1].id not in rig.hub.runs
    return runs


async def drain(rig):
    """The runs of the jobs that were claimed, in order."""
    order = []
    await rig.settle()
    while claimed := await rig.claim():
        order += [each.run_id for each in claimed]
        await rig.report(claimed)
        await rig.settle()
    return order


@pytest.mark.parametrize("crashes", [False, True])
async def test_runs_come_back_for_their_jobs_their_commands_and_their_deadlines(rig, crashes):
    runs = await queued(rig)
    hurried = await rig.engine.submit(Workflow("hurried", timeout=100).step("inner", "t"))
    await runs[-1].cancel()
    await runs[-2].pause()
    if crashes:
        await crash(rig)
    await rig.evict()
    await rig.advance(100)
    assert await drain(rig) == [run.id for run in runs[:-2]]
    await rig.engine.run(runs[-2].id).resume()
    assert await drain(rig) == [runs[-2].id]
    assert "timed out" in (await rig.engine.run(hurried.id).get()).error
    assert (await rig.engine.stats()).runs == {"completed": 19, "cancelled": 1, "failed": 1}


async def test_jobs_that_were_barred_and_left_memory_start_once_the_orders_have_arrived(rig, monkeypatch):
    monkeypatch.setattr(child_orders, "ORDERS_PER_BATCH", 1)
    run, children = await fan(rig, WORKING, 20)
    await run.pause()
    assert await rig.claim() == []
    await rig.hub.journal.checkpointed()
    rig.hub.journal.evictor.evict_all()
    await run.resume()
    assert sorted(await drain(rig)) == children


async def test_the_job_of_an_aborted_run_does_not_start_after_a_crash(rig, monkeypatch):
    *others, last = await queued(rig)
    with monkeypatch.context() as patch:
        patch.setattr(machine, "set_paused", lambda *_: 1 / 0)
        patch.setattr(rig.hub.jobs, "stop", lambda *_: None)
        await last.pause()
    await crash(rig)
    assert await drain(rig) == [run.id for run in others]
    assert (await rig.engine.stats()).jobs == {"completed": 19, "cancelled": 1}


async def test_a_large_run_that_comes_back_stays_until_it_has_started_the_items_that_it_asked_to(
    rig, monkeypatch
):
    monkeypatch.setattr(supervisor, "LARGE_RUN_STEPS", 0)
    monkeypatch.setattr(fan_out, "MOST_UNCLAIMED", 2)
    engine = await rig.start()
    await engine.enqueue_many("t", [{}] * 20)
    run = await engine.submit(Workflow("fan").fan_out("all", "t", items_from="n"), {"n": [*range(6)]})
    for _ in range(3):
        await rig.evict()
    assert not rig.hub.runs
    with monkeypatch.context() as busy:  # As if other fan-outs took every batch's allowance.
        busy.setattr(turns, "ITEMS_PER_BATCH", 0)
        rig.hub.world.allowance = 0
        async with rig.hub.loader.holding([run.id]):
            pass
        for _ in range(2):
            rig.hub.runs.evict_unused()
        assert run.id in rig.hub.runs
    assert (await drain(rig)).count(run.id) == 6
    assert (await run.get()).state == "completed"
