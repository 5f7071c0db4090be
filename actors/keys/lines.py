"""The lines of one kind of work, jobs or runs: who holds each key, who is next, and handing it over.

What needs the tables is done a little later, as a chore. A chore is stored in the commit that calls for it,
so a new leader finishes it.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Final, Generic, TypeAlias, TypedDict

from ...persistence.corruption import damaged
from ...persistence.journal.journal import Journal
from ...persistence.records.reader import Reader
from ...persistence.schema import Table
from ...persistence.store import Query, Test
from ...workflow.errors import StoreError, Unavailable
from ...workflow.rules.keys import HOLDS, WAITS, Keyed, holds_key, line_name, line_of
from ..leader.settings import Settings
from ..parking.loader import Loader
from ..runtime.clock import AlarmClock, Clock
from ..runtime.turns import Turns
from . import line as lines
from .line import Entry, Line, W, entry_of
from .on_disk import OnDisk

log = logging.getLogger("callboard.engine")

Ask: TypeAlias = tuple[Keyed, str]
"""A newcomer's key, and the name of its task or workflow."""

_LINES_AT_ONCE: Final = 500
_TRY_AGAIN_AFTER: Final = 1.0
_BEYOND: Final = "~"


class _Ledger(TypedDict):
    """Stored as one setting."""

    tickets: int
    waiting: int
    chores: dict[str, dict[str, list[str]]]
    """The lines that may need a new holder. Each has, by name, the range of turns to cancel first."""


@dataclass(eq=False, slots=True)
class KeyServices:
    clock: Clock
    journal: Journal
    reader: Reader
    turns: Turns
    settings: Settings
    loader: Loader


@dataclass(eq=False, slots=True)
class _Read(Generic[W]):
    lines: dict[Line[W], None] = field(default_factory=dict)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    error: Unavailable | StoreError | None = None


class Lines(ABC, Generic[W]):
    def __init__(self, services: KeyServices, table: Table, name_column: str) -> None:
        self._services, self._table, self._name_column = services, table, name_column
        self._lines: dict[str, Line[W]] = {}
        self._alone: dict[str, W] = {}
        """By line, work that has had its key to itself. Most has, and is spared the cost of a `Line`."""
        self._ledger = _Ledger(tickets=0, waiting=0, chores={})
        self._saved_in: int | None = None
        """The last batch that had the ledger. None if this store has never had one."""
        self._on_disk = OnDisk()
        self._stragglers: Counter[str] = Counter()
        self._next_read: _Read[W] | None = None
        self._reads: set[_Read[W]] = set()
        self._at_hand: Mapping[str, W] = {}
        """Work that was read for the block of `ready`."""
        self._doing_chores = True  # None may begin until recovery is over.
        self._try_again = AlarmClock(services.clock, self._do_chores_soon)
        self.on_taken: list[Callable[[W], None]] = []
        """Told, within the turn, of work that has become its key's holder."""
        self.on_arrived: list[Callable[[W], None]] = []
        """Told of unfinished work that has come from the tables."""
        self.on_left: list[Callable[[W], None]] = []
        """Told, within the turn, of work that has ended, whether it held its key or waited."""

    @abstractmethod
    def _fetched(self, ids: Collection[str], strict: bool) -> AbstractAsyncContextManager[Mapping[str, W]]:
        """That work as it is now. The block must not await. Unless `strict`, damaged work is left out."""

    @abstractmethod
    def _adopt(self, work: W) -> None:
        """Makes fetched work a member, before it is changed."""

    @abstractmethod
    def _let_go_on(self, work: W) -> None:
        """It has waited, and now holds its key."""

    @abstractmethod
    def _cancel(self, work: W) -> bool:
        """False if that must wait for a later batch."""

    # A leader's life

    def restore(self, settings: Mapping[str, list[Any]]) -> None:
        for ledger in settings.get(f"keyed {self._table.name}", ()):
            self._ledger, self._saved_in = ledger, 0
            self._on_disk.forget()

    def begin(self) -> None:
        self._doing_chores = False
        self._do_chores_soon()
        self._scan_if_stale()

    def stop(self) -> None:
        self._try_again.stop()
        for read in self._reads:
            read.error = Unavailable("the engine is closed")
            read.done.set()

    def _save(self) -> None:
        # The ledger is encoded when the batch is sealed, so it need join each batch only once.
        if self._saved_in != (batch := self._services.journal.number):
            self._saved_in = batch
            self._services.settings.put(f"keyed {self._table.name}", (), self._ledger)

    # Which lines are in memory

    @property
    def in_use(self) -> bool:
        return bool(self._lines or self._alone)

    def _in_memory(self, name: str) -> Line[W] | None:
        if (work := self._alone.pop(name, None)) is None:
            return self._lines.get(name)
        line = self._lines[name] = Line(name, known=True)
        line.members[work.id], line.holder = work, None if work.turn is None else entry_of(work)
        return line

    def _line(self, name: str) -> Line[W]:
        line = self._in_memory(name)
        if line is None:
            line = self._lines[name] = Line(name, known=name not in self._on_disk)
        return line

    def _drop_if_unused(self, line: Line[W]) -> None:
        if not (line.members or line.users):
            del self._lines[line.name]

    @contextmanager
    def _using(self, names: Sequence[str]) -> Iterator[list[Line[W]]]:
        used = [self._line(name) for name in names]
        for line in used:
            line.users += 1
        try:
            yield used
        finally:
            for line in used:
                line.users -= 1
                self._drop_if_unused(line)

    def arrived(self, work: W) -> None:
        """Call it for unfinished keyed work that comes from the tables into memory."""
        name = line_of(work.turn or "")
        line, unopposed = self._in_memory(name), not self._ledger["waiting"] and holds_key(work)
        if line is None and unopposed:
            self._alone[name] = work
        else:
            line = line or self._lines.setdefault(name, Line(name, known=False))
            line.members[work.id] = work
            if unopposed and not line.known:
                line.known, line.more, line.holder = True, False, entry_of(work)
        for listener in self.on_arrived:
            listener(work)

    def evicted(self, work: W) -> None:
        name = line_name(work.tenant, work.key or "")
        if self._alone.get(name) is work:
            del self._alone[name]
        elif (line := self._in_memory(name)) is not None and line.members.pop(work.id, None) is not None:
            line.trim()
            self._drop_if_unused(line)
        else:
            return
        if work.turn is not None:
            self._on_disk.add(name)
            self._scan_if_stale()

    def _scan_if_stale(self) -> None:
        if self._on_disk.wants_scan():
            self._services.loader.in_background(self._scan)

    async def _scan(self) -> None:
        async def turns_after(turn: str, most: int) -> list[str]:
            query = Query(self._table, [("turn", ">", turn)], limit=most, columns=["turn"], order_by="turn")
            return [each for (each,) in await self._services.reader.select(query)]

        with suppress(Unavailable, StoreError):  # Without it, keys are only slower.
            await self._on_disk.scan(turns_after)

    # Joining and leaving

    def join(self, work: W) -> bool:
        """Whether it holds its key at once. If the line has not been read, it waits until that is done."""
        name = line_name(work.tenant, work.key or "")
        # A cancel that is not finished would take a new holder for an old one.
        is_blocked = name in self._stragglers or self._ledger["chores"].get(name)
        if not (is_blocked or name in self._alone or name in self._lines or name in self._on_disk):
            self._alone[name] = work
            return self._take_free_key(work, name)
        line = self._line(name)
        line.members[work.id] = work
        if line.holder or line.waiting or line.more or is_blocked:
            ledger = self._ledger
            ledger["tickets"] += 1
            ledger["waiting"] += 1
            work.turn = f"{line.name}{WAITS}{ledger['tickets']:012x}"
            line.append(entry_of(work))
            self._save()
            if line.holder is None and not line.waiting:
                self._hand_over(line)
            return False
        line.holder = entry_of(work)._replace(turn=name + HOLDS)
        return self._take_free_key(work, name)

    def _take_free_key(self, work: W, name: str) -> bool:
        work.turn = name + HOLDS
        if self._saved_in is None:
            self._save()
        for listener in self.on_taken:
            listener(work)
        return True

    def ended(self, work: W) -> None:
        line = self._lines.get(name := line_of(work.turn or ""))
        if line is not None and holds_key(work):
            line.holder = None
        elif line is not None:
            line.remove(work.id, entry_of(work).name)
            self._ledger["waiting"] -= 1
            self._save()
        work.turn = None
        for listener in self.on_left:
            listener(work)
        # A listener may have started other work, and so made the line.
        if (self._ledger["waiting"] or self._ledger["chores"]) and (line := self._lines.get(name)):
            self._hand_over(line)

    def _hand_over(self, line: Line[W]) -> None:
        """Gives a free key to the first waiter, or leaves that as a chore."""
        chores = self._ledger["chores"]
        if chores.get(line.name):
            return
        if line.holder is None and self._ledger["waiting"] and line.name not in self._stragglers:
            first = next(iter(line.waiting.values()), None)
            work = first and self._work(line, first.id)
            if first is not None and work is not None:
                self._promote(line, first, work)
            elif first is not None or line.more:
                self._add_chore(line)
                return
        if chores.pop(line.name, None) is not None:
            self._save()

    def _promote(self, line: Line[W], first: Entry, work: W) -> None:
        self._adopt(work)
        line.promote(first)
        work.turn = line.name + HOLDS
        self._ledger["waiting"] -= 1
        self._save()
        for listener in self.on_taken:
            listener(work)
        self._let_go_on(work)

    def _work(self, line: Line[W], id: str) -> W | None:
        return line.members.get(id) or self._at_hand.get(id)

    def block(self, name: str) -> None:
        """A handler of the line's holder runs on after its attempt, so nothing may follow it yet."""
        self._stragglers[name] += 1

    def unblock(self, name: str) -> None:
        self._stragglers[name] -= 1
        if not self._stragglers[name]:
            del self._stragglers[name]
            with self._using([name]) as (line,):
                self._hand_over(line)

    def why_waiting(self, work: W, kind: str) -> str:
        name = line_name(work.tenant, work.key or "")
        if (line := self._in_memory(name)) is not None and line.holder is not None:
            return f"it waits for key {work.key!r}, which {kind} {line.holder.id} holds"
        if name in self._stragglers:
            return f"it waits for key {work.key!r}: the handler of an earlier {kind} is still running"
        return f"it waits for key {work.key!r}"

    # Newcomers

    def is_ready(self, tenant: str, asks: Sequence[Ask]) -> bool:
        """Whether the commonest newcomers can be admitted without `ready`, which is dearer."""
        for keyed, _ in asks:
            line = self._in_memory(name := line_name(tenant, keyed.key))
            if name in self._on_disk if line is None else not line.known or keyed.on_conflict != "queue":
                return False
        return True

    @asynccontextmanager
    async def ready(self, tenant: str, asks: Sequence[Ask], with_holder: bool = False) -> AsyncIterator[None]:
        """Within the block, which must not await, `admit` can decide on each of these."""
        with self._using([line_name(tenant, keyed.key) for keyed, _ in asks]) as used:
            pairs = list(zip(used, asks, strict=True))

            def wanted() -> set[str] | None:
                """The work that must be at hand. None if some line must be read first."""
                self._services.turns.drain()
                entries = []
                for line, (keyed, name) in pairs:
                    looks_back = keyed.on_conflict in ("skip", "replace")
                    if not line.known or (looks_back and not line.knows_last(name)):
                        return None
                    if keyed.on_conflict == "replace":
                        entries.append((line, line.last_of(name)))
                    if with_holder or keyed.on_conflict == "cancel":
                        entries.append((line, line.holder))
                return {entry.id for line, entry in entries if entry and entry.id not in line.members}

            while (ids := wanted()) is None or ids:
                if ids is None:
                    await self._read([line for line in used if not line.known])
                    for line, (keyed, name) in pairs:
                        if keyed.on_conflict in ("skip", "replace") and not line.knows_last(name):
                            await self._read_last(line, name)
                    continue
                async with self._with_at_hand(ids, strict=True):
                    if (still := wanted()) is not None and still <= ids:
                        if missing := still - self._at_hand.keys():
                            raise damaged(f"{min(missing)} is in line for a key, but cannot be found")
                        yield
                        return
            yield

    @asynccontextmanager
    async def _with_at_hand(self, ids: Collection[str], strict: bool) -> AsyncIterator[None]:
        async with self._fetched(ids, strict) as self._at_hand:
            try:
                yield
            finally:
                self._at_hand = {}

    def rival(self, tenant: str, keyed: Keyed, name: str) -> tuple[str, W | None] | None:
        """The work that a newcomer would be skipped for, or replace: its id, and itself if it is at hand."""
        if keyed.on_conflict not in ("skip", "replace"):
            return None
        if (line := self._in_memory(line_name(tenant, keyed.key))) is None:
            return None
        last, doomed = line.last_of(name), self._ledger["chores"].get(line.name, {}).get(name)
        if last is None or (doomed and last.turn < doomed[1]):  # A cancel has yet to reach it.
            return None
        return last.id, self._work(line, last.id)

    def _cancel_before(self, newcomer: W) -> None:
        line, (turn, _, name) = (
            self._line(line_name(newcomer.tenant, newcomer.key or "")),
            entry_of(newcomer),
        )
        finished = not line.more
        # The holder goes last, or its key, and any held signals, would pass to a waiter that is doomed.
        for entry in (*line.waiting.values(), line.holder):
            if entry is not None and entry.name == name and entry.turn < turn:
                work = self._work(line, entry.id)
                finished &= work is not None and self._cancel(work)
        if not finished:
            self._add_chore(line)[name] = [line.name, turn]
        self._services.turns.drain()

    # Reading. Every read is pinned, so work that changes during it is still a member afterwards.

    async def _rows(self, where: list[Test], limit: int | None, descending: bool = False) -> list[Entry]:
        columns = ["turn", "id", self._name_column]
        query = Query(self._table, where, descending, limit, columns=columns, order_by="turn")
        return list(map(Entry._make, await self._services.reader.select(query)))

    async def _read(self, wanted: list[Line[W]]) -> None:
        """Finds their holders and first waiters. Those who ask at once share a query."""
        journal = self._services.journal
        for start in range(0, len(wanted), _LINES_AT_ONCE):
            if journal.stopped:
                raise Unavailable(journal.problem)
            read = self._next_read
            if read is None or len(read.lines) >= _LINES_AT_ONCE:
                read = self._next_read = _Read()
                self._reads.add(read)
                # In a task of its own, so that a caller who gives up does not fail the others.
                self._services.loader.in_background(partial(self._carry_out, read))
            read.lines.update(dict.fromkeys(wanted[start : start + _LINES_AT_ONCE]))
            await read.done.wait()
            if read.error is not None:
                raise type(read.error)(str(read.error))

    async def _carry_out(self, read: _Read[W]) -> None:
        if self._next_read is read:
            self._next_read = None
        try:
            with self._services.journal.cache.pinned():
                await self._learn(list(read.lines))
        except (Unavailable, StoreError) as error:
            read.error = error
        self._reads.remove(read)
        read.done.set()

    async def _learn(self, wanted: list[Line[W]]) -> None:
        marks = (HOLDS, WAITS) if self._ledger["waiting"] else (HOLDS,)
        prefixes = [line.name + mark for line in wanted if not line.known for mark in marks]
        firsts = await self._rows([("turn", "first with prefix", prefixes)], None) if prefixes else []
        holders = {row.turn[:-1]: row for row in firsts if row.turn[-1] == HOLDS}
        contested = {line_of(row.turn) for row in firsts if row.turn[-1] != HOLDS}
        for line in wanted:
            page = []
            if line.known and (line.waiting or not line.more):
                continue
            if line.known or line.name in contested:
                within: list[Test] = [("turn", ">", line.passed), ("turn", "<", line.name + _BEYOND)]
                page = await self._rows(within, lines.PAGE)
            holder = holders.get(line.name)
            line.learn([holder, *page] if holder else page, len(page) == lines.PAGE)

    async def _read_last(self, line: Line[W], name: str) -> None:
        before = line.name + _BEYOND
        with self._services.journal.cache.pinned():
            while not line.knows_last(name):
                page = await self._of_name(name, line.passed, before, descending=True)
                found = [each for each in line.current(page) if each.name == name and each.turn[-1] != HOLDS]
                if len(page) == lines.PAGE and not (found and found[-1].turn >= page[-1].turn):
                    before = page[-1].turn
                elif line.more:
                    line.last[name] = found[-1] if found else None

    async def _of_name(self, name: str, after: str, before: str, descending: bool = False) -> list[Entry]:
        where: list[Test] = [("turn", ">", after), ("turn", "<", before), (self._name_column, "=", name)]
        return await self._rows(where, lines.PAGE, descending)

    # Chores

    def _add_chore(self, line: Line[W]) -> dict[str, list[str]]:
        cancels = self._ledger["chores"].setdefault(line.name, {})
        self._save()
        self._do_chores_soon()
        return cancels

    def _do_chores_soon(self) -> None:
        if self._ledger["chores"] and not self._doing_chores:
            self._doing_chores = True
            self._services.loader.in_background(self._do_chores)

    async def _do_chores(self) -> None:
        services, chores = self._services, self._ledger["chores"]
        try:
            while chores:
                await services.journal.admit()
                if not await self._do_some_chores(list(islice(chores, _LINES_AT_ONCE))):
                    raise damaged("the work that is next for a key cannot be read")
        except (Unavailable, StoreError) as error:
            if not services.journal.stopped:
                log.warning("Cannot hand over keys now, and will try again: %s", error)
                if not self._try_again.is_set:
                    self._try_again.set(_TRY_AGAIN_AFTER)
        finally:
            self._doing_chores = False

    async def _do_some_chores(self, names: list[str]) -> bool:
        """False if nothing could be done, because all the work that is next is damaged."""
        chores = self._ledger["chores"]
        with self._using(names) as used:
            for line in used:
                for name in list(chores.get(line.name, ())):
                    await self._cancel_some(line, name)
            await self._read([line for line in used if line.more and not line.waiting])
            firsts = [first.id for line in used for first in islice(line.waiting.values(), 1)]
            async with self._with_at_hand(firsts, strict=False):
                unreadable = set(firsts).difference(self._at_hand)
                for line in used:
                    self._hand_over(line)
                    if line.name in chores:  # It goes to the back, so that it holds up no other.
                        chores[line.name] = chores.pop(line.name)
            self._services.turns.soon()
            return any(unreadable.isdisjoint(islice(line.waiting, 1)) for line in used)

    async def _cancel_some(self, line: Line[W], name: str) -> None:
        journal, cancels = self._services.journal, self._ledger["chores"][line.name]
        after, before = turns = cancels[name]
        with journal.cache.pinned():
            page = await self._of_name(name, after, before)
            rest = [each for each in line.current(page) if each.name == name and after < each.turn < before]
            until = page[-1].turn if len(page) == lines.PAGE else before
            some = [each for each in rest if each.turn <= until][: lines.PAGE]
            if len(some) == lines.PAGE:
                until = some[-1].turn
            async with self._with_at_hand([each.id for each in some], strict=False):
                # While it was read, a run may have ended and been retried, which puts it behind the newcomer.
                ahead = [work for work in self._at_hand.values() if work.turn and work.turn < before]
                put_off = [work for work in ahead if not self._cancel(work)]
                if not put_off:
                    turns[0] = until
                    # A newcomer may have asked for more meanwhile.
                    if until == before and cancels[name] is turns:
                        del cancels[name]
                    self._save()
        self._services.turns.soon()
        await journal.flushed(journal.number)
