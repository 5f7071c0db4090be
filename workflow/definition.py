"""A workflow, checked and compiled: what the state machine runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Final, Literal, TypeAlias

from .codec import Json
from .declaration import TaskDeclaration
from .options import Overrides

if TYPE_CHECKING:
    from .predicate import Predicate

Kind: TypeAlias = Literal["task", "fan_out", "fan_in", "gate", "sleep", "sub_workflow"]
Condition: TypeAlias = Literal["on_success", "on_failure", "always"]
Policy: TypeAlias = Literal["halt", "skip", "continue"]

EMPTY_OBJECT: Final[Json] = "{}"


@dataclass(slots=True, eq=False)
class StepSpec:
    """One step as declared. Other steps are named by their index in the definition."""

    index: int
    name: str
    kind: Kind
    predecessors: tuple[int, ...] = ()
    successors: tuple[int, ...] = ()
    condition: Condition = "on_success"
    when: "Predicate | None" = None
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


@dataclass(frozen=True, eq=False)
class Definition:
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
    declarations: tuple[TaskDeclaration, ...] = field(default=(), repr=False)
    """Of the decorated tasks that the builder was given, those of children included."""

    def ancestor_test(self, index: int) -> Callable[[str], bool]:
        """Tells whether a name is that of an ancestor of the step. Walks the graph only as far as needed."""
        raise NotImplementedError
