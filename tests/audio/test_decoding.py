import hashlib
import io
import pickle
import struct
import wave

import av
import numpy as np
import pytest

from pytest_asrdiff.audio import decoding
from pytest_asrdiff.audio.decoding import AudioStream, decode_audio, measure_duration
from pytest_asrdiff.audio.files import FileAudio
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.types import to_wav

FORMATS = {
    "wav-24": ("wav", "pcm_s24le", 44_100),
    "wav-float": ("wav", "pcm_f32le", 22_050),
    "wav-mulaw": ("wav", "pcm_mulaw", 8_000),
    "flac": ("flac", "flac", 48_000),
    "mp3": ("mp3", "libmp3lame", 44_100),
    "opus": ("ogg", "libopus", 48_000),
    "m4a": ("ipod", "aac", 32_000),
    "webm": ("webm", "libopus", 48_000),
}
ID3V1_TAG = b"TAG" + bytes(125)
ID3V2_TAG = b"ID3\3\0\0\0\0\1\0" + bytes(128)
APE_TAG = b"APETAGEX" + struct.pack("<4I8x", 2000, 32, 0, 0)


def make_sweep(seconds, rate=16_000):
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 60 * time) * time)).astype(np.float32)


def test_non_utf8_tag_is_ignored():
    plain = to_wav(make_sweep(1))
    tag = b"LIST\x12\0\0\0INFOINAM\x06\0\0\0caf\xe9\0\0"
    body = plain[8:36] + tag + plain[36:]
    assert np.array_equal(
        decode_audio(b"RIFF" + len(body).to_bytes(4, "little") + body), decode_audio(plain)
    )


def encode_sweep(container, codec, rate, seconds=6, vbr=False, **options):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono")
        if vbr:
            stream.codec_context.qscale, stream.codec_context.global_quality = True, 300
        frame = av.AudioFrame.from_ndarray(
            make_sweep(seconds, rate)[None], format="fltp", layout="mono"
        )
        frame.rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def encode_wav(*channels):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((len(channels), 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.rint(np.stack(channels, 1) * 32768).astype(np.int16).tobytes())
    return buffer.getvalue()


@pytest.fixture(scope="module", params=FORMATS)
def encoded(request):
    return encode_sweep(*FORMATS[request.param])


def test_16_bit_samples_are_exact():
    integers = np.arange(-32768, 32768, 7)
    assert np.array_equal(decode_audio(encode_wav(integers / 32768)), integers / 32768)


def test_every_format_gives_the_same_samples(encoded):
    samples = decode_audio(encoded)
    assert (samples.dtype, len(samples), measure_duration(encoded)) == (np.float32, 96_000, 6)
    assert np.corrcoef(samples, make_sweep(6))[0, 1] > 0.99


@pytest.mark.parametrize(("start", "end"), [(0.25, 1), (3.777, 4.5), (5, None), (5.5, 6.1)])
def test_a_segment_is_the_slice_of_the_whole(encoded, start, end):
    expected = decode_audio(encoded)[round(start * 16_000) : end and round(end * 16_000)]
    np.testing.assert_allclose(decode_audio(encoded, start, end), expected, atol=0.01)
    assert measure_duration(encoded, start, end) == len(expected) / 16_000


def test_a_segment_decodes_little_of_a_long_file(monkeypatch):
    sample_counts, decode_frames = [], AudioStream._decode_frames

    def count_samples(stream):
        for frame in decode_frames(stream):
            sample_counts.append(frame.samples)
            yield frame

    monkeypatch.setattr(AudioStream, "_decode_frames", count_samples)
    decode_audio(encode_sweep("flac", "flac", 16_000, seconds=60), 40, 41)
    assert 16_000 <= sum(sample_counts) < 5 * 16_000


@pytest.mark.parametrize(("start", "end"), [(7, 8), (5, 7), (6, None), (2, 2), (-1, 2)])
def test_a_segment_must_lie_inside_the_file(encoded, start, end):
    with pytest.raises(DataError, match="the segment from"):
        decode_audio(encoded, start, end)


@pytest.mark.parametrize(
    ("gains", "expected"), [((1, 0), 1), ((0, 1), 1), ((1, -1), 1), ((1, 0.5), 0.75), ((0, 0), 0)]
)
def test_mixing_keeps_the_speech(gains, expected):
    samples = decode_audio(encode_wav(*(gain * make_sweep(1) for gain in gains)))
    np.testing.assert_allclose(samples, expected * make_sweep(1), atol=1e-4)


def test_two_voices_on_two_channels_are_averaged():
    left, right = make_sweep(1), make_sweep(1)[::-1]
    np.testing.assert_allclose(decode_audio(encode_wav(left, right)), (left + right) / 2, atol=1e-4)


def test_one_channel_of_six_is_not_weakened():
    samples = decode_audio(encode_wav(*[0 * make_sweep(1)] * 5, make_sweep(1)))
    np.testing.assert_allclose(samples, make_sweep(1), atol=1e-4)


@pytest.mark.parametrize("fraction", [0.5, 0.9])
def test_a_truncated_file_is_an_error(encoded, fraction):
    with pytest.raises(DataError, match="truncated"):
        decode_audio(encoded[: int(len(encoded) * fraction)])


@pytest.fixture(scope="module", params=["cbr-xing", "cbr-plain", "vbr-xing", "vbr-plain"])
def mp3(request):
    write_xing = "1" if "xing" in request.param else "0"
    return encode_sweep(*FORMATS["mp3"], vbr="vbr" in request.param, write_xing=write_xing)


@pytest.mark.parametrize("missing_size", [1, 50])
def test_incomplete_mp3_frame_is_an_error(mp3, missing_size):
    with pytest.raises(DataError, match="incomplete frame"):
        decode_audio(mp3[:-missing_size])


def test_mp3_truncated_between_frames_is_an_error_if_it_declares_a_duration():
    data = encode_sweep(*FORMATS["mp3"])
    with av.open(io.BytesIO(data)) as container:
        positions = [packet.pos for packet in container.demux()]
    with pytest.raises(DataError, match=r"of 6\.00 seconds"):
        decode_audio(data[: positions[100]])


@pytest.mark.parametrize(
    "trailer", [ID3V1_TAG, ID3V2_TAG, APE_TAG + ID3V1_TAG], ids=["id3v1", "id3v2", "ape"]
)
def test_mp3_tags_do_not_change_the_samples(mp3, trailer):
    assert np.array_equal(decode_audio(ID3V2_TAG + mp3 + trailer), decode_audio(mp3))


def test_tags_between_mp3s_drop_no_frame(mp3):
    assert np.array_equal(decode_audio((mp3 + ID3V1_TAG) * 2), decode_audio(mp3 * 2))


@pytest.mark.parametrize(
    "data",
    [
        to_wav(make_sweep(1)),
        encode_sweep("wav", "pcm_s16le", 16_000, rf64="always"),
        encode_sweep(*FORMATS["opus"]),
    ],
    ids=["wav", "rf64", "ogg"],
)
def test_truncation_that_ffmpeg_accepts_is_an_error(data):
    assert measure_duration(data) in (1, 6)
    with pytest.raises(DataError, match="truncated"):
        decode_audio(data[:-2])


@pytest.mark.parametrize("name", ["flac", "mp3", "opus", "m4a"])
def test_zeroed_range_is_an_error(name):
    data = bytearray(encode_sweep(*FORMATS[name]))
    data[len(data) // 2 : len(data) // 2 + 1500] = bytes(1500)
    with pytest.raises(DataError, match="corrupt"):
        decode_audio(bytes(data))


def test_trailing_bytes_are_ignored(encoded):
    assert len(decode_audio(encoded + b"xyz" * 300)) == 96_000


def test_concatenated_mp3s_are_decoded_to_the_end():
    assert measure_duration(encode_sweep(*FORMATS["mp3"]) * 2) == pytest.approx(12, abs=0.15)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_streamed_wav_has_a_placeholder_size(size):
    data = bytearray(to_wav(make_sweep(1)))
    data[4:8] = data[40:44] = size.to_bytes(4, "little")
    assert len(decode_audio(bytes(data))) == 16_000


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not audio"),
        (to_wav(make_sweep(0)), "no samples"),
        (encode_sweep(*FORMATS["wav-float"])[:-4] + np.float32("nan").tobytes(), "nan"),
    ],
    ids=["empty", "text", "header", "nan"],
)
def test_invalid_audio_is_an_error(data, reason):
    with pytest.raises(DataError, match=reason):
        decode_audio(data)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile real.wav\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.wav\n#EXT-X-ENDLIST\n"),
        ("concat:real.wav", "not audio"),
    ],
)
def test_playlist_opens_no_other_file(tmp_path, monkeypatch, name, script):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.wav").write_bytes(to_wav(make_sweep(1)))
    (tmp_path / name).write_text(script)
    with pytest.raises(DataError, match="not audio"):
        decode_audio((tmp_path / name).relative_to(tmp_path))


def test_duration_limit_applies_to_the_segment(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_DURATION_SECONDS", 2)
    assert measure_duration(to_wav(make_sweep(6)), 3, 4) == 1
    monkeypatch.delattr(AudioStream, "read_blocks")
    with pytest.raises(DataError, match="longer than the limit"):
        decode_audio(to_wav(make_sweep(6)))


def test_the_digest_is_of_the_bytes_and_the_segment(tmp_path):
    path = tmp_path / "a.wav"
    path.write_bytes(b"one")
    file_digest = hashlib.sha256(b"one").hexdigest()
    assert FileAudio(path).digest == file_digest
    assert (
        FileAudio(path, 0.5, 2).digest
        == hashlib.sha256(f"{file_digest}:8000:32000".encode()).hexdigest()
    )
    path.write_bytes(b"two")
    assert FileAudio(path).digest != file_digest


def test_segments_hash_their_file_once(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"one")
    audio = FileAudio(tmp_path / "a.wav")
    first = audio.select_segment(0, 1).digest
    (tmp_path / "a.wav").unlink()
    assert audio.select_segment(1, 2).digest != first


def test_file_audio_is_picklable(tmp_path):
    (tmp_path / "a.wav").write_bytes(to_wav(make_sweep(2)))
    assert len(pickle.loads(pickle.dumps(FileAudio(tmp_path / "a.wav", 1))).samples()) == 16_000


def test_real_encodings_of_one_utterance_agree(shared):
    original = decode_audio(shared / "formats" / "LJ001-0001.wav")
    for suffix in ("flac", "mp3", "m4a"):
        samples = decode_audio(shared / "formats" / f"LJ001-0001.{suffix}")
        delay = len(samples) - len(original)  # this M4A doesn't declare its encoder's delay
        assert 0 <= delay < 800
        assert np.corrcoef(original, samples[delay:])[0, 1] > 0.95
