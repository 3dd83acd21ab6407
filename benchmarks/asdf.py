"""ASDF's experiment with our models: python benchmarks/asdf.py EUROPARL.txt [SENTENCES]."""

import sys
from pathlib import Path

import msgspec

import pytest_asrdiff as ad
from pytest_asrdiff.checks.metamorphic import AsdfMetrics, TransformationYield, check_follow_ups
from pytest_asrdiff.datasets.corpus import read_sentences
from pytest_asrdiff.stats.sampling import sample_indices


def main(path: str, sample_size: str = "100") -> None:
    sentences = read_sentences(Path(path))
    texts = [sentences[i] for i in sample_indices(sentences, int(sample_size), 0)]
    asrs, tts = [ad.load_asr("wav2vec"), ad.load_asr("whisper")], ad.load_tts()
    agreement = ad.measure_agreement(asrs, tts.speak_all(texts), confirm=False)
    print("indeterminable texts:", agreement.by_asr["whisper"].indeterminable_sentences)
    result = check_follow_ups(asrs, tts, texts, round_size=None, max_broken=None, confirm=False)
    for name, value in msgspec.structs.asdict(result.rows.select(AsdfMetrics)[0]).items():
        print(f"{name}: {value:.1%}" if isinstance(value, float) else f"{name}: {value}")
    print(*result.rows.select(TransformationYield), result.message, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
