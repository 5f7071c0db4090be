"""The service's operations on runs."""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import TypeVarTuple

from ...persistence.records.rows import StoredRun
from ...persistence.schema import RECEIPTS, RUNS, ReceiptRow
from ...persistence.store import Query, Test
from ...workflow.definition.definition import Definition
from ...workflow.errors import StoreError
from ...workflow.rules import machine
from ...workflow.rules.retry import redone
from ...workflow.rules.turn import Turn
from ...workflow.state.run import Run
from ...workflow.state.states import WAITING_APPROVAL
from ..contract.requests import Decision, NewRun, Paging, RunFilter
from ..contract.views import Event, GateView, Page, RunSummary, RunView
from .base import Calls, bad_cursor, earliest_shown_as, key_reused, not_found, write
from .history import events
from .view_builders import gate_view, run_summary, run_view

Values = TypeVarTuple("Values")


class RunCalls(Calls):
    __slots__ = ()

    @write
    async def submit(self, run: NewRun) -> str:
        hub = self._hub
        if run.idempotency_key is None:
            return hub.runs.submit(self._tenant, run).id
        receipt_id = self._receipt_id("run", run.idempotency_key)
        for receipt in (await hub.reader.find(RECEIPTS, [receipt_id])).values():
            first_id = str(receipt.subject)
            first = await self._workflow_of(first_id)
            if first not in (None, run.definition.name):
                raise key_reused(run.idempotency_key, "workflow", first, run.definition.name)
            return first_id
        run_id = hub.runs.submit(self._tenant, run).id
        hub.journal.put(RECEIPTS, ReceiptRow(receipt_id, [run_id], run_id, None))
        return run_id

    async def _workflow_of(self, run_id: str) -> str | None:
        """None if retention has just deleted the run."""
        if (supervisor := self._hub.runs.get(run_id)) is not None:
            return supervisor.run.definition.name
        rows = await self._hub.reader.select(Query(RUNS, [("id", "in", [run_id])], columns=["name"]))
        return next((name for (name,) in rows), None)

    async def get_run(self, run_id: str) -> RunView:
        return await self._shown(await self._run(run_id))

    async def _shown(self, run: Run) -> RunView:
        view = run_view(self._hub, run)
        await self._hub.journal.flushed(run.batch)
        return view

    async def wait_run(self, run_id: str, timeout: float | None) -> RunView:
        run = await self._run(run_id)
        if run.live:
            await self._hub.endings.wait(run_id, timeout)
        return await self._shown(run)

    async def get_definition(self, run_id: str) -> Definition:
        run = await self._run(run_id)
        await self._hub.journal.flushed(run.batch)
        return run.definition

    async def history(self, run_id: str, after: int = 0, limit: int = 10_000, wait: float = 0) -> list[Event]:
        hub, run = self._hub, await self._run(run_id)
        after, limit = max(after, 0), max(limit, 1)
        if wait > 0 and run.live and after >= run.log_start + len(run.log):
            await hub.changes.wait(run_id, wait)
        start, batch = run.log_start, run.batch
        facts = run.log[max(after - start, 0) : max(after + limit - start, 0)]
        if after < start:
            facts = await hub.reader.facts(run_id, after, min(start, after + limit)) + facts
        await hub.journal.flushed(batch)
        await self._check_still_there(run_id)
        return events(run.definition, facts[:limit], after + 1)

    async def _check_still_there(self, run_id: str) -> None:
        """Raises NotFound if retention began to delete the run while several queries were reading it.

        The run's row is deleted first, so if that is still there the queries saw all of the run.
        """
        if self._hub.pruner.has_taken_runs and run_id not in self._hub.runs:
            await self._own_row(RUNS, run_id, "workflow")

    async def _command(self, run_id: str, message: Callable[[Turn, *Values], None], *values: *Values) -> None:
        run = await self._run(run_id)
        supervisor = self._hub.runs.get(run_id)
        if supervisor is not None:
            supervisor.ask(message, *values)
        else:
            # The run has ended, so the rules change nothing and only give their refusal.
            message(Turn(run, self._hub.world, self._hub.clock.now()), *values)

    @write
    async def cancel_run(self, run_id: str, compensate: bool = True) -> None:
        await self._command(run_id, machine.cancel, compensate)

    @write
    async def pause_run(self, run_id: str) -> None:
        await self._command(run_id, machine.set_paused, True)

    @write
    async def resume_run(self, run_id: str) -> None:
        await self._command(run_id, machine.set_paused, False)

    @write
    async def decide(self, run_id: str, step: str, decision: Decision) -> None:
        values = (decision.approved, decision.by, decision.data, decision.reason, decision.idempotency_key)
        await self._command(run_id, machine.decide, step, *values)

    async def retry_run(self, run_id: str) -> None:
        try:
            await self._retry(run_id)
        except StoreError:
            await self._check_still_there(run_id)
            raise

    @write
    async def _retry(self, run_id: str) -> None:
        hub = self._hub
        machine.check_retry(await self._run(run_id))
        # Pinned, so that neither the run nor its letters can leave memory between the reads and the turn.
        with hub.row_cache.pinned():
            letters = await hub.dead_letters.of_family(run_id)
            if run_id not in hub.runs:
                stored = await hub.reader.families([run_id])
                if not stored:
                    raise not_found("workflow", run_id)
                if run_id not in hub.runs:
                    machine.check_retry(stored[0])
                    hub.runs.adopt(stored)
            supervisor = hub.runs[run_id]
            hub.turns.drain()
            family = {id: member.run for id, member in (supervisor.family or {}).items()}
            replaced = list(redone(supervisor.run, family)) if letters else []
            supervisor.ask(machine.retry)
            hub.dead_letters.settle(letters, replaced)

    async def list_runs(self, where: RunFilter) -> Page[RunSummary]:
        columns = ("name", "state", "status", "parent_id", "idempotency_key")
        tests: list[Test] = [(column, "=", getattr(where, column)) for column in columns]
        page = await self._page(RUNS, where, [*tests, ("parent_id", "null", where.top_level or None)])
        return Page([run_summary(StoredRun(row)) for row in page.items], page.next_cursor, page.total)

    async def list_gates(self, paging: Paging) -> Page[GateView]:
        limit, gates = self._page_size(paging), await self._waiting_gates(paging)
        total = len(gates) if paging.include_total else None
        if paging.cursor is None:
            gates = gates[max(paging.offset, 0) :]
        else:
            run_id, _, index = paging.cursor.partition(".")
            if not (index.isascii() and index.isdigit() and len(index) < 10):
                raise bad_cursor(paging.cursor)
            last = (run_id, int(index))
            gates = [gate for gate in gates if gate[:2] != last and (gate[:2] > last) == paging.oldest_first]
        shown = [(run, run.steps[index]) for _, index, run in gates[:limit]]
        views = [gate_view(run, step) for run, step in shown if step.state == WAITING_APPROVAL]
        cursor = "{}.{}".format(*gates[limit - 1][:2]) if len(gates) > limit else None
        return await self._once_stored(Page(views, cursor, total))

    async def _waiting_gates(self, paging: Paging) -> list[tuple[str, int, Run]]:
        """In the order of their runs. Every run that waits is in memory, so no table is read."""
        start = earliest_shown_as(paging.created_after) if paging.created_after else float("-inf")
        end = earliest_shown_as(paging.created_before) if paging.created_before else float("inf")
        gates = []

        @cache
        def gate_indexes(definition: Definition) -> list[int]:
            return [spec.index for spec in definition.steps if spec.traits.takes_decision]

        for number, supervisor in enumerate(list(self._hub.runs.values()), 1):
            run = supervisor.run
            if run.tenant == self._tenant and start <= run.created_at < end:
                indexes = gate_indexes(run.definition)
                gates += [(run.id, at, run) for at in indexes if run.steps[at].state == WAITING_APPROVAL]
            if number % 10_000 == 0:
                await asyncio.sleep(0)
        return sorted(gates, reverse=not paging.oldest_first)
