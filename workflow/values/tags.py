"""The values that JSON has no form for: bytes, a codec's output, and references to large values.

Each is written as an object whose key `$callboard` names its kind. In stored text a tab follows that
object's opening brace. orjson writes no tab, in a string or outside one, so no user's value can pass for a
tag, whenever it was stored, and one search for a tab tells whether a text has any. JSON that leaves the
engine cannot rely on white space, so there a user's object that looks like a tag is escaped instead.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final

import orjson

from ..blobs.names import LINK, is_name, link
from ..errors import EncodingError
from ..json_pieces import IN_PIECES, write_in_pieces
from ..messages import show

LARGE_BYTES = 16 * 1024
"""A value that is longer than this is stored apart, as a blob, and a reference takes its place."""

MARK: Final = "\t"
KEY: Final = "$callboard"
QUOTED_KEY: Final = f'"{KEY}"'

_OPENING: Final = f"{{{MARK}{QUOTED_KEY}:"
# No stored value has a lone surrogate, so while a text is being read this key stands for the mark.
_MARKED_KEY: Final = "\ud800"
_KINDS: Final = ("bytes", "codec", "large", "object")


@dataclass(frozen=True, slots=True)
class Coded:
    """What a codec made of a value."""

    name: str
    value: Any


@dataclass(frozen=True, slots=True)
class LargeValue:
    """A reference to a value that is stored apart. A list has one in place of each large value."""

    blob: str = field(repr=False)
    is_bytes: bool = field(repr=False)
    """Otherwise the blob is a value's text."""
    size: int
    """In bytes, with the blobs that it holds."""
    holds: tuple[str, ...] = field(default=(), repr=False)
    """Every blob that its text refers to, at any depth. Retention does not look inside blobs."""


def _as_object(tag: object) -> dict[str, Any]:
    if isinstance(tag, bytes):
        return {KEY: "bytes", "base64": b64encode(tag).decode()}
    if isinstance(tag, Coded):
        return {KEY: "codec", "name": tag.name, "value": tag.value}
    if not isinstance(tag, LargeValue):
        raise TypeError(f"{type(tag).__name__} has no JSON form")
    held = {"holds": list(map(link, tag.holds))} if tag.holds else {}
    kind = "bytes" if tag.is_bytes else "json"
    return {KEY: "large", "blob": link(tag.blob), "type": kind, "size": tag.size, **held}


def _from_object(kind: object, members: dict[str, Any]) -> bytes | Coded | LargeValue:
    try:
        match kind, members:
            case "bytes", {"base64": str(text), **rest} if not rest:
                return b64decode(text, validate=True)
            case "codec", {"name": str(name), "value": value, **rest} if not rest:
                return Coded(name, value)
            case "large", {"blob": blob, "type": "bytes" | "json" as form, "size": int(size)}:
                return LargeValue(
                    _name(blob), form == "bytes", size, (*map(_name, members.get("holds", ())),)
                )
    except (ValueError, TypeError):
        pass
    raise _not_a_tag(kind)


def _name(linked: object) -> str:
    if not (isinstance(linked, str) and linked.startswith(LINK) and is_name(linked[len(LINK) :])):
        raise ValueError
    return linked[len(LINK) :]


def _not_a_tag(kind: object) -> EncodingError:
    return EncodingError(
        f"an object whose {QUOTED_KEY} is {show(kind)} is not a tag that can be given here; "
        f'to have it taken as it is, write {{{QUOTED_KEY}: "object", "value": ...}} around it'
    )


def write(value: object, default: Any = None) -> bytes:
    """The stored text of decoded data. `default` is orjson's, and calls `write_tag` for what it leaves."""
    dumps = write_in_pieces if IN_PIECES.get() else orjson.dumps
    return dumps(value, default or write_tag, orjson.OPT_PASSTHROUGH_DATACLASS)


def write_tag(tag: object, default: Any = None) -> orjson.Fragment:
    return orjson.Fragment(b"{\t" + write(_as_object(tag), default)[1:])


def read(text: str) -> Any:
    """Decodes stored text that has tags. They become `bytes`, `Coded` and `LargeValue`."""
    return json.loads(text.replace(_OPENING, '{"\\ud800":'), object_hook=_read_object)


def _read_object(members: dict[str, Any]) -> Any:
    return _from_object(members.pop(_MARKED_KEY), members) if _MARKED_KEY in members else members


def references_in(value: Any) -> Iterator[LargeValue]:
    """In the order in which they are written."""
    if type(value) is LargeValue:
        yield value
    elif type(value) is Coded:
        yield from references_in(value.value)
    elif type(value) in (list, dict):
        for part in value.values() if type(value) is dict else value:
            if type(part) in (list, dict, Coded, LargeValue):
                yield from references_in(part)


def to_public(value: Any) -> Any:
    """Decoded data as plain JSON, for a view or a reply."""
    if type(value) is list:
        return list(map(to_public, value))
    if type(value) is dict:
        members = {name: to_public(member) for name, member in value.items()}
        return {KEY: "object", "value": members} if value.get(KEY) in _KINDS else members
    if type(value) is Coded:
        return _as_object(Coded(value.name, to_public(value.value)))
    return _as_object(value) if type(value) in (bytes, LargeValue) else value


def from_public(value: Any, references: bool = False) -> Any:
    """Undoes `to_public`. Only the engine's own views may have `references`. Raises EncodingError."""
    if type(value) is list:
        return [from_public(part, references) for part in value]
    if type(value) is not dict:
        return value
    kind = value.get(KEY)
    if kind == "object" and len(value) == 2 and type(value.get("value")) is dict:
        value, kind = value["value"], None
    members = {name: from_public(member, references) for name, member in value.items()}
    if kind not in _KINDS:
        return members
    if kind == "large" and not references:
        raise _not_a_tag(kind)
    return _from_object(members.pop(KEY), members)
