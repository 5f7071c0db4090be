"""The engine without `await`: the same calls, from any thread."""

from .engine import Engine
from .handles import JobHandle, RunHandle

__all__ = ["Engine", "JobHandle", "RunHandle"]
