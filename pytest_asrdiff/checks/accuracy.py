"""The accuracy check: one ASR's WER, boundary errors and other metrics, against limits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import NamedTuple

import msgspec

from pytest_asrdiff.checks.base import (
    Check,
    Reason,
    Result,
    merge_results,
    require_one_token_unit,
    validate_rate,
)
from pytest_asrdiff.checks.evaluation import (
    Evaluation,
    Measurement,
    as_utterances,
    estimate_interval,
    evaluate_source,
    is_no_speech,
    require_asr,
    require_total,
    require_words,
    resolve_metric,
    tag_token_units,
)
from pytest_asrdiff.checks.limits import (
    UNENFORCED_NOTE,
    LimitStatus,
    StatisticalLimit,
    compare_count,
    compare_with_limit,
    describe_recognition_failure,
    get_corpus_limit,
    get_limit,
    is_strict,
    runs_beside_gate,
    uses_built_in_corpus,
)
from pytest_asrdiff.checks.sections import Block, Rows, RowType, Section, Table
from pytest_asrdiff.formatting import (
    escape_controls,
    format_count,
    format_list,
    format_percent_range,
    quote_text,
)
from pytest_asrdiff.metrics.metric import Metric
from pytest_asrdiff.metrics.scoring import Counts, Score
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.types import Transcript, Utterance

_MAX_UTTERANCES_SHOWN = 3
_MIN_REPEATED_INSERTIONS = 3
# Calibrated on the built-in corpus, and not valid on other data.
_BUILT_IN_MAX_WER = 0.15


class MetricScore(msgspec.Struct, frozen=True):
    """One metric of one ASR on one data set."""

    asr: str
    set: str
    metric: str
    errors: int
    total: int
    value: float
    interval: tuple[float, float]


class BoundaryErrors(NamedTuple):
    """The utterances that have a deletion or an insertion at one boundary."""

    boundary: str
    """`start` or `end`."""
    deletions: int
    insertions: Counter[str]
    """By inserted phrase."""

    @property
    def utterance_count(self) -> int:
        return self.deletions + self.insertions.total()


@dataclass(frozen=True, kw_only=True, repr=False)
class AccuracyResult(Result):
    """The result of `assert_heard`. `scores` and `transcripts` have an item for each utterance."""

    check = "accuracy"
    evaluation: Evaluation

    @property
    def scores(self) -> list[Score]:
        return list(self.evaluation.scores)

    @property
    def transcripts(self) -> list[Transcript]:
        return [Transcript(t.text, t.words) for t in self.evaluation.transcripts]

    @property
    def rates(self) -> dict[str, float]:
        """The pooled rate of each requested metric, by name."""
        require_one_token_unit(self)
        return {row.metric: row.value for row in self.rows.select(MetricScore)}

    @property
    def counts(self) -> Counts:
        require_one_token_unit(self)
        return self.evaluation.counts

    @property
    def wer(self) -> float:
        return self.counts.wer

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% CI of `wer`."""
        require_one_token_unit(self)
        require_words(self.evaluation)
        return self.evaluation.interval


class _Outcome(NamedTuple):
    """The outcome of one of the check's criteria."""

    cause: Reason | None
    lines: list[str]
    has_limit: bool
    measurement: Measurement | None = None
    """Ranks the utterances that a failure shows. By default, word errors do."""


def check_accuracy(
    asr: ASR,
    speech: Utterance | Iterable[Utterance],
    *,
    max_wer: float | None,
    max_ragged: float | None,
    max_rates: Mapping[Metric, float | None] = {},
) -> AccuracyResult:
    validate_rate("max_wer", max_wer)
    validate_rate("max_ragged", max_ragged)
    for limit in max_rates.values():
        validate_rate("max_rate", limit)
    evaluation = evaluate_source(require_asr(asr), as_utterances(speech))
    for metric in max_rates:
        require_total(evaluation, metric, evaluation.measure_metric(metric))
    parts = tag_token_units(asr.session, evaluation.utterances).split(evaluation)
    results = {unit: _judge_part(p, max_wer, max_ragged, max_rates) for unit, p in parts.items()}
    return replace(merge_results(results), evaluation=evaluation)


def _judge_part(
    evaluation: Evaluation,
    max_wer: float | None,
    max_ragged: float | None,
    max_rates: Mapping[Metric, float | None],
) -> AccuracyResult:
    judge_words = _judge_no_speech if is_no_speech(evaluation.utterances) else _judge_speech
    word_outcome = judge_words(evaluation, max_wer, max_ragged)
    judged_metrics = [_judge_metric(evaluation, *item) for item in max_rates.items()]
    # The run's summary quotes the first line, so a failure leads, or else an enforced limit.
    outcomes = [word_outcome, *(outcome for _, outcome in judged_metrics)]
    outcomes.sort(key=lambda o: (o.cause != "over_limit", not o.cause, not o.has_limit))
    cause, _, _, measurement = outcomes[0]
    lines = [line for outcome in outcomes for line in outcome.lines]
    if cause:
        lines += _format_worst_utterances(evaluation, measurement)
    return AccuracyResult.from_cause(
        cause,
        lines,
        has_limit=any(outcome.has_limit for outcome in outcomes),
        rows=Rows(row for row, _ in judged_metrics),
        evaluations=[evaluation],
        evaluation=evaluation,
    )


def _format_worst_utterances(
    evaluation: Evaluation, measurement: Measurement | None
) -> Iterator[str]:
    errors, _, descriptions = measurement or Measurement(evaluation.errors, evaluation.words, {})
    for index in nlargest(_MAX_UTTERANCES_SHOWN, range(len(errors)), key=errors.item):
        if errors[index]:
            yield f"\n{evaluation.format_utterance(index)}"
        if index in descriptions:
            yield f"  errors: {escape_controls(format_list(descriptions[index]))}"


def _judge_metric(
    evaluation: Evaluation, metric: Metric, limit: float | None
) -> tuple[MetricScore, _Outcome]:
    measurement = evaluation.measure_metric(metric)
    errors, totals, _ = measurement
    row = MetricScore(
        asr=evaluation.asr,
        set=evaluation.dataset_name,
        metric=metric.name,
        errors=int(errors.sum()),
        total=int(totals.sum()),
        value=measurement.rate,
        # One token unit may have no total. Its rate is then its count of errors.
        interval=estimate_interval(errors, totals, evaluation.clusters)
        if totals.any()
        else (measurement.rate, measurement.rate),
    )
    status = compare_with_limit(row.value, limit, significant=True)
    line = (
        f"{row.asr}: {metric} {_format_rate(evaluation, row.value, row.interval, limit, status)}. "
        f"{format_count(row.errors, 'error')} in {row.total:,}."
    )
    cause: Reason | None = "over_limit" if status == "exceeded" else None
    return row, _Outcome(cause, [line], limit is not None, measurement)


def _judge_speech(
    evaluation: Evaluation, max_wer: float | None, max_ragged: float | None
) -> _Outcome:
    require_words(evaluation)
    counts, total = evaluation.counts, len(evaluation.scores)
    significant = isinstance(max_wer, StatisticalLimit) and evaluation.interval[0] > max_wer
    status = compare_with_limit(counts.wer, max_wer, significant=significant)
    has_limit = status != "unenforced" or is_strict(max_ragged)
    summary = _format_wer(evaluation, max_wer, status)
    boundaries = [] if max_ragged is None else count_boundary_errors(evaluation.scores)
    boundaries = [errors for errors in boundaries if _exceeds_limit(errors, total, max_ragged)]
    lines = [
        f"{evaluation.asr}: {errors.utterance_count:,} of {format_count(total, 'utterance')} "
        f"{errors.boundary} in a deletion or insertion, over the limit of {max_ragged:.0%}."
        for errors in boundaries
    ]
    failure = describe_recognition_failure(evaluation) if status == "unenforced" else None
    if status == "exceeded" or failure or boundaries:
        lines += describe_symptoms(evaluation, boundaries)
    if status == "exceeded":
        return _Outcome("over_limit", [summary, *lines], has_limit)
    if failure:
        return _Outcome("recognition_failure", [failure, *lines, summary], has_limit)
    return _Outcome("boundary_errors" if boundaries else None, [*lines, summary], has_limit)


def _judge_no_speech(
    evaluation: Evaluation, max_wer: float | None, max_ragged: float | None
) -> _Outcome:
    """There is no WER: any word exceeds a WER limit, and is an insertion at a boundary."""
    count, total = sum(score.errors > 0 for score in evaluation.scores), len(evaluation.scores)
    limit = max_ragged if max_wer is None else 0
    failed = limit is not None and count / total > limit
    line = (
        f"{evaluation.asr} returned text for {count:,} of {format_count(total, 'utterance')} "
        f"without speech ({format_count(evaluation.counts.errors, 'inserted word')})"
    )
    line += f", over the limit of {limit:.0%} of utterances." if failed else "."
    has_limit = not count or max_wer is not None or is_strict(max_ragged)
    return _Outcome("over_limit" if failed else None, [line], has_limit)


def _format_wer(evaluation: Evaluation, max_wer: float | None, status: LimitStatus) -> str:
    counts = evaluation.counts
    errors = f"{format_count(counts.errors, 'error')} in {format_count(counts.words, 'word')}"
    if max_wer == 0:
        return f"{evaluation.asr} made {errors}."
    rate = _format_rate(evaluation, counts.wer, evaluation.interval, max_wer, status)
    note = f" {UNENFORCED_NOTE}" if max_wer is not None and status == "unenforced" else ""
    return (
        f"{evaluation.asr}: WER {rate}. {errors}: "
        f"{format_count(counts.substitutions, 'substitution')}, "
        f"{format_count(counts.deletions, 'deletion')}, "
        f"{format_count(counts.insertions, 'insertion')}.{note}"
    )


def _format_rate(
    evaluation: Evaluation,
    rate: float,
    interval: tuple[float, float],
    limit: float | None,
    status: LimitStatus,
) -> str:
    text = f"{rate:.1%}"
    if evaluation.clusters.indices.any():  # A single cluster has no meaningful CI.
        text += f" (95% CI {format_percent_range(interval)})"
    if limit is None:
        return f"{text}, with no limit set"
    return f"{text}, {'within' if status == 'within' else 'over'} the limit of {limit:.1%}"


def count_boundary_errors(scores: Sequence[Score]) -> list[BoundaryErrors]:
    deletions: Counter[str] = Counter()
    insertions: dict[str, Counter[str]] = {"end": Counter(), "start": Counter()}
    for score in scores:
        if score.deletions or score.insertions:
            start, end = score.alignment.boundary_surplus
            spans = [("start", start, slice(start)), ("end", end, slice(-end, None))]
            for boundary, surplus, span in spans:
                if surplus < 0:
                    deletions[boundary] += 1
                elif surplus > 0:
                    insertions[boundary][" ".join(score.hypothesis_words[span])] += 1
    return [BoundaryErrors(name, deletions[name], phrases) for name, phrases in insertions.items()]


def _exceeds_limit(errors: BoundaryErrors, total: int, limit: float | None) -> bool:
    # The same insertion in every utterance is not chance, even on a small sample.
    if max(errors.insertions.values(), default=0) == total >= _MIN_REPEATED_INSERTIONS:
        return compare_with_limit(1, limit, significant=True) == "exceeded"
    return compare_count(errors.utterance_count, total, limit) == "exceeded"


def describe_symptoms(evaluation: Evaluation, boundaries: Sequence[BoundaryErrors]) -> list[str]:
    """Suggest the fault of a failed ASR from the pattern of its errors."""
    scores, counts, total = evaluation.scores, evaluation.counts, len(evaluation.scores)
    if total == 1:
        return []
    mode, mode_count = Counter(score.hypothesis_words for score in scores).most_common(1)[0]
    if mode_count > total / 2:
        scope = f"{mode_count:,} of {total:,} utterances"
        if not mode:
            return [f"The transcript is empty for {scope}."]
        if len({score.reference for score in scores}) > total / 2 + 1:
            return [f"The transcript is identical for {scope}: {quote_text(' '.join(mode))}."]
    symptoms = []
    # Capped, since corrupt audio can also cause loops, whose insertions dominate the counts.
    indel_count = min(max(counts.deletions, counts.insertions), counts.words / 4)
    if counts.substitutions >= max(indel_count, counts.words / 10):
        symptoms.append(
            f"Substitutions dominate ({counts.substitutions:,}), as when audio is corrupt or too "
            "fast. Check the sample rate: backends receive 16 kHz."
        )
    for boundary, deletions, insertions in boundaries:
        scope = f"of {total:,} utterances {boundary} in"
        if deletions > 2 * insertions.total():
            symptoms.append(
                f"The {'last' if boundary == 'end' else 'first'} word is deleted: {deletions:,} "
                f"{scope} a deletion. Check whether the audio or the transcript is truncated."
            )
        elif insertions.total() > 2 * deletions:
            phrase, count = insertions.most_common(1)[0]
            symptoms.append(
                f"Extra words are {'appended' if boundary == 'end' else 'prepended'}: "
                f"{insertions.total():,} {scope} an insertion, {count:,} of them "
                f"{quote_text(phrase)}."
            )
    return symptoms


def test_accuracy(session: Session, asr: ASR, utterances: Sequence[Utterance]) -> Iterator[Result]:
    settings = session.settings
    # Good models have boundary errors on other data, so there the default needs significance.
    sample = utterances if uses_built_in_corpus(settings) else ()
    yield check_accuracy(
        asr,
        utterances,
        max_wer=get_corpus_limit(settings, "max_wer", _BUILT_IN_MAX_WER, utterances),
        max_ragged=get_limit(settings, "max_ragged", sample),
        max_rates=_resolve_limits(session),
    )


def _resolve_limits(session: Session) -> dict[Metric, float]:
    limits: dict[Metric, float] = {}
    for name, limit in session.settings.max_rate.items():
        metric = resolve_metric(session, name, "max_rate")
        # Two spellings, such as cer and CER, must not let the looser limit win.
        limits[metric] = min(limit, limits.get(metric, limit))
    return limits


def _render_section(rows: Rows) -> Iterator[Block]:
    cells = [
        (
            row.asr,
            row.set,
            row.metric,
            f"{row.value:.1%}",
            format_percent_range(row.interval),
            f"{row.errors:,} of {row.total:,}",
        )
        for row in rows.select(MetricScore)
    ]
    yield Table("Metrics", ("ASR", "set", "metric", "rate", "95% CI", "errors"), cells)


_ROW_TYPE = RowType("metrics", MetricScore, junit_name=lambda row: (row.asr, row.set, row.metric))
CHECK = Check(
    test=test_accuracy,
    is_enabled=lambda session: (
        _resolve_limits(session) or runs_beside_gate(session.settings, "max_wer", "max_ragged")
    ),
    limits=("max_wer", "max_ragged", "max_rate"),
    section=Section("metrics", "Metrics", _render_section, [_ROW_TYPE], order=25),
)
