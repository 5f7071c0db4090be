"""Puts pydantic's complaints about a request in the words of the one who wrote it."""

from typing import Any, Final, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError

from .wording import show, show_path, suggest
from .writing import CONFIG_KEYS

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


def explain(error: ValidationError, model: type[BaseModel], data: object, what: str) -> str:
    """One problem, with its place. `data` is what `model` refused, and `what` names it."""
    problems = error.errors(include_url=False, include_context=False)
    # A misspelt key also makes the right one missing, and is the better thing to report.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    kind, given = problem["type"], problem["input"]
    if kind == "recursion_loop":
        return f"{what} is nested too deeply"

    steps: list[str] = []
    path: list[str | int] = []
    holder = model
    annotation: Any = model
    for part in problem["loc"]:
        if isinstance(part, str):
            inner = next((each for each in _parts(annotation) if _is_model(each)), None)
            if inner is None:
                break  # The rest names the arms of a union.
            holder, annotation = inner, _annotations(inner).get(part)
        data = _member(data, part)
        path.append(part)
        name = _member(data, "name")
        if path[-2:-1] == ["steps"] and isinstance(name, str):
            steps.append(f"step {show(name)}: ")
            path = []
    within = "".join([*(f"in the workflow of {step}" for step in steps[:-1]), *steps[-1:]])

    if kind in ("extra_forbidden", "missing"):
        key, place = path[-1], f" in {show_path(path[:-1])}" if path[:-1] else ""
        if kind == "missing":
            return f"{within or f'{what}: '}the key {show(key)} is missing{place}"
        return f"{within}unknown key {show(key)}{place}{_suggest_key(str(key), holder)}"
    subject = f"{within}{show_path(path) or what}"
    if kind == "literal_error":
        words = [
            word for each in _parts(annotation) if get_origin(each) is Literal for word in get_args(each)
        ]
        return f"{subject} cannot be {show(given)}{suggest(given, words)}"
    if kind in _EXPECTED:
        arms = [
            each for each in problems if each["loc"][:-1] == problem["loc"][:-1] and each["input"] is given
        ]
        is_union = bool(path) and problem["loc"][-1] != path[-1]
        expected = [_EXPECTED[arm["type"]] for arm in arms if arm["type"] in _EXPECTED] if is_union else []
        return f"{subject} must be {', or '.join(expected) or _EXPECTED[kind]}, not {show(given)}"
    return f"{subject}: {problem['msg']}"


def _suggest_key(key: str, model: type[BaseModel]) -> str:
    valid = _annotations(model)
    if _SYNONYMS.get(key) in valid:
        return f"; did you mean {_SYNONYMS[key]!r}?"
    if "config" in valid and key in CONFIG_KEYS.keys() | CONFIG_KEYS.values():
        return f"; did you mean 'config.{CONFIG_KEYS.get(key, key)}'?"
    return suggest(key, valid)


def _annotations(model: type[BaseModel]) -> dict[str, Any]:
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
