"""The engine without `await`: the same calls, from any thread."""

from .client import Client
from .engine import Engine
from .handles import JobHandle, RunHandle

__all__ = ["Client", "Engine", "JobHandle", "RunHandle"]
