"""Signals that wait on disk for the next run with their key.

They are rows of the receipts' table, which expire by themselves: one for each signal, and a head for the key
with the range of their numbers. Rows are read under a pin, so whatever changes meanwhile is in the row cache,
and calls for one key need no lock.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Final, TypedDict

from ...persistence.journal.journal import Journal
from ...persistence.records.reader import Reader
from ...persistence.schema import RECEIPTS, ReceiptRow
from ...workflow.errors import StoreError, Unavailable
from ...workflow.messages import show
from ...workflow.rules import signals
from ...workflow.rules.keys import holds_key, take_turn
from ...workflow.state.inbox import Signal
from ...workflow.state.run import Run
from ...workflow.state.states import COMPENSATING
from ..leader.live_runs import LiveRuns
from ..leader.settings import Settings
from ..parking.loader import Loader
from ..runtime.clock import Clock
from ..runtime.turns import Turns
from .bundles import Bundles, due_bundle
from .receipts import note_delivered, receipt_id, row_id

log = logging.getLogger("callboard.engine")

_SETTING: Final = "held signals"
_RUNS_AT_ONCE: Final = 250
_SIGNALS_AT_ONCE: Final = 500
_TRY_AGAIN_AFTER: Final = 1.0


class _Ledger(TypedDict):
    until: float
    """When the last held signal expires. After that, nothing need be read."""
    owed: dict[str, float]
    """When each run took its key, for those whose held signals or bundles have yet to be read."""


@dataclass(eq=False, slots=True)
class Shelf:
    """One key's held signals, within `HeldSignals.shelf`."""

    _journal: Journal
    _reader: Reader
    _at: float
    """The time by which a row counts as expired."""
    tenant: str
    key: str
    head: str
    _read: dict[str, ReceiptRow | None]

    async def read(self, ids: list[str]) -> None:
        if ids := [id for id in ids if id not in self._read]:
            self._read |= dict.fromkeys(ids) | await self._reader.find(RECEIPTS, ids)

    def row(self, id: str) -> ReceiptRow | None:
        """As it is now, unless it has expired."""
        row = self._journal.cache.get(RECEIPTS, id) or self._read.get(id)
        expired = row is not None and row.expires_at is not None and row.expires_at <= self._at
        return None if expired else row

    def numbers(self) -> range:
        head = self.row(self.head)
        return range(0) if head is None else range(*head.reply)

    def ids(self) -> list[str]:
        return [f"{self.head}:{number}" for number in self.numbers()]

    def is_read(self) -> bool:
        cache = self._journal.cache
        return all(id in self._read or cache.get(RECEIPTS, id) for id in self.ids())

    def may_be_full(self) -> bool:
        return len(self.numbers()) >= signals.MOST_UNREAD

    def add(self, signal: Signal, until: float) -> None:
        """If it `may_be_full`, the rows must have been read, to see which have expired."""
        numbers, head = self.numbers(), self.row(self.head)
        if self.may_be_full():
            left = [number for number in numbers if self.row(f"{self.head}:{number}")]
            if len(left) >= signals.MOST_UNREAD:
                raise signals.full(f"the key {show(self.key)}")
            numbers = range(min(left, default=numbers.stop), numbers.stop)
        latest = max(until, (head and head.expires_at) or 0)
        put = self._journal.put
        put(RECEIPTS, ReceiptRow(self.head, [numbers.start, numbers.stop + 1], None, latest))
        put(RECEIPTS, ReceiptRow(f"{self.head}:{numbers.stop}", list(signal), None, until))
        if signal.idempotency_key is not None:
            id = receipt_id(self.tenant, self.key, signal.idempotency_key)
            put(RECEIPTS, ReceiptRow(id, [None], None, until))

    def take(self, most: int | None) -> list[Signal]:
        """The oldest."""
        numbers, head = self.numbers(), self.row(self.head)
        left = ((number, row) for number in numbers if (row := self.row(f"{self.head}:{number}")))
        if head is None or not (taken := list(islice(left, most))):
            return []
        for _, row in taken:
            self._journal.put(RECEIPTS, ReceiptRow(row.id, [], None, 0))
        if len(taken) == most:
            self._journal.put(RECEIPTS, head._replace(reply=[taken[-1][0] + 1, numbers.stop]))
        else:
            self._journal.put(RECEIPTS, ReceiptRow(self.head, [], None, 0))
        return [Signal(*row.reply) for _, row in taken]


@dataclass(eq=False)
class HeldSignals:
    _clock: Clock
    _journal: Journal
    _reader: Reader
    _turns: Turns
    _settings: Settings
    _runs: LiveRuns
    _loader: Loader
    _bundles: Bundles

    def __post_init__(self) -> None:
        self._ledger = _Ledger(until=0, owed={})
        self._open: dict[tuple[str, str | None], dict[Shelf, None]] = {}
        self._collecting = True  # Not in the background until recovery is over.

    def restore(self, settings: Mapping[str, list[Any]]) -> None:
        for ledger in settings.get(_SETTING, ()):
            self._ledger = ledger

    async def begin(self) -> None:
        """Call it before timers start, so that a run has its signals before anything else happens to it."""
        await self._collect_all()
        self._collecting = False

    def _save(self) -> None:
        self._settings.put(_SETTING, (), self._ledger)

    @property
    def any(self) -> bool:
        return self._ledger["until"] > self._clock.now()

    @asynccontextmanager
    async def shelf(
        self, tenant: str, key: str, *also: str, whole: bool = True, at: float | None = None
    ) -> AsyncIterator[Shelf]:
        """Reads the key's head, the receipts in `also` and, if `whole`, its signals.

        A run that takes the key within the block has them at once, if they have been read.
        """
        head = row_id("held signals", tenant, key)
        at = self._clock.now() if at is None else at
        shelf = Shelf(self._journal, self._reader, at, tenant, key, head, {})
        with self._journal.cache.pinned():
            await shelf.read([head, *also] if self._ledger["until"] > at else list(also))
            if whole:
                await shelf.read(shelf.ids())
            shelves = self._open.setdefault((tenant, key), {})
            shelves[shelf] = None
            try:
                yield shelf
            finally:
                del shelves[shelf]
                if not shelves:
                    del self._open[tenant, key]

    @contextmanager
    def later(self, tenant: str, key: str) -> Iterator[None]:
        """A run that takes the key within the block, which must not await, is only owed its signals."""
        shelves = self._open.pop((tenant, key), None)
        try:
            yield
        finally:
            if shelves is not None:
                self._open[tenant, key] = shelves

    def hold(self, shelf: Shelf, signal: Signal, seconds: float) -> None:
        shelf.add(signal, until := signal.sent_at + seconds)
        if until > self._ledger["until"]:
            self._ledger["until"] = until
            self._save()

    def give(self, shelf: Shelf, run: Run, whole: bool = False) -> bool:
        """Moves some of the signals, which must have been read, to the run's inbox, unless it is stopping."""
        most = None if whole else _SIGNALS_AT_ONCE
        if run.live and run.stop is None and run.state != COMPENSATING and (taken := shelf.take(most)):
            note_delivered(self._journal, run, taken)
            self._runs[run.id].tell(signals.deliver, taken)
            return True
        return False

    def key_taken(self, run: Run) -> None:
        if not self.any:
            return
        shelf = next(iter(self._open.get((run.tenant, run.key), ())), None)
        if shelf is not None and len(shelf.numbers()) <= _SIGNALS_AT_ONCE and shelf.is_read():
            self.give(shelf, run)
        else:
            self._owe(run)

    def open_if_due(self, run: Run) -> None:
        if not self.owes(run.id) and due_bundle(run) is not None:
            self._owe(run)

    def _owe(self, run: Run) -> None:
        self._ledger["owed"][run.id] = self._clock.now()
        run.awaits_held = True
        self._save()
        self._collect_soon()

    def run_loaded(self, run: Run) -> None:
        run.awaits_held = self.owes(run.id)

    def owes(self, run_id: str) -> bool:
        return run_id in self._ledger["owed"]

    async def collect(self, run_id: str) -> None:
        """Gives a run what it is owed."""
        async with self._loader.holding([run_id]) as failures:
            if not failures:
                run = self._runs[run_id].run
                async with self.shelf(
                    run.tenant, run.key or "", at=self._ledger["owed"].get(run_id)
                ) as shelf:
                    self._turns.drain()
                    while self.owes(run_id):
                        if (bundle := due_bundle(run)) is not None:
                            await self._bundles.open(run, bundle)
                        elif holds_key(run) and self.give(shelf, run) and shelf.numbers():
                            await self.after_a_slice()
                        else:
                            break
                    run.awaits_held = False
                    self._runs[run_id].tell(take_turn)
        if self.owes(run_id):
            del self._ledger["owed"][run_id]
            self._save()
            self._turns.drain()
            self._turns.soon()

    async def after_a_slice(self) -> None:
        """Lets other work have a turn before more signals are given."""
        self._turns.drain()
        self._turns.soon()
        await asyncio.sleep(0)
        self._turns.drain()

    async def _collect_all(self) -> None:
        while owed := list(islice(self._ledger["owed"], _RUNS_AT_ONCE)):
            # Side by side, so that their reads share queries.
            for outcome in await asyncio.gather(*map(self.collect, owed), return_exceptions=True):
                if outcome is not None:
                    raise outcome

    def _collect_soon(self) -> None:
        if not self._collecting:
            self._collecting = True
            self._loader.in_background(self._collect_in_background)

    async def _collect_in_background(self) -> None:
        try:
            await self._collect_all()
        except (Unavailable, StoreError) as error:
            if not self._journal.stopped:
                log.warning("Cannot read held signals now, and will try again: %s", error)
                self._clock.call_later(_TRY_AGAIN_AFTER, self._collect_soon)
        finally:
            self._collecting = False
