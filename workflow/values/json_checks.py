"""Looks at JSON text for what orjson would read inexactly, and for its depth.

The first checks use only fast bytes methods. Only text that fails one is read token by token.
"""

import re
from decimal import Decimal
from itertools import accumulate
from typing import Final

import orjson

from ..messages import show
from ..size_limits import MIB
from .normalize import LARGEST_INT, SMALLEST_INT

_NOT_BRACKETS: Final = bytes(set(range(256)) - set(b"[]{}"))
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b'[]{}"'))
_INSIDE_CHARACTERS: Final = bytes(range(0x80, 0xC0))
_QUICKER_TO_FIND: Final = 256
"""`count` looks at about this many bytes in the time of one call to `find`, which hardly pauses at any."""
_BRACKET_STEPS: Final = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

# Digits become 0 and whatever can come before a number becomes a minus sign.
_NUMBER_SHAPES: Final = bytes.maketrans(b"123456789E[,: \t\r\n", b"000000000e-------")
_LONG_INTEGER: Final = b"-" + b"0" * 19
_TINY_EXPONENT: Final = b"0e-000"
_LONG_FRACTION: Final = b"0" * 200

_TOKEN: Final = re.compile(rb'("(?:[^"\\]++|\\.)*+")(\s*+:)?|[\[\]{}]|-?[0-9][0-9.eE+-]*+', re.DOTALL)


def _without_escapes(data: bytes) -> bytes:
    return data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data


def _outside_strings(unescaped: bytes) -> bytes:
    return b"".join(unescaped.replace(b'""', b"").split(b'"')[::2])


def _has_few_brackets(data: bytes, most: int) -> bool:
    if len(data) <= _QUICKER_TO_FIND * most:
        return data.count(b"[") + data.count(b"{") <= most
    for bracket in b"[{":
        at = -1
        while (at := data.find(bracket, at + 1)) >= 0:
            if (most := most - 1) < 0:
                return False
    return True


def deeper_than(data: bytes, levels: int) -> bool:
    if len(data) <= levels or _has_few_brackets(data, levels):
        return False
    structure = _outside_strings(_without_escapes(data).translate(None, _NOT_STRUCTURE))
    steps = memoryview(structure.translate(_BRACKET_STEPS, _NOT_BRACKETS)).cast("b")
    return max(accumulate(steps), default=0) > levels


def _has_extreme_number(data: bytes) -> bool:
    shapes = b"-" + data.translate(_NUMBER_SHAPES)
    # Calls, because another thread can have the GIL after each.
    return max(shapes.find(_LONG_INTEGER), shapes.find(_TINY_EXPONENT), shapes.find(_LONG_FRACTION)) >= 0


def may_be_inexact(data: bytes, value: object) -> bool:
    """False only if `value`, which orjson read from `data`, lost no digits and no repeated key."""
    if _has_extreme_number(data) and _has_extreme_number(_outside_strings(_without_escapes(data))):
        return True
    try:
        rewritten = orjson.dumps(value)
    except TypeError:
        return True
    # Each member has a colon, so one that was dropped shows in the count.
    colons = data.count(b":")
    if b"\\u003" in data:
        unescaped = _without_escapes(data)
        colons += unescaped.count(b"\\u003a") + unescaped.count(b"\\u003A")
    return colons != rewritten.count(b":")


def number_problem(literal: str) -> str | None:
    """Why a number, written as JSON writes one, cannot be held."""
    shown = literal if len(literal) <= 40 else f"{literal[:37]}..."
    if literal.lstrip("-").isdigit():
        if len(literal) > 20 or not SMALLEST_INT <= int(literal) <= LARGEST_INT:
            return f"the integer {shown} does not fit in 64 bits; write it as a string"
        return None
    number = abs(float(literal))
    if number == float("inf") or (number == 0 and Decimal(literal.lower().partition("e")[0]) != 0):
        return f"the number {shown} is outside the range of a 64-bit float; write it as a string"
    return None


def first_problem(data: bytes, levels: int, too_deep: str) -> tuple[int, str] | None:
    """The offset and cause of the first thing that cannot be read exactly, in text that is valid so far."""
    open_keys: list[set[str]] = []
    for match in _TOKEN.finditer(data):
        token = match[0]
        if match[2]:
            key = orjson.loads(match[1])
            if key in open_keys[-1]:
                return match.start(), f"the key {show(key)} appears twice in one object"
            open_keys[-1].add(key)
        elif token in b"[{":
            open_keys.append(set())
            if len(open_keys) > levels:
                return match.start(), too_deep
        elif token in b"]}":
            open_keys.pop()
        elif not match[1] and len(token) > 5 and (problem := number_problem(token.decode())):
            return match.start(), problem
    return None


def line_and_column(data: bytes, offset: int) -> str:
    line = data.count(b"\n", 0, offset) + 1
    starts = range(data.rfind(b"\n", 0, offset) + 1, offset, MIB)
    column = (
        sum(len(data[at : min(at + MIB, offset)].translate(None, _INSIDE_CHARACTERS)) for at in starts) + 1
    )
    return f"line {line}, column {column}"
