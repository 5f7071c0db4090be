"""A run with very many steps starts, stops, is retried, undone and shown a slice at a time."""

import asyncio

import pytest
from callboard import Conflict, Workflow
from callboard.actors.runtime import turns
from callboard.actors.service import large_runs
from callboard.actors.service.view_builders import run_view
from callboard.workflow.rules import advance, compensation

from tests.actors.parking.test_families import crash

WIDTH = 30


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(advance, "STEPS_PER_TURN", 4)
    monkeypatch.setattr(compensation, "STEPS_AT_ONCE", 4)
    monkeypatch.setattr(turns, "ITEMS_PER_BATCH", 4)
    monkeypatch.setattr(turns, "STOPS_PER_BATCH", 4)
    monkeypatch.setattr(large_runs, "STEPS_PER_SLICE", 4)


def wide(**options):
    workflow = Workflow("wide")
    for number in range(WIDTH):
        workflow.step(f"s{number}", "t", **options)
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


async def test_a_gate_that_a_cancel_has_yet_to_reach_takes_no_decision(rig):
    run = await (await rig.start()).submit(wide().gate("go"))
    await rig.settle()
    await run.cancel()
    assert rig.hub.runs[run.id].run.step("go").state == "waiting_approval"
    with pytest.raises(Conflict, match="can no longer be reached: it is cancelled"):
        await run.approve("go")


async def work(rig):
    """Completes every job, and gives their steps in order."""
    steps = []
    await rig.settle()
    while claimed := await rig.claim():
        steps += [each.step for each in claimed]
        await rig.report(claimed)
        await rig.settle()
    return steps


@pytest.mark.parametrize("crashes", [False, True])
async def test_a_rollback_takes_several_batches_and_undoes_each_step_once(rig, crashes):
    run = await (await rig.start()).submit(wide(compensate="undo"))
    await rig.settle()
    await rig.report(await rig.claim())
    await rig.settle()
    await rig.report(await rig.claim(), "refused", error="no")
    assert 0 < rig.hub.runs[run.id].run.undoing < WIDTH / 2
    if crashes:
        await crash(rig)
    assert sorted(await work(rig)) == sorted(f"s{number}" for number in range(WIDTH))
    assert (await rig.engine.run(run.id).get()).state == "compensated"


async def undone_chain(rig):
    """Only its first step was undone. The rest completed, and are reset only because they follow it."""
    workflow = Workflow("chain", timeout=100).step("kept", "t").step("s0", "t", compensate="undo")
    for number in range(1, WIDTH):
        workflow.step(f"s{number}", "t", after=f"s{number - 1}")
    run = await (await rig.start()).submit(workflow.gate("end", after=f"s{WIDTH - 1}"))
    await work(rig)
    await run.reject("end")
    assert await work(rig) == ["s0"]
    assert (await run.get()).state == "compensated"
    return run


@pytest.mark.parametrize("crash_after", [None, 0, 1, WIDTH // 2])
async def test_a_retry_takes_several_batches_and_a_crash_changes_nothing(rig, crash_after):
    run = await undone_chain(rig)
    await run.retry()
    steps = rig.hub.runs[run.id].run.steps
    if crash_after is not None:
        while sum(step.state == "pending" for step in steps) < crash_after:
            await rig.hub.journal.flushed()
            await asyncio.sleep(0)
        await rig.hub.journal.flushed()
    assert steps[1].state == "compensated"
    if crash_after is not None:
        await crash(rig)
    assert await work(rig) == [f"s{number}" for number in range(WIDTH)]
    await rig.advance(100)
    assert "timed out" in (await rig.engine.run(run.id).get()).error


@pytest.mark.parametrize("stop", ["cancel", "deadline"])
async def test_a_stop_in_the_middle_of_a_retry_takes_effect_after_it(rig, stop):
    run = await undone_chain(rig)
    await run.retry()
    assert rig.hub.runs[run.id].run.to_reset is not None
    await (run.cancel() if stop == "cancel" else rig.advance(100))
    await rig.advance(0)
    assert await work(rig) == []
    view = await run.get()
    assert view.state == ("cancelled" if stop == "cancel" else "failed")
    assert {step.state for name, step in view.steps.items() if name != "kept"} == {"cancelled"}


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
