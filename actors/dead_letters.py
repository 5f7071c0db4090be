"""The record that a job leaves when it fails for good, and its replay."""

from typing import TYPE_CHECKING

from ..persistence.schema import DEAD_LETTERS, Row
from ..workflow.codec import Json, decode, recode
from ..workflow.errors import Conflict, InvalidInput
from ..workflow.job import Job

if TYPE_CHECKING:
    from .hub import Hub


class DeadLetters:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub

    def add(self, job: Job, reason: str, now: float) -> None:
        number = self._hub.settings.next_number(DEAD_LETTERS.name)
        row = [number, None, None, job.tenant, job.id, job.options.queue, job.task, reason, job.error, now]
        self._hub.journal.put(DEAD_LETTERS, row)

    def replay(self, letter: Row, old: Job, context: dict[str, Json] | None) -> Job:
        """The new job has the old one's inputs and `Context.idempotency_key`, and belongs to no run."""
        hub, now = self._hub, self._hub.clock.now()
        number, _, replay_job_id, *fixed = letter
        if replay_job_id is not None:
            raise Conflict(
                f"dead letter {number} was already replayed, as job {replay_job_id}", "already_replayed"
            )
        size, most = sum(map(len, (context or {}).values())), hub.world.limits.remote_context_bytes
        if size > most:
            raise InvalidInput(
                f"its context is over {most:,} bytes (Limits.remote_context_bytes); retry the run"
            )
        metadata = recode(
            decode(old.metadata) | {"replayed_from_job": old.id, "replayed_from_dead_letter": number}
        )
        id = hub.world.ids.next(now)
        job = Job(
            id, old.tenant, old.task, old.options, now, now, old.payload, old.args, metadata, old.handler_key
        )
        job.leading, job.context, job.trace = old.leading, context, old.trace
        hub.add_job(job)
        hub.journal.weight += size
        hub.journal.put(DEAD_LETTERS, [number, now, id, *fixed])
        return job
