"""A run with very many steps starts, stops and is shown a slice at a time."""

import asyncio

import pytest
from callboard import Workflow
from callboard.actors.runtime import turns
from callboard.actors.service import large_runs
from callboard.actors.service.view_builders import run_view
from callboard.workflow.rules import advance

WIDTH = 30


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(advance, "STEPS_PER_TURN", 4)
    monkeypatch.setattr(turns, "ITEMS_PER_BATCH", 4)
    monkeypatch.setattr(turns, "STOPS_PER_BATCH", 4)
    monkeypatch.setattr(large_runs, "STEPS_PER_SLICE", 4)


def wide():
    workflow = Workflow("wide")
    for number in range(WIDTH):
        workflow.step(f"s{number}", "t")
    return workflow.step("last", "t", after=[f"s{number}" for number in range(WIDTH)])


@pytest.mark.parametrize("restart", [False, True])
async def test_steps_start_over_several_batches_and_each_once(rig, restart):
    run = await (await rig.start()).submit(wide())
    assert len(rig.hub.jobs) < WIDTH
    if restart:
        await rig.start()
    await rig.settle()
    claimed = await rig.claim()
    assert sorted(each.step for each in claimed) == sorted(f"s{number}" for number in range(WIDTH))
    await rig.report(claimed)
    await rig.report(await rig.claim())
    assert (await rig.engine.run(run.id).wait(20)).state == "completed"


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("begun", [False, True])
async def test_a_stop_takes_several_batches_in_which_only_others_jobs_start(rig, restart, begun):
    engine = await rig.start()
    run = await engine.submit(wide())
    if begun:
        await rig.settle()
    cancel = asyncio.create_task(run.cancel())
    other = asyncio.create_task(engine.enqueue("t", priority=-1))
    claimed = await asyncio.create_task(rig.claim(wait=20))
    assert [each.job_id for each in claimed] == [(await other).id]
    assert rig.hub.runs[run.id].run.live
    await cancel
    if restart:
        await rig.start()
    assert await rig.claim() == []
    view = await rig.engine.run(run.id).wait(20)
    assert (view.state, {step.state for step in view.steps.values()}) == ("cancelled", {"cancelled"})


@pytest.mark.parametrize("checkpoint", [False, True])
async def test_a_view_in_slices_shows_one_instant(rig, monkeypatch, checkpoint):
    id = (await (await rig.start()).submit(wide(), {"given": 1})).id
    await rig.settle()
    claimed, run = await rig.claim(), rig.hub.runs[id].run

    class BusyLoop:
        @staticmethod
        async def sleep(_):
            await rig.report([claimed.pop(0) for _ in claimed[:2]])
            if checkpoint:
                await rig.hub.journal.checkpointed()
            instants.append(run_view(rig.hub, run))

    instants = []
    monkeypatch.setattr(large_runs, "asyncio", BusyLoop)
    view = await large_runs.view_in_slices(rig.hub, run)
    assert view == instants[-1] != instants[0]
