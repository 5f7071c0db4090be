"""The worker's log records, in which users' text cannot pass for a line of the log or reach a terminal."""

import logging

from ..workflow.outcome import Outcome
from .delivery import Delivery

logger = logging.getLogger("callboard.worker")


def log(level: int, delivery: Delivery, message: str, detail: str | None = None) -> None:
    """`detail` may have many lines; each is set behind a margin."""
    if not logger.isEnabledFor(level):
        return
    step = "" if delivery.step is None else f", step {delivery.step!r} of run {delivery.run_id}"
    text = _escape(
        f"Task {delivery.task!r} (job {delivery.job_id}{step}, attempt {delivery.attempt}) {message}"
    )
    if detail:
        text += "".join(f"\n  | {_escape(line)}" for line in detail.rstrip("\n").split("\n"))
    extra = {
        "task": _escape(delivery.task),
        "job": delivery.job_id,
        "run": delivery.run_id,
        "step": delivery.step and _escape(delivery.step),
        "attempt": delivery.attempt,
    }
    logger.log(level, "%s", text, extra=extra)


def log_outcome(delivery: Delivery, outcome: Outcome) -> None:
    if outcome.ending == "released":
        log(logging.DEBUG, delivery, "was handed back")
    elif not outcome.spends_retry:
        log(logging.INFO, delivery, f"will be tried again: {outcome.error}")
    elif outcome.ending == "refused" or (delivery.last_attempt and outcome.ending != "lost"):
        log(logging.ERROR, delivery, f"failed for good: {outcome.error}", outcome.traceback)
    else:
        log(logging.WARNING, delivery, f"failed: {outcome.error}", outcome.traceback)


def _escape(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
