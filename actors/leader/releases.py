"""The releases that a store has seen, and which have a live process. It puts their declarations in force.

Who is live is stored too. Otherwise a new leader would go by its own release until the others had found it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Final

from pydantic import TypeAdapter

from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.rules.releases import (
    DeclaredSchedule,
    Release,
    same_app,
    schedules_in_force,
    speaks_for,
    tasks_in_force,
)
from ...workflow.values.codec import Json
from ..contract.requests import AppProcess
from ..runtime.clock import Alarm

if TYPE_CHECKING:
    from .hub import Hub

GONE_AFTER: Final = 20
"""Seconds of silence from a process whose death cannot be seen."""
RELEASES_KEPT: Final = 20
"""Of each app. One that has been forgotten counts as the newest if it comes back."""


@cache
def _task_list() -> TypeAdapter[tuple[TaskDeclaration, ...]]:
    return TypeAdapter(tuple[TaskDeclaration, ...])


@dataclass(slots=True)
class _Record:
    slot: int
    """Names its row, which passes to a later release when this one is forgotten."""
    number: int
    """Rises in the order that the store first saw them, whatever the clock does."""
    rank: int
    """The first number that had these declarations, with whatever versions. The highest is the newest."""
    digest: str
    marks: list[str]
    tasks: Json
    schedules: dict[str, list[Any]] = field(default_factory=dict)

    def read(self) -> Release:
        schedules = {
            tenant: [DeclaredSchedule(*each) for each in declared]
            for tenant, declared in self.schedules.items()
        }
        return Release(self.marks, _task_list().validate_json(self.tasks), schedules)


class Releases:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self._records: dict[str, _Record] = {}
        self._processes: dict[str, str] = {}
        """The live ones, each with its release's digest."""
        self._stored: dict[str, str] = {}
        self._silences: dict[str, int] = {}
        """In seconds, for each of those but this one."""
        self._unstored: str | None = None
        self._is_dead: Callable[[str], bool] | None = None
        self._alarm: Alarm | None = None
        self.live: list[Release] = []
        """Oldest first."""
        self._live_digests: list[str] = []

    def restore_release(self, value: list[Any]) -> None:
        record = _Record(*value)
        self._records[record.digest] = record

    def restore_processes(self, processes: dict[str, str]) -> None:
        self._stored = processes

    def begin(
        self, own: AppProcess | None, is_dead: Callable[[str], bool], passive: bool, outlives_term: bool
    ) -> None:
        """`outlives_term` is whether this process can still be live under the next leader."""
        self._processes = {id: digest for id, digest in self._stored.items() if not is_dead(id)}
        self._silences = dict.fromkeys(self._processes, 0)
        if passive:
            self._read_live()
            return
        self._is_dead = is_dead
        if own is not None:
            self._processes[own.id] = self._record(own).digest
            self._silences.pop(own.id, None)
            self._unstored = None if outlives_term else own.id
        self._settle()

    def stop(self) -> None:
        self._is_dead = None
        if self._alarm is not None:
            self._alarm.cancel()

    # Comings and goings

    def has_schedules(self, process: AppProcess, tenant: str) -> bool:
        return any(tenant in record.schedules for record in self._alike(process))

    def join(
        self, process: AppProcess, tenant: str | None = None, schedules: Sequence[DeclaredSchedule] = ()
    ) -> None:
        """With no `tenant` it is a remote worker, which can keep schedules in force but brings none."""
        record = self._record(process)
        if tenant is not None and tenant not in record.schedules:
            record.schedules[tenant] = [astuple(each) for each in schedules]
            self._store(record)
            self._live_digests = []
        if process.id not in self._processes or process.id in self._silences:
            self._silences[process.id] = 0
        self._processes[process.id] = record.digest
        self._settle()

    def renew(self, process_id: str) -> bool:
        if process_id in self._silences:
            self._silences[process_id] = 0
        return process_id in self._processes

    def leave(self, *process_ids: str) -> None:
        if gone := self._processes.keys() & process_ids:
            for id in gone:
                del self._processes[id]
                self._silences.pop(id, None)
            self._settle()

    def _call_the_roll(self) -> None:
        """It counts its own calls and not the time, so that nobody is blamed for a stall of the leader's."""
        hub, is_dead, self._alarm = self._hub, self._is_dead, None
        if is_dead is not None and hub.journal.problem is None:
            # A process whose loop is blocked still keeps its leases, from a thread.
            working = {job.holder for job, _, _ in hub.leases.held.values()}
            self._silences = {id: 0 if id in working else n + 1 for id, n in self._silences.items()}
            if gone := [id for id, n in self._silences.items() if n >= GONE_AFTER or is_dead(id)]:
                self.leave(*gone)
                hub.soon()
        self._watch()

    def _watch(self) -> None:
        if self._silences and self._alarm is None and self._is_dead is not None:
            self._alarm = self._hub.clock.call_later(1, self._call_the_roll)

    # The store's memory of releases

    def _alike(self, process: AppProcess) -> list[_Record]:
        return [
            record for record in self._records.values() if record.digest.startswith(f"{process.release}/")
        ]

    def _record(self, process: AppProcess) -> _Record:
        digest = f"{process.release}/{process.versions}"
        if digest in self._records:
            return self._records[digest]
        number = max((record.number for record in self._records.values()), default=0) + 1
        tasks, alike = _task_list().dump_json(process.tasks).decode(), self._alike(process)
        record = _Record(self._free_slot(process.marks), number, number, digest, sorted(process.marks), tasks)
        for other in alike:
            record.rank = other.rank
            record.schedules |= other.schedules
        self._records[digest] = record
        self._store(record)
        return record

    def _free_slot(self, marks: Sequence[str]) -> int:
        of_the_app = [record for record in self._records.values() if same_app(record.marks, marks)]
        spare = [record for record in of_the_app if record.digest not in self._processes.values()]
        if not spare or len(of_the_app) < RELEASES_KEPT:
            return len(self._records)
        ranks = Counter(record.rank for record in of_the_app)
        forgotten = min(spare, key=lambda record: (ranks[record.rank] == 1, record.number))
        return self._records.pop(forgotten.digest).slot

    def _store(self, record: _Record) -> None:
        self._hub.settings.put("release", (str(record.slot),), astuple(record))

    # Putting declarations in force

    def _read_live(self) -> bool:
        """Tells whether they have changed."""
        records = [self._records[digest] for digest in set(self._processes.values())]
        digests = [record.digest for record in sorted(records, key=lambda each: (each.rank, each.number))]
        if digests == self._live_digests:
            return False
        self._live_digests, self.live = digests, [self._records[digest].read() for digest in digests]
        return True

    def _settle(self) -> None:
        hub = self._hub
        processes = {id: digest for id, digest in self._processes.items() if id != self._unstored}
        if processes != self._stored:
            self._stored = processes
            hub.settings.put("processes", (), processes)
        self._watch()
        if not self._read_live():
            return
        hub.settings.declare(())
        for tenant in sorted({tenant for release in self.live for tenant in release.schedules}):
            in_force = schedules_in_force(self.live, tenant)
            declared = [
                hub.cron.declare(tenant, schedule, release.marks) for release, schedule in in_force.values()
            ]
            kept = {schedule.id for schedule in declared if schedule is not None}
            for schedule in hub.cron.of_tenant(tenant):
                if schedule.id not in kept and speaks_for(self.live, tenant, schedule.progress.owner):
                    hub.cron.make_dormant(schedule)

    def overrule(self, tasks: Sequence[TaskDeclaration]) -> list[TaskDeclaration]:
        """What to declare when a worker attaches with `tasks`: live releases have the last word."""
        return tasks_in_force([Release((), tasks, {}), *self.live])
