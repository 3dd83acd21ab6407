"""Start and end times, which may refer to a row's file or to the recording it was cut from."""

import hashlib

import datasets
import numpy as np
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.errors import DataError


@pytest.fixture(autouse=True)
def audio_files(write_wav):
    for name, seconds in {"long.wav": 10, "a.wav": 1, "b.wav": 2}.items():
        write_wav(name, np.full(seconds * 16_000, 0.25))


def get_durations(recordings):
    return [len(utterance.audio.samples()) / 16_000 for utterance in recordings]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("begin_time;end_time", "2;3.5"),
        ("begin;end", "2;3.5"),
        ("startTime;endTime", "2;3.5"),
        ("Begin Time (s);End Time (s)", "2;3,5"),
        ("start;stop", "0:02;0:03.5"),
        ("segment_start;segment_end", "2;3.5"),
        ("start_sec;duration", "2;1.5"),
        ("start_ms;end_ms", "2000;3500"),
        ("offset;duration_ms", "2;1500"),
        ("onset;offset", "2;3.5"),
        ("start_offset;end_offset", "2;3.5"),
        ("tmin;tmax", "2;3.5"),
    ],
)
def test_time_columns_select_the_segment(load_manifest, header, cells):
    (utterance,) = load_manifest(f"audio;text;{header}", f"long.wav;x;{cells}")
    (expected,) = load_manifest("audio;text;offset;duration", "long.wav;x;2;1.5")
    assert (utterance.audio.seconds, utterance.audio.digest) == (1.5, expected.audio.digest)


def test_named_start_column_replaces_the_others(load_manifest):
    rows = ["audio,text,begin,onset,stop", "long.wav,x,1,2,4"]
    with pytest.raises(DataError, match="begin, onset"):
        load_manifest(*rows)
    assert get_durations(load_manifest(*rows, columns={"offset": "onset"})) == [2]
    assert get_durations(load_manifest(*rows, columns={"offset": ""})) == [10]


@pytest.mark.parametrize("header", ["begin_time,end_time", "start,end"])
@pytest.mark.parametrize("audio", [True, False])
def test_presegmented_files_are_used_whole(load_manifest, tmp_path, header, audio):
    rows = ["a.wav,x,0.1,1.1", "b.wav,y,731.2,733.21"]
    recordings = load_manifest(f"audio,text,{header}", *rows, audio=audio)
    assert [utterance.audio.digest for utterance in recordings] == [
        hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in ("a.wav", "b.wav")
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["audio,text,begin_time,end_time", "a.wav,x,50,51", "long.wav,y,2,3"], "row 2: .*outside"),
        (["audio,text,begin_time,end_time", "long.wav,x,2000,3500"], "outside"),
        (["audio,text,begin,end", "long.wav,x,2s,3s"], "not a time in seconds"),
        (["audio,text,begin,end", "long.wav,x,50,51"], "outside"),
        (["audio,text,offset,duration", "a.wav,x,50,1"], "outside"),
        (["audio,text,start_sample,end_sample", "long.wav,x,1,8"], "not a time in seconds"),
    ],
)
def test_inconsistent_times_are_an_error(load_manifest, rows, message):
    with pytest.raises(DataError, match=message):
        load_manifest(*rows)


def test_one_unsegmented_file_among_many_is_an_error(load_manifest, write_wav):
    for index in range(30):
        write_wav(f"{index}.wav", np.zeros(8_000))
    rows = [f"{index}.wav,x,{100 + index},{100.5 + index}" for index in range(30)]
    with pytest.raises(DataError, match=r"(?s)has 1 problem.*row 2: "):
        load_manifest("audio,text,begin_time,end_time", "long.wav,y,2,3", *rows)


@pytest.mark.parametrize(
    ("names", "expected"), [(["a.wav", "b.wav"], [1, 2]), (["long.wav", "long.wav"], [1.25, 2])]
)
def test_audio_feature_is_cut_only_if_it_contains_the_segments(tmp_path, names, expected):
    audio = [{"bytes": (tmp_path / name).read_bytes(), "path": name} for name in names]
    dataset = datasets.Dataset.from_dict(
        {"audio": audio, "text": ["x", "y"], "begin_time": [0.5, 6.0], "end_time": [1.75, 8.0]}
    )
    assert get_durations(ad.load_recordings(dataset)) == expected


@pytest.mark.parametrize(
    ("names", "ids"),
    [(["a", "b"], ["a", "b"]), (["long", "long"], ["long@3.000-4.000", "long@5.000-7.000"])],
)
def test_ids_do_not_depend_on_the_audio(load_manifest, tmp_path, names, ids):
    rows = ["audio,text,begin_time,end_time", f"{names[0]}.wav,x,3,4", f"{names[1]}.wav,y,5,7"]
    assert [utterance.id for utterance in load_manifest(*rows)] == ids
    for path in tmp_path.glob("*.wav"):
        path.unlink()
    assert [utterance.id for utterance in load_manifest(*rows, audio=False)] == ids


def test_real_utterances_are_cut_from_their_concatenation(
    load_manifest, write_wav, real_utterances
):
    first, second = (utterance.audio.samples() for utterance in real_utterances)
    write_wav("long.wav", np.concatenate([first, second]))
    boundary, end = len(first) / 16_000, (len(first) + len(second)) / 16_000
    rows = [f"long.wav,x,0,{boundary}", f"long.wav,y,{boundary},{end}"]
    recordings = load_manifest("audio,text,begin_time,end_time", *rows)
    assert np.array_equal(recordings[0].audio.samples(), first)
    assert np.array_equal(recordings[1].audio.samples(), second)


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("begin,end", "100000,101000", "200000,202000"),
        ("start_sample,end_sample", "16000,32000", "0,32000"),
        ("begin_time,end_time", "100,100.6", "200,202"),
        ("offset_ms", "0", "200000"),
        ("begin_time,end_time", "N/A,N/A", "-,-"),
        ("start_timestamp,duration", "2024-01-01T10:00:00,0.5", "2024-01-01T10:00:01,0.5"),
    ],
)
def test_whole_files_keep_their_ids_and_digests(load_manifest, header, first, second):
    recordings = load_manifest(f"audio,text,{header}", f"a.wav,x,{first}", f"b.wav,y,{second}")
    expected = load_manifest("audio,text", "a.wav,x", "b.wav,y")
    assert [(u.id, u.audio.digest) for u in recordings] == [
        (u.id, u.audio.digest) for u in expected
    ]


def test_offset_without_end_extends_to_end_of_file(load_manifest):
    assert get_durations(load_manifest("audio,text,offset_ms", "long.wav,x,2000")) == [8]


def test_placeholder_time_is_blank(load_manifest):
    rows = ["audio,text,begin_time,end_time", "a.wav,x,N/A,N/A", "long.wav,y,2,3.5"]
    assert get_durations(load_manifest(*rows)) == [1, 1.5]


def test_times_are_validated_only_if_audio_or_ids_need_them(load_manifest):
    rows = ["audio,text,start_frame,end_frame", "long.wav,x,100,300"]
    assert [utterance.id for utterance in load_manifest(*rows, audio=False)] == ["long"]
    with pytest.raises(DataError, match="not a time in seconds"):
        load_manifest(*rows, "long.wav,y,300,500", audio=False)
