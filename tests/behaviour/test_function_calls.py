"""A workflow's function, through every way in."""

import asyncio
from datetime import date

import pytest
from callboard import Context, Failed, Flow

from tests.behaviour.stage import PATIENCE, happened

pytestmark = pytest.mark.anyio


async def test_a_function_goes_on_after_a_restart_and_repeats_only_the_step_that_was_running(app, start):
    effects, held = [], asyncio.Event()

    @app.task
    async def job(text: str) -> date:
        effects.append("job")
        return date(2030, 1, len(text) // 10_000)

    def quick(ctx: Context) -> str:
        effects.append("quick")
        ctx.emit("token")
        return "x" * 20_000

    async def slow(ctx: Context) -> None:
        effects.append(ctx.idempotency_key)
        if not held.is_set():
            held.set()
            await asyncio.Event().wait()

    @app.workflow
    async def errand(flow: Flow, days: int) -> date:
        day = await flow.run(job.bind(await flow.step("quick", quick)))
        await flow.step("slow", slow)
        return day.replace(day=day.day + days + await flow.receive("more", type=int))

    engine = await start()
    id = (await engine.submit("errand", {"days": 10})).id
    await happened(held)
    engine = await start()
    await engine.run(id).signal("more", 5)
    assert await engine.run(id).result(PATIENCE) == "2030-01-17"
    assert effects == ["quick", "job", effects[2], effects[2]]
    assert [item.value async for item in engine.run(id).stream()] == ["token"]


async def test_an_exception_that_escapes_is_the_runs_failure(app, start):
    @app.workflow
    async def broken(flow: Flow):
        raise KeyError("gone")

    engine = await start()
    with pytest.raises(Failed, match="gone") as failure:
        await (await engine.submit(broken.bind())).result(PATIENCE)
    assert failure.value.error_type == "KeyError" and 'raise KeyError("gone")' in failure.value.traceback


async def test_a_step_with_the_longest_name_enqueues_once(app, start):
    async def remind(ctx: Context) -> str:
        job_id = await ctx.enqueue("later")
        if ctx.attempt == 1:
            raise ConnectionError
        return job_id

    @app.workflow
    async def reminding(flow: Flow) -> str:
        return await flow.step("n" * 1024, remind, retry_delay=0)

    engine = await start()
    job_id = await (await engine.submit(reminding.bind())).result(PATIENCE)
    assert [job.id for job in (await engine.list_jobs(task="later")).items] == [job_id]
