"""Lazily derived audio: chains of perturbations, and concatenations."""

import hashlib
import inspect
import os
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib.metadata import version
from numbers import Integral, Real
from typing import overload

import msgspec
import numpy as np

from pytest_asrdiff.audio.effects import compute_rms, get_full_scale, limit_peak, scale_samples
from pytest_asrdiff.audio.files import FileAudio
from pytest_asrdiff.errors import DataError, SettingError, format_exception, suggest_name
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.types import SAMPLE_RATE, Audio, Samples, Utterance, as_samples

# Increment it whenever the output of any perturbation changes: it is part of the cache key.
_VERSION = 2

# The functions behind each custom label: two of them must not share a row of the report.
_custom_functions: dict[str, list[object]] = {}

PAUSE_SECONDS = 0.3
_JOINED_RMS = 0.05
_PAUSE = np.zeros(round(PAUSE_SECONDS * SAMPLE_RATE), np.float32)


@dataclass(frozen=True)
class Step:
    """One effect with its arguments. Steps with the same label are equal."""

    label: str
    """The call that created it, with its non-default arguments. Baselines store it."""
    effect: Callable[..., Samples] = field(compare=False)
    """Takes samples, which it must not modify, and a random generator if `seed` is set."""
    seed: int | None = None
    libraries: tuple[str, ...] = ()
    get_length: Callable[[int], int] | None = field(default=int, compare=False)
    """Maps input length to output length. None if that is unknown until `effect` runs."""
    get_inputs: Callable[[], str] = field(default=str, compare=False)
    """Returns a digest of the other inputs, such as noise files."""

    @property
    def name(self) -> str:
        return self.label.partition("(")[0]

    @property
    def recipe(self) -> str:
        versions = map(_get_requirement, ("numpy", *self.libraries))
        return " ".join([self.label, f"v{_VERSION}", *versions, self.get_inputs()]).rstrip()

    def apply(self, samples: Samples, repeat_count: int) -> Samples:
        if self.seed is None:
            return self.effect(samples)
        # The seed excludes the severity, so that a sweep varies only the level of one noise.
        seed_hash = hashlib.sha256(f"{self.name} {self.seed} {repeat_count} ".encode())
        seed_hash.update(np.ascontiguousarray(samples).data)
        return self.effect(samples, np.random.default_rng(int.from_bytes(seed_hash.digest())))


@dataclass(frozen=True, repr=False)
class Perturbation:
    """A chain of audio effects. `a | b` applies `a` and then `b`.

    Called on samples, it returns samples; on audio or a path, lazy audio; and on an utterance, a
    copy with that audio, in the dataset "DATASET under LABEL".
    """

    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        return " | ".join(step.label for step in self.steps)

    def __or__(self, other: Perturbation) -> Perturbation:
        if not isinstance(other, Perturbation):
            return NotImplemented
        return Perturbation(self.steps + other.steps)

    @property
    def recipe(self) -> str:
        """Everything except the source audio that can change the output."""
        return " | ".join(step.recipe for step in self.steps)

    @overload
    def __call__(self, source: Utterance) -> Utterance: ...
    @overload
    def __call__(self, source: Audio | str | os.PathLike[str]) -> PerturbedAudio: ...
    @overload
    def __call__(self, source: Samples) -> Samples: ...
    def __call__(self, source: object) -> Utterance | PerturbedAudio | Samples:
        if isinstance(source, Utterance):
            if source.audio is None:
                raise DataError(
                    f"{source.source_location} has no audio to apply {self} to. Add its audio."
                )
            return msgspec.structs.replace(
                source,
                audio=PerturbedAudio(source.audio, self),
                dataset=f"{source.dataset} under {self}",
                source_location=f"{source.source_location} under {self}",
            )
        if isinstance(source, str | os.PathLike):
            source = FileAudio(source)
        if isinstance(source, Audio):
            return PerturbedAudio(source, self)
        samples = as_samples(source)
        ceiling = get_full_scale(samples)
        names: list[str] = []
        for step in self.steps:
            samples = step.apply(limit_peak(samples, ceiling), names.count(step.name))
            names.append(step.name)
        return samples


class PerturbedAudio(Audio):
    """Identified by its source and recipe, so a cached transcript needs no decoding."""

    def __init__(self, source: Audio, perturbation: Perturbation) -> None:
        self.source = source
        self.perturbation = perturbation

    def __repr__(self) -> str:
        return f"<{self.source!r} under {self.perturbation}>"

    @cached_property
    def digest(self) -> str:
        identity = f"{self.source.digest} under {self.perturbation.recipe}"
        return hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()

    @cached_property
    def seconds(self) -> float:
        length = round(self.source.seconds * SAMPLE_RATE)
        for step in self.perturbation.steps:
            if step.get_length is None:
                return len(self.samples()) / SAMPLE_RATE
            length = step.get_length(length)
        return length / SAMPLE_RATE

    def samples(self) -> Samples:
        # Within full scale, a backend that receives a 16-bit WAV gets the same signal as others.
        source = self.source.samples()
        return limit_peak(self.perturbation(source), get_full_scale(source))


class JoinedAudio(Audio):
    def __init__(
        self, parts: Sequence[Audio], separator: Samples = _PAUSE, *, equalize_rms: bool = False
    ) -> None:
        """Join `parts` with `separator`. `levelled` scales them all to the same RMS level."""
        self._equalize_rms = equalize_rms
        self._parts = parts
        self._separator = separator

    @property
    def digest(self) -> str:
        identity = repr([self._equalize_rms, *(part.digest for part in self._parts)]).encode()
        return hashlib.sha256(identity + self._separator.tobytes()).hexdigest()

    @property
    def seconds(self) -> float:
        separator_seconds = (len(self._parts) - 1) * len(self._separator) / SAMPLE_RATE
        return sum(part.seconds for part in self._parts) + separator_seconds

    def samples(self) -> Samples:
        signals = [part.samples() for part in self._parts]
        if self._equalize_rms:
            signals = [scale_samples(x, _JOINED_RMS / (compute_rms(x) or 1)) for x in signals]
        joined = np.concatenate([part for x in signals for part in (self._separator, x)][1:])
        return limit_peak(joined, 1) if self._equalize_rms else joined


@cache
def _get_requirement(library: str) -> str:
    return f"{library}=={version(library)}"


def validate_number(
    call: str, name: str, value: object, low: float, high: float, description: str
) -> float:
    """Return `value` in canonical form, so that 10 and 10.0 have one label and cache key."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise SettingError(
            f"{call}({name}={value!r:.80}): expected {description}. "
            f"Pass a number from {low:g} to {high:g}."
        )
    return int(float(value)) if float(value).is_integer() else float(value)


def validate_integer(call: str, name: str, value: object, low: int = 0, high: int = 2**64) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"{low} or more" if high == 2**64 else f"from {low} to {high}"
        raise SettingError(f"{call}({name}={value!r:.80}): expected an integer, {bounds}.")
    return int(value)


def validate_choice(call: str, name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(
            f"{call}({name}={value!r:.80}): there is no such {name}. "
            f"Pass one of {', '.join(choices)}.{suggest_name(str(value), choices)}"
        )
    return value


def create_custom_step(
    function: Callable[[Samples], object], name: str | None, version: str | int | None
) -> Step:
    if not callable(function):
        raise SettingError(f"custom({function!r:.80}): expected a function of samples.")
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise SettingError(f"custom(name={name!r:.80}): expected a non-empty string.")
    if version is not None and not (isinstance(version, str | int) and str(version).strip()):
        raise SettingError(f"custom(version={version!r:.80}): expected a string, such as '1'.")
    unwrapped = function.func if isinstance(function, partial) else function
    display_name = escape_controls(name or getattr(unwrapped, "__name__", type(unwrapped).__name__))
    if version is None:
        # The code may have changed, so no cached transcript may be reused.
        identity, suffix = secrets.token_hex(16), ""
    else:
        values = list(_iter_identifying_values(function))
        identity = hashlib.sha256(ascii(values).encode()).hexdigest()
        suffix = f", version={str(version)!r}"
    key = function if version is None else identity
    keys = _custom_functions.setdefault(display_name + suffix, [])
    if key not in keys:
        keys.append(key)
    index = keys.index(key)
    label = f"custom({display_name}{f' #{index + 1}' if index else ''}{suffix})"
    effect = partial(_call_custom_function, function, label)
    return Step(label, effect, get_length=None, get_inputs=partial(str, identity))


def _call_custom_function(
    function: Callable[[Samples], object], label: str, samples: Samples
) -> Samples:
    try:
        return as_samples(function(samples))
    except Exception as error:
        raise DataError(f"{label} returned no usable audio. {format_exception(error)}") from error


def _iter_identifying_values(function: object) -> Iterator[object]:
    """Yield what distinguishes functions with one name and version, such as a sweep's levels."""
    values: list[object] = []
    while isinstance(function, partial):
        values += [*function.args, *function.keywords.items()]
        function = function.func
    owner = function.__self__ if inspect.ismethod(function) else function
    values += getattr(owner, "__dict__", {}).items()
    function = getattr(function, "__func__", function)
    if inspect.isfunction(function):
        code = function.__code__
        values += [code.co_filename, code.co_code, *code.co_consts, *code.co_names]
        values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an unbound variable
                values.append(cell.cell_contents)
    yield getattr(function, "__module__", None)
    yield getattr(function, "__qualname__", type(function).__qualname__)
    yield from map(_to_stable_value, values)


def _to_stable_value(value: object) -> object:
    if isinstance(value, tuple):
        return [_to_stable_value(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return value if isinstance(value, int | float | str | bytes | os.PathLike) else None
