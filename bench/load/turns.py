"""Times every callback of a node's event loop, and notes the long ones."""

import asyncio.events
import os
import time
from typing import NamedTuple

from . import ledger

SWITCH_VARIABLE = "BENCH_TIME_TURNS"
NOTED_SECONDS = 0.01


class Turn(NamedTuple):
    ended: float
    seconds: float
    what: str


def time_turns() -> None:
    """asyncio's debug mode would report the same, but slows everything else down severalfold."""
    run, now = asyncio.events.Handle._run, time.monotonic

    def timed(handle: asyncio.Handle) -> None:
        callback, start = handle._callback, now()
        run(handle)
        if (seconds := now() - start) > NOTED_SECONDS:
            owner = getattr(callback, "__self__", None)
            code = owner.get_coro() if isinstance(owner, asyncio.Task) else callback
            with open(ledger.folder() / f"{os.getpid()}.turns", "a") as file:
                print(now(), seconds, getattr(code, "__qualname__", type(code).__name__), file=file)

    asyncio.events.Handle._run = timed


def longest_turn(pid: int, since: float) -> Turn:
    path = ledger.folder() / f"{pid}.turns"
    lines = [line.split(maxsplit=2) for line in path.read_text().splitlines()] if path.exists() else []
    turns = [Turn(float(ended), float(seconds), what) for ended, seconds, what in lines]
    recent = [turn for turn in turns if turn.ended - turn.seconds >= since]
    return max(recent, key=lambda turn: turn.seconds, default=Turn(since, NOTED_SECONDS, "or less"))
