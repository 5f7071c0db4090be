"""A retried handler enqueues each of its identical jobs once, whether it resumes or starts over."""

import pytest
from callboard import App, Context, Engine

from tests.actors.worker import process_tasks
from tests.behaviour.stage import PATIENCE

DAYS = [1, 7, 14, 30]


@pytest.mark.parametrize("fails_after_enqueue", [False, True])
@pytest.mark.parametrize("resumes", [False, True])
async def test_no_job_is_dropped_or_repeated(resumes, fails_after_enqueue):
    app = App()

    @app.task(retry_delay=0)
    async def plan(ctx: Context):
        await ctx.enqueue("remind", {"user": "ann"}, metadata={"day": 0})
        for i in range((ctx.last_progress or 0) if resumes else 0, len(DAYS)):
            fails = (i, ctx.attempt) == (2, 1)
            if fails_after_enqueue or not fails:
                await ctx.enqueue("remind", {"user": "ann"}, delay=DAYS[i] * 86400, metadata={"day": DAYS[i]})
            if fails:
                raise ConnectionError
            ctx.progress(i + 1 if resumes else {"done": i + 1, "attempt": ctx.attempt})

    async with Engine(":memory:", app) as engine:
        assert (await (await engine.enqueue(plan)).wait(PATIENCE)).state == "completed"
        reminders = (await engine.list_jobs(task="remind")).items
    assert sorted(job.metadata["day"] for job in reminders) == [0, *DAYS]


async def test_a_handler_in_a_process_can_enqueue_with_a_key():
    async with Engine(":memory:", process_tasks.app) as engine:
        first, second = await (await engine.enqueue(process_tasks.debounce)).result(PATIENCE)
        job = await engine.job(first).get()
    assert (second, job.key, job.payload) == (first, "shop:7", {"version": 2})
