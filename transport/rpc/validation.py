"""The engine trusts its requests, so every argument from the network passes through here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from typing import Any, Final, TypeAlias

import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError, create_model

from ...actors.contract import requests
from ...actors.contract.flows import Holding
from ...actors.contract.inspection import EventFilter, ItemState, JobsBy
from ...actors.contract.new_jobs import start_time
from ...actors.contract.outbox import OutboxEntry
from ...actors.contract.requests import AppProcess, NewJob, NewRun, NewSchedule, WorkerProfile, optional_name
from ...actors.contract.run_details import CallFilter
from ...actors.contract.service import Heartbeat
from ...actors.contract.streams import Output, Owner, checked_line
from ...actors.reports.contract import Action, Subject
from ...actors.telemetry.tracing import checked
from ...workflow.definition.definition import EMPTY_OBJECT, Definition
from ...workflow.definition.task_spec import Limit, TaskDeclaration
from ...workflow.errors import EncodingError, InvalidInput
from ...workflow.flows.reports import Report
from ...workflow.formats.parse import WireModel, from_json
from ...workflow.json_pieces import IN_PIECES, PIECE_BYTES
from ...workflow.messages import show, show_path
from ...workflow.options import check_integer, check_name, check_options, check_queue_name, seconds
from ...workflow.rules.keys import Keyed, keyed
from ...workflow.rules.releases import DeclaredSchedule, DeclaredWorkflow
from ...workflow.search_tags import recheck_tags
from ...workflow.size_limits import Limits
from ...workflow.state.outcome import Outcome
from ...workflow.values import tags
from ...workflow.values.codec import Json, decode, encode, error_text, parse, recode
from ...workflow.values.json_checks import deeper_than
from ...workflow.values.tags import MARK, LargeValue
from .flow_checks import check_reports
from .protocol import LONGEST_LEASE, MOST_JOBS, SENT_AS, Operation, SentRun, SentSchedule

_LARGEST: Final = 2**63 - 1
_LARGEST_COUNT: Final = 2**31 - 1
_LONGEST_POLL: Final = 30
_TAG_LEVELS: Final = 2
"""A reference is an object with an array in it, wherever in a value it stands."""


@dataclass(slots=True)
class Checker:
    """Each method takes a value of the right shape, and gives one that the engine can be trusted with."""

    limits: Limits
    definition: Callable[[str], Definition]
    """By digest."""

    def arguments(self, operation: Operation, given: dict[str, Any]) -> dict[str, Any]:
        try:
            shaped = vars(_shaper(operation)(orjson.dumps(given)))
        except orjson.JSONEncodeError:
            raise InvalidInput(f"the arguments of {operation.name} are nested too deeply") from None
        except ValidationError as error:
            problem = error.errors(include_url=False, include_context=False, include_input=False)[0]
            raise InvalidInput(f"{operation.name}: {show_path(problem['loc'])}: {problem['msg']}") from None
        for name, check in _checks(operation):
            if check is not None and shaped[name] is not None:
                shaped[name] = check(self, shaped[name], name)
        return shaped

    def text(self, text: Json, what: str, opening: str = "") -> Json:
        limits, data = self.limits, text.encode()
        most = min(max(limits.inline_bytes, 4 * tags.LARGE_BYTES), limits.value_bytes)
        try:
            # The fast path: text that encodes back to itself, as our client's does, was read exactly.
            in_one_call = len(data) <= PIECE_BYTES or MARK in text or not IN_PIECES.get()
            exact = len(data) <= most and in_one_call and recode(decode(text)) == text
        except (ValueError, TypeError, RecursionError, EncodingError):
            exact = False
        if not exact or deeper_than(data, limits.value_depth + _TAG_LEVELS * (MARK in text)):
            text = encode(parse(data, what, limits), what, limits)
        if not text.startswith(opening) or (opening and text[1] == MARK and not _may_be_object(text, what)):
            raise EncodingError(f"{what} must be a JSON {'object' if opening == '{' else 'array'}")
        return text

    def object_text(self, text: Json, what: str) -> Json:
        return text if text == EMPTY_OBJECT else self.text(text, what, "{")

    def job(self, job: NewJob) -> NewJob:
        check_name(job.task, "the task's name")
        job.payload = self.object_text(job.payload, "the payload")
        job.metadata = self.object_text(job.metadata, "the metadata")
        job.options = job.options and check_options(dict(job.options))
        job.delay = seconds(job.delay, "delay") if job.delay else 0
        if job.args is not None:
            job.args = self.text(job.args, "args", "[")
        if job.run_at is not None:
            try:
                start_time(None, datetime.fromtimestamp(job.run_at, UTC))
            except (ValueError, OverflowError, OSError):
                raise InvalidInput(f"run_at must be in the years 2 to 9998, not {job.run_at:g}") from None
        requests.check_key(job.idempotency_key)
        optional_name(job.call_key, "the call's key")
        if job.tags is not None:
            job.tags = recheck_tags(job.tags)
        job.keyed = job.keyed and _keyed(job.keyed, bool(job.delay) or job.run_at is not None)
        job.trace = job.trace and checked(job.trace)
        return job

    def jobs(self, jobs: Sequence[NewJob], _: str) -> list[NewJob]:
        requests.check_batch_size(len(jobs), self.limits)
        return [self.job(job) for job in jobs]

    def run(self, run: SentRun, _: str) -> NewRun:
        return NewRun(
            self.definition(run.definition),
            {name: self.text(text, f"the context, at {show(name)},") for name, text in run.context.items()},
            self.object_text(run.metadata, "the metadata"),
            run.queue,
            run.idempotency_key,
            checked(run.trace),
            recheck_tags(run.tags),
            keyed=run.keyed and _keyed(run.keyed),
        ).checked()

    def schedule(self, plan: SentSchedule, what: str) -> NewSchedule:
        job = None if plan.job is None else self.job(plan.job)
        run = None if plan.run is None else self.run(plan.run, what)
        if (job and job.keyed) or (run and run.keyed):
            raise InvalidInput("a schedule's work takes no key: use overlap='skip'")
        return NewSchedule(
            plan.name, plan.cron, plan.timezone, plan.overlap, job, run, plan.catch_up, plan.by_name
        )

    def decision(self, decision: requests.Decision, _: str) -> requests.Decision:
        decision.data = self.text(decision.data, "the decision's data")
        return decision.checked(self.limits)

    def signal(self, signal: requests.NewSignal, _: str) -> requests.NewSignal:
        signal.data = self.text(signal.data, "the signal's data")
        return signal.checked()

    def paging(self, paging: requests.Paging, _: str) -> requests.Paging:
        moments = [paging.created_after, paging.created_before]
        if isinstance(paging, requests.WorkFilter):
            moments += (paging.ended_after, paging.ended_before)
            paging.tags = recheck_tags(paging.tags)
        for moment in moments:
            if moment is not None and moment.utcoffset() is None:
                raise InvalidInput(f"the time {moment} has no time zone")
        return paging

    def tasks(self, tasks: Sequence[TaskDeclaration], _: str) -> tuple[TaskDeclaration, ...]:
        for task in tasks:
            check_name(task.name, "a task's name")
            optional_name(task.version, "a task's version")
            for parameter in task.parameters or ():
                check_name(parameter.name, "a parameter's name")
        return tuple(
            replace(task, options=check_options(dict(task.options)), limits=tuple(map(_limit, task.limits)))
            for task in tasks
        )

    def worker(self, worker: str | WorkerProfile, what: str) -> str | WorkerProfile:
        if isinstance(worker, str):
            return check_name(worker, "the worker's id")
        return WorkerProfile(
            check_name(worker.id, "the worker's id"),
            worker.queues and tuple(map(check_queue_name, worker.queues)),
            worker.tasks and self.tasks(worker.tasks, what),
            worker.concurrency and check_integer(worker.concurrency, "concurrency", 0, _LARGEST_COUNT),
            optional_name(worker.host, "the worker's host"),
            worker.pid and check_integer(worker.pid, "the worker's pid", 0, _LARGEST),
            process_tasks=tuple(check_name(name, "a task's name") for name in worker.process_tasks),
            processes=check_integer(worker.processes, "the worker's processes", 0, _LARGEST_COUNT),
        )

    def process(self, process: AppProcess, what: str) -> AppProcess:
        if not process.marks:
            raise InvalidInput("a process's app needs at least one mark")
        check_name(process.id, "the process's id")
        check_name(process.release, "the release")
        check_name(process.versions, "the release's versions")
        workflows = tuple(map(self.workflow, process.workflows))
        return replace(process, tasks=self.tasks(process.tasks, what), workflows=workflows)

    def workflow(self, workflow: DeclaredWorkflow) -> DeclaredWorkflow:
        what, graph = f"workflow {show(workflow.name)}", from_json(workflow.graph, self.limits)
        inputs = self.text(workflow.inputs, f"the inputs of {what}", "{")
        match decode(inputs):
            case {"properties": dict(), "required": list(names)} if all(type(it) is str for it in names):
                context = {name: self.text(text, what) for name, text in workflow.context.items()}
                metadata = self.object_text(workflow.metadata, f"the metadata of {what}")
                return replace(workflow, name=graph.name, context=context, metadata=metadata, inputs=inputs)
        raise InvalidInput(f"the inputs of {what} must be a JSON Schema with properties and required")

    def outcome(self, outcome: Outcome) -> Outcome:
        """One bad outcome fails its own job, and does not hold up those that came with it."""
        try:
            if outcome.last is not None:
                (last,) = self.outputs([Output(outcome.job_id, outcome.token, *outcome.last)], "")
                outcome.last = last.items_before, last.items, last.lines_before, last.lines
            if outcome.ending == "completed":
                outcome.result = self.text("null" if outcome.result is None else outcome.result, "the result")
            elif outcome.retry_after is not None:
                outcome.retry_after = seconds(outcome.retry_after, "retry_after")
        except InvalidInput as error:
            outcome = Outcome(
                outcome.job_id, outcome.token, "refused", error=str(error), handler=outcome.handler
            )
        outcome.error = outcome.error and error_text(outcome.error, self.limits)
        outcome.traceback = outcome.traceback and error_text(outcome.traceback, self.limits)
        outcome.error_type = outcome.error_type and error_text(outcome.error_type, self.limits)
        return outcome

    def beats(self, beats: Sequence[Heartbeat], _: str) -> Sequence[Heartbeat]:
        for beat in beats:
            if beat.progress is not None:
                beat.progress = self.text(beat.progress, "the progress")
        return beats

    def outputs(self, outputs: Sequence[Output], _: str) -> Sequence[Output]:
        for output in outputs:
            check_integer(output.items_before, "items_before", 0, _LARGEST_COUNT)
            check_integer(output.lines_before, "lines_before", 0, _LARGEST_COUNT)
            output.items = [self.text(item, "an item") for item in output.items]
            output.lines = [checked_line(line, self.limits) for line in output.lines]
        return outputs


def _may_be_object(tag: Json, what: str) -> bool:
    """Only a payload can be stored apart as a whole. Its handler checks what the blob holds."""
    return what == "the payload" and type(value := decode(tag)) is LargeValue and not value.is_bytes


def _keyed(sent: Keyed, delayed: bool = False) -> Keyed | None:
    return keyed(sent.key, sent.on_conflict, sent.debounce, sent.debounce_max, delayed)


def _limit(limit: Limit) -> Limit:
    what = f"limit {show(check_name(limit.name, 'the name of a limit'))}"
    optional_name(limit.key, f"{what}: key")
    if limit.concurrent is None and limit.rate is None:
        raise InvalidInput(f"{what} limits nothing")
    if limit.concurrent is not None:
        check_integer(limit.concurrent, f"{what}: concurrent", 1, _LARGEST_COUNT)
    if limit.rate is None:
        return limit
    count = check_integer(limit.rate[0], f"{what}: the rate's count", 1, _LARGEST_COUNT)
    return replace(limit, rate=(count, seconds(limit.rate[1], f"{what}: the rate's period", positive=True)))


_Check: TypeAlias = Callable[[Checker, Any, str], object]


_BY_NAME: Final[dict[str, _Check]] = {
    "max_jobs": lambda _, count, what: check_integer(count, what, 0, MOST_JOBS),
    "depth": lambda _, depth, what: check_integer(depth, what, 0, _LARGEST),
    "queue": lambda _, name, what: check_queue_name(check_name(name, what)),
    "search_text": lambda _, text, __: text,  # What cannot be a name finds nothing.
    "after": lambda _, position, __: max(position, 0),
    **dict.fromkeys(
        ("lease", "extend"), lambda _, length, what: seconds(length, what, positive=True, most=LONGEST_LEASE)
    ),
}
_FOR_WORKERS: Final[dict[str, _Check]] = {
    "wait": lambda _, length, what: seconds(length, what, most=_LONGEST_POLL)
}
# `Json` is only another name for str, so a parameter that is JSON text needs a line in _BY_NAME.
# None means that the right shape is enough.
_BY_TYPE: Final[dict[Any, _Check | None]] = {
    **dict.fromkeys((str, str | None), lambda _, name, what: check_name(name, what)),
    **dict.fromkeys((float, float | None), lambda _, length, what: seconds(length, what)),
    **dict.fromkeys((bool, int, Sequence[str], Sequence[str] | None, Sequence[tuple[str, int]])),
    **dict.fromkeys((requests.Paging, *requests.Paging.__subclasses__()), Checker.paging),
    **dict.fromkeys((ItemState | None, EventFilter, JobsBy, Action, Subject)),
    **dict.fromkeys(requests.WorkFilter.__subclasses__(), Checker.paging),
    **dict.fromkeys((WorkerProfile, str | WorkerProfile), Checker.worker),
    Sequence[DeclaredSchedule]: None,  # Only the store's own engines send these.
    Sequence[OutboxEntry]: None,  # They are checked as they are read.
    AppProcess: Checker.process,
    **dict.fromkeys((NewRun, NewRun | None), Checker.run),
    NewSchedule: Checker.schedule,
    requests.NewBackfill: lambda _, backfill, __: backfill.checked(),
    requests.Decision: Checker.decision,
    requests.NewSignal: Checker.signal,
    Sequence[NewJob]: Checker.jobs,
    Sequence[TaskDeclaration]: Checker.tasks,
    Sequence[Outcome]: lambda checker, outcomes, _: list(map(checker.outcome, outcomes)),
    Sequence[Heartbeat]: Checker.beats,
    Sequence[Report]: check_reports,
    Sequence[Holding] | None: lambda _, holding, __: [each for each in holding if each.outcomes >= 0],
    Sequence[Output]: Checker.outputs,
    Owner: None,
    CallFilter: None,
}


@cache
def _checks(operation: Operation) -> list[tuple[str, _Check | None]]:
    """Raises KeyError for a type with no check, so that no new operation is served unchecked."""
    named = _BY_NAME | _FOR_WORKERS if operation.for_workers else _BY_NAME
    return [(name, named.get(name) or _BY_TYPE[operation.types[name]]) for name in operation.parameters]


@cache
def _shaper(operation: Operation) -> Callable[[bytes], BaseModel]:
    return TypeAdapter(arguments_model(operation)).validator.validate_json


def title(operation: Operation) -> str:
    return operation.name.title().replace("_", "")


@cache
def arguments_model(operation: Operation) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, each in operation.parameters.items():
        kind = operation.types[name]
        fields[name] = SENT_AS.get(kind, kind), ... if each.default is each.empty else each.default
    _checks(operation)
    return create_model(f"{title(operation)}Arguments", __base__=WireModel, **fields)
