"""QueueFlow's worker protocol: lease, heartbeat, complete and fail."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Final

import orjson
from aiohttp import web
from pydantic import Field

from ...actors.contract.delivery import Delivery
from ...actors.contract.requests import WorkerProfile, members_bytes
from ...actors.contract.service import Heartbeat, Standing
from ...actors.contract.views import JobView
from ...actors.service.parcels import context_too_large
from ...actors.values.transfer import is_large, store
from ...actors.values.views import has_tags, whole_as_json, whole_json
from ...workflow.blobs.names import BlobError
from ...workflow.definition.definition import EMPTY_OBJECT
from ...workflow.errors import CallboardError, Conflict, EncodingError, NotFound
from ...workflow.formats.parse import Integer, WireModel
from ...workflow.options import check_queue_name
from ...workflow.size_limits import MIB
from ...workflow.state.outcome import Ending, Outcome
from ...workflow.state.states import PENDING, RETRYING, RUNNING, JobState
from ...workflow.values.codec import Json, decode, encode, error_text, join_object, recode, shown, shown_text
from ...workflow.values.tags import MARK, references_in
from ..http.call import ApiCall, validate
from ..http.queries import clamp
from ..http.replies import JSON_TYPE, dumps
from ..http.routing import Routes
from ..rpc.protocol import LONGEST_LEASE
from . import queueflow_views
from .queueflow_shapes import Closed, QueueFlowJob

routes = Routes("worker", "worker")

_NO_DELIVERY: Final = -1
_TOKEN_MEMBER: Final = re.compile(rb'"lease_token"\s*:\s*"([\w.]{1,100})"')
_NOT_RETRYABLE: Final = re.compile(rb'"retryable"\s*:\s*false')
_SENT_IN_ONE_PIECE: Final = MIB


def lease_token(job_id: str, token: int) -> str:
    return f"{job_id}.{token}"


def _delivery_token(job_id: str, text: str) -> int:
    """Any text that was not made for this job is just a token that no delivery has."""
    number = text.rpartition(".")[2]
    is_ours = re.fullmatch(r"[0-9]{1,18}", number) and text == lease_token(job_id, int(number))
    return int(number) if is_ours else _NO_DELIVERY


class LeaseJobs(WireModel):
    max_jobs: Integer | None = Field(None, description="1 by default, and at most 100.")
    lease_secs: float | None = Field(None, description="30 by default; from 1 to 3,600.")
    wait_secs: float | None = Field(None, description="0 by default, and at most 30.")


class LeasedJob(Closed):
    job: QueueFlowJob
    lease_token: str


class LeasedJobs(Closed):
    jobs: list[LeasedJob]


class FullLeasedJob(Closed):
    job: JobView
    context: dict[str, Any]
    lease_token: str


class FullLeasedJobs(Closed):
    jobs: list[FullLeasedJob]


@routes.on(
    "POST", "/queues/{queue}/lease", body=LeaseJobs, body_optional=True, reply=LeasedJobs, full=FullLeasedJobs
)
async def lease_jobs(call: ApiCall) -> object:
    """Take jobs of any tenant from a queue, waiting for one if need be."""
    return await _lease(call, call.body(LeaseJobs), call.request.match_info["queue"])


class LeaseNamedJobs(LeaseJobs):
    queue: str


@routes.on("POST", "/queues/lease", body=LeaseNamedJobs, reply=LeasedJobs, full=FullLeasedJobs)
async def lease_jobs_by_name(call: ApiCall) -> object:
    """Take jobs from a queue of any name, even one such as `..` that a path cannot carry."""
    body = call.body(LeaseNamedJobs)
    return await _lease(call, body, body.queue)


async def _lease(call: ApiCall, body: LeaseJobs, queue: str) -> object:
    queue = check_queue_name(queue)
    # QueueFlow's workers send no id, so one is made from the queue and the address.
    worker = WorkerProfile(f"queueflow:{queue}@{call.request.remote}", (queue,), host=call.request.remote)
    lease = clamp(30 if body.lease_secs is None else body.lease_secs, 1, LONGEST_LEASE)
    work, deliveries = call.host.work, list[Delivery]()
    with call.waiting():
        deliveries = await work.claim(
            worker, clamp(body.max_jobs or 1, 1, 100), lease, clamp(body.wait_secs or 0, 0, 30)
        )
    leased, size = await _sendable(call, deliveries)
    if leased and call.client_gone:
        await work.report([Outcome(each.job_id, each.token, "released") for each, _ in leased])
        leased = []
    pieces = _entries(call, leased)
    if size <= _SENT_IN_ONE_PIECE:
        return web.Response(body=b"".join([piece async for piece in pieces]), content_type=JSON_TYPE)
    # Each job carries its whole context, so only one at a time is written out.
    reply = web.StreamResponse(headers={"Content-Type": JSON_TYPE})
    call.api.browsers.add_headers(call.request, reply)
    with suppress(ConnectionError):
        await reply.prepare(call.request)
        async for piece in pieces:
            await reply.write(piece)
    return reply


async def _sendable(call: ApiCall, deliveries: list[Delivery]) -> tuple[list[tuple[Delivery, JobView]], int]:
    """Fails the jobs whose context is past the limit. Gives the rest, and about how large they are."""
    most = call.limits.remote_context_bytes
    leased, refused, total = [], [], 0
    for delivery in deliveries:
        context = {} if delivery.context is None else delivery.context.copy()
        size = members_bytes(context) + sum(map(_size_apart, context.values()))
        if size > most:
            refused.append(context_too_large(delivery, size, most))
        else:
            leased.append((delivery, await call.host.service(delivery.tenant).get_job(delivery.job_id)))
            total += size + sum(
                len(text) + _size_apart(text)
                for text in (delivery.payload, delivery.leading or "", delivery.args or "")
            )
    if refused:
        await call.host.work.report(refused)
    return leased, total


def _size_apart(text: Json) -> int:
    return sum(each.size for each in references_in(decode(text))) if MARK in text else 0


def context_size(context: Json) -> int:
    """With its large values loaded."""
    return len(context) + _size_apart(context)


async def whole_context(call: ApiCall, context: Json, tenant: str) -> Json:
    """A context for a reply, with its large values loaded."""
    if MARK not in context:
        return shown_text(context)
    return recode(await whole_json(shown(context), call.host.blobs, tenant))


async def _entries(call: ApiCall, leased: list[tuple[Delivery, JobView]]) -> AsyncIterator[bytes]:
    """These workers cannot load a blob, so they get whole values. A job whose value is lost fails."""
    yield b'{"jobs":['
    separator = b""
    for delivery, view in leased:
        context = EMPTY_OBJECT if delivery.context is None else join_object(delivery.context.copy())
        try:
            job = await whole_as_json(view, call.host.blobs, delivery.tenant) if has_tags(view) else view
            context = await whole_context(call, context, delivery.tenant)
        except CallboardError as error:
            ending: Ending = "refused" if isinstance(error, BlobError) else "released"
            await call.host.work.report(
                [Outcome(view.id, delivery.token, ending, error=error_text(str(error)))]
            )
            continue
        entry: dict[str, object] = (
            {"job": job, "context": orjson.Fragment(context)}
            if call.full
            else {"job": queueflow_views.job(job, context)}
        )
        entry["lease_token"] = lease_token(job.id, delivery.token)
        yield separator + dumps(entry)
        separator = b","
    yield b"]}"


def _refuse_if_lost(job_id: str, standing: Standing, lost: tuple[str, ...]) -> None:
    if standing == "unknown":
        raise NotFound(f"job not found: {job_id[:200]}")
    if standing in lost:
        now = "runs under another lease" if standing == "stale" else f"is {standing}"
        raise Conflict(f"this lease is not held: job {job_id} {now}", "stale_lease")


class HeartbeatJob(WireModel):
    lease_token: str
    extend_secs: float = Field(description="From 1 to 3,600, counted from now.")


class HeartbeatReply(Closed):
    status: JobState


@routes.on("POST", "/jobs/{id}/heartbeat", body=HeartbeatJob, reply=HeartbeatReply, errors=(409,))
async def heartbeat_job(call: ApiCall) -> object:
    """Extend a lease. Any status but `running` tells the worker to stop."""
    body = call.body(HeartbeatJob)
    beat = Heartbeat(call.id, _delivery_token(call.id, body.lease_token))
    (standing,) = await call.host.work.heartbeat([beat], clamp(body.extend_secs, 1, LONGEST_LEASE))
    _refuse_if_lost(call.id, standing, ("stale",))
    return {"status": RUNNING if standing == "held" else standing}


async def _report(call: ApiCall, outcome: Outcome) -> None:
    (standing,) = await call.host.work.report([outcome])
    _refuse_if_lost(call.id, standing, ("stale", PENDING, RETRYING))


async def _end_attempt(call: ApiCall, ending: Ending, error: str) -> None:
    """For a refused report. If the lease merely ran out, the job would rerun and be refused forever."""
    # The body may be cut short, or not JSON at all.
    for match in _TOKEN_MEMBER.finditer(call.data):
        if (token := _delivery_token(call.id, match[1].decode())) != _NO_DELIVERY:
            return await _report(call, Outcome(call.id, token, ending, error=error_text(error, call.limits)))


async def _refuse_result(call: ApiCall, fault: Exception) -> None:
    await _end_attempt(call, "refused", str(fault))


class CompleteJob(WireModel):
    lease_token: str
    result: Any = Field(None, description="Any JSON. Null, or none, is stored as an empty object.")


def _completion(call: ApiCall) -> tuple[int, Json]:
    body = call.body(CompleteJob)
    result = (
        EMPTY_OBJECT if body.result is None else encode(body.result, "the result", call.limits, apart=True)
    )
    return _delivery_token(call.id, body.lease_token), result


@routes.on("POST", "/jobs/{id}/complete", body=CompleteJob, errors=(409,), on_bad_body=_refuse_result)
async def complete_job(call: ApiCall) -> None:
    """Store a job's result. On a job that has ended, this changes nothing.

    A body that is refused, as for a result that cannot be stored exactly, fails the job without a retry.
    """
    token, result = await call.checked(_completion)
    if is_large(result):
        # Without a tenant the lease is not held, so the report is only for the answer that it gets.
        tenant = await call.host.work.tenant_of(call.id, token)
        result = EMPTY_OBJECT if tenant is None else await store(result, call.host.blobs, tenant)
    await _report(call, Outcome(call.id, token, "completed", result))


class FailJob(WireModel):
    lease_token: str
    error: str
    retryable: bool | None = Field(None, description="True by default.")
    traceback: str | None = None


async def _refuse_failure(call: ApiCall, fault: Exception) -> None:
    # The report is quoted, since it has the worker's own account of what went wrong.
    said = _TOKEN_MEMBER.sub(b'"lease_token": "..."', call.data[: call.limits.error_bytes])
    error = f"the worker's report of a failure was refused: {fault}. It said: {said.decode(errors='replace')}"
    await _end_attempt(call, "refused" if _NOT_RETRYABLE.search(call.data) else "failed", error)


def _failure_in(call: ApiCall) -> FailJob:
    try:
        return call.body(FailJob)
    except EncodingError as error:
        # A message that was cut inside a character is still worth having, and need not be exact.
        try:
            data = json.loads(call.data.decode("utf-8-sig", "replace"), strict=False)
        except (ValueError, RecursionError):
            raise error from None
        return validate(FailJob, data)


@routes.on("POST", "/jobs/{id}/fail", body=FailJob, errors=(409,), on_bad_body=_refuse_failure)
async def fail_job(call: ApiCall) -> None:
    """Record a failed attempt, which is retried or dead-lettered. A job that has ended is left alone.

    A body that is refused fails the attempt too.
    """
    body = await call.checked(_failure_in)
    outcome = Outcome(
        call.id,
        _delivery_token(call.id, body.lease_token),
        "refused" if body.retryable is False else "failed",
        error=error_text(body.error, call.limits),
        traceback=body.traceback and error_text(body.traceback, call.limits),
    )
    await _report(call, outcome)
