"""Server-sent events.

A stream reads the next thing only once the last is written, so a slow reader falls behind or misses
snapshots, and nothing piles up for it.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Final, TypeAlias

import anyio
from aiohttp import hdrs, web

from ...actors.contract.views import RunView
from ...workflow.errors import CallboardError
from ..rest import queueflow_views
from .call import ApiCall
from .replies import dumps, log

EVENT_STREAM: Final = "text/event-stream"
HEARTBEAT_EVERY: Final = 15.0
LONGEST_STREAM: Final = 900.0
SNAPSHOT_STEPS_PER_SECOND: Final = 1000
_EVENTS_AT_ONCE: Final = 200
_EVENTS_SKIPPED_AT_ONCE: Final = 2000

Messages: TypeAlias = AsyncGenerator[bytes, None]


def message(name: str, value: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), dumps(value))


async def send_events(call: ApiCall, messages: Messages) -> web.StreamResponse:
    """An error before the first message is an ordinary reply. After it, the stream just ends."""
    headers = {"Content-Type": EVENT_STREAM, "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    request, reply = call.request, web.StreamResponse(headers=headers)
    call.api.browsers.add_headers(request, reply)
    async with aclosing(messages):
        first = await anext(messages)
        if request.method == hdrs.METH_HEAD:
            return reply
        with call.waiting() as scope, suppress(ConnectionError):
            scope.deadline = anyio.current_time() + LONGEST_STREAM
            await reply.prepare(request)
            await reply.write(first)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_keep_alive, reply)
                await _relay(messages, reply)
                tasks.cancel_scope.cancel()
    if scope.cancel_called and request.transport and request.transport.get_write_buffer_size():
        # The client has stopped reading, and a normal close would wait for it.
        request.transport.abort()
    return reply


async def _relay(messages: Messages, reply: web.StreamResponse) -> None:
    try:
        async for data in messages:
            if data:
                await reply.write(data)
            await anyio.lowlevel.checkpoint()
    except (CallboardError, ConnectionError):
        pass
    except Exception:
        log.exception("An event stream failed")


async def _keep_alive(reply: web.StreamResponse) -> None:
    with suppress(ConnectionError):
        while True:
            await anyio.sleep(HEARTBEAT_EVERY)
            await reply.write(b": keep-alive\n\n")


async def run_snapshots(call: ApiCall) -> Messages:
    """QueueFlow's stream. Each snapshot lists every step, so a larger run's are spaced further apart."""
    run, seen, sent = await call.service.get_run(call.id), 0, b""
    while True:
        snapshot = message("status", queueflow_views.workflow_event(run))
        yield b"" if snapshot == sent else snapshot
        if run.done:
            return
        sent, not_before = snapshot, anyio.current_time() + len(run.steps) / SNAPSHOT_STEPS_PER_SECOND
        seen = await _latest_event(call, seen)
        try:
            run = await call.service.wait_run(call.id, max(not_before - anyio.current_time(), 0))
        except TimeoutError:  # The leader changed during the wait.
            run = await call.service.get_run(call.id)


async def _latest_event(call: ApiCall, seen: int) -> int:
    """Waits for an event after `seen`, and returns the number of the latest."""
    events = await call.service.history(call.id, seen, _EVENTS_SKIPPED_AT_ONCE, LONGEST_STREAM)
    while events:
        seen = events[-1].number
        if len(events) < _EVENTS_SKIPPED_AT_ONCE:
            break
        await anyio.lowlevel.checkpoint()
        events = await call.service.history(call.id, seen, _EVENTS_SKIPPED_AT_ONCE)
    return seen


async def run_history(call: ApiCall, after: int) -> Messages:
    """Every event once and in order, then `end` if the run has ended."""
    ended: RunView | None = None
    events = await call.service.history(call.id, after, _EVENTS_AT_ONCE)
    yield b": open\n\n"
    while events or ended is None:
        if events:
            yield b"".join([b"id: %d\n%b" % (event.number, message("history", event)) for event in events])
            after, ended = events[-1].number, None
        else:
            yield b""
        events = await call.service.history(call.id, after, _EVENTS_AT_ONCE, LONGEST_STREAM)
        if not events and (run := await call.service.get_run(call.id)).done:
            # It may have ended between those two reads.
            events, ended = await call.service.history(call.id, after, _EVENTS_AT_ONCE), run
    yield message("end", {"state": ended.state})
