"""Kills a handler's process with all that it has started."""

import os
import signal
from contextlib import suppress

_ROUNDS = 20


def kill_tree(leader: int) -> None:
    """`leader` began a session, and may have ended since.

    Its group is not enough, since `timeout`, shells and browsers make groups and sessions of their own.
    Each process is stopped as it is found, so that none forks or is orphaned before all are known.
    """
    found: set[int] = set()
    sessions = {leader}
    try:
        for _ in range(_ROUNDS):
            known = len(found)
            for pid, parent, session in _processes():
                if pid not in found and (session in sessions or parent in found):
                    found.add(pid)
                    sessions.add(session)
                    _send(pid, signal.SIGSTOP)
            if len(found) == known:
                break
    finally:
        for pid in (-leader, *found):
            _send(pid, signal.SIGKILL)


def _processes() -> list[tuple[int, int, int]]:
    """Each with its parent and its session. None in our own session can be a handler's."""
    import psutil

    listed, ours = [], os.getsid(0)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if (session := os.getsid(pid)) not in (ours, 0):
                listed.append((pid, psutil.Process(pid).ppid(), session))
    return listed


def _send(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
