"""Actors without tasks: an actor is an object with a mailbox, and is on the run queue while it has mail."""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar, TypeVarTuple

from .clock import Clock

Subject = TypeVar("Subject")
Values = TypeVarTuple("Values")

Mail: TypeAlias = list[tuple[Callable[..., None], tuple[Any, ...]]]


class Actor(Generic[Subject]):
    """A message is a function and its values. The actor calls it on the state that it alone owns."""

    __slots__ = ("_mailbox", "_run_queue")

    def __init__(self, runtime: "Runtime") -> None:
        self._run_queue = runtime.run_queue
        self._mailbox: Mail | None = None

    def tell(self, message: Callable[[Subject, *Values], None], *values: *Values) -> None:
        if self._mailbox is None:
            self._mailbox = [(message, values)]
            self._run_queue.append(self)
        else:
            self._mailbox.append((message, values))

    def receive(self, mail: Mail) -> None:
        """Handles the messages one at a time, in the order in which they were sent."""
        for message, values in mail:
            message(self, *values)


class Runtime:
    __slots__ = ("_clock", "now", "run_queue")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.now = clock.now()
        """When the turn began. Everything in one turn happens at this time."""
        self.run_queue: deque[Actor[Any]] = deque()

    def drain(self) -> None:
        """Ends a turn: delivers all mail, and all the mail that this causes."""
        run_queue = self.run_queue
        if run_queue:
            self.now = self._clock.now()
        while run_queue:
            actor = run_queue.popleft()
            mail, actor._mailbox = actor._mailbox, None
            actor.receive(mail or [])
