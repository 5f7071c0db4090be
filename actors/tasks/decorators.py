"""The parameters that a decorated function can really be called with.

`inspect.signature` gives those of the innermost function, but a wrapper may supply, add or reorder arguments.
Its own parameters say part of that, and the call in its source says the rest.
"""

import ast
import functools
import inspect
import keyword
import sys
import textwrap
from contextlib import suppress
from inspect import Parameter
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any, Final, NamedTuple

MAY_BE_SUPPLIED: Final = object()
"""Stands as the default of a required parameter if a wrapper might give it a value."""

MISSING: Final[Any] = object()
POSITIONAL: Final = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
STARRED: Final = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

# Functions that call a function with the arguments that follow it, as in `to_thread(function, *args)`.
_RUNNERS = {"to_thread", "run_in_executor", "run_in_threadpool", "run_sync", "run", "submit", "partial"}
# Functions that only read a dictionary that they are given.
_READERS = {"print", "str", "repr", "len", "format", "dumps", "debug", "info", "warning", "error", "log"}


class _Call(NamedTuple):
    """How a wrapper calls what it wraps. The defaults stand for a call that could not be read."""

    leading: tuple[str, ...] = ()
    """The source of each argument before any `*args`."""
    keywords: frozenset[str | None] = frozenset()
    popped: tuple[str, ...] = ()
    """The keys that the wrapper takes out of its `**kwargs`."""
    adds_nothing_else: bool = False
    """It passes only `leading`, `keywords` and what it was given."""


def parameters_of(function: Any) -> list[Parameter]:
    """Raises TypeError or ValueError if they cannot be read."""
    if inspect.ismethod(function):
        return _after(parameters_of(function.__func__), 1)
    if isinstance(function, functools.partial):
        return _with_keywords(_after(parameters_of(function.func), len(function.args)), function.keywords)
    if getattr(function, "__signature__", None) is not None or inspect.isclass(function):
        return _own_parameters(function)
    call = type(function).__call__
    own_call = _after(parameters_of(call), 1) if isinstance(call, FunctionType) else None
    if not hasattr(function, "__wrapped__"):
        return _own_parameters(function) if own_call is None else own_call
    inner = parameters_of(function.__wrapped__)
    if type(function) is FunctionType:
        return _through(_wrapper_parameters(function), _read_call(function), inner)
    # What is left is an instance of a decorator class, or a built-in such as `functools.cache`.
    return inner if own_call is None else _through(own_call, _Call(), inner)


def _own_parameters(function: Any) -> list[Parameter]:
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return list(inspect.signature(function, follow_wrapped=False, **options).parameters.values())


def _wrapper_parameters(wrapper: FunctionType) -> list[Parameter]:
    """`functools.wraps` overwrites a wrapper's annotations, so its own are read from its source."""
    written: dict[str, Any] = {}
    for node in _source_nodes(wrapper.__code__):
        if isinstance(node, ast.arg) and node.annotation and node.arg not in written:
            text = ast.unparse(node.annotation).strip("'")
            # A Context is recognised by its spelling even if it is imported only for type checking.
            written[node.arg] = text if "Context" in text else Parameter.empty
            with suppress(Exception):
                written[node.arg] = eval(text, wrapper.__globals__)
    own = _own_parameters(wrapper)
    return [each.replace(annotation=written.get(each.name, each.annotation)) for each in own]


def _after(parameters: list[Parameter], filled: int) -> list[Parameter]:
    return [each for place, each in enumerate(parameters) if place >= filled or each.kind not in POSITIONAL]


def _with_keywords(parameters: list[Parameter], keywords: dict[str, Any]) -> list[Parameter]:
    """Once a partial has named a parameter, neither it nor a later one can be given by position."""
    left, named = [], False
    for each in parameters:
        if each.name in keywords and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            each, named = each.replace(default=keywords[each.name]), True
        if not (named and each.kind is each.VAR_POSITIONAL):
            left.append(each.replace(kind=each.KEYWORD_ONLY) if named and each.kind in POSITIONAL else each)
    return left


def _through(own: list[Parameter], call: _Call, inner: list[Parameter]) -> list[Parameter]:
    """A wrapper's named parameters, and those of the inner function that its starred ones lead to."""
    by_name = {each.name: each for each in inner if each.kind not in STARRED}
    passed_as = dict(zip(call.leading, (each for each in inner if each.kind in POSITIONAL), strict=False))
    found: dict[str, Parameter] = {}
    for place, each in enumerate(own):
        if each.kind in STARRED:
            continue
        target = by_name.get(each.name) or passed_as.get(each.name)
        if target is not None:
            if target.annotation is not target.empty:
                each = each.replace(annotation=target.annotation)
            if each.name not in by_name and each.kind in POSITIONAL and inner.index(target) == place:
                # As in `def wrapper(first, *args)`: callers know it by the function's name for it.
                each = each.replace(name=target.name, kind=each.POSITIONAL_ONLY)
        found[each.name] = each

    has_args, has_keywords = (any(each.kind is kind for each in own) for kind in STARRED)
    for each in _after(inner, len(call.leading)):
        by_position = has_args and each.kind in (*POSITIONAL, each.VAR_POSITIONAL)
        by_keyword = has_keywords and each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL)
        if each.name in call.keywords or not (by_position or by_keyword):
            continue
        if each.kind not in STARRED:
            if by_position != by_keyword:
                each = each.replace(kind=each.POSITIONAL_ONLY if by_position else each.KEYWORD_ONLY)
            if each.default is each.empty and not call.adds_nothing_else:
                each = each.replace(default=MAY_BE_SUPPLIED)
        found.setdefault(each.name, each)
    for name in call.popped:
        found.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=MAY_BE_SUPPLIED))
    return sorted(found.values(), key=lambda each: max(each.kind, Parameter.POSITIONAL_OR_KEYWORD))


@functools.lru_cache(maxsize=256)
def _source_nodes(code: CodeType) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        return []


def look_up(function: FunctionType, name: str) -> Any:
    """The value of a global or enclosing variable of the function, or MISSING."""
    if name not in function.__code__.co_freevars:
        return function.__globals__.get(name, MISSING)
    with suppress(ValueError):  # The variable has no value yet.
        return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
    return MISSING


def _read_call(wrapper: Any) -> _Call:
    callees = {name for name in wrapper.__code__.co_freevars if look_up(wrapper, name) is wrapper.__wrapped__}
    nodes = _source_nodes(wrapper.__code__)
    _, args, kwargs = inspect.getargs(wrapper.__code__)
    popped, calls = [], set()
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "pop"), [ast.Constant(str(key)), *_]):
                if name == kwargs and key.isidentifier() and not keyword.iskeyword(key):
                    popped.append(key)
            case ast.Call() if (given := _passed_to(callees, node)) is not None:
                spread = [f"*{ast.unparse(each.value)}" for each in node.keywords if each.arg is None]
                calls.add(((*given, *spread), frozenset(each.arg for each in node.keywords)))
    if len(calls) != 1:
        return _Call(popped=tuple(popped))
    passed, keywords = calls.pop()
    leading = tuple(takewhile(lambda source: not source.startswith("*"), passed))
    only_its_own = {f"*{args}", f"*{kwargs}"}.issuperset(passed[len(leading) :])
    adds = any(_may_add_to(args, kwargs, node) for node in nodes)
    return _Call(leading, keywords, tuple(popped), only_its_own and not adds)


def _passed_to(callees: set[str], call: ast.Call) -> list[str] | None:
    """The source of the positional arguments, if this is a call of the wrapped function."""
    sources = [ast.unparse(each) for each in (call.func, *call.args)]
    is_runner = sources[0].rpartition(".")[2] in _RUNNERS
    for place, source in enumerate(sources if is_runner else sources[:1]):
        if source in callees:
            return sources[place + 1 :]
    return None


def _may_add_to(args: str | None, kwargs: str | None, node: ast.AST) -> bool:
    match node:
        case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), _, ast.Store()):
            return name in (args, kwargs)
        case ast.Attribute(ast.Name(name), method):
            return name == kwargs and method not in ("get", "items", "keys", "values", "copy", "pop")
        case ast.Assign(value=ast.Name(name)) | ast.AnnAssign(value=ast.Name(name)):
            return name == kwargs
        case ast.Call() if ast.unparse(node.func).rpartition(".")[2] not in _READERS:
            given = [*node.args, *(each.value for each in node.keywords if each.arg)]
            return any(ast.unparse(each) == kwargs for each in given)
    return False
