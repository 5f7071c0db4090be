"""Decides which parts of a large value become blobs. The same value is always split in the same way.

Where it can, it leaves the outline in place: of `{"ok": true, "rows": [...]}` only the rows are stored apart.
Rules then read the small parts without loading anything, and a large part that a step passes on inside
another value is still stored once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import orjson

from . import tags
from .codec import Json, Unstored, decode, is_large_bytes, loads
from .tags import LargeValue

_HOLE: Final = b"\0"
_REFERENCE_BYTES: Final = 160
_MOST_LEVELS: Final = 4
"""Each level that is looked into encodes the value again."""
_FEW_PARTS: Final = 16
"""Each blob costs a write, so a container gives up only this many parts, apart from its very large ones."""
_VERY_LARGE: Final = 4
"""In multiples of `LARGE_BYTES`."""
_SHORT: Final = 64
_LEAST_MEAN_BYTES: Final = 256
"""A container of over `_SHORT` parts is looked into only if it is very large, and its parts average this."""


@dataclass(slots=True, eq=False)
class Piece:
    """Raw bytes, or text with a hole for the reference to each of its `blobs`."""

    data: bytes
    blobs: "list[Piece]"
    is_bytes: bool = False
    reference: LargeValue | None = None
    """Set once it is stored."""

    @property
    def size(self) -> int:
        return len(self.data) + _REFERENCE_BYTES * len(self.blobs)

    def rounds(self) -> Iterator["list[Piece]"]:
        """The blobs to store, each in a later round than those that it refers to."""
        if self.blobs:
            yield from Piece(b"", [below for blob in self.blobs for below in blob.blobs]).rounds()
            yield [blob for blob in self.blobs if blob.reference is None]

    def content(self) -> bytes:
        """Its blobs must have been stored."""
        if not self.blobs:
            return self.data
        fillings = [tags.write(blob.reference) for blob in self.blobs]
        return b"".join([a + b for a, b in zip(self.data.split(_HOLE), [*fillings, b""], strict=True)])

    def stored_as(self, name: str) -> None:
        below = [blob.reference for blob in self.blobs if blob.reference]
        holds = dict.fromkeys(held for each in below for held in (each.blob, *each.holds))
        size = len(self.data) + sum(each.size for each in below)
        self.reference = LargeValue(name, self.is_bytes, size, tuple(holds))


def split(text: Json, keep_outline: bool = False) -> Piece:
    """`text` is over the threshold. With `keep_outline`, an array stays one, however long."""
    if text[0] == '"':
        return _apart(Piece(text.encode(), []))
    if isinstance(text, Unstored) and text.encoded is not None:
        whole, value = Piece(text.encoded, []), text.data
    elif tags.MARK in text:
        whole = _piece(value := decode(text))
    else:
        whole = Piece(text.encode(), [])
        value = loads(whole.data)
    return _shrunk(value, whole, _MOST_LEVELS, keep_outline)


def _piece(value: Any) -> Piece:
    blobs: list[Piece] = []
    return Piece(tags.write(value, partial(_write_tag, blobs)), blobs)


def _write_tag(blobs: list[Piece], tag: Any) -> orjson.Fragment:
    if type(tag) is LargeValue:  # Whatever holds it must list it.
        blobs.append(Piece(b"", [], reference=tag))
    elif is_large_bytes(tag):
        blobs.append(Piece(tag, [], is_bytes=True))
    else:
        return tags.write_tag(tag, partial(_write_tag, blobs))
    return orjson.Fragment(_HOLE)


def _apart(piece: Piece) -> Piece:
    return piece if piece.data == _HOLE else Piece(_HOLE, [piece])


def _shrunk(value: Any, whole: Piece, levels: int, keep_outline: bool = False) -> Piece:
    most = tags.LARGE_BYTES
    if whole.size <= most:
        return whole
    most_parts = whole.size // _LEAST_MEAN_BYTES if whole.size > _FEW_PARTS * most else 0
    if levels and type(value) in (list, dict) and len(value) <= max(_SHORT, most_parts):
        whole = _with_parts_apart(value, whole.size, levels - 1)
    return whole if whole.size <= most or keep_outline else _apart(whole)


def _with_parts_apart(container: list[Any] | dict[str, Any], size: int, levels: int) -> Piece:
    values = list(container.values()) if isinstance(container, dict) else container
    parts, most = list(map(_piece, values)), tags.LARGE_BYTES
    worth_a_blob = max(most // 4, _REFERENCE_BYTES)
    largest = [at for at, part in enumerate(parts) if part.size > worth_a_blob]
    largest.sort(key=lambda at: -parts[at].size)
    can_fit = size - sum(parts[at].size - _REFERENCE_BYTES for at in largest[:_FEW_PARTS]) <= most
    for at in largest:
        part = parts[at]
        if size <= most if can_fit else part.size <= _VERY_LARGE * most:
            break
        parts[at] = _shrunk(values[at], part, levels) if part.size > most else _apart(part)
        size += parts[at].size - part.size
    blobs = [blob for part in parts for blob in part.blobs]
    if isinstance(container, list):
        return Piece(b"[%b]" % b",".join([part.data for part in parts]), blobs)
    members = [orjson.dumps(name) + b":" + part.data for name, part in zip(container, parts, strict=True)]
    return Piece(b"{%b}" % b",".join(members), blobs)
