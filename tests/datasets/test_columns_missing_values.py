"""Placeholders such as N/A in speaker and group columns."""

import csv

import datasets
import pytest

import pytest_asrdiff as ad

PLACEHOLDERS = ["N/A", "n.a.", "#N/A", "<NA>", "NaN", "null", "None", "-", "?", "\\N", "-1"]
PLACEHOLDERS += ["Unknown", "<unk>", "unknown_speaker", "anonymous"]
SPEAKERS = ["0", "N", "No", "Nancy", "unknown_3", "李"]


@pytest.mark.parametrize("layout", ["csv", "jsonl", "dataset", "kaldi"])
def test_placeholder_is_not_a_speaker(tmp_path, layout):
    speakers = PLACEHOLDERS + SPEAKERS
    ids = [f"u{index}" for index in range(len(speakers))]
    source = datasets.Dataset.from_dict({"id": ids, "text": ids, "speaker": speakers})
    if layout == "kaldi":
        for name, values in {"text": ids, "wav.scp": ids, "utt2spk": speakers}.items():
            (tmp_path / name).write_text("".join(map("{} {}\n".format, ids, values, strict=True)))
    elif layout != "dataset":
        (source.to_csv if layout == "csv" else source.to_json)(tmp_path / f"manifest.{layout}")
    recordings = ad.load_recordings(source if layout == "dataset" else tmp_path, audio=False)
    assert [u.speaker for u in recordings] == [None] * len(PLACEHOLDERS) + SPEAKERS
    assert [u.metadata["speaker"] for u in recordings] == speakers


def test_placeholder_speakers_give_the_interval_of_blank_ones(project):
    def get_score(placeholder):
        lines = [
            f"{placeholder if index % 3 else f's{index % 40}'},open the door,"
            f"{'open the door' if index % 40 > 9 else 'open'}\n"
            for index in range(480)
        ]
        project.write_file("data.csv", "speaker,text,hyp\n" + "".join(lines))
        (score,) = project.run_with_report("--asr=column:hyp", "--asr-data=data.csv")[1]["scores"]
        return score["unit"], score["interval"]

    assert get_score("N/A") == get_score("") != get_score("someone")


def test_placeholder_speakers_in_real_transcripts(project, shared):
    with (shared / "transcripts" / "librispeech-test-clean.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))[::5]

    def get_score(placeholder):
        lines = [
            f"{placeholder if index % 3 else row['speaker']},{row['text']},{row['b1']}\n"
            for index, row in enumerate(rows)
        ]
        project.write_file("data.csv", "speaker,text,hyp\n" + "".join(lines))
        (score,) = project.run_with_report("--asr=column:hyp", "--asr-data=data.csv")[1]["scores"]
        return score["unit"], score["interval"]

    assert get_score("N/A") == get_score("") != get_score("someone")


def test_none_is_a_group_label_but_unknown_is_not(project):
    labels = ["none", "cafe", "unknown", "?"]
    lines = [
        f"s{index},{labels[index % 4]},open door {index},open {index}\n" for index in range(80)
    ]
    project.write_file("data.csv", "speaker,noise,text,hyp\n" + "".join(lines))
    _, report = project.run_with_report(
        "--asr=column:hyp", "--asr-data=data.csv", "--asr-group=noise"
    )
    (bias,) = report["bias"]
    assert sorted(bias["groups"]) == ["cafe", "none"]
