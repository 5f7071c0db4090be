"""The calls that cross the network, read from the services' own signatures.

A request is a list of calls. Its reply has a line of JSON for each, written as soon as that call ends.

A request is a POST, or a frame on a channel, which is a WebSocket at the same address. Each frame there
begins with its request's number. A frame with nothing more withdraws the request if it is the client's, and
refuses it if it is the server's. Number 0 only keeps the channel alive.
"""

import inspect
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final, Literal, TypeAlias, get_type_hints

from ...actors.contract.operation import Traits
from ...actors.contract.requests import NewRun, NewSchedule
from ...actors.contract.service import Service, WorkService
from ...workflow.definition.definition import EMPTY_OBJECT, Definition
from ...workflow.errors import Unavailable
from ...workflow.rules.keys import Keyed
from ...workflow.size_limits import KIB, Limits
from ...workflow.values.codec import Json
from ..worker.courier import Courier

VERSION: Final = 2
ANSWERS_TYPE: Final = "application/x-ndjson"
MOST_CALLS: Final = 1000
"""In one request."""
MOST_JOBS: Final = 1000
"""Asked for by one claim."""
LONGEST_LEASE: Final = 3600
KEEP_ALIVE_EVERY: Final = 5.0
CHANNEL_HEADER: Final = "Callboard-Channel"
"""On the reply to a POST, it offers a channel."""
CHANNEL_BYTES: Final = 128 * KIB
"""A longer request goes as a POST, so that it holds up no other and counts against the budget for bodies."""
FRAME_NUMBER: Final = struct.Struct("!Q")
UNKNOWN_DEFINITION: Final = "unknown_definition"

Role: TypeAlias = Literal["tenant", "worker", "peer"]
"""A peer is another process of the same engine: it calls both services, for any tenant."""
PATHS: Final[dict[Role, str]] = {"tenant": "/calls", "worker": "/worker/calls", "peer": "/peer/calls"}


class Regrouped(Unavailable):
    """A wait was broken off, so that it can be made again at once, on one connection with others."""


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    function: Callable[..., Any]
    for_workers: bool
    traits: Traits

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.function).parameters.items())[1:])

    @cached_property
    def types(self) -> dict[str, Any]:
        return get_type_hints(self.function)

    @cached_property
    def reply_type(self) -> Any:
        """A definition is sent as its graph's text."""
        return Json if self.types["return"] is Definition else self.types["return"]

    def waits_for(self, arguments: dict[str, Any]) -> float | None:
        """Seconds, or None for as long as it takes."""
        return 0 if self.traits.wait is None else arguments.get(self.traits.wait, 0)


def operations_of(service: type) -> dict[str, Operation]:
    operations = {}
    members = {name: member for base in reversed(service.__mro__) for name, member in vars(base).items()}
    for name, function in members.items():
        if inspect.iscoroutinefunction(function):
            traits = vars(function).get("traits")
            if traits is None:
                raise TypeError(f"{service.__name__}.{name} must declare `@reads`, `@writes` or other Traits")
            operation = operations[name] = Operation(name, function, service is not Service, traits)
            if traits.wait is not None and traits.wait not in operation.parameters:
                raise TypeError(f"{service.__name__}.{name} has no parameter {traits.wait!r} to wait by")
    return operations


SERVICE: Final = operations_of(Service)
WORK: Final = operations_of(WorkService)
COURIER: Final = operations_of(Courier)


def with_methods(operations: dict[str, Operation]) -> Callable[[type], Any]:
    """Gives a class each of the methods that it lacks, as a call of its `_call(operation, arguments)`."""

    def method_for(operation: Operation) -> Callable[..., Any]:
        def method(self: Any, /, *values: Any, **keywords: Any) -> Any:
            if values:
                keywords.update(zip(operation.parameters, values, strict=False))
            return self._call(operation, keywords)

        return method

    def complete(kind: type) -> type:
        for name in operations.keys() - vars(kind).keys():
            setattr(kind, name, method_for(operations[name]))
        return kind

    return complete


@dataclass(slots=True)
class Greeting:
    protocol: int
    version: str
    limits: Limits


@dataclass(slots=True)
class SentRun:
    definition: str
    """A digest. Its graph is among the request's definitions, unless this tenant has sent it before."""
    context: dict[str, Json]
    metadata: Json = EMPTY_OBJECT
    queue: str | None = None
    idempotency_key: str | None = None
    trace: str | None = None
    tags: Json | None = None
    keyed: Keyed | None = field(default=None, kw_only=True)


@dataclass(slots=True)
class SentSchedule(NewSchedule):
    run: SentRun | None = None  # type: ignore[assignment]


SENT_AS: Final[dict[Any, Any]] = {NewRun: SentRun, NewRun | None: SentRun | None, NewSchedule: SentSchedule}


def without_definition(arguments: dict[str, Any]) -> tuple[dict[str, Any], Definition | None]:
    """The arguments as they are sent, and the definition that they then only name."""
    for name, value in arguments.items():
        if isinstance(value, NewRun):
            return {**arguments, name: _sent_run(value)}, value.definition
        if isinstance(value, NewSchedule) and (run := value.run) is not None:
            sent = SentSchedule(
                value.name,
                value.cron,
                value.timezone,
                value.overlap,
                value.job,
                _sent_run(run),
                value.catch_up,
            )
            sent.by_name = value.by_name
            return {**arguments, name: sent}, run.definition
    return arguments, None


def _sent_run(run: NewRun) -> SentRun:
    given = run.definition
    context, metadata = given.context | run.context, run.metadata or given.metadata
    return SentRun(
        given.digest, context, metadata, run.queue, run.idempotency_key, run.trace, run.tags, keyed=run.keyed
    )
