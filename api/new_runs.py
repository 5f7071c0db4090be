"""From what a caller passes to `submit` to a checked request."""

from itertools import chain
from typing import Any

from .actors.contract.requests import NewRun
from .workflow.definition.builder import Workflow
from .workflow.definition.definition import Definition
from .workflow.errors import InvalidInput
from .workflow.messages import bare, past_limit, show
from .workflow.size_limits import Limits
from .workflow.values.codec import byte_length, encode_members, encode_object


def new_run(
    workflow: Workflow | Definition,
    limits: Limits,
    context: Any = None,
    metadata: Any = None,
    queue: str | None = None,
    idempotency_key: str | None = None,
) -> NewRun:
    if not isinstance(workflow, Workflow | Definition):
        raise InvalidInput(f"expected a Workflow or a built definition, not {type(workflow).__name__}")
    run = NewRun(
        workflow.build(),
        {} if context is None else encode_members(context, "the context", limits),
        None if metadata is None else encode_object(metadata, "the metadata", limits),
        queue,
        idempotency_key,
    ).checked()
    # Each is stored as one row. Over HTTP, the limit on a request's size bounds them instead.
    _check_whole("the workflow", byte_length(run.definition.graph_text), limits)
    members = run.definition.context | run.context
    _check_whole("the context", sum(map(byte_length, chain(members, members.values()))), limits)
    if run.definition.optional_values:
        _check_spelling(members, run.definition.optional_values)
    return run


def _check_spelling(context: dict[str, str], optional: dict[str, str]) -> None:
    """A context may hold any key, but a misspelt one would silently leave a parameter at its default."""
    for key in context:
        if (meant := optional.get(bare(key), key)) not in context:
            raise InvalidInput(
                f"the context has {show(key)}, which no step names; did you mean {show(meant)}?"
            )


def _check_whole(what: str, size: int, limits: Limits) -> None:
    if size > limits.gathered_bytes:
        limit = past_limit("gathered_bytes", limits.gathered_bytes, "bytes")
        raise InvalidInput(f"{what} is {size:,} bytes as JSON: {limit}")
