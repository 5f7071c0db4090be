"""The worker's log records, in which users' text cannot pass for a line of the log or reach a terminal."""

import logging
from typing import Any, Final

from ...workflow.messages import printable
from ...workflow.state.outcome import Outcome
from ..contract.delivery import Delivery

logger = logging.getLogger("callboard.worker")

MARGIN: Final = "  | "
FIELDS: Final = ("task", "job", "run", "step", "attempt", "trace_id", "span_id")


def fields_of(delivery: Delivery) -> dict[str, Any]:
    """Escaped, since a format may put them anywhere in a line."""
    ids = delivery.trace.split("-")[1:3] if delivery.trace else (None, None)
    step = delivery.step and printable(delivery.step)
    values = (printable(delivery.task), delivery.job_id, delivery.run_id, step, delivery.attempt, *ids)
    return dict(zip(FIELDS, values, strict=True))


def log(level: int, delivery: Delivery, message: str, detail: str | None = None) -> None:
    """`detail` may have many lines; each is set behind a margin."""
    if not logger.isEnabledFor(level):
        return
    step = "" if delivery.step is None else f", step {delivery.step!r} of run {delivery.run_id}"
    text = printable(
        f"Task {delivery.task!r} (job {delivery.job_id}{step}, attempt {delivery.attempt}) {message}"
    )
    if detail:
        text += "".join(f"\n{MARGIN}{printable(line)}" for line in detail.rstrip("\n").split("\n"))
    logger.log(level, "%s", text, extra=fields_of(delivery))


def log_outcome(delivery: Delivery, outcome: Outcome) -> None:
    if outcome.ending == "released":
        log(logging.DEBUG, delivery, "was handed back")
    elif not outcome.spends_retry:
        log(logging.INFO, delivery, f"will be tried again: {outcome.error}")
    elif outcome.ending == "refused" or (delivery.last_attempt and outcome.ending != "lost"):
        log(logging.ERROR, delivery, f"failed for good: {outcome.error}", outcome.traceback)
    else:
        log(logging.WARNING, delivery, f"failed: {outcome.error}", outcome.traceback)
