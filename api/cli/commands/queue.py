"""`callboard queue`."""

from typing import TYPE_CHECKING

import click

from ...workflow.errors import NotFound
from ...workflow.messages import show as quoted
from ...workflow.messages import suggest
from ..options import option
from ..output.listing import Columns, show_list
from ..output.terminal import show, show_json
from ..target import with_engine

if TYPE_CHECKING:
    from ...actors.contract.views import QueueView
    from ...operations import Operations


@click.group()
def queue() -> None:
    """See backlogs, and pause and resume queues."""


@queue.command("list")
@with_engine
async def list_queues(engine: "Operations", as_json: bool) -> None:
    """List queues, with their backlogs."""
    columns: Columns[QueueView] = {
        "Queue": lambda it: it.name,
        "State": lambda it: "paused" if it.paused else "active",
        "Pending": lambda it: it.pending,
        "Scheduled": lambda it: it.scheduled,
        "Running": lambda it: it.running,
        "Oldest": lambda it: it.oldest_pending_at,
    }
    show_list("queues", await engine.list_queues(), columns, as_json)


async def _find(engine: "Operations", name: str, advice: str = "") -> "QueueView":
    queues = {each.name: each for each in await engine.list_queues()}
    if name not in queues:
        raise NotFound(f"no job has used a queue {quoted(name)}{advice}{suggest(name, queues)}")
    return queues[name]


@queue.command()
@click.argument("name")
@option("--new", is_flag=True, help="Pause it even if no job has used it yet.")
@with_engine
async def pause(engine: "Operations", name: str, new: bool, as_json: bool) -> None:
    """Let running jobs finish, and start no more."""
    if not new:
        # Pausing a misspelt queue would look like success while the real one ran on.
        await _find(engine, name, " (--new pauses it anyway)")
    await engine.pause_queue(name)
    it = await _find(engine, name)
    show_json(it) if as_json else show(f"Paused queue {name}: {it.running:,} running, {it.pending:,} pending")


@queue.command()
@click.argument("name")
@with_engine
async def resume(engine: "Operations", name: str, as_json: bool) -> None:
    """Start a paused queue's jobs again."""
    await _find(engine, name)
    await engine.resume_queue(name)
    show_json(await _find(engine, name)) if as_json else show(f"Resumed queue {name}")
