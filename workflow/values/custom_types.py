"""The types that `app.codec` has added. They are the process's, since a `Client` has no app."""

import re
import sys
from collections.abc import Callable
from enum import Enum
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
    if issubclass(codec.kind, Enum) and issubclass(codec.kind, str | int | float | list | dict):
        # orjson writes such a member itself, and it equals what is read back, so the codec would be skipped.
        raise InvalidInput(
            f"{codec.kind.__qualname__} cannot have a codec, since its members are JSON values already; "
            "annotate a parameter with it to be given a member"
        )
    if not (callable(codec.encode) and callable(codec.decode)):
        raise InvalidInput(f"codec {codec.name!r}: encode and decode must be functions")
    if (named := BY_NAME.get(codec.name)) is not None and not _is_same_class(named.kind, codec.kind):
        raise InvalidInput(
            f"this process already has another codec, {named.name!r}, for {_full_name(named.kind)}; "
            f"give the one for {_full_name(codec.kind)} a name of its own, with name="
        )
    for known in (BY_NAME.get(codec.name), BY_TYPE.get(codec.kind)):
        if known is not None and _spelling(known) != _spelling(codec):
            raise InvalidInput(
                f"this process already has another codec, {known.name!r}, for {known.kind.__qualname__}"
            )
    BY_NAME[codec.name] = BY_TYPE[codec.kind] = codec


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_same_class(one: type, other: type) -> bool:
    """A file that is both run and imported defines its classes twice, in modules of different names."""
    modules = {one.__module__, other.__module__}
    if len(modules) > 1 and any(name.startswith("__") for name in modules):  # Such as __main__.
        modules = set(map(_file_name, modules))
    return one.__qualname__ == other.__qualname__ and len(modules) == 1


def _file_name(module: str) -> str:
    """Without its folder, which a link or a relative path may spell in another way."""
    return re.split(r"[/\\]", getattr(sys.modules.get(module), "__file__", None) or module)[-1]


def _spelling(codec: Codec) -> list[object]:
    # Without the module, whose name depends on whether it is run or imported.
    return [codec.name, *(getattr(part, "__qualname__", None) for part in codec[1:])]
