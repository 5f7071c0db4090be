"""Reads and writes the rows of a SQLite store.

Rows cross as one JSON text in each direction. SQLite takes it apart or builds it without the GIL, which a
thread would otherwise have to win back from the busy event loop once for every row.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import apsw
import orjson

from .schema import Row, Table
from .sql import Statement, on_conflict
from .store import Query


class _Statement(Statement):
    def bind(self, value: Any) -> str:
        self.parameters.append(value)
        return f"?{len(self.parameters)}"

    def _each(self, values: Sequence[Any]) -> str:
        return f"json_each(CAST({self.bind(orjson.dumps(values))} AS TEXT))"

    def among(self, column: str, values: Sequence[Any]) -> str:
        return f"t.{column} IN (SELECT value FROM {self._each(values)})"

    def prefixed(self, column: str, prefixes: Sequence[str]) -> str:
        # No UTF-8 text holds the byte FF, so it sorts after everything that starts with the prefix.
        return (
            f"t.rowid IN (SELECT p.rowid FROM {self._each(prefixes)} prefix CROSS JOIN {self.table.name} p"
            f" WHERE p.{column} >= prefix.value AND p.{column} < prefix.value || x'ff')"
        )

    def source(self) -> str:
        return f"{self.table.name} t WHERE {self.where(self.query.where)}"

    def row_as_json(self) -> str:
        kinds = self.table.columns
        cells = (f"json(t.{name})" if kinds[name] == "json" else f"t.{name}" for name in self.selected)
        return f"json_array({', '.join(cells)})"


@cache
def _put_statement(table: Table) -> str:
    cells = (
        f"nullif(value -> {index}, 'null')" if kind == "json" else f"value ->> {index}"
        for index, kind in enumerate(table.columns.values())
    )
    return (
        f"INSERT INTO {table.name} ({', '.join(table.columns)}) SELECT {', '.join(cells)}"
        f" FROM jsonb_each(CAST(? AS TEXT)) WHERE true {on_conflict(table)}"
    )


def put(connection: apsw.Connection, table: Table, rows: bytes) -> None:
    connection.execute(_put_statement(table), (rows,))


def delete(connection: apsw.Connection, query: Query) -> None:
    s = _Statement(query)
    chosen = f"SELECT t.rowid FROM {s.source()} {s.page()}"
    connection.execute(f"DELETE FROM {query.table.name} WHERE rowid IN ({chosen})", s.parameters)


def select(connection: apsw.Connection, query: Query) -> list[Row]:
    s = _Statement(query)
    each = f"SELECT {s.row_as_json()} AS line FROM {s.source()} {s.page()}"
    joined = connection.execute(f"SELECT '[' || group_concat(line) || ']' FROM ({each})", s.parameters).get
    rows: list[Row] = orjson.loads(joined or "[]")
    return rows


def count(connection: apsw.Connection, query: Query, by: Sequence[str], total: str | None) -> list[Row]:
    s = _Statement(query)
    return [list(row) for row in connection.execute(s.totals(s.source(), by, total), s.parameters)]
