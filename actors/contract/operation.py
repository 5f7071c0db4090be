"""What a service's method declares about itself, so that it can be called over a network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Used as a decorator, which stores it in the method's `traits` and changes nothing else."""

    writes: bool
    """A read-only token may not call it, and a lost reply leaves its outcome unknown."""
    wait: str | None = None
    """The parameter that says for how many seconds the call may wait."""
    user_timeout: bool = False
    """A user chose that time, so the call must end by then even if the engine cannot be reached."""
    takes: Literal["jobs", "news"] | None = None
    """What the reply removes from the leader. Such a wait is never broken off to free its connection."""
    callers: Literal["anyone", "peers", "local"] = "anyone"
    """`peers` are the engine's other processes, and a `local` call never crosses a network."""

    def __call__(self, method: F) -> F:
        vars(method)["traits"] = self
        return method


reads, writes = Traits(writes=False), Traits(writes=True)
claims = Traits(writes=True, wait="wait", takes="jobs")
