"""Blobs inside the database, a row for each chunk. A SQLite file in use has only its small ones there.

A row's id is the blob's key and the chunk's offset. A small blob is one row, and is compressed if that saves
much, since a write's time follows the pages that it fills. Its id then ends with its whole size.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import zstandard

from ...workflow.blobs.check import Chunk
from .place import SMALL_BYTES, GroupWriter, Piece, gathered

Execute: TypeAlias = Callable[[str, Sequence[Any]], Awaitable[Any]]
"""Runs one statement with parameters $1, $2 and so on, commits it, and gives its first value."""

_KEYS_PER_DELETE = 16
_OFFSET_DIGITS = 12
_LEAST_COMPRESSED = 4096
_READ = "SELECT data FROM blob_chunks WHERE id >= $1 AND id < $2"
_SIZE_IN_ID = f"CAST(nullif(substr(id, length($1) + {_OFFSET_DIGITS + 1}), '') AS integer)"
_SIZE = f"SELECT sum(coalesce({_SIZE_IN_ID}, length(data))) FROM blob_chunks WHERE id > $1 AND id < $2"


def create_chunks(text: str, binary: str) -> str:
    return f"CREATE TABLE blob_chunks (id {text} NOT NULL PRIMARY KEY, data {binary} NOT NULL)"


class ChunkTable:
    """Implements `Place`. No transaction spans two chunks, so a slow sender or reader holds nothing."""

    def __init__(self, read: Execute, *writers: Execute) -> None:
        self._read = read
        self._write = writers[0]
        self._group = GroupWriter(*[partial(_insert, each) for each in writers])
        self._compress = zstandard.ZstdCompressor(level=1).compress

    async def write(self, key: str, size: int, chunks: AsyncIterator[Chunk]) -> None:
        if size <= SMALL_BYTES:
            id, data = _chunk_id(key, 0), await gathered(chunks)
            if len(data) == size >= _LEAST_COMPRESSED and len(packed := self._compress(data)) < size * 3 // 4:
                id, data = f"{id}{size}", packed
            return await self._group.write(Piece(id, data))
        start = 0
        async for chunk in chunks:
            await self._group.write(Piece(_chunk_id(key, start), chunk))
            start += len(chunk)

    async def read(self, key: str, size: int) -> AsyncGenerator[Chunk, None]:
        start = 0
        while start < size and (chunk := await self._read(_READ, [id := _chunk_id(key, start), f"{id}:"])):
            if len(chunk) < size <= SMALL_BYTES:
                chunk = _decompressed(chunk, size)
            start += len(chunk)
            yield chunk

    async def size(self, key: str) -> int | None:
        total: int | None = await self._read(_SIZE, _bounds(key))
        return total

    async def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _KEYS_PER_DELETE):
            bounds = [bound for key in keys[start : start + _KEYS_PER_DELETE] for bound in _bounds(key)]
            ranges = " OR ".join(f"id > ${n} AND id < ${n + 1}" for n in range(1, len(bounds), 2))
            await self._write(f"DELETE FROM blob_chunks WHERE {ranges}", bounds)


def _chunk_id(key: str, start: int) -> str:
    return f"{key}:{start:0{_OFFSET_DIGITS}}"


def _decompressed(stored: bytes, size: int) -> bytes:
    """Damaged bytes are given as they are, for the reader's check to refuse."""
    with suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(stored) == size:
            return zstandard.decompress(stored)
    return stored


def _bounds(key: str) -> list[str]:
    return [f"{key}:", f"{key};"]


async def _insert(execute: Execute, pieces: list[Piece]) -> None:
    rows = ", ".join(f"(${n}, ${n + 1})" for n in range(1, 2 * len(pieces), 2))
    await execute(f"INSERT INTO blob_chunks VALUES {rows}", [value for piece in pieces for value in piece])
