"""Opens a store's file, and refuses one that is not ours before anything can change it.

Closing any descriptor of a file drops every POSIX lock that the process has on it, SQLite's included. So
this module opens an existing database only through SQLite.
"""

import os
import re
import stat
import time
from contextlib import suppress
from pathlib import Path

import apsw

from ...workflow.errors import StoreError
from ..migrations import migrations_from
from .database import APPLICATION_ID, Database, explain
from .file_locks import WAL_MODE, WAL_MODE_AT

_MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 100
_ROLLBACK_MAGIC = bytes.fromhex("d9d505f920a163d7")
_BUSY_SECONDS = 10
_VERIFY_UP_TO_BYTES = 4 << 20
"""A small file is checked whole on opening. Damage deep in a large one shows when that page is read."""

_PAGE_BYTES = 8192
"""Of a new file. It writes large values faster than SQLite's default does, and small commits as fast."""
_LOG_PAGES = 500
"""SQLite folds the log into the file, and starts it again, once it is this long."""
_LOG_BYTES = (_LOG_PAGES + 32) * (_PAGE_BYTES + 24)


def open_writer(path: Path, *, create: bool = True) -> Database:
    """Creates the store if the file is missing or empty. Otherwise it writes nothing."""
    try:
        if create:
            _create_if_missing(path)
        elif not path.exists() or not path.stat().st_size:
            raise StoreError(f"there is no store at {path}")
        _inspect(path)
        database = _connect(path, apsw.SQLITE_OPEN_READWRITE)
        try:
            _prepare(database, path)
        except BaseException:
            # Closing tidies an empty log away, but would fold any other into the refused file.
            if _has_log(path):
                abandon(database)
            database.connection.close(force=True)
            raise
    except apsw.Error as error:
        raise explain(error, str(path)) from error
    except OSError as error:
        raise StoreError(f"cannot open {path}: {error.strerror}") from error
    return database


def open_reader(path: Path) -> Database:
    try:
        return _connect(path, apsw.SQLITE_OPEN_READONLY)
    except apsw.Error as error:
        raise explain(error, str(path)) from error


def preallocate_log(database: Database) -> None:
    """Fills the log with zeros to its working size, which halves the time of each flush until then.

    Flushing an overwrite spares the file system a commit of its own. SQLite ignores what follows the last
    valid frame, and holds no lock on this file.
    """
    with database.transaction(), suppress(OSError), open(f"{database.name}-wal", "r+b") as log:
        missing = _LOG_BYTES - log.seek(0, os.SEEK_END)
        if missing > 0:
            log.write(bytes(missing))
            log.flush()
            os.fsync(log.fileno())


def abandon(database: Database) -> None:
    """Closes a connection without the tidying that would write to the file."""
    with suppress(apsw.ConnectionClosedError):
        database.connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        database.connection.close(force=True)


def _connect(path: Path, flags: int) -> Database:
    connection = apsw.Connection(str(path), flags=flags)
    connection.set_busy_timeout(_BUSY_SECONDS * 1000)
    connection.execute("PRAGMA temp_store = MEMORY")
    return Database(connection, str(path))


def _create_if_missing(path: Path) -> None:
    if not path.parent.is_dir():
        raise StoreError(f"cannot open {path}: the folder {path.parent} does not exist")
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        # A process that still has a deleted store open would share the index of its log with the new one.
        Path(f"{path}-shm").unlink(missing_ok=True)


def _inspect(path: Path) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise StoreError(f"{path} is {kind}: give the path of a store's file")
    if not os.access(path, os.R_OK):
        raise StoreError(f"cannot open {path}: permission denied")
    if status.st_nlink > 1 and not any(os.path.exists(f"{path}-{beside}") for beside in ("lock", "wal")):
        raise StoreError(
            f"{path} is a hard link, and the store's log is kept beside its other name: open it by that name"
        )
    if _is_mounted_alone(path):
        raise StoreError(
            f"{path} is mounted by itself, so its log would be lost with the container: mount its folder"
        )
    if status.st_size and not _is_half_made(path):
        _inspect_header(path, status.st_size)
    if not os.access(path, os.W_OK) or not status.st_mode & 0o222:
        raise StoreError(f"{path} is read-only")
    if not os.access(path.parent, os.W_OK):
        raise StoreError(f"the folder of {path} is read-only, and the store keeps its log and lock there")


def _is_mounted_alone(path: Path) -> bool:
    with suppress(OSError):
        escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % ord(match[0]), bytes(path))
        mounts = Path("/proc/self/mountinfo").read_bytes().split(b"\n")
        return any(mount.split(b" ")[4:5] == [escaped] for mount in mounts)
    return False


def _is_half_made(path: Path) -> bool:
    """A power cut can leave anything in a new file. Its rollback journal has SQLite empty it again."""
    with suppress(FileNotFoundError), open(f"{path}-journal", "rb") as journal:
        header = journal.read(20)
        return header.startswith(_ROLLBACK_MAGIC) and header[16:] == bytes(4)  # It had no pages before.
    return False


def _inspect_header(path: Path, size: int) -> None:
    had_log = _has_log(path, ("wal",))  # First, because another process may be about to start one.
    file = apsw.VFSFile("", str(path), [apsw.SQLITE_OPEN_MAIN_DB | apsw.SQLITE_OPEN_READONLY, 0])
    try:
        header = file.xRead(min(size, _HEADER_BYTES), 0)
    finally:
        file.xClose()
    if not header.startswith(_MAGIC):
        raise StoreError(f"{path} is not a Callboard store: it is not a SQLite database")
    if size < _HEADER_BYTES:
        raise StoreError(f"{path} is truncated: restore it from a backup")
    if int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise StoreError(f"{path} is not a Callboard store: it is another program's SQLite database")
    migrations_from(int.from_bytes(header[60:64]), str(path))
    if had_log and not header.startswith(WAL_MODE, WAL_MODE_AT):
        raise StoreError(
            f"{path}-wal is the log of a store that {path} has replaced, and would corrupt it: stop every"
            f" engine, then move that file and {path}-shm away"
        )
    # With a log beside it the file may be part way through growing, and the log has the rest.
    expected = int.from_bytes(header[16:18]) * int.from_bytes(header[28:32])
    if not _has_log(path) and path.stat().st_size < expected:
        raise StoreError(f"{path} is truncated ({size} of {expected} bytes): restore it from a backup")


def _has_log(path: Path, kinds: tuple[str, ...] = ("wal", "journal")) -> bool:
    for log in kinds:
        with suppress(FileNotFoundError):
            if os.path.getsize(f"{path}-{log}"):
                return True
    return False


def _prepare(database: Database, path: Path) -> None:
    connection = database.connection
    connection.execute(
        f"PRAGMA page_size = {_PAGE_BYTES};"
        # Until the switch to WAL, a commit is the deletion of a file, which only EXTRA flushes.
        "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA cache_size = -16384;"
        f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}; PRAGMA journal_size_limit = {16 * _LOG_BYTES}"
    ).fetchall()
    if not connection.execute("SELECT count(*) FROM sqlite_schema").get:
        # Before the switch to WAL, so that the file's own header says whose it is.
        database.create_if_empty()
    migrations_from(database.format(), database.name)
    database.last_batch()
    if path.stat().st_size <= _VERIFY_UP_TO_BYTES and connection.execute("PRAGMA quick_check(1)").get != "ok":
        raise StoreError(f"{path} is corrupt: restore it from a backup")
    _switch_to_wal(database)
    connection.execute("PRAGMA synchronous = FULL")
    database.last_batch()  # The first read opens the log.


def _switch_to_wal(database: Database) -> None:
    # This pragma does not wait for other connections by itself.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            mode = database.connection.execute("PRAGMA journal_mode = WAL").get
            break
        except apsw.BusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.005)
    if mode != "wal":
        raise StoreError(f"{database.name} is on a file system that cannot hold a write-ahead log")
