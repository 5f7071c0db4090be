"""Tracks the executor threads that async handlers start, which run on when the handler is cancelled."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ..contract.delivery import Key
from .django_connections import with_fresh_connections
from .forking import CURRENT_DELIVERY


class ExecutorCalls:
    """Wraps a loop's `run_in_executor`, which `asyncio.to_thread` calls. asyncio has no hook for this."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.running: dict[Key, set[asyncio.Future[None]]] = {}
        """By attempt, a future for each call that is done once its thread has returned."""
        self._loop = loop
        self._inner = loop.run_in_executor

    def __call__(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        delivery = CURRENT_DELIVERY.get()
        # Other executors may pickle the function, and so cannot be given a closure.
        if delivery is None or not (executor is None or type(executor) is ThreadPoolExecutor):
            return self._inner(executor, func, *args)
        key, ended, begun = (delivery.job_id, delivery.token), self._loop.create_future(), Future[None]()

        def call() -> Any:
            if begun.set_running_or_notify_cancel():
                try:
                    # The default executor's threads outlive the attempt, and so would their connections.
                    return func(*args) if executor else with_fresh_connections(func, args, {}, handler=False)
                finally:
                    with suppress(RuntimeError):  # The loop has closed.
                        self._loop.call_soon_threadsafe(forget)

        def forget() -> None:
            ended.set_result(None)
            self.running[key].remove(ended)
            if not self.running[key]:
                del self.running[key]

        answer = self._inner(executor, call)
        self.running.setdefault(key, set()).add(ended)
        # A call that is cancelled while it waits for a thread never begins.
        answer.add_done_callback(lambda _: forget() if begun.cancel() else None)
        return answer


def watch_executor_calls(loop: Any) -> ExecutorCalls:
    """The loop's workers share one, which lasts as long as the loop."""
    if not isinstance(calls := loop.run_in_executor, ExecutorCalls):
        calls = ExecutorCalls(loop)
        with suppress(AttributeError):  # A loop written in C may take no attributes.
            loop.run_in_executor = calls
    return calls
