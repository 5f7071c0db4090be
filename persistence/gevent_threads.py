"""Real threads in which gevent's patched modules work. Imported only in a program that has gevent.

gevent waits for child processes only in the main thread, so elsewhere `subprocess` and `os.fork` would raise.
"""

import atexit
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, Self
from weakref import WeakValueDictionary

_hubs: Any = import_module("gevent._hub_local")
_Hub: Any = import_module("gevent.hub").Hub
_original: Any = import_module("gevent.monkey").get_original

_POLL_SECONDS = 0.01
_UNKNOWN_STATUS = 255 << 8
"""As asyncio reports a child that something else has reaped."""

_EXIT_SECONDS = 1.0

_main_loop: Any = None
_running: set[object] = set()
_ended: deque[int] = deque(maxlen=256)


def start(target: Callable[[], object]) -> None:
    global _main_loop
    # Also has gevent import what a hub needs, which two threads at once could deadlock on.
    loop = _hubs.get_hub().loop
    if loop.default:
        _main_loop = loop

    def run() -> None:
        own = type("Loop", (type(loop),), {"child": _ChildWatcher.on})(default=False)
        hub = _Hub(own)
        _hubs.set_hub(hub)
        try:
            target()
        finally:
            hub.destroy(destroy_loop=True)
            _ended.append(threading.get_native_id())
            _running.discard(run)

    _running.add(run)
    _original("_thread", "start_new_thread")(run, ())


def _let_threads_end() -> None:
    """The process can abort if greenlet is tidying up after a thread while the interpreter shuts down."""
    gives_up_at = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < gives_up_at:
        busy = _running or any(os.path.exists(f"/proc/self/task/{each}") for each in _ended.copy())
        _original("time", "sleep")(2 * _POLL_SECONDS)
        if not busy:
            return


atexit.register(_let_threads_end)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


class _Ending:
    """How a process ended, as found by asking, or by the main loop, which may reap any child first."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._misses = 0
        self._watcher: Any = None
        self.status: int | None = None
        self._on_main(self._watch)

    def poll(self) -> bool:
        if self.status is None:
            try:
                pid, status = _original("os", "waitpid")(self._pid, os.WNOHANG)
            except ChildProcessError:
                self._misses += 1  # The main loop gets a second to say what it found.
                pid, status = self._misses * _POLL_SECONDS > 1, _UNKNOWN_STATUS
            if pid and self.status is None:
                self.status = status
                self._on_main(self._unwatch)
        return self.status is not None

    def _on_main(self, callback: Callable[[], None]) -> None:
        if _main_loop is not None:
            _main_loop.run_callback_threadsafe(callback)

    def _watch(self) -> None:
        # Until the program itself watches a child, the main loop reaps none, and this must not start it.
        if _reaps():
            self._watcher = _main_loop.child(self._pid, ref=False)
            self._watcher.start(self._reaped)

    def _reaped(self) -> None:
        self.status = self._watcher.rstatus
        self._unwatch()

    def _unwatch(self) -> None:
        if (watcher := self._watcher) is not None:
            self._watcher = None
            watcher.stop()
            watcher.close()


def _reaps() -> bool:
    """A handler of SIGCHLD that was not set from Python, as libev's is, shows only to the system."""
    with suppress(OSError), open("/proc/self/status") as status:
        caught = next(line for line in status if line.startswith("SigCgt")).split()[1]
        return bool(int(caught, 16) >> (signal.SIGCHLD - 1) & 1)
    return True


_endings: WeakValueDictionary[int, _Ending] = WeakValueDictionary()


class _ChildWatcher:
    """Has the members of gevent's own that `gevent.os` and `gevent.subprocess` use."""

    def __init__(self, loop: Any, pid: int, ref: bool) -> None:
        self.loop, self.pid, self.rpid = loop, pid, pid
        self._ending = _endings[pid] = _endings.get(pid) or _Ending(pid)
        self._timer = loop.timer(0, _POLL_SECONDS, ref=ref)

    @staticmethod
    def on(loop: Any, pid: int, trace: int = 0, ref: bool = True) -> "_ChildWatcher":
        return _ChildWatcher(loop, pid, ref)

    @property
    def rstatus(self) -> int | None:
        return self._ending.status

    def start(self, callback: Callable[..., None], *arguments: Any) -> None:
        self._timer.ref = True
        self._timer.start(lambda: callback(*arguments) if self._ending.poll() else None)

    def stop(self) -> None:
        self._timer.stop()

    close = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
