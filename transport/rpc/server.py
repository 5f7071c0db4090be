"""Runs a request's calls side by side, and writes each answer as soon as there is one."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Final, TypeAlias

import anyio
from aiohttp import web

from ...actors.contract.requests import check_batch_size
from ...actors.contract.service import DEFAULT_TENANT
from ...actors.contract.views import RunView
from ...actors.leader.leader import Leader
from ...actors.runtime.off_loop import STEPS_AT_ONCE, off_loop
from ...workflow.definition.definition import Definition
from ...workflow.errors import AccessDenied, CallboardError, InvalidInput, Unavailable
from ...workflow.messages import show, suggest
from ...workflow.options import check_name
from ...workflow.size_limits import KIB
from ...workflow.state.outcome import Outcome
from ..http.call import LARGE_BODY, LARGE_GRAPH, ApiCall
from ..http.replies import dumps_off_loop, log
from ..http.sse import LONGEST_STREAM
from ..worker.courier import Courier, Haul
from .answers import NOT_JSON, answer_line, sent_error
from .protocol import ANSWERS_TYPE, CHANNEL_HEADER, COURIER, KEEP_ALIVE_EVERY, Operation
from .shared_waits import SHARED, SharedWaits
from .validation import Checker

WRITTEN_AT_ONCE: Final = 256 * KIB
_HEADERS: Final = {
    "Content-Type": ANSWERS_TYPE,
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
    CHANNEL_HEADER: "websocket",
}

_Checked: TypeAlias = tuple[Operation, str, dict[str, Any]]
"""A call's operation, tenant and arguments."""


class CallBatch:
    """A write always runs to its end. A wait ends when its client leaves or the server begins to stop."""

    def __init__(self, call: ApiCall, operations: dict[str, Operation], request: dict[str, Any]) -> None:
        self.waits: set[asyncio.Task[Any]] = set()
        self._call = call
        self._host = call.host
        self._operations = operations
        self._calls: list[dict[str, Any]] = request["calls"]
        self._sent = request.get("definitions", {})
        self._checkers: dict[str, Checker] = {}
        self._running: dict[asyncio.Task[Any], int | SharedWaits] = {}
        """With its call's number, or the waits that share it."""
        self._claims: list[asyncio.Task[Any]] = []
        self._answers: list[tuple[int, str, object]] = []
        self._wake = asyncio.Event()
        self._abandoned = False

    async def start(self) -> None:
        """`finish` must follow."""
        size, calls, self._calls = len(self._call.data), self._calls, []
        if size > (LARGE_GRAPH if self._sent else LARGE_BODY):
            checked = await off_loop(size, lambda: [self._check(sent) for sent in calls])
        else:
            checked = [self._check(sent) for sent in calls]
        host = self._host
        shared = SharedWaits(host.hub) if len(calls) > 1 and isinstance(host, Leader) else None
        for number, (sent, each) in enumerate(zip(calls, checked, strict=True)):
            try:
                if isinstance(each, Exception):
                    raise each
                self._begin(number, sent, each, shared)
            except Exception as fault:
                self._failed(number, fault)
        if shared:
            self.waits.add(self._spawn(shared.run(self._answered, self._failed), shared))

    async def ready(self) -> bool:
        """Waits for answers. False once there will be no more, or nobody to read them."""
        if self._running and not self._answers and not self._abandoned:
            await self._wake.wait()
        self._wake.clear()
        return bool(self._running or self._answers) and not self._abandoned

    def end_waits(self) -> None:
        for wait in self.waits:
            wait.cancel()

    def abandon(self) -> None:
        self._abandoned = True
        self.end_waits()
        self._wake.set()

    async def finish(self) -> None:
        if self._running or self._answers:
            self.end_waits()
            with anyio.CancelScope(shield=True):
                if self._running:
                    await asyncio.wait(self._running)
                await self._hand_back()

    async def answer_post(self) -> web.StreamResponse:
        await self.start()
        watcher = asyncio.create_task(self._limit_waits()) if self.waits else None
        try:
            return await self._reply()
        finally:
            if watcher is not None:
                watcher.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([watcher])
            await self.finish()

    def _check(self, sent: dict[str, Any]) -> _Checked | Exception:
        call, name = self._call, sent["method"]
        try:
            operation = self._operations.get(name)
            if operation is None:
                raise InvalidInput(f"there is no call {show(name)} here{suggest(name, self._operations)}")
            if operation.traits.writes and call.caller.read_only:
                raise AccessDenied("access denied: the token is read-only")
            tenant = call.caller.tenant or sent.get("tenant", DEFAULT_TENANT)
            if (checker := self._checkers.get(tenant)) is None:
                checker = self._checkers[tenant] = self._checker(tenant)
            given = sent.get("args", {})
            if "jobs" in operation.parameters and isinstance(jobs := given.get("jobs"), list):
                check_batch_size(len(jobs), call.limits)  # Before any time is spent on their shapes.
            return operation, tenant, checker.arguments(operation, given)
        except Exception as fault:
            return fault

    def _checker(self, tenant: str) -> Checker:
        api = self._call.api
        if not self._call.caller.tenant:
            check_name(tenant, "the tenant")
        return Checker(api.limits, partial(api.definitions.find, tenant, sent=self._sent, limits=api.limits))

    def _begin(
        self, number: int, sent: dict[str, Any], checked: _Checked, shared: SharedWaits | None
    ) -> None:
        call, (operation, tenant, arguments) = self._call, checked
        waits, claims = operation.waits_for(arguments) != 0, operation.traits.takes == "jobs"
        if waits or claims:
            call.api.refuse_if_stopping()
        method = self._method(operation, tenant, sent)
        may_share = waits and operation.name in SHARED
        if may_share and shared is not None and shared.add(number, tenant, method, arguments):
            return
        task = self._spawn(method(**arguments), number)
        if waits:
            self.waits.add(task)
        if claims and operation.name != "poll_flows":  # Its next poll says which functions it has.
            self._claims.append(task)

    def _spawn(self, work: Coroutine[Any, Any, object], calls: int | SharedWaits) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._ended)
        self._running[task] = calls
        return task

    def _method(self, operation: Operation, tenant: str, sent: dict[str, Any]) -> Any:
        host, name, from_tenant = self._host, operation.name, self._call.caller.tenant is not None
        if operation.for_workers:
            return getattr(Courier(host.work) if name in COURIER else host.work, name)
        if name == "list_workers" and from_tenant:
            return self._call.visible_workers
        if not operation.traits.writes or (call_id := sent.get("id")) is None:
            return getattr(host.service(tenant), name)
        # The method's name is added, so that an id used twice cannot replay another method's reply.
        # A peer's id stays as it is: that peer may become the leader and repeat the call locally.
        if from_tenant:
            call_id = f"calls.{name}:{check_name(call_id, 'the id of a call')}"
        return getattr(host.service(tenant, call_id, sent.get("repeated", False)), name)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        calls = self._running.pop(task)
        self.waits.discard(task)
        for number in calls.close() if isinstance(calls, SharedWaits) else (calls,):
            if task.cancelled():
                why = "the server is shutting down" if self._call.api.stopping else "the wait was cut short"
                self._failed(number, Unavailable(why))
            elif (fault := task.exception()) is not None:
                self._failed(number, fault)
            else:
                self._answered(number, task.result())
        self._wake.set()

    def _answered(self, number: int, value: object) -> None:
        self._answers.append((number, "value", value.graph_text if type(value) is Definition else value))
        self._wake.set()

    def _failed(self, number: int, fault: BaseException) -> None:
        if not isinstance(fault, CallboardError):
            log.error("A call failed", exc_info=fault)
            fault = CallboardError("internal server error")
        self._answers.append((number, "error", sent_error(fault)))
        self._wake.set()

    async def _limit_waits(self) -> None:
        with suppress(Unavailable), self._call.waiting():
            await asyncio.sleep(LONGEST_STREAM)
        self.end_waits()

    async def _reply(self) -> web.StreamResponse:
        call, reply = self._call, web.StreamResponse(headers=_HEADERS)
        with suppress(ConnectionError):
            while self._running or self._answers or not reply.prepared:
                keep_alive = asyncio.get_running_loop().call_later(KEEP_ALIVE_EVERY, self._wake.set)
                await self.ready()
                keep_alive.cancel()
                if call.client_gone:
                    break
                async for piece, is_last in self.pieces():
                    if not reply.prepared:
                        if is_last:
                            return web.Response(body=piece, headers=_HEADERS)
                        call.api.browsers.add_headers(call.request, reply)
                        await reply.prepare(call.request)
                    await reply.write(piece)
        return reply

    async def pieces(self) -> AsyncIterator[tuple[bytes, bool]]:
        """The answers that are ready, or else a blank line to show that the server is alive."""
        answers, self._answers = self._answers, []
        piece = bytearray(b"" if answers else b"\n")
        for number, key, value in answers:
            if len(piece) >= WRITTEN_AT_ONCE:
                yield bytes(piece), False
                piece.clear()
            try:
                if type(value) is RunView and len(value.steps) > STEPS_AT_ONCE:
                    text = await dumps_off_loop({"call": number, key: value})
                    yield bytes(piece) + b"\n", False
                    for start in range(0, len(text), WRITTEN_AT_ONCE):
                        yield text[start : start + WRITTEN_AT_ONCE], False
                    piece = bytearray(b"\n")
                else:
                    piece += answer_line(number, key, value)
                    piece += b"\n"
            except NOT_JSON as error:
                self._failed(number, CallboardError(f"the answer cannot be written as JSON: {error}"))
        yield bytes(piece), not self._running and not self._answers

    async def _hand_back(self) -> None:
        """Releases the jobs that were claimed just as their worker disconnected."""
        unsent = {id(value) for _, _, value in self._answers}
        for claim in self._claims:
            if not claim.cancelled() and not claim.exception() and id(claimed := claim.result()) in unsent:
                parcels = claimed.parcels if isinstance(claimed, Haul) else claimed
                with suppress(Unavailable):
                    await self._host.work.report(
                        [Outcome(job, token, "released") for job, token, *_ in parcels]
                    )
