from datetime import UTC, datetime, timedelta
from unittest.mock import ANY

import pytest
from callboard.actors.contract.new_jobs import new_jobs
from callboard.actors.contract.requests import NewJob
from callboard.actors.tasks.task import Task
from callboard.actors.worker.context import Context
from callboard.testing.recording_context import make_context
from callboard.workflow.errors import EncodingError, InvalidInput, Unavailable
from callboard.workflow.size_limits import DEFAULT_LIMITS

from tests.actors.worker_rig import attempt, result, working


async def awaits(ctx: Context):
    return await ctx.enqueue("mail", {"to": "a"}, delay=5, priority=2)


def blocks(ctx: Context):
    return ctx.enqueue_blocking("mail", {"to": "a"}, delay=5, priority=2)


async def forgets(ctx: Context):
    ctx.enqueue("mail").close()


async def test_the_context_describes_the_attempt():
    async def describe(ctx: Context):
        with pytest.raises(TypeError):
            ctx.context["a"] = 2
        identity = [ctx.job_id, ctx.run_id, ctx.step, ctx.attempt, ctx.tenant, ctx.idempotency_key]
        return [identity, ctx.payload, dict(ctx.context), ctx.metadata, ctx.last_progress, ctx.cancelled]

    values = {"payload": {"p": 1}, "context": {"a": 1}, "metadata": {"m": 1}, "last_progress": 7}
    assert await result(describe, run_id="run", step="pay", attempt=2, **values) == [
        *(["job-1", "run", "pay", 2, "acme", "key"], *values.values(), False)
    ]


@pytest.mark.parametrize("executor", ["async", "thread"])
async def test_the_last_progress_is_passed_on_before_the_outcome(executor):
    async def count(ctx: Context):
        for done in range(1000):
            ctx.progress(done)
        raise OSError

    async with working(Task(count, executor=executor)) as rig:
        await rig.attempt()
    assert rig.heard[-2:] == [999, "failed"]


@pytest.mark.parametrize("handler", [awaits, blocks, Task(awaits, executor="thread")])
async def test_a_handler_enqueues_for_its_own_tenant(handler):
    async with working(handler) as rig:
        assert await rig.result() == "new-1"
    assert rig.enqueued == [("acme", NewJob("mail", '{"to":"a"}', (("priority", 2),), delay=5, call_key=ANY))]


async def test_a_forgotten_await_loses_no_job():
    async with working(forgets) as rig:
        await rig.result()
    assert rig.heard == ["enqueued", "completed"]


@pytest.mark.parametrize("handler", [awaits, blocks, forgets])
async def test_an_enqueue_that_fails_fails_the_attempt(handler):
    async with working(handler) as rig:
        rig.enqueue_error = Unavailable("the disk is full")
        assert (await rig.attempt()).error == "Unavailable: the disk is full"


async def test_a_handler_may_catch_a_failed_enqueue():
    async def copes(ctx: Context):
        with pytest.raises(Unavailable):
            await ctx.enqueue("mail")

    async with working(copes) as rig:
        rig.enqueue_error = Unavailable("the disk is full")
        assert (await rig.attempt()).ending == "completed"


async def test_the_wrong_way_to_enqueue_names_the_right_one():
    def plain(ctx: Context):
        ctx.enqueue("mail")

    async def on_loop(ctx: Context):
        ctx.enqueue_blocking("mail")

    assert "call ctx.enqueue_blocking()" in (await attempt(plain)).error
    assert "use `await ctx.enqueue()`" in (await attempt(on_loop)).error


async def test_a_context_that_outlives_its_worker_refuses_to_enqueue():
    kept = []

    async def keep(ctx: Context):
        kept.append(ctx)

    await result(keep)
    with pytest.raises(Unavailable, match="not enqueued"):
        await kept[0].enqueue("mail")


async def test_a_made_context_records_what_a_handler_does():
    ctx = make_context(payload={"pair": (1, 2)}, context={"a": 1}, last_progress=3)
    assert (ctx.payload, ctx.context, ctx.last_progress) == ({"pair": [1, 2]}, {"a": 1}, 3)
    assert [await awaits(ctx), blocks(ctx)] == [job.id for job in ctx.enqueued]
    job = ctx.enqueued[0]
    assert (job.task, job.payload, job.delay, job.options) == ("mail", {"to": "a"}, 5, {"priority": 2})
    ctx.progress((1, 2))
    assert ctx.progress_reports == [[1, 2]]
    with pytest.raises(EncodingError):
        ctx.progress(float("inf"))
    ctx.cancel()
    assert ctx.cancelled


def test_new_jobs_share_their_options():
    task = Task(lambda n, a=0: None, name="blocks")
    at = datetime(2026, 1, 1, tzinfo=UTC)
    options = {"args": (1,), "run_at": at, "metadata": {"m": 1}, "timeout": timedelta(minutes=1)}
    jobs = new_jobs(task, iter([None, {"a": 1}]), DEFAULT_LIMITS, **options)
    assert jobs == [
        NewJob("blocks", payload, (("timeout", 60),), "[1]", 0, at.timestamp(), None, '{"m":1}')
        for payload in ("{}", '{"a":1}')
    ]


@pytest.mark.parametrize(
    ("task", "payloads", "options", "cause"),
    [
        (blocks, [None], {}, "decorate it with @app.task"),
        (" ", [None], {}, "task's name"),
        ("t", {"a": 1}, {}, "payloads must be a list"),
        ("t", [{}, [1]], {}, r"payloads\[1\]: the payload"),
        ("t", [None], {"args": "ab"}, "args must be a list"),
        ("t", [None], {"delay": -1}, "delay"),
        ("t", [None], {"delay": 1, "run_at": datetime.now(UTC)}, "not both"),
        ("t", [None], {"run_at": datetime(2026, 1, 1)}, "no time zone"),
        ("t", [None], {"idempotency_key": "\0"}, "idempotency key"),
        ("t", [None, None], {"idempotency_key": "k"}, "cannot share"),
        ("t", [None], {"retries": 1}, "retries"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(task, payloads, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        new_jobs(task, payloads, DEFAULT_LIMITS, **options)
