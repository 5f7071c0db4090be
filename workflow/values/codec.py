"""Encodes and parses JSON. A value that would not come back exactly is refused, with the cause."""

from functools import partial
from typing import Any, Final, TypeAlias

import orjson

from ..errors import EncodingError
from ..json_pieces import IN_PIECES, has_many_parts, load_in_pieces, read_in_pieces
from ..messages import past_limit, show_path
from ..size_limits import DEFAULT_LIMITS, KIB, Limits
from . import tags
from .custom_types import BY_TYPE
from .json_checks import deeper_than, first_problem, line_and_column, may_be_inexact
from .normalize import TooDeep, Unencodable, to_plain
from .tags import MARK

Json: TypeAlias = str
"""JSON text that `encode` made. A value is encoded once and travels as this."""

_dumps = orjson.dumps
_loads = orjson.loads

# orjson would drop a dataclass's `_` fields and round a time zone's offset, so it is given neither.
_PLAIN_ONLY: Final = (
    orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS
)
_BUILT_IN: Final = frozenset({dict, list, str, int, float, bool, type(None)})
_DEEPEST_WRITABLE: Final = 254
_DEEPEST_READABLE: Final = 1024
QUICK_BYTES: Final = 256 * KIB
"""Up to this size, a value is encoded or decoded in about the time that a thread takes to start."""

_QUOTED_KEY: Final = tags.QUOTED_KEY.encode()
_CUT: Final = "... [cut]"


class NotQuick(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


class Unstored(str):
    """Takes the place of a value's text until it is stored. That spares bytes base64, and JSON a decoding.

    It has the value's length, its opening bracket and a mark, so code that tests for those need not know it.
    """

    data: Any
    size: int
    encoded: bytes | None
    """All of its text, if it has no tags."""

    def __len__(self) -> int:
        return self.size


def is_large_bytes(value: object) -> bool:
    """Whether it would be over the threshold as base64."""
    return type(value) is bytes and len(value) > tags.LARGE_BYTES * 3 // 4


def decode(text: Json | bytes) -> Any:
    """Reads text that `encode` made, and loads nothing. Text from outside goes through `parse`."""
    if type(text) is str:
        return tags.read(text) if MARK in text else _loads(text)
    return text.data if isinstance(text, Unstored) else _loads(text)


def loads(data: bytes) -> Any:
    """Reads text that has no tags, and may be very large."""
    return load_in_pieces(data) if IN_PIECES.get() else _loads(data)


def encode(
    value: object, what: str, limits: Limits = DEFAULT_LIMITS, apart: bool = False, quick: bool = False
) -> Json:
    """Raises EncodingError, whose message starts with `what` (such as "the result").

    `apart` promises that the caller will store the text's large parts, if it is over the threshold.
    With `quick`, a value that may take long raises NotQuick, so that the caller can try again in a thread.
    """
    most = limits.value_bytes if apart else limits.inline_bytes
    try:
        at_once = type(value) in _BUILT_IN and not (IN_PIECES.get() and has_many_parts(value))
        data = _dumps(value, None, _PLAIN_ONLY) if at_once else None
        if data is not None:
            size = len(data)
            if size > most:
                raise _too_large(what, size, limits, most)
            if (large := quick and size > tags.LARGE_BYTES) and size > QUICK_BYTES:
                raise NotQuick(size)
            # Reading it back is the cheapest proof that no NaN became null and no Fragment was spliced in.
            if type(value) is str or (
                (copy := _loads(data)) == value
                and (size <= 2 * limits.value_depth or not deeper_than(data, limits.value_depth))
            ):
                return (
                    _unstored(data, copy, size, data) if large and type(value) is not str else data.decode()
                )
    except (orjson.JSONEncodeError, orjson.JSONDecodeError):
        pass
    if quick and _is_slow(value):
        raise NotQuick(QUICK_BYTES)
    return _written(_plain(value, what, limits), what, limits, apart)


def _is_slow(value: object) -> bool:
    """Whether it has many parts, or one that needs a codec."""
    if has_many_parts(value):
        return True
    waiting: list[Any] = [value] if BY_TYPE else []
    while waiting:  # It ends, since a value that contains itself has many parts.
        if type(part := waiting.pop()) in BY_TYPE:
            return True
        if type(part) in (list, tuple, dict):
            waiting += part.values() if type(part) is dict else part
    return False


def _written(plain: Any, what: str, limits: Limits, apart: bool) -> Json:
    left_out: list[int] = []

    def write_tag(tag: Any) -> orjson.Fragment:
        if not (apart and is_large_bytes(tag)):
            return tags.write_tag(tag, write_tag)
        left_out.append(len(tag))
        return orjson.Fragment(b"{\t}")

    data, most = tags.write(plain, write_tag), limits.value_bytes if apart else limits.inline_bytes
    size = len(data) + sum(left_out) - len(b"{\t}") * len(left_out)
    if size > most:
        raise _too_large(what, size, limits, most)
    return _unstored(data, plain, size) if left_out else data.decode()


def _unstored(data: bytes, plain: Any, size: int, encoded: bytes | None = None) -> Unstored:
    text = Unstored(data[:2].decode(errors="ignore") + MARK)
    text.data, text.size, text.encoded = plain, max(size, tags.LARGE_BYTES + 1), encoded
    return text


def _plain(value: object, what: str, limits: Limits, extra_depth: int = 0) -> Any:
    levels = min(limits.value_depth + extra_depth, _DEEPEST_WRITABLE)
    try:
        return to_plain(value, levels)
    except TooDeep as error:
        if (cycle := error.cycle()) is not None:
            raise EncodingError(f"{what} contains itself at {show_path(cycle)}") from None
        raise EncodingError(f"{what} {_too_deep(limits)}, at {show_path(error.path())}") from None
    except Unencodable as error:
        place = f" at {show_path(error.path())}" if error.trail else ""
        raise EncodingError(f"{what} cannot be stored as JSON{place}: {error.cause}") from error.__cause__
    except RecursionError:
        raise EncodingError(f"{what} {_too_deep(limits)}") from None


def _too_deep(limits: Limits) -> str:
    if limits.value_depth >= _DEEPEST_WRITABLE:
        return f"is nested too deeply: no value can have more than {_DEEPEST_WRITABLE} levels"
    return f"is nested too deeply: {past_limit('value_depth', limits.value_depth, 'levels')}"


def _too_large(what: str, size: int, limits: Limits, most: int) -> EncodingError:
    limit = past_limit("value_bytes" if most == limits.value_bytes else "inline_bytes", most, "bytes")
    return EncodingError(f"{what} is {size:,} bytes as JSON: {limit}")


def _not_an_object(value: object, what: str) -> EncodingError:
    return EncodingError(
        f"{what} must be a JSON object (a mapping, a model or a dataclass), not {type(value).__name__}"
    )


def encode_object(value: object, what: str, limits: Limits = DEFAULT_LIMITS, apart: bool = False) -> Json:
    """As `encode`, for a value that must be a JSON object. None gives an empty one."""
    if value is None:
        return "{}"
    text = encode(value, what, limits, apart)
    if text[0] != "{" or text[1] == MARK:
        raise _not_an_object(value, what)
    return text


def encode_members(
    value: object, what: str, limits: Limits = DEFAULT_LIMITS, apart: bool = False
) -> dict[str, Json]:
    """As `encode_object`, with each member encoded, and held to the limits, on its own."""
    if value is None:
        return {}
    if type(value) is dict:
        try:
            members = {
                name: encode(member, what, limits, apart)
                for name, member in value.items()
                if type(name) is str and name.isascii()
            }
            if len(members) == len(value):
                return members
        except EncodingError:
            pass  # Found again below, with the member's name in the message.
    plain = _plain(value, what, limits, extra_depth=1)
    if not isinstance(plain, dict):
        raise _not_an_object(value, what)
    return {
        name: encode(member, f"{what}, at {show_path([name])},", limits, apart)
        for name, member in plain.items()
    }


def parse(text: str | bytes, what: str, limits: Limits = DEFAULT_LIMITS, extra_depth: int = 0) -> Any:
    """Reads JSON from outside, refusing what would not come through exactly. Checks no size.

    `extra_depth` allows for the levels of an envelope around the values. Tagged objects are decoded.
    """
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    levels = min(limits.value_depth + extra_depth, _DEEPEST_READABLE - 1)
    read = partial(_read_exactly, data, what, limits, levels)
    value = read_in_pieces(data, read) if IN_PIECES.get() else read(data, 0)
    if data.find(_QUOTED_KEY) < 0:
        return value
    try:
        return tags.from_public(value)
    except EncodingError as error:
        raise EncodingError(f"{what} cannot be read: {error}") from None
    except RecursionError:
        raise EncodingError(f"{what} {_too_deep(limits)}") from None


def shown(text: Json) -> Any:
    """Decodes a value into plain JSON data, for a view or a reply. It loads nothing."""
    return tags.to_public(decode(text)) if tags.QUOTED_KEY in text else _loads(text)


def shown_text(text: Json) -> str:
    return _dumps(shown(text)).decode() if tags.QUOTED_KEY in text else text


def _read_exactly(whole: bytes, what: str, limits: Limits, levels: int, data: bytes, shift: int) -> Any:
    """`data` is `whole` or a piece of it, where an offset lacks `shift`."""
    verdict = "cannot be read"
    try:
        value = _loads(data)
    except orjson.JSONDecodeError as error:
        verdict, (offset, cause) = _unreadable(data, error, limits, levels)
    else:
        doubtful = deeper_than(data, levels) or may_be_inexact(data, value)
        if not doubtful or (problem := first_problem(data, levels, f"it {_too_deep(limits)}")) is None:
            return value
        offset, cause = problem
    raise EncodingError(f"{what} {verdict} at {line_and_column(whole, offset + shift)}: {cause}")


def _unreadable(
    data: bytes, error: orjson.JSONDecodeError, limits: Limits, levels: int
) -> tuple[str, tuple[int, str]]:
    try:
        valid = data.decode()[: error.pos].encode()
    except UnicodeDecodeError as undecodable:
        return "cannot be read", (undecodable.start, "it is not valid UTF-8")
    if deeper_than(valid, levels) and (problem := first_problem(valid, levels, f"it {_too_deep(limits)}")):
        return "cannot be read", problem
    cause = error.msg if data.strip() else "it is empty"
    if found := data[len(valid) : len(valid) + 16].split():
        cause += f" (found {found[0].decode(errors='ignore')!r})"
    return "is not valid JSON", (len(valid), cause)


def recode(value: object) -> Json:
    """Encodes, unchecked, a part of a value that `decode` or `parse` gave."""
    return _dumps(value, tags.write_tag, orjson.OPT_PASSTHROUGH_DATACLASS).decode()


def byte_length(text: str | None) -> int:
    """In UTF-8."""
    return 0 if text is None else len(text) if text.isascii() else len(text.encode())


def join_object(members: dict[str, Json]) -> Json:
    return "{" + ",".join([f"{_dumps(name).decode()}:{value}" for name, value in members.items()]) + "}"


def without_none(**members: object) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}


def error_text(text: str, limits: Limits = DEFAULT_LIMITS) -> str:
    """Makes any text storable: NUL and lone surrogates are escaped, and the length is capped.

    The middle is cut out, because a traceback has its cause at the end.
    """
    limit = limits.error_bytes
    if len(text) > 2 * limit:
        text = text[:limit] + text[len(text) - limit - 1 :]
    data = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    if len(data) <= limit:
        return data.decode()
    kept = (limit - len(_CUT) - 1) // 2
    if kept <= 0:
        return data[:limit].decode(errors="ignore")
    return f"{data[:kept].decode(errors='ignore')}{_CUT} {data[-kept:].decode(errors='ignore')}"
