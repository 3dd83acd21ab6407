"""Parsing CSV, TSV, JSON and Kaldi-style files into rows of text."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from pytest_asrdiff.audio.files import AUDIO_SUFFIXES, EncodedAudio
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.filesystem import read_text
from pytest_asrdiff.formatting import escape_controls, format_count, quote_text
from pytest_asrdiff.types import normalize_column_name

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_MAX_LISTED_ERRORS = 20
_ZERO_WIDTH = re.compile("[\ufeff\u200b]")

_DELIMITERS = "\t,;|"
_EXCEL_DELIMITER_HINT = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)
_MAX_HEADER_CANDIDATES = 30
_MAX_HEADER_LENGTH = 50_000
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')
_QUOTING_HINT = 'Quote the whole cell, and escape a quote inside it as "".'

_JSON_ROW_SEPARATOR = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_HINT = "Write one JSON object per line."
_MAX_JSON_ERRORS = 100
# Numbers keep their spelling, pairs expose duplicate keys, and pandas writes null as NaN.
_JSON_DECODER = json.JSONDecoder(
    parse_float=str,
    parse_int=str,
    parse_constant={"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}.get,
    object_pairs_hook=tuple,
)


class Row(msgspec.Struct, gc=False):
    number: int
    """The line number, from 1. It is 0 for a row that represents a whole file."""
    cells: dict[str, str]
    file: str | None = None
    """The row's file, if the table combines several."""
    audio: EncodedAudio | None = None
    """Audio that is embedded in the table."""
    audio_key: str | None = None
    """Equal for two rows exactly when they embed the same bytes."""
    nested: dict[str, object] | None = None
    """The JSON lists and objects in known columns, which have no entry in `cells`."""


class ErrorCollector:
    """Collects row errors, so that one run reports all of them."""

    def __init__(self) -> None:
        self._errors: list[tuple[str, int, str]] = []

    def add(self, file: str, line_number: int | None, reason: str) -> None:
        self._errors.append((file, line_number or 0, reason))

    def raise_if_any(self, source_name: str) -> None:
        if not self._errors:
            return
        self._errors.sort(key=lambda error: error[:2])
        lines = [f"{source_name} has {format_count(len(self._errors), 'problem')}:"]
        for file, line_number, reason in self._errors[:_MAX_LISTED_ERRORS]:
            lines.append(f"{_format_location(file, line_number)}: {reason}")
        if len(self._errors) > _MAX_LISTED_ERRORS:
            lines.append(f"and {len(self._errors) - _MAX_LISTED_ERRORS:,} more")
        raise DataError("\n  ".join(map(escape_controls, lines)))


@dataclass
class Table:
    """The output of every reader, whatever the format."""

    name: str
    base_directory: Path
    """The base of relative audio paths."""
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    roles: dict[str, str] = field(default_factory=dict)
    """The column of each role that the format defines."""
    reference_files: list[Path] = field(default_factory=list)
    """The files that contain the references, in a layout that has no header."""
    has_audio_feature: bool = False
    """Whether the audio is a typed column of a data set, and not a path in a manifest."""
    first_channel_number: int | None = None
    """Whether the format counts channels from 0 or 1, if it has a convention."""
    is_partial: bool = False
    """Whether `rows` is only the start of a stream."""
    errors: ErrorCollector = field(default_factory=ErrorCollector)

    def format_location(self, row: Row) -> str:
        return _format_location(row.file or self.name, row.number)

    def add_error(self, row: Row, reason: str) -> None:
        self.errors.add(row.file or self.name, row.number, reason)


class Header(NamedTuple):
    """A line of a delimited file, parsed as its header."""

    line_number: int
    line: str
    delimiter: str
    columns: list[str]
    known_count: int

    @property
    def named_count(self) -> int:
        return sum(map(bool, self.columns))


class KeyedLine(NamedTuple):
    """A line of a Kaldi-style file: an id, and the rest of the line."""

    line_number: int
    key: str
    value: str


def read_table(path: Path, known_columns: Collection[str]) -> Table:
    """`known_columns` distinguishes the header from a title above it."""
    return parse_table(read_text(path, str(path)), path, known_columns)


def parse_table(text: str, path: Path, known_columns: Collection[str]) -> Table:
    table = Table(path.name, path.parent)
    if is_json(text, path):
        _parse_json(text, table, known_columns)
    else:
        parse_delimited(text, table, find_header(text, table.name, known_columns))
    return table


def is_json(text: str, path: Path) -> bool:
    return "json" in path.suffix.lower() or text[:1000].lstrip().startswith('{"')


def is_audio_path(text: str) -> bool:
    return text.lower().endswith(AUDIO_SUFFIXES)


def get_audio_stem(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_audio_path(name) else name


def normalize_header_cell(name: str) -> str:
    return normalize_column_name(_ZERO_WIDTH.sub("", name))


def check_unique_columns(columns: Iterable[str], location: str) -> None:
    seen = set()
    for column in filter(None, columns):
        if column in seen:
            raise DataError(f"{location}: two columns are named {quote_text(column)}. Rename one.")
        seen.add(column)


def _format_location(file: str, line_number: int) -> str:
    return f"{file} row {line_number}" if line_number else file


def _iter_lines(text: str) -> Iterator[str]:
    """Split at `\\n` only, without a second copy of `text` in memory."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def find_header(text: str, file_name: str, known_columns: Collection[str]) -> Header:
    candidates = list(islice(_iter_header_candidates(text, known_columns), _MAX_HEADER_CANDIDATES))
    if not candidates:
        raise DataError(f"{file_name}: the file is empty. Write a header and at least one row.")
    header = next((line for line in candidates if line.known_count > 1), None)
    # A known name alone on its line is a one-column header, even if the rows contain commas.
    header = header or max(
        candidates, key=lambda line: line.named_count > 1 or line.known_count > 0
    )
    for title in candidates[: candidates.index(header)]:
        if title.named_count > 1 and (
            title.named_count >= max(3, header.named_count)
            or any(map(is_audio_path, title.columns))
        ):
            raise DataError(
                f"{file_name} row {title.line_number}: {quote_text(title.line)} looks like data, "
                f"but the header is below it, in row {header.line_number}. Move it to the top."
            )
    return header


def _iter_header_candidates(text: str, known_columns: Collection[str]) -> Iterator[Header]:
    """Parse each non-blank line with the delimiter that gives the most known columns."""

    def parse_header(line_number: int, line: str, delimiter: str) -> Header:
        reader = csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)
        columns = [normalize_header_cell(cell) for cell in next(reader)]
        known_count = len({column for column in columns if column in known_columns})
        return Header(line_number, line, delimiter, columns, known_count)

    delimiters = _DELIMITERS
    for line_number, line in enumerate(_iter_lines(text), start=1):
        if hint := _EXCEL_DELIMITER_HINT.fullmatch(line):
            delimiters = hint[1]
        elif line.strip(f'{_DELIMITERS} "\n'):
            headers = (parse_header(line_number, line, delimiter) for delimiter in delimiters)
            yield max(headers, key=lambda header: (header.known_count, len(header.columns)))


def parse_delimited(text: str, table: Table, header: Header) -> None:
    """Add the rows below `header` to `table`."""
    columns = header.columns
    check_unique_columns(columns, _format_location(table.name, header.line_number))
    table.columns = [column for column in columns if column]
    width = max((index + 1 for index, column in enumerate(columns) if column), default=0)

    def report_cell_count(row: Row, cell_count: int) -> None:
        hint = f"Quote a cell that contains {header.delimiter!r}, and name every column."
        if cell_count < width:
            hint = "Write a cell for every column, even an empty one."
        expected = format_count(width, "column")
        table.add_error(row, f"has {format_count(cell_count, 'cell')} for {expected}. {hint}")

    padded_rows: list[tuple[Row, int]] = []
    # The transcript of a long recording exceeds the csv module's limit, which is global.
    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        for line_number, cells in _iter_records(text, header, table):
            if not any(cells) or _is_repeated_header(cells, columns):
                continue
            row = Row(line_number, dict(zip(columns, cells, strict=False)))
            row.cells.pop("", None)
            if len(cells) < width or any(cells[width:]):
                report_cell_count(row, len(cells))
            elif len(cells) > len(columns):
                padded_rows.append((row, len(cells)))
            else:
                table.rows.append(row)
    finally:
        csv.field_size_limit(previous_limit)
    # A trailing delimiter on every row is harmless. On only some, it indicates shifted cells.
    if not table.rows and len({cell_count for _, cell_count in padded_rows}) == 1:
        table.rows = [row for row, _ in padded_rows]
    else:
        for row, cell_count in padded_rows:
            report_cell_count(row, cell_count)


def _iter_records(text: str, header: Header, table: Table) -> Iterator[tuple[int, list[str]]]:
    record_lines: list[str] = []

    def track_lines() -> Iterator[str]:
        for line in islice(_iter_lines(text), header.line_number, None):
            record_lines.append(line)
            yield line

    reader = csv.reader(
        track_lines(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if _has_literal_quotes(text, header) else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    while True:
        line_number = header.line_number + reader.line_num + 1
        record_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            reason = "a quote is not closed, or text follows the closing quote"
        else:
            if len(record_lines) == 1 or not _spans_several_rows(record_lines, header):
                yield line_number, [cell.strip() for cell in cells]
                continue
            reason = f"an unclosed quote extends to row {line_number + len(record_lines) - 1}"
        table.errors.add(table.name, line_number, f"{reason}. {_QUOTING_HINT}")


def _has_literal_quotes(text: str, header: Header) -> bool:
    """A TSV's quotes delimit cells only if all of them are where a CSV writer would put them."""
    if header.delimiter != "\t" or '"' in header.line or len(header.columns) == 1:
        return False
    quote_count, has_escapes = 0, False
    for match in _QUOTED_TSV_CELL.finditer(text):
        if "\n" in match[0]:
            start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
            if _spans_several_rows(text[start : end if end > 0 else None].split("\n"), header):
                return True
        quote_count += match[0].count('"')
        has_escapes = has_escapes or '""' in match[0] or "\t" in match[0] or "\n" in match[0]
    # Common Voice has whole sentences in literal quotes, though its older releases escaped them.
    return quote_count != text.count('"') or ("client_id" in header.columns and not has_escapes)


def _spans_several_rows(lines: list[str], header: Header) -> bool:
    """Whether the lines of one quoted record have enough delimiters to be separate rows."""
    # A delimiter before a space is punctuation, unless the file pads its delimiters.
    padded = f"{header.delimiter} "
    is_padded = header.delimiter == "\t" or padded in header.line + lines[0].split('"')[0]

    def is_row(line: str) -> bool:
        delimiter_count = line.count(header.delimiter) - (0 if is_padded else line.count(padded))
        return delimiter_count >= header.named_count - 1

    return is_row(lines[0]) and any(map(is_row, lines[1:]))


def _is_repeated_header(cells: list[str], columns: list[str]) -> bool:
    """Concatenated files repeat the header, possibly after a byte-order mark."""
    return (
        len(cells[0]) - len(columns[0]) in (0, 1)
        and normalize_header_cell(cells[0]) == columns[0]
        and [normalize_header_cell(cell) for cell in cells] == columns
    )


def _parse_json(text: str, table: Table, known_columns: Collection[str]) -> None:
    """Add the objects of JSON Lines, or of one JSON array, to `table`."""
    columns: dict[str, None] = {}
    for line_number, pairs in _iter_json_objects(text, table):
        try:
            keys = _normalize_json_keys(tuple(name for name, _ in pairs))
        except DataError as error:
            table.errors.add(table.name, line_number, str(error))
            continue
        columns.update(keys)
        cells, nested = {}, {}
        for key, (_, value) in zip(keys, pairs, strict=True):
            if (cell := _format_json_cell(value)) is not None:
                cells[key] = cell
            elif value is not None and key in known_columns:
                nested[key] = value
        table.rows.append(Row(line_number, cells, nested=nested or None))
    table.columns = list(columns)


@lru_cache(maxsize=64)
def _normalize_json_keys(names: tuple[str, ...]) -> dict[str, None]:
    keys = [normalize_header_cell(name) or "_" for name in names]
    check_unique_columns(keys, "in this object")
    return dict.fromkeys(keys)


def _format_json_cell(value: object) -> str | None:
    if isinstance(value, str):
        return (value if value.isascii() else _SURROGATE.sub("\ufffd", value)).strip()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):  # `datasets` writes audio as {"path": ...}
        return _format_json_cell(dict(value).get("path"))
    return None


def _iter_json_objects(
    text: str, table: Table
) -> Iterator[tuple[int, tuple[tuple[str, object], ...]]]:
    def skip_separator(position: int) -> int:
        separator = _JSON_ROW_SEPARATOR.match(text, position)
        assert separator
        return separator.end()

    position, end = skip_separator(0), len(text)
    is_array = text.startswith("[", position)
    if is_array:
        position, end = skip_separator(position + 1), len(text.rstrip()) - 1
        if text[end] != "]":
            raise DataError(f"{table.name}: the JSON array is not closed. {_JSON_HINT}")
    is_single_line = is_array and text.find("\n", position, end - 1) < 0
    line_number, row_start, row_count, error_count = 1, 0, 0, 0
    while position < end:
        line_number, row_start = line_number + text.count("\n", row_start, position), position
        row_count += 1
        row_number = row_count if is_single_line else line_number
        try:
            value, position = _JSON_DECODER.raw_decode(text, position)
            reason = None if isinstance(value, tuple) else "is not a JSON object"
        except (json.JSONDecodeError, RecursionError) as error:
            reason = f"is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})"
            error_count += 1
        if reason:
            table.errors.add(table.name, row_number, f"{reason}. {_JSON_HINT}")
            position = text.find("\n", position) + 1 or end
        else:
            yield row_number, value
        # Each JSONDecodeError counts the preceding lines, which is quadratic in a non-JSON file.
        if error_count == _MAX_JSON_ERRORS:
            table.errors.raise_if_any(f"The start of {table.name}")
        position = skip_separator(position)


def read_keyed_file(path: Path, errors: ErrorCollector) -> dict[str, KeyedLine]:
    return index_by_key(parse_keyed_lines(read_text(path, str(path))), path.name, errors)


def iter_nonblank_lines(text: str) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(text.split("\n"), start=1):
        if stripped := line.strip().strip("\ufeff\x1a").strip():
            yield line_number, stripped


def parse_keyed_lines(text: str) -> Iterator[KeyedLine]:
    for line_number, line in iter_nonblank_lines(text):
        key, *value = line.split(maxsplit=1)
        yield KeyedLine(line_number, key, "".join(value))


def index_by_key(
    lines: Iterable[KeyedLine], file_name: str, errors: ErrorCollector
) -> dict[str, KeyedLine]:
    """A key that repeats with another value is added to `errors`."""
    lines_by_key: dict[str, KeyedLine] = {}
    for line in lines:
        first = lines_by_key.setdefault(line.key, line)
        if first.value != line.value:
            reason = (
                f"{quote_text(line.key)} is {quote_text(line.value, 40)} here, but "
                f"{quote_text(first.value, 40)} in row {first.line_number}. Keep one of them."
            )
            errors.add(file_name, line.line_number, reason)
    return lines_by_key
