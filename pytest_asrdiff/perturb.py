"""Seeded audio perturbations. Each takes its severity first, and `a | b` chains them.

An argument that is out of range raises `SettingError` when the perturbation is created.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from typing import TYPE_CHECKING

import numpy as np

from pytest_asrdiff.audio import effects
from pytest_asrdiff.audio.noise import (
    NOISE_COLORS,
    Files,
    NoiseSource,
    add_noise,
    generate_babble,
    hash_recordings,
    resolve_noise_files,
    sample_excerpt,
)
from pytest_asrdiff.audio.perturbation import (
    Perturbation,
    Step,
    create_custom_step,
    validate_choice,
    validate_integer,
    validate_number,
)
from pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH, read_sentences
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.formatting import format_count
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.stats.sampling import sample_indices
from pytest_asrdiff.types import SAMPLE_RATE, Audio, Samples

if TYPE_CHECKING:
    from pytest_asrdiff.runtime.tts import TTS

_BABBLE_SENTENCE_COUNT = 12
_AUDIO_LIBRARIES = ("av", "soxr")


def noise(
    snr: float, kind: str | None = None, *, files: Files | None = None, seed: int = 0
) -> Perturbation:
    """Add noise at a given signal-to-noise ratio.

    Args:
        snr: The ratio in dB over the whole utterance, from -40 to 100.
        kind: "white" (the default), "pink" or "babble". Babble is six overlapping talkers, from
            `files` or else from the run's first voice.
        files: Recorded noise: a file, a directory, or a list of files or utterances.
        seed: Determines the noise, together with the content of the audio.
    """
    snr = validate_number("noise", "snr", snr, -40, 100, "a signal-to-noise ratio in dB")
    seed = validate_integer("noise", "seed", seed)
    if kind is not None:
        validate_choice("noise", "kind", kind, [*NOISE_COLORS, "babble"])
    source: NoiseSource
    get_inputs: Callable[[], str] = str
    files_label = None
    if files is not None:
        if kind in NOISE_COLORS:
            raise SettingError(
                f"noise(kind={kind!r}, files=...): {kind} noise uses no files. Pass only one of "
                "them."
            )
        recordings = resolve_noise_files(files)
        digest = hash_recordings(recordings)
        get_inputs = partial(str, digest)
        files_label = f"{format_count(len(recordings), 'clip')} {digest[:8]}"
        source = partial(sample_excerpt, recordings=recordings)
        if kind == "babble":
            source = partial(generate_babble, load_recordings=partial(tuple, recordings))
    elif kind == "babble":
        source = partial(generate_babble, load_recordings=_synthesize_babble)
        get_inputs = _hash_babble
    else:
        source = NOISE_COLORS[kind or "white"]
    kind = None if kind == "white" else kind
    label = _format_call("noise", snr=snr, kind=kind, files=files_label, seed=seed or None)
    effect = partial(add_noise, snr=snr, source=source)
    libraries = ("scipy", *_AUDIO_LIBRARIES)
    return Perturbation((Step(label, effect, seed, libraries, get_inputs=get_inputs),))


def gain(db: float) -> Perturbation:
    """Change the level, and clip at full scale.

    Args:
        db: The gain in dB, from -100 to 100.
    """
    db = validate_number("gain", "db", db, -100, 100, "a change of level in dB")
    return Perturbation((Step(f"gain({db=})", partial(effects.apply_gain, db=db)),))


def clipping(share: float) -> Perturbation:
    """Clip the samples of largest magnitude, whatever the level of the audio.

    Args:
        share: The fraction of the non-zero samples to clip, from 0 to 0.99.
    """
    share = validate_number("clipping", "share", share, 0, 0.99, "the fraction of samples to clip")
    return Perturbation((Step(f"clipping({share=})", partial(effects.clip_peaks, fraction=share)),))


def speed(factor: float, *, keep_pitch: bool = True) -> Perturbation:
    """Change the speed.

    Args:
        factor: A multiple of the original speed, from 0.25 to 4.
        keep_pitch: If false, resample, so that the pitch changes by `factor` too.
    """
    factor = validate_number("speed", "factor", factor, 0.25, 4, "a multiple of the original speed")
    if not isinstance(keep_pitch, bool):
        raise SettingError(f"speed(keep_pitch={keep_pitch!r:.80}): expected True or False.")
    label = _format_call("speed", factor=factor, keep_pitch=None if keep_pitch else False)
    effect = partial(effects.change_speed, factor=factor, keep_pitch=keep_pitch)
    get_length = partial(effects.scale_length, factor=factor)
    return Perturbation((Step(label, effect, libraries=_AUDIO_LIBRARIES, get_length=get_length),))


def reverb(rt60: float, *, seed: int = 0) -> Perturbation:
    """Convolve with a synthetic room impulse response, preserving length and level.

    Args:
        rt60: The seconds in which the reverberation decays by 60 dB, from 0 to 10.
        seed: Determines the impulse response, together with the content of the audio.
    """
    rt60 = validate_number("reverb", "rt60", rt60, 0, 10, "a reverberation time in seconds")
    seed = validate_integer("reverb", "seed", seed)
    label = _format_call("reverb", rt60=rt60, seed=seed or None)
    return Perturbation((Step(label, partial(effects.apply_reverb, rt60=rt60), seed, ("scipy",)),))


def silence(before: float = 0, after: float = 0) -> Perturbation:
    """Pad with digital silence.

    Args:
        before: The seconds to prepend, from 0 to 3600.
        after: The seconds to append, from 0 to 3600.
    """
    before = validate_number("silence", "before", before, 0, 3600, "a length in seconds")
    after = validate_number("silence", "after", after, 0, 3600, "a length in seconds")
    label = _format_call("silence", before=before or (None if after else 0), after=after or None)
    padding = round(before * SAMPLE_RATE), round(after * SAMPLE_RATE)
    effect = partial(np.pad, pad_width=padding)
    return Perturbation((Step(label, effect, get_length=partial(add, sum(padding))),))


def telephone(*, landline: bool = False) -> Perturbation:
    """Simulate a telephone channel: 8 kHz, G.711 μ-law.

    Args:
        landline: If true, also apply a band-pass filter of 300 to 3400 Hz.
    """
    label = "telephone(landline=True)" if landline else "telephone()"
    effect = partial(effects.apply_telephone_channel, landline=landline)
    return Perturbation((Step(label, effect, libraries=("scipy", *_AUDIO_LIBRARIES)),))


def codec(*args: str | int, name: str | None = None, bitrate: int | None = None) -> Perturbation:
    """Encode with a lossy codec, and decode again.

    Args:
        *args: `name` and `bitrate` in either order: `codec("mp3", 32)` or `codec(32, "mp3")`.
        name: "opus" (the default), "mp3" or "aac".
        bitrate: In kbit/s. The codec must support it.
    """
    names = [value for value in args if isinstance(value, str)] + [name] * (name is not None)
    rates = [value for value in (*args, bitrate) if not isinstance(value, str | None)]
    if len(names) > 1 or len(rates) != 1:
        raise SettingError(
            "codec() takes one name and one bitrate in kbit/s. Write it as codec('mp3', 32)."
        )
    name = validate_choice("codec", "name", names[0] if names else "opus", effects.CODECS)
    supported = effects.CODECS[name].bitrates
    rate = validate_number(
        "codec", "bitrate", rates[0], supported[0], supported[-1], f"kbit/s for {name}"
    )
    if rate not in supported:
        nearest = min(supported, key=lambda candidate: abs(candidate - rate))
        raise SettingError(f"codec(bitrate={rate}): {name} has no such bitrate. Try {nearest}.")
    label = _format_call("codec", name=name, bitrate=rate)
    effect = partial(effects.apply_codec, name=name, bitrate=int(rate))
    return Perturbation((Step(label, effect, libraries=_AUDIO_LIBRARIES),))


def packet_loss(
    rate: float, *, packet_ms: float = 20, burst: int = 1, seed: int = 0
) -> Perturbation:
    """Replace random packets with silence, without concealment.

    Args:
        rate: The fraction of packets to lose, from 0 to 1.
        packet_ms: The duration of a packet in milliseconds, from 1 to 1000.
        burst: The number of consecutive packets in each loss, from 1 to 1000.
        seed: Determines the lost packets, together with the content of the audio.
    """
    rate = validate_number("packet_loss", "rate", rate, 0, 1, "the fraction of packets to lose")
    packet_ms = validate_number("packet_loss", "packet_ms", packet_ms, 1, 1000, "milliseconds")
    burst = validate_integer("packet_loss", "burst", burst, 1, 1000)
    seed = validate_integer("packet_loss", "seed", seed)
    label = _format_call(
        "packet_loss",
        rate=rate,
        packet_ms=None if packet_ms == 20 else packet_ms,
        burst=None if burst == 1 else burst,
        seed=seed or None,
    )
    burst_length = burst * round(packet_ms * SAMPLE_RATE / 1000)
    effect = partial(effects.drop_packets, rate=rate, packet_length=burst_length)
    return Perturbation((Step(label, effect, seed),))


def custom(
    function: Callable[[Samples], object],
    *,
    name: str | None = None,
    version: str | int | None = None,
) -> Perturbation:
    """Use a function as a perturbation.

    Args:
        function: Takes and returns 16 kHz mono float32 samples.
        name: The name in reports. By default, that of `function`.
        version: Transcripts are cached across runs only if this is set. Change it whenever the
            output of `function` changes.
    """
    return Perturbation((create_custom_step(function, name, version),))


def _format_call(function_name: str, **arguments: object) -> str:
    """Format a label, omitting the arguments that are None."""
    pairs = (f"{name}={value!r}" for name, value in arguments.items() if value is not None)
    return f"{function_name}({', '.join(pairs)})"


def _get_babble_script() -> tuple[TTS, list[str]]:
    """Return the run's first TTS and its texts. Under pytest they are known only in a test."""
    session = get_session()
    sentences = (
        read_sentences(BUILT_IN_CORPUS_PATH) if session.settings.is_english else session.corpus
    )
    indices = sample_indices(sentences, _BABBLE_SENTENCE_COUNT, 0)
    return next(iter(session.voices.values())), [sentences[index] for index in indices]


def _synthesize_babble() -> Sequence[Audio]:
    tts, texts = _get_babble_script()
    return resolve_noise_files(tts.speak_all(texts))


def _hash_babble() -> str:
    tts, texts = _get_babble_script()
    if identity := tts.description.identity:
        return hashlib.sha256(ascii([sorted(identity.items()), texts]).encode()).hexdigest()
    # A TTS without a version is identified only by its output.
    return hash_recordings(_synthesize_babble())
