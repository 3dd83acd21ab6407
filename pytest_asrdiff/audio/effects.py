"""Signal processing on 16 kHz mono samples: level, reverberation, codecs and speed.

No function modifies its input.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.random import Generator

from pytest_asrdiff.audio.decoding import decode_audio
from pytest_asrdiff.types import SAMPLE_RATE, Samples, resample

if TYPE_CHECKING:
    from av import AudioFrame
    from av.filter import Graph

# Reverberant energy is proportional to RT60. At this value it equals the direct sound's.
_BALANCED_RT60 = 0.5

_TELEPHONE_SAMPLE_RATE = 8_000
_LANDLINE_BAND_HZ = (300, 3400)


class Codec(NamedTuple):
    encoder: str
    container: str
    bitrates: Sequence[int]
    """In kbit/s. The encoder would silently replace any other value by one of these."""
    delay: int = 0
    """The number of priming samples that the container doesn't remove."""


CODECS = {
    "opus": Codec("libopus", "ogg", range(6, 257)),
    # Bare frames: with a header, the decoder removes only a part of LAME's delay.
    "mp3": Codec("libmp3lame", "mp3", (*range(8, 64, 8), *range(64, 161, 16)), delay=1105),
    "aac": Codec("aac", "mp4", range(12, 65)),
}


def db_to_amplitude(db: float) -> float:
    return float(10 ** (db / 20))


def compute_rms(samples: Samples) -> float:
    # Summed in float64: float32 drifts over an hour, and underflows on a very quiet signal.
    return float(np.sqrt(np.einsum("i,i", samples, samples, dtype=np.float64) / len(samples)))


def compute_peak(samples: Samples) -> float:
    return float(max(samples.max(), -samples.min()))


def scale_samples(samples: Samples, factor: float) -> Samples:
    return samples * np.float32(factor)


def hard_clip(samples: Samples, ceiling: float = 1) -> Samples:
    return np.clip(samples, np.float32(-ceiling), np.float32(ceiling))


def limit_peak(samples: Samples, ceiling: float = 1) -> Samples:
    """Attenuate the whole signal until its peak is within `ceiling`, without distortion."""
    peak_level = compute_peak(samples)
    return (
        samples
        if peak_level <= ceiling
        else hard_clip(scale_samples(samples, ceiling / peak_level), ceiling)
    )


def get_full_scale(source: Samples) -> float:
    """A decoded MP3 may exceed 1, which a perturbation must not correct."""
    return max(1.0, compute_peak(source))


def apply_gain(samples: Samples, *, db: float) -> Samples:
    return hard_clip(scale_samples(samples, db_to_amplitude(db)), get_full_scale(samples))


def clip_peaks(samples: Samples, *, fraction: float) -> Samples:
    # Including digital silence could put the threshold at zero.
    magnitudes = np.abs(samples[samples != 0])
    return (
        hard_clip(samples, float(np.quantile(magnitudes, 1 - fraction)))
        if magnitudes.size
        else samples
    )


def apply_reverb(samples: Samples, rng: Generator, *, rt60: float) -> Samples:
    """Apply Polack's room model: the direct sound, then noise that decays exponentially."""
    tap_count = round(rt60 * SAMPLE_RATE)
    if tap_count == 0 or not samples.any():
        return samples
    from scipy.signal import oaconvolve

    tail = rng.standard_normal(tap_count) * np.logspace(0, -3, tap_count)
    tail *= np.sqrt(rt60 / _BALANCED_RT60) / np.linalg.norm(tail)
    response = np.concatenate([[1], tail]).astype(np.float32)
    convolved = np.asarray(oaconvolve(samples, response)[: len(samples)], np.float32)
    return limit_peak(
        scale_samples(convolved, compute_rms(samples) / compute_rms(convolved)),
        get_full_scale(samples),
    )


def _iter_frames(samples: Samples, rate: int = SAMPLE_RATE) -> Iterator[AudioFrame]:
    from av import AudioFrame

    for start in range(0, len(samples), rate):
        block = np.ascontiguousarray(samples[None, start : start + rate])
        frame = AudioFrame.from_ndarray(block, format="flt", layout="mono")
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start
        yield frame


def _pad_tail(samples: Samples) -> Samples:
    """Append silence, so that the end of the signal isn't lost in a partly filled block."""
    return np.pad(samples, (0, SAMPLE_RATE // 2))


def _fit_length(samples: Samples, length: int) -> Samples:
    return np.pad(samples[:length], (0, max(0, length - len(samples))))


def apply_telephone_channel(samples: Samples, *, landline: bool) -> Samples:
    narrowband = resample(_pad_tail(samples), SAMPLE_RATE, _TELEPHONE_SAMPLE_RATE)
    if landline:
        from scipy.signal import firwin, oaconvolve

        band_pass = firwin(
            257, _LANDLINE_BAND_HZ, pass_zero=False, fs=_TELEPHONE_SAMPLE_RATE
        ).astype(np.float32)
        narrowband = oaconvolve(narrowband, band_pass, "same")
    decoded = decode_audio(
        _encode_samples(hard_clip(narrowband), "pcm_mulaw", "wav", rate=_TELEPHONE_SAMPLE_RATE)
    )
    return hard_clip(_fit_length(decoded, len(samples)))


def apply_codec(samples: Samples, *, name: str, bitrate: int) -> Samples:
    encoder, container, _, delay = CODECS[name]
    decoded = decode_audio(_encode_samples(_pad_tail(samples), encoder, container, bitrate=bitrate))
    return limit_peak(_fit_length(decoded[delay:], len(samples)), get_full_scale(samples))


def _encode_samples(
    samples: Samples, encoder: str, container: str, *, rate: int = SAMPLE_RATE, bitrate: int = 0
) -> bytes:
    import av

    buffer = io.BytesIO()
    options = {"write_xing": "0"} if container == "mp3" else {}
    with av.open(buffer, "w", container, container_options=options) as file:
        stream: Any = file.add_stream(encoder, rate, {"b": f"{bitrate}k"}, layout="mono")
        for frame in _iter_frames(samples, rate):
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue()


def drop_packets(samples: Samples, rng: Generator, *, rate: float, packet_length: int) -> Samples:
    """Zero a fraction `rate` of the packets, each of `packet_length` samples."""
    packet_count = -(-len(samples) // packet_length)
    # Stochastic rounding keeps the mean rate exact over many short utterances.
    is_lost = rng.permutation(packet_count) < int(rate * packet_count + rng.random())
    return np.where(np.repeat(is_lost, packet_length)[: len(samples)], np.float32(0), samples)


def scale_length(length: int, *, factor: float) -> int:
    return max(1, round(length / factor))


def change_speed(samples: Samples, *, factor: float, keep_pitch: bool) -> Samples:
    if factor == 1:
        return samples
    padded = _pad_tail(samples)
    output = (
        _change_tempo(padded, factor)
        if keep_pitch
        else resample(padded, round(SAMPLE_RATE * factor))
    )
    output = _fit_length(output, scale_length(len(samples), factor=factor))
    return limit_peak(output, get_full_scale(samples))


def _change_tempo(samples: Samples, factor: float) -> Samples:
    from av.filter import Graph

    # One atempo filter goes no lower than 0.5, and above 2 it skips samples.
    tempos = [factor] if 0.5 <= factor <= 2 else [factor**0.5] * 2
    graph = Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=SAMPLE_RATE, format="flt", layout="mono"),
        *(graph.add("atempo", str(tempo)) for tempo in tempos),
        graph.add("abuffersink"),
    ).configure()
    blocks: list[Samples] = []
    for frame in _iter_frames(samples):
        graph.push(frame)
        blocks.extend(_drain_graph(graph))
    graph.push(None)
    return np.concatenate([*blocks, *_drain_graph(graph)])


def _drain_graph(graph: Graph) -> Iterator[Samples]:
    with suppress(BlockingIOError, EOFError):
        while True:
            yield np.asarray(graph.pull().to_ndarray()[0], np.float32)
