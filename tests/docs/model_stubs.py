"""A pytest plugin that puts quick stubs in place of the models that the manual names.

Their speech is a tone for each half of a byte, so it survives noise, a phone line and joining.
"""

import time
from dataclasses import replace

import numpy as np
import pytest

RATE, FRAME = 16_000, 160
TONES = 500 + 100 * np.arange(16)
MAX_HUNT_SECONDS = 1


def voice(text, level=0.3):
    data = np.frombuffer(text.encode(), np.uint8)
    tones = TONES[np.stack([data >> 4, data & 15], axis=1).ravel()]
    waves = np.sin(2 * np.pi * np.outer(tones, np.arange(FRAME)) / RATE)
    return level * waves.ravel().astype(np.float32)


def second_voice(text):
    return voice(text, level=0.2)


def transcribe_tones(samples):
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    power = np.abs(np.fft.rfft(frames)) ** 2
    tones = power[:, TONES * FRAME // RATE]
    sounding = tones.max(axis=1) > 0.2 * power.sum(axis=1) + 1e-3
    # A pause is a space, which is 0x20.
    halves = np.where(sounding, tones.argmax(axis=1), np.resize([2, 0], len(frames)))
    data = bytes(int(16 * high + low) for high, low in zip(halves[::2], halves[1::2], strict=False))
    return " ".join(data.decode(errors="ignore").split())


def transcribe_with_errors(samples):
    """Gives the checks something to find."""
    return transcribe_tones(samples).replace("television", "tela vision").replace("fog", "folg")


def transcribe_slowly(samples):
    time.sleep(0.05)
    return transcribe_tones(samples)


def select_stub(spec):
    if spec.kind == "piper":
        return "second_voice" if "john" in spec.target else "voice"
    if spec.label == "hf:./v1":  # The baseline in a comparison of speeds.
        return "transcribe_slowly"
    if spec.body == "wav2vec":
        return "transcribe_with_errors"
    if spec.kind in ("hf", "faster-whisper", "whisper", "whisper-tiny", "whisper-small"):
        return "transcribe_tones"
    return None


def install_stubs(patch):
    from pytest_asrdiff import failure_search as hunting
    from pytest_asrdiff.config.settings import Settings
    from pytest_asrdiff.speechglue import upstreams as encoders
    from pytest_asrdiff.speechglue.upstreams import Filterbank

    class Encoder(Filterbank):
        def __init__(self, spec, settings, *, untrained):
            pass

        def has_asr_head(self):
            return True

    # Specs are replaced, and not classes, since a spec reaches other processes.
    def parse_spec(*arguments, real=Settings.parse_spec, **options):
        parsed = real(*arguments, **options)
        # A server in the manual is nobody's, and must never be called.
        assert parsed.kind not in ("openai", "gtts"), f"{parsed}: mark the block `no-run`"
        name = select_stub(parsed)
        return replace(parsed, kind="py", target=f"model_stubs:{name}") if name else parsed

    def create_budget(seconds, *rest, real=hunting.Budget):
        return real(min(seconds, MAX_HUNT_SECONDS), *rest)

    patch.setattr(Settings, "parse_spec", parse_spec)
    patch.setattr(hunting, "Budget", create_budget)
    patch.setattr(encoders, "SpeechEncoder", Encoder)
    patch.setattr(encoders.Encoders, "can_read", lambda self, asr: True)


def pytest_load_initial_conftests(early_config):
    patch = pytest.MonkeyPatch()
    early_config.add_cleanup(patch.undo)
    install_stubs(patch)
