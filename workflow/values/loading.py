"""Makes a stored value whole: loads what its references name, and calls its codecs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import orjson

from ..blobs.names import damaged
from ..errors import CallboardError, EncodingError
from . import tags
from .codec import Json, decode, loads
from .custom_types import BY_NAME
from .tags import Coded, LargeValue

Fetch: TypeAlias = Callable[[Sequence[str]], Sequence[bytes] | None]
"""Gives blobs by name, or None if that would mean waiting and the caller must not."""

Read: TypeAlias = Callable[[Any], Any]
"""Gives what a reference to JSON stands for, and any other value as it is. Raises NotLoaded or BlobError."""

AT_ONCE: Final = 16
"""How many blobs of one value are read or written together."""


class NotLoaded(CallboardError):
    """Whoever catches this loads the blobs, and tries again."""

    def __init__(self, references: Iterable[LargeValue]) -> None:
        super().__init__("a large value cannot be loaded here, since that would block the event loop")
        self.references = list(references)
        self.names = [each.blob for each in self.references]


def blobs_of(references: Iterable[LargeValue]) -> list[str]:
    return list(dict.fromkeys(name for each in references for name in (each.blob, *each.holds)))


def reader(loaded: Mapping[str, Any]) -> Read:
    """For the leader's rules. `loaded` has blobs that `read_blob` decoded, or the errors that they gave."""

    def read(value: Any) -> Any:
        while type(value) is LargeValue and not value.is_bytes:
            if value.blob not in loaded:
                raise NotLoaded([value])
            if isinstance(value := loaded[value.blob], Exception):
                raise value.with_traceback(None)
        return value

    return read


def read_blob(name: str, data: bytes) -> Any:
    """Decodes a blob that is a value's text. A client wrote it, so nothing has checked that it is."""
    try:
        return tags.read(data.decode()) if b"\t" in data else loads(data)
    except (ValueError, EncodingError, RecursionError):
        raise damaged(name, "it is not a value's JSON") from None


def decode_with_codec(coded: Coded) -> Any:
    if (codec := BY_NAME.get(coded.name)) is None:
        raise EncodingError(f"this process has no codec named {coded.name!r}: declare it with app.codec()")
    try:
        return codec.decode(coded.value)
    except Exception as error:
        raise EncodingError(f"codec {coded.name!r} could not decode a value: {error!r}") from error


class Loader:
    """Loads one value, a few blobs at a time. Raises NotLoaded, BlobError and EncodingError."""

    def __init__(self, fetch: Fetch, rebuild: Callable[[Coded], Any] = decode_with_codec) -> None:
        self._fetch = fetch
        self._rebuild = rebuild
        self._at_hand: dict[str, bytes] = {}
        self.is_json = True
        """Whether what it has loaded is without bytes and codecs' types."""

    def whole(self, value: Any) -> Any:
        """`value` is what `decode` gave."""
        self._references = list(tags.references_in(value))
        self._names = blobs_of(self._references)
        self._places = {name: place for place, name in enumerate(self._names)}
        return self._walk(value)

    def _walk(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return [self._walk(part) for part in value]
        if kind is dict:
            return {name: self._walk(member) for name, member in value.items()}
        if kind is LargeValue:
            data = self._blob(value.blob)
            if not value.is_bytes:
                inner = read_blob(value.blob, data)
                return self._walk(inner) if b"\t" in data else inner
            value, kind = data, bytes
        if kind is bytes or kind is Coded:
            self.is_json = False
        return self._rebuild(Coded(value.name, self._walk(value.value))) if kind is Coded else value

    def _blob(self, name: str) -> bytes:
        if name not in self._at_hand:
            if (place := self._places.get(name)) is None:
                raise damaged(name, "the reference to the value that holds it does not list it")
            names = self._names[place : place + AT_ONCE]
            if (blobs := self._fetch(names)) is None:
                raise NotLoaded(self._references)
            self._at_hand = dict(zip(names, blobs, strict=True))
        return self._at_hand[name]


def load(text: Json, fetch: Fetch) -> Any:
    """The value as its author gave it."""
    return Loader(fetch).whole(decode(text)) if tags.MARK in text else orjson.loads(text)


def members_of(text: Json, fetch: Fetch) -> dict[str, Any]:
    """Decodes an object, loading it if it is large, but not its members that are stored apart."""
    value = decode(text)
    if type(value) is LargeValue:
        if (blobs := fetch([value.blob])) is None:
            raise NotLoaded([value])
        if type(members := read_blob(value.blob, blobs[0])) is not dict:
            raise damaged(value.blob, "it is not an object")
        return members
    return dict(value)
