import numpy as np
import pytest
from scipy import stats

from pytest_asrdiff.stats.disparity import ALPHA, Disparity, apply_holm_correction
from pytest_asrdiff.stats.jackknife import ClusterSums

CLUSTER_COUNT = 40


def make_disparity(**errors) -> Disparity:
    """Each group has its own clusters, of 100 words each."""
    clusters, totals = np.arange(CLUSTER_COUNT), np.full(CLUSTER_COUNT, 100)
    return Disparity(
        {
            name: ClusterSums.from_counts(
                np.resize(counts, CLUSTER_COUNT), totals, clusters + 1000 * index
            )
            for index, (name, counts) in enumerate(errors.items())
        }
    )


def test_two_groups_agree_with_the_welch_t_test():
    rng = np.random.default_rng(0)
    low, high = rng.integers(0, 30, CLUSTER_COUNT), rng.integers(5, 35, CLUSTER_COUNT)
    expected = stats.ttest_ind(high, low, equal_var=False)
    disparity = make_disparity(low=low, high=high)
    gap = disparity.pairwise_gaps["high", "low"]
    assert gap.value == pytest.approx((high.mean() - low.mean()) / 100)
    assert gap.value / gap.standard_error == pytest.approx(expected.statistic, rel=0.01)
    assert gap.degrees_of_freedom == CLUSTER_COUNT - 1
    assert disparity.p_value == pytest.approx(2 * stats.t.sf(gap.value / gap.standard_error, 39))


def test_three_groups_are_compared_with_the_pooled_rest():
    disparity = make_disparity(a=[0, 20], b=[6, 26], c=[2, 22])
    gaps = disparity.gaps_to_rest
    assert list(gaps) == ["b", "c", "a"]
    assert [gap.value for gap in gaps.values()] == pytest.approx([0.05, -0.01, -0.04])
    assert list(disparity.pairwise_gaps) == [("b", "c"), ("b", "a"), ("c", "a")]
    assert disparity.p_value == pytest.approx(3 * gaps["b"].compute_p_value())


def test_equal_groups_have_a_p_value_of_one():
    assert make_disparity(a=[1, 9], b=[1, 9], c=[1, 9]).p_value == 1


def simulate_rejection_rate(gap, group_count):
    rng = np.random.default_rng(group_count)
    rejections = 0
    for _ in range(400):
        first, *others = rng.normal(30, 8, (group_count, CLUSTER_COUNT))
        groups = {f"other_{index}": errors for index, errors in enumerate(others)}
        rejections += make_disparity(first=first + 100 * gap, **groups).p_value <= ALPHA
    return rejections / 400


@pytest.mark.parametrize("group_count", [2, 4])
def test_false_positive_rate_is_near_alpha(group_count):
    assert 0.015 <= simulate_rejection_rate(0, group_count) <= 0.075


def test_detectable_gap_has_80_percent_power():
    gap = make_disparity(a=[22, 38], b=[22, 38]).compute_detectable_gaps(ALPHA)["a"]
    assert simulate_rejection_rate(gap, 2) == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize(
    ("baseline_a", "baseline_b", "expected"),
    [(12, 10, 0.03), (17, 12, 0), (20, 10, -0.05), (10, 12, 0.03), (10, 15, 0)],
)
def test_widening_is_the_change_in_the_absolute_gap(baseline_a, baseline_b, expected):
    changes = make_disparity(a=15, b=10).estimate_widening(
        make_disparity(a=baseline_a, b=baseline_b)
    )
    assert changes["a", "b"].value == pytest.approx(expected)


def test_holm_correction_is_monotone_and_capped():
    corrected = apply_holm_correction({"c": 0.012, "a": 0.001, "b": 0.01, "e": 0.7, "d": 0.6})
    assert corrected == pytest.approx({"a": 0.005, "b": 0.04, "c": 0.04, "d": 1, "e": 1})
    assert list(corrected) == list("abcde")
