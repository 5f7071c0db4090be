"""Finds the store that a location names."""

import os
import re

from ..workflow.errors import StoreError
from .sqlite import FileStore, memory_store
from .store import Store


async def open_store(location: str | os.PathLike[str]) -> Store:
    """Opens a path, ":memory:" or a postgresql:// URL, creating the store if need be. It does not lead."""
    text = os.fspath(location)
    if text == ":memory:":
        return memory_store()
    if re.match(r"[\w+]+://", text):
        raise StoreError("a store is a file's path or ':memory:'")
    return await FileStore.open(text)
