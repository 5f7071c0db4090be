"""Reads, writes and frees large JSON a piece at a time.

orjson holds the GIL for the whole of a call, so one long call stalls the event loop from any thread.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import islice
from typing import Any, Final, NamedTuple, TypeAlias

import orjson

IN_PIECES: Final = ContextVar("callboard.in_pieces", default=False)
"""Set for work that runs beside an event loop. Elsewhere one call is quicker, and stalls nobody else."""

PIECE_BYTES: Final = 64 * 1024
PIECE_VALUES: Final = 20_000
PIECES_CHECKED_FIRST: Final = 16
"""Text of more pieces is checked to its end before any is kept, since values can take 30 times its size."""
_MEMBERS_AT_ONCE: Final = 256

_ARRAY: Final = ord("[")
_NOT_BRACKETS: Final = bytes(set(range(256)) - set(b"[]{}"))
# Keys for the stand-ins that make a piece a whole document.
_BEFORE: Final = b'"\\u0000before this piece"'
_AFTER: Final = b'"\\u0000after this piece"'

_Read: TypeAlias = Callable[[bytes, int], Any]


class _Piece(NamedTuple):
    """Text from one comma to a later one, with both."""

    start: int
    end: int
    open_before: bytes
    """The brackets that are open at its start."""
    open_after: bytes


def read_in_pieces(data: bytes, read: _Read) -> Any:
    """`read` is given whole documents, and what to add to an offset in one to get its place in `data`.

    It must refuse a repeated key: it is also shown those that are repeated across pieces.
    """
    if len(data) <= PIECES_CHECKED_FIRST * PIECE_BYTES:
        return _joined(data, _cut(data), read, read)
    pieces = []
    for piece in _cut(data):
        _read_piece(data, piece, [_BEFORE] * len(piece.open_before), read)
        pieces.append(piece)
    return _joined(data, pieces, _load, read)


def load_in_pieces(data: bytes) -> Any:
    """For text that we wrote ourselves, which needs no checks."""
    return _joined(data, _cut(data), _load, _load)


def _load(text: bytes, shift: int) -> Any:
    return orjson.loads(text)


def _joined(data: bytes, pieces: Iterable[_Piece], read: _Read, refuse: _Read) -> Any:
    """`refuse` is shown a key that is repeated across pieces."""
    root: list[Any] = []
    containers = [root]  # Those that are open, outermost first.
    try:
        for piece in pieces:
            _join(containers, data, piece, read, refuse)
    except Exception:
        while containers:  # Innermost first, since the traceback may refer to any of them.
            free_in_pieces(containers.pop())
        raise
    return root[0]


def _join(containers: list[Any], data: bytes, piece: _Piece, read: _Read, refuse: _Read) -> None:
    keys = [_BEFORE] * len(piece.open_before)
    # What the piece adds to each container that was open before it.
    parts: list[Any] = [[_read_piece(data, piece, keys, read)]]
    for _ in piece.open_before:
        parts.append(_pop_first(parts[-1]))
    if piece.open_before:
        _pop_first(parts[-1])
    for depth in reversed(range(len(parts))):
        container, part = containers[depth], parts[depth]
        if type(container) is list:
            container += part
            continue
        for key in filter(container.__contains__, part):
            keys[depth - 1] = orjson.dumps(key)
            _read_piece(data, piece, keys, refuse)
        container.update(part)
    del containers[1:]
    for _ in piece.open_after:
        last = containers[-1]
        containers.append(last[-1] if type(last) is list else next(reversed(last.values())))
    if piece.open_after:
        _pop(containers[-1])


def _read_piece(data: bytes, piece: _Piece, keys: list[bytes], read: _Read) -> Any:
    """Reopens the containers before the piece and closes those after it, around a stand-in at each end."""
    before = after = b""
    if piece.start:
        opened = zip(piece.open_before, keys, strict=True)
        before = b"".join(b"[" if bracket == _ARRAY else b"{%b:" % key for bracket, key in opened) + b"0"
    if piece.open_after:
        closers = piece.open_after[::-1].replace(b"[", b"]").replace(b"{", b"}")
        after = (b" 0" if piece.open_after[-1] == _ARRAY else b" %b:0" % _AFTER) + closers
    text = b"".join([before, memoryview(data)[piece.start : piece.end], after])
    return read(text, piece.start - len(before))


def _cut(data: bytes) -> Iterator[_Piece]:
    """Cuts at the last comma of each window that is not in a string. Invalid text is cut somehow."""
    start, open_before = 0, b""
    at, opened, in_string = 0, bytearray(), False
    while at + PIECE_BYTES < len(data):
        window = data[at : at + PIECE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        parts = window.split(b'"')
        outside = range(in_string, len(parts), 2)
        last = next((index for index in reversed(outside) if b"," in parts[index]), None)
        if last is not None:
            parts[last:] = [parts[last][: parts[last].rindex(b",") + 1]]
        _follow_brackets(opened, b"".join(parts[in_string::2]))
        if last is None:
            at += len(window) + window.endswith(b"\\")
            in_string ^= len(parts) % 2 == 0
            continue
        at, in_string = at + sum(map(len, parts)) + last, False
        if not opened:  # The comma is a mistake, and nothing after it matters.
            yield _Piece(start, at, open_before, b"")
            return
        yield _Piece(start, at, open_before, bytes(opened))
        start, open_before = at - 1, bytes(opened)
    yield _Piece(start, len(data), open_before, b"")


def _follow_brackets(opened: bytearray, text: bytes) -> None:
    brackets = text.translate(None, _NOT_BRACKETS)
    for _ in range(3):  # Most pair off here, at the speed of C.
        brackets = brackets.replace(b"[]", b"").replace(b"{}", b"")
    for bracket in brackets:
        if bracket in b"[{":
            opened.append(bracket)
        else:
            del opened[-1:]


def _pop(container: list[Any] | dict[Any, Any]) -> Any:
    return container.pop() if isinstance(container, list) else container.popitem()[1]


def _pop_first(container: list[Any] | dict[Any, Any]) -> Any:
    return container.pop(0) if isinstance(container, list) else container.pop(next(iter(container)))


def free_in_pieces(box: list[Any] | dict[Any, Any]) -> None:
    """Empties `box`, and the arrays and objects within it that nothing else refers to."""
    stack: list[Any] = [box]
    while stack:
        if not stack[-1]:
            stack.pop()
            continue
        value = _pop(stack[-1])
        # The two references are the variable and the argument.
        if type(value) in (list, dict) and sys.getrefcount(value) <= 2:
            stack.append(value)


def has_many_parts(value: object, pieces: int = 1) -> bool:
    """Whether it is too much to write in that many pieces. It looks at no more than that."""
    room, pending = pieces * PIECE_VALUES, [value]
    while pending:
        each: Any = pending.pop()
        kind = type(each)
        if kind is str:
            room -= len(each) >> 6
        elif kind is list or kind is dict or kind is tuple:
            room -= len(each)
            if room >= 0:
                pending += each.values() if kind is dict else each
        elif each is not None and hasattr(kind, "__dataclass_fields__"):
            pending.append([getattr(each, name) for name in kind.__dataclass_fields__])
        if room < 0:
            return True
    return False


def write_in_pieces(value: Any, default: Callable[[Any], Any] | None = None, option: int = 0) -> bytes:
    """The same bytes as `orjson.dumps` gives for these arguments."""
    return b"".join(_written(value, default, option))


def _written(value: Any, default: Callable[[Any], Any] | None, option: int) -> Iterator[bytes]:
    is_record = hasattr(value, "__dataclass_fields__") and not option & orjson.OPT_PASSTHROUGH_DATACLASS
    if not ((is_record or type(value) in (list, dict, tuple)) and has_many_parts(value)):
        yield orjson.dumps(value, default, option)
        return
    if is_record:
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    is_object = type(value) is dict
    members = iter(value.items() if is_object else value)
    separator = b"{" if is_object else b"["
    while some := list(islice(members, _MEMBERS_AT_ONCE)):
        if not has_many_parts(together := dict(some) if is_object else some):
            yield separator + orjson.dumps(together, default, option)[1:-1]
        else:
            for member in some:
                yield separator + (orjson.dumps(member[0]) + b":" if is_object else b"")
                yield from _written(member[1] if is_object else member, default, option)
                separator = b","
        separator = b","
    yield b"}" if is_object else b"]"
