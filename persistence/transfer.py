"""A whole store as a stream of parts, for copying and checking it."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Protocol, TypeAlias

from ..workflow.errors import StoreError
from .schema import Table
from .store import Put, Store

_PART_BYTES = 1 << 20

Part: TypeAlias = int | Put | bytes
"""The last epoch (a copy continues from it, so none is used twice), some rows, or a journal entry."""


class PartWriter:
    """Gathers a table's rows into parts of about a megabyte."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._text = bytearray()

    def add(self, row: bytes) -> bool:
        """Whether the part is full now."""
        self._text += b"," + row
        return len(self._text) >= _PART_BYTES

    def take(self) -> Put:
        text, self._text = self._text, bytearray()
        return self._table, b"[" + text[1:] + b"]"


class DurableStore(Store, Protocol):
    """A store on disk, which can be backed up, copied and checked."""

    def export(self) -> AsyncGenerator[Part, None]:
        """Everything as it was at one instant, whoever is writing."""

    async def fill(self, parts: AsyncIterator[Part]) -> None:
        """Stores all the parts or none. The store must be empty, and must lead."""

    async def damage(self) -> list[str]:
        """What is wrong with the tables and indexes themselves."""


def not_empty(store: str) -> StoreError:
    return StoreError(f"{store} is not empty: copy into a new store")
