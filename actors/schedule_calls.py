"""The service's operations on schedules. Where one takes an id, the schedule's name does as well."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from ..persistence.schema import SCHEDULES
from ..workflow.codec import decode
from ..workflow.errors import Conflict
from .calls import Calls, not_found, write
from .cron import DELETED
from .requests import NewSchedule, Paging
from .schedule import Schedule, context_of, restore_schedule
from .viewing import moment, optional_moment
from .views import Page, ScheduleView

log = logging.getLogger("callboard.cron")


class ScheduleCalls(Calls):
    __slots__ = ()

    def _schedule(self, schedule_id: str) -> Schedule:
        schedule = self._hub.cron.find(self._tenant, schedule_id)
        if schedule is None:
            raise not_found("cron schedule", schedule_id)
        return schedule

    @write
    async def create_schedule(
        self, schedule: NewSchedule, replace: bool = False, marks: Sequence[str] = ()
    ) -> str:
        old = self._hub.cron.find(self._tenant, schedule.name) if marks else None
        # With the same target, it is taken for the same app under a new name.
        if old and _is_another_apps(old, marks) and (theirs := _target(old.plan)) != _target(schedule):
            raise Conflict(
                f"another app declares the schedule {schedule.name!r}, for {theirs}:"
                " rename one of them, or delete that one first",
                "name_taken",
            )
        return self._hub.cron.put(self._tenant, schedule, replace).id

    async def get_schedule(self, schedule_id: str) -> ScheduleView:
        try:
            return _view(self._schedule(schedule_id))
        finally:
            await self._hub.journal.flushed()

    async def list_schedules(self, paging: Paging) -> Page[ScheduleView]:
        page = await self._page(SCHEDULES, paging, [("schedule", "not null", True)])
        known = self._hub.cron.schedules
        views = [_view(known.get(row[0]) or restore_schedule(row)) for row in page.items]
        await self._hub.journal.flushed()
        return Page(views, page.next_cursor, page.total)

    @write
    async def set_schedule_paused(self, schedule_id: str, paused: bool) -> None:
        self._hub.cron.set_paused(self._schedule(schedule_id), paused)

    async def delete_schedule(self, schedule_id: str) -> None:
        await self._remove(schedule_id)
        await self._drop_removed_rows()

    @write
    async def _remove(self, schedule_id: str) -> None:
        self._hub.cron.remove(self._schedule(schedule_id))

    async def _drop_removed_rows(self) -> None:
        journal = self._hub.journal
        await journal.checkpointed()  # Or the deletion would write a whole backlog in one turn.
        gone = journal.delete(DELETED)
        await asyncio.gather(gone, journal.flushed())  # Only the second gives up on a stalled store.

    async def own_schedules(self, marks: Sequence[str], schedule_ids: Sequence[str]) -> None:
        """Notes that an app declares these schedules, and deletes the others that it used to declare.

        Two apps are versions of the same one if they share a mark.
        """
        if await self._own(marks, schedule_ids):
            await self._drop_removed_rows()

    @write
    async def _own(self, marks: Sequence[str], schedule_ids: Sequence[str]) -> bool:
        cron, declared, ours, removed = self._hub.cron, set(schedule_ids), set(marks), False
        for schedule in [each for each in cron.schedules.values() if each.tenant == self._tenant]:
            if schedule.id in declared:
                if _is_another_apps(schedule, marks):
                    log.warning("Schedule %r was another app's, and is now this one's", schedule.plan.name)
                cron.set_owner(schedule, sorted(ours))
            elif not ours.isdisjoint(schedule.progress.owner):
                log.warning("Deleting schedule %r, which its app no longer declares", schedule.plan.name)
                cron.remove(schedule)
                removed = True
        return removed


def _is_another_apps(schedule: Schedule, marks: Sequence[str]) -> bool:
    return bool(schedule.progress.owner) and set(marks).isdisjoint(schedule.progress.owner)


def _target(plan: NewSchedule) -> str:
    return f"task {plan.job.task!r}" if plan.job else f"workflow {plan.run and plan.run.definition.name!r}"


def _view(schedule: Schedule) -> ScheduleView:
    plan, progress = schedule.plan, schedule.progress
    job, run = plan.job, plan.run
    payload: dict[str, Any] = decode(job.payload) if job else {}
    options = dict(job.options) if job else {}
    if run is not None:
        payload = {name: decode(text) for name, text in context_of(run).items()}
        options = {} if run.queue is None else {"queue": run.queue}
    return ScheduleView(
        id=schedule.id,
        name=plan.name,
        cron=plan.cron,
        timezone=plan.timezone,
        overlap=plan.overlap,
        enabled=progress.enabled,
        tenant=schedule.tenant,
        task=job.task if job else None,
        workflow=run.definition.name if run else None,
        payload=payload,
        options=options,
        created_at=moment(schedule.created_at),
        next_run_at=moment(progress.next_at),
        last_fired_at=optional_moment(progress.last_fired_at),
        last_started_id=progress.last_started_id,
    )
