"""A server's engine, from a program that has no event loop."""

from functools import partial
from typing import Any

from .. import client
from ..cluster.forks import keep_for_ever
from .mirroring import constructor_of
from .operations import BlockingOperations


class Client(BlockingOperations):
    """`callboard.Client`, with a loop of its own in a background thread. Threads may share one."""

    @constructor_of(client.Client)
    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._make = partial(client.Client, *args, **keywords)
        self._async = self._make()

    def _leave_to_parent(self) -> None:
        super()._leave_to_parent()
        keep_for_ever(self._async)
        self._async = self._make()
