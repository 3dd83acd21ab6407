"""The differential check: each ASR's rate of errors that another ASR avoids on the same audio."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from pytest_asrdiff.checks.accuracy import count_boundary_errors, describe_symptoms
from pytest_asrdiff.checks.base import (
    Check,
    Names,
    Result,
    merge_results,
    require_one_token_unit,
    validate_rate,
)
from pytest_asrdiff.checks.evaluation import (
    Evaluation,
    as_utterances,
    evaluate_source,
    is_no_speech,
    judge_sentences,
    require_asr,
    require_words,
    tag_token_units,
)
from pytest_asrdiff.checks.findings import (
    Finding,
    count_corroborated_errors,
    list_findings,
)
from pytest_asrdiff.checks.limits import (
    UNENFORCED_NOTE,
    LimitStatus,
    compare_estimate,
    compare_with_limit,
    describe_recognition_failure,
    get_corpus_limit,
    is_strict,
    runs_beside_gate,
)
from pytest_asrdiff.checks.regression import Gate
from pytest_asrdiff.checks.sections import Block, Rows, RowType, Section, Table
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.formatting import format_count, quote_text
from pytest_asrdiff.metrics.token_units import label_token_unit
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.handle import format_summary
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.stats.jackknife import estimate_rate
from pytest_asrdiff.types import Utterance

SINGLE_ASR_MESSAGE = (
    "A comparison needs a corroborating ASR. Add a second ASR, as in --asr=wav2vec,whisper."
)
_MAX_UTTERANCES_SHOWN = 3
_MAX_TERMINAL_ROWS_PER_ASR = 4
# Calibrated on the built-in corpus, and not valid on other data.
_BUILT_IN_MAX_FAILURE_RATE = 0.10


class Differential(msgspec.Struct, frozen=True):
    """One ASR's counts in a comparison with the ASRs in `witnesses`."""

    asr: str
    witnesses: tuple[str, ...]
    set: str
    voice: str | None
    words: int
    witnessed_errors: int
    indeterminable_errors: int
    passed_sentences: int
    failed_sentences: int
    """CrossASR++'s verdict: not matched exactly, while another ASR did match it."""
    indeterminable_sentences: int
    token_unit: str | None = None

    @property
    def failure_rate(self) -> float:
        """With no speech, this is the error count, so that any error exceeds a limit under 1."""
        return self.witnessed_errors / max(self.words, 1)


@dataclass(frozen=True, kw_only=True, repr=False)
class AgreementResult(Result):
    check = "differential"

    @property
    def findings(self) -> list[Finding]:
        return self.rows.select(Finding)

    @property
    def by_asr(self) -> dict[str, Differential]:
        require_one_token_unit(self)
        return {row.asr: row for row in self.rows.select(Differential)}

    @property
    def failure_rates(self) -> dict[str, float]:
        """Each ASR's corroborated errors per reference word."""
        return {asr: row.failure_rate for asr, row in self.by_asr.items()}


def check_agreement(
    asrs: Iterable[ASR],
    speech: Utterance | Iterable[Utterance],
    *,
    max_failure_rate: float | None,
    confirm: bool,
) -> AgreementResult:
    validate_rate("max_failure_rate", max_failure_rate)
    asrs = list(asrs) if isinstance(asrs, Iterable) else [asrs]
    if len(asrs) < 2:
        raise SettingError(SINGLE_ASR_MESSAGE)
    require_distinct_labels([require_asr(asr) for asr in asrs])
    parts = tag_token_units(asrs[0].session, as_utterances(speech)).parts
    return merge_results(
        {unit: _compare_asrs(asrs, part, max_failure_rate, confirm) for unit, part in parts.items()}
    )


def require_distinct_labels(asrs: Sequence[ASR]) -> None:
    labels = [asr.label for asr in asrs]
    if len(set(labels)) < len(labels):
        raise SettingError(
            f"Duplicate ASR labels: {', '.join(labels)}. An ASR cannot corroborate itself; "
            "distinguish different ones with load_asr(..., label=...)."
        )


def _compare_asrs(
    asrs: Sequence[ASR], utterances: Sequence[Utterance], limit: float | None, confirm: bool
) -> AgreementResult:
    evaluations = {asr.label: evaluate_source(asr, utterances) for asr in asrs}
    first = evaluations[asrs[0].label]
    if not is_no_speech(utterances):
        require_words(first)
    errors, missed_words = count_corroborated_errors(evaluations)
    findings, notes = list_findings(asrs, evaluations, errors, confirm=confirm)
    rows = list(_build_rows(evaluations, errors))
    build_result = partial(
        AgreementResult.from_cause,
        rows=Rows([*findings, *rows]),
        evaluations=list(evaluations.values()),
        notes=notes,
    )

    statuses = {asr: _compare_rate(evaluations[asr], errors[asr], limit) for asr in evaluations}
    if messages := [
        f"{_format_rate(row)}, over the limit of {limit:.1%}.\n"
        + "\n".join(_format_evidence(evaluations, row.asr, errors[row.asr]))
        for row in rows
        if statuses[row.asr] == "exceeded"
    ]:
        return build_result("over_limit", ["\n\n".join(messages)])

    failures = {asr: describe_recognition_failure(e) for asr, e in evaluations.items()}
    is_mostly_missed = 2 * sum(missed_words) > first.counts.words
    if is_mostly_missed and (
        is_strict(limit)
        or all(failures.values())
        or estimate_rate(missed_words, first.words, first.clusters.indices).interval[0] > 0.5
    ):
        message = (
            f"Every ASR missed {sum(missed_words):,} of "
            f"{format_count(first.counts.words, 'word')}, so their errors cannot be corroborated. "
            "Check the audio, or add an ASR that recognises at least half of the words.\n"
        )
        example = _format_hypotheses(evaluations, first.asr, int(first.errors.argmax()))
        return build_result("unrecognized_speech", [message, example])

    unenforced = [asr for asr, status in statuses.items() if status == "unenforced"]
    if messages := list(filter(None, map(failures.get, unenforced))):
        return build_result("recognition_failure", messages)
    message = "; ".join(map(_format_rate, rows))
    if limit is None:
        message += ". No limit is set."
    else:
        message += f". Limit: {limit:.1%}." + (f" {UNENFORCED_NOTE}" if unenforced else "")
    return build_result(None, [message], has_limit=not (unenforced or is_mostly_missed))


def _build_rows(
    evaluations: dict[str, Evaluation], errors: dict[str, Counter[int]]
) -> Iterator[Differential]:
    verdicts = judge_sentences(
        {asr: dict(enumerate(e.errors.tolist())) for asr, e in evaluations.items()}
    )
    for asr, evaluation in evaluations.items():
        sentence_counts = Counter(verdicts[asr].values())
        yield Differential(
            asr=asr,
            witnesses=tuple(other for other in evaluations if other != asr),
            set=evaluation.dataset_name,
            voice=evaluation.voice,
            words=evaluation.counts.words,
            witnessed_errors=errors[asr].total(),
            indeterminable_errors=evaluation.counts.errors - errors[asr].total(),
            passed_sentences=sentence_counts["passed"],
            failed_sentences=sentence_counts["failed"],
            indeterminable_sentences=sentence_counts["indeterminable"],
            token_unit=evaluation.token_unit,
        )


def _compare_rate(evaluation: Evaluation, errors: Counter[int], limit: float | None) -> LimitStatus:
    if limit is None or not evaluation.counts.words:
        return compare_with_limit(errors.total(), limit, significant=True)
    counts = [errors[index] for index in range(len(evaluation.scores))]
    return compare_estimate(
        estimate_rate(counts, evaluation.words, evaluation.clusters.indices), limit
    )


def _format_rate(row: Differential) -> str:
    errors = format_count(row.witnessed_errors, "corroborated error")
    rate = f" ({row.failure_rate:.1%})" if row.words else ""
    return f"{row.asr} made {errors} in {format_count(row.words, 'word')}{rate}"


def _format_evidence(
    evaluations: dict[str, Evaluation], asr: str, errors: Counter[int]
) -> Iterator[str]:
    scores = evaluations[asr].scores
    boundaries = [b for b in count_boundary_errors(scores) if b.utterance_count > len(scores) / 2]
    yield "An error is corroborated when another ASR is correct there on the same audio."
    yield from describe_symptoms(evaluations[asr], boundaries)
    for index, _ in errors.most_common(_MAX_UTTERANCES_SHOWN):
        yield f"\n{_format_hypotheses(evaluations, asr, index)}"


def _format_hypotheses(evaluations: dict[str, Evaluation], asr: str, index: int) -> str:
    """Return the diff of `asr` on one utterance, and the other ASRs' hypotheses."""
    others = (
        f"  {other}: {quote_text(evaluation.scores[index].hypothesis, 200)}"
        for other, evaluation in evaluations.items()
        if other != asr
    )
    return "\n".join([evaluations[asr].format_utterance(index), *others])


def test_differential(
    session: Session, asrs: Sequence[ASR], utterances: Sequence[Utterance]
) -> Iterator[Result]:
    limit = get_corpus_limit(
        session.settings, "max_witnessed", _BUILT_IN_MAX_FAILURE_RATE, utterances
    )
    yield check_agreement(asrs, utterances, max_failure_rate=limit, confirm=True)


def explain_missing_asr(settings: Settings, option: str) -> str | None:
    return (
        "It needs a corroborating ASR: select two or more ASRs" if len(settings.asr) < 2 else None
    )


def _plan_second_voices(session: Session, inputs: Names) -> Iterator[tuple[str, str]]:
    is_gated = "baseline" in inputs and session.settings.baseline
    transcribes_tts = {"tts", "voices"} & {*inputs} and {"asr", "asrs"} & {*inputs}
    if transcribes_tts and len(session.asrs) > 1 and not is_gated:
        for voice in dict.fromkeys(map(session.get_second_voice, session.voices.values())):
            if voice is not None and voice not in session.voices.values():
                yield "voice", f"{format_summary(voice)}, to confirm findings"


def _get_note(settings: Settings, rows: Rows) -> str | None:
    is_compared = settings.baseline or any(isinstance(row, Differential | Gate) for row in rows)
    return SINGLE_ASR_MESSAGE if len(settings.asr) == 1 and not is_compared else None


def _render_section(rows: Rows) -> Iterator[Block]:
    differentials = rows.select(Differential)
    asr_count = len({row.asr for row in differentials})
    yield Table(
        "Corroborated errors",
        ("ASR", "on", "corroborated errors", "sentences passed/failed/indeterminable"),
        [
            (
                row.asr,
                label_token_unit(row.voice, row.token_unit) if row.voice else row.set,
                f"{row.witnessed_errors:,} in {row.words:,} words"
                + (f" ({row.failure_rate:.1%})" if row.words else ""),
                f"{row.passed_sentences}/{row.failed_sentences}/{row.indeterminable_sentences}",
            )
            for row in differentials
        ],
        # The findings summarise many small comparisons better than this table does.
        is_detail=len(differentials) > _MAX_TERMINAL_ROWS_PER_ASR * asr_count,
    )


_ROW_TYPE = RowType(
    "differentials",
    Differential,
    sort_key=lambda row, rank: (row.set, row.voice or "", row.words, rank(row.asr)),
    junit_name=lambda row: (row.asr, "differential", row.token_unit),
)
CHECK = Check(
    test=test_differential,
    is_enabled=lambda session: (
        len(session.settings.asr) > 1 and runs_beside_gate(session.settings, "max_witnessed")
    ),
    limits=("max_witnessed",),
    explain_missing=explain_missing_asr,
    plan=_plan_second_voices,
    get_note=_get_note,
    section=Section("differential", "Differential", _render_section, [_ROW_TYPE], order=30),
)
