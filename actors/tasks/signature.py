"""A handler's parameters, with annotations that are resolved one at a time and only when needed."""

import functools
import inspect
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from ...workflow.errors import InvalidInput
from ...workflow.values.annotations import fields_of, parts_of
from ..worker.context import Context
from .decorators import parameters_of
from .typing_imports import run_imports, typing_imports

_SPELLS_CONTEXT = re.compile(r"""['"]?(Optional\[)?(callboard\.)?Context\]?( \| None)?['"]?""")
_MOST_FIELDS = 500


def layers(function: Any) -> list[Any]:
    """A callable and what lies beneath it, through decorators, partials and instances, outermost first."""
    found: list[Any] = []
    while not any(function is seen for seen in found):
        found.append(function)
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not inspect.isroutine(function) and not inspect.isclass(function):
            function = type(function).__call__
    return found


class Signature:
    def __init__(self, function: Callable[..., Any], local_names: Mapping[str, Any]) -> None:
        """`local_names` are those of the scope in which the task was declared."""
        try:
            self.parameters = tuple(parameters_of(function))
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"{function!r} cannot be a task: its parameters cannot be read") from error
        self._globals: dict[str, Any] = getattr(layers(function)[-1], "__globals__", {})
        # Keeping only what the annotations mention lets the rest of that scope be freed.
        mentioned = re.findall(r"\w+", " ".join(str(each.annotation) for each in self.parameters))
        self._locals = {name: local_names[name] for name in mentioned if name in local_names}

    def annotation(self, parameter: inspect.Parameter) -> Any:
        """Raises whatever evaluating the annotation raises, usually NameError."""
        if parameter.annotation is parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
        return get_type_hints(holder, self._globals, self._locals, include_extras=True)["value"]

    def fields(self, parameter: inspect.Parameter) -> tuple[str, ...]:
        """The dotted paths of the fields in its models and dataclasses. `*` is any key of a dictionary."""
        found: set[str] = set()
        with suppress(Exception):  # An annotation that cannot be resolved is reported where it is used.
            waiting: deque[tuple[str, Any, list[Any]]] = deque([("", self.annotation(parameter), [])])
            while waiting and len(found) < _MOST_FIELDS:
                prefix, each, outer = waiting.popleft()
                if each in outer:
                    continue
                fields, parts = fields_of(each), list(parts_of(each))
                if getattr(each, "__pydantic_root_model__", False):
                    fields, parts = {}, [fields["root"]]
                elif hasattr(get_origin(each), "keys") and not fields:
                    prefix += "*."
                found.update(prefix + key for key in fields)
                below = [(f"{prefix}{key}.", part) for key, part in fields.items()]
                waiting += ((*part, [*outer, each]) for part in below or [(prefix, part) for part in parts])
        return tuple(sorted(found))

    def import_for(self, parameter: inspect.Parameter) -> None:
        """Makes the imports under `if TYPE_CHECKING:` that its annotation needs. Raises what they raise."""
        while (name := self.awaited_import(parameter)) is not None:
            self._locals[name] = run_imports(name, self._typing_imports[name], self._globals)

    def awaited_import(self, parameter: inspect.Parameter) -> str | None:
        try:
            self.annotation(parameter)
        except NameError as error:
            if error.name in self._typing_imports and error.name not in self._locals:
                return error.name
        return None

    @functools.cached_property
    def _typing_imports(self) -> dict[str, list[str]]:
        return typing_imports(self._globals)

    def is_context(self, parameter: inspect.Parameter) -> bool:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return False
        try:
            annotation = self.annotation(parameter)
        except Exception:
            # Linters move an import that only annotations use under `if TYPE_CHECKING`.
            spelling = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
            return _SPELLS_CONTEXT.fullmatch(str(spelling)) is not None
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
        if get_origin(annotation) in (Union, UnionType):
            return get_args(annotation) in ((Context, NoneType), (NoneType, Context))
        return annotation is Context
