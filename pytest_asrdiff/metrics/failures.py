"""Detecting catastrophic failures and hallucinations, which barely move a pooled WER."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise

from pytest_asrdiff.metrics.scoring import Score

EMPTY_OUTPUT = "empty output"
TEXT_ON_SILENCE = "text on silence"
REPETITION_LOOP = "a repetition loop"
WRONG_SCRIPT = "the wrong script"
DELETION_RUN = "a long run of deletions"

_MIN_DELETION_RUN = 8
# Of the reference's bytes. With more hypothesis text, the span was misrecognised, not skipped.
_MAX_GAP_TEXT_FRACTION = 0.25
_MIN_HALLUCINATED_WORDS = 2
# A word split in three adds words and no text. Bytes weigh a CJK character as three letters.
_MIN_HALLUCINATED_BYTES = 7
_MIN_REPEATS = 3
_MIN_LOOPED_WORDS = 4
_MIN_LOOPED_CHARACTERS = 30
_MAX_LOOP_PERIOD = 20
# Japanese mixes these freely.
_SCRIPT_ALIASES = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK"}


def classify_failure(score: Score) -> str | None:
    """Return the kind of catastrophic failure, if there is one."""
    counts = score.counts
    if not counts.errors:
        return None
    if not counts.words:
        return TEXT_ON_SILENCE
    if not score.normalized_hypothesis:
        return EMPTY_OUTPUT
    if _has_wrong_script(score):
        return WRONG_SCRIPT
    if _has_loop(score):
        return REPETITION_LOOP
    return DELETION_RUN if count_deletion_runs(score) else None


def find_hallucinations(score: Score) -> list[str]:
    """Return the hallucinated text: each run of extra words, a loop, or any text on no speech."""
    if not (score.errors and score.words):
        return [score.normalized_hypothesis] * bool(score.errors)
    runs = _iterate_error_runs(score) if score.insertions >= _MIN_HALLUCINATED_WORDS else ()
    texts = [
        " ".join(hypothesis)
        for reference, hypothesis, _ in runs
        if len(hypothesis) - len(reference) >= _MIN_HALLUCINATED_WORDS
        and _count_bytes(hypothesis) - _count_bytes(reference) >= _MIN_HALLUCINATED_BYTES
    ]
    return texts or [score.normalized_hypothesis] * _has_loop(score)


def _find_unsupported_bigrams(score: Score) -> Iterator[tuple[str, str]]:
    """Yield the wrong bigrams that may be a stock phrase, each with the text that it replaced.

    A phrase added beside a deletion aligns as substitutions, so runs at a boundary count too.
    """
    for reference, hypothesis, is_boundary in _iterate_error_runs(score) if score.errors else ():
        if is_boundary or len(hypothesis) > len(reference):
            for first, second in dict.fromkeys(pairwise(hypothesis)):
                if first != second:
                    yield f"{first} {second}", " ".join(reference)


def count_deletion_runs(score: Score) -> int:
    if score.deletions < _MIN_DELETION_RUN:
        return 0
    # The alignment may match a stray "the" inside a gap, so one match doesn't end it.
    return sum(
        len(reference) - len(hypothesis) >= _MIN_DELETION_RUN
        and _count_bytes(hypothesis) <= _MAX_GAP_TEXT_FRACTION * _count_bytes(reference)
        for reference, hypothesis, _ in _iterate_error_runs(score, min_match_length=2)
    )


def _iterate_error_runs(
    score: Score, min_match_length: int = 1
) -> Iterator[tuple[Sequence[str], Sequence[str], bool]]:
    """Yield both sides' words between matches, and whether they start or end the utterance.

    Equally short alignments differ only within such a run.
    """
    reference, hypothesis = score.reference_words, score.hypothesis_words
    reference_start = hypothesis_start = 0
    for match in score.alignment.edits.as_matching_blocks():
        if not 0 < match.size < min_match_length:  # The last block is empty.
            is_boundary = not (reference_start and match.size)
            yield (
                reference[reference_start : match.a],
                hypothesis[hypothesis_start : match.b],
                is_boundary,
            )
            reference_start, hypothesis_start = match.a + match.size, match.b + match.size


def _count_bytes(words: Sequence[str]) -> int:
    return len("".join(words).encode(errors="replace"))


def _has_wrong_script(score: Score) -> bool:
    reference, hypothesis = score.normalized_reference, score.normalized_hypothesis
    if reference.isascii() and hypothesis.isascii():
        return False
    expected = {_get_script(letter) for letter in reference if letter.isalpha()}
    is_expected = Counter(
        _get_script(letter) in expected for letter in hypothesis if letter.isalpha()
    )
    return bool(expected) and is_expected[False] > is_expected[True]


@cache
def _get_script(letter: str) -> str:
    name = unicodedata.name(unicodedata.normalize("NFKC", letter)[0], "").partition(" ")[0]
    return _SCRIPT_ALIASES.get(name, name)


def _has_loop(score: Score) -> bool:
    reference, hypothesis = score.normalized_reference, score.normalized_hypothesis
    if score.counts.insertions + score.counts.substitutions >= _MIN_LOOPED_WORDS and (
        _count_repeats(hypothesis.split()) - _count_repeats(reference.split()) >= _MIN_LOOPED_WORDS
    ):
        return True
    # A loop inside one word, as in "noooooo", is a single word error.
    return score.counts.character_errors >= _MIN_LOOPED_CHARACTERS and any(
        len(word) > _MIN_LOOPED_CHARACTERS and _count_repeats(word) >= _MIN_LOOPED_CHARACTERS
        for word in hypothesis.split()
    )


def _count_repeats(items: Sequence[str]) -> int:
    """Return the length of the longest run of items that repeats the items before it."""
    if len(items) - len(set(items)) < _MIN_LOOPED_WORDS:
        return 0
    max_run = 0
    for period in range(1, min(_MAX_LOOP_PERIOD, len(items) // _MIN_REPEATS) + 1):
        run = 0
        for previous, item in zip(items, items[period:], strict=False):
            run = run + 1 if previous == item else 0
            if run > max_run and run >= (_MIN_REPEATS - 1) * period:
                max_run = run
    return max_run


def count_stock_phrases(scores: Iterable[Score]) -> Counter[str]:
    """Count each wrong bigram. Repeated substitutions for the same text count once."""
    counts: Counter[str] = Counter()
    confusions = set()
    for score in scores:
        for bigram, replaced in _find_unsupported_bigrams(score):
            counts[bigram] += (bigram, replaced) not in confusions
            if replaced:
                confusions.add((bigram, replaced))
    return counts
