"""Encoded audio, which is hashed and decoded on demand."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, Self

from pytest_asrdiff.audio.decoding import (
    AudioHeader,
    decode_audio,
    measure_duration,
    open_audio_file,
    read_header,
)
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.types import SAMPLE_RATE, Audio, Samples

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".aac", ".webm"),
    *(".mka", ".aif", ".aiff", ".sph", ".au", ".caf", ".amr", ".wma", ".wv", ".w64"),
)
UNKNOWN_CHANNEL = -1
"""Selects the channel of a mono file, and is an error for any other file."""
# Increment when the decoder starts to reject files that it accepted.
_VALIDATION_VERSION = 2


class DurationCache(Protocol):
    def read(self, key: str) -> bytes | None: ...
    def write(self, key: str, value: bytes) -> None: ...


class Blob(ABC):
    """The bytes of an audio file. Its segments share one instance, so it is hashed once."""

    __slots__ = ("_digest", "_header", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self._digest: str | None = None
        self._header: AudioHeader | None = None

    @abstractmethod
    def get_content(self) -> Path | bytes: ...

    @property
    def digest(self) -> str:
        if self._digest is None:
            self._digest = _compute_sha256(self.get_content())
        return self._digest

    @property
    def header(self) -> AudioHeader:
        if self._header is None:
            self._header = read_header(self.get_content())
        return self._header


class FileBlob(Blob):
    __slots__ = ()

    def get_content(self) -> Path:
        return Path(self.name)


class EncodedAudio(Audio):
    """A segment of an audio file, from `start` to `end` in seconds, and optionally one channel."""

    __slots__ = ("_channel", "_seconds", "encoded", "end", "start")

    def __init__(self, encoded: Blob, start: float = 0, end: float | None = None) -> None:
        self.encoded = encoded
        self.start = start
        self.end = end
        self._channel: int | None = None
        self._seconds: float | None = None

    def select_segment(self, start: float, end: float | None) -> Self:
        """`start` and `end` are relative to the file, not to this segment."""
        return self._copy_with(start, end, self._channel)

    def select_channel(self, index: int) -> Self:
        return self._copy_with(self.start, self.end, index)

    def _copy_with(self, start: float, end: float | None, channel: int | None) -> Self:
        # This runs for each row of a manifest, and copy.copy is several times slower.
        audio = object.__new__(type(self))
        EncodedAudio.__init__(audio, self.encoded, start, end)
        audio._channel = channel
        return audio

    @property
    def header(self) -> AudioHeader:
        with self._prefix_errors():
            return self.encoded.header

    @property
    def channel(self) -> int | None:
        """The index of the selected channel, or None for a mix or a mono file."""
        if self._channel is None or (channel_count := self.header.channel_count) == 1:
            return None
        if not 0 <= self._channel < channel_count:
            raise DataError(
                f"{escape_controls(self.encoded.name)}: has {channel_count} channels, but the "
                "channel column doesn't identify one of them. Write A for the first channel."
            )
        return self._channel

    @property
    def digest(self) -> str:
        """Baseline files store this, so it must not depend on the decoder or the machine."""
        with self._prefix_errors():
            file_digest = self.encoded.digest
        channel = "" if self.channel is None else f":{self.channel}"
        if not (self.start or channel) and self.end is None:
            return file_digest
        first = round(self.start * SAMPLE_RATE)
        last = "" if self.end is None else round(self.end * SAMPLE_RATE)
        return _compute_sha256(f"{file_digest}:{first}:{last}{channel}".encode())

    @property
    def seconds(self) -> float:
        if self._seconds is None:
            with self._prefix_errors():
                self._seconds = measure_duration(self.encoded.get_content(), self.start, self.end)
        return self._seconds

    def estimate_seconds(self) -> float:
        if self._seconds is None and (end := self.end or self.header.seconds):
            return end - self.start
        return self.seconds

    def samples(self) -> Samples:
        channel = self.channel
        with self._prefix_errors():
            return decode_audio(self.encoded.get_content(), self.start, self.end, channel)

    def check_decodable(self, cache: DurationCache | None = None) -> None:
        """Raise DataError unless the audio decodes. A hit in `cache` skips the decoding."""
        if cache is None:
            _ = self.seconds
            return
        key = _compute_sha256(f"seconds:{_VALIDATION_VERSION}:{self.digest}".encode())
        sample_count = cache.read(key) or b""
        if sample_count.isdigit():
            self._seconds = int(sample_count) / SAMPLE_RATE
        else:
            cache.write(key, b"%d" % round(self.seconds * SAMPLE_RATE))

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(f"{escape_controls(self.encoded.name)}: {error}") from None


class FileAudio(EncodedAudio):
    """Encoded audio that has a path."""

    __slots__ = ()

    def __init__(
        self, path: str | os.PathLike[str], start: float = 0, end: float | None = None
    ) -> None:
        super().__init__(FileBlob(os.path.abspath(path)), start, end)

    @property
    def path(self) -> Path | None:
        """None for a segment or a channel, as the file then has other audio too."""
        is_whole_file = not self.start and self.end is None and self._channel is None
        return Path(self.encoded.name) if is_whole_file else None

    def __repr__(self) -> str:
        return f"FileAudio({self.encoded.name!r}, {self.start}, {self.end})"


def _compute_sha256(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with open_audio_file(content) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
