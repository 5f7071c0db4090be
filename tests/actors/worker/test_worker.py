import asyncio
import contextvars
import functools
import logging
import threading
from datetime import timedelta

import anyio
import pytest
from callboard.actors.tasks.task import Task
from callboard.actors.worker import watchdog
from callboard.actors.worker.context import Context
from callboard.actors.worker.outcomes import current_delivery
from callboard.workflow.errors import NonRetryable, Retry

from tests.actors.worker_rig import attempt, result, turns, working


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


@pytest.fixture(params=["async", "thread"])
def executor(request):
    return request.param


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def as_task(function, executor):
    async def on_loop():
        return function()

    return Task(on_loop if executor == "async" else function, name="work")


def raising(error, executor):
    def fail():
        raise error

    return as_task(fail, executor)


def blocked_by(gate):
    def block(ctx: Context):
        ctx.progress("started")
        gate.wait()
        return ctx.cancelled

    return block


async def forever():
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("error", "ending", "text"),
    [
        (ValueError("no such order"), "failed", "ValueError: no such order"),
        (TimeoutError(), "failed", "TimeoutError"),
        (StopAsyncIteration(), "failed", "StopAsyncIteration"),
        (SystemExit(3), "failed", "SystemExit: 3"),
        (KeyboardInterrupt(), "failed", "KeyboardInterrupt"),
        (GeneratorExit(), "failed", "GeneratorExit"),
        (asyncio.CancelledError("stray"), "failed", "CancelledError: stray"),
        (Unprintable(), "failed", "Unprintable: (its message could not be read)"),
        (NonRetryable("declined"), "refused", "NonRetryable: declined"),
        (ExceptionGroup("g", [ExceptionGroup("h", [NonRetryable("no")])]), "refused", "NonRetryable: no"),
        (
            ExceptionGroup("g", [OSError(1), OSError(2)]),
            "failed",
            "ExceptionGroup: g (OSError: 1; OSError: 2)",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_whatever_is_raised_becomes_an_outcome(error, ending, text, executor):
    outcome = await attempt(raising(error, executor))
    assert (outcome.ending, outcome.error, outcome.spends_retry) == (ending, text, True)
    assert "raise error" in outcome.traceback
    assert "endings.py" not in outcome.traceback
    assert "/worker.py" not in outcome.traceback


async def test_retry_sets_the_delay_and_the_cost(executor):
    outcome = await attempt(raising(Retry(after=timedelta(minutes=1), count=False), executor))
    assert (outcome.ending, outcome.retry_after, outcome.spends_retry) == ("failed", 60, False)


@pytest.mark.parametrize(
    ("retry", "delay"),
    [(Retry(60, count=False), 60), (Retry(after=timedelta(seconds=-1), count=False), 0)],
)
async def test_a_retry_takes_its_delay_by_position_and_a_time_that_has_passed_as_now(retry, delay):
    outcome = await attempt(raising(retry, "async"))
    assert (outcome.retry_after, outcome.spends_retry) == (delay, False)


async def test_a_retry_with_a_bad_delay_is_an_ordinary_failure():
    outcome = await attempt(raising(Retry(after=float("nan"), count=False), "async"))
    assert (outcome.ending, outcome.retry_after, outcome.spends_retry) == ("failed", None, True)
    assert "Retry's after" in outcome.error


async def test_error_text_can_always_be_stored():
    outcome = await attempt(raising(ValueError("\0\ud800" + "x" * 100_000), "async"))
    for text in (outcome.error, outcome.traceback):
        assert "\0" not in text
        assert len(text.encode()) <= 16 * 1024


@pytest.mark.parametrize("value", [float("nan"), object()], ids=["nan", "object"])
async def test_a_result_that_cannot_be_stored_is_refused(value, executor):
    outcome = await attempt(as_task(lambda: value, executor), step="charge")
    assert outcome.ending == "refused"
    assert outcome.error.startswith("step 'charge' (task 'work'): the result")


async def test_a_handler_that_cancels_its_own_task_harms_no_other():
    async def rogue(wait: bool):
        asyncio.current_task().cancel()
        if wait:
            await asyncio.sleep(0)

    async def calm():
        with anyio.move_on_after(0):
            await forever()

    async with working(rogue, calm) as rig:
        jobs = [rig.start(args=[True]), rig.start(args=[False]), rig.start("calm")]
        assert [(await rig.outcome(job)).ending for job in jobs] == ["failed", "completed", "completed"]


async def test_context_variables_do_not_leak_between_attempts(executor):
    variable = contextvars.ContextVar("variable")
    variable.set("outer")

    def swap():
        return [variable.set("inner").old_value, current_delivery().job_id]

    async with working(as_task(swap, executor)) as rig:
        assert [await rig.result(), await rig.result()] == [["outer", "job-1"], ["outer", "job-2"]]


async def test_a_plain_decorator_around_an_async_handler_still_runs_it_on_the_loop():
    loop = asyncio.get_running_loop()

    async def inner(n: int):
        return [n, asyncio.get_running_loop() is loop]

    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        return inner(*args, **kwargs)

    assert await result(wrapper, args=[1]) == [1, True]
    assert await result(Task(inner, executor="thread"), args=[1]) == [1, False]


async def test_a_blocking_handler_can_run_a_loop_of_its_own():
    def nested():
        return anyio.run(asyncio.sleep, 0, "done")

    assert await result(nested) == "done"


async def test_an_unknown_task_fails_only_its_own_job():
    async with working(forever) as rig:
        assert (await rig.attempt("other")).error == "task 'other': this worker has no such task"


async def test_each_attempt_times_out_at_its_own_deadline_from_one_alarm():
    async with working(forever) as rig:
        slow = [rig.start(timeout=10) for _ in range(50)]
        quick = rig.start(timeout=2)
        await turns()
        assert (rig.clock.alarms_set, len(rig.clock.alarms)) == (2, 1)
        rig.clock.advance(2)
        assert (await rig.outcome(quick)).error == "task 'forever': timed out after 2 s"
        assert rig.worker.running == 50
        rig.clock.advance(8)
        assert {(await rig.outcome(job)).ending for job in slow} == {"timed_out"}
        assert rig.worker.running == 0


async def test_a_handler_that_swallows_its_timeout_has_still_timed_out(caplog):
    async def stubborn(carry_on: bool):
        try:
            await forever()
        except asyncio.CancelledError:
            if carry_on:
                await leave.wait()

    leave = asyncio.Event()
    async with working(stubborn) as rig:
        returns, carries_on = rig.start(args=[False]), rig.start(args=[True])
        await turns()
        rig.clock.advance(10)
        assert (await rig.outcome(returns)).ending == "timed_out"
        assert rig.worker.running == 1
        rig.clock.advance(10)
        assert (await rig.outcome(carries_on)).ending == "timed_out"
        assert "still running although it was cancelled" in caplog.text
        leave.set()
    assert len(rig.outcomes) == 2


async def test_blocking_the_loop_past_the_deadline_drops_only_that_result():
    async def block(seconds: int):
        rig.clock.time += seconds

    async with working(block) as rig:
        late, behind = rig.start(args=[11]), rig.start(args=[0])
        assert (await rig.outcome(late)).ending == "timed_out"
        assert (await rig.outcome(behind)).ending == "completed"


async def test_a_handler_that_blocks_the_loop_is_named_while_it_does(monkeypatch, caplog, gate):
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: gate.set() or True])

    async def hog():
        await asyncio.sleep(0)
        return gate.wait(20)

    assert await result(hog)
    assert "Task 'hog' (job job-1, attempt 1) is blocking the event loop at" in caplog.text


async def test_as_many_blocking_handlers_as_slots_run_at_once():
    barrier = threading.Barrier(100, timeout=20)

    def meet():
        return barrier.wait()

    async with working(meet) as rig:
        for _ in range(2):
            batch = [rig.delivery() for _ in range(100)]
            rig.worker.deliver(batch)
            assert len({(await rig.outcome(each.job_id)).result for each in batch}) == 100


async def test_no_hand_over_between_threads_is_missed():
    def echo(n: int):
        return n

    async def client():
        for n in range(150):
            assert await rig.result(args=[n]) == n

    async with working(echo) as rig:
        await asyncio.gather(*(client() for _ in range(8)))


async def test_hung_threads_are_counted_and_do_not_drain_the_pool(gate, caplog):
    async with working(blocked_by(gate), as_task(lambda: "fine", "thread"), concurrency=1) as rig:
        for _ in range(5):
            job = rig.start(last_attempt=True)
            await rig.first_progress(job)
            rig.clock.advance(10)
            assert (await rig.outcome(job)).ending == "timed_out"
        assert rig.worker.abandoned_threads == 5
        assert "abandoned threads: 5" in caplog.text
        assert await rig.result("work") == "fine"


async def test_a_retry_waits_for_the_timed_out_thread_to_end(gate):
    contexts = []

    def block(ctx: Context):
        contexts.append(ctx)
        blocked_by(gate)(ctx)

    async with working(block) as rig:
        await rig.first_progress(job := rig.start())
        assert not contexts[0].cancelled
        rig.clock.advance(19)
        assert contexts[0].cancelled
        assert rig.outcomes == []
        gate.set()
        assert (await rig.outcome(job)).ending == "timed_out"
        assert rig.worker.abandoned_threads == 0


async def test_the_wait_for_a_timed_out_thread_is_bounded(gate):
    async with working(blocked_by(gate)) as rig:
        await rig.first_progress(rig.start(timeout=3600))
        rig.clock.advance(3630)
        assert [outcome.ending for outcome in rig.outcomes] == ["timed_out"]


async def test_revoke_stops_the_handler_and_reports_at_once(gate):
    events = []

    async def tidy():
        try:
            events.append("began")
            await forever()
        finally:
            events.append("stopped")

    async with working(tidy, blocked_by(gate)) as rig:
        begun, in_thread = rig.start(), rig.start("block")
        await rig.first_progress(in_thread)
        unbegun = rig.start()
        rig.worker.revoke(begun, token=2)
        assert rig.outcomes == []
        for job in (begun, in_thread, unbegun, begun):
            rig.worker.revoke(job, 1)
        assert [outcome.ending for outcome in rig.outcomes] == ["released"] * 3
        await turns()
        assert events == ["began", "stopped"]


async def test_drain_finishes_short_jobs_and_hands_back_the_rest():
    finish = asyncio.Event()

    async def short():
        await finish.wait()

    async with working(forever, short) as rig:
        long, quick = rig.start(timeout=3600), rig.start("short")
        draining = asyncio.create_task(rig.worker.drain(5))
        await turns()
        assert (await rig.attempt("short")).ending == "released"
        finish.set()
        assert (await rig.outcome(quick)).ending == "completed"
        assert not draining.done()
        rig.clock.advance(5)
        await asyncio.gather(draining, rig.run)
        assert (await rig.outcome(long)).ending == "released"
        assert not rig.clock.alarms


async def test_drain_returns_as_soon_as_nothing_runs():
    async with working(turns) as rig:
        rig.start()
        await rig.worker.drain(3600)
        assert rig.heard == ["completed"]


@pytest.mark.parametrize("everything", [False, True], ids=["run", "every task"])
async def test_cancelling_run_stops_everything_without_reports(everything):
    before = asyncio.all_tasks()
    async with working(forever) as rig:
        rig.start()
        await turns()
        for task in [*(asyncio.all_tasks() - before - {rig.run} if everything else ()), rig.run]:
            task.cancel()
        await asyncio.wait([rig.run])
        assert rig.outcomes == []
        assert asyncio.all_tasks() <= before


async def test_a_fault_in_the_link_ends_run_with_that_fault():
    async with working(turns) as rig:
        rig.report = lambda outcome: 1 / 0
        rig.start()
        with pytest.raises(ZeroDivisionError):
            await rig.run


async def test_failures_are_logged_and_cannot_forge_lines(caplog):
    error = ValueError("bad\nERROR forged\r\x1b[2J\u2028%s")
    await attempt(raising(error, "async"), step="pay", run_id="run-1", attempt=4, last_attempt=True)
    [record] = caplog.records
    assert (record.name, record.levelno) == ("callboard.worker", logging.ERROR)
    assert (record.job, record.run, record.step, record.attempt) == ("job-1", "run-1", "pay", 4)
    first, *rest = record.getMessage().splitlines()
    assert first.endswith(r"ValueError: bad\nERROR forged\r\x1b[2J\u2028%s")
    assert rest
    assert all(line.startswith("  | ") and line.isprintable() for line in rest)
