"""Turns pydantic's errors into one message, in terms of the request as the user wrote it."""

from typing import Any, Final, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel, ValidationError

from ..messages import show, show_path, suggest
from .serialize import CONFIG_KEYS

# The builder's words, and other tools', that are too far from ours for a guess by spelling.
_SYNONYMS: Final = {
    "after": "depends_on",
    "needs": "depends_on",
    "task": "task_name",
    "items_from": "path",
    "sleep": "sleep_secs",
    "duration": "sleep_secs",
    "backoff": "retry_backoff",
    "if": "when",
}
_EXPECTED: Final = {
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
}


class _Place(NamedTuple):
    steps: list[str]
    """The names of the steps that it is in, outermost first."""
    path: list[str | int]
    """The path within the innermost of those steps."""
    model: type[BaseModel]
    annotation: Any


def explain(error: ValidationError, model: type[BaseModel], data: object, what: str) -> str:
    """One problem, with its place. `data` is what `model` refused, and `what` names it."""
    problems = error.errors(include_url=False, include_context=False)
    # A misspelt key also makes the right one missing, and is the better thing to report.
    problems = [each for each in problems if each["type"] == "extra_forbidden"] or problems
    # A union reports an error for each alternative. The one with the longest path is the most useful.
    located = [(each, _locate(each["loc"], model, data)) for each in problems[:8]]
    first = located[0][1]
    problem, place = max(
        (each for each in located if each[1].steps == first.steps and _starts(each[1].path, first.path)),
        key=lambda each: len(each[1].path),
    )
    kind, given, path = problem["type"], problem["input"], place.path
    steps = [f"step {show(name)}: " for name in place.steps]
    within = "".join([*(f"in the workflow of {step}" for step in steps[:-1]), *steps[-1:]])

    if kind == "recursion_loop":
        return f"{what} is nested too deeply"
    if kind == "invalid_key" or problem["loc"][-1:] == ("[key]",):
        return f"{within}{show_path(path[:-1]) or what} has a key that is not a string, {show(given)}"
    if kind in ("extra_forbidden", "missing"):
        key, holder = path[-1], f" in {show_path(path[:-1])}" if path[:-1] else ""
        if kind == "missing":
            return f"{within or f'{what}: '}the key {show(key)} is missing{holder}"
        return f"{within}unknown key {show(key)}{holder}{_suggest_key(str(key), place.model)}"
    subject = f"{within}{show_path(path) or what}"
    if kind == "literal_error":
        literals = [each for each in _parts(place.annotation) if get_origin(each) is Literal]
        words = [word for literal in literals for word in get_args(literal)]
        return f"{subject} cannot be {show(given)}{suggest(given, words)}"
    if kind in _EXPECTED:
        arms = [each["type"] for each, other in located if other[:2] == place[:2]]
        expected = ", or ".join(_EXPECTED[arm] for arm in arms if arm in _EXPECTED)
        return f"{subject} must be {expected}, not {'null' if given is None else show(given)}"
    return f"{subject}: {problem['msg']}"


def _starts(path: list[str | int], start: list[str | int]) -> bool:
    return path[: len(start)] == start


def _locate(location: tuple[str | int, ...], model: type[BaseModel], data: object) -> _Place:
    steps: list[str] = []
    path: list[str | int] = []
    annotation: Any = model
    for part in location:
        if isinstance(part, str):
            inner = next((each for each in _parts(annotation) if _is_model(each)), None)
            if inner is None:
                continue  # It names an arm of a union.
            model, annotation = inner, _annotations(inner).get(part)
        data = _member(data, part)
        path.append(part)
        if path[-2:-1] == ["steps"] and isinstance(name := _member(data, "name"), str):
            steps.append(name)
            path = []
    return _Place(steps, path, model, annotation)


def _suggest_key(key: str, model: type[BaseModel]) -> str:
    valid = _annotations(model)
    if _SYNONYMS.get(key) in valid:
        return f"; did you mean {_SYNONYMS[key]!r}?"
    if "config" in valid and key in CONFIG_KEYS.keys() | CONFIG_KEYS.values():
        return f"; did you mean 'config.{CONFIG_KEYS.get(key, key)}'?"
    return suggest(key, valid)


def _annotations(model: type[BaseModel]) -> dict[str, Any]:
    model.model_rebuild()  # Resolves the forward references of a model that was only ever used nested.
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _parts(annotation: Any) -> list[Any]:
    """An annotation and everything inside it."""
    parts = [annotation]
    for part in parts:
        parts.extend(get_args(part))
    return parts


def _is_model(annotation: Any) -> bool:
    return (
        isinstance(annotation, type) and get_origin(annotation) is None and issubclass(annotation, BaseModel)
    )


def _member(data: object, key: str | int) -> object:
    if isinstance(data, dict):
        return data.get(key)
    return data[key] if isinstance(data, list) and isinstance(key, int) else None
