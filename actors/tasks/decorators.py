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
"""In place of the default of a required parameter, if a wrapper might give it a value."""

POSITIONAL: Final = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
STARRED: Final = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Call(NamedTuple):
    """How a wrapper calls what it wraps. The defaults stand for a call that could not be read."""

    leading: tuple[str, ...] = ()
    """The source of each argument before any `*args`."""
    keywords: frozenset[str | None] = frozenset()
    popped: tuple[str, ...] = ()
    """The keys that the wrapper takes out of its `**kwargs`."""
    adds_nothing_else: bool = False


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
        return _through(_own_parameters(function), _read_call(function), inner)
    # What is left is an instance of a decorator class, or a built-in such as `functools.cache`.
    return inner if own_call is None else _through(own_call, _Call(), inner)


def _own_parameters(function: Any) -> list[Parameter]:
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return list(inspect.signature(function, follow_wrapped=False, **options).parameters.values())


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


def _read_call(wrapper: Any) -> _Call:
    names = set()
    for name, cell in zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            if cell.cell_contents is wrapper.__wrapped__:
                names.add(name)
    return _find_call(wrapper.__code__, frozenset(names))


@functools.lru_cache(maxsize=256)
def _find_call(code: CodeType, callees: frozenset[str]) -> _Call:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        return _Call()
    _, args, kwargs = inspect.getargs(code)
    every_call = [node for node in nodes if isinstance(node, ast.Call)]
    popped = tuple(
        key.value
        for node in every_call
        for key in node.args[:1]
        if ast.unparse(node.func) == f"{kwargs}.pop"
        and isinstance(key, ast.Constant)
        and isinstance(key.value, str)
        and key.value.isidentifier()
        and not keyword.iskeyword(key.value)
    )
    calls = [node for node in every_call if ast.unparse(node.func) in callees]
    if len({ast.dump(node) for node in calls}) != 1:
        return _Call(popped=popped)
    given = [ast.unparse(each) for each in calls[0].args]
    leading = tuple(takewhile(lambda source: not source.startswith("*"), given))
    spread = [source.removeprefix("*") for source in given[len(leading) :]]
    spread += [ast.unparse(each.value) for each in calls[0].keywords if each.arg is None]
    # Any other mention of `args` or `kwargs` might be a change to them.
    mentions = sum(isinstance(node, ast.Name) and node.id in (args, kwargs) for node in nodes)
    untouched = {args, kwargs}.issuperset(spread) and mentions == len(spread) * len(calls)
    return _Call(leading, frozenset(each.arg for each in calls[0].keywords), popped, untouched)
