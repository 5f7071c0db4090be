"""The headline as SVG: Callboard's rate beside each peer's."""

from xml.sax.saxutils import escape

from .entrants import ENTRANTS
from .results import Results, rows_of
from .targets import HEADLINE

WIDTH, BARS_LEFT, LONGEST_BAR, LINE = 780, 170, 340, 22
NAMES = {"callboard": "Callboard", "dbos": "DBOS", "flexiq": "FlexiQ", "huey": "Huey"}
# It brings its own background, because an image cannot know the colour of the page that shows it.
STYLE = """
svg { font: 14px system-ui, sans-serif } .strong { font-weight: 600 }
.card { fill: #fff; stroke: #d0d7de } text { fill: #1f2328 } .ours { fill: #0969da } .peer { fill: #818b98 }
@media (prefers-color-scheme: dark) {
  .card { fill: #0d1117; stroke: #3d444d } text { fill: #e6edf3 } .ours { fill: #4493f8 }
}
"""
TITLE = "Steps a second, with every one of Callboard's commits flushed to disk"


def _text(x: float, y: int, words: str, strong: bool = False, anchor: str = "start") -> str:
    weight = ' class="strong"' if strong else ""
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}"{weight}>{escape(words)}</text>'


def chart(results: Results) -> str | None:
    entrants = ["callboard", *(name for name, entrant in ENTRANTS.items() if entrant.role == "peer")]
    longest = {
        case: [rows[-1] for name in entrants if (rows := rows_of(results, case, name))] for case in HEADLINE
    }
    groups = {
        case: rows
        for case, rows in longest.items()
        if rows and rows[0]["entrant"] == "callboard" and "ratio" in rows[0]
    }
    if not groups:
        return None
    highest = max(row["steps_per_second"] for rows in groups.values() for row in rows)
    parts, y = [_text(20, 32, TITLE, strong=True)], 66
    for case, (ours, *peers) in groups.items():
        parts.append(_text(20, y, case, strong=True))
        for row in (ours, *sorted(peers, key=lambda peer: -peer["steps_per_second"])):
            rate, kind = row["steps_per_second"], "ours" if row is ours else "peer"
            length = max(1, LONGEST_BAR * rate / highest)
            label = f"{rate:,.0f}" + (
                f" ({row['ratio']:.1f}\N{MULTIPLICATION SIGN} the best peer)" if row is ours else ""
            )
            parts += [
                _text(BARS_LEFT - 10, y, NAMES.get(row["entrant"], row["entrant"]), anchor="end"),
                f'<rect class="{kind}" x="{BARS_LEFT}" y="{y - 13}" width="{length:.1f}" height="16"/>',
                _text(BARS_LEFT + length + 8, y, label, strong=row is ours),
            ]
            y += LINE
        y += 14
    height = y - 14
    size = f'viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
            f"<title>{TITLE}</title><style>{STYLE}</style>",
            f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="8"/>',
            *parts,
            "</svg>\n",
        ]
    )
