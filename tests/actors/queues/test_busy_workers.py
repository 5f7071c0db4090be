"""Workers that are alive but silent, and what they report late."""

import pytest
from callboard import Workflow
from callboard.actors.contract.service import Heartbeat
from callboard.actors.queues.leases import LONGEST_TIMEOUT_GRACE, TIMEOUT_GRACE


async def endings(job):
    return [attempt.ending for attempt in (await job.get()).attempts]


async def claimed(rig, **options):
    """A job, and its delivery to a worker that enforces timeouts itself."""
    rig.declare("t")
    job = await (await rig.start()).enqueue("t", **options)
    (delivery,) = await rig.claim(lease=5, tasks=["t"])
    return job, delivery


async def pass_time(rig, seconds, each_second):
    for _ in range(round(seconds)):
        await each_second()
        await rig.advance(1)


async def test_a_worker_that_is_vouched_for_keeps_its_job_until_the_timeout_and_a_grace(rig):
    job, _ = await claimed(rig, timeout=20, max_retries=0)
    await pass_time(rig, 20 + TIMEOUT_GRACE - 1, lambda: rig.work.vouch("w", 2))
    assert await endings(job) == [None]
    await pass_time(rig, 2, lambda: rig.work.vouch("w", 2))
    assert await endings(job) == ["timed_out"]


async def test_it_loses_the_job_when_the_vouching_stops(rig):
    job, _ = await claimed(rig)
    await pass_time(rig, 8, lambda: rig.work.vouch("w", 2))
    await pass_time(rig, 2, lambda: rig.work.vouch("another", 2))
    assert await endings(job) == ["lost"]


async def test_heartbeats_do_not_keep_an_attempt_for_ever(rig):
    job, delivery = await claimed(rig, timeout=1, max_retries=0)
    beats = [Heartbeat(delivery.job_id, delivery.token)]
    await pass_time(rig, LONGEST_TIMEOUT_GRACE, lambda: rig.work.heartbeat(beats, 5))
    assert await endings(job) == [None]
    await pass_time(rig, 2, lambda: rig.work.heartbeat(beats, 5))
    assert await endings(job) == ["timed_out"]


async def test_each_loss_doubles_the_lease_up_to_eight_times(rig):
    job = await (await rig.start()).enqueue("t")
    for lease in (5, 10, 20, 40, 40):
        assert len(await rig.claim(lease=5)) == 1
        await rig.advance(lease - 0.2)
        assert (await job.get()).state == "running"
        await rig.advance(0.4)


@pytest.mark.parametrize("restart", [False, True])
async def test_a_late_success_is_taken_while_the_job_waits_for_redelivery(rig, restart):
    id = (await (await rig.start()).submit(Workflow("w").step("a", "t").step("b", "t", after="a"))).id
    late = await rig.claim(lease=5)
    await rig.advance(5.1)
    if restart:
        await rig.start()
    assert await rig.report(late) == ["held"]
    (following,) = await rig.claim()
    assert (following.step, following.context.get("a")) == ("b", "1")
    await rig.report([following])
    await rig.start()
    assert (await rig.engine.run(id).get()).state == "completed"
    assert await rig.claim() == []


@pytest.mark.parametrize("since", ["timeout", "cancel", "retry", "release"])
async def test_it_is_not_taken_after_anything_but_a_loss(rig, since):
    job = await (await rig.start()).enqueue("t", timeout=1 if since == "timeout" else 60, retry_delay=100)
    late = await rig.claim(lease=5)
    if since in ("retry", "release"):
        await rig.report(late, "failed" if since == "retry" else "released")
    await rig.advance(1.1)
    await rig.advance(4)
    if since == "cancel":
        await job.cancel()
    before = await job.get()
    assert await rig.report(late) == [before.state]
    assert await job.get() == before


async def test_a_cancelled_handler_keeps_its_place_in_a_limit_while_its_worker_is_vouched_for(rig):
    rig.declare("t", rig.app.limit("scarce", concurrent=1))
    first, _ = await (await rig.start()).enqueue_many("t", [None, None])
    assert len(await rig.claim(lease=1, tasks=["t"])) == 1
    await first.cancel()
    for vouched in (True, False):
        for _ in range(12):
            await rig.work.vouch("w" if vouched else "another", 1)
            await rig.advance(0.25)
        assert len(await rig.claim(tasks=["t"], worker="another")) == (0 if vouched else 1)
