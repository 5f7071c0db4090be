"""Shows on the server's port what the app's handlers have done to its metrics in the child."""

from collections.abc import Iterable
from typing import Any, TypeAlias

_Series: TypeAlias = tuple[str, tuple[tuple[str, str], ...]]
Family: TypeAlias = tuple[str, str, str, list[tuple[str, dict[str, str], float]]]
"""A metric's name, meaning and type, and each sample's name, labels and value."""

_OF_THE_PROCESS = ("process_", "python_")


def _series(name: str, labels: dict[str, str]) -> _Series:
    return name, tuple(sorted(labels.items()))


def _adds_up(kind: str, sample: str) -> bool:
    return kind in ("counter", "histogram", "summary") and not sample.endswith("_created")


class Changes:
    """In the child. What the import did is left out, since the server has imported the app too."""

    def __init__(self) -> None:
        self._at_first: dict[_Series, float] = {}
        self._at_first = {_series(n, labels): v for *_, samples in self.read() for n, labels, v in samples}

    def read(self) -> list[Family]:
        from prometheus_client import REGISTRY

        families = []
        for metric in REGISTRY.collect():
            samples = []
            for name, labels, value, *_ in metric.samples:
                first = self._at_first.get(_series(name, labels))
                if value != first:
                    since = value - (first or 0) if _adds_up(metric.type, name) else value
                    samples.append((name, labels, since))
            if samples and not metric.name.startswith(_OF_THE_PROCESS):
                families.append((metric.name, metric.documentation, metric.type, samples))
        return families


def merged(own: Iterable[Any], changes: Iterable[Family]) -> list[Any]:
    """Counts are added to the server's. A gauge that the child has changed takes the child's value."""
    from prometheus_client.core import Metric, Sample

    metrics = {metric.name: metric for metric in own}
    for family, meaning, kind, changed in changes:
        metric = metrics.setdefault(family, Metric(family, meaning, kind))
        samples = {_series(each.name, each.labels): each for each in metric.samples}
        for name, labels, value in changed:
            ours = samples.get(_series(name, labels))
            value = float("nan") if value is None else value  # JSON has no NaN.
            total = value + ours.value if ours and _adds_up(kind, name) else value
            samples[_series(name, labels)] = Sample(name, labels, total)
        metric.samples = list(samples.values())
    return list(metrics.values())
