import numpy as np
import pytest
from scipy import stats

from pytest_asrdiff.stats.jackknife import (
    ClusterSums,
    Estimate,
    estimate_rate,
    estimate_rate_difference,
)


def test_interval_matches_explicit_leave_one_out():
    rng = np.random.default_rng(1)
    totals, errors, clusters = (
        rng.integers(1, 20, 50),
        rng.integers(0, 5, 50),
        rng.integers(0, 7, 50),
    )
    value = errors.sum() / totals.sum()
    leave_one_out = np.array(
        [
            errors[clusters != cluster].sum() / totals[clusters != cluster].sum()
            for cluster in range(7)
        ]
    )
    sizes = np.array([totals[clusters == cluster].sum() for cluster in range(7)])
    standard_error = np.sqrt(6 / 7 * ((leave_one_out - value) ** 2).sum() + (2 / totals.sum()) ** 2)
    half_width = stats.t.ppf(0.975, totals.sum() ** 2 / (sizes**2).sum() - 1) * standard_error
    interval = estimate_rate(errors, totals, clusters.tolist()).interval
    assert interval == pytest.approx((value - half_width, value + half_width))


def test_interval_covers_the_true_rate_when_speakers_differ():
    rng = np.random.default_rng(2)
    clusters = np.repeat(np.arange(20), 10)
    covered_count = 0
    for _ in range(400):
        errors = rng.binomial(10, rng.beta(4, 16, 20)[clusters])
        low, high = estimate_rate(errors, np.full(200, 10), clusters.tolist()).interval
        covered_count += low <= 0.2 <= high
    assert 0.92 <= covered_count / 400 <= 0.98


@pytest.mark.parametrize("totals", [[5], [5, 0], [5, 5]])
def test_tiny_sample_without_errors_has_a_wide_interval(totals):
    assert 0.5 < estimate_rate([0] * len(totals), totals, range(len(totals))).interval[1] < np.inf


def test_cluster_in_both_rates_is_left_out_of_both():
    errors, totals, clusters = np.arange(10), np.full(10, 100), np.arange(10)
    first = ClusterSums.from_counts(errors + 1, totals, clusters)
    paired = estimate_rate_difference(first, ClusterSums.from_counts(errors, totals, clusters))
    unpaired = estimate_rate_difference(
        first, ClusterSums.from_counts(errors, totals, clusters + 10)
    )
    assert (paired.value, paired.standard_error) == pytest.approx((0.01, 2 / 1000))
    assert unpaired.standard_error > 5 * paired.standard_error


def test_p_values_follow_the_t_distribution():
    estimate = Estimate(0.5, 0.2, 7)
    assert estimate.one_sided_p_value == pytest.approx(stats.t.sf(2.5, 7))
    assert estimate.compute_p_value(0.1) == pytest.approx(2 * stats.t.sf(2, 7))
    assert estimate.compute_p_value(0.6) == 1
