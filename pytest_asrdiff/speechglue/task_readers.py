"""Task names, and readers of GLUE, the built-in minimal pairs and users' tables."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from pytest_asrdiff.datasets.columns import format_choices
from pytest_asrdiff.datasets.hub import HUB_ID, check_hub_reachable
from pytest_asrdiff.datasets.tables import TABLE_SUFFIXES, Row, Table, read_table
from pytest_asrdiff.errors import DataError, SettingError, format_exception, suggest_name
from pytest_asrdiff.filesystem import read_text
from pytest_asrdiff.formatting import escape_controls, format_list, quote_text
from pytest_asrdiff.speechglue.tasks import (
    Dataset,
    ExclusionCounts,
    Record,
    Task,
    fold_text,
    hash_text,
    sample_task,
    split_records,
)

type _GlueRows = Iterable[Sequence[str]]
"""Each row has the texts, then the label. One with the wrong number of cells is empty."""


@dataclass(frozen=True)
class _GlueTask:
    hub_config: str
    directory_name: str
    description: str
    hub_text_columns: tuple[str, ...]
    tsv_columns: tuple[str, ...]
    """The texts, then the label."""
    classes: tuple[str, ...]
    """In the order that the hub numbers them."""
    metrics: tuple[str, ...] = ("accuracy",)
    dev_split: str = "dev"
    other_dev_split: str | None = None


_PAIR = ("sentence1", "sentence2")
_ENTAILMENT = ("entailment", "not_entailment")
_MNLI = _GlueTask(
    "mnli", "MNLI", "inference, matched genres", ("premise", "hypothesis"), (*_PAIR, "gold_label"),
    ("entailment", "neutral", "contradiction"),
    dev_split="dev_matched", other_dev_split="dev_mismatched",
)  # fmt: skip
_GLUE_TASKS = {
    "cola": _GlueTask(
        "cola", "CoLA", "acceptability", ("sentence",), ("sentence", "label"),
        ("unacceptable", "acceptable"), ("matthews",),
    ),
    "sst2": _GlueTask(
        "sst2", "SST-2", "sentiment", ("sentence",), ("sentence", "label"),
        ("negative", "positive"),
    ),
    "mrpc": _GlueTask(
        "mrpc", "MRPC", "paraphrase", _PAIR, ("#1 String", "#2 String", "Quality"),
        ("not_equivalent", "equivalent"), ("accuracy", "f1"),
    ),
    "qqp": _GlueTask(
        "qqp", "QQP", "duplicate questions", ("question1", "question2"),
        ("question1", "question2", "is_duplicate"), ("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
    ),
    "stsb": _GlueTask(
        "stsb", "STS-B", "similarity", _PAIR, (*_PAIR, "score"), (), ("pearson", "spearman")
    ),
    "mnli": _MNLI,
    "mnli-mm": replace(
        _MNLI, description="inference, mismatched genres",
        dev_split="dev_mismatched", other_dev_split="dev_matched",
    ),
    "qnli": _GlueTask(
        "qnli", "QNLI", "whether a sentence answers a question", ("question", "sentence"),
        ("question", "sentence", "label"), _ENTAILMENT,
    ),
    "rte": _GlueTask("rte", "RTE", "entailment", _PAIR, (*_PAIR, "label"), _ENTAILMENT),
    "wnli": _GlueTask("wnli", "WNLI", "pronouns", _PAIR, (*_PAIR, "label"), _ENTAILMENT[::-1]),
}  # fmt: skip
_GLUE_REPOSITORY = "nyu-mll/glue"
_COLA_COLUMNS = ["source", "label", "mark", "sentence"]
_MISSING_LABELS = ("", "-", "-1", "-1.0")

# The classes and metrics of each set of minimal pairs.
_BUILT_IN_TASKS = {
    "acceptability": (("unacceptable", "acceptable"), ("accuracy", "matthews")),
    "sentiment": (("negative", "positive"), ("accuracy",)),
}
_BUILT_IN_TEST_FRACTION = 0.4

_TASK_NAMES = (*_GLUE_TASKS, *_BUILT_IN_TASKS)
_TASK_ALIASES = {
    **{fold_text(name): (name,) for name in _TASK_NAMES},
    **dict.fromkeys(("all", "glue"), tuple(_GLUE_TASKS)),
    **dict.fromkeys(("mnlim", "mnlimatched"), ("mnli",)),
    "mnli": ("mnli", "mnli-mm"),
    "mnlimismatched": ("mnli-mm",),
}

# The column names of a user's table, in order of precedence. Pairs of texts come first.
_TEXT_COLUMNS = (
    *("sentence1 sentence2", "text1 text2", "text_a text_b", "sentence_a sentence_b"),
    *("premise hypothesis", "question1 question2", "question sentence", "question answer"),
    *("text text_pair", "text text2", "sentence sentence2"),
    *("text", "sentence", "utterance", "review", "question", "transcript"),
)
_LABEL_COLUMNS = (
    *("label", "gold_label", "labels", "class", "target", "is_duplicate"),
    *("intent", "sentiment", "category", "score", "rating"),
)
_GROUP_COLUMNS = ("group", "unit")
_KNOWN_COLUMNS = {
    re.sub(r"_|(?=\d)", separator, name)
    for name in (*" ".join(_TEXT_COLUMNS).split(), *_LABEL_COLUMNS, *_GROUP_COLUMNS, "split")
    for separator in ("", "_", "-", " ")
}
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev"),
}
_TABLE_TEST_FRACTION = 0.3
_MAX_NUMERIC_CLASSES = 10
_NEGATIVE_CLASS = re.compile(r"(?:not?|non|false|neg|negative|bad)(?![a-z])")


def resolve_task_names(
    names: Sequence[str], source: str | None, base_directory: Path = Path()
) -> list[str]:
    """Return the distinct canonical names, in order, without reading any rows."""
    expansions = [_expand_task_name(name.strip(), source) for name in names]
    tasks_by_name: dict[str, str] = {}
    for task in (task for expansion in expansions for task in expansion):
        if (other := tasks_by_name.setdefault(task.partition("=")[0].strip(), task)) != task:
            raise SettingError(
                f"{quote_text(other)} and {quote_text(task)} are two tasks with one name. "
                "Rename one."
            )
    # `mnli` means the dev sets that the directory has, but an explicit `mnli-mm` must exist.
    tasks = list(tasks_by_name.values())
    is_implied = "mnli-mm" in tasks and ("mnli-mm",) not in expansions
    if (
        is_implied
        and source
        and _has_only_matched_split(base_directory / Path(source).expanduser())
    ):
        tasks.remove("mnli-mm")
    return tasks


def _expand_task_name(name: str, source: str | None) -> tuple[str, ...]:
    if "=" in name:
        if not all(part.strip() for part in name.split("=", 1)):
            raise SettingError(
                f"The task {quote_text(name)} has an empty name or file. Write NAME=FILE, such as "
                "intent=data/intents.csv."
            )
        return (name,)
    task, _, split = name.partition(":")
    if tasks := _TASK_ALIASES.get(fold_text(task)):
        if split.lower().startswith("test") and tasks[0] in _GLUE_TASKS:
            raise _create_unlabelled_error(quote_text(name))
        if split.lower() not in ("", "dev", "validation"):
            raise SettingError(f"{quote_text(name)}: a task's split can't be chosen. Write {task}.")
        if len(tasks) > 1 and _is_table(source):
            raise SettingError(
                f"{quote_text(name)} is several tasks, but {source} is one table. Pass a "
                "directory in GLUE's layout, or use another task name for the table."
            )
        return tasks
    if name and _is_table(source):
        return (name,)
    raise SettingError(
        f"Unknown task {quote_text(name)}.{suggest_name(task, _TASK_NAMES)} GLUE's are "
        f"{', '.join(_GLUE_TASKS)} (or all), and the built-in ones are "
        f"{' and '.join(_BUILT_IN_TASKS)}. For a labelled table of your own, write NAME=FILE."
    )


def _is_table(source: str | None) -> bool:
    return source is not None and source.lower().endswith(TABLE_SUFFIXES)


def load_task(
    name: str,
    source: str | None,
    *,
    base_directory: Path,
    train: int | None,
    test: int | None,
    seed: int,
) -> Task:
    """Read and sample one task. A size of None means every row, and a `source` of None the hub."""
    for parameter, size in (("train", train), ("test", test)):
        if size is not None and size < 2:
            raise SettingError(f"{parameter}={size}: a sample needs 2 or more examples.")
    if name not in _GLUE_TASKS:
        name = _expand_task_name(name.strip(), source)[0]
    name, _, file = (part.strip() for part in name.partition("="))
    if name in _BUILT_IN_TASKS and not file:
        dataset = _read_built_in(name, seed)
        if _is_table(source):
            dataset.notes = (f"{source} was not read. To probe it, write {name}={source}.",)
    elif table := file or (source if _is_table(source) else None):
        dataset = _read_user_table(base_directory / Path(table).expanduser(), table, seed)
    else:
        dataset = _read_glue(_GLUE_TASKS[name], source or f"hf:{_GLUE_REPOSITORY}", base_directory)
    return sample_task(name, dataset, train, test, seed)


def _read_built_in(name: str, seed: int) -> Dataset:
    records = []
    for line in read_text(Path(__file__).with_name(f"{name}.txt"), name).splitlines():
        if line and not line.startswith("#"):
            prefix, positive, negative, suffix = re.split("[{|}]", line)
            records += [
                Record.from_texts([prefix + words + suffix], label, hash_text(line))
                for label, words in enumerate((negative, positive))
            ]
    title = f"pytest-asrdiff's own {name} minimal pairs (model-written and model-labelled)"
    train, test = split_records(records, _BUILT_IN_TEST_FRACTION, seed, is_regression=False)
    return Dataset(title, *_BUILT_IN_TASKS[name], train, test)


def _read_glue(task: _GlueTask, source: str, base_directory: Path) -> Dataset:
    if source.startswith("hf:"):
        return _read_hub(task, source.removeprefix("hf:"))
    path = base_directory / Path(source).expanduser()
    if any(path.glob(f"{task.hub_config}/*.parquet")):
        return _read_hub(task, str(path))
    if path.is_dir():
        dataset = _read_glue_directory(task, _find_task_directory(task, path), source)
        if task is _MNLI and _has_only_matched_split(path):
            dataset.notes = (
                f"{source} has no dev_mismatched.tsv, so mnli is the matched set alone.",
            )
        return dataset
    if HUB_ID.fullmatch(source) and not path.parent.exists():
        return _read_hub(task, source, error_prefix=f"{path}: no such directory, and ")
    raise DataError(
        f"{path}: {'not a directory or a table' if path.exists() else 'no such directory'}. Pass a "
        "directory in GLUE's layout, a CSV, TSV or JSON Lines file, or a hub id as hf:OWNER/NAME."
    )


def _create_unlabelled_error(subject: str) -> DataError:
    return DataError(
        f"{subject} has no labels: GLUE keeps those of its test split private, so it can't be "
        "scored. Probes are scored on the dev set. Name the task alone, such as sst2, and use a "
        "source with labelled train and dev sets."
    )


def _build_glue_dataset(
    task: _GlueTask,
    source: str,
    read_rows: Callable[[str], _GlueRows],
    has_split: Callable[[str], bool],
) -> Dataset:
    """`read_rows` and `has_split` take the name that a split has in GLUE's TSV files."""

    def read_split(split: str, row_kind: str, exclusions: ExclusionCounts) -> list[Record]:
        location = f"{source}: {task.directory_name}'s {split} set"
        records, malformed_count, unlabelled_count = [], 0, 0
        labels: dict[str, float] = {}
        for row in read_rows(split):
            if not row:
                malformed_count += 1
            elif (cell := row[-1].strip()) in _MISSING_LABELS:
                unlabelled_count += 1
            else:
                if cell not in labels:
                    labels[cell] = _parse_glue_label(task, cell, location)
                records.append(Record.from_texts(row[:-1], labels[cell]))
        if malformed_count > len(records) + unlabelled_count:
            raise DataError(f"{location}: most rows don't fit the columns. Use GLUE's TSV file.")
        if not records and unlabelled_count:
            raise _create_unlabelled_error(location)
        if not records:
            raise DataError(f"{location} has no rows. Download it again.")
        exclusions[row_kind, "with the wrong number of cells"] += malformed_count
        exclusions[row_kind, "with no label"] += unlabelled_count
        return records

    title = f"GLUE's {task.directory_name} ({task.description}), dev set, from {source}"
    dataset = Dataset(title, task.classes, task.metrics, [], [])
    dataset.test = read_split(task.dev_split, "test row", dataset.exclusions)
    dataset.train = read_split("train", "training row", dataset.exclusions)
    if task.other_dev_split and has_split(task.other_dev_split):
        dataset.held_out = read_split(task.other_dev_split, "test row", Counter())
    return dataset


def _parse_glue_label(task: _GlueTask, cell: str, location: str) -> float:
    if cell.lower() in task.classes:
        return task.classes.index(cell.lower())
    number = _parse_number(cell)
    if number is not None and not task.classes:
        return round(number, 5)  # The hub stores scores in single precision.
    if number is not None and number in range(len(task.classes)):
        return int(number)
    expected = f"{format_list(task.classes)}, or their indices" if task.classes else "numbers"
    raise DataError(f"{location} has the label {quote_text(cell)}. Its labels must be {expected}.")


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _find_task_directory(task: _GlueTask, root: Path) -> Path:
    name = task.directory_name
    for child in sorted(root.iterdir()):
        if child.is_dir() and fold_text(child.name) == fold_text(name):
            return child
    # RTE and WNLI have the same columns, so only the directory name distinguishes them.
    other_names = {other.directory_name for other in _GLUE_TASKS.values()} - {name}
    if fold_text(root.resolve().name) in map(fold_text, other_names):
        raise DataError(f"{root} holds another task than {name}. Pass its parent directory.")
    if not any(root.glob("*.tsv")):
        raise DataError(
            f"{root} has no {name} directory and no TSV files. Pass a directory in GLUE's layout, "
            f"with {name}/train.tsv and {name}/{task.dev_split}.tsv."
        )
    return root


def _has_only_matched_split(root: Path) -> bool:
    names = {path.name.lower() for pattern in ("*.tsv", "*/*.tsv") for path in root.glob(pattern)}
    return "dev_matched.tsv" in names and "dev_mismatched.tsv" not in names


def _read_glue_directory(task: _GlueTask, directory: Path, source: str) -> Dataset:
    def has_split(split: str) -> bool:
        return (directory / f"{split}.tsv").is_file()

    def read_rows(split: str) -> _GlueRows:
        return _read_tsv_rows(task, directory / f"{split}.tsv")

    if not has_split(dev := task.dev_split):
        if has_split(test := dev.replace("dev", "test")):
            raise _create_unlabelled_error(f"{directory} has no {dev}.tsv, and {test}.tsv")
        fix = "Add it from GLUE's download"
        if task.other_dev_split and has_split(task.other_dev_split):
            fix += f", or select mnli-{task.other_dev_split.removeprefix('dev_')} alone"
        raise DataError(f"{directory / dev}.tsv: no such file. {fix}.")
    return _build_glue_dataset(task, source, read_rows, has_split)


def _read_tsv_rows(task: _GlueTask, path: Path) -> _GlueRows:
    rows = _read_tsv_cells(path)
    header = [cell.strip() for cell in next(rows, ())]
    if not header:
        return
    if task.hub_config == "cola" and len(header) == len(_COLA_COLUMNS) and "sentence" not in header:
        header, rows = _COLA_COLUMNS, _read_tsv_cells(path)  # CoLA's files have no header.
    *text_columns, label_column = task.tsv_columns
    if not set(text_columns) <= set(header):
        raise DataError(
            f"{path} starts with {quote_text(' | '.join(header))}, but {task.directory_name} has "
            f"the tab-separated columns {format_list(task.tsv_columns)}. Use GLUE's file, or read "
            "this one as a task of your own, with NAME=FILE."
        )
    if label_column not in header:
        raise _create_unlabelled_error(str(path))
    select_cells = itemgetter(*map(header.index, task.tsv_columns))
    for cells in rows:
        yield select_cells(cells) if len(cells) == len(header) else ()


def _read_tsv_cells(path: Path) -> Iterator[list[str]]:
    """Stream the lines, since MNLI's file is 400 MB. Quotes are literal in GLUE's files."""
    try:
        with path.open(encoding="utf-8-sig", newline="\n") as file:
            yield from (line.split("\t") for line in file if not line.isspace())
    except OSError, UnicodeDecodeError:
        read_text(path, str(path))  # Raises a DataError that explains the failure.
        raise


def _read_hub(task: _GlueTask, repository: str, error_prefix: str = "") -> Dataset:
    """`repository` is a hub id, or a directory with a copy of the repository."""
    try:
        splits = _load_hub_splits(repository, task.hub_config)
    except Exception as error:  # The hub's libraries have no common base exception.
        raise DataError(
            escape_controls(
                f"{error_prefix}{task.hub_config} can't be loaded from {repository} "
                f"({format_exception(error)}). Check the name and your access to the Hugging Face "
                "hub, or pass a directory of GLUE's files as `data` (--speechglue-data)."
            )
        ) from error

    def find_split(split: str) -> Any:
        return splits.get(split, splits.get(split.replace("dev", "validation")))

    def read_rows(split: str) -> _GlueRows:
        if (rows := find_split(split)) is not None:
            return _read_hub_rows(task, rows, repository)
        if split != "train" and split.replace("dev", "test") in splits:
            raise _create_unlabelled_error(f"{repository} has no dev split, and its test split")
        raise DataError(
            f"{repository} has no {split} split for {task.hub_config}, only "
            f"{format_list(list(splits))}. Use a dataset with the layout of {_GLUE_REPOSITORY}."
        )

    return _build_glue_dataset(task, repository, read_rows, lambda s: find_split(s) is not None)


def _load_hub_splits(repository: str, config: str) -> Any:
    import datasets

    if not Path(repository).is_dir():
        check_hub_reachable(repository)
    try:
        return datasets.load_dataset(repository, config)
    except ValueError:
        # A single-task dataset, such as stanfordnlp/sst2, has no config of that name.
        if datasets.get_dataset_config_names(repository) != ["default"]:
            raise
        return datasets.load_dataset(repository)


def _read_hub_rows(task: _GlueTask, split: Any, repository: str) -> _GlueRows:
    columns = [*task.hub_text_columns, "label"]
    if not set(columns) <= set(split.column_names):
        raise DataError(
            f"{repository} has the columns {format_list(split.column_names, 10)}, but "
            f"{task.hub_config} needs {format_list(columns)}. Use a dataset with the layout of "
            f"{_GLUE_REPOSITORY}."
        )
    table = split.with_format("arrow")[:]
    *texts, labels = (table[column].to_pylist() for column in columns)
    # Another repository may number the same classes in another order.
    names = [name.lower() for name in getattr(split.features["label"], "names", ())]
    names_by_index = dict(enumerate(names)) if set(names) == set(task.classes) else {}
    cells = ("" if label is None else str(names_by_index.get(label, label)) for label in labels)
    return zip(*([text or "" for text in column] for column in texts), cells, strict=True)


def _read_user_table(path: Path, source: str, seed: int) -> Dataset:
    table = read_table(path, _KNOWN_COLUMNS)
    label_column = _find_column(table, *_LABEL_COLUMNS)
    if label_column is None and path.stem.lower().startswith("test") and "index" in table.columns:
        raise _create_unlabelled_error(source)
    if not table.rows:
        table.errors.raise_if_any(source)
        raise DataError(f"{source} has no rows. It needs a header, and a row for each example.")
    text_columns = _find_text_columns(table)
    split_column, group_column = _find_column(table, "split"), _find_column(table, *_GROUP_COLUMNS)
    if label_column is None:
        raise _create_column_error(table, "label")
    splits = _group_rows_by_split(table, split_column, label_column)
    table.errors.raise_if_any(source)

    train_rows, dev_rows, test_rows = (_select_labelled(rows, label_column) for rows in splits)
    exclusions: ExclusionCounts = Counter()
    exclusions["row", "with no label"] = len(table.rows) - len(train_rows + dev_rows + test_rows)
    exclusions["dev row", "in favour of the test rows"] = len(dev_rows) if test_rows else 0
    test_rows = test_rows or dev_rows
    if not (test_rows if split_column else train_rows):
        raise DataError(
            f"{source} has no labelled rows to test on. Fill in {quote_text(label_column)}. If "
            "this is GLUE's test split, its labels are private: use the dev set."
        )
    classes, labels = _parse_table_labels(table, train_rows + test_rows, label_column)
    table.errors.raise_if_any(source)

    def create_record(row: Row) -> Record:
        texts = (row.cells.get(column, "") for column in text_columns)
        group = row.cells.get(group_column or "")
        cluster = hash_text(f"group:{group}") if group else ""
        return Record.from_texts(texts, labels[row.cells[label_column]], cluster)

    train, test = list(map(create_record, train_rows)), list(map(create_record, test_rows))
    if not split_column:
        train, test = split_records(train, _TABLE_TEST_FRACTION, seed, is_regression=not classes)
    metrics_by_class_count = {0: ("pearson", "spearman"), 2: ("accuracy", "f1", "matthews")}
    metrics = metrics_by_class_count.get(len(classes), ("accuracy", "matthews"))
    title = f"Your table {source} ({label_column} from {' and '.join(text_columns)})"
    return Dataset(title, classes, metrics, train, test, exclusions=exclusions)


def _find_column(table: Table, *names: str) -> str | None:
    columns = {fold_text(column): column for column in table.columns}
    return next((columns[key] for key in map(fold_text, names) if key in columns), None)


def _find_text_columns(table: Table) -> list[str]:
    for names in map(str.split, _TEXT_COLUMNS):
        columns = [column for name in names if (column := _find_column(table, name))]
        if len(columns) == len(names):
            return columns
    raise _create_column_error(table, "text", ", or two to text1 and text2")


def _create_column_error(table: Table, role: str, alternative: str = "") -> DataError:
    return DataError(
        f"{table.name} has no {role} column, only {format_choices(table.columns)}. "
        f"Rename one to {role}{alternative}."
    )


def _group_rows_by_split(
    table: Table, split_column: str | None, label_column: str
) -> list[list[Row]]:
    """Return the train, dev and test rows. Errors are added to `table`."""
    splits: dict[str, list[Row]] = {"train": [], "dev": [], "test": []}
    for row in table.rows:
        cell = row.cells.get(split_column, "") if split_column else "train"
        if row.nested and label_column in row.nested:
            table.add_error(
                row, f"its {label_column} is a list or an object. Use one label per row."
            )
        elif split := _SPLIT_ALIASES.get(cell.lower()):
            splits[split].append(row)
        else:
            table.add_error(row, f"its split is {quote_text(cell)}. Write train, dev or test.")
    if split_column and not (splits["train"] and (splits["test"] or splits["dev"])):
        fix = "Mark some rows train and some test, or remove the column for a seeded split."
        table.errors.add(table.name, None, f"its {split_column} column leaves a split empty. {fix}")
    return list(splits.values())


def _select_labelled(rows: list[Row], label_column: str) -> list[Row]:
    """-1 means unlabelled only if the split has no other label."""
    if all(row.cells.get(label_column, "") in _MISSING_LABELS for row in rows):
        return []
    return [row for row in rows if row.cells.get(label_column, "") not in ("", "-")]


def _parse_table_labels(
    table: Table, rows: list[Row], column: str
) -> tuple[tuple[str, ...], dict[str, float]]:
    """Return the classes (none for scores) and each cell's label. Errors are added to `table`."""
    counts = Counter(row.cells[column] for row in rows)
    numbers = {cell: number for cell in counts if (number := _parse_number(cell)) is not None}
    if len(numbers) == len(counts):
        distinct = sorted(set(numbers.values()))
        if len(distinct) > _MAX_NUMERIC_CLASSES or not all(map(float.is_integer, distinct)):
            return (), numbers
        classes = tuple(str(int(number)) for number in distinct)
        return classes, {cell: distinct.index(number) for cell, number in numbers.items()}
    # One "n/a" or "3,5" would otherwise turn every score into a separate class.
    is_mostly_numeric = 2 * sum(counts[cell] for cell in numbers) > len(rows)
    for row in rows:
        cell = row.cells[column]
        if cell not in numbers and (is_mostly_numeric or re.fullmatch(r"-?\d+,\d+", cell)):
            table.add_error(
                row,
                f"its {column} {quote_text(cell)} is not a number such as 3 or 3.5. Write one, "
                "leave the cell empty, or use words for every label.",
            )
    names = sorted({cell.casefold() for cell in counts})
    if len(names) == 2:  # F1 takes the second class as the positive one.
        negations = {prefix + name for prefix in ("un", "in", "non", "dis") for name in names}
        names.sort(key=lambda name: not (_NEGATIVE_CLASS.match(name) or name in negations))
    return tuple(names), {cell: names.index(cell.casefold()) for cell in counts}
