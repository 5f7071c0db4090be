"""A store's connections to its file, and what they do when files are taken from under them.

Every method blocks, and belongs to the store's writing thread.
"""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

import apsw

from ...workflow.errors import StoreError
from . import file, log_locks
from .database import Database
from .election import FileElection
from .file_locks import Hold, Identity, changing, files_of, identity

log = logging.getLogger("callboard.store")


class Connections:
    writer: Database
    reader: Database
    finder: Database
    """A second reader, for look-ups."""

    def __init__(
        self, path: Path, reading: Sequence[AbstractContextManager[object]], *, create: bool
    ) -> None:
        """Each lock in `reading` is held by whoever is using one of the readers."""
        self._path = path
        self._reading = reading
        self.hold: Hold | None = None
        """None while there are no connections."""
        self._database: Identity | None = None
        self._overwritten = False
        self._connect(create)
        try:
            self.election = FileElection(path)
        except BaseException:
            self._disconnect(tidy=False)
            raise

    def _connect(self, create: bool) -> None:
        with changing:
            log_locks.install()
            while self.hold is None:
                Hold.require_free(self._path)
                files = files_of(self._path)
                opened = [file.open_writer(self._path, create=create)]
                try:
                    for _ in self._reading:
                        opened.append(file.open_reader(self._path))
                    # SQLite does not say which files it opened, so they must be the same before and after.
                    if files == files_of(self._path):
                        self.hold = opened[0].run(Hold.take, self._path, files, self)
                        self.writer, self.reader, self.finder = opened
                finally:
                    if self.hold is None:
                        for database in opened:
                            file.abandon(database)
        self._database = self.hold.database

    def _disconnect(self, *, tidy: bool) -> None:
        hold, self.hold = self.hold, None
        if hold is not None:
            with changing:
                hold.loosen(self)
                try:
                    # The writer goes last, because the last connection folds the log into the file.
                    for database in (self.finder, self.reader, self.writer):
                        database.connection.close(force=True) if tidy else file.abandon(database)
                finally:
                    hold.release(self)

    def win(self) -> bool:
        self._rescue()
        self._require_database()
        # Only a winner connects again: until then the leader may be in the middle of a rescue.
        if self.election.win() and self.mend().lead(self):
            # A rescue changes the file in a way that SQLite's cache does not notice.
            self.writer.connection.release_memory()
            return True
        self.election.resign()
        return False

    def resign(self) -> None:
        self._rescue()  # Only the leader may, and no successor should start without what the log holds.
        self.election.resign()
        if self.hold is not None:
            self.hold.resign(self)

    def mend(self) -> Hold:
        """Sees to it that the connections are to the files that the next process will open."""
        self._rescue()
        if self.hold is None:
            self._require_database()
            self._connect(create=False)
            assert self.hold is not None
            if self.election.won and not self.hold.lead(self):
                self.election.resign()
        return self.hold

    def _rescue(self) -> None:
        """Lets go of files that have lost their names. The leader first folds the log into the database."""
        hold = self.hold
        if hold is None or hold.in_place():
            return
        self._overwritten = hold.overwritten()
        with ExitStack() as held:
            for lock in self._reading:
                held.enter_context(lock)
            # Anyone else's view of the log may be out of date, and would undo a successor's commits.
            if hold.is_led_by(self) if hold.has_locks else self.election.keeps_rivals_out():
                if not self._overwritten:
                    self.writer.connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
                hold.remove_logs()
                if not self._is_gone():
                    log.warning("The log of %s was deleted or replaced. Nothing in it was lost", self._path)
            self._disconnect(tidy=False)

    def _is_gone(self) -> bool:
        return self._overwritten or identity(self._path) != self._database

    def _require_database(self) -> None:
        if self._is_gone():
            raise StoreError(
                f"{self._path} was deleted, moved or replaced while it was open: start the engine again"
            )

    def close(self) -> None:
        tidy = False
        with suppress(apsw.Error, OSError):
            self._rescue()
            tidy = True
        try:
            self._disconnect(tidy=tidy)
        finally:
            self.election.resign()

    def disown(self) -> None:
        """In a forked child. SQLite would take the inherited connections' locks to be the child's own."""
        self.hold = None
        with log_locks.suspended():
            for database in (self.finder, self.reader, self.writer):
                file.abandon(database)
