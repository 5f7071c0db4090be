"""Where a run's time went, from its recorded times."""

from dataclasses import dataclass
from datetime import datetime

from ..workflow.definition import Definition
from ..workflow.states import CACHE_HIT
from .views import RunView


@dataclass(slots=True)
class RunAnalysis:
    durations: dict[str, float]
    """Seconds from each step's first start to its end, or to now. A step that never started has none."""
    waits: dict[str, float]
    """Seconds that each step spent queued before its first start."""
    critical_path: list[str]
    """The chain of steps whose durations add up to the most, without those that never started."""
    critical_seconds: float
    bottleneck: str
    """The longest step on that path."""
    bottleneck_share: float
    """Of the path's time, from 0 to 1."""
    levels: list[list[str]]
    states: dict[str, str]


def analyze_run(definition: Definition, run: RunView, now: datetime) -> RunAnalysis:
    durations, waits = {}, {}
    for name, step in run.steps.items():
        end = step.ended_at or now
        if step.started_at is not None:
            durations[name] = max((end - step.started_at).total_seconds(), 0)
        if step.scheduled_at is not None:
            waits[name] = max(((step.started_at or end) - step.scheduled_at).total_seconds(), 0)
    worst = definition.bottleneck(dict.fromkeys(run.steps, 0.0) | durations)
    states = {name: step.state.value for name, step in run.steps.items()}
    return RunAnalysis(
        durations,
        waits,
        [name for name in worst.path.steps if name in durations or states[name] == CACHE_HIT],
        worst.path.cost,
        worst.step,
        worst.share,
        definition.levels(),
        states,
    )
