"""Readers for Hugging Face data sets and Parquet. Their slow libraries are imported on use."""

import hashlib
import json
import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_asrdiff.audio.files import Blob, EncodedAudio
from pytest_asrdiff.datasets.columns import find_role_columns, format_choices, require_unambiguous
from pytest_asrdiff.datasets.hub import check_hub_reachable
from pytest_asrdiff.datasets.manifest import DataOptions, format_dataset_option
from pytest_asrdiff.datasets.tables import Row, Table, check_unique_columns, normalize_header_cell
from pytest_asrdiff.errors import AsrdiffError, DataError, format_exception, suggest_name
from pytest_asrdiff.filesystem import write_atomically
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.types import normalize_column_name

# A stream's URL for a file in its repository, possibly inside an archive.
_REPOSITORY_URL = re.compile(r"((zip|tar|gzip)://[^:]*::)*hf://datasets/")
_BATCH_SIZE = 50
# With a limit, a stream is sampled from its first rows, to avoid downloading all of it.
_MIN_STREAM_ROWS, _STREAM_ROWS_PER_SAMPLE = 1_000, 10


def read_dataset_object(dataset: Any, options: DataOptions) -> Table:
    import datasets

    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        options.check_supported("split", source="a data set that is already loaded")
        dataset = dataset[select_split(dataset, options.split, "the data set")]
    elif isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        options.check_supported(source="a data set that is already loaded")
    else:
        raise DataError(
            f"Recordings can't be read from a {type(dataset).__name__}. "
            "Pass a path, a hub id or a datasets.Dataset."
        )
    with _wrap_library_errors("the data set"):
        return _read_dataset(dataset, "dataset", options.base_directory, options)


def read_saved_dataset(directory: Path, options: DataOptions) -> Table:
    import datasets

    options.check_supported("split", "streaming", source="a saved data set")
    with _wrap_library_errors(str(directory)):
        dataset, name = datasets.load_from_disk(str(directory)), directory.name
        if isinstance(dataset, datasets.DatasetDict):
            split = select_split(dataset, options.split, name)
            dataset, name = dataset[split], f"{name}:{split}"
        elif options.split != str(dataset.split):
            options.check_supported("streaming", source="a saved data set with one split")
        return _read_dataset(dataset, name, directory, options)


def read_hub_dataset(
    repository: str, options: DataOptions, missing_path: Path | None = None
) -> Table:
    """`missing_path` is the local path that `repository` may be a misspelling of."""
    import datasets

    name, revision = f"hf:{repository}", options.revision
    subject = f"{missing_path}: no such file or directory, and {name}" if missing_path else name
    with _wrap_library_errors(subject, "Check the name, config, split, revision and hub access."):
        if missing_path:
            check_hub_reachable(repository, revision)
        arguments = {"path": repository, "name": options.config, "revision": revision}
        builder = datasets.load_dataset_builder(**arguments)
        # Offline, `datasets` returns its newest cached copy, whichever revision was requested.
        if builder.name == "cache" and revision and not builder.hash.startswith(revision):
            raise DataError(
                f"{format_dataset_option('revision', revision)}: the hub is unreachable, and the "
                f"cached copy is {builder.hash}. Connect to the hub, or request that revision."
            )
        splits = builder.config.data_files or builder.info.splits  # a cached copy has no files
        split = select_split(splits, options.split, name) if splits else options.split
        dataset = datasets.load_dataset(**arguments, split=split, streaming=options.streaming)
        return _read_dataset(dataset, f"{repository}:{split}", options.base_directory, options)


def read_parquet_directory(directory: Path, options: DataOptions) -> Table:
    import datasets

    options.check_supported("config", "split", "streaming", source="a directory of Parquet files")
    with _wrap_library_errors(str(directory), "Check its files, and --asr-data-config (config)."):
        splits = datasets.load_dataset_builder(str(directory), options.config).config.data_files
    split = select_split(splits, options.split, directory.name)
    name = directory.name if len(splits) == 1 else f"{directory.name}:{split}"
    return read_parquet([Path(file) for file in splits[split]], name, directory, options)


def read_parquet(paths: list[Path], name: str, directory: Path, options: DataOptions) -> Table:
    """Use pyarrow directly, as `datasets` would first copy the files into its cache."""
    from pyarrow import parquet

    builder = _TableBuilder(Table(name, directory), options)
    for path in paths:
        with _wrap_library_errors(str(path)), parquet.ParquetFile(path, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_SIZE):
                builder.add_batch(batch, file.schema_arrow)
    return builder.build_table()


def select_split(splits: Collection[str], requested: str | None, dataset_name: str) -> str:
    names = sorted(map(str, splits))
    if requested is None and len(names) == 1:
        return names[0]
    if requested is None:
        raise DataError(
            f"{dataset_name}: has several splits: {format_choices(names)}. "
            f"Select one with {format_dataset_option('split', 'NAME')}."
        )
    if requested not in names:
        raise DataError(
            f"{format_dataset_option('split', requested)}: {dataset_name} has no such split."
            f"{suggest_name(requested, names)} It has: {format_choices(names)}."
        )
    return requested


def _read_dataset(dataset: Any, name: str, directory: Path, options: DataOptions) -> Table:
    import datasets
    import pyarrow

    # The Arrow format decodes nothing, so it needs neither torch nor torchcodec.
    rows = dataset.with_format("arrow")
    is_stream = isinstance(dataset, datasets.IterableDataset)
    builder = _TableBuilder(Table(name, directory), options, rows, is_stream=is_stream)
    batches = rows.iter(_BATCH_SIZE)
    if not dataset.features:  # a mapped stream, for which Arrow would infer types row by row
        batches = map(pyarrow.table, dataset.with_format(None).iter(_BATCH_SIZE))
    max_batches = None
    if is_stream and options.limit:
        max_batches = max(_MIN_STREAM_ROWS, _STREAM_ROWS_PER_SAMPLE * options.limit) // _BATCH_SIZE
    schema = dataset.features and dataset.features.arrow_schema
    for batch in islice(batches, max_batches):
        builder.add_batch(batch, schema or batch.schema)
    table = builder.build_table()
    table.is_partial = bool(max_batches) and next(batches, None) is not None
    return table


@contextmanager
def _wrap_library_errors(name: str, hint: str = "Check that it is complete.") -> Iterator[None]:
    try:
        yield
    except AsrdiffError:
        raise
    except Exception as error:  # these libraries have no common base class for their errors
        message = f"{name} can't be read ({format_exception(error)}). {hint}"
        raise DataError(escape_controls(message)) from error


class _TableBuilder:
    """Converts Arrow batches to rows of text, without keeping their audio in memory."""

    def __init__(
        self, table: Table, options: DataOptions, dataset: Any = None, *, is_stream: bool = False
    ) -> None:
        """Audio is read again from `dataset` on demand, unless that is None or a stream."""
        self._table = table
        self._options = options
        self._dataset = None if is_stream else dataset
        self._downloads_audio = is_stream and options.needs_audio
        self._spool = _Spool(options.get_spool_directory)

    def add_batch(self, batch: Any, schema: Any) -> None:
        table = self._table
        keys = {name: normalize_header_cell(name) or "_" for name in batch.schema.names}
        check_unique_columns(map(normalize_header_cell, batch.schema.names), table.name)
        audio_column = self._find_audio_column(batch.schema, keys)
        class_labels = _get_class_labels(schema)
        columns = {
            keys[field.name]: _format_cells(batch[field.name], class_labels.get(field.name))
            for field in batch.schema
            if _is_scalar_type(field.type)
        }
        for name, key in keys.items():  # lhotse writes several channels as a list
            if key not in columns and find_role_columns("channel", [key]):
                columns[key] = [None if v is None else str(v) for v in batch[name].to_pylist()]
        kept_keys = [key for name, key in keys.items() if key in columns or name == audio_column]
        table.columns += [key for key in kept_keys if key not in table.columns]
        rows = []
        for index in range(batch.num_rows):
            cells = {
                key: cell for key, cells in columns.items() if (cell := cells[index]) is not None
            }
            rows.append(Row(len(table.rows) + index + 1, cells))
        if audio_column:
            table.roles["audio"] = keys[audio_column]
            table.has_audio_feature = True
            for row, value in zip(rows, batch[audio_column].to_pylist(), strict=True):
                self._attach_audio(row, audio_column, keys[audio_column], value)
        table.rows += rows

    def build_table(self) -> Table:
        # Audio is hashed only where two rows have the same path and size.
        key_counts = Counter(row.audio_key for row in self._table.rows)
        for row in self._table.rows:
            if row.audio is not None and key_counts[row.audio_key] > 1:
                row.audio_key = f"{row.audio_key}:{row.audio.digest}"
        return self._table

    def _find_audio_column(self, schema: Any, keys: dict[str, str]) -> str | None:
        names = {keys[field.name]: field.name for field in schema if _is_audio_type(field.type)}
        if (requested := self._options.columns.get("audio")) is not None:
            return names.get(normalize_column_name(requested))
        matches = find_role_columns("audio", names) or [key for key in names if key != "image"]
        return names.get(require_unambiguous("audio", matches, self._table.name))

    def _attach_audio(self, row: Row, column: str, key: str, value: Any) -> None:
        value = value if isinstance(value, dict) else {"bytes": value}
        path, content = value.get("path") or "", value.get("bytes")
        if path:
            row.cells[key] = path
        if content is None and self._downloads_audio and _REPOSITORY_URL.match(path):
            from datasets.utils.file_utils import xopen

            with xopen(path, "rb") as file:
                content = bytes(file.read())
        if content is None:
            return
        name = path or f"the audio of row {row.number}"
        row.audio_key = f"{path}:{len(content)}"
        if self._dataset is not None:
            row.audio = EncodedAudio(_DatasetBlob(name, self._dataset, column, row.number - 1))
        elif self._options.needs_audio:
            row.audio = EncodedAudio(_SpooledBlob(name, content, self._spool))
        else:
            row.audio_key += f":{hash(content)}"


def _is_audio_type(data_type: Any) -> bool:
    from pyarrow import types

    if types.is_struct(data_type):
        return any(data_type.get_field_index(name) >= 0 for name in ("bytes", "path"))
    predicates = (types.is_binary, types.is_large_binary, types.is_binary_view)
    return any(predicate(data_type) for predicate in predicates)


def _is_scalar_type(data_type: Any) -> bool:
    from pyarrow import BaseExtensionType, types

    if types.is_dictionary(data_type):
        data_type = data_type.value_type
    is_binary = _is_audio_type(data_type) or types.is_fixed_size_binary(data_type)
    return not (is_binary or types.is_nested(data_type) or isinstance(data_type, BaseExtensionType))


def _get_class_labels(schema: Any) -> dict[str, list[str]]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        name: feature["names"]
        for name, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _format_cells(column: Any, class_labels: list[str] | None) -> list[str | None]:
    from pyarrow import types

    if class_labels is not None:  # -1 marks an unlabelled row
        return [None if i is None or i < 0 else class_labels[i] for i in column.to_pylist()]
    cells = column.cast("large_string").to_pylist()
    missing = (None, "nan") if types.is_floating(column.type) else (None,)
    return [None if cell in missing else cell.strip() for cell in cells]


class _MemoryBlob(Blob):
    __slots__ = ("_content",)

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(name)
        self._content = content

    def get_content(self) -> bytes:
        return self._content


class _DatasetBlob(Blob):
    """One cell of a memory-mapped data set."""

    __slots__ = ("_column", "_dataset", "_index")

    def __init__(self, name: str, dataset: Any, column: str, index: int) -> None:
        super().__init__(name)
        self._dataset, self._column, self._index = dataset, column, index

    def get_content(self) -> bytes:
        value = self._dataset[self._index][self._column][0].as_py()
        return bytes(value["bytes"] if isinstance(value, dict) else value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _MemoryBlob, (self.name, self.get_content())  # a worker needs only this cell


class _SpooledBlob(Blob):
    """A copy on disk of audio whose source has no random access."""

    __slots__ = ("_path", "_spool")

    def __init__(self, name: str, content: bytes, spool: _Spool) -> None:
        super().__init__(name)
        self._digest = hashlib.sha256(content).hexdigest()
        self._path = spool.directory / self._digest
        self._spool = spool  # keeps a temporary directory alive
        if not self._path.exists():
            write_atomically(self._path, content)

    def get_content(self) -> Path:
        return self._path

    def __reduce__(self) -> tuple[Any, ...]:
        return _MemoryBlob, (self.name, self._path.read_bytes())


class _Spool:
    """A directory that is created on first use."""

    def __init__(self, get_directory: Callable[[], Path] | None) -> None:
        self._get_directory = get_directory

    @cached_property
    def directory(self) -> Path:
        if self._get_directory:
            return self._get_directory()
        directory = tempfile.mkdtemp(prefix="asrdiff-audio-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return Path(directory)
