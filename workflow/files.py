"""A workflow from the contents of a JSON or YAML file."""

import json

from .definition.definition import Definition
from .errors import WorkflowError
from .formats.parse import from_wire, parse_wire
from .messages import past_limit
from .size_limits import DEFAULT_LIMITS, Limits
from .values.codec import error_text

_BRIEF = Limits(error_bytes=1900)


def load_workflow(content: bytes, filename: str, limits: Limits = DEFAULT_LIMITS) -> Definition:
    """Raises WorkflowError, whose message starts with the file's name."""
    try:
        return from_wire(_read(content, filename.lower(), limits), limits)
    except WorkflowError as error:
        # A parser may quote an anchor, tag or key of any length.
        raise WorkflowError(f"{filename}: {error_text(str(error), _BRIEF)}") from None


def file_text(content: bytes) -> str:
    """Raises WorkflowError if it is blank, or in no encoding that JSON allows."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise WorkflowError(
            f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    if not text.strip():
        raise WorkflowError("the file is empty")
    return text


def _read(content: bytes, filename: str, limits: Limits) -> object:
    if len(content) > limits.request_bytes:
        limit = past_limit("request_bytes", limits.request_bytes, "bytes")
        raise WorkflowError(f"the file is {len(content):,} bytes: {limit}")
    text = file_text(content)
    if filename.endswith(".json") or (not filename.endswith((".yaml", ".yml")) and text.lstrip()[0] == "{"):
        return parse_wire(text, "the file", limits)
    # The YAML parser is slow to import, and most programs never need it.
    from .formats.yaml import parse_yaml

    return parse_yaml(text, limits)
