"""GLUE's metrics, with jackknife intervals.

Each is a function of sums over the examples, so leaving out a cluster is one subtraction.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pytest_asrdiff.stats.jackknife import Estimate, Floats, Integers, estimate_from_shifts

CORRELATIONS = ("matthews", "pearson", "spearman")


class Statistic(NamedTuple):
    """A metric's value, and its change when each cluster is left out."""

    value: float
    shifts: Floats
    cluster_sizes: Floats

    @property
    def estimate(self) -> Estimate:
        return estimate_from_shifts(*self)

    def estimate_difference(self, other: Statistic) -> Estimate:
        """Estimate the paired difference from `other`, which is on the same examples."""
        return estimate_from_shifts(
            self.value - other.value, self.shifts - other.shifts, self.cluster_sizes
        )


def compute_metric(metric: str, predictions: Floats, labels: Floats) -> float:
    get_terms, combine_sums = _METRICS[metric]
    return float(combine_sums(get_terms(predictions, labels).sum(axis=1, dtype=float)))


def jackknife_metric(
    metric: str, predictions: Floats, labels: Floats, clusters: Integers
) -> Statistic:
    """`clusters` are numbered from 0. Spearman's ranks are not recomputed when one is left out."""
    get_terms, combine_sums = _METRICS[metric]
    cluster_sums = np.stack([np.bincount(clusters, row) for row in get_terms(predictions, labels)])
    sums = cluster_sums.sum(axis=1)
    value = float(combine_sums(sums))
    shifts = combine_sums(sums[:, None] - cluster_sums) - value
    return Statistic(value, shifts, np.bincount(clusters).astype(float))


def jackknife_chance(metric: str, labels: Floats, clusters: Integers) -> Statistic:
    """Score the best constant prediction: the majority class, or for F1 the positive class."""
    if metric in CORRELATIONS:
        cluster_sizes = np.bincount(clusters).astype(float)
        return Statistic(0.0, np.zeros_like(cluster_sizes), cluster_sizes)
    values, counts = np.unique(labels, return_counts=True)
    constant = 1.0 if metric == "f1" else values[counts.argmax()]
    return jackknife_metric(metric, np.full(len(labels), constant), labels, clusters)


def _get_accuracy_terms(predictions: Floats, labels: Floats) -> Floats:
    return np.stack([predictions == labels, np.ones(len(labels))])


def _get_f1_terms(predictions: Floats, labels: Floats) -> Floats:
    predicted, actual = predictions == 1, labels == 1
    return np.stack([2.0 * (predicted & actual), 1.0 * predicted + actual])


def _get_matthews_terms(predictions: Floats, labels: Floats) -> Floats:
    classes = np.union1d(predictions, labels)[:, None]
    accuracy_terms = _get_accuracy_terms(predictions, labels)
    return np.vstack([accuracy_terms, predictions == classes, labels == classes])


def _get_pearson_terms(predictions: Floats, labels: Floats) -> Floats:
    x, y = ((v - v.mean()) / (v.std() if np.ptp(v) else np.inf) for v in (predictions, labels))
    return np.stack([np.ones(len(x)), x, y, x * x, y * y, x * y])


def _get_spearman_terms(predictions: Floats, labels: Floats) -> Floats:
    from scipy.stats import rankdata

    return _get_pearson_terms(rankdata(predictions), rankdata(labels))


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """An undefined metric is 0, as in scikit-learn."""
    return np.where(denominator > 1e-12, numerator / np.maximum(denominator, 1e-12), 0.0)


def _compute_correlation(sums: Floats) -> Floats:
    n, x, y, xx, yy, xy = sums
    return _divide_or_zero(n * xy - x * y, np.sqrt(np.abs((n * xx - x * x) * (n * yy - y * y))))


def _compute_matthews(sums: Floats) -> Floats:
    correct, n = sums[:2]
    predicted, actual = np.split(sums[2:], 2)
    variances = (n * n - (predicted**2).sum(axis=0)) * (n * n - (actual**2).sum(axis=0))
    return _divide_or_zero(correct * n - (predicted * actual).sum(axis=0), np.sqrt(variances))


# The terms of each example, shaped (terms, examples), and the function of their sums.
_METRICS: dict[str, tuple[Callable[[Floats, Floats], Floats], Callable[[Floats], Floats]]] = {
    "accuracy": (_get_accuracy_terms, lambda sums: _divide_or_zero(*sums)),
    "f1": (_get_f1_terms, lambda sums: _divide_or_zero(*sums)),
    "matthews": (_get_matthews_terms, _compute_matthews),
    "pearson": (_get_pearson_terms, _compute_correlation),
    "spearman": (_get_spearman_terms, _compute_correlation),
}
