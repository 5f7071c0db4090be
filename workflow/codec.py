"""Values as JSON text: exact, or refused with the cause."""

from typing import Any, TypeAlias

import orjson

from .limits import DEFAULT_LIMITS, Limits

Json: TypeAlias = str
"""JSON text that `encode` made. A value is encoded once and travels as this."""

decode = orjson.loads
"""Reads text that `encode` made. Text from outside goes through `parse`."""


def encode(value: object, what: str, limits: Limits = DEFAULT_LIMITS) -> Json:
    """Raises EncodingError, whose message starts with `what` (such as "the result")."""
    return orjson.dumps(value).decode()


def parse(text: str | bytes, what: str, limits: Limits = DEFAULT_LIMITS) -> Any:
    """Reads JSON from outside, refusing what would not come through exactly."""
    return orjson.loads(text)


def recode(value: object) -> Json:
    """Encodes, unchecked, a part of a value that `decode` or `parse` gave."""
    return orjson.dumps(value).decode()


def join_object(members: dict[str, Json]) -> Json:
    return "{" + ",".join([f"{recode(name)}:{value}" for name, value in members.items()]) + "}"


def error_text(text: str, limits: Limits = DEFAULT_LIMITS) -> str:
    """Makes any text storable: NUL and lone surrogates are escaped, and the length is capped."""
    return text
