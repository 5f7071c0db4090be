import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock, Mock

import anyio
import pytest
from callboard import App, Context, InvalidInput, NonRetryable, Unavailable, Workflow
from callboard.testing import HANG, TestEngine, make_context
from pydantic import BaseModel

START = datetime(2030, 1, 1, tzinfo=UTC)


class Order(BaseModel):
    id: int


app = App()


@app.task(max_retries=2, retry_delay=10, jitter=0)
async def charge(order: Order, ctx: Context, lines: list[int] | None = None):
    if lines:
        lines.clear()
    return order.id


@app.task(executor="process")
def square(number: int):
    return number * number


async def test_a_three_day_gate_times_out_at_its_own_instant():
    flow = Workflow("w").gate("ask", timeout=timedelta(days=3), on_timeout="approve")
    flow.sleep("rest", timedelta(hours=1), after="ask")
    async with TestEngine(now=START) as engine:
        run = await engine.submit(flow)
        await engine.advance(timedelta(days=3, seconds=-1))
        assert (await run.get()).steps["ask"].state == "waiting_approval"
        await engine.advance(timedelta(days=1, seconds=1))
        done = await run.get()
        assert done.steps["ask"].ended_at == START + timedelta(days=3)
        assert done.ended_at == START + timedelta(days=3, hours=1)
        assert engine.now() == START + timedelta(days=4)


async def test_small_advances_add_up():
    async with TestEngine(now=START) as engine:
        run = await engine.submit(Workflow("w").sleep("rest", 1))
        for _ in range(10):
            assert not (await run.get()).done
            await engine.advance(0.1)
        assert (await run.get()).done


async def test_finish_moves_the_clock_only_as_far_as_needed():
    async with TestEngine(app, fakes={charge: OSError("down")}, now=START) as engine:
        job = await engine.finish(await engine.enqueue(charge, {"order": {"id": 1}}))
        assert (job.state, job.error) == ("failed", "OSError: down")
        assert [call.attempt for call in engine.calls] == [1, 2, 3]
        assert engine.now() == START + timedelta(seconds=30)


async def test_finish_and_wait_say_what_time_will_not_end():
    async with TestEngine() as engine:
        run = await engine.submit(Workflow("w").gate("ask"))
        with pytest.raises(TimeoutError, match="'ask' waits for approval"):
            await engine.finish(run)
        with pytest.raises(TimeoutError, match="'ask' waits for approval"):
            await run.wait(0.01)


async def test_calls_have_the_arguments_as_they_were_bound():
    flow = Workflow("w").step("pay", charge, payload={"lines": [1]})
    async with TestEngine(app) as engine:
        run = await engine.submit(flow, {"order": {"id": 7}})
        await engine.settle()
        (call,) = engine.calls_to(charge)
        assert (call.task, call.step, call.attempt, call.run_id) == ("charge", "pay", 1, run.id)
        assert call.arguments == {"order": Order(id=7), "lines": [1]}
        with pytest.raises(InvalidInput, match="no task 'chrage'"):
            engine.calls_to("chrage")


async def own_signature(extra: int, context: Context):
    return [extra, context.attempt]


@pytest.mark.parametrize(
    ("fake", "result", "error"),
    [
        ({"paid": True}, {"paid": True}, None),
        (None, None, None),
        (NonRetryable("declined"), None, "NonRetryable: declined"),
        (NonRetryable, None, "NonRetryable"),
        (lambda: 1, 1, None),
        (lambda ctx, order: [order.id, ctx.attempt], [7, 1], None),
        (own_signature, [5, 1], None),
        (Mock(side_effect=lambda order, **_: order.id), 7, None),
        (AsyncMock(return_value=3), 3, None),
    ],
)
async def test_a_fake_is_a_value_an_exception_or_a_function(fake, result, error):
    async with TestEngine(app, fakes={"charge": fake}) as engine:
        job = await engine.finish(await engine.enqueue(charge, {"order": {"id": 7}, "extra": 5}))
        assert (job.result, job.error) == (result, error)
        assert engine.calls[0].arguments["order"] == Order(id=7)


async def test_a_faked_task_still_checks_its_parameters_and_can_be_changed():
    async with TestEngine(app, fakes={charge: 1}) as engine:
        job = await engine.finish(await engine.enqueue(charge, {"order": "seven"}))
        assert "parameter 'order'" in job.error
        engine.fake(charge, 2)
        assert (await engine.finish(await engine.enqueue(charge, {"order": {"id": 1}}))).result == 2
    assert await charge(Order(id=9), make_context()) == 9


async def test_tasks_known_only_by_name_can_be_faked():
    flow = Workflow("w").step("list", "remote_list", payload={"folder": "a"})
    flow.fan_out("each", "remote_double", after="list")
    async with TestEngine(fakes={"remote_list": [1, 2], "remote_double": lambda n: 2 * n}) as engine:
        done = await engine.finish(await engine.submit(flow))
        assert done.context["each"] == {"results": [2, 4]}
        assert engine.calls[0].arguments == {"folder": "a"}
        assert sorted(call.arguments["args"] for call in engine.calls[1:]) == [(1,), (2,)]


async def test_a_process_task_is_recorded_like_any_other():
    async with TestEngine(app) as engine:
        assert (await engine.finish(await engine.enqueue(square, {"number": 3}))).result == 9
        assert engine.calls[0].arguments == {"number": 3}


def in_a_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, 0.03).result()


async def yielding():
    for _ in range(50):
        await asyncio.sleep(0)


async def in_an_executor():
    await asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.03)


async def gathering():
    await asyncio.gather(asyncio.sleep(0.01), asyncio.to_thread(time.sleep, 0.03))


async def produced_by(wait):
    await wait()
    yield


async def streaming(wait=lambda: asyncio.sleep(0.03)):
    async for _ in produced_by(wait):
        pass


class Request:
    """Awaited as aiohttp's requests are."""

    def __init__(self, coroutine):
        self.coroutine = coroutine

    def __await__(self):
        return self.coroutine.__await__()


class Query(Request):
    def __await__(self):
        yield from self.coroutine.__await__()


async def awaiting_object(awaitable):
    await awaitable


async def shielding():
    await asyncio.shield(asyncio.sleep(0.03))


@pytest.mark.parametrize(
    "work",
    [
        lambda: time.sleep(0.03),
        lambda: sum(range(10**6)),
        in_a_pool,
        yielding,
        in_an_executor,
        shielding,
        lambda: streaming(),
        lambda: awaiting_object(Request(asyncio.sleep(0.03))),
        lambda: awaiting_object(Query(asyncio.sleep(0.03))),
        lambda: asyncio.sleep(0.03),
        lambda: anyio.to_thread.run_sync(time.sleep, 0.03),
        lambda: asyncio.wait_for(asyncio.sleep(0.03), 5),
    ],
)
async def test_settle_waits_for_a_handler_that_is_working(work):
    async with TestEngine(fakes={"work": work, "more": gathering}) as engine:
        for task in ("work", "more"):
            job = await engine.enqueue(task)
            await engine.settle()
            assert (await job.get()).state == "completed"


def holds():
    """Each gives a handler that waits, and what lets it go."""

    def thread_event():
        event = threading.Event()
        return lambda: event.wait(60), event.set

    def thread_queue():
        items = queue.Queue()
        return lambda: items.get(), lambda: items.put(1)

    def awaiting(make, wait, release):
        def hold():
            thing = make()

            async def handler():
                await wait(thing)

            return handler, lambda: release(thing)

        return hold

    return [
        thread_event,
        thread_queue,
        awaiting(asyncio.Event, lambda event: event.wait(), asyncio.Event.set),
        awaiting(anyio.Event, lambda event: event.wait(), lambda event: event.set()),
        awaiting(asyncio.Event, lambda event: asyncio.wait_for(event.wait(), 60), asyncio.Event.set),
        awaiting(asyncio.Event, lambda event: asyncio.gather(event.wait()), asyncio.Event.set),
        awaiting(asyncio.Event, lambda event: streaming(event.wait), asyncio.Event.set),
        awaiting(asyncio.Event, lambda event: Request(event.wait()), asyncio.Event.set),
        awaiting(asyncio.Queue, lambda items: items.get(), lambda items: items.put_nowait(1)),
        awaiting(asyncio.Future, lambda future: future, lambda future: future.set_result(1)),
    ]


@pytest.mark.parametrize("hold", holds())
async def test_settle_leaves_a_handler_that_waits_for_the_test(hold):
    handler, release = hold()
    async with TestEngine(fakes={"work": handler}) as engine:
        job = await engine.enqueue("work")
        await engine.settle()
        assert (await job.get()).state == "running"
        release()
        await engine.settle()
        assert (await job.get()).state == "completed"


async def test_settle_names_a_handler_that_never_stops_working():
    def poll(ctx: Context):
        while not ctx.cancelled:
            time.sleep(0.005)

    async with TestEngine(fakes={"poll": poll}, patience=0.3) as engine:
        await engine.enqueue("poll")
        with pytest.raises(TimeoutError, match=r"task 'poll' is still working at .*test_testing\.py:\d+"):
            await engine.settle()


@pytest.mark.parametrize("handler", [HANG, lambda: asyncio.sleep(3600), lambda: anyio.sleep_forever()])
async def test_a_timeout_runs_on_the_virtual_clock(handler):
    async with TestEngine(fakes={"work": handler}) as engine:
        job = await engine.enqueue("work", timeout=60, max_retries=0)
        await engine.advance(59)
        assert (await job.get()).state == "running"
        await engine.advance(1)
        assert "timed out after 60" in (await job.get()).error


async def test_a_timed_out_thread_is_retried_after_its_grace():
    event = threading.Event()

    def work(ctx: Context):
        return ctx.attempt > 1 or event.wait(60)

    async with TestEngine(fakes={"work": work}, now=START) as engine:
        job = await engine.finish(await engine.enqueue("work", timeout=10, retry_delay=1, jitter=0))
        event.set()
        assert [attempt.ending for attempt in job.attempts] == ["timed_out", "completed"]
        assert job.ended_at == START + timedelta(seconds=21)


@pytest.mark.parametrize(("clean", "ending"), [(False, "lost"), (True, "released")])
async def test_a_restart_redelivers_what_was_running_and_nothing_else(clean, ending):
    flow = Workflow("w").step("first", "quick").step("second", "slow", after="first")
    async with TestEngine(fakes={"quick": 1, "slow": HANG}) as engine:
        run = await engine.submit(flow)
        await engine.settle()
        engine.fake("slow", 2)
        await engine.restart(clean=clean)
        done = await run.get()
        assert done.context == {"first": 1, "second": 2}
        assert [(call.task, call.attempt) for call in engine.calls] == [("quick", 1), *[("slow", 1)] * 2]
        job = await engine.job(done.steps["second"].job_id).get()
        assert [attempt.ending for attempt in job.attempts] == [ending, "completed"]


async def test_a_timer_that_came_due_during_downtime_fires_at_the_restart():
    async with TestEngine(now=START) as engine:
        run = await engine.submit(Workflow("w").sleep("rest", 60))
        await engine.restart(downtime=600)
        assert (await run.get()).ended_at == START + timedelta(seconds=600)


async def test_a_crash_loses_nothing_that_was_acknowledged_meanwhile():
    jobs = []

    async def enqueue_until_refused():
        with pytest.raises(Unavailable):
            while True:
                jobs.append(await engine.enqueue("work"))

    async with TestEngine() as engine, anyio.create_task_group() as tasks:
        tasks.start_soon(enqueue_until_refused)
        while len(jobs) < 3:
            await asyncio.sleep(0)
        await engine.restart()
        assert {(await job.get()).state for job in jobs} == {"pending"}


async def test_mistakes_are_named():
    with pytest.raises(InvalidInput, match="time zone"):
        TestEngine(now=datetime(2030, 1, 1))
    with pytest.raises(InvalidInput, match="a task or a task's name"):
        TestEngine(fakes={print: 1})
    with pytest.raises(InvalidInput, match="list it in fakes="):
        TestEngine(app).fake("other", 1)
    with pytest.raises(Unavailable, match="not open"):
        await TestEngine().settle()


async def test_an_apps_schedules_fire_as_the_clock_moves():
    nightly = App()
    nightly.schedule("nightly", "0 3 * * *", "report")
    async with TestEngine(nightly, fakes={"report": None}, now=START) as engine:
        await engine.advance(timedelta(days=3))
        assert len(engine.calls_to("report")) == 3


async def test_finish_gives_up_although_a_schedule_keeps_firing():
    busy = App()
    busy.schedule("often", "* * * * *", "report")
    async with TestEngine(busy, fakes={"report": None}, patience=0.3) as engine:
        with pytest.raises(TimeoutError, match="'ask' waits for approval"):
            await engine.finish(await engine.submit(Workflow("w").gate("ask")))


async def test_a_wait_that_needs_the_clock_to_move_fails_instead_of_hanging():
    async with TestEngine(fakes={"later": "done"}, patience=0.3) as engine:
        job = await engine.enqueue("later", delay=60)
        with pytest.raises(TimeoutError, match=r"use engine\.finish"):
            await job.wait()
        waiting = asyncio.create_task(job.wait())
        await engine.advance(60)
        assert (await waiting).result == "done"
