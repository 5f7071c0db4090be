"""Checks that a job's payload suits its task, before the job is stored."""

from collections.abc import Callable, Set
from functools import lru_cache

from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.errors import InvalidInput
from ...workflow.messages import misspelt, show, suggest
from .binding import context_hint


def compile_check(task: TaskDeclaration, args: int, unusable: dict[str, str]) -> Callable[[Set[str]], None]:
    """For jobs with so many `args`. `unusable` says, by parameter, why its annotation can take no value."""
    subject = f"task {show(task.name)}"
    positional = [each.name for each in task.parameters or () if each.positional]
    if args > len(positional) and not task.takes_more_args:
        raise InvalidInput(f"{subject} takes {len(positional)} by position, but is given {args} in args")
    filled = positional[:args]
    is_required = {each.name: each.required for each in task.parameters or () if each.name not in filled}
    required = set(filter(is_required.get, is_required))
    readable = is_required.keys() - unusable
    meant_for = lru_cache(maxsize=1024)(lambda key: misspelt(key, sorted(is_required.keys() - required)))
    for name in unusable:
        if name in filled or name in required:
            raise InvalidInput(f"{subject}: {unusable[name]}")

    def check_unreadable(key: str, keys: Set[str]) -> None:
        if key in unusable:
            raise InvalidInput(f"{subject}: {unusable[key]}")
        if key in filled:
            raise InvalidInput(f"{subject} is given {show(key)} twice, in args and in the payload")
        if not task.reads_everything:
            hint = suggest(key, [name for name in is_required if name not in keys])
            raise InvalidInput(f"{subject} has no parameter {show(key)}{hint}")
        if (meant := meant_for(key)) is not None and meant not in keys:
            raise InvalidInput(f"{subject} has no parameter {show(key)}; did you mean {show(meant)}?")

    def check(keys: Set[str]) -> None:
        if not keys <= readable:
            for key in keys:
                if key not in readable:
                    check_unreadable(key, keys)
        if not keys >= required:
            missing = [name for name in is_required if name in required and name not in keys]
            hint = context_hint(missing[0])
            raise InvalidInput(f"{subject} needs {', '.join(map(show, missing))} in its payload{hint}")

    return check
