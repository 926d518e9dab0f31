"""Drawing timings with matplotlib."""

from __future__ import annotations

from numbers import Real
from typing import Any

from .._base.loading import loading

#: A case's value, and the three quartiles of its times.
Point = tuple[Any, float, float, float]


def draw(lines: dict[str, list[Point]], name: str, ax: Any) -> Any:
    """Draw each labelled line with its band, and return the axes."""
    with loading:
        from matplotlib import pyplot

    ax = ax or pyplot.subplots(layout="constrained")[1]
    values = [point[0] for points in lines.values() for point in points]
    are_numbers = all(isinstance(value, Real) for value in values)
    drawn: list[Any] = []
    for label, points in lines.items():
        xs, low, middle, high = zip(*(sorted(points) if are_numbers else points), strict=True)
        places = xs if are_numbers else list(map(_as_text, xs))
        style = ["o-", "s--", "^:"][len(drawn) // 10 % 3]  # The colours repeat after ten.
        drawn += ax.plot(places, middle, style, label=_as_text(label))
        ax.fill_between(places, low, high, color=drawn[-1].get_color(), alpha=0.2, linewidth=0)
    if are_numbers and min(values) > 0:
        ax.set_xscale("log")
    ax.set(xlabel=_as_text(name), ylabel="seconds for one call", yscale="log")
    ax.grid(alpha=0.3)
    ax.legend(handles=drawn)  # By itself, it would leave out a label that starts with "_".
    return ax


def _as_text(value: object) -> str:
    """matplotlib would take the text between two dollars for a formula."""
    return str(value).replace("$", r"\$")
