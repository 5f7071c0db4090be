"""Finds the store that a location names."""

import os
import re
from importlib.util import find_spec

from ..workflow.errors import StoreError
from .sqlite import FileStore, memory_store
from .store import Store
from .transfer import DurableStore

_KINDS = 'a file\'s path, ":memory:" or a postgresql:// URL'
# What is meant for a server must never become the name of a file, least of all with a password in it.
_MEANT_FOR_A_SERVER = re.compile(
    r"""["']?([\w+.:-]{2,}://|postgres(ql)?:)|(.*\s)?(host|dbname|password)=""", re.I
)


async def open_store(location: str | os.PathLike[str]) -> Store:
    """Opens a path, ":memory:" or a postgresql:// URL, creating the store if need be. It does not lead."""
    if os.fspath(location) == ":memory:":
        return memory_store()
    return await open_durable(location)


def is_file(location: str | os.PathLike[str]) -> bool:
    text = os.fspath(location).strip()
    return text not in ("", ":memory:") and "\0" not in text and not _MEANT_FOR_A_SERVER.match(text)


async def open_durable(location: str | os.PathLike[str], *, create: bool = True) -> DurableStore:
    if is_file(location):
        return await FileStore.open(location, create=create)
    text = os.fspath(location).strip()
    if text == ":memory:":
        raise StoreError("a store in memory lives only inside its engine: give a path or a postgresql:// URL")
    if not re.match(r"postgres(ql)?://", text, re.I):
        scheme = re.match(r"[\w+.-]+://", text)
        raise StoreError(f"a store is {_KINDS}{f', not a {scheme[0]} URL' if scheme else ''}")
    if find_spec("asyncpg") is None:
        raise StoreError("PostgreSQL needs Callboard's postgres extra, which is asyncpg: pip install asyncpg")
    from .postgres import PostgresStore

    return await PostgresStore.open(text, create=create)
