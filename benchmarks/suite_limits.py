"""Measure the rates that the built-in suite limits, on good and faulty models, over many seeds."""

import numpy as np
import soxr

import pytest_asrdiff as ad
from pytest_asrdiff.checks.accuracy import count_boundary_errors
from pytest_asrdiff.checks.limits import StatisticalLimit
from pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH, DEFAULT_SAMPLE_SIZE, read_sentences
from pytest_asrdiff.stats.sampling import sample_indices

SEED_COUNT = 200
SMALL_SAMPLE_SIZES = (1, 3, 10, 30)


def format_range(values: list[float]) -> str:
    return f"{values[0]:.1%} at seed 0, {min(values):.1%} to {max(values):.1%} over all seeds"


def main() -> None:
    sentences = read_sentences(BUILT_IN_CORPUS_PATH)
    utterances = ad.load_tts().speak_all(sentences)
    samples = [
        [utterances[i] for i in sample_indices(sentences, DEFAULT_SAMPLE_SIZE, seed)]
        for seed in range(SEED_COUNT)
    ]
    asrs = [ad.load_asr(name) for name in ("wav2vec", "whisper")]
    agreements = [ad.measure_agreement(asrs, sample, confirm=False) for sample in samples]
    for asr in asrs:
        results = [ad.measure_heard(asr, sample) for sample in samples]
        boundary_rates = [
            max(e.utterance_count for e in count_boundary_errors(result.scores))
            / DEFAULT_SAMPLE_SIZE
            for result in results
        ]
        print(asr.label)
        print("  WER         ", format_range([result.wer for result in results]))
        print("  boundary    ", format_range(boundary_rates))
        print(
            "  corroborated",
            format_range([result.failure_rates[asr.label] for result in agreements]),
        )
        for size in SMALL_SAMPLE_SIZES:
            small = [
                [utterances[i] for i in sample_indices(sentences, size, s)]
                for s in range(SEED_COUNT)
            ]
            for limit_type in (float, StatisticalLimit):
                limits = {"max_wer": limit_type(0.15), "max_ragged": limit_type(0.5)}
                failures = sum(not ad.measure_heard(asr, sample, **limits) for sample in small)
                print(
                    f"  {size} sentences, {limit_type.__name__}: {failures} of {SEED_COUNT} "
                    "samples fail"
                )
        faults = {
            "last word deleted": lambda x, asr=asr: asr(x).rpartition(" ")[0],
            "phrase appended": lambda x, asr=asr: asr(x) + " thanks for watching",
            "8 kHz, resampled": lambda x, asr=asr: asr(soxr.resample(x, 16000, 8000)),
            "8 kHz, decimated": lambda x, asr=asr: asr(np.ascontiguousarray(x[::2])),
        }
        for name, fault in faults.items():
            result = ad.measure_heard(ad.load_asr(fault), samples[0], max_wer=0.15, max_ragged=0.5)
            print(f"  {name}: WER {result.wer:.1%}, {result.verdict}: {result.message:.70}")


if __name__ == "__main__":
    main()
