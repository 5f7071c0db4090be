"""Handlers that run on after their attempts were cancelled, timed out or handed back.

Each keeps its places in its limits until its worker says that it has ended, or the worker is gone. They are
stored in the commit that ends the attempt, so a new leader gives out no place that is still in use.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from ...persistence.schema import SETTINGS, Row
from ...workflow.state.job import Job
from ...workflow.state.outcome import Outcome
from ..contract.delivery import Key
from ..runtime.clock import Alarm
from .limiter import BucketKey

if TYPE_CHECKING:
    from ..leader.hub import Hub

_SETTING: Final = "stragglers"
_LOOK_EVERY: Final = 0.25
_LATE: Final = 0.5
_GRACE_WHEN_LATE: Final = 1.0


class Straggler(NamedTuple):
    """The order of these is part of the stored format."""

    job_id: str
    token: int
    tenant: str
    ending: str
    holder: str
    lease: float
    places: tuple[BucketKey, ...]


@dataclass(slots=True)
class _Entry:
    straggler: Straggler
    expires_at: float
    """On the monotonic clock. A worker in the leader's process has no lease to keep up."""


class Stragglers:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self.held: dict[Key, _Entry] = {}
        self._stored: dict[Key, tuple[Any, ...]] = {}
        self._is_dead: Callable[[str], bool] | None = None
        self._alarm: Alarm | None = None
        self._alarm_at = 0.0

    def restore(self, settings: list[Row]) -> list[Row]:
        """Takes its own row of the settings, and gives the others."""
        for fields in next((row[1][3] for row in settings if row[0] == _SETTING), ()):
            straggler = Straggler(*fields)
            self._add(straggler._replace(places=tuple((name, key) for name, key in straggler.places)))
        return [row for row in settings if row[0] != _SETTING]

    def watch(self, is_dead: Callable[[str], bool]) -> None:
        """Once recovery is over. From then on, those whose workers are gone are let go."""
        self._is_dead = is_dead
        now = self._alarm_at = self._hub.clock.monotonic()
        for entry in self.held.values():
            entry.expires_at = now + entry.straggler.lease
        self._look()

    def stop(self) -> None:
        self._is_dead = None
        if self._alarm is not None:
            self._alarm.cancel()

    def begin(self, job: Job, ending: str) -> None:
        """Before the job gives up its own places."""
        if places := self._hub.limiter.places(job):
            self._add(Straggler(job.id, job.deliveries, job.tenant, ending, job.holder, job.lease, places))
            self._store()
            if not self._is_local(job.holder):
                self._look_later()

    def extend(self, key: Key, seconds: float) -> None:
        if (entry := self.held.get(key)) is not None:
            entry.expires_at = self._hub.clock.monotonic() + seconds

    def hear(self, outcome: Outcome) -> None:
        """Of an attempt that had already ended."""
        if outcome.handler != "running" and (key := (outcome.job_id, outcome.token)) in self.held:
            self._end([key])

    def keep_only(self, worker_id: str, kept: Container[Key]) -> None:
        theirs = (key for key, entry in self.held.items() if entry.straggler.holder == worker_id)
        self._end([key for key in theirs if key not in kept])

    def within(self, place: BucketKey) -> Straggler | None:
        return next((each.straggler for each in self.held.values() if place in each.straggler.places), None)

    def _add(self, straggler: Straggler) -> None:
        key = (straggler.job_id, straggler.token)
        self.held[key] = _Entry(straggler, self._hub.clock.monotonic() + straggler.lease)
        self._stored[key] = tuple(straggler)
        self._hub.limiter.occupy(straggler.places)

    def _end(self, keys: list[Key]) -> None:
        for key in keys:
            del self._stored[key]
            self._hub.limiter.vacate(self.held.pop(key).straggler.places)
        if keys:
            self._store()
            self._hub.soon()

    def _store(self) -> None:
        """As one row, because there are few, and deleting a row costs a checkpoint."""
        setting = (self._hub.clock.now(), _SETTING, (_SETTING,), list(self._stored.values()))
        self._hub.journal.put(SETTINGS, [_SETTING, setting])

    def _is_local(self, holder: str) -> bool:
        local = self._hub.dispatcher.local
        return local is not None and local.id == holder

    def _elsewhere(self) -> dict[Key, _Entry]:
        return {key: each for key, each in self.held.items() if not self._is_local(each.straggler.holder)}

    def _look_later(self) -> None:
        if self._alarm is None and self._is_dead is not None and self._elsewhere():
            self._alarm_at = self._hub.clock.monotonic() + _LOOK_EVERY
            self._alarm = self._hub.clock.call_later(_LOOK_EVERY, self._look)

    def _look(self) -> None:
        self._alarm, now, entries = None, self._hub.clock.monotonic(), self._elsewhere()
        if now - self._alarm_at > _LATE or self._hub.journal.problem is not None:
            # This process was stalled, or is refusing calls: the silence may not be the workers' fault.
            for entry in entries.values():
                entry.expires_at = max(entry.expires_at, now + _GRACE_WHEN_LATE)
        elif self._is_dead is not None:
            dead = set(filter(self._is_dead, {each.straggler.holder for each in entries.values()}))
            self._end(
                [
                    key
                    for key, each in entries.items()
                    if each.expires_at <= now or each.straggler.holder in dead
                ]
            )
        self._look_later()
