"""False alarms and power of the bias test: python benchmarks/bias_simulation.py TRANSCRIPTS_DIR.

Real speakers are assigned to groups at random, so any rejection is a false alarm. For power, each
correct word of the first group then becomes an error with the probability that adds the gap.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import stats

import pytest_asrdiff as ad
from pytest_asrdiff.checks.evaluation import assign_clusters, evaluate_source
from pytest_asrdiff.stats.disparity import ALPHA, Disparity
from pytest_asrdiff.stats.jackknife import ClusterSums

DRAWS, POWER_DRAWS = 2000, 400
GAPS = (0.02, 0.05, 0.10)
SPLITS = {
    ("librispeech-test-clean.csv", "b1"): [(20, 20), (5, 35), (8,) * 5, (5, 5, 30)],
    ("artie.csv", "ds_0_7_3"): [(480, 480), (50, 910), (5, 955), (96,) * 10, (5, 10, 45, 900)],
}


def simulate_tests(errors, words, speakers, sizes, gap, draws):
    """Return the rejection rates of the jackknife, and of Kruskal-Wallis on utterances."""
    rng, rejections = np.random.default_rng(0), np.zeros(2)
    for _ in range(draws):
        assignment = np.searchsorted(np.cumsum(sizes), rng.permutation(speakers.max() + 1), "right")
        members = [assignment[speakers] == group for group in range(len(sizes))]
        correct = np.maximum(words - errors, 0) * members[0]
        probability = min(1, gap * words[members[0]].sum() / correct.sum())
        counts = errors + rng.binomial(correct, probability)
        groups = {
            str(n): ClusterSums.from_counts(counts[m], words[m], speakers[m])
            for n, m in enumerate(members)
        }
        rejections[0] += Disparity(groups).p_value <= ALPHA
        if not gap:
            rejections[1] += stats.kruskal(*(counts[m] / words[m] for m in members)).pvalue <= ALPHA
    return rejections / draws


def main(directory: str) -> None:
    print("data | speakers per group | false alarms | on utterances | power at 2, 5 and 10 pp")
    for (file, system), splits in SPLITS.items():
        utterances = list(ad.load_recordings(Path(directory, file)))
        evaluation = evaluate_source(ad.load_asr(f"column:{system}"), utterances)
        speakers = assign_clusters(utterances, min_speakers=1).indices
        data = evaluation.errors, evaluation.words, speakers
        for sizes in splits:
            on_speakers, on_utterances = simulate_tests(*data, sizes, 0, DRAWS)
            power = ", ".join(
                f"{simulate_tests(*data, sizes, gap, POWER_DRAWS)[0]:.0%}" for gap in GAPS
            )
            print(f"{file} | {sizes} | {on_speakers:.1%} | {on_utterances:.1%} | {power}")


if __name__ == "__main__":
    main(*sys.argv[1:])
