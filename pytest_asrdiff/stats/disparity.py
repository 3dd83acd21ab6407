"""Tests of whether groups differ in a pooled rate, corrected for multiple comparisons."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from pytest_asrdiff.stats.jackknife import ClusterSums, Estimate, estimate_rate_difference

ALPHA = 0.05
MIN_CLUSTERS_PER_GROUP = 5

type Pair = tuple[str, str]
"""The worse group, and the better."""


@dataclass(frozen=True)
class Disparity:
    """Two or more groups, each large enough to test."""

    groups: Mapping[str, ClusterSums]
    error_size: float = 1
    """What one error adds to a count."""

    @cached_property
    def names_by_descending_rate(self) -> list[str]:
        return sorted(self.groups, key=lambda name: (-self.groups[name].rate, name))

    @cached_property
    def gaps_to_rest(self) -> dict[str, Estimate]:
        """Each group's rate minus the pooled rate of the other groups."""
        gaps = {}
        for name in self.names_by_descending_rate:
            others = (sums for other, sums in self.groups.items() if other != name)
            clusters, counts, totals = map(np.concatenate, zip(*others, strict=True))
            rest = ClusterSums.from_counts(counts, totals, clusters)
            gaps[name] = estimate_rate_difference(self.groups[name], rest, self.error_size)
        return gaps

    @cached_property
    def pairwise_gaps(self) -> dict[Pair, Estimate]:
        return {
            (worse, better): estimate_rate_difference(
                self.groups[worse], self.groups[better], self.error_size
            )
            for worse, better in combinations(self.names_by_descending_rate, 2)
        }

    @property
    def comparison_count(self) -> int:
        """With two groups, each against the rest is the same comparison."""
        return len(self.groups) if len(self.groups) > 2 else 1

    @property
    def p_value(self) -> float:
        """For any group differing from the rest, with the Bonferroni correction."""
        min_p_value = min(gap.compute_p_value() for gap in self.gaps_to_rest.values())
        return min(1.0, self.comparison_count * min_p_value)

    def compute_detectable_gaps(self, alpha: float) -> dict[str, float]:
        """Return each group's gap to the rest that would be detected with 80% power."""
        alpha /= self.comparison_count
        return {
            name: gap.compute_detectable_effect(alpha) for name, gap in self.gaps_to_rest.items()
        }

    def estimate_widening(self, baseline: Disparity) -> dict[Pair, Estimate]:
        """Estimate the growth of each pair's absolute gap since `baseline`, on the same data."""

        def subtract_baseline(name: str, sign: int) -> ClusterSums:
            candidate = self.groups[name]
            return candidate._replace(counts=candidate.counts - sign * baseline.groups[name].counts)

        changes = {}
        for worse, better in self.pairwise_gaps:
            sign = 1 if baseline.groups[worse].rate >= baseline.groups[better].rate else -1
            changes[worse, better] = estimate_rate_difference(
                subtract_baseline(worse, sign), subtract_baseline(better, sign), self.error_size
            )
        return changes


def apply_holm_correction[Key](p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Return Holm-adjusted p-values in ascending order, to control the family-wise error rate."""
    corrected, floor = {}, 0.0
    for rank, key in enumerate(sorted(p_values, key=p_values.__getitem__)):
        corrected[key] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[key]))
    return corrected
