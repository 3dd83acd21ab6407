"""Partitioning utterances by the labels in one or more metadata columns."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise

from pytest_asrdiff.datasets.columns import find_role_columns, is_missing, is_missing_speaker
from pytest_asrdiff.datasets.corpus import clean_text
from pytest_asrdiff.errors import DataError, SettingError, suggest_name
from pytest_asrdiff.formatting import escape_controls, quote_text
from pytest_asrdiff.types import Utterance, normalize_column_name

type Bins = Mapping[str, Sequence[float]]
"""The bin edges of each numeric column, by its name."""


def group_utterances(
    utterances: Sequence[Utterance], by: str, bins: Bins
) -> tuple[dict[str, list[int]], int]:
    """Return each group's indices, and the count of unlabelled utterances. `a+b` intersects."""
    fold_label, clean_label = cache(_fold_label), cache(clean_text)
    edges_by_column = {normalize_column_name(name): edges for name, edges in bins.items()}
    columns = []
    for name in by.split("+"):
        cells = _read_column(utterances, name)
        edges = edges_by_column.get(normalize_column_name(name))
        columns.append(_assign_bins(cells, edges, name, utterances) if edges else cells)
    members: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, row in enumerate(zip(*columns, strict=True)):
        labels = tuple(map(fold_label, row))
        if not any(map(is_missing, labels)):
            members[labels].append(index)
    groups = {}
    for _, indices in sorted(members.items()):
        # A group is named by its most frequent spelling.
        spellings = (Counter(clean_label(column[i]) for i in indices) for column in columns)
        names = (max(sorted(counts), key=counts.__getitem__) for counts in spellings)
        groups[escape_controls("+".join(names))] = indices
    return groups, len(utterances) - sum(map(len, groups.values()))


def _fold_label(cell: str) -> str:
    return clean_text(cell).casefold()


def _assign_bins(
    cells: Sequence[str], edges: Sequence[float], name: str, utterances: Sequence[Utterance]
) -> list[str]:
    """An edge belongs to the bin above it."""
    labels = [
        f"under {edges[0]:g}",
        *(f"{low:g} to under {high:g}" for low, high in pairwise(edges)),
        f"{edges[-1]:g} and over",
    ]

    @cache
    def get_label(cell: str) -> str:
        try:
            return "" if is_missing(_fold_label(cell)) else labels[bisect_right(edges, float(cell))]
        except ValueError:
            raise DataError(
                f"{utterances[cells.index(cell)].source_location}: {name} is {quote_text(cell)}, "
                "which can't be put in a bin. Write a number such as 7.5, or leave it blank."
            ) from None

    return list(map(get_label, cells))


def _read_column(utterances: Sequence[Utterance], name: str) -> list[str]:
    key = normalize_column_name(name)
    if any(key in utterance.metadata for utterance in utterances):
        cells = [utterance.metadata.get(key, "") for utterance in utterances]
        if find_role_columns("speaker", [key]):
            return ["" if is_missing_speaker(cell) else cell for cell in cells]
        return cells
    built_in = [k for k in ("speaker", "voice") if any(getattr(u, k) for u in utterances)]
    if key in built_in:
        return [getattr(utterance, key) or "" for utterance in utterances]
    known = list(dict.fromkeys([*(k for u in utterances for k in u.metadata), *built_in]))
    raise SettingError(
        f"Can't group (by= or --asr-group): the data has no column {name!r}."
        f"{suggest_name(key, known)} Columns: {escape_controls(', '.join(known))}."
    )
