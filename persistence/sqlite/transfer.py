"""Copies, backs up and checks a SQLite store. Each function blocks, and runs in one of its threads."""

from collections.abc import Generator
from pathlib import Path

from ..migrations import require_current
from ..schema import TABLES
from ..sql.statements import missing_objects
from ..transfer import Part, PartWriter, not_empty
from . import rows as sqlite_rows
from .database import Database, layout


def export(database: Database) -> Generator[Part, None, None]:
    with database.transaction("BEGIN"):
        require_current(database.format(), database.name)
        yield database.last_batch()[0]
        for table in TABLES.values():
            writer = PartWriter(table)
            for (line,) in sqlite_rows.every_line(database.connection, table):
                if writer.add(line):
                    yield writer.take()
            yield writer.take()
        yield from database.entries()


def fill(database: Database) -> Generator[None, Part | None, None]:
    """Stores the parts that it is sent, and commits when it is sent None."""
    connection = database.connection
    with database.transaction():
        filled = ["journal WHERE entry IS NOT NULL", *TABLES]
        if any(connection.execute(f"SELECT EXISTS (SELECT 1 FROM {source})").get for source in filled):
            raise not_empty(database.name)
        epoch, _ = database.last_batch()
        while (part := (yield)) is not None:
            match part:
                case int(number):
                    epoch = max(epoch, number)
                    database.mark(epoch)
                case (table, rows):
                    sqlite_rows.put(connection, table, rows)
                case bytes(entry):
                    database.mark(epoch, entry)
    yield


def snapshot(database: Database, target: Path) -> None:
    """Writes a compact copy, in whatever format the store is in, over an empty file."""
    database.connection.execute("VACUUM INTO ?", (str(target),))


def damage(database: Database) -> list[str]:
    connection = database.connection
    if faults := [fault for (fault,) in connection.execute("PRAGMA integrity_check(20)") if fault != "ok"]:
        return [f"{database.name} is corrupt: {' '.join(fault.split())}" for fault in faults]
    require_current(database.format(), database.name)
    return missing_objects(
        layout(), {name for (name,) in connection.execute("SELECT name FROM sqlite_schema")}
    )
