"""The CSV tables. Text is always quoted, and never parsed as a spreadsheet formula."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import asdict, astuple

from pytest_asrdiff.config.redaction import Redactor
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.metrics.scoring import Counts
from pytest_asrdiff.registry import ROW_TYPES
from pytest_asrdiff.report.index import ResultIndex, TextCounts
from pytest_asrdiff.report.model import Report

type _Rows = Iterator[Sequence[Any]]

_FORMULA = re.compile(r"\n\s*[-=+@＝＋－＠]")
_CHUNK_ROWS = 2_000


def render_csv_files(report: Report, index: ResultIndex, redact: Redactor) -> dict[str, bytes]:
    """Return the contents by file name, omitting empty tables."""
    tables = {
        "per-utterance.csv": _iter_utterance_rows(index),
        "per-text.csv": _iter_text_rows(index),
        "per-asr.csv": _tabulate_records(_iter_asr_records(report)),
        "per-group.csv": _tabulate_records(_iter_group_records(report)),
    }
    return {name: table for name, rows in tables.items() if (table := _encode_csv(rows, redact))}


def _encode_csv(rows: _Rows, redact: Redactor) -> bytes:
    header, parts = [next(rows)], []
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        columns = [_sanitize_column(column, redact) for column in zip(*header, *chunk, strict=True)]
        buffer = io.StringIO()
        csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(zip(*columns, strict=True))
        parts.append(buffer.getvalue().encode())
        header = []
    return b"".join(parts)


def _sanitize_column(column: Sequence[Any], redact: Redactor) -> Sequence[Any]:
    """Redact and escape. Most columns need neither, which one scan of the joined text shows."""
    texts = [cell for cell in set(column) if isinstance(cell, str)]
    joined = "\n".join(["", *texts])
    has_secret = redact.contains_secret(joined)
    if not (has_secret or _FORMULA.search(joined)) and "".join(texts).isprintable():
        return column
    sanitized = {text: escape_controls(redact(text) if has_secret else text) for text in texts}
    sanitized |= {
        text: f"'{escaped}" for text, escaped in sanitized.items() if _FORMULA.match(f"\n{escaped}")
    }
    return [sanitized.get(cell, cell) for cell in column]


def _iter_utterance_rows(index: ResultIndex) -> _Rows:
    columns = "asr", "set", "id", "clip", "speaker", "voice", "text", "heard", "errors"
    yield columns + Counts.__struct_fields__
    for asr, dataset, entries in index:
        name = str(dataset)
        for entry in entries:
            score, counts = entry.score, entry.score.counts
            keys = asr, name, entry.id, entry.source_location, entry.speaker, entry.voice
            yield *keys, score.reference, score.hypothesis, counts.errors, *astuple(counts)


def _iter_text_rows(index: ResultIndex) -> _Rows:
    yield "set", "text", *TextCounts.__struct_fields__
    for key, counts in index.text_counts.items():
        yield key + astuple(counts)


def _iter_asr_records(report: Report) -> Iterator[dict[str, Any]]:
    cases = {(row.asr, row.set): asdict(row) for row in report.cases}
    for score in report.scores:
        record = asdict(score) | cases[score.asr, score.set]
        del record["dataset"]
        yield record


def _iter_group_records(report: Report) -> Iterator[dict[str, Any]]:
    for row_type in sorted(ROW_TYPES, key=lambda row_type: row_type.key):
        for row in getattr(report, row_type.key):
            yield from row_type.to_group_records(row)


def _tabulate_records(records: Iterable[dict[str, Any]]) -> _Rows:
    """Yield the header, then the rows. An interval becomes two columns."""
    rows = []
    for record in records:
        row: dict[str, Any] = {}
        for key, value in record.items():
            if key.endswith("interval"):
                row[f"{key}_low"], row[f"{key}_high"] = value or (None, None)
            else:
                row[key] = value
        rows.append(row)
    header = list(dict.fromkeys(key for row in rows for key in row))
    yield header
    yield from ([row.get(key) for key in header] for row in rows)
