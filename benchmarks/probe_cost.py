"""The cost of an SST-2 probe: python benchmarks/probe_cost.py GLUE_DIRECTORY [EMPTY_CACHE].

Targets: a first run takes at most 1.2 times its synthesis and forward passes, and under 4 GB; a
repeat takes under 15 s; a second model synthesizes nothing. This file is also the timing plugin.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from measuring import python

from pytest_asrdiff.backends.hardware import get_process_cores

TIMINGS_PATH = Path("timings.json")
timings = {"synthesis": [], "encoding": []}


def time_calls(stage, method):
    def wrapper(*arguments):
        start = time.thread_time()
        result = method(*arguments)
        timings[stage].append(time.thread_time() - start)
        return result

    return wrapper


def pytest_configure():
    from pytest_asrdiff.backends.piper import PiperTTS
    from pytest_asrdiff.speechglue.upstreams import SpeechEncoder

    PiperTTS.speak = time_calls("synthesis", PiperTTS.speak)
    SpeechEncoder.compute_layers = time_calls("encoding", SpeechEncoder.compute_layers)


def pytest_unconfigure():
    TIMINGS_PATH.write_text(json.dumps(timings))


def run_probe(name, directory, *flags):
    plugin = ("-o", f"pythonpath={Path(__file__).parent.resolve()}", "-p", "probe_cost")
    run = python("-m", "pytest", *plugin, *flags, folder=Path(directory))
    synthesis, encoding = json.loads((directory / TIMINGS_PATH).read_text()).values()
    # The wall time of the models alone, if they used every core.
    model_seconds = sum(synthesis + encoding) / get_process_cores()
    print(
        f"{name}: {run.seconds:.1f} s, {run.megabytes:,.0f} MB; synthesizing {len(synthesis)} "
        f"utterances and encoding {len(encoding)} took {model_seconds:.1f} s"
    )
    return run, model_seconds, len(synthesis)


def main(glue, cache="cache"):
    flags = ["--speechglue=sst2", f"--speechglue-data={Path(glue).resolve()}", "-k", "speechglue"]
    flags.append(f"--asr-cache={cache}")
    with tempfile.TemporaryDirectory() as directory:
        first, model_seconds, _ = run_probe("First run", directory, "--asr=wav2vec", *flags)
        repeat, _, _ = run_probe("Repeat", directory, "--asr=wav2vec", *flags)
        second, _, synthesis_count = run_probe("Second model", directory, "--asr=whisper", *flags)
    is_too_slow = first.seconds > 1.2 * model_seconds or repeat.seconds > 15
    is_too_large = max(first.megabytes, second.megabytes) * 2**20 > 4e9
    sys.exit(is_too_slow or is_too_large or synthesis_count > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
