"""What a key asks for, and the rules for a run that waits for its turn at one.

A job's or run's `turn` is its position in its key's line: the line's name, and then `HOLDS`, or `WAITS` and a
ticket. So a line sorts together and in order. This is part of the stored format.
"""

from dataclasses import dataclass
from typing import Final, Literal, TypeAlias, TypedDict, get_args

from ..definition.definition import Definition
from ..errors import InvalidInput
from ..messages import show, suggest
from ..options import Duration, check_name, seconds
from ..state.context import RunContext
from ..state.job import Job
from ..state.run import Run, new_steps
from ..state.states import COMPENSATING, PAUSED, RUNNING
from ..state.step import CANCEL, HALT
from ..values.codec import Json
from . import advance, compensation
from .turn import RUN_DEADLINE, Turn, Wake

OnConflict: TypeAlias = Literal["queue", "skip", "replace", "cancel"]
POLICIES: Final = get_args(OnConflict)
HOLDS: Final = "h"
WAITS: Final = "w"
SUPERSEDED: Final = "cancelled by newer work with the same key"


class KeyOptions(TypedDict, total=False):
    key: str | None
    on_conflict: OnConflict | None
    debounce: Duration | None
    debounce_max: Duration | None


@dataclass(slots=True)
class Keyed:
    key: str
    on_conflict: OnConflict = "queue"
    debounce: float | None = None
    debounce_max: float | None = None

    def quiet_at(self, first_asked_at: float, now: float) -> float | None:
        """When debounced work may start, if it is not asked for again."""
        if self.debounce is None:
            return None
        at = now + self.debounce
        return at if self.debounce_max is None else min(at, first_asked_at + self.debounce_max)


def keyed(
    key: str | None = None,
    on_conflict: OnConflict | None = None,
    debounce: Duration | None = None,
    debounce_max: Duration | None = None,
    delayed: bool = False,
) -> Keyed | None:
    """Checks a caller's options. `delayed` says that the work has a start time of its own."""
    if key is None:
        if on_conflict is None and debounce is None and debounce_max is None:
            return None
        given = {"on_conflict": on_conflict, "debounce": debounce, "debounce_max": debounce_max}
        name = next(name for name, value in given.items() if value is not None)
        raise InvalidInput(f"{name} needs a key, which says what work it applies to")
    key = check_name(key, "the key")
    if on_conflict is not None and on_conflict not in POLICIES:
        raise InvalidInput(f"on_conflict cannot be {show(on_conflict)}{suggest(on_conflict, POLICIES)}")
    if debounce is None:
        if debounce_max is not None:
            raise InvalidInput("debounce_max needs debounce, whose wait it caps")
        return Keyed(key, on_conflict or "queue")
    if on_conflict not in (None, "replace"):
        raise InvalidInput(f"debounce replaces the work that waits, so on_conflict cannot be {on_conflict!r}")
    if delayed:
        raise InvalidInput("debounce decides when the job starts: give no delay or run_at with it")
    quiet = seconds(debounce, "debounce", positive=True)
    most = None if debounce_max is None else seconds(debounce_max, "debounce_max", positive=True)
    if most is not None and most < quiet:
        raise InvalidInput(f"debounce_max ({most:g}s) must be at least debounce ({quiet:g}s)")
    return Keyed(key, "replace", quiet, most)


def tenant_prefix(tenant: str) -> str:
    """How the names of all its lines begin. A digit follows."""
    return f"{len(tenant)}:{tenant}"


def line_name(tenant: str, key: str) -> str:
    """No line's name begins with another's."""
    return f"{len(tenant)}:{tenant}{len(key)}:{key}"


def line_of(turn: str) -> str:
    return turn[:-1] if turn[-1] == HOLDS else turn.rpartition(WAITS)[0]


def is_waiting(turn: str | None) -> bool:
    return turn is not None and turn[-1] != HOLDS


def holds_key(work: Job | Run) -> bool:
    return work.turn is not None and work.turn[-1] == HOLDS


# Messages to a run


def line_up(turn: Turn, starts_at: float | None, paused: bool = False) -> None:
    """In place of `machine.start`, for a run that cannot start at once."""
    turn.run.lined_up(turn.now, starts_at)
    if paused:
        turn.run.moved(turn.now, PAUSED)
    take_turn(turn)


def take_turn(turn: Turn) -> None:
    """Lets a waiting run go on, if it has the key and its debounce is over. Its deadline counts from then."""
    run = turn.run
    if not (run.awaits_key and holds_key(run) and run.live) or run.to_reset is not None or run.awaits_held:
        return
    if run.starts_at is not None and run.starts_at > turn.now:
        return turn.effects.append(Wake(RUN_DEADLINE, run.starts_at))
    timeout = None if run.state == COMPENSATING else run.definition.timeout
    state = () if run.state == RUNNING else (run.state,)
    run.started(turn.now, None if timeout is None else turn.now + timeout, *state)
    turn.effects.append(Wake(RUN_DEADLINE, run.deadline_at))
    if run.state == COMPENSATING:
        return compensation.try_again(turn)
    turn.due.clear()
    advance.recount(turn)
    advance.advance(turn)


def can_be_replaced(run: Run, definition: Definition) -> bool:
    """It has never started. A gate that was decided early ties it to its graph."""
    if not run.awaits_key or run.retries or run.stop is not None or run.state == COMPENSATING:
        return False
    same = definition.digest == run.definition.digest
    return run.parent is None and (same or all(step.decision is None for step in run.steps))


def replace(
    turn: Turn, definition: Definition, context: dict[str, Json], metadata: Json, starts_at: float | None
) -> None:
    run, former_graph = turn.run, []
    if definition.digest != run.definition.digest:
        if run.inbox is not None:
            former_graph.append(run.definition.graph_text)
        run.definition, run.steps = definition, new_steps(definition)
        run.open = len(run.steps)
    run.context, run.metadata = RunContext(context, None), metadata
    run.stored, run.row_changed = 0, True  # Its whole row is stored again.
    run.lined_up(turn.now, starts_at, *former_graph)
    take_turn(turn)


def supersede(turn: Turn) -> None:
    if turn.run.state in (RUNNING, PAUSED) and turn.run.stop != CANCEL:
        advance.stop(turn, CANCEL, SUPERSEDED)
        advance.advance(turn)


def refuse(turn: Turn, key: str, ancestor_id: str) -> None:
    """In place of `machine.start`, for a child that asks for an ancestor's key, and after its retry."""
    if not turn.run.live or turn.run.stop is not None:
        return
    turn.run.started(turn.now, None)
    error = f"its ancestor, run {ancestor_id}, holds the key {show(key)}, so it would wait for ever"
    advance.stop(turn, HALT, error)
    for step in turn.run.steps:
        if not advance.is_stopping(turn.run, step):  # A halt spares clean-up steps, but nothing has run.
            advance.cancel(turn, step)
    advance.advance(turn)
