"""Chains, groups and chords: values that nest, and that stand for ordinary steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

from ..errors import InvalidInput, WorkflowError
from ..messages import show, suggest
from ..options import Duration, Options
from ..size_limits import Limits
from .definition import Condition, Policy, Size
from .step_checks import step_names
from .task_spec import Declared
from .when import When

TaskRef: TypeAlias = Declared | str


class CommonOptions(TypedDict, total=False):
    """The options that every kind of step takes."""

    after: str | Sequence[str] | None
    condition: Condition | None
    when: When | Mapping[str, Any] | None
    on_failure: Policy | None
    metadata: object


class TaskOptions(CommonOptions, Options, total=False):
    """The options of a step that runs a task."""

    args: Sequence[object] | None
    payload: object


class StepOptions(TaskOptions, total=False):
    """The options of a plain step."""

    compensate: TaskRef | None
    compensate_failed: bool
    cache: bool | Duration | None


class Step:
    """A plain step as a member of a chain, group or chord. Takes what `Workflow.step` takes."""

    __slots__ = ("name", "settings")

    def __init__(self, name: str, task: TaskRef, **options: Unpack[StepOptions]) -> None:
        self.name = name
        self.settings: dict[str, Any] = {**options, "task": task}


class _Members:
    def __init__(self, *members: "Member | Sequence[Member]") -> None:
        if len(members) == 1 and isinstance(members[0], list | tuple):
            members = tuple(members[0])
        self.members: tuple[_Node, ...] = tuple(map(_member, members))


class Chain(_Members):
    """Members that run one after another."""


class Group(_Members):
    """Members that run side by side."""


class Chord(_Members):
    """A group, then a callback that is given the results of the group's last steps as one list."""

    def __init__(self, members: "Member | Sequence[Member]", callback: Step | TaskRef) -> None:
        super().__init__(members)
        step = _member(callback)
        if not isinstance(step, Step):
            raise WorkflowError(f"a chord's callback must be one step, not a {type(step).__name__}")
        self.callback = step


_Node: TypeAlias = Step | Chain | Group | Chord
Member: TypeAlias = _Node | TaskRef
"""A task, or a task's name, stands for a step of the same name."""


def _member(member: object) -> _Node:
    if isinstance(member, _Node):
        return member
    if isinstance(member, Declared):
        return Step(member.declaration.name, member)
    if isinstance(member, str):
        return Step(member, member)
    hint = "; decorate the function with @app.task" if callable(member) else ""
    raise WorkflowError(
        f"a member must be a task, its name, a Step, Chain, Group or Chord, not {show(member)}{hint}"
    )


def expand(root: _Node, options: CommonOptions, limits: Limits) -> list[tuple[str, dict[str, Any]]]:
    """Each step's name and settings, in the order written."""
    for key in options:
        if key not in CommonOptions.__annotations__:
            raise WorkflowError(f"unknown option {show(key)}{suggest(key, CommonOptions.__annotations__)}")
    start = _names(options.get("after"))
    steps: list[tuple[str, dict[str, Any]]] = []
    edges = 0

    # `last` holds the steps that the next one follows, or None while nothing here comes before it.
    def add(step: Step, last: list[str] | None, gathers: list[str] | None = None) -> list[str]:
        nonlocal edges
        settings = _inherit(step.settings, options, first=last is None)
        settings["after"] = [*(start if last is None else last), *_names(step.settings.get("after"))]
        # Two groups in a row multiply, so the limits are checked before the whole is laid out.
        edges += len(settings["after"])
        if edges > limits.edges or len(steps) >= limits.steps:
            Size(len(steps) + 1, edges, 0).check(limits)
        steps.append((step.name, settings if gathers is None else {**settings, "gathers": gathers}))
        return [step.name]

    # Each generator yields a member to expand and finds that member's last steps in `ends`,
    # so nesting of any depth needs no recursion. A member with no steps has no ends.
    ends: list[str] = []

    def visit(node: _Node, last: list[str] | None) -> Iterator[tuple[_Node, list[str] | None]]:
        nonlocal ends
        if isinstance(node, Step):
            ends = add(node, last)
            return
        own: list[str] = []
        for member in node.members:
            in_turn = isinstance(node, Chain)
            yield member, (own or last) if in_turn else last
            if in_turn:
                own = ends or own
            else:
                own.extend(ends)
        ends = add(node.callback, own or last, own) if isinstance(node, Chord) else own

    stack = [visit(root, None)]
    while stack:
        inner = next(stack[-1], None)
        if inner is None:
            stack.pop()
        else:
            stack.append(visit(*inner))
    return steps


def _names(after: object) -> tuple[str, ...]:
    try:
        return () if after is None else step_names(after, "after")
    except InvalidInput as error:
        raise WorkflowError(str(error)) from None


def _inherit(own: dict[str, Any], options: Mapping[str, Any], first: bool) -> dict[str, Any]:
    settings = own.copy()
    for key in ("on_failure", "metadata", "condition") if first else ("on_failure", "metadata"):
        if settings.get(key) is None:
            settings[key] = options.get(key)
    # A step skipped by `when` lets its dependants run, so every member needs the test.
    tests = [test for test in (options.get("when"), own.get("when")) if test is not None]
    if len(tests) == 2:
        settings["when"] = {"all": [test.tree if isinstance(test, When) else test for test in tests]}
    elif tests:
        settings["when"] = tests[0]
    return settings
