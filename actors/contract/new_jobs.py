"""From what a caller passes to `enqueue` to checked requests."""

from collections.abc import Coroutine, Iterable, Mapping, Sequence
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Any, Unpack

from ...workflow.definition.call import BoundCall, Buildable
from ...workflow.definition.definition import EMPTY_OBJECT
from ...workflow.definition.task_spec import Declared
from ...workflow.errors import InvalidInput
from ...workflow.messages import show, suggest
from ...workflow.options import Duration, Options, check_name, check_options, seconds
from ...workflow.rules.keys import KeyOptions, keyed
from ...workflow.search_tags import Tags, encode_tags
from ...workflow.size_limits import Limits
from ...workflow.values.codec import decode, encode, encode_object
from .requests import NewJob, check_key


class EnqueueOptions(Options, KeyOptions, total=False):
    """What `enqueue` takes beside the task and the payload. None means not set."""

    args: Sequence[Any] | None
    delay: Duration | None
    run_at: datetime | None
    idempotency_key: str | None
    metadata: Mapping[str, Any] | None
    tags: Tags | None


def new_jobs(
    task: BoundCall | Declared | str,
    payloads: Iterable[Any],
    limits: Limits,
    apart: bool = True,
    /,
    **options: Unpack[EnqueueOptions],
) -> list[NewJob]:
    """One job for each payload (None is an empty one). Raises InvalidInput.

    An idempotency key here is one job's. That of a batch goes to the service, beside the jobs.
    With `apart`, the caller must pass the jobs through `store_jobs`.
    """
    if isinstance(task, BoundCall):
        if payloads not in ((None,), [None]) or options.get("args") is not None:
            raise InvalidInput("a bound call has its arguments already: give it no payload or args")
        payloads, options["args"] = (task.values,), task.args or None
        task = task.task()
    name = task_name(task)
    if isinstance(payloads, str | bytes | Mapping) or not isinstance(payloads, Iterable):
        raise InvalidInput(f"payloads must be a list with one for each job, not {type(payloads).__name__}")
    for option in options:
        if option not in EnqueueOptions.__annotations__:
            hint = suggest(option, EnqueueOptions.__annotations__)
            raise InvalidInput(f"unknown option {show(option)} (a task's values go in its payload){hint}")
    args, key = options.pop("args", None), options.pop("idempotency_key", None)
    delay, due_at = start_time(options.pop("delay", None), options.pop("run_at", None))
    metadata = options.pop("metadata", None)
    tags = encode_tags(options.pop("tags")) if "tags" in options else None
    turn_taking = None
    if options:
        policy = options.pop("on_conflict", None), options.pop("debounce", None)
        delayed = bool(delay) or due_at is not None
        turn_taking = keyed(options.pop("key", None), *policy, options.pop("debounce_max", None), delayed)
    if args is not None and not isinstance(args, list | tuple):
        raise InvalidInput(f"args must be a list or a tuple, not {type(args).__name__}")
    shared = (
        check_options(options) if options else (),
        None if args is None else encode(list(args) if type(args) is tuple else args, "args", limits, apart),
        delay,
        due_at,
        check_key(key),
        EMPTY_OBJECT if metadata is None else encode_object(metadata, "the metadata", limits),
        None,
        None,
        tags,
    )
    check = None if isinstance(task, str) else task.payload_check(len(args) if args else 0)
    jobs: list[NewJob] = []
    for payload in payloads:
        try:
            text = EMPTY_OBJECT if payload is None else encode_object(payload, "the payload", limits, apart)
            if check is not None:
                check((payload if type(payload) is dict else decode(text)).keys())
        except InvalidInput as error:
            if jobs:
                raise type(error)(f"payloads[{len(jobs)}]: {error}") from None
            raise
        jobs.append(job := NewJob(name, text, *shared))
        job.keyed = turn_taking
    if key is not None and len(jobs) > 1:
        raise InvalidInput("several jobs cannot share one idempotency key: all but the first would be lost")
    return jobs


def called(task: BoundCall | Declared | str) -> Declared | str:
    return task.task() if isinstance(task, BoundCall) else task


def task_name(task: Declared | str) -> str:
    if isinstance(task, str):
        return check_name(task, "the task's name")
    try:
        return task.declaration.name
    except AttributeError:
        cure = "decorate it with @app.task, or give a name"
        if isinstance(task, BoundCall):
            cure = "give the task itself, without bind()"
        elif isinstance(task, Buildable):
            cure = "start a workflow with submit()"
        elif isinstance(task, Coroutine):
            cure = "write task.bind(...) in place of task(...)"
        raise InvalidInput(f"{task!r} is not a task: {cure}") from None


def start_time(
    delay: Duration | None, run_at: datetime | None, what: str = "delay"
) -> tuple[float, float | None]:
    """A job's `delay` and `run_at`. `what` is the caller's name for the delay."""
    if run_at is None:
        return 0 if delay is None else seconds(delay, what), None
    if delay is not None:
        raise InvalidInput(f"give {what} or run_at, not both")
    if not isinstance(run_at, datetime):
        raise InvalidInput(f"run_at must be a datetime, not {type(run_at).__name__}")
    if run_at.utcoffset() is None:
        raise InvalidInput("run_at has no time zone: give it one, as in datetime.now(UTC) or .astimezone()")
    # The first and last years of a datetime do not all survive the trip to a timestamp and back.
    if not MINYEAR < run_at.year < MAXYEAR:
        raise InvalidInput(f"run_at must be in the years {MINYEAR + 1} to {MAXYEAR - 1}, not {run_at.year}")
    return 0, run_at.timestamp()
