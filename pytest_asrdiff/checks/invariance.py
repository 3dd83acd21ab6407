"""The invariance checks: the increase in WER when audio is perturbed or concatenated."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from heapq import nlargest
from textwrap import indent
from typing import Any

import msgspec
import numpy as np

from pytest_asrdiff.audio.perturbation import JoinedAudio, Perturbation
from pytest_asrdiff.checks.base import (
    Reason,
    Result,
    merge_results,
    require_one_token_unit,
    validate_rate,
)
from pytest_asrdiff.checks.evaluation import (
    Evaluation,
    as_utterances,
    evaluate_source,
    format_score,
    require_asr,
    require_words,
    tag_token_units,
)
from pytest_asrdiff.checks.limits import (
    UNENFORCED_NOTE,
    StatisticalLimit,
    compare_estimate,
    describe_recognition_failure,
)
from pytest_asrdiff.checks.sections import Rows
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.formatting import escape_controls, format_count, format_points
from pytest_asrdiff.metrics.failures import DELETION_RUN, classify_failure
from pytest_asrdiff.runtime.asr import ASR, AudioInput, as_audio
from pytest_asrdiff.stats.jackknife import Integers, estimate_rate
from pytest_asrdiff.types import Utterance

type AudioInputs = AudioInput | Iterable[AudioInput]

LONG_AUDIO_SECONDS = 60
LOW_RECALL_NOTE = "Recall on the unchanged input is under 50% on a small sample: measured only."
_UNLABELLED_DATASET = "unlabelled"
_MAX_UTTERANCES_SHOWN = 3


class Invariance(msgspec.Struct, frozen=True):
    """One ASR's WER on the same utterances, before and after a change to the audio."""

    asr: str
    set: str
    voice: str | None
    under: str
    utterances: int
    words: int
    clean_wer: float
    wer: float
    delta: float
    interval: tuple[float, float]
    """The 95% CI of `delta`."""
    curve: str | None = None
    """The sweep that this is a point of."""
    level: float | None = None
    token_unit: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class InvarianceResult(Result):
    check = "invariance"
    capped_delta: float = 0
    """`delta` with each utterance's new errors capped at its word count, which discounts loops."""

    @property
    def row(self) -> Invariance:
        require_one_token_unit(self)
        if not (rows := self.rows.select(Invariance)):
            raise DataError(f"WER is undefined. {self.message}")
        return rows[0]

    @property
    def clean_wer(self) -> float:
        return self.row.clean_wer

    @property
    def wer(self) -> float:
        return self.row.wer

    @property
    def delta(self) -> float:
        return self.row.delta

    @property
    def interval(self) -> tuple[float, float]:
        return self.row.interval


def as_audio_utterances(value: AudioInputs) -> list[Utterance]:
    """Wrap each path or array in an utterance with an empty reference."""
    is_single = isinstance(value, str | os.PathLike) or (
        value.ndim == 1 if isinstance(value, np.ndarray) else not isinstance(value, Iterable)
    )
    items: Any = [value] if is_single else value
    return as_utterances(_wrap_audio(item, number) for number, item in enumerate(items, start=1))


def _wrap_audio(item: AudioInput, number: int) -> Utterance:
    if isinstance(item, Utterance):
        return item
    audio = as_audio(item)
    name = escape_controls(str(audio.path or f"audio {number}"))
    return Utterance(
        id=name, text="", audio=audio, dataset=_UNLABELLED_DATASET, source_location=name
    )


def _is_labelled(utterance: Utterance) -> bool:
    return utterance.dataset != _UNLABELLED_DATASET


def _evaluate_clean(asr: ASR, speech: AudioInputs) -> Evaluation:
    """The reference of unlabelled audio is the ASR's hypothesis."""
    utterances = as_audio_utterances(speech)
    require_asr(asr).require_model()
    pairs = zip(utterances, asr.transcribe_all(utterances), strict=True)
    evaluation = evaluate_source(
        asr, [u if _is_labelled(u) else u.replace(text=t) for u, t in pairs]
    )
    if all(map(_is_labelled, utterances)):
        require_words(evaluation)
    return evaluation


def describe_low_recall(source: Evaluation) -> str | None:
    """An ASR that recognises nothing violates no relation, which must not count as a pass."""
    counts = source.counts
    hit_count = counts.words - counts.substitutions - counts.deletions
    if not counts.words:
        return f"{source.asr} returned no words for the unchanged audio. Use audio with speech."
    if hit_count >= counts.words / 2:
        return None
    return (
        f"{source.asr} recognised only {hit_count:,} of {format_count(counts.words, 'word')} in "
        "the unchanged input, too few to test the relation. Use speech of which it recognises at "
        f"least half.\n\n{source.format_utterance(int(source.errors.argmax()))}"
    )


def is_low_recall_tolerated(source: Evaluation, limit: float | None) -> bool:
    """Under a default `limit`, recall that is not significantly under 50% may be chance."""
    if not isinstance(limit, StatisticalLimit) or describe_recognition_failure(source):
        return False
    missed_counts = [score.substitutions + score.deletions for score in source.scores]
    return estimate_rate(missed_counts, source.words, source.clusters.indices).interval[0] <= 0.5


def check_invariance(
    asr: ASR,
    speech: AudioInputs,
    under: Perturbation,
    *,
    max_increase: float | None,
    point: tuple[str, float] | None = None,
) -> InvarianceResult:
    """`point` is the name of the sweep that this belongs to, and its level."""
    validate_rate("max_increase", max_increase)
    if not isinstance(under, Perturbation):
        raise SettingError(
            f"under={under!r:.80}: this is not a perturbation. Call one, as in "
            "perturb.telephone(), or wrap your own function with perturb.custom()."
        )
    source = _evaluate_clean(asr, speech)
    parts = tag_token_units(asr.session, source.utterances).split(source)
    return merge_results(
        {unit: _perturb_part(asr, part, under, max_increase, point) for unit, part in parts.items()}
    )


def _perturb_part(
    asr: ASR,
    clean: Evaluation,
    under: Perturbation,
    limit: float | None,
    point: tuple[str, float] | None,
) -> InvarianceResult:
    perturbed = evaluate_source(asr, [under(utterance) for utterance in clean.utterances])
    if (
        limit is not None
        and describe_recognition_failure(perturbed)
        and not describe_low_recall(clean)
    ):
        limit = float(limit)  # A recognition failure is significant at any sample size.
    new_errors = perturbed.errors - clean.errors
    evidence = (
        f"\n{clean.format_utterance(i)}\n  under {under}:\n{_save_and_format(asr, perturbed, i)}"
        for i in nlargest(_MAX_UTTERANCES_SHOWN, range(len(new_errors)), key=new_errors.item)
        if new_errors[i] > 0
    )
    evaluations = [clean, replace(perturbed, compared_with=("unchanged audio", clean))]
    return _judge_increase(evaluations, new_errors, str(under), limit, evidence, point)


def check_joining(asr: ASR, speech: AudioInputs, *, max_increase: float | None) -> InvarianceResult:
    validate_rate("max_increase", max_increase)
    source = _evaluate_clean(asr, speech)
    if len(languages := {utterance.language for utterance in source.utterances}) > 1:
        raise SettingError(
            "Cannot join utterances in different languages "
            f"({', '.join(sorted(map(str, languages)))}). Pass one language at a time."
        )
    parts = tag_token_units(asr.session, source.utterances).split(source)
    return merge_results({unit: _join_part(asr, p, max_increase) for unit, p in parts.items()})


def _join_part(asr: ASR, clean: Evaluation, limit: float | None) -> InvarianceResult:
    utterances = clean.utterances
    if len(utterances) < 2:
        raise SettingError("Cannot join 1 utterance. Pass two or more.")
    is_recorded = all(utterance.dataset == "recordings" for utterance in utterances)
    audio = JoinedAudio([u.audio for u in utterances if u.audio], equalize_rms=is_recorded)
    location = f"{len(utterances):,} utterances joined, from {utterances[0].source_location}"
    text = " ".join(utterance.text for utterance in utterances)
    joined = evaluate_source(
        asr, [utterances[0].replace(text=text, audio=audio, source_location=location)]
    )
    # Errors are attributed to the original utterances, which remain the clusters of the CI.
    word_indices = [site.word_index for site in joined.scores[0].alignment.error_sites]
    utterance_indices = np.searchsorted(np.cumsum(clean.words)[:-1], word_indices, side="right")
    new_errors = np.bincount(utterance_indices, minlength=len(utterances)) - clean.errors

    is_truncated = classify_failure(joined.scores[0]) == DELETION_RUN
    if limit is not None and (is_truncated or audio.seconds > LONG_AUDIO_SECONDS):
        # Truncation affects few utterances, so a CI over utterances would treat it as chance.
        limit = float(limit)

    def format_evidence() -> Iterator[str]:
        if is_truncated:
            yield "A long span is deleted. Check for truncated audio or a skipped window."
        yield f"\n{location}\n{_save_and_format(asr, joined, 0)}"

    change = f"joined to {audio.seconds:,.0f} s"
    return _judge_increase([clean], new_errors, change, limit, format_evidence(), None)


def _save_and_format(asr: ASR, evaluation: Evaluation, index: int) -> str:
    """Changed audio is written to a file only when a failure message shows its path."""
    utterance = evaluation.utterances[index]
    assert utterance.audio is not None
    utterance = utterance.replace(audio=asr.session.save_audio(utterance.audio))
    return indent(format_score(evaluation.scores[index], utterance), "  ")


def _judge_increase(
    evaluations: list[Evaluation],
    new_errors: Integers,
    change: str,
    limit: float | None,
    evidence: Iterator[str],
    point: tuple[str, float] | None,
) -> InvarianceResult:
    """`evaluations` starts with the clean one. `evidence` is consumed only on failure."""
    clean = evaluations[0]
    counts, low_recall = clean.counts, describe_low_recall(clean)
    if not counts.words:
        return InvarianceResult.from_cause("unrecognized_speech", [str(low_recall)])
    delta = estimate_rate(new_errors, clean.words, clean.clusters.indices)
    row = Invariance(
        asr=clean.asr,
        set=clean.dataset_name,
        voice=clean.voice,
        under=change,
        utterances=len(new_errors),
        words=counts.words,
        clean_wer=counts.wer,
        wer=(counts.errors + int(new_errors.sum())) / counts.words,
        delta=delta.value,
        interval=delta.interval,
        curve=point[0] if point else None,
        level=point[1] if point else None,
        token_unit=clean.token_unit,
    )
    low, high = map(format_points, row.interval)
    lines = [
        f"{clean.asr}, {change}: WER {row.clean_wer:.1%} -> {row.wer:.1%}, "
        f"{format_points(row.delta)} pp (95% CI {low} to {high}) on "
        f"{format_count(row.utterances, 'utterance')}. "
        + ("No limit is set." if limit is None else f"The limit is {100 * limit:.2f} pp.")
    ]
    labelled_indices = [i for i, u in enumerate(clean.utterances) if _is_labelled(u)]
    if len(labelled_indices) < row.utterances:
        lines.append("The references of unlabelled audio are the ASR's clean hypotheses.")
    status = compare_estimate(delta, limit)
    cause: Reason | None = None
    if status == "exceeded":
        cause = "over_limit"
        lines += evidence
    elif low_recall and not is_low_recall_tolerated(clean, limit):
        cause = "unrecognized_speech"
        lines.insert(0, f"{low_recall}\n")
    elif low_recall:
        status = "unenforced"
        lines.append(LOW_RECALL_NOTE)
    elif limit is not None and status == "unenforced":
        lines[0] += f" {UNENFORCED_NOTE}"
    return InvarianceResult.from_cause(
        cause,
        lines,
        has_limit=status != "unenforced",
        capped_delta=float(np.minimum(new_errors, clean.words).sum() / counts.words),
        rows=Rows([row]),
        evaluations=[e.select(labelled_indices) for e in evaluations if labelled_indices],
    )
