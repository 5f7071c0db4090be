"""For a program's own logging: a filter and formatters that name the run, step, job and attempt."""

from .actors.telemetry.logs import ContextFilter, JsonFormatter, TextFormatter, configure_logging

__all__ = ["ContextFilter", "JsonFormatter", "TextFormatter", "configure_logging"]
