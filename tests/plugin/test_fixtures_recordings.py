"""--asr-data through the plugin, with planted faults and with published transcripts."""

import fakes
import pytest

from pytest_asrdiff.types import to_wav

TABLE = (
    "id,speaker,text,old,new\n"
    "0049,ann,take the aspirin,take the aspirin,take the aspen\n"
    "0050,bob,no aspirin today,no aspirin today,no aspen today\n"
    "0051,bob,a cup of tea,a cup of tea,a cup of aspirin\n"
)
NO_TORCH = """
import sys
def pytest_asrdiff_report(report):
    print("torch imported:", "torch" in sys.modules)
"""


def test_published_counts_without_torch(project, shared):
    project.write_file("conftest.py", NO_TORCH)
    result, report = project.run_with_report(
        "--asr=column:b1,column:b2,column:s5",
        f"--asr-data={shared}/transcripts/librispeech-test-clean.csv",
        "--asr-normalizer=none",
        subprocess=True,
    )
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["*torch imported: False"])
    assert [(s["set"], s["words"], s["errors"], s["unit"]) for s in report["scores"]] == [
        ("recordings", 52576, errors, "speaker") for errors in (1921, 1467, 1042)
    ]


def test_recorded_transcripts_dont_import_torch(project, transcripts_path):
    project.write_file("conftest.py", NO_TORCH)
    flags = ["--asr=column:wav2vec,column:wav2vec_int8", f"--asr-data={transcripts_path}"]
    result, report = project.run_with_report(*flags, subprocess=True)
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["*torch imported: False"])
    scores = [(score["errors"], score["unit"]) for score in report["scores"]]
    assert scores == [(672, "speaker"), (736, "speaker")]


def test_a_finding_is_confirmed_by_another_speaker_of_the_same_text(project):
    project.write_file(
        "data.csv", TABLE + "0052,bob,take the aspirin,take the aspirin,take the asp\n"
    )
    result, report = project.run_with_report("--asr=column:old,column:new", "--asr-data=data.csv")
    result.stdout.fnmatch_lines(["*holds for these speakers only*"])
    assert [(f["words"], f["confirmed"]) for f in report["findings"]] == [
        (["aspirin"], True),
        (["aspirin"], True),
        (["aspirin"], False),
        (["tea"], False),
    ]


def test_a_transcript_file_must_cover_every_utterance(project):
    project.write_file("data.csv", TABLE)
    run = ["--asr=recorded:hyp.txt", "--asr-data=data.csv"]
    project.write_file("hyp.txt", "0049 take the aspirin\n0051 a cup of tea\n")
    assert "no transcript for data.csv row 3 (0050)" in project.get_usage_error(*run)
    project.write_file("hyp.txt", "0049 take the aspirin\n0050\n0051 a cup of tea\n")
    (score,) = project.run_with_report(*run)[1]["scores"]
    assert (score["errors"], score["deletions"]) == (3, 3)


def test_duplicate_ids_cannot_share_a_recorded_transcript(project):
    project.write_file("data.csv", "id,audio,text\n7,a.wav,red door\n7,b.wav,red door\n")
    project.write_file("hyp.txt", "7 red door\n")
    assert "share an id" in project.get_usage_error("--asr=recorded:hyp.txt", "--asr-data=data.csv")


def test_missing_audio_stops_the_run_before_any_transcription(project):
    project.write_file("good.wav", to_wav(fakes.voice("red door")))
    project.write_file("data.csv", "audio,text\ngood.wav,red door\ngone.wav,blue door\n")
    result = project.run("--asr=py:fakes:logged", "--asr-data=data.csv")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*row 3*gone.wav*"])
    assert not (project.path / "calls.log").exists()


def test_the_fixture_requires_data_and_replaced_audio_is_transcribed_again(project):
    project.write_file(
        "test_mine.py",
        "import pytest_asrdiff as ad\n"
        "def test_all(asr, recordings): ad.assert_heard(asr, recordings)",
    )
    project.write_file(
        "pyproject.toml", "[tool.asrdiff.asr.x]\nspec = 'py:fakes:perfect'\nversion = 1"
    )
    project.run().assert_outcomes(errors=1)
    project.write_file("audio/a.txt", "red door")
    project.write_file("audio/a.wav", to_wav(fakes.voice("red door")))
    project.run("--asr-data=audio").assert_outcomes(passed=1)
    project.write_file("audio/a.wav", to_wav(fakes.voice("bed door")))
    project.run("--asr-data=audio").assert_outcomes(failed=1)


def test_excluded_rows_are_counted(project):
    project.write_file("data.csv", TABLE + "0052,bob,,hello,hello\n")
    run = ["--asr=column:old", "--asr-data=data.csv"]
    assert "--asr-blank" in project.run(*run).stderr.str()
    result, report = project.run_with_report(*run, "--asr-blank=unlabelled")
    result.stdout.fnmatch_lines(["Note: Left out of data.csv: 1 row*"])
    assert report["scores"][0]["errors"] == 0
    assert project.run_with_report(*run, "--asr-blank=no-speech")[1]["scores"][0]["insertions"] == 1


def test_the_language_reaches_the_normaliser(project):
    project.write_file("plain.csv", "text,heard\ner kommt um acht,kommt acht\n")
    project.write_file("tagged.csv", "text,heard,locale\ner kommt um acht,kommt acht,de\n")

    def count_errors(*args):
        return project.run_with_report("--asr=column:heard", *args)[1]["scores"][0]["errors"]

    assert count_errors("--asr-data=plain.csv") == 0
    assert count_errors("--asr-data=plain.csv", "--asr-language=de") == 2
    assert count_errors("--asr-data=tagged.csv") == 2
    assert count_errors("--asr-data=tagged.csv", "--asr-language=en") == 0


def test_keywords_are_reported_and_fail_only_past_a_limit(project):
    project.write_file("data.csv", TABLE)
    project.write_file("terms.txt", "Aspirin\ncup of tea\n")
    run = ["--asr=column:new", "--asr-data=data.csv", "--asr-keywords=terms.txt"]
    result, report = project.run_with_report(*run)
    result.assert_outcomes(passed=2)
    assert [
        (k["term"], k["said"], k["recall"], k["false_insertions"]) for k in report["keywords"]
    ] == [
        ("Aspirin", 2, 0, 1),
        ("cup of tea", 1, 0, 0),
    ]
    project.run(*run, "--asr-min-recall=90%").assert_outcomes(passed=1, failed=1)
    project.run(*run, "--asr-max-insertions=0").assert_outcomes(passed=1, failed=1)


def test_references_are_never_scored_against_themselves(project):
    project.write_file("data.csv", "id,text,heard\n1,hello there,hello\n")
    assert "references" in project.get_usage_error("--asr=column:text", "--asr-data=data.csv")
