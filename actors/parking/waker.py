"""Loads the runs that nobody asks for: parked ones whose timers are near, and those not yet parked."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import Final

from ...persistence.journal.journal import Journal
from ...persistence.records.reader import Reader
from ...persistence.schema import RUNS
from ...persistence.store import Query, Test
from ...workflow.errors import StoreError, Unavailable
from ...workflow.state.run import NEVER
from ..leader import live_runs
from ..runtime.clock import Clock
from ..runtime.timers import Timer, Timers
from . import loader

log = logging.getLogger("callboard.supervisor")

PAGES_AHEAD: Final = 20
"""However many timers are near, only so many pages of runs are loaded before their time."""
PAGES_AT_RECOVERY: Final = 4
"""A new leader loads so many pages of each kind before it serves, and the rest while it does."""
_TRY_AGAIN_AFTER: Final = 1.0


@dataclass(eq=False)
class Waker:
    _clock: Clock
    _journal: Journal
    _reader: Reader
    _timers: Timers
    _loader: loader.Loader

    def __post_init__(self) -> None:
        self._after: tuple[float, str] | None = None
        """The `wake_at` and id up to which every parked run has been loaded."""
        self._earliest_left = inf
        """The earliest timer of the runs that have left memory since the last read began."""
        self._ahead: deque[float] = deque()
        """When each page that was loaded early is due."""
        self._timer: Timer | None = None
        self._timer_at = inf
        self._reading = self._read_again = False
        self._unparked_after: str | None = ""
        """The id up to which the live runs with no `wake_at` have been loaded. None once they all have."""
        self._unparked_loaded = asyncio.Event()
        """Also set while they cannot be, so that nobody waits out an outage."""

    async def recover(self, passive: bool) -> None:
        for _ in range(PAGES_AT_RECOVERY):
            await self._load_unparked_page()
        if not passive:
            next_at = -inf
            for _ in range(PAGES_AT_RECOVERY):
                if next_at <= self._clock.now():
                    next_at = await self._load_near_page()
            self._read_by(next_at)

    def stop(self) -> None:
        self._unparked_loaded.set()

    async def _load(self, ids: Iterable[str]) -> None:
        async with self._loader.holding(ids) as failures:
            for id, error in failures.items():
                if isinstance(error, StoreError):
                    log.error("Run %s cannot go on: %s", id, error, extra={"run": id})

    async def _let_others_go_first(self) -> None:
        """One page to a commit, so that memory is freed as fast as it is filled."""
        await self._journal.admit()
        await self._journal.flushed()

    # Timers

    def left_memory(self, wake_at: float) -> None:
        if wake_at < NEVER:
            self._earliest_left = min(self._earliest_left, wake_at)
            self._read_by(wake_at - live_runs.NEAR / 2)

    def _read_by(self, time: float) -> None:
        if time < self._timer_at:
            if self._timer is not None:
                self._timers.cancel(self._timer)
            self._timer, self._timer_at = self._timers.at(time, self._time_is_up), time

    def _time_is_up(self) -> None:
        self._timer, self._timer_at, self._read_again = None, inf, True
        if not self._reading:
            self._reading = True
            self._loader.in_background(self._load_near)

    async def _load_near(self) -> None:
        try:
            while self._read_again:
                self._read_again = False
                while (next_at := await self._load_near_page()) <= self._clock.now():
                    await self._let_others_go_first()
                self._read_by(next_at)
        except (Unavailable, StoreError) as error:
            if not self._journal.stopped:
                log.warning("Cannot read the timers of parked runs now, and will try again: %s", error)
                self._read_by(self._clock.now() + _TRY_AGAIN_AFTER)
        finally:
            self._reading = False

    async def _load_near_page(self) -> float:
        """Gives the time at which to load the next."""
        ahead, now = self._ahead, self._clock.now()
        # A page that is no longer near was loaded before the clock stepped back.
        while ahead and not now < ahead[0] <= now + live_runs.NEAR:
            ahead.popleft()
        if self._after is not None and self._earliest_left <= self._after[0]:
            self._after = (self._earliest_left, "")
            ahead.clear()
        self._earliest_left = inf
        if len(ahead) >= PAGES_AHEAD:
            return ahead[0]
        page = Query(
            RUNS,
            [("wake_at", "<", NEVER)],
            limit=loader.RUNS_PER_READ,
            columns=["wake_at", "id"],
            order_by="wake_at",
            after=self._after,
        )
        rows = await self._reader.select(page)
        horizon = self._clock.now() + live_runs.NEAR
        if near := [(at, id) for at, id in rows if at <= horizon]:
            await self._load(id for _, id in near)
            self._after = near[-1]
        if len(near) < len(rows):
            return float(rows[len(near)][0]) - live_runs.NEAR / 2
        if len(rows) != page.limit:
            return inf
        ahead.append(near[-1][0])
        return -inf

    # Runs that the last leader had not parked. A store in format 2 has no others.

    def load_unparked(self) -> None:
        if self._unparked_after is not None and not self._journal.stopped:
            self._unparked_loaded.clear()
            self._loader.in_background(self._load_unparked)

    async def all_recovered(self) -> None:
        """Returns once every run's row says how many of its gates wait."""
        await self._unparked_loaded.wait()
        if self._unparked_after is not None:
            raise Unavailable(self._journal.problem or "the store cannot be read now")

    async def _load_unparked(self) -> None:
        while self._unparked_after is not None and not self._journal.stopped:
            try:
                await self._let_others_go_first()
                await self._load_unparked_page()
            except (Unavailable, StoreError) as error:
                if not self._journal.stopped:
                    log.warning("Cannot load the remaining runs now, and will try again: %s", error)
                    self._clock.call_later(_TRY_AGAIN_AFTER, self.load_unparked)
                return self._unparked_loaded.set()

    async def _load_unparked_page(self) -> None:
        if self._unparked_after is None:
            return
        where: list[Test] = [("ended_at", "null", True), ("wake_at", "null", True)]
        page = Query(
            RUNS, [*where, ("id", ">", self._unparked_after)], limit=loader.RUNS_PER_READ, columns=["id"]
        )
        ids = [id for (id,) in await self._reader.select(page)]
        await self._load(ids)
        self._unparked_after = ids[-1] if len(ids) == page.limit else None
        if self._unparked_after is None:
            self._unparked_loaded.set()
