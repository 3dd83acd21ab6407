"""Classifying references as scored by word or by character, so that the two are never pooled."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import regex

from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.metrics.normalizers import UNSPACED_LANGUAGES
from pytest_asrdiff.metrics.normalizers.tokenization import UNSPACED_SCRIPT

WORDS, CHARACTERS = "words", "characters"

_UNSPACED = regex.compile(UNSPACED_SCRIPT)
_ONE_CHARACTER = regex.compile(rf"{UNSPACED_SCRIPT}\p{{M}}*")
# Up to these fractions of a language's utterances, the other script is an outlier in one data set.
# Latin text is usual in a Chinese data set, and the reverse is not.
_MAX_WORD_OUTLIERS = 0.10
_MAX_CHARACTER_OUTLIERS = 0.02


class Reference(NamedTuple):
    language: str
    tokens: Sequence[str]


class DatasetKey(NamedTuple):
    """A data set, or the part of it that has one token unit."""

    name: str
    token_unit: str | None

    def __str__(self) -> str:
        return label_token_unit(self.name, self.token_unit)


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and _UNSPACED.search(text) is not None


def label_token_unit(label: str, token_unit: str | None) -> str:
    """`token_unit` is None unless the data set is split."""
    return f"{label} ({token_unit})" if token_unit else label


def classify_references(references: Sequence[Reference]) -> list[str]:
    """Return each reference's token unit. An empty one takes that of its language's majority."""
    by_language: defaultdict[str, list[int]] = defaultdict(list)
    for index, reference in enumerate(references):
        if reference.tokens:
            by_language[reference.language].append(index)
    units: dict[int, str] = {}
    majority: dict[str, str] = {}
    for language, indices in by_language.items():
        language_units = _classify_language(language, [references[i].tokens for i in indices])
        units.update(zip(indices, language_units, strict=True))
        majority[language] = _find_majority(language_units)
    default = _find_majority(list(units.values()))
    return [
        units.get(index) or majority.get(reference.language, default)
        for index, reference in enumerate(references)
    ]


def _find_majority(units: Sequence[str]) -> str:
    return CHARACTERS if 2 * units.count(CHARACTERS) > len(units) else WORDS


def _classify_language(language: str, references: Sequence[Sequence[str]]) -> list[str]:
    """Data with no language column may hold several languages, so the script decides."""
    total = len(references)
    unspaced = [[token for token in tokens if has_unspaced_script(token)] for tokens in references]
    # A normaliser that splits on spaces alone scores every script by word.
    if not any(unspaced) or not all(_ONE_CHARACTER.fullmatch(t) for ts in unspaced for t in ts):
        return [WORDS] * total
    if get_primary_language(language) in UNSPACED_LANGUAGES:
        return [CHARACTERS] * total
    sizes = list(zip(map(len, unspaced), map(len, references), strict=True))
    units = [CHARACTERS if 2 * characters >= size else WORDS for characters, size in sizes]
    character_count = units.count(CHARACTERS)
    spaced_only = sum(not characters for characters, _ in sizes)
    code_switched = sum(0 < characters < size for characters, size in sizes)
    if character_count <= _MAX_CHARACTER_OUTLIERS * total:
        return [WORDS] * total
    if character_count > spaced_only <= max(1, _MAX_WORD_OUTLIERS * total, code_switched):
        return [CHARACTERS] * total
    return units
