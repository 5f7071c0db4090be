"""The tables and indexes of a SQLite store."""

from dataclasses import dataclass

from . import schema
from .schema import TABLES, ColumnType, Table
from .sql import create_lookup, create_table

_TYPES: dict[ColumnType, str] = {"text": "TEXT", "integer": "INTEGER", "real": "REAL", "json": "TEXT"}

# The newest row says which batch was stored last, so an ordinary commit touches no other table. A checkpoint
# and the start of an epoch each leave a row with no entry.
_JOURNAL = (
    "CREATE TABLE journal"
    " (position INTEGER PRIMARY KEY, epoch INTEGER NOT NULL, number INTEGER NOT NULL, entry BLOB)"
)


@dataclass(frozen=True, slots=True)
class Grouping:
    """One index that serves every combination of filters on a few columns that have few values.

    It orders rows by those columns and then by id. A list merges the groups that pass its filters.
    """

    by: tuple[str, ...]
    carried: tuple[str, ...]
    """Copied into the index, so that filtering on them does not read the table."""


GROUPINGS: dict[Table, Grouping] = {
    schema.JOBS: Grouping(("state", "tenant", "queue", "task"), ("created_at",)),
    schema.RUNS: Grouping(("state", "tenant", "status", "name"), ("created_at", "parent_id")),
    schema.DEAD_LETTERS: Grouping(("tenant", "queue", "task"), ("created_at", "replayed_at")),
}

LOOKUPS: dict[Table, tuple[str, ...]] = {
    schema.JOBS: ("idempotency_key", "run_id", "ended_at"),
    schema.RUNS: ("idempotency_key", "parent_id", "root_id", "definition", "ended_at"),
    schema.DEAD_LETTERS: ("job_id", "created_at"),
    schema.RECEIPTS: ("subject", "expires_at"),
    schema.CACHE: ("expires_at", "task"),
    schema.RATE_STARTS: ("expires_at",),
}
"""Columns with an index of their own, the most selective first."""


def layout() -> list[str]:
    statements = [_JOURNAL, *(create_table(table, _TYPES) for table in TABLES.values())]
    for table, grouping in GROUPINGS.items():
        columns = ", ".join((*grouping.by, "id", *grouping.carried))
        statements.append(f"CREATE INDEX {table.name}_grouped ON {table.name} ({columns})")
    for table, lookups in LOOKUPS.items():
        statements += (create_lookup(table, column) for column in lookups)
    return statements
