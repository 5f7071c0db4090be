"""The critical path is the one that decided a run's end, on a clock that makes each figure exact."""

import pytest
from callboard import App, Context, NonRetryable, Workflow
from callboard.cli.output.reports import show_analysis
from callboard.testing import TestEngine

from tests.transport.rig import served, step


@pytest.fixture
async def engine():
    app = App()

    async def take(seconds):
        """A run's sleep follows the virtual clock, as `asyncio.sleep` does not."""
        await (await engine.submit(Workflow("time").sleep("passes", seconds))).wait()

    @app.task(name="work", retry_delay=7, jitter=0)
    async def work(ctx: Context):
        await take(ctx.payload.get("seconds", 1))
        if ctx.attempt <= ctx.payload.get("failures", 0):
            raise ConnectionError

    @app.task(name="refuse")
    async def refuse():
        await take(2)
        raise NonRetryable("no")

    async with TestEngine(app) as engine:
        yield engine


def split(analysis):
    """Each step on the path, with its waiting and its working."""
    waiting, working = analysis.critical_waiting, analysis.critical_working
    return [(name, round(waiting[name], 3), round(working[name], 3)) for name in analysis.critical_path]


async def analysis_of(engine, workflow):
    run = await engine.submit(workflow)
    await engine.finish(run)
    return await run.analyze()


async def test_a_step_that_waited_is_the_bottleneck_and_not_the_one_that_worked_longest(engine, capsys):
    workflow = (
        Workflow("w")
        .step("fetch", "work", payload={"seconds": 0.25})
        .step("render", "work", after="fetch", payload={"seconds": 1.5})
        .step("mail", "work", after="fetch", queue="mail", payload={"seconds": 0.25})
    )
    await engine.pause_queue("mail")
    run = await engine.submit(workflow)
    await engine.advance(11.95)
    assert split(await run.analyze()) == [("fetch", 0, 0.25), ("mail", 11.7, 0)]
    await engine.resume_queue("mail")
    await engine.finish(run)
    await engine.advance(100)
    analysis = await run.analyze()
    assert split(analysis) == [("fetch", 0, 0.25), ("mail", 11.7, 0.25)]
    assert (round(analysis.critical_seconds, 3), analysis.bottleneck) == (12.2, "mail")
    show_analysis(analysis)
    assert "mail (98% of the path): 11.7s waiting, 250ms working" in capsys.readouterr().out


async def test_the_time_between_attempts_is_waiting(engine):
    assert split(await analysis_of(engine, Workflow("w").step("a", "work", payload={"failures": 1}))) == [
        ("a", 7, 2)
    ]


async def test_a_fan_out_works_while_any_item_does(engine):
    workflow = Workflow("w", context={"list": [1, 2, 3]})
    workflow.fan_out("each", "work", items_from="list", payload={"failures": 1})
    assert split(await analysis_of(engine, workflow)) == [("each", 7, 2)]


async def test_what_a_child_run_waits_for_is_waiting(engine):
    child = Workflow("child").sleep("nap", 30).step("a", "work", after="nap").step("beside", "work")
    workflow = Workflow("w").sub_workflow("outer", Workflow("middle").sub_workflow("inner", child))
    assert split(await analysis_of(engine, workflow)) == [("outer", 30, 1)]


async def test_the_path_goes_through_a_skipped_step_without_naming_it(engine):
    workflow = Workflow("w").step("a", "work").step("skipped", "work", after="a", condition="on_failure")
    workflow.step("b", "work", after="skipped", condition="always")
    assert split(await analysis_of(engine, workflow)) == [("a", 0, 1), ("b", 0, 1)]


async def test_a_failure_decides_the_end_and_not_what_it_cancelled_and_a_rollback_is_counted_apart(engine):
    workflow = Workflow("w").step("a", "work", compensate="work").step("b", "refuse", after="a")
    analysis = await analysis_of(engine, workflow.sleep("nap", 60))
    assert (split(analysis), analysis.rollback_seconds) == ([("a", 0, 1), ("b", 0, 2)], 1)


async def test_the_time_before_a_run_is_retried_is_waiting(engine):
    run = await engine.submit(Workflow("w").step("a", "refuse"))
    await engine.advance(50)
    await run.retry()
    await engine.finish(run)
    assert split(await run.analyze()) == [("a", 48, 4)]


async def test_it_is_the_same_over_http():
    async with served() as api:
        run = await api.submit(step("a", config={"retry_delay_secs": 0}))
        (lease,) = await api.lease()
        await api.post("queues/default/pause")
        await api.report("fail", lease, error="down")
        times = {event.state: event.at for event in await api.engine.run(run).history()}
        analysis = await api.get(f"workflows/{run}/analysis")
    worked = (times["retrying"] - times["running"]).total_seconds()
    assert analysis["critical_working"] == {"a": pytest.approx(worked, abs=1e-5)}
    assert analysis["critical_waiting"]["a"] == pytest.approx(analysis["critical_seconds"] - worked, abs=1e-5)
