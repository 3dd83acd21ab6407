"""Parakeet TDT beside the pipeline, then gated against Whisper: python benchmarks/parakeet.py DATA.

DATA holds commonvoice/ and multilingual/. The model is a 2.5 GB download. The exit code is 1 if a
transcript differs from the pipeline's.
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import transformers
from measuring import python

import pytest_asrdiff as ad

MODEL = "nvidia/parakeet-tdt-0.6b-v3"
DATASETS = {"en": "commonvoice/validated.tsv", "de": "multilingual/manifest.csv"}
UTTERANCE_COUNT = 10


def run_gate(utterances: list[ad.Utterance], language: str, directory: Path) -> list[str]:
    """Gate Parakeet against a Whisper baseline, and return its transcripts."""
    with (directory / "data.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [(u.id, u.audio.path, u.text, u.speaker, language) for u in utterances]
        csv.writer(file).writerows([("id", "audio", "text", "speaker", "language"), *rows])
    flags = ["-m", "pytest", "-q", "--asr-data=data.csv", f"--asr-language={language}"]
    flags += ["--asr-cache=cache", "-k", "test_regression"]
    record = ["--asr-baseline=whisper.json", "--asr-update"]
    python(*flags, "--asr=prod=whisper", *record, folder=directory)
    flags.append(f"--asr=prod=hf:{MODEL}")
    print(python(*flags, "--asr-baseline=whisper.json", folder=directory, statuses=(0, 1)).output)
    python(*flags, "--asr-baseline=parakeet.json", "--asr-update", folder=directory)
    rows = json.loads((directory / "parakeet.json").read_bytes())["asrs"]["prod"]["utterances"]
    hypotheses = {row["id"]: row["heard"] for row in rows}
    return [hypotheses[utterance.id] for utterance in utterances]


def main(data_directory: Path) -> int:
    pipeline = transformers.pipeline("automatic-speech-recognition", MODEL, device="cpu")
    mismatch_count = 0
    for language, name in DATASETS.items():
        recordings = ad.load_recordings(data_directory / name)
        utterances = [u for u in recordings if u.language == language][:UTTERANCE_COUNT]
        with tempfile.TemporaryDirectory() as directory:
            hypotheses = run_gate(utterances, language, Path(directory))
        expected = [pipeline(u.audio.samples())["text"].strip() for u in utterances]
        mismatches = [pair for pair in zip(hypotheses, expected, strict=True) if pair[0] != pair[1]]
        print(f"{language}: {len(mismatches)} of {len(utterances)} transcripts differ", *mismatches)
        mismatch_count += len(mismatches)
    return int(mismatch_count > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
