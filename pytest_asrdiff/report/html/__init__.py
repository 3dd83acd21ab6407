"""index.html: one file that needs no network, and can be read without its script."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple

import jinja2
from markupsafe import Markup
from wcwidth import wcswidth

from pytest_asrdiff.checks.findings import format_confusion, format_status
from pytest_asrdiff.checks.sections import BarChart, Block, Caption, Summary, Table
from pytest_asrdiff.formatting import escape_controls, format_count
from pytest_asrdiff.metrics.alignment import Alignment, Cell, build_diff_columns
from pytest_asrdiff.report.builder import find_measured_tests
from pytest_asrdiff.report.examples import MAX_AUDIO_SECONDS, MAX_EXAMPLES
from pytest_asrdiff.report.html.charts import COLORS, draw_inline_svg, draw_svg
from pytest_asrdiff.report.model import Example, ExampleTranscript, Report
from pytest_asrdiff.report.sections import format_speeds, render_sections

# Long utterances with many ASRs reach this before they reach `MAX_EXAMPLES`.
_MAX_DIFF_SIZE = 1_500_000
_MAX_DIFF_COLUMNS = 80
_MAX_WORD_LENGTH = 40
_TEST_ORDER = ("failed", "errored", "xfailed", "skipped", "passed")
# Unlike a space, it is never dropped at the end of a line, so all lines wrap alike.
_PADDING = "\u00a0"


class DiffLine(NamedTuple):
    transcript: ExampleTranscript | None
    """None for the reference."""
    cells: list[tuple[str, str, str]]
    """The operation, words and trailing padding of each run."""


def render_html(report: Report) -> dict[str, str]:
    """Return the page, and the charts that have a file of their own, by name."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        finalize=_escape_user_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_count"] = format_count
    script, sections = _read_asset("page.js"), list(render_sections(report))
    shortfalls = {check.test for check in report.checks if check.verdict != "pass"}
    page = environment.get_template("page.html").render(
        report=report,
        sections=sections,
        lay_out_blocks=_lay_out_blocks,
        draw_svg=draw_inline_svg,
        colors=COLORS,
        examples=_build_diffs(report.clips),
        findings_by_example=_group_rows(report.findings, "clip"),
        relations_by_text=_group_rows(report.relations, "follow_up"),
        checks_by_test=_group_rows(report.checks, "test"),
        tests=sorted(
            report.tests, key=lambda t: (_TEST_ORDER.index(t.outcome), t.test not in shortfalls)
        ),
        measured_tests=find_measured_tests(report.tests, report.checks),
        speeds=format_speeds(report),
        format_confusion=format_confusion,
        format_status=format_status,
        max_examples=MAX_EXAMPLES,
        max_audio_seconds=MAX_AUDIO_SECONDS,
        style=_read_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    charts = (block for _, blocks, _ in sections for block in blocks if isinstance(block, BarChart))
    return {c.file_name: draw_svg(c) for c in charts if c.file_name} | {"index.html": page}


def _lay_out_blocks(blocks: Sequence[Block]) -> list[tuple[str, list[Block]]]:
    """Group consecutive charts, and consecutive narrow tables, into grids.

    A single chart is paired with the table that follows it.
    """
    layout: list[tuple[str, list[Block]]] = []
    for kind, run in groupby(blocks, _classify_block):
        group = list(run)
        if kind == "table" and layout and layout[-1][0] == "charts" and len(layout[-1][1]) == 1:
            layout[-1] = "pair", [*layout[-1][1], group.pop(0)]
        layout.append((kind, group))
    return layout


def _classify_block(block: Block) -> str:
    if isinstance(block, Table):
        return "narrow" if block.is_detail and len(block.header) <= 3 else "table"
    return type(block).__name__.lower() if isinstance(block, Caption | Summary) else "charts"


def _build_diffs(examples: Iterable[Example]) -> list[tuple[Example, list[DiffLine]]]:
    """An example whose audio was copied is always shown."""
    diffs, size = [], 0
    for example in examples:
        if size < _MAX_DIFF_SIZE or example.audio:
            lines = _build_diff(example)
            size += sum(200 + sum(20 + len(words) for _, words, _ in line.cells) for line in lines)
            diffs.append((example, lines))
    return diffs


def _build_diff(example: Example) -> list[DiffLine]:
    columns = build_diff_columns(
        [
            Alignment(t.normalized_text.split(), t.normalized_heard.split())
            for t in example.transcripts
        ]
    )
    if len(columns) > _MAX_DIFF_COLUMNS:
        columns[_MAX_DIFF_COLUMNS:] = [[Cell("gap", "[…]")] * len(columns[0])]
    padded = list(map(_pad_column, columns))
    lines = []
    for row, transcript in enumerate((None, *example.transcripts)):
        lines.append(DiffLine(transcript, []))
        # A run of one operation is one element, which keeps the page small.
        for op, run in groupby((column[row] for column in padded), lambda cell: cell[0]):
            *rest, (_, last_word, padding) = run
            words = "".join(f"{word}{space} " for _, word, space in rest) + last_word
            lines[-1].cells.append((op, words, padding))
    return lines


def _pad_column(column: Sequence[Cell]) -> list[tuple[str, str, str]]:
    words = [word[:_MAX_WORD_LENGTH] + "…" * (len(word) > _MAX_WORD_LENGTH) for _, word in column]
    words = [escape_controls(word).replace(" ", _PADDING) for word in words]
    widths = [len(word) if word.isascii() else max(wcswidth(word), 0) for word in words]
    return [
        (cell.op, word, _PADDING * (max(widths) - width))
        for cell, word, width in zip(column, words, widths, strict=True)
    ]


def _group_rows[RowT](rows: Iterable[RowT], field: str) -> dict[str, list[RowT]]:
    groups: dict[str, list[RowT]] = {}
    for row in rows:
        groups.setdefault(getattr(row, field), []).append(row)
    return groups


def _escape_user_text(value: object) -> object:
    is_user_text = isinstance(value, str) and not isinstance(value, Markup)
    return escape_controls(str(value)) if is_user_text else value


def _read_asset(name: str) -> Markup:
    return Markup(files(__name__).joinpath("templates", name).read_text("utf-8"))
