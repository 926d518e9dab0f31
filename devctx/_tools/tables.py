"""Showing paragraphs and tables as text, Markdown and HTML. What they say is never markup."""

from __future__ import annotations

import html
import re
from collections.abc import Callable
from typing import Any

#: Each row maps the columns' titles to its cells. A float is the length of a bar, from 0 to 1.
Table = list[dict[str, Any]]


class Shown:
    """An object that prints, and shows in a notebook, as its `_parts`."""

    def _parts(self) -> list[str | Table]:
        raise NotImplementedError

    def _show(self, paragraph: Callable[[str], str], table: Callable[[Table], str]) -> str:
        parts = filter(None, self._parts())
        return "\n\n".join(paragraph(x) if isinstance(x, str) else table(x) for x in parts)

    def __repr__(self) -> str:
        return self._show(str, as_text)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        body = self._show(lambda text: f"<p>{_in_html(text)}</p>", _as_html)
        # Without these classes, a notebook takes the text between two dollars for a formula.
        return f'<div class="mathjax_ignore tex2jax_ignore">{body}</div>'


def _grid(table: Table, write: Callable[[Any], str]) -> list[list[str]]:
    """Return the header and the rows, less any column that is empty."""
    titles = [title for title in table[0] if any(write(row[title]) for row in table)]
    rows = [titles, *([row[title] for title in titles] for row in table)]
    return [list(map(write, row)) for row in rows]


def _padded(grid: list[list[str]], gap: str) -> list[str]:
    """The last column is not padded, so that one long error widens only its own row."""
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in grid]


def as_text(table: Table) -> str:
    return "\n".join(_padded(_grid(table, _on_one_line), "  "))


def as_markdown(table: Table) -> str:
    grid = _grid(table, in_markdown)
    grid.insert(1, ["---"] * len(grid[0]))
    return "\n".join(f"| {line} |" for line in _padded(grid, " | "))


def _as_html(table: Table) -> str:
    lines, tag = [], "th"
    for row in _grid(table, _in_html):
        lines.append("".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in row))
        tag = "td"
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def _on_one_line(cell: object) -> str:
    return " ".join(cell.split()) if isinstance(cell, str) else ""


def in_markdown(cell: object) -> str:
    text = re.sub(r"[\\`*_\[\]<>&|~]", r"\\\g<0>", _on_one_line(cell))
    # JupyterLab finds formulas after it has read the escapes, but never across elements.
    return text.replace("$", "<span>&#36;</span>")


def _in_html(cell: str | float | None) -> str:
    if isinstance(cell, float):
        return f'<div style="width:{12 * cell:.2f}em;height:0.9em;background:steelblue"></div>'
    return html.escape(cell or "").replace("\n", "<br>")
