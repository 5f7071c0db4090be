"""Takes a store's blobs along when it is copied or backed up, and reads them all when it is checked."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Final

import orjson

from ...workflow.blobs.check import BlobCheck, Chunk
from ...workflow.blobs.names import LINK, BlobError, damaged, missing, names_in, split_name
from ...workflow.errors import StoreError
from ..journal.compression import entry_text
from ..schema import BLOB_TOMBSTONES, BLOB_USES, BLOBS, SETTINGS, BlobRow, Table
from ..store import Query, Store
from ..transfer import Part
from .places import SETTING_ID, Places, Whereabouts

_AT_ONCE: Final = 16
_TABLES: Final = (BLOBS, BLOB_TOMBSTONES, BLOB_USES, SETTINGS)
_LINK: Final = LINK.encode()
_REFERENCE: Final = re.compile(rb'\{(?:\t|\\+t)\\*"\$callboard[^}]*')
"""A tag, however often its text is escaped. A link in a user's own string need not lead anywhere."""


async def has_blobs(store: Store) -> bool:
    # The journal first, because a checkpoint moves rows from there to the tables.
    with suppress(StoreError, ValueError):
        if any(b'"blobs":' in entry_text(entry) for entry in await store.read_journal()):
            return True
    try:
        return bool(await store.select(Query(BLOBS, limit=1, columns=["id"])))
    except StoreError as error:
        if "no such table" not in str(error):  # An older format.
            raise
        return False


class Carrier:
    """Reads each blob as its row goes by in an export. Given a target, it writes the blob there."""

    def __init__(self, source: Places, target: Places | None = None) -> None:
        self._source, self._target = source, target
        self._done: set[str] = set()
        self._faults: dict[str, str] = {}
        self._used: set[str] = set()
        self._referred_to: set[str] = set()
        self._whole: set[str] = set()
        self.finished = False

    @property
    def problems(self) -> list[str]:
        """A blob that nothing refers to is no loss: a running leader may have just swept it."""
        lost = sorted(self._referred_to - self._whole)
        return [fault for name, fault in self._faults.items() if name in self._used] + [
            str(missing(name, "a row refers to it, but the store has no record of it")) for name in lost
        ]

    async def carry(self, parts: AsyncIterator[Part]) -> AsyncGenerator[Part, None]:
        """Gives the parts as the target must have them."""
        async for part in parts:
            match part:
                case (table, text) if table in _TABLES and (rows := _loaded(text)):
                    part = (table, orjson.dumps(await self._carry_rows(table, rows)))
                case (_, text):
                    self._note_references(text)
                case bytes(entry):
                    part = await self._carry_entry(entry)
            yield part
        if self._target is not None and self._target.url is not None:
            row = Whereabouts(self._target.url, self._target.current, True).row(0.0)
            yield SETTINGS, orjson.dumps([tuple(row)])
        self.finished = True

    def _note_references(self, text: bytes) -> None:
        for tag in _REFERENCE.findall(text) if _LINK in text else ():
            self._referred_to.update(names_in(tag.decode(errors="replace")))

    async def _carry_entry(self, entry: bytes) -> bytes:
        try:
            text = entry_text(entry)
        except ValueError:
            return entry
        self._note_references(text)
        if b'"blob' in text and (tables := _loaded(text)):
            for table in _TABLES:
                if table.name in tables:
                    tables[table.name] = await self._carry_rows(table, tables[table.name])
            entry = orjson.dumps(tables)
        if self._faults:
            self._used |= self._faults.keys() & names_in(text.decode(errors="replace"))
        return entry

    async def _carry_rows(self, table: Table, rows: list[Any]) -> list[Any]:
        if table is SETTINGS:
            return [row for row in rows if row[0] != SETTING_ID]
        records = table.records(rows)
        if table is BLOB_USES:
            self._used.update(use.blob for use in records if use.blob in self._faults)
            return rows
        if table is BLOBS:
            for start in range(0, len(records), _AT_ONCE):
                group = map(self._carry_blob, records[start : start + _AT_ONCE])
                for outcome in await asyncio.gather(*group, return_exceptions=True):
                    if outcome is not None:
                        raise outcome
        if self._target is None:
            return rows
        place_for = self._target.for_size  # A tombstone has no size, and no bytes in the target.
        return [tuple(each._replace(place=place_for(getattr(each, "size", 0) or 0))) for each in records]

    async def _carry_blob(self, row: BlobRow) -> None:
        if row.size is None or row.key in self._done:
            return
        self._done.add(row.key)
        self._whole.add(row.id)
        self._faults.pop(row.id, None)  # Of bytes that these have replaced.
        async with aclosing(self._read(row, row.size)) as chunks:
            if self._target is None:
                async for _ in chunks:
                    pass
            elif await self._source[row.place].size(row.key) is None:
                self._faults[row.id] = str(_missing(row))
            else:
                place = self._target[self._target.for_size(row.size)]
                if await place.size(row.key) is not None:  # From a copy that was killed.
                    await place.delete([row.key])
                await place.write(row.key, row.size, chunks)

    async def _read(self, row: BlobRow, size: int) -> AsyncGenerator[Chunk, None]:
        """Damaged bytes are carried too, since some of them may be worth having."""
        place, check = self._source[row.place], BlobCheck(split_name(row.id)[1], size)
        async for chunk in place.read(row.key, size):
            check.add(chunk)
            yield chunk
        if fault := check.fault():
            gone = await place.size(row.key) is None
            self._faults[row.id] = str(_missing(row) if gone else damaged(row.id, f"{fault} ({_where(row)})"))

    async def undo(self) -> None:
        """Deletes what a copy that failed has written. SQLite has rolled back what went in its table."""
        if self._target is not None and self._done:
            with suppress(StoreError):
                await self._target[self._target.current].delete(list(self._done))


def _loaded(text: bytes) -> Any:
    """None if it is not JSON, which is for `check` to report."""
    with suppress(ValueError):
        return orjson.loads(text)


def _where(row: BlobRow) -> str:
    return f"{row.place}: {row.key}"


def _missing(row: BlobRow) -> BlobError:
    return missing(row.id, f"its bytes are gone ({_where(row)})")
