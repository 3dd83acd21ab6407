import json
import subprocess
import sys

import pytest

from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.recordings import Recordings, read_recordings
from pytest_asrdiff.errors import DataError, SettingError

CLEAN_CSV = 'audio,text,speaker\nc/a.wav,"one, ""two""",0049\nc/b.wav,null,\n'


@pytest.fixture
def read_manifest(tmp_path):
    def read_manifest(content, name="m.csv", **options):
        (tmp_path / name).write_bytes(content.encode())
        return read_recordings(
            name, DataOptions(base_directory=tmp_path, **{"needs_audio": False} | options)
        )

    return read_manifest


def get_texts(recordings):
    return [utterance.text for utterance in recordings]


def format_jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        'sep=;\naudio;text;speaker\nc/a.wav;"one, ""two""";0049\nc/b.wav;null;\n',
        'audio\ttext\tspeaker\nc/a.wav\t"one, ""two"""\t0049\nc/b.wav\tnull\t\n',
        'audio\ttext\tspeaker\nc/a.wav\tone, "two"\t0049\nc/b.wav\tnull\t\n',
        CLEAN_CSV.replace("audio,text,speaker", " Audio , TEXT,Speaker"),
        "Calls, March,\n,,\n\n" + CLEAN_CSV.replace("\n", "\n\n,,\n"),
        CLEAN_CSV.replace("\n", ",,\n"),
        CLEAN_CSV.replace("c/", "c\\"),
        CLEAN_CSV + "audio,text,speaker\n",
        format_jsonl(
            {"audio_filepath": "c/a.wav", "text": 'one, "two"', "speaker": "0049"},
            {"audio_filepath": "c/b.wav", "text": "null", "speaker": None},
        ),
    ],
)
def test_dialects_give_the_same_utterances(read_manifest, tmp_path, content):
    assert [(u.id, u.text, u.speaker, u.audio.path) for u in read_manifest(content)] == [
        ("a", 'one, "two"', "0049", tmp_path / "c" / "a.wav"),
        ("b", "null", None, tmp_path / "c" / "b.wav"),
    ]


def test_source_location_has_the_line_number(read_manifest):
    recordings = read_manifest('Title\n\naudio,text,Age Group\na.wav,"x\ny",child\nb.wav,z,\n')
    assert [u.source_location for u in recordings] == ["m.csv row 4 (a)", "m.csv row 6 (b)"]
    assert recordings[0].metadata == {"audio": "a.wav", "text": "x\ny", "age_group": "child"}
    assert isinstance(recordings[:1], Recordings)
    assert repr(recordings) == "<2 recordings from m.csv>"


@pytest.mark.parametrize(
    "sentences", [['"Open', "plain", 'shut"'], ['"Whole."', "plain"], ['"Say" it', "plain"]]
)
def test_common_voice_quotes_are_literal(read_manifest, sentences):
    rows = "".join(f"s\t{index}.mp3\t{text}\t2\n" for index, text in enumerate(sentences))
    assert (
        get_texts(read_manifest("client_id\tpath\tsentence\tup_votes\n" + rows, "v.tsv"))
        == sentences
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\na,"one\nb,two\n', "row 2: a quote is not closed"),
        ('id,text\na,"one\nb,two\nc,three"\n', "row 2: an unclosed quote .* row 4"),
        ("id,text\na,one, two\n", "row 2: has 3 cells"),
        ("id,text,speaker\na,one,s\nb,two, too,\n", "row 3: has 4 cells"),
        ("id,text,speaker\na,one\n", "row 2: has 2 cells"),
        ("id,text,Text\na,b,c\n", 'two columns .*"text"'),
        ("text,sentence\na,b\n", "text, sentence.*--asr-columns=text="),
        ("a.wav,one\nb.wav,two\n", "no reference column"),
        ("a.wav,one\naudio,text\nb.wav,two\n", "row 1: .* looks like data"),
        ("id,text\n", "has no rows"),
        ("id,text\na,\n", "row 2: .*--asr-blank=no-speech.*--asr-blank=unlabelled"),
        ("id,text\na,ignore_time_segment_in_scoring\n", "excluded .*1 marked"),
        ("audio,text\na.wav,one\n./a.wav,two\n", "row 3: has the same audio as m.csv row 2"),
        ("audio,text,offset\na.wav,one,-1\n", 'row 2: the offset "-1"'),
        ('{"id": "a", "text": "x"}\n{"id": \n', "row 2: is not valid JSON"),
        ('{"id": "a", "text": "x", "text": "y"}\n', "row 1: .*two columns"),
        ('{"id": "a", "text": "x"}\n{"id": "b"}\n', "row 2: has no reference"),
    ],
)
def test_invalid_manifest_is_rejected(read_manifest, content, message):
    with pytest.raises(DataError, match=message):
        read_manifest(content)


def test_long_error_list_is_truncated(read_manifest):
    with pytest.raises(DataError, match=r"(?s)25 problems.*row 21:[^\n]*\n  and 5 more"):
        read_manifest("id,text\n" + "".join(f"{number},\n" for number in range(25)))


def test_roles_can_be_assigned_or_disabled(read_manifest):
    columns = {"text": "Said", "speaker": ""}
    (utterance,) = read_manifest("text,said,speaker\na,b,c\n", columns=columns)
    assert (utterance.id, utterance.text, utterance.speaker) == ("2", "b", None)
    with pytest.raises(SettingError, match="Did you mean 'text'"):
        read_manifest(CLEAN_CSV, columns={"txt": "text"})
    with pytest.raises(DataError, match="Its columns are: audio, text, speaker"):
        read_manifest(CLEAN_CSV, columns={"text": "said"})


def test_hypothesis_column_is_not_the_reference(read_manifest):
    options = {"hypothesis_columns": frozenset({"Transcript"})}
    assert get_texts(read_manifest("text,transcript\nsaid,\n", **options)) == ["said"]
    with pytest.raises(DataError, match="row 2: has no transcript"):
        read_manifest(
            format_jsonl({"text": "a", "transcript": ""}, {"text": "b", "transcript": None}),
            **options,
        )
    with pytest.raises(DataError, match="no such column"):
        read_manifest(CLEAN_CSV, **options)


def test_excluded_rows_are_counted(read_manifest):
    content = "id,text\na,one\nb,\nc,IGNORE_TIME_SEGMENT_IN_SCORING\na,one\n"
    assert get_texts(read_manifest(content, blank="no-speech")) == ["one", ""]
    assert read_manifest(content, blank="unlabelled").excluded_counts == {
        "unlabelled": 1,
        "marked ignore_time_segment_in_scoring": 1,
        "repeating an earlier row": 1,
    }


def test_similar_rows_are_not_duplicates(read_manifest):
    assert len(read_manifest("id,audio,text\n1,a.wav,x\n1,b.wav,x\n")) == 2
    assert len(read_manifest("text,hyp\nyes,yes\nyes,yes\n")) == 2


@pytest.mark.parametrize(
    ("header", "cells", "segment"),
    [
        ("offset;duration", "1,5;2", (1.5, 3.5)),
        ("start;end", "0:01.5;2", (1.5, 2)),
        ("duration;other", "2;x", (0, None)),
        ("start;other", "noon;x", (0, None)),
    ],
)
def test_time_columns_define_the_segment(read_manifest, header, cells, segment):
    (utterance,) = read_manifest(f"audio;text;{header}\na.wav;x;{cells}\n")
    assert (utterance.audio.start, utterance.audio.end) == segment


def test_json_numbers_keep_their_spelling(read_manifest):
    (utterance,) = read_manifest(
        '[\n {"id": 1.10, "text": 42, "noisy": true, "words": []}\n]', "m.json"
    )
    assert utterance.metadata == {"id": "1.10", "text": "42", "noisy": "true"}


def test_cell_may_exceed_the_csv_field_limit(read_manifest):
    assert len(read_manifest("id,text\na," + "word " * 50_000)[0].text) == 249_999


@pytest.mark.parametrize("header", ["id", "note"])
def test_sample_depends_on_seed_but_not_row_order(read_manifest, header):
    rows = [f"{number},text {number}\n" for number in range(50)]
    forward, backward, reseeded = (
        read_manifest(f"{header},text\n" + "".join(order), limit=5, seed=seed)
        for order, seed in ((rows, 0), (rows[::-1], 0), (rows, 1))
    )
    assert (len(forward), forward.total_count) == (5, 50)
    assert set(get_texts(forward)) == set(get_texts(backward)) != set(get_texts(reseeded))


def test_missing_audio_column_is_rejected(read_manifest):
    with pytest.raises(DataError, match="column:NAME"):
        read_manifest("id,text\na,b\n", needs_audio=True)


def test_dataset_option_is_rejected(read_manifest):
    with pytest.raises(SettingError, match=r"--asr-data-split=test .*split='test'"):
        read_manifest(CLEAN_CSV, split="test")


def test_text_only_manifest_imports_no_slow_library(tmp_path):
    (tmp_path / "m.csv").write_text(CLEAN_CSV)
    code = (
        "import sys; from pytest_asrdiff.datasets.recordings import *\n"
        "read_recordings('m.csv', DataOptions(needs_audio=False))\n"
        "assert not {'av', 'datasets', 'pyarrow', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("name", "value"), [("blank", "skip"), ("limit", 0)])
def test_invalid_option_names_the_parameter(name, value):
    with pytest.raises(SettingError, match=f"^{name}={value!r}"):
        DataOptions(**{name: value})
