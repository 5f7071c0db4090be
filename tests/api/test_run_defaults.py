"""Defaults that show only as time passes, on the virtual clock."""

import logging
from datetime import timedelta

import pytest
from callboard import App, Context, NonRetryable, NotFound, Workflow, at
from callboard.testing import TestEngine

DAY = timedelta(days=1)
app = App()


@app.task
async def fine(*_):
    pass


@app.task
async def broken(*_):
    raise NonRetryable("out of\nstock")


@app.task(max_retries=2, retry_delay=3 * DAY, jitter=0)
async def dun(ctx: Context):
    ctx.progress(await ctx.enqueue(fine))
    raise OSError


@pytest.mark.parametrize(
    ("options", "days"), [({}, 6), ({"retry_delay": 5 * DAY}, 10), ({"retry_max_delay": DAY}, 2)]
)
async def test_only_a_cap_that_was_chosen_shortens_a_retry_delay(options, days):
    async with TestEngine(app) as engine:
        began = engine.now()
        await engine.finish(await engine.enqueue(dun, **options), 30 * DAY)
        assert engine.now() - began == days * DAY


async def test_a_handlers_default_key_lasts_as_long_as_its_own_job():
    async with TestEngine(app, retention=DAY) as engine:
        job = await engine.enqueue(dun)
        await engine.advance(2 * DAY)
        with pytest.raises(NotFound):
            await engine.job((await job.get()).progress).get()
        await engine.restart()
        await engine.finish(job, 30 * DAY)
        assert len(engine.calls_to(fine)) == 1


def saga(undo):
    return Workflow("w").step("a", fine, compensate=undo).step("b", broken, after="a")


async def logged(caplog, workflow, then=None):
    async with TestEngine(app) as engine:
        run = await engine.submit(workflow, {"n": "text"})
        if then is not None:
            await engine.settle()
            await getattr(run, then)()
        await engine.finish(run)
    return [each for each in caplog.records if each.name == "callboard.runs"], run.id


@pytest.mark.parametrize(
    ("workflow", "cause"),
    [
        (Workflow("w", timeout=5).gate("g"), "failed: workflow timed out after 5s"),
        (Workflow("w").gate("g", timeout=5), "gate timeout"),
        (Workflow("w").step("a", fine, when=at("n").gt(1)), "step 'a' failed"),
        (saga(fine), "compensated: step 'b' failed"),
        (saga(broken), "step 'a' could not be undone"),
    ],
)
async def test_a_run_that_fails_logs_one_error(caplog, workflow, cause):
    (record,), run_id = await logged(caplog, workflow)
    assert (record.levelno, record.run) == (logging.ERROR, run_id)
    assert cause in record.getMessage() and "\n" not in record.getMessage()


@pytest.mark.parametrize(
    ("workflow", "then", "levels"),
    [
        (Workflow("w").step("a", fine), None, []),
        (Workflow("w").step("a", fine, compensate=fine).gate("g"), "cancel", []),
        (Workflow("w").step("a", fine).step("b", broken, on_failure="skip"), None, ["WARNING"]),
        (saga(fine), "retry", ["ERROR", "ERROR"]),
        (saga(broken), "retry", ["ERROR", "ERROR"]),
        (
            Workflow("w")
            .sub_workflow("undone", Workflow("child").step("a", fine, compensate=fine))
            .step("b", broken, after="undone"),
            None,
            ["ERROR"],
        ),
    ],
)
async def test_each_ending_is_logged_at_its_own_level(caplog, workflow, then, levels):
    records, _ = await logged(caplog, workflow, then)
    assert [record.levelname for record in records] == levels
