"""Strategies for perturbations. Each shrinks to the mildest, and speech survives the defaults."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_

import numpy as np
from hypothesis import strategies as st

from pytest_asrdiff import perturb
from pytest_asrdiff.audio.effects import CODECS
from pytest_asrdiff.audio.noise import Files, resolve_noise_files
from pytest_asrdiff.audio.perturbation import (
    Perturbation,
    validate_choice,
    validate_integer,
    validate_number,
)
from pytest_asrdiff.errors import SettingError

PerturbationStrategy = st.SearchStrategy[Perturbation]

# Few levels and seeds keep labels short, shrinking quick and the cache useful.
_LEVEL_COUNT = 21
_SEEDS = st.integers(0, 9)


def noises(
    min_snr: float = 15,
    max_snr: float = 40,
    *,
    kinds: str | Sequence[str] | None = None,
    files: Files | None = None,
) -> PerturbationStrategy:
    """Additive noise, which shrinks to the highest signal-to-noise ratio.

    Args:
        min_snr: The lowest ratio, in dB.
        max_snr: The highest ratio, in dB.
        kinds: Any of "white", "pink" and "babble". The default is the noise in `files`, or else
            white and pink.
        files: Recordings of noise, as for `perturb.noise`.
    """
    noise_files = None if files is None else resolve_noise_files(files)
    noise_kinds: Sequence[str | None] = [None] if noise_files else ["white", "pink"]
    if kinds is not None:
        noise_kinds = _parse_names("noises", "kinds", kinds)
    make_noise = partial(perturb.noise, files=noise_files)
    for kind in noise_kinds:
        make_noise(min_snr, kind)  # Reject an invalid kind now, rather than when it is drawn.
    snrs = _sample_levels(perturb.noise, min_snr, max_snr, mildest=max_snr)
    return st.builds(make_noise, snrs, st.sampled_from(noise_kinds), seed=_SEEDS)


def gains(min_db: float = -20, max_db: float = 6) -> PerturbationStrategy:
    """Changes of level, which shrink to 0 dB.

    Args:
        min_db: The lowest gain, in dB.
        max_db: The highest gain, in dB.
    """
    return _sample_levels(perturb.gain, min_db, max_db).map(perturb.gain)


def clippings(min_share: float = 0.005, max_share: float = 0.105) -> PerturbationStrategy:
    """Clipping of the loudest samples, which shrinks to `min_share`.

    Args:
        min_share: The smallest fraction of samples to clip.
        max_share: The largest fraction of samples to clip.
    """
    return _sample_levels(perturb.clipping, min_share, max_share).map(perturb.clipping)


def speeds(
    min_factor: float = 0.85, max_factor: float = 1.15, *, keep_pitch: bool = True
) -> PerturbationStrategy:
    """Changes of speed, which shrink to a factor of 1.

    Args:
        min_factor: The slowest speed, as a multiple of the original.
        max_factor: The fastest speed.
        keep_pitch: If False, the pitch changes with the speed.
    """
    make_speed = partial(perturb.speed, keep_pitch=keep_pitch)
    return _sample_levels(make_speed, min_factor, max_factor, mildest=1).map(make_speed)


def reverbs(min_rt60: float = 0.1, max_rt60: float = 0.4) -> PerturbationStrategy:
    """Reverberation, which shrinks to `min_rt60`.

    Args:
        min_rt60: The shortest reverberation time, in seconds.
        max_rt60: The longest reverberation time, in seconds.
    """
    rt60s = _sample_levels(perturb.reverb, min_rt60, max_rt60)
    return st.builds(perturb.reverb, rt60s, seed=_SEEDS)


def silences(max_before: float = 2, max_after: float = 2) -> PerturbationStrategy:
    """Padding with silence, which shrinks to none.

    Args:
        max_before: The longest leading silence, in seconds.
        max_after: The longest trailing silence, in seconds.
    """
    before = _sample_levels(perturb.silence, 0, max_before)
    return st.builds(perturb.silence, before, _sample_levels(perturb.silence, 0, max_after))


def telephones() -> PerturbationStrategy:
    """The telephone channel, which has no parameters."""
    return st.just(perturb.telephone())


def codecs(
    min_bitrate: int = 16, max_bitrate: int = 64, *, names: str | Sequence[str] = tuple(CODECS)
) -> PerturbationStrategy:
    """Lossy encoding and decoding, which shrinks to the highest bitrate.

    Args:
        min_bitrate: The lowest bitrate, in kbit/s.
        max_bitrate: The highest bitrate, in kbit/s.
        names: Any of "opus", "mp3" and "aac".
    """
    low = validate_number("codecs", "min_bitrate", min_bitrate, 0, 1000, "kbit/s")
    high = validate_number("codecs", "max_bitrate", max_bitrate, low, 1000, "kbit/s")
    names = [
        validate_choice("codecs", "name", name, CODECS)
        for name in _parse_names("codecs", "names", names)
    ]
    strategies = [
        st.sampled_from(bitrates).map(partial(perturb.codec, name))
        for name in dict.fromkeys(names)
        if (bitrates := [rate for rate in reversed(CODECS[name].bitrates) if low <= rate <= high])
    ]
    if not strategies:
        raise SettingError(
            f"codecs({low}, {high}): {', '.join(names)} offers no such bitrate. Widen the range."
        )
    return st.one_of(strategies)


def packet_losses(min_rate: float = 0.01, max_rate: float = 0.05) -> PerturbationStrategy:
    """Packet loss, which shrinks to `min_rate`.

    Args:
        min_rate: The smallest fraction of packets to lose.
        max_rate: The largest fraction of packets to lose.
    """
    rates = _sample_levels(perturb.packet_loss, min_rate, max_rate)
    return st.builds(perturb.packet_loss, rates, seed=_SEEDS)


def perturbations(
    *among: PerturbationStrategy | Perturbation, max_steps: int = 2
) -> PerturbationStrategy:
    """Chains of different perturbations, which shrink to one step.

    Args:
        *among: The strategies or perturbations to chain. The default is every audio strategy.
        max_steps: The maximum length of a chain.
    """
    max_steps = validate_integer("perturbations", "max_steps", max_steps, 1)
    for option in among:
        if not isinstance(option, st.SearchStrategy | Perturbation):
            raise SettingError(
                f"perturbations({option!r:.80}): expected a strategy or a perturbation. "
                "Write it as perturbations(noises(), telephones())."
            )
    defaults = gains, silences, codecs, clippings, speeds, noises, reverbs, packet_losses
    options = [st.just(option) if isinstance(option, Perturbation) else option for option in among]
    options = options or [make_strategy() for make_strategy in (*defaults, telephones)]
    indices = st.lists(
        st.sampled_from(range(len(options))), min_size=1, max_size=max_steps, unique=True
    )
    # All options are drawn, or shrinking would favour the one with the fewest arguments.
    return st.builds(_chain_steps, indices, st.tuples(*options))


def _chain_steps(indices: list[int], steps: tuple[Perturbation, ...]) -> Perturbation:
    return reduce(or_, (steps[index] for index in indices))


def _sample_levels(
    make_perturbation: Callable[[float], Perturbation], low: float, high: float, mildest: float = 0
) -> st.SearchStrategy[float]:
    # Reject an invalid bound now, rather than when it is drawn.
    first, last = make_perturbation(low), make_perturbation(high)
    if low > high:
        raise SettingError(f"The range from {first} to {last} is empty. Give the lower end first.")
    grid = np.linspace(low, high, _LEVEL_COUNT).round(9)[1:-1]
    interior = [float(f"{level:.4g}") for level in grid]
    levels = {level for level in (low, high, mildest, *interior) if low <= level <= high}
    return st.sampled_from(sorted(levels, key=lambda level: (abs(level - mildest), level)))


def _parse_names(strategy_name: str, parameter: str, names: str | Sequence[str]) -> list[str]:
    if not names:
        raise SettingError(
            f"{strategy_name}({parameter}={names!r}): there is nothing to draw. Give at least one."
        )
    return [names] if isinstance(names, str) else list(names)
