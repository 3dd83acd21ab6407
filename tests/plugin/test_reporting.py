import re
from collections import Counter

TIMINGS = re.compile(r"RTFx [\d,.]+; latency median [\d.]+ s, p95 [\d.]+ s|\d{4}-\d\d-\d\d")
HOOK = """
def pytest_asrdiff_report(report, config):
    with open("hook.log", "a") as log:
        print(type(report).__name__, hasattr(config, "workerinput"), len(report.scores), file=log)
"""


def test_xdist_gives_the_same_report_and_shares_the_work(project):
    project.write_file("conftest.py", HOOK)
    run = [
        "--asr=a=py:fakes:logged,b=py:fakes:substitute_words,c=py:fakes:kitten",
        "--asr-cache=off",
    ]
    reports = []
    for workers in ("-n0", "-n2"):
        result, report = project.run_with_report(*run, workers, subprocess=True)
        result.assert_outcomes(passed=2, failed=2)
        result.stdout.fnmatch_lines(["asrdiff plan:", "*ASR report*", "b: * findings*"])
        del report["speeds"], report["provenance"]["date"]
        output_directory = project.path / "out"
        assert all((output_directory / f["audio"]).is_file() for f in report["findings"])
        files_with_timings = ("report.json", "index.html", "summary.md", "asrdiff-manifest.json")
        files = {
            p: p.read_bytes()
            for p in output_directory.rglob("*.*")
            if p.name not in files_with_timings
        }
        texts = [
            TIMINGS.sub("", (output_directory / name).read_text())
            for name in files_with_timings[1:3]
        ]
        reports.append((report, files, texts))
    assert reports[0] == reports[1]
    assert reports[0][0]["findings"]
    assert (project.path / "hook.log").read_text() == "Report False 3\n" * 2


def test_no_utterance_is_transcribed_twice_under_xdist(project):
    project.write_file(
        "test_mine.py",
        "import pytest, pytest_asrdiff as ad\n"
        "@pytest.mark.parametrize('n', range(4))\n"
        "def test_all(asr, tts, corpus, n): ad.assert_heard(asr, tts.speak_all(corpus))\n",
    )
    result, report = project.run_with_report(
        "--asr=py:fakes:logged", "--asr-limit=9", "-n2", subprocess=True
    )
    result.assert_outcomes(passed=4)
    calls = Counter((project.path / "calls.log").read_text().splitlines())
    assert list(calls.values()) == [1] * 9
    assert report["scores"][0]["utterances"] == 9
    assert report["work"] == {"synthesized": 9, "transcribed": 9, "cache_hits": 0}


def test_python_backends_are_cached_between_runs_only_with_a_version(project):
    def count_transcribed():
        return project.run_with_report("--asr=x=py:fakes:perfect", "--asr-limit=5")[1]["work"][
            "transcribed"
        ]

    assert [count_transcribed(), count_transcribed()] == [5, 5]
    project.write_file("pyproject.toml", "[tool.asrdiff.asr.x]\nversion = '1'")
    assert [count_transcribed(), count_transcribed()] == [5, 0]
    project.write_file("pyproject.toml", "[tool.asrdiff.asr.x]\nversion = '2'")
    assert count_transcribed() == 5


def test_a_nondeterministic_backend_is_reported(project):
    project.run("--asr=x=py:fakes:append_timestamp").stdout.fnmatch_lines(
        ["Note: x is not repeatable*"]
    )


def test_a_report_that_cant_be_written_fails_the_run(project):
    project.write_file("out", "a file")
    result = project.run("--asr=py:fakes:perfect", "--asr-report=out")
    assert result.ret != 0
    assert "--asr-report=" in result.stdout.str() + result.stderr.str()


def test_progress_is_plain_lines_off_a_terminal(project):
    output = project.run("--asr=x=py:fakes:perfect", subprocess=True).stdout.str()
    assert "asrdiff: Transcribing with x: 60/60 utterances" in output
    assert "\r" not in output
    assert "\x1b" not in output


def test_terminal_escapes_in_a_transcript_stay_text(project):
    project.write_file("noisy.py", "def transcribe(samples): return 'the \\x1b[2J door'")
    project.write_file("corpus.txt", "the red door")
    run = [
        "--asr=py:noisy:transcribe,py:fakes:perfect",
        "--asr-corpus=corpus.txt",
        "--asr-max-wer=0",
    ]
    output = project.run(*run, "--asr-normalizer=none").stdout.str()
    assert "\\x1b[2J" in output
    assert "\x1b" not in output
