"""What a check contributes to the report: rows, and the blocks that show them.

Renderers depend only on these blocks, and escape the user text in them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.formatting import format_points

type Verdict = Literal["pass", "fail", "inconclusive"]
type AsrRank = Callable[[str | None], Any]
"""The sort key of an ASR's label."""

MAX_CHART_ROWS = 20
MAX_CHART_SERIES = 8


class Rows(list[Any]):
    """Rows of any types. Rates in them are fractions."""

    def select[RowT](self, row_type: type[RowT]) -> list[RowT]:
        return [row for row in self if type(row) is row_type]


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    """The most important first, because renderers truncate."""
    is_detail: bool = False
    """Whether the terminal omits it."""


class Caption(NamedTuple):
    text: str
    """A constant, with no user text: Markdown does not escape it."""
    is_detail: bool = False


class Summary(NamedTuple):
    """One result, as a headline and a list."""

    headline: str
    lines: Sequence[str] = ()
    verdict: Verdict | None = None
    table_lines: Sequence[str] = ()
    """Those of `lines` that a detail table repeats, for the terminal, which omits the table."""

    @property
    def untabulated_lines(self) -> list[str]:
        return [line for line in self.lines if line not in self.table_lines]


class Point(NamedTuple):
    label: str
    value: float
    interval: tuple[float, float]
    failed: bool = False
    mark: float | None = None
    """The value that it is compared with, such as a margin."""


class IntervalChart(NamedTuple):
    title: str
    axis: str
    points: Sequence[Point]
    mark_label: str = ""
    scale: float = 100


class BarChart(NamedTuple):
    title: str
    axis: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[float]]
    file_name: str | None = None
    """If set, the chart is also written to this SVG file."""


class LineChart(NamedTuple):
    title: str
    axis: str
    series: Mapping[str, Sequence[tuple[float, float]]]
    levels: Mapping[str, float] = {}
    from_zero: bool = False


type Chart = IntervalChart | BarChart | LineChart
type Block = Table | Caption | Summary | Chart


@dataclass(frozen=True)
class RowType:
    key: str
    """The key of its list in report.json."""
    struct: type[msgspec.Struct]
    """Frozen, since equal rows from several tests are listed once."""
    sort_key: Callable[[Any, AsrRank], Any] = lambda row, rank: rank(getattr(row, "asr", None))
    junit_name: Callable[[Any], Sequence[str | None]] | None = None
    """Returns the name prefix of a row's JUnit properties, in parts."""
    to_group_records: Callable[[Any], Iterable[dict[str, Any]]] = lambda row: ()
    """A row's records in per-group.csv."""


@dataclass(frozen=True)
class Section:
    name: str
    """Its anchor in index.html."""
    title: str
    render: Callable[[Rows], Iterable[Block]]
    """Takes the whole run's rows, worst `verdict` first. A section with no blocks is omitted."""
    row_types: Sequence[RowType] = ()
    order: int = 50
    export: Callable[[Rows, Settings], Mapping[str, bytes]] = lambda rows, settings: {}
    """Returns extra files for the report directory, by relative path."""


def format_change(delta: float, interval: tuple[float, float]) -> str:
    return f"{format_points(delta)} ({' to '.join(map(format_points, interval))})"
