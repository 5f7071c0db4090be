"""Notices a commit that the store does not answer."""

import asyncio
from collections.abc import Callable
from typing import Final

STALL_SECONDS: Final = 30.0
"""After one commit has taken about this long, its callers are told that their outcome is unknown."""

_TICKS: Final = 3
"""The time is counted in parts, so that a blocked event loop is not mistaken for a stalled store."""


class StallAlarm:
    """Uses one timer for many commits. When it fires, it checks whichever commit is in flight."""

    def __init__(self, on_stall: Callable[[str], None]) -> None:
        self._on_stall = on_stall
        self._in_flight: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.stalled = False

    def commit_began(self, batch: int) -> None:
        self._in_flight = batch
        if self._timer is None:
            self._watch(batch, _TICKS)

    def commit_ended(self) -> None:
        self._in_flight, self.stalled = None, False

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _watch(self, batch: int, ticks_left: int) -> None:
        self._timer = None
        if self._in_flight is None:
            return
        if self._in_flight != batch:
            batch, ticks_left = self._in_flight, _TICKS
        if ticks_left:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(STALL_SECONDS / _TICKS, self._watch, batch, ticks_left - 1)
        else:
            self.stalled = True
            self._on_stall(f"the store has not answered a commit for {STALL_SECONDS:g} seconds")
