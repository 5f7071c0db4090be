"""A workflow, checked and compiled: what the state machine runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal, NamedTuple, Self, TypeAlias

from ..errors import NotFound, WorkflowError
from ..messages import past_limit, show, suggest
from ..options import Duration, Overrides
from ..size_limits import Limits
from ..values.codec import Json, decode, join_object
from . import analysis, diagrams
from .ancestry import AncestorTest
from .predicate import Predicate
from .task_spec import TaskDeclaration

Kind: TypeAlias = Literal["task", "fan_out", "fan_in", "gate", "sleep", "sub_workflow"]
Condition: TypeAlias = Literal["on_success", "on_failure", "always"]
Policy: TypeAlias = Literal["halt", "skip", "continue"]

EMPTY_OBJECT: Final[Json] = "{}"


@dataclass(frozen=True, slots=True, eq=False)
class StepSpec:
    """One step as declared. Other steps are named by their index in the definition."""

    index: int
    name: str
    kind: Kind
    predecessors: tuple[int, ...] = ()
    successors: tuple[int, ...] = ()
    condition: Condition = "on_success"
    when: Predicate | None = None
    on_failure: Policy = "halt"

    task: str = ""
    """Empty for a gate, a sleep and a step that starts child runs."""
    options: Overrides = ()
    payload: Json = EMPTY_OBJECT
    args: Json | None = None
    metadata: Json = EMPTY_OBJECT
    gathers: tuple[int, ...] | None = None
    """A chord's members, whose results lead the callback's arguments as one list."""

    compensate: str | None = None
    compensate_failed: bool = False
    cache: bool = False
    cache_ttl: float | None = None

    child: "Definition | None" = None
    """What a sub-workflow runs, or a fan-out runs for each item."""
    items_from: str = ""
    """A fan-out's path into the context, as written or as defaulted."""
    items_path: tuple[str, ...] = ()
    item_key: str = "item"
    max_items: int | None = None
    max_parallel: int | None = None
    tolerate: int = 0

    duration: float | None = None
    """A sleep's length, or a gate's timeout."""
    on_timeout: Literal["reject", "approve"] = "reject"
    message: str | None = None


class Size(NamedTuple):
    """What the limits count, children included."""

    steps: int
    edges: int
    nesting: int

    def check(self, limits: Limits) -> None:
        for name, amount, unit in (
            ("nesting", self.nesting, "levels of sub-workflow"),
            ("steps", self.steps, "steps"),
            ("edges", self.edges, "edges"),
        ):
            if amount > (limit := getattr(limits, name)):
                raise WorkflowError(f"the workflow has too many {unit}: {past_limit(name, limit, unit)}")


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False, repr=False)
class Definition:
    """A workflow that has passed every check. It never changes, so runs and threads share it."""

    name: str
    version: int
    timeout: float | None
    steps: tuple[StepSpec, ...]
    by_name: dict[str, StepSpec]
    order: tuple[int, ...]
    """Every step, each after its predecessors."""
    context: dict[str, Json]
    metadata: Json
    graph_text: Json
    """The wire form without its top-level context and metadata, which belong to each run."""
    digest: str
    """Identifies `graph_text`."""
    strict_paths: bool
    """Whether a missing path in a `when` fails its step, rather than being absent."""
    can_undo: bool
    """Whether any step here, or in a child, has a compensator."""
    size: Size
    rank: tuple[int, ...]
    """Each step's place in `order`."""
    declarations: tuple[TaskDeclaration, ...] = field(default=(), repr=False)
    """Of the decorated tasks that the builder was given, those of children included."""
    optional_values: dict[str, str] = field(default_factory=dict, repr=False)
    """By its `bare` spelling, each name that those tasks take from the context and have a default for."""

    def __repr__(self) -> str:
        return f"<Definition {self.name!r} version {self.version}, {len(self.steps)} steps>"

    def build(self) -> Self:
        """Itself, so that a definition goes wherever a builder does."""
        return self

    def to_json(self) -> Json:
        """The wire form, which `Workflow.from_json` and the HTTP API read."""
        context = f',"context":{join_object(self.context)}' if self.context else ""
        metadata = f',"metadata":{self.metadata}' if self.metadata != EMPTY_OBJECT else ""
        return f"{self.graph_text[:-1]}{context}{metadata}}}"

    def to_wire(self) -> dict[str, Any]:
        wire: dict[str, Any] = decode(self.to_json())
        return wire

    def step(self, name: str) -> StepSpec:
        """Raises NotFound, suggesting the nearest name."""
        if name not in self.by_name:
            raise NotFound(
                f"workflow {show(self.name)} has no step {show(name)}{suggest(name, self.by_name)}"
            )
        return self.by_name[name]

    def ancestor_test(self, index: int) -> Callable[[str], bool]:
        """Tells whether a name is that of an ancestor of the step. Walks the graph only as far as needed."""
        return AncestorTest(self, index)

    def ancestors(self, name: str) -> list[str]:
        """Every step that this one waits for, directly or not, as declared."""
        return analysis.reachable(self, self.step(name), lambda step: step.predecessors)

    def descendants(self, name: str) -> list[str]:
        """Every step that waits for this one, directly or not, as declared."""
        return analysis.reachable(self, self.step(name), lambda step: step.successors)

    def roots(self) -> list[str]:
        return [step.name for step in self.steps if not step.predecessors]

    def leaves(self) -> list[str]:
        return [step.name for step in self.steps if not step.successors]

    def topological_order(self) -> list[str]:
        return [self.steps[index].name for index in self.order]

    def levels(self) -> list[list[str]]:
        """The steps by their longest distance from a root. Those of one level can run together."""
        return analysis.levels(self)

    def stats(self) -> analysis.Stats:
        return analysis.stats(self)

    def execution_plan(self, max_workers: int | None = None) -> list[list[str]]:
        """The levels, cut into batches of at most `max_workers` steps."""
        return analysis.execution_plan(self, max_workers)

    def critical_path(self, costs: Mapping[str, Duration] | None = None) -> analysis.CriticalPath:
        """The dearest path, root to leaf. A step not in `costs` is free; by default each costs 1."""
        return analysis.critical_path(self, costs)

    def bottleneck(self, costs: Mapping[str, Duration] | None = None) -> analysis.Bottleneck:
        """The dearest step on the critical path."""
        return analysis.bottleneck(self, costs)

    def mermaid(self, states: Mapping[str, str] | None = None) -> str:
        """A Mermaid flowchart, coloured by the steps' states if they are given."""
        return diagrams.mermaid(self, states or {})

    def dot(self, states: Mapping[str, str] | None = None) -> str:
        """A Graphviz graph, coloured by the steps' states if they are given."""
        return diagrams.dot(self, states or {})
