"""Deletes the blobs that nothing refers to, and brings the others to where new ones go.

A blob goes in three steps. Its uses are deleted once their rows are gone, which starts its grace period.
After that, one commit swaps its row for a tombstone, if it still has no use and no writer has pinned it.
Last, its bytes are deleted, and then the tombstone.
"""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from math import inf
from typing import Final

from ...persistence.blobs.uses import OWNERS, names_in_row
from ...persistence.journal.journal import Journal
from ...persistence.records.reader import Reader
from ...persistence.schema import (
    BLOB_TOMBSTONES,
    BLOB_USES,
    BLOBS,
    CACHE,
    JOBS,
    RECEIPTS,
    SCHEDULES,
    SETTINGS,
    BlobTombstoneRow,
    BlobUseRow,
    R,
    Table,
)
from ...persistence.store import Query, Test
from ...workflow.blobs.names import BlobError
from ...workflow.state.states import RUNNING
from ..runtime.clock import Clock
from .keeper import Keeper, log

PAGE_ROWS: Final = 1000
_IDS_PER_READ: Final = 20_000
_REST_PER_SCAN: Final = 50
"""A scan of all the uses rests this many times as long as it took."""
_TIME_TO_REPORT: Final = 60.0
"""After an outage, a worker may still hold a result that it put long ago. It has this long to report."""
_REPLACED_WHOLE: Final = (CACHE, SCHEDULES, SETTINGS, RECEIPTS)
"""Tables in which a row can drop a reference and live on, or be deleted with no retention period."""
_UNUSED: Final[Test] = ("id", "missing from", [(BLOB_USES, "blob")])


@dataclass(eq=False)
class Sweeper:
    _clock: Clock
    _journal: Journal
    _reader: Reader
    _keeper: Keeper

    def __post_init__(self) -> None:
        self._scan_after = self._delete_after = -inf
        """On the monotonic clock."""
        self._scanned_all = False

    @property
    def has_work(self) -> bool:
        return self._keeper.in_use

    async def begin(self) -> None:
        """Call it before the first sweep."""
        keeper = self._keeper
        for table in (BLOBS, BLOB_USES, BLOB_TOMBSTONES):
            if await self._any(table):
                keeper.in_use = True
        if keeper.in_use and await self._any(JOBS, ("state", "=", RUNNING)):
            self._delete_after = self._clock.monotonic() + _TIME_TO_REPORT
        if keeper.in_use or keeper.url:
            await keeper.places()

    async def _any(self, table: Table, *where: Test) -> bool:
        return bool(await self._reader.select(Query(table, where, limit=1, columns=["id"])))

    async def _pages(self, table: Table[R], *where: Test) -> AsyncIterator[list[R]]:
        after = ""
        while rows := await self._reader.records(Query(table, [*where, ("id", ">", after)], limit=PAGE_ROWS)):
            yield rows
            after = rows[-1][0]

    async def sweep(self, work_is_deleted: bool) -> float:
        """Says when more will be due. While jobs and runs are kept for ever, their uses need no scan."""
        if not self.has_work:
            return inf
        clock = self._clock
        if (wait := self._delete_after - clock.monotonic()) > 0:
            return clock.now() + wait
        scan_at = inf
        if (began := clock.monotonic()) < self._scan_after:
            scan_at = clock.now() + self._scan_after - began
        else:
            scanning = 0.0
            for table in OWNERS if work_is_deleted or not self._scanned_all else _REPLACED_WHOLE:
                scanning += await self._release_uses(table)
            self._scanned_all = not work_is_deleted
            self._scan_after = clock.monotonic() + _REST_PER_SCAN * scanning
        now = clock.now()
        await self._bury_unused(now)
        await self._delete_buried(now)
        await self._journal.checkpointed()
        return min(
            scan_at, await self._next(BLOBS, "keep_until"), await self._next(BLOB_TOMBSTONES, "due_at")
        )

    async def _next(self, table: Table, column: str) -> float:
        query = Query(table, [(column, ">", -1.0)], limit=PAGE_ROWS, columns=[column])
        times: list[float] = [at for (at,) in await self._reader.select(query)]
        # A full page is only a sample, and the earliest may not be in it.
        return min([*times, inf if len(times) < PAGE_ROWS else self._clock.now()])

    async def _release_uses(self, table: Table) -> float:
        """Returns the seconds that it spent on pages in which it found nothing to delete."""
        orphaned: Test = ("owner", "missing from", [(table, "id")])
        of_table: list[Test] = [("id", ">", f"{table.name}:"), ("id", "<", f"{table.name};")]
        wasted, began = 0.0, self._clock.monotonic()
        async for uses in self._pages(BLOB_USES, *of_table):
            if table in _REPLACED_WHOLE:
                await self._disown_dropped(table, uses)
            page = Query(BLOB_USES, [("id", ">=", uses[0].id), ("id", "<=", uses[-1].id), orphaned])
            if gone := await self._reader.records(page):
                # A reference that was read just before its row went may yet be stored elsewhere.
                for row in (await self._reader.find(BLOBS, list({use.blob: None for use in gone}))).values():
                    self._journal.put(BLOBS, row._replace(keep_until=self._keeper.after_grace()))
                await self._journal.delete(
                    Query(BLOB_USES, [("id", "in", [use.id for use in gone]), orphaned])
                )
            else:
                wasted += self._clock.monotonic() - began
            began = self._clock.monotonic()
        return wasted

    async def _disown_dropped(self, table: Table, uses: list[BlobUseRow]) -> None:
        """By a put and not a deletion, so that a later put of the row gives the use its owner back."""
        rows = await self._reader.find(table, [use.owner for use in uses if use.owner is not None])
        names = {id: set(names_in_row(row)) for id, row in rows.items()}
        dropped = [use for use in uses if use.owner in names and use.blob not in names[use.owner]]
        for use in dropped:
            self._journal.put(BLOB_USES, use._replace(owner=None))
        if dropped:
            await self._journal.checkpointed()

    async def _bury_unused(self, now: float) -> None:
        due: Test = ("keep_until", "<=", now)
        while True:
            await self._journal.checkpointed()
            found = await self._reader.select(Query(BLOBS, [due], limit=_IDS_PER_READ, columns=["id"]))
            for start in range(0, len(found), PAGE_ROWS):
                await self._bury_page([name for (name,) in found[start : start + PAGE_ROWS]], now)
            if len(found) < _IDS_PER_READ:
                return

    async def _bury_page(self, names: list[str], now: float) -> None:
        query = Query(BLOBS, [("id", "in", names), _UNUSED], columns=["id"])
        unused, going = {name for (name,) in await self._reader.select(query)}, []
        for row in (await self._reader.find(BLOBS, names)).values():
            if row.keep_until is None or row.keep_until > now or row.id in self._keeper.busy:
                continue
            if row.id in unused:
                going.append(row.id)
                self._keeper.bury(row, now)
            else:
                self._journal.put(BLOBS, row._replace(keep_until=None))
        # The tests are made again inside the commit, when the tables have every pin and every use.
        await self._journal.delete(Query(BLOBS, [("id", "in", going), ("keep_until", "<=", now), _UNUSED]))

    async def _delete_buried(self, now: float) -> None:
        async for page in self._pages(BLOB_TOMBSTONES, ("due_at", "<=", now)):
            # A writer that read the row before it was deleted may be about to put it back.
            free = [each for each in page if each.blob not in self._keeper.busy]
            rows = await self._reader.find(BLOBS, [each.blob for each in free])
            await self._journal.flushed()  # Bytes are deleted only for reasons that are on disk.
            await self._delete(
                [each for each in free if each.id != getattr(rows.get(each.blob), "key", None)]
            )
            # A tombstone that has been put again since is due later.
            done: list[Test] = [("id", "in", [each.id for each in free]), ("due_at", "<=", now)]
            await self._journal.delete(Query(BLOB_TOMBSTONES, done))

    async def _delete(self, tombstones: list[BlobTombstoneRow]) -> None:
        places, keys = await self._keeper.places(), defaultdict[str, list[str]](list)
        for each in tombstones:
            keys[each.place].append(each.id)
        for place in filter(places.owns, keys):
            await places[place].delete(keys[place])

    # Moving

    @property
    def must_move(self) -> bool:
        return self._keeper.in_use and not self._keeper.whereabouts.all_there

    async def move_all_in(self) -> None:
        """For a restored backup, a copy, or a store that has been given another place."""
        keeper = self._keeper
        places, sources, all_there = await keeper.places(), set[str](), True
        async for rows in self._pages(BLOBS):
            for row in rows:
                if row.size is not None and row.place != places.for_size(row.size):
                    sources.add(row.place)
                    try:
                        await keeper.move_in(row.id)
                    except BlobError:  # It has been logged. The next leader tries again.
                        all_there = False
        keeper.record(keeper.whereabouts._replace(all_there=all_there))
        for source in sorted(sources):
            if all_there and not places.owns(source):
                log.warning("Copied this store's large values from %s, which it no longer needs", source)
