"""Keeps a process that a handler forks from acting as a second copy of the worker."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Final, NoReturn

from ..contract.delivery import Delivery

CURRENT_DELIVERY: ContextVar[Delivery | None] = ContextVar("callboard.delivery", default=None)

STOP_SIGNALS: Final = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
)

inherited: Delivery | None = None
"""In a forked child, the attempt that forked it."""
workers: set[object] = set()
"""The open workers. While there are any, a fork from a non-main thread is assumed to be a handler's."""
releases: set[Callable[[], None]] = set()
"""Called in a child, to close its copies of the pipes by which other processes notice this one's death."""

_masks = threading.local()


def leave(error: BaseException | None) -> NoReturn:
    """Ends a forked child whose copy of the handler has ended, as the end of a script would."""
    code = 0 if error is None else error.code if isinstance(error, SystemExit) else 1
    with suppress(Exception):
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _before() -> None:
    # A multiprocessing pool forks replacements from its own thread, where no delivery is set.
    off_main = workers and threading.current_thread() is not threading.main_thread()
    if off_main or CURRENT_DELIVERY.get() is not None:
        # Blocked until the child has reset its signal handlers, since a pool may stop it at once.
        _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock() -> None:
    if (mask := vars(_masks).pop("before", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    global inherited
    inherited = CURRENT_DELIVERY.get()
    workers.clear()
    try:
        if hasattr(_masks, "before"):
            # Through this descriptor, the parent's loop would take the child's signals for its own.
            signal.set_wakeup_fd(-1)
            for number in STOP_SIGNALS:
                if callable(signal.getsignal(number)):
                    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                    signal.signal(number, usual)
        while releases:
            releases.pop()()
    finally:
        _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_unblock, after_in_child=_in_child)
