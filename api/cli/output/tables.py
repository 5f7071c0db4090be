"""Tables and lists of facts for people. On a terminal they fit its width; anywhere else nothing is cut."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

from .terminal import STYLES, encodable, show, terminal

_GAP = "  "
_NARROWEST = 10
_NEVER_CUT = ("ID", "Run", "Job", "State", "Replayed as")
"""These columns get copied, or would mislead if shortened."""
_REMARKS = ("Error", "Detail", "Message")
"""As a last column, one of these moves beneath its row when it does not fit beside it."""
_REMARK_LINES = 3
_UNITS = ((86_400, "d"), (3600, "h"), (60, "m"), (1, "s"))


class _Screen:
    def __init__(self) -> None:
        console = self._console = terminal()
        self.width = sys.maxsize if console is None else console.width
        self._coloured = console is not None and console.color_system is not None and not console.no_color

    def paint(self, text: str, style: str | None) -> str:
        if self._console and self._coloured and style:
            return self._console.get_style(style).render(text)
        return text

    def wrap(self, text: str, margin: int, most_lines: int) -> list[str]:
        width = self.width - margin
        if self._console is None or cell_len(text) <= width:
            return [text]
        from rich.text import Text

        width = max(width, _NARROWEST)
        lines = [line.plain for line in Text(text[: (most_lines + 1) * width]).wrap(self._console, width)]
        return [*lines[: most_lines - 1], _cut("".join(lines[most_lines - 1 :]), width)][: len(lines)]

    def write(self, line: str) -> None:
        click.echo(line.rstrip(" "), color=self._coloured)


def _text(value: object, time_text: Callable[[datetime], str]) -> str:
    if isinstance(value, datetime):
        return time_text(value)
    return encodable("" if value is None else f"{value:,}" if type(value) is int else str(value))


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."


def _fit(names: list[str], widths: list[int], numeric: list[bool], room: int) -> list[int]:
    """Narrows the widest columns, and if that is not enough leaves out the last ones."""
    widths = [min(width, room) for width in widths]
    cuttable = [at for at in range(len(widths)) if names[at] not in _NEVER_CUT and not numeric[at]]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > room:
        wide = [at for at in cuttable if at < len(widths) and widths[at] > _NARROWEST]
        if wide:
            widths[max(wide, key=widths.__getitem__)] -= 1
        else:
            widths.pop()
    return widths


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Integers are right-aligned, and empty columns are left out."""
    screen, values = _Screen(), list(rows)
    kept = [at for at in range(len(headings)) if any(row[at] not in (None, "") for row in values)]
    numeric = [any(type(row[at]) is int for row in values) for at in kept]
    names = [headings[at] for at in kept]
    lines = [names, *([_text(row[at], when) for at in kept] for row in values)]
    remarks = [line.pop() for line in lines] if names[-1] in _REMARKS else [""] * len(lines)
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    widths = _fit(names, widths, numeric, screen.width)
    room = screen.width - sum(widths) - len(_GAP) * len(widths)
    if not any(0 < cell_len(remark) <= room for remark in remarks[1:]) or len(remarks[0]) > room:
        remarks[0], room = "", 0
    for line, remark in zip(lines, remarks, strict=True):
        cells = []
        for name, whole, width, right in zip(names, line, widths, numeric, strict=False):
            style = "bold" if line is names else STYLES.get(whole) if name == "State" else None
            text = _cut(whole, width)
            painted, padding = screen.paint(text, style), " " * (width - cell_len(text))
            cells.append(padding + painted if right else painted + padding)
        if not remark or cell_len(remark) <= room:
            screen.write(_GAP.join([*cells, screen.paint(remark, "bold" if line is names else None)]))
        else:
            screen.write(_GAP.join(cells))
            for part in screen.wrap(remark, 4, _REMARK_LINES):
                screen.write("    " + part)


def show_facts(facts: Mapping[str, object]) -> None:
    """Leaves out those that are None or empty."""
    screen = _Screen()
    shown = {name: _text(value, moment) for name, value in facts.items() if value not in (None, "")}
    width = max(map(len, shown)) + len(_GAP)
    for name, text in shown.items():
        label = screen.paint(name.ljust(width), "bold")
        for line in screen.wrap(text, width, 8):
            screen.write(label + screen.paint(line, STYLES.get(text) if name == "State" else None))
            label = " " * width


def show_block(title: str, text: str) -> None:
    """Prints many lines of a user's text behind a margin, so that none looks like our own output."""
    screen = _Screen()
    screen.write("\n" + screen.paint(encodable(title), "bold"))
    for line in text.rstrip("\n").split("\n"):
        show(f"  | {line}")


def value_text(value: Any) -> str | None:
    from ...actors.values.views import as_json

    value = as_json(value)
    return None if value in (None, {}, []) else json.dumps(value, ensure_ascii=False)


def length(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, days = minutes // 60, minutes // 1440
    return (
        f"{days}d {hours % 24}h" if days else f"{hours}h {minutes % 60}m" if hours else f"{minutes}m {rest}s"
    )


def took(start: datetime | None, end: datetime | None) -> str | None:
    return length(max((end - start).total_seconds(), 0)) if start and end else None


def _relative(at: datetime) -> str:
    seconds = (datetime.now(UTC) - at).total_seconds()
    size, unit = next((each for each in _UNITS if abs(seconds) >= 1.5 * each[0]), _UNITS[-1])
    rough = f"{abs(seconds) / size:.0f}{unit}"
    return f"{rough} ago" if seconds >= 0 else f"in {rough}"


def when(at: datetime) -> str:
    """A time in a table. Redirected output is read later, so only a terminal gets "5m ago"."""
    return _relative(at) if sys.stdout.isatty() else f"{at:%Y-%m-%dT%H:%M:%SZ}"


def moment(at: datetime) -> str:
    """A time in a list of facts."""
    return f"{at:%Y-%m-%d %H:%M:%S} UTC" + (f" ({_relative(at)})" if sys.stdout.isatty() else "")
