"""What really ran, in any process, noted apart from the store."""

import asyncio
import os
import struct
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "BENCH_LEDGER"
_ENTRY = struct.Struct("qdqq")


class Entry(NamedTuple):
    number: int
    """Differs for each piece of work of one kind, so a repeat means that it ran twice."""
    at: float
    """On the monotonic clock, which all processes share."""
    first: int
    second: int
    """Two figures whose meaning depends on the kind."""


def folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


@cache
def _descriptor(kind: str) -> int:
    return os.open(folder() / f"{kind}.entries", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(kind: str, number: int, first: int = 0, second: int = 0) -> None:
    os.write(_descriptor(kind), _ENTRY.pack(number, time.monotonic(), first, second))


def count(kind: str) -> int:
    return os.fstat(_descriptor(kind)).st_size // _ENTRY.size


def entries(kind: str, skip: int = 0) -> list[Entry]:
    whole = count(kind) * _ENTRY.size
    data = (folder() / f"{kind}.entries").read_bytes()[skip * _ENTRY.size : whole]
    return list(map(Entry._make, _ENTRY.iter_unpack(data)))


async def reach(kind: str, total: int) -> None:
    while count(kind) < total:
        await asyncio.sleep(0.005)


def repeats() -> int:
    """How many starts there have been beyond each piece of work's first."""
    total = 0
    for path in folder().glob("*.entries"):
        numbers = [entry.number for entry in entries(path.stem)]
        total += len(numbers) - len(set(numbers))
    return total
