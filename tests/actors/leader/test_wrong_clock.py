"""Work that was planned while the clock was a year fast. test_schedules.py has the schedules."""

import pytest
from callboard import Context, Workflow

from tests.actors.leader.calendar_rig import DAY, HOUR, MINUTE, calendar_rig


@pytest.mark.parametrize("restart", [False, True])
async def test_retries_and_rate_limits_follow_the_clock_and_a_delay_is_not_cut_short(restart, caplog):
    async with calendar_rig() as rig:

        @rig.app.task(retry_delay=MINUTE)
        async def flaky(ctx: Context):
            assert ctx.attempt > 1

        @rig.app.task(limits=[rig.app.limit("api", rate=(1, MINUTE))])
        async def limited(): ...

        rig.clock.step = 365 * DAY
        engine = await rig.start()
        jobs = [await engine.enqueue(task) for task in (flaky, limited, limited)]
        jobs.append(await engine.enqueue(flaky, delay=HOUR))
        await rig.advance(1)
        rig.clock.step = 0
        engine = await rig.start() if restart else engine
        await rig.advance(4 * MINUTE)
        assert [(await engine.job(job.id).get()).state for job in jobs] == ["completed"] * 3 + ["pending"]
        assert sum(point.jobs_completed for point in (await engine.service.activity()).points) == 2
        assert "delays, sleeps and deadlines keep the times" in caplog.text


async def test_a_cached_result_does_not_outlive_its_time_to_live():
    async with calendar_rig() as rig:

        @rig.app.task
        async def rate(): ...

        engine, states = await rig.start(), []
        for rig.clock.step in (365 * DAY, 365 * DAY, 0):
            run = await engine.submit(Workflow("quote").step("rate", rate, cache=MINUTE))
            states.append((await run.wait()).steps["rate"].state)
        assert states == ["completed", "cache_hit", "completed"]
