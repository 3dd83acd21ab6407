"""Drawing charts as SVG, with labels as text elements and not paths."""

import io
import os
import re
import warnings
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any
from xml.etree import ElementTree

import numpy as np
from markupsafe import Markup
from wcwidth import wcswidth

from pytest_asrdiff.checks.sections import (
    MAX_CHART_ROWS,
    MAX_CHART_SERIES,
    BarChart,
    Chart,
    IntervalChart,
    LineChart,
)
from pytest_asrdiff.formatting import escape_controls

# pytest inherits MPLBACKEND from a notebook, and the import fails if that backend is missing.
_inherited_backend = os.environ.pop("MPLBACKEND", None)
try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path
    from matplotlib.ticker import MaxNLocator
finally:
    if _inherited_backend is not None:
        os.environ["MPLBACKEND"] = _inherited_backend

# page.html maps each colour to the CSS variable of that name, so charts follow the theme.
COLORS = {
    "ink": "#1c2430",
    "muted": "#5a6472",
    "rule": "#d9dee5",
    "card": "#fffffe",
    "fail": "#b42318",
    "one": "#1f62b8",
    "two": "#b85c00",
    "three": "#0b7a63",
    "four": "#8544b3",
}
_INK, _MUTED, _RULE, _CARD, _FAIL, *_SERIES = COLORS.values()
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "asrdiff",
    "text.parse_math": False,
    "font.size": 9.5,
    "text.color": _INK,
    "axes.labelcolor": _MUTED,
    "axes.edgecolor": _RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _RULE,
    "legend.frameon": False,
    "xtick.labelcolor": _MUTED,
    "ytick.labelcolor": _INK,
    "xtick.bottom": False,
    "ytick.left": False,
}
# In inches. The width suits a phone, and the page sets charts side by side.
_WIDTH, _ROW_HEIGHT, _CHARACTER_WIDTH = 4.6, 0.27, 0.066
_MAX_LABEL_WIDTH = 28
_MARKERS, _DASHES, _HATCHES = "osD^v", ("-", "--", "-.", ":"), ("", "////", "....", "xxxx")


def draw_svg(chart: Chart, *, transparent: bool = False) -> str:
    with warnings.catch_warnings(), matplotlib.rc_context():
        warnings.simplefilter("ignore")  # Missing glyphs: the browser draws the text.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        match chart:
            case IntervalChart():
                axes, legend = _draw_intervals(chart)
            case BarChart():
                axes, legend = _draw_bars(chart)
            case LineChart():
                axes, legend = _draw_lines(chart)
        figure = axes.get_figure(root=True)
        assert figure is not None
        if legend:
            handles, columns = axes.get_legend_handles_labels()[0], _count_legend_columns(legend)
            figure.legend(handles, legend, loc="upper left", ncols=columns, borderaxespad=0)
        buffer = io.StringIO()
        metadata = {"Title": _shorten_label(chart.title, 200), "Date": None, "Creator": None}
        figure.savefig(buffer, format="svg", transparent=transparent, metadata=metadata)
    return buffer.getvalue()


def draw_inline_svg(chart: Chart) -> Markup:
    """Drop the style sheet and group ids, which would collide between charts on one page."""
    root = ElementTree.fromstring(draw_svg(chart, transparent=True))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {
            name.rpartition("}")[2]: " ".join(value.split())
            for name, value in element.items()
            if (element.tag, name) != ("g", "id")
        }
        element[:] = [
            child for child in element if not child.tag.endswith(("}style", "}metadata", "}title"))
        ]
    root.attrib |= {"role": "img", "aria-label": escape_controls(chart.title)}
    return Markup(ElementTree.tostring(root, "unicode"))


def _count_legend_columns(legend: Sequence[str]) -> int:
    return max(1, int(_WIDTH / (0.6 + max(map(_measure_inches, legend), default=0))))


def _create_axes(chart: Chart, height: float, labels: Sequence[str], legend: Sequence[str]) -> Axes:
    """Compute the margins directly, because matplotlib's layout engine triples the time."""
    left = (0.15 + max(map(_measure_inches, labels))) / _WIDTH
    total_height = height + 0.6 + 0.22 * -(-len(legend) // _count_legend_columns(legend))
    figure = Figure((_WIDTH, total_height))
    axes = figure.add_axes((left, 0.5 / total_height, 0.96 - left, height / total_height))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(useOffset=False)
    figure.text(0.96, 0.06 / total_height, _shorten_label(chart.axis, 60), ha="right", color=_MUTED)
    return axes


def _draw_intervals(chart: IntervalChart) -> tuple[Axes, list[str]]:
    """Draw a marker and a CI for each point. A failed point has a cross."""
    points, scale = chart.points[: MAX_CHART_ROWS + 1], chart.scale
    labels = [_shorten_label(point.label) for point in points]
    marks = [(scale * p.mark, row) for row, p in enumerate(points) if p.mark is not None]
    legend = [chart.mark_label] * bool(marks) + ["failed"] * any(p.failed for p in points)
    axes = _create_axes(chart, _ROW_HEIGHT * len(points) + 0.1, labels, legend)
    if marks:
        axes.plot(*zip(*marks, strict=True), "|", color=_INK, ms=12, mew=1.5, label="mark")
    for failed, color, marker in ((False, _SERIES[0], "o"), (True, _FAIL, "X")):
        if rows := [row for row, point in enumerate(points) if point.failed == failed]:
            values, lows, highs = (
                scale * np.array([(points[r].value, *points[r].interval) for r in rows]).T
            )
            axes.hlines(rows, lows, highs, color=color, lw=2)
            axes.plot(values, rows, marker, color=color, ms=6 + 2 * failed, label="failed" * failed)
    axes.axvline(0, color=_MUTED, lw=0.8)
    _label_rows(axes, labels)
    return axes, legend


def _draw_bars(chart: BarChart) -> tuple[Axes, list[str]]:
    """Draw grouped bars. Hatching distinguishes the series without colour."""
    labels, series, count = list(map(_shorten_label, chart.labels)), chart.series, len(chart.series)
    legend = list(map(_shorten_label, series)) if count > 1 else []
    axes = _create_axes(
        chart, max(_ROW_HEIGHT, 0.14 * count + 0.08) * len(labels) + 0.1, labels, legend
    )
    for index, values in enumerate(series.values()):
        color, hatch = _SERIES[index % len(_SERIES)], _HATCHES[index % len(_HATCHES)]
        rows = [row + 0.76 * ((index + 0.5) / count - 0.5) for row in range(len(labels))]
        axes.barh(rows, values, 0.7 / count, label="bar", fc=color, ec=_CARD, hatch=hatch, lw=0)
    if all(isinstance(value, int) for values in series.values() for value in values):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlim(left=0)
    _label_rows(axes, labels)
    return axes, legend


def _draw_lines(chart: LineChart) -> tuple[Axes, list[str]]:
    series = dict(islice(chart.series.items(), MAX_CHART_SERIES))
    legend = list(map(_shorten_label, [*series, *chart.levels]))
    axes = _create_axes(chart, 2.0, ["0.000"], legend)
    for points, color, marker in zip(series.values(), cycle(_SERIES), cycle(_MARKERS)):
        xs, ys = zip(*points, strict=True)
        axes.plot(xs, ys, marker=marker, color=color, ms=5, clip_on=False, label="series")
    for index, (level, dashes) in enumerate(zip(chart.levels.values(), cycle(_DASHES))):
        color = (_MUTED, _INK)[index // len(_DASHES) % 2]
        axes.axhline(level, color=color, ls=dashes, lw=1.1, label="level")
    if all(float(x).is_integer() for points in series.values() for x, _ in points):
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_ylim(bottom=0 if chart.from_zero else None)
    axes.grid(axis="y")
    return axes, legend


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def _shorten_label(text: str, max_width: int = _MAX_LABEL_WIDTH) -> str:
    """Elide the middle, because labels often differ only at their ends."""
    text, keep = re.sub("[\ufffe\uffff]", "", escape_controls(text)), max_width // 2
    while _count_columns(text) > max_width:
        text, keep = f"{text[:keep]}…{text[1 - keep :]}", keep - 1
    return text


def _measure_inches(text: str) -> float:
    """Measure in DejaVu Sans, a wide font. The column count covers the CJK that it lacks."""
    with warnings.catch_warnings(action="ignore"):
        font = FontProperties(["DejaVu Sans"], size=_STYLE["font.size"])
        width = text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
    return min(max(float(width) / 72, _CHARACTER_WIDTH * _count_columns(text)), 0.6 * _WIDTH)


def _count_columns(text: str) -> int:
    return max(wcswidth(text), len(text))
