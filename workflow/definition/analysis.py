"""Questions about a definition's graph. `Definition` has a method for each."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..messages import show
from ..options import Duration, check_integer, seconds

if TYPE_CHECKING:
    from .definition import Definition, StepSpec


class Stats(NamedTuple):
    steps: int
    edges: int
    depth: int
    """The number of levels."""
    width: int
    """The steps in the largest level."""
    density: float
    """The edges, as a share of the most that this many steps could have."""


class CriticalPath(NamedTuple):
    steps: list[str]
    cost: float


class Bottleneck(NamedTuple):
    step: str
    cost: float
    share: float
    """Of the critical path's cost, from 0 to 1."""
    path: CriticalPath


def reachable(
    definition: "Definition", start: "StepSpec", neighbours: "Callable[[StepSpec], tuple[int, ...]]"
) -> list[str]:
    seen: set[int] = set()
    pending = [start]
    while pending:
        for index in neighbours(pending.pop()):
            if index not in seen:
                seen.add(index)
                pending.append(definition.steps[index])
    return [definition.steps[index].name for index in sorted(seen)]


def levels(definition: "Definition") -> list[list[str]]:
    depth = [0] * len(definition.steps)
    for index in definition.order:
        depth[index] = max((depth[before] + 1 for before in definition.steps[index].predecessors), default=0)
    found: list[list[str]] = [[] for _ in range(max(depth) + 1)]
    for step in definition.steps:
        found[depth[step.index]].append(step.name)
    return found


def stats(definition: "Definition") -> Stats:
    steps = len(definition.steps)
    edges = sum(len(step.predecessors) for step in definition.steps)
    widths = [len(level) for level in levels(definition)]
    return Stats(steps, edges, len(widths), max(widths), edges / (steps * (steps - 1) / 2) if edges else 0.0)


def execution_plan(definition: "Definition", max_workers: int | None) -> list[list[str]]:
    if max_workers is None:
        return levels(definition)
    size = check_integer(max_workers, "max_workers", 1, 2**31 - 1)
    return [
        level[start : start + size] for level in levels(definition) for start in range(0, len(level), size)
    ]


def _costs_by_index(definition: "Definition", costs: Mapping[str, Duration] | None) -> list[float]:
    by_index: list[float] = [1 if costs is None else 0] * len(definition.steps)
    for name, cost in (costs or {}).items():
        by_index[definition.step(name).index] = seconds(cost, f"the cost of {show(name)}", most=2**63)
    return by_index


def critical_path(definition: "Definition", costs: Mapping[str, Duration] | None) -> CriticalPath:
    steps = definition.steps
    total = _costs_by_index(definition, costs)
    came_from: dict[int, int] = {}
    for index in definition.order:
        if steps[index].predecessors:
            came_from[index] = max(steps[index].predecessors, key=total.__getitem__)
            total[index] += total[came_from[index]]
    path = [max((step.index for step in steps if not step.successors), key=total.__getitem__)]
    while path[-1] in came_from:
        path.append(came_from[path[-1]])
    return CriticalPath([steps[index].name for index in reversed(path)], total[path[0]])


def bottleneck(definition: "Definition", costs: Mapping[str, Duration] | None) -> Bottleneck:
    path = critical_path(definition, costs)
    by_index = _costs_by_index(definition, costs)
    on_path = {name: by_index[definition.by_name[name].index] for name in path.steps}
    dearest = max(on_path, key=on_path.__getitem__)
    return Bottleneck(dearest, on_path[dearest], on_path[dearest] / path.cost if path.cost else 0.0, path)
