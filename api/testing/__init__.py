"""For your own tests: the real engine in memory, on a clock that the test moves."""

from .engine import TestEngine
from .fakes import HANG, Call
from .recording_context import EnqueuedJob, RecordingContext, make_context

__all__ = ["HANG", "Call", "EnqueuedJob", "RecordingContext", "TestEngine", "make_context"]
