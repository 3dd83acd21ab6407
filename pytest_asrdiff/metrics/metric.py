"""`Metric`, and the built-in ones. Each counts errors and a total for one utterance."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from itertools import groupby

from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.formatting import quote_text
from pytest_asrdiff.metrics.alignment import Alignment
from pytest_asrdiff.metrics.failures import (
    DELETION_RUN,
    REPETITION_LOOP,
    classify_failure,
    count_deletion_runs,
    find_hallucinations,
)
from pytest_asrdiff.metrics.normalizers.english_numbers import get_cardinal_words, get_ordinal_words
from pytest_asrdiff.metrics.scoring import Score, Scorer
from pytest_asrdiff.metrics.terms import Occurrence, TermMatcher
from pytest_asrdiff.types import Transcript, Utterance

type Count = tuple[int | Sequence[str], int]
"""Errors, as a number or as a description of each, and the total that they are out of."""

_AUXILIARIES = (
    "ai are ca could did does do had has have is might must need should was were wo would"
)
_NEGATIONS = [
    *"cannot neither never no nobody none nor not nothing nowhere without".split(),  # noqa: SIM905
    *(f"{verb}n't" for verb in _AUXILIARIES.split()),
]
_MAX_QUOTE_LENGTH = 40
# Every long recording has some hallucination, so a flag for each utterance would never change.
_WORDS_PER_SEGMENT = 100


class ScoredTranscript(Transcript, frozen=True, kw_only=True, gc=False):
    """The transcript that a metric receives: it also has its `score` against the reference."""

    score: Score
    scorer: Scorer


@dataclass(frozen=True)
class Metric:
    """An error rate: the sum of `count`'s errors over the sum of its totals.

    Args:
        name: What flags, messages and reports call it.
        count: A function from an utterance and its transcript to `(errors, total)`, both whole
            numbers. `errors` may also be a list of descriptions, which a failure quotes. To be
            compared with a baseline, `total` must depend on the utterance alone. Beside `text` and
            `words`, the transcript has `score`, with the normalised words and their alignment.
        label: Its name in sentences, if that differs.
        applies_without_total: A function from a `Scorer` to whether the metric, as a guard of the
            gate, applies to data whose total is 0.
    """

    name: str
    count: Callable[[Utterance, ScoredTranscript], Count]
    _: KW_ONLY
    label: str = ""
    applies_without_total: Callable[[Scorer], bool] = lambda scorer: False

    def __str__(self) -> str:
        return self.label or self.name


def _count_word_errors(utterance: Utterance, transcript: ScoredTranscript) -> Count:
    counts = transcript.score.counts
    return counts.errors, counts.words


def _count_character_errors(utterance: Utterance, transcript: ScoredTranscript) -> Count:
    counts = transcript.score.counts
    return counts.character_errors, counts.characters


def _count_segments(score: Score) -> int:
    return max(1, score.words // _WORDS_PER_SEGMENT)


def _count_hallucinations(utterance: Utterance, transcript: ScoredTranscript) -> Count:
    total = _count_segments(transcript.score)
    texts = find_hallucinations(transcript.score)[:total]
    return [quote_text(text, _MAX_QUOTE_LENGTH) for text in texts], total


def _count_catastrophic_failures(utterance: Utterance, transcript: ScoredTranscript) -> Count:
    score = transcript.score
    kind, total = classify_failure(score), _count_segments(score)
    if kind in (REPETITION_LOOP, DELETION_RUN):
        failures = [REPETITION_LOOP] * (kind == REPETITION_LOOP) + [
            DELETION_RUN
        ] * count_deletion_runs(score)
        return failures[:total], total
    return [kind] * total if kind else 0, total


def _count_text_on_no_speech(utterance: Utterance, transcript: ScoredTranscript) -> Count:
    return (0, 0) if transcript.score.words else _count_hallucinations(utterance, transcript)


def _count_numbers(utterance: Utterance, transcript: ScoredTranscript) -> Count:
    """A number is a run of numeric words, and is right only as a whole."""
    score = transcript.score
    reference = _find_numbers(score.normalized_reference)
    hypothesis = _find_numbers(score.normalized_hypothesis) if score.errors else reference
    if reference == hypothesis:
        return 0, len(reference)
    confusions = Alignment(reference, hypothesis).confusions
    return [describe_confusion(*pair) for pair in confusions], len(reference)


def _find_numbers(text: str) -> list[str]:
    return [" ".join(run) for is_number, run in groupby(text.split(), _is_numeric) if is_number]


@cache
def _is_numeric(word: str) -> bool:
    if any(character.isnumeric() for character in word):
        return True
    # With normalizer="none", a word keeps its case, hyphens and punctuation.
    parts = "".join(c if unicodedata.category(c)[0] in "LM" or c == "'" else " " for c in word)
    return any(
        part in get_cardinal_words() or part in get_ordinal_words()
        for part in parts.lower().split()
    )


@cache
def _get_negation_matcher(language: str, is_cased: bool) -> TermMatcher | None:
    if get_primary_language(language) != "en":
        return None
    cases = (str, str.upper, str.capitalize) if is_cased else (str,)
    return TermMatcher(case(word) for word in _NEGATIONS for case in cases)


def _count_negations(utterance: Utterance, transcript: ScoredTranscript) -> Count:
    scorer = transcript.scorer
    matcher = _get_negation_matcher(scorer.language, scorer.normalizer == "none")
    return (
        count_occurrences(matcher.find_occurrences(transcript.score, scorer)) if matcher else (0, 0)
    )


def create_keyword_metric(terms: Sequence[str]) -> Metric:
    matcher = TermMatcher(terms)
    return Metric(
        "keywords",
        lambda _, transcript: count_occurrences(
            matcher.find_occurrences(transcript.score, transcript.scorer)
        ),
        applies_without_total=lambda scorer: bool(terms),
    )


def count_occurrences(matches: Sequence[tuple[str, Occurrence]]) -> tuple[list[str], int]:
    """Return the deleted and inserted terms, and the count of terms in the reference."""
    if not matches:
        return [], 0
    items = [item for _, item in matches]
    # By position, so that terms which overlap there count once.
    deleted = {item.position: " ".join(item.term) for item in items if not item.is_recognized}
    errors = [describe_confusion(term, "") for term in deleted.values()]
    errors += [describe_confusion("", " ".join(i.term)) for i in items if i.position is None]
    return errors, len({item.position for item in items} - {None})


def describe_confusion(reference: str, hypothesis: str) -> str:
    texts = [quote_text(text, _MAX_QUOTE_LENGTH) for text in (reference, hypothesis) if text]
    if reference and hypothesis:
        return " -> ".join(texts)
    return f"{texts[0]} {'deleted' if reference else 'inserted'}"


WER = Metric("wer", _count_word_errors, label="WER")
CER = Metric("cer", _count_character_errors, label="CER")
HALLUCINATION_RATE = Metric(
    "hallucination-rate",
    lambda _, transcript: (min(transcript.score.errors, 1), 1),
    label="hallucination rate",
)
"""Replaces the WER, which is undefined on a data set with no speech."""
GUARDS = (
    Metric("hallucinations", _count_hallucinations),
    Metric("catastrophic-failures", _count_catastrophic_failures),
    Metric("text-on-no-speech", _count_text_on_no_speech),
    Metric("numbers", _count_numbers),
    Metric(
        "negations",
        _count_negations,
        applies_without_total=lambda scorer: get_primary_language(scorer.language) == "en",
    ),
)
"""With `keywords`, these count the costly errors that WER hides, and guard every gate."""


def get_known_metrics(keywords: Sequence[str]) -> dict[str, Metric]:
    """Return the metrics that can be selected by name."""
    return {m.name: m for m in (WER, CER, *GUARDS, create_keyword_metric(keywords))}
