"""Interpreting a table as a manifest: a role for each column, and an utterance for each row."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pytest_asrdiff.audio.files import DurationCache, EncodedAudio, FileAudio
from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.datasets.columns import (
    LANGUAGE_NAMES,
    ROLES,
    SEGMENT_ROLES,
    STANDARD_NAMES,
    find_role_columns,
    find_segment_roles,
    format_choices,
    format_column_option,
    is_missing,
    is_missing_speaker,
    is_reference_column,
    require_unambiguous,
)
from pytest_asrdiff.datasets.languages import parse_language
from pytest_asrdiff.datasets.segments import (
    ChannelSelector,
    DefaultIds,
    check_presegmented,
    detect_presegmented,
    filter_time_columns,
    parse_row_channels,
    parse_segment_times,
)
from pytest_asrdiff.datasets.tables import Row, Table
from pytest_asrdiff.errors import DataError, SettingError, suggest_name
from pytest_asrdiff.formatting import escape_controls, quote_text
from pytest_asrdiff.types import ReferenceSource, Utterance, normalize_column_name

_IGNORE_MARKER = "ignore_time_segment_in_scoring"
_BLANK_CHARACTERS = " \t\n\xa0\ufeff\u200b\x1a"
_EXCLUDE_HINT = "exclude the row with --asr-blank=unlabelled (blank='unlabelled')"


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The options of `load_recordings`, and what the session adds to them."""

    base_directory: Path = field(default_factory=Path.cwd)
    """The base of a relative source path."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column of each role. An empty name disables the role."""
    blank: Literal["no-speech", "unlabelled"] | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    streaming: bool = False
    limit: int | None = None
    seed: int = 0
    needs_audio: bool | None = True
    """Whether every row must have decodable audio. None: only if there is an audio column."""
    hypothesis_columns: frozenset[str] = frozenset()
    duration_cache: DurationCache | None = None
    get_spool_directory: Callable[[], Path] | None = None
    """Returns a directory for embedded audio, which must exist until the run ends."""

    def __post_init__(self) -> None:
        # The flags are validated when they are parsed, so these values come from Python.
        if self.blank not in (None, "no-speech", "unlabelled"):
            raise SettingError(f"blank={self.blank!r}: expected 'no-speech' or 'unlabelled'.")
        if self.limit is not None and self.limit < 1:
            raise SettingError(f"limit={self.limit}: expected at least 1.")

    @property
    def known_columns(self) -> frozenset[str]:
        names = [*self.columns.values(), *self.hypothesis_columns]
        return STANDARD_NAMES | {normalize_column_name(name) for name in names if name}

    def check_supported(self, *supported: str, source: str) -> None:
        """Reject the data set options that `source` would ignore."""
        for name in ("config", "split", "revision", "streaming"):
            if (value := getattr(self, name)) and name not in supported:
                option = format_dataset_option(name, value)
                raise SettingError(f"{option}: this doesn't apply to {source}. Remove it.")


def format_dataset_option(name: str, value: str | bool) -> str:
    """Format both the flag and the `load_recordings` argument."""
    flag_value = "true" if value is True else value
    return escape_controls(f"--asr-data-{name}={flag_value} ({name}={value!r})")


def assign_roles(table: Table, options: DataOptions) -> dict[str, str]:
    """Return the column of each role that has one."""
    hypothesis_columns = {
        _require_column(name, f"column:{name}", table) for name in options.hypothesis_columns
    }
    explicit_roles = {}
    for role, name in options.columns.items():
        option = format_column_option(role, name)
        if role not in ROLES:
            raise SettingError(
                f"{option}: no such role.{suggest_name(role, ROLES)} Roles: "
                f"{format_choices(ROLES)}."
            )
        explicit_roles[role] = name and _require_column(name, option, table)
    unassigned = [column for column in table.columns if column not in explicit_roles.values()]
    roles = table.roles | explicit_roles
    for role in ROLES:
        if role not in roles and role not in SEGMENT_ROLES:
            roles[role] = _detect_column(role, table, unassigned, hypothesis_columns)
    if roles["audio"] and roles.get("offset") != "":
        roles |= _detect_time_columns(roles, table, unassigned, hypothesis_columns)
    if not roles["text"]:
        raise DataError(
            f"{table.name}: has no reference column. Its columns are: "
            f"{format_choices(table.columns)}. Select one with "
            f"{format_column_option('text', 'NAME')}, or add a header row."
        )
    if options.needs_audio and not roles["audio"]:
        raise DataError(
            f"{table.name}: has no audio column, and an ASR needs audio. Its columns are: "
            f"{format_choices(table.columns)}. Select one with "
            f"{format_column_option('audio', 'NAME')}, or score a column of hypotheses with the "
            "ASR column:NAME."
        )
    for column in sorted(hypothesis_columns):
        if column == roles["text"] or (
            "text" not in explicit_roles and is_reference_column(column, roles["text"], table)
        ):
            raise SettingError(
                f"column:{escape_controls(column)}: these are the references, which would be "
                "scored against themselves. Select the hypothesis column, or select the reference "
                f"column with {format_column_option('text', 'NAME')}."
            )
    return {role: column for role, column in roles.items() if column}


def _require_column(name: str, option: str, table: Table) -> str:
    column = normalize_column_name(name)
    if column not in table.columns:
        raise DataError(
            f"{escape_controls(option)}: {table.name} has no such column."
            f"{suggest_name(column, table.columns)} Its columns are: "
            f"{format_choices(table.columns)}."
        )
    return column


def _detect_column(role: str, table: Table, columns: list[str], hypotheses: set[str]) -> str:
    matches = find_role_columns(role, [column for column in columns if column not in hypotheses])
    matches = matches or find_role_columns(role, columns)
    if role == "channel":
        # A channel_id may be that of a video site.
        matches = [
            column
            for column in matches
            if column == "channel" or any(parse_row_channels(row, column) for row in table.rows)
        ]
    if role == "language":
        matches = [name for name in matches if name in LANGUAGE_NAMES or _has_words(table, name)]
        if len(matches) > 1:
            matches = _merge_language_columns(table, matches)
    return require_unambiguous(role, matches, table.name)


def _detect_time_columns(
    roles: dict[str, str], table: Table, columns: list[str], hypotheses: set[str]
) -> dict[str, str]:
    """Return the time columns that complete those already in `roles`."""
    columns = filter_time_columns(table, columns)
    if roles.get("duration") or roles.get("end"):
        if "offset" in roles:
            return {}
        return {"offset": _detect_column("offset", table, columns, hypotheses)}
    if "offset" in roles:
        columns = [
            "offset",
            *(column for column in columns if not find_role_columns("offset", [column])),
        ]
    try:
        detected = find_segment_roles(columns, table.name)
    except DataError:
        if table.has_audio_feature:
            return {}  # an audio feature is presegmented unless its times show otherwise
        raise
    return {role: column for role, column in detected.items() if role not in roles}


def _has_words(table: Table, column: str) -> bool:
    """False for numeric ids, but true for a misspelled language, so that its row is reported."""
    cells = (row.cells.get(column, "") for row in table.rows)
    return any(cell[:2].isalpha() and not is_missing(cell) for cell in cells)


def _merge_language_columns(table: Table, columns: list[str]) -> list[str]:
    """Return one of `columns` if they agree on every row, as `German` and `de-AT` do."""
    combinations = {tuple(row.cells.get(column, "") for column in columns) for row in table.rows}
    with suppress(DataError):
        codes = [[parse_language(cell) or "" for cell in cells] for cells in combinations]
        if all(len(set(map(get_primary_language, row_codes))) == 1 for row_codes in codes):
            lengths = [sum(map(len, column_codes)) for column_codes in zip(*codes, strict=True)]
            return [columns[lengths.index(max(lengths))]]  # the most specific
    return columns


class AudioResolver:
    """Resolves a row to its audio: the file, the segment and the channel."""

    def __init__(self, table: Table, roles: dict[str, str], options: DataOptions) -> None:
        self._roles = roles
        self._needs_audio = bool(options.needs_audio)
        self._directory = os.path.realpath(table.base_directory)
        # Common Voice's paths are relative to the `clips` directory beside the manifest.
        self._has_clips_directory = (table.base_directory / "clips").is_dir()
        self._files: dict[str, FileAudio] = {}
        self.channels = ChannelSelector(table, roles.get("channel", ""), self._get_file)

        has_times = any(role in roles for role in SEGMENT_ROLES)
        has_explicit_times = roles.get("offset") == "offset" or any(
            options.columns.get(role) or table.roles.get(role) for role in SEGMENT_ROLES
        )
        presegmented = None
        if has_times and not has_explicit_times:
            presegmented = detect_presegmented(table, roles, self._get_file)
        self._selects_segments = has_times and not presegmented
        self._presegmented = None if table.has_audio_feature else presegmented
        if presegmented and table.has_audio_feature:
            roles = {role: column for role, column in roles.items() if role not in SEGMENT_ROLES}
        self.ids = DefaultIds(table, roles, has_explicit_times=has_explicit_times)

    def get_segment(self, row: Row) -> EncodedAudio | None:
        """Return the row's segment with all channels. No audio is read."""
        audio = self._get_file(row)
        if audio is None and self._needs_audio:
            raise DataError("has no audio path. Add one, or remove the row.")
        if audio is None or not self._selects_segments:
            return audio
        try:
            return audio.select_segment(*parse_segment_times(row, self._roles))
        except DataError:
            if self._needs_audio or self.ids.has_times:
                raise
            return audio  # neither an ASR nor the row's id depends on its times

    def check_audio(self, row: Row, audio: EncodedAudio, cache: DurationCache | None) -> None:
        audio.check_decodable(cache)
        if self._presegmented:
            check_presegmented(row, self._roles, audio, self._presegmented.time_rate)

    def _get_file(self, row: Row) -> EncodedAudio | None:
        cell = row.cells.get(self._roles.get("audio", ""))
        if not cell or row.audio_key is not None:
            return row.audio
        if cell not in self._files:
            self._files[cell] = FileAudio(self._resolve_path(cell))
        return self._files[cell]

    def _resolve_path(self, cell: str) -> str:
        if self._needs_audio and "://" in cell:
            raise DataError(f"{quote_text(cell)} is a URL. Download it, and write the file's path.")
        relative_path = cell.replace("\\", "/")
        path = os.path.join(self._directory, relative_path)
        if self._has_clips_directory and "/" not in relative_path and not os.path.exists(path):
            return os.path.join(self._directory, "clips", relative_path)
        if self._needs_audio and not path.isascii() and not os.path.exists(path):
            # macOS stores file names in NFD, whereas editors write NFC.
            spellings = (unicodedata.normalize(form, relative_path) for form in ("NFC", "NFD"))
            paths = (os.path.join(self._directory, spelling) for spelling in spellings)
            return next(filter(os.path.exists, paths), path)
        return path


class UtteranceBuilder:
    """Converts rows to utterances. Each other row is reported to the table or counted."""

    def __init__(
        self, table: Table, roles: dict[str, str], resolver: AudioResolver, options: DataOptions
    ) -> None:
        self._table = table
        self._resolver = resolver
        self._blank = options.blank
        self._hypothesis_columns = sorted(map(normalize_column_name, options.hypothesis_columns))
        self._text_column, self._id_column, self._speaker_column, self._language_column = (
            roles.get(role, "") for role in ("text", "id", "speaker", "language")
        )
        self._channel_column = roles.get("channel")
        self._reference_source = ReferenceSource(
            column=self._text_column, columns=table.columns, files=table.reference_files
        )
        self._first_rows_by_audio: dict[Hashable, Row] = {}
        self._first_rows_by_id: dict[Hashable, Row] = {}
        self._locations: set[str] = set()
        self.excluded_counts: Counter[str] = Counter()

    def build_utterances(self) -> tuple[list[Row], list[Utterance]]:
        """Return the included rows and their utterances."""
        rows, utterances = [], []
        for row in self._table.rows:
            try:
                if utterance := self._build_utterance(row):
                    rows.append(row)
                    utterances.append(utterance)
                    self._reference_source.texts[utterance.id] = utterance.text
            except DataError as error:
                self._table.add_error(row, str(error))
        return rows, utterances

    def _build_utterance(self, row: Row) -> Utterance | None:
        cells = row.cells
        reference = self._get_reference(row)
        if reference is None:
            return None
        audio = self._resolver.get_segment(row)
        utterance_id = cells.get(self._id_column) or self._resolver.ids.get_id(row, audio)
        if self._is_duplicate(row, utterance_id, audio):
            self.excluded_counts["repeating an earlier row"] += 1
            return None
        for column in self._hypothesis_columns:
            if column not in cells:
                self._table.add_error(row, f'has no {column}. Write "" for an empty hypothesis.')
        speaker = cells.get(self._speaker_column, "")
        return Utterance(
            id=utterance_id or str(row.number),
            has_id=bool(utterance_id),
            text=reference,
            audio=audio,
            dataset="recordings",
            source_location=self._build_unique_location(row, utterance_id),
            speaker=None if is_missing_speaker(speaker) else speaker,
            language=parse_language(cells.get(self._language_column, "")),
            metadata=cells,
            reference_source=self._reference_source,
        )

    def _get_reference(self, row: Row) -> str | None:
        """Return None for an excluded row."""
        text = row.cells.get(self._text_column, "").strip(_BLANK_CHARACTERS)
        if len(text) == len(_IGNORE_MARKER) and text.lower() == _IGNORE_MARKER:
            self.excluded_counts[f"marked {_IGNORE_MARKER}"] += 1
            return None
        if text:
            return text
        if self._blank == "unlabelled":
            self.excluded_counts["unlabelled"] += 1
            return None
        # These rows are kept, so that errors in their audio are reported in the same run.
        if self._text_column not in row.cells:
            self._table.add_error(row, f"has no reference. Add one, or {_EXCLUDE_HINT}.")
        elif self._blank is None:
            self._table.add_error(
                row,
                "the reference is blank. Use --asr-blank=no-speech (blank='no-speech') if there "
                f"is no speech, or {_EXCLUDE_HINT}.",
            )
        return text

    def _is_duplicate(self, row: Row, utterance_id: str, audio: EncodedAudio | None) -> bool:
        """Raise DataError if `row` conflicts with a previous row that has the same audio."""
        first_rows = self._first_rows_by_id
        audio_key: Hashable = row.audio_key
        if audio is not None:
            audio_key = (row.audio_key or audio.encoded.name, audio.start, audio.end)
        if audio_key is None:
            # Without audio, a duplicate has an id and equals a previous row in every cell.
            first = first_rows.setdefault(utterance_id, row) if utterance_id else row
            if first is not row and first.cells != row.cells:
                first = first_rows.setdefault((utterance_id, frozenset(row.cells.items())), row)
            return first is not row
        if self._channel_column and (channels := parse_row_channels(row, self._channel_column)):
            audio_key = (audio_key, channels)
        first = self._first_rows_by_audio.setdefault(audio_key, row)
        self._check_cells_equal(row, first, [self._text_column])
        first = first_rows.setdefault((audio_key, utterance_id), row)
        if first is not row:
            self._check_cells_equal(row, first, [*self._hypothesis_columns, self._speaker_column])
        return first is not row

    def _check_cells_equal(self, row: Row, first: Row, columns: list[str]) -> None:
        for column in columns:
            actual, expected = row.cells.get(column, ""), first.cells.get(column, "")
            if actual != expected:
                raise DataError(
                    f"has the same audio as {self._table.format_location(first)}, but its {column} "
                    f"is {quote_text(actual, 40)} and not {quote_text(expected, 40)}. Keep one of "
                    "them, or give them different segments (offset, duration) or channels (A, B)."
                )

    def _build_unique_location(self, row: Row, utterance_id: str) -> str:
        base = self._table.format_location(row)
        base = escape_controls(f"{base} ({utterance_id})" if utterance_id and row.number else base)
        location, occurrence = base, 1
        while location in self._locations:  # two JSON objects on one line
            occurrence += 1
            location = f"{base} #{occurrence}"
        self._locations.add(location)
        return location
