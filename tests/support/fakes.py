"""Fake TTS backends that encode text as samples, and ASRs that decode it with injected faults."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

# The amplitude per unit of a byte's value, which 16-bit PCM represents exactly.
STEP = 64 / 32768
# Settings whose backends have an identity, so that their outputs are cached.
VERSIONED_SETTINGS = """
[tool.asrdiff.asr.x]
spec = "py:fakes:logged"
version = 1
[tool.asrdiff.tts.v]
spec = "py:fakes:voice"
version = 1
"""


def _encode(voice_id, text):
    return np.frombuffer(bytes([voice_id]) + text.encode(), np.uint8).astype(np.float32) * STEP


def decode_samples(samples):
    """Return the voice id and the text."""
    payload = np.rint(samples / STEP).astype(np.uint8).tobytes()
    return payload[0], payload[1:].decode()


def voice(text):
    return _encode(1, text)


def second_voice(text):
    return _encode(2, text)


def perfect(samples):
    return decode_samples(samples)[1]


def make_replacing_asr(old, new, only_voice=None):
    """Return an ASR that replaces `old` with `new`, for the voice id `only_voice` or for all."""

    def transcribe(samples):
        voice_id, text = decode_samples(samples)
        return text.replace(old, new) if only_voice in (None, voice_id) else text

    return transcribe


kitten = make_replacing_asr("kitchen", "kitten")


def empty(samples):
    return ""


def delete_last_word(samples):
    return perfect(samples).rpartition(" ")[0]


def delete_first_word(samples):
    return perfect(samples).partition(" ")[2]


def append_phrase(samples):
    return perfect(samples) + " Thanks for watching."


def constant(samples):
    return "Thank you."


def substitute_words(samples):
    words = perfect(samples).split()
    return " ".join("blah" if index % 3 == 1 else word for index, word in enumerate(words))


def raise_error(samples):
    raise RuntimeError("out of memory")


def raise_system_exit(samples):
    sys.exit(0)


def skip_test(samples):
    import pytest

    pytest.skip("no GPU")


def return_none(samples):
    return None


def append_timestamp(samples):
    return f"{perfect(samples)} {time.perf_counter_ns()}"


def logged(samples):
    """Append the hypothesis to $CALLS_LOG (default: calls.log), and sleep for 20 ms."""
    text = perfect(samples)
    with open(os.environ.get("CALLS_LOG", "calls.log"), "a") as log_file:
        log_file.write(text + "\n")
    time.sleep(0.02)
    return text


def block_forever(samples):
    while True:
        with contextlib.suppress(Exception):
            time.sleep(60)


def exit_process(samples):
    os._exit(0)


def kill_process(samples):
    if "crash" in perfect(samples):
        os.kill(os.getpid(), signal.SIGKILL)
    return logged(samples)


class LoadCountingASR:
    """An ASR that appends its process id to $COUNTED_IN/loads.log when it is loaded.

    If $COUNTED_IN/kill-one exists, the first worker to reach its fourth call deletes that file
    and kills itself.
    """

    def __init__(self):
        self.directory = Path(os.environ["COUNTED_IN"])
        self.call_count = 0
        with open(self.directory / "loads.log", "a") as log_file:
            log_file.write(f"{os.getpid()}\n")

    def transcribe(self, samples):
        self.call_count += 1
        if self.call_count == 4:
            with contextlib.suppress(FileNotFoundError):
                (self.directory / "kill-one").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)
        return kitten(samples)
