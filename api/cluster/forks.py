"""Keeps a forked child from using or closing the engines that its parent has open."""

import asyncio
import ctypes
import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_open: dict[Callable[[], None], asyncio.AbstractEventLoop] = {}


@contextmanager
def disowned_in_children(disown: Callable[[], None]) -> Iterator[None]:
    """Calls `disown` in any child that is forked during the block."""
    _open[disown] = asyncio.get_running_loop()
    try:
        yield
    finally:
        _open.pop(disown, None)


def keep_for_ever(inherited: object) -> None:
    """Leaks it. Collecting a coroutine or connection, even at exit, would clean up the parent's sockets."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _abandon(loop: Any) -> None:
    """A child that exits by unwinding through `asyncio.run` turns the loop a few more times, and closes it.

    That would read the parent's sockets, and take its descriptors out of the epoll that the two share.
    """
    unfinished: list[object] = [loop, *asyncio.all_tasks(loop)]
    keep_for_ever(unfinished)
    for task in asyncio.all_tasks(loop):
        asyncio._unregister_task(task)
    with suppress(AttributeError, OSError):  # Another kind of loop, or of system.
        unfinished += [*loop._asyncgens, *[handle._callback for handle in (*loop._ready, *loop._scheduled)]]
        loop._asyncgens.clear()
        loop._default_executor = None
        for handle in (*loop._ready, *loop._scheduled):
            handle.cancel()
        with select.epoll() as own:
            os.dup2(own.fileno(), loop._selector.fileno(), inheritable=False)


def _after_fork_in_child() -> None:
    loops = set(_open.values())
    while _open:
        _open.popitem()[0]()
    for loop in loops:
        _abandon(loop)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
