"""The registry of an application's tasks, limits and schedules."""

import os
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping
from pathlib import PurePath
from types import MappingProxyType
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack, cast, overload

from .actors.contract.requests import NewSchedule
from .actors.flows.flow import Flow
from .actors.flows.function import FunctionOptions, WorkflowFunction, served_functions
from .actors.hooks.declaring import check_takes_view, hooks_for
from .actors.tasks.around import Around
from .actors.tasks.served import served_tasks
from .actors.tasks.task import Executor, Task
from .actors.tasks.task_version import SharedDigests
from .inputs import ScheduleOptions, Target, may_name_workflow, new_schedule
from .registration import declare_workflow
from .workflow.definition.call import Buildable
from .workflow.definition.task_spec import HookEvent, Limit
from .workflow.errors import InvalidInput
from .workflow.messages import show, suggest
from .workflow.options import Duration, Options, check_name, check_options, seconds
from .workflow.rules.releases import DeclaredWorkflow
from .workflow.size_limits import DEFAULT_LIMITS
from .workflow.values.custom_types import Codec, add_codec

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
W = TypeVar("W", bound=Buildable)

FIRST_RETRY_DELAY = 1.0
_NOT_JOB_OPTIONS = ("name", "version", "aliases", "limits", "executor")


class HookOptions(Options, total=False):
    version: str | int | None
    aliases: Iterable[str]
    limits: Iterable[Limit]
    executor: Executor | None


class TaskOptions(HookOptions, total=False):
    name: str | None


class App:
    """Declares tasks and schedules. It opens nothing, so a module can make one as it is imported.

    `name` tells its schedules from those of other apps that share the store.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = None if name is None else check_name(name, "the app's name")
        self._file = _calling_file()
        self._schedule_files: dict[str, str] = {}
        self._schedules: dict[str, NewSchedule] = {}
        self._tasks: dict[str, Task[..., Any]] = {}
        self._aliases: dict[str, str] = {}
        self._around = Around()
        self._workflows: dict[str, Buildable] = {}
        self._workflow_files: dict[str, str] = {}
        self._limits: dict[str, Limit] = {}
        self._digests: SharedDigests = {}

    @property
    def tasks(self) -> Mapping[str, Task[..., Any]]:
        return MappingProxyType(self._tasks)

    @property
    def workflows(self) -> Mapping[str, Buildable]:
        return MappingProxyType(self._workflows)

    @property
    def limits(self) -> Mapping[str, Limit]:
        return MappingProxyType(self._limits)

    @property
    def schedules(self) -> Mapping[str, NewSchedule]:
        return MappingProxyType(self._schedules)

    @property
    def schedule_files(self) -> Mapping[str, str]:
        """By schedule, the file that declares it, relative to the app's own file, unless it is that one."""
        return MappingProxyType(self._schedule_files)

    @property
    def marks(self) -> list[str]:
        """Labels that identify the app: a later release shares some of them, and another app none."""
        if self.name:
            return [f"app {self.name}"]
        # A file's name, unlike a module's, is the same whether it is run or imported.
        home = self._file.parent.name if self._file.stem == "__init__" else self._file.stem
        tasks = [f"task {home}:{task}" for task in self._tasks]
        schedules = [f"schedule {home}:{name}" for name in self._schedules]
        return tasks or schedules + [f"workflow {home}:{name}" for name in self._workflows]

    @overload
    def task(self, function: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...

    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def task(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Declares a function as a task: `@app.task`, or `@app.task(...)` with options.

        An `async def` runs on the event loop and a `def` in a thread, unless `executor` says otherwise.
        """
        declare = self._declarer(options)
        return declare if function is None else declare(function)

    def on(
        self,
        event: HookEvent,
        /,
        *,
        name: str | Task[..., Any] | Buildable | None = None,
        **options: Unpack[HookOptions],
    ) -> Callable[[Callable[P, R]], Task[P, R]]:
        """Declares a task that is enqueued with a view of each such event, in the commit that stores it.

        `name` narrows it to one workflow, or for `job.failed` one task. It can be put above `@app.task`, or
        above another `@app.on`.
        """
        hooks, declare = hooks_for(event, name), self._declarer(dict(options))

        def hook(function: Callable[P, R]) -> Task[P, R]:
            if isinstance(function, Task) and self._tasks.get(function.name) is function:
                if options:
                    raise InvalidInput(
                        f"hook {function.name!r}: give {min(options)}= to its lowest decorator"
                    )
                task = function
            else:
                task = declare(function)
            check_takes_view(task, event)
            task._add_hooks(hooks)
            return task

        return hook

    def _declarer(self, options: dict[str, Any]) -> Callable[[Callable[P, R]], Task[P, R]]:
        for option in options:
            if option not in TaskOptions.__annotations__:
                hint = suggest(option, TaskOptions.__annotations__)
                raise InvalidInput(f"unknown option {show(option)}{hint}")
        own = {key: options.pop(key) for key in _NOT_JOB_OPTIONS if key in options}
        if options.get("retry_delay") is None:
            options["retry_delay"] = FIRST_RETRY_DELAY
        overrides = check_options(options)
        # Annotations kept as text may name a class that is local to the calling function.
        caller = sys._getframe(2)
        local_names = None if caller.f_locals is caller.f_globals else caller.f_locals

        def declare(function: Callable[P, R]) -> Task[P, R]:
            task = Task(function, **own, options=overrides, local_names=local_names, digests=self._digests)
            if task.name in self._tasks:
                raise InvalidInput(f"this app already has a task named {task.name!r}; give one a name=")
            for name in (task.name, *task.aliases):
                if name in self._tasks or name in self._aliases:
                    owner = self._aliases.get(name, name)
                    raise InvalidInput(f"tasks {owner!r} and {task.name!r} both answer to the name {name!r}")
            for limit in task.limits:
                self._add_limit(limit)
            self._tasks[task.name] = task
            self._aliases.update(dict.fromkeys(task.aliases, task.name))
            return task

        return declare

    @overload
    def workflow(self, workflow: W, /) -> W: ...

    @overload
    def workflow(
        self,
        function: Callable[Concatenate[Flow, P], Coroutine[Any, Any, R]],
        /,
        **options: Unpack[FunctionOptions],
    ) -> WorkflowFunction[P, R]: ...

    @overload
    def workflow(
        self, /, **options: Unpack[FunctionOptions]
    ) -> Callable[[Callable[Concatenate[Flow, P], Coroutine[Any, Any, R]]], WorkflowFunction[P, R]]: ...

    def workflow(self, workflow: Any = None, /, **options: Any) -> Any:
        """Registers a graph, or an `async def` that takes a `Flow`. Any client can then start it by name."""
        file, caller = _calling_file(), sys._getframe(1)
        local_names = None if caller.f_locals is caller.f_globals else caller.f_locals

        def register(workflow: Any) -> Any:
            if not isinstance(workflow, Buildable):
                if not callable(workflow):
                    kind = type(workflow).__name__
                    raise InvalidInput(
                        f"expected a Workflow or a built definition, or an async def, not {kind}"
                    )
                workflow = WorkflowFunction(
                    workflow, cast(FunctionOptions, options), local_names, self._digests
                )
            elif options:
                raise InvalidInput(f"{min(options)}= is for a function: a graph has its settings already")
            if self._workflows.setdefault(workflow.name, workflow) is not workflow:
                raise InvalidInput(f"this app already has a workflow named {workflow.name!r}")
            if file != self._file:
                self._workflow_files[workflow.name] = os.path.relpath(file, self._file.parent)
            return workflow

        return register if workflow is None else register(workflow)

    def middleware(self, function: F, /) -> F:
        """Wraps every attempt in a generator, whose `yield` runs the handler. The first is outermost."""
        self._around.add("middleware", function)
        return function

    def lifespan(self, function: F, /) -> F:
        """Wraps the life of a worker, and of each of its processes, in a generator.

        `Depends(function)` gives a handler what it yields.
        """
        self._around.add("lifespan", function)
        return function

    def _served(self) -> dict[str, Task[..., Any]]:
        """The tasks and workflow functions, as a worker runs them."""
        return served_tasks(self._tasks, self._around) | served_functions(self._workflows)

    def _declared_workflows(self) -> tuple[DeclaredWorkflow, ...]:
        tasks = {name: task for task in self._tasks.values() for name in (task.name, *task.aliases)}
        return tuple(
            declare_workflow(workflow, tasks, self._workflow_files.get(name))
            for name, workflow in sorted(self._workflows.items())
        )

    def limit(
        self,
        name: str,
        *,
        concurrent: int | None = None,
        rate: tuple[int, Duration] | None = None,
        key: str | None = None,
    ) -> Limit:
        """A cap on how many jobs run at once, or start in a period, shared by the tasks that list it.

        With `key`, which names a value as a parameter would, each distinct value gets the whole cap.
        """
        what = f"limit {check_name(name, 'the name of a limit')!r}"
        if concurrent is None and rate is None:
            raise InvalidInput(f"{what} limits nothing: give it concurrent=, rate= or both")
        limit = Limit(
            name,
            None if concurrent is None else _check_count(concurrent, f"{what}: concurrent"),
            None if rate is None else _check_rate(rate, what),
            None if key is None else check_name(key, f"{what}: key"),
        )
        return self._add_limit(limit)

    def codec(
        self,
        type: type[T],
        encode: Callable[[T], Any],
        decode: Callable[[Any], T],
        *,
        name: str | None = None,
    ) -> None:
        """Makes instances of exactly this class values. `encode` gives bytes, or any other value.

        What is stored has the codec's `name`, by default the class's. It holds for the whole process.
        """
        default = getattr(type, "__qualname__", "codec")
        add_codec(
            Codec(check_name(default if name is None else name, "a codec's name"), type, encode, decode)
        )

    def schedule(self, name: str, cron: str, target: Target, **options: Unpack[ScheduleOptions]) -> None:
        """Starts a task or a workflow at the times that `cron` names, once an engine opens with the app."""
        if may_name_workflow(target, options) and target in self._workflows:
            target = self._workflows[target]
        plan = new_schedule(name, cron, target, DEFAULT_LIMITS, **options)
        if plan.name in self._schedules:
            raise InvalidInput(f"this app already has a schedule named {plan.name!r}")
        self._schedules[plan.name] = plan
        if (file := _calling_file()) != self._file:
            self._schedule_files[plan.name] = os.path.relpath(file, self._file.parent)

    def _add_limit(self, limit: Limit) -> Limit:
        known = self._limits.setdefault(limit.name, limit)
        if known != limit:
            raise InvalidInput(f"limit {limit.name!r} is declared twice, as {known} and as {limit}")
        return known


def _calling_file() -> PurePath:
    return PurePath(os.path.abspath(sys._getframe(2).f_code.co_filename))


def _check_count(count: int, what: str) -> int:
    if type(count) is not int or not 1 <= count < 2**31:
        raise InvalidInput(f"{what} must be a whole number from 1 to {2**31 - 1}, not {count!r}")
    return count


def _check_rate(rate: tuple[int, Duration], what: str) -> tuple[int, float]:
    if not isinstance(rate, tuple | list) or len(rate) != 2:
        raise InvalidInput(f"{what}: rate must be (count, seconds), such as (10, 60), not {rate!r}")
    period = seconds(rate[1], f"{what}: the rate's period")
    if period == 0:
        raise InvalidInput(f"{what}: the rate's period must be longer than 0 seconds")
    return _check_count(rate[0], f"{what}: the rate's count"), period
