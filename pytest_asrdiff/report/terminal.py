"""The terminal summary, as lines of text."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_asrdiff.checks.sections import Block, Caption, Section, Summary, Table
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.report.model import Report
from pytest_asrdiff.report.sections import format_speeds, render_sections

_MAX_ROWS = 24


class Line(NamedTuple):
    text: str
    """Not escaped yet."""
    bold: bool = False


def render_terminal(report: Report) -> Iterator[Line]:
    for section, blocks, _ in render_sections(report):
        lines: list[Line] = []
        for block in blocks:
            block_lines = list(_render_block(section, block))
            if lines and block_lines and not isinstance(block, Caption):
                lines.append(Line(""))
            lines += block_lines
        if lines:
            yield from (*lines, Line(""))
    if any(score.partial for score in report.scores):
        yield Line("Incomplete: a gate stopped early, so its figures are of a sample.", bold=True)
    elif not report.complete:
        yield Line("Incomplete: something that was asked for was not measured.", bold=True)
    yield from (Line(f"Note: {note}") for note in report.notes)
    yield from (Line(f"Speed of {asr}: {text}") for asr, text in format_speeds(report).items())
    work = report.work
    yield Line(
        f"Work: {work.synthesized:,} utterances synthesized, {work.transcribed:,} transcribed, "
        f"{work.cache_hits:,} cache hits."
    )
    yield Line(report.outcome.sentence, bold=True)


def _render_block(section: Section, block: Block) -> Iterator[Line]:
    match block:
        case Summary(headline, lines, verdict):
            prefix = f"{section.title}: {verdict.upper()}. " if verdict else ""
            yield Line(prefix + headline, bold=True)
            yield from (Line(f"  {line}") for line in lines)
        case Caption(text, is_detail=False):
            yield Line(text)
        case Table(_, header, rows, is_detail=False):
            # Escaping changes a cell's width.
            cells = [list(map(escape_controls, row)) for row in (header, *rows[:_MAX_ROWS])]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            for index, row in enumerate(cells):
                text = "  ".join(map(str.ljust, row, widths, strict=True))
                yield Line(text.rstrip(), bold=index == 0)
            if len(rows) > _MAX_ROWS:
                yield Line(f"These are the first {_MAX_ROWS} of {len(rows):,}. See report.json.")
