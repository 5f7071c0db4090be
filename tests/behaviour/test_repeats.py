"""Work that is asked for twice: by a key, by a retried handler, or by a retry and then a replay."""

import pytest
from callboard import Context, NonRetryable, Retry, Workflow

from tests.behaviour.stage import PATIENCE, conflict, finish, finish_job


@pytest.mark.parametrize("restart", [False, True])
async def test_a_key_that_was_used_for_other_work_is_refused(start, restart):
    engine = await start()
    bill, ship = Workflow("bill").step("a", "work"), Workflow("ship").step("a", "work")
    job = await finish_job(engine, "work", idempotency_key="k")
    run = await finish(engine, bill, idempotency_key="k")
    await engine.enqueue_many("work", [{}, {}], idempotency_key="k")
    if restart:
        engine = await start()
    assert await conflict(engine.enqueue("other", idempotency_key="k")) == "key_reused"
    assert await conflict(engine.enqueue_many("other", [{}], idempotency_key="k")) == "key_reused"
    assert await conflict(engine.submit(ship, idempotency_key="k")) == "key_reused"
    assert (await engine.enqueue("work", {"name": "new"}, idempotency_key="k")).id == job.id
    assert (await engine.submit(bill, idempotency_key="k")).id == run.id
    assert (await engine.list_jobs(task="other")).items == []


async def test_a_decisions_key_does_not_cover_the_opposite_verdict(engine):
    run = await engine.submit(Workflow("w").gate("review"))
    await run.approve("review", idempotency_key="k")
    await run.approve("review", idempotency_key="k")
    assert await conflict(run.reject("review", idempotency_key="k")) == "already_decided"


async def test_a_retried_handler_enqueues_each_job_once(app, start):
    made = []

    @app.task(retry_delay=0)
    async def order(ctx: Context):
        first = ctx.attempt == 1
        extra = [] if first else [await ctx.enqueue("mail", {"a": 1, "b": 2}, queue="other")]
        payload = {"a": 1, "b": 2} if first else {"b": 2, "a": 1}
        twins = [await ctx.enqueue("mail", payload, delay=ctx.attempt) for _ in range(2)]
        made.append((twins, [*extra, await ctx.enqueue("mail", payload, idempotency_key=None)]))
        if first:
            raise OSError

    @app.task(retry_delay=0)
    def in_thread(ctx: Context):
        ctx.enqueue_blocking("note")
        if ctx.attempt == 1:
            raise OSError

    engine = await start()
    await finish_job(engine, order)
    (twins, others), (twins_again, more) = made
    assert twins == twins_again and len({*twins, *others, *more}) == 5
    assert len((await engine.list_jobs(task="mail")).items) == 5
    await finish_job(engine, in_thread)
    (note,) = (await engine.list_jobs(task="note")).items
    assert note.idempotency_key is None


async def test_an_uncounted_retry_a_runs_retry_and_a_replay_each_enqueue_afresh(app, start):
    made = []

    @app.task
    async def poll(ctx: Context):
        made.append(await ctx.enqueue("mail"))
        raise Retry(after=0, count=False) if ctx.attempt == 1 else NonRetryable("no")

    engine = await start()
    run = engine.run((await finish(engine, Workflow("w").step("poll", poll))).id)
    await run.retry()
    await run.wait(PATIENCE)
    (letter,) = (await engine.list_dead_letters(replayed=False)).items
    await (await engine.replay_dead_letter(letter.id)).wait(PATIENCE)
    assert len(set(made)) == len(made) == 6


@pytest.mark.parametrize("restart", [False, True])
async def test_a_retry_settles_the_letters_of_what_it_does_again(start, stage, restart):
    child = Workflow("child").fan_out("some", "work", items_from="_parent.items", tolerate=1)
    child.step("last", "work", after="some")
    workflow = (
        Workflow("w").step("own", "work", on_failure="continue").sub_workflow("child", child, after="own")
    )
    stage.broken = {"own", "some[0]", "last"}
    engine = await start()
    failed = await finish(engine, workflow, {"items": [1, 2]})
    if restart:
        engine = await start()
    stage.broken = set()
    await engine.run(failed.id).retry()
    assert (await engine.run(failed.id).wait(PATIENCE)).state == "completed"

    own, tolerated, last = (await engine.list_dead_letters(oldest_first=True)).items
    assert (own.run_id, last.run_id) == (failed.id, failed.steps["child"].child_id)
    assert (await engine.list_dead_letters(replayed=False)).items == [tolerated]
    for letter in (own, last):
        assert letter.replayed_at and letter.replay_job_id is None
        assert await conflict(engine.replay_dead_letter(letter.id)) == "run_retried"
