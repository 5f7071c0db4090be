"""How a process leads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.rules.releases import DeclaredSchedule
from ...workflow.size_limits import DEFAULT_LIMITS, Limits
from ..contract.requests import AppProcess
from ..runtime.clock import Clock, SystemClock


@dataclass(frozen=True, slots=True)
class LeaderOptions:
    limits: Limits = DEFAULT_LIMITS
    default_queue: str = "default"
    clock: Clock = field(default_factory=SystemClock)
    random: Random = field(default_factory=Random)
    passive: bool = False
    """Answers calls, but fires no timers: for a one-shot command that found no leader."""
    is_dead: Callable[[str], bool] = lambda holder: False
    """Whether the holder of a running job is known to be gone. Any other gets a fresh lease."""
    retention: float | None = None
    """Seconds for which finished work is kept. None is for ever."""
    declarations: tuple[TaskDeclaration, ...] = ()
    """This process's tasks. Recovery makes jobs and cache keys, and must use these, not the stored ones."""
    process: Callable[[], AppProcess | None] = lambda: None
    """This process, while it counts as a live one of its app's release."""
    new_schedules: Callable[[], Mapping[str, Sequence[DeclaredSchedule]]] = dict
    """Its app's schedules by tenant, until a leader has accepted them."""
    blobs: str | None = None
    """The object store for large values. None leaves them where the store has been putting them."""
    outlives_term: bool = False
    """Whether another can take over while this process is still open."""
