"""Time scoring beside jiwer with Whisper's normaliser.

    python benchmarks/scoring.py librispeech-test-clean.csv --column b1 --pairs 100000

The CSV has references in a `text` column and one ASR's transcripts in another.
"""

import argparse
import csv
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import count, cycle, islice, product
from pathlib import Path
from string import ascii_lowercase

import jiwer
from whisper_normalizer.english import EnglishTextNormalizer  # type: ignore[import-untyped]

from pytest_asrdiff.metrics.scoring import Counts, Scorer

Texts = list[str]

COLD_START = """
from pytest_asrdiff import score
for n in range(200):
    score(f"Dr. Li paid ${n}.50 for the colour on May 3", f"doctor lee paid {n} dollars 50")
"""


def read_distinct_pairs(path: Path, column: str, size: int) -> tuple[Texts, Texts]:
    """Cycle through the file's pairs, adding a unique word to each to defeat caches."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    tags = ("q" + "".join(tag) for n in count(4) for tag in product(ascii_lowercase, repeat=n))
    tagged = list(islice(zip(cycle(rows), tags, strict=False), size))
    return (
        [f"{row['text']} {tag}" for row, tag in tagged],
        [f"{row[column]} {tag}" for row, tag in tagged],
    )


def compute_wer(references: Texts, hypotheses: Texts, normalizer: str = "default") -> float:
    scores = Scorer(normalizer).score_all(references, hypotheses)
    return sum((score.counts for score in scores), Counts()).wer


def compute_jiwer_wer(references: Texts, hypotheses: Texts) -> float:
    normalize = EnglishTextNormalizer(compat="whisper")
    return jiwer.wer([*map(normalize, references)], [*map(normalize, hypotheses)])


def time_scorer(name: str, run: Callable[..., float], references: Texts, hypotheses: Texts) -> None:
    start = time.process_time()
    wer = run(references, hypotheses)
    seconds, count = time.process_time() - start, len(references)
    print(f"{name:28} {count:7} pairs {seconds:6.2f} s {1e6 * seconds / count:8.0f} us  {wer:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time scoring, in CPU seconds.")
    parser.add_argument("transcripts", type=Path)
    parser.add_argument("--column", default="b1")
    parser.add_argument("--pairs", type=int, default=100_000)
    options = parser.parse_args()
    references, hypotheses = read_distinct_pairs(options.transcripts, options.column, options.pairs)

    time_scorer("none", partial(compute_wer, normalizer="none"), references, hypotheses)
    time_scorer("default", compute_wer, references, hypotheses)
    subset = [texts[: max(1, len(texts) // 10)] for texts in (references, hypotheses)]
    time_scorer("jiwer, Whisper's normaliser", compute_jiwer_wer, *subset)
    reference, hypothesis = " ".join(references[:480]), " ".join(hypotheses[:480])
    time_scorer(f"default, {len(reference.split())} words", compute_wer, [reference], [hypothesis])

    tracemalloc.start()
    scores = Scorer().score_all(*subset)
    print(f"{tracemalloc.get_traced_memory()[0] / len(scores):.0f} bytes per Score, without texts")
    tracemalloc.stop()

    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", COLD_START], check=True)
    print(f"{time.perf_counter() - start:.2f} s to start Python and score 200 pairs with numbers")


if __name__ == "__main__":
    main()
