"""Finds the line of the user's code that an error should name."""

import asyncio
import os
import sys
from collections.abc import Iterable
from traceback import walk_tb
from types import FrameType
from typing import Any, Final

OUR_FOLDER: Final = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def running_place(frame: FrameType | None = None) -> str:
    """Such as "shop.py:12", for the code that is calling, or for that of another thread's frame."""
    return _best(frames_of_body(frame))


def causing_place(tasks: Iterable["asyncio.Task[Any]"]) -> str:
    """As `running_place`, or where one of these waits if a library has made the running task."""
    return _best(frames_of_body() + _waiting_frames(tasks))


def frames_of_body(frame: FrameType | None = None) -> list[FrameType]:
    """The stack, innermost first."""
    frames = []
    frame = frame or sys._getframe(1)
    # Whatever is outside the function's own loop is the worker, and the program that started it.
    while frame is not None and frame.f_code.co_qualname != "FlowLoop.run_ready":
        frames.append(frame)
        frame = frame.f_back
    return frames


def waiting_place(tasks: Iterable["asyncio.Task[Any]"]) -> str:
    """Where the last of these tasks waits. A parent usually waits for its children, which come after it."""
    return _best(_waiting_frames(tasks))


def _waiting_frames(tasks: Iterable["asyncio.Task[Any]"]) -> list[FrameType]:
    frames: list[FrameType] = []
    for task in tasks:
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            frames.append(frame)
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
    return frames[::-1]


def raising_place(error: BaseException) -> str:
    lines = list(walk_tb(error.__traceback__))[::-1]
    frame, line = min(lines, key=lambda each: _distance(each[0]))
    return f"{frame.f_code.co_filename}:{line}"


def _best(innermost_first: list[FrameType]) -> str:
    """Prefers the user's own code to an installed library's, and that to Python's or ours."""
    frame = min(innermost_first, key=_distance, default=None)
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _distance(frame: FrameType) -> int:
    path, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    if package == "callboard" or (package in sys.stdlib_module_names and package != "__main__"):
        return 2
    return int("site-packages" in path or "dist-packages" in path)
