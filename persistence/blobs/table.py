"""Blobs inside the database, a row for each chunk. A SQLite file in use has only its small ones there."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from ...workflow.blobs.check import Chunk
from .place import GroupWriter, Piece

Execute: TypeAlias = Callable[[str, Sequence[Any]], Awaitable[Any]]
"""Runs one statement with parameters $1, $2 and so on, commits it, and gives its first value."""

_KEYS_PER_DELETE = 16


def create_chunks(text: str, binary: str) -> str:
    return f"CREATE TABLE blob_chunks (id {text} NOT NULL PRIMARY KEY, data {binary} NOT NULL)"


class ChunkTable:
    """Implements `Place`. No transaction spans two chunks, so a slow sender or reader holds nothing."""

    def __init__(self, read: Execute, *writers: Execute) -> None:
        self._read = read
        self._write = writers[0]
        self._group = GroupWriter(*[partial(_insert, each) for each in writers])

    async def write(self, key: str, size: int, chunks: AsyncIterator[Chunk]) -> None:
        start = 0
        async for chunk in chunks:
            await self._group.write(Piece(_chunk_id(key, start), chunk))
            start += len(chunk)

    async def read(self, key: str, size: int) -> AsyncGenerator[Chunk, None]:
        start, statement = 0, "SELECT data FROM blob_chunks WHERE id = $1"
        while start < size and (chunk := await self._read(statement, [_chunk_id(key, start)])):
            start += len(chunk)
            yield chunk

    async def size(self, key: str) -> int | None:
        statement = "SELECT sum(length(data)) FROM blob_chunks WHERE id > $1 AND id < $2"
        total: int | None = await self._read(statement, _bounds(key))
        return total

    async def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _KEYS_PER_DELETE):
            bounds = [bound for key in keys[start : start + _KEYS_PER_DELETE] for bound in _bounds(key)]
            ranges = " OR ".join(f"id > ${n} AND id < ${n + 1}" for n in range(1, len(bounds), 2))
            await self._write(f"DELETE FROM blob_chunks WHERE {ranges}", bounds)


def _chunk_id(key: str, start: int) -> str:
    return f"{key}:{start:012}"


def _bounds(key: str) -> list[str]:
    return [f"{key}:", f"{key};"]


async def _insert(execute: Execute, pieces: list[Piece]) -> None:
    rows = ", ".join(f"(${n}, ${n + 1})" for n in range(1, 2 * len(pieces), 2))
    await execute(f"INSERT INTO blob_chunks VALUES {rows}", [value for piece in pieces for value in piece])
