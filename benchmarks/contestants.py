"""One side of a comparison in peers.py, which runs each in a process of its own."""

import csv
import json
import os
import sys
import time
import wave
from pathlib import Path

import numpy as np


def read_rows(manifest):
    with open(manifest, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_wav(path):
    with wave.open(path) as file:
        return np.frombuffer(file.readframes(-1), np.int16).astype(np.float32) / 32768


def read_audio(path):
    if path.endswith(".wav"):
        return read_wav(path)
    # The pipeline would start ffmpeg for each file, which is slower and gives other samples.
    from pytest_asrdiff.audio.decoding import decode_audio

    return decode_audio(Path(path))


def load_pipeline(model, batch_size):
    import transformers

    asr = transformers.pipeline("automatic-speech-recognition", model, device="cpu")

    def transcribe(paths, language="en"):
        arguments = {"num_beams": 1, "language": language} if "whisper" in model else {}
        audios = list(map(read_audio, paths))
        results = asr(audios, batch_size=int(batch_size), generate_kwargs=arguments)
        return [result["text"] for result in results]

    return transcribe


def load_faster_whisper(model, thread_count):
    from concurrent.futures import ThreadPoolExecutor

    from faster_whisper import WhisperModel

    worker_count = os.cpu_count() // int(thread_count)
    asr = WhisperModel(
        model, compute_type="float32", cpu_threads=int(thread_count), num_workers=worker_count
    )
    greedy = {"beam_size": 1, "temperature": 0, "without_timestamps": True}

    def transcribe(paths, language):
        def transcribe_file(path):
            segments, _ = asr.transcribe(read_audio(path), language=language, **greedy)
            return "".join(segment.text for segment in segments)

        return list(ThreadPoolExecutor(worker_count).map(transcribe_file, paths))

    return transcribe


def transcribe_manifest(manifest, peer, model, option):
    """Write each file's text to result.json."""
    transcribe, rows, texts = globals()[f"load_{peer}"](model, option), read_rows(manifest), {}
    for language in dict.fromkeys(row["language"] for row in rows):
        paths = [row["audio"] for row in rows if row["language"] == language]
        texts.update(zip(paths, transcribe(paths, language), strict=True))
    Path("result.json").write_text(json.dumps([texts[row["audio"]].strip() for row in rows]))


def verdict(manifest, batch_size, *models):
    """What most teams run: each model over every clip, then jiwer."""
    import jiwer

    rows, seconds = read_rows(manifest), 0
    for model in models:
        run, start = load_pipeline(model, batch_size), time.perf_counter()
        heard = run([row["audio"] for row in rows])
        jiwer.wer([row["text"].lower() for row in rows], [text.lower() for text in heard])
        seconds += time.perf_counter() - start
    Path("result.json").write_text(json.dumps([seconds, heard]))


def score(manifest, column):
    import jiwer
    import kaldialign
    from whisper_normalizer.english import EnglishTextNormalizer

    rows, normalize = read_rows(manifest), EnglishTextNormalizer(compat="whisper")
    said, heard = ([normalize(row[name]) for row in rows] for name in ("text", column))
    jiwer.wer(said, heard)
    words = ([text.split() for text in texts] for texts in (said, heard))
    kaldialign.bootstrap_wer_ci(*words, replications=1000)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
