"""The small facts that a leader keeps whole in memory: declared tasks, queues and their pauses, counters."""

from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from ..persistence.schema import SETTINGS, Row
from ..workflow.codec import recode
from ..workflow.declaration import TaskDeclaration

if TYPE_CHECKING:
    from .hub import Hub


@cache
def _declarations() -> TypeAdapter[TaskDeclaration]:
    return TypeAdapter(TaskDeclaration)


class Settings:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self._queues: dict[tuple[str, str], bool] = {}
        self._counters: dict[str, int] = {}

    def restore(self, rows: list[Row]) -> None:
        # Sorted by time, because the latest declaration of a shared limit is the one that holds.
        for _, kind, key, value in sorted((row[1] for row in rows), key=lambda setting: setting[0]):
            if kind == "task":
                self._hub.world.catalog.declare(_declarations().validate_json(value), key[0])
            elif kind == "queue":
                tenant, name = key
                self._queues[tenant, name] = value
                self._hub.queue(name).backlog(tenant).paused = value
            else:
                self._counters[key[0]] = value

    def _put(self, kind: str, key: tuple[str | None, ...], value: Any) -> None:
        id = f"{kind}:{sha256(recode(key).encode()).hexdigest()[:32]}"
        self._hub.journal.put(SETTINGS, [id, (self._hub.clock.now(), kind, key, value)])

    def declare(self, tasks: tuple[TaskDeclaration, ...], tenant: str | None = None) -> None:
        changed = [task for task in tasks if self._hub.world.catalog.declare(task, tenant)]
        for task in changed:
            self._put("task", (tenant, task.name), _declarations().dump_json(task).decode())
        if changed and tenant is None:
            self._hub.limiter.review_all()

    def note_queue(self, tenant: str, name: str, paused: bool | None) -> None:
        """With None, only notes that the tenant has used the queue."""
        known = self._queues.get((tenant, name))
        if known is None or (paused is not None and paused != known):
            self._queues[tenant, name] = bool(paused)
            self._put("queue", (tenant, name), bool(paused))

    def next_number(self, counter: str) -> int:
        number = self._counters[counter] = self._counters.get(counter, 0) + 1
        self._put("counter", (counter,), number)
        return number
