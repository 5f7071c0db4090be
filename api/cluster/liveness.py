"""Whether an engine on this machine is known to be gone, or known to be there.

An engine's id contains its pid, which any process in the same pid namespace can check. With SQLite, each
engine also holds a file lock beside the store, which works across containers and reboots too.
"""

import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Final

import filelock

from ..actors.queues.worker_registry import ENGINE_PREFIX

_ID: Final = re.compile(ENGINE_PREFIX + r"([0-9a-f]{10})-([0-9]{1,9})-([0-9a-f]{4})[0-9a-f]{6}")
_SURELY_LOCKED_AFTER: Final = 60.0

_open_here: set[str] = set()
_known_gone: set[str] = set()
"""Engines whose lock files we removed. Any other missing file could be a cleaner's doing."""


def _digest(text: str, length: int) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:length]


@cache
def _process_table(own_pid: int) -> str:
    """The same for two processes only if a pid means the same to both."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(own_pid):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            return _digest(boot + os.readlink("/proc/self/ns/pid") + socket.gethostname(), 10)
    return secrets.token_hex(5)


def _birth(pid: int) -> str | None:
    """A digest of its start time, since pids are reused. Blank if it has died, and None if unknown."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "" if state in b"ZX" else _digest(fields[18].decode(), 4)
    except (OSError, ValueError):
        pass
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except ProcessLookupError:
        return ""
    except PermissionError:
        pass
    return None


def new_engine_id() -> str:
    pid = os.getpid()
    return f"{ENGINE_PREFIX}{_process_table(pid)}-{pid}-{_birth(pid) or '0000'}{secrets.token_hex(3)}"


def _lock(folder: Path, id: str) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / f"{id}.lock", mode=0o666, thread_local=False, fallback_to_soft=False)


@contextmanager
def marked_alive(id: str, folder: Path | None) -> Iterator[None]:
    lock, pid = None if folder is None else _lock(folder, id), os.getpid()
    if lock is not None:
        lock.acquire(timeout=0)
    _open_here.add(id)
    try:
        yield
    finally:
        _open_here.discard(id)
        if lock is not None and os.getpid() == pid:
            lock.release()
            _known_gone.add(id)
            with suppress(OSError):
                os.unlink(lock.lock_file)


def is_dead(holder: str, folder: Path | None) -> bool:
    return _lives(holder, folder) is False


def is_alive(holder: str, folder: Path | None) -> bool:
    return _lives(holder, folder) is True


def _lives(holder: str, folder: Path | None) -> bool | None:
    if (named := _ID.fullmatch(holder)) is None:
        return None
    table, pid, birth = named[1], int(named[2]), named[3]
    if table == _process_table(os.getpid()):
        if pid == os.getpid():
            return holder in _open_here
        if (born := _birth(pid)) is not None:
            return born == birth
    return None if folder is None else _holds_lock(folder, holder)


def _holds_lock(folder: Path, id: str) -> bool | None:
    """A lock that is found free is removed."""
    lock = _lock(folder, id)
    if not os.path.exists(lock.lock_file):
        return False if id in _known_gone else None
    try:
        with lock.acquire(timeout=0), suppress(OSError):
            os.unlink(lock.lock_file)
    except filelock.Timeout:
        return True
    except OSError:
        return None
    _known_gone.add(id)
    return False


def remove_leftovers(folder: Path) -> None:
    """Removes dead processes' sockets and locks. Call it before the new leader makes its own socket."""
    for path in folder.iterdir():
        with suppress(OSError):
            if path.suffix == ".sock":
                path.unlink()
            elif _ID.fullmatch(path.stem) and time.time() - path.stat().st_mtime > _SURELY_LOCKED_AFTER:
                _holds_lock(folder, path.stem)
