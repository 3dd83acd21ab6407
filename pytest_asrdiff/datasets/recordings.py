"""The entry point for speech data: detect the source's format, then read, sample and validate."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, overload

from pytest_asrdiff.audio.files import EncodedAudio
from pytest_asrdiff.datasets.arrow import read_dataset_object, read_hub_dataset, read_parquet
from pytest_asrdiff.datasets.directories import read_directory, read_kaldi
from pytest_asrdiff.datasets.hub import HUB_ID
from pytest_asrdiff.datasets.manifest import (
    AudioResolver,
    DataOptions,
    UtteranceBuilder,
    assign_roles,
)
from pytest_asrdiff.datasets.segments import ChannelSelector, DefaultIds
from pytest_asrdiff.datasets.tables import Row, Table, get_audio_stem, is_audio_path, read_table
from pytest_asrdiff.errors import DataError, suggest_name
from pytest_asrdiff.formatting import escape_controls, format_count
from pytest_asrdiff.stats.sampling import sample_indices
from pytest_asrdiff.types import Utterance

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

type Source = str | os.PathLike[str] | Dataset | IterableDataset

# A suffix such as .csv indicates a mistyped path, but a version such as v1.0 is part of a hub id.
_FILE_SUFFIX = re.compile(r"\.[a-z]\w{1,6}$", re.IGNORECASE)
_UNSUPPORTED_SUFFIX_HINTS = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save the sheet as CSV in UTF-8."),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz"), "Extract it first."),
    ".arrow": "Pass the directory that it was saved in.",
}
_MAX_THREADS = 8


@dataclass(eq=False, repr=False)
class Recordings(Sequence[Utterance]):
    """Utterances from the user's data. The report lists them as the `recordings` set."""

    _utterances: tuple[Utterance, ...]
    name: str
    columns: tuple[str, ...]
    """The keys of each utterance's `metadata`."""
    excluded_counts: Mapping[str, int]
    """The number of excluded rows, by reason."""
    total_count: int
    """The number of utterances before sampling."""

    def __len__(self) -> int:
        return len(self._utterances)

    def __iter__(self) -> Iterator[Utterance]:
        return iter(self._utterances)

    @overload
    def __getitem__(self, index: int) -> Utterance: ...
    @overload
    def __getitem__(self, index: slice) -> Recordings: ...
    def __getitem__(self, index: int | slice) -> Utterance | Recordings:
        if isinstance(index, slice):
            return replace(self, _utterances=self._utterances[index])
        return self._utterances[index]

    def __repr__(self) -> str:
        return f"<{format_count(len(self), 'recording')} from {self.name}>"


def read_recordings(source: Source, options: DataOptions | None = None) -> Recordings:
    options = options or DataOptions()
    table = _read_source(source, replace(options, needs_audio=options.needs_audio is not False))
    if not table.rows:
        table.errors.raise_if_any(table.name)
        raise DataError(f"{table.name}: has no rows. Add at least one recording.")
    roles = assign_roles(table, options)
    if options.needs_audio is None:
        options = replace(options, needs_audio="audio" in roles)
    resolver = AudioResolver(table, roles, options)
    builder = UtteranceBuilder(table, roles, resolver, options)
    rows, utterances = builder.build_utterances()
    total_count = len(utterances)
    if options.limit is not None and options.limit < total_count:
        keys = _build_sampling_keys(rows, utterances, roles, resolver.ids)
        indexes = sample_indices(keys, options.limit, options.seed)
        rows, utterances = [rows[i] for i in indexes], [utterances[i] for i in indexes]
    # These steps read audio files, so they follow sampling.
    if "channel" in roles:
        rows, utterances = _select_channels(table, rows, utterances, resolver.channels, options)
    if options.needs_audio:
        _check_audio(table, rows, utterances, resolver, options)
    table.errors.raise_if_any(table.name)
    excluded_counts = dict(builder.excluded_counts)
    if not utterances:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in excluded_counts.items())
        raise DataError(f"{table.name}: every row is excluded ({reasons}). Add labelled rows.")
    name = f"{table.name} (first {len(table.rows):,} rows)" if table.is_partial else table.name
    return Recordings(tuple(utterances), name, tuple(table.columns), excluded_counts, total_count)


def _read_source(source: Source, options: DataOptions) -> Table:
    if not isinstance(source, str | os.PathLike):
        return read_dataset_object(source, options)
    name = os.fspath(source)
    if not name.strip():
        raise DataError("The source of the recordings is empty. Pass a manifest or a directory.")
    if isinstance(source, str) and name.startswith("hf:"):
        return read_hub_dataset(name.removeprefix("hf:"), options)
    path = options.base_directory / os.path.expanduser(name)
    if os.path.isdir(path):
        return read_directory(path.resolve(), options)
    if os.path.exists(path):
        # A symlinked manifest keeps the link's name and directory, as the hub's cache requires.
        return _read_file(path.parent.resolve() / path.name, options)
    is_hub_id = isinstance(source, str) and HUB_ID.fullmatch(name) and not _FILE_SUFFIX.search(name)
    if is_hub_id and not os.path.exists(path.parent):
        return read_hub_dataset(name, options, missing_path=path)
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    raise DataError(
        escape_controls(f"{path}: no such file or directory.{suggest_name(path.name, siblings)} ")
        + "Pass a manifest, a directory, or a hub data set as hf:ORG/NAME."
    )


def _read_file(path: Path, options: DataOptions) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        options.check_supported("streaming", source="a single Parquet file")
        return read_parquet([path], path.name, path.parent, options)
    if is_audio_path(path.name):
        raise DataError(f"{path}: is an audio file. Pass its directory, or a manifest.")
    if hint := _UNSUPPORTED_SUFFIX_HINTS.get(suffix):
        raise DataError(f"{path}: {suffix} files are not supported. {hint}")
    if path.name == "wav.scp" or (path.name == "text" and path.with_name("wav.scp").exists()):
        return read_kaldi(path.parent, options)
    options.check_supported(source="a manifest")
    return read_table(path, options.known_columns)


def _build_sampling_keys(
    rows: list[Row], utterances: list[Utterance], roles: dict[str, str], ids: DefaultIds
) -> list[str]:
    """Keys don't depend on the data's location or order, nor on other cells if ids are unique."""
    audio_column, id_column = roles.get("audio", ""), roles.get("id", "")

    def build_key(row: Row, utterance: Utterance) -> str:
        if utterance.audio is None:
            stem = get_audio_stem(row.cells.get(audio_column, ""))
        else:
            stem = ids.get_segment_id(row)
        return f"{row.cells.get(id_column, '')}\0{stem}"

    def serialize_cells(row: Row) -> str:
        cells = dict(row.cells)
        if os.path.isabs(path := cells.get(audio_column, "")):
            cells[audio_column] = "/".join(path.split("/")[-2:])
        return repr(sorted(cells.items()))

    keys = list(map(build_key, rows, utterances, strict=True))
    key_counts = Counter(keys)
    return [
        key if key_counts[key] == 1 else key + serialize_cells(row)
        for key, row in zip(keys, rows, strict=True)
    ]


def _select_channels(
    table: Table,
    rows: list[Row],
    utterances: list[Utterance],
    selector: ChannelSelector,
    options: DataOptions,
) -> tuple[list[Row], list[Utterance]]:
    """Rows with an invalid channel are reported to `table` and dropped."""
    select = selector.select_channel if options.needs_audio else selector.select_channel_unchecked
    valid_rows, selected = [], []
    for row, utterance in zip(rows, utterances, strict=True):
        try:
            if isinstance(utterance.audio, EncodedAudio):
                utterance = utterance.replace(audio=select(row, utterance.audio))
        except DataError as error:
            table.add_error(row, str(error))
        else:
            valid_rows.append(row)
            selected.append(utterance)
    return valid_rows, selected


def _check_audio(
    table: Table,
    rows: list[Row],
    utterances: list[Utterance],
    resolver: AudioResolver,
    options: DataOptions,
) -> None:
    segments_by_file: dict[int, list[tuple[Row, EncodedAudio]]] = {}
    for row, utterance in zip(rows, utterances, strict=True):
        assert isinstance(utterance.audio, EncodedAudio)
        segments_by_file.setdefault(id(utterance.audio.encoded), []).append((row, utterance.audio))

    def check_segment(segment: tuple[Row, EncodedAudio]) -> None:
        row, audio = segment
        try:
            resolver.check_audio(row, audio, options.duration_cache)
        except DataError as error:
            table.add_error(row, str(error))

    groups = segments_by_file.values()
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        # One segment of each file goes first, so that two threads never hash the same file.
        list(pool.map(check_segment, [group[0] for group in groups]))
        list(pool.map(check_segment, [segment for group in groups for segment in group[1:]]))
