"""Tables as text and as HTML. The first row is the header."""

from __future__ import annotations

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def as_text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(rows: Rows, bars: Sequence[float] = ()) -> str:
    """With ``bars``, each row of the body ends in one, of that share of the full length."""

    def cells(tag: str, row: Sequence[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row)

    style = "height:0.9em;background:steelblue"
    ends = [f'<td><div style="width:{12 * bar:.2f}em;{style}"></div></td>' for bar in bars]
    body = [
        f"<tr>{cells('td', row)}{''.join(ends[n : n + 1])}</tr>" for n, row in enumerate(rows[1:])
    ]
    header = cells("th", [*rows[0], *[""] * bool(bars)])
    return f"<table><thead><tr>{header}</tr></thead><tbody>{''.join(body)}</tbody></table>"
