"""Elects the leader of a SQLite file with a lock beside it, and tells followers who won."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import filelock
import orjson

from ...workflow.errors import StoreError
from ..store import Leadership
from .file_locks import Identity, identity


class FileElection:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._notice = Path(f"{store}-leader")
        self._announced: Leadership | None = None
        self._locked_file: Identity | None = None
        self._published: dict[Path, Identity | None] = {}
        """The files by which followers find this leader."""
        self._lock = filelock.FileLock(
            f"{store}-lock", mode=self._writers_only(), thread_local=False, fallback_to_soft=False
        )

    def _writers_only(self) -> int:
        """The secret lets its reader change the store, so only those who could anyway may read it."""
        may_write = self._store.stat().st_mode & 0o222
        return may_write | may_write << 1

    @property
    def won(self) -> bool:
        return self._lock.is_locked

    def win(self) -> bool:
        if not self._lock.is_locked:
            try:
                self._lock.acquire(timeout=0)
            except filelock.Timeout:
                return False
            self._locked_file = identity(self._lock.lock_file)
            self._give_to_owner(self._lock.lock_file)
        return True

    def keeps_rivals_out(self) -> bool:
        """Whether we hold the lock, and its file has not been deleted or replaced."""
        return self.won and identity(self._lock.lock_file) == self._locked_file

    def lost_file(self) -> str | None:
        """A file of ours that was deleted or replaced. Only a new election makes it again."""
        if not self.keeps_rivals_out():
            return self._lock.lock_file
        return next((str(path) for path, ours in self._published.items() if identity(path) != ours), None)

    def announce(self, leadership: Leadership) -> None:
        descriptor, draft = tempfile.mkstemp(prefix=f"{self._notice.name}.", dir=self._notice.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(orjson.dumps(leadership))
            mode = self._writers_only()
            os.chmod(draft, mode if self._give_to_owner(draft) else mode & 0o600)
            os.replace(draft, self._notice)
            self._announced = leadership
        except BaseException:
            os.unlink(draft)
            raise
        sockets = Path(f"{self._store}-peers").glob("*.sock") if leadership.address else ()
        self._published = {path: identity(path) for path in (self._notice, *sockets)}

    def peers_folder(self) -> Path:
        """For the leader's socket and each process's lock. Only the store's writers can enter it."""
        folder = Path(f"{self._store}-peers")
        with suppress(FileExistsError):
            folder.mkdir(0o700)
            mode = self._writers_only()
            mode |= mode >> 2 & 0o111
            folder.chmod(mode if self._give_to_owner(str(folder)) else mode & 0o700)
        return folder

    def _give_to_owner(self, path: str) -> bool:
        """Whether the file now has the store's group. Files made by root must stay usable by its owner."""
        if not hasattr(os, "chown"):
            return False
        status = self._store.stat()
        try:
            os.chown(path, status.st_uid if os.geteuid() == 0 else -1, status.st_gid, follow_symlinks=False)
        except PermissionError:
            return False
        return True

    def winner(self) -> Leadership | None:
        try:
            return Leadership(**orjson.loads(self._notice.read_bytes()))
        except (FileNotFoundError, orjson.JSONDecodeError):
            return None  # The notice is not flushed, so a power cut can empty it.
        except PermissionError as error:
            raise StoreError(f"no permission to read {self._notice}, which names the leader") from error

    def resign(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError, StoreError):
                if self.winner() == self._announced:  # Otherwise it is a successor's.
                    self._notice.unlink()
            self._lock.release(force=True)
