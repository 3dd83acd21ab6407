"""More errors never move a verdict towards `pass`."""

from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from planted import add_candidate_column

from pytest_asrdiff.config.parsers import Margin
from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.recordings import read_recordings
from pytest_asrdiff.stats.gate import (
    Decision,
    PairedCounts,
    compare_guard,
    compare_with_margin,
    find_early_failure,
)

INT8_LOOP = Path(__file__).parent / "fixtures" / "int8-loop.csv"
SEEDS = st.integers(0, 2**32)


def rank_verdict(verdict, waivable):
    return {"pass": 0, "inconclusive": 1 if waivable else 2, "fail": 3}[verdict]


def decide(counts, guard_counts, slices, margin):
    if find_early_failure(
        counts.candidate.__getitem__,
        baseline=counts.baseline,
        totals=counts.totals,
        clusters=counts.clusters,
        order=np.arange(len(counts.totals)),
        margin=margin,
    ):
        return rank_verdict("fail", False)
    overall = compare_with_margin(counts, margin)
    decision = Decision(
        overall,
        slices={name: compare_with_margin(counts.select(i), margin) for name, i in slices.items()},
        guards={"guard": compare_guard(guard_counts, overall)},
        keywords={"keyword": compare_guard(guard_counts.select(slices["small"]), overall)},
    )
    return rank_verdict(decision.verdict, decision.is_waivable)


@settings(max_examples=150, deadline=None)
@given(
    seed=SEEDS,
    size=st.sampled_from([3, 5, 12, 40, 150, 600]),
    cluster_count=st.sampled_from([1, 5, 6, 12, 30, 400]),
    error_rate=st.sampled_from([0, 0.02, 0.4]),
    noise=st.sampled_from([0, 0.1, 1]),
    margin=st.sampled_from([Margin(0.005, 0.1), Margin(0.1)]),
)
def test_on_error_counts(seed, size, cluster_count, error_rate, noise, margin):
    rng = np.random.default_rng(seed)
    clusters = rng.integers(cluster_count, size=size)

    def draw_counts(totals):
        baseline, other = rng.poisson(error_rate * totals, (2, size))
        return PairedCounts(
            baseline, np.where(rng.random(size) < noise, other, baseline), totals, clusters
        )

    counts, guard_counts = (
        draw_counts(rng.integers(1, 20, size)),
        draw_counts(rng.poisson(0.3, size)),
    )
    slices = {"small": np.arange(2), "large": np.arange(size // 2 + 1)}
    ranks = [decide(counts, guard_counts, slices, margin)]
    for _ in range(6):
        errors = (counts if rng.random() < 0.7 else guard_counts).candidate
        extent = rng.choice([2, size])
        errors[rng.integers(extent, size=rng.choice([1, 1 + size // 10]))] += rng.choice(
            [1, 4, 200]
        )
        ranks.append(decide(counts, guard_counts, slices, margin))
    assert ranks == sorted(ranks)


@settings(
    max_examples=15, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    background=st.sampled_from(["old", "int8_noloop"]),
    baseline=st.sampled_from(["old", "int8_noloop"]),
    insertions=st.lists(st.tuples(st.integers(0, 38), st.sampled_from([1, 3, 200])), max_size=8),
)
def test_on_real_transcripts(gate, background, baseline, insertions):
    utterances = read_recordings(INT8_LOOP, DataOptions(needs_audio=False))
    transcripts = {utterance.id: utterance.metadata[background] for utterance in utterances}
    ranks = []
    for index, word_count in [(0, 0), *insertions]:
        transcripts[utterances[index].id] += " blah" * word_count
        data = add_candidate_column(utterances, lambda utterance: transcripts[utterance.id])
        result = gate(data, baseline, "new", by="speaker")
        ranks.append(rank_verdict(result.verdict, result.waivable))
    assert ranks == sorted(ranks)
