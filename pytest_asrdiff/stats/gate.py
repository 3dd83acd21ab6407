"""The gate's tests and verdict, on arrays of error counts.

Every rule here is monotone in the candidate's errors on each utterance. Keep it so: no threshold
may depend on the candidate's variance.
"""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt
from scipy.special import gammaincinv, gammaln, stdtrit

from pytest_asrdiff.config.parsers import Margin
from pytest_asrdiff.stats.jackknife import Floats, Integers, estimate_rate

MIN_CLUSTERS = 5
"""With fewer, even the extreme subsets miss the true change over 5% of the time."""

_MAX_EXACT_CLUSTERS = 14
# A prime, so that periodic data spreads over the buckets.
_MAX_BUCKETS = 251

# These add up to the false-positive rate of 5%.
OVERALL_ALPHA = 0.025
SLICES_ALPHA = 0.01
GUARDS_ALPHA = 0.015

_FIRST_INTERIM_SIZE = 64
_INTERIM_ALPHA = 0.001

# Against a nearly perfect baseline, any margin would be a huge proportion.
_MIN_RATE_FOR_PROPORTION = 0.01

_SEVERE_INCREASE = 0.25
_TOTAL_LOSS_RATE = 0.9
_SEVERE_ALPHA = 0.025
_UNCLUSTERED_ALPHA = 0.001
# A total loss has its own, far wider budget. Losing 3 of 3 gives p = 0.05, to rounding.
_TOTAL_LOSS_ALPHA, _TOTAL_LOSS_BUDGET = 0.0501, 0.251

_STOCK_PHRASE_RATE = 0.005
_STOCK_PHRASE_RATIO = 4
_MIN_STOCK_PHRASE_COUNT = 3

# The variance of the difference in two systems' errors, over their number. It is 0.8 to 2.3 for
# the published pairs of systems on LibriSpeech and Artie.
_VARIANCE_PER_ERROR = 2


@dataclass(frozen=True)
class SignFlip:
    """The sign-flip test and interval of a paired change in a pooled rate.

    Both come from the pooled change of fixed subsets of the clusters. An added error can only
    raise those, so both are monotone, whereas one outlier widens a t interval at both ends.
    """

    subset_changes: Floats
    """The pooled change of each non-empty subset, in ascending order."""

    @classmethod
    def from_counts(cls, changes: Integers, totals: Integers, clusters: Integers) -> SignFlip:
        """Each array has one entry per utterance."""
        buckets = np.unique(clusters, return_inverse=True)[1] % _MAX_BUCKETS
        sums = np.array([np.bincount(buckets, changes), np.bincount(buckets, totals)], np.float32)
        subset_changes, subset_totals = (sums @ _get_subsets(sums.shape[1])).astype(float)
        return cls(np.sort(subset_changes / np.maximum(subset_totals, 1)))

    @property
    def p_value(self) -> float:
        """One-sided, against no increase."""
        not_increased = int(np.searchsorted(self.subset_changes, 0, side="right"))
        return (not_increased + 1) / (len(self.subset_changes) + 1)

    def round_alpha(self, alpha: float) -> float:
        """Round up to an attainable p-value. Few clusters have few, so 2.5% may become 3.1%."""
        subset_count = len(self.subset_changes) + 1
        return math.ceil(alpha * subset_count) / subset_count

    def get_bounds(self, alpha: float) -> tuple[float, float]:
        """The lower and the upper bound, each one-sided at `round_alpha(alpha)`."""
        rank = round(self.round_alpha(alpha) * (len(self.subset_changes) + 1))
        return float(self.subset_changes[rank - 1]), float(self.subset_changes[-rank])


def _get_subsets(cluster_count: int) -> npt.NDArray[np.float32]:
    """The membership matrix: a row per cluster and a column per subset."""
    if cluster_count > _MAX_EXACT_CLUSTERS:
        return _draw_subsets()[:cluster_count]
    masks = np.arange(1, 2**cluster_count)
    return (masks >> np.arange(cluster_count)[:, None] & 1).astype(np.float32)


@cache
def _draw_subsets() -> npt.NDArray[np.float32]:
    # A hash, since numpy's random streams may change between releases.
    subset_count = 2**_MAX_EXACT_CLUSTERS
    digest = hashlib.shake_128(b"sign-flip").digest(_MAX_BUCKETS * subset_count // 8)
    bits = np.unpackbits(np.frombuffer(digest, np.uint8)).reshape(_MAX_BUCKETS, subset_count)
    return bits[:, 1:].astype(np.float32)


class PairedCounts(NamedTuple):
    """One metric's counts, and the cluster, for each utterance."""

    baseline: Integers
    candidate: Integers
    totals: Integers
    clusters: Integers

    def select(self, indices: Integers) -> PairedCounts:
        return PairedCounts(*(column[indices] for column in self))


def pool_rate(errors: Integers, totals: Integers) -> float:
    """Insertions can occur where the total is 0. The rate is then their count."""
    return int(errors.sum()) / max(1, int(totals.sum()))


@dataclass(frozen=True)
class Comparison:
    """The candidate against the baseline, in one metric on one set of utterances."""

    counts: PairedCounts
    margin: float
    counts_events: bool = False
    """Whether errors are nearly independent, as a guard's are. Word errors come in bursts."""

    @cached_property
    def baseline_rate(self) -> float:
        return pool_rate(self.counts.baseline, self.counts.totals)

    @cached_property
    def candidate_rate(self) -> float:
        return pool_rate(self.counts.candidate, self.counts.totals)

    @cached_property
    def changes(self) -> Integers:
        return self.counts.candidate - self.counts.baseline

    @cached_property
    def delta(self) -> float:
        return pool_rate(self.changes, self.counts.totals)

    @cached_property
    def cluster_count(self) -> int:
        return len(np.unique(self.counts.clusters))

    @cached_property
    def sign_flip(self) -> SignFlip:
        return SignFlip.from_counts(self.changes, self.counts.totals, self.counts.clusters)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `delta`."""
        low, high = self.sign_flip.get_bounds(OVERALL_ALPHA)
        if self.cluster_count < MIN_CLUSTERS:
            return min(low, -self.baseline_rate), max(high, 1.0)
        # Subsets understate the spread of a few errors, so add one, and keep to the Poisson bound.
        net_errors = int(self.changes.sum())
        floor = float(gammaincinv(max(net_errors, 0) + 1, 1 - OVERALL_ALPHA)) + min(net_errors, 0)
        total = max(1, int(self.counts.totals.sum()))
        return low, max(high + 1 / total, floor / total)

    @property
    def exceeds_margin(self) -> bool:
        return self.delta > self.margin

    def is_worse(self, alpha: float) -> bool:
        return self.exceeds_margin and self.sign_flip.p_value <= alpha

    def is_severe(self, family_size: int, *, noiseless: bool) -> bool:
        """Whether the loss is too consistent or too large to pass, however few clusters show it.

        `family_size` comparisons are examined together. `noiseless` means that no utterance of
        the data set improved, so that no loss can be attributed to chance.
        """
        if not self.exceeds_margin:
            return False
        if 0.5 ** int((self.changes > 0).sum()) <= _UNCLUSTERED_ALPHA:  # Or p must be larger.
            utterances = np.arange(len(self.changes))
            by_utterance = SignFlip.from_counts(self.changes, self.counts.totals, utterances)
            if by_utterance.p_value <= _UNCLUSTERED_ALPHA:
                return True
        # The cap keeps one repetition loop from dominating a slice.
        cap = np.maximum(self.counts.totals, 1)
        baseline, candidate = (int(np.minimum(errors, cap).sum()) for errors in self.counts[:2])
        total = max(int(self.counts.totals.sum()), baseline, candidate)
        is_total_loss = (
            candidate >= _TOTAL_LOSS_RATE * total and 3 * (total - candidate) <= total - baseline
        )
        if is_total_loss:
            if noiseless and self.counts.totals.any() and candidate - baseline > 1:
                return True
            alpha = min(_TOTAL_LOSS_ALPHA, _TOTAL_LOSS_BUDGET / family_size)
        elif candidate >= 2 * baseline or candidate - baseline >= _SEVERE_INCREASE * total:
            alpha = _SEVERE_ALPHA / family_size
        elif self.counts_events:
            alpha = min(_UNCLUSTERED_ALPHA, _SEVERE_ALPHA / family_size)
        else:
            return False
        return compute_fisher_p_value(baseline, candidate, total) <= alpha


def compute_fisher_p_value(baseline_errors: int, candidate_errors: int, total: int) -> float:
    """Fisher's exact test, one-sided. Importing scipy.stats would add a second to every gate."""

    def compute_log_binomial(n: int, k: Integers | int) -> Floats:
        return np.asarray(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))

    all_errors = baseline_errors + candidate_errors
    tail = np.arange(candidate_errors, min(all_errors, total) + 1)
    log_ways = compute_log_binomial(total, tail) + compute_log_binomial(total, all_errors - tail)
    return float(np.exp(log_ways - compute_log_binomial(2 * total, all_errors)).sum())


def compare_with_margin(counts: PairedCounts, margin: Margin) -> Comparison:
    return Comparison(counts, margin.resolve(pool_rate(counts.baseline, counts.totals)))


def compare_guard(counts: PairedCounts, overall: Comparison) -> Comparison:
    """A guard's errors may grow in the proportion that the margin allows the overall errors."""
    proportion = overall.margin / max(overall.baseline_rate, _MIN_RATE_FOR_PROPORTION)
    return Comparison(
        counts, proportion * pool_rate(counts.baseline, counts.totals), counts_events=True
    )


@dataclass(frozen=True)
class Decision:
    overall: Comparison
    slices: Mapping[str, Comparison] = field(default_factory=dict)
    guards: Mapping[str, Comparison] = field(default_factory=dict)
    keywords: Mapping[str, Comparison] = field(default_factory=dict)
    """Each keyword alone. These are only examined for severe damage."""
    phrases: tuple[Mapping[str, int], Mapping[str, int]] = ({}, {})
    """How often the baseline, and the candidate, wrongly output each phrase."""
    stopped_early: bool = False
    dataset_count: int = 1
    """How many data sets share the false-positive rate."""
    recognition_failure: str | None = None
    """Why the candidate is unusable, if it is. It fails even if the baseline is as bad."""
    slices_only: bool = False
    """Whether the metric is a guard, whose overall change another decision judges."""

    @property
    def is_worse_overall(self) -> bool:
        if self.slices_only or self.overall.cluster_count < MIN_CLUSTERS:
            return False
        alpha = self.overall.sign_flip.round_alpha(OVERALL_ALPHA)
        return self.stopped_early or self.overall.is_worse(alpha / self.dataset_count)

    @property
    def has_worse_utterance(self) -> bool:
        return bool((self.overall.changes > 0).any())

    @cached_property
    def tested_slices(self) -> dict[str, Comparison]:
        return {
            name: comparison
            for name, comparison in self.slices.items()
            if comparison.cluster_count >= MIN_CLUSTERS
        }

    @cached_property
    def failed_slices(self) -> list[str]:
        return self._find_failed(self.tested_slices, SLICES_ALPHA)

    @cached_property
    def failed_guards(self) -> list[str]:
        return self._find_failed(self.guards, GUARDS_ALPHA)

    @cached_property
    def damaged_slices(self) -> list[str]:
        return [name for name in self._find_severe(self.slices) if name not in self.failed_slices]

    @cached_property
    def damaged_guards(self) -> list[str]:
        return [name for name in self._find_severe(self.guards) if name not in self.failed_guards]

    @cached_property
    def damaged_keywords(self) -> list[str]:
        return self._find_severe(self.keywords)

    @cached_property
    def stock_phrases(self) -> list[str]:
        """The phrases that the candidate has begun to hallucinate, most frequent first."""
        baseline, candidate = self.phrases
        if not candidate:
            return []
        total = int(self.guards["hallucinations"].counts.totals.sum())
        min_increase = max(_MIN_STOCK_PHRASE_COUNT, _STOCK_PHRASE_RATE * total)

        def is_stock_phrase(baseline_count: int, count: int) -> bool:
            if (
                count - baseline_count < min_increase
                or count < _STOCK_PHRASE_RATIO * baseline_count
            ):
                return False
            p_value = compute_fisher_p_value(baseline_count, count, max(total, count))
            return self._is_noiseless or p_value <= _UNCLUSTERED_ALPHA

        phrases = [
            phrase
            for phrase, count in candidate.items()
            if is_stock_phrase(baseline.get(phrase, 0), count)
        ]
        return sorted(phrases, key=lambda phrase: -candidate[phrase])

    @property
    def has_severe_damage(self) -> bool:
        return bool(
            self.damaged_slices
            or self.damaged_guards
            or self.damaged_keywords
            or self.stock_phrases
        )

    @cached_property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        is_worse = self.is_worse_overall or self.failed_slices or self.failed_guards
        if is_worse or self.recognition_failure:
            return "fail"
        if self.has_severe_damage:
            return "inconclusive"
        is_within_margin = self.overall.interval[1] <= self.overall.margin
        if self.slices_only or is_within_margin or not self.has_worse_utterance:
            return "pass"
        return "inconclusive"

    @property
    def is_waivable(self) -> bool:
        """Whether nothing but a lack of data keeps the candidate from passing."""
        return self.verdict != "fail" and not (
            self.overall.exceeds_margin or self.has_severe_damage
        )

    @cached_property
    def _is_noiseless(self) -> bool:
        # A sparse gated metric may never improve where WER, which then guards it, does.
        return not (self.guards.get("wer", self.overall).changes < 0).any()

    def _find_failed(self, family: Mapping[str, Comparison], budget: float) -> list[str]:
        alpha = budget / self.dataset_count / max(1, len(family))
        return [name for name, comparison in family.items() if comparison.is_worse(alpha)]

    def _find_severe(self, family: Mapping[str, Comparison]) -> list[str]:
        return [
            name
            for name, comparison in family.items()
            if comparison.is_severe(len(family), noiseless=self._is_noiseless)
        ]


def find_early_failure(
    count_candidate_errors: Callable[[Integers], Integers],
    *,
    baseline: Integers,
    totals: Integers,
    clusters: Integers,
    order: Integers,
    margin: Margin,
) -> tuple[Integers, Comparison] | None:
    """Evaluate growing prefixes of `order`, up to half of it, until the full set must fail.

    Return the sorted indices of that prefix, and its comparison. None means: evaluate them all.
    """
    absolute_margin = margin.resolve(pool_rate(baseline, totals))
    counts = PairedCounts(baseline, np.zeros_like(baseline), totals, clusters)
    start, stop = 0, _FIRST_INTERIM_SIZE
    while stop <= len(order) / 2:
        counts.candidate[order[start:stop]] = count_candidate_errors(order[start:stop])
        indices = np.sort(order[:stop])
        interim = Comparison(counts.select(indices), absolute_margin)
        # The sample says nothing of baseline failures larger than any that it holds. Assume that
        # the candidate fixes them, and that they fall in one half of the clusters.
        unseen_gains = np.maximum(baseline - baseline[indices].max(), 0)
        lower_bound = interim.sign_flip.get_bounds(_INTERIM_ALPHA)[0]
        is_bound_valid = 0.5**interim.cluster_count <= _INTERIM_ALPHA and totals[indices].any()
        if is_bound_valid and lower_bound - 2 * pool_rate(unseen_gains, totals) > absolute_margin:
            return indices, interim
        start, stop = stop, 2 * stop
    return None


def estimate_required_clusters(
    delta: float, margin: float, standard_error: float, cluster_count: int
) -> int | None:
    """How many clusters would give a verdict if `delta` stayed. None if it equals `margin`."""
    distance = delta if delta > margin else margin - delta
    if distance == 0:
        return None
    required = math.ceil(cluster_count * (2 * standard_error / distance) ** 2)
    return max(required, cluster_count + max(2, cluster_count // 10), MIN_CLUSTERS)


def estimate_resolvable_margin(errors: Integers, totals: Integers, clusters: Integers) -> float:
    """The margin within which an equally good, different model would pass 80% of the time."""
    total = float(totals.sum())
    standard_error = math.hypot(math.sqrt(_VARIANCE_PER_ERROR * errors.sum()), 2) / total
    degrees_of_freedom = estimate_rate(errors, totals, clusters).degrees_of_freedom
    return (
        float(stdtrit(degrees_of_freedom, 0.975) + stdtrit(degrees_of_freedom, 0.8))
        * standard_error
    )
