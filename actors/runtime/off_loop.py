"""Runs long work in a thread, in such a way that the event loop stays quick.

The work must make no long native call, since that holds the GIL: see `workflow/json_pieces.py`.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final, TypeVar, TypeVarTuple

import anyio.to_thread
from anyio.lowlevel import RunVar

from ...workflow.definition.definition import Definition
from ...workflow.formats.parse import from_graph
from ...workflow.json_pieces import IN_PIECES
from .gc_tuning import defer_full_passes

T = TypeVar("T")
Values = TypeVarTuple("Values")

SWITCH_INTERVAL: Final = 0.0002
"""The loop gives up the GIL at each system call, and waits this long to get it back. Python's is 5 ms."""
STEPS_AT_ONCE: Final = 1000
_STEP_BYTES: Final = 50
_HUGE_BYTES: Final = 1024 * 1024

_lanes: Final = RunVar[tuple[anyio.CapacityLimiter, anyio.CapacityLimiter]]("callboard.off_loop")
_lock = threading.Lock()
_working = 0
_usual_interval = 0.0


async def off_loop(size: int, work: Callable[[*Values], T], *values: *Values) -> T:
    """`size` is about how many bytes of JSON the work concerns.

    More threads would only take more of the loop's time, so there are two: one keeps the merely large from
    waiting behind the huge.
    """
    lanes = _lanes.get(None)
    if lanes is None:
        _lanes.set(lanes := (anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)))

    def run() -> T:
        IN_PIECES.set(True)  # The thread has a copy of the context.
        with _giving_way():
            return work(*values)

    return await anyio.to_thread.run_sync(run, limiter=lanes[size >= _HUGE_BYTES])


async def over_steps(steps: int, work: Callable[[*Values], T], *values: *Values) -> T:
    """For work that visits each of that many steps or events. With few, it is done here and now."""
    return work(*values) if steps <= STEPS_AT_ONCE else await off_loop(steps * _STEP_BYTES, work, *values)


async def compile_graph(graph_text: str) -> Definition:
    return await over_steps(len(graph_text) // _STEP_BYTES, from_graph, graph_text)


@contextmanager
def _giving_way() -> Iterator[None]:
    global _working, _usual_interval
    with _lock:
        _working += 1
        if _working == 1:
            _usual_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual_interval, SWITCH_INTERVAL))
            defer_full_passes(True)
    try:
        yield
    finally:
        with _lock:
            _working -= 1
            if not _working:
                # Python cuts the interval down to whole microseconds, which could lose one each time.
                sys.setswitchinterval(_usual_interval + 1e-9)
                defer_full_passes(False)
