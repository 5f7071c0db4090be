import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest
from callboard import Context, Limits, NonRetryable, Retry, Workflow

from tests.behaviour.stage import PATIENCE, conflict, finish, finish_job, happened


async def ended(jobs):
    return [await job.wait(PATIENCE) for job in jobs]


async def test_a_job_runs_with_its_inputs_and_reads_the_same_after_a_restart(app, start):
    @app.task(priority=4)
    def add(a: int, b: int, ctx: Context):
        return [a + b, ctx.metadata, ctx.attempt, ctx.run_id]

    job = await finish_job(await start(), add, {"b": 2}, args=[1], metadata={"by": "web"}, max_retries=9)
    assert (job.state, job.result, job.error) == ("completed", [3, {"by": "web"}, 1, None], None)
    assert (job.options.priority, job.options.max_retries, job.options.timeout) == (4, 9, 300)
    assert await (await start()).job(job.id).get() == job


async def test_a_paused_queue_keeps_its_jobs_and_then_serves_by_priority_and_age(start, stage):
    engine = await start(concurrency=1)
    await engine.pause_queue("slow")
    ids = [
        (await engine.enqueue("work", {"name": name}, queue="slow", priority=priority)).id
        for name, priority in [("low", -1), ("old", 0), ("high", 5), ("new", 0)]
    ]
    engine = await start(concurrency=1)
    await finish_job(engine, "work", {"name": "elsewhere"})
    queues = {queue.name: (queue.paused, queue.pending) for queue in await engine.list_queues()}
    assert queues == {"default": (False, 0), "slow": (True, 4)}
    await engine.resume_queue("slow")
    await ended(map(engine.job, ids))
    assert stage.calls == ["elsewhere", "high", "old", "new", "low"]


async def test_a_queue_goes_on_serving_after_a_waiting_job_was_cancelled(engine):
    await engine.pause_queue("default")
    first, second = await engine.enqueue_many("work", [{"name": "first"}, {"name": "second"}])
    await second.cancel()
    await engine.resume_queue("default")
    await first.wait(PATIENCE)
    assert (await finish_job(engine, "work", {"name": "third"})).state == "completed"


async def test_a_delayed_job_waits_for_its_time(engine):
    far = await engine.enqueue("work", run_at=datetime(2200, 1, 1, tzinfo=UTC))
    near = await finish_job(engine, "work", delay=timedelta(milliseconds=40))
    assert near.started_at - near.created_at >= timedelta(milliseconds=39)
    assert (await far.get()).waiting_for == "it is due at 2200-01-01 00:00:00 UTC"
    assert [(queue.pending, queue.scheduled) for queue in await engine.list_queues()] == [(0, 1)]


async def test_a_repeated_key_gives_the_first_job_or_batch(start, stage):
    async def enqueue_all(engine):
        job = await engine.enqueue("work", {"name": "one"}, idempotency_key="k")
        return [job, *await engine.enqueue_many("work", [{"name": n} for n in "abcde"], idempotency_key="k")]

    first = await enqueue_all(await start(limits=Limits(batch_jobs=2)))
    assert [job.result for job in await ended(first)] == [f"{name} done" for name in ["one", *"abcde"]]
    assert await enqueue_all(await start(limits=Limits(batch_jobs=2))) == first
    assert len(stage.calls) == 6


async def test_a_job_out_of_retries_keeps_every_error_and_can_be_replayed_once(app, start):
    keys = []

    @app.task(max_retries=2, retry_delay=0.005)
    async def flaky(n: int, ctx: Context):
        keys.append(ctx.idempotency_key)
        if len(keys) <= 3:
            raise OSError(f"attempt {ctx.attempt}")
        return n

    id = (await finish_job(await start(), flaky, {"n": 7})).id
    engine = await start()
    job = await engine.job(id).get()
    assert (job.state, job.retry_count, job.error) == ("failed", 2, "OSError: attempt 3")
    assert [attempt.error for attempt in job.attempts] == [f"OSError: attempt {n}" for n in (1, 2, 3)]
    assert all("in flaky" in attempt.traceback for attempt in job.attempts)
    (letter,) = (await engine.list_dead_letters(task=flaky, replayed=False)).items
    assert (letter.job_id, letter.reason) == (id, "max_attempts_exceeded")

    replay = await engine.replay_dead_letter(letter.id)
    assert ((await replay.wait(PATIENCE)).result, len(set(keys))) == (7, 1)
    assert await conflict(engine.replay_dead_letter(letter.id)) == "already_replayed"
    assert (await engine.get_dead_letter(letter.id)).replay_job_id == replay.id
    assert (await engine.list_dead_letters(replayed=False)).items == []
    stats = await engine.stats()
    assert (stats.jobs, stats.retries, stats.dead_letters) == ({"failed": 1, "completed": 1}, 2, 1)


async def test_a_replayed_step_has_its_context_and_leaves_its_run_alone(app, start, stage):
    @app.task
    async def charge(a: str, ctx: Context):
        if ctx.run_id:
            raise NonRetryable("declined")
        return a

    workflow = Workflow("w").step("a", "work").step("b", charge, after="a")
    run = await finish(await start(), workflow)
    engine = await start(concurrency=0)
    (letter,) = (await engine.list_dead_letters()).items
    replay = await engine.replay_dead_letter(letter.id)
    engine = await start()
    assert (letter.reason, (await engine.job(replay.id).wait(PATIENCE)).result) == ("non_retryable", "a done")
    assert (await engine.run(run.id).get()).state == "failed"


async def test_a_handler_can_choose_its_retry_and_pick_up_from_its_progress(app, start):
    @app.task(max_retries=0, retry_delay=3600)
    async def poll(ctx: Context):
        page = (ctx.last_progress or 0) + 1
        ctx.progress(page)
        if page < 3:
            raise Retry(after=0.02, count=False)
        return page

    job = await finish_job(await start(), poll)
    assert (job.result, job.progress, job.retry_count, len(job.attempts)) == (3, 3, 0, 3)
    assert job.attempts[1].started_at - job.attempts[0].ended_at >= timedelta(milliseconds=19)


async def test_a_timeout_stops_a_coroutine_and_abandons_a_thread(app, start, stage):
    may_end = threading.Event()
    app.task(name="block")(lambda: may_end.wait(PATIENCE))
    stage.hold("slow")
    engine = await start(concurrency=1)
    slow = await finish_job(engine, "work", {"name": "slow"}, timeout=0.02, max_retries=1)
    assert [attempt.ending for attempt in slow.attempts] == ["timed_out", "timed_out"]
    blocked = await finish_job(engine, "block", timeout=0.02, max_retries=0)
    assert (blocked.state, blocked.error) == ("failed", "task 'block': timed out after 0.02 s")
    assert (await finish_job(engine, "work")).state == "completed"
    may_end.set()


async def test_a_job_can_be_cancelled_while_it_runs_or_waits(start, stage):
    engine = await start(concurrency=1)
    stage.hold("running")
    running = await engine.enqueue("work", {"name": "running"})
    await stage.reached("running")
    await engine.enqueue_many("work", [{"name": "later"}] * 3, delay=3600, queue="bulk")
    assert await engine.cancel_jobs(queue="bulk", limit=2) == 2
    assert await engine.cancel_jobs(queue="bulk") == 1
    await running.cancel()
    await stage.interrupted("running")
    assert await conflict(running.cancel()) == "ended"
    await finish_job(engine, "work", {"name": "next"})
    assert (await engine.stats()).jobs == {"cancelled": 4, "completed": 1}
    assert ((await engine.list_dead_letters()).items, stage.calls) == ([], ["running", "next"])


async def test_handlers_enqueue_jobs_and_a_key_keeps_a_retry_from_doubling_them(app, start, stage):
    @app.task(retry_delay=0)
    async def from_loop(ctx: Context):
        id = await ctx.enqueue("work", {"name": "a"}, idempotency_key=f"{ctx.idempotency_key}:mail")
        if ctx.attempt == 1:
            raise OSError
        return id

    @app.task
    def from_thread(ctx: Context):
        return ctx.enqueue_blocking("work", {"name": "b"})

    engine = await start()
    ids = [(await finish_job(engine, task)).result for task in (from_loop, from_thread)]
    assert [job.result for job in await ended(map(engine.job, ids))] == ["a done", "b done"]
    assert sorted(stage.calls) == ["a", "b"]


async def test_a_job_that_no_worker_serves_waits_and_says_so(app, start):
    engine = await start()
    job = await engine.enqueue("newcomer")
    await finish_job(engine, "work")
    with pytest.raises(TimeoutError, match="no worker serves task 'newcomer' on queue 'default'"):
        await job.wait(0.01)
    app.task(name="newcomer")(lambda: "here")
    view = await (await start()).job(job.id).wait(PATIENCE)
    assert (view.result, view.delivery_count) == ("here", 1)


async def test_a_shared_limit_caps_each_key_and_holds_up_no_other(app, start):
    per_account = app.limit("account", concurrent=1, key="account")
    started, entered, may_end = [], asyncio.Event(), asyncio.Event()

    async def call(account: str):
        started.append(account)
        if account == "busy":
            entered.set()
            await may_end.wait()

    for name in ("read", "write"):
        app.task(name=name, limits=[per_account])(call)
    engine = await start()
    first = await engine.enqueue("read", {"account": "busy"})
    await happened(entered)
    second = await engine.enqueue("write", {"account": "busy"}, priority=9)
    await finish_job(engine, "write", {"account": "idle"})
    assert (started, (await second.get()).waiting_for) == (["busy", "idle"], "limit 'account' has no room")
    may_end.set()
    assert [job.state for job in await ended([first, second])] == ["completed"] * 2


async def test_a_rate_limit_spreads_the_starts(app, start):
    app.task(name="call", limits=[app.limit("api", rate=(2, 0.04))])(lambda: None)
    jobs = await ended(await (await start()).enqueue_many("call", [None] * 6))
    starts = sorted(job.started_at for job in jobs)
    assert min(starts[n + 2] - starts[n] for n in range(4)) >= timedelta(milliseconds=39.9)
