"""Throughput on a GPU: python benchmarks/gpu.py DATA MODEL DTYPE [COPIES].

DATA holds commonvoice/ and librispeech/. Both sides read the same WAV files in the same order,
with the model loaded and warm. The exit code is 1 if ours is not twice as fast as the pipeline at
its best batch size, or if a transcript of ours changes when the data is shuffled.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from contestants import read_wav

from pytest_asrdiff.audio.files import FileAudio
from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.types import to_wav

BATCH_SIZES = (1, 8, 32, 64, 128)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_copies(data, directory, copy_count):
    """Copies differ in their first sample, so that none is a cache hit."""
    sources = sorted([*data.glob("commonvoice/clips/*"), *data.glob("librispeech/**/*.flac")])
    audios = [FileAudio(source).samples() for source in sources]
    copies = []
    for copy in range(copy_count):
        copies.append([directory / f"{copy}-{index}.wav" for index in range(len(audios))])
        for path, samples in zip(copies[-1], audios, strict=True):
            samples[0] = copy / 32768
            path.write_bytes(to_wav(samples))
    return copies


def measure_rate(name, transcribe, paths):
    start = time.perf_counter()
    texts = transcribe(paths)
    rate = len(paths) / (time.perf_counter() - start)
    print(f"  {name}: {rate:.1f} utterances a second", flush=True)
    return rate, dict(zip(paths, texts, strict=True))


def load_pipeline(model, dtype):
    pipeline = transformers.pipeline(
        "automatic-speech-recognition", model, device=DEVICE, dtype=dtype
    )
    arguments = {"num_beams": 1, "language": "en"} if "whisper" in model else {}

    def transcribe(paths, batch_size):
        audios = [read_wav(str(path)) for path in paths]
        results = pipeline(audios, batch_size=batch_size, generate_kwargs=arguments)
        return [result["text"].strip() for result in results]

    return transcribe


def load_asr(model, dtype, directory):
    table = {"spec": f"hf:{model}", "dtype": dtype}
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
    (directory / "pyproject.toml").write_text("\n".join(["[tool.asrdiff.asr.model]", *lines]))
    flags = {"cache": tempfile.mkdtemp(dir=directory), "device": DEVICE}
    settings = load_settings(flags, working_directory=directory, root_directory=directory)
    return Session(settings).load_asr("model")


def compare_throughput(data, model, dtype, copy_count, directory):
    warmup, *copies = write_copies(data, directory, copy_count + 1)
    paths = [path for copy in copies for path in copy]
    random.Random(0).shuffle(paths)

    asr = load_asr(model, dtype, directory)
    asr.load()
    measure_rate("ours, first call", asr.transcribe_all, warmup)
    rate, texts = measure_rate("ours", asr.transcribe_all, paths)

    # We sort by duration, so only random subsets give an utterance other neighbours.
    shuffled = random.Random(1).sample(paths, len(paths) // 2)
    other, shuffled_texts = load_asr(model, dtype, directory), []
    while remaining := shuffled[len(shuffled_texts) :]:
        shuffled_texts += other.transcribe_all(remaining[: len(shuffled_texts) // 2 + 1])
    changed_count = sum(
        texts[path] != text for path, text in zip(shuffled, shuffled_texts, strict=True)
    )
    print(f"  {changed_count} of {len(shuffled)} transcripts changed when shuffled")

    pipeline, rates, results = load_pipeline(model, dtype), {}, {"ours": texts}
    pipeline(warmup[:8], 8)
    for size in BATCH_SIZES:
        rates[size], results[size] = measure_rate(
            f"pipeline, batch size {size}",
            lambda paths, size=size: pipeline(paths, size),
            copies[0] if size == 1 else paths,
        )
    best_size = max(rates, key=rates.get)
    for name in ("ours", best_size):
        count = sum(results[name][path] != results[1][path] for path in copies[0])
        print(f"  {name}: {count} of {len(copies[0])} differ from the pipeline at batch size 1")
    print(f"{model}, {dtype}: {rate / rates[best_size]:.2f}× batch size {best_size}")
    return rate >= 2 * rates[best_size] and not changed_count


def main(data, model, dtype, copy_count=5):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as directory:
        is_met = compare_throughput(Path(data), model, dtype, int(copy_count), Path(directory))
    sys.exit(not is_met)


if __name__ == "__main__":
    main(*sys.argv[1:])
