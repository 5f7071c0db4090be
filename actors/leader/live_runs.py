"""The runs that a leader has in memory, and their supervisors."""

import asyncio
from collections.abc import Iterable
from typing import Final

from cachetools import FIFOCache

from ...workflow.errors import NotFound
from ...workflow.rules import machine
from ...workflow.state.packing import is_parked, pack
from ...workflow.state.run import Run
from ...workflow.state.states import COMPLETED
from ..contract.requests import NewRun
from ..telemetry.tracing import new_trace
from .supervisor import RunServices, Supervisor

_FREED_AT_ONCE: Final = 2000
_READ_RUNS_KEPT: Final = 64


class LiveRuns(dict[str, Supervisor]):
    """By id: every unfinished run, and finished ones until they are evicted. Only its methods change it."""

    def __init__(self, services: RunServices) -> None:
        self._services = services
        services.runs = self
        self.being_deleted: frozenset[str] = frozenset()
        self.read_runs_wanted = False
        self.forget_read_runs()

    def forget_read_runs(self) -> None:
        """Replaces the cache of finished runs. Clearing it would let a read in flight add a stale run."""
        self.read_runs = FIFOCache[str, Run](_READ_RUNS_KEPT)

    def supervise(self, run: Run) -> Supervisor:
        supervisor = self[run.id] = Supervisor(self._services, run)
        if run.parent is not None and (root := self.get(run.parent.root_id)) is not None:
            root.family = root.family or {}
            root.family[run.id] = supervisor
        return supervisor

    def submit(self, tenant: str, new: NewRun) -> Run:
        services, given = self._services, new.definition
        now, context, metadata = (
            services.clock.now(),
            given.context | new.context,
            new.metadata or given.metadata,
        )
        given.size.check(services.world.limits)
        definition = services.reader.keep(given)
        id, trace = services.world.ids.next(now), new.trace or new_trace(definition.name)
        run = Run(id, tenant, definition, now, context, metadata, new.queue, new.idempotency_key, trace=trace)
        services.journal.backpressure.charge(sum(map(len, context.values())) + len(metadata))
        self.supervise(run).tell(machine.start, False)
        return run

    def adopt(self, family: list[Run]) -> None:
        """Supervises runs that were read from the store. A parent must come before its children."""
        self.forget_read_runs()
        if family and family[0].id in self.being_deleted:
            raise NotFound(f"workflow not found: {family[0].id}")
        for run in family:
            if run.id not in self and not _never_needed_again(run):
                self.supervise(run)

    def evict(self, runs: Iterable[Run], batch: int) -> None:
        """Forgets finished runs and packs parked ones, except those that changed after `batch`."""
        for run in runs:
            if run.batch > batch:
                continue
            if run.live:
                if is_parked(run):
                    pack(run)
                continue
            root = self.get(run.parent.root_id) if run.parent else None
            if root is None:
                if (supervisor := self.get(run.id)) is not None:
                    self._forget(supervisor, batch)
            elif _never_needed_again(run) and root.family and (child := root.family.pop(run.id, None)):
                self._forget(child, batch)

    def _forget(self, supervisor: Supervisor, batch: int) -> None:
        """A family goes all at once, so that a retry or a deletion never finds half of it in memory."""
        family = supervisor.family or {}
        for member in (supervisor, *family.values()):
            run = member.run
            if run.ended_at is not None and run.batch <= batch:
                self.pop(run.id, None)
            elif member is supervisor:
                return
        if len(family) > _FREED_AT_ONCE:
            _free_gradually(family)


def _free_gradually(family: dict[str, Supervisor]) -> None:
    """Dropping the last reference to a huge family at once would stall the loop while Python frees it."""
    for _ in range(min(len(family), _FREED_AT_ONCE)):
        family.popitem()
    if family:
        asyncio.get_running_loop().call_soon(_free_gradually, family)


def _never_needed_again(run: Run) -> bool:
    """Any other child stays with its top-level run, which may yet retry it or roll it back."""
    return run.parent is not None and run.state == COMPLETED and not run.definition.can_undo
