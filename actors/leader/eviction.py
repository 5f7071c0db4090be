"""What stays in a leader's memory: finished work leaves it, and parked runs are packed."""

import asyncio
from typing import TYPE_CHECKING, Final

from ...persistence.journal.dirty_set import Covered
from ...workflow.state.packing import is_parked, pack
from ...workflow.state.run import Run
from ...workflow.state.states import COMPLETED
from ..runtime.clock import Alarm
from .supervisor import Supervisor

if TYPE_CHECKING:
    from .hub import Hub

_FREED_AT_ONCE: Final = 2000


class Eviction:
    def __init__(self, hub: "Hub", tidy_after: float) -> None:
        self._hub = hub
        self._tidy_after = tidy_after
        self._alarm: Alarm | None = None
        self.read_runs: dict[str, Run] = {}
        """A few finished runs that were lately read back. Replaced whenever a stored run may change."""
        self.read_runs_wanted = False

    def adopt(self, family: list[Run]) -> None:
        """Gives stored runs, each after its parent, supervisors again."""
        hub = self._hub
        self.read_runs = {}
        if family:
            hub.retention.removal.check_not_going(family[0].id)
        for run in family:
            if run.id not in hub.supervisors and not _never_needed_again(run):
                hub.supervise(run)

    def tidy_later(self) -> None:
        hub = self._hub
        if self._alarm is None and (self.read_runs or hub.read_ahead.jobs or hub.journal.holds_anything):
            self._alarm = hub.clock.call_later(self._tidy_after, self._tidy)

    def stop(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()

    def _tidy(self) -> None:
        hub, self._alarm = self._hub, None
        if not self.read_runs_wanted:
            self.read_runs = {}
        self.read_runs_wanted = False
        hub.read_ahead.forget()
        hub.journal.tidy()
        # This alarm rings soon after any write and never in an idle engine, which suits the warning too.
        if hub.endings.waiting:
            hub.roster.warn_of_unserved()

    def evict(self, covered: Covered, batch: int) -> None:
        hub = self._hub
        hub.read_ahead.forget()  # The checkpoint may have deleted jobs.
        hub.retention.note(covered)
        jobs, supervisors = hub.jobs, hub.supervisors
        for job in covered.jobs:
            if job.ended_at is not None and job.batch <= batch:
                jobs.pop(job.id, None)
        for run in covered.runs:
            if run.batch > batch:
                continue
            if run.live:
                if is_parked(run):
                    pack(run)
                continue
            root = supervisors.get(run.parent.root_id) if run.parent else None
            if root is None:
                if (supervisor := supervisors.get(run.id)) is not None:
                    self._forget(supervisor, batch)
            elif _never_needed_again(run) and root.family and (child := root.family.pop(run.id, None)):
                self._forget(child, batch)

    def _forget(self, supervisor: Supervisor, batch: int) -> None:
        """A family goes all at once, so that a retry or a deletion never finds half of it in memory."""
        supervisors, family = self._hub.supervisors, supervisor.family or {}
        for member in (supervisor, *family.values()):
            run = member.run
            if run.ended_at is not None and run.batch <= batch:
                supervisors.pop(run.id, None)
            elif member is supervisor:
                return
        if len(family) > _FREED_AT_ONCE:
            _free_gradually(family)


def _free_gradually(family: dict[str, Supervisor]) -> None:
    """Freeing a run takes many times longer than forgetting it."""
    for _ in range(min(len(family), _FREED_AT_ONCE)):
        family.popitem()
    if family:
        asyncio.get_running_loop().call_soon(_free_gradually, family)


def _never_needed_again(run: Run) -> bool:
    """Any other child stays with its top-level run, which may yet retry it or roll it back."""
    return run.parent is not None and run.state == COMPLETED and not run.definition.can_undo
