"""The definitions that callers have sent, so that they can name them by digest afterwards."""

from typing import Final

from ...workflow.definition.compile import digest_of
from ...workflow.definition.definition import EMPTY_OBJECT, Definition
from ...workflow.errors import Conflict, WorkflowError
from ...workflow.formats.parse import from_json
from ...workflow.size_limits import MIB, Limits
from ...workflow.values.codec import Json
from .protocol import UNKNOWN_DEFINITION

_MOST_TEXT: Final = 8 * MIB


class KnownDefinitions:
    """Kept by tenant: a digest that only another has sent is as unknown as one that nobody has."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Definition] = {}
        self._text = 0

    def find(
        self, tenant: str, digest: str, sent: dict[str, Json | WorkflowError], limits: Limits
    ) -> Definition:
        """`sent` is the request's own. A graph that is refused gives way there to its error."""
        definition = self._known.pop((tenant, digest), None)
        if definition is None:
            definition = _compile(digest, sent, limits)
            self._text += len(definition.graph_text)
            while self._text > _MOST_TEXT and self._known:
                self._text -= len(self._known.pop(next(iter(self._known))).graph_text)
        self._known[tenant, digest] = definition
        return definition


def _compile(digest: str, sent: dict[str, Json | WorkflowError], limits: Limits) -> Definition:
    graph = sent.get(digest)
    if graph is None:
        raise Conflict("the server does not have this definition: send it with the call", UNKNOWN_DEFINITION)
    if isinstance(graph, WorkflowError):
        raise WorkflowError(str(graph))
    try:
        if digest_of(graph) != digest:
            raise WorkflowError("the definition does not match its digest")
        definition = from_json(graph, limits)
        if definition.context or definition.metadata != EMPTY_OBJECT:
            raise WorkflowError("the context and the metadata go with the run, not with its definition")
    except WorkflowError as error:
        sent[digest] = error
        raise
    return definition
