"""A server's engine, from a program that has no event loop."""

from typing import Any

from .. import client
from .mirroring import constructor_of
from .operations import Operations


class Client(Operations):
    """`callboard.Client`, with a loop of its own in a background thread. Threads may share one."""

    @constructor_of(client.Client)
    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._async = client.Client(*args, **keywords)
