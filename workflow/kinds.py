"""The table of step kinds: what each takes, how it starts, recovers and stops, and how it is shown.

A new kind is a class here, its name in `Kind`, a method of the builder, and its key in `formats/parse.py`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Final, TypeAlias

from .blobs.names import BlobError
from .definition.definition import StepSpec
from .definition.predicate import read_path, write_path
from .definition.step_kind import Settings, StepKind
from .errors import InvalidInput
from .messages import past_limit, show, show_time
from .options import LARGEST_COUNT, Options, check_choice, check_integer, check_name, seconds
from .rules import advance, fan_out
from .rules.turn import Load, Turn, Wake
from .size_limits import Limits
from .state.context import PARENT
from .state.states import READY, SKIPPED, SLEEPING, WAITING_APPROVAL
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
        duration = step.spec.duration
        due_at = None if duration is None else turn.now + duration
        turn.run.step_parked(turn.now, step.spec.index, self.state, due_at)
        if step.decision is not None:  # It was decided before it was reached.
            return advance.apply_decision(turn, step)
        self.recover(turn, step)

    def recover(self, turn: Turn, step: StepRun) -> None:
        if step.due_at is not None:
            turn.effects.append(Wake(step.spec.index, step.due_at))

    stop = staticmethod(advance.cancel)


def _message(value: object, what: str, limits: Limits) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be a string, not {show(value)}")
    return str(decode(encode(value, what, limits)))


class GateKind(_ParkedKind):
    name, noun, shapes, wire_key = "gate", "a gate", ("{%s}", "diamond"), "gate"
    own_settings: ClassVar[Settings] = {
        "timeout": ("duration", lambda value, what, _: seconds(value, what, positive=True)),
        "on_timeout": ("on_timeout", lambda value, what, _: check_choice(value, what, ("reject", "approve"))),
        "message": ("message", _message),
    }
    state = WAITING_APPROVAL
    takes_decision = True

    def wake(self, turn: Turn, step: StepRun) -> None:
        approved = step.spec.on_timeout == "approve"
        reason = None if approved else "gate timeout"
        turn.run.decided(turn.now, step.spec.index, approved, "timeout", "null", reason, None)
        advance.apply_decision(turn, step)

    def describe(self, step: StepRun, why_queued: _WhyQueued) -> str:
        return " waits for approval" + (f" until {show_time(step.due_at)}" if step.due_at else "")

    def to_wire(self, spec: StepSpec) -> object:
        on_timeout = None if spec.on_timeout == "reject" else spec.on_timeout
        return without_none(timeout_secs=spec.duration, on_timeout=on_timeout, message=spec.message)


class SleepKind(_ParkedKind):
    name, noun, shapes, wire_key = "sleep", "a sleep", ("([%s])", "ellipse"), "sleep_secs"
    own_settings: ClassVar[Settings] = {"duration": ("duration", lambda value, what, _: seconds(value, what))}
    required = "duration"
    state = SLEEPING

    def wake(self, turn: Turn, step: StepRun) -> None:
        advance.succeed(turn, step, "null")

    def describe(self, step: StepRun, why_queued: _WhyQueued) -> str:
        return f" sleeps until {show_time(step.due_at or 0)}"

    def to_wire(self, spec: StepSpec) -> object:
        return spec.duration


KINDS: Final[dict[str, StepKind]] = {
    kind.name: kind() for kind in (TaskKind, FanOutKind, SubWorkflowKind, FanInKind, GateKind, SleepKind)
}
