"""The criteria that fail a measured rate.

A limit from the user applies to the rate itself, and a default limit needs significance on a small
sample. Where neither is enforced, a check still fails on a recognition failure: hypotheses that
are almost unrelated to their references.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence, Sized
from random import Random
from typing import Literal

from rapidfuzz.distance import Levenshtein
from scipy.special import bdtrc

from pytest_asrdiff.checks.evaluation import Evaluation
from pytest_asrdiff.config.settings import Settings, get_primary_language
from pytest_asrdiff.datasets.corpus import DEFAULT_SAMPLE_SIZE
from pytest_asrdiff.formatting import format_count, quote_text
from pytest_asrdiff.metrics.scoring import Score
from pytest_asrdiff.metrics.token_units import has_unspaced_script
from pytest_asrdiff.stats.jackknife import Estimate

type LimitStatus = Literal["within", "exceeded", "unenforced"]

UNENFORCED_NOTE = (
    "The excess over the default limit is not significant at this sample size: measured only."
)
_MAX_P_VALUE = 0.01

# Thresholds of a recognition failure.
# Unrelated English texts match in 2% to 7% of their words, more as they get longer.
_MIN_MATCH_RATE = 0.20
_MIN_WORDS = 6
# The threshold is halved at this many utterances, since a good model can fail a few by chance.
_HALF_THRESHOLD_UTTERANCES = 3
_WORDS_PER_UTTERANCE = 20
# A small vocabulary matches by chance, so up to this rate it is compared with shuffled pairs.
_MAX_CHANCE_RATE = 0.55
_MIN_GAIN_OVER_CHANCE = 0.10
_MIN_SHUFFLED_PAIRS, _MAX_SHUFFLED_PAIRS = 10, 500
# Output is constant if this fraction of utterances share a hypothesis. It must also be wrong for a
# number and a fraction of them, since a good model repeats itself where the references do.
_MIN_CONSTANT_FRACTION = 0.95
_MIN_CONSTANT_MISMATCHES, _MIN_CONSTANT_MISMATCH_FRACTION = 4, 0.10
# Among many languages, a good model would fail a smaller sample by chance.
_MIN_LANGUAGE_SAMPLE_SIZE = 5


class StatisticalLimit(float):
    """A default limit on a small sample: only a statistically significant excess fails.

    A plain float, such as a limit that the user sets, applies to the measured rate.
    """


def get_limit(
    settings: Settings, option: str, sample: Sized, default: float | None = None
) -> float:
    """Defaults are calibrated on the default sample size, and need significance below it."""
    limit: float = getattr(settings, option) if default is None else default
    is_exact = option in settings.explicit or len(sample) >= DEFAULT_SAMPLE_SIZE
    return limit if is_exact else StatisticalLimit(limit)


def get_corpus_limit(
    settings: Settings, option: str, default: float, sample: Sized
) -> float | None:
    """As `get_limit`, for an option whose `default` holds on the built-in corpus alone."""
    limit: float | None = getattr(settings, option)
    if limit is None and uses_built_in_corpus(settings):
        return get_limit(settings, option, sample, default)
    return limit


def uses_built_in_corpus(settings: Settings) -> bool:
    return settings.baseline is None and settings.corpus is None and settings.data is None


def runs_beside_gate(settings: Settings, *limits: str) -> bool:
    """With a baseline the gate decides: testing every utterance would defeat early stopping."""
    return settings.baseline is None or not settings.explicit.isdisjoint(limits)


def explain_missing_model(settings: Settings, option: str) -> str | None:
    if all(spec.kind in ("column", "recorded") for spec in settings.asr):
        return "It generates audio: select an ASR that runs a model"
    return None


def is_strict(limit: float | None) -> bool:
    return limit is not None and not isinstance(limit, StatisticalLimit)


def compare_with_limit(rate: float, limit: float | None, *, significant: bool) -> LimitStatus:
    """`significant` is whether the sample shows that the true rate is over `limit`."""
    if limit is None:
        return "unenforced"
    if rate <= limit:
        return "within"
    return "exceeded" if significant or is_strict(limit) else "unenforced"


def compare_estimate(estimate: Estimate, limit: float | None) -> LimitStatus:
    significant = limit is not None and estimate.interval[0] > limit
    return compare_with_limit(estimate.value, limit, significant=significant)


def compare_count(count: int, total: int, limit: float | None) -> LimitStatus:
    """Compare `count / total` independent events, by an exact binomial test."""
    significant = limit is not None and bool(bdtrc(count - 1, total, limit) <= _MAX_P_VALUE)
    return compare_with_limit(count / total, limit, significant=significant)


def describe_recognition_failure(evaluation: Evaluation) -> str | None:
    """Return a message if the hypotheses are almost unrelated to the references, else None.

    That covers empty and constant output, the wrong language and mismatched ids, in the whole set
    or in one of its languages. `evaluation` should have one token unit. A set with no reference
    words gives None.
    """
    parts = {"": evaluation, **_split_by_language(evaluation)}
    for scope, part in parts.items():
        if evidence := _describe_low_match_rate(part) or _describe_constant_output(part):
            return (
                f"{evaluation.asr} has a recognition failure{scope}: {evidence} "
                f"(WER {part.counts.wer:.1%}). Check the model, its language, and that ids pair "
                "each hypothesis with the right reference."
            )
    return None


def _split_by_language(evaluation: Evaluation) -> dict[str, Evaluation]:
    """Return the languages that are large enough to judge, keyed by a phrase for the message."""
    indices: defaultdict[str | None, list[int]] = defaultdict(list)
    for index, utterance in enumerate(evaluation.utterances):
        indices[utterance.language and get_primary_language(utterance.language)].append(index)
    if len(indices) < 2:
        return {}
    return {
        f" in the language {language!r}"
        if language
        else " in the utterances with no language": part
        for language, selected in indices.items()
        if _get_sample_size(part := evaluation.select(selected)) >= _MIN_LANGUAGE_SAMPLE_SIZE
    }


def _select_speech_scores(evaluation: Evaluation) -> list[Score]:
    return [score for score in evaluation.scores if score.counts.words]


def _get_sample_size(evaluation: Evaluation) -> float:
    return max(
        len(_select_speech_scores(evaluation)), evaluation.counts.words / _WORDS_PER_UTTERANCE
    )


def _describe_constant_output(evaluation: Evaluation) -> str | None:
    scores = _select_speech_scores(evaluation)
    hypotheses = Counter(score.normalized_hypothesis for score in scores)
    mode = max(hypotheses, key=hypotheses.__getitem__, default="")
    repeats = [score for score in scores if score.normalized_hypothesis == mode]
    reference_count = len({score.normalized_reference for score in repeats})
    min_mismatches = max(_MIN_CONSTANT_MISMATCHES, _MIN_CONSTANT_MISMATCH_FRACTION * len(scores))
    if (
        reference_count < 2
        or len(repeats) < _MIN_CONSTANT_FRACTION * len(scores)
        or sum(score.errors > 0 for score in repeats) < min_mismatches
    ):
        return None
    return (
        f"it returns {quote_text(repeats[0].hypothesis)} for {len(repeats):,} of "
        f"{format_count(len(scores), 'utterance')}, which have {reference_count:,} distinct "
        "references"
    )


def _describe_low_match_rate(evaluation: Evaluation) -> str | None:
    counts, scores = evaluation.counts, _select_speech_scores(evaluation)
    if counts.words < _MIN_WORDS:
        return None
    # Where the normaliser doesn't split an unspaced script, a word is a whole sentence.
    if counts.cer < 0.5 and any(has_unspaced_script(s.normalized_reference) for s in scores):
        return None
    match_rate = sum(map(_count_score_matches, scores)) / counts.words
    sample_size = _get_sample_size(evaluation)
    threshold = _MIN_MATCH_RATE * sample_size / (sample_size + _HALF_THRESHOLD_UTTERANCES)
    if match_rate >= threshold and not (match_rate <= _MAX_CHANCE_RATE and _is_at_chance(scores)):
        return None
    chance = ", which is chance level" if match_rate >= threshold else ""
    return f"{match_rate:.0%} of {format_count(counts.words, 'word')} match{chance}"


def _count_matches(reference_length: int, hypothesis_length: int, errors: int) -> float:
    """Discount matches by the excess length of the hypothesis, since a long one has many."""
    return reference_length * (1 - errors / max(reference_length, hypothesis_length))


def _count_score_matches(score: Score) -> float:
    counts = score.counts
    length = counts.words - counts.deletions + counts.insertions
    return _count_matches(counts.words, length, counts.errors)


def _is_at_chance(scores: Sequence[Score]) -> bool:
    """Whether hypotheses match other utterances' references about as well as the paired ones."""
    sample = Random(0).sample(scores, min(len(scores), _MAX_SHUFFLED_PAIRS))
    pairs = [
        (score, other)
        for score, other in zip(sample, [*sample[1:], sample[0]], strict=True)
        if score.normalized_reference != other.normalized_reference
    ]
    if len(pairs) < _MIN_SHUFFLED_PAIRS:
        return False
    shuffled_matches = 0.0
    for score, other in pairs:
        reference, hypothesis = score.reference_words, other.hypothesis_words
        errors = Levenshtein.distance(reference, hypothesis)
        shuffled_matches += _count_matches(len(reference), len(hypothesis), errors)
    matches = sum(_count_score_matches(score) for score, _ in pairs)
    return matches - shuffled_matches <= _MIN_GAIN_OVER_CHANCE * matches
