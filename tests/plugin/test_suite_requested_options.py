"""A check that an option requests reaches a verdict, or the run fails."""

import pytest

BASELINE = "--asr-baseline=asr.json"
GOOD, BAD = "--asr=prod=py:fakes:perfect", "--asr=prod=py:fakes:substitute_words"
OTHER_TEST = "def test_other(asr): pass\n"
USER_GATE = """
import pytest_asrdiff as ad
def test_update(asr, tts, corpus, asr_baseline):
    ad.assert_no_regression(asr, tts.speak_all(corpus), baseline=asr_baseline)
"""


@pytest.fixture
def recorded(project):
    project.run(GOOD, BASELINE, "--asr-update")
    return project


def test_the_gate_is_added_beside_tests_that_dont_take_the_baseline(recorded):
    recorded.write_file("test_mine.py", OTHER_TEST)
    recorded.run(BAD, BASELINE).assert_outcomes(passed=1, failed=1)
    recorded.run(BAD, BASELINE, "test_mine.py::test_other").assert_outcomes(passed=1, failed=1)
    recorded.write_file("pyproject.toml", "[tool.asrdiff]\nbaseline = 'asr.json'")
    recorded.run(BAD).assert_outcomes(passed=1, failed=1)
    assert recorded.run(BAD, "test_mine.py::test_other").ret == 0


def test_a_users_gate_replaces_the_built_in_gate(project):
    project.write_file("test_mine.py", USER_GATE)
    project.run(GOOD).assert_outcomes(errors=1)
    project.run(GOOD, BASELINE, "--asr-update").assert_outcomes(passed=1)
    assert project.run(GOOD, BASELINE).ret == 0
    project.run(BAD, BASELINE).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("tests", "args"),
    [
        (OTHER_TEST, ["-k", "other"]),
        (OTHER_TEST, ["-k", "other", "-n2"]),
        (OTHER_TEST, ["--asr-suite=never"]),
        ("def test_takes_and_ignores(asr, asr_baseline): pass", []),
        ("import pytest\n@pytest.mark.skip\ndef test_gate(asr, asr_baseline): pass", []),
    ],
)
def test_a_gate_with_no_verdict_fails_the_run(recorded, tests, args):
    recorded.write_file("test_mine.py", tests)
    result = recorded.run(BAD, BASELINE, *args, subprocess="-n2" in args)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["ERROR: --asr-baseline asks for a check*"])


def test_listing_tests_needs_no_verdict(recorded):
    assert recorded.run(GOOD, BASELINE, "--collect-only").ret == 0


def test_a_gate_without_an_asr_is_an_error(recorded):
    recorded.run(BASELINE).assert_outcomes(errors=1)


SKIPPED_GATE = "import pytest\n@pytest.mark.skip\ndef test_gate(asr, asr_baseline): pass\n"
REFERENCE = "open the door now"
ROWS = "id,text,old,new,accent,age\n" + "".join(
    f"{n},{REFERENCE},{REFERENCE},{REFERENCE if n % 4 else 'shut a window'},"
    f"{'ab'[n % 2]},{'young' if n % 4 else 'old'}\n"
    for n in range(40)
)
DATA, OLD, NEW = "--asr-data=data.csv", "--asr=prod=column:old", "--asr=prod=column:new"


@pytest.fixture
def table(project):
    project.write_file("data.csv", ROWS)
    project.write_file("terms.txt", "door\nwindow\n")
    project.run(OLD, DATA, BASELINE, "--asr-update")
    return project


@pytest.mark.parametrize("gate", [[], [BASELINE]])
@pytest.mark.parametrize(
    ("flags", "test"),
    [
        (["--asr-max-wer=0.1"], "accuracy"),
        (["--asr-max-ragged=0"], "accuracy"),
        (["--asr-max-witnessed=0", "--asr=column:old"], "differential"),
        (["--asr-min-recall=1", "--asr-keywords=terms.txt"], "keywords"),
        (["--asr-max-insertions=0", "--asr-keywords=terms.txt"], "keywords"),
    ],
)
def test_a_limit_adds_its_test_to_the_users_tests(table, flags, test, gate):
    table.run("--asr=column:old", DATA, BASELINE, "--asr-update")
    table.write_file("test_mine.py", OTHER_TEST)
    result = table.run(NEW, DATA, *flags, *gate)
    result.stdout.fnmatch_lines([f"FAILED *test_{test}*"])
    result.stdout.no_fnmatch_line("ERROR: *")


@pytest.mark.parametrize(
    ("flag", "test"),
    [("--asr-max-broken=0", "metamorphic"), ("--asr-max-increase=0", "robustness")],
)
def test_a_relations_limit_adds_its_test(project, flag, test):
    project.write_file("test_mine.py", OTHER_TEST)
    result = project.run(GOOD, flag, "--collect-only", "-q", relations=True)
    result.stdout.fnmatch_lines([f"*test_{test}*"])


@pytest.mark.parametrize(
    ("flag", "fix"),
    [
        ("--asr-max-witnessed", "two or more ASRs"),
        ("--asr-max-broken", "without --asr-data"),
        ("--asr-max-increase", "an ASR that runs a model"),
        ("--asr-margin", "add --asr-baseline"),
    ],
)
def test_a_limit_that_nothing_can_check_fails_the_run(table, flag, fix):
    result = table.run(OLD, DATA, f"{flag}=0.1", relations=True)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([f"ERROR: {flag} asks for a check*{fix}*"])


def test_an_inapplicable_config_limit_is_a_note_when_flags_select_the_inputs(table):
    table.write_file("pyproject.toml", "[tool.asrdiff]\nmax-witnessed = 0.1")
    result = table.run(OLD, DATA, relations=True)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*`max-witnessed` in * was not checked*"])


def test_unused_data_is_a_note_unless_it_is_missing(table):
    table.run(OLD, DATA).stdout.no_fnmatch_line("*No test used --asr-data*")
    table.write_file("test_mine.py", OTHER_TEST)
    unused, missing = table.run(GOOD, DATA), table.run(GOOD, "--asr-data=gone.csv")
    assert (unused.ret, missing.ret) == (0, 1)
    unused.stdout.fnmatch_lines(["*No test used --asr-data*"])
    missing.stdout.fnmatch_lines(["ERROR: *--asr-data*no file or directory *gone.csv*"])


@pytest.mark.parametrize(
    ("args", "is_whole_run"),
    [([], True), (["."], True), (["-k", "test"], False), (["test_mine.py"], False)],
)
def test_a_configured_gate_requires_a_verdict_only_in_a_whole_run(recorded, args, is_whole_run):
    recorded.write_file("test_mine.py", SKIPPED_GATE + OTHER_TEST)
    recorded.write_file("pyproject.toml", "[tool.asrdiff]\nbaseline = 'asr.json'")
    result = recorded.run(BAD, *args, relations=True)
    assert result.ret == is_whole_run
    assert ("ERROR: `baseline` in [tool.asrdiff] asks for" in result.stdout.str()) == is_whole_run
    update = recorded.run(BAD, *args, "--asr-update", relations=True)
    assert update.ret == pytest.ExitCode.TESTS_FAILED
    update.stdout.fnmatch_lines(["ERROR: --asr-update recorded nothing*"])


def test_a_run_with_a_failed_test_writes_no_baseline(table):
    saved = (table.path / "asr.json").read_text()
    result = table.run(NEW, DATA, BASELINE, "--asr-update", "--asr-max-wer=0.1")
    result.stdout.fnmatch_lines(["Baseline: not written, as a test failed*"])
    assert (table.path / "asr.json").read_text() == saved


@pytest.mark.parametrize(
    "arguments", ["by='Accent'", "by='age'", "keywords=['door']", "keywords='now'"]
)
def test_group_and_keyword_arguments_add_to_the_flags(table, arguments):
    table.write_file(
        "test_mine.py",
        "import pytest_asrdiff as ad\ndef test_gate(asr, recordings, asr_baseline):\n"
        f"    ad.assert_no_regression(asr, recordings, baseline=asr_baseline, {arguments})",
    )
    run = [DATA, BASELINE, "--asr-group=accent", "--asr-keywords=terms.txt"]
    assert table.run(OLD, *run).ret == 0
    result, report = table.run_with_report(NEW, *run)
    names = [part["name"].lower() for part in report["gates"][0]["slices"]]
    assert names.count("accent=a") == 1
    assert ("age=old" in names) == ("age" in arguments)
    assert "keywords" in report["gates"][0]["failed_metrics"]
    result.stdout.fnmatch_lines(['*keywords*"door"*'])
