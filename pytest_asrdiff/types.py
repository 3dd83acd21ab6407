"""The core data types: audio, utterances and transcripts."""

import hashlib
import io
import wave
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import numpy.typing as npt

from pytest_asrdiff.errors import DataError

SAMPLE_RATE = 16_000
type Samples = npt.NDArray[np.float32]
"""Mono audio at SAMPLE_RATE, the only sample format inside the package."""

_FULL_SCALE = 32768
# Resampling and lossy codecs overshoot 1 a little; unscaled integers overshoot it by far.
MAX_AMPLITUDE = 16


def as_samples(values: object, rate: int = SAMPLE_RATE) -> Samples:
    """Validate an array from the user or a backend, and return a copy as `Samples`."""
    array = np.asarray(values)
    if array.dtype == np.int16:
        array = array / _FULL_SCALE
    if array.dtype.kind != "f" or array.ndim != 1:
        raise DataError(
            f"Audio of type {type(values).__name__} (shape {array.shape}, {array.dtype}) is not "
            "mono samples. Give a one-dimensional array of floats or int16."
        )
    if array.size == 0:
        raise DataError("The audio has no samples. Give at least one, even for silence.")
    peak = float(np.abs(array).max())
    if not peak <= MAX_AMPLITUDE:
        raise DataError(f"The audio contains the value {peak}. Give finite samples from -1 to 1.")
    return resample(array.astype(np.float32), rate)


def resample(samples: Samples, rate: int, target_rate: int = SAMPLE_RATE) -> Samples:
    if rate == target_rate:
        return samples
    import soxr

    return np.asarray(soxr.resample(samples, rate, target_rate), dtype=np.float32)


def to_wav(samples: Samples) -> bytes:
    integers = np.clip(np.rint(samples * _FULL_SCALE), -_FULL_SCALE, _FULL_SCALE - 1)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, len(samples), "NONE", ""))
        file.writeframes(integers.astype(np.int16).tobytes())
    return buffer.getvalue()


def from_wav(data: bytes) -> Samples:
    """Decode the output of `to_wav`."""
    with wave.open(io.BytesIO(data)) as file:
        return as_samples(np.frombuffer(file.readframes(file.getnframes()), np.int16))


class Audio(ABC):
    """Audio that is decoded only when its samples are needed."""

    __slots__ = ()

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash that changes whenever the samples do."""

    @property
    @abstractmethod
    def seconds(self) -> float: ...

    @property
    def path(self) -> Path | None:
        """A playable file, if there is one."""
        return None

    def estimate_seconds(self) -> float:
        """Return the approximate duration, without decoding if possible."""
        return self.seconds

    @abstractmethod
    def samples(self) -> Samples:
        """Return a new array of 16 kHz mono float32 samples."""


class ArrayAudio(Audio):
    """Samples in memory."""

    def __init__(self, samples: object) -> None:
        self._samples = as_samples(samples)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self._samples.tobytes()).hexdigest()

    @property
    def seconds(self) -> float:
        return len(self._samples) / SAMPLE_RATE

    def samples(self) -> Samples:
        return self._samples.copy()


class Word(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One word of a transcript.

    Attributes:
        text: The word as the backend wrote it.
        start: Seconds from the start of the audio to the start of the word.
        end: Seconds from the start of the audio to the end of the word.
        confidence: The backend's score.
        speaker: The backend's label of the speaker.
    """

    text: str
    start: float | None = None
    end: float | None = None
    confidence: float | None = None
    speaker: str | None = None


class Transcript(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What an ASR backend returns for one utterance, if it has more than text.

    Attributes:
        text: The hypothesis, which is what gets scored.
        words: Its words, with their times, confidences and speakers.
    """

    text: str
    words: Sequence[Word] = ()

    def __post_init__(self) -> None:
        # One type, so that equal transcripts compare equal and can be hashed.
        if type(self.words) is not tuple:
            msgspec.structs.force_setattr(self, "words", tuple(self.words))


class ReferenceSource(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """Where a data set's references were read, so that none is mistaken for a hypothesis."""

    column: str
    columns: Sequence[str]
    """All of the data set's columns."""
    files: Sequence[Path]
    """The files that hold the references, in a layout that has no header."""
    texts: dict[str, str] = {}
    """Every reference by its utterance's id, before sampling."""


class Utterance(msgspec.Struct, frozen=True, kw_only=True, eq=False, gc=False):
    """A reference text, with its audio and metadata."""

    id: str
    text: str
    audio: Audio | None
    dataset: str
    """Its row in the report: `corpus`, `recordings` or `custom`."""
    source_location: str
    """Its source, for messages. It is unique within a run."""
    has_id: bool = True
    """False if `id` is only its row's number."""
    voice: str | None = None
    """The label of the TTS, if it is synthetic."""
    speaker: str | None = None
    language: str | None = None
    """The language code from the data, which overrides the run's."""
    reference_source: ReferenceSource | None = None
    token_unit: str | None = None
    """`words` or `characters`, once a data set that has both is split. Otherwise None."""
    metadata: Mapping[str, str] = {}
    """The row's cells, by normalized column name. A cell that is absent or null has no entry."""

    @property
    def cluster(self) -> str | None:
        """Utterances that share this are not independent of each other."""
        return self.speaker if self.voice is None else self.text

    def replace(self, **changes: object) -> Utterance:
        return msgspec.structs.replace(self, **changes)

    def __repr__(self) -> str:
        return f"<Utterance {self.source_location}>"


def normalize_column_name(name: str) -> str:
    """Ignore case and spacing: return `age_group` for `Age Group`."""
    return "_".join(name.casefold().split())
