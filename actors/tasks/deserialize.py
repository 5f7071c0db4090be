"""Turning a JSON value into what an annotation asks for: exactly, or not at all."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from datetime import date, time, timedelta
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin

import orjson
from pydantic import BaseModel, ConfigDict, RootModel, TypeAdapter, ValidationError
from pydantic.errors import PydanticSchemaGenerationError

from ...workflow.values.annotations import fields_of, holds_secrets, parts_of
from ...workflow.values.codec import Json, recode
from ...workflow.values.custom_types import BY_TYPE

decode = orjson.loads  # Text with tags never comes here.

_JSON_TYPES: dict[Any, type] = {
    **{kind: kind for kind in (int, float, str, bool, list, dict)},
    list[Any]: list,
    dict[str, Any]: dict,
}
_NUMBER = re.compile(r"[-+]?[\d.]+")
_FINER_THAN_MICROSECONDS = r"[.,]\d{6}0*[1-9]"
_ANYTHING = "^"
_TIME_HAZARD = rf'"{_NUMBER.pattern}"|{_FINER_THAN_MICROSECONDS}'
# Strict pydantic still alters a few values. By kind of schema, the text in which that can happen.
_HAZARDS = {
    "float": r"(?<![.\d])\d{16}",
    "set": _ANYTHING,
    "frozenset": _ANYTHING,
    **dict.fromkeys(("datetime", "date", "time", "timedelta"), _TIME_HAZARD),
}
_SHOWN_ERRORS = 3


class Misfit(Exception):
    """The value is not what the annotation asks for. The message says how."""


class Rebuilder(NamedTuple):
    from_text: Callable[[Json], Any]
    from_value: Callable[[Any], Any]
    """Takes a decoded value, and may return that very object."""
    from_objects: Callable[[Any], Any]
    """As `from_value`, for one that holds bytes or codecs' types."""


def rebuilder(annotation: Any) -> Rebuilder:
    """Raises if pydantic cannot validate the annotation."""
    if annotation is Any or annotation is object:
        return Rebuilder(decode, lambda value: value, lambda value: value)
    from_objects = _object_validator(annotation)
    try:
        validate = _validator(annotation)
    except PydanticSchemaGenerationError:
        if not _names_a_codec(annotation):
            raise
        return Rebuilder(lambda text: from_objects(decode(text)), from_objects, from_objects)
    plain: Any = _json_type(annotation)
    members = None
    if get_origin(annotation) is list and (member := _json_type(next(iter(get_args(annotation)), None))):
        plain, members = list, {member}
    if plain is None:
        return Rebuilder(validate, lambda value: validate(recode(value)), from_objects)

    # What JSON already gives in the right types needs no validator.
    def from_text(text: Json) -> Any:
        value = decode(text)
        if type(value) is plain and (members is None or members.issuperset(map(type, value))):
            return value
        return validate(text)

    def from_value(value: Any) -> Any:
        if type(value) is plain and (members is None or members.issuperset(map(type, value))):
            return value
        return validate(recode(value))

    return Rebuilder(from_text, from_value, from_objects)


def _names_a_codec(annotation: Any) -> bool:
    waiting, seen = [annotation], {}
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen[id(each)] = each
            if isinstance(kind := get_origin(each) or each, type) and kind in BY_TYPE:
                return True
            waiting += (*parts_of(each), *fields_of(each).values())
    return False


def _object_validator(annotation: Any) -> Callable[[Any], Any]:
    """Strict mode would refuse the strings and lists that stand for datetimes and tuples in Python data.

    So it is turned off even for a model that asks for it, and `_refuse_changes` does its work.
    """

    @cache
    def adapter() -> TypeAdapter[Any]:
        # In a tuple, because pydantic refuses a config for a model or a dataclass itself.
        return TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))

    def validate(value: Any) -> Any:
        if type(value) is annotation and annotation not in (list, dict):
            return value
        secret = holds_secrets(annotation)
        try:
            (built,) = adapter().validate_python((value,), strict=False, by_alias=True, by_name=True)
        except ValidationError as error:
            raise Misfit(_explain(error, secret, skipped=1)) from None
        _refuse_changes(value, built, lenient=True, secret=secret)
        return built

    return validate


def _json_type(annotation: Any) -> type | None:
    return next((kind for known, kind in _JSON_TYPES.items() if known == annotation), None)


def _validator(annotation: Any) -> Callable[[Json], Any]:
    adapter: TypeAdapter[Any] = TypeAdapter(annotation)
    adapter.rebuild(raise_errors=True)
    validate_json = adapter.validator.validate_json
    nodes = list(_schema_nodes(adapter.core_schema))
    secret = holds_secrets(annotation)
    hazards = {hazard for node in nodes if (hazard := _hazard(node))}
    at_risk = re.compile("|".join(hazards)).search if hazards else None
    # Code that runs before validation hands on Python values, and strict mode then refuses the very
    # strings and lists that stand for datetimes and tuples in JSON.
    has_early_code = any(
        node["type"] in ("function-before", "function-wrap") or node.get("custom_init") for node in nodes
    )

    def validate(text: Json, strict: bool | None = True) -> Any:
        try:
            value = validate_json(text, strict=strict, by_alias=True, by_name=True)
        except ValidationError as error:
            if strict and has_early_code:
                return validate(text, strict=None)
            raise Misfit(_explain(error, secret)) from None
        if not strict or (at_risk is not None and at_risk(text)):
            _refuse_changes(decode(text), value, lenient=not strict, secret=secret)
        return value

    return validate


def _schema_nodes(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        if is_node := isinstance(schema.get("type"), str):
            yield schema
        schema = [part for key, part in schema.items() if not (is_node and key in ("default", "metadata"))]
    for part in schema if isinstance(schema, list | tuple) else ():
        yield from _schema_nodes(part)


def _hazard(node: dict[str, Any]) -> str | None:
    if node["type"] in ("literal", "enum"):
        choices = node.get("expected") or [member.value for member in node.get("members", ())]
        return _ANYTHING if any(isinstance(choice, int | float) for choice in choices) else None
    if "keys_schema" in node:
        return None if node["keys_schema"].get("type") in ("str", "any") else _ANYTHING
    return _HAZARDS.get(node["type"])


def _refuse_changes(sent: Any, built: Any, *, lenient: bool, secret: bool) -> None:
    """Raises Misfit if pydantic altered a value. Changes that only a user's validator makes are allowed."""
    if type(sent) is bytes and not isinstance(built, bytes | bytearray) and not secret:
        raise Misfit(f"bytes would be changed to {type(built).__name__}")
    if sent is built:
        return
    if isinstance(built, RootModel):
        built = built.root
    if isinstance(built, Enum):
        built = built.value
    if isinstance(sent, list | dict):
        for part, built_part in _pairs(sent, built):
            _refuse_changes(part, built_part, lenient=lenient, secret=secret)
    elif type(sent) not in BY_TYPE and _is_changed(sent, built, lenient):
        if secret:
            raise Misfit(f"a hidden value would be changed to fit {type(built).__name__}")
        raise Misfit(f"{_shorten(recode(sent))} would be changed to {_shorten(repr(built))}")


def _is_changed(sent: Any, built: Any, lenient: bool) -> bool:
    if isinstance(built, date | time | timedelta):
        if not isinstance(sent, str):
            return lenient
        return bool(_NUMBER.fullmatch(sent) or re.search(_FINER_THAN_MICROSECONDS, sent))
    if not isinstance(built, int | float) or sent is None:
        return False
    if isinstance(sent, str):
        return lenient
    if isinstance(sent, bool) != isinstance(built, bool):
        return True
    return isinstance(sent, int) and built != sent and built == float(sent)


def _pairs(sent: list[Any] | dict[str, Any], built: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(sent, list):
        if isinstance(built, set | frozenset):
            if len(built) < len(sent):
                raise Misfit("the array has repeated elements, which a set would merge")
            for part in sent:
                if type(part) is int and part not in built and float(part) in built:
                    yield part, float(part)
        elif isinstance(built, list | tuple) and len(built) == len(sent):
            yield from zip(sent, built, strict=True)
    elif isinstance(built, BaseModel):
        for name, field in type(built).model_fields.items():
            key = field.validation_alias if isinstance(field.validation_alias, str) else name
            if key in sent or name in sent:
                yield sent[key if key in sent else name], getattr(built, name)
    elif dataclasses.is_dataclass(built):
        yield from ((part, getattr(built, key, None)) for key, part in sent.items())
    elif isinstance(built, dict):
        if all(type(key) is str for key in built):
            yield from ((part, built.get(key)) for key, part in sent.items())
        elif len(built) < len(sent):
            raise Misfit("two of the object's keys would become the same key")
        else:
            yield from zip(sent.values(), built.values(), strict=False)


def _explain(error: ValidationError, secret: bool, skipped: int = 0) -> str:
    """`skipped` is how many levels were put around the value."""
    problems = []
    for each in error.errors(include_url=False)[:_SHOWN_ERRORS]:
        path = each["loc"][skipped:]
        place = f"at {_shorten('.'.join(map(str, path)))}: " if path else ""
        got = "" if secret or each["type"] == "missing" else f" (got {_describe(each['input'])})"
        problems.append(f"{place}{each['msg']}{got}")
    if error.error_count() > _SHOWN_ERRORS:
        problems.append(f"and {error.error_count() - _SHOWN_ERRORS} more")
    return "; ".join(problems)


def _describe(value: Any) -> str:
    return _shorten(repr(value[:100] if type(value) is bytes else value))


def _shorten(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."
