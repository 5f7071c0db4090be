"""The table of step kinds: what each takes, how it starts, recovers and stops, and how it is shown.

A new kind is a class here, its name in `Kind`, a method of the builder, and its key in `formats/parse.py`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Final, TypeAlias

from .blobs.names import BlobError
from .definition.definition import StepSpec
from .definition.predicate import Path, PredicateError, read_path, write_path
from .definition.step_kind import Settings, StepKind
from .definition.when import Place
from .errors import InvalidInput
from .flows.kind import FunctionKind
from .messages import past_limit, show, show_time
from .options import LARGEST_COUNT, Options, check_choice, check_integer, check_name, seconds
from .rules import advance, context_settings, fan_out, signals
from .rules.turn import Load, Turn, Wake
from .size_limits import Limits
from .state.context import PARENT
from .state.states import READY, SKIPPED, SLEEPING, WAITING_APPROVAL, WAITING_SIGNAL
from .state.step import NO_RESULTS, StepRun
from .values.codec import decode, encode, without_none
from .values.loading import NotLoaded

_WhyQueued: TypeAlias = Callable[[str | None], str]

_JOB: Final = ("task", "args", "payload", *Options.__annotations__)
PLAIN_ONLY: Final = ("compensate", "compensate_failed", "cache", "gathers")


class _JobKind(StepKind):
    """Runs one job, and settles when the job does."""

    required = "task"

    def recover(self, turn: Turn, step: StepRun) -> None:
        if step.state == READY and turn.run.rollback_declined:
            advance.stop_job(turn, step)

    stop = staticmethod(advance.stop_job)

    def describe(self, step: StepRun, why_queued: _WhyQueued) -> str:
        return why_queued(step.job_id) or " is running"


class TaskKind(_JobKind):
    name, noun, shapes = "task", "a plain step", ("[%s]", "box")
    shared_settings = (*_JOB, *PLAIN_ONLY)
    start = staticmethod(advance.start_task)


class FanInKind(_JobKind):
    name, noun, shapes, wire_key = "fan_in", "a fan-in", ("[%s]", "invtrapezium"), "fan_in"
    shared_settings = _JOB
    fans_in = True

    def start(self, turn: Turn, step: StepRun) -> None:
        source = turn.run.steps[step.spec.predecessors[0]]
        if source.result is None:
            return advance.end_step(turn, step, SKIPPED, NO_RESULTS, "the fan-out has no result")
        advance.start_task(turn, step, leading=source.fan.results_list())

    def to_wire(self, spec: StepSpec) -> object:
        return True


class _ItemsKind(StepKind):
    """Runs a job or a child run for each item, and settles when they have all ended."""

    has_items = True

    def recover(self, turn: Turn, step: StepRun) -> None:
        if advance.is_stopping(turn.run, step):
            return self.stop(turn, step)
        fan_out.stop_if_doomed(turn, step)
        advance.advance_items(turn, step)

    def stop(self, turn: Turn, step: StepRun) -> None:
        fan_out.stop_active(turn, step, advance.stop_error(turn.run))
        advance.advance_items(turn, step)


def _items_path(value: object, what: str, limits: Limits) -> tuple[str, ...]:
    if isinstance(value, Place):
        return _path(value, what, limits)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], str):
        raise InvalidInput(
            f"{what} is a path to an array in the context, not the items: "
            f"put {show(value)} in the context, and give its name"
        )
    return read_path(decode(encode(value, what, limits)), what)


def _item_key(value: Any, what: str, limits: Limits) -> str:
    if value in ("_context", "_index", PARENT):
        raise InvalidInput(f"{what} cannot be {show(value)}, which the engine sets")
    return check_name(value, what)


def _max_items(value: object, what: str, limits: Limits) -> int:
    count, most = check_integer(value, what, 1, LARGEST_COUNT), limits.fan_out_items
    if count > most:
        raise InvalidInput(f"{what} is {count:,}: {past_limit('fan_out_items', most, 'items')}")
    return count


class FanOutKind(_ItemsKind):
    name, noun, shapes, wire_key = "fan_out", "a fan-out", ("{{%s}}", "hexagon"), "fan_out"
    shared_settings = _JOB
    own_settings: ClassVar[Settings] = {
        "items_from": ("items_path", _items_path),
        "item_key": ("item_key", _item_key),
        "max_items": ("max_items", _max_items),
        "max_parallel": ("max_parallel", lambda value, what, _: check_integer(value, what, 1, LARGEST_COUNT)),
        "tolerate": ("tolerate", lambda value, what, _: check_integer(value, what, 0, LARGEST_COUNT)),
    }
    required = "task"
    fans_out = True

    def start(self, turn: Turn, step: StepRun) -> None:
        try:
            refusal = fan_out.expand(turn, step)
        except NotLoaded as need:
            return turn.effects.append(Load(step.spec.index, need.names))
        except BlobError as error:
            refusal = fan_out.unreadable(step, error)
        if refusal is not None:
            return advance.fail(turn, step, refusal)
        advance.advance_items(turn, step)

    def describe(self, step: StepRun, why_queued: _WhyQueued) -> str:
        items, first = step.fan, next(fan_out.active_ids(step), None)
        done = items.completed + len(items.errors)
        return f" has finished {done:,} of {len(items.states):,} items{why_queued(first)}"

    def to_wire(self, spec: StepSpec) -> object:
        return without_none(
            path=write_path(spec.items_path),
            item_key=None if spec.item_key == "item" else spec.item_key,
            max_items=spec.max_items,
            max_parallel=spec.max_parallel,
            tolerate=spec.tolerate or None,
        )


class SubWorkflowKind(_ItemsKind):
    name, noun, shapes, wire_key = "sub_workflow", "a sub-workflow", ("[[%s]]", "box3d"), "workflow"
    shared_settings = ("payload",)

    def start(self, turn: Turn, step: StepRun) -> None:
        turn.run.step_expanded(turn.now, step.spec.index, None if step.items else 1)
        advance.advance_items(turn, step)

    def describe(self, step: StepRun, why_queued: _WhyQueued) -> str:
        return f" waits for child run {next(fan_out.active_ids(step), None)}"


class _ParkedKind(StepKind):
    """Waits in `state`, with a timer if the step has a duration."""

    parks = True
    state: ClassVar[str]

    def start(self, turn: Turn, step: StepRun) -> None:
        try:
            due_at, message = self.due_at(turn, step), self.message(turn, step)
        except NotLoaded as need:
            return turn.effects.append(Load(step.spec.index, need.names))
        except (BlobError, InvalidInput, PredicateError) as error:
            return advance.fail(turn, step, str(error))
        turn.run.step_parked(turn.now, step.spec.index, self.state, due_at, message)
        if step.decision is not None:  # It was decided before it was reached.
            return advance.apply_decision(turn, step)
        self.recover(turn, step)

    def due_at(self, turn: Turn, step: StepRun) -> float | None:
        return None if step.spec.duration is None else turn.now + step.spec.duration

    def message(self, turn: Turn, step: StepRun) -> str | None:
        return None

    def recover(self, turn: Turn, step: StepRun) -> None:
        if step.due_at is not None:
            turn.effects.append(Wake(step.spec.index, step.due_at))

    def stop(self, turn: Turn, step: StepRun) -> None:
        advance.cancel(turn, step)


def _timeout(value: Any, what: str, limits: Limits) -> float:
    return seconds(value, what, positive=True)


def _path(place: Place, what: str, limits: Limits) -> Path:
    return read_path(decode(encode(place.path, what, limits)), f"the path of {what}")


def _until(value: object, what: str, limits: Limits) -> float | Path:
    if isinstance(value, Place):
        return _path(value, what, limits)
    try:
        return context_settings.timestamp(value, what)
    except InvalidInput as error:
        hint = "; to read the context, give at(...), or {path: ...} in a file"
        raise InvalidInput(f"{error}{hint * isinstance(value, str)}") from None


def _message(value: object, what: str, limits: Limits) -> str | Path:
    if isinstance(value, Place):
        return _path(value, what, limits)
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be a string, not {show(value)}")
    return str(decode(encode(value, what, limits)))


class GateKind(_ParkedKind):
    name, noun, shapes, wire_key = "gate", "a gate", ("{%s}", "diamond"), "gate"
    own_settings: ClassVar[Settings] = {
        "timeout": ("duration", _timeout),
        "on_timeout": ("on_timeout", lambda value, what, _: check_choice(value, what, ("reject", "approve"))),
        "message": ("message", _message),
    }
    state = WAITING_APPROVAL
    takes_decision = True

    def message(self, turn: Turn, step: StepRun) -> str | None:
        path = step.spec.message
        return context_settings.gate_message(turn, step, path) if isinstance(path, tuple) else None

    def wake(self, turn: Turn, step: StepRun) -> None:
        approved = step.spec.on_timeout == "approve"
        reason = None if approved else "gate timeout"
        turn.run.decided(turn.now, step.spec.index, approved, "timeout", "null", reason, None)
        advance.apply_decision(turn, step)

    def describe(self, step: StepRun, why_queued: _WhyQueued) -> str:
        return " waits for approval" + (f" until {show_time(step.due_at)}" if step.due_at else "")

    def to_wire(self, spec: StepSpec) -> object:
        on_timeout = None if spec.on_timeout == "reject" else spec.on_timeout
        message = {"path": write_path(spec.message)} if isinstance(spec.message, tuple) else spec.message
        return without_none(timeout_secs=spec.duration, on_timeout=on_timeout, message=message)


class SleepKind(_ParkedKind):
    name, noun, shapes, wire_key = "sleep", "a sleep", ("([%s])", "ellipse"), "sleep_secs"
    own_settings: ClassVar[Settings] = {
        "duration": ("duration", lambda value, what, _: seconds(value, what)),
        "until": ("until", _until),
    }
    state = SLEEPING

    def due_at(self, turn: Turn, step: StepRun) -> float | None:
        if (until := step.spec.until) is None:
            return super().due_at(turn, step)
        return max(
            context_settings.sleep_end(turn, step, until) if isinstance(until, tuple) else until, turn.now
        )

    def wake(self, turn: Turn, step: StepRun) -> None:
        advance.succeed(turn, step, "null")

    def describe(self, step: StepRun, why_queued: _WhyQueued) -> str:
        return f" sleeps until {show_time(step.due_at or 0)}"

    def to_wire(self, spec: StepSpec) -> object:
        return spec.duration


class WaitForKind(_ParkedKind):
    name, noun, shapes, wire_key = "wait_for", "a wait for a signal", (">%s]", "cds"), "wait_for"
    own_settings: ClassVar[Settings] = {
        "signal": ("signal", lambda value, what, _: check_name(value, what)),
        "timeout": ("duration", _timeout),
    }
    required = "signal"
    state = WAITING_SIGNAL

    def recover(self, turn: Turn, step: StepRun) -> None:
        name = step.spec.signal or ""
        if step.signal is not None or signals.waiting(turn.run, name) is not None:
            return self.signalled(turn, step, name)
        signals.listen(turn.run, step, name)
        super().recover(turn, step)

    def signalled(self, turn: Turn, step: StepRun, name: str) -> None:
        if step.signal is None:  # After a retry it has the one that it read before.
            turn.run.signal_read(turn.now, step.spec.index, name)
        assert step.signal is not None
        self._leave(turn, step)
        advance.succeed(turn, step, step.signal.data)

    def wake(self, turn: Turn, step: StepRun) -> None:
        self._leave(turn, step)
        advance.fail(turn, step, f"no signal {show(step.spec.signal)} came within {step.spec.duration:.10g}s")

    def stop(self, turn: Turn, step: StepRun) -> None:
        self._leave(turn, step)
        advance.cancel(turn, step)

    def _leave(self, turn: Turn, step: StepRun) -> None:
        signals.stop_listening(turn.run, step, step.spec.signal or "")
        if step.due_at is not None:
            turn.effects.append(Wake(step.spec.index, None))

    def describe(self, step: StepRun, why_queued: _WhyQueued) -> str:
        until = f" until {show_time(step.due_at)}" if step.due_at else ""
        return f" waits for the signal {show(step.spec.signal)}{until}"

    def to_wire(self, spec: StepSpec) -> object:
        return without_none(signal=spec.signal, timeout_secs=spec.duration)


KINDS: Final[dict[str, StepKind]] = {
    kind.name: kind()
    for kind in (
        TaskKind,
        FanOutKind,
        SubWorkflowKind,
        FanInKind,
        GateKind,
        SleepKind,
        WaitForKind,
        FunctionKind,
    )
}
