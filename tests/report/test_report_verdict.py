import pytest

IMPORTS = "import os, signal, pytest, pytest_asrdiff as ad\n"
GOOD = "def test_good(asr, tts): ad.assert_heard(asr, tts('open the door'))\n"
MEASURES = "def test_it(asr, tts):\n    result = ad.measure_heard(asr, tts('the kitchen'))\n"


@pytest.mark.parametrize(
    ("tests", "exit_code", "verdict", "expected"),
    [
        (GOOD, 0, "pass", "Passed: 1 of 1 test."),
        (MEASURES, 0, "pass", "though 1 result that no test enforces fell short"),
        (MEASURES + "    assert result.wer == 0", 1, "fail", "test_it[k-fake]: AssertionError"),
        (
            GOOD + "def test_other(): assert 0, 'private'",
            1,
            "fail",
            "; test_other: AssertionError.",
        ),
        (GOOD + "def test_skip(asr): pytest.skip()", 0, "pass", "1 did not run"),
        ("def test_skip(asr): pytest.skip()", 0, "empty", "Nothing was measured"),
        ("def test_other(): pass", 0, "empty", "Nothing was measured"),
        (GOOD + "def test_bad(asr): asr.transcribe('no.wav')", 1, "partial", "ended in an error"),
        (GOOD + "def test_bad(no_such_fixture): pass", 1, "partial", "ended in an error"),
        (GOOD + "def test_exit(): pytest.exit('', returncode=0)", 0, "partial", "cut short"),
        (GOOD + "def test_broken(:", 2, "partial", "could not be collected"),
        (
            "def test_gate(asr, tts):\n"
            "    baseline = ad.load_asr('py:fakes:perfect')\n"
            "    ad.assert_no_regression(asr, tts.speak_all(['a kitchen', 'a b']), "
            "baseline=baseline)",
            1,
            "inconclusive",
            "Inconclusive: 1 of 1 test could not decide; test_gate[k-fake]: k measured worse",
        ),
    ],
)
def test_the_verdict_agrees_with_pytest(project, tests, exit_code, verdict, expected):
    project.write_file("test_mine.py", IMPORTS + tests)
    result, report = project.run_with_report("--asr=k=py:fakes:kitten", "--asr-suite=never")
    outcome = report["outcome"]
    assert (result.ret, outcome["exit_code"], outcome["verdict"]) == (exit_code, exit_code, verdict)
    assert expected in outcome["sentence"]
    assert outcome["sentence"] in result.stdout.str()
    assert outcome["headline"] in (project.path / "out" / "summary.md").read_text()
    assert f'class="verdict {verdict}"' in (project.path / "out" / "index.html").read_text()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupted_run_reports_what_it_measured(project, name):
    project.write_file(
        "test_mine.py", f"{IMPORTS}{GOOD}{MEASURES}    signal.raise_signal(signal.{name})"
    )
    project.write_file("conftest.py", "import signal; signal.signal(2, signal.default_int_handler)")
    result, report = project.run_with_report("--asr=k=py:fakes:kitten", subprocess=True)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert (report["complete"], report["outcome"]["verdict"]) == (False, "partial")
    assert report["scores"][0]["utterances"] == 2


@pytest.mark.parametrize(
    "conftest",
    [
        "def pytest_sessionfinish(session): session.exitstatus = 1",
        "def pytest_asrdiff_report(): raise ConnectionError('no dashboard')",
    ],
)
def test_a_run_failed_by_a_hook_is_not_a_pass(project, conftest):
    project.write_file("conftest.py", conftest)
    project.write_file("test_mine.py", IMPORTS + GOOD)
    result, report = project.run_with_report("--asr=py:fakes:perfect")
    assert result.ret == report["outcome"]["exit_code"] == 1
    assert report["outcome"]["verdict"] != "pass"
