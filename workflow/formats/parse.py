"""The wire form of a workflow: QueueFlow's create-workflow body, and our additions to it.

The models check shapes and describe them for OpenAPI. The rules are those of the builder.
"""

import marshal
import sys
from collections.abc import Sized
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, Final, Literal, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from ..definition.compile import assemble, check_header, digest_of, inside_step
from ..definition.definition import Condition, Definition, Policy, Size
from ..definition.predicate import Op
from ..definition.step_checks import Draft, draft_step
from ..definition.step_kind import Kind
from ..definition.when import Place
from ..errors import EncodingError, InvalidInput, WorkflowError
from ..json_pieces import IN_PIECES, PIECE_VALUES, free_in_pieces, has_many_parts
from ..kinds import KINDS
from ..messages import show
from ..options import Backoff
from ..size_limits import DEFAULT_LIMITS, Limits
from ..values.codec import Json, decode, loads, parse, without_none
from ..values.tags import MARK
from .serialize import CONFIG_KEYS
from .validation_errors import explain


def _whole(number: object) -> object:
    """Past 2**53, a float may not be the integer that was written."""
    return int(number) if type(number) is float and number.is_integer() and abs(number) < 2**53 else number


Integer = Annotated[int, BeforeValidator(_whole)]
"""Takes 4.0, as JSON Schema does: many programs that write JSON have only one kind of number."""


def _unless_long(kind: type[Sized]) -> WrapValidator:
    """pydantic would copy it in one native call. Its keys are checked anyway when it is encoded."""
    return WrapValidator(
        lambda value, check: value if type(value) is kind and len(value) > PIECE_VALUES else check(value)
    )


JsonObject = Annotated[dict[str, Any], _unless_long(dict)]
JsonArray = Annotated[list[Any], _unless_long(list)]

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Path = str | _List[str | int]

_MOST_KEYS: Final = 1000
_REMEMBERED_PIECES: Final = 10
_SMALL_GRAPH_BYTES: Final = 16 * 1024
_REMEMBERED_BYTES: Final = 1024 * 1024
_UNLIMITED: Final = Limits(
    value_bytes=sys.maxsize,
    inline_bytes=sys.maxsize,
    value_depth=sys.maxsize,
    steps=sys.maxsize,
    edges=sys.maxsize,
    fan_out_items=sys.maxsize,
    nesting=sys.maxsize,
)
_SPELLING: Final = {
    **{option: f"config.{key}" for option, key in CONFIG_KEYS.items()},
    **{key: f"fan_out.{key}" for key in ("item_key", "max_items", "max_parallel", "tolerate")},
    "after": "depends_on",
    "task": "task_name",
    "items_from": "fan_out.path",
    "duration": "sleep_secs",
    "until": "sleep_until",
    "signal": "wait_for.signal",
}
_MARKS: Final = [(traits.wire_key, traits.name) for traits in KINDS.values() if traits.wire_key]
_MARKS.append(("sleep_until", "sleep"))
_SPELLINGS: Final = {
    "gate": {**_SPELLING, "timeout": "gate.timeout_secs", "message": "gate.message"},
    "wait_for": {**_SPELLING, "timeout": "wait_for.timeout_secs"},
}


class WireModel(BaseModel):
    """Nothing is coerced, an unknown key is refused, and null means absent."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


def with_few_keys(data: object) -> object:
    """No model has this many keys, so it is still refused, but without an error for each of the rest."""
    many = type(data) is dict and len(data) > _MOST_KEYS
    return dict(islice(cast(dict[str, Any], data).items(), _MOST_KEYS)) if many else data


class WirePart(WireModel):
    """An object within a body. Its validator is Python, so pydantic lets go of the GIL at each one."""

    _few_keys = model_validator(mode="before")(staticmethod(with_few_keys))


class WireConfig(WirePart):
    """A job's options. Durations are in seconds."""

    queue: str | None = None
    priority: Integer | None = None
    timeout_secs: float | None = None
    timeout: float | None = Field(None, description="Another spelling of timeout_secs.")
    max_retries: Integer | None = None
    retry_delay_secs: float | None = None
    retry_max_delay_secs: float | None = None
    retry_backoff: Backoff | None = None
    jitter_factor: float | None = None

    def options(self) -> dict[str, Any]:
        """By the names that `check_options` knows. Raises InvalidInput if the two timeouts differ."""
        options = {option: getattr(self, key) for option, key in CONFIG_KEYS.items()}
        options["timeout"] = _either(self.timeout_secs, self.timeout, "timeout_secs and timeout")
        options["queue"] = self.queue
        return options


class WireCondition(WirePart):
    """A test of the context. Has exactly one of path, all, any and not."""

    path: _Path | None = Field(None, description="Dotted text, or a list of segments.")
    op: Op | None = None
    value: Any = None
    all: "_List[WireCondition] | None" = None
    any: "_List[WireCondition] | None" = None
    not_: "WireCondition | None" = Field(None, alias="not")

    def tree(self) -> dict[str, Any]:
        return without_none(
            path=self.path,
            op=self.op,
            value=self.value,
            all=self.all and [part.tree() for part in self.all],
            any=self.any and [part.tree() for part in self.any],
            **{"not": self.not_ and self.not_.tree()},
        )


class WireFanOut(WirePart):
    path: _Path | None = Field(
        None, description="Leads to an array. By default, the only dependency's result."
    )
    item_key: str | None = None
    max_items: Integer | None = None
    max_parallel: Integer | None = None
    tolerate: Integer | None = Field(None, description="How many items may fail without failing the step.")


class WirePlace(WirePart):
    """A value that is read from the context when the step is reached."""

    path: _Path = Field(description="Dotted text, or a list of segments.")


class WireGate(WirePart):
    timeout_secs: float | None = None
    timeout: float | None = Field(None, description="Another spelling of timeout_secs.")
    on_timeout: Literal["reject", "approve"] | None = None
    message: str | WirePlace | None = None


class WireWait(WirePart):
    signal: str | None = Field(None, description="The signal's name. By default, the step's.")
    timeout_secs: float | None = None
    timeout: float | None = Field(None, description="Another spelling of timeout_secs.")


class WireStep(WirePart):
    name: str
    task_name: str | None = None
    depends_on: str | _List[str] | None = None
    condition: Condition | None = None
    when: WireCondition | None = None
    on_failure: Policy | None = None
    on_success: Literal["continue"] | None = Field(None, description="Has no effect.")
    args: JsonArray | None = None
    payload: JsonObject | None = None
    metadata: JsonObject | None = None
    queue: str | None = None
    config: WireConfig | None = None
    gathers: _List[str] | None = Field(
        None, description="Steps whose results lead the arguments, as one list."
    )
    compensate: str | None = Field(None, description="The task that undoes this step.")
    compensate_failed: bool | None = None
    cache: bool | float | None = Field(None, description="True, or a time to live in seconds.")
    fan_out: WireFanOut | None = None
    fan_in: bool | None = None
    gate: WireGate | None = None
    sleep_secs: float | None = None
    sleep_until: str | WirePlace | None = Field(
        None, description="An ISO 8601 time with a zone, or its place."
    )
    wait_for: WireWait | None = None
    function: bool | None = Field(
        None, description="The workflow is the `async def` of this name, and has no other step."
    )
    workflow: "WireWorkflow | None" = None


class WireWorkflow(WireModel):
    """Keys that start with x- are ignored."""

    name: str
    version: Integer | None = None
    timeout_secs: float | None = None
    timeout: float | None = Field(None, description="Another spelling of timeout_secs.")
    strict_paths: bool | None = Field(
        None, description="Whether a missing path in a `when` fails its step. A child follows its parent."
    )
    context: JsonObject | None = None
    metadata: JsonObject | None = None
    steps: _List[WireStep]

    @model_validator(mode="before")
    @classmethod
    def _without_extensions(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return with_few_keys({key: value for key, value in data.items() if not is_extension(key)})


def is_extension(key: object) -> bool:
    """A workflow's `x-` keys are ignored. In YAML they are a place to put anchors."""
    return isinstance(key, str) and key.startswith("x-")


def envelope_depth(limits: Limits = DEFAULT_LIMITS) -> int:
    """How many levels of JSON can surround a value in a workflow: the `extra_depth` for `parse`.

    It allows one child too many, so that the error names the limit on nesting and not on depth.
    """
    return 3 * (limits.nesting + 2)


def parse_wire(text: str | bytes, what: str, limits: Limits = DEFAULT_LIMITS) -> object:
    """The JSON of a workflow, decoded for `from_wire`. Raises WorkflowError."""
    if not isinstance(text, str | bytes):
        raise WorkflowError(f"{what} must be JSON text, not {type(text).__name__}")
    try:
        return parse(text, what, limits, envelope_depth(limits))
    except EncodingError as error:
        raise WorkflowError(str(error)) from None


def from_json(text: str | bytes, limits: Limits = DEFAULT_LIMITS) -> Definition:
    box = [parse_wire(text, "the workflow", limits)]
    definition = from_wire(box[0], limits)
    if IN_PIECES.get():
        free_in_pieces(box)
    return definition


def from_wire(data: object, limits: Limits = DEFAULT_LIMITS) -> Definition:
    """Takes decoded JSON, or a WireWorkflow. Raises WorkflowError."""
    if isinstance(data, WireWorkflow):
        return _compile(data, False, limits)
    _measure(data, limits)
    if type(data) is not dict:
        return _read(data, limits)
    # A server is sent the same graph again and again, with only the context changing.
    graph = data.copy()
    context, metadata = graph.pop("context", None), graph.pop("metadata", None)
    if IN_PIECES.get() and has_many_parts(graph, _REMEMBERED_PIECES):
        return _read(data, limits)
    try:
        key = marshal.dumps(graph, 2)
    except ValueError:
        return _read(data, limits)
    if (
        len(key) > _REMEMBERED_BYTES
        or not isinstance(context, dict | None)
        or not isinstance(metadata, dict | None)
    ):
        return _read(data, limits)
    read = _read_small if len(key) <= _SMALL_GRAPH_BYTES else _read_large
    definition = read(_Graph(key, graph), limits)
    if not context and not metadata:
        return definition
    header = check_header(definition.name, 1, None, False, context, metadata, limits)
    return replace(definition, context=header.context, metadata=header.metadata)


def from_graph(graph_text: Json) -> Definition:
    """Reads back a stored `graph_text`. It was checked when submitted, so today's limits do not apply."""
    box = [decode(graph_text) if MARK in graph_text else loads(graph_text.encode())]
    definition = _read(box[0], _UNLIMITED)
    if IN_PIECES.get():
        free_in_pieces(box)
    return replace(definition, graph_text=graph_text, digest=digest_of(graph_text))


class _Graph(bytes):
    """A cache key that carries its data. It compares as marshalled bytes, where true, 1 and 1.0 differ."""

    data: object

    def __new__(cls, key: bytes, data: object) -> "_Graph":
        graph = super().__new__(cls, key)
        graph.data = data
        return graph


def _read_graph(graph: _Graph, limits: Limits) -> Definition:
    data, graph.data = graph.data, None
    return _read(data, limits)


# Two caches, so that memory is bounded without a few large graphs pushing out all the small ones.
_read_small = lru_cache(maxsize=256)(_read_graph)
_read_large = lru_cache(maxsize=8)(_read_graph)


def _read(data: object, limits: Limits) -> Definition:
    try:
        workflow = WireWorkflow.model_validate(data)
    except ValidationError as error:
        raise WorkflowError(explain(error, WireWorkflow, data, "the workflow")) from None
    try:
        return _compile(workflow, False, limits)
    finally:
        free_in_pieces(workflow.steps)


def _measure(data: object, limits: Limits) -> None:
    """Refuses data that is past a limit before any work is spent on its shape."""
    steps = edges = nesting = 0
    level = [data]
    while level:
        children = []
        for workflow in level:
            declared = workflow.get("steps") if isinstance(workflow, dict) else None
            if not isinstance(declared, list):
                continue
            steps += len(declared)
            if steps > limits.steps:
                break
            for step in declared:
                if isinstance(step, dict):
                    if isinstance(after := step.get("depends_on"), list):
                        edges += len(after)
                    if (child := step.get("workflow")) is not None:
                        children.append(child)
        Size(steps, edges, nesting).check(limits)
        level, nesting = children, nesting + 1


def _either(first: _Item | None, second: _Item | None, names: str) -> _Item | None:
    if first is not None and second is not None and first != second:
        raise WorkflowError(f"{names} mean the same, but are given as {show(first)} and {show(second)}")
    return second if first is None else first


def _compile(workflow: WireWorkflow, strict_parent: bool, limits: Limits) -> Definition:
    strict = strict_parent if workflow.strict_paths is None else workflow.strict_paths
    header = check_header(
        workflow.name,
        1 if workflow.version is None else workflow.version,
        _either(workflow.timeout_secs, workflow.timeout, "timeout_secs and timeout"),
        strict,
        workflow.context,
        workflow.metadata,
        limits,
    )
    drafts = [_draft(step, strict, limits) for step in workflow.steps]
    definition = assemble(header, drafts, limits)
    free_in_pieces(drafts)
    return definition


def _draft(step: WireStep, strict: bool, limits: Limits) -> Draft:
    try:
        kind = _kind(step)
        settings = _settings(step, strict)
    except InvalidInput as error:
        raise WorkflowError(f"step {show(step.name)}: {error}") from None
    spelling = _SPELLINGS.get(kind, _SPELLING)
    draft = draft_step(
        step.name, kind, settings, limits, has_child=step.workflow is not None, spelling=spelling
    )
    if step.workflow is not None:
        with inside_step(step.name):
            draft.child = _compile(step.workflow, strict, limits)
    return draft


def _kind(step: WireStep) -> Kind:
    marks = [
        (key, kind) for key, kind in _MARKS if (mark := getattr(step, key)) is not None and mark is not False
    ]
    if step.fan_out is not None and step.workflow is not None:  # Together they are a fan-out of a workflow.
        marks.remove(("workflow", "sub_workflow"))
    if len(marks) > 1:
        raise InvalidInput(f"it cannot have both {marks[0][0]} and {marks[1][0]}")
    if not marks and not step.task_name:
        raise InvalidInput("it needs one of task_name, workflow, gate ({} will do), wait_for and sleep_secs")
    return marks[0][1] if marks else "task"


def _settings(step: WireStep, strict: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "after": step.depends_on,
        "condition": step.condition,
        "when": step.when and step.when.tree(),
        "on_failure": step.on_failure,
        "metadata": step.metadata,
        "args": step.args or None,
        "payload": step.payload or None,
        "gathers": step.gathers,
        "compensate": step.compensate,
        "compensate_failed": step.compensate_failed,
        "cache": step.cache,
        "duration": step.sleep_secs,
        "until": _placed(step.sleep_until),
    }
    # QueueFlow lets a sub-workflow step have a task, a queue and a config, and ignores them.
    if strict or step.workflow is None or step.fan_out is not None:
        settings["task"] = step.task_name or None
        if step.config is not None:
            if step.gate is not None:
                raise InvalidInput("a gate takes no config; its timeout goes in gate.timeout_secs")
            if step.wait_for is not None:
                raise InvalidInput("a wait takes no config; its timeout goes in wait_for.timeout_secs")
            settings.update(step.config.options())
            # In QueueFlow, a config that names no jitter means none, not the default.
            if not strict and settings["jitter"] is None and step.task_name:
                settings["jitter"] = 0.0
        settings["queue"] = _either(step.queue, settings.get("queue"), "queue and config.queue")
    if (fan_out := step.fan_out) is not None:
        settings.update(fan_out.__dict__)
        settings["items_from"] = settings.pop("path")
    if (gate := step.gate) is not None:
        settings["timeout"] = _either(gate.timeout_secs, gate.timeout, "timeout_secs and timeout")
        settings.update(on_timeout=gate.on_timeout, message=_placed(gate.message))
    if (wait := step.wait_for) is not None:
        settings["timeout"] = _either(wait.timeout_secs, wait.timeout, "timeout_secs and timeout")
        settings["signal"] = step.name if wait.signal is None else wait.signal
    return settings


def _placed(value: str | WirePlace | None) -> str | Place | None:
    if isinstance(value, WirePlace):
        return Place(value.path if isinstance(value.path, str) else tuple(value.path))
    return value
