"""A typed way to write a step's `when`: `at("fraud.score").lt(0.5) & at("country").is_in(["NL", "BE"])`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final, NoReturn

from ..errors import InvalidInput
from ..messages import show
from .predicate import Op

# These are stored as text, in which "10" is less than "9", "1.0" is not "1.00" and time zones are ignored.
_COMPARED_AS: Final = {
    Decimal: "whole cents",
    datetime: "its timestamp()",
    time: "seconds since midnight",
    timedelta: "its total_seconds()",
}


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
        if not isinstance(other, When):
            raise TypeError(f"a test combines only with another, such as at(...).eq(1), not {show(other)}")
        return When({form: [*self.tree.get(form, [self.tree]), *other.tree.get(form, [other.tree])]})


@dataclass(frozen=True, slots=True, eq=False)
class Place:
    """A place in the context, from `at`."""

    path: str | tuple[str | int, ...]

    def _test(self, op: Op, value: object) -> When:
        return When({"path": self.path, "op": op, "value": value})

    def _refuse_operator(self, other: object) -> NoReturn:
        raise TypeError("compare a place with .eq(), .ne(), .gt(), .gte(), .lt() or .lte(), not an operator")

    __eq__ = __ne__ = __gt__ = __ge__ = __lt__ = __le__ = _refuse_operator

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


def check_comparable(tree: object, what: str) -> None:
    """Raises InvalidInput if a test holds a value whose JSON form does not compare as the value does."""
    for kind, instead in _COMPARED_AS.items():
        if isinstance(tree, kind):
            raise InvalidInput(
                f"{what} cannot compare with a {kind.__name__}, which is stored as text and would be "
                f"compared letter by letter: put a number in the context, such as {instead}, and test that"
            )
    if isinstance(tree, Mapping | list | tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            check_comparable(part, what)
