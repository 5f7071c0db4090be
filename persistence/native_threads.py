"""Threads and locks of the operating system, even in a program where gevent has patched `threading`.

Patched, a thread is a greenlet. One that flushes a file would stall the whole program, and one that runs an
event loop would make every other greenlet look like async code, in which Django refuses to query.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any


def patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def original(module: str, name: str) -> Any:
    """Looked up at each use, since a server may patch after it has imported the program."""
    if (monkey := sys.modules.get("gevent.monkey")) is not None:
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


def start_thread(target: Callable[[], object], name: str) -> None:
    """The program's exit does not wait for it."""
    if patched():
        from . import gevent_threads

        gevent_threads.start(target)
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


def new_lock() -> threading.Lock:
    lock: threading.Lock = original("_thread", "allocate_lock")()
    return lock


def thread_id() -> int:
    return int(original("_thread", "get_ident")())
