"""Jobs that are held by workers in other processes."""

import asyncio

from callboard import Workflow
from callboard.actors.contract.service import Heartbeat

from tests.actors.leader_rig import spin, until


async def beat(rig, delivery, extend=30, progress=None):
    return (await rig.work.heartbeat([Heartbeat(delivery.job_id, delivery.token, progress)], extend))[0]


async def endings(job):
    return [attempt.ending for attempt in (await job.get()).attempts]


async def test_heartbeats_keep_a_lease_and_silence_loses_it_at_no_cost(rig):
    job = await (await rig.start()).enqueue("t", max_retries=0)
    (first,) = await rig.claim(lease=10)
    for page in range(5):
        await rig.advance(9)
        assert await beat(rig, first, 10, str(page)) == "held"
    await rig.advance(9.9)
    assert await rig.claim() == []
    await rig.advance(0.2)
    (second,) = await rig.claim()
    assert (second.attempt, second.token, second.last_progress) == (1, 2, "4")
    assert (await endings(job), (await job.get()).retry_count) == (["lost", None], 0)


async def test_a_stale_token_changes_nothing(rig):
    job = await (await rig.start()).enqueue("t")
    (old,) = await rig.claim(lease=10)
    await rig.advance(11)
    assert await rig.report([old], "failed") == ["pending"]
    (new,) = await rig.claim(lease=10)
    before = await job.get()
    assert await beat(rig, old, 1000, '"stale"') == "stale"
    for ending in ("completed", "failed", "released"):
        assert await rig.report([old], ending) == ["stale"]
    assert await job.get() == before
    assert await rig.report([new]) == ["held"]
    await rig.evict()
    assert (await rig.report([new], "failed"), await beat(rig, new)) == (["completed"], "completed")


async def test_a_completion_that_is_reported_twice_gives_a_join_one_job(rig):
    workflow = Workflow("w").step("a", "t").step("b", "t").step("join", "t", after=["a", "b"])
    await (await rig.start()).submit(workflow)
    both = await rig.claim()
    await asyncio.gather(rig.report(both * 2), rig.report(both))
    await rig.start()
    await rig.report(both)
    assert [each.step for each in await rig.claim()] == ["join"]


async def test_the_timeout_holds_for_a_worker_that_only_heartbeats_even_across_a_restart(rig):
    id = (await (await rig.start()).enqueue("t", timeout=50, max_retries=0)).id
    (delivery,) = await rig.claim()
    await rig.advance(29)
    job = (await rig.start()).job(id)
    await rig.advance(20)
    assert await beat(rig, delivery) == "held"
    await rig.advance(1.1)
    assert (await beat(rig, delivery), await endings(job)) == ("failed", ["timed_out"])


async def test_a_new_leader_gives_a_holder_a_fresh_lease(rig):
    await (await rig.start()).enqueue_many("t", [None, None])
    alive, silent = await rig.claim(lease=10)
    await rig.engine.close()
    rig.clock.advance(100)
    await rig.start()
    await rig.advance(9)
    assert await rig.report([alive]) == ["held"]
    await rig.advance(2)
    assert [each.job_id for each in await rig.claim()] == [silent.job_id]


async def test_a_leader_that_was_stalled_does_not_blame_its_workers(rig):
    await (await rig.start()).enqueue("t")
    (delivery,) = await rig.claim(lease=10)
    rig.clock.time += 60
    await rig.advance(0)
    assert await beat(rig, delivery) == "held"


async def test_a_worker_that_leaves_hands_back_only_its_own_jobs(rig):
    jobs = await (await rig.start()).enqueue_many("t", [None] * 3)
    for worker in ("tidy", "dead", "stays"):
        await rig.claim(1, worker=worker)
    await rig.work.detach("tidy")
    await rig.work.detach("dead", died=True)
    assert [await endings(job) for job in jobs] == [["released"], ["lost"], [None]]


async def test_a_claim_whose_caller_has_gone_keeps_no_job(rig):
    engine = await rig.start()
    early = asyncio.create_task(rig.claim(wait=20))
    await spin()
    early.cancel()
    job = await engine.enqueue("t")
    assert await endings(job) == []

    rig.store.before_commit.shut()
    late = asyncio.create_task(rig.claim(wait=20))
    await rig.store.before_commit.entered()
    late.cancel()
    rig.store.before_commit.open()
    await until(lambda: rig.hub.idle)
    assert (await endings(job), rig.hub.leases.held) == (["released"], {})


async def test_a_lost_delivery_of_an_undoable_step_is_redelivered_after_a_cancel(rig):
    run = await (await rig.start()).submit(Workflow("w").step("pay", "t", compensate="refund"))
    await rig.claim(lease=10)
    await rig.advance(11)
    await run.cancel()
    await rig.start()
    (again,) = await rig.claim()
    assert (again.task, again.last_attempt) == ("t", True)
    await rig.report([again])
    assert [(each.task, each.leading) for each in await rig.claim()] == [("refund", "1")]
