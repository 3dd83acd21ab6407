"""Leave-one-cluster-out jackknife estimates of pooled rates, and their t tests."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from scipy.special import stdtr, stdtrit

type Integers = npt.NDArray[np.int64]
type Floats = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float
    degrees_of_freedom: float

    @property
    def interval(self) -> tuple[float, float]:
        """The two-sided 95% interval."""
        half_width = float(stdtrit(self.degrees_of_freedom, 0.975)) * self.standard_error
        return self.value - half_width, self.value + half_width

    @property
    def one_sided_p_value(self) -> float:
        """The one-sided p-value, against a true value of zero or less."""
        return float(stdtr(self.degrees_of_freedom, -self.value / self.standard_error))

    def compute_p_value(self, bound: float = 0) -> float:
        """Return the two-sided p-value, against a true value within `bound` of zero."""
        t_statistic = (abs(self.value) - bound) / self.standard_error
        return min(1.0, 2 * float(stdtr(self.degrees_of_freedom, -t_statistic)))

    def compute_detectable_effect(self, alpha: float) -> float:
        """Return the true value that a two-sided test at `alpha` detects with 80% power."""
        quantiles = stdtrit(self.degrees_of_freedom, [1 - alpha / 2, 0.8])
        return float(quantiles.sum()) * self.standard_error


class ClusterSums(NamedTuple):
    """The numerator and denominator of a rate, summed within each independent cluster."""

    clusters: Integers
    counts: Floats
    totals: Floats

    @classmethod
    def from_counts(
        cls, counts: npt.ArrayLike, totals: npt.ArrayLike, clusters: npt.ArrayLike
    ) -> ClusterSums:
        """Each array has one entry per utterance."""
        cluster_ids, indices = np.unique(clusters, return_inverse=True)
        sums = (np.bincount(indices, np.asarray(column, float)) for column in (counts, totals))
        return cls(cluster_ids, *(np.asarray(column, float) for column in sums))

    @property
    def rate(self) -> float:
        if not self.totals.any():
            raise ValueError("the rate is undefined: all totals are 0")
        return float(self.counts.sum() / self.totals.sum())

    def compute_shifts(self) -> Floats:
        """Return the change in `rate` when each cluster is left out."""
        # A cluster that holds the entire total leaves a denominator of 0.
        remaining = np.maximum(self.totals.sum() - self.totals, 1)
        return np.asarray((self.counts.sum() - self.counts) / remaining - self.rate)


def estimate_from_shifts(
    value: float, shifts: Floats, totals: Floats, error_size: float = 1
) -> Estimate:
    """Estimate the standard error of any statistic.

    Args:
        value: The statistic on all clusters.
        shifts: Its change when each cluster is left out.
        totals: The size of each cluster. Unequal sizes reduce the degrees of freedom.
        error_size: What one error adds to the statistic's numerator.
    """
    total = float(totals.sum())
    variance = (len(shifts) - 1) / len(shifts) * float((shifts**2).sum())
    # Without this term, a small sample with no errors would have an interval of zero width.
    variance += (2 * error_size / total) ** 2
    return Estimate(value, variance**0.5, max(1.0, total**2 / float((totals**2).sum()) - 1))


def estimate_rate(
    counts: npt.ArrayLike, totals: npt.ArrayLike, clusters: npt.ArrayLike
) -> Estimate:
    """Estimate Σcounts / Σtotals. Each array has one entry per utterance."""
    sums = ClusterSums.from_counts(counts, totals, clusters)
    return estimate_from_shifts(sums.rate, sums.compute_shifts(), sums.totals)


def estimate_rate_difference(
    first: ClusterSums, second: ClusterSums, error_size: float = 1
) -> Estimate:
    """Estimate `first.rate - second.rate`. A cluster in both is left out of both at once."""
    indices = np.unique(np.concatenate([first.clusters, second.clusters]), return_inverse=True)[1]
    shifts = np.bincount(
        indices, np.concatenate([first.compute_shifts(), -second.compute_shifts()])
    )
    smaller_totals = min(first.totals, second.totals, key=np.sum)
    difference = first.rate - second.rate
    return estimate_from_shifts(
        difference, np.asarray(shifts, dtype=float), smaller_totals, error_size
    )
