"""What --asr-update rejects and keeps, and baseline files of earlier releases."""

import json
import shutil
import stat
from pathlib import Path

import fakes
import pytest

from pytest_asrdiff.types import to_wav

FIXTURES = Path(__file__).parent / "fixtures"
RUN = ["--asr=prod=column:hyp", "--asr-data=data.csv", "--asr-baseline=asr.json"]
WORDS = "please turn the kitchen lights off before you leave today".split()  # noqa: SIM905


def write_data(project, error_count, row_count=100):
    """1,000 words by default, so each error is 0.1 pp."""
    reference, hypothesis = " ".join(WORDS), " ".join(["blah", *WORDS[1:]])
    rows = [
        f"u{n},{reference},{hypothesis if n < error_count else reference}" for n in range(row_count)
    ]
    project.write_file("data.csv", "\n".join(["id,text,hyp", *rows]))


def update_baseline(project, error_count, flag="--asr-update", row_count=100):
    write_data(project, error_count, row_count)
    return project.run(*RUN, flag)


def read_history(project):
    return json.loads((project.path / "asr.json").read_text())["asrs"]["prod"]["history"]


def test_a_much_worse_model_is_recorded_only_by_force(project):
    update_baseline(project, 30)
    saved = (project.path / "asr.json").read_bytes()
    rejected = update_baseline(project, 100)
    assert rejected.ret == pytest.ExitCode.TESTS_FAILED
    rejected.stdout.fnmatch_lines(["*10.00%*3.00%*--asr-update=force*"])
    assert (project.path / "asr.json").read_bytes() == saved

    assert update_baseline(project, 100, "--asr-update=force").ret == 0
    assert update_baseline(project, 100).ret == 0
    assert [(row["errors"], row["words"], row["wer"]) for row in read_history(project)] == [
        (30, 1000, 0.03),
        (100, 1000, 0.1),
    ]


def test_updates_within_the_margin_cannot_drift_past_it(project):
    exit_codes = [update_baseline(project, errors).ret for errors in (30, 32, 34, 36, 20, 24, 27)]
    assert exit_codes == [0, 0, 0, 1, 0, 0, 1]
    assert [row["errors"] for row in read_history(project)] == [30, 32, 34, 20, 24]


def test_the_best_model_is_remembered_through_a_change_of_data(project):
    update_baseline(project, 30)
    update_baseline(project, 34)
    assert update_baseline(project, 34, row_count=110).ret == 0
    assert update_baseline(project, 37, row_count=110).ret == pytest.ExitCode.TESTS_FAILED


def test_a_reused_id_does_not_switch_the_comparison_off(project):
    update_baseline(project, 0)
    write_data(project, 50)
    text = (project.path / "data.csv").read_text()
    project.write_file("data.csv", text[: text.index("u99,")] + "u99,call my sister,call my sister")
    project.run(*RUN, "--asr-update").stdout.fnmatch_lines(["*--asr-update=force*"])


def test_new_ids_do_not_switch_the_comparison_off(project):
    update_baseline(project, 0)
    write_data(project, 50)
    project.write_file("data.csv", (project.path / "data.csv").read_text().replace("\nu", "\nv2-"))
    project.run(*RUN, "--asr-update").stdout.fnmatch_lines(["*5.00%*0.00%*--asr-update=force*"])


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_an_update_keeps_the_permissions(project, mode):
    update_baseline(project, 30)
    (project.path / "asr.json").chmod(mode)
    assert update_baseline(project, 20).ret == 0
    assert len(read_history(project)) == 2
    assert stat.S_IMODE((project.path / "asr.json").stat().st_mode) == mode


@pytest.mark.parametrize("content", ["id,text\na,hello\n", '{"text": "a"}\n{"text": "b"}\n', "[1]"])
def test_another_file_is_not_taken_for_a_damaged_baseline(project, content):
    write_data(project, 0)
    project.write_file("asr.json", content)
    message = project.get_usage_error(*RUN, "--asr-update=force")
    assert "not a baseline file" in message
    assert "delete" not in message.lower()
    assert (project.path / "asr.json").read_text() == content


@pytest.mark.parametrize(
    ("name", "arguments", "same", "worse", "baseline_wer"),
    [
        ("transcripts", ["--asr-data=int8-loop.csv"], "column:old", "column:int8", 0.197),
        (
            "recordings",
            ["--asr-data=audio.csv"],
            "py:fakes:kitten",
            "py:fakes:substitute_words",
            0.2,
        ),
        (
            "synthetic",
            ["--asr-corpus=corpus.txt"],
            "py:fakes:kitten",
            "py:fakes:substitute_words",
            0.2,
        ),
    ],
)
def test_a_version_1_file_gates_and_migrates(project, name, arguments, same, worse, baseline_wer):
    shutil.copy(FIXTURES / "int8-loop.csv", project.path)
    texts = [f"open the kitchen door {'x' * n}" for n in range(1, 13)]
    for index, text in enumerate(texts):
        project.write_file(f"{index}.wav", to_wav(fakes.voice(text)))
    project.write_file(
        "audio.csv", "audio,text\n" + "".join(f"{i}.wav,{t}\n" for i, t in enumerate(texts))
    )
    project.write_file("corpus.txt", "\n".join(texts))
    path = Path(shutil.copy(FIXTURES / "release-0.1.0" / f"{name}.json", project.path / "asr.json"))
    original = json.loads(path.read_text())
    assert original["version"] == 1

    def run_gate(spec):
        (gate,) = project.run_with_report(
            f"--asr=prod={spec}", "--asr-baseline=asr.json", *arguments
        )[1]["gates"]
        assert gate["baseline_wer"] == pytest.approx(baseline_wer, abs=0.001)
        return gate["verdict"]

    assert (run_gate(same), run_gate(worse)) == ("pass", "fail")
    update = [f"--asr=prod={worse}", "--asr-baseline=asr.json", *arguments]
    assert project.run(*update, "--asr-update").ret == pytest.ExitCode.TESTS_FAILED
    assert json.loads(path.read_text()) == original

    assert project.run(*update, "--asr-update=force").ret == 0
    section = json.loads(path.read_text())["asrs"]["prod"]
    assert [row["spec"] for row in section["history"]] == [same, worse]
    assert section["history"][0]["wer"] == pytest.approx(baseline_wer, abs=0.001)
    assert [entry.get("best", entry["heard"]) for entry in section["utterances"]] == [
        entry["heard"] for entry in original["asrs"]["prod"]["utterances"]
    ]


def test_a_model_that_recognises_nothing_is_neither_recorded_nor_passed(project):
    rows = (f"u{n},{' '.join(WORDS)}," for n in range(20))
    project.write_file("data.csv", "\n".join(["id,text,hyp", *rows]))
    assert project.run(*RUN, "--asr-update").ret == pytest.ExitCode.TESTS_FAILED
    assert not (project.path / "asr.json").exists()
    assert project.run(*RUN, "--asr-update=force").ret == 0
    assert project.run_with_report(*RUN)[1]["gates"][0]["verdict"] == "fail"
