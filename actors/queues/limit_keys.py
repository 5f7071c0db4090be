"""Works out which buckets a job needs. Now and then a key is inside a large value, which must be loaded."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any, Final, TypeAlias

from cachetools import LRUCache

from ...workflow.blobs.names import BlobError
from ...workflow.definition.predicate import MISSING, follow
from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.state.job import Job
from ...workflow.values.codec import decode, recode
from ...workflow.values.loading import NotLoaded, Read, reader
from ..hooks.arguments import is_view
from ..values.rule_reader import RuleReader

Keys: TypeAlias = list[tuple[str, str]]

_NOTHING_LOADED: Final = reader({})
_MOST_REMEMBERED: Final = 50_000


class LimitKeys:
    def __init__(self) -> None:
        self._loaded = LRUCache[tuple[str, int], tuple[TaskDeclaration, Keys]](_MOST_REMEMBERED)
        """By `_call_of` its job. One that has been forgotten is loaded again."""

    def known(self, job: Job, task: TaskDeclaration) -> Keys | None:
        """None if they must be loaded first."""
        try:
            return _keys(job, task, _NOTHING_LOADED)
        except NotLoaded:
            declared, keys = self._loaded.get(_call_of(job), (None, []))
            return list(keys) if declared == task else None

    def load(self, values: RuleReader, job: Job, task: TaskDeclaration, then: Callable[[], None]) -> None:
        """Calls `then`, in a later turn, once they are known."""
        blobs: dict[str, Any] = {}

        def with_more(loaded: dict[str, Any]) -> None:
            blobs.update(loaded)
            try:
                keys = _keys(job, task, reader(blobs))
            except NotLoaded as need:
                return values.load(job.tenant, need.names, with_more)
            except BlobError:  # Its handler will meet the same error, which fails the job.
                keys = [(limit.name, "") for limit in task.limits]
            self._loaded[_call_of(job)] = task, keys
            blobs.clear()  # This function refers to itself, so only the collector would free them.
            then()

        with_more({})


def _call_of(job: Job) -> tuple[str, int]:
    """A job that is replaced keeps its id, but not its arguments."""
    return job.id, hash((job.payload, job.args))


def _keys(job: Job, task: TaskDeclaration, read: Read) -> Keys:
    return [(limit.name, _key(job, task, limit.key, read)) for limit in task.limits]


def _key(job: Job, task: TaskDeclaration, key: str | None, read: Read) -> str:
    """A digest. Jobs that lack the value share one bucket, which errs on the side of the limit."""
    if key is None:
        return ""
    name, *path = key.split(".")
    value = follow(_as_parameter(job, task, name, read), path, read)
    return "" if value is MISSING else sha256(recode(_whole(value, read)).encode()).hexdigest()[:32]


def _as_parameter(job: Job, task: TaskDeclaration, name: str, read: Read) -> Any:
    """The value that the handler's parameter of this name would receive."""
    given = ([] if job.leading is None else [decode(job.leading)]) + decode(job.args or "[]")
    for parameter, value in zip(task.parameters or (), given, strict=False):
        if parameter.positional and parameter.name == name:
            return value.value if is_view(value) else value
    if (value := follow(decode(job.payload), [name], read)) is not MISSING:
        return value
    text = None if job.context is None else job.context.get(name)
    return MISSING if text is None else decode(text)


def _whole(value: Any, read: Read) -> Any:
    """Whether a part was stored apart depends on what was beside it, which must not change the key."""
    value = read(value)
    if type(value) is dict:
        return {name: _whole(member, read) for name, member in value.items()}
    return [_whole(part, read) for part in value] if type(value) is list else value
