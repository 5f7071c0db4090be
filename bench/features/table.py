"""Which features are measured, through what, and at what size."""

from dataclasses import dataclass

STORES = ("sqlite", "postgres")
GROWTH = 10

# By interface, its share of each feature's size. The slower ones do less, so that all take about as long.
FACES = {"engine": 1.0, "blocking": 0.5, "client": 0.4, "follower": 0.4, "sdk": 0.1, "cli": 0.2}

_ALL = frozenset(FACES)
_PYTHON = _ALL - {"sdk", "cli"}


@dataclass(frozen=True)
class Feature:
    """Its workload is the function of the same name in `workloads.py`."""

    size: int
    """The usual one. It is also measured at `GROWTH` times this."""
    unit: str
    faces: frozenset[str] = _ALL
    same_work: bool = False
    """The size is that of the store, and the work is the same at both. So the time should not grow."""


# Lists come first, while the store holds only what they put there.
FEATURES = {
    "lists": Feature(300, "stored runs", same_work=True),
    "order": Feature(300, "runs"),
    "chain": Feature(500, "steps"),
    "wide": Feature(1000, "steps"),
    "random-dag": Feature(1000, "steps"),
    "fan-tasks": Feature(1500, "items"),
    "fan-workflows": Feature(200, "items"),
    "jobs": Feature(1500, "jobs", _ALL - {"cli"}),
    "gates": Feature(200, "runs", _PYTHON),
    "sagas": Feature(200, "runs", _PYTHON),
    "cache-hits": Feature(200, "runs", _PYTHON),
    "retries": Feature(500, "items"),
    "limits": Feature(500, "jobs", _ALL - {"cli"}),
    "schedules": Feature(100, "schedules", _PYTHON),
    "typed": Feature(300, "runs"),
    "large-results": Feature(20, "runs"),
    "def-handlers": Feature(200, "runs"),
    "history": Feature(500, "steps", _ALL - {"sdk"}),
    "read-back": Feature(200, "runs", _PYTHON),
    "recovery": Feature(200, "runs", frozenset({"engine", "blocking"})),
}
