"""What keeps memory and turns small: packed parked runs, and fan-outs that run only so far ahead."""

import asyncio

import pytest
from callboard import App, Engine, Workflow
from callboard.actors import hub
from callboard.persistence.store import Deposed
from callboard.testing import TestEngine
from callboard.workflow import items, rollback
from callboard.workflow.packing import is_packed


@pytest.fixture
def app():
    app = App()

    @app.task
    async def double(number: int) -> int:
        return 2 * number

    @app.task
    async def undo(result: int) -> None:
        assert result == 8

    @app.task(limits=[app.limit("one", concurrent=1)])
    async def limited(number: int) -> int:
        return number

    return app


def gated():
    workflow = Workflow("gated").step("first", "double", compensate="undo")
    workflow = workflow.gate("review", after="first", timeout=3600, on_timeout="approve")
    return workflow.step("last", "double", after="review")


def packed(engine, run):
    return is_packed(engine._leader.hub.supervisors[run.id].run)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("ending", ["read", "approve", "time out", "cancel"])
async def test_a_parked_run_is_packed_and_goes_on_as_it_was(app, restart, ending):
    async with TestEngine(app) as engine:
        run = await engine.submit(gated(), {"number": 4})
        await engine.settle()
        before = await run.get()
        await (engine.restart() if restart else engine.advance(10))
        assert [gate.step for gate in (await engine.list_gates()).items] == ["review"]
        assert packed(engine, run)
        if ending == "read":
            assert await run.get() == before
        elif ending == "cancel":
            await run.cancel()
            assert (await engine.finish(run)).state == "compensated"
        else:
            await (run.approve("review") if ending == "approve" else engine.advance(3600))
            done = await engine.finish(run)
            assert (done.state, done.context["last"]) == ("completed", 8)
            assert done.steps["first"] == before.steps["first"]


@pytest.mark.parametrize(("task", "queued", "factor"), [("double", 5, 2), ("limited", 30, 1)])
async def test_a_fan_out_runs_only_so_far_ahead_unless_a_limit_could_block_it(
    app, monkeypatch, task, queued, factor
):
    monkeypatch.setattr(items, "MOST_UNCLAIMED", 5)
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
    monkeypatch.setattr(hub, "STOPS_PER_BATCH", 4)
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
    monkeypatch.setattr(hub, "STOPS_PER_BATCH", 4)
    engine = await rig.start()
    run = await engine.submit(Workflow("fan").fan_out("all", "t", items_from="n"), {"n": [*range(30)]})
    await run.cancel()
    rig.store.refusal = Deposed("as a crash")
    assert rig.hub.stopping
    await engine.close()
    rig.store.refusal = None
    engine = await rig.start()
    assert await rig.claim() == []
    assert (await engine.run(run.id).wait()).state == "cancelled"


async def test_children_are_undone_in_waves(rig, monkeypatch):
    monkeypatch.setattr(rollback, "CHILDREN_AT_ONCE", 4)
    engine, child = await rig.start(), Workflow("child").step("inner", "t", compensate="undo")
    workflow = Workflow("fan").fan_out("all", child, items_from="n").gate("go", after="all")
    run = await engine.submit(workflow, {"n": [*range(10)]})
    await rig.report(await rig.claim())
    await run.cancel()
    for size in (4, 4, 2):
        wave = await rig.claim()
        assert len(wave) == size
        await rig.report(wave)
    assert (await run.get()).state == "compensated"


async def test_running_ahead_does_not_cap_how_many_items_run_at_once(monkeypatch):
    monkeypatch.setattr(items, "MOST_UNCLAIMED", 5)
    app, all_running = App(), asyncio.Barrier(30)

    @app.task
    async def meet(number: int) -> None:
        await all_running.wait()

    async with Engine(":memory:", app) as engine:
        run = await engine.submit(Workflow("fan").fan_out("all", meet, items_from="n"), {"n": [*range(30)]})
        assert (await run.wait(timeout=30)).state == "completed"
