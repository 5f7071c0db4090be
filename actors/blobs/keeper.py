"""Writes and reads blobs for a leader, and keeps their rows.

A write commits a row before its first byte, so that a crash leaves nothing that a sweep cannot find. It
commits the row again, with its size, after its last byte is flushed. Only then is its name given out.

A small blob goes into the database whole or not at all, so its first row has its size and is the only one.
Whoever finds a row already there makes sure of the bytes before relying on them.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import partial
from itertools import count
from typing import Final

from cachetools import LRUCache

from ...persistence.blobs.place import SMALL_BYTES, gathered
from ...persistence.blobs.places import SETTING_ID, TABLE, Places, Whereabouts, new_key
from ...persistence.journal.journal import Journal
from ...persistence.records.reader import Reader
from ...persistence.schema import BLOB_TOMBSTONES, BLOBS, SETTINGS, BlobRow, BlobTombstoneRow
from ...persistence.store import StoreUnavailable
from ...workflow.blobs.check import CHUNK_BYTES, Chunk
from ...workflow.blobs.names import BlobError, belongs_to, blob_name, damaged, missing, name_for, split_name
from ...workflow.errors import InvalidInput, Unavailable
from ...workflow.messages import past_limit
from ...workflow.size_limits import Limits
from ..contract.blobs import Blobs, Download, begun, chunks_of, verified
from ..runtime.clock import Clock
from .recent import RecentBlobs, Written

log = logging.getLogger("callboard.blobs")

GRACE: Final = 3600.0
"""Seconds for which a blob is kept after it was last put or referred to. No call is repeated for as long."""
_SLOW_WRITE: Final = 1.0
"""Seconds of its grace period that a blob may spend being written."""


class Keeper(Blobs):
    def __init__(self, clock: Clock, journal: Journal, reader: Reader, limits: Limits, epoch: int) -> None:
        self._clock, self._journal, self._reader = clock, journal, reader
        self._limits, self._epoch = limits, epoch
        self.url: str | None = None
        """The object store that this process was given. With none, the one that the store records is used."""
        self.whereabouts = Whereabouts(None, "", False)
        self.in_use = False
        """Whether the store may have blobs. If not, nothing about them needs sweeping."""
        self.busy: dict[str, asyncio.Event] = {}
        """The blobs that are being pinned or written, which a sweep must leave alone."""
        self.recent = RecentBlobs(clock.monotonic)
        self._places: Places | None = None
        self._opening = asyncio.Lock()
        self._numbers = count()
        self._suspects = LRUCache[str, None](10_000)
        """Keys whose bytes were wrong at the last read. Putting the same value again mends the blob."""

    @property
    def idle(self) -> bool:
        return not self.busy

    def stop(self) -> None:
        self.recent.clear()
        if self._places is not None:
            self._places.close()

    def after_grace(self) -> float:
        return self._clock.now() + GRACE

    async def places(self) -> Places:
        if self._places is not None:
            return self._places
        async with self._opening:
            if self._places is None:
                with _as_unavailable():
                    home = await self._journal.store.blob_home()
                for row in (await self._reader.find(SETTINGS, [SETTING_ID])).values():
                    self.whereabouts = Whereabouts(*row.value[-1])
                url = self.url or self.whereabouts.url
                self._places = Places(home, url)
                if self._places.current != self.whereabouts.place:
                    self.record(Whereabouts(url, self._places.current, False))
            return self._places

    def record(self, whereabouts: Whereabouts) -> None:
        self.whereabouts = whereabouts
        self._journal.put(SETTINGS, whereabouts.row(self._clock.now()))
        self._journal.wake()

    @asynccontextmanager
    async def _holding(self, name: str) -> AsyncIterator[BlobRow | None]:
        """Gives its row. One caller at a time has a blob, so writers of the same value write it once."""
        while (other := self.busy.get(name)) is not None:
            await other.wait()
        self.busy[name] = asyncio.Event()
        try:
            await self._journal.admit()
            with _as_unavailable():
                yield (await self._reader.find(BLOBS, [name])).get(name)
        finally:
            self.busy.pop(name).set()

    # Writing

    async def pin(self, tenant: str, digest: str) -> str | None:
        async with self._holding(name := name_for(tenant, digest)) as row:
            pinned = await self._pin_if_sound(row)
        if not pinned:
            return None
        await self._journal.flushed()
        return name

    async def put(self, tenant: str, data: bytes) -> str:
        if len(data) > SMALL_BYTES:
            return await super().put(tenant, data)
        name = self.recent.name_of(tenant, data) or blob_name(tenant, data)
        if (key := await self._keep(name, len(data), chunks_of(data))) is not None:
            self.recent.add(tenant, name, Written(key, data))
        return name

    async def write(self, tenant: str, digest: str, size: int, chunks: AsyncIterator[Chunk]) -> str:
        await self._keep(name := name_for(tenant, digest), size, chunks)
        return name

    async def _keep(self, name: str, size: int, chunks: AsyncIterator[Chunk]) -> str | None:
        """Gives the key, if the bytes had to be written."""
        if size > self._limits.value_bytes:
            limit = past_limit("value_bytes", self._limits.value_bytes, "bytes")
            raise InvalidInput(f"the value is {size:,} bytes, too large to store: {limit}")
        async with self._holding(name) as row:
            if not await self._pin_if_sound(row):
                return await self._write(name, row, size, chunks)
        await self._journal.flushed()
        return None

    async def _pin_if_sound(self, row: BlobRow | None) -> bool:
        if row is None or row.size is None or row.key in self._suspects:
            return False
        just_written = (written := self.recent.get(row.id)) is not None and written.key == row.key
        if not just_written and await (await self.places())[row.place].size(row.key) != row.size:
            return False
        self._journal.put(BLOBS, row._replace(keep_until=self.after_grace()))
        return True

    async def _write(self, name: str, old: BlobRow | None, size: int, chunks: AsyncIterator[Chunk]) -> str:
        places, self.in_use = await self.places(), True
        place, key = places.for_size(size), new_key(name, self._epoch, next(self._numbers))
        at_once = old is None and place == TABLE and size <= SMALL_BYTES
        if at_once:  # An upload is checked as its last chunk comes, so none of a wrong one is written.
            chunks = chunks_of(await gathered(chunks))
        keep_until = self.after_grace()
        new = BlobRow(name, place, key, size if at_once else None, keep_until)
        if old is None:
            self._journal.put(BLOBS, new)
        else:
            self.bury(new, keep_until)  # The old bytes stay in use until the new ones are whole.
        await self._journal.flushed()
        await places[place].write(key, size, chunks)
        if not at_once or self.after_grace() > keep_until + _SLOW_WRITE:
            self._journal.put(BLOBS, new._replace(size=size, keep_until=self.after_grace()))
            if old is not None:
                self.bury(old, self.after_grace())
            await self._journal.flushed()
        else:
            await self._journal.flushed(0)  # Raises if deposed, as by a failover that lost the row.
        return key

    def bury(self, row: BlobRow, due_at: float) -> None:
        self._journal.put(BLOB_TOMBSTONES, BlobTombstoneRow(row.key, due_at, row.place, row.id))

    async def move_in(self, name: str) -> None:
        """Copies a blob to where new ones go."""
        async with self._holding(name) as row:
            if row is None or row.size is None:
                return
            if row.place != (await self.places()).for_size(row.size):
                async with aclosing(self._read(row, row.size)) as chunks:
                    await self._write(name, row, row.size, chunks)

    # Reading

    async def open(self, tenant: str, name: str) -> Download:
        if (written := self.recent.get(name)) is not None and belongs_to(tenant, name):
            return Download(len(written.data), chunks_of(written.data))
        row = (await self._reader.find(BLOBS, [name])).get(name) if belongs_to(tenant, name) else None
        if row is None or row.size is None:
            await self._journal.flushed(0)  # Raises if deposed: a successor may have the blob.
            raise missing(name)
        if row.key in self._suspects and row.size > CHUNK_BYTES:
            # Over HTTP, an error in mid-stream is only a broken connection. The next try learns its cause.
            async for _ in self._read(row, row.size):
                pass
        return await begun(Download(row.size, self._read(row, row.size)))

    async def _read(self, row: BlobRow, size: int) -> AsyncGenerator[Chunk, None]:
        place = (await self.places())[row.place]
        checked = verified(place.read(row.key, size), split_name(row.id)[1], size, partial(damaged, row.id))
        with _as_unavailable():
            try:
                async with aclosing(checked):
                    async for chunk in checked:
                        yield chunk
            except BlobError as fault:
                self._suspects[row.key] = None
                gone = await place.size(row.key) is None
                error = missing(row.id, "its bytes are not where the store put them") if gone else fault
                log.error("In %s, at %s, %s", row.place, row.key, error)
                raise error from None
        self._suspects.pop(row.key, None)


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except StoreUnavailable as error:
        raise Unavailable(str(error)) from error
