"""Waits for a run or a job, and turns how it ended into the command's exit code."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import click

from ...actors.contract.views import JobView, RunView
from ...handles import JobHandle, RunHandle
from ...operations import Operations
from ..exits import Exit, Failure
from ..output.progress import follow, outcome, waits
from ..output.tables import value_text
from ..output.terminal import say, show, show_json

_LOOK_AGAIN = 0.5


def _alone(engine: Operations) -> bool:
    """Whether this command leads the store, which means that no engine is there to do the work."""
    return getattr(engine, "role", None) == "leader"


def mention_if_alone(engine: Operations) -> None:
    if _alone(engine):
        say("No engine is running on this store. The work goes on once one starts.")


async def _attend(
    engine: Operations,
    handle: RunHandle | JobHandle,
    work: Callable[[], Awaitable[Any]],
    timeout: float | None,
) -> None:
    if not (await handle.get()).done:
        mention_if_alone(engine)
    with anyio.move_on_after(math.inf if timeout is None else timeout):
        await work()


async def attend_run(
    engine: Operations, handle: RunHandle, timeout: float | None, as_json: bool, watch: bool
) -> None:
    async def stream() -> None:
        async for event in handle.events():
            show_json(event, indent=None)

    work = handle.wait if not watch else stream if as_json else lambda: follow(engine, handle)
    await _attend(engine, handle, work, timeout)
    run = await handle.get()
    if as_json and not watch:
        show_json(run)
    if run.done:
        (say if as_json else show)(outcome(run))
    _exit("run", run, timeout, "; ".join((await waits(engine, run) or run.waiting_for)[:5]))


async def attend_job(engine: Operations, handle: JobHandle, timeout: float | None, as_json: bool) -> None:
    await _attend(engine, handle, handle.wait, timeout)
    job = await handle.get()
    if as_json:
        show_json(job)
    elif job.done:
        detail = value_text(job.result) if job.state == "completed" else job.error
        show(f"{job.task} {job.state}" + (f": {detail}" if detail else ""))
    _exit("job", job, timeout, job.waiting_for)


def _exit(kind: str, view: RunView | JobView, timeout: float | None, why: str | None) -> None:
    if not view.done:
        # With no timeout, someone retried it between its end and this look.
        after = "" if timeout is None else f" after {timeout:g} s"
        raise Failure(
            f"{kind} {view.id} is still {view.state}{after}{f': {why}' if why else ''}", Exit.UNFINISHED
        )
    if view.state != "completed":
        raise click.exceptions.Exit(Exit.NOT_COMPLETED)
