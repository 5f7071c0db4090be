"""Tables of text, for a terminal or as Markdown."""

from dataclasses import dataclass, field

import rich.table
from rich import box
from rich.console import Console


@dataclass
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def show(preface: list[str], tables: list[Table]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=140)
    for line in preface:
        console.print(f"- {line}", soft_wrap=True)
    for table in tables:
        drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index, heading in enumerate(table.headings):
            drawn.add_column(heading, justify="right" if index else "left")
        for row in table.rows:
            drawn.add_row(*row)
        console.print(f"\n{table.title}", drawn)
        for note in table.notes:
            console.print(f"! {note}", soft_wrap=True)


def markdown(preface: list[str], tables: list[Table]) -> str:
    blocks = [[f"- {line}" for line in preface]]
    for table in tables:
        rule = ["---", *["--:"] * (len(table.headings) - 1)]
        rows = [f"| {' | '.join(cells)} |" for cells in (table.headings, rule, *table.rows)]
        blocks += [[f"### {table.title}"], rows, [f"- {note}" for note in table.notes]]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
