"""Keeps a `sys.exit()` in code that a handler has spawned from ending the loop, and the worker with it.

asyncio lets SystemExit and KeyboardInterrupt out of the loop, from whichever task or callback raises them.
"""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..telemetry.logs import logger
from .forking import CURRENT_DELIVERY

T = TypeVar("T")


def guard_spawned_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """It lasts as long as the loop, since a spawned task may outlive its worker."""
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory))


class _TaskFactory:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        # anyio looks into a factory to see whether it starts tasks eagerly.
        return getattr(self._inner, name)

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        guarded = CURRENT_DELIVERY.get() is not None and isinstance(coroutine, Coroutine)
        work: Any = _contain_exit(coroutine) if guarded else coroutine
        if self._inner is None:
            task = asyncio.Task(work, loop=loop, **options)
        else:
            task = self._inner(loop, work, **options)
        if guarded:
            work.__qualname__ = getattr(coroutine, "__qualname__", work.__qualname__)
            # A task that is cancelled before its first step never gets to await the coroutine.
            task.add_done_callback(lambda _: coroutine.close())
        return task


async def _contain_exit(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        # In a group it goes to whoever awaits the task, and still passes through `except Exception`.
        raise BaseExceptionGroup("a task that the handler spawned tried to exit", [error]) from None


def run_despite_exits(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, T]) -> T:
    """Runs a loop that we own, and keeps it running even if a plain callback calls `sys.exit()`."""
    task = loop.create_task(main)
    while True:
        try:
            return loop.run_until_complete(task)
        except (SystemExit, KeyboardInterrupt) as error:
            if task.done():
                return task.result()
            if isinstance(error, KeyboardInterrupt) and _ctrl_c_raises():
                raise
            logger.error("A callback or task tried to end the event loop, which goes on", exc_info=error)


def _ctrl_c_raises() -> bool:
    on_main = threading.current_thread() is threading.main_thread()
    return on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
