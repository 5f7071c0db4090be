"""An event loop whose time jumps to the next timer, and the clock that the engine reads from it."""

import asyncio
from itertools import count

from tests.model.rig import START

_MOST_ROUNDS_IN_AN_INSTANT = 100_000
_SHORTEST_DELAY = 1e-6


class _NumberedTask(asyncio.Task):
    """anyio cancels a group's tasks in the order of a set, which must not depend on their addresses."""

    def __init__(self, loop, coroutine, **options):
        self._number = next(loop.task_numbers)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self._number


class VirtualLoop(asyncio.BaseEventLoop):
    """It is its own selector, and has no sockets or threads to wait for."""

    def __init__(self):
        super().__init__()
        self._selector = self
        self._now = 0.0
        self._rounds = 0
        self.task_numbers = count()
        self.set_task_factory(_NumberedTask)

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "progress: everything waits, and nothing is left to wake it"
        self._now += timeout
        self._rounds = 0 if timeout else self._rounds + 1
        assert self._rounds < _MOST_ROUNDS_IN_AN_INSTANT, "progress: something spins"

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class SteppingClock:
    def __init__(self, loop):
        self._loop = loop
        self._offset = START
        self._latest = START
        self.monotonic = loop.time

    def now(self):
        return self._offset + self._loop.time()

    def latest(self):
        """The furthest that the wall clock has ever got."""
        return max(self._latest, self.now())

    def step(self, seconds):
        self._latest = self.latest()
        self._offset += seconds

    def call_later(self, delay, callback):
        # A real clock moves by itself, so code may wait for no time until a rounded deadline has passed.
        return self._loop.call_later(max(delay, _SHORTEST_DELAY), callback)
