"""Sends a run's orders to its child runs, which may be very many, and on disk.

Orders that are not sent at once are stored in the parent's row. A child takes an order in the same commit as
the row moves past it, so after a crash each child still gets each order once, and in turn.
"""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Final

from ...workflow.errors import Unavailable
from ...workflow.rules import machine
from ...workflow.rules.parking import recipients
from ..leader.live_runs import LiveRuns
from ..leader.supervisor import Supervisor
from ..runtime.clock import Clock
from ..runtime.turns import Turns
from .loader import Loader

log = logging.getLogger("callboard.supervisor")

ORDERS_PER_BATCH: Final = 100
"""Of those to all of a step's children. The rules themselves bound the orders to single children."""
_TRY_AGAIN_AFTER: Final = 1.0


@dataclass(eq=False)
class ChildOrders:
    _clock: Clock
    _turns: Turns
    _runs: LiveRuns
    _loader: Loader

    def __post_init__(self) -> None:
        self._allowance = ORDERS_PER_BATCH
        self.waiting: dict[Supervisor, None] = {}
        """Parents that go on in a later batch, the one that has waited longest first."""
        self._loading: set[Supervisor] = set()
        self._unreadable: dict[Supervisor, set[str]] = {}

    def send(self, parent: Supervisor) -> None:
        """Sends as many as it can now, and sees to it that the parent gets a turn to send the others."""
        run, orders = parent.run, parent.run.orders or []
        while orders:
            pending = orders[0]
            for passed, child_id in recipients(run, pending):
                if (child := self._runs.get(child_id)) is None:
                    if child_id not in self._unreadable.get(parent, ()):
                        return self._load_next(parent)
                else:
                    if isinstance(pending["to"], int):
                        if self._allowance <= 0:
                            return self.waiting.setdefault(parent)
                        self._allowance -= 1
                    child.tell(machine.parent_orders, pending["order"], pending["number"])
                pending["passed"] = passed
            del orders[0]
        run.orders = None
        self._unreadable.pop(parent, None)

    def finish_batch(self) -> None:
        while self.waiting and self._allowance > 0:
            parent = next(iter(self.waiting))
            del self.waiting[parent]
            parent.nudge()
            self._turns.drain()
        self._allowance = ORDERS_PER_BATCH

    def committed(self) -> None:
        if self.waiting:
            self._turns.soon()

    def _load_next(self, parent: Supervisor) -> None:
        if parent not in self._loading:
            self._loading.add(parent)
            self._loader.in_background(partial(self._load, parent))

    async def _load(self, parent: Supervisor) -> None:
        run = parent.run
        upcoming = (id for pending in run.orders or () for _, id in recipients(run, pending))
        try:
            async with self._loader.holding(islice(upcoming, ORDERS_PER_BATCH)) as failures:
                for id, error in failures.items():
                    log.error("Run %s cannot reach its child %s: %s", run.id, id, error, extra={"run": id})
                    self._unreadable.setdefault(parent, set()).add(id)
                self._go_on(parent)
                self._turns.drain()
        except Unavailable:
            self._clock.call_later(_TRY_AGAIN_AFTER, partial(self._go_on, parent))

    def _go_on(self, parent: Supervisor) -> None:
        self._loading.remove(parent)
        if parent.run.orders:
            parent.nudge()
            self._turns.soon()
        else:
            self._unreadable.pop(parent, None)
