"""A function that jobs can run, together with what the engine needs to know of it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, TypeVar, get_args

from ..workflow.declaration import Limit, Parameter, TaskDeclaration
from ..workflow.errors import InvalidInput
from ..workflow.options import Overrides, check_name
from .binding import Binder, compile_binder
from .signature import Signature, layers
from .task_version import derive_version

P = ParamSpec("P")
R = TypeVar("R")

Executor: TypeAlias = Literal["async", "thread", "process"]


class Task(Generic[P, R]):
    """What `@app.task` makes. Calling it calls the function, here and now."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        version: str | int | None = None,
        limits: Iterable[Limit] = (),
        executor: Executor | None = None,
        options: Overrides = (),
        local_names: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(function, Task):
            function = function.function
        if not callable(function):
            raise InvalidInput(f"a task must be a function, not {function!r}; to name a task, use name=")
        functools.update_wrapper(self, function, updated=())
        self.function: Callable[P, R] = function
        self.name = check_name(_own_name(function) if name is None else name, "a task's name")
        # The outermost function decides, since a decorator may turn one kind into another.
        outermost = next((layer for layer in layers(function) if inspect.isfunction(layer)), function)
        if inspect.isgeneratorfunction(outermost) or inspect.isasyncgenfunction(outermost):
            raise InvalidInput(f"task {self.name!r} is a generator: return a list instead of yielding")
        self.is_async = inspect.iscoroutinefunction(outermost)
        self.executor = _choose_executor(self.name, function, self.is_async, executor)
        self._signature = Signature(function, local_names or {})
        self._options = options
        self.limits = self._check_limits(limits)
        # Derived now, before a call can change a mutable default.
        self.version = derive_version(function) if version is None else _check_version(version)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"

    @functools.cached_property
    def declaration(self) -> TaskDeclaration:
        parameters, takes_more_args, reads_everything = self._read_signature()
        return TaskDeclaration(
            self.name, self.version, self._options, self.limits, parameters, takes_more_args, reads_everything
        )

    @functools.cached_property
    def bind(self) -> Binder:
        return compile_binder(self._signature)

    def _read_signature(self) -> tuple[tuple[Parameter, ...], bool, bool]:
        parameters = []
        takes_more_args = reads_everything = False
        for each in self._signature.parameters:
            if each.kind is each.VAR_POSITIONAL:
                takes_more_args = True
            elif each.kind is each.VAR_KEYWORD or self._signature.is_context(each):
                reads_everything = True
            else:
                required, positional = each.default is each.empty, each.kind is not each.KEYWORD_ONLY
                parameters.append(Parameter(each.name, required, positional))
        return tuple(parameters), takes_more_args, reads_everything

    def _check_limits(self, limits: Iterable[Limit]) -> tuple[Limit, ...]:
        given = list(limits) if isinstance(limits, Iterable) else [limits]
        if not all(isinstance(limit, Limit) for limit in given):
            raise InvalidInput(f"task {self.name!r}: limits must be a list of app.limit(...), not {limits!r}")
        for limit in given:
            if limit.key is None:
                continue
            parameters, _, reads_everything = self._read_signature()
            names = [parameter.name for parameter in parameters]
            if not reads_everything and limit.key not in names:
                raise InvalidInput(
                    f"task {self.name!r}: limit {limit.name!r} has the key {limit.key!r}, which is not one "
                    f"of the task's parameters ({', '.join(names) or 'it has none'})"
                )
        return tuple(dict.fromkeys(given))


def _own_name(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "<lambda>")
    if name == "<lambda>":
        raise InvalidInput(f"{function!r} has no name of its own: give the task one with name=")
    return name


def _check_version(version: str | int) -> str:
    return check_name(str(version) if isinstance(version, int) else version, "a task's version")


def _choose_executor(name: str, function: object, is_async: bool, chosen: Executor | None) -> Executor:
    if chosen is None:
        return "async" if is_async else "thread"
    if chosen not in get_args(Executor):
        raise InvalidInput(f"task {name!r}: executor must be 'async', 'thread' or 'process', not {chosen!r}")
    if chosen == "async" and not is_async:
        raise InvalidInput(f"task {name!r}: executor='async' needs an `async def` function")
    if chosen == "process" and "<" in getattr(function, "__qualname__", "<"):
        raise InvalidInput(
            f"task {name!r} cannot run in a process, which has to import it: "
            "define it with `def` at the top level of a module"
        )
    return chosen
