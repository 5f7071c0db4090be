"""Encodes and parses JSON. A value that would not come back exactly is refused, with the cause."""

from typing import Any, Final, TypeAlias

import orjson

from ..errors import EncodingError
from ..messages import past_limit, show_path
from ..size_limits import DEFAULT_LIMITS, Limits
from .json_checks import deeper_than, first_problem, line_and_column, may_be_inexact
from .normalize import TooDeep, Unencodable, to_plain

Json: TypeAlias = str
"""JSON text that `encode` made. A value is encoded once and travels as this."""

decode = orjson.loads
"""Reads text that `encode` made. Text from outside goes through `parse`."""

_dumps = orjson.dumps

# orjson would drop a dataclass's `_` fields and round a time zone's offset, so it is given neither.
_PLAIN_ONLY: Final = (
    orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS
)
_BUILT_IN: Final = frozenset({dict, list, str, int, float, bool, type(None)})
_DEEPEST_WRITABLE: Final = 254
_DEEPEST_READABLE: Final = 1024
_CUT: Final = "... [cut]"


def encode(value: object, what: str, limits: Limits = DEFAULT_LIMITS) -> Json:
    """Raises EncodingError, whose message starts with `what` (such as "the result")."""
    try:
        data = _dumps(value, None, _PLAIN_ONLY) if type(value) in _BUILT_IN else None
        if data is not None:
            size = len(data)
            if size > limits.value_bytes:
                raise _too_large(what, size, limits)
            # Reading it back is the cheapest proof that no NaN became null and no Fragment was spliced in.
            if decode(data) == value and (
                size <= 2 * limits.value_depth or not deeper_than(data, limits.value_depth)
            ):
                return data.decode()
    except (orjson.JSONEncodeError, orjson.JSONDecodeError):
        pass
    data = _dumps(_plain(value, what, limits))
    if len(data) > limits.value_bytes:
        raise _too_large(what, len(data), limits)
    return data.decode()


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


def _too_large(what: str, size: int, limits: Limits) -> EncodingError:
    limit = past_limit("value_bytes", limits.value_bytes, "bytes")
    return EncodingError(f"{what} is {size:,} bytes as JSON: {limit}")


def _not_an_object(value: object, what: str) -> EncodingError:
    return EncodingError(
        f"{what} must be a JSON object (a mapping, a model or a dataclass), not {type(value).__name__}"
    )


def encode_object(value: object, what: str, limits: Limits = DEFAULT_LIMITS) -> Json:
    """As `encode`, for a value that must be a JSON object. None gives an empty one."""
    if value is None:
        return "{}"
    text = encode(value, what, limits)
    if text[0] != "{":
        raise _not_an_object(value, what)
    return text


def encode_members(value: object, what: str, limits: Limits = DEFAULT_LIMITS) -> dict[str, Json]:
    """As `encode_object`, with each member encoded, and held to the limits, on its own."""
    if value is None:
        return {}
    if type(value) is dict:
        try:
            members = {
                name: encode(member, what, limits)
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
        name: encode(member, f"{what}, at {show_path([name])},", limits) for name, member in plain.items()
    }


def parse(text: str | bytes, what: str, limits: Limits = DEFAULT_LIMITS, extra_depth: int = 0) -> Any:
    """Reads JSON from outside, refusing what would not come through exactly. Checks no size.

    `extra_depth` allows for the levels of an envelope around the values.
    """
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    levels = min(limits.value_depth + extra_depth, _DEEPEST_READABLE - 1)
    try:
        value = decode(data)
    except orjson.JSONDecodeError as error:
        raise _unreadable(data, error, what, limits, levels) from None
    if deeper_than(data, levels) or may_be_inexact(data, value):
        problem = first_problem(data, levels, f"it {_too_deep(limits)}")
        if problem is not None:
            raise _refused(data, problem, what)
    return value


def _refused(data: bytes, problem: tuple[int, str], what: str) -> EncodingError:
    return EncodingError(f"{what} cannot be read at {line_and_column(data, problem[0])}: {problem[1]}")


def _unreadable(
    data: bytes, error: orjson.JSONDecodeError, what: str, limits: Limits, levels: int
) -> EncodingError:
    try:
        valid = data.decode()[: error.pos].encode()
    except UnicodeDecodeError as undecodable:
        return _refused(data, (undecodable.start, "it is not valid UTF-8"), what)
    if deeper_than(valid, levels) and (problem := first_problem(valid, levels, f"it {_too_deep(limits)}")):
        return _refused(data, problem, what)
    cause = error.msg if data.strip() else "it is empty"
    if found := data[len(valid) : len(valid) + 16].split():
        cause += f" (found {found[0].decode(errors='ignore')!r})"
    return EncodingError(f"{what} is not valid JSON at {line_and_column(data, len(valid))}: {cause}")


def recode(value: object) -> Json:
    """Encodes, unchecked, a part of a value that `decode` or `parse` gave."""
    return _dumps(value).decode()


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
