"""Callboard: a durable workflow engine and job queue."""

from functools import cache


@cache
def _lazy_names():
    """The names in __init__.pyi are imported on first use, so the command line starts without the engine."""
    from lazy_loader import attach_stub

    return attach_stub(__name__, __file__)


def __getattr__(name):
    load, _, names = _lazy_names()
    return names if name == "__all__" else load(name)


def __dir__():
    return __getattr__("__all__")
