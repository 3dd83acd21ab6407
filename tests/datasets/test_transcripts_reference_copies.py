"""Hypotheses never come from the references, although an ASR may be perfect."""

import csv
import json

import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.errors import AsrdiffError

ROWS = [
    {"audio_filepath": "a.wav", "duration": 1, "speaker": "ann", "text": "open the door"},
    {"audio_filepath": "b.wav", "duration": 2, "speaker": "bob", "text": "close the window"},
]
KEYED_LINES = "a open the door\nb close the window\n"


def format_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(autouse=True)
def data_files(project):
    project.write_file("m.jsonl", format_jsonl(ROWS))
    project.write_file("kaldi/text", KEYED_LINES)
    project.write_file("kaldi/wav.scp", "a a.wav\nb b.wav\n")
    project.write_file("libri/1/2/1-2.trans.txt", KEYED_LINES)


def count_errors(project, *args):
    (score,) = project.run_with_report(*args)[1]["scores"]
    return score["errors"]


@pytest.mark.parametrize(
    ("data", "references"),
    [("m.jsonl", "m.jsonl"), ("kaldi", "kaldi/text"), ("libri", "libri/1/2/1-2.trans.txt")],
)
@pytest.mark.parametrize("alias", ["path", "symlink", "copy"])
def test_reference_file_is_rejected(project, data, references, alias):
    original = project.path / references
    path = project.path / f"hyp{original.suffix}"
    if alias == "symlink":
        path.symlink_to(original)
    elif alias == "copy":
        path.write_text(original.read_text(), newline="\r\n")
    else:
        path = f"kaldi/../{references}"
    assert "references" in project.get_usage_error(f"--asr=recorded:{path}", f"--asr-data={data}")


@pytest.mark.parametrize(
    "content",
    [
        format_jsonl(ROWS[::-1]),
        format_jsonl([*ROWS, ROWS[0] | {"audio_filepath": "c.wav"}]),
        format_jsonl(row | {"audio_filepath": f"/data/{row['audio_filepath']}"} for row in ROWS),
        format_jsonl(row | {"snr": 20} for row in ROWS),
        "path,speaker,sentence\na.wav,ann,open the door\nb.wav,bob,close the window\n",
    ],
)
def test_rewritten_manifest_is_rejected(project, content):
    project.write_file("hyp.txt", content)
    args = ["--asr=recorded:hyp.txt", "--asr-data=m.jsonl", "--asr-limit=1"]
    assert "references" in project.get_usage_error(*args)


def test_sidecar_is_rejected(project):
    project.write_file("clips/a.wav", b"")
    project.write_file("clips/a.txt", "open the door")
    project.get_usage_error("--asr=recorded:clips/a.txt", "--asr-data=clips")
    project.get_usage_error("--asr=column:text", "--asr-data=clips")


def test_prediction_column_of_the_manifest_is_read(project):
    project.write_file(
        "m.jsonl", format_jsonl(row | {"pred_text": "open the door"} for row in ROWS)
    )
    args = ["--asr=recorded:m.jsonl", "--asr-data=m.jsonl"]
    assert count_errors(project, *args) == 2
    assert "references" in project.get_usage_error(*args, "--asr-columns=text=pred_text")


@pytest.mark.parametrize(
    ("data", "name", "content"),
    [
        ("m.jsonl", "hyp.txt", KEYED_LINES),
        ("m.jsonl", "hyp.csv", "id,text\na,open the door\nb,close the window\n"),
        ("m.jsonl", "hyp.csv", "id,hyp\na,open the door\nb,close the window\n"),
        ("m.jsonl", "m.jsonl", format_jsonl(row | {"pred_text": row["text"]} for row in ROWS)),
        ("kaldi", "hyp.trn", "open the door (a)\nclose the window (b)\n"),
        ("kaldi", "hyp.csv", "id,hypothesis\na,open the door\nb,close the window\n"),
    ],
)
def test_perfect_asr_is_accepted(project, data, name, content):
    project.write_file(name, content)
    assert count_errors(project, f"--asr=recorded:{name}", f"--asr-data={data}") == 0


def test_output_in_the_manifest_layout_is_accepted_on_any_sample(project):
    project.write_file("hyp.jsonl", format_jsonl([ROWS[0], ROWS[1] | {"text": "close the"}]))
    args = ["--asr=recorded:hyp.jsonl", "--asr-data=m.jsonl", "--asr-limit=1"]
    assert {count_errors(project, *args, f"--asr-seed={seed}") for seed in range(4)} == {0, 1}


@pytest.mark.parametrize(
    ("header", "column"),
    [
        ("text,normalized_text", "text"),
        ("raw_transcription,transcription", "raw_transcription"),
        ("reference,text", "reference"),
        ("text,sentence", "text"),
    ],
)
def test_second_column_of_references_is_rejected(project, header, column):
    project.write_file("data.csv", f"{header}\nopen the door,open the door\n")
    args = [f"--asr=column:{column}", "--asr-data=data.csv"]
    assert "references" in project.get_usage_error(*args)
    (other,) = set(header.split(",")) - {column}
    assert count_errors(project, *args, f"--asr-columns=text={other}") == 0


@pytest.mark.parametrize("spec", ["column:text", "recorded:{}/m.jsonl"])
def test_api_rejects_references(project, spec):
    asr = ad.load_asr(spec.format(project.path))
    with pytest.raises(AsrdiffError, match="references"):
        asr.transcribe_all(ad.load_recordings("m.jsonl", audio=False))


def test_real_output_is_accepted_and_real_references_are_not(project, shared):
    with (shared / "transcripts" / "librispeech-test-clean.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for name, column in {"m": "text", "copy": "text", "s5": "s5"}.items():
        lines = ({"id": row["id"], "speaker": row["speaker"], "text": row[column]} for row in rows)
        project.write_file(f"{name}.jsonl", format_jsonl(lines))
    args = ["--asr-data=m.jsonl", "--asr-normalizer=none"]
    assert count_errors(project, "--asr=recorded:s5.jsonl", *args) == 1042
    assert "references" in project.get_usage_error("--asr=recorded:copy.jsonl", *args)


def test_input_manifest_is_rejected_against_its_output(project):
    project.write_file("out.jsonl", format_jsonl(row | {"pred_text": "open"} for row in ROWS))
    assert "references" in project.get_usage_error("--asr=recorded:m.jsonl", "--asr-data=out.jsonl")


@pytest.mark.parametrize("prefix", ["a ", "id,text\na,"])
def test_long_copy_of_ids_and_texts_is_rejected(project, prefix):
    text = "open the door " * 400
    project.write_file("data.csv", f"id,speaker,text\na,ann,{text}\n")
    project.write_file("hyp.txt", f"{prefix}{text}\n")
    assert "references" in project.get_usage_error("--asr=recorded:hyp.txt", "--asr-data=data.csv")


@pytest.mark.parametrize(
    ("header", "spec"),
    [("text,raw_text", "column:raw_text"), ("normalized_text,text", "recorded:data.csv")],
)
def test_variant_name_is_rejected_only_with_the_same_words(project, header, spec):
    args = [f"--asr={spec}", "--asr-data=data.csv"]
    if spec.startswith("recorded"):
        args.append("--asr-columns=text=normalized_text")
    project.write_file("data.csv", f"id,{header}\na,open the door,open a drawer\n")
    assert count_errors(project, *args) == 2
    for texts in ("open gate twenty one,Open gate 21.", "打 开 门,打开门。"):
        project.write_file("data.csv", f"id,{header}\na,{texts}\n")
        assert "references" in project.get_usage_error(*args)


def test_two_columns_for_one_role_are_rejected(project):
    project.write_file("data.csv", "a,b,hyp\nopen it,close it,open it\n")
    args = ["--asr=column:hyp", "--asr-data=data.csv", "--asr-columns=text=a"]
    assert "'a' and 'b'" in project.get_usage_error(*args, "--asr-columns=text=b")
    assert count_errors(project, *args, "--asr-columns=text=a") == 0


def test_projection_of_a_spelling_variant_is_rejected(project):
    project.write_file("data.csv", "id,text,raw_text\na,open the door,Open the door.\n")
    project.write_file("hyp.csv", "id,raw_text\na,Open the door.\n")
    assert "references" in project.get_usage_error("--asr=recorded:hyp.csv", "--asr-data=data.csv")
