"""Callboard: a durable workflow engine and job queue."""

from lazy_loader import attach_stub

# The names in __init__.pyi are imported on first use, so the command line starts without the engine.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
