"""The gate's statistics, against exact enumeration, scipy and hand-computed cases."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats

from pytest_asrdiff.config.parsers import Margin
from pytest_asrdiff.stats.gate import (
    Comparison,
    Decision,
    PairedCounts,
    SignFlip,
    compare_guard,
    compare_with_margin,
    compute_fisher_p_value,
    estimate_required_clusters,
    estimate_resolvable_margin,
    find_early_failure,
    pool_rate,
)


def make_counts(baseline, candidate, total=10, clusters=None) -> PairedCounts:
    """Scalars are broadcast. By default, each utterance is a cluster."""
    columns = np.broadcast_arrays(baseline, candidate, total)
    clusters = np.arange(len(columns[0])) if clusters is None else clusters
    return PairedCounts(*columns, np.broadcast_to(clusters, len(columns[0])))


def make_comparison(baseline, candidate, total=10, clusters=None, margin=0.01) -> Comparison:
    return Comparison(make_counts(baseline, candidate, total, clusters), margin)


def make_sign_flip(changes, total=10) -> SignFlip:
    return make_comparison(0, changes, total).sign_flip


def make_regression(cluster_count) -> Comparison:
    """A mild regression in every cluster, so that p = 2 ** -cluster_count."""
    return make_comparison(10, [12] * cluster_count, total=100)


UNCHANGED = make_comparison(1, [1] * 200)
NOISY = make_comparison(1, [0, 2] + [1] * 198)
"""Within its margin, and one utterance improved."""
SEVERE = make_comparison(0, [5, 5], clusters=0)


class TestSignFlip:
    @pytest.mark.parametrize(("cluster_count", "tolerance"), [(5, 0), (12, 0), (17, 0.01)])
    def test_p_value_matches_scipy(self, cluster_count, tolerance):
        changes = np.random.default_rng(cluster_count).integers(-4, 7, cluster_count)
        expected = stats.permutation_test(
            [changes], np.sum, permutation_type="samples", alternative="greater", n_resamples=np.inf
        ).pvalue
        assert make_sign_flip(changes).p_value == pytest.approx(expected, abs=tolerance + 1e-12)

    @pytest.mark.parametrize("seed", range(5))
    def test_p_value_matches_enumeration_of_cluster_signs(self, seed):
        rng = np.random.default_rng(seed)
        changes, totals = rng.integers(-3, 5, 40), rng.integers(1, 30, 40)
        clusters = np.arange(40) % 8
        sums = np.bincount(clusters, changes)
        expected = np.mean([sums @ signs >= sums.sum() for signs in product((1, -1), repeat=8)])
        assert SignFlip.from_counts(changes, totals, clusters * 7 + 3).p_value == expected

    @pytest.mark.parametrize(("cluster_count", "rank"), [(5, 1), (6, 2), (10, 26)])
    def test_bounds_are_order_statistics_of_all_subsets(self, cluster_count, rank):
        rng = np.random.default_rng(cluster_count)
        changes, totals = rng.integers(-9, 15, cluster_count), rng.integers(20, 90, cluster_count)
        rates = sorted(
            changes[list(subset)].sum() / totals[list(subset)].sum()
            for size in range(1, cluster_count + 1)
            for subset in combinations(range(cluster_count), size)
        )
        assert make_sign_flip(changes, totals).get_bounds(0.025) == (rates[rank - 1], rates[-rank])

    def test_bounds_invert_the_permutation_test_of_scipy(self):
        rng = np.random.default_rng(0)
        changes, totals = rng.integers(-9, 15, 10), rng.integers(20, 90, 10)
        sign_flip = make_sign_flip(changes, totals)
        low, high = sign_flip.get_bounds(0.025)

        def is_rejected(delta, alternative):
            result = stats.permutation_test(
                [changes - delta * totals],
                np.sum,
                permutation_type="samples",
                alternative=alternative,
            )
            return result.pvalue <= sign_flip.round_alpha(0.025)

        assert is_rejected(low - 1e-7, "greater") and not is_rejected(low + 1e-7, "greater")
        assert is_rejected(high + 1e-7, "less") and not is_rejected(high - 1e-7, "less")

    def test_bounds_of_five_clusters_are_the_extreme_clusters(self):
        changes, clusters = np.array([1, 1, -1, 3, 0, 8]), np.array([0, 0, 1, 2, 3, 4])
        sign_flip = SignFlip.from_counts(changes, np.full(6, 10), clusters)
        assert sign_flip.get_bounds(0.025) == (-0.1, 0.8)

    @pytest.mark.parametrize("cluster_count", [100, 2000])
    def test_bounds_approach_the_t_interval(self, cluster_count):
        changes = np.random.default_rng(0).integers(-4, 6, cluster_count)
        low, high = stats.ttest_1samp(changes / 10, 0).confidence_interval()
        bounds = make_sign_flip(changes).get_bounds(0.025)
        assert bounds == pytest.approx((low, high), abs=0.05 * (high - low))

    @pytest.mark.parametrize(("cluster_count", "expected"), [(5, 1 / 32), (7, 4 / 128)])
    def test_alpha_rounds_up_to_an_attainable_p_value(self, cluster_count, expected):
        assert make_sign_flip([1] * cluster_count).round_alpha(0.025) == expected


@pytest.mark.parametrize(
    ("baseline", "candidate", "total"),
    [(0, 3, 3), (15, 23, 23), (5, 2, 9), (0, 0, 4), (167, 331, 1632), (4000, 4300, 1_000_000)],
)
def test_fisher_p_value_matches_scipy(baseline, candidate, total):
    table = [[candidate, total - candidate], [baseline, total - baseline]]
    expected = stats.fisher_exact(table, alternative="greater").pvalue
    assert compute_fisher_p_value(baseline, candidate, total) == pytest.approx(expected, rel=1e-6)


class TestComparison:
    def test_rates_are_ratios_of_sums(self):
        comparison = make_comparison([1, 0], [2, 8], total=[2, 98])
        assert (comparison.baseline_rate, comparison.candidate_rate) == (0.01, 0.1)
        assert comparison.delta == 0.09
        assert pool_rate(np.array([3]), np.array([0])) == 3

    @pytest.mark.parametrize(("baseline", "expected"), [(1, 0.005), (20, 0.02)])
    def test_larger_of_absolute_and_relative_margin_applies(self, baseline, expected):
        counts = make_counts([baseline], 50, total=100)
        assert compare_with_margin(counts, Margin(0.005, 0.1)).margin == pytest.approx(expected)

    @pytest.mark.parametrize(("overall_errors", "expected"), [(10, 0.02), (0, 0.2)])
    def test_guard_margin_is_proportional(self, overall_errors, expected):
        overall = make_comparison([overall_errors], 0, total=100)
        guard = compare_guard(make_counts([2], 2), overall)
        assert guard.margin == pytest.approx(expected)
        assert guard.counts_events

    @pytest.mark.parametrize(
        ("margin", "alpha", "expected"),
        [(0.09, 1 / 64, True), (0.1, 1 / 64, False), (0.09, 1 / 65, False)],
    )
    def test_worse_requires_margin_and_significance(self, margin, alpha, expected):
        assert make_comparison(0, [1] * 6, margin=margin).is_worse(alpha) is expected

    def test_upper_bound_adds_one_error(self):
        comparison = make_comparison(5, [0, 5, 5, 5, 10])
        assert comparison.interval == pytest.approx((-0.5, 0.5 + 1 / 50))

    @pytest.mark.parametrize("new_errors", [0, 2])
    def test_upper_bound_of_rare_errors_is_the_poisson_bound(self, new_errors):
        comparison = make_comparison(0, [1] * new_errors + [0] * (100 - new_errors))
        expected = stats.chi2.ppf(0.975, 2 * new_errors + 2) / 2 / 1000
        assert comparison.interval == pytest.approx((0, expected))

    def test_interval_of_four_clusters_is_uninformative(self):
        assert make_comparison(2, [2] * 4).interval == (-0.2, 1)

    @pytest.mark.parametrize(
        ("baseline", "candidate", "total", "family_size", "noiseless", "expected"),
        [
            pytest.param(10, [12] * 10, 100, 1, False, True, id="10 utterances worse"),
            pytest.param(10, [12] * 9, 100, 1, False, False, id="9 utterances worse"),
            pytest.param(0, [2], 2, 1, True, True, id="2 of 2 lost, noiseless"),
            pytest.param(0, [1], 1, 1, True, False, id="1 of 1 lost, noiseless"),
            pytest.param(0, [2], 2, 1, False, False, id="2 of 2 lost"),
            pytest.param(0, [3], 3, 5, False, True, id="3 of 3 lost, family of 5"),
            pytest.param(0, [3], 3, 6, False, False, id="3 of 3 lost, family of 6"),
            pytest.param(20, [40], 1000, 1, False, True, id="doubled"),
            pytest.param(20, [39], 1000, 1, False, False, id="not quite doubled"),
            pytest.param(20, [40], 1000, 10, False, False, id="doubled, family of 10"),
            pytest.param(40, [65], 100, 1, False, True, id="25 pp"),
            pytest.param(40, [64], 100, 1, False, False, id="24 pp"),
            pytest.param(0, [500, 0], [2, 98], 1, False, False, id="one repetition loop"),
        ],
    )
    def test_severity(self, baseline, candidate, total, family_size, noiseless, expected):
        comparison = make_comparison(baseline, candidate, total, clusters=0)
        assert comparison.is_severe(family_size, noiseless=noiseless) is expected

    def test_loss_within_the_margin_is_not_severe(self):
        assert not make_comparison(0, [9], margin=0.9).is_severe(1, noiseless=True)

    @pytest.mark.parametrize("counts_events", [False, True])
    def test_moderate_increase_is_severe_only_for_independent_events(self, counts_events):
        comparison = Comparison(make_counts([200], 300, total=2000), 0.01, counts_events)
        assert comparison.is_severe(1, noiseless=False) is counts_events


class TestDecision:
    @pytest.mark.parametrize(
        ("overall", "verdict", "is_waivable"),
        [
            pytest.param(NOISY, "pass", True, id="interval within the margin"),
            pytest.param(make_comparison(1, [1, 0]), "pass", True, id="no utterance worse"),
            pytest.param(make_comparison(1, [0, 2] * 5), "inconclusive", True, id="wide interval"),
            pytest.param(make_regression(4), "inconclusive", False, id="worse in 4 clusters"),
            pytest.param(make_regression(5), "fail", False, id="worse in 5 clusters"),
        ],
    )
    def test_overall_comparison(self, overall, verdict, is_waivable):
        decision = Decision(overall)
        assert (decision.verdict, decision.is_waivable) == (verdict, is_waivable)

    def test_significant_change_within_the_margin_passes(self):
        overall = make_comparison(0, [1] * 50, total=1000)
        assert overall.sign_flip.p_value < 0.001
        assert Decision(overall).verdict == "pass"

    @pytest.mark.parametrize(("cluster_count", "verdict"), [(5, "inconclusive"), (6, "fail")])
    def test_datasets_divide_alpha(self, cluster_count, verdict):
        assert Decision(make_regression(cluster_count), dataset_count=2).verdict == verdict

    def test_early_stop_fails(self):
        assert Decision(NOISY, stopped_early=True).verdict == "fail"

    def test_recognition_failure_fails_despite_identical_counts(self):
        assert Decision(UNCHANGED, recognition_failure="no output").verdict == "fail"

    @pytest.mark.parametrize("family", ["slices", "guards"])
    @pytest.mark.parametrize(
        ("cluster_count", "family_size", "dataset_count", "is_failed"),
        [(6, 1, 1, False), (7, 1, 1, True), (7, 2, 1, False), (7, 1, 2, False), (8, 2, 1, True)],
    )
    def test_bonferroni_correction(
        self, family, cluster_count, family_size, dataset_count, is_failed
    ):
        comparisons = {"worse": make_regression(cluster_count)}
        comparisons |= {"same": UNCHANGED} if family_size == 2 else {}
        decision = Decision(NOISY, dataset_count=dataset_count, **{family: comparisons})
        assert decision.failed_slices + decision.failed_guards == ["worse"] * is_failed
        assert decision.verdict == ("fail" if is_failed else "pass")

    def test_slice_too_small_to_test_takes_no_alpha(self):
        decision = Decision(NOISY, {"worse": make_regression(7), "small": make_regression(4)})
        assert list(decision.tested_slices) == decision.failed_slices == ["worse"]

    @pytest.mark.parametrize("family", ["slices", "guards", "keywords"])
    def test_severe_damage_in_one_cluster_is_inconclusive(self, family):
        decision = Decision(NOISY, **{family: {"damaged": SEVERE}})
        assert getattr(decision, f"damaged_{family}") == ["damaged"]
        assert (decision.verdict, decision.is_waivable) == ("inconclusive", False)

    def test_failed_comparison_is_not_also_listed_as_damaged(self):
        family = {"worse": make_comparison(0, [5] * 20)}
        decision = Decision(NOISY, slices=family, guards=family)
        assert decision.failed_slices == decision.failed_guards == ["worse"]
        assert not decision.has_severe_damage

    @pytest.mark.parametrize(("overall", "verdict"), [(UNCHANGED, "inconclusive"), (NOISY, "pass")])
    def test_two_lost_keywords_are_severe_only_without_noise(self, overall, verdict):
        keywords = {"stop": make_comparison(0, [1, 1], total=1)}
        assert Decision(overall, keywords=keywords).verdict == verdict

    @pytest.mark.parametrize(
        ("overall", "baseline_count", "candidate_count", "is_stock_phrase"),
        [
            (UNCHANGED, 0, 3, True),
            (UNCHANGED, 0, 2, False),
            (UNCHANGED, 2, 8, True),
            (UNCHANGED, 2, 7, False),
            (NOISY, 0, 9, False),
            (NOISY, 0, 10, True),
        ],
    )
    def test_stock_phrases(self, overall, baseline_count, candidate_count, is_stock_phrase):
        decision = Decision(
            overall,
            guards={"hallucinations": make_comparison(0, [0] * 200, total=1)},
            phrases=({"thank you": baseline_count}, {"thank you": candidate_count}),
        )
        assert decision.stock_phrases == ["thank you"] * is_stock_phrase
        assert decision.verdict == ("inconclusive" if is_stock_phrase else "pass")


class TestEarlyStopping:
    def run_interim_analyses(self, counts):
        """Return the result, and the size of each batch that was evaluated."""
        batches = []

        def count_errors(indices):
            batches.append(indices)
            return counts.candidate[indices]

        result = find_early_failure(
            count_errors,
            baseline=counts.baseline,
            totals=counts.totals,
            clusters=counts.clusters,
            order=np.arange(len(counts.totals))[::-1],
            margin=Margin(0.01),
        )
        assert len({index for batch in batches for index in batch}) == sum(map(len, batches))
        return result, list(map(len, batches))

    def test_clear_regression_stops_at_the_first_analysis(self):
        counts = make_counts(1, [3] * 1000)
        (indices, interim), batch_sizes = self.run_interim_analyses(counts)
        assert batch_sizes == [64]
        assert indices.tolist() == list(range(936, 1000))
        assert (interim.delta, interim.margin) == (0.2, 0.01)
        assert Decision(Comparison(counts, 0.01)).verdict == "fail"

    def test_prefix_doubles_up_to_half_of_the_data(self):
        assert self.run_interim_analyses(make_counts(1, [1] * 600)) == (None, [64, 64, 128])

    def test_small_dataset_has_no_interim_analysis(self):
        assert self.run_interim_analyses(make_counts(1, [9] * 127)) == (None, [])

    @pytest.mark.parametrize(("cluster_count", "stops"), [(9, False), (10, True)])
    def test_stopping_requires_ten_clusters(self, cluster_count, stops):
        counts = make_counts(1, [9] * 128, clusters=np.arange(128) % cluster_count)
        assert (self.run_interim_analyses(counts)[0] is not None) is stops

    def test_baseline_failure_outside_the_prefix_prevents_stopping(self):
        counts = make_counts([300] + [1] * 199, [2] * 200)
        assert Comparison(counts, 0.01).delta < 0
        assert self.run_interim_analyses(counts) == (None, [64])

    def test_prefix_with_no_reference_words_does_not_stop(self):
        counts = make_counts(0, [1] * 128, total=[10] * 64 + [0] * 64)
        assert self.run_interim_analyses(counts) == (None, [64])


@pytest.mark.parametrize(
    ("delta", "standard_error", "expected"),
    [(0, 0.25, 80), (0.5, 0.5, 80), (0, 0.001, 22), (0.25, 0.25, None)],
)
def test_required_cluster_count(delta, standard_error, expected):
    assert estimate_required_clusters(delta, 0.25, standard_error, 20) == expected


def test_resolvable_margin():
    margin = estimate_resolvable_margin(np.full(30, 1), np.full(30, 10), np.arange(30))
    assert margin == pytest.approx(stats.t.ppf([0.975, 0.8], 29).sum() * (2 * 30 + 4) ** 0.5 / 300)
