"""QueueFlow's worker protocol: lease, heartbeat, complete and fail."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, Final

import orjson
from aiohttp import web
from pydantic import Field

from ..actors.delivery import Delivery
from ..actors.parcels import context_too_large
from ..actors.requests import WorkerProfile
from ..actors.service import Heartbeat, Standing
from ..actors.views import JobView
from ..workflow.codec import byte_length, decode, encode_object, error_text, join_object
from ..workflow.context import Values
from ..workflow.definition import EMPTY_OBJECT
from ..workflow.errors import Conflict, EncodingError, NotFound
from ..workflow.limits import MIB
from ..workflow.options import check_queue_name
from ..workflow.outcome import Outcome
from ..workflow.states import PENDING, RETRYING, RUNNING, JobState
from ..workflow.wire import WireModel
from . import queueflow_views
from .call import Call
from .queries import clamp
from .queueflow_shapes import Closed, Job
from .remote.protocol import LONGEST_LEASE
from .replies import JSON_TYPE, dumps
from .routing import Routes

routes = Routes("worker", "worker")

_NO_DELIVERY: Final = -1
_SENT_IN_ONE_PIECE: Final = MIB


def lease_token(job_id: str, token: int) -> str:
    return f"{job_id}.{token}"


def _delivery_token(job_id: str, text: str) -> int:
    """Any text that was not made for this job is just a token that no delivery has."""
    number = text.rpartition(".")[2]
    if (
        number.isascii()
        and number.isdigit()
        and len(number) < 19
        and text == lease_token(job_id, int(number))
    ):
        return int(number)
    return _NO_DELIVERY


class LeaseJobs(WireModel):
    max_jobs: int | None = Field(None, description="1 by default, and at most 100.")
    lease_secs: float | None = Field(None, description="30 by default; from 1 to 3,600.")
    wait_secs: float | None = Field(None, description="0 by default, and at most 30.")


class LeasedJob(Closed):
    job: Job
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
async def lease_jobs(call: Call) -> object:
    """Take jobs of any tenant from a queue, waiting for one if need be."""
    body, queue = call.body(LeaseJobs), check_queue_name(call.request.match_info["queue"])
    # Such a worker has no name of its own.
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
    pieces = chain([b'{"jobs":['], _entries(leased, call.full), [b"]}"])
    if size <= _SENT_IN_ONE_PIECE:
        return web.Response(body=b"".join(pieces), content_type=JSON_TYPE)
    # Each job carries its whole context, so only one at a time is written out.
    reply = web.StreamResponse(headers={"Content-Type": JSON_TYPE})
    call.api.browsers.add_headers(call.request, reply)
    with suppress(ConnectionError):
        await reply.prepare(call.request)
        for piece in pieces:
            await reply.write(piece)
    return reply


def _context_bytes(context: Values | None) -> int:
    members = {} if context is None else context.copy()
    return sum(map(byte_length, chain(members, members.values())))


async def _sendable(call: Call, deliveries: list[Delivery]) -> tuple[list[tuple[Delivery, JobView]], int]:
    """Fails the jobs whose context is past the limit. Gives the rest, and about how large they are."""
    most = call.limits.remote_context_bytes
    leased, refused, total = [], [], 0
    for delivery in deliveries:
        size = _context_bytes(delivery.context)
        if size > most:
            refused.append(context_too_large(delivery, size, most))
        else:
            leased.append((delivery, await call.host.service(delivery.tenant).get_job(delivery.job_id)))
            total += size + len(delivery.payload) + len(delivery.leading or "")
    if refused:
        await call.host.work.report(refused)
    return leased, total


def _entries(leased: list[tuple[Delivery, JobView]], full: bool) -> Iterator[bytes]:
    for number, (delivery, job) in enumerate(leased):
        context = EMPTY_OBJECT if delivery.context is None else join_object(delivery.context.copy())
        entry: dict[str, object] = (
            {"job": job, "context": orjson.Fragment(context)}
            if full
            else {"job": queueflow_views.job(job, context)}
        )
        entry["lease_token"] = lease_token(job.id, delivery.token)
        if number:
            yield b","
        yield dumps(entry)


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
async def heartbeat_job(call: Call) -> object:
    """Extend a lease. Any status but `running` tells the worker to stop."""
    body = call.body(HeartbeatJob)
    beat = Heartbeat(call.id, _delivery_token(call.id, body.lease_token))
    (standing,) = await call.host.work.heartbeat([beat], clamp(body.extend_secs, 1, LONGEST_LEASE))
    _refuse_if_lost(call.id, standing, ("stale",))
    return {"status": RUNNING if standing == "held" else standing}


async def _report(call: Call, outcome: Outcome) -> None:
    (standing,) = await call.host.work.report([outcome])
    _refuse_if_lost(call.id, standing, ("stale", PENDING, RETRYING))


class CompleteJob(WireModel):
    lease_token: str
    result: dict[str, Any] | None = None


@routes.on("POST", "/jobs/{id}/complete", body=CompleteJob, errors=(409,))
async def complete_job(call: Call) -> None:
    """Store a job's result. On a job that has ended, this changes nothing.

    A result that cannot be stored exactly is a 400, and fails the job without a retry.
    """
    try:
        body = call.body(CompleteJob)
        result = encode_object(body.result, "the result", call.limits)
    except EncodingError as error:
        # Left to its lease, the job would be run again and again to the same end.
        if (token := _token_in(call)) != _NO_DELIVERY:
            await _report(call, Outcome(call.id, token, "refused", error=error_text(str(error), call.limits)))
        raise
    await _report(call, Outcome(call.id, _delivery_token(call.id, body.lease_token), "completed", result))


def _token_in(call: Call) -> int:
    """From a body that the codec has refused, but that may still be JSON."""
    try:
        return _delivery_token(call.id, str(decode(call.data)["lease_token"])[:100])
    except (orjson.JSONDecodeError, KeyError, TypeError, RecursionError):
        return _NO_DELIVERY


class FailJob(WireModel):
    lease_token: str
    error: str
    retryable: bool | None = Field(None, description="True by default.")
    traceback: str | None = None


@routes.on("POST", "/jobs/{id}/fail", body=FailJob, errors=(409,))
async def fail_job(call: Call) -> None:
    """Record a failed attempt, which is retried or dead-lettered. A job that has ended is left alone."""
    body = call.body(FailJob)
    outcome = Outcome(
        call.id,
        _delivery_token(call.id, body.lease_token),
        "refused" if body.retryable is False else "failed",
        error=error_text(body.error, call.limits),
        traceback=body.traceback and error_text(body.traceback, call.limits),
    )
    await _report(call, outcome)
