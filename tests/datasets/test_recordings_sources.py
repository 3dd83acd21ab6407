import gc
import pickle

import datasets
import numpy as np
import pyarrow
import pytest

from pytest_asrdiff.audio import files as audio_files
from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.recordings import read_recordings
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.types import to_wav


def make_wav(seconds=1.0):
    return to_wav(np.full(round(seconds * 16_000), 0.25, np.float32))


@pytest.fixture
def read_source(tmp_path):
    def read_source(files=(), source=".", **options):
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_recordings(source, DataOptions(base_directory=tmp_path, **options))

    return read_source


def summarize_recordings(recordings):
    return [(u.id, u.text, len(u.audio.samples()) / 16_000) for u in recordings]


def test_all_row_errors_are_reported_together(read_source):
    manifest = (
        "audio,text,offset\nok.wav,a,\ngone.wav,b,\nempty.wav,c,\ncut.wav,d,\nok.wav,e,5\n,f,\nx\n"
    )
    with pytest.raises(DataError) as error_info:
        read_source(
            {"m.csv": manifest, "ok.wav": make_wav(), "empty.wav": b"", "cut.wav": make_wav()[:-2]}
        )
    reasons = ["no such file", "0 bytes", "truncated", "outside", "no audio path", "1 cell"]
    lines = str(error_info.value).splitlines()[1:]
    for number, (line, reason) in enumerate(zip(lines, reasons, strict=True), start=3):
        assert f"m.csv row {number}: " in line
        assert reason in line


def test_only_the_sample_is_checked(read_source):
    manifest = "audio,text\n" + "".join(f"{number}.wav,x\n" for number in range(9))
    with pytest.raises(DataError, match="has 2 problems"):
        read_source({"m.csv": manifest}, limit=2)


def test_cache_skips_decoding_until_the_bytes_change(read_source, monkeypatch):
    class FakeCache(dict):
        read, write = dict.get, dict.__setitem__

    cache = FakeCache()
    read_source({"a.wav": make_wav(0.5), "a.txt": "x"}, duration_cache=cache)
    with monkeypatch.context() as patch:
        patch.delattr(audio_files, "measure_duration")
        assert read_source(duration_cache=cache)[0].audio.seconds == 0.5
    with pytest.raises(DataError, match="truncated"):
        read_source({"a.wav": make_wav(0.5)[:-100]}, duration_cache=cache)


KALDI = {
    "data/test/text": "u1 one\nu2 two\n",
    "data/test/wav.scp": "r1 audio/long one.wav\n",
    "data/test/segments": "u1 r1 0 0.5\nu2 r1 1 -1\n",
    "data/test/utt2spk": "u1 s1\nu2 s2\n",
    "data/test/spk2gender": "s1 f\n",
    "data/test/utt2noise": "u1 cafe\n",
    "audio/long one.wav": make_wav(3),
}


def test_kaldi_with_segments_and_labels(read_source):
    recordings = read_source(KALDI, "data/test")
    assert summarize_recordings(recordings) == [("u1", "one", 0.5), ("u2", "two", 2)]
    first = recordings[0]
    assert (first.speaker, first.metadata["gender"], first.metadata["noise"]) == ("s1", "f", "cafe")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text", "u1 one\n", "segments row 2: has no reference"),
        ("text", "u1 one\nu2 two\nu3 x\n", 'text row 3: "u3" is not in segments'),
        ("text", "u1 one\nu2 two\nu1 x\n", "text row 3: .* in row 1"),
        ("wav.scp", "r2 a.wav\n", '"r1" is not in wav.scp'),
        ("wav.scp", "r1 touch ran |\n", "wav.scp row 1: .*piped command"),
    ],
)
def test_invalid_kaldi_directory_is_rejected(read_source, name, content, message):
    with pytest.raises(DataError, match=message):
        read_source(KALDI | {f"data/test/{name}": content}, "data/test")


def test_sidecar_text_files(read_source):
    files = {
        "a.WAV": make_wav(),
        "a.txt": "one\nmore\n",
        "s/b.wav": make_wav(2),
        "s/b.wav.txt": "two",
    }
    files |= {"README.txt": "notes", "._a.WAV": "a resource fork"}
    assert summarize_recordings(read_source(files)) == [("a", "one more", 1), ("b", "two", 2)]
    with pytest.raises(DataError, match=r"(?s)c.wav: has no reference.*d.txt: has no audio"):
        read_source({"c.wav": make_wav(), "d.txt": "four"})


def test_librispeech_reports_unmatched_audio_and_text(read_source):
    files = {"x/7/9/7-9.trans.txt": "7-9-0 A\n7-9-1 B\n", "x/7/9/7-9-0.wav": make_wav()}
    with pytest.raises(DataError, match=r"(?s)row 2: .*no such file.*7-9-2.wav: has no reference"):
        read_source(files | {"x/7/9/7-9-2.wav": make_wav()})


def test_librispeech_tree_has_labels(read_source):
    files = {"dev/7/9/7-9.trans.txt": "7-9-0 A B\n", "dev/7/9/7-9-0.wav": make_wav(2)}
    recordings = read_source(files)
    assert summarize_recordings(recordings) == [("7-9-0", "A B", 2)]
    labels = [recordings[0].metadata[column] for column in ("speaker", "chapter", "subset")]
    assert labels == ["7", "9", "dev"]


def test_common_voice_paths_are_relative_to_clips(read_source):
    manifest = "client_id\tpath\tsentence\tlocale\ns1\ta.wav\tHallo\tde\n"
    recordings = read_source({"validated.tsv": manifest, "clips/a.wav": make_wav(2)})
    assert summarize_recordings(recordings) == [("a", "Hallo", 2)]
    assert (recordings[0].speaker, recordings[0].language) == ("s1", "de")


@pytest.mark.parametrize("name", ["wav.scp", "text"])
def test_kaldi_file_selects_its_directory(read_source, name):
    assert [u.id for u in read_source(KALDI, f"data/test/{name}")] == ["u1", "u2"]


def test_several_manifests_are_listed(read_source):
    with pytest.raises(DataError, match=r"dev.tsv, test.csv\. "):
        read_source(
            {"dev.tsv": "path\tsentence\n", "test.csv": "audio,text\n", "times.csv": "clip,ms\n"}
        )


def test_an_audiofolder_keeps_ids_as_text(read_source):
    files = {"test/a.wav": make_wav(), "test/metadata.csv": "file_name,id,text\na.wav,0049,nan\n"}
    with pytest.raises(DataError, match="several splits: test, train"):
        read_source(files | {"train/metadata.csv": ""})
    assert summarize_recordings(read_source(split="test")) == [("0049", "nan", 1)]


@pytest.mark.parametrize("source", ["calls/mnifest", "cals/manifest.csv", "./cals/x", "cals"])
def test_mistyped_path_is_not_a_hub_id(read_source, source):
    with pytest.raises(DataError, match=r"no such file or directory\. "):
        read_source({"calls/manifest.csv": ""}, source)


def make_dataset(seconds=(1, 2, 3), texts=("a", "b", "c")):
    features = datasets.Features(
        audio=datasets.Audio(),
        id=datasets.Value("int32"),
        text=datasets.Value("string"),
        gender=datasets.ClassLabel(names=["male", "female"]),
    )
    columns = {
        "audio": [{"bytes": make_wav(length), "path": "same.wav"} for length in seconds],
        "id": [1, 1, 2],
        "text": list(texts),
        "gender": [1, 0, -1],
    }
    return datasets.Dataset(pyarrow.table(columns, schema=features.arrow_schema))


@pytest.mark.parametrize("layout", ["object", "stream", "saved", "splits", "parquet", "repository"])
def test_dataset_formats_give_the_same_utterances(read_source, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    dataset, source, options = make_dataset(), tmp_path / "data", {}
    if layout in ("object", "stream"):
        source = dataset if layout == "object" else dataset.to_iterable_dataset()
    elif layout == "saved":
        dataset.save_to_disk(source)
    elif layout == "parquet":
        dataset.to_parquet(source := tmp_path / "data.parquet")
    else:
        options = {"split": "test"}
        splits = datasets.DatasetDict(train=dataset.select([0]), test=dataset)
        if layout == "splits":
            splits.save_to_disk(source)
        for name, split in splits.items() if layout == "repository" else ():
            split.to_parquet(source / "data" / f"{name}-00000-of-00001.parquet")
        with pytest.raises(DataError, match="several splits: test, train"):
            read_source(source=source)
    recordings = read_source(source=source, **options)
    assert summarize_recordings(recordings) == [("1", "a", 1), ("1", "b", 2), ("2", "c", 3)]
    assert [u.metadata.get("gender") for u in recordings] == ["female", "male", None]
    unpickled = pickle.loads(pickle.dumps(recordings[0].audio))
    assert (
        unpickled.digest
        == read_source({"f/a.wav": make_wav(), "f/a.txt": "a"}, "f")[0].audio.digest
    )


@pytest.mark.parametrize("needs_audio", [True, False])
def test_embedded_audio_with_two_references_is_ambiguous(read_source, needs_audio):
    with pytest.raises(DataError, match="row 3: has the same audio as dataset row 1"):
        read_source(source=make_dataset(seconds=(1, 2, 1)), needs_audio=needs_audio)


def test_a_limit_stops_a_stream(read_source):
    def generate_rows():
        for number in range(2_000):
            yield {"id": number, "text": "x"}
        raise AssertionError("the stream was read to its end")

    stream = datasets.IterableDataset.from_generator(generate_rows)
    recordings = read_source(source=stream, limit=3, needs_audio=False)
    assert (len(recordings), recordings.name) == (3, "dataset (first 1,000 rows)")


def test_spool_is_deleted_with_its_last_reference(read_source, tmp_path):
    make_dataset().to_parquet(tmp_path / "a.parquet")
    audio = read_source(source="a.parquet")[0].audio
    gc.collect()
    path = audio.encoded.get_content()
    assert path.exists()
    del audio
    gc.collect()
    assert not path.parent.exists()


def test_audio_can_be_optional(read_source, tmp_path):
    make_dataset().to_parquet(tmp_path / "a.parquet")
    assert read_source(source="a.parquet", needs_audio=None)[0].audio.seconds == 1
    assert read_source({"m.csv": "id,text\na,b\n"}, "m.csv", needs_audio=None)[0].audio is None
    with pytest.raises(DataError, match="no such file"):
        read_source({"m.csv": "audio,text\na.wav,b\n"}, "m.csv", needs_audio=None)


def test_a_loaded_data_set_has_no_revision(read_source):
    with pytest.raises(SettingError, match="--asr-data-revision=v2"):
        read_source(source=make_dataset(), revision="v2")


@pytest.mark.parametrize(
    ("source", "utterance_count", "speaker_count"),
    [
        ("librispeech", 100, 10),
        ("formats", 8, 3),
        ("speechocean", 96, 48),
        ("speechocean/wav.scp", 96, 48),
        ("layouts/LibriSpeech", 4, 1),
    ],
)
def test_public_data(read_source, shared, source, utterance_count, speaker_count):
    recordings = read_source(source=shared / source)
    assert (len(recordings), len({u.speaker for u in recordings})) == (
        utterance_count,
        speaker_count,
    )


def test_public_common_voice(read_source, shared):
    sentences = [utterance.text for utterance in read_source(source=shared / "commonvoice")]
    assert len(sentences) == 100
    assert 'This value is called the trace of "A".' in sentences
    assert {u.language for u in read_source(source=shared / "multilingual")} == {"de", "zh-CN"}


def test_public_piped_kaldi(read_source, shared):
    with pytest.raises(DataError, match="piped command"):
        read_source(source=shared / "layouts" / "kaldi-piped")


def test_other_binary_columns_are_ignored(read_source, tmp_path):
    from pyarrow import parquet

    columns = {
        "audio": pyarrow.array([make_wav()], pyarrow.binary()),
        "text": pyarrow.array(["hello"]).dictionary_encode(),
        "md5": pyarrow.array([b"\xff" * 16], pyarrow.binary(16)),
        "mark": pyarrow.array([b"\xff"]).dictionary_encode(),
    }
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    (utterance,) = read_source(source="a.parquet")
    assert (utterance.metadata, utterance.audio.seconds) == ({"text": "hello"}, 1)
