"""A first program's usual mistakes are named, and none looks like a hang."""

import asyncio
import operator

import pytest
from callboard import App, InvalidInput, NonRetryable, Workflow, at
from callboard.testing import TestEngine

from tests.actors.leader_rig import leader_rig, spin, until


async def test_waiting_for_a_task_that_nobody_serves_is_logged_once(caplog):
    async with leader_rig() as rig:
        engine = await rig.start()
        await engine.enqueue("unawaited", queue="other", delay=3600)
        job = await engine.enqueue("misspelt")
        rig.clock.advance(3)
        await rig.settle()
        assert not caplog.messages  # A program that only enqueues expects its workers to be elsewhere.
        waiting = asyncio.create_task(job.wait())
        for _ in range(2):
            await engine.enqueue("misspelt")
            rig.clock.advance(3)
            await rig.settle()
        assert caplog.messages == [
            "No worker serves task 'misspelt' on queue 'default', so its jobs are waiting"
        ]
        waiting.cancel()


async def test_a_close_that_waits_for_jobs_says_so(caplog):
    async with leader_rig() as rig:
        started, may_end = asyncio.Event(), asyncio.Event()

        @rig.app.task
        async def slow():
            started.set()
            await may_end.wait()

        engine = await rig.start(concurrency=1, drain_timeout=30)
        await engine.enqueue(slow)
        await started.wait()
        closing = asyncio.create_task(engine.close())
        await spin()
        rig.clock.advance(3)
        await until(lambda: caplog.messages)
        may_end.set()
        await closing
    assert "waiting up to 30 s" in caplog.text


async def test_a_critical_path_has_no_step_that_never_started():
    app = App()

    @app.task
    async def refuse():
        raise NonRetryable("no")

    async with TestEngine(app) as engine:
        run = await engine.submit(Workflow("w").step("a", refuse).step("b", refuse, after="a"))
        await engine.finish(run)
        assert (await run.analyze()).critical_path == ["a"]


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.gt, operator.le])
def test_an_operator_on_a_place_names_the_methods(compare):
    with pytest.raises(TypeError, match=r"\.eq\(\)"):
        compare(at("x"), 1)


def test_a_zones_abbreviation_gets_no_hint_of_another_zone():
    with pytest.raises(InvalidInput, match=r"'Europe/Paris'$"):
        App().schedule("s", "* * * * *", "t", timezone="CEST")
