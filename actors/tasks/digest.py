"""Digests of values and of bytecode that are the same in every process: no addresses, paths or hash order."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import secrets
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from types import CodeType, FunctionType, MappingProxyType, MethodType, NoneType, SimpleNamespace
from typing import Any

_PLAIN = {NoneType, bool, float, complex, str, bytes, range, Decimal, Fraction, date, time, timedelta}
_PARTS: dict[type, tuple[str, ...]] = {
    re.Pattern: ("pattern", "flags"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    SimpleNamespace: ("__dict__",),
}
_DEEPEST = 40
_MOST_PARTS = 2_000_000
# The compiler adds these to mark lines and to widen arguments, so they change with formatting.
_PADDING = frozenset({"NOP", "EXTENDED_ARG"})
_CLASS_LABELS = frozenset({"__firstlineno__", "__qualname__"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def sha(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


class Digest:
    """Of one value, visiting each object in it once. `text` is empty for a library's object.

    A global may be a lazy proxy or a live connection, so none of its code is run. With `reprs`, which is for
    a task's defaults, a library's object is known by its repr.
    """

    def __init__(self, value: Any, is_own: Callable[[Any], bool], *, reprs: bool = False) -> None:
        self.value = value
        self.code: dict[int, Any] = {}
        """By id, the project's functions and classes in the value."""
        self.size = 0
        self._is_own = is_own
        self._reprs = reprs
        self._seen: dict[int, tuple[Any, str]] = {}
        self._too_deep: list[Any] = []
        self.text = self._describe(value, 0)
        for each in self._too_deep:  # The list grows meanwhile.
            self.text = sha(self.text + self._describe_parts(each, 0))
        if self.size > _MOST_PARTS:
            # What was not read may have been edited, so no other process may share this digest.
            self.text = secrets.token_hex()
        self._seen.clear()

    def _describe(self, value: Any, depth: int) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) is int:
            return hex(value)  # `repr` refuses a very long integer.
        if id(value) not in self._seen:
            # An object that leads back to itself is known by this number there.
            self._seen[id(value)] = value, f"#{len(self._seen)}"
            if depth == _DEEPEST:
                self._too_deep.append(value)
            else:
                text = self._describe_parts(value, depth + 1)
                self._seen[id(value)] = value, text if len(text) < 100 else sha(text)
        return self._seen[id(value)][1]

    def _describe_parts(self, value: Any, depth: int) -> str:
        kind = type(value)
        if issubclass(kind, type):
            self._note(value)
            return str(value.__name__)
        if kind is CodeType:
            return digest_of_code(value)
        parts = self._parts(value)
        if parts is None:
            has_repr = self._reprs and inspect.getattr_static(kind, "__repr__") is not object.__repr__
            return _ADDRESS.sub("", repr(value)) if has_repr and not inspect.ismodule(value) else ""
        self.size += len(parts)
        if self.size > _MOST_PARTS:
            return ""
        texts = [self._describe(part, depth) for part in tuple(parts)]
        return f"{kind.__name__}({','.join(sorted(texts) if issubclass(kind, set | frozenset) else texts)})"

    def _parts(self, value: Any) -> Collection[Any] | None:
        kind = type(value)
        is_own = kind is not tuple and self._note(kind)  # Large tables are mostly tuples.
        if issubclass(kind, (list, tuple, set, frozenset, deque)):
            return value  # type: ignore[no-any-return]
        if issubclass(kind, (dict, MappingProxyType)):
            return [*value.keys(), *value.values()]
        if kind is FunctionType:
            code = value.__code__ if self._note(value) else None
            # `functools.singledispatch` keeps its implementations in `registry`.
            return value.__name__, code, vars(value).get("__wrapped__"), vars(value).get("registry")
        if issubclass(kind, Enum):
            return value.name, value.value
        if kind in _PARTS:
            return [getattr(value, name) for name in _PARTS[kind]]
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return (wrapped,)
        if is_own or (self._reprs and dataclasses.is_dataclass(kind)):
            with suppress(Exception):
                return (object.__getstate__(value),)  # Its `__dict__` and its slots.
        return None

    def _note(self, function_or_class: Any) -> bool:
        if is_own := self._is_own(function_or_class):
            self.code[id(function_or_class)] = function_or_class
        return is_own


@functools.lru_cache(maxsize=8192)
def digest_of_code(code: CodeType) -> str:
    """Of what the code does, whatever its comments, formatting and file."""
    kind = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR)
    lines = [f"{inspect.getargs(code)} {code.co_posonlyargcount} {code.co_kwonlyargcount} {kind}"]
    bytecode = dis.Bytecode(code)
    steps = [each for each in bytecode if each.opname not in _PADDING]
    position = functools.partial(bisect_left, [each.offset for each in steps])
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        if following.opname == "STORE_NAME" and following.argval in _CLASS_LABELS:
            continue
        if step.opcode in _JUMPS:
            lines.append(f"{step.opname} {position(step.argval)}")
        elif step.opcode in dis.hasconst and step.arg is not None:
            lines.append(
                f"{step.opname} {Digest(code.co_consts[step.arg], lambda _: False, reprs=True).text}"
            )
        else:
            lines.append(f"{step.opname} {step.argrepr or step.arg}")
    for entry in getattr(bytecode, "exception_entries", ()):
        if position(entry.start) != position(entry.end):
            lines.append(f"except {position(entry.start)} {position(entry.end)} {position(entry.target)}")
    return sha("\n".join(lines))
