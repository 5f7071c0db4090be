"""An engine's metrics for Prometheus. Nothing is measured for them until the first scrape."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from itertools import accumulate
from typing import Final

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from . import blocking
from .actors.leader.hub import Hub
from .actors.telemetry.activity import BUCKETS
from .actors.telemetry.histogram import Histogram
from .actors.telemetry.metrics import QueueReading, Reading, read
from .engine import Engine
from .workflow.errors import InvalidInput
from .workflow.state.states import LIVE_RUN, RunState

__all__ = ["EngineCollector"]

_SHORT_BUCKETS: Final = (0.00025, 0.0005, 0.001, 0.0025, *BUCKETS[:11])
_PROBE_EVERY: Final = 0.1
_SCRAPE_TIMEOUT: Final = 2.0
"""How long a scrape from another thread waits for a blocked loop."""

_JOB_OUTCOMES: Final = {
    "completed": "completed",
    "retried": "retrying",
    "redelivered": "pending",
    "failed": "failed",
    "cancelled": "cancelled",
}
_QUEUE_GAUGES: Final[dict[str, tuple[str, Callable[[QueueReading], float]]]] = {
    "pending_jobs": ("Jobs that are due and unclaimed.", lambda queue: queue.pending),
    "scheduled_jobs": ("Jobs that are due later, retries included.", lambda queue: queue.scheduled),
    "running_jobs": ("Jobs that a worker holds.", lambda queue: queue.running),
    "oldest_pending_age_seconds": ("How long the oldest pending job has been due.", lambda it: it.oldest_age),
    "paused": ("1 if any tenant has paused the queue.", lambda queue: queue.paused),
}


class EngineCollector(Collector):
    """Register it with a prometheus_client registry, before or after the engine opens. Any thread may scrape.

    It counts every tenant's work. Only the leader reports on queues and runs, so nothing counts twice.
    """

    def __init__(self, engine: Engine | blocking.Engine) -> None:
        self._engine = engine._async if isinstance(engine, blocking.Engine) else engine
        if not isinstance(self._engine, Engine):
            raise InvalidInput(f"metrics come from an Engine, not a {type(engine).__name__}")
        self._commits, self._lags = Histogram(_SHORT_BUCKETS), Histogram(_SHORT_BUCKETS)
        self._probed: asyncio.Task[None] | None = None
        self._timed: Hub | None = None
        self._latest: list[Metric] = []

    def describe(self) -> list[Metric]:
        return [*self._own(False, False), _responsive(False), *_of_leader(None)]

    def collect(self) -> list[Metric]:
        life = self._engine._life
        if life is None or life.done():
            return [*self._own(False, False), _responsive(False)]
        answer: Future[list[Metric]] = Future()

        def measure() -> None:
            try:
                answer.set_result(self._measure(life))
            except Exception as fault:
                answer.set_exception(fault)

        with suppress(RuntimeError, TimeoutError):
            if _running_loop() is life.get_loop():
                measure()
            else:
                life.get_loop().call_soon_threadsafe(measure)
            return [*answer.result(_SCRAPE_TIMEOUT), _responsive(True)]
        return [*self._latest, _responsive(False)]

    def _measure(self, life: "asyncio.Task[None]") -> list[Metric]:
        engine = self._engine
        if self._probed is not life:
            self._probed = life
            self._probe(life, None)
        leader, up = engine._leader, engine.is_open and engine.host.problem() is None
        self._latest = [*self._own(leader is not None, up), *(_of_leader(read(leader.hub)) if leader else ())]
        return self._latest

    def _probe(self, life: "asyncio.Task[None]", due_at: float | None) -> None:
        """Measures the loop's lag by how late this timer fires, and hooks each new leader's commits."""
        loop, leader = life.get_loop(), self._engine._leader
        if due_at is not None:
            self._lags.add([max(loop.time() - due_at, 0)])
        hub = leader.hub if leader else None
        if hub is not None and hub is not self._timed:
            self._time_commits(hub)
        self._timed = hub
        if not life.done():
            due_at = loop.time() + _PROBE_EVERY
            loop.call_at(due_at, self._probe, life, due_at, context=Context())

    def _time_commits(self, hub: Hub) -> None:
        other_collector = hub.journal.on_commit

        def committed(seconds: float) -> None:
            self._commits.add([seconds])
            if other_collector is not None:
                other_collector(seconds)

        hub.journal.on_commit = committed

    def _own(self, leads: bool, up: bool) -> Iterator[Metric]:
        yield GaugeMetricFamily("callboard_leader", "1 if this process leads the store.", leads)
        yield GaugeMetricFamily("callboard_store_up", "1 if this process can have a write committed.", up)
        yield _histograms("commit_duration", "From sealing a batch until it is on disk.", {(): self._commits})
        yield _histograms("loop_lag", "How late the event loop runs a timer.", {(): self._lags})


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def _responsive(answered: bool) -> Metric:
    meaning = "0 if the engine is closed, or its loop is blocked and the other values are the last scrape's."
    return GaugeMetricFamily("callboard_loop_up", meaning, answered)


def _of_leader(reading: Reading | None) -> Iterator[Metric]:
    """With no reading, the families are empty."""
    queues = reading.queues if reading else {}
    for name, (meaning, value) in _QUEUE_GAUGES.items():
        gauge = GaugeMetricFamily(f"callboard_queue_{name}", meaning, labels=["queue"])
        for label, queue in queues.items():
            gauge.add_metric([label], value(queue))
        yield gauge
    # Zeros are reported too, since rate() misses the first increase of a series that was absent.
    jobs = CounterMetricFamily(
        "callboard_job_outcomes", "Attempts that ended, and jobs cancelled.", labels=["queue", "outcome"]
    )
    for label, queue in queues.items():
        for outcome, state in _JOB_OUTCOMES.items():
            jobs.add_metric([label, outcome], queue.totals.jobs[state])
    runs = CounterMetricFamily("callboard_run_outcomes", "Runs that ended, children too.", labels=["outcome"])
    for state in RunState:
        if reading and state not in LIVE_RUN:
            runs.add_metric([state.value], reading.runs[state])
    yield from (jobs, runs)
    durations = {(label,): queue.totals.durations for label, queue in queues.items()}
    waits = {(label,): queue.totals.waits for label, queue in queues.items()}
    yield _histograms("handler_duration", "From an attempt's claim until its outcome.", durations, "queue")
    yield _histograms("job_queue_wait", "From when an attempt was due until its claim.", waits, "queue")
    yield GaugeMetricFamily(
        "callboard_workers", "Workers that are attached.", reading.workers if reading else 0
    )


def _histograms(
    name: str,
    meaning: str,
    series: Mapping[tuple[()], Histogram] | Mapping[tuple[str], Histogram],
    *labels: str,
) -> Metric:
    family = HistogramMetricFamily(f"callboard_{name}_seconds", meaning, labels=labels)
    for values, histogram in series.items():
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        counts = accumulate(histogram.counts.get(index, 0) for index in range(len(bounds)))
        family.add_metric(values, list(zip(bounds, counts, strict=True)), histogram.total)
    return family
