"""Has our copy of SQLite lock a log with Linux's open file description (OFD) locks.

SQLite takes POSIX locks, which belong to the process. Any code in it that closes `-shm` drops them, even in
the middle of a commit, and they do not keep out the standard library's own copy of SQLite. Either way two
connections write at once. An OFD lock belongs to its descriptor, has neither fault, and conflicts with the
POSIX locks of every other connection.

SQLite has no option for this, but lets us replace the `fcntl` that it calls. A replacement in Python would
wait for the GIL four times in each commit, so it is a few machine instructions, which do this:

    int replacement(int descriptor, int command, struct flock *lock) {
        if (command >= F_GETLK && command <= F_SETLKW && lock->l_start >= 120 && lock->l_start <= 128) {
            lock->l_pid = 0;
            command += F_OFD_GETLK - F_GETLK;
        }
        return fcntl(descriptor, command, lock);
    }

Those are the bytes that SQLite locks in `-shm`, where a process's connections share one descriptor. In the
database each has its own, and one may release what another took, so those locks stay as they are.
"""

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import apsw

# Each is followed by the address of the real fcntl.
_CODE = {
    "x86_64": (
        "f30f1efa"  # endbr64
        "8d46fb 83f802 7718"  # lea eax, [rsi - 5]; cmp eax, 2; ja call
        "488b4208 4883e878 4883f808 770a"  # mov rax, [rdx + 8]; sub rax, 120; cmp rax, 8; ja call
        "c7421800000000 83c61f"  # mov dword [rdx + 24], 0; add esi, 31
        "31c0 ff2500000000"  # call: xor eax, eax; jmp [rip]
    ),
    "aarch64": (
        "29140051 3f090071 e8000054"  # sub w9, w1, 5; cmp w9, 2; b.hi call
        "490440f9 29e101d1 3f2100f1 68000054"  # ldr x9, [x2, 8]; sub x9, x9, 120; cmp x9, 8; b.hi call
        "5f1800b9 217c0011"  # str wzr, [x2, 24]; add w1, w1, 31
        "70000058 00021fd6 1f2003d5"  # call: ldr x16, [pc + 12]; br x16; nop
    ),
}


@cache
def install() -> bool:
    """Before a file is first opened, by one thread at a time. Says whether the locks are now OFD locks."""
    if sys.platform == "linux" and sys.maxsize > 2**32 and (code := _CODE.get(platform.machine())):
        # A sandbox may lack these locks or forbid executable memory, and Python can be built without ctypes.
        with suppress(OSError, ImportError, apsw.Error):
            # A POSIX lock that the program's own apsw connection holds now could never be released.
            if not any(other.filename and other.txn_state() for other in apsw.connections()):
                real = _system_calls().xGetSystemCall("fcntl") or 0
                replacement = _load(bytes.fromhex(code) + real.to_bytes(8, sys.byteorder))
                return _system_calls().xSetSystemCall("fcntl", replacement)
    return False


@contextmanager
def suspended() -> Iterator[None]:
    """For a forked child, which shares its parent's OFD locks and would release them with a connection."""
    if not install():
        yield
        return
    replacement = _system_calls().xGetSystemCall("fcntl") or 0
    _system_calls().xSetSystemCall("fcntl", 0)
    try:
        yield
    finally:
        _system_calls().xSetSystemCall("fcntl", replacement)


@cache
def _system_calls() -> apsw.VFS:
    return apsw.VFS("callboard-system-calls", "unix")


def _load(code: bytes) -> int:
    """Gives the code's address. It is never unmapped, since connections may close as Python exits."""
    assert sys.platform == "linux"
    import ctypes
    import fcntl
    import mmap

    # From the C library, since Pythons that were built on an old system, as conda's are, lack memfd_create.
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "memfd_create") or (descriptor := libc.memfd_create(b"callboard-fcntl", 0)) < 0:
        raise OSError("cannot make a file in memory")
    map_file = libc.mmap
    map_file.argtypes = [ctypes.c_long] * 6
    map_file.restype = ctypes.c_long
    with open(descriptor, "r+b", buffering=0) as file:
        fcntl.fcntl(file, fcntl.F_OFD_GETLK, bytes(32))  # Fails where there are no such locks.
        file.write(code)
        address: int = map_file(
            0, len(code), mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE, file.fileno(), 0
        )
    if address == -1:
        raise OSError("cannot map executable memory")
    return address
