"""The assertions, and their measuring counterparts.

Both forms run a check, record it for the report and return its result. An `assert_*` also raises
`CheckFailed` unless the verdict is `pass`. Rates and their limits are fractions.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import EllipsisType

import numpy as np

from pytest_asrdiff.audio.perturbation import Perturbation
from pytest_asrdiff.checks.accuracy import AccuracyResult, check_accuracy
from pytest_asrdiff.checks.base import record_result, require_pass, resolve_margin
from pytest_asrdiff.checks.baseline import Baseline, require_baseline
from pytest_asrdiff.checks.bias import BiasResult, run_bias_test
from pytest_asrdiff.checks.bias.measurement import BiasMetric, BiasTest
from pytest_asrdiff.checks.differential import AgreementResult, check_agreement
from pytest_asrdiff.checks.evaluation import as_list, as_utterances, require_asr, resolve_metric
from pytest_asrdiff.checks.groups import Bins
from pytest_asrdiff.checks.invariance import (
    AudioInputs,
    InvarianceResult,
    as_audio_utterances,
    check_invariance,
    check_joining,
)
from pytest_asrdiff.checks.keywords import KeywordResult, check_keywords
from pytest_asrdiff.checks.metamorphic import MetamorphicResult, check_metamorphic
from pytest_asrdiff.checks.regression import RegressionResult, run_gate
from pytest_asrdiff.checks.robustness import (
    RepeatabilityResult,
    SilenceResult,
    check_repeatability,
    check_silence,
)
from pytest_asrdiff.checks.speed import SpeedResult, check_speed
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.metrics.metric import Metric
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.text_transforms.base import Case
from pytest_asrdiff.types import Utterance

__tracebackhide__ = True


type Speech = Utterance | Iterable[Utterance]


def measure_heard(
    asr: ASR,
    speech: Speech,
    *,
    max_wer: float | EllipsisType | None = ...,
    max_ragged: float | None = None,
    metric: Metric | str | None = None,
    max_rate: float | None = 0,
) -> AccuracyResult:
    """Like `assert_heard`, but return the result whatever its verdict."""
    if metric is None and max_rate != 0:
        raise SettingError(f"max_rate={max_rate!r} limits a metric. Add metric=, or use max_wer=.")
    max_rates = {} if metric is None else {resolve_metric(get_session(), metric): max_rate}
    if max_wer is ...:
        max_wer = None if max_rates else 0
    return record_result(
        check_accuracy(asr, speech, max_wer=max_wer, max_ragged=max_ragged, max_rates=max_rates)
    )


def assert_heard(
    asr: ASR,
    speech: Speech,
    *,
    max_wer: float | EllipsisType | None = ...,
    max_ragged: float | None = None,
    metric: Metric | str | None = None,
    max_rate: float | None = 0,
) -> AccuracyResult:
    """Assert that `asr` transcribes `speech` within an error limit: by default, with no errors.

    Args:
        asr: The ASR under test.
        speech: One utterance, or several.
        max_wer: The limit on the pooled WER, or None for no limit. The default is 0, or None if
            `metric` is given.
        max_ragged: The limit on the fraction of utterances with a boundary error: a deletion or an
            insertion at the start, or at the end.
        metric: Another metric to limit: a `Metric`, a name such as "cer", or "py:MODULE:NAME".
        max_rate: The limit on `metric`, or None to only measure it.
    """
    return require_pass(
        measure_heard(
            asr, speech, max_wer=max_wer, max_ragged=max_ragged, metric=metric, max_rate=max_rate
        )
    )


def measure_agreement(
    asrs: Iterable[ASR], speech: Speech, *, max_failure_rate: float | None = 0, confirm: bool = True
) -> AgreementResult:
    """Like `assert_agree`, but return the result whatever its verdict."""
    return record_result(
        check_agreement(asrs, speech, max_failure_rate=max_failure_rate, confirm=confirm)
    )


def assert_agree(
    asrs: Iterable[ASR], speech: Speech, *, max_failure_rate: float | None = 0, confirm: bool = True
) -> AgreementResult:
    """Assert that no ASR makes too many errors on words that another ASR gets right.

    Args:
        asrs: Two or more ASRs.
        speech: One utterance, or several.
        max_failure_rate: The limit on each ASR's corroborated errors, as a fraction of the
            reference words, or None to only measure. An error is corroborated if another ASR is
            correct at the same position.
        confirm: Whether to retry each error in a second voice. This ranks the findings, and does
            not change the verdict.
    """
    return require_pass(
        measure_agreement(asrs, speech, max_failure_rate=max_failure_rate, confirm=confirm)
    )


def measure_keywords(
    asr: ASR,
    speech: Speech,
    terms: Iterable[str] | None = None,
    *,
    min_recall: float | None = 1,
    max_insertions: int | None = 0,
) -> KeywordResult:
    """Like `assert_keywords`, but return the result whatever its verdict."""
    terms = get_session().keywords if terms is None else as_list(terms)
    return record_result(
        check_keywords(asr, speech, terms, min_recall=min_recall, max_insertions=max_insertions)
    )


def assert_keywords(
    asr: ASR,
    speech: Speech,
    terms: Iterable[str] | None = None,
    *,
    min_recall: float | None = 1,
    max_insertions: int | None = 0,
) -> KeywordResult:
    """Assert that each term is recognised where the reference has it, and is not inserted.

    Args:
        asr: The ASR under test.
        speech: One utterance, or several.
        terms: Words or phrases, which are normalised as references are. The default is
            --asr-keywords.
        min_recall: The minimum fraction of each term's occurrences to recognise, or None for no
            limit.
        max_insertions: The limit on the count of false insertions of each term, or None for no
            limit.
    """
    return require_pass(
        measure_keywords(asr, speech, terms, min_recall=min_recall, max_insertions=max_insertions)
    )


def measure_regression(
    asr: ASR,
    speech: Speech,
    *,
    baseline: Baseline | ASR | str | os.PathLike[str],
    margin: float | str | None = None,
    by: str | Iterable[str] | None = None,
    keywords: Iterable[str] | None = None,
    metric: Metric | str | Iterable[Metric | str] | None = None,
) -> RegressionResult:
    """Like `assert_no_regression`, but return the result whatever its verdict."""
    session = get_session()
    if isinstance(baseline, str | os.PathLike):
        baseline = require_baseline(session, Path(baseline))
    result = run_gate(
        session,
        require_asr(asr),
        as_utterances(speech),
        baseline,
        resolve_margin(margin),
        by=None if by is None else as_list(by),
        keywords=None if keywords is None else as_list(keywords),
        metrics=None if metric is None else as_list(metric),
    )
    return record_result(result)


def assert_no_regression(
    asr: ASR,
    speech: Speech,
    *,
    baseline: Baseline | ASR | str | os.PathLike[str],
    margin: float | str | None = None,
    by: str | Iterable[str] | None = None,
    keywords: Iterable[str] | None = None,
    metric: Metric | str | Iterable[Metric | str] | None = None,
) -> RegressionResult:
    """Assert that `asr` is not worse than a baseline, overall, in any slice or on a guard metric.

    Under --asr-update, the run's baseline is recorded instead.

    Args:
        asr: The candidate.
        speech: One utterance, or several.
        baseline: The `asr_baseline` fixture, the path of a baseline file, or another ASR.
        margin: The increase to tolerate, in any form that --asr-margin takes. The default is
            --asr-margin.
        by: Columns whose groups are gated as slices, in addition to --asr-group.
        keywords: Terms to guard, in addition to --asr-keywords. An empty list guards none.
        metric: The metrics to gate, in addition to --asr-metric: each a `Metric`, a name or
            "py:MODULE:NAME". With neither, WER is gated.
    """
    result = measure_regression(
        asr, speech, baseline=baseline, margin=margin, by=by, keywords=keywords, metric=metric
    )
    return require_pass(result)


def measure_speed(
    asr: ASR, speech: Speech, *, baseline: ASR, max_ratio: float = 1.2
) -> SpeedResult:
    """Like `assert_not_slower`, but return the result whatever its verdict."""
    return record_result(check_speed(asr, speech, baseline, max_ratio=max_ratio))


def assert_not_slower(
    asr: ASR, speech: Speech, *, baseline: ASR, max_ratio: float = 1.2
) -> SpeedResult:
    """Assert that `asr` takes at most `max_ratio` times as long as another ASR.

    Both transcribe every utterance, in alternating order and without the cache.

    Args:
        asr: The candidate.
        speech: One utterance, or several.
        baseline: The ASR to compare with. A baseline file has no timings.
        max_ratio: The limit on the ratio of total times. A pass needs the whole 95% CI within it.
    """
    return require_pass(measure_speed(asr, speech, baseline=baseline, max_ratio=max_ratio))


def measure_bias(
    asr: ASR,
    speech: Speech,
    *,
    by: str | Iterable[str] | None = None,
    bins: Bins | None = None,
    max_gap: float | None = None,
    baseline: Baseline | ASR | str | os.PathLike[str] | None = None,
    metric: BiasMetric | None = None,
    test: BiasTest | None = None,
    unit: str | None = None,
) -> BiasResult:
    """Like `assert_no_bias`, but return the result whatever its verdict."""
    result = run_bias_test(
        get_session(),
        require_asr(asr),
        as_utterances(speech),
        by=None if by is None else as_list(by),
        bins=bins,
        max_gap=max_gap,
        baseline=baseline,
        metric=metric,
        test=test,
        unit=unit,
    )
    return record_result(result)


def assert_no_bias(
    asr: ASR,
    speech: Speech,
    *,
    by: str | Iterable[str] | None = None,
    bins: Bins | None = None,
    max_gap: float | None = None,
    baseline: Baseline | ASR | str | os.PathLike[str] | None = None,
    metric: BiasMetric | None = None,
    test: BiasTest | None = None,
    unit: str | None = None,
) -> BiasResult:
    """Assert that no group's error rate differs significantly from that of the other groups.

    An argument that is None takes its option's value: --asr-group, --asr-bins, --asr-max-gap or
    --asr-bias-*.

    Args:
        asr: The ASR under test.
        speech: Utterances with the columns of `by`, from at least 5 speakers in each of two groups.
        by: A column, or several to test separately. "gender+accent" intersects two.
        bins: The bin edges of numeric columns, such as `{"age": [18, 60]}`.
        max_gap: The gap between two groups to tolerate.
        baseline: The `asr_baseline` fixture, the path of a baseline file, or another ASR. If given,
            assert only that no gap has widened. It excludes `max_gap` and `test`.
        metric: A `Metric`, a name such as "cer", or a function of the normalised reference and
            hypothesis that returns a number, higher for worse.
        test: "jackknife", "kruskal", "mannwhitney", or a function that takes one array per group
            and returns a p-value.
        unit: What the test treats as independent: "speaker" or "utterance".
    """
    result = measure_bias(
        asr,
        speech,
        by=by,
        bins=bins,
        max_gap=max_gap,
        baseline=baseline,
        metric=metric,
        test=test,
        unit=unit,
    )
    return require_pass(result)


def measure_metamorphic(
    asr: ASR,
    tts: TTS,
    cases: Case | Iterable[Case],
    *,
    max_broken: float | None = 0,
    max_missed: float | None = 0,
) -> MetamorphicResult:
    """Like `assert_metamorphic`, but return the result whatever its verdict."""
    return record_result(
        check_metamorphic(asr, tts, cases, max_broken=max_broken, max_missed=max_missed)
    )


def assert_metamorphic(
    asr: ASR,
    tts: TTS,
    cases: Case | Iterable[Case],
    *,
    max_broken: float | None = 0,
    max_missed: float | None = 0,
) -> MetamorphicResult:
    """Assert that a change to a sentence is recognised, and that its unchanged words still are.

    Args:
        asr: The ASR under test.
        tts: The voice that synthesises the source and the follow-up.
        cases: One result of a text transformation, such as `transform.tense(text)`, or several.
        max_broken: The limit on unchanged words that are wrong in the follow-up, as a fraction of
            those that are correct in the source, or None for no limit.
        max_missed: The limit on the fraction of cases whose change is not recognised, or None for
            no limit.
    """
    return require_pass(
        measure_metamorphic(asr, tts, cases, max_broken=max_broken, max_missed=max_missed)
    )


def measure_invariance(
    asr: ASR, speech: AudioInputs, *, under: Perturbation, max_increase: float | None = 0
) -> InvarianceResult:
    """Like `assert_invariant`, but return the result whatever its verdict."""
    return record_result(check_invariance(asr, speech, under, max_increase=max_increase))


def assert_invariant(
    asr: ASR, speech: AudioInputs, *, under: Perturbation, max_increase: float | None = 0
) -> InvarianceResult:
    """Assert that a perturbation of the audio adds at most `max_increase` to the pooled WER.

    Args:
        asr: The ASR under test.
        speech: Utterances, audio paths or arrays. Audio with no reference is scored against the
            transcript of its unchanged form.
        under: The perturbation, such as `perturb.telephone()`.
        max_increase: The limit on the increase, where 0.05 is 5 pp, or None to only measure.
    """
    return require_pass(measure_invariance(asr, speech, under=under, max_increase=max_increase))


def sweep(
    asr: ASR,
    speech: AudioInputs,
    perturbation: Callable[[float], Perturbation],
    levels: Iterable[float],
    *,
    name: str | None = None,
) -> dict[float, InvarianceResult]:
    """Return the result at each level of a perturbation, and add the WER curve to the report.

    Args:
        asr: The ASR under test.
        speech: Utterances, audio paths or arrays. Audio with no reference is scored against the
            transcript of its unchanged form.
        perturbation: A function from a level to a perturbation, such as `perturb.noise`.
        levels: The numbers to call it with, such as `[20, 10, 0]`.
        name: The curve's name in the report. The default is the perturbation's.
    """
    levels = [level.item() if isinstance(level, np.generic) else level for level in levels]
    if isinstance(perturbation, Perturbation) or not callable(perturbation):
        raise SettingError(
            f"sweep({perturbation!r:.80}): expected a function of the level. Pass the one that "
            "creates the perturbation, such as perturb.noise."
        )
    if not levels or not all(isinstance(level, int | float) for level in levels):
        raise SettingError(f"levels={levels!r:.80}: expected numbers, such as [20, 10, 0].")
    utterances, by_level = (
        as_audio_utterances(speech),
        {level: perturbation(level) for level in levels},
    )
    curve = name or " | ".join(step.name for step in by_level[levels[0]].steps)
    return {
        level: record_result(
            check_invariance(asr, utterances, under, max_increase=None, point=(curve, level))
        )
        for level, under in by_level.items()
    }


def measure_joining(
    asr: ASR, speech: AudioInputs, *, max_increase: float | None = 0
) -> InvarianceResult:
    """Like `assert_joinable`, but return the result whatever its verdict."""
    return record_result(check_joining(asr, speech, max_increase=max_increase))


def assert_joinable(
    asr: ASR, speech: AudioInputs, *, max_increase: float | None = 0
) -> InvarianceResult:
    """Assert that concatenating the utterances adds at most `max_increase` to the pooled WER.

    Args:
        asr: The ASR under test.
        speech: Utterances, audio paths or arrays. Audio with no reference is scored against the
            transcript of its unchanged form.
        max_increase: The limit on the increase, where 0.05 is 5 pp, or None to only measure.
    """
    return require_pass(measure_joining(asr, speech, max_increase=max_increase))


def measure_silence(
    asr: ASR, audio: AudioInputs | None = None, *, max_failure_rate: float | None = 0
) -> SilenceResult:
    """Like `assert_silent`, but return the result whatever its verdict."""
    return record_result(check_silence(asr, audio, max_failure_rate=max_failure_rate))


def assert_silent(
    asr: ASR, audio: AudioInputs | None = None, *, max_failure_rate: float | None = 0
) -> SilenceResult:
    """Assert that audio with no speech yields no words.

    Args:
        asr: The ASR under test.
        audio: Utterances, audio paths or arrays. The default is 3 s each of silence, white noise
            and pink noise.
        max_failure_rate: The limit on the fraction of inputs that yield words, or None to only
            measure.
    """
    return require_pass(measure_silence(asr, audio, max_failure_rate=max_failure_rate))


def measure_repeatability(
    asr: ASR, audio: AudioInputs, *, max_failure_rate: float | None = 0
) -> RepeatabilityResult:
    """Like `assert_repeatable`, but return the result whatever its verdict."""
    return record_result(check_repeatability(asr, audio, max_failure_rate=max_failure_rate))


def assert_repeatable(
    asr: ASR, audio: AudioInputs, *, max_failure_rate: float | None = 0
) -> RepeatabilityResult:
    """Assert that each input gives the same raw text twice. The cache is not used.

    Args:
        asr: The ASR under test.
        audio: Utterances, audio paths or arrays.
        max_failure_rate: The limit on the fraction of inputs whose two transcripts differ, or None
            to only measure.
    """
    return require_pass(measure_repeatability(asr, audio, max_failure_rate=max_failure_rate))
