from callboard import Workflow

from tests.behaviour.stage import PATIENCE, conflict, entered, finish, states


def trip():
    """flight -> seat (nothing to undo) -> {hotel, car} -> pay"""
    return (
        Workflow("trip")
        .step("flight", "work", compensate="undo")
        .step("seat", "work", after="flight")
        .step("hotel", "work", after="seat", compensate="undo")
        .step("car", "work", after="seat", compensate="undo")
        .step("pay", "work", after=["hotel", "car"], compensate="undo")
    )


def undos(stage):
    return [call for call in stage.calls if call.startswith("undo")]


async def test_a_rollback_reverses_the_dependencies_with_branches_side_by_side(engine, stage):
    stage.broken.add("pay")
    stage.hold("undo hotel", "undo car")
    run = await engine.submit(trip())
    await stage.reached("undo hotel", "undo car")
    stage.release("undo car")
    view = await entered(run, "car", "compensated")
    assert (view.state, view.status) == ("compensating", "running")
    assert (view.steps["hotel"].state, view.steps["flight"].state) == ("compensating", "completed")
    assert [await conflict(run.cancel()), await conflict(run.pause())] == ["compensating"] * 2
    stage.release("undo hotel")
    view = await run.wait(PATIENCE)
    assert (view.state, view.status) == ("compensated", "failed")
    assert view.error == "step 'pay' failed: NonRetryable: pay broke"
    assert list(states(view).values()) == ["compensated", "completed", "compensated", "compensated", "failed"]
    assert stage.undone == {"hotel": "hotel done", "car": "car done", "flight": "flight done"}
    assert undos(stage)[2:] == ["undo flight"]


async def test_a_failed_undo_holds_its_ancestors_and_retries_resume_it_then_go_forward(start, stage):
    stage.broken |= {"pay", "undo hotel"}
    view = await finish(await start(), trip())
    assert view.state == "compensation_failed"
    assert [view.steps[name].state for name in ("flight", "hotel", "car")] == [
        "completed",
        "compensation_failed",
        "compensated",
    ]
    assert view.steps["hotel"].compensation_error == "NonRetryable: undo hotel broke"

    stage.broken.clear()
    stage.calls.clear()
    run = (await start()).run(view.id)
    await run.retry()
    assert (await run.wait(PATIENCE)).state == "compensated"
    assert stage.calls == ["undo hotel", "undo flight"]
    await run.retry()
    assert (await run.wait(PATIENCE)).state == "completed"
    assert sorted(stage.calls[2:]) == ["car", "flight", "hotel", "pay", "seat"]

    # A key changes once its step has been undone, and only then.
    distinct = {name: len(set(stage.keys[name])) for name in ("flight", "hotel", "pay", "undo hotel")}
    assert distinct == {"flight": 2, "hotel": 2, "pay": 1, "undo hotel": 1}
    assert not set(stage.keys["hotel"]) & set(stage.keys["undo hotel"])


async def test_a_cancel_lets_an_undoable_attempt_finish_and_then_undoes_it(engine, stage):
    stage.hold("pay")
    run = await engine.submit(trip())
    await stage.reached("pay")
    await run.cancel()
    assert ((await run.get()).steps["pay"].state, undos(stage)) == ("running", [])
    stage.release("pay")
    view = await run.wait(PATIENCE)
    assert (view.state, view.status) == ("compensated", "cancelled")
    assert (undos(stage)[0], len(undos(stage))) == ("undo pay", 4)


async def test_nothing_is_undone_when_a_cancel_declines_it_or_a_failure_is_tolerated(engine, stage):
    run = await engine.submit(trip().gate("confirm", after="pay"))
    await entered(run, "confirm", "waiting_approval")
    await run.cancel(compensate=False)
    view = await run.wait(PATIENCE)
    assert (view.state, view.steps["pay"].state) == ("cancelled", "completed")

    stage.broken.add("mail")
    view = await finish(engine, trip().step("mail", "work", after="pay", on_failure="skip"))
    assert (view.state, undos(stage)) == ("completed_with_failures", [])


async def test_a_step_that_timed_out_is_of_unknown_outcome_and_is_undone_only_on_request(engine, stage):
    def charging(**options):
        return Workflow("w").step("pay", "work", compensate="undo", timeout=0.02, max_retries=0, **options)

    stage.hold("pay")
    view = await finish(engine, charging())
    assert (view.state, view.outcome_unknown, stage.undone) == ("failed", ["pay"], {})
    view = await finish(engine, charging(compensate_failed=True))
    assert (view.state, stage.undone) == ("compensated", {"pay": None})


async def test_a_rollback_goes_through_finished_children_in_order(start, stage):
    grandchild = Workflow("grandchild").step("deep", "work", compensate="undo")
    child = Workflow("child").step("inner", "work", compensate="undo")
    child.sub_workflow("below", grandchild, after="inner")
    workflow = (
        Workflow("w")
        .step("first", "work", compensate="undo")
        .sub_workflow("sub", child, after="first")
        .gate("confirm", after="sub")
    )
    run = await (await start()).submit(workflow)
    await entered(run, "confirm", "waiting_approval")
    engine = await start()
    await engine.run(run.id).reject("confirm")
    view = await engine.run(run.id).wait(PATIENCE)
    assert states(view) == {"first": "compensated", "sub": "compensated", "confirm": "failed"}
    assert undos(stage) == ["undo deep", "undo inner", "undo first"]
    assert [run.state for run in (await engine.list_runs()).items] == ["compensated"] * 3


async def test_a_child_that_cannot_be_undone_halts_its_parent_whatever_the_policy(engine, stage):
    child = Workflow("child").step("inner", "work", compensate="undo").step("last", "work", after="inner")
    workflow = Workflow("w").sub_workflow("sub", child, on_failure="continue").step("z", "work", after="sub")
    stage.broken |= {"last", "undo inner"}
    view = await finish(engine, workflow)
    assert (view.state, states(view)) == ("compensation_failed", {"sub": "failed", "z": "cancelled"})
    stage.broken.clear()
    await engine.run(view.id).retry()
    assert (await engine.run(view.id).wait(PATIENCE)).state == "compensated"
    assert stage.calls == ["inner", "last", "undo inner", "undo inner"]
