"""`callboard workflow check`."""

import sys
from collections.abc import AsyncIterator
from contextlib import closing, redirect_stdout
from typing import TYPE_CHECKING

import click

from ...workflow.errors import NotFound
from ..exits import Exit, Failure
from ..options import option
from ..output.terminal import plural, show, show_json
from ..target import Target, with_target

if TYPE_CHECKING:
    from ...actors.contract.service import Service
    from ...actors.contract.views import RunSummary


@click.command()
@click.argument("run_ids", metavar="[RUN_ID]...", nargs=-1)
@option("--app", metavar="MODULE:APP", required=True, help="The code that is to be deployed.")
@with_target
async def check(target: Target, run_ids: tuple[str, ...], app: str, as_json: bool) -> None:
    """Replay live runs of functions against new code.

    It starts and stores nothing, and exits with 1 if any run would pause. With --db, it checks every tenant.
    """
    from ...actors.flows.check import Rehearsal
    from ...actors.flows.function import WorkflowFunction
    from ...engine import Engine
    from ..loading import load_app

    checked, mismatches = 0, []
    with redirect_stdout(sys.stderr):  # What the app prints must not end up inside the JSON.
        workflows = load_app(app).workflows
        functions = {name: each for name, each in workflows.items() if isinstance(each, WorkflowFunction)}
        if not functions:
            raise Failure(f"{app} has no workflow that is a function")
        async with target.open() as engine:
            services = [engine.service]
            if isinstance(engine, Engine) and target.tenant is None and not run_ids:
                services = list(map(engine.host.service, await engine.host.work.list_tenants()))
            for service in services:
                with closing(Rehearsal(service, engine.host.blobs, engine.limits)) as rehearsal:
                    async for run in _runs(service, run_ids, list(functions)):
                        try:
                            mismatch = await rehearsal.mismatch(run.id, functions)
                        except NotFound:  # It has ended and been deleted since it was listed.
                            continue
                        checked += 1
                        if mismatch is not None:
                            mismatches.append({"run_id": run.id, "workflow": run.name, "mismatch": mismatch})
    if as_json:
        show_json({"checked": checked, "mismatches": mismatches})
    else:
        for each in mismatches:
            show("{run_id} ({workflow}): {mismatch}".format_map(each))
        show(f"Checked {plural(checked, 'run')}: {len(mismatches) or 'none'} would be paused by this code.")
    if mismatches:
        raise click.exceptions.Exit(Exit.NOT_COMPLETED)


async def _runs(service: "Service", ids: tuple[str, ...], names: list[str]) -> AsyncIterator["RunSummary"]:
    from ...actors.contract.requests import RunFilter
    from ...inputs import make_filter

    for id in ids:
        yield await service.get_run(id)
    for name in () if ids else names:
        cursor = None
        while True:
            live = {"name": name, "state": ["running", "paused"], "cursor": cursor}
            page = await service.list_runs(make_filter(RunFilter, live))
            for run in page.items:
                yield run
            if (cursor := page.next_cursor) is None:
                break
