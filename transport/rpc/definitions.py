"""The definitions that callers have sent, so that they can name them by digest afterwards."""

from threading import Lock

from cachetools import LRUCache

from ...workflow.definition.compile import digest_of
from ...workflow.definition.definition import EMPTY_OBJECT, Definition
from ...workflow.errors import Conflict, EncodingError, WorkflowError
from ...workflow.formats.parse import from_json
from ...workflow.size_limits import MIB, Limits
from ...workflow.values.codec import Json, shown_text
from .protocol import UNKNOWN_DEFINITION

_MOST_TEXT = 8 * MIB


class KnownDefinitions:
    """Kept by tenant, so that one tenant can neither use nor detect another's definitions."""

    def __init__(self) -> None:
        # One that is larger than the whole cache is kept too, by itself.
        self._known = LRUCache[tuple[str, str], Definition](
            _MOST_TEXT, lambda definition: min(len(definition.graph_text), _MOST_TEXT)
        )
        self._lock = Lock()
        """A large request is checked in a thread."""

    def find(
        self, tenant: str, digest: str, sent: dict[str, Json | WorkflowError], limits: Limits
    ) -> Definition:
        """`sent` has the request's graphs. A bad one is replaced by its error, so it is compiled once."""
        with self._lock:
            definition = self._known.get((tenant, digest))
        if definition is None:
            definition = _compile(digest, sent, limits)
            with self._lock:
                self._known[tenant, digest] = definition
        return definition


def _as_wire(graph: Json) -> str:
    try:
        return shown_text(graph)
    except (ValueError, RecursionError, EncodingError):
        return graph  # Reading it will name what is wrong with it.


def _compile(digest: str, sent: dict[str, Json | WorkflowError], limits: Limits) -> Definition:
    graph = sent.get(digest)
    if graph is None:
        raise Conflict("the server does not have this definition: send it with the call", UNKNOWN_DEFINITION)
    if isinstance(graph, WorkflowError):
        raise WorkflowError(str(graph))
    try:
        if digest_of(graph) != digest:
            raise WorkflowError("the definition does not match its digest")
        definition = from_json(_as_wire(graph), limits)
        if definition.context or definition.metadata != EMPTY_OBJECT:
            raise WorkflowError("the context and the metadata go with the run, not with its definition")
    except WorkflowError as error:
        sent[digest] = error
        raise
    return definition
