"""A task's version, derived from what its function does and not from how or where it is written."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from .code_dependencies import Reach
from .signature import layers

# The compiler adds these to mark lines and to widen arguments, so they follow the layout.
_PADDING = frozenset({"NOP", "EXTENDED_ARG"})
_CLASS_LABELS = frozenset({"__firstlineno__", "__qualname__"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DEEPEST = 40


class DerivedVersion:
    """Reads bytecode, so it needs no source file, and differs between minor releases of Python."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._layers = layers(function)
        # Described now, before a call can change a mutable default.
        self._own = [_describe(layer, ()) for layer in self._layers]
        self._undefined: list[Callable[[], bool]] = []
        self._text = ""

    @property
    def is_final(self) -> bool:
        return bool(self._text) and not self._undefined

    def get(self) -> str:
        """Worked out at first use, and again if a name that the task needs has been defined since.

        A helper may stand further down the module than both the task and a workflow that uses it.
        """
        if not self._text or (self._undefined and any(is_defined() for is_defined in self._undefined)):
            reach = Reach(self._layers, _digest_of_code)
            described = ascii(self._own + reach.descriptions())
            self._text, self._undefined = hashlib.sha256(described.encode()).hexdigest()[:16], reach.undefined
        return self._text


@functools.lru_cache(maxsize=8192)
def _digest_of_code(code: CodeType) -> str:
    """Remembered, because an app's tasks share most of what they reach."""
    return hashlib.sha256(ascii(_describe(code, ())).encode()).hexdigest()


def _describe(value: Any, within: tuple[int, ...]) -> str:
    """Text that is the same in every process: no addresses, paths or hash order."""
    if id(value) in within or len(within) > _DEEPEST:
        return "..."
    within = (*within, id(value))
    parts: Any
    match value:
        case str() | bytes():
            return repr(value)
        case int():
            return f"{type(value).__name__} {int(value):x}"
        case CodeType():
            return "\n".join(_describe_code(value, within))
        case set() | frozenset():
            return f"set{sorted(_describe(each, within) for each in value)}"
        case FunctionType():
            parts = (value.__code__, value.__defaults__, value.__kwdefaults__)
        case functools.partial():
            parts = (value.func, value.args, value.keywords)
        case tuple() | list():
            parts = value
        case dict():
            parts = value.items()
        case _ if hasattr(type(value), "__pydantic_fields_set__"):  # A model, told without loading pydantic.
            parts = tuple(value)
        case _ if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
            return str(getattr(value, "__name__", ""))
        case _ if dataclasses.is_dataclass(value):
            parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        case _ if inspect.getattr_static(type(value), "__repr__") is object.__repr__:
            return type(value).__name__
        case _:
            return _ADDRESS.sub("", repr(value))
    return f"{type(value).__name__}({','.join(_describe(part, within) for part in parts)})"


def _describe_code(code: CodeType, within: tuple[int, ...]) -> Iterator[str]:
    kind = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR)
    yield f"{inspect.getargs(code)} {code.co_posonlyargcount} {code.co_kwonlyargcount} {kind}"
    bytecode = dis.Bytecode(code)
    steps = [each for each in bytecode if each.opname not in _PADDING]
    position = functools.partial(bisect_left, [each.offset for each in steps])
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        if following.opname == "STORE_NAME" and following.argval in _CLASS_LABELS:
            continue
        if step.opcode in _JUMPS:
            yield f"{step.opname} {position(step.argval)}"
        elif step.opcode in dis.hasconst and step.arg is not None:
            yield f"{step.opname} {_describe(code.co_consts[step.arg], within)}"
        else:
            yield f"{step.opname} {step.argrepr or step.arg}"
    for entry in getattr(bytecode, "exception_entries", ()):
        if position(entry.start) != position(entry.end):
            yield f"except {position(entry.start)} {position(entry.end)} {position(entry.target)}"
