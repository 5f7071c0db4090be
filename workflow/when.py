"""A typed way to write a step's `when`: `at("fraud.score").lt(0.5) & at("country").is_in(["NL", "BE"])`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from .predicate import Op


@dataclass(frozen=True, slots=True)
class When:
    """A test of the context. Combine tests with `&`, `|` and `~`."""

    tree: Mapping[str, Any]

    def __and__(self, other: "When") -> "When":
        return self._join("all", other)

    def __or__(self, other: "When") -> "When":
        return self._join("any", other)

    def __invert__(self) -> "When":
        return When({"not": self.tree})

    def __bool__(self) -> NoReturn:
        # `a and b` would quietly mean `b`.
        raise TypeError("combine tests with &, | and ~, not with `and`, `or` and `not`")

    def _join(self, form: str, other: "When") -> "When":
        return When({form: [*self.tree.get(form, [self.tree]), *other.tree.get(form, [other.tree])]})


@dataclass(frozen=True, slots=True)
class Place:
    """A place in the context, from `at`."""

    path: str | tuple[str | int, ...]

    def _test(self, op: Op, value: object) -> When:
        return When({"path": self.path, "op": op, "value": value})

    def exists(self) -> When:
        """Present and not null."""
        return When({"path": self.path, "op": "exists"})

    def eq(self, value: object) -> When:
        return self._test("eq", value)

    def ne(self, value: object) -> When:
        return self._test("ne", value)

    def gt(self, value: object) -> When:
        return self._test("gt", value)

    def gte(self, value: object) -> When:
        return self._test("gte", value)

    def lt(self, value: object) -> When:
        return self._test("lt", value)

    def lte(self, value: object) -> When:
        return self._test("lte", value)

    def contains(self, value: object) -> When:
        """An array's member, a string's substring or an object's key."""
        return self._test("contains", value)

    def is_in(self, values: Iterable[object]) -> When:
        return self._test("in", values if isinstance(values, str) else list(values))


def at(path: str, *more: str | int) -> Place:
    """`at("a.b")` splits on dots; `at("a", "b")` takes each segment as it is."""
    return Place((path, *more) if more else path)
