"""The types that `app.codec` has added. They are the process's, since a `Client` has no app."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import InvalidInput
from ..messages import show


class Codec(NamedTuple):
    name: str
    kind: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


BY_TYPE: dict[type, Codec] = {}
BY_NAME: dict[str, Codec] = {}

_BUILT_IN = (dict, list, tuple, str, int, float, bool, type(None), bytes, object)


def add_codec(codec: Codec) -> None:
    """A module that is loaded again declares its codecs again, which replaces them."""
    if not isinstance(codec.kind, type) or codec.kind in _BUILT_IN:
        raise InvalidInput(f"a codec is for a class that has no JSON form of its own, not {show(codec.kind)}")
    if not (callable(codec.encode) and callable(codec.decode)):
        raise InvalidInput(f"codec {codec.name!r}: encode and decode must be functions")
    for known in (BY_NAME.get(codec.name), BY_TYPE.get(codec.kind)):
        if known is not None and _spelling(known) != _spelling(codec):
            raise InvalidInput(
                f"this process already has another codec, {known.name!r}, for {known.kind.__qualname__}"
            )
    BY_NAME[codec.name] = BY_TYPE[codec.kind] = codec


def _spelling(codec: Codec) -> list[object]:
    # Without the module, whose name depends on whether it is run or imported.
    return [codec.name, *(getattr(part, "__qualname__", None) for part in codec[1:])]
