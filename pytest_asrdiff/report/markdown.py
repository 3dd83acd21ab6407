"""summary.md, sized for a pull-request comment.

User text goes in a code span, because no escape stops GitHub from acting on @name or #1.
"""

import html
import re
from collections.abc import Iterator, Sequence

from pytest_asrdiff.checks.sections import Caption, Summary, Table, Verdict
from pytest_asrdiff.errors import escape_ci_commands
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.report.model import Report
from pytest_asrdiff.report.sections import format_speeds, rank_severity, render_sections

_MAX_BYTES = 60_000  # GitHub's limit is 65,536 characters.
_MAX_ROWS = 10
_TRUNCATION_NOTICE = "*The rest is in index.html.*"
# Text that matches one of these has no markup, and needs no code span.
_PLAIN_HEADING = re.compile(r"[A-Za-z0-9 ,/%()']*")
_PLAIN_CELL = re.compile(
    r"[-+]?\d[\d,.%]*(?:[ /(),]+(?:[-+]?\d[\d,.%x]*|to|of|in|words|s))*\)?"
    r"|[A-Za-z ]*|[a-z]+,? [\d.,/]+|[a-z]+\d?[a-z]*(-[a-z]+)*"
)


def render_markdown(report: Report) -> str:
    """Paragraphs get space in order of severity, so a pass never displaces a failure."""
    paragraphs = [(escape_ci_commands(t), verdict) for t, verdict in _iter_paragraphs(report) if t]
    kept, size = {}, len(_TRUNCATION_NOTICE)
    for index in sorted(range(len(paragraphs)), key=lambda i: rank_severity(paragraphs[i][1])):
        text = paragraphs[index][0]
        size += len(text.encode()) + 2
        if size > _MAX_BYTES:
            kept[len(paragraphs)] = _TRUNCATION_NOTICE
            break
        kept[index] = text
    return "\n\n".join(kept[index] for index in sorted(kept)) + "\n"


def _iter_paragraphs(report: Report) -> Iterator[tuple[str, Verdict | None]]:
    """Yield each with the worst verdict that it shows. The header is ranked with failures."""
    failed = [test for test in report.tests if test.outcome in ("failed", "errored")]
    failed.sort(key=lambda test: test.verdict == "inconclusive")
    rows = [(test.test, test.outcome, test.message.partition("\n")[0]) for test in failed]
    for text in (
        f"## ASR tests. {report.outcome.headline}",
        _format_code(report.outcome.cause, 300),
        _format_fence("Errors", report.errors),
        _format_table(Table("", ("test", "outcome", "why"), rows)),
    ):
        yield text, "fail"
    for section, blocks, worst in render_sections(report):
        for block in blocks:
            match block:
                case Summary(verdict=verdict):
                    title = f"{section.title}: {verdict}" if verdict else section.title
                    yield _format_fence(title, [block.headline, *block.untabulated_lines]), verdict
                case Caption(text):
                    yield text, None
                case Table() if section.name == "wer":
                    yield _format_table(block), None
                case Table(is_detail=is_detail):
                    verdict = None if is_detail else worst
                    yield _format_details(block, is_open=bool(verdict)), verdict
    speeds = [f"{asr}: {speed}" for asr, speed in format_speeds(report).items()]
    yield _format_fence("Speed", speeds), None
    yield _format_fence("Notes", report.notes), None
    yield f"Repeat with {_format_code(report.provenance.command, 2000)}", "fail"


def _format_details(table: Table, *, is_open: bool) -> str:
    title = table.title
    if not _PLAIN_HEADING.fullmatch(title):
        title = f"<code>{html.escape(_truncate_text(title, 160))}</code>"
    tag = "<details open>" if is_open else "<details>"
    return f"{tag}<summary>{title}</summary>\n\n{_format_table(table)}\n\n</details>"


def _format_table(table: Table) -> str:
    if not table.rows:
        return ""
    header = [_format_cell(cell, _PLAIN_HEADING) for cell in table.header]
    body = ([_format_cell(cell, _PLAIN_CELL) for cell in row] for row in table.rows[:_MAX_ROWS])
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    if len(table.rows) > _MAX_ROWS:
        lines.append(f"\nThese are the first {_MAX_ROWS} of {len(table.rows):,}.")
    return "\n".join(lines)


def _format_cell(text: str, plain: re.Pattern[str]) -> str:
    is_plain = len(text) < 60 and plain.fullmatch(text)
    return text if is_plain else _format_code(text, 160).replace("|", r"\|")


def _format_code(text: str, max_length: int) -> str:
    if not text.strip():
        return ""
    text = _truncate_text(text, max_length)
    delimiter = _get_delimiter(text)
    return f"{delimiter} {text} {delimiter}" if "`" in text else f"`{text}`"


def _format_fence(title: str, lines: Sequence[str]) -> str:
    text = "\n".join(_truncate_text(line, 500) for line in lines[:_MAX_ROWS])
    text += "\n..." * (len(lines) > _MAX_ROWS)
    fence = "``" + _get_delimiter(text)
    return text and f"**{title}**\n\n{fence}text\n{text}\n{fence}"


def _truncate_text(text: str, max_length: int) -> str:
    return escape_controls(text if len(text) <= max_length else f"{text[:max_length]}...")


def _get_delimiter(text: str) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    return "`" + max(re.findall("`+", text), key=len, default="")
