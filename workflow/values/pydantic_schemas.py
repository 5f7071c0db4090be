"""Questions about a pydantic core schema, which is plain data."""

from collections.abc import Iterator
from typing import Any


def schema_nodes(schema: Any) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list | tuple):
            waiting.extend(node)
        elif isinstance(node, dict) and isinstance(node.get("type"), str):
            yield node
            waiting.extend(part for key, part in node.items() if key not in ("default", "metadata"))
        elif isinstance(node, dict):
            waiting.extend(node.values())


def holds_secrets(schema: Any) -> bool:
    """Whether any part is one of pydantic's secret types, or sets `hide_input_in_errors`.

    An error then shows no value at all: one about an outer part would show the secret inside it, and a
    secret under a misspelt key belongs to no field.
    """
    return any(
        (node.get("config") or {}).get("hide_input_in_errors")
        # A secret type leaves no mark in a schema but the function that masks it.
        or getattr(node.get("function"), "__name__", "").startswith("_serialize_secret")
        for node in schema_nodes(schema)
    )
