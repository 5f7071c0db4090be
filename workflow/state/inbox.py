"""The signals that a run has been sent. Only the facts in `run.py` change what is stored."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import itemgetter
from typing import Any, Final, NamedTuple

from ..values.codec import Json

USED: Final = "used"
BUNDLE: Final = "bundle"


class Signal(NamedTuple):
    """The order of the fields is part of the stored format."""

    name: str
    data: Json
    sent_at: float
    idempotency_key: str | None = None
    start: Any = None
    """The run to start with it if this one ends without reading it, as an object for the leader.
    That has `USED` if this run was started so. It has `BUNDLE`, an id and a number, if this is no signal
    but stands for so many that are stored apart."""

    @property
    def is_bundle(self) -> bool:
        return self.start is not None and BUNDLE in self.start

    @property
    def stands_for(self) -> int:
        return int(self.start[BUNDLE][1]) if self.is_bundle else 1

    def with_graph(self, graph: str) -> "Signal":
        """For a run of another graph, since `start` leaves out that of the run which has the signal."""
        return self if self.start is None else self._replace(start={"graph": graph} | self.start)


@dataclass(slots=True)
class Inbox:
    queues: dict[str, deque[tuple[int, Signal]]] = field(default_factory=dict)
    """The unread signals of each name that has any, oldest first, each after its rank among all names."""
    added: int = 0
    size: int = 0
    bundles: int = 0
    keys: dict[str, None] = field(default_factory=dict)
    """The idempotency keys of every signal so far, read or not, oldest first."""
    names_read: Counter[str] = field(default_factory=Counter)
    """How many of each name have been taken, and not put back."""
    listeners: dict[str, set[int]] = field(default_factory=dict, compare=False)
    """By name, the steps to tell when a signal arrives. This is not stored: they ask again on recovery."""

    def add(self, signal: Signal) -> None:
        self.added += 1
        self.queues.setdefault(signal.name, deque()).append((self.added, signal))
        self._count(signal)

    def _count(self, signal: Signal) -> None:
        self.size += signal.stands_for
        self.bundles += signal.is_bundle
        if signal.idempotency_key is not None:
            self.keys[signal.idempotency_key] = None

    def peek(self, name: str) -> Signal | None:
        """None too while a bundle is in the way."""
        signal = self.queues[name][0][1] if name in self.queues else None
        return None if signal is None or signal.is_bundle else signal

    def bundle_within(self, places: int) -> Signal | None:
        fronts = (islice(queue, places) for queue in self.queues.values())
        return next((signal for _, signal in chain.from_iterable(fronts) if signal.is_bundle), None)

    def open_bundle(self, name: str, id: str, members: list[Signal]) -> None:
        """Puts its members in its place."""
        queue = list(self.queues.pop(name))
        place = next(n for n, (_, each) in enumerate(queue) if each.is_bundle and each.start[BUNDLE][0] == id)
        rank, bundle = queue[place]
        if USED in bundle.start:
            members = [
                *(each._replace(start=each.start | {USED: True}) for each in members[:1]),
                *members[1:],
            ]
        queue[place : place + 1] = [(rank, member) for member in members]
        if queue:
            self.queues[name] = deque(queue)
        self.size -= bundle.stands_for
        self.bundles -= 1
        for member in members:
            self._count(member)

    def take(self, name: str) -> Signal:
        _, signal = self.queues[name].popleft()
        if not self.queues[name]:
            del self.queues[name]
        self.size -= 1
        self.names_read[name] += 1
        return signal

    def put_back(self, signal: Signal) -> None:
        """Makes a signal that was taken the next of its name. Put several back latest first."""
        self.added += 1
        self.queues.setdefault(signal.name, deque()).appendleft((-self.added, signal))
        self.size += 1
        self.names_read[signal.name] -= 1

    def unread(self) -> list[Signal]:
        """Oldest first."""
        return [signal for _, signal in sorted(chain.from_iterable(self.queues.values()), key=itemgetter(0))]

    def starts_another(self, signal: Signal) -> bool:
        """Whether an unread signal starts the next run when this one ends.

        The one that started this run does so only if another was read in its place. Otherwise a workflow that
        fails before its wait would be started for ever.
        """
        if signal.start is None:
            return False
        return USED not in signal.start or self.names_read[signal.name] > 0 or signal.is_bundle

    def spell_out(self, graph: str) -> None:
        """The run has had that graph until now."""
        for name, queue in self.queues.items():
            self.queues[name] = deque((rank, signal.with_graph(graph)) for rank, signal in queue)

    def drop_passed_on(self) -> None:
        kept = {
            name: deque(each for each in queue if not self.starts_another(each[1]))
            for name, queue in self.queues.items()
        }
        self.queues = {name: queue for name, queue in kept.items() if queue}
        self.size, self.bundles = sum(map(len, kept.values())), 0
