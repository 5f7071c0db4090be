"""OpenTelemetry spans. Nothing here imports OpenTelemetry before the program has given it a provider.

A trace is carried and stored as text: a W3C `traceparent`, then a space and the `tracestate` if there is one.
A process with no SDK passes that text on untouched.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any, Final, TypeAlias

from ...workflow.state.outcome import Outcome
from ...workflow.state.run import Run
from ...workflow.state.states import CANCELLED, COMPLETED
from ..contract.delivery import Delivery
from ..worker.forking import CURRENT_DELIVERY

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer, TracerProvider

Trace: TypeAlias = str

_PARENT: Final = re.compile(
    r"(?!ff)([0-9a-f]{2})(-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?"
)
_STATE: Final = re.compile(r"[ -~]{1,512}")


def from_headers(parent: str | None, state: str | None) -> Trace | None:
    """A malformed header is dropped, as the W3C asks, instead of failing the request."""
    parts = _PARENT.fullmatch(parent.strip()) if parent else None
    if parts is None or (parts[1] == "00" and parts[3]):
        return None
    return f"00{parts[2]} {state}" if state and _STATE.fullmatch(state) else f"00{parts[2]}"


def checked(trace: Trace | None) -> Trace | None:
    return None if trace is None else from_headers(*trace.partition(" ")[::2])


def tracer() -> "Tracer | None":
    """None unless the program has set a provider."""
    api = sys.modules.get("opentelemetry.trace")
    # Another thread may be half way through importing it.
    provider = getattr(api, "get_tracer_provider", None)
    return None if provider is None else _tracer_of(provider())


@cache
def _tracer_of(provider: "TracerProvider") -> "Tracer | None":
    from opentelemetry.trace import NoOpTracer, ProxyTracerProvider

    found = None if isinstance(provider, ProxyTracerProvider) else provider.get_tracer("callboard")
    return None if isinstance(found, NoOpTracer) else found


def current() -> Trace | None:
    """The calling code's span, or else that of the attempt which it is part of."""
    if tracer() is not None and (trace := _as_text(None)):
        return trace
    delivery = CURRENT_DELIVERY.get()
    return None if delivery is None else delivery.trace


def resume(trace: Trace) -> None:
    """Spans that the calling context starts from now on are the trace's children."""
    if tracer() is not None:
        from opentelemetry.context import attach

        attach(_as_context(trace))


def _as_context(trace: Trace | None) -> "Context":
    """Starts from an empty context, since the current one belongs to whichever caller woke the engine."""
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent, _, state = (trace or "").partition(" ")
    return TraceContextTextMapPropagator().extract({"traceparent": parent, "tracestate": state}, Context())


def _as_text(span: "Span | None") -> Trace | None:
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, None if span is None else set_span_in_context(span))
    return from_headers(headers.get("traceparent"), headers.get("tracestate"))


def _attributes(**values: Any) -> dict[str, Any]:
    return {f"callboard.{name}": value for name, value in values.items() if value is not None}


# Submitting


def sending(verb: str, name: str) -> AbstractContextManager[Trace | None]:
    """A span around a submit or an enqueue. Yields the trace to store with the work."""
    spans = tracer()
    return nullcontext(current()) if spans is None else _sending(spans, f"{verb} {name}")


@contextmanager
def _sending(spans: "Tracer", name: str) -> Iterator[Trace | None]:
    from opentelemetry.trace import SpanKind

    with spans.start_as_current_span(name, kind=SpanKind.PRODUCER) as span:
        yield _as_text(span)


def new_trace(workflow: str) -> Trace | None:
    """Starts a trace for a run that has none, such as a scheduled one, so that its steps share it."""
    if (spans := tracer()) is None:
        return None
    from opentelemetry.trace import SpanKind

    span = spans.start_span(f"submit {workflow}", _as_context(None), SpanKind.PRODUCER)
    span.end()
    return _as_text(span)


# Attempts


class AttemptSpan:
    """Lasts from an attempt's delivery until its report. It replaces the delivery's trace with itself."""

    def __init__(self, spans: "Tracer", delivery: Delivery) -> None:
        from opentelemetry.trace import SpanKind

        attributes = _attributes(
            task=delivery.task,
            queue=delivery.queue,
            tenant=delivery.tenant,
            job=delivery.job_id,
            run=delivery.run_id,
            step=delivery.step,
            attempt=delivery.attempt,
        )
        parent = _as_context(delivery.trace)
        self._span = spans.start_span(f"process {delivery.task}", parent, SpanKind.CONSUMER, attributes)
        delivery.trace = _as_text(self._span)

    def make_current(self) -> None:
        """Call it in the handler's own context. That ends with the attempt, so nothing is detached."""
        from opentelemetry.context import attach
        from opentelemetry.trace import set_span_in_context

        attach(set_span_in_context(self._span))

    def end(self, outcome: Outcome) -> None:
        from opentelemetry.trace import StatusCode

        span = self._span
        span.set_attributes(_attributes(outcome=outcome.ending))
        if outcome.ending not in ("completed", "released") and outcome.spends_retry:
            span.set_status(StatusCode.ERROR, outcome.error)
            if outcome.traceback:
                details = {
                    "exception.message": outcome.error or "",
                    "exception.stacktrace": outcome.traceback,
                }
                span.add_event("exception", details)
        span.end()


# Runs


def run_span(run: Run) -> Callable[[], None] | None:
    """Returns a function that records an ended run's span. Call it once the ending is on disk.

    No span can stay open across a restart, so this one is made afterwards, from the stored times.
    """
    if (spans := tracer()) is None:
        return None
    from opentelemetry.trace import StatusCode

    state, error, ended_at = run.state, run.error, run.ended_at or run.created_at
    attributes = _attributes(
        workflow=run.definition.name,
        tenant=run.tenant,
        run=run.id,
        parent_run=run.parent and run.parent.run_id,
        retries=run.retries,
        outcome=state,
    )
    # Gates and sleeps have no attempts, and would otherwise show only as gaps.
    waits = [
        (f"{step.spec.kind} {step.state}", step.spec.name, step.ended_at - step.started_at, step.ended_at)
        for step in run.steps
        if step.spec.traits.parks and step.started_at and step.ended_at
    ]

    def record() -> None:
        name, parent = f"run {run.definition.name}", _as_context(run.trace)
        span = spans.start_span(name, parent, attributes=attributes, start_time=int(run.created_at * 1e9))
        for event, step, waited, at in waits:
            span.add_event(event, _attributes(step=step, waited=waited), int(at * 1e9))
        if state not in (COMPLETED, CANCELLED):
            span.set_status(StatusCode.ERROR, error or state)
        span.end(int(ended_at * 1e9))

    return record
