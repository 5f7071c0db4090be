"""A task's version, derived from its code and from the project's code and constants that it uses."""

import builtins
import dis
import functools
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, ForwardRef, NamedTuple, TypeAlias, get_args

from .decorators import MISSING, look_up
from .digest import Digest, digest_of_code, sha
from .signature import layers

SharedDigests: TypeAlias = dict[tuple[int, str], Digest]
"""Of the large constants that an app's tasks use, by the constant's id and the task's package."""

_LARGE = 1000
_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"})
_REBINDS = frozenset({"STORE_GLOBAL", "STORE_DEREF"})
_MUTATORS = {"append", "appendleft", "add", "extend", "insert", "setdefault", "update", "pop", "clear"}


class DerivedVersion:
    """Reads bytecode, so it needs no source file, and differs between minor releases of Python."""

    def __init__(self, function: Callable[..., Any], shared: SharedDigests | None = None) -> None:
        self._layers = layers(function)
        self._project = _Project(getattr(self._layers[-1], "__globals__", {}))
        self._shared = {} if shared is None else shared
        # Read now, before a call can change a mutable default.
        own = [
            _with_defaults(each) if type(each) is FunctionType else each
            for each in self._layers
            if not inspect.ismethod(each) and not self._project.owns(type(each))
        ]
        self._own = Digest(own, self._project.owns, reprs=True)
        self._undefined: list[tuple[FunctionType, str]] = []
        self._text = ""

    @property
    def is_final(self) -> bool:
        return bool(self._text) and not self._undefined

    def get(self) -> str:
        """Worked out at first use, and again if a name that the task needs has been defined since.

        A helper may stand further down the module than both the task and a workflow that uses it.
        """
        if not self._text or any(look_up(*name) is not MISSING for name in self._undefined):
            found = _Dependencies(self._layers, self._own, self._project, self._shared)
            self._text, self._undefined = sha(repr([self._own.text, *found.lines()]))[:16], found.undefined
        return self._text


def _with_defaults(function: FunctionType) -> tuple[Any, ...]:
    return function.__code__, function.__defaults__, function.__kwdefaults__


class _Project:
    """The task's own package, wherever it is installed, and any module outside Python and its libraries."""

    def __init__(self, home: dict[str, Any]) -> None:
        self._home = home
        self.package = str(home.get("__name__")).partition(".")[0]

    def owns(self, function_or_class: Any) -> bool:
        return function_or_class.__module__ != "builtins" and self.has(self.globals_of(function_or_class))

    def has(self, module_globals: dict[str, Any]) -> bool:
        return self.has_file(module_globals.get("__name__"), module_globals.get("__file__"))

    def has_file(self, module: str | None, file: str | None) -> bool:
        package = str(module).partition(".")[0]
        return package == self.package or (package != "callboard" and bool(file) and not _is_installed(file))

    def globals_of(self, function_or_class: Any) -> dict[str, Any]:
        if type(function_or_class) is FunctionType:
            return function_or_class.__globals__
        if function_or_class.__module__ == self._home.get("__name__"):
            return self._home
        return getattr(sys.modules.get(function_or_class.__module__), "__dict__", {})


class _Dependencies:
    """The project's functions, classes and constants that a task uses, directly or not."""

    def __init__(self, layers: list[Any], own: Digest, project: _Project, shared: SharedDigests) -> None:
        self.undefined: list[tuple[FunctionType, str]] = []
        """The names that have no value yet, each with the function that uses it."""
        self._project = project
        self._shared = shared
        self._lines: set[tuple[str, int]] = set()
        """Each with the id of the value that it describes."""
        self._state: set[int] = set()
        """The ids of the containers that the code changes."""
        self._seen = {id(each): each for each in layers if type(each) is FunctionType}
        self._waiting = [each for each in self._seen.values() if project.owns(each)]
        for each in own.code.values():
            self._note(each)
        self._add("the task", layers)
        while self._waiting:
            each = self._waiting.pop()
            if type(each) is FunctionType:
                if not any(each is layer for layer in layers):
                    self._add(each.__name__, _with_defaults(each))
                self._follow_function(each)
            else:
                self._follow_class(each)
            self._follow_annotations(each)

    def lines(self) -> list[str]:
        return sorted({line for line, value in self._lines if value not in self._state})

    def _add(self, name: str, value: Any) -> None:
        key = id(value), self._project.package
        digest = self._shared.get(key) or Digest(value, self._project.owns)
        if digest.size > _LARGE:
            self._shared[key] = digest
        for each in digest.code.values():
            self._note(each)
        if digest.text:
            self._lines.add((f"{name}={digest.text}", id(value)))

    def _note(self, function_or_class: Any) -> bool:
        """Queues it to be followed, if it is the project's, and says whether it is."""
        is_own = self._project.owns(function_or_class)
        if is_own and id(function_or_class) not in self._seen:
            self._seen[id(function_or_class)] = function_or_class
            self._waiting.append(function_or_class)
        return is_own

    def _follow_function(self, function: FunctionType) -> None:
        uses = _uses(function.__code__)
        for path in uses.paths:
            if path[0] in uses.rebound:
                continue
            if (value := look_up(function, path[0])) is MISSING:
                if not hasattr(builtins, path[0]):
                    self.undefined.append((function, path[0]))
                continue
            value, length = self._attribute(value, path)
            if path[:length] in uses.changed and issubclass(type(value), list | dict | set | deque):
                self._state.add(id(value))
                self._note(type(value))
            else:
                self._add(f"{function.__name__} {'.'.join(path[:length])}", value)
        for module in uses.imports:
            self._follow_import(module, function.__globals__.get("__package__"))

    def _attribute(self, value: Any, path: tuple[str, ...]) -> tuple[Any, int]:
        """Follows the path through the project's modules and objects, and says how many names it used."""
        for length, name in enumerate(path[1:], 1):
            member = MISSING
            if type(value) is ModuleType:
                # A package with no `__init__.py` has no file by which to judge it.
                if self._project.has(vars(value)) or vars(value).get("__file__", "") is None:
                    member = vars(value).get(name, MISSING)
            elif self._note(type(value)):
                member = inspect.getattr_static(value, name, MISSING)
                if type(member) is MemberDescriptorType:
                    member = getattr(value, name, MISSING)
                elif hasattr(type(member), "__get__"):  # A method or a property, which may read any field.
                    member = MISSING
            if member is MISSING:
                return value, length
            value = member
        return value, len(path)

    def _follow_class(self, kind: type) -> None:
        members = dict(vars(kind))
        members |= {name: field.default for name, field in members.get("__pydantic_fields__", {}).items()}
        for name, member in members.items():
            if type(member) is FunctionType or not name.startswith("__"):
                self._add(f"{kind.__name__}.{name}", member)
        for base in kind.__bases__:
            self._note(base)

    def _follow_annotations(self, owner: Any) -> None:
        """A parameter's class is reached too, since the function can call its methods."""
        waiting: list[Any] = []
        with suppress(NameError):
            waiting += inspect.get_annotations(owner).values()
        for each in waiting:  # The list grows meanwhile.
            if type(each) is str:
                named = (self._project.globals_of(owner).get(name) for name in re.findall(r"\w+", each))
                waiting += (value for value in named if issubclass(type(value), type))
            elif type(each) is ForwardRef:
                waiting.append(each.__forward_arg__)
            elif issubclass(type(each), type):
                self._note(each)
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
            loader = spec and self._project.has_file(top, spec.origin) and spec.loader
            if isinstance(loader, SourceFileLoader):
                self._lines.add((digest_of_code(loader.get_code(loader.name)), 0))


@functools.cache
def _is_installed(file: str) -> bool:
    path = os.path.realpath(file)
    in_python = path.startswith(os.path.realpath(sysconfig.get_path("stdlib")) + os.sep)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


class _Uses(NamedTuple):
    """The outer names in one function's code, and in the functions nested in it."""

    paths: list[tuple[str, ...]]
    """Such as ("pricing", "RATE") for `pricing.RATE`."""
    changed: set[tuple[str, ...]]
    """The paths that the code changes, if they lead to containers."""
    rebound: set[str]
    imports: list[str]


@functools.lru_cache(maxsize=8192)
def _uses(code: CodeType) -> _Uses:
    uses = _Uses([], set(), set(), [])
    for each, local in _with_nested(code, frozenset()):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        # In `name[key] = value` the store starts at the same place in the source as the name does.
        stores = {_start(step) for step in steps if step.opname == "STORE_SUBSCR"} - {None}
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, names = steps[place - 2].argval, steps[place - 1].argval
                module = "." * level + step.argval
                # In `from shop import pricing`, the name may be that of a module.
                within = module + "." * bool(step.argval)
                uses.imports.extend([module, *(within + name for name in names or ())])
            elif step.opname.endswith("DEREF") and step.argval in local:
                continue
            elif step.opname in _REBINDS:
                uses.rebound.add(step.argval)
            elif step.opname in _READS and not step.argval.startswith("__"):
                end = place + 1
                while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    end += 1
                path = tuple(step.argval for step in steps[place:end])
                if path not in uses.paths:
                    uses.paths.append(path)
                if path[-1] in _MUTATORS:
                    uses.changed.add(path[:-1])
                elif _start(step) in stores:
                    uses.changed.add(path)
    return uses


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    at = step.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)


def _with_nested(code: CodeType, local: frozenset[str]) -> Iterator[tuple[CodeType, frozenset[str]]]:
    """Each piece of code, with the local variables that nested functions share, which are no constants."""
    local = local.union(code.co_cellvars)
    yield code, local
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant, local)
