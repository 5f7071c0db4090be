"""A call's answer as a line of JSON, and back.

msgspec goes straight between text and views, in under half the time that orjson and pydantic take.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Final, Generic, TypeVar

import msgspec

from ...actors.contract.views import RunView, StepView
from ...workflow import errors
from ...workflow.definition.definition import Definition
from ...workflow.errors import CallboardError, Conflict
from ...workflow.formats.parse import from_graph
from ...workflow.json_pieces import load_in_pieces
from ...workflow.values.codec import error_text
from .protocol import Operation

T = TypeVar("T")

NOT_JSON: Final = (msgspec.EncodeError, TypeError, ValueError, RecursionError)
# The hook is for a subclass of str, which a program that embeds the leader may have given it.
_ENCODER: Final = msgspec.json.Encoder(enc_hook=str.__str__)


@dataclass(slots=True)
class CallError:
    kind: str
    """The name of the Python exception."""
    message: str
    reason: str | None = None
    """A conflict's."""


class Answer(msgspec.Struct, Generic[T], gc=False):
    value: T | None = None
    error: CallError | None = None


def answer_line(number: int, key: str, value: object) -> bytes:
    """Without its line end. It may raise one of NOT_JSON."""
    return _ENCODER.encode({"call": number, key: value})


def read_answer(operation: Operation, line: bytes) -> Answer[Any]:
    """Raises ValueError if it cannot be read."""
    return _compiled(operation, _decoder(operation)(line))


def read_large_answer(operation: Operation, line: bytes) -> Answer[Any]:
    """For a thread. It goes a piece and a step at a time, since a native call holds the GIL to its end."""
    sent, steps = load_in_pieces(line), {}
    if operation.reply_type is RunView and "value" in sent:
        steps, sent["value"]["steps"] = sent["value"]["steps"], {}
    answer: Answer[Any] = msgspec.convert(sent, _answer_type(operation))
    if steps and answer.value is not None:
        answer.value.steps = {name: msgspec.convert(steps.pop(name), StepView) for name in list(steps)}
    return _compiled(operation, answer)


def _answer_type(operation: Operation) -> Any:
    generic: Any = Answer
    return generic[operation.reply_type]


@cache
def _decoder(operation: Operation) -> Callable[[bytes], Answer[Any]]:
    return msgspec.json.Decoder(_answer_type(operation)).decode


def _compiled(operation: Operation, answer: Answer[Any]) -> Answer[Any]:
    if operation.types["return"] is Definition and answer.value is not None:
        answer.value = from_graph(answer.value)
    return answer


def sent_error(error: CallboardError) -> CallError:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return CallError(kind.__name__, error_text(str(error)), getattr(error, "reason", None))


def received_error(sent: CallError) -> CallboardError:
    kind: Any = getattr(errors, sent.kind, None)
    if kind is Conflict:
        return Conflict(sent.message, sent.reason or "conflict")
    known = isinstance(kind, type) and issubclass(kind, CallboardError)
    return (kind if known else CallboardError)(sent.message)
