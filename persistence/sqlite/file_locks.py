"""This process's hold on a store's files: locks that its other code cannot drop, and which files they are.

SQLite's locks on the database belong to the process, and vanish when any code in it closes the file:
`shutil.copy`, or the standard library's `sqlite3`. The next connection to close then takes itself for the
last, and deletes the log. So on Linux we add locks that belong to a descriptor of ours. Everywhere, a commit
counts only if the files that it went into still have their names. `log_locks` sees to each commit's locks.
"""

import errno
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Final, TypeAlias

from ..native_threads import new_lock
from ..store import StoreUnavailable

Identity: TypeAlias = tuple[int, int]
Files: TypeAlias = dict[str, Identity | None]

HAS_LOCKS = sys.platform == "linux"

# (offset, length). SQLite's connections share the first two, in the database and in the log's index.
_DATABASE_IN_USE: Final = (0x40000002, 510)
_INDEX_IN_USE: Final = (128, 1)
_LEADING: Final = (0x40000200, 1)
_EVERYTHING: Final = (0, 0)

WAL_MODE_AT: Final = 18
WAL_MODE: Final = b"\2\2"
"""In the header of a file that uses a log. A backup does not, until it is first opened."""

changing = new_lock()
"""Held while a store connects or disconnects, because the stores of one file share a hold."""
_holds: dict[Identity | None, "Hold"] = {}


def identity(path: str | Path) -> Identity | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def is_held(path: str) -> bool:
    file = identity(path)
    return file is not None and file in _holds


def files_of(path: Path) -> Files:
    return {name: identity(name) for name in (str(path), f"{path}-wal", f"{path}-shm")}


class Hold:
    def __init__(self, path: Path, files: Files) -> None:
        self._path = str(path)
        self._logs = (f"{path}-wal", f"{path}-shm")
        self._files = files
        self.database = self._files[self._path]
        self._descriptors: list[int] = []
        self._users: set[object] = set()
        self._leader: object = None
        if HAS_LOCKS:
            try:
                for name, span in ((self._path, _DATABASE_IN_USE), (self._logs[1], _INDEX_IN_USE)):
                    self._descriptors.append(os.open(name, os.O_RDWR))
                    _lock(self._descriptors[-1], "F_RDLCK", span)
            except OSError as error:
                self._close()
                if error.errno != errno.EINVAL:  # A kernel or a sandbox that lacks these locks.
                    raise

    @staticmethod
    def require_free(path: Path) -> None:
        """Before connecting. SQLite would give a new connection the log's index that older ones have."""
        if (held := _holds.get(identity(path))) and not (held._path == str(path) and held.in_place()):
            raise StoreUnavailable(f"{path} is open in this process under another name, or with another log")

    @classmethod
    def take(cls, path: Path, files: Files, user: object) -> "Hold":
        """After connecting."""
        hold = _holds.get(files[str(path)]) or cls(path, files)
        hold._users.add(user)
        _holds[hold.database] = hold
        return hold

    def in_place(self) -> bool:
        """Whether the next process to open the store will get the files that we have."""
        for name, ours in self._files.items():
            if identity(name) != ours:
                return False
        return bool(self._users) and not self.overwritten()

    def overwritten(self) -> bool:
        """Whether the database has been emptied, or a backup has been copied into it."""
        return any(os.pread(file, 2, WAL_MODE_AT) != WAL_MODE for file in self._descriptors[:1])

    def remove_logs(self) -> None:
        """Beside another database, only our own: that one may have its log there by now."""
        same_database = identity(self._path) == self.database
        for name in self._logs:
            if same_database or identity(name) == self._files[name]:
                with suppress(FileNotFoundError):
                    os.unlink(name)

    def lead(self, user: object) -> bool:
        """Takes a lock on the database itself, which no deletion of the files beside it can undo."""
        if self._descriptors and self._leader is not user:
            if self._leader is not None:
                return False
            try:
                _lock(self._descriptors[0], "F_WRLCK", _LEADING)
            except BlockingIOError:
                return False
            self._leader = user
        return True

    @property
    def has_locks(self) -> bool:
        return bool(self._descriptors)

    def is_led_by(self, user: object) -> bool:
        return self._leader is user

    def resign(self, user: object) -> None:
        if self._leader is user:
            _lock(self._descriptors[0], "F_UNLCK", _LEADING)
            self._leader = None

    def loosen(self, user: object) -> None:
        """Before disconnecting, so that the last connection may fold the log into the database."""
        if self._users == {user}:
            for descriptor, span in zip(self._descriptors, (_DATABASE_IN_USE, _INDEX_IN_USE), strict=False):
                _lock(descriptor, "F_UNLCK", span)

    def release(self, user: object) -> None:
        """After disconnecting, because closing a descriptor drops SQLite's locks."""
        self.resign(user)
        self._users.discard(user)
        if not self._users:
            del _holds[self.database]
            for descriptor in self._descriptors:
                _lock(descriptor, "F_UNLCK", _EVERYTHING)  # A child that has just forked may share it.
            self._close()

    def _close(self) -> None:
        descriptors, self._descriptors = self._descriptors, []
        for descriptor in descriptors:
            os.close(descriptor)


def disown_all() -> None:
    """In a forked child, whose copies of the descriptors would keep the locks after its parent's death."""
    while _holds:
        _holds.popitem()[1]._close()


def _lock(descriptor: int, kind: str, span: tuple[int, int]) -> None:
    if sys.platform == "linux":
        import fcntl

        request = struct.pack("hhqqi0q", getattr(fcntl, kind), os.SEEK_SET, *span, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
