"""A definition as Mermaid or Graphviz text. A step's name is only ever a label, whatever is in it."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Final

from ..messages import show
from ..options import check_choice
from ..state.states import StepState

if TYPE_CHECKING:
    from .definition import Definition

_FILLS: Final[dict[str, str]] = {
    StepState.PENDING: "#f3f4f6",
    StepState.READY: "#e0f2fe",
    StepState.RUNNING: "#93c5fd",
    StepState.WAITING_APPROVAL: "#fde68a",
    StepState.SLEEPING: "#e0e7ff",
    StepState.COMPLETED: "#86efac",
    StepState.CACHE_HIT: "#99f6e4",
    StepState.FAILED: "#fca5a5",
    StepState.SKIPPED: "#e5e7eb",
    StepState.CANCELLED: "#d6d3d1",
    StepState.COMPENSATING: "#fdba74",
    StepState.COMPENSATED: "#e9d5ff",
    StepState.COMPENSATION_FAILED: "#f87171",
}

_MERMAID_SHAPES: Final = {
    "task": ("[", "]"),
    "fan_in": ("[", "]"),
    "fan_out": ("{{", "}}"),
    "sub_workflow": ("[[", "]]"),
    "gate": ("{", "}"),
    "sleep": ("([", "])"),
}
_DOT_SHAPES: Final = {
    "task": "box",
    "fan_in": "invtrapezium",
    "fan_out": "hexagon",
    "sub_workflow": "box3d",
    "gate": "diamond",
    "sleep": "ellipse",
}

# Mermaid's keywords, and the names that every JavaScript object already has.
_RESERVED: Final = re.compile(
    r"end|graph|flowchart|subgraph|style|linkStyle|class|classDef|click|call|href|default|interpolate"
    r"|accTitle|accDescr|constructor|toString|toLocaleString|valueOf|hasOwnProperty|isPrototypeOf"
    r"|propertyIsEnumerable|root|_self|_blank|_parent|_top|__\w+__|\w*direction"
)

# Besides punctuation: what Markdown reads as emphasis or a list, and a `direction` statement,
# which Mermaid finds even between quotes.
_MERMAID_SPECIAL: Final = re.compile(
    r"[^\w .,/-]|(?<![^\W_])_|_(?![^\W_])|^[ -]|(?<=\d)\.(?= |$)|(?<=direction) |(?<=www)\.| $"
)
_CONTROL: Final = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ufffe\uffff]")


def _mermaid_ids(definition: "Definition") -> list[str]:
    wanted = [re.sub(r"^(?=\d)", "n", re.sub(r"[^A-Za-z0-9]", "_", step.name)) for step in definition.steps]
    taken, used = set(wanted), set()
    ids = []
    for index, node in enumerate(wanted):
        if node in used or _RESERVED.fullmatch(node):
            node = f"{node}_{index}"
            while node in taken:
                node += "x"
            taken.add(node)
        used.add(node)
        ids.append(node)
    return ids


def _states_by_index(definition: "Definition", states: Mapping[str, str]) -> dict[int, str]:
    known = tuple(map(str, _FILLS))
    return {
        definition.step(name).index: check_choice(state, f"the state of {show(name)}", known)
        for name, state in states.items()
    }


def _visible(name: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], name)


def mermaid(definition: "Definition", states: Mapping[str, str]) -> str:
    ids = _mermaid_ids(definition)
    lines = []
    for step in definition.steps:
        opening, closing = _MERMAID_SHAPES[step.kind]
        label = _MERMAID_SPECIAL.sub(lambda match: f"#{ord(match[0])};", _visible(step.name))
        lines.append(f'{ids[step.index]}{opening}"{label}"{closing}')
    for step in definition.steps:
        lines.extend(f"{ids[before]} --> {ids[step.index]}" for before in step.predecessors)
    coloured = sorted(_states_by_index(definition, states).items())
    for state in dict.fromkeys(state for _, state in coloured):
        lines.append(f"classDef {state} fill:{_FILLS[state]},color:#111827")
    lines.extend(f"class {ids[index]} {state}" for index, state in coloured)
    return "graph TD\n" + "".join(f"    {line}\n" for line in lines)


def _dot_text(text: str) -> str:
    escaped = _visible(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    # What cannot be printed, such as a no-break space or an emoji's joiner, would not survive a terminal.
    spelt = (each if each.isprintable() else f"&#{ord(each)};" for each in escaped.replace("\n", "\\n"))
    return f'"{"".join(spelt)}"'


def dot(definition: "Definition", states: Mapping[str, str]) -> str:
    coloured = _states_by_index(definition, states)
    lines = []
    for step in definition.steps:
        attributes = f"label={_dot_text(step.name)}, shape={_DOT_SHAPES[step.kind]}"
        if (state := coloured.get(step.index)) is not None:
            attributes += f', style=filled, fillcolor="{_FILLS[state]}", tooltip="{state}"'
        lines.append(f"n{step.index} [{attributes}];")
    for step in definition.steps:
        lines.extend(f"n{before} -> n{step.index};" for before in step.predecessors)
    return f"digraph {_dot_text(definition.name)} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"
