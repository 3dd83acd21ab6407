"""Noise sources (synthetic, recorded and babble), and mixing at an exact SNR."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from pytest_asrdiff.audio.effects import (
    compute_peak,
    compute_rms,
    db_to_amplitude,
    get_full_scale,
    hard_clip,
    scale_samples,
)
from pytest_asrdiff.audio.files import AUDIO_SUFFIXES, FileAudio
from pytest_asrdiff.audio.perturbation import validate_choice, validate_integer, validate_number
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.types import SAMPLE_RATE, Audio, Samples, Utterance, resample

type NoiseSource = Callable[[int, Generator], Samples]
"""Returns the given number of noise samples, at any non-zero level."""

_PINK_TAPS = 4096
# Without a cutoff, much of the power of 1/f noise would be inaudible.
_PINK_CUTOFF_HZ = 20
# More make-up gain than this would turn the noise into a square wave.
_MAX_MAKE_UP_GAIN = 2.0

type _File = str | os.PathLike[str] | Audio | Utterance
type Files = _File | Iterable[_File]

# Each talker's speed and pitch, so that one voice is enough for babble.
_TALKER_SPEEDS = (0.86, 0.92, 0.98, 1.04, 1.1, 1.16)
_PARTS_PER_TALKER = 4


def _generate_white_noise(length: int, rng: Generator) -> Samples:
    return rng.standard_normal(length, dtype=np.float32)


def _generate_pink_noise(length: int, rng: Generator) -> Samples:
    frequencies = np.fft.rfftfreq(_PINK_TAPS, 1 / SAMPLE_RATE)
    response = (frequencies >= _PINK_CUTOFF_HZ) / np.sqrt(np.maximum(frequencies, _PINK_CUTOFF_HZ))
    taps = np.fft.fftshift(np.fft.irfft(response)).astype(np.float32)
    white = _generate_white_noise(length + _PINK_TAPS - 1, rng)
    # Overlap-save convolution. Importing scipy.signal would be a quarter of a cached run's time.
    padded = np.pad(white, (1, -length % _PINK_TAPS))
    blocks = np.lib.stride_tricks.sliding_window_view(padded, 2 * _PINK_TAPS)[::_PINK_TAPS]
    filtered = np.fft.irfft(np.fft.rfft(blocks) * np.fft.rfft(taps, 2 * _PINK_TAPS))
    return np.asarray(filtered[:, _PINK_TAPS:].ravel()[:length], np.float32)


NOISE_COLORS = {"white": _generate_white_noise, "pink": _generate_pink_noise}


def add_noise(samples: Samples, rng: Generator, *, snr: float, source: NoiseSource) -> Samples:
    target_rms = compute_rms(samples) / db_to_amplitude(snr)
    if target_rms == 0:
        return samples
    noise = source(len(samples), rng)
    noise = scale_samples(noise, target_rms / compute_rms(noise))
    ceiling = get_full_scale(samples)
    if compute_peak(mix := samples + noise) <= ceiling:
        return mix

    # Clipping removes noise power, so solve for the make-up gain that restores the SNR.
    def mix_and_clip(make_up_gain: float) -> Samples:
        return hard_clip(samples + scale_samples(noise, make_up_gain), ceiling)

    def compute_rms_error(make_up_gain: float) -> float:
        return compute_rms(mix_and_clip(make_up_gain) - samples) - target_rms

    if compute_rms_error(_MAX_MAKE_UP_GAIN) < 0:
        return mix
    if compute_rms_error(1) >= 0:
        return mix_and_clip(1)
    from scipy.optimize import brentq

    return mix_and_clip(brentq(compute_rms_error, 1, _MAX_MAKE_UP_GAIN, xtol=1e-4))


def generate_background(
    kind: str, seconds: float, *, level_db: float = -30, seed: int = 0
) -> Samples:
    """Generate non-speech audio. `level_db` is its RMS level in dBFS."""
    validate_choice("background", "kind", kind, ["silence", *NOISE_COLORS])
    seconds = validate_number(
        "background", "seconds", seconds, 0.001, 86_400, "a length in seconds"
    )
    level_db = validate_number(
        "background", "level_db", level_db, -120, 0, "dB relative to full scale"
    )
    rng = np.random.default_rng(validate_integer("background", "seed", seed))
    length = round(seconds * SAMPLE_RATE)
    if kind == "silence":
        return np.zeros(length, np.float32)
    noise = NOISE_COLORS[kind](length, rng)
    return hard_clip(scale_samples(noise, db_to_amplitude(level_db) / compute_rms(noise)))


def resolve_noise_files(files: Files) -> tuple[Audio, ...]:
    """Return the distinct recordings, ordered by content so that paths don't affect the noise."""
    items = files if isinstance(files, Iterable) and not isinstance(files, str | bytes) else [files]
    audio_by_digest = {audio.digest: audio for item in items for audio in _resolve_file(item)}
    if not audio_by_digest:
        raise SettingError("noise(files=[]): the list is empty. Pass a file or a directory.")
    return tuple(audio_by_digest[digest] for digest in sorted(audio_by_digest))


def hash_recordings(recordings: Sequence[Audio]) -> str:
    return hashlib.sha256(" ".join(audio.digest for audio in recordings).encode()).hexdigest()


def sample_excerpt(length: int, rng: Generator, *, recordings: Sequence[Audio]) -> Samples:
    recording = recordings[int(rng.integers(len(recordings)))]
    return _loop_randomly(_load_at_unit_rms(recording), length, rng)


def generate_babble(
    length: int, rng: Generator, *, load_recordings: Callable[[], Sequence[Audio]]
) -> Samples:
    recordings = load_recordings()
    order = np.resize(rng.permutation(len(recordings)), (_PARTS_PER_TALKER, len(_TALKER_SPEEDS)))
    mix = np.zeros(length, np.float32)
    for factor, indices in zip(_TALKER_SPEEDS, order.T.tolist(), strict=True):
        parts: list[Samples] = []
        while len(parts) < len(indices) and sum(map(len, parts)) < length:
            parts.append(_load_at_unit_rms(recordings[indices[len(parts)]]))
        # Only the part that is used is resampled, however long the recordings are.
        segment = _loop_randomly(np.concatenate(parts), round(length * factor) + 16, rng)
        mix += resample(segment, round(SAMPLE_RATE * factor))[:length]
    return mix


def _resolve_file(item: object) -> list[Audio]:
    audio = item.audio if isinstance(item, Utterance) else item
    if isinstance(audio, Audio):
        return [audio]
    if not isinstance(item, str | os.PathLike) or item == "":
        raise SettingError(
            f"noise(files={item!r:.80}): expected audio. Pass a file, a directory or a list."
        )
    path = Path(item).expanduser()
    call = f"noise(files={escape_controls(str(path))})"
    if not path.exists():
        raise SettingError(f"{call}: no such file or directory. Check the path.")
    if not path.is_dir():
        return [FileAudio(path)]
    recordings: list[Audio] = [
        FileAudio(file)
        for file in path.rglob("*")
        if file.name.lower().endswith(AUDIO_SUFFIXES)
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not file.is_dir()
    ]
    if not recordings:
        raise SettingError(f"{call}: the directory has no audio files. Check the path.")
    return recordings


@lru_cache(maxsize=8)
def _load_at_unit_rms(audio: Audio) -> Samples:
    samples = audio.samples()
    if not samples.any():
        raise DataError(
            f"{escape_controls(str(audio.path or 'A noise recording'))} is silent, so no level of "
            "it gives the SNR. Remove it from `files`."
        )
    return scale_samples(samples, 1 / compute_rms(samples))


def _loop_randomly(samples: Samples, length: int, rng: Generator) -> Samples:
    """Return `length` samples from a random offset, wrapping around. They are never all zero."""

    def loop_from(start: int) -> Samples:
        head = samples[start : start + length]
        remaining = length - len(head)
        return np.concatenate([head, np.resize(samples[:remaining], remaining)])

    segment = loop_from(int(rng.integers(len(samples))))
    return segment if segment.any() else loop_from(int(np.abs(samples).argmax()))
