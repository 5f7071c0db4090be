"""Stored data that cannot be right. It is refused, because any repair would be a guess that drops work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..workflow.errors import IllegalTransition, StoreError
from ..workflow.rules.fan_out import active_ids
from ..workflow.state.job import Job
from ..workflow.state.run import Run
from ..workflow.state.states import COMPENSATING, PENDING, READY, RUNNING
from ..workflow.state.step import StepRun


def damaged(what: str) -> StoreError:
    return StoreError(f"the store is damaged: {what}; restore it from a backup")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Reports an error in decoding stored data as damage to the store."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError, IllegalTransition) as error:
        raise damaged(f"{what} cannot be read ({type(error).__name__}: {error})") from error


def check_live_work(runs: Sequence[Run], jobs: Sequence[Job]) -> None:
    """A step and its job change in one commit, so they differ only if a row or a run's last facts are gone.

    `runs` must include the run of every job. A retried run is exempt from some checks, because it may
    have been aborted in the middle of a turn.
    """
    by_id = {run.id: run for run in runs}
    live = {job.id for job in jobs} | {run.id for run in runs if run.live}
    for run in runs:
        for step in run.steps if run.live else ():
            for id in _awaited(step):
                if id not in live and not (run.retries and id in by_id):
                    raise damaged(
                        f"step {step.spec.name!r} of run {run.id} waits for {id}, which is not live"
                    )
    for job in jobs:
        if job.run_id is not None:
            if job.run_id not in by_id:
                raise damaged(f"run {job.run_id} is missing, but its job {job.id} is not")
            run = by_id[job.run_id]
            with reading(f"job {job.id}"):
                step = run.step(job.step or "")
            if run.live and not run.retries and step.state == PENDING:
                raise damaged(f"run {run.id} has lost the facts that made job {job.id}")


def _awaited(step: StepRun) -> Iterator[str]:
    if step.state == COMPENSATING and step.undo_job_id is not None:
        yield step.undo_job_id
    elif step.state in (READY, RUNNING):
        yield from active_ids(step) if step.job_id is None else (step.job_id,)
