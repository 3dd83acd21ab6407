"""This plugin beside its peers: python benchmarks/peers.py DATA [whisper|wav2vec|verdicts|scoring].

DATA holds commonvoice/, multilingual/, speechocean/ and transcripts/. It needs the `benchmark`
extra, and a quiet machine. Every time is that of a whole command. The exit code is 1 if a target is
missed or a transcript of ours differs.
"""

import csv
import json
import sys
import tempfile
from operator import ne
from pathlib import Path

from contestants import read_rows
from large_manifest import write_rows
from measuring import python

import pytest_asrdiff as ad
from pytest_asrdiff.audio.files import FileAudio
from pytest_asrdiff.types import to_wav

CONTESTANTS = Path(__file__).with_name("contestants.py").resolve()
WHISPER, WAV2VEC = "openai/whisper-base", "facebook/wav2vec2-base-960h"
SEED = 7


def write_manifest(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def list_rows(*sources):
    return [
        {
            "id": u.id,
            "audio": u.audio.path,
            "text": u.text,
            "speaker": u.speaker,
            "language": (u.language or "en")[:2],
        }
        for source in sources
        for u in ad.load_recordings(source)
    ]


def write_copies(directory, name, rows, hypotheses, copy_count):
    """Copies differ in their first sample, so that none is a cache hit."""
    copies = []
    for index, (row, hypothesis) in enumerate(zip(rows, hypotheses, strict=True)):
        samples = FileAudio(row["audio"]).samples()
        for copy in range(copy_count):
            samples[0] = copy / 32768
            (directory / (file_name := f"{index}-{copy}.wav")).write_bytes(to_wav(samples))
            copies.append(row | {"id": file_name, "audio": file_name, "hypothesis": hypothesis})
    write_manifest(directory / name, copies)


def report_ratio(work, target, seconds, peer_seconds, peer_name):
    ratio = peer_seconds / seconds
    cells = work, f"{seconds:.1f} s", f"{peer_seconds:.1f} s, {peer_name}", f"{ratio:.2f}×"
    print("", *cells, f"{target}× |", sep=" | ", flush=True)
    return ratio >= target


class Race:
    """Runs commands on data.csv, and compares their texts with those of the first command."""

    def __init__(self, directory, rows):
        write_manifest(directory / "data.csv", rows)
        self.directory, self.expected, self.is_exact = directory, None, True

    def run_peer(self, *peer):
        """Return infinity if its text differs."""
        run = python(CONTESTANTS, "transcribe_manifest", "data.csv", *peer, folder=self.directory)
        texts = json.loads((self.directory / "result.json").read_text())
        return run.seconds if self.compare_texts(peer, run, texts) else float("inf")

    def run_pytest(self, model, cache, *flags):
        flags = f"--asr=prod=hf:{model}", "--asr-data=data.csv", f"--asr-cache={cache}", *flags
        run = python("-m", "pytest", *flags, "-k", "not robustness", folder=self.directory)
        print("  ", *(line for line in run.output.splitlines() if line.startswith("Gate")))
        return run

    def run_ours(self, model, cache, *flags):
        run = self.run_pytest(model, cache, *flags)
        self.is_exact &= self.compare_texts(("ours", *flags), run, self.read_texts(model, cache))
        return run.seconds

    def read_texts(self, model, cache):
        self.run_pytest(model, cache, "--asr-report=report")
        rows = read_rows(self.directory / "report" / "per-utterance.csv")
        texts = {row["id"]: row["heard"] for row in rows}
        return [texts[row["id"]] for row in read_rows(self.directory / "data.csv")]

    def compare_texts(self, name, run, texts):
        self.expected = self.expected or texts
        count = sum(map(ne, self.expected, texts, strict=True))
        print(f"  {name}: {run.seconds:.1f} s, {count} of {len(texts)} differ", flush=True)
        return not count

    def measure_speedup(self, model, peers, round_count):
        """Further rounds alternate the fastest peer with ours, since a machine's speed drifts."""
        seconds = {peer: self.run_peer(*peer) for peer in peers}
        peer = min(seconds, key=seconds.get)
        peer_times, our_times = [seconds[peer]], [self.run_ours(model, "cache")]
        for index in range(1, round_count):
            peer_times.append(self.run_peer(*peer))
            our_times.append(self.run_ours(model, f"cache-{index}"))
        self.peer_seconds, self.peer_name = min(peer_times), f"{peer[0]} {peer[2]}"
        return self.report(model, 1.2, min(our_times))

    def report(self, work, target, seconds):
        is_met = report_ratio(work, target, seconds, self.peer_seconds, self.peer_name)
        return is_met and self.is_exact


def race_whisper(data, directory):
    from ctranslate2.converters import TransformersConverter

    copied = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(WHISPER, copy_files=copied).convert(str(directory / "ct2"))
    sources = data / "commonvoice" / "validated.tsv", data / "multilingual" / "manifest.csv"
    race = Race(directory, rows := list_rows(*sources))
    peers = [("pipeline", WHISPER, 1), ("faster_whisper", "ct2", 1), ("pipeline", WHISPER, 8)]
    yield race.measure_speedup(WHISPER, peers, round_count=1)
    yield race.report("The same again", 30, race.run_ours(WHISPER, "cache"))

    # The stock model is the candidate, so that the peers' times apply to it.
    for index, (row, text) in enumerate(zip(rows, race.expected, strict=True)):
        row["previous"] = text if index % 10 else text[: len(text) // 2]
    write_manifest(directory / "data.csv", rows)
    flags = "--asr-data=data.csv", "--asr-baseline=baseline.json"
    python("-m", "pytest", "--asr=prod=column:previous", *flags, "--asr-update", folder=directory)
    seconds = race.run_ours(WHISPER, "gate-cache", flags[1], "--asr-margin=10pp")
    yield race.report("A candidate that changes every tenth transcript", 1.4, seconds)


def race_wav2vec(data, directory):
    race = Race(directory, list_rows(data / "speechocean" / "manifest.csv"))
    yield race.measure_speedup(
        WAV2VEC, [("pipeline", WAV2VEC, 1), ("pipeline", WAV2VEC, 4)], round_count=2
    )


def save_update(directory, noise):
    """Add noise to wav2vec2's last layer."""
    import torch
    from transformers import AutoModelForCTC, AutoProcessor

    torch.manual_seed(SEED)
    model = AutoModelForCTC.from_pretrained(WAV2VEC).requires_grad_(False)
    model.lm_head.weight += noise * model.lm_head.weight.std() * torch.randn(32, 768)
    for part in (model, AutoProcessor.from_pretrained(WAV2VEC)):
        part.save_pretrained(directory)


def race_verdicts(data, directory):
    """wav2vec2 is the baseline. The updates have a little noise, or a lot."""
    rows = list_rows(data / "commonvoice" / "validated.tsv")
    write_copies(directory, "100.csv", rows, [""] * len(rows), 1)
    for name, noise in (("equal", 1e-4), ("worse", 2)):
        save_update(directory / name, noise)
    peer = python(CONTESTANTS, "verdict", "100.csv", 1, "equal", WAV2VEC, folder=directory)
    inference_seconds, hypotheses = json.loads((directory / "result.json").read_text())

    def run_gate(spec, manifest, *flags, status=0):
        inputs = [f"--asr=prod={spec}", f"--asr-data={manifest}", f"--asr-baseline={manifest}.json"]
        arguments = "-m", "pytest", "--asr-cache=cache", *inputs, *flags
        run = python(*arguments, folder=directory, statuses=(status,))
        print("  ", *(line for line in run.output.splitlines() if line.startswith("Gate")))
        return run.seconds

    for name, copy_count in (("100.csv", 1), ("1000.csv", 10)):
        write_copies(directory, name, rows, hypotheses, copy_count)
        run_gate("column:hypothesis", name, "--asr-update")
    for work, target in (("An update that passes", 2.3), ("The same again", 30)):
        yield report_ratio(
            work, target, run_gate("hf:./equal", "100.csv"), peer.seconds, "pipeline"
        )
    seconds = run_gate("hf:./worse", "1000.csv", status=1)
    peer_seconds = peer.seconds + 9 * inference_seconds
    yield report_ratio("A worse update", 10, seconds, peer_seconds, "pipeline, from 100 utterances")


def race_scoring(data, directory):
    write_rows(data / "transcripts" / "librispeech-test-clean.csv", directory / "rows.csv", 100_000)
    ours = python("-m", "pytest", "--asr=column:b1", "--asr-data=rows.csv", folder=directory)
    peer = python(CONTESTANTS, "score", "rows.csv", "b1", folder=directory)
    yield report_ratio("Scoring 100,000", 2, ours.seconds, peer.seconds, "jiwer and kaldialign")


def main(data, *parts):
    results = []
    for part in parts or ("whisper", "wav2vec", "verdicts", "scoring"):
        with tempfile.TemporaryDirectory() as directory:
            results += globals()[f"race_{part}"](Path(data).resolve(), Path(directory))
    sys.exit(not all(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
