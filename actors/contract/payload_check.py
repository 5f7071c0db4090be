"""Whether a job's payload suits its task, told before the job is stored."""

from collections.abc import Set
from functools import lru_cache

from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.errors import InvalidInput
from ...workflow.messages import misspelt, show, suggest
from ..tasks.binding import context_hint


class PayloadCheck:
    """For one task and one count of `args`. A good payload costs two comparisons of sets."""

    def __init__(self, task: TaskDeclaration, args: int, unusable: dict[str, str]) -> None:
        """`unusable` says, by parameter, why no value can be built for its annotation."""
        self._subject = f"task {show(task.name)}"
        parameters = task.parameters or ()
        positional = [each.name for each in parameters if each.positional]
        if args > len(positional) and not task.takes_more_args:
            raise InvalidInput(
                f"{self._subject} takes {len(positional)} by position, but is given {args} in args"
            )
        self._filled = positional[:args]
        left = [each for each in parameters if each.name not in self._filled]
        self._names = [each.name for each in left]
        self._required = frozenset(each.name for each in left if each.required)
        self._readable = frozenset(self._names).difference(unusable)
        self._unusable = unusable
        self._reads_everything = task.reads_everything
        optional = [each.name for each in left if not each.required]
        self._meant = lru_cache(maxsize=1024)(lambda key: misspelt(key, optional))
        for name in unusable:
            if name in self._filled or name in self._required:
                raise InvalidInput(f"{self._subject}: {unusable[name]}")

    def check(self, keys: Set[str]) -> None:
        if not keys <= self._readable:
            for key in keys:
                if key not in self._readable:
                    self._check_other(key, keys)
        if not keys >= self._required:
            missing = [name for name in self._names if name in self._required and name not in keys]
            hint = context_hint(missing[0])
            raise InvalidInput(f"{self._subject} needs {', '.join(map(show, missing))} in its payload{hint}")

    def _check_other(self, key: str, keys: Set[str]) -> None:
        if key in self._unusable:
            raise InvalidInput(f"{self._subject}: {self._unusable[key]}")
        if key in self._filled:
            raise InvalidInput(f"{self._subject} is given {show(key)} twice, in args and in the payload")
        if not self._reads_everything:
            hint = suggest(key, [name for name in self._names if name not in keys])
            raise InvalidInput(f"{self._subject} has no parameter {show(key)}{hint}")
        if (meant := self._meant(key)) is not None and meant not in keys:
            raise InvalidInput(f"{self._subject} has no parameter {show(key)}; did you mean {show(meant)}?")
