"""Bias verdicts on samples of the Artie Bias Corpus: python benchmarks/bias_samples.py ARTIE_CSV.

The full set has a 22 pp accent gap and no gender gap, so a sample that passes on accent is wrong.
"""

import sys
from collections import Counter

import pytest_asrdiff as ad
from pytest_asrdiff.stats.sampling import sample_indices

SAMPLE_SIZES = (60, 100, 200, 400, 800)
SEED_COUNT = 15


def main(path: str) -> None:
    asr, utterances = ad.load_asr("column:ds_0_7_3"), list(ad.load_recordings(path))
    ids = [utterance.id for utterance in utterances]
    for size in SAMPLE_SIZES:
        samples = [
            [utterances[index] for index in sample_indices(ids, size, seed)]
            for seed in range(SEED_COUNT)
        ]
        for column in ("accent", "gender"):
            verdicts = Counter(ad.measure_bias(asr, part, by=column).verdict for part in samples)
            print(f"{size} rows by {column}: {dict(sorted(verdicts.items()))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
