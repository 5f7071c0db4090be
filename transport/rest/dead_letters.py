"""Routes for dead letters."""

import asyncio
import re
from typing import NotRequired

from ...actors.contract.requests import DeadLetterFilter
from ...actors.contract.service import Service
from ...actors.contract.views import DeadLetterView, Page
from ...workflow.errors import CallboardError, InvalidInput, NotFound
from ...workflow.messages import show
from ..http.call import ApiCall
from ..http.queries import LARGEST_INTEGER, ListQuery
from ..http.routing import Routes
from . import queueflow_views
from .job_requests import BulkFilter
from .queueflow_shapes import Closed, DeadLetter, JobCreated, Paged

routes = Routes("dlq")

_REPLAYS_AT_ONCE = 100


def _number(call: ApiCall) -> int:
    text = call.request.match_info["number"]
    if not re.fullmatch(r"-?[0-9]{1,100}", text):
        raise InvalidInput(f"a dead letter's id is an integer, not {show(text)}")
    if abs(int(text)) > LARGEST_INTEGER:
        raise NotFound(f"dead letter not found: {text}")
    return int(text)


class DeadLetterPage(Paged):
    dead_letters: list[DeadLetter]


@routes.on("GET", "/dlq", query=ListQuery, reply=DeadLetterPage, full=Page[DeadLetterView])
async def list_dead_letters(call: ApiCall) -> object:
    """List the records of jobs that failed for good."""
    query = call.query(ListQuery)
    where = DeadLetterFilter(
        task=query.task_name, queue=query.queue, replayed=query.replayed, **query.paging(call.limits)
    )
    page = await call.service.list_dead_letters(where)
    if call.full:
        return page
    letters = [queueflow_views.dead_letter(letter) for letter in page.items]
    return query.queueflow_page("dead_letters", letters, page, call.limits)


class Replay(Closed):
    dead_letter_id: int
    job_id: NotRequired[str]
    error: NotRequired[str]


class Replays(Closed):
    replayed: int
    results: list[Replay]


class CountedReplays(Replays):
    """QueueFlow's clients refuse keys that they do not know, so only the full view has these."""

    remaining: int
    in_runs: int


@routes.on("POST", "/dlq/replay", body=BulkFilter, reply=Replays, full=CountedReplays)
async def replay_dead_letters(call: ApiCall) -> object:
    """Replay, oldest first, the open dead letters that match now. Steps' letters are left alone."""
    where = DeadLetterFilter(**call.body(BulkFilter).keywords(call.limits))
    # A call id covers one write, and this is many. Each letter is replayed only once in any case.
    service, results = call.host.service(call.tenant), list[Replay]()
    found = await service.list_replayable(where)
    for start in range(0, len(found.ids), _REPLAYS_AT_ONCE):
        # Together, so that they share commits.
        results += await asyncio.gather(
            *[_replay(service, number) for number in found.ids[start : start + _REPLAYS_AT_ONCE]]
        )
    reply = {"replayed": sum("job_id" in result for result in results), "results": results}
    return reply | {"remaining": found.remaining, "in_runs": found.in_runs} if call.full else reply


async def _replay(service: Service, number: int) -> Replay:
    try:
        return {"dead_letter_id": number, "job_id": await service.replay_dead_letter(number)}
    except CallboardError as error:
        return {"dead_letter_id": number, "error": str(error)}


@routes.on("GET", "/dlq/{number}", reply=DeadLetter, full=DeadLetterView)
async def get_dead_letter(call: ApiCall) -> object:
    """Read a dead letter."""
    letter = await call.service.get_dead_letter(_number(call))
    return letter if call.full else queueflow_views.dead_letter(letter)


@routes.on("POST", "/dlq/{number}/replay", status=201, reply=JobCreated, errors=(409,))
async def replay_dead_letter(call: ApiCall) -> object:
    """Make a new job like the one that failed. It belongs to no run: to resume a run, retry that."""
    return {"job_id": await call.service.replay_dead_letter(_number(call))}
