"""The tables and transactions of a SQLite store. Each method blocks, and leaves no transaction open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import apsw

from ...workflow.errors import StoreError
from ..blobs.table import create_chunks
from ..corruption import damaged
from ..migrations import current_format, migrations_from
from ..schema import COUNTS, TABLES, ColumnType, Table
from ..sql import counting
from ..sql.indexes import GROUPINGS, create_lookups
from ..sql.statements import create_table
from ..store import Batch, Checkpoint, Put, StoreUnavailable, is_repeat
from . import rows as sqlite_rows

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"Call")

# INT, because a key of type INTEGER would become the rowid: it would have no index, and would accept a null.
_TYPES: dict[ColumnType, str] = {"text": "TEXT", "integer": "INT", "real": "REAL", "json": "TEXT"}

# The newest row says which batch was stored last, so an ordinary commit touches no other table. A full
# checkpoint and the start of an epoch each leave a row with no entry.
_JOURNAL = (
    "CREATE TABLE journal"
    " (position INTEGER PRIMARY KEY, epoch INTEGER NOT NULL, number INTEGER NOT NULL, entry BLOB)"
)
_LAST = "SELECT epoch, number FROM journal ORDER BY position DESC LIMIT 1"
_MARK = "INSERT INTO journal (epoch, number, entry) VALUES (?, ?, ?)"
# Unless the batch is the next one, its number comes out null and the row is refused.
_APPEND = (
    "INSERT INTO journal (epoch, number, entry)"
    f" VALUES (?1, (SELECT ?2 FROM ({_LAST}) WHERE epoch = ?1 AND number = ?2 - 1), ?3)"
)
_LAST_ROWIDS = ", ".join(f"({counting.last_rowid(table)})" for table in counting.ADDED_IN_BULK)
_PUT_AHEAD = f"INSERT INTO ahead VALUES (?, ?{', ?' * len(TABLES)}, {_LAST_ROWIDS})"

_TRANSIENT_FAULTS = (
    apsw.FullError,
    apsw.IOError,
    apsw.BusyError,
    apsw.LockedError,
    apsw.NoMemError,
    apsw.CantOpenError,
    apsw.ProtocolError,
    apsw.ReadOnlyError,
)


def layout() -> list[str]:
    # Tables keep their rowid. Without it the keys are compared inside whole rows, which may be megabytes.
    statements = [_JOURNAL, *(create_table(table, _TYPES) for table in (*TABLES.values(), COUNTS))]
    statements += [create_chunks("TEXT", "BLOB"), *create_lookups(), *counting.triggers()]
    for table, grouping in GROUPINGS.items():
        name, by = table.name, ", ".join(grouping.by)
        statements.append(f"CREATE INDEX {name}_grouped ON {name} ({by}, id, {', '.join(grouping.carried)})")
    return statements


def _ahead_view() -> str:
    """Lets one statement put rows in several tables, so the thread does not wait for the GIL between them."""
    puts = "".join(f"{sqlite_rows.put_statement(table, f'new.{name}')};" for name, table in TABLES.items())
    lasts = {f"last_of_{table.name}": table for table in counting.ADDED_IN_BULK}
    puts += "".join(f"{counting.add_after(table, f'new.{name}')};" for name, table in lasts.items())
    columns = ["epoch", "number", *TABLES, *lasts]
    return (
        f"CREATE TEMP VIEW IF NOT EXISTS ahead ({', '.join(columns)})"
        f" AS SELECT {', '.join('0' * len(columns))};"
        "CREATE TEMP TRIGGER put_ahead INSTEAD OF INSERT ON ahead BEGIN"
        f" SELECT RAISE(ABORT, 'not the last batch') WHERE (new.epoch, new.number) != ({_LAST}); {puts} END"
    )


def explain(error: apsw.Error | OSError, name: str) -> StoreError:
    if isinstance(error, apsw.CorruptError | apsw.NotADBError):
        return StoreError(f"{name} is truncated or corrupt ({error}): restore it from a backup")
    if isinstance(error, apsw.SQLError) and "malformed JSON" in str(error):
        return damaged(f"a row of {name} is not valid JSON")
    if isinstance(error, (*_TRANSIENT_FAULTS, OSError)):
        return StoreUnavailable(f"{name} cannot be used now: {error}")
    return StoreError(f"{name}: {error}")


class Database:
    def __init__(self, connection: apsw.Connection, name: str) -> None:
        self.connection = connection
        self.name = name
        self._cursor = connection.cursor()
        self._written_ahead: list[bytes] = []
        """The puts of the next checkpoint that the tables already have. See `Batch.ahead`."""
        self._ahead_failed = False
        self._has_ahead_view = False

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function, turning SQLite's and the system's errors into ours."""
        try:
            return function(*arguments)
        except (apsw.Error, OSError) as error:
            raise explain(error, self.name) from error

    @contextmanager
    def transaction(self, begin: str = "BEGIN IMMEDIATE") -> Iterator[None]:
        try:
            self._cursor.execute(begin)
            yield
            self._cursor.execute("COMMIT")
        except BaseException:
            if self.connection.in_transaction:
                self._cursor.execute("ROLLBACK")
            raise

    def format(self) -> int:
        found: int = self.connection.execute("PRAGMA user_version").get
        return found

    def create_if_empty(self) -> None:
        with self.transaction():
            if self.connection.execute("SELECT count(*) FROM sqlite_schema").get:
                return
            self._cursor.execute(";".join(layout()))
            self._cursor.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self._cursor.execute(f"PRAGMA user_version = {current_format()}")
            self.mark(0)

    def mark(self, epoch: int, entry: bytes | None = None) -> None:
        """Adds a row to the journal that comes before the first batch of an epoch."""
        self._cursor.execute(_MARK, (epoch, 0, entry))

    def last_batch(self) -> tuple[int, int]:
        last: tuple[int, int] | None = self.connection.execute(_LAST).get
        if last is None:
            raise StoreError(f"{self.name} is corrupt: its journal has lost its place")
        return last

    def begin_epoch(self) -> int:
        with self.transaction():
            if migrations := migrations_from(self.format(), self.name):
                for migration in migrations:
                    for statement in migration.sqlite:
                        self._cursor.execute(statement).fetchall()
                self._cursor.execute(f"PRAGMA user_version = {current_format()}")
            epoch = self.last_batch()[0] + 1
            self.mark(epoch)
        return epoch

    def commit(self, batch: Batch) -> None:
        if isinstance(batch.content, Checkpoint):
            self._checkpoint(batch, batch.content)
            return
        try:
            self._cursor.execute(_APPEND, (batch.epoch, batch.number, batch.content))
        except apsw.ConstraintError:
            if not is_repeat(batch, *self.last_batch()):
                raise

    def _checkpoint(self, batch: Batch, checkpoint: Checkpoint) -> None:
        with self.transaction():
            if is_repeat(batch, *self.last_batch()):
                return
            if checkpoint.entry is None:
                self._cursor.execute("DELETE FROM journal")  # First, so that the rows can reuse its pages.
            self._cursor.execute(_MARK, (batch.epoch, batch.number, checkpoint.entry))
            puts = self._unwritten(checkpoint.puts)
            self._written_ahead, self._ahead_failed = [], False  # So a repeat of this puts everything.
            for table, rows in puts:
                sqlite_rows.put(self.connection, table, rows)
            if checkpoint.deletions:
                self._cursor.execute(counting.BEFORE_DELETIONS)
            for query in checkpoint.deletions:
                sqlite_rows.delete(self.connection, query)

    def _unwritten(self, puts: Sequence[Put]) -> Sequence[Put]:
        done = len(self._written_ahead)
        # Compared by identity: the puts of another leader or checkpoint are other objects.
        if done and (done > len(puts) or puts[done - 1][1] is not self._written_ahead[-1]):
            self._written_ahead, done = [], 0
        return puts[done:]

    def work_ahead(self, batch: Batch) -> None:
        """After a failure the rest is left to the checkpoint, which reports the cause."""
        group: dict[Table, bytes] = {}
        try:
            for table, rows in () if self._ahead_failed else self._unwritten(batch.ahead):
                if table in group:  # One statement takes one put for each table.
                    self._put_ahead(batch, group)
                    group = {}
                group[table] = rows
            if group:
                self._put_ahead(batch, group)
        except apsw.Error:
            self._ahead_failed = True

    def _put_ahead(self, batch: Batch, group: dict[Table, bytes]) -> None:
        if not self._has_ahead_view:
            self._cursor.execute(_ahead_view())
            self._has_ahead_view = True
        self._cursor.execute(_PUT_AHEAD, (batch.epoch, batch.number, *map(group.get, TABLES.values())))
        self._written_ahead += group.values()

    def miscounts(self) -> list[str]:
        return [counting.miscount(name) for (name,) in self.connection.execute(counting.miscounted())]

    def entries(self) -> Iterator[bytes]:
        last = None
        rows = self.connection.execute("SELECT epoch, number, entry FROM journal ORDER BY position")
        for epoch, number, entry in rows:
            # Only the first row can be a full checkpoint's, and number 0 starts an epoch.
            follows = number == 0 or (last == (epoch, number - 1) and entry is not None)
            if not (entry is None if last is None else follows):
                raise damaged(f"the journal of {self.name} has lost an entry at or before batch {number}")
            last = (epoch, number)
            if entry is not None:
                yield entry

    def read_journal(self) -> list[bytes]:
        return list(self.entries())
