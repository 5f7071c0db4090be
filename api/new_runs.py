"""From what a caller passes to `submit` to a checked request."""

from typing import Any

from .actors.requests import NewRun
from .workflow.builder import Workflow
from .workflow.codec import encode_members, encode_object
from .workflow.definition import Definition
from .workflow.errors import InvalidInput
from .workflow.limits import Limits
from .workflow.options import check_name, check_queue_name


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
    return NewRun(
        workflow.build(),
        {} if context is None else encode_members(context, "the context", limits),
        None if metadata is None else encode_object(metadata, "the metadata", limits),
        None if queue is None else check_queue_name(queue),
        None if idempotency_key is None else check_name(idempotency_key, "the idempotency key"),
    )
