"""What keeps memory and turns small: fan-outs that run only so far ahead, and are stopped in slices."""

import asyncio

import pytest
from callboard import App, Engine, Workflow
from callboard.actors.parking import child_orders
from callboard.actors.runtime import turns
from callboard.persistence.store import Deposed
from callboard.testing import TestEngine
from callboard.workflow.rules import compensation, fan_out

from tests.actors.leader_rig import until


@pytest.fixture
def app():
    app = App()

    @app.task
    async def double(number: int) -> int:
        return 2 * number

    @app.task(limits=[app.limit("one", concurrent=1)])
    async def limited(number: int) -> int:
        return number

    return app


@pytest.mark.parametrize(("task", "queued", "factor"), [("double", 5, 2), ("limited", 30, 1)])
async def test_a_fan_out_runs_only_so_far_ahead_unless_a_limit_could_block_it(
    app, monkeypatch, task, queued, factor
):
    monkeypatch.setattr(fan_out, "MOST_UNCLAIMED", 5)
    async with TestEngine(app) as engine:
        await engine.pause_queue("default")
        run = await engine.submit(Workflow("fan").fan_out("all", task, items_from="n"), {"n": [*range(30)]})
        await engine.settle()
        assert (await run.get()).steps["all"].fan_out.active == queued
        await engine.resume_queue("default")
        assert (await engine.finish(run)).context["all"]["results"] == [factor * n for n in range(30)]


@pytest.mark.parametrize("of_workflows", [False, True])
async def test_a_large_fan_out_is_stopped_over_several_batches_and_nothing_starts_meanwhile(
    rig, monkeypatch, of_workflows
):
    monkeypatch.setattr(turns, "STOPS_PER_BATCH", 4)
    monkeypatch.setattr(child_orders, "ORDERS_PER_BATCH", 4)
    engine, target = await rig.start(), Workflow("child").step("inner", "t") if of_workflows else "t"
    run = await engine.submit(Workflow("fan").fan_out("all", target, items_from="n"), {"n": [*range(30)]})
    await rig.settle()
    before = len(rig.store.batches)
    await run.cancel()
    assert await rig.claim() == []
    assert (await run.wait()).state == "cancelled"
    assert len(rig.store.batches) - before >= 7
    assert (await engine.stats()).jobs == {"cancelled": 30}


async def test_a_crash_part_way_through_stopping_a_fan_out_starts_none_of_the_rest(rig, monkeypatch):
    monkeypatch.setattr(turns, "STOPS_PER_BATCH", 4)
    engine = await rig.start()
    run = await engine.submit(Workflow("fan").fan_out("all", "t", items_from="n"), {"n": [*range(30)]})
    await run.cancel()
    rig.store.refusal = Deposed("as a crash")
    assert rig.hub.turns.stopping
    await engine.close()
    rig.store.refusal = None
    engine = await rig.start()
    assert await rig.claim() == []
    assert (await engine.run(run.id).wait()).state == "cancelled"


async def undoing_four_at_once(rig, monkeypatch, children):
    monkeypatch.setattr(compensation, "CHILDREN_AT_ONCE", 4)
    engine, child = await rig.start(), Workflow("child").step("inner", "t", compensate="undo")
    workflow = Workflow("fan").fan_out("all", child, items_from="n").gate("go", after="all")
    run = await engine.submit(workflow, {"n": [*range(children)]})
    await rig.report(await rig.claim())
    await run.cancel()
    return run


async def test_only_so_many_children_are_undone_at_once(rig, monkeypatch):
    run = await undoing_four_at_once(rig, monkeypatch, children=10)
    for size in (4, 4, 2):
        wave = await rig.claim()
        assert len(wave) == size
        await rig.report(wave)
    assert (await run.get()).state == "compensated"


async def test_running_ahead_does_not_cap_how_many_items_run_at_once(monkeypatch):
    monkeypatch.setattr(fan_out, "MOST_UNCLAIMED", 5)
    app, all_running = App(), asyncio.Barrier(30)

    @app.task
    async def meet(number: int) -> None:
        await all_running.wait()

    async with Engine(":memory:", app) as engine:
        run = await engine.submit(Workflow("fan").fan_out("all", meet, items_from="n"), {"n": [*range(30)]})
        assert (await run.wait(timeout=30)).state == "completed"


async def test_a_child_that_is_slow_to_undo_does_not_hold_up_the_others(rig, monkeypatch):
    run = await undoing_four_at_once(rig, monkeypatch, children=20)
    slow, undone = await rig.claim(1), 0
    while others := await rig.claim():
        assert len(others) <= 3
        undone += len(others)
        await rig.report(others)
    assert undone == 19
    await rig.report(slow)
    assert (await run.get()).state == "compensated"


async def nested_and_mid_attempt(rig):
    """A run, its child and its grandchild, whose one job a cancel must let finish."""
    engine, workflow = await rig.start(), Workflow("low").step("inner", "t", compensate="undo")
    for name in ("middle", "top"):
        workflow = Workflow(name).sub_workflow("below", workflow)
    ids = [(await engine.submit(workflow)).id]
    for _ in range(2):
        ids.append((await engine.run(ids[-1]).get()).steps["below"].child_id)
    await rig.report(await rig.claim(), "released")
    return [engine.run(id) for id in ids]


async def test_a_restart_does_not_resume_the_children_of_a_run_that_was_paused_while_stopping(rig):
    runs = await nested_and_mid_attempt(rig)
    await runs[0].cancel()
    await runs[0].pause()
    before = [await run.history() for run in runs]
    engine = await rig.start()
    assert [await engine.run(run.id).history() for run in runs] == before
    assert await rig.claim() == []


async def test_a_cancel_reaches_a_paused_run_beneath_one_that_is_already_stopping(rig):
    top, middle, low = await nested_and_mid_attempt(rig)
    await middle.cancel()
    await low.pause()
    await top.cancel()
    assert len(await rig.claim()) == 1


async def test_cancelling_a_paused_fan_out_reaches_its_children_a_few_at_a_time(rig, monkeypatch):
    monkeypatch.setattr(child_orders, "ORDERS_PER_BATCH", 1)
    engine, child = await rig.start(), Workflow("child").step("inner", "t")
    run = await engine.submit(Workflow("fan").fan_out("all", child, items_from="n"), {"n": [*range(10)]})
    await run.pause()
    await run.cancel()
    assert (await run.wait()).state == "cancelled"
    for child in (await engine.list_runs(parent_id=run.id)).items:
        states = [event.state for event in await engine.run(child.id).history() if event.subject == "run"]
        assert states == ["running", "paused", "stopping", "running", "cancelled"]


@pytest.mark.parametrize("call", ["detach", "reconcile"])
async def test_taking_back_a_workers_jobs_answers_its_waiting_claim(rig, call):
    await rig.start()
    claim = asyncio.ensure_future(rig.claim(wait=3600))
    await until(lambda: rig.hub.dispatcher.claims)
    await (rig.work.detach("w") if call == "detach" else rig.work.reconcile("w", []))
    assert await asyncio.wait_for(claim, 5) == []


async def test_a_task_that_no_worker_serves_is_named_however_many_were_before_it(rig, caplog):
    engine = await rig.start()
    for number in range(60):
        await engine.enqueue(f"task{number}")
    rig.hub.dispatcher.warn_of_unserved()
    await engine.enqueue("misspelt")
    rig.hub.dispatcher.warn_of_unserved()
    assert caplog.text.count("No worker serves") == 61


async def test_a_large_family_leaves_memory_whole_and_can_be_retried(rig):
    engine, child = await rig.start(), Workflow("child").step("inner", "t")
    run = await engine.submit(Workflow("fan").fan_out("all", child, items_from="n"), {"n": [*range(10)]})
    assert len(rig.hub.runs) == 11
    await run.cancel()
    await rig.evict()
    assert not rig.hub.runs
    await run.retry()
    await rig.report(await rig.claim())
    assert (await run.get()).state == "completed"


async def test_a_grandchilds_undoable_result_is_cached_once_the_top_run_completes(rig):
    engine, workflow = await rig.start(), Workflow("low").step("inner", "t", compensate="undo", cache=True)
    for name in ("middle", "top"):
        workflow = Workflow(name).sub_workflow("below", workflow)
    await engine.submit(workflow)
    await rig.settle()
    await rig.report(await rig.claim())
    assert (await (await engine.submit(workflow)).wait(timeout=20)).state == "completed"


async def test_jobs_that_recovery_stops_keep_no_lease(rig, monkeypatch):
    monkeypatch.setattr(turns, "STOPS_PER_BATCH", 4)
    engine = await rig.start()
    run = await engine.submit(Workflow("fan").fan_out("all", "t", items_from="n"), {"n": [*range(30)]})
    await rig.claim()
    await run.cancel()
    rig.store.refusal = Deposed("as a crash")
    await engine.close()
    rig.store.refusal = None
    assert (await (await rig.start()).run(run.id).wait()).state == "cancelled"
    assert not rig.hub.leases.held
