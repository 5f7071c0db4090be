"""Checks one step by itself, before it has a place in a graph. The builder and the parser both use this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, get_args

from ..errors import InvalidInput, WorkflowError
from ..kinds import KINDS, PLAIN_ONLY
from ..messages import show, suggest
from ..options import check_choice, check_name, check_options, seconds
from ..size_limits import Limits
from ..values.codec import Json, decode, encode, encode_object
from .call import BoundCall, Buildable
from .definition import Condition, Definition, Policy
from .predicate import Predicate
from .step_kind import Kind, Settings, StepKind
from .task_spec import Declared, TaskDeclaration
from .when import When, check_comparable

_COMMON: Final = ("after", "condition", "when", "on_failure", "metadata")
_ALLOWED: Final = {
    name: (*_COMMON, *traits.shared_settings, *traits.own_settings) for name, traits in KINDS.items()
}
_KNOWN: Final = frozenset().union(*_ALLOWED.values())


@dataclass(slots=True)
class Draft:
    """A checked step that still refers to other steps by name."""

    name: str
    traits: StepKind
    after: tuple[str, ...]
    gathers: tuple[str, ...] | None
    fields: dict[str, Any]
    """The other `StepSpec` fields that were set."""
    task: Declared | None
    compensator: Declared | None
    """Their declarations are read only at build time, when the names that they use have been defined."""
    child: Definition | None = None


def draft_step(
    name: str,
    kind: Kind,
    settings: Mapping[str, Any],
    limits: Limits,
    *,
    has_child: bool = False,
    spelling: Mapping[str, str] | None = None,
) -> Draft:
    """`settings` has the builder's names, with None for not set; `spelling` has the user's, for errors."""
    traits, allowed, spelling = KINDS[kind], _ALLOWED[kind], spelling or {}
    noun, required = traits.noun, traits.required
    if has_child and required == "task":  # The child workflow takes the task's place.
        noun, required, allowed = f"{noun} of a workflow", None, (*_COMMON, "payload", *traits.own_settings)
    try:
        checked_name = check_name(name, "its name")
        fields: dict[str, Any] = {}
        job_options = {}
        for key, value in settings.items():
            if key not in _KNOWN:
                hint = suggest("after" if key == "depends_on" else key, allowed)
                raise InvalidInput(f"unknown option {show(key)}{hint}")
            if value is None or (value is False and key in PLAIN_ONLY):
                continue
            what = spelling.get(key, key)
            if key not in allowed:
                reason = "; only a plain step does" if key in PLAIN_ONLY else ""
                raise InvalidInput(f"{noun} takes no {what}{reason}")
            if setting := traits.own_settings.get(key) or _SHARED.get(key):
                field, check = setting
                fields[field] = check(value, what, limits)
            else:
                job_options[key] = value
        if job_options:
            fields["options"] = check_options(job_options, spelling)
        if "cache_ttl" in fields:
            fields["cache"] = True
        if required is not None and required not in fields:
            raise InvalidInput(f"{'it' if required == 'task' else noun} needs a {required}")
        after, gathers = fields.pop("after", ()), fields.pop("gathers", None)
        _check_together(traits, fields, after)
    except InvalidInput as error:
        raise WorkflowError(f"step {show(name)}: {error}") from error.__cause__
    task, compensator = _declared(settings, fields, "task"), _declared(settings, fields, "compensate")
    return Draft(checked_name, traits, after, gathers, fields, task, compensator)


def _declared(settings: Mapping[str, Any], fields: dict[str, Any], key: str) -> Declared | None:
    """The task object given for the setting, unless only its name was."""
    return settings[key] if key in fields and not isinstance(settings[key], str) else None


def _check_together(traits: StepKind, fields: dict[str, Any], after: tuple[str, ...]) -> None:
    if "compensate_failed" in fields and "compensate" not in fields:
        raise InvalidInput("compensate_failed needs a compensate task")
    if fields.get("on_timeout") == "approve" and "duration" not in fields:
        raise InvalidInput("on_timeout needs a timeout")
    if traits.name == "sleep" and ("duration" in fields) == ("until" in fields):
        both = "until" in fields
        raise InvalidInput(f"a sleep needs a duration or a time to sleep until{', not both' if both else ''}")
    if fields.get("condition") == "on_failure" and not after:
        raise InvalidInput("its condition is 'on_failure', but it follows no step, so it could never run")
    if traits.fans_out and "items_path" not in fields and len(after) != 1:
        raise InvalidInput(
            f"a fan-out that follows {len(after)} steps needs a path to its items "
            "(items_from, or fan_out.path in a file)"
        )


def step_names(value: object, what: str) -> tuple[str, ...]:
    if isinstance(value, str):
        return (check_name(value, what),)
    if isinstance(value, list | tuple):
        return tuple([check_name(name, f"each name in {what}") for name in value])
    raise InvalidInput(f"{what} must be a step's name or a list of names, not {show(value)}")


def _task_name(value: object, what: str, limits: Limits) -> str:
    if isinstance(value, str):
        return check_name(value, what)
    declaration = getattr(value, "declaration", None)
    if isinstance(declaration, TaskDeclaration):
        return check_name(declaration.name, what)
    hint = ""
    if isinstance(value, BoundCall):
        hint = "; leave out bind(), and give any values as payload="
    elif isinstance(value, Buildable):
        hint = "; a step starts a workflow with sub_workflow()"
    elif callable(value):
        hint = "; decorate the function with @app.task"
    raise InvalidInput(f"{what} must be a task or a task's name, not {show(value)}{hint}")


def _flag(value: object, what: str, limits: Limits) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{what} must be True or False, not {show(value)}")
    return value


def _cache_ttl(value: Any, what: str, limits: Limits) -> float | None:
    return None if value is True else seconds(value, f"{what}, as a time to live,", positive=True)


def _args(value: object, what: str, limits: Limits) -> Json | None:
    if not isinstance(value, list | tuple):
        raise InvalidInput(f"{what} must be a list, not {show(value)}")
    return encode(value, what, limits) if value else None


def _when(value: object, what: str, limits: Limits) -> Predicate:
    if not isinstance(value, When | Mapping):
        raise InvalidInput(f"{what} must be a dict or a test made with at(...), not {show(value)}")
    tree = value.tree if isinstance(value, When) else value
    predicate = Predicate(decode(encode(tree, what, limits)))
    check_comparable(tree, what)
    return predicate


_SHARED: Final[Settings] = {
    "after": ("after", lambda value, what, _: tuple(dict.fromkeys(step_names(value, what)))),
    "condition": ("condition", lambda value, what, _: check_choice(value, what, get_args(Condition))),
    "when": ("when", _when),
    "on_failure": ("on_failure", lambda value, what, _: check_choice(value, what, get_args(Policy))),
    "metadata": ("metadata", encode_object),
    "task": ("task", _task_name),
    "args": ("args", _args),
    "payload": ("payload", encode_object),
    "gathers": ("gathers", lambda value, what, _: step_names(value, what)),
    "compensate": ("compensate", _task_name),
    "compensate_failed": ("compensate_failed", _flag),
    "cache": ("cache_ttl", _cache_ttl),
}
