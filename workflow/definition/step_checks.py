"""One step before it has a place in a graph, and every rule that can be checked on it alone.

The builder and the wire form both make their steps here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, get_args

from ..errors import InvalidInput, WorkflowError
from ..messages import past_limit, show, suggest
from ..options import Options, check_choice, check_integer, check_name, check_options, seconds
from ..size_limits import Limits
from ..state.context import PARENT
from ..values.codec import decode, encode, encode_object
from .definition import Condition, Kind, Policy
from .predicate import Predicate, read_path
from .task_spec import Declared, TaskDeclaration
from .when import When, check_comparable

if TYPE_CHECKING:
    from .definition import Definition

_LARGEST_COUNT: Final = 2**31 - 1

_FLOW: Final = ("after", "condition", "when", "on_failure", "metadata")
_JOB_OPTIONS: Final = tuple(Options.__annotations__)
_JOB: Final = ("task", "args", "payload", *_JOB_OPTIONS)
_ITEMS: Final = ("items_from", "item_key", "max_items", "max_parallel", "tolerate")
_PLAIN_ONLY: Final = ("compensate", "compensate_failed", "cache", "gathers")

# By kind, and whether the step starts child runs: what to call it, and the settings that it takes.
_KINDS: Final[dict[tuple[Kind, bool], tuple[str, tuple[str, ...]]]] = {
    ("task", False): ("a plain step", (*_FLOW, *_JOB, *_PLAIN_ONLY)),
    ("fan_out", False): ("a fan-out", (*_FLOW, *_JOB, *_ITEMS)),
    ("fan_out", True): ("a fan-out of a workflow", (*_FLOW, "payload", *_ITEMS)),
    ("fan_in", False): ("a fan-in", (*_FLOW, *_JOB)),
    ("gate", False): ("a gate", (*_FLOW, "timeout", "on_timeout", "message")),
    ("sleep", False): ("a sleep", (*_FLOW, "duration")),
    ("sub_workflow", True): ("a sub-workflow", (*_FLOW, "payload")),
}
_SETTINGS: Final = frozenset(name for _, names in _KINDS.values() for name in names)


@dataclass(slots=True)
class Draft:
    name: str
    kind: Kind
    after: tuple[str, ...] = ()
    gathers: tuple[str, ...] | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """Those of a StepSpec's fields that were set and that name no other step."""
    child: "Definition | None" = None
    task: Declared | None = None
    compensator: Declared | None = None
    """Tasks are asked for their declarations as late as can be, when what they use has been defined."""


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
    try:
        draft = Draft(check_name(name, "its name"), kind)
        described, allowed = _KINDS[kind, has_child]
        spelling = spelling or {}
        options = {}
        for key, value in settings.items():
            if key not in _SETTINGS:
                hint = suggest("after" if key == "depends_on" else key, allowed)
                raise InvalidInput(f"unknown option {show(key)}{hint}")
            if value is None or (value is False and key in _PLAIN_ONLY):
                continue
            what = spelling.get(key, key)
            if key not in allowed:
                reason = "; only a plain step does" if key in _PLAIN_ONLY else ""
                raise InvalidInput(f"{described} takes no {what}{reason}")
            if key in _JOB_OPTIONS and kind != "gate":
                options[key] = value
            else:
                _READERS[key](draft, value, what, limits)
        if options:
            draft.fields["options"] = check_options(options, spelling)
        _check_whole(draft, "task" in allowed)
    except InvalidInput as error:
        raise WorkflowError(f"step {show(name)}: {error}") from error.__cause__
    return draft


def _check_whole(draft: Draft, runs_a_task: bool) -> None:
    fields = draft.fields
    if runs_a_task and "task" not in fields:
        raise InvalidInput("it needs a task")
    if draft.kind == "sleep" and "duration" not in fields:
        raise InvalidInput("a sleep needs a duration")
    if "compensate_failed" in fields and "compensate" not in fields:
        raise InvalidInput("compensate_failed needs a compensate task")
    if fields.get("on_timeout") == "approve" and "duration" not in fields:
        raise InvalidInput("on_timeout needs a timeout")
    if fields.get("condition") == "on_failure" and not draft.after:
        raise InvalidInput("its condition is 'on_failure', but it follows no step, so it could never run")
    if draft.kind == "fan_out" and "items_path" not in fields and len(draft.after) != 1:
        raise InvalidInput(
            f"a fan-out that follows {len(draft.after)} steps needs a path to its items "
            "(items_from, or fan_out.path in a file)"
        )


def step_names(value: object, what: str) -> tuple[str, ...]:
    if isinstance(value, str):
        return (check_name(value, what),)
    if isinstance(value, list | tuple):
        return tuple([check_name(name, f"each name in {what}") for name in value])
    raise InvalidInput(f"{what} must be a step's name or a list of names, not {show(value)}")


def _read_after(draft: Draft, value: object, what: str, limits: Limits) -> None:
    draft.after = tuple(dict.fromkeys(step_names(value, what)))


def _read_gathers(draft: Draft, value: object, what: str, limits: Limits) -> None:
    draft.gathers = step_names(value, what)


def _named_task(value: Any, what: str) -> tuple[str, Declared | None]:
    if isinstance(value, str):
        return check_name(value, what), None
    declaration = getattr(value, "declaration", None)
    if isinstance(declaration, TaskDeclaration):
        return check_name(declaration.name, what), value
    hint = "; decorate the function with @app.task" if callable(value) else ""
    raise InvalidInput(f"{what} must be a task or a task's name, not {show(value)}{hint}")


def _read_task(draft: Draft, value: object, what: str, limits: Limits) -> None:
    draft.fields["task"], draft.task = _named_task(value, what)


def _read_compensate(draft: Draft, value: object, what: str, limits: Limits) -> None:
    draft.fields["compensate"], draft.compensator = _named_task(value, what)


def _read_compensate_failed(draft: Draft, value: object, what: str, limits: Limits) -> None:
    if value is not True:
        raise InvalidInput(f"{what} must be True or False, not {show(value)}")
    draft.fields["compensate_failed"] = True


def _read_cache(draft: Draft, value: Any, what: str, limits: Limits) -> None:
    draft.fields["cache"] = True
    if value is not True:
        draft.fields["cache_ttl"] = seconds(value, f"{what}, as a time to live,", positive=True)


def _read_args(draft: Draft, value: object, what: str, limits: Limits) -> None:
    if not isinstance(value, list | tuple):
        raise InvalidInput(f"{what} must be a list, not {show(value)}")
    if value:
        draft.fields["args"] = encode(value, what, limits)


def _read_when(draft: Draft, value: object, what: str, limits: Limits) -> None:
    if not isinstance(value, When | Mapping):
        raise InvalidInput(f"{what} must be a dict or a test made with at(...), not {show(value)}")
    tree = value.tree if isinstance(value, When) else value
    draft.fields["when"] = Predicate(decode(encode(tree, what, limits)))
    check_comparable(tree, what)


def _read_items_from(draft: Draft, value: object, what: str, limits: Limits) -> None:
    if isinstance(value, list | tuple) and value and not isinstance(value[0], str):
        raise InvalidInput(
            f"{what} is a path to an array in the context, not the items: "
            f"put {show(value)} in the context, and give its name"
        )
    draft.fields["items_path"] = read_path(decode(encode(value, what, limits)), what)


def _item_key(value: Any, what: str, limits: Limits) -> str:
    if value in ("_context", "_index", PARENT):
        raise InvalidInput(f"{what} cannot be {show(value)}, which the engine sets")
    return check_name(value, what)


def _max_items(value: object, what: str, limits: Limits) -> int:
    count = check_integer(value, what, 1, _LARGEST_COUNT)
    if count > limits.fan_out_items:
        raise InvalidInput(
            f"{what} is {count:,}: {past_limit('fan_out_items', limits.fan_out_items, 'items')}"
        )
    return count


def _message(value: object, what: str, limits: Limits) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be a string, not {show(value)}")
    return str(decode(encode(value, what, limits)))


_Reader = Callable[[Draft, Any, str, Limits], None]


def _sets(name: str, check: Callable[[Any, str, Limits], object]) -> _Reader:
    def read(draft: Draft, value: object, what: str, limits: Limits) -> None:
        draft.fields[name] = check(value, what, limits)

    return read


def _sets_choice(name: str, choices: tuple[str, ...]) -> _Reader:
    return _sets(name, lambda value, what, _: check_choice(value, what, choices))


def _sets_count(name: str, least: int) -> _Reader:
    return _sets(name, lambda value, what, _: check_integer(value, what, least, _LARGEST_COUNT))


_READERS: Final[dict[str, _Reader]] = {
    "after": _read_after,
    "condition": _sets_choice("condition", get_args(Condition)),
    "when": _read_when,
    "on_failure": _sets_choice("on_failure", get_args(Policy)),
    "metadata": _sets("metadata", encode_object),
    "task": _read_task,
    "args": _read_args,
    "payload": _sets("payload", encode_object),
    "gathers": _read_gathers,
    "compensate": _read_compensate,
    "compensate_failed": _read_compensate_failed,
    "cache": _read_cache,
    "items_from": _read_items_from,
    "item_key": _sets("item_key", _item_key),
    "max_items": _sets("max_items", _max_items),
    "max_parallel": _sets_count("max_parallel", 1),
    "tolerate": _sets_count("tolerate", 0),
    "duration": _sets("duration", lambda value, what, _: seconds(value, what)),
    "timeout": _sets("duration", lambda value, what, _: seconds(value, what, positive=True)),
    "on_timeout": _sets_choice("on_timeout", ("reject", "approve")),
    "message": _sets("message", _message),
}
