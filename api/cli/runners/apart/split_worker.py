"""The server's worker. It keeps async and process tasks, and passes the rest, and functions, to a child.

The queues see one worker, so its slots, its claims and its place through a change of leader are as any
engine's.
"""

import asyncio
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Final

import anyio

from ....actors.contract.delivery import Delivery, Key, Link
from ....actors.contract.flows import News
from ....actors.contract.requests import NewJob
from ....actors.contract.streams import Output
from ....actors.flows.function import ServedFunction
from ....actors.queues.leases import TIMEOUT_GRACE
from ....actors.tasks.task import Task
from ....actors.telemetry.logs import log_outcome, logger
from ....actors.values.transfer import BlobAccess
from ....actors.worker.process_pool import spawn
from ....actors.worker.worker import LONGEST_GRACE, SHORTEST_GRACE, Worker
from ....workflow.errors import CallboardError, Unavailable
from ....workflow.state.context import Values
from ....workflow.state.outcome import Ending, Outcome
from ....workflow.values.codec import Json
from .app_metrics import Family
from .channel import Channel
from .functions import Relay

_PROGRAM: Final = f"""import json, sys
descriptor, folder, sys.path[:], sys.argv[:] = json.loads(sys.argv[1])
from {__package__}.child import main
main(descriptor, folder, %r)"""
CHECK_EVERY: Final = 1.0
_TIME_TO_HAND_BACK: Final = 1.0
_TIME_TO_EXIT: Final = 5.0
"""For the app's exit handlers, such as the one that sends the last spans."""
_SLOW_TRANSFER: Final = 1.0
_SCRAPE_TIMEOUT: Final = 2.0


@dataclass(frozen=True)
class ChildSettings:
    app: str
    folder: str
    """The working folder in which the app's address was first looked up."""
    log_level: str
    log_format: str
    metrics: bool


class _Child:
    """One child process, and the attempts that it has been given."""

    def __init__(
        self,
        link: Link,
        tasks: Mapping[str, Task[..., Any]],
        stragglers: dict[Key, Outcome],
        blobs: Callable[[], BlobAccess],
        relay: Relay | None,
    ) -> None:
        self.relay = relay
        """For the app's workflow functions, if it has any."""
        self.is_replaced = False
        self._blobs = blobs
        self._link = link
        self._tasks = tasks
        self._all_stragglers = stragglers
        self._stragglers: dict[Key, Delivery] = {}
        self._channel: Channel | None = None
        self._unsent: dict[Key, Delivery] = {}
        self._overdue_at: dict[Key, float] = {}
        self._transfers = 0
        self.attempts: dict[Key, Delivery] = {}
        self.is_ready = asyncio.Event()
        self.changed = asyncio.Event()
        """Set when its last attempt is reported. Whoever waits for that clears it."""
        self.life: asyncio.Task[str]

    async def live(self, folder: str, program: str) -> str:
        """Returns how the process ended. Cancelling this kills it."""
        with ExitStack() as cleanup:
            process = await spawn(cleanup, folder, program)
            self._channel = Channel(process.reader, process.writer, self)
            async with anyio.create_task_group() as group:
                group.start_soon(self._channel.run)
                await process.wait()
                # Its last reports may be unread, and whatever it started may hold the socket open.
                process.kill()
                group.cancel_scope.deadline = anyio.current_time() + _TIME_TO_HAND_BACK
            return await process.cause_of_death()

    def deliver(self, deliveries: list[Delivery]) -> None:
        by_key = {(each.job_id, each.token): each for each in deliveries}
        self.attempts.update(by_key)
        if not self.is_ready.is_set():
            return self._unsent.update(by_key)
        self._start_timing(by_key)
        self.tell("deliver", [replace(each, context=self._named_values(each)) for each in deliveries])

    def _start_timing(self, deliveries: dict[Key, Delivery]) -> None:
        now = time.monotonic()
        for key, each in deliveries.items():
            # The child waits that long for a timed-out handler, before it lets the retry start.
            wait = 0 if each.last_attempt else min(max(each.timeout, SHORTEST_GRACE), LONGEST_GRACE)
            self._overdue_at[key] = now + each.timeout + wait + TIMEOUT_GRACE

    def _named_values(self, delivery: Delivery) -> Any:
        if (context := delivery.context) is None:
            return None
        parameters = self._tasks[delivery.task].declaration.parameters or ()
        return {each.name: context.get(each.name) for each in parameters}

    def revoke(self, key: Key) -> None:
        if key in self._unsent:
            self.end(key, "released")
        elif key in self.attempts:
            self.tell("revoke", *key)

    def tell(self, method: str, *arguments: object) -> None:
        if self._channel is not None:
            self._channel.tell(method, *arguments)

    async def metrics(self) -> list[Family]:
        assert self._channel is not None
        return list(await self._channel.ask("metrics"))

    def time_out_overdue(self, now: float) -> bool:
        """Whether there were any, which shows that the child has stopped enforcing timeouts."""
        overdue = [key for key, at in self._overdue_at.items() if at <= now and not self._transfers]
        for key in overdue:
            self.tell("revoke", *key)
            error = f"timed out after {self.attempts[key].timeout:g} s, and its process does not answer"
            self.end(key, "timed_out", error, runs_on=True)
        return bool(overdue)

    def end_all(self, ending: Ending, error: str | None = None) -> None:
        """Call it once the process has gone."""
        for key in [*self.attempts, *self._stragglers]:
            self.end(key, ending, error)

    def end(self, key: Key, ending: Ending, error: str | None = None, runs_on: bool = False) -> None:
        outcome = Outcome(*key, ending, error=error)
        if (delivery := self.attempts.get(key)) is not None:
            outcome.handler = "running" if runs_on and delivery.limited else "ended"
            log_outcome(delivery, outcome)
        self._hear(outcome)

    def _hear(self, outcome: Outcome) -> None:
        key = outcome.job_id, outcome.token
        if (delivery := self.attempts.pop(key, None)) is not None:
            self._overdue_at.pop(key, None)
            self._unsent.pop(key, None)
            if outcome.handler == "running":
                self._stragglers[key], self._all_stragglers[key] = delivery, outcome
            self._link.report(outcome)
            if not self.attempts:
                self.changed.set()
        elif outcome.handler != "running" and key in self._stragglers:
            del self._stragglers[key]
            self._link.report(replace(self._all_stragglers.pop(key, outcome), handler="ended_since"))

    # What the child calls

    def ready(self) -> None:
        self.is_ready.set()
        unsent, self._unsent = self._unsent, {}
        self.deliver(list(unsent.values()))

    def report(self, outcomes: list[dict[str, Any]]) -> None:
        for fields in outcomes:
            self._hear(Outcome(**fields))

    def progress(self, job_id: str, token: int, value: Json) -> None:
        if (job_id, token) in self.attempts:
            self._link.progress(job_id, token, value)

    async def enqueue(self, tenant: str, jobs: Sequence[dict[str, Any]]) -> list[str]:
        return await self._link.enqueue(tenant, list(map(NewJob.from_fields, jobs)))

    async def append(self, outputs: Sequence[dict[str, Any]]) -> list[bool]:
        with self._transferring():
            return await self._link.append([Output(**fields) for fields in outputs])

    async def poll_flows(self, room: int, wait: float, holding: list[dict[str, Any]] | None) -> list[News]:
        if self.relay is None or self.is_replaced:
            raise Unavailable("another process has taken over the functions")
        return await self.relay.poll(room, wait, holding)

    async def record_flows(self, reports: list[dict[str, Any]]) -> None:
        assert self.relay is not None
        await self.relay.record(reports)

    async def put(self, tenant: str, data: bytes) -> str:
        with self._transferring():
            return await self._blobs().put(tenant, data)

    async def get(self, tenant: str, name: str) -> bytes:
        with self._transferring():
            return await self._blobs().get(tenant, name)

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        """A child that waits for the store has not hung, and its timeouts leave that wait out."""
        self._transfers += 1
        began, failed = time.monotonic(), False
        try:
            yield
        except Unavailable:
            failed = True
            raise
        finally:
            self._transfers -= 1
            if failed or time.monotonic() - began > _SLOW_TRANSFER:
                self._start_timing({key: self.attempts[key] for key in self._overdue_at})

    async def value(self, job_id: str, token: int, name: str) -> Json | None:
        return self._context(job_id, token).get(name)

    async def values(self, job_id: str, token: int) -> dict[str, Json]:
        return self._context(job_id, token).copy()

    def _context(self, *key: Any) -> Values:
        delivery = self.attempts.get(key) or self._stragglers.get(key)
        if delivery is None or delivery.context is None:
            raise Unavailable("this Context's attempt is over, so it cannot reach the engine")
        return delivery.context


class SplitWorker(Worker):
    def __init__(
        self, settings: ChildSettings, tasks: Mapping[str, Task[..., Any]], link: Link, **options: Any
    ) -> None:
        plain = {name: task for name, task in tasks.items() if not isinstance(task, ServedFunction)}
        super().__init__(plain, link, **options)
        self.flow_link = relay = Relay() if len(plain) < len(tasks) else None
        given = {
            **asdict(settings),
            "concurrency": options["concurrency"],
            "limits": asdict(options["limits"]),
        }
        self._child_program = (settings.folder, _PROGRAM % json.dumps(given))
        self._apart = {name for name, task in tasks.items() if task.executor == "thread"}
        self._new_child = partial(_Child, link, tasks, self.stragglers, options["blobs"], relay)
        self._children: list[_Child] = []
        """The last is given new attempts. Any others have hung, and are kept while they hold some."""
        self._last_metrics: list[Family] = []
        self._stopping = asyncio.Event()
        self._start_child()

    @property
    def running(self) -> int:
        return super().running + sum(len(child.attempts) for child in self._children)

    @property
    def deliveries(self) -> list[Delivery]:
        return super().deliveries + [each for child in self._children for each in child.attempts.values()]

    def deliver(self, deliveries: list[Delivery]) -> None:
        if not self._stopping.is_set() and (apart := [it for it in deliveries if it.task in self._apart]):
            self._children[-1].deliver(apart)
            deliveries = [each for each in deliveries if each.task not in self._apart]
        super().deliver(deliveries)

    def revoke(self, job_id: str, token: int) -> None:
        super().revoke(job_id, token)
        for child in self._children:
            child.revoke((job_id, token))

    async def started(self) -> None:
        """Returns once the child has loaded the app, or has failed to."""
        child = self._children[-1]
        loaded = asyncio.create_task(child.is_ready.wait())
        try:
            await asyncio.wait([loaded, child.life], return_when=asyncio.FIRST_COMPLETED)
        finally:
            loaded.cancel()

    async def app_metrics(self) -> list[Family]:
        """A child that is too busy to answer shows its last numbers."""
        if self._children and self._children[-1].is_ready.is_set():
            with anyio.move_on_after(_SCRAPE_TIMEOUT), suppress(CallboardError):
                self._last_metrics = await self._children[-1].metrics()
        return self._last_metrics

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(super().run)
                await self._supervise()
        finally:
            for child in self._children:
                child.life.cancel()

    async def drain(self, timeout: float) -> None:
        self._stopping.set()
        async with anyio.create_task_group() as group:
            for child in self._children:
                group.start_soon(self._drain_child, child, timeout)
            await super().drain(timeout)

    async def _drain_child(self, child: _Child, timeout: float) -> None:
        if child.is_ready.is_set():
            child.tell("drain", min(timeout, sys.float_info.max))
            with anyio.move_on_after(timeout + _TIME_TO_HAND_BACK):
                while child.attempts:
                    child.changed.clear()
                    await child.changed.wait()
            if not child.attempts:
                patience = _TIME_TO_EXIT if timeout else _TIME_TO_HAND_BACK
                # Only the child knows whether its functions' steps are still running.
                with anyio.move_on_after(patience + (timeout if child.relay else 0)):
                    await asyncio.wait([child.life])
        child.life.cancel()
        await asyncio.wait([child.life])
        child.end_all("released")

    def _start_child(self) -> None:
        for older in self._children:
            older.is_replaced = True
        child = self._new_child()
        child.life = asyncio.create_task(child.live(*self._child_program), name="callboard.child")
        self._children.append(child)

    async def _supervise(self) -> None:
        children = self._children
        while children:
            # Judged as of before the wait: if this process stalls, the child's reports are still unread.
            lives, before = [child.life for child in children], time.monotonic()
            await asyncio.wait(lives, timeout=CHECK_EVERY, return_when=asyncio.FIRST_COMPLETED)
            for child in children.copy():
                is_wanted = child is children[-1] and not self._stopping.is_set()
                if child.life.done():
                    self._bury(child, is_wanted)
                elif child.time_out_overdue(before) and is_wanted:
                    logger.warning("The process that runs tasks in threads has hung, so another is started")
                    self._start_child()
                elif child is not children[-1] and not child.attempts:
                    child.life.cancel()

    def _bury(self, child: _Child, is_wanted: bool) -> None:
        self._children.remove(child)
        if child.life.cancelled():
            return child.end_all("released")
        cause = child.life.result()
        if is_wanted and not child.is_ready.is_set():
            raise Unavailable(f"the app cannot be loaded a second time, for its plain functions: {cause}")
        if is_wanted:
            logger.warning("The tasks that use threads need a new process, because %s", cause)
            self._start_child()
        child.end_all("lost", cause)
        while is_wanted and child.relay is not None and child.relay.held:
            # Counted, so that a step which kills its process does not do so for ever. It frees no slot.
            self._link.report(Outcome(*child.relay.held.pop(), "lost", error=cause, handler="ended_since"))
