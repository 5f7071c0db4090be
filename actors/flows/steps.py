"""Runs functions' steps on the worker's real loop and threads, with their retries and timeouts."""

import asyncio
import logging
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context as Variables
from functools import partial
from hashlib import sha256
from inspect import isawaitable
from random import Random
from typing import Any, Final, Protocol, TypeAlias

from ...persistence.native_threads import thread_id
from ...workflow.flows.reports import StepEnd
from ...workflow.options import NAME_BYTES, JobOptions
from ...workflow.state.job import backoff
from ...workflow.state.outcome import Outcome
from ...workflow.values import tags
from ...workflow.values.codec import Json, NotQuick
from ..contract.delivery import Delivery
from ..contract.requests import NewJob
from ..contract.streams import Line
from ..runtime.clock import Alarm
from ..runtime.off_loop import off_loop
from ..runtime.shared_task import carry_on, marks_on
from ..telemetry.logs import log, log_outcome
from ..telemetry.tracing import AttemptSpan, tracer
from ..worker.context import Context
from ..worker.django_connections import fresh_connections_for_task, with_fresh_connections
from ..worker.execution import Execution, LinkBridge
from ..worker.forking import CURRENT_DELIVERY
from ..worker.outcomes import not_stored, raised, returned
from ..worker.thread_pool import ThreadPool
from .ledger import Call, Ledger
from .step_plans import Plan

SHOWN_AFTER: Final = 0.5
"""A step that takes longer is recorded as running. A quicker one is recorded only once, as it ends."""
_LONGEST_WAIT_IN_MEMORY: Final = 3.0
"""A longer wait for a retry is a stored timer."""
_SHORTEST_GRACE, _LONGEST_GRACE = 5.0, 30.0
_TURN_SECONDS: Final = 0.005

_Work: TypeAlias = Coroutine[Any, Any, Any]


class Home(Protocol):
    """The activation that a step belongs to."""

    ledger: Ledger
    steps: "Steps"
    busy_steps: int
    """How many have begun, and have neither ended nor been stopped."""

    def delivery_for(self, step: str, attempt: int, last: bool, timeout: float, key: str) -> Delivery: ...

    def step_is_over(self) -> None:
        """Called only while the worker drains."""


class Step(Call):
    attempts = 0
    """How many have failed."""
    retries = 0
    """How many of those spent a retry."""
    attempt: "Attempt | None" = None
    retry: Alarm | None = None
    busy = False
    copy_args: Callable[[], tuple[Any, ...]] | None = None
    """A replay skips the step, so the body must not see what that does to its arguments."""

    def __init__(
        self,
        name: str,
        digest: str,
        home: Home,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        plan: Plan,
        options: JobOptions,
        variables: Variables,
    ) -> None:
        self.kind = "step"
        self.name = name
        self.digest = digest
        self.home = home
        self.function = function
        self.args = args
        self.plan = plan
        self.options = options
        self.variables = variables

    def begin(self, ledger: Ledger) -> None:
        if self.stored is not None and not self.attempts:
            self.attempts = self.stored.attempts
            self.retries = max(self.attempts - ledger.free_attempts.get(self.id, 0), 0)
        self.busy = True
        self.home.busy_steps += 1
        self.home.steps.add(self)

    def stop(self) -> None:
        if self.busy:
            self.busy = False
            self.home.busy_steps -= 1
            self.home.steps.stop(self)


class Attempt(Execution):
    """One try at a step. It is the `ContextBackend` of its function."""

    alarm: Alarm | None = None
    thread: int | None = None
    said: deque[Json | Line] | None = None
    """Items and log lines, on their way from any thread to the loop."""
    _said_due = False

    def __init__(self, step: Step, delivery: Delivery, bridge: LinkBridge, began: float) -> None:
        self.step = step
        self.delivery = delivery
        self.bridge = bridge
        self.began = began

    def send_progress(self) -> None:
        self._progress_due = False
        if self.latest_progress is not None and not self.reported:
            self.step.home.ledger.progress(self.latest_progress)

    def emit(self, item: Json) -> None:
        self._say(item)

    def log(self, line: Line) -> None:
        self._say(line)

    def _say(self, entry: Json | Line) -> None:
        if not self.reported:
            vars(self).setdefault("said", deque()).append(entry)
            if not self._said_due:
                self._said_due = True
                with suppress(RuntimeError):  # An abandoned thread can outlive the loop.
                    self.bridge.loop.call_soon_threadsafe(self.send_said)

    def send_said(self) -> None:
        self._said_due = False
        while self.said and not self.reported and self.step.busy:
            output_of = partial(self.step.home.ledger.output_of, self.step.name, self.delivery.attempt)
            if isinstance(entry := self.said.popleft(), str):
                output_of(len(entry)).items.append(entry)
            else:
                output_of(len(entry[-1])).lines.append(entry)

    def call(self) -> Any:
        step = self.step
        CURRENT_DELIVERY.set(self.delivery)
        if self.span is not None:
            self.span.make_current()
        args, keywords = step.args if step.copy_args is None else step.copy_args(), {}
        if (name := step.plan.context_name) is not None:
            context, place = _StepContext(self.delivery, self), step.plan.context_place
            if place <= len(args):
                args = (*args[:place], context, *args[place:])
            else:
                keywords[name] = context
        if self.in_thread:
            return with_fresh_connections(step.function, args, keywords)
        fresh_connections_for_task()
        return step.function(*args, **keywords)


class _StepContext(Context):
    def _call_key(self, job: NewJob) -> Any:
        """The job behind a step changes with each activation, so its enqueues go by the step's own key."""
        key = f"{self.idempotency_key}:{super()._call_key(job).partition(':')[2]}"
        data = key.encode()  # It holds the step's name and branch, so it may be too long for a key.
        job.idempotency_key = key if len(data) <= NAME_BYTES else sha256(data).hexdigest()


class Steps:
    """At most `bound` attempts run at once. Create it on the loop.

    A task costs more than a quick step does. So one task runs step after step, until one of them has to wait.
    That step keeps the task, as its timeouts and cancel scopes act on it, and another takes over the rest.
    So does a step that cancels the task or keeps hold of it.
    """

    def __init__(self, bridge: LinkBridge, bound: int) -> None:
        self._bridge = bridge
        self._clock = bridge.clock
        self._limits = bridge.limits
        self.random = Random()
        self._bound = bound
        self._threads = ThreadPool(bridge.loop, self._run_in_thread, self._thread_ended)
        self.waiting: deque[Step] = deque()
        self.attempts: dict[Attempt, None] = {}
        """Those that have had to wait, until they end or are given up on."""
        self.runners: set[asyncio.Task[None]] = set()
        self.current: Attempt | None = None
        """The one that is holding the loop."""
        self.starting = False
        self.paused = False
        self.owner: asyncio.Task[Any] | None = None
        """The task that runs the worker."""

    def add(self, step: Step) -> None:
        self.waiting.append(step)
        if not self.starting:
            self._start_runner()

    def stop(self, step: Step) -> None:
        if step.retry is not None:
            step.retry.cancel()
        if (attempt := step.attempt) is not None:
            self._interrupt(attempt)
            self._end(attempt, Outcome("", 0, "released"))

    def close(self) -> None:
        self.paused = True
        self._threads.close()

    def _start_runner(self) -> None:
        if self.waiting and not (self.starting or self.paused) and len(self.attempts) < self._bound:
            self.starting = True
            self._spawn(self._run_many())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        bridge = self._bridge
        runner = asyncio.Task(work, loop=bridge.loop, name="callboard.step", context=bridge.variables.copy())
        self.runners.add(runner)
        runner.add_done_callback(self.runners.discard)
        return runner

    async def _run_many(self) -> None:
        runner, waiting, bridge, spans = asyncio.current_task(), self.waiting, self._bridge, tracer()
        assert runner is not None
        now, blocking = self._clock.monotonic, []
        turn_ends, kept, marks = time.monotonic() + _TURN_SECONDS, None, marks_on(runner)
        while waiting and not self.paused and len(self.attempts) < self._bound and kept is None:
            if not (step := waiting.popleft()).busy:
                continue
            options, key = step.options, f"{step.id}:{step.digest}"
            last = step.retries >= options.max_retries
            delivery = step.home.delivery_for(step.name, step.attempts + 1, last, options.timeout, key)
            attempt = step.attempt = Attempt(step, delivery, bridge, now())
            if spans is not None:
                attempt.span = AttemptSpan(spans, delivery)
            variables = step.variables.copy()
            if not step.plan.is_async:
                attempt.in_thread = True
                self._watch(attempt)
                blocking.append((attempt, variables))
                continue
            work = self._run_on_loop(attempt)
            self.current = attempt
            try:
                kept = attempt, work, variables, variables.run(work.send, None)
            except StopIteration:
                if marks_on(runner) != marks or time.monotonic() > turn_ends:
                    break
            finally:
                self.current = None
        if blocking:
            self._threads.submit(blocking)
        if kept is not None:
            kept[0].runner = runner
            self._watch(kept[0])
        self.starting = False
        self._start_runner()
        if kept is not None:
            attempt, work, variables, awaited = kept
            await carry_on(work, awaited, partial(self._resume, attempt, variables))

    def _resume(self, attempt: Attempt, variables: Variables, *call: Any) -> Any:
        self.current = attempt
        try:
            return variables.run(*call)
        finally:
            self.current = None

    async def _run_on_loop(self, attempt: Attempt, begun: Any = None) -> None:
        delivery = attempt.delivery
        try:
            value = await (attempt.call() if begun is None else begun)
            try:
                outcome = returned(delivery, value, self._limits, True)
            except NotQuick as slow:
                attempt.moving_values = True
                outcome = await off_loop(slow.size, returned, delivery, value, self._limits)
            if attempt.unconfirmed:
                await asyncio.gather(*map(asyncio.wrap_future, attempt.unconfirmed))
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self.owner and self.owner.cancelling():
                return  # The whole loop is being shut down, which is not the step's failure.
            outcome = raised(delivery, error, self._limits)
        if outcome.result is not None and len(outcome.result) > tags.LARGE_BYTES:
            await self._store_and_end(attempt, outcome)
        else:
            self._end(attempt, outcome)

    async def _store_and_end(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.moving_values = True
        try:
            if not attempt.cancelled:
                outcome.result = await attempt.stored(outcome.result or "null")
        except Exception as error:
            outcome = not_stored(attempt.delivery, error, self._limits)
        self._end(attempt, outcome)

    def _run_in_thread(self, item: tuple[Attempt, Variables]) -> Any:
        attempt, variables = item
        attempt.thread = thread_id()
        return None if attempt.cancelled else variables.run(self._call_blocking, attempt)

    def _call_blocking(self, attempt: Attempt) -> Any:
        try:
            value = attempt.call()
            if isawaitable(value):  # As from `lambda: client.get(url)`.
                return value
            for answer in attempt.unconfirmed:
                answer.result()
            return returned(attempt.delivery, value, self._limits)
        except BaseException as error:
            return raised(attempt.delivery, error, self._limits)

    def _thread_ended(self, item: tuple[Attempt, Variables], ending: Any) -> None:
        attempt, variables = item
        attempt.in_thread = False
        if attempt.cancelled:
            if isinstance(ending, types.CoroutineType):
                ending.close()
            self._end(attempt, Outcome("", 0, "released"))
        elif not isinstance(ending, Outcome):
            attempt.runner = self._spawn(self._take_over(attempt, ending, variables))
        elif len(ending.result or "") > tags.LARGE_BYTES:
            attempt.runner = self._spawn(self._store_and_end(attempt, ending))
        else:
            self._end(attempt, ending)

    async def _take_over(self, attempt: Attempt, awaitable: Any, variables: Variables) -> None:
        await carry_on(self._run_on_loop(attempt, awaitable), None, partial(self._resume, attempt, variables))

    # Timeouts

    def _watch(self, attempt: Attempt) -> None:
        self.attempts[attempt] = None
        self._set_alarm(attempt, min(SHOWN_AFTER, attempt.delivery.timeout), self._show)

    def _set_alarm(self, attempt: Attempt, delay: float, ring: Callable[[Attempt], None]) -> None:
        attempt.alarm = self._clock.call_later(delay, partial(ring, attempt))

    def _show(self, attempt: Attempt) -> None:
        if not attempt.step.recorded:
            attempt.step.home.ledger.send(attempt.step)
        left = attempt.began + attempt.delivery.timeout - self._clock.monotonic()
        self._set_alarm(attempt, max(left, 0), self._time_out)

    def _time_out(self, attempt: Attempt) -> None:
        if attempt.moving_values:  # Its function has returned.
            return
        delivery = attempt.delivery
        attempt.verdict = verdict = self._timed_out(delivery)
        self._interrupt(attempt)
        if attempt.in_thread:
            log(logging.WARNING, delivery, "timed out in a thread, which runs on")
        # A retry waits a while for this attempt to end, so that the two seldom overlap.
        grace = 0 if delivery.last_attempt else min(max(delivery.timeout, _SHORTEST_GRACE), _LONGEST_GRACE)
        self._set_alarm(attempt, grace, lambda _: self._end(attempt, verdict))

    def _timed_out(self, delivery: Delivery) -> Outcome:
        return Outcome(
            delivery.job_id, delivery.token, "timed_out", error=f"timed out after {delivery.timeout:g} s"
        )

    def _interrupt(self, attempt: Attempt) -> None:
        attempt.cancelled = True
        if attempt.runner is not None:
            attempt.runner.cancel()

    # Ending an attempt

    def _end(self, attempt: Attempt, outcome: Outcome) -> None:
        if attempt.reported:
            return
        step, seconds = attempt.step, self._clock.monotonic() - attempt.began
        if attempt.latest_progress is not None:
            attempt.send_progress()
        if attempt.said:
            attempt.send_said()
        attempt.reported, step.attempt = True, None
        if attempt.alarm is not None:
            attempt.alarm.cancel()
            del self.attempts[attempt]
            self._start_runner()
        if attempt.verdict is not None:
            outcome = attempt.verdict
        elif seconds > step.options.timeout and attempt.alarm is None:  # It held the loop all that time.
            outcome = self._timed_out(attempt.delivery)
        if attempt.span is not None:
            attempt.span.end(outcome)
        if not step.busy:
            return
        end = StepEnd(step.id, step.name, step.digest, step.after, seconds, outcome.result)
        if outcome.ending != "completed":
            self._failed(attempt.delivery, end, outcome)
        home = step.home
        home.ledger.step_ended(step, end)
        if not (end.retries and self._retry_in_memory(step, outcome)):
            step.busy = False
            home.busy_steps -= 1
        if self.paused:
            home.step_is_over()

    def _failed(self, delivery: Delivery, end: StepEnd, outcome: Outcome) -> None:
        log_outcome(delivery, outcome)
        end.result, end.error, end.error_type = None, outcome.error, outcome.error_type
        end.traceback, end.attempt = outcome.traceback, delivery.attempt
        end.retries = outcome.ending != "refused" and not (delivery.last_attempt and outcome.spends_retry)

    def _retry_in_memory(self, step: Step, outcome: Outcome) -> bool:
        """Sets the timer for its next attempt. False if that is a stored one."""
        delay = outcome.retry_after
        if delay is None:
            delay = backoff(step.options, step.retries, self.random)
        step.attempts += 1
        step.retries += outcome.spends_retry
        if delay > _LONGEST_WAIT_IN_MEMORY:
            step.home.ledger.wait_to_retry(step, delay, step.attempts - step.retries)
            return False
        step.retry = self._clock.call_later(delay, partial(self.add, step))
        return True
