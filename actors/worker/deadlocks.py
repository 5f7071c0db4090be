"""Warns when handlers wait for work that cannot start until they end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from typing import Final, TypeVar
from weakref import WeakSet

from ...workflow.errors import CallboardError
from ..contract.delivery import Delivery, Key
from ..contract.views import JobView, RunView
from ..tasks.task import Task
from ..telemetry.logs import log
from .outcomes import current_delivery

View = TypeVar("View", JobView, RunView)
_Wait = Callable[[str, float | None], Awaitable[View]]

NO_FREE_WORKER: Final = "it waits for a free worker"
LOOK_EVERY: Final = 5.0
_WARN_EVERY: Final = 60.0


def no_room(limit: str) -> str:
    return f"limit {limit!r} has no room"


class Waits:
    """One worker's handlers that are waiting for a job or a run. They may be on any thread."""

    def __init__(self, slots: int, task_of: Callable[[Key], Task[..., object] | None]) -> None:
        self.slots = slots
        self.task_of = task_of
        """Finds the task of an attempt that the worker is running."""
        self.waiting: dict[object, Key] = {}
        self.warned_at = -inf
        _OF_WORKERS.add(self)

    def scarce(self, key: Key) -> dict[str, str]:
        """What the waiting handlers have used up, as a map from `waiting_for`'s words to the warning's."""
        tasks = [task for each in set(self.waiting.copy().values()) if (task := self.task_of(each))]
        found = {}
        if len(tasks) >= self.slots:
            found[NO_FREE_WORKER] = f"every slot of this worker ({self.slots:,})"
        for limit in own.limits if (own := self.task_of(key)) else ():
            if limit.concurrent and sum(limit in task.limits for task in tasks) >= limit.concurrent:
                found[no_room(limit.name)] = f"every place in limit {limit.name!r} ({limit.concurrent:,})"
        return found


class _InChildProcess(Waits):
    """A child cannot see what its worker's other handlers are doing."""

    def scarce(self, key: Key) -> dict[str, str]:
        return {NO_FREE_WORKER: "one or more of this worker's few processes"}


_OF_WORKERS: Final[WeakSet[Waits]] = WeakSet()
_IN_CHILD: Final = _InChildProcess(1, lambda _: None)


def watched(wait: _Wait[View], id: str, timeout: float | None) -> Awaitable[View]:
    """`wait(id, timeout)`. Inside a handler, it also looks out for a deadlock."""
    delivery = current_delivery()
    return wait(id, timeout) if delivery is None else _watched(delivery, wait, id, timeout)


async def _watched(delivery: Delivery, wait: _Wait[View], id: str, timeout: float | None) -> View:
    key = (delivery.job_id, delivery.token)
    waits = next((each for each in list(_OF_WORKERS) if each.task_of(key)), None)
    if waits is None:
        if any(each is not _IN_CHILD for each in list(_OF_WORKERS)):  # Its attempt is over.
            return await wait(id, timeout)
        waits = _IN_CHILD
    lookout = asyncio.create_task(_look_out(waits, delivery, wait, id))
    waits.waiting[lookout] = key
    try:
        return await wait(id, timeout)
    finally:
        del waits.waiting[lookout]
        lookout.cancel()


async def _look_out(waits: Waits, delivery: Delivery, wait: _Wait[View], id: str) -> None:
    while True:
        await asyncio.sleep(LOOK_EVERY)
        if time.monotonic() < waits.warned_at + _WARN_EVERY:
            continue
        with suppress(CallboardError):
            scarce = waits.scarce((delivery.job_id, delivery.token))
            view = await wait(id, 0) if scarce else None
            if view is None or time.monotonic() < waits.warned_at + _WARN_EVERY:
                continue
            kind = "job" if isinstance(view, JobView) else "run"
            reasons = [view.waiting_for or ""] if isinstance(view, JobView) else view.waiting_for
            if found := [(why, held) for why in reasons for lack, held in scarce.items() if lack in why]:
                waits.warned_at, (why, held) = time.monotonic(), found[0]
                log(
                    logging.WARNING,
                    delivery,
                    f"may be in a deadlock. It waits for {kind} {id} ({why}), and handlers that wait hold "
                    f"{held}. Make the two jobs steps of a workflow, which holds nothing while it waits",
                )
