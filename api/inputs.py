"""From the arguments of `Engine` and `Client` to checked runs, schedules and filters."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, TypeAlias, TypedDict, TypeGuard, TypeVar, Unpack, get_args

from .actors.contract.new_jobs import EnqueueOptions, new_jobs, task_name
from .actors.contract.registered import Registered
from .actors.contract.requests import JobFilter, NewJob, NewRun, NewSchedule, Paging, RunFilter, members_bytes
from .actors.flows.function import WorkflowFunction
from .actors.leader.schedule import check_schedule
from .actors.values.transfer import is_large
from .workflow.definition.call import BoundCall, Buildable, unchanged
from .workflow.definition.inputs import check_given
from .workflow.definition.task_spec import Declared, TaskDeclaration
from .workflow.errors import InvalidInput
from .workflow.messages import bare, past_limit, show, suggest
from .workflow.options import Options, check_name
from .workflow.rules.keys import KeyOptions
from .workflow.search_tags import Tags, encode_tags
from .workflow.size_limits import Limits
from .workflow.state.states import JobState, RunState, RunStatus
from .workflow.values import tags
from .workflow.values.codec import byte_length, encode_members, encode_object

Target: TypeAlias = BoundCall | Declared | str | Buildable
F = TypeVar("F", bound=Paging)


class SubmitOptions(KeyOptions, total=False):
    """The keywords of `submit`, for the type of its blocking form."""

    metadata: Any
    tags: Tags | None
    queue: str | None
    idempotency_key: str | None
    transaction: object


def new_run(
    workflow: BoundCall | Buildable,
    limits: Limits,
    context: Any = None,
    metadata: Any = None,
    queue: str | None = None,
    idempotency_key: str | None = None,
    apart: bool = False,
) -> NewRun:
    """With `apart`, the caller must store the large values of its context."""
    if isinstance(workflow, BoundCall):
        if context is not None:
            raise InvalidInput("a bound call has its arguments already: give it no context")
        context, workflow = workflow.values, workflow.workflow()
    if not hasattr(workflow, "build"):
        if hasattr(workflow, "declaration"):
            raise InvalidInput(f"{workflow!r} is not a workflow: start a task with enqueue()")
        raise InvalidInput(f"expected a Workflow or a built definition, not {type(workflow).__name__}")
    run = NewRun(
        workflow.build(),
        {} if context is None else encode_members(context, "the context", limits, apart),
        None if metadata is None else encode_object(metadata, "the metadata", limits),
        queue,
        idempotency_key,
    ).checked()
    # Each is stored as one row. Over HTTP, the limit on a request's size bounds them instead.
    _check_whole("the workflow", byte_length(run.definition.graph_text), limits)
    members = run.definition.context | run.context
    # An outline that is left in a large value's place is no longer than the threshold.
    spared = sum(
        byte_length(text) - tags.LARGE_BYTES for text in members.values() if apart and is_large(text)
    )
    _check_whole("the context", members_bytes(members) - spared, limits)
    if isinstance(workflow, Registered):
        workflow.check_names(run.context)
    if run.definition.optional_values:
        _check_spelling(members, run.definition.optional_values)
    return run


def rebuilder_of(target: Target) -> Callable[[Any], Any]:
    """What turns its stored result into the type that it declares."""
    return target.rebuild if isinstance(target, BoundCall) else getattr(target, "rebuild_result", unchanged)


def jobs_of_calls(calls: Sequence[BoundCall], limits: Limits, options: EnqueueOptions) -> list[NewJob]:
    jobs: list[NewJob] = []
    for call in calls:
        try:
            if not isinstance(call, BoundCall):
                raise InvalidInput(f"expected what task.bind() gives, not {type(call).__name__}")
            jobs += new_jobs(call, (None,), limits, **options)
        except InvalidInput as error:
            raise type(error)(f"calls[{len(jobs)}]: {error}") from None
    return jobs


def _check_spelling(context: dict[str, str], optional: dict[str, str]) -> None:
    """A context may hold any key, but a misspelt one would silently leave a parameter at its default."""
    for key in context:
        if (meant := optional.get(bare(key), key)) not in context:
            raise InvalidInput(
                f"the context has {show(key)}, which no step names; did you mean {show(meant)}?"
            )


def _check_whole(what: str, size: int, limits: Limits) -> None:
    if size > limits.gathered_bytes:
        limit = past_limit("gathered_bytes", limits.gathered_bytes, "bytes")
        raise InvalidInput(f"{what} is {size:,} bytes as JSON: {limit}")


class ScheduleOptions(Options, total=False):
    """A task takes `payload`, `args` and a job's options; a workflow takes `context` and `queue`."""

    timezone: str | None
    overlap: Literal["allow", "skip"] | None
    catch_up: int | None
    tags: Tags | None
    metadata: Mapping[str, Any] | None
    payload: Any
    args: Sequence[Any] | None
    context: Any


_FOR_WORKFLOWS = ("timezone", "overlap", "catch_up", "tags", "metadata", "context", "queue")
_FOR_TASKS = sorted(ScheduleOptions.__optional_keys__ - {"context"})


def new_schedule(
    name: str, cron: str, target: Target, limits: Limits, **options: Unpack[ScheduleOptions]
) -> NewSchedule:
    """Raises InvalidInput."""
    name = check_name(name, "the schedule's name")
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    is_workflow = target.is_workflow if isinstance(target, BoundCall) else isinstance(target, Buildable)
    kind, known = ("workflow", _FOR_WORKFLOWS) if is_workflow else ("task", _FOR_TASKS)
    for key in given:
        if key not in known:
            other = {"payload": "context", "context": "payload"}.get(key, key)
            raise InvalidInput(f"the schedule of a {kind} has no option {show(key)}{suggest(other, known)}")
    plan = NewSchedule(name, cron, given.pop("timezone", "UTC"), given.pop("overlap", "allow"))
    plan.catch_up = given.pop("catch_up", 1)
    started: Any = target
    if is_workflow:
        search_tags = encode_tags(given.pop("tags", None))
        plan.run = new_run(started, limits, **given)
        plan.run.tags = search_tags
        if isinstance(target, WorkflowFunction):  # Or every firing would fail.
            check_given(target.name, target.caller.required, plan.run.context)
        plan.by_name = sorted(plan.run.context) if isinstance(target, Registered) else None
    else:
        (plan.job,) = new_jobs(started, [given.pop("payload", None)], limits, False, **given)
    check_schedule(plan)
    return plan


def may_name_workflow(target: Target, options: Mapping[str, Any]) -> TypeGuard[str]:
    """A schedule's target that is a name means the registered workflow, unless given a task's values."""
    is_for_task = options.get("payload") is not None or options.get("args") is not None
    return isinstance(target, str) and not is_for_task


def declarations_of(target: Target) -> Sequence[TaskDeclaration]:
    if isinstance(target, BoundCall):
        target = target.target
    if isinstance(target, Buildable):
        return target.build().declarations
    return () if isinstance(target, str) else (target.declaration,)


class PageOptions(TypedDict, total=False):
    created_after: datetime | None
    created_before: datetime | None
    limit: int
    offset: int
    cursor: str | None
    oldest_first: bool
    include_total: bool


class WorkListOptions(PageOptions, total=False):
    state: str | Collection[str] | None
    ended_after: datetime | None
    ended_before: datetime | None
    tags: Tags | None


class RunListOptions(WorkListOptions, total=False):
    name: str | None
    status: str | None
    parent_id: str | None
    top_level: bool
    blocked: bool
    key: str | None
    idempotency_key: str | None


class JobListOptions(WorkListOptions, total=False):
    task: Declared | str | None
    queue: str | None
    run_id: str | None
    key: str | None
    idempotency_key: str | None


class DeadLetterOptions(PageOptions, total=False):
    task: Declared | str | None
    queue: str | None
    replayed: bool | None


# A misspelt state would otherwise just match nothing.
_CHOICES: dict[tuple[type, str], type[StrEnum]] = {
    (RunFilter, "state"): RunState,
    (RunFilter, "status"): RunStatus,
    (JobFilter, "state"): JobState,
}


def make_filter(kind: type[F], options: Mapping[str, Any]) -> F:
    known: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    given = {name: value for name, value in options.items() if value is not None}
    if "task" in given:
        given["task"] = task_name(given["task"])
    for name, value in given.items():
        if name not in known:
            raise InvalidInput(f"there is no filter {name!r}{suggest(name, known)}")
        if name == "tags":
            given[name] = encode_tags(value)
            continue
        if name == "state":
            given[name] = _states(_CHOICES[kind, name], value)
            continue
        if not isinstance(value, known[name]):
            wanted, *_ = get_args(known[name]) or (known[name],)  # Without its `| None`.
            raise InvalidInput(f"{name} must be {wanted.__name__}, not {type(value).__name__}")
        if isinstance(value, datetime) and value.utcoffset() is None:
            raise InvalidInput(f"{name} has no time zone: give it one, as in datetime.now(UTC)")
        if choices := _CHOICES.get((kind, name)):
            given[name] = _chosen(name, choices, value)
    return kind(**given)


def _chosen(name: str, choices: type[StrEnum], value: object) -> str:
    if value not in list(choices):
        raise InvalidInput(f"{name} must be one of {', '.join(choices)}; not {value!r}")
    return str(value)


def _states(choices: type[StrEnum], given: object) -> list[str]:
    states = [given] if isinstance(given, str) else given
    if not isinstance(states, list | tuple | set | frozenset):
        raise InvalidInput(f"state must be str, or a list of them, not {type(given).__name__}")
    if not states:
        raise InvalidInput("state is an empty list, which nothing could match: leave it out for any state")
    return sorted({_chosen("state", choices, state) for state in states})
