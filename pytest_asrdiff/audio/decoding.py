"""Decoding an audio file, or a segment of it, to 16 kHz mono float32 with PyAV.

FFmpeg decodes most truncated WAV, Ogg and MP3 files without an error, and derives their duration
from the bytes that remain. The few header fields that reveal truncation are therefore read here.
PyAV is slow to import, so only the functions that open a file import it.
"""

import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from pytest_asrdiff.errors import DataError
from pytest_asrdiff.types import MAX_AMPLITUDE, SAMPLE_RATE, Samples

if TYPE_CHECKING:
    import av

MAX_DURATION_SECONDS = 4 * 3600
# Times in manifests are rounded, and tools disagree on where a lossy file ends.
END_TOLERANCE_SECONDS = 0.25
# The context that the resampler's filter needs on each side of a segment.
_FILTER_MARGIN_SECONDS = 0.1
# A lossy decoder depends on the preceding frames.
_PRE_ROLL_SECONDS = 1
# Encoders count their padding in the duration, and decoders drop it.
_PADDING_SECONDS, _PADDING_SAMPLES = 0.1, 2_400
_BLOCK_SAMPLES = 1 << 18
_INVERTED_CORRELATION = -0.2
_MIN_ACTIVE_ENERGY_RATIO = 0.05

# No playlist formats and no protocols, so that FFmpeg cannot open another file or a URL.
_CONTAINER_OPTIONS = {
    "format_whitelist": "wav,flac,mp3,ogg,mov,aac,matroska,aiff,nistsphere",
    "protocol_whitelist": "none",
    # FFmpeg would search 32 packets of a WAV for another codec, which takes longer than decoding.
    "max_probe_packets": "1",
}
# Other containers round or estimate their timestamps, so a seek is not sample-accurate.
_SEEKABLE_FORMATS = {"wav", "flac", "mp3", "ogg", "mov", "aiff", "nistsphere"}

# A writer that cannot seek leaves a size just under 2 or 4 GiB in the header.
_WAV_PLACEHOLDER_SIZES = (range(0x7FFF0000, 0x80000001), range(0xFFFF0000, 0x100000000))
_OGG_MAX_PAGE_SIZE, _OGG_HEADER_SIZE, _OGG_END_OF_STREAM = 65_307, 27, 0x04
_MP3_BYTE_COUNT = re.compile(
    rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})|VBRI.{6}(.{4})", re.DOTALL
)
_MP3_MAX_TRAILER_SIZE = 4096
_ID3V1_SIZE = 128


class AudioHeader(NamedTuple):
    channel_count: int
    seconds: float | None
    """None if the file does not declare its duration."""


def read_header(source: Path | bytes) -> AudioHeader:
    with _open_stream(source) as stream:
        return AudioHeader(stream.channel_count, stream.declared_seconds)


def decode_audio(
    source: Path | bytes, start: float = 0, end: float | None = None, channel: int | None = None
) -> Samples:
    """Return the samples from `start` to `end`, in seconds. Errors do not name the file.

    `channel` is the index of the channel to keep. If it is None, all channels are mixed.
    """
    # A whole second falls on a sample at both rates, so a segment equals the whole file's slice.
    first_second = max(0, math.floor(start - _FILTER_MARGIN_SECONDS))
    with _open_stream(source) as stream:
        blocks = _read_segment(stream, first_second, start, end)
        if channel is not None:
            blocks = (block[:, [channel]] for block in blocks)
        channels = np.concatenate(list(_resample_blocks(blocks, stream.rate)))
    first, last = _get_sample_range(stream, start, end)
    offset = first_second * SAMPLE_RATE
    return _mix_channels(channels[first - offset : last - offset])


def measure_duration(source: Path | bytes, start: float = 0, end: float | None = None) -> float:
    """Return the duration of the decoded segment, or raise the same error, in constant memory."""
    with _open_stream(source) as stream:
        for _ in _read_segment(stream, math.floor(start), start, end):
            pass
    first, last = _get_sample_range(stream, start, end)
    return (last - first) / SAMPLE_RATE


@contextmanager
def open_audio_file(path: Path) -> Iterator[io.BufferedReader]:
    """Open `path` by descriptor, so that FFmpeg cannot infer a format from its name."""
    if not os.path.isfile(path):
        raise DataError("no such file. Check the path.")
    try:
        with open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as file:
            yield file
    except OSError as error:
        raise DataError(f"the file can't be read ({error.strerror}). Check it.") from None


@contextmanager
def _open_stream(source: Path | bytes) -> Iterator[AudioStream]:
    import av

    with io.BytesIO(source) if isinstance(source, bytes) else open_audio_file(source) as file:
        _check_not_truncated(file)
        mp3_end = _read_mp3_end(file)
        file.seek(0)
        try:
            container = av.open(file, "r", container_options=_CONTAINER_OPTIONS)
        except av.FFmpegError, OSError:
            raise DataError(
                "the file is not audio, or is truncated or corrupt. Use WAV, FLAC, MP3, OGG or M4A."
            ) from None
        try:
            with container:
                yield AudioStream(container, mp3_end)
        except av.FFmpegError as error:
            raise _build_corruption_error(str(error.strerror)) from None


class AudioStream:
    """The only audio track of a container."""

    def __init__(self, container: av.container.InputContainer, mp3_end: int | None) -> None:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise DataError("the file has no audio track that can be decoded. Use an audio file.")
        if len(container.streams.audio) > 1:
            raise DataError("the file has several audio tracks. Export the one with the speech.")
        self._container = container
        self._file_size = container.size or 0
        self._mp3_end = mp3_end
        self._stream = container.streams.audio[0]
        self._codec = self._stream.codec_context
        self._codec.options = {"err_detect": "crccheck+explode"}
        self._format = container.format.name.split(",")[0]
        self.rate, self.channel_count = self._codec.sample_rate, self._codec.layout.nb_channels
        if not self.rate:
            raise _build_corruption_error("it has no sample rate")
        self.declared_seconds = self._get_declared_seconds()
        self.position = 0
        """The index of the next sample to decode."""

    def read_blocks(self, first: int, last: int | None) -> Iterator[Samples]:
        """Yield the samples from index `first` up to `last`, with a column for each channel."""
        import av

        # Converting each frame by itself would take longer than decoding it.
        buffer, converter = av.AudioFifo(), av.AudioResampler(format="flt")

        def convert_buffer() -> Iterator[Samples]:
            if frame := buffer.read():
                start = self.position - frame.samples
                (converted,) = converter.resample(frame)
                block = np.asarray(converted.to_ndarray(), np.float32).reshape(frame.samples, -1)
                if not (peak := np.abs(block).max()) <= MAX_AMPLITUDE:
                    raise DataError(f"the file has the sample value {peak}. Scale it to [-1, 1].")
                yield block[max(0, first - start) : None if last is None else last - start]

        for frame in self._read_frames(first, last):
            frame.pts = None  # The buffer rejects timestamps that don't start at zero.
            buffer.write(frame)
            if buffer.samples >= _BLOCK_SAMPLES:
                yield from convert_buffer()
        yield from convert_buffer()

    def _read_frames(self, first: int, last: int | None) -> Iterator[av.AudioFrame]:
        """Yield the frames that overlap the range, advancing `position` to the end of each."""
        is_seekable = self._format in _SEEKABLE_FORMATS and "adpcm" not in self._codec.name
        is_seeking = is_seekable and first > 2 * _PRE_ROLL_SECONDS * self.rate
        time_base, start_time = self._stream.time_base, self._stream.start_time or 0
        assert time_base
        if is_seeking:
            timestamp = int((first / self.rate - _PRE_ROLL_SECONDS) / time_base) + start_time
            self._container.seek(timestamp, stream=self._stream)
        for frame in self._decode_frames():
            if is_seeking:
                if frame.pts is None:
                    raise _build_corruption_error("it has no timestamps")
                self.position = round((frame.pts - start_time) * time_base * self.rate)
                is_seeking = False
                if self.position > first:
                    raise _build_corruption_error("the start of the segment is missing")
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channel_count):
                raise DataError("the sample rate or channel count changes. Export the file again.")
            self.position += frame.samples
            if self.position > first:
                yield frame
            if last is not None and self.position >= last:
                return
        self._check_duration()

    def _decode_frames(self) -> Iterator[av.AudioFrame]:
        if self._format == "mp3":
            return self._decode_mp3_frames()
        return self._container.decode(self._stream)

    def _decode_mp3_frames(self) -> Iterator[av.AudioFrame]:
        """MP3 has no container, so FFmpeg's packets include any tags and trailing bytes."""
        import av

        is_in_trailer = False
        for packet in self._container.demux(self._stream):
            # Concatenated files, such as streamed TTS output, have tags between their frames.
            payload = bytes(packet)
            while tag_size := _get_id3_size(payload):
                payload = payload[tag_size:]
            if packet.size and not payload:
                continue
            position, has_tag = packet.pos or 0, len(payload) < packet.size
            try:
                frames = self._codec.decode(av.Packet(payload)) if has_tag else packet.decode()
            except av.FFmpegError:
                if not self._is_mp3_trailer(position):
                    raise _build_corruption_error("it has an invalid frame") from None
                is_in_trailer = True
                continue
            if payload and is_in_trailer:
                if self.declared_seconds is None:
                    raise _build_corruption_error("it has an invalid frame")
                return
            # The decoder pads an incomplete frame, whereas the parser withholds it.
            may_be_incomplete = has_tag or position + packet.size >= self._file_size
            if (
                frames
                and may_be_incomplete
                and not av.CodecContext.create("mp3", "r").parse(payload)
            ):
                raise _build_corruption_error("it has an incomplete frame")
            yield from frames

    def _is_mp3_trailer(self, position: int) -> bool:
        if self._mp3_end is not None:
            if abs(position - self._mp3_end) <= _ID3V1_SIZE:
                return True
            if self.declared_seconds is not None:
                return position >= self._mp3_end
        return self._file_size - position <= _MP3_MAX_TRAILER_SIZE

    def _get_declared_seconds(self) -> float | None:
        stream, container = self._stream, self._container
        if self._format in ("aac", "mp3") and container.duration_estimation_method == "bitrate":
            return None  # FFmpeg extrapolated from the first frames, which is wrong for VBR
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        if container.duration and len(container.streams) == 1:
            return container.duration / 1_000_000
        return None

    def _check_duration(self) -> None:
        seconds, expected = self.position / self.rate, self.declared_seconds
        is_lossless = self._format in ("flac", "aiff", "nistsphere")
        padding = 0.001 if is_lossless else max(_PADDING_SECONDS, _PADDING_SAMPLES / self.rate)
        if expected is not None and seconds < expected - padding:
            raise _build_corruption_error(f"it has {seconds:.2f} of {expected:.2f} seconds")


def _read_segment(
    stream: AudioStream, first_second: int, start: float, end: float | None
) -> Iterator[Samples]:
    """Validate the segment, and yield blocks from `first_second` to just after `end`."""
    if not 0 <= start < (math.inf if end is None else end):
        raise DataError(f"{_format_segment(start, end)} is empty. Correct its times.")
    if stream.declared_seconds is not None:
        _check_segment_bounds(start, end, stream.declared_seconds)
    _check_max_duration((end or stream.declared_seconds or 0) - start)
    last = None if end is None else math.ceil((end + _FILTER_MARGIN_SECONDS) * stream.rate)
    for block in stream.read_blocks(first_second * stream.rate, last):
        if end is None:
            _check_max_duration(stream.position / stream.rate - start)
        yield block
    _get_sample_range(stream, start, end)  # raises before a caller concatenates no blocks


def _get_sample_range(stream: AudioStream, start: float, end: float | None) -> tuple[int, int]:
    """Return the segment's indexes at SAMPLE_RATE. `stream` must have been read past `end`."""
    seconds = stream.position / stream.rate
    _check_segment_bounds(start, end, seconds)
    first = round(start * SAMPLE_RATE)
    last = math.floor(min(end or seconds, seconds) * SAMPLE_RATE + 0.5)
    if last <= first:
        raise DataError("the audio has no samples. Export it again.")
    return first, last


def _check_segment_bounds(start: float, end: float | None, seconds: float) -> None:
    if (start or end) and (start >= seconds or (end or 0) > seconds + END_TOLERANCE_SECONDS):
        raise DataError(
            f"{_format_segment(start, end)} is outside the file, whose duration is {seconds:.2f} "
            "s. Write its times in seconds or, if the files are already segmented, use "
            "--asr-columns=offset= (columns={'offset': ''})."
        )


def _check_max_duration(seconds: float) -> None:
    if seconds > MAX_DURATION_SECONDS:
        raise DataError(
            f"the audio is longer than the limit of {MAX_DURATION_SECONDS // 3600} hours. "
            "Split it, or define segments with offset and duration."
        )


def _format_segment(start: float, end: float | None) -> str:
    return f"the segment from {start:g} s to {'the end' if end is None else f'{end:g} s'}"


def _resample_blocks(blocks: Iterator[Samples], rate: int) -> Iterator[Samples]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    import soxr

    block = next(blocks)
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, block.shape[1])
    for next_block in blocks:
        yield resampler.resample_chunk(block)
        block = next_block
    yield resampler.resample_chunk(block, last=True)


def _mix_channels(channels: Samples) -> Samples:
    """Average the channels, without attenuation by silent ones or cancellation by inverted ones."""
    if channels.shape[1] == 1:
        return channels[:, 0].copy()
    mean = channels.mean(axis=0, dtype=np.float64)
    products = np.einsum("ti,tj->ij", channels, channels, dtype=np.float64)
    covariance = products / len(channels) - np.outer(mean, mean)
    energy = np.maximum(covariance.diagonal(), 0)
    loudest = energy.argmax()
    is_inverted = covariance[loudest] < _INVERTED_CORRELATION * np.sqrt(energy * energy[loudest])
    active_count = np.count_nonzero(energy >= _MIN_ACTIVE_ENERGY_RATIO * energy[loudest])
    weights = np.where(is_inverted, -1, 1) / active_count
    return np.asarray(channels @ weights.astype(np.float32), np.float32)


def _check_not_truncated(file: BinaryIO) -> None:
    file_size = file.seek(0, os.SEEK_END)
    if file_size == 0:
        raise DataError("the file is empty (0 bytes). Copy or export it again.")
    magic = _read_bytes(file, 0, 12)
    if magic[:4] in (b"RIFF", b"RF64") and magic[8:] == b"WAVE":
        _check_wav_data_size(file, file_size)
    elif magic[:4] == b"OggS":
        tail_size = 2 * _OGG_MAX_PAGE_SIZE
        _check_ogg_last_page(_read_bytes(file, max(0, file_size - tail_size), tail_size))


def _check_wav_data_size(file: BinaryIO, file_size: int) -> None:
    position, rf64_size = 12, None
    while len(header := _read_bytes(file, position, 8)) == 8:
        chunk_id, chunk_size = header[:4], int.from_bytes(header[4:], "little")
        position += 8
        if chunk_id == b"ds64":
            rf64_size = int.from_bytes(_read_bytes(file, position + 8, 8), "little")
        elif chunk_id == b"data":
            if rf64_size is None and any(chunk_size in sizes for sizes in _WAV_PLACEHOLDER_SIZES):
                return
            expected, actual = rf64_size or chunk_size, file_size - position
            if actual < expected:
                raise _build_corruption_error(f"it has {actual:,} of {expected:,} data bytes")
            return
        position += chunk_size + chunk_size % 2


def _check_ogg_last_page(tail: bytes) -> None:
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) >= _OGG_HEADER_SIZE and page[5] & _OGG_END_OF_STREAM:
        body_start = _OGG_HEADER_SIZE + page[_OGG_HEADER_SIZE - 1]
        if len(page) >= body_start + sum(page[_OGG_HEADER_SIZE:body_start]):
            return
    raise _build_corruption_error("its last page is missing")


def _read_mp3_end(file: BinaryIO) -> int | None:
    """Return the offset at which a Xing or VBRI header says that the frames end."""
    start = 0
    while tag_size := _get_id3_size(_read_bytes(file, start, 10)):
        start += tag_size
    match = _MP3_BYTE_COUNT.search(_read_bytes(file, start, 64))
    byte_count = int.from_bytes(match[1] or match[2], "big") if match else 0
    return start + byte_count if byte_count else None


def _get_id3_size(data: bytes) -> int:
    """Return the size of the ID3 tag at the start of `data`, or 0."""
    if data[:3] == b"ID3":
        return 10 + sum(byte << 7 * index for index, byte in enumerate(data[9:5:-1]))
    return _ID3V1_SIZE if data[:3] == b"TAG" else 0


def _read_bytes(file: BinaryIO, position: int, size: int) -> bytes:
    file.seek(position)
    return file.read(size)


def _build_corruption_error(reason: str) -> DataError:
    return DataError(f"the file is truncated or corrupt ({reason}). Copy or export it again.")
