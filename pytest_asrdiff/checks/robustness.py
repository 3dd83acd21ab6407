"""The silence and repeatability checks, and the built-in robustness test.

That test runs the silence check, and the invariance checks with a telephone channel and long audio.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from pytest_asrdiff import perturb
from pytest_asrdiff.audio.noise import generate_background
from pytest_asrdiff.audio.perturbation import PAUSE_SECONDS, Perturbation
from pytest_asrdiff.checks.base import Check, Reason, Result, validate_rate
from pytest_asrdiff.checks.evaluation import (
    evaluate_source,
    is_no_speech,
    require_asr,
    tag_token_units,
)
from pytest_asrdiff.checks.findings import Finding
from pytest_asrdiff.checks.invariance import (
    LONG_AUDIO_SECONDS,
    AudioInputs,
    Invariance,
    InvarianceResult,
    as_audio_utterances,
    check_invariance,
    check_joining,
)
from pytest_asrdiff.checks.limits import explain_missing_model, get_limit, runs_beside_gate
from pytest_asrdiff.checks.sections import (
    Block,
    IntervalChart,
    LineChart,
    Point,
    Rows,
    RowType,
    Section,
    Summary,
    Table,
    Verdict,
    format_change,
)
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.formatting import escape_controls, format_count, quote_text
from pytest_asrdiff.metrics.scoring import Score
from pytest_asrdiff.metrics.token_units import label_token_unit
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.stats.sampling import shuffle_indices
from pytest_asrdiff.types import ArrayAudio, Utterance

NO_SPEECH_DATASET = "silence"
"""The data set of the silence check's findings."""
_BACKGROUND_NAMES = {"silence": "silence", "white": "white noise", "pink": "pink noise"}
_BACKGROUND_SECONDS = 3
# Long enough that a model which truncates at LONG_AUDIO_SECONDS exceeds the default limit.
_SAMPLE_SECONDS = 80
_RETRY_SAMPLE_SECONDS = 4 * _SAMPLE_SECONDS
_MAX_HALLUCINATIONS_SHOWN = 5
_MAX_DIFFERENCES_SHOWN = 3
_MAX_UNSORTED_ROWS = 10


class Repeatability(msgspec.Struct, frozen=True):
    """The number of utterances whose hypothesis changed on a second transcription."""

    asr: str
    utterances: int
    differing: int
    verdict: Verdict


@dataclass(frozen=True, kw_only=True, repr=False)
class RepeatabilityResult(Result):
    check = "repeatability"
    differing_count: int
    utterance_count: int


@dataclass(frozen=True, kw_only=True, repr=False)
class SilenceResult(Result):
    check = "silence"

    @property
    def findings(self) -> list[Finding]:
        return self.rows.select(Finding)


def check_silence(
    asr: ASR, audio: AudioInputs | None, *, max_failure_rate: float | None
) -> SilenceResult:
    validate_rate("max_failure_rate", max_failure_rate)
    session = require_asr(asr).session
    utterances = (
        list(_generate_backgrounds(session)) if audio is None else as_audio_utterances(audio)
    )
    evaluation = evaluate_source(asr, utterances)
    findings = []
    for utterance, score in zip(utterances, evaluation.scores, strict=True):
        if score.words:
            raise SettingError(
                f"{utterance.source_location} has the reference {quote_text(utterance.text)}. "
                "The silence check needs audio without speech."
            )
        if score.hypothesis_words:
            findings.append(_build_finding(asr, utterance, score))
    failed = max_failure_rate is not None and len(findings) / len(utterances) > max_failure_rate
    summary = (
        f"{asr.label} returned text for {len(findings):,} of "
        f"{format_count(len(utterances), 'utterance')} without speech."
    )
    return SilenceResult.from_cause(
        "over_limit" if failed else None,
        [summary, *(f"  {_format_hallucination(f)}" for f in findings[:_MAX_HALLUCINATIONS_SHOWN])],
        has_limit=max_failure_rate is not None,
        rows=Rows(findings),
        evidence=[evaluation],
    )


def _generate_backgrounds(session: Session) -> Iterator[Utterance]:
    for kind, description in _BACKGROUND_NAMES.items():
        samples = generate_background(kind, _BACKGROUND_SECONDS)
        audio = session.save_audio(ArrayAudio(samples), persistent=True)
        name = f"{_BACKGROUND_SECONDS} s of {description}"
        yield Utterance(
            id=name, text="", audio=audio, dataset=NO_SPEECH_DATASET, source_location=name
        )


def _build_finding(asr: ASR, utterance: Utterance, score: Score) -> Finding:
    audio = utterance.audio
    if audio and not audio.path:
        audio = asr.session.save_audio(audio)
    return Finding(
        asr=asr.label,
        text="",
        heard=score.hypothesis,
        words=score.hypothesis_words,
        heard_as=score.hypothesis_words,
        kind="inserted",
        position=0,
        confirmed=False,
        sound_alike=False,
        witnesses=(),
        origin=NO_SPEECH_DATASET,
        clip=utterance.source_location,
        audio=str(audio.path) if audio else None,
    )


def _format_hallucination(finding: Finding) -> str:
    audio = f", audio: {escape_controls(finding.audio)}" if finding.audio else ""
    return f"{quote_text(finding.heard, 48)} in {finding.clip}{audio}"


def check_repeatability(
    asr: ASR, audio: AudioInputs, *, max_failure_rate: float | None
) -> RepeatabilityResult:
    validate_rate("max_failure_rate", max_failure_rate)
    progress, utterances = require_asr(asr).session.progress, as_audio_utterances(audio)
    total, texts = len(utterances), []
    with progress.show_count(f"Repeating with {asr.label}", 2 * total) as advance:
        # The second pass is reversed, to expose state that leaks from the previous utterance.
        for utterance in [*utterances, *reversed(utterances)]:
            texts.append(asr.transcribe_uncached(utterance))
            advance()
    differences = [
        f"  {utterance.source_location}: {quote_text(first)}, and then {quote_text(second)}"
        for utterance, first, second in zip(utterances, texts, reversed(texts), strict=False)
        if first != second
    ]
    lines = [
        f"{asr.label} returned a different text for {len(differences):,} of "
        f"{format_count(total, 'utterance')}.",
        *differences[:_MAX_DIFFERENCES_SHOWN],
    ]
    cause: Reason | None = None
    if max_failure_rate is not None and len(differences) / total > max_failure_rate:
        cause = "over_limit"
    elif not "".join(texts).strip():
        cause = "unrecognized_speech"
        lines.insert(0, f"Every hypothesis of {asr.label} is empty. Use audio with speech.")
    result = RepeatabilityResult.from_cause(
        cause,
        lines,
        has_limit=max_failure_rate is not None,
        differing_count=len(differences),
        utterance_count=total,
    )
    result.rows.append(Repeatability(asr.label, total, len(differences), result.verdict))
    return result


def check_robustness(
    asr: ASR,
    speech: Sequence[Utterance],
    telephone: Perturbation,
    *,
    max_increase: float,
    ignore_loops: bool = False,
) -> Iterator[Result]:
    """With `ignore_loops`, hallucinations cause no failure.

    It is for recordings under the default limit, where one loop can add any amount of WER.
    """
    for part in tag_token_units(asr.session, speech).parts.values():
        utterances = [utterance for utterance in part if utterance.text.strip()] or part
        order = shuffle_indices([u.id for u in utterances], asr.session.settings.seed)
        utterances = [utterances[index] for index in order]
        if is_no_speech(utterances):
            yield _check_no_speech(
                asr, utterances, telephone, None if ignore_loops else max_increase
            )
        else:
            yield _check_telephone(asr, utterances, telephone, max_increase, ignore_loops)
            yield from _check_long_audio(asr, utterances, max_increase)
    yield check_silence(asr, None, max_failure_rate=None)


def _check_no_speech(
    asr: ASR, utterances: Sequence[Utterance], telephone: Perturbation, limit: float | None
) -> SilenceResult:
    """There is no WER, so `limit` applies to the increase in the fraction that yields text."""
    sample, _ = _take_duration(utterances, _SAMPLE_SECONDS)
    if limit is not None:
        clean_count = len(check_silence(asr, sample, max_failure_rate=None).findings)
        limit = min(1.0, clean_count / len(sample) + limit)
    return check_silence(asr, list(map(telephone, sample)), max_failure_rate=limit)


def _check_telephone(
    asr: ASR,
    utterances: Sequence[Utterance],
    telephone: Perturbation,
    limit: float,
    ignore_loops: bool,
) -> InvarianceResult:
    for seconds in (_SAMPLE_SECONDS, _RETRY_SAMPLE_SECONDS):
        sample, _ = _take_duration(utterances, seconds)
        result = check_invariance(asr, sample, telephone, max_increase=limit)
        # An excess that is not significant may be due to a few hard utterances.
        if not result.interval[0] <= limit < result.delta:
            break
    if not (ignore_loops and result.verdict == "fail" and result.capped_delta <= limit):
        return result
    note = (
        f"{asr.label} exceeds the limit on the telephone channel only through utterances with "
        "more new errors than words, as in a loop. To fail on that, set --asr-max-increase."
    )
    message = f"{note}\n{result.message}"
    return replace(result, verdict="pass", reason="within_limit", message=message, notes=[note])


def _check_long_audio(asr: ASR, utterances: Sequence[Utterance], limit: float) -> Iterator[Result]:
    same_language = [u for u in utterances if u.language == utterances[0].language]
    sample, seconds = _take_duration(same_language, _SAMPLE_SECONDS)
    if len(sample) > 1:
        yield check_joining(asr, sample, max_increase=limit)
    if seconds <= LONG_AUDIO_SECONDS or len(sample) < 2:
        asr.session.log.notes.append(
            f"test_robustness had {format_count(len(sample), 'utterance')} ({seconds:.0f} s) to "
            f"join, so joined audio over {LONG_AUDIO_SECONDS} s is untested. Add utterances."
        )


def _take_duration(
    utterances: Sequence[Utterance], min_seconds: float
) -> tuple[list[Utterance], float]:
    """Return the shortest prefix of two or more that lasts `min_seconds`, and its duration."""
    sample: list[Utterance] = []
    seconds = -PAUSE_SECONDS
    for utterance in utterances:
        if seconds >= min_seconds and len(sample) > 1:
            break
        sample.append(utterance)
        seconds += PAUSE_SECONDS + (utterance.audio.seconds if utterance.audio else 0)
    return sample, seconds


def test_robustness(
    session: Session, asr: ASR, utterances: Sequence[Utterance]
) -> Iterator[Result]:
    settings = session.settings
    yield from check_robustness(
        asr,
        utterances,
        perturb.telephone(),
        max_increase=get_limit(settings, "max_increase", utterances),
        ignore_loops=bool(settings.data) and "max_increase" not in settings.explicit,
    )


def _render_section(rows: Rows) -> Iterator[Block]:
    yield from _render_invariances(rows.select(Invariance))
    if findings := [
        finding for finding in rows.select(Finding) if finding.origin == NO_SPEECH_DATASET
    ]:
        lines = [
            f"{f.asr}: {_format_hallucination(f)}" for f in findings[:_MAX_HALLUCINATIONS_SHOWN]
        ]
        yield Summary("Text on audio with no speech", lines)
    cells = [
        (row.asr, f"{row.differing:,} of {row.utterances:,}", row.verdict)
        for row in rows.select(Repeatability)
    ]
    yield Table("Repeatability", ("ASR", "utterances with a different text", "verdict"), cells)


def _render_invariances(rows: list[Invariance]) -> Iterator[Block]:
    curves: defaultdict[str, dict[str, list[tuple[float, float]]]] = defaultdict(dict)
    for row in rows:
        if row.curve is not None and row.level is not None:
            # The title identifies the data, so that sweeps of different data get separate charts.
            title = f"WER in % under {row.curve}: {row.voice or row.set}, {row.words:,} words"
            curves[title].setdefault(row.asr, []).append((row.level, 100 * row.wer))
    for title, series in curves.items():
        yield LineChart(title, "level", series, from_zero=True)
    worst_first = sorted(rows, key=lambda row: -row.delta)
    points = []
    for row in worst_first:
        if row.curve is None:
            label = label_token_unit(f"{row.asr}, {row.under.removesuffix('()')}", row.token_unit)
            points.append(Point(label, row.delta, row.interval))
    yield IntervalChart("WER increase by audio change", "pp of WER, with the 95% CI", points)
    yield Table(
        "WER before and after each change",
        ("ASR", "audio", "utterances", "WER before", "after", "pp added (95% CI)"),
        [
            (
                row.asr,
                label_token_unit(row.under, row.token_unit),
                f"{row.utterances:,}",
                f"{row.clean_wer:.1%}",
                f"{row.wer:.1%}",
                format_change(row.delta, row.interval),
            )
            for row in (worst_first if len(rows) > _MAX_UNSORTED_ROWS else rows)
        ],
    )


_ROW_TYPES = (
    RowType(
        "invariances",
        Invariance,
        sort_key=lambda row, rank: (row.curve or "", rank(row.asr), row.set, row.level or 0),
        junit_name=lambda row: (row.asr, row.under, row.token_unit),
    ),
    RowType("repeatability", Repeatability, junit_name=lambda row: (row.asr, "repeatability")),
)
CHECK = Check(
    test=test_robustness,
    is_enabled=lambda session: (
        session.model_labels and runs_beside_gate(session.settings, "max_increase")
    ),
    parametrize=lambda session: {"asr": [(label, label) for label in session.model_labels]},
    limits=("max_increase",),
    explain_missing=explain_missing_model,
    section=Section("robustness", "Robustness", _render_section, _ROW_TYPES),
)
