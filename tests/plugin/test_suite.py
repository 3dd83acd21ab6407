import shlex

import pytest

BOTH = "--asr=good=py:fakes:perfect,kitten=py:fakes:kitten"
USES_PLUGIN = """
import pytest_asrdiff as ad
def test_command(asr, tts):
    ad.assert_heard(asr, tts("turn off the kitchen lights"))
"""


def test_suite_runs_in_an_empty_directory(project):
    result, report = project.run_with_report(BOTH, "--asr-limit=400")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["asrdiff plan:", "*utterances*sentences of the built-in corpus", '*"kitchen" -> "kitten"*']
    )
    assert [(s["asr"], s["set"], s["errors"]) for s in report["scores"]] == [
        ("good", "corpus", 0),
        ("kitten", "corpus", 2),
    ]
    assert [(f["asr"], f["words"], f["confirmed"]) for f in report["findings"]] == [
        ("kitten", ["kitchen"], True)
    ] * 2
    assert report["complete"]
    assert (report["schema"], report["gates"], report["bias"], report["probes"]) == (1, [], [], [])


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("empty", "The transcript is empty for 60 of 60 utterances"),
        ("delete_last_word", "The last word is deleted"),
        ("delete_first_word", "The first word is deleted"),
        ("append_phrase", 'Extra words are appended*"thanks for watching"'),
        ("constant", "The transcript is identical*thank you"),
        ("substitute_words", "Substitutions dominate*sample rate"),
    ],
)
def test_a_broken_asr_fails_with_its_symptom(project, fault, symptom):
    result = project.run(f"--asr=py:fakes:{fault}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*{symptom}*", "*audio: *.wav", "*Repeat with: pytest *"])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise_error", "RuntimeError: out of memory*fakes.py:"),
        ("raise_system_exit", "SystemExit"),
        ("skip_test", "Skipped: no GPU"),
        ("return_none", "None, which is not text"),
    ],
)
def test_a_backend_error_names_the_utterance(project, fault, cause):
    project.write_file("corpus.txt", "Open the door.\n")
    result, report = project.run_with_report(f"--asr=x=py:fakes:{fault}", "--asr-corpus=corpus.txt")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f'*x failed on "Open the door." spoken by fake (*.wav)*{cause}*'])
    assert (report["scores"], report["complete"]) == ([], False)


def test_a_single_asr_gets_a_note_on_corroboration(project):
    result = project.run("--asr=py:fakes:perfect")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*needs a corroborating ASR*"])


def test_a_users_corpus_has_no_default_limits(project):
    project.write_file("corpus.txt", "the kitchen door\nmy kitchen floor\n")
    run = [BOTH, "--asr-corpus=corpus.txt"]
    project.run(*run).assert_outcomes(passed=3)
    project.run(*run, "--asr-max-wer=30%").assert_outcomes(passed=2, failed=1)
    project.write_file("pyproject.toml", "[tool.asrdiff]\nmax-witnessed = 0.3\n")
    project.run(*run).assert_outcomes(passed=2, failed=1)


@pytest.mark.parametrize(
    ("test_file", "args", "passed"),
    [
        ("def test_other(): pass", [], 2),
        ("def test_other(): pass", ["test_mine.py::test_other"], 1),
        ("def test_other(): pass", ["--asr-suite=never"], 1),
        ("def test_other(): pass", ["--asr-suite=only"], 1),
        ("def test_other(): pass", ["-k", "accuracy"], 1),
        ("def test_other(): pass", ["-m", "not asr"], 1),
        ("def test_other(): pass", ["-o", "python_functions=check_*"], 1),
        (USES_PLUGIN, [], 1),
        (USES_PLUGIN, ["--asr-suite=always"], 2),
    ],
)
def test_when_the_suite_is_added(project, test_file, args, passed):
    project.write_file("test_mine.py", test_file)
    project.run("--asr=py:fakes:perfect", *args).assert_outcomes(passed=passed)


def test_requesting_the_suite_without_an_asr_is_an_error(project):
    result = project.run("--asr-suite=only")
    result.assert_outcomes(errors=1)


def test_last_failed_reruns_built_in_and_user_tests(project):
    project.write_file("test_mine.py", "def test_bad(): assert False\ndef test_good(): pass")
    run = ["--asr=py:fakes:empty,py:fakes:perfect"]
    project.run(*run).assert_outcomes(failed=3, passed=2)
    project.run(*run, "--lf").assert_outcomes(failed=3)


@pytest.mark.parametrize("test_file", ["", USES_PLUGIN])
def test_the_printed_command_repeats_that_test(project, test_file):
    project.write_file("sub directory/test_mine.py", test_file)
    result = project.run("--asr", "py:fakes:empty,py:fakes:perfect", "-k", "not differential")
    command = result.stdout.str().partition("Repeat with: ")[2].splitlines()[0]
    rerun = project.run(*shlex.split(command)[1:], fake_voices=False)
    rerun.assert_outcomes(failed=1)


def test_junit_has_the_built_in_tests(project):
    project.run("--asr=py:fakes:empty", "--junitxml=junit.xml")
    assert "The transcript is empty" in (project.path / "junit.xml").read_text()
