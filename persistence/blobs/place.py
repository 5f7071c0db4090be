"""What a place that holds blobs must do. The store's rows say which keys there are, and which are whole."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple, Protocol

from ...workflow.blobs.check import Chunk
from ...workflow.size_limits import KIB, MIB

SMALL_BYTES: Final = 256 * KIB
"""Up to this size a file of its own costs more than its bytes, so SQLite keeps a blob in its table."""

_GROUP_BYTES: Final = 4 * MIB
_GROUP_PIECES: Final = 32


class Place(Protocol):
    """A key is written at most once. A fault that may pass is StoreUnavailable."""

    async def write(self, key: str, size: int, chunks: AsyncIterator[Chunk]) -> None:
        """Returns once all of it is flushed. After an error, some of it may be there."""

    def read(self, key: str, size: int) -> AsyncGenerator[Chunk, None]:
        """Ends early if some or all of it is gone."""

    async def size(self, key: str) -> int | None:
        """None if it is gone."""

    async def delete(self, keys: Sequence[str]) -> None:
        """Keys that are not there are passed over."""


@dataclass(frozen=True, slots=True)
class Home:
    """What a store offers for its blobs."""

    identity: str
    """Differs in a copy that was made with other tools, such as cp or pg_dump."""
    table: Place
    """Inside the database."""
    file: Path | None = None
    """The database, if it is a file. All but small blobs then go in a folder beside it."""


class Piece(NamedTuple):
    id: str
    data: Chunk


class GroupWriter:
    """Pieces that arrive during one flush share the next."""

    def __init__(self, *lanes: Callable[[list[Piece]], Awaitable[None]]) -> None:
        """Each lane writes and flushes one group at a time."""
        self._free = list(lanes)
        self._waiting: list[tuple[Piece, asyncio.Future[None]]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def write(self, piece: Piece) -> None:
        written = asyncio.get_running_loop().create_future()
        self._waiting.append((piece, written))
        if self._free:
            self._tasks.add(task := asyncio.create_task(self._drain(self._free.pop())))
            task.add_done_callback(self._tasks.discard)
        await written

    async def _drain(self, lane: Callable[[list[Piece]], Awaitable[None]]) -> None:
        try:
            while self._waiting:
                group, failure = self._next_group(), None
                try:
                    await lane([piece for piece, _ in group])
                except Exception as error:
                    failure = error
                for _, written in group:
                    if not written.done():
                        written.set_exception(failure) if failure else written.set_result(None)
        finally:
            self._free.append(lane)

    def _next_group(self) -> list[tuple[Piece, "asyncio.Future[None]"]]:
        count = size = 0
        while count < min(len(self._waiting), _GROUP_PIECES) and size < _GROUP_BYTES:
            size += len(self._waiting[count][0].data)
            count += 1
        group, self._waiting = self._waiting[:count], self._waiting[count:]
        return group


async def gathered(chunks: AsyncIterator[Chunk]) -> bytes:
    """For a blob of about one chunk."""
    return b"".join([chunk async for chunk in chunks])
