"""Detecting and reading a directory's layout: Kaldi, LibriSpeech, audiofolder or sidecar files."""

import os
import re
from pathlib import Path

from pytest_asrdiff.datasets.arrow import (
    read_parquet,
    read_parquet_directory,
    read_saved_dataset,
    select_split,
)
from pytest_asrdiff.datasets.columns import find_role_columns, format_choices, format_column_option
from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.tables import (
    TABLE_SUFFIXES,
    KeyedLine,
    Row,
    Table,
    is_audio_path,
    read_keyed_file,
    read_table,
)
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.filesystem import read_text
from pytest_asrdiff.formatting import quote_text
from pytest_asrdiff.types import normalize_column_name

_AUDIOFOLDER_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# Editors' lock files and macOS's resource forks have the suffix of the original file.
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX")
_IGNORED_STEMS = {"readme", "license", "licence", "notes", "copying", "changelog", "requirements"}

_KALDI_LABEL_FILE = re.compile(r"(utt|spk|reco)2(?!utt$)(\w+)")
_KALDI_KEY_COLUMNS = {"utt": "id", "spk": "speaker", "reco": "recording"}
_KALDI_LABEL_COLUMNS = {"spk": "speaker", "lang": "language"}
_KALDI_CHANNEL_FILE = "reco2file_and_channel"
_KALDI_ARCHIVE_ENTRY = re.compile(r".*\.ark:\d+")
_KALDI_END_OF_FILE = re.compile(r"-1(\.0*)?")

type KeyedFile = dict[str, KeyedLine]


def read_directory(directory: Path, options: DataOptions) -> Table:
    if (directory / "state.json").is_file() or (directory / "dataset_dict.json").is_file():
        return read_saved_dataset(directory, options)
    if manifest := _find_manifest(directory, options):
        return manifest
    if (directory / "wav.scp").exists():
        return read_kaldi(directory, options)
    paths = _list_files(directory)
    if table_paths := [path for path in paths if path.name in _AUDIOFOLDER_TABLES]:
        return _read_audiofolder(directory, table_paths, options)
    if any(path.suffix == ".parquet" for path in paths):
        return read_parquet_directory(directory, options)
    audio_paths = [path for path in paths if is_audio_path(path.name)]
    if text_paths := [path for path in paths if path.name.endswith(".trans.txt")]:
        return _read_librispeech(directory, audio_paths, text_paths, options)
    text_paths = [path for path in paths if path.suffix.lower() in (".txt", ".lab")]
    if table := _read_sidecars(directory, audio_paths, text_paths, options):
        return table
    if table_paths := [path for path in paths if _is_table(path) or path.name == "wav.scp"]:
        names = format_choices(
            (_format_relative(path, directory) for path in table_paths), max_count=10
        )
        raise DataError(
            f"{directory}: has no top-level manifest with a reference column. It contains: "
            f"{names}. Pass the path of one, with {format_column_option('text', 'NAME')} if needed."
        )
    reason = "has audio but no transcripts" if audio_paths else "has no recordings"
    raise DataError(f"{directory}: {reason}. Add a manifest.csv, or a .txt for each audio file.")


def _find_manifest(directory: Path, options: DataOptions) -> Table | None:
    """Return the only top-level table that has a reference column."""
    entries = sorted(directory.iterdir())
    paths = list(filter(_is_table, entries))
    audio_stems = {entry.stem for entry in entries if is_audio_path(entry.name)}
    text_column = options.columns.get("text")
    manifests: dict[str, Table | DataError] = {}
    for path in paths:
        if path.stem in audio_stems and path.with_suffix(".txt").exists():
            continue  # metadata of one utterance, in a sidecar layout
        try:
            table = read_table(path, options.known_columns)
        except DataError as error:
            manifests[path.name] = error  # it may be the manifest, so it can't be skipped
            continue
        if text_column:
            is_manifest = len(paths) == 1 or normalize_column_name(text_column) in table.columns
        else:
            is_manifest = bool(find_role_columns("text", table.columns))
        if is_manifest:
            manifests[path.name] = table
    if len(manifests) > 1:
        raise DataError(
            f"{directory}: more than one file could be the manifest: {format_choices(manifests)}. "
            "Pass the path of one."
        )
    for name, manifest in manifests.items():
        if isinstance(manifest, DataError):
            raise manifest
        if name not in _AUDIOFOLDER_TABLES:
            options.check_supported(source="a manifest")
            return manifest
    return None


def _is_table(path: Path) -> bool:
    is_hidden = path.name.startswith(_HIDDEN_PREFIXES)
    return not is_hidden and path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def _list_files(directory: Path) -> list[Path]:
    def raise_error(error: OSError) -> None:
        raise DataError(f"{error.filename}: can't be read ({error.strerror}). Check it.")

    def filter_hidden(names: list[str]) -> list[str]:
        return sorted(name for name in names if not name.startswith(_HIDDEN_PREFIXES))

    paths, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = filter_hidden(subdirectories)
        paths += [Path(parent, name) for name in filter_hidden(names)]
    return paths


def _format_relative(path: Path, directory: Path) -> str:
    return path.relative_to(directory).as_posix()


def _read_audiofolder(directory: Path, table_paths: list[Path], options: DataOptions) -> Table:
    """Read the metadata as a manifest, because `datasets` would parse the id 0049 as a number."""
    options.check_supported("split", "streaming", source="an audiofolder")
    splits: dict[str, Path] = {}
    for path in table_paths:
        split = "train" if path.parent == directory else path.parent.name  # as in `datasets`
        if splits.setdefault(split, path) != path:
            names = format_choices(
                _format_relative(file, directory) for file in (splits[split], path)
            )
            raise DataError(f"{directory}: one split has two tables: {names}. Pass one of them.")
    path = splits[select_split(splits, options.split, directory.name)]
    if path.suffix == ".parquet":
        table = read_parquet([path], path.name, path.parent, options)
    else:
        table = read_table(path, options.known_columns)
    if "file_name" in table.columns:
        table.roles["audio"] = "file_name"
    return table


def _read_librispeech(
    directory: Path, audio_paths: list[Path], text_paths: list[Path], options: DataOptions
) -> Table:
    options.check_supported(source="a LibriSpeech tree (pass the subset's directory)")
    columns = ["id", "audio", "text", "speaker", "chapter", "subset"]
    table = Table(directory.name, directory, columns, reference_files=text_paths)
    # If an utterance has two encodings, the FLAC is the original.
    flac_last = sorted(audio_paths, key=lambda path: path.suffix.lower() == ".flac")
    unmatched_audio = {path.with_suffix(""): path for path in flac_last}
    for path in text_paths:
        speaker, _, chapter = path.name.removesuffix(".trans.txt").partition("-")
        labels = {"speaker": speaker, "chapter": chapter, "subset": path.parent.parent.parent.name}
        for line_number, key, text in read_keyed_file(path, table.errors).values():
            audio_path = unmatched_audio.pop(path.parent / key, path.parent / f"{key}.flac")
            cells = {"id": key, "audio": _format_relative(audio_path, directory), "text": text}
            table.rows.append(Row(line_number, cells | labels, file=path.name))
    for path in unmatched_audio.values():
        name = _format_relative(path, directory)
        table.rows.append(Row(0, {"audio": name}, file=name))
    return table


def _read_sidecars(
    directory: Path, audio_paths: list[Path], text_paths: list[Path], options: DataOptions
) -> Table | None:
    """Pair a.wav with a.txt or a.wav.txt. Return None if there is no such pair."""
    by_stem: dict[Path, list[Path]] = {}
    for path in text_paths:
        by_stem.setdefault(path.with_suffix(""), []).append(path)
    sidecars = {
        path: by_stem.get(path.with_suffix(""), []) + by_stem.get(path, []) for path in audio_paths
    }
    if not any(sidecars.values()):
        return None
    options.check_supported(source="a directory of audio and text files")
    table = Table(directory.name, directory, ["audio", "text", "folder"])
    for audio_path, paths in sidecars.items():
        name = _format_relative(audio_path, directory)
        row = Row(0, {"audio": name, "folder": name.rpartition("/")[0]}, file=name)
        try:
            texts = {" ".join(read_text(path, path.name).split()) for path in paths}
            if len(texts) > 1:
                raise DataError(f"{' and '.join(p.name for p in paths)} differ. Keep one of them.")
        except DataError as error:
            table.add_error(row, str(error))
            continue
        if texts:
            row.cells["text"] = texts.pop()
        table.rows.append(row)
    for path in set(text_paths).difference(*sidecars.values()):
        if options.needs_audio and path.stem.lower() not in _IGNORED_STEMS:
            reason = "has no audio file with the same stem. Add the audio, or remove this file."
            table.errors.add(_format_relative(path, directory), None, reason)
    return table


def read_kaldi(directory: Path, options: DataOptions) -> Table:
    options.check_supported(source="a Kaldi directory")
    table = Table(directory.name, directory, ["id", "audio", "text"])
    table.reference_files = [directory / "text"]
    table.roles = {"id": "id", "audio": "audio", "text": "text", "offset": ""}

    def read_file(name: str) -> KeyedFile:
        return read_keyed_file(directory / name, table.errors)

    texts, wav_scp = read_file("text"), read_file("wav.scp")
    if options.needs_audio:
        _check_no_commands(table, wav_scp)
        table.base_directory = _find_kaldi_base_directory(directory, wav_scp, options)
    segments, channels = (
        read_file(name) if (directory / name).exists() else None
        for name in ("segments", _KALDI_CHANNEL_FILE)
    )
    if segments is not None:
        table.columns += ["recording", "start", "end"]
        table.roles |= {"offset": "start", "end": "end"}
    has_segment_channels = any(len(line.value.split()) == 4 for line in (segments or {}).values())
    if has_segment_channels or channels is not None:
        table.columns.append("channel")
        # extract-segments takes an index, whereas reco2file_and_channel follows NIST.
        table.first_channel_number = 0 if has_segment_channels else 1
    label_files = []
    for name in sorted(os.listdir(directory), key=lambda name: (name != "utt2spk", name)):
        if match := _KALDI_LABEL_FILE.fullmatch(name):
            column = _KALDI_LABEL_COLUMNS.get(match[2], normalize_column_name(match[2]))
            column = name if column in table.columns else column
            table.columns.append(column)
            label_files.append((_KALDI_KEY_COLUMNS[match[1]], column, read_file(name)))
    list_name, utterances = ("wav.scp", wav_scp) if segments is None else ("segments", segments)
    rows = [Row(number, {"id": key, "text": text}, "text") for number, key, text in texts.values()]
    for number, key, _ in utterances.values():
        if key not in texts:
            rows.append(Row(number, {"id": key}, list_name))
    for row in rows:
        try:
            _add_audio_cells(
                row.cells, wav_scp, segments, None if has_segment_channels else channels
            )
        except DataError as error:
            if options.needs_audio:
                table.add_error(row, str(error))
                continue
        for key_column, column, labels in label_files:
            if label := labels.get(row.cells.get(key_column, row.cells["id"])):
                row.cells[column] = label.value
        table.rows.append(row)
    return table


def _check_no_commands(table: Table, wav_scp: KeyedFile) -> None:
    commands = [line for line in wav_scp.values() if not _is_plain_path(line.value)]
    for line_number, _, value in commands:
        kind = "an archive entry" if _KALDI_ARCHIVE_ENTRY.fullmatch(value) else "a piped command"
        reason = (
            f"{quote_text(value, 60)} is {kind}, and commands from data files are never run. "
            "Write the audio to files, and list their paths."
        )
        table.errors.add("wav.scp", line_number, reason)
    if commands:
        table.errors.raise_if_any(table.name)


def _is_plain_path(value: str) -> bool:
    is_command = value.startswith("|") or value.endswith("|")
    return not (is_command or _KALDI_ARCHIVE_ENTRY.fullmatch(value))


def _find_kaldi_base_directory(directory: Path, wav_scp: KeyedFile, options: DataOptions) -> Path:
    """Kaldi's paths are relative to the recipe's directory, which contains data/test."""
    paths = [line.value for line in wav_scp.values() if not os.path.isabs(line.value)][:20]
    for base in (directory, *directory.parents[:2], options.base_directory):
        if any(os.path.exists(base / path.replace("\\", "/")) for path in paths):
            return base
    return directory


def _add_audio_cells(
    cells: dict[str, str],
    wav_scp: KeyedFile,
    segments: KeyedFile | None,
    channels: KeyedFile | None,
) -> None:
    recording = cells["id"]
    if segments is not None:
        segment = _require_line(segments, recording, "segments")
        if len(fields := segment.value.split()) not in (3, 4):
            raise DataError(
                f"row {segment.line_number} of segments is {quote_text(segment.value)} after its "
                "id. Write a recording, a start, an end and, optionally, a channel."
            )
        recording, start, end, *channel = fields
        if channel:
            cells["channel"] = channel[0]
        cells |= {"recording": recording, "start": start}
        cells["end"] = "" if _KALDI_END_OF_FILE.fullmatch(end) else end
    if _is_plain_path(path := _require_line(wav_scp, recording, "wav.scp").value):
        cells["audio"] = path
    if channels is not None:
        if (line := channels.get(recording)) is None or len(fields := line.value.split()) < 2:
            raise DataError(
                f"{quote_text(recording)} has no channel in {_KALDI_CHANNEL_FILE}. "
                "Add a line with the recording, its file and A or B."
            )
        cells["channel"] = fields[-1]


def _require_line(lines: KeyedFile, key: str, file_name: str) -> KeyedLine:
    if key not in lines:
        raise DataError(f"{quote_text(key)} is not in {file_name}. Add it, or remove this row.")
    return lines[key]
