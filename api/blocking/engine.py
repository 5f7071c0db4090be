"""The engine inside a program that has no event loop."""

from contextlib import suppress
from typing import Any, Literal

from .. import engine
from ..workflow.errors import OutcomeUnknown
from ..workflow.options import Duration
from .mirroring import constructor_of
from .operations import BlockingOperations


class Engine(BlockingOperations):
    """`callboard.Engine`, with a loop of its own in a background thread, where async handlers run."""

    _async: engine.Engine

    @constructor_of(engine.Engine)
    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._async = engine.Engine(*args, **keywords)

    @property
    def is_open(self) -> bool:
        return self._async.is_open

    @property
    def role(self) -> Literal["leader", "follower"] | None:
        return self._async.role

    def wait_closed(self) -> None:
        """Returns once another thread has closed the engine. Raises Unavailable if it stopped by itself."""
        with suppress(OutcomeUnknown):
            if self._loop is not None:
                self._call(self._async.wait_closed)

    def close(self, drain_timeout: Duration | None = None) -> None:
        """Ctrl-C cuts the wait for running handlers short."""
        self._close(lambda: self._async.close(drain_timeout))

    async def _close_at_once(self) -> None:
        await self._async.close(0)
