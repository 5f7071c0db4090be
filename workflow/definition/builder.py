"""Declares a workflow in Python, step by step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Literal, Self, Unpack
from weakref import WeakSet

from ..errors import WorkflowError
from ..messages import show
from ..options import Duration
from ..size_limits import DEFAULT_LIMITS, Limits
from .call import BoundCall, Buildable
from .canvas import (
    Chain,
    Chord,
    CommonOptions,
    Group,
    Member,
    Step,
    StepOptions,
    TaskOptions,
    TaskRef,
    expand,
)
from .compile import assemble, check_header, duplicate_step, inside_step
from .definition import Definition, Size
from .inputs import check_given, required_inputs
from .step_checks import Draft, draft_step
from .step_kind import Kind
from .when import Place


class Workflow:
    """A graph of named steps. Each method adds to it and returns it.

    What is wrong with one step is raised as it is added, and the rest by `build()`, as WorkflowError.
    """

    def __init__(
        self,
        name: str,
        version: int = 1,
        timeout: Duration | None = None,
        *,
        context: object = None,
        metadata: object = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self._header = check_header(name, version, timeout, True, context, metadata, limits)
        self._limits = limits
        self._drafts: dict[str, Draft] = {}
        self._children: dict[str, Buildable] = {}
        self._parents: WeakSet[Workflow] = WeakSet()
        self._built: Definition | None = None

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r} version {self.version}, {len(self._drafts)} steps>"

    @property
    def name(self) -> str:
        return self._header.name

    @property
    def version(self) -> int:
        return self._header.version

    @staticmethod
    def from_json(text: str | bytes, limits: Limits = DEFAULT_LIMITS) -> Definition:
        """Reads the wire form, of which QueueFlow's create-workflow body is a part."""
        from ..formats.parse import from_json  # It loads pydantic, which is slow.

        return from_json(text, limits)

    def step(self, name: str, task: TaskRef, **options: Unpack[StepOptions]) -> Self:
        """Runs a task once."""
        return self._add(name, "task", {**options, "task": task})

    def fan_out(
        self,
        name: str,
        task_or_workflow: TaskRef | Buildable,
        *,
        items_from: str | Sequence[str | int] | Place | None = None,
        item_key: str | None = None,
        max_items: int | None = None,
        max_parallel: int | None = None,
        tolerate: int = 0,
        **options: Unpack[TaskOptions],
    ) -> Self:
        """Runs a task or a child workflow for each element of an array in the context.

        Without `items_from`, that is the only predecessor's result, or its `results` if it is a fan-out.
        """
        settings = {
            **options,
            "items_from": items_from,
            "item_key": item_key,
            "max_items": max_items,
            "max_parallel": max_parallel,
            "tolerate": tolerate,
        }
        if isinstance(task_or_workflow, Buildable):
            return self._add(name, "fan_out", settings, task_or_workflow)
        return self._add(name, "fan_out", {**settings, "task": task_or_workflow})

    def fan_in(self, name: str, task: TaskRef, **options: Unpack[TaskOptions]) -> Self:
        """Runs a task with the list of results of the fan-out that it follows."""
        return self._add(name, "fan_in", {**options, "task": task})

    def gate(
        self,
        name: str,
        *,
        timeout: Duration | None = None,
        on_timeout: Literal["reject", "approve"] = "reject",
        message: str | Place | None = None,
        **options: Unpack[CommonOptions],
    ) -> Self:
        """Waits until it is approved or rejected, or until `timeout` after it is reached."""
        return self._add(
            name, "gate", {**options, "timeout": timeout, "on_timeout": on_timeout, "message": message}
        )

    def sleep(
        self,
        name: str,
        duration: Duration | None = None,
        *,
        until: datetime | Place | None = None,
        **options: Unpack[CommonOptions],
    ) -> Self:
        """Completes after a duration, or at a time that `at(...)` finds in the context."""
        return self._add(name, "sleep", {**options, "duration": duration, "until": until})

    def wait_for(
        self,
        name: str,
        *,
        signal: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[CommonOptions],
    ) -> Self:
        """Waits for the next signal of that name, by default the step's own, whose data is its result.

        It fails if none has come `timeout` after it is reached.
        """
        signal = name if signal is None else signal
        return self._add(name, "wait_for", {**options, "signal": signal, "timeout": timeout})

    def sub_workflow(
        self,
        name: str,
        workflow: Buildable,
        *,
        payload: object = None,
        **options: Unpack[CommonOptions],
    ) -> Self:
        """Starts a child run, whose final context, or function's result, is the step's result."""
        if not isinstance(workflow, Buildable):
            raise WorkflowError(f"step {show(name)}: it needs a workflow, not {show(workflow)}")
        return self._add(name, "sub_workflow", {**options, "payload": payload}, workflow)

    def chain(self, *members: Member | Sequence[Member], **options: Unpack[CommonOptions]) -> Self:
        """Adds members that run one after another.

        `after` and `condition` apply to the first steps, and the other options to every step.
        """
        return self._add_canvas(Chain(*members), options)

    def group(self, *members: Member | Sequence[Member], **options: Unpack[CommonOptions]) -> Self:
        """Adds members that run side by side. Takes the options of `chain`."""
        return self._add_canvas(Group(*members), options)

    def chord(
        self, members: Member | Sequence[Member], callback: Step | TaskRef, **options: Unpack[CommonOptions]
    ) -> Self:
        """Adds a group, then a callback that is given its results as a list. Takes the options of `chain`."""
        return self._add_canvas(Chord(members, callback), options)

    def build(self) -> Definition:
        """Checks the whole graph. Returns the same definition until this workflow or a child changes."""
        return self._built or self._build((), self._limits)

    def bind(self, /, **context: Any) -> BoundCall[dict[str, Any]]:
        """A call to submit, whose result is the run's final context.

        Raises InvalidInput if it lacks a value that a step is sure to need.
        """
        check_given(self.name, required_inputs(self.build()), context)
        return BoundCall(self, context)

    def to_json(self) -> str:
        return self.build().to_json()

    def _build(self, within: tuple["Workflow", ...], top_limits: Limits) -> Definition:
        if self._built is not None:
            return self._built
        if self in within:
            raise WorkflowError(f"workflow {show(self.name)} contains itself")
        Size(0, 0, len(within)).check(top_limits)
        drafts = self._drafts.copy()
        for name, child in self._children.items():
            with inside_step(name):
                built = (
                    child._build((*within, self), top_limits)
                    if isinstance(child, Workflow)
                    else child.build()
                )
            drafts[name] = replace(drafts[name], child=built)
        self._built = assemble(self._header, list(drafts.values()), self._limits)
        return self._built

    def _add(
        self, name: str, kind: Kind, settings: Mapping[str, Any], child: Buildable | None = None
    ) -> Self:
        draft = draft_step(name, kind, settings, self._limits, has_child=child is not None)
        self._keep([draft])
        if child is not None:
            self._children[draft.name] = child
            if isinstance(child, Workflow):
                child._parents.add(self)
        return self

    def _add_canvas(self, canvas: Chain | Group | Chord, options: CommonOptions) -> Self:
        steps = expand(canvas, options, self._limits)
        self._keep([draft_step(name, "task", settings, self._limits) for name, settings in steps])
        return self

    def _keep(self, drafts: list[Draft]) -> None:
        """Adds all of the steps or none."""
        added: dict[str, Draft] = {}
        for draft in drafts:
            if draft.name in self._drafts or added.setdefault(draft.name, draft) is not draft:
                raise duplicate_step(draft.name)
        self._drafts.update(added)
        stale: list[Workflow] = [self]
        while stale:
            workflow = stale.pop()
            if workflow._built is not None:
                workflow._built = None
                stale.extend(workflow._parents)
