"""Reads a workflow's YAML into JSON data, refusing whatever YAML would silently change.

ruamel.yaml parses. The values are made here, from its events, because its own loader turns `012` into
12 and a date into an object, and expands aliases without bound.
"""

import re
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from ..errors import EncodingError, WorkflowError
from ..messages import past_limit, show
from ..size_limits import Limits
from ..values import tags
from ..values.json_checks import number_problem
from .parse import envelope_depth, is_extension

# Under a text key, `name: 1.10` is the text "1.10". Anything under a data key is the user's own JSON.
_TEXT_KEYS: Final = frozenset(
    {"name", "task_name", "depends_on", "queue", "compensate", "gathers", "path", "item_key", "message"}
    | {"signal"}
)
_DATA_KEYS: Final = frozenset({"payload", "args", "context", "metadata", "value"})

_NULLS: Final = frozenset({"", "~", "null", "Null", "NULL"})
_BOOLEANS: Final = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_NUMBER: Final = re.compile(r"-?(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
_NUMBER_OR_TEXT: Final = re.compile(
    r"[-+]?(?:(?:[0-9][0-9_]*+(?:\.[0-9_]*+)?|\.[0-9][0-9_]*+)(?:[eE][-+]?[0-9]++)?"
    r"|0x[0-9a-fA-F_]++|0o[0-7_]++|0b[01_]++|\.(?:inf|Inf|INF|nan|NaN|NAN))"
)
# YAML 1.2 keeps these as text, but the parser folds them as line breaks.
_ODD_BREAKS: Final = re.compile("[\x85\u2028\u2029]")
# Text copied from a web page can have these where YAML needs real spaces.
_NO_BREAK_SPACING: Final = re.compile(r"^[ -]*+\xa0|:\xa0", re.MULTILINE)
_NO_BREAK_ADVICE: Final = "a no-break space; retype it as a space, or quote the text"

_TAG: Final = "tag:yaml.org,2002:"
_HARMLESS_TAGS: Final = {
    events.ScalarEvent: (None, f"{_TAG}str"),
    events.SequenceStartEvent: (None, f"{_TAG}seq"),
    events.MappingStartEvent: (None, f"{_TAG}map"),
}


class _Node(NamedTuple):
    value: Any
    """A scalar's event, or a list or dict of such values. What they mean depends on where they are used."""
    size: int
    """About its bytes as JSON, with aliases expanded."""


@dataclass(slots=True)
class _Open:
    """A mapping or sequence whose end has not been reached."""

    start: Any
    value: Any
    size: int = 2
    key: Any = None
    merged: list[dict[str, Any]] | None = None


def parse_yaml(text: str, limits: Limits) -> object:
    if odd := _ODD_BREAKS.search(text):
        cause = f"write the character {odd[0]!a} as that escape, between double quotes"
        raise WorkflowError(f"line {_line_at(text, odd.start())}: {cause}")
    try:
        return _Loader(limits).load(text)
    except ReaderError as error:
        cause = f"YAML does not allow the character {text[error.position]!a}"
        raise WorkflowError(f"line {_line_at(text, error.position)}: {cause}") from None
    except MarkedYAMLError as error:
        mark, begun = error.problem_mark or error.context_mark, error.context_mark
        cause = str(error.problem)
        if "'\\t'" in cause:
            cause = "found a tab; YAML is indented and separated with spaces"
        elif spaced := _NO_BREAK_SPACING.search("\n".join(text.split("\n")[: mark.line + 1])):
            cause += f"; line {_line_at(text, spaced.start())} has {_NO_BREAK_ADVICE}"
        elif begun is not None and begun.line != mark.line:
            cause += f", {error.context} from line {begun.line + 1}"
        raise WorkflowError(f"line {mark.line + 1}, column {mark.column + 1}: {cause}") from None
    except (AssertionError, ValueError, OverflowError) as error:
        if isinstance(error, WorkflowError):
            raise
        # The parser's way of refusing a version that it does not know, or an escape past Unicode's end.
        raise WorkflowError(f"the file is not valid YAML 1.2: {error}") from None


def _line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _refuse(event: Any, cause: str) -> WorkflowError:
    return WorkflowError(f"line {event.start_mark.line + 1}, column {event.start_mark.column + 1}: {cause}")


class _Loader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._anchors: dict[str, _Node] = {}
        self._open = [_Open(None, [])]
        self._size = 0
        self._deepest = limits.value_depth + envelope_depth(limits)
        self._too_deep = f"nested too deeply: {past_limit('value_depth', limits.value_depth, 'levels')}"
        self._made: dict[tuple[int, bool, bool], object] = {}
        self._may_have_tags = False

    def load(self, text: str) -> object:
        documents = self._open[0].value
        for event in YAML(typ="safe", pure=True).parse(text):
            if isinstance(event, events.DocumentStartEvent):
                if event.version not in (None, (1, 2)):
                    raise _refuse(event, "only YAML 1.2 is read; remove the %YAML line")
            elif isinstance(event, events.CollectionEndEvent):
                self._close()
            elif isinstance(event, events.NodeEvent):
                if len(self._open) == 1 and _is_blank(event):
                    continue  # An empty document, as a closing `---` makes.
                if len(self._open) == 1 and documents:
                    raise _refuse(event, "a second document starts here; a file holds one workflow")
                self._begin(event)
        if not documents:
            raise WorkflowError("the file is empty")
        top = documents[0]
        if isinstance(top, dict):
            top = {key: value for key, value in top.items() if not is_extension(key)}
        try:
            data = self._make(top, False, False)
            return tags.from_public(data) if self._may_have_tags else data
        except EncodingError as error:
            raise WorkflowError(f"the file cannot be read: {error}") from None
        except RecursionError:
            raise WorkflowError(f"with its aliases expanded, the file is {self._too_deep}") from None

    def _make(self, value: Any, is_data: bool, is_text: bool) -> object:
        """An alias is read as if written out in place. Results are reused, so many aliases stay cheap."""
        if isinstance(value, events.ScalarEvent):
            return _scalar(value, is_text)
        use = (id(value), is_data, is_text)
        if use not in self._made:
            if isinstance(value, list):
                self._made[use] = [self._make(item, is_data, is_text) for item in value]
            else:
                self._may_have_tags |= tags.KEY in value
                self._made[use] = {
                    key: self._make(member, is_data or key in _DATA_KEYS, not is_data and key in _TEXT_KEYS)
                    for key, member in value.items()
                }
        return self._made[use]

    def _begin(self, event: Any) -> None:
        if isinstance(event, events.AliasEvent):
            if (node := self._anchors.get(event.anchor)) is None:
                raise _refuse(event, f"*{event.anchor} names no anchor that is complete by here")
            self._count(event, node.size)
            self._place(event, node)
            return
        if event.tag not in _HARMLESS_TAGS[type(event)]:
            raise _refuse(event, f"the tag {show(event.tag.replace(_TAG, '!!'))} has no meaning here")
        if isinstance(event, events.ScalarEvent):
            self._count(event, len(event.value) + 1)
            self._finish(event, _Node(event, len(event.value) + 1))
            return
        if len(self._open) > self._deepest:
            raise _refuse(event, self._too_deep)
        self._anchors.pop(event.anchor, None)
        self._count(event, 2)
        self._open.append(_Open(event, [] if isinstance(event, events.SequenceStartEvent) else {}))

    def _count(self, event: Any, size: int) -> None:
        self._size += size
        if self._size > self._limits.request_bytes:
            limit = past_limit("request_bytes", self._limits.request_bytes, "bytes")
            raise _refuse(event, f"with its aliases expanded, the file is too large: {limit}")

    def _close(self) -> None:
        done = self._open.pop()
        for source in done.merged or ():
            for key, value in source.items():
                done.value.setdefault(key, value)
        self._finish(done.start, _Node(done.value, done.size))

    def _finish(self, event: Any, node: _Node) -> None:
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        self._place(event, node)

    def _place(self, event: Any, node: _Node) -> None:
        parent, value = self._open[-1], node.value
        parent.size += node.size
        is_scalar = isinstance(value, events.ScalarEvent)
        if isinstance(parent.value, list):
            parent.value.append(value)
        elif parent.key is None:
            if not is_scalar or _is_blank(value):
                raise _refuse(event, "a key must be text; quote a value that starts with { or [")
            if _text(value) in parent.value or (_is_merge(value) and parent.merged is not None):
                raise _refuse(event, f"the key {show(value.value)} appears twice in one mapping")
            parent.key = value
        elif _is_merge(parent.key):
            parent.merged, parent.key = value if isinstance(value, list) else [value], None
            if not all(isinstance(source, dict) for source in parent.merged):
                raise _refuse(event, "<< takes a mapping or a list of mappings")
        else:
            # `{a:1}` and `{total: 1,000}` are valid YAML, for keys "a:1" and "000" with no value.
            if is_scalar and parent.start.flow_style and _is_blank(value):
                cause = "has no value; put a space after each colon, and quote text that has a comma"
                raise _refuse(parent.key, f"the key {show(parent.key.value)} {cause}")
            parent.value[_text(parent.key)] = value
            parent.key = None


def _is_plain(event: Any) -> bool:
    return isinstance(event, events.ScalarEvent) and not event.style and event.tag is None


def _is_blank(event: Any) -> bool:
    return _is_plain(event) and not event.value


def _is_merge(event: Any) -> bool:
    return _is_plain(event) and event.value == "<<"


def _text(event: Any) -> str:
    text: str = event.value
    if not event.style and "\xa0" in text and _NO_BREAK_SPACING.search(text):
        raise _refuse(event, f"{show(text)} has {_NO_BREAK_ADVICE}")
    # JSON is YAML, and writes a character such as an emoji as the escapes of two surrogates.
    return (
        text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    )


def _scalar(event: Any, as_text: bool) -> object:
    text = _text(event)
    if not _is_plain(event):
        return text
    if text in _NULLS:
        return None
    if text in _BOOLEANS:
        if as_text:
            raise _refuse(event, f"{text} is a boolean, where text is wanted; quote it")
        return _BOOLEANS[text]
    if as_text:
        return text
    if _NUMBER.fullmatch(text):
        if (problem := number_problem(text)) is not None:
            raise _refuse(event, problem)
        return int(text) if text.lstrip("-").isdigit() else float(text)
    if _NUMBER_OR_TEXT.fullmatch(text):
        raise _refuse(
            event, f"{show(text)} could be a number or text; quote it, or write a plain decimal number"
        )
    return text
