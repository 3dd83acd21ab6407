"""The bias test's verdict on one column, and its explanation."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pytest_asrdiff.checks.base import Reason
from pytest_asrdiff.checks.bias.measurement import (
    Bias,
    BiasMethod,
    BiasSample,
    Grouping,
    MetricValues,
    sort_groups,
)
from pytest_asrdiff.checks.limits import describe_recognition_failure
from pytest_asrdiff.checks.regression import Gate
from pytest_asrdiff.checks.sections import Verdict
from pytest_asrdiff.formatting import format_count, format_list
from pytest_asrdiff.metrics.metric import describe_confusion
from pytest_asrdiff.stats.disparity import ALPHA, MIN_CLUSTERS_PER_GROUP
from pytest_asrdiff.stats.jackknife import ClusterSums, Estimate, Integers, estimate_rate_difference

_MIN_RELEVANT_GAP = 0.05
# Nearly every column has rare labels, which no realistic data set could measure. These are the
# fractions of the tested total that one such group, and all together, may hold.
_MAX_RARE_GROUP_FRACTION = 0.05
_MAX_RARE_TOTAL_FRACTION = 0.20
_SEVERE_GAP = 0.25
_SEVERE_RATIO = 3
_MIN_EXCESS_ERRORS = 20
_MAX_LISTED_ERRORS = 6
_MAX_LISTED_GROUPS = 20
_MAX_ALIGNED_UTTERANCES = 5_000


class Decision(NamedTuple):
    verdict: Verdict
    reason: Reason
    headline: str
    worst_group: str | None = None
    """The group whose errors the summary lists."""


def decide_column(grouping: Grouping, max_gap: float | None, gate: Gate | None) -> Decision:
    if gate and max_gap is None and gate.tests_column(grouping.column) and not grouping.is_constant:
        headline = "the gate decides, and it failed none of these groups."
        decision = Decision("pass", "within_limit", headline)
    elif len(grouping.tested_names) < 2:
        decision = Decision("inconclusive", "insufficient_data", _describe_small_groups(grouping))
    elif max_gap is not None:
        decision = _test_bounded_gap(grouping, max_gap)
    elif grouping.sample.baseline:
        decision = _test_widening(grouping, grouping.sample.baseline)
    else:
        decision = _test_any_gap(grouping)
    if decision.verdict == "fail":
        return decision
    if gate and (slice_decision := _check_gate_slices(gate, grouping.column)):
        return slice_decision
    evaluation = grouping.sample.evaluation
    if decision.verdict == "pass" and (failure := describe_recognition_failure(evaluation)):
        headline = f"equal rates are uninformative, since {failure}"
        return Decision("inconclusive", "unrecognized_speech", headline)
    return decision


def _test_any_gap(grouping: Grouping) -> Decision:
    method, disparity, p_value = grouping.sample.method, grouping.disparity, grouping.p_value
    if p_value <= ALPHA:
        gaps = disparity.gaps_to_rest
        worse_names = [name for name, gap in gaps.items() if gap.value >= 0]
        name = min(worse_names or gaps, key=lambda name: gaps[name].compute_p_value())
        rate = disparity.groups[name].rate
        group, rest = (format_value(r, method.is_rate) for r in (rate, rate - gaps[name].value))
        headline = (
            f"{name} is worse, at {group} {method.metric_name} against {rest} for the rest, a gap "
            f"of {_format_estimate(method, gaps[name])}; p = {p_value:.2g}."
        )
        # The test is two-sided, so the evidence may be a better group, and this CI may include 0.
        outlier = min(gaps, key=lambda name: gaps[name].compute_p_value())
        if method.test == "jackknife" and len(gaps) > 2 and gaps[outlier].value < 0:
            headline += f" That p-value is for {outlier}, which is better than the rest."
        return Decision("fail", "disparity", headline, name)
    subject = "This data" if method.test == "jackknife" else "With this data, the default test"
    headline = f"no group differs significantly (p = {p_value:.2g}). {subject}"
    return _require_power(
        grouping, disparity.compute_detectable_gaps(ALPHA / grouping.test_count), headline
    )


def _test_bounded_gap(grouping: Grouping, max_gap: float) -> Decision:
    method, gaps = grouping.sample.method, grouping.disparity.pairwise_gaps
    comparison_count = len(gaps) * grouping.test_count
    limit = f"the limit of {method.format_gap(max_gap)}"

    def describe_pair(pair: tuple[str, str]) -> str:
        return f"{pair[0]} is worse than {pair[1]} by {_format_estimate(method, gaps[pair])}"

    pair = min(gaps, key=lambda pair: gaps[pair].compute_p_value(max_gap))
    if (p_value := gaps[pair].compute_p_value(max_gap) * comparison_count) <= ALPHA:
        headline = f"{describe_pair(pair)}, over {limit}; p = {p_value:.2g}."
        return Decision("fail", "disparity", headline, pair[0])
    pair = max(gaps, key=lambda pair: gaps[pair].interval[1])
    gap = gaps[pair]
    if gap.interval[1] <= max_gap:
        headline = f"every gap is within {limit}. At most, {describe_pair(pair)}."
        return _find_large_gap(grouping, max_gap) or Decision("pass", "within_limit", headline)
    advice = "No amount of data can resolve a gap that equals the limit: change the limit."
    if gap.value != max_gap:
        detectable_gap = gap.compute_detectable_effect(
            ALPHA / comparison_count if gap.value > max_gap else ALPHA
        )
        factor = max(2, math.ceil((detectable_gap / (max_gap - gap.value)) ** 2))
        advice = f"It needs about {factor:,} times as many {grouping.sample.clusters.kind}s."
    headline = f"{describe_pair(pair)}, which may be over {limit}. {advice}"
    return Decision("inconclusive", "insufficient_data", headline)


def _test_widening(grouping: Grouping, baseline: MetricValues) -> Decision:
    if (grouping.sample.values.counts == baseline.counts).all():
        headline = "no gap has widened: every utterance scores as in the baseline."
        return Decision("pass", "within_limit", headline)
    changes = grouping.disparity.estimate_widening(grouping.build_disparity(baseline))
    comparison_count = len(changes) * grouping.test_count
    worse, better = min(changes, key=lambda pair: changes[pair].one_sided_p_value)
    # Either group of a pair may be the worse one, so each pair is two comparisons.
    p_value = min(1.0, 2 * changes[worse, better].one_sided_p_value * comparison_count)
    if p_value <= ALPHA:
        change = _format_estimate(grouping.sample.method, changes[worse, better])
        headline = f"the gap has widened. {worse} is worse than {better} by a further {change}"
        return Decision("fail", "disparity", f"{headline}; p = {p_value:.2g}.", worse)
    by_pair = {
        pair: gap.compute_detectable_effect(ALPHA / comparison_count)
        for pair, gap in changes.items()
    }
    # A group's regression is detected first in its most precise pair.
    detectable = {
        name: min(gap for pair, gap in by_pair.items() if name in pair)
        for name in grouping.tested_names
    }
    headline = f"no gap has widened significantly (p = {p_value:.2g}). This data"
    return _require_power(grouping, detectable, headline, baseline)


def _check_gate_slices(gate: Gate, column: str) -> Decision | None:
    """Return None unless the gate found a slice of `column` worse."""

    def format_slices(names: Iterable[str]) -> str:
        return format_list(
            [row.name for row in gate.slices if row.column == column and row.name in names]
        )

    if names := format_slices(gate.failed_slices):
        return Decision("fail", "worse_slice", f"the gate decides, and it failed {names}.")
    if names := format_slices(gate.damaged_slices):
        headline = f"{names} is severely worse, without enough evidence to fail. Add speakers."
        return Decision("inconclusive", "severe_damage", headline)
    names = format_slices(row.name for row in gate.slices if row.delta > row.margin)
    if names and gate.verdict == "fail":
        headline = f"the gate failed, and {names} is over its margin."
        return Decision("inconclusive", "insufficient_data", headline)
    return None


def _require_power(
    grouping: Grouping,
    detectable: Mapping[str, float],
    pass_prefix: str,
    baseline: MetricValues | None = None,
) -> Decision:
    """Decide a test that found no effect: it passes only if it could have found a relevant one.

    `detectable` is each tested group's effect at 80% power: a gap, or its growth from `baseline`.
    """
    sample, format_gap = grouping.sample, grouping.sample.method.format_gap
    effect, relevant_gap = "widening" if baseline else "gap", _compute_relevant_gap(sample)
    underpowered = [name for name, gap in detectable.items() if gap > relevant_gap]
    underpowered.sort(key=detectable.__getitem__)
    sizes = {name: float(sums.totals.sum()) for name, sums in grouping.disparity.groups.items()}
    total = sum(sizes.values())
    required = [name for name in underpowered if sizes[name] > _MAX_RARE_GROUP_FRACTION * total]
    is_negligible = sum(sizes[name] for name in underpowered) <= _MAX_RARE_TOTAL_FRACTION * total
    if required or not is_negligible or len(detectable) - len(underpowered) < 2:
        required = required or underpowered
        gap = detectable[required[-1]]
        headline = (
            f"there is too little data to detect a {effect} of {format_gap(relevant_gap)}: for "
            f"{format_list(required)}, the detectable {effect} is up to {format_gap(gap)}. Add up "
            f"to {math.ceil((gap / relevant_gap) ** 2):,} times as many {sample.clusters.kind}s "
            "to those groups, or merge small groups."
        )
        return Decision("inconclusive", "insufficient_data", headline)
    gap = max(gap for gap in detectable.values() if gap <= relevant_gap)
    exception = f", except in the rare groups {format_list(underpowered)}" if underpowered else ""
    headline = f"{pass_prefix} could have detected a {effect} of {format_gap(gap)}{exception}."
    large_gap = _find_large_gap(grouping, relevant_gap, baseline)
    return large_gap or Decision("pass", "within_limit", headline)


def _compute_relevant_gap(sample: BiasSample) -> float:
    """Half the overall metric, and at least 5 pp, or 5% of a function's range."""
    values = sample.values
    overall = abs(float(values.counts.sum() / values.totals.sum()))
    # Repetition loops can take an error rate over 100%, which must not loosen the test further.
    if sample.method.is_rate:
        overall = min(overall, 1.0)
    return max(overall / 2, _MIN_RELEVANT_GAP * values.error_size)


def _find_large_gap(
    grouping: Grouping, min_gap: float, baseline: MetricValues | None = None
) -> Decision | None:
    """Block a pass if a group of any size is measured over `min_gap` worse than the other groups.

    The unlabelled utterances count as a group. With `baseline`, only the gap's growth counts.
    """
    sample, values = grouping.sample, grouping.sample.values
    subsets = [*grouping.members.items(), (None, grouping.unlabelled_indices)]
    large_gaps = {}
    for name, indices in subsets:
        is_other = np.ones(len(values.totals), bool)
        is_other[indices] = is_other[grouping.unlabelled_indices] = False
        others = np.flatnonzero(is_other)
        if not (values.totals[indices].any() and values.totals[others].any()):
            continue
        gap = values.compute_rate(indices) - values.compute_rate(others)
        if baseline:
            gap -= abs(baseline.compute_rate(indices) - baseline.compute_rate(others))
        size = sample.words[indices].sum()
        if sample.method.is_rate and not size:  # The metric applies to audio with no speech.
            size = values.totals[indices].sum()
        if gap <= min_gap or gap / values.error_size * size < _MIN_EXCESS_ERRORS:
            continue
        # Individual speakers vary widely, so a group of a few needs a severe gap.
        is_small = sample.count_speakers(indices) < MIN_CLUSTERS_PER_GROUP
        if not is_small or _is_severe(values, indices, others, gap, ALPHA / len(subsets)):
            large_gaps[name] = gap
    if not large_gaps:
        return None
    name = max(large_gaps, key=large_gaps.__getitem__)
    distance = f"{'a further ' if baseline else ''}{sample.method.format_gap(large_gaps[name])}"
    headline = (
        f"the utterances with no label are {distance} worse than the rest. Label them to test them."
        if name is None
        else f"{name} is {distance} worse than the other groups, without enough evidence to fail. "
        f"Add {sample.speakers.kind}s to it."
    )
    return Decision("inconclusive", "severe_damage", headline)


def _is_severe(
    values: MetricValues, indices: Integers, others: Integers, gap: float, alpha: float
) -> bool:
    """Whether `gap` is large in itself, or a multiple of the others' rate and significant."""
    if gap > _SEVERE_GAP * values.error_size:
        return True
    # There are too few speakers for a test, so each utterance is a cluster.
    group, rest = (ClusterSums(i, values.counts[i], values.totals[i]) for i in (indices, others))
    estimate = replace(estimate_rate_difference(group, rest, values.error_size), value=gap)
    return gap >= (_SEVERE_RATIO - 1) * abs(rest.rate) and estimate.one_sided_p_value <= alpha


def _describe_small_groups(grouping: Grouping) -> str:
    unit, counts = grouping.sample.speakers.kind, grouping.speaker_counts
    rule = f"A test needs two groups of {MIN_CLUSTERS_PER_GROUP} {unit}s or more"
    if len(counts) < 2:
        return f"there is {'one' if counts else 'no'} labelled group. {rule}: add some."
    additions = " and ".join(
        f"{format_count(MIN_CLUSTERS_PER_GROUP - count, unit)} to {name}"
        for name, count in Counter(counts).most_common(2)
        if count < MIN_CLUSTERS_PER_GROUP
    )
    return f"the groups are too small. {rule}: add at least {additions}."


def format_value(value: float, is_rate: bool) -> str:
    return f"{value:.1%}" if is_rate else f"{value:.4g}"


def _format_estimate(method: BiasMethod, gap: Estimate) -> str:
    low, high = (method.format_gap(bound, "") for bound in gap.interval)
    return f"{method.format_gap(gap.value)} (95% CI {low} to {high})"


def format_group_lines(row: Bias) -> Iterator[str]:
    """Yield the summary's line for each tested group."""
    for name, group in list(sort_groups(row.groups).items())[:_MAX_LISTED_GROUPS]:
        if not (group.tested and group.value is not None and group.interval):
            continue
        value, low, high = (format_value(x, row.is_rate) for x in (group.value, *group.interval))
        line = f"{name}: {value} ({low} to {high})"
        if group.baseline_value is not None:
            line += f", was {format_value(group.baseline_value, row.is_rate)}"
        speakers = f"{format_count(group.speakers, 'speaker')}, " * (row.unit == "speaker")
        yield f"{line}; {speakers}{format_count(group.utterances, 'utterance')}"


def format_details(grouping: Grouping, row: Bias, worst_group: str | None) -> Iterator[str]:
    """Yield the summary's lines below its headline."""
    sample, format_gap = grouping.sample, grouping.sample.method.format_gap

    def format_rate(indices: Integers) -> str:
        if not sample.values.totals[indices].any():
            return ""
        return f" at {format_value(sample.values.compute_rate(indices), row.is_rate)} {row.metric}"

    if row.gap is not None:
        ratio = f", a ratio of {row.ratio:.2f}" if row.ratio else ""
        line = f"From {row.worst} to {row.best} the gap is {format_gap(row.gap)}{ratio}."
        if row.baseline_gap is not None:
            line += f" The baseline's gap is {format_gap(row.baseline_gap)}."
        yield line
    yield from format_group_lines(row)
    if pairs := [f"{pair.worse} > {pair.better}" for pair in row.pairs if pair.differs]:
        yield f"Pairs that differ: {format_list(pairs, 8)}."
    if worst_group and (errors := _format_frequent_errors(sample, grouping.members[worst_group])):
        yield f"Most frequent errors for {worst_group}: {errors}."
    if untested := [
        f"{name} ({grouping.speaker_counts[name]}){format_rate(grouping.members[name])}"
        for name, group in row.groups.items()
        if not group.tested
    ]:
        minimum = f"{MIN_CLUSTERS_PER_GROUP} {sample.speakers.kind}s"
        yield f"Not tested, with under {minimum}: {format_list(untested, _MAX_LISTED_GROUPS)}."
    if row.unlabelled:
        rate = format_rate(grouping.unlabelled_indices)
        yield f"Not tested, with no label: {format_count(row.unlabelled, 'utterance')}{rate}."
    if sample.evaluation.voice:
        yield "Synthetic voices are not demographic groups: this says nothing about people."
    if sample.speakers.kind == "utterance":
        yield "With no speaker column, utterances were treated as independent. Add one."
    elif sample.clusters.kind == "utterance":
        yield "Utterances of one speaker were treated as independent, so p is too small."
    elif count := sum(utterance.cluster is None for utterance in sample.evaluation.utterances):
        yield f"Treated as independent, with no speaker: {format_count(count, 'utterance')}."


def _format_frequent_errors(sample: BiasSample, indices: Integers) -> str:
    """Use the metric's descriptions if it has any, and word errors otherwise."""
    if descriptions := sample.values.descriptions:
        counts = Counter(text for index in indices.tolist() for text in descriptions.get(index, ()))
        errors = counts.most_common(_MAX_LISTED_ERRORS)
    else:
        scores, stride = sample.evaluation.scores, len(indices) // _MAX_ALIGNED_UTTERANCES + 1
        pairs = Counter(pair for i in indices[::stride] for pair in scores[i].alignment.confusions)
        errors = [(describe_confusion(*p), n) for p, n in pairs.most_common(_MAX_LISTED_ERRORS)]
    return ", ".join(f"{text} ({count:,})" for text, count in errors)
