"""Keeps a forked child's hands off the engines that its parent has open."""

import asyncio
import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_open: dict[Callable[[], None], asyncio.AbstractEventLoop] = {}
_inherited: list[object] = []
"""Never let go of: collecting a task would run its clean-up."""


@contextmanager
def disowned_in_children(disown: Callable[[], None]) -> Iterator[None]:
    _open[disown] = asyncio.get_running_loop()
    try:
        yield
    finally:
        _open.pop(disown, None)


def _after_fork_in_child() -> None:
    for loop in set(_open.values()):
        # A child that unwinds through `asyncio.run` would cancel these, and wait for threads that it lacks.
        for task in asyncio.all_tasks(loop):
            _inherited.append(task)
            asyncio._unregister_task(task)
        # Parent and child share one epoll, so closing the loop here would make the parent's deaf.
        with suppress(AttributeError, OSError), select.epoll() as own:
            os.dup2(own.fileno(), loop._selector.fileno(), inheritable=False)  # type: ignore[attr-defined]
    while _open:
        _open.popitem()[0]()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
