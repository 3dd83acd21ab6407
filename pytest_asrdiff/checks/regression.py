"""The gate: a paired comparison of a candidate with a baseline file or another ASR."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pytest_asrdiff.checks.base import Check, Result, rank_verdict
from pytest_asrdiff.checks.baseline import (
    Baseline,
    get_run_baseline,
    open_comparand,
    require_baseline,
)
from pytest_asrdiff.checks.baseline_update import record_dataset
from pytest_asrdiff.checks.evaluation import (
    FEW_SPEAKERS_NOTE,
    Evaluation,
    Measurement,
    as_utterances,
    evaluate_source,
    get_default_metric,
    require_paired_totals,
    require_total,
    require_words,
    resolve_metric,
    tag_token_units,
)
from pytest_asrdiff.checks.gate_explanation import (
    GateExplanation,
    PairedMeasurement,
    SliceDefinition,
)
from pytest_asrdiff.checks.groups import group_utterances
from pytest_asrdiff.checks.keywords import find_terms, validate_keywords
from pytest_asrdiff.checks.limits import describe_recognition_failure
from pytest_asrdiff.checks.sections import (
    Block,
    IntervalChart,
    Point,
    Rows,
    RowType,
    Section,
    Summary,
    Table,
    Verdict,
    format_change,
)
from pytest_asrdiff.config.parsers import Margin
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.errors import SettingError, suggest_name
from pytest_asrdiff.formatting import format_count
from pytest_asrdiff.metrics.failures import count_stock_phrases
from pytest_asrdiff.metrics.metric import (
    GUARDS,
    WER,
    Metric,
    count_occurrences,
    create_keyword_metric,
)
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.stats.gate import (
    MIN_CLUSTERS,
    Decision,
    PairedCounts,
    compare_guard,
    compare_with_margin,
    find_early_failure,
)
from pytest_asrdiff.stats.jackknife import Integers
from pytest_asrdiff.stats.sampling import shuffle_indices
from pytest_asrdiff.types import Utterance, normalize_column_name

_LENGTH_EDGES = {"s": (3, 10, 30), "words": (8, 25, 75)}


class Slice(msgspec.Struct, frozen=True):
    name: str
    units: int
    baseline_wer: float
    wer: float
    delta: float
    interval: tuple[float, float]
    margin: float
    column: str | None = None
    """The column that it is a group of. None for a slice by length."""


class GuardCount(msgspec.Struct, frozen=True):
    """A guard metric. `worse` and `better` count the errors added and removed."""

    name: str
    worse: int
    better: int
    p_value: float
    failed: bool
    damaged: bool = False
    """Severely worse, with too little evidence for `failed`."""
    baseline_errors: int | None = None
    errors: int | None = None
    total: int | None = None


class Gate(msgspec.Struct, frozen=True):
    """A candidate against its baseline. The rates are of the utterances that were evaluated."""

    asr: str
    baseline: str
    set: str
    verdict: Verdict
    summary: tuple[str, ...]
    baseline_wer: float
    wer: float
    delta: float
    interval: tuple[float, float]
    margin: float
    evaluated: int
    total: int
    unit: str
    failed_slices: tuple[str, ...]
    untested_slices: tuple[str, ...]
    slices: tuple[Slice, ...]
    harms: tuple[GuardCount, ...]
    damaged_slices: tuple[str, ...] = ()
    """Slices that are severely worse, with too little evidence for `failed_slices`."""
    damaged_keywords: tuple[str, ...] = ()
    stock_phrases: tuple[str, ...] = ()
    """Word pairs that the candidate hallucinates across utterances, and the baseline did not."""
    partial: bool = False
    """True after an early stop, when the figures are of a sample."""
    metric: str = "wer"
    """The metric of the rates in this row and its slices: of several gated, the worst."""
    failed_metrics: tuple[str, ...] = ()
    """The gated metrics and the guards that failed."""
    token_unit: str | None = None
    tested_columns: tuple[str, ...] = ()
    """The columns with a group that was tested, or severely damaged, as a slice."""

    def tests_column(self, by: str) -> bool:
        return by in self.tested_columns


@dataclass(frozen=True, kw_only=True, repr=False)
class RegressionResult(Result):
    check = "regression"

    @property
    def gate(self) -> Gate | None:
        """The gate's row of report.json. None if the run recorded the baseline.

        If words and characters have a row each, this is the one that gave the verdict.
        """
        return next((gate for gate in self.rows.select(Gate) if gate.verdict == self.verdict), None)


class _GateOptions(NamedTuple):
    margin: Margin
    metrics: Sequence[Metric]
    """Each must be within `margin`."""
    guards: Sequence[Metric]
    """These fail the gate only when they are significantly worse."""
    keywords: Sequence[str]


def run_gate(
    session: Session,
    asr: ASR,
    utterances: Sequence[Utterance],
    baseline: Baseline | ASR,
    margin: Margin,
    *,
    by: Sequence[str] | None = None,
    keywords: Sequence[str] | None = None,
    metrics: Sequence[Metric | str] | None = None,
) -> RegressionResult:
    """Gate or record `asr`. `by`, `keywords` and `metrics` add to the session's options."""
    settings = session.settings
    groups = list(settings.group)
    if by is not None:
        # This test may gate other data than the run's groups are meant for.
        groups = [*by, *(group for group in groups if _has_group(utterances, group))]
    distinct = {_parse_group(group): group for group in reversed(groups)}
    terms = session.keywords
    if keywords is not None:
        terms = list(dict.fromkeys([*keywords, *terms])) if keywords else []
    gated = _resolve_metrics(session, metrics or (), terms)
    options = _GateOptions(margin, gated, _select_guards(session, terms, gated), terms)
    result = _check_regression(asr, utterances, baseline, [*reversed(distinct.values())], options)

    def is_tested(group: str) -> bool:
        """A column whose groups are all too small has not been tested."""
        column, gates = distinct.get(_parse_group(group)), result.rows.select(Gate)
        return column is not None and (
            not (gates and result.passed) or any(gate.tests_column(column) for gate in gates)
        )

    satisfied = {
        "baseline": baseline is get_run_baseline(session),
        "margin": True,
        "metric": True,
        "group": all(map(is_tested, settings.group)),
        "keywords": bool(terms),
    }
    return replace(result, satisfied_options=frozenset(filter(satisfied.get, satisfied)))


def _parse_group(group: str) -> frozenset[str]:
    return frozenset(map(normalize_column_name, group.split("+")))


def _has_group(utterances: Sequence[Utterance], group: str) -> bool:
    try:
        return bool(group_utterances(utterances, group, {})[0])
    except SettingError:
        return False


def _resolve_metrics(
    session: Session, metrics: Sequence[Metric | str] = (), keywords: Sequence[str] | None = None
) -> list[Metric]:
    """Return `metrics` and the session's, each once. WER leads, if it is among them."""
    specs = [*((m, None) for m in metrics), *((name, "metric") for name in session.settings.metric)]
    # By spec, since resolving one twice may create two objects.
    resolved = {repr(s): resolve_metric(session, s, option, keywords) for s, option in specs}
    by_name: dict[str, Metric] = {}
    for metric in resolved.values():
        if by_name.setdefault(metric.name, metric).count != metric.count:
            raise SettingError(
                f"metric={metric.name!r}: two different metrics have this name. Rename one."
            )
    return sorted(by_name.values(), key=lambda metric: metric is not WER) or [WER]


def _select_guards(
    session: Session, keywords: Sequence[str] = (), gated: Sequence[Metric] = ()
) -> list[Metric]:
    """Return the guards that are not ignored. WER is one, unless it is `gated`."""
    guards = {guard.name: guard for guard in (*GUARDS, create_keyword_metric(keywords), WER)}
    ignored = session.settings.ignore_metric
    if unknown := [name for name in ignored if name not in guards]:
        raise SettingError(
            f"--asr-ignore-metric={unknown[0]}: no such guard."
            f"{suggest_name(unknown[0], guards)} Known: {', '.join(guards)}."
        )
    if WER in gated:
        del guards[WER.name]
    return [guard for name, guard in guards.items() if name not in ignored]


def _check_regression(
    asr: ASR,
    utterances: Sequence[Utterance],
    baseline: Baseline | ASR,
    columns: Sequence[str],
    options: _GateOptions,
) -> RegressionResult:
    session = asr.session
    # A duplicate is no further evidence. Sorted, so that row order can't change the sign flips.
    distinct = sorted(
        dict.fromkeys(as_utterances(utterances)),
        key=lambda u: (u.id if u.has_id else "", u.text, u.speaker or "", u.voice or ""),
    )
    token_units = tag_token_units(session, distinct)
    utterances = token_units.utterances
    with_text = [utterance for utterance in utterances if utterance.text.strip()]
    if with_text and not any(session.get_scorer(u.language).tokenize(u.text) for u in with_text):
        require_words(evaluate_source(asr, with_text[:1]))
    slices, notes = _define_slices(asr, utterances, columns)
    comparand = open_comparand(baseline, asr)
    if comparand.to_update:
        parts = token_units.parts.values()
        updates = (record_dataset(asr, part, comparand.to_update, options.margin) for part in parts)
        rows, recorded, messages = zip(*updates, strict=True)
        return RegressionResult(
            verdict="pass",
            reason="recorded",
            message="\n".join(messages),
            rows=Rows(rows),
            evaluations=recorded,
            notes=messages,
        )
    notes += validate_keywords(session, utterances, options.keywords)
    baseline_evaluation = evaluate_source(comparand.source, utterances)
    notes += comparand.notes
    for metric in options.metrics:
        if metric is not WER:
            require_total(baseline_evaluation, metric, baseline_evaluation.measure_metric(metric))
    family_size = len(token_units.indices) * (len(options.metrics) + (WER in options.guards))

    def rank_explanation(explanation: GateExplanation) -> tuple[int, bool]:
        return rank_verdict(explanation.decision.verdict), explanation.decision.is_waivable

    gates, evaluations, explanations = Rows(), [], []
    for unit, part in token_units.split(baseline_evaluation).items():
        part_indices = np.array(token_units.indices[unit])
        part_slices = {
            name: definition._replace(indices=indices)
            for name, definition in slices.items()
            if len(indices := np.flatnonzero(np.isin(part_indices, definition.indices)))
        }
        by_metric = _decide_metrics(asr, part, part_slices, options, family_size, notes)
        worst, *_ = by_metric = sorted(by_metric, key=rank_explanation)
        explanations += by_metric
        gates.append(_create_gate_row(comparand.name, by_metric))
        sampled_from = worst.utterance_count if worst.decision.stopped_early else 0
        evaluations.append(
            replace(
                worst.candidate,
                compared_with=("baseline", worst.baseline),
                sampled_from=sampled_from,
            )
        )
    explanations.sort(key=rank_explanation)
    return RegressionResult(
        verdict=explanations[0].decision.verdict,
        reason=explanations[0].reason,
        message="\n\n".join(explanation.format_message() for explanation in explanations),
        rows=gates,
        evaluations=evaluations + [baseline_evaluation] * comparand.is_reported,
        waivable=all(explanation.decision.is_waivable for explanation in explanations),
    )


def _define_slices(
    asr: ASR, utterances: Sequence[Utterance], columns: Sequence[str]
) -> tuple[dict[str, SliceDefinition], list[str]]:
    """Return the slices by name, and notes on missing labels."""
    slices, notes = {}, []
    for column in columns:
        groups, unlabelled_count = group_utterances(utterances, column, asr.session.settings.bins)
        if not groups:
            raise SettingError(
                f"--asr-group={column}: no utterance has a label. Fill it in, or drop it."
            )
        for label, indices in groups.items():
            slices[f"{column}={label}"] = SliceDefinition(np.array(indices), column)
        if unlabelled_count:
            unlabelled = np.delete(np.arange(len(utterances)), np.concatenate([*groups.values()]))
            slices[f"no {column}"] = SliceDefinition(unlabelled, column, is_unlabelled=True)
            notes.append(f"No {column} is given for {format_count(unlabelled_count, 'utterance')}.")
    lengths, unit = asr.measure_lengths(utterances)
    short, medium, long = edges = _LENGTH_EDGES[unit]
    bins = np.digitize(lengths, edges)
    names = [f"under {short}", f"{short}-{medium}", f"{medium}-{long}", f"{long}+"]
    if len(used_bins := np.unique(bins)) > 1:
        for index in used_bins:
            slices[f"length={names[index]} {unit}"] = SliceDefinition(np.flatnonzero(bins == index))
    return slices, notes


def _decide_metrics(
    asr: ASR,
    baseline: Evaluation,
    slices: Mapping[str, SliceDefinition],
    options: _GateOptions,
    family_size: int,
    notes: Sequence[str],
) -> list[GateExplanation]:
    """Decide on each gated metric. The first also has the guards, and may stop the gate early."""
    session, utterances, margin = asr.session, baseline.utterances, options.margin
    cluster_kind, clusters = baseline.clusters
    notes = list(notes)
    if cluster_kind == "utterance":
        notes.append(FEW_SPEAKERS_NOTE)
    if not all(map(session.is_english, utterances)):
        notes.append(
            "Negations and number words are known in English only. List others with --asr-keywords."
        )
    metrics = [get_default_metric(baseline) if m is WER else m for m in options.metrics]
    measurements = [baseline.measure_metric(metric) for metric in metrics]
    explain = partial(
        GateExplanation,
        slices=slices,
        utterance_count=len(utterances),
        cluster_kind=cluster_kind,
        is_default_metric=options.metrics == [WER],
    )

    def evaluate_sample(indices: Integers) -> tuple[Evaluation, Evaluation, PairedMeasurement]:
        sample = baseline.select(indices.tolist())
        candidate = evaluate_source(asr, sample.utterances)
        return (
            sample,
            candidate,
            _measure_pair(metrics[0], sample.measure_metric(metrics[0]), candidate),
        )

    if baseline.counts.words and not asr.has_transcripts(utterances):
        asr.set_drafts(utterances, (transcript.text for transcript in baseline.transcripts))
        keys = [f"{utterance.id} {utterance.voice}" for utterance in utterances]
        early_failure = find_early_failure(
            lambda indices: evaluate_sample(indices)[2].candidate.errors,
            baseline=measurements[0].errors,
            totals=measurements[0].totals,
            clusters=clusters,
            order=np.array(shuffle_indices(keys, session.settings.seed)),
            margin=margin,
        )
        if early_failure:
            indices, overall = early_failure
            decision = Decision(overall, stopped_early=True)
            return [explain(metrics[0], decision, *evaluate_sample(indices), {}, notes=notes)]

    candidate = evaluate_source(asr, utterances)
    pairs = enumerate(zip(baseline.transcripts, candidate.transcripts, strict=True))
    changed = [i for i, (b, c) in pairs if (b.text, b.words) != (c.text, c.words)]
    scorers = {transcript.scorer for transcript in baseline.transcripts}
    guards = {}
    for guard in options.guards:
        paired = _measure_pair(guard, baseline.measure_metric(guard), candidate, changed)
        # This depends on the references alone, so the candidate can't change the family's size.
        if paired.baseline.totals.any() or any(map(guard.applies_without_total, scorers)):
            guards[guard.name] = paired

    def decide(paired: PairedMeasurement) -> Decision:
        counts = paired.to_counts(clusters)
        comparisons = {
            name: compare_with_margin(counts.select(definition.indices), margin)
            for name, definition in slices.items()
            if counts.totals[definition.indices].any()
        }
        return Decision(compare_with_margin(counts, margin), comparisons, dataset_count=family_size)

    explanations: list[GateExplanation] = []
    for metric, measurement in zip(metrics, measurements, strict=True):
        decision = decide(paired := _measure_pair(metric, measurement, candidate, changed))
        if not explanations:
            decision = _add_guards(decision, baseline, candidate, guards, options)
        explanations.append(
            explain(metric, decision, baseline, candidate, paired, guards, notes=notes)
        )
        notes = []
    if wer := guards.get(WER.name):
        # Gating another metric must not hide a slice whose WER is worse.
        decision = replace(decide(wer), slices_only=True)
        if decision.verdict != "pass":
            explanations.append(explain(WER, decision, baseline, candidate, wer, guards, notes=[]))
    return explanations


def _add_guards(
    decision: Decision,
    baseline: Evaluation,
    candidate: Evaluation,
    guards: Mapping[str, PairedMeasurement],
    options: _GateOptions,
) -> Decision:
    # The guards' margins follow the WER's, whichever metric is gated.
    wer, clusters = decision.overall, baseline.clusters.indices
    if WER not in options.metrics:
        counts = PairedCounts(baseline.errors, candidate.errors, baseline.words, clusters)
        wer = compare_with_margin(counts, options.margin)
    # Word errors come in bursts, whereas `compare_guard` takes errors to be independent.
    comparisons = {
        name: wer if name == WER.name else compare_guard(paired.to_counts(clusters), wer)
        for name, paired in guards.items()
    }
    by_keyword = {}
    if "keywords" in guards:
        by_keyword = _count_each_keyword(baseline, candidate, options.keywords, guards["keywords"])
    if "hallucinations" in guards:
        phrases = count_stock_phrases(baseline.scores), count_stock_phrases(candidate.scores)
        decision = replace(decision, phrases=phrases)
    return replace(
        decision,
        guards=comparisons,
        keywords={name: compare_guard(counts, wer) for name, counts in by_keyword.items()},
        recognition_failure=describe_recognition_failure(candidate),
    )


def _measure_pair(
    metric: Metric,
    baseline: Measurement,
    candidate: Evaluation,
    changed: Sequence[int] | None = None,
) -> PairedMeasurement:
    """`changed` are the indices where the transcripts differ. Only those are measured again."""
    indices = list(range(len(candidate.utterances)) if changed is None else changed)
    measurement = candidate.select(indices).measure_metric(metric)
    require_paired_totals(metric.name, baseline.totals[indices], measurement.totals)
    errors = baseline.errors.copy()
    errors[indices] = measurement.errors
    descriptions = {indices[index]: texts for index, texts in measurement.descriptions.items()}
    return PairedMeasurement(baseline, Measurement(errors, baseline.totals, descriptions))


def _count_each_keyword(
    baseline: Evaluation, candidate: Evaluation, keywords: Sequence[str], pooled: PairedMeasurement
) -> dict[str, PairedCounts]:
    """Each keyword's counts, on the utterances that have it. Their indices are the clusters."""
    indices = np.flatnonzero(
        pooled.baseline.totals + pooled.baseline.errors + pooled.candidate.errors
    ).tolist()
    matches: defaultdict[str, defaultdict[int, tuple[list[Any], list[Any]]]]
    matches = defaultdict(lambda: defaultdict(lambda: ([], [])))
    for side, evaluation in enumerate((baseline, candidate)):
        for index, keyword, occurrence in find_terms(evaluation.select(indices), keywords):
            matches[keyword][indices[index]][side].append((keyword, occurrence))
    counts = {}
    for keyword, by_index in matches.items():
        rows = []
        for index, sides in by_index.items():
            (baseline_errors, total), (errors, _) = map(count_occurrences, sides)
            rows.append((len(baseline_errors), len(errors), total, index))
        if any(row[2] for row in rows):
            counts[keyword] = PairedCounts(*np.array(rows, np.int64).T)
    return counts


def _create_gate_row(baseline_name: str, explanations: Sequence[GateExplanation]) -> Gate:
    """`explanations` has each gated metric, worst first. The rates are of that one."""
    worst, decisions = explanations[0], [explanation.decision for explanation in explanations]
    decision, overall = worst.decision, worst.decision.overall
    failed_slices = dict.fromkeys(name for d in decisions for name in d.failed_slices)
    damaged_slices = dict.fromkeys(
        name for d in decisions for name in d.damaged_slices if name not in failed_slices
    )
    slices = tuple(
        Slice(
            name,
            c.cluster_count,
            c.baseline_rate,
            c.candidate_rate,
            c.delta,
            c.interval,
            c.margin,
            worst.slices[name].column,
        )
        for name, c in decision.slices.items()
        if name in decision.tested_slices or name in damaged_slices
    )
    failed_metrics = [
        e.metric.name
        for e in explanations
        if e.decision.is_worse_overall or e.decision.failed_slices
    ] + [name for d in decisions for name in d.failed_guards]
    # A constant column's only slice is the whole set, unless that was split by token unit.
    slice_counts = Counter(definition.column for definition in worst.slices.values())
    tested_columns = dict.fromkeys(
        row.column
        for row in slices
        if row.column
        and not worst.slices[row.name].is_unlabelled
        and (slice_counts[row.column] > 1 or worst.candidate.token_unit)
    )
    return Gate(
        asr=worst.candidate.asr,
        baseline=baseline_name,
        set=worst.candidate.dataset_name,
        verdict=decision.verdict,
        summary=tuple(line for explanation in explanations for line in explanation.summary),
        baseline_wer=overall.baseline_rate,
        wer=overall.candidate_rate,
        delta=overall.delta,
        interval=overall.interval,
        margin=overall.margin,
        evaluated=len(worst.candidate.scores),
        total=worst.utterance_count,
        unit=worst.cluster_kind,
        failed_slices=tuple(failed_slices),
        untested_slices=tuple(n for n in worst.untested_slices if n not in damaged_slices),
        slices=slices,
        harms=tuple(_create_guard_row(d, name) for d in decisions for name in d.guards),
        damaged_slices=tuple(damaged_slices),
        damaged_keywords=tuple(keyword for d in decisions for keyword in d.damaged_keywords),
        stock_phrases=tuple(phrase for d in decisions for phrase in d.stock_phrases),
        partial=decision.stopped_early,
        metric=worst.metric.name,
        failed_metrics=tuple(dict.fromkeys(failed_metrics)),
        token_unit=worst.candidate.token_unit,
        tested_columns=tuple(tested_columns),
    )


def _create_guard_row(decision: Decision, name: str) -> GuardCount:
    guard = decision.guards[name]
    return GuardCount(
        name,
        worse=int(np.maximum(guard.changes, 0).sum()),
        better=int(np.maximum(-guard.changes, 0).sum()),
        p_value=guard.sign_flip.p_value,
        failed=name in decision.failed_guards,
        damaged=name in decision.damaged_guards,
        baseline_errors=int(guard.counts.baseline.sum()),
        errors=int(guard.counts.candidate.sum()),
        total=int(guard.counts.totals.sum()),
    )


def get_built_in_gate(
    session: Session, asr: ASR, utterances: Sequence[Utterance]
) -> RegressionResult:
    """Return the run's gate on a fixture's utterances. It is computed once per session."""
    results = session.get_component(_create_gate_memo)
    if (key := (asr, tuple(utterances))) not in results:
        baseline = require_baseline(session)
        results[key] = run_gate(session, asr, utterances, baseline, session.settings.margin)
    return results[key]


def _create_gate_memo(session: Session) -> dict[object, RegressionResult]:
    return {}


def test_regression(
    session: Session, asr: ASR, utterances: Sequence[Utterance], baseline: Baseline
) -> Iterator[Result]:
    yield get_built_in_gate(session, asr, utterances)


def _is_enabled(session: Session) -> bool:
    # A misspelt name fails before any transcription.
    _select_guards(session, gated=_resolve_metrics(session))
    return session.settings.baseline is not None


def _explain_missing(settings: Settings, option: str) -> str | None:
    if option in CHECK.modifiers and settings.baseline is None:
        return f"The {option} is that of the gate: add --asr-baseline"
    return None


def _format_plan(session: Session, inputs: Collection[str]) -> Iterator[tuple[str, str]]:
    if "baseline" in inputs and (baseline := get_run_baseline(session)):
        yield "gate", baseline.format_plan(session.asrs.values())


def _render_section(rows: Rows) -> Iterator[Block]:
    for gate in rows.select(Gate):
        yield Summary(gate.summary[0], gate.summary[1:], gate.verdict)
        flags = dict.fromkeys(gate.failed_slices, "failed") | dict.fromkeys(
            gate.damaged_slices, "severe damage"
        )
        overall_label = (
            f"{gate.evaluated:,} utterances (partial)" if gate.partial else "all utterances"
        )
        by_name: dict[str, Gate | Slice] = {overall_label: gate}
        by_name |= {
            s.name: s for s in sorted(gate.slices, key=lambda s: (s.name not in flags, -s.delta))
        }
        failed = {*flags, *[overall_label] * (gate.verdict == "fail" and gate.delta > gate.margin)}
        metric = gate.metric.upper() if gate.metric in ("wer", "cer") else gate.metric
        yield IntervalChart(
            "Change against the margin",
            f"pp of {metric} added, with the 95% CI",
            [
                Point(name, r.delta, r.interval, name in failed, r.margin)
                for name, r in by_name.items()
            ],
            "margin",
        )
        yield Table(
            "The gate by slice",
            ("slice", f"baseline {metric}", "candidate", "pp added (95% CI)", "margin (pp)", ""),
            [
                (
                    name,
                    f"{r.baseline_wer:.2%}",
                    f"{r.wer:.2%}",
                    format_change(r.delta, r.interval),
                    f"{100 * r.margin:.2f}",
                    flags.get(name, ""),
                )
                for name, r in by_name.items()
            ],
            is_detail=True,
        )


def _to_group_records(gate: Gate) -> Iterator[dict[str, Any]]:
    for row in gate.slices:
        values = msgspec.structs.asdict(row)
        del values["column"]
        values["delta_interval"] = values.pop("interval")
        yield {
            "asr": gate.asr,
            "set": gate.set,
            "check": "gate",
            "group": values.pop("name"),
            **values,
            "failed": row.name in gate.failed_slices,
            "damaged": row.name in gate.damaged_slices,
        }


CHECK = Check(
    test=test_regression,
    is_enabled=_is_enabled,
    options=("baseline", "group", "keywords"),
    modifiers=("margin", "metric"),
    is_superseded=lambda inputs, options: "baseline" in inputs,
    explain_missing=_explain_missing,
    hints={
        "baseline": "A test that takes `asr_baseline` replaces test_regression, so it must "
        "call assert_no_regression; or add --asr-suite=always.",
        "group": f"The gated data must have the column, with a group of {MIN_CLUSTERS} speakers "
        "or more.",
    },
    plan=_format_plan,
    section=Section(
        "gates",
        "Gate",
        _render_section,
        [
            RowType(
                "gates",
                Gate,
                lambda row, rank: (rank(row.asr), row.set),
                lambda row: (row.asr, "gate", row.token_unit),
                _to_group_records,
            )
        ],
        order=10,
    ),
)
