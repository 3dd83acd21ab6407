"""The part of an audio file that a row selects: its segment, its channel, and the resulting id."""

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

from pytest_asrdiff.audio.decoding import END_TOLERANCE_SECONDS
from pytest_asrdiff.audio.files import UNKNOWN_CHANNEL, EncodedAudio
from pytest_asrdiff.datasets.columns import (
    SEGMENT_ROLES,
    STANDARD_NAMES,
    format_column_option,
    get_units_per_second,
    has_standard_times,
    is_missing,
    match_time_name,
)
from pytest_asrdiff.datasets.tables import Row, Table, get_audio_stem
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.formatting import format_count, quote_text

_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)")
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+")
_PROBED_ROW_COUNT = 20
_MAX_PADDING_SECONDS = 2
# Units per second of a column whose name may not state them: frames, milliseconds and samples.
_TIME_RATES = (100, 1000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)

_CHANNEL = re.compile(r"(?:(?:channel|chan|ch|side)[ _-]?)?(?:([0-9]{1,3})(?:\.0+)?|([a-h]))")
_CHANNEL_LIST = re.compile(r"\[([0-9,\s]+)\]")
_STEREO_INDEXES = {"left": 0, "l": 0, "right": 1, "r": 1}
_ALL_CHANNELS = {"mono", "stereo", "both", "all", "mix", "mixed", "average", "none"}
_CHANNEL_HINT = (
    "Write A for the first channel and B for the second, "
    f"or use {format_column_option('channel')} to mix all channels."
)

type AudioGetter = Callable[[Row], EncodedAudio | None]


def filter_time_columns(table: Table, columns: Iterable[str]) -> list[str]:
    """Drop the columns that are named like times, but contain only dates, words or missing values.

    Any other value keeps its column, so that a time in an unsupported format is reported.
    """

    def has_times(column: str) -> bool:
        cells = (row.cells.get(column, "") for row in table.rows)
        return any(re.search(r"\d", cell) and not _DATE.match(cell) for cell in cells)

    return [
        column
        for column in columns
        if column.replace("-", "_") in STANDARD_NAMES
        or not match_time_name(column)
        or has_times(column)
    ]


def parse_segment_times(
    row: Row, roles: Mapping[str, str], time_rate: int | None = None
) -> tuple[float, float | None]:
    """`time_rate` overrides the units per second that the column names imply."""
    start = _parse_seconds(row, roles.get("offset", ""), time_rate) or 0.0
    end = _parse_seconds(row, roles.get("end", ""), time_rate)
    if end is None:
        duration = _parse_seconds(row, roles.get("duration", ""), time_rate)
        end = None if duration is None else round(start + duration, 7)
    if end is not None and end <= start:
        raise DataError(f"the segment from {start:g} s to {end:g} s is empty. Correct it.")
    return start, end


def _parse_seconds(row: Row, column: str, time_rate: int | None) -> float | None:
    if not (cell := row.cells.get(column)):
        return None
    if (units_per_second := time_rate or get_units_per_second(column)) and _NUMBER.fullmatch(cell):
        return float(cell.replace(",", ".")) / units_per_second
    if clock := _CLOCK.fullmatch(cell):
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
        return round(3600 * hours + 60 * minutes + seconds, 7)
    if is_missing(cell):
        return None
    raise DataError(
        f"the {column} {quote_text(cell)} is not a time in seconds, from 0 up. Correct it, "
        f"or use {format_column_option('offset')} if the rows are not segments."
    )


class Presegmented(NamedTuple):
    """The times refer to a source recording, as GigaSpeech's do, and not to each file."""

    time_rate: int | None = None
    """The units per second that the files' durations imply, if not those of the column names."""


def detect_presegmented(
    table: Table, roles: Mapping[str, str], get_audio: AudioGetter
) -> Presegmented | None:
    if table.has_audio_feature:
        # An audio feature is presegmented, unless its files contain their segments.
        probes = list(_probe_files(table, roles, get_audio))
        if any(probe.is_outside for probe in probes) or all(probe.spans_file for probe in probes):
            return Presegmented()
        return None
    if _has_shared_files(table, roles):
        return None
    probes = list(_probe_files(table, roles, get_audio))
    is_outside = any(probe.is_outside for probe in probes)
    if probes and all(probe.spans_file or probe.is_padded for probe in probes):
        # Segments that span their files have the same samples either way, but baselines store
        # segment digests for the standard columns, and file digests for the others.
        return Presegmented() if is_outside or not has_standard_times(roles) else None
    if is_outside or any(get_units_per_second(roles.get(r, "")) is None for r in SEGMENT_ROLES):
        for time_rate in _TIME_RATES:
            scaled = _probe_files(table, roles, get_audio, time_rate)
            if {probe.end is not None and probe.spans_file for probe in scaled} == {True}:
                return Presegmented(time_rate)
    return None


def _has_shared_files(table: Table, roles: Mapping[str, str]) -> bool:
    """Whether any audio file has rows with different start times."""
    starts: dict[str, str | None] = {}
    for row in table.rows:
        path, start = row.cells.get(roles["audio"]), row.cells.get(roles.get("offset", ""))
        if path and starts.setdefault(path, start) != start:
            return True
    return False


def check_presegmented(
    row: Row, roles: Mapping[str, str], audio: EncodedAudio, time_rate: int | None
) -> None:
    """Raise if this row's file contains more than its segment, although the probed files don't."""
    start, end = parse_segment_times(row, roles, time_rate)
    tolerance = END_TOLERANCE_SECONDS
    if end is not None and end - tolerance <= audio.seconds > end - start + tolerance:
        raise DataError(
            f"the file is {audio.seconds:.2f} s long and contains the segment from {start:g} s to "
            f"{end:g} s, but other rows' files are already segmented. Correct the times, or "
            f"ignore them with {format_column_option('offset')}."
        )


class _Probe(NamedTuple):
    """A segment, and the duration of its file."""

    start: float
    end: float | None
    file_seconds: float

    @property
    def is_outside(self) -> bool:
        if self.end is None:
            return self.start >= self.file_seconds
        return self.end > self.file_seconds + END_TOLERANCE_SECONDS

    @property
    def spans_file(self) -> bool:
        if self.end is None:
            return self.is_outside
        return abs(self.file_seconds - (self.end - self.start)) <= END_TOLERANCE_SECONDS

    @property
    def is_padded(self) -> bool:
        """A file that contains its segment isn't known to be padded: it may be unsegmented."""
        return (
            self.end is not None
            and self.is_outside
            and 0 < self.file_seconds - (self.end - self.start) <= _MAX_PADDING_SECONDS
        )


def _probe_files(
    table: Table, roles: Mapping[str, str], get_audio: AudioGetter, time_rate: int | None = None
) -> Iterator[_Probe]:
    """Yield the segments that start last, which are the likeliest to be outside their files."""
    segments = []
    for index, row in enumerate(table.rows):
        with suppress(DataError):  # reported when the row is read
            start, end = parse_segment_times(row, roles, time_rate)
            if start or end is not None:
                segments.append((start, index, end))
    for start, index, end in heapq.nlargest(_PROBED_ROW_COUNT, segments):
        with suppress(DataError):
            if audio := get_audio(table.rows[index]):
                yield _Probe(start, end, audio.header.seconds or audio.seconds)


class Channel(NamedTuple):
    """A channel as the data names it."""

    number: int
    is_index: bool
    """True if `number` counts from 0 in any file, as for A and left."""

    def __str__(self) -> str:
        return chr(ord("A") + self.number) if self.is_index else str(self.number)


def parse_row_channels(row: Row, column: str) -> tuple[Channel, ...] | None:
    """Return the channels that `row` selects: () for all, and None for an unrecognized label."""
    return _parse_channels(_get_channel_cell(row, column))


def _get_channel_cell(row: Row, column: str) -> str:
    """Return the cell as text. lhotse writes several channels as a JSON list."""
    if row.nested and isinstance(value := row.nested.get(column), list):
        return f"[{', '.join(map(str, value))}]"
    return row.cells.get(column, "")


@lru_cache(maxsize=4096)
def _parse_channels(cell: str) -> tuple[Channel, ...] | None:
    text = cell.casefold()
    if is_missing(text) or text in _ALL_CHANNELS:
        return ()
    if text in _STEREO_INDEXES:
        return (Channel(_STEREO_INDEXES[text], is_index=True),)
    if match := _CHANNEL.fullmatch(text):
        number, letter = match.groups()
        return (Channel(int(number) if number else ord(letter) - ord("a"), is_index=not number),)
    if match := _CHANNEL_LIST.fullmatch(text):
        numbers = sorted(set(map(int, re.findall("[0-9]+", match[1]))))
        return tuple(Channel(number, is_index=False) for number in numbers)
    return None


class ChannelSelector:
    """The whole table decides whether numbers count from 0 or 1, so sampling can't change that."""

    def __init__(self, table: Table, column: str, get_audio: AudioGetter) -> None:
        self._table = table
        self._column = column
        self._get_audio = get_audio

    def select_channel(self, row: Row, audio: EncodedAudio) -> EncodedAudio:
        """Return `audio` restricted to the channel of `row`. This reads the file's header."""
        cell = _get_channel_cell(row, self._column)
        channels = _parse_channels(cell)
        if channels == ():
            return audio
        description = f"the {self._column} {quote_text(cell)}"
        channel_count = audio.header.channel_count
        if channel_count == 1:
            # The file may be one side that was exported alone, but it can't be two.
            if channels and len(self._channels_by_file[self._get_file_key(row)]) > 1:
                raise DataError(
                    f"the file is mono, but has rows for other channels than {description}. Use "
                    f"the original file, or {format_column_option('channel')} for a downmix."
                )
            return audio
        in_file = f"a file with {format_count(channel_count, 'channel')}"
        if channels is None:
            raise DataError(
                f"{description} doesn't identify a channel of {in_file}. {_CHANNEL_HINT}"
            )
        if not channels[0].is_index and self._first_number is None:
            raise DataError(
                f"{description} is ambiguous in {in_file}: no row shows whether the numbers "
                "start at 0, as lhotse's do, start at 1, as NIST's do, or are the files' "
                f"channel counts. {_CHANNEL_HINT}"
            )
        indexes = self._get_indexes(channels)
        if indexes[-1] >= channel_count:
            raise DataError(
                f"{description} is channel {indexes[-1] + 1} of {in_file}. {_CHANNEL_HINT}"
            )
        if len(indexes) == channel_count:
            return audio
        if len(indexes) > 1:
            raise DataError(
                f"{description} selects only some channels of {in_file}. {_CHANNEL_HINT}"
            )
        return audio.select_channel(indexes[0])

    def select_channel_unchecked(self, row: Row, audio: EncodedAudio) -> EncodedAudio:
        """For runs that need no audio: errors are deferred until the audio is used."""
        channels = parse_row_channels(row, self._column)
        if not channels or len(channels) > 1:
            return audio
        if channels[0].is_index or self._first_number is not None:
            return audio.select_channel(self._get_indexes(channels)[0])
        return audio.select_channel(UNKNOWN_CHANNEL)

    def _get_indexes(self, channels: tuple[Channel, ...]) -> list[int]:
        return [
            number if is_index else number - (self._first_number or 0)
            for number, is_index in channels
        ]

    def _get_file_key(self, row: Row) -> str | None:
        with suppress(DataError):  # reported when the row is read
            if audio := self._get_audio(row):
                return row.audio_key or audio.encoded.name
        return None

    @cached_property
    def _channels_by_file(self) -> dict[str | None, set[tuple[Channel, ...]]]:
        by_file: dict[str | None, set[tuple[Channel, ...]]] = {}
        for row in self._table.rows:
            if channels := parse_row_channels(row, self._column):
                by_file.setdefault(self._get_file_key(row), set()).add(channels)
        return by_file

    @cached_property
    def _first_number(self) -> int | None:
        """0 if some row has a 0; 1 if the numbers can be neither indexes nor channel counts."""
        rows_by_number: dict[int, list[Row]] = {}
        for row in self._table.rows:
            for channel in parse_row_channels(row, self._column) or ():
                if not channel.is_index:
                    rows_by_number.setdefault(channel.number, []).append(row)
        if 0 in rows_by_number:
            return 0

        def read_channel_counts(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
            for number in numbers:
                for row in rows_by_number[number]:
                    with suppress(DataError):
                        if audio := self._get_audio(row):
                            yield number, audio.header.channel_count

        numbers = sorted(rows_by_number)
        high_numbers = (number for number in reversed(numbers) if number > 1)
        exceeds_indexes = any(
            1 < count <= number for number, count in read_channel_counts(high_numbers)
        )
        if exceeds_indexes and any(
            count != number for number, count in read_channel_counts(numbers)
        ):
            return 1
        return self._table.first_channel_number


class DefaultIds:
    """The ids of rows that have none, shared by manifests and transcript tables.

    No audio is read, so an id is the same whether or not the files are present.
    """

    def __init__(self, table: Table, roles: Mapping[str, str], *, has_explicit_times: bool) -> None:
        """`has_explicit_times`: the user or the format selected the time columns in `roles`."""
        self._roles = roles
        self._audio_column = roles.get("audio", "")
        self._channel_column = roles.get("channel", "")
        # Other time columns may describe presegmented files, whose ids are their stems.
        self.has_times = any(role in roles for role in SEGMENT_ROLES) and (
            has_explicit_times or has_standard_times(roles) or _has_shared_files(table, roles)
        )
        self._multichannel_ids = (
            self._find_multichannel_ids(table) if self._channel_column else set()
        )

    def get_id(self, row: Row, audio: EncodedAudio | None = None) -> str:
        """Return `call`, `call@1.500-3.000`, or `call@1.500-3.000#B` for several channels."""
        if not row.cells.get(self._audio_column):
            return ""
        segment_id = self.get_segment_id(row, audio)
        if segment_id in self._multichannel_ids:
            channels = parse_row_channels(row, self._channel_column) or ()
            return f"{segment_id}#{'+'.join(map(str, channels)) or 'all'}"
        return segment_id

    def get_segment_id(self, row: Row, audio: EncodedAudio | None = None) -> str:
        """`audio`, if it is the row's segment, saves parsing the times again."""
        stem = get_audio_stem(row.cells.get(self._audio_column, ""))
        if not self.has_times:
            return stem
        if audio is not None and audio.end is not None:
            return f"{stem}@{audio.start:.3f}-{audio.end:.3f}"
        start, end = parse_segment_times(row, self._roles)
        if end is None:
            return f"{stem}@{start:.3f}-end" if start else stem
        return f"{stem}@{start:.3f}-{end:.3f}"

    def _find_multichannel_ids(self, table: Table) -> set[str]:
        columns = [self._roles.get(role, "") for role in ("audio", *SEGMENT_ROLES)]
        first_channels: dict[tuple[str | None, ...], object] = {}
        ids = set()
        for row in table.rows:
            channels = parse_row_channels(row, self._channel_column)
            if first_channels.setdefault(tuple(map(row.cells.get, columns)), channels) != channels:
                with suppress(DataError):  # reported when the row is read
                    ids.add(self.get_segment_id(row))
        return ids
