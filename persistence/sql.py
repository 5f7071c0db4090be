"""The SQL that both databases share. Names come from the schema, and every value is a parameter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .schema import TABLES, ColumnType, Table
from .store import Query, Test

_COMPARISONS = frozenset({"=", "!=", "<", "<=", ">", ">="})


def column_of(table: Table, name: str) -> str:
    if name not in table.columns:
        raise ValueError(f"{table.name} has no column {name!r}")
    return name


def create_table(table: Table, types: dict[ColumnType, str]) -> str:
    others = (f"{name} {types[kind]}" for name, kind in table.columns.items() if name != "id")
    return f"CREATE TABLE {table.name} (id {types[table.key_type]} NOT NULL PRIMARY KEY, {', '.join(others)})"


def create_lookup(table: Table, column: str, *rest: str) -> str:
    """An index that costs nothing for the rows in which the column is null."""
    return (
        f"CREATE INDEX {table.name}_by_{column} ON {table.name} ({', '.join((column, *rest))})"
        f" WHERE {column} IS NOT NULL"
    )


def on_conflict(table: Table) -> str:
    changes = ", ".join(f"{name} = excluded.{name}" for name in table.changing)
    return f"ON CONFLICT (id) DO UPDATE SET {changes}" if changes else "ON CONFLICT (id) DO NOTHING"


class Statement(ABC):
    """Writes the parts of one statement about a query's table, known as `t`, and gathers its parameters."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.table = query.table
        self.parameters: list[Any] = []

    @abstractmethod
    def bind(self, value: Any) -> str: ...

    @abstractmethod
    def among(self, column: str, values: Sequence[Any]) -> str: ...

    @abstractmethod
    def prefixed(self, column: str, prefixes: Sequence[str]) -> str: ...

    def where(self, tests: Sequence[Test]) -> str:
        return " AND ".join(self._condition(*test) for test in tests) or "true"

    def _condition(self, column: str, operator: str, operand: Any) -> str:
        column_of(self.table, column)
        if operator in _COMPARISONS:
            return f"t.{column} {operator} {self.bind(operand)}"
        match operator:
            case "null" | "not null":
                return f"t.{column} IS {operator.upper()}"
            case "in":
                return self.among(column, list(operand))
            case "prefix in":
                return self.prefixed(column, list(operand))
            case "missing from":
                return " AND ".join(self._missing(column, *place) for place in operand) or "true"
        raise ValueError(f"there is no operator {operator!r}")

    def _missing(self, column: str, other: Table | str, other_column: str) -> str:
        table = TABLES[other] if isinstance(other, str) else other
        found = f"other.{column_of(table, other_column)} = t.{column}"
        return f"NOT EXISTS (SELECT 1 FROM {table.name} other WHERE {found})"

    @property
    def selected(self) -> list[str]:
        names = self.table.columns if self.query.columns is None else self.query.columns
        return [column_of(self.table, name) for name in names]

    @property
    def order(self) -> str:
        return "ORDER BY t.id DESC" if self.query.descending else "ORDER BY t.id"

    @property
    def is_paged(self) -> bool:
        return self.query.limit is not None or self.query.offset > 0

    def page(self) -> str:
        limit = 2**62 if self.query.limit is None else self.query.limit
        return f"{self.order} LIMIT {self.bind(limit)} OFFSET {self.bind(self.query.offset)}"

    def totals(self, source: str, by: Sequence[str], total: str | None) -> str:
        keys = ", ".join(f"t.{column_of(self.table, name)}" for name in by)
        sums = f", coalesce(sum(t.{column_of(self.table, total)}), 0)" if total else ""
        if not by:
            return f"SELECT count(*){sums} FROM {source}"
        return f"SELECT {keys}, count(*){sums} FROM {source} GROUP BY {keys}"
