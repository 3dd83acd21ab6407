"""The gate's decision on one metric, explained for a reviewer."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from textwrap import indent
from typing import NamedTuple

import numpy as np

from pytest_asrdiff.checks.base import Reason
from pytest_asrdiff.checks.evaluation import (
    Evaluation,
    Measurement,
    format_score,
)
from pytest_asrdiff.formatting import format_count, format_list, format_points, quote_text
from pytest_asrdiff.metrics.metric import (
    Metric,
)
from pytest_asrdiff.stats.gate import (
    MIN_CLUSTERS,
    Comparison,
    Decision,
    PairedCounts,
    estimate_required_clusters,
)
from pytest_asrdiff.stats.jackknife import Integers

_MAX_UTTERANCES_SHOWN = 3
_MAX_ERRORS_SHOWN = 8
_MAX_DAMAGE_LINES = 20


class SliceDefinition(NamedTuple):
    indices: Integers
    column: str | None = None
    """None for a slice by length."""
    is_unlabelled: bool = False


class PairedMeasurement(NamedTuple):
    baseline: Measurement
    candidate: Measurement

    def to_counts(self, clusters: Integers) -> PairedCounts:
        return PairedCounts(
            self.baseline.errors, self.candidate.errors, self.baseline.totals, clusters
        )

    def count_new_errors(self) -> Counter[str]:
        new_errors: Counter[str] = Counter()
        for index in np.flatnonzero(self.candidate.errors > self.baseline.errors).tolist():
            baseline, candidate = (Counter(side.descriptions.get(index, ())) for side in self)
            new_errors += candidate - baseline
        return new_errors


@dataclass(frozen=True)
class GateExplanation:
    metric: Metric
    decision: Decision
    baseline: Evaluation
    candidate: Evaluation
    """Both are of the utterances that were evaluated."""
    measurement: PairedMeasurement
    guards: Mapping[str, PairedMeasurement]
    slices: Mapping[str, SliceDefinition]
    utterance_count: int
    cluster_kind: str
    notes: Sequence[str]
    is_default_metric: bool

    @property
    def reason(self) -> Reason:
        decision = self.decision
        causes: dict[Reason, object] = {
            "worse_overall": decision.is_worse_overall,
            "recognition_failure": decision.recognition_failure,
            "worse_slice": decision.failed_slices,
            "worse_guard": decision.failed_guards,
            "severe_damage": decision.has_severe_damage,
            "insufficient_data": decision.verdict != "pass",
        }
        return next((reason for reason, applies in causes.items() if applies), "within_limit")

    def format_message(self) -> str:
        lines = list(self.summary)
        if self.decision.verdict != "pass" or self.decision.has_worse_utterance:
            lines += self._format_changes()
        if self.decision.verdict != "pass":
            lines += self._format_worst_utterances()
        return "\n".join(lines)

    @cached_property
    def untested_slices(self) -> list[str]:
        decision = self.decision
        if decision.stopped_early:
            return []
        return [
            name
            for name in self.slices
            if name not in decision.tested_slices and name not in decision.damaged_slices
        ]

    @cached_property
    def summary(self) -> tuple[str, ...]:
        decision, overall = self.decision, self.decision.overall
        size = format_count(self.utterance_count, "utterance")
        if decision.stopped_early:
            size = f"{len(self.candidate.scores):,} of {size} (partial: the gate stopped early)"
        metric = "" if self.is_default_metric else f" ({self.metric})"
        lines = [
            f"{self.candidate.asr} {self._format_headline()}{metric}.",
            f"{self._format_figures(overall)}, on {size}.",
        ]
        if decision.recognition_failure:
            lines.append(decision.recognition_failure)
        damage = list(self._format_damage())
        lines += damage[:_MAX_DAMAGE_LINES]
        if len(damage) > _MAX_DAMAGE_LINES:
            lines.append(f"{len(damage) - _MAX_DAMAGE_LINES:,} more are in report.json.")
        if decision.verdict == "inconclusive":
            lines.append(self._format_advice())
        guards = dict.fromkeys(
            decision.failed_guards
            + decision.damaged_guards
            + ["hallucinations"] * bool(decision.stock_phrases)
        )
        if guards and not decision.is_worse_overall:
            lines.append(f"To accept this, add --asr-ignore-metric={','.join(guards)}.")
        if self.untested_slices:
            lines.append(
                f"Checked for severe damage only, with under {MIN_CLUSTERS} {self.cluster_kind}s: "
                f"{format_list(self.untested_slices, 10)}."
            )
        return *lines, *self.notes

    def _format_headline(self) -> str:
        decision, (low, high) = self.decision, self.decision.overall.interval
        if decision.is_worse_overall:
            return "is worse than its baseline"
        if decision.recognition_failure:
            return "recognises next to nothing"
        damaged = [
            *decision.failed_slices,
            *decision.failed_guards,
            *decision.damaged_slices,
            *decision.damaged_guards,
            *(f"keyword {quote_text(keyword)}" for keyword in decision.damaged_keywords),
            *(f"hallucinated {quote_text(phrase)}" for phrase in decision.stock_phrases),
        ]
        if decision.verdict == "fail":
            return f"is worse than its baseline in part: {format_list(damaged)}"
        if damaged:
            return f"shows severe damage: {format_list(damaged)}"
        if decision.verdict == "inconclusive":
            if decision.overall.exceeds_margin:
                return "measured worse than the margin allows, on too little data to be sure"
            return "may be worse than the margin allows"
        if low > 0:
            return "is significantly worse than its baseline, but within the margin"
        if high < 0:
            return "is better than its baseline"
        if not decision.has_worse_utterance:
            return "is no worse than its baseline on any utterance"
        return "is within the margin of its baseline"

    def _format_figures(self, comparison: Comparison) -> str:
        low, high = comparison.interval
        return (
            f"{self.metric} {comparison.baseline_rate:.2%} -> "
            f"{comparison.candidate_rate:.2%}: {format_points(comparison.delta)} pp "
            f"(95% CI {format_points(low)} to {format_points(high)} pp), "
            f"against a margin of {100 * comparison.margin:.2f} pp"
        )

    def _format_damage(self) -> Iterator[str]:
        decision = self.decision
        for name in decision.failed_guards:
            yield f"Failed on {self._format_guard(name)}."
        for name in decision.failed_slices:
            yield f"Failed slice {self._format_slice(name)}."
        for name in decision.damaged_guards:
            yield f"Severe damage in {self._format_guard(name)}."
        for name in decision.damaged_slices:
            yield f"Severe damage in slice {self._format_slice(name)}."
        for name in decision.damaged_keywords:
            errors = _format_error_counts(decision.keywords[name])
            yield f"Severe damage to keyword {quote_text(name)}: {errors}."
        for phrase in decision.stock_phrases:
            change = " -> ".join(str(counts.get(phrase, 0)) for counts in decision.phrases)
            yield f"Severe damage in hallucinations: {quote_text(phrase)}, {change} times."

    def _format_slice(self, name: str) -> str:
        comparison = self.decision.slices[name]
        size = format_count(comparison.cluster_count, self.cluster_kind)
        return f"{name}: {self._format_figures(comparison)}, on {size}"

    def _format_guard(self, name: str) -> str:
        comparison = self.decision.guards[name]
        text = f"{name}: {_format_error_counts(comparison)}"
        if new_errors := self.guards[name].count_new_errors():
            text += (
                f" (p = {comparison.sign_flip.p_value:.1g}). New: {_format_most_common(new_errors)}"
            )
        return text

    def _format_advice(self) -> str:
        overall = self.decision.overall
        if self.decision.has_severe_damage:
            return (
                f"Too few {self.cluster_kind}s show this for a significant result. Correct it, or "
                "add data where it occurs."
            )
        standard_error = max(
            float(overall.sign_flip.subset_changes.std()),
            2 / max(1, int(overall.counts.totals.sum())),
        )
        required = estimate_required_clusters(
            overall.delta, overall.margin, standard_error, overall.cluster_count
        )
        size = f"about {format_count(required, self.cluster_kind)}" if required else "far more data"
        return (
            f"Settling it would take {size}, against {overall.cluster_count:,} now. This data "
            f"rules out only a loss of over {100 * overall.interval[1]:.2f} pp."
        )

    def _format_changes(self) -> Iterator[str]:
        decision, changes = self.decision, self.decision.overall.changes
        worse_count, better_count = int((changes > 0).sum()), int((changes < 0).sum())
        yield (
            f"{format_count(worse_count, 'utterance')} got worse, and {better_count:,} got better."
        )
        if new_errors := self.measurement.count_new_errors():
            yield f"New errors in {self.metric}: {_format_most_common(new_errors)}."
        missed: Counter[str] = Counter()
        fixed: Counter[str] = Counter()
        for baseline, candidate in zip(self.baseline.scores, self.candidate.scores, strict=True):
            if baseline.normalized_hypothesis != candidate.normalized_hypothesis:
                was_missed, is_missed = (
                    baseline.get_missed_indices(),
                    candidate.get_missed_indices(),
                )
                words = candidate.reference_words
                missed.update(quote_text(words[i], 40) for i in sorted(is_missed - was_missed))
                fixed.update(quote_text(words[i], 40) for i in sorted(was_missed - is_missed))
        if missed:
            yield f"Newly missed: {_format_most_common(missed)}."
        if fixed:
            yield f"Newly recognised: {_format_most_common(fixed)}."
        if better := [name for name, c in decision.tested_slices.items() if c.interval[1] < 0]:
            yield f"Better in: {format_list(better)}."
        for name, comparison in decision.guards.items():
            is_reported = name in decision.failed_guards or name in decision.damaged_guards
            if comparison.delta and not is_reported:
                yield f"Guard {name}: {_format_error_counts(comparison)}."

    def _format_worst_utterances(self) -> Iterator[str]:
        decision, changes = self.decision, self.decision.overall.changes
        # Show the utterances that explain the verdict, if it came from a part of the data.
        parts = [self.slices[n].indices for n in decision.failed_slices + decision.damaged_slices]
        parts += [
            np.flatnonzero(decision.guards[name].changes > 0)
            for name in decision.failed_guards + decision.damaged_guards
        ]
        keywords = (decision.keywords[name] for name in decision.damaged_keywords)
        parts += [keyword.counts.clusters[keyword.changes > 0] for keyword in keywords]
        if decision.is_worse_overall or not parts:
            parts = [np.flatnonzero(changes > 0)]
        indices = np.unique(np.concatenate(parts)).tolist()
        for index in nlargest(_MAX_UTTERANCES_SHOWN, indices, key=changes.tolist().__getitem__):
            utterance = self.candidate.utterances[index]
            baseline, candidate = self.baseline.scores[index], self.candidate.scores[index]
            errors = " -> ".join(str(side.errors[index]) for side in self.measurement)
            yield f"\n{utterance.source_location}: {errors} errors in {self.metric}"
            yield f"  baseline:\n{indent(baseline.diff(), '    ')}"
            yield f"  candidate:\n{indent(format_score(candidate, utterance), '    ')}"


def _format_error_counts(comparison: Comparison) -> str:
    baseline, candidate, total = (int(column.sum()) for column in comparison.counts[:3])
    return f"{baseline:,} -> {format_count(candidate, 'error')} in {total:,}"


def _format_most_common(counts: Counter[str]) -> str:
    return format_list(
        [f"{key} ({count:,})" for key, count in counts.most_common()], _MAX_ERRORS_SHOWN
    )
