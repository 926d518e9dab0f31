"""Tables as text and as HTML. The first row is the header."""

from __future__ import annotations

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def as_text(rows: Rows) -> str:
    """Return the table with each column padded to its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(rows: Rows, bars: Sequence[float] = ()) -> str:
    """With ``bars``, each row of the body ends in one, of that share of the full length."""

    def cells(tag: str, row: Sequence[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row)

    header = cells("th", rows[0])
    lines = [cells("td", row) for row in rows[1:]]
    if bars:
        header += cells("th", [""])
    for number, share in enumerate(bars):
        style = f"width:{12 * share:.2f}em;height:0.9em;background:steelblue"
        lines[number] += f'<td><div style="{style}"></div></td>'
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
