"""Rows that name one channel of their audio file."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.types import from_wav

FIXTURES = Path(__file__).parent / "fixtures" / "channel-column"
LEFT, RIGHT, MIX, MONO = 0.125, 0.25, 0.1875, 0.5


@pytest.fixture(autouse=True)
def audio_files(write_wav):
    signs = np.resize([1, -1], 32_000)
    write_wav("call.wav", LEFT * signs, RIGHT * signs)
    write_wav("array.wav", LEFT * signs, RIGHT * signs, MONO * signs)
    write_wav("mono.wav", MONO * signs)


def get_amplitudes(recordings):
    return [float(utterance.audio.samples()[0]) for utterance in recordings]


def format_rows(name, *channels):
    rows = (f"{name};text {index};{channel}" for index, channel in enumerate(channels))
    return ["audio;text;channel", *rows]


@pytest.mark.parametrize("manifest", ["one-side.jsonl", "both-sides.jsonl"])
def test_each_side_is_transcribed_cached_and_gated(project, manifest):
    shutil.copytree(FIXTURES, project.path, dirs_exist_ok=True)
    project.write_file(
        "pyproject.toml", "[tool.asrdiff.asr.x]\nspec = 'py:tone:transcribe'\nversion = 1"
    )
    args = [f"--asr-data={manifest}", "-k", "accuracy"]
    for _ in ("uncached", "cached"):
        (score,) = project.run_with_report(*args)[1]["scores"]
        assert score["errors"] == 0 < score["words"]
    project.run(args[0], "--asr-baseline=asr.json", "--asr-update", "-k", "regression")
    entries = json.loads((project.path / "asr.json").read_text())["asrs"]["x"]["utterances"]
    assert len({entry["audio"] for entry in entries}) == 2
    assert all(entry["heard"] == entry["said"] for entry in entries)


@pytest.mark.parametrize(
    "channels",
    [
        ("0", "1"),
        ("1", "2"),
        ("1.0", "2.0"),
        ("A", "b"),
        ("Left", "right"),
        ("L", "R"),
        ("ch1", "ch2"),
        ("[0]", "[1]"),
    ],
)
@pytest.mark.parametrize("audio", [True, False])
def test_conventions_select_the_same_channels(load_manifest, channels, audio):
    recordings = load_manifest(*format_rows("call.wav", *channels, ""), audio=audio)
    assert get_amplitudes(recordings) == [LEFT, RIGHT, MIX]
    assert len({u.audio.digest for u in recordings}) == len({u.id for u in recordings}) == 3
    assert recordings[1].audio.path is None
    assert pickle.loads(pickle.dumps(recordings[1].audio)).samples()[0] == RIGHT


def test_ids_do_not_depend_on_the_spelling(load_manifest):
    recordings = load_manifest(*format_rows("call.wav", "0.0", "right"))
    assert [utterance.id for utterance in recordings] == ["call#0", "call#B"]


@pytest.mark.parametrize(("value", "expected"), [("B", RIGHT), ("UC4a-Gbdw7vOaccHmFo40b9g", MIX)])
def test_channel_id_may_be_metadata(load_manifest, value, expected):
    recordings = load_manifest("audio,text,channel_id", f"call.wav,x,{value}")
    assert get_amplitudes(recordings) == [expected]


@pytest.mark.parametrize("channels", [("0", "1"), ("1", "2")])
def test_sampling_keeps_the_numbering(load_manifest, channels):
    rows = format_rows("call.wav", *channels)
    samples = [load_manifest(*rows, limit=1, seed=seed)[0] for seed in range(6)]
    assert {(u.text, *get_amplitudes([u])) for u in samples} == {
        ("text 0", LEFT),
        ("text 1", RIGHT),
    }


@pytest.mark.parametrize(
    ("name", "channels", "message"),
    [
        ("call.wav", ["1"], '"1" is ambiguous'),
        ("call.wav", ["2"], '"2" is ambiguous'),
        ("array.wav", ["1", "2"], '"1" is ambiguous'),
        ("call.wav", ["0", "2"], 'row 3: .*"2"'),
        ("call.wav", ["C"], '"C"'),
        ("call.wav", ["agent"], '"agent"'),
        ("array.wav", ["[0, 1]"], "only some"),
        ("mono.wav", ["A", "B"], "mono"),
        ("call.wav", ["A", "left"], "same audio"),
    ],
)
def test_unresolvable_channel_is_an_error(load_manifest, name, channels, message):
    with pytest.raises(DataError, match=message):
        load_manifest(*format_rows(name, *channels))


def test_ambiguous_channel_blocks_only_the_audio(load_manifest):
    rows = format_rows("call.wav", "1")
    (utterance,) = load_manifest(*rows, audio=False)
    with pytest.raises(DataError, match="channel"):
        utterance.audio.samples()
    assert get_amplitudes(load_manifest(*rows, columns={"channel": ""})) == [MIX]


@pytest.mark.parametrize("audio", [True, False])
@pytest.mark.parametrize(
    ("name", "channel"),
    [
        *(("mono.wav", channel) for channel in ("phone", "0", "1", "B")),
        *(("call.wav", channel) for channel in ("", "N/A", "stereo", "[0, 1]")),
    ],
)
def test_digest_is_unchanged_without_a_selection(load_manifest, tmp_path, name, channel, audio):
    """Version 0.1.0 wrote these digests into baseline files."""
    file_digest = hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
    segment_digest = hashlib.sha256(f"{file_digest}:8000:16000".encode()).hexdigest()
    rows = [f"{name};one;{channel};;", f"{name};two;{channel};0.5;0.5"]
    recordings = load_manifest("audio;text;channel;offset;duration", *rows, audio=audio)
    assert [u.audio.digest for u in recordings] == [file_digest, segment_digest]
    assert [u.id for u in recordings] == [name[:4], f"{name[:4]}@0.500-1.000"]


@pytest.mark.parametrize("layout", ["jsonl", "dataset"])
def test_channel_lists(tmp_path, layout):
    columns = {"audio": [str(tmp_path / "call.wav")] * 3, "text": ["a", "b", "c"]}
    source = datasets.Dataset.from_dict(columns | {"channel": [[0], [1], [0, 1]]})
    if layout == "jsonl":
        source.to_json(source := tmp_path / "manifest.jsonl")
    assert get_amplitudes(ad.load_recordings(source)) == [LEFT, RIGHT, MIX]


KALDI = {"text": "u1 one\nu2 two\n", "wav.scp": "r1 call.wav\nr2 call.wav\n"}
SEGMENTS = {"segments": "u1 r1 0 1\nu2 r2 0 1\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (SEGMENTS | {"reco2file_and_channel": "r1 call B\nr2 call A\n"}, [RIGHT, LEFT]),
        (SEGMENTS | {"reco2file_and_channel": "r1 call 1\nr2 call 2\n"}, [LEFT, RIGHT]),
        ({"segments": "u1 r1 0 1 1\nu2 r2 1 2 1\n"}, [RIGHT, RIGHT]),
        (
            {
                "wav.scp": "u1 call.wav\nu2 mono.wav\n",
                "reco2file_and_channel": "u1 call 1\nu2 other B\n",
            },
            [LEFT, MONO],
        ),
    ],
)
def test_kaldi_channels(tmp_path, files, expected):
    for name, content in (KALDI | files).items():
        (tmp_path / name).write_text(content)
    assert get_amplitudes(ad.load_recordings(tmp_path)) == expected


def test_kaldi_recording_needs_a_channel(tmp_path):
    for name, content in (KALDI | SEGMENTS | {"reco2file_and_channel": "r1 call A\n"}).items():
        (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match='"r2" has no channel'):
        ad.load_recordings(tmp_path)


def test_recorded_transcripts_are_matched_by_channel(project):
    header = "audio,offset,duration,channel,text"
    project.write_file("data.csv", f"{header}\nc.wav,0,1,0,open it\nc.wav,0,1,1,close the door\n")
    project.write_file("hyp.csv", f"{header}\nc.wav,0,1,1,close the\nc.wav,0,1,0,open it\n")
    (score,) = project.run_with_report("--asr=recorded:hyp.csv", "--asr-data=data.csv")[1]["scores"]
    assert (score["errors"], score["deletions"]) == (1, 1)


def test_real_speakers_are_separated(load_manifest, write_wav, real_utterances):
    sides = [utterance.audio.samples() for utterance in real_utterances]
    sides = [samples[: min(map(len, sides))] for samples in sides]
    write_wav("call.wav", *sides)
    recordings = load_manifest(*format_rows("call.wav", "A", "B"))
    assert np.array_equal([utterance.audio.samples() for utterance in recordings], sides)


@pytest.mark.parametrize("column", ["channel_idx", "channel_number", "channelId", "Chan No"])
def test_other_names_select_channels_despite_a_label(load_manifest, column):
    rows = [f"audio,text,{column}", "call.wav,x,0", "call.wav,y,1"]
    assert get_amplitudes(load_manifest(*rows, "mono.wav,z,agent")) == [LEFT, RIGHT, MONO]
    with pytest.raises(DataError, match=r'row 4: .*"agent"'):
        load_manifest(*rows, "array.wav,z,agent")


def test_channel_counts_select_nothing(load_manifest):
    rows = ["audio,text,channel", "call.wav,x,2", "mono.wav,y,1"]
    with pytest.raises(DataError, match=r"row 2: .*channel counts"):
        load_manifest(*rows)
    assert get_amplitudes(load_manifest(*rows, "array.wav,z,1")) == [RIGHT, MONO, LEFT]


def test_report_audio_is_the_channel_alone(project, tmp_path):
    rows = [f"{tmp_path}/call.wav,{side},open {side},open {side},close it" for side in "AB"]
    project.write_file("data.csv", "\n".join(["audio,channel,text,x,y", *rows]))
    _, report = project.run_with_report("--asr=column:x,column:y", "--asr-data=data.csv")
    paths = [project.path / "out" / finding["audio"] for finding in report["findings"]]
    amplitudes = [from_wav(path.read_bytes())[0] for path in paths]
    assert amplitudes == pytest.approx([LEFT, RIGHT], abs=1e-3)
