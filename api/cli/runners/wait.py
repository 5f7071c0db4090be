"""Waits for a run or a job, and turns how it ended into the command's exit code."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import click

from ...actors.contract.views import JobView, RunView
from ...handles import JobHandle, RunHandle
from ...operations import Operations
from ..exits import Exit, Failure
from ..output.progress import follow, outcome, why_unfinished
from ..output.tables import value_text
from ..output.terminal import say, show, show_json
from ..target import mention_if_alone


async def _wait(
    engine: Operations,
    handle: RunHandle | JobHandle,
    work: Callable[[], Awaitable[Any]],
    timeout: float | None,
) -> None:
    if not (await handle.get()).done:
        mention_if_alone(engine)
    with anyio.move_on_after(timeout):
        await work()


async def wait_for_run(
    engine: Operations, handle: RunHandle, timeout: float | None, as_json: bool, watch: bool
) -> None:
    async def stream() -> None:
        async for event in handle.events():
            show_json(event, indent=None)

    work = handle.wait if not watch else stream if as_json else lambda: follow(engine, handle)
    await _wait(engine, handle, work, timeout)
    run = await handle.get()
    if as_json and not watch:
        show_json(run)
    if run.done:
        (say if as_json else show)(outcome(run))
    _exit("run", run, timeout, await why_unfinished(engine, run))


async def wait_for_job(engine: Operations, handle: JobHandle, timeout: float | None, as_json: bool) -> None:
    await _wait(engine, handle, handle.wait, timeout)
    job = await handle.get()
    if as_json:
        show_json(job)
    elif job.done:
        detail = value_text(job.result) if job.state == "completed" else job.error
        show(f"{job.task} {job.state}" + (f": {detail}" if detail else ""))
    _exit("job", job, timeout, job.waiting_for)


def _exit(kind: str, view: RunView | JobView, timeout: float | None, why: str | None) -> None:
    if not view.done:
        # If there was no timeout, it did end, but someone has retried it since.
        after = "" if timeout is None else f" after {timeout:g} s"
        because = f": {why}" if why else ""
        raise Failure(f"{kind} {view.id} is still {view.state}{after}{because}", Exit.UNFINISHED)
    if view.state != "completed":
        raise click.exceptions.Exit(Exit.NOT_COMPLETED)
