import pytest

from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.recordings import read_recordings
from pytest_asrdiff.datasets.transcripts import read_transcripts
from pytest_asrdiff.errors import DataError


@pytest.fixture
def read_texts(tmp_path):
    def read_texts(name, content):
        (tmp_path / name).write_bytes(content.encode())
        return read_transcripts(tmp_path / name).texts

    return read_texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("text", "\ufeff0049  start, now\r\n\r\nb\r\n"),
        ("h.trn", "start, now (0049)\n(b)\n"),
        ("h.txt", "start, now (0049)\n (b)\n"),
        ("h.tsv", "0049\tstart, now\nb\t\n"),
        ("h.tsv", '"0049"\t"start, now"\n"b"\t""\n'),
        ("h.txt", "my clips/0049.wav\tstart, now\nmy clips\\b.WAV\t\n"),
        ("h.tsv", "ID\tText\tconfidence\n0049\tstart, now\t0.9\nb\t\t0\n"),
        ("h.csv", "id;text;hyp\n0049;reference;start, now\nb;reference;\n"),
        (
            "h.json",
            '{"audio_filepath": "/x/0049.wav", "text": "reference", "pred_text": "start, now"}\n'
            '{"audio_filepath": "/x/b.wav", "text": "reference", "pred_text": ""}\n',
        ),
    ],
)
def test_formats_give_the_same_hypotheses(read_texts, name, content):
    assert read_texts(name, content) == {"0049": "start, now", "b": ""}


def test_segments_get_the_ids_of_their_manifest(read_texts, tmp_path):
    row = (
        '{"audio_filepath": "a.wav", "offset": %s, "duration": 1, "text": "x", "pred_text": "%s"}\n'
    )
    transcripts = read_texts("out.json", row % (0, "one") + row % (1.5, "two"))
    recordings = read_recordings(tmp_path / "out.json", DataOptions(needs_audio=False))
    assert [transcripts[utterance.id] for utterance in recordings] == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text", "a one\na two\n", "row 2: .* in row 1"),
        ("text", "\n", "has no transcripts"),
        ("text", "\x1b[32ma one\n", "escape codes"),
        ("h.trn", "one (a)\ntwo\n", "row 2: has no id"),
        ("h.tsv", "a\tone\t0.9\n", "row 1: has 3 cells"),
        ("h.jsonl", '{"id": "a", "hyp": null}\n', "row 1: has no hyp"),
        ("h.csv", "id,hyp,prediction\na,b,c\n", "hyp, prediction"),
        ("h.csv", "id,text,v2\na,turn it off,turn it of\n", "text, v2"),
        ("h.csv", "id,reference\na,turn it off\n", "no hypothesis column"),
    ],
)
def test_invalid_file_is_rejected(read_texts, name, content, message):
    with pytest.raises(DataError, match=message):
        read_texts(name, content)
