"""Cancel, pause and retry, and what a run tells of itself."""

import asyncio

from callboard import Context, Workflow

from tests.behaviour.stage import PATIENCE, conflict, entered, finish, states


def pair(name="w"):
    return Workflow(name).step("a", "work").step("b", "work", after="a")


def nested():
    return Workflow("top").sub_workflow("sub", Workflow("middle").sub_workflow("sub", pair("bottom")))


async def run_states(engine):
    return [run.state for run in (await engine.list_runs()).items]


async def test_a_cancel_stops_handlers_and_reaches_every_descendant(engine, stage):
    stage.hold("a")
    run = await engine.submit(nested().step("tidy", "work", after="sub", condition="always"))
    await stage.reached("a")
    await run.cancel()
    await stage.interrupted("a")
    view = await run.wait(PATIENCE)
    assert (view.error, states(view)) == ("cancelled by user", {"sub": "cancelled", "tidy": "cancelled"})
    assert (await run_states(engine), stage.calls) == (["cancelled"] * 3, ["a"])
    assert [await conflict(call()) for call in (run.cancel, run.pause, run.resume)] == ["ended"] * 3


async def test_a_pause_lets_attempts_finish_starts_none_and_outlives_a_restart(start, stage):
    stage.hold("a")
    engine = await start()
    run = await engine.submit(nested())
    await stage.reached("a")
    await run.pause()
    stage.release("a")
    (bottom,) = (await engine.list_runs(name="bottom")).items
    await entered(engine.run(bottom.id), "b", "ready")

    engine = await start()
    assert await run_states(engine) == ["paused"] * 3
    await finish(engine, Workflow("other").step("later", "work"))
    assert stage.calls == ["a", "later"]
    await engine.run(run.id).resume()
    assert (await engine.run(run.id).wait(PATIENCE)).state == "completed"
    assert stage.calls == ["a", "later", "b"]


async def test_a_retry_keeps_what_completed_and_goes_through_the_top_run(start, stage):
    stage.broken.add("b")
    failed = await finish(await start(), nested().gate("go", after="sub"))
    assert failed.state == "failed" and "NonRetryable: b broke" in failed.error
    stage.broken.clear()
    engine = await start()
    run = engine.run(failed.id)
    assert await conflict(engine.run(failed.steps["sub"].child_id).retry()) == "child"
    await run.retry()
    assert await conflict(run.retry()) == "not_ended"
    await run.approve("go")
    view = await run.wait(PATIENCE)
    assert (view.state, view.error, view.retry_count) == ("completed", None, 1)
    assert (await run_states(engine), stage.calls) == (["completed"] * 3, ["a", "b", "b"])
    assert len(set(stage.keys["b"])) == 1
    assert await conflict(run.retry()) == "completed"


async def test_cancelling_a_steps_job_fails_the_step(engine, stage):
    stage.hold("a")
    run = await engine.submit(pair())
    await engine.job((await run.get()).steps["a"].job_id).cancel()
    assert (await run.wait(PATIENCE)).error == "step 'a' failed: job was cancelled"


async def test_history_has_every_attempt_and_decision_and_events_follows_it_live(app, start):
    @app.task(retry_delay=0)
    async def flaky(ctx: Context):
        if ctx.attempt == 1:
            raise OSError("no route")

    async def follow(run):
        return [event async for event in run.events()]

    engine = await start()
    run = await engine.submit(Workflow("w").step("a", flaky).gate("go", after="a"))
    following = asyncio.create_task(follow(run))
    await entered(run, "go", "waiting_approval")
    await engine.list_runs()
    await run.approve("go", by="ops")
    followed = await following
    assert [(event.subject, event.step, event.state) for event in followed] == [
        ("run", None, "running"),
        ("step", "a", "ready"),
        ("step", "a", "running"),
        ("step", "a", "retrying"),
        ("step", "a", "running"),
        ("step", "a", "completed"),
        ("step", "go", "waiting_approval"),
        ("decision", "go", "approved"),
        ("step", "go", "completed"),
        ("run", None, "completed"),
    ]
    assert (followed[3].error, followed[7].by) == ("OSError: no route", "ops")
    assert [event.number for event in followed] == list(range(1, 11))
    view = await run.get()

    run = (await start()).run(run.id)
    assert (await run.get(), await follow(run)) == (view, followed)
    for after in range(12):
        assert await run.history(after) == followed[after:]


async def test_analysis_finds_the_slow_path_and_diagrams_show_the_states(engine):
    workflow = (
        Workflow("w")
        .gate("open")
        .sleep("short", 0, after="open")
        .sleep("long", 0.03, after="short")
        .sleep("beside", 0, after="open")
    )
    run = await engine.submit(workflow)
    assert "waiting_approval" in await run.diagram()
    await run.approve("open")
    await run.wait(PATIENCE)
    analysis = await run.analyze()
    assert analysis.critical_path == ["open", "short", "long"]
    assert analysis.levels == [["open"], ["short", "beside"], ["long"]]
    assert analysis.durations["long"] >= 0.0299
    assert analysis.durations[analysis.bottleneck] == max(analysis.durations.values())
    dot = await run.diagram("dot")
    assert dot.startswith("digraph") and dot.count("->") == 3
