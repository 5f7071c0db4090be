"""`callboard dlq`."""

from typing import TYPE_CHECKING, Any

import click

from ..options import option
from ..output.listing import Columns, paging_options, show_pages, window_options
from ..output.terminal import say, show, show_json
from ..target import for_each, mention_if_alone, with_engine
from .job import all_option, check_selection, task_filters

if TYPE_CHECKING:
    from ...actors.contract.views import DeadLetterView
    from ...operations import Operations

_ID = click.IntRange(0, 2**63 - 1)
_EVERY = 2**31 - 1


@click.group()
def dlq() -> None:
    """Inspect and replay the dead letters of jobs that failed for good."""


@dlq.command("list")
@task_filters
@option("--replayed/--not-replayed", default=None, help="Only those that were, or were not.")
@paging_options
@with_engine
async def list_letters(engine: "Operations", **options: Any) -> None:
    """List dead letters, with their errors."""
    columns: Columns[DeadLetterView] = {
        "ID": lambda letter: str(letter.id),
        "Task": lambda letter: letter.task,
        "Queue": lambda letter: letter.queue,
        "Failed": lambda letter: letter.created_at,
        "Replayed as": lambda letter: letter.replay_job_id or (letter.replayed_at and "run retried"),
        "Error": lambda letter: letter.error,
    }
    await show_pages("dead letters", engine.list_dead_letters, columns, **options)


@dlq.command()
@click.argument("letter_id", metavar="ID", type=_ID)
@with_engine
async def get(engine: "Operations", letter_id: int, as_json: bool) -> None:
    """Show a dead letter and its job."""
    from ..output.reports import show_job
    from ..output.tables import moment, show_facts

    letter = await engine.get_dead_letter(letter_id)
    if as_json:
        return show_json(letter)
    facts = {"Letter": str(letter.id), "Reason": letter.reason, "Failed": letter.created_at}
    how = f"as job {letter.replay_job_id}" if letter.replay_job_id else f"by a retry of run {letter.run_id}"
    replay = letter.replayed_at and f"{how}, {moment(letter.replayed_at)}"
    show_facts({**facts, "Replayed": replay})
    show("")
    show_job(await engine.job(letter.job_id).get())


@dlq.command()
@click.argument("letter_ids", metavar="[ID]...", type=_ID, nargs=-1)
@all_option
@task_filters
@window_options
@with_engine
async def replay(
    engine: "Operations", letter_ids: tuple[int, ...], everything: bool, as_json: bool, **filters: Any
) -> None:
    """Make new jobs from dead letters, by id or --all.

    A new job belongs to no run, so --all leaves steps' letters alone.
    To resume a run, use `callboard workflow retry`.
    """
    from ...actors.contract.requests import DeadLetterFilter
    from ...inputs import make_filter

    check_selection(letter_ids, everything, filters)
    if everything:
        where = make_filter(DeadLetterFilter, {**filters, "limit": _EVERY})
        found = await engine.service.list_replayable(where)
        letter_ids = tuple(found.ids)
        if found.in_runs:
            say(f"Steps' dead letters are left alone ({found.in_runs:,}). Use: callboard workflow retry RUN")
        if not letter_ids:
            return say("No dead letters to replay.")

    async def one(letter_id: int) -> None:
        job_id = (await engine.replay_dead_letter(letter_id)).id
        if as_json:
            return show_json({"id": letter_id, "replay_job_id": job_id})
        show(f"Replayed dead letter {letter_id} as job {job_id}")
        if not everything and (run_id := (await engine.get_dead_letter(letter_id)).run_id):
            say(f"That does not resume its run. This does: callboard workflow retry {run_id}")

    await for_each(letter_ids, one)
    mention_if_alone(engine)
