"""The project's own functions, classes and plain constants that a function uses, directly or not."""

import builtins
import dataclasses
import dis
import functools
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from importlib.machinery import PathFinder, SourceFileLoader
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, ForwardRef, NamedTuple, get_args

_PLAIN = (NoneType, bool, float, complex, str, bytes, range, Decimal, Fraction, date, time, timedelta)
_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"})
_REBINDS = frozenset({"STORE_GLOBAL", "STORE_DEREF"})
_MUTATORS = frozenset(
    {"append", "appendleft", "add", "extend", "insert", "setdefault", "update", "pop", "clear"}
)
_PARTS: dict[type, tuple[str, ...]] = {
    re.Pattern: ("pattern", "flags"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
}
_DEEPEST = 40
_MISSING: Any = object()


class _Uses(NamedTuple):
    """Of one function's code, with the functions nested in it."""

    paths: list[tuple[str, ...]]
    """Such as ("pricing", "RATE") for `pricing.RATE`."""
    changed: set[tuple[str, ...]]
    imports: list[str]


class Reach:
    """Looks at objects without running their code: a global may be a lazy proxy or a live connection."""

    def __init__(self, layers: list[Any], describe_code: Callable[[CodeType], str]) -> None:
        self.undefined: list[Callable[[], bool]] = []
        """For each name that had no value yet, whether it has one now."""
        self._describe_code = describe_code
        self._home: dict[str, Any] = getattr(layers[-1], "__globals__", {})
        self._seen: dict[int, Any] = {}
        self._waiting: list[Any] = []
        self._found: set[str] = set()
        self._values: list[tuple[str, int, str]] = []
        self._state: set[int] = set()
        for layer in layers:
            if type(layer) is FunctionType:
                self._seen[id(layer)] = layer
                if self._is_own(layer.__globals__):
                    self._follow(layer)
        for layer in layers:
            self._describe(layer)
        while self._waiting:
            each = self._waiting.pop()
            if type(each) is FunctionType:
                defaults = self._describe((each.__defaults__, each.__kwdefaults__))
                self._found.add(f"{each.__name__} {describe_code(each.__code__)} {defaults}")
                self._follow(each)
            else:
                self._follow_class(each)

    def descriptions(self) -> list[str]:
        """The same in every process. What the code itself changes is state, and is left out."""
        constants = {f"{name}={text}" for name, key, text in self._values if key not in self._state}
        return sorted(self._found | constants)

    def _is_own(self, module_names: dict[str, Any]) -> bool:
        return module_names is self._home or self._is_own_file(
            module_names.get("__name__"), module_names.get("__file__")
        )

    def _is_own_file(self, module: str | None, file: str | None) -> bool:
        """In the task's own package, wherever that is installed, or outside Python and its libraries."""
        package = str(module).partition(".")[0]
        if package == str(self._home.get("__name__")).partition(".")[0]:
            return True
        return package != "callboard" and file is not None and not _is_installed(file)

    def _follow(self, function: FunctionType) -> None:
        uses = _uses(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

        def look_up(name: str) -> Any:
            try:
                return (
                    cells[name].cell_contents if name in cells else function.__globals__.get(name, _MISSING)
                )
            except ValueError:
                return _MISSING

        for path in uses.paths:
            value = look_up(path[0])
            if value is _MISSING:
                if not hasattr(builtins, path[0]) and path not in uses.changed:
                    self.undefined.append(
                        functools.partial(lambda name: look_up(name) is not _MISSING, path[0])
                    )
                continue
            value, length = self._attribute(value, path)
            if path[:length] in uses.changed:
                if issubclass(type(value), list | dict | set):
                    self._state.add(id(value))
            elif text := self._describe(value):
                self._values.append((f"{function.__name__} {'.'.join(path[:length])}", id(value), text))
        self._follow_annotations(function, function.__globals__)
        for module in uses.imports:
            self._follow_import(module, function.__globals__.get("__package__"))

    def _attribute(self, value: Any, path: tuple[str, ...]) -> tuple[Any, int]:
        """Goes along the path through the project's modules and objects. Says how much of it was used."""
        for length, name in enumerate(path[1:], 1):
            if type(value) is ModuleType:
                # A package with no `__init__.py` has no file by which to judge it.
                is_own = self._is_own(vars(value)) or vars(value).get("__file__", "") is None
                member = vars(value).get(name, _MISSING) if is_own else _MISSING
            elif self._note_class(type(value)):
                member = inspect.getattr_static(value, name, _MISSING)
                if type(member) is MemberDescriptorType:
                    member = getattr(value, name, _MISSING)
                elif hasattr(type(member), "__get__"):  # A method or a property, which may read any field.
                    member = _MISSING
            else:
                member = _MISSING
            if member is _MISSING:
                return value, length
            value = member
        return value, len(path)

    def _follow_class(self, kind: type) -> None:
        members = dict(vars(kind))
        members |= {name: field.default for name, field in members.get("__pydantic_fields__", {}).items()}
        for name, member in members.items():
            if (type(member) is FunctionType or not name.startswith("__")) and (
                text := self._describe(member)
            ):
                self._values.append((f"{kind.__name__}.{name}", id(member), text))
        for base in kind.__bases__:
            self._note_class(base)
        self._follow_annotations(kind, self._names_of(kind))

    def _follow_annotations(self, owner: Any, module_names: dict[str, Any]) -> None:
        """A parameter's class is reached too, since the function can call its methods."""
        waiting: list[Any] = []
        with suppress(NameError):
            waiting += inspect.get_annotations(owner).values()
        while waiting:
            each = waiting.pop()
            if type(each) is str:
                named = (module_names.get(name) for name in re.findall(r"\w+", each))
                waiting += (value for value in named if issubclass(type(value), type))
            elif type(each) is ForwardRef:
                waiting.append(each.__forward_arg__)
            elif issubclass(type(each), type):
                self._note_class(each)
            else:
                waiting += get_args(each)

    def _follow_import(self, module: str, package: str | None) -> None:
        """Takes in the whole of a module that a function imports as it runs, without importing it."""
        with suppress(ImportError, ValueError, SyntaxError, OSError):
            top, *rest = importlib.util.resolve_name(module, package).split(".")
            spec = importlib.util.find_spec(top)
            for name in rest:
                places = spec and spec.submodule_search_locations
                spec = PathFinder.find_spec(name, list(places)) if places else None
            if spec and isinstance(spec.loader, SourceFileLoader) and self._is_own_file(top, spec.origin):
                self._found.add(self._describe_code(spec.loader.get_code(spec.name)))  # type: ignore[arg-type]

    def _names_of(self, kind: type) -> dict[str, Any]:
        if kind.__module__ == self._home.get("__name__"):
            return self._home
        return getattr(sys.modules.get(kind.__module__), "__dict__", {})

    def _note_class(self, kind: type) -> bool:
        is_own = kind.__module__ != "builtins" and self._is_own(self._names_of(kind))
        if is_own:
            self._note(kind)
        return is_own

    def _note(self, function_or_class: Any) -> None:
        if id(function_or_class) not in self._seen:
            self._seen[id(function_or_class)] = function_or_class
            self._waiting.append(function_or_class)

    def _describe(self, value: Any, within: tuple[int, ...] = ()) -> str:
        """Empty for what is neither plain nor code. Notes the functions and classes that it meets."""
        kind = type(value)
        if kind in _PLAIN:
            return repr(value)
        if kind is int:
            return hex(value)
        if id(value) in within or len(within) > _DEEPEST:
            return ""
        within = (*within, id(value))
        if issubclass(kind, type):
            self._note_class(value)
            return str(value.__name__)
        is_own = self._note_class(kind)
        parts: Iterable[Any]
        if kind is FunctionType and self._is_own(value.__globals__):
            self._note(value)
        if kind is FunctionType:
            return f"{value.__name__}({self._describe(vars(value).get('__wrapped__'), within)})"
        if issubclass(kind, set | frozenset):
            return f"set{sorted(self._describe(each, within) for each in tuple(value))}"
        if issubclass(kind, dict | MappingProxyType):
            parts = tuple(value.items())
        elif issubclass(kind, list | tuple):
            parts = tuple(value)
        elif issubclass(kind, Enum):
            parts = (value.name, value.value)
        elif kind in _PARTS:
            parts = [getattr(value, name) for name in _PARTS[kind]]
        elif is_own and dataclasses.is_dataclass(kind):
            parts = [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
        elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            parts = (wrapped,)
        else:
            return kind.__name__ if is_own else ""
        return f"{kind.__name__}({','.join(self._describe(part, within) for part in parts)})"


@functools.cache
def _is_installed(file: str) -> bool:
    path = os.path.realpath(file)
    in_python = path.startswith(os.path.realpath(sysconfig.get_path("stdlib")) + os.sep)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


@functools.lru_cache(maxsize=8192)
def _uses(code: CodeType) -> _Uses:
    paths: dict[tuple[str, ...], None] = {}
    changed: set[tuple[str, ...]] = set()
    imports: list[str] = []
    for each, local in _with_nested(code, frozenset()):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, names = steps[place - 2].argval, steps[place - 1].argval
                module = "." * level + step.argval
                # In `from shop import pricing`, the name may be that of a module.
                imports += (module, *(module + "." * bool(step.argval) + name for name in names or ()))
            elif step.opname.endswith("DEREF") and step.argval in local:
                continue
            elif step.opname in _REBINDS:
                changed.add((step.argval,))
            elif step.opname in _READS and not step.argval.startswith("__"):
                end = place + 1
                while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    end += 1
                path = tuple(step.argval for step in steps[place:end])
                paths[path] = None
                following = [step.opname for step in steps[end : end + 2]]
                if path[-1] in _MUTATORS:
                    changed.add(path[:-1])
                elif following[1:] in (["STORE_SUBSCR"], ["COPY"]):  # `name[key] = ...`, `name[key] += ...`
                    changed.add(path)
    return _Uses(list(paths), changed, imports)


def _with_nested(code: CodeType, local: frozenset[str]) -> Iterator[tuple[CodeType, frozenset[str]]]:
    """Each piece of code, with the variables that it shares but that live only as long as a call."""
    local = local.union(code.co_cellvars)
    yield code, local
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant, local)
