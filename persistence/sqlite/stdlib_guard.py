"""Has the standard library's `sqlite3.connect` open this process's live stores read-only.

Only for systems where `log_locks` cannot work. `sqlite3` has its own copy of SQLite, and two copies in one
process cannot see each other's POSIX locks. A VACUUM or a checkpoint through it would run in the middle of
our commits, and destroy the store. Every other file is opened as it asks.
"""

import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from . import log_locks
from .file_locks import changing

_ARGUMENTS_BEFORE_URI = 6


@cache
def open_read_only(is_live: Callable[[str], bool]) -> None:
    with changing:
        if log_locks.install():
            return
    try:
        import sqlite3
    except ImportError:  # Python can be built without it.
        return

    def authorize(action: int, name: str | None, *_: object) -> int:
        """Even a read-only connection can start the log again."""
        checkpoint = action == sqlite3.SQLITE_PRAGMA and str(name).lower() == "wal_checkpoint"
        return sqlite3.SQLITE_DENY if checkpoint else sqlite3.SQLITE_OK

    def guarded(real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def connect(database: Any, *arguments: Any, **options: Any) -> Any:
            try:
                name = os.fsdecode(database)
                path = unquote(urlsplit(name).path) if name.startswith("file:") else name
                live = is_live(path)
            except (OSError, TypeError, ValueError):  # SQLite will say what is wrong with the name.
                live = False
            if not live:
                return real(database, *arguments, **options)
            uri = f"{Path(path).absolute().as_uri()}?mode=ro"
            connection = real(uri, *arguments[:_ARGUMENTS_BEFORE_URI], **options | {"uri": True})
            connection.set_authorizer(authorize)
            return connection

        return connect

    for module in (sqlite3, sqlite3.dbapi2):
        vars(module)["connect"] = guarded(module.connect)
