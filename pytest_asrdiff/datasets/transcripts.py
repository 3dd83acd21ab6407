"""Reading hypotheses by id from a Kaldi-style text file, an sclite .trn or a table."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pytest_asrdiff.datasets.columns import (
    REFERENCE_NAMES,
    REFERENCE_VARIANTS,
    STANDARD_NAMES,
    find_role_columns,
    find_segment_roles,
    format_choices,
    is_spelling_variant,
)
from pytest_asrdiff.datasets.corpus import clean_text
from pytest_asrdiff.datasets.segments import DefaultIds, filter_time_columns
from pytest_asrdiff.datasets.tables import (
    Header,
    KeyedLine,
    Table,
    find_header,
    get_audio_stem,
    index_by_key,
    is_audio_path,
    is_json,
    iter_nonblank_lines,
    parse_delimited,
    parse_keyed_lines,
    parse_table,
)
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.filesystem import read_text
from pytest_asrdiff.types import ReferenceSource

_HYPOTHESIS_NAMES = {"pred_text", "hypothesis", "hyp", "prediction", "pred", "predicted_text"}
_HYPOTHESIS_LIKE_NAME = re.compile("(^|_)(asr|output|pred|hyp|text|transcript(ion)?|result)s?$")
_KNOWN_COLUMNS = STANDARD_NAMES | _HYPOTHESIS_NAMES
_IMPLICIT_TSV_HEADER = Header(0, line="", delimiter="\t", columns=["id", "text"], known_count=2)
_TRN_LINE = re.compile(r"(.*)\(([^()\s]+)(?: -?[\d.]+)?\)")
_WORD = re.compile(r"\w+")
_COMPARED_ROW_COUNT = 100
_MAX_PERFECT_WORD_COUNT = 1000


@dataclass(frozen=True)
class TranscriptFile:
    path: Path
    texts: dict[str, str]
    """The hypotheses, keyed by `normalize_id`."""
    column: str | None
    """The column that was read, or None if the file has no header."""
    columns: list[str]


def read_transcripts(path: Path) -> TranscriptFile:
    text = read_text(path, str(path))
    if "\x1b" in text:
        raise DataError(f"{path}: contains ANSI escape codes. Save it without colour.")
    table, column, suffix = Table(path.name, path.parent), None, path.suffix.lower()
    lines: Iterable[KeyedLine] = ()
    if suffix == ".trn" or not text.strip():
        lines = _parse_trn(text, table)
    elif _has_header(text, path):
        table = parse_table(text, path, _KNOWN_COLUMNS)
        if table.rows:
            column = _require_one_column(_find_hypothesis_columns(table), "hypothesis", table)
            lines = _iter_table_lines(table, column)
    elif suffix == ".tsv" or _has_tab_after_path(text):
        parse_delimited(text, table, _IMPLICIT_TSV_HEADER)
        lines = _iter_table_lines(table, "text")
    elif all(_TRN_LINE.fullmatch(line) for _, line in iter_nonblank_lines(text)):
        lines = _parse_trn(text, table)
    else:
        lines = parse_keyed_lines(text)
    normalized = (KeyedLine(number, normalize_id(key), value) for number, key, value in lines)
    lines_by_id = index_by_key(normalized, path.name, table.errors)
    table.errors.raise_if_any(str(path))
    if not lines_by_id:
        raise DataError(f"{path}: has no transcripts. Write an id and its text on each line.")
    texts = {key: line.value for key, line in lines_by_id.items()}
    return TranscriptFile(path, texts, column, table.columns)


def normalize_id(utterance_id: str) -> str:
    """Reduce an audio path to its stem, which is the default id in a manifest."""
    return get_audio_stem(utterance_id) if is_audio_path(utterance_id) else utterance_id


def _has_header(text: str, path: Path) -> bool:
    if path.suffix.lower() == ".csv" or is_json(text, path):
        return True
    header = find_header(text, path.name, _KNOWN_COLUMNS)
    return header.known_count > 1 and bool(_find_id_columns(header.columns))


def _has_tab_after_path(text: str) -> bool:
    """A path may contain spaces, so a tab after one is the delimiter."""
    lines = islice(iter_nonblank_lines(text), 10)
    return any("\t" in line and is_audio_path(line.partition("\t")[0]) for _, line in lines)


def _parse_trn(text: str, table: Table) -> Iterator[KeyedLine]:
    for line_number, line in iter_nonblank_lines(text):
        if match := _TRN_LINE.fullmatch(line):
            yield KeyedLine(line_number, match[2], match[1].strip())
        elif not line.startswith(";;"):
            table.errors.add(table.name, line_number, "has no id. End the line with (id).")


def _iter_table_lines(table: Table, text_column: str) -> Iterator[KeyedLine]:
    id_column = _require_one_column(_find_id_columns(table.columns), "id", table)
    is_path = not find_role_columns("id", table.columns)
    roles = {"audio": id_column}
    if is_path:
        roles |= find_segment_roles(filter_time_columns(table, table.columns), table.name)
        roles["channel"] = next(iter(find_role_columns("channel", table.columns)), "")
    default_ids = DefaultIds(table, roles, has_explicit_times=False)
    for row in table.rows:
        try:
            if not row.cells.get(id_column):
                raise DataError(f"has no {id_column}. Add it, or remove the row.")
            if text_column not in row.cells:
                raise DataError(f'has no {text_column}. Write "" for an empty hypothesis.')
            utterance_id = default_ids.get_id(row) if is_path else row.cells[id_column]
        except DataError as error:
            table.add_error(row, str(error))
        else:
            yield KeyedLine(row.number, utterance_id, row.cells[text_column])


def _find_id_columns(columns: list[str]) -> list[str]:
    return find_role_columns("id", columns) or find_role_columns("audio", columns)


def _find_hypothesis_columns(table: Table) -> list[str]:
    """Return every plausible column: selecting the references by mistake would pass any test."""
    if matches := [column for column in table.columns if column in _HYPOTHESIS_NAMES]:
        return matches
    matches = [
        name for name in find_role_columns("text", table.columns) if name not in REFERENCE_NAMES
    ]
    unknown = [column for column in table.columns if column not in _KNOWN_COLUMNS]
    return matches + [name for name in unknown if matches and _is_similar(table, name, matches[0])]


def _is_similar(table: Table, column: str, text_column: str) -> bool:
    """Whether `column` has over half of the words of `text_column`, or a hypothesis-like name."""
    shared_count = total_count = 0
    for row in table.rows[:_COMPARED_ROW_COUNT]:
        words, other_words = (
            set(_WORD.findall(row.cells.get(name, "").lower())) for name in (text_column, column)
        )
        shared_count += len(words & other_words)
        total_count += len(words)
    return 2 * shared_count > total_count or bool(_HYPOTHESIS_LIKE_NAME.search(column))


def _require_one_column(matches: list[str], role: str, table: Table) -> str:
    if len(matches) > 1:
        raise DataError(
            f"{table.name}: more than one column could be the {role}: {format_choices(matches)}. "
            f"Name exactly one of them {role}."
        )
    if not matches:
        raise DataError(
            f"{table.name}: has no {role} column. Its columns are: "
            f"{format_choices(table.columns)}. Name one of them {role} in a header row."
        )
    return matches[0]


def is_reference_copy(transcripts: TranscriptFile, source: ReferenceSource) -> bool:
    """Whether `transcripts` contains the references, which would pass any test.

    An ASR can be perfect, so equal text is accepted where the file marks it as output.
    """
    pairs = [
        (reference, hypothesis)
        for utterance_id, reference in source.texts.items()
        if (hypothesis := transcripts.texts.get(normalize_id(utterance_id))) is not None
    ]
    column, columns = transcripts.column, transcripts.columns
    if column is not None and column != source.column:
        if column in _HYPOTHESIS_NAMES:
            return False
        if column in REFERENCE_VARIANTS and column in source.columns:
            return is_spelling_variant(pairs)
        if source.column in columns:
            return source.column in REFERENCE_VARIANTS and is_spelling_variant(pairs)
    if not pairs or any(
        clean_text(reference) != clean_text(hypothesis) for reference, hypothesis in pairs
    ):
        return False
    has_manifest_columns = len(columns) > 2 or set(source.columns) <= set(columns)
    has_output_elsewhere = not _HYPOTHESIS_NAMES.isdisjoint(source.columns)
    if column is not None and (has_manifest_columns or has_output_elsewhere):
        return True
    # An ASR writes only ids and texts, and may be perfect on a small set.
    if sum(len(reference.split()) for reference, _ in pairs) > _MAX_PERFECT_WORD_COUNT:
        return True
    tokens = read_text(transcripts.path, str(transcripts.path)).split()
    return any(read_text(path, str(path)).split() == tokens for path in source.files)
