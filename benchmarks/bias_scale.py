"""Seconds that the bias test takes beyond scoring, for 5,000 speakers in 20 groups."""

import csv
import random
import tempfile
import time
from pathlib import Path

import pytest_asrdiff as ad
from pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH, read_sentences

TARGET_SECONDS = 5


def main() -> None:
    rng, sentences = random.Random(0), read_sentences(BUILT_IN_CORPUS_PATH)
    for row_count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "data.csv")
            with path.open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["text", "hypothesis", "speaker", "region"])
                for row in range(row_count):
                    text, speaker = rng.choice(sentences), row % (row_count // 20)
                    has_deletion = rng.random() < 0.3 + speaker % 20 / 99
                    hypothesis = text.partition(" ")[2] if has_deletion else text
                    writer.writerow([text, hypothesis, speaker, f"region {speaker % 20}"])
            asr, utterances = ad.load_asr("column:hypothesis"), ad.load_recordings(path)
        ad.measure_heard(asr, utterances)
        for test in ("jackknife", "kruskal"):
            start = time.perf_counter()
            verdict = ad.measure_bias(asr, utterances, by="region", test=test).verdict
            seconds = time.perf_counter() - start
            print(f"{row_count:,} rows, {test}: {verdict} in {seconds:.2f} s of {TARGET_SECONDS}")


if __name__ == "__main__":
    main()
