"""What an annotation is made of: the classes in it, and their fields."""

import dataclasses
from collections.abc import Iterator
from typing import Any, get_args, get_origin, get_type_hints


def parts_of(annotation: Any) -> Iterator[Any]:
    """Its type arguments, and the type that an alias, a NewType or a TypeVar stands for."""
    yield from get_args(annotation)
    for name in ("__value__", "__supertype__", "__bound__"):
        if (part := getattr(annotation, name, None)) is not None:
            yield part


def fields_of(annotation: Any) -> dict[str, Any]:
    """By JSON key, the annotations in a model, dataclass, TypedDict or NamedTuple. May raise NameError."""
    kind = get_origin(annotation) or annotation
    if not isinstance(kind, type):
        return {}
    if hasattr(kind, "__pydantic_fields__"):
        if not getattr(kind, "__pydantic_complete__", True) and hasattr(kind, "model_rebuild"):
            kind.model_rebuild()
        return {
            key: field.annotation
            for name, field in kind.__pydantic_fields__.items()
            for key in (name, *_alias_keys(field.validation_alias))
        }
    return get_type_hints(kind) if dataclasses.is_dataclass(kind) or issubclass(kind, dict | tuple) else {}


def _alias_keys(alias: Any) -> list[str]:
    choices = getattr(alias, "choices", [alias] if alias else [])
    return [each if isinstance(each, str) else each.path[0] for each in choices]


def holds_secrets(annotation: Any) -> bool:
    """Whether any part is one of pydantic's secret types, or sets `hide_input_in_errors`.

    An error then shows no value at all: one about an outer part would show the secret inside it, and a
    secret under a misspelt key belongs to no field.
    """
    from pydantic import Secret, SecretBytes, SecretStr

    waiting, seen = [annotation], {}
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen[id(each)] = each
        if isinstance(kind := get_origin(each) or each, type):
            config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
            if issubclass(kind, Secret | SecretStr | SecretBytes) or config.get("hide_input_in_errors"):
                return True
        try:
            waiting += (*parts_of(each), *fields_of(each).values())
        except NameError:  # A field that cannot be resolved here might be a secret.
            return True
    return False
