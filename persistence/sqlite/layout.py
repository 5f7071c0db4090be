"""The tables and indexes of a SQLite store."""

from ..schema import TABLES, ColumnType
from ..sql.indexes import GROUPINGS, create_lookups
from ..sql.statements import create_table

# INT, because a key of type INTEGER would become the rowid: it would have no index, and would accept a null.
_TYPES: dict[ColumnType, str] = {"text": "TEXT", "integer": "INT", "real": "REAL", "json": "TEXT"}

# The newest row says which batch was stored last, so an ordinary commit touches no other table. A full
# checkpoint and the start of an epoch each leave a row with no entry.
_JOURNAL = (
    "CREATE TABLE journal"
    " (position INTEGER PRIMARY KEY, epoch INTEGER NOT NULL, number INTEGER NOT NULL, entry BLOB)"
)


def layout() -> list[str]:
    # Tables keep their rowid. Without it the keys are compared inside whole rows, which may be megabytes.
    statements = [_JOURNAL, *(create_table(table, _TYPES) for table in TABLES.values()), *create_lookups()]
    for table, grouping in GROUPINGS.items():
        name, by = table.name, ", ".join(grouping.by)
        statements.append(f"CREATE INDEX {name}_grouped ON {name} ({by}, id, {', '.join(grouping.carried)})")
        if summed := grouping.summed:
            statements.append(f"CREATE INDEX {name}_summed ON {name} ({by}, {summed}) WHERE {summed} != 0")
    return statements
