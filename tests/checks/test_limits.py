"""The built-in suite's verdicts under default limits, and with no limit."""

import csv
import json

import pytest

COMMANDS = [f"turn {state} the {device}" for device in ("light", "fan") for state in ("on", "off")]
ENGLISH_ROWS = [("en", text, text) for text in COMMANDS * 10]
GERMAN_ROW = ("de", "guten morgen meine damen und herren", "thank you")


@pytest.fixture
def run_suite(project):
    """Run the built-in suite on (reference, hypothesis) pairs."""

    def run(pairs, *flags):
        rows = (
            json.dumps({"text": text, "hypothesis": hypothesis, "copy": text})
            for text, hypothesis in pairs
        )
        project.write_file("data.jsonl", "\n".join(rows))
        return project.run_with_report("--asr-data=data.jsonl", "--asr=m=column:hypothesis", *flags)

    return run


@pytest.fixture
def real_pairs(transcripts_path):
    """40 distinct references, each with wav2vec's hypothesis."""
    with transcripts_path.open(encoding="utf-8") as file:
        return list({row["text"]: row["wav2vec"] for row in csv.DictReader(file)}.items())[:40]


@pytest.mark.parametrize("fault", ["empty", "constant", "language", "ids", "long"])
def test_recognition_failure_fails_every_check(project, run_suite, real_pairs, fault):
    references, hypotheses = zip(*real_pairs, strict=True)
    hypotheses = {
        "empty": [""] * 40,
        "constant": ["it is one of the best in the world"] * 40,
        "language": [f"das ist der Satz Nummer {index}" for index in range(40)],
        "ids": hypotheses[1:] + hypotheses[:1],
        "long": [" ".join(references)] * 40,
    }[fault]
    project.write_file("terms.txt", "frequency")
    pairs = zip(references, hypotheses, strict=True)
    result, report = run_suite(pairs, "--asr=perfect=column:copy", "--asr-keywords=terms.txt")
    assert (result.ret, report["outcome"]["verdict"]) == (1, "fail")
    failures = {c["check"]: c["reason"] for c in report["checks"] if c["verdict"] == "fail"}
    assert failures == dict.fromkeys(
        ["accuracy", "differential", "keywords"], "recognition_failure"
    )
    assert "no limit" not in report["outcome"]["sentence"]


def test_constant_output_fails_on_a_small_vocabulary(run_suite):
    references = ["yes", "no"] * 20
    assert run_suite((text, "yes") for text in references)[0].ret == 1
    assert run_suite(zip(references, ["yes"] * 10 + references[10:], strict=True))[0].ret == 0


def test_a_run_with_no_limit_is_measured_and_not_passed(project, run_suite, real_pairs):
    result, report = run_suite(real_pairs, "--asr=perfect=column:copy")
    assert (result.ret, report["outcome"]["measured_only"]) == (0, True)
    assert {(check["limit"], check["reason"]) for check in report["checks"]} == {
        ("none", "measured")
    }
    documents = [(project.path / "out" / name).read_text() for name in ("summary.md", "index.html")]
    for text in (result.stdout.str(), *documents):
        assert "measured, no limit set" in text.lower() and "Passed" not in text
    result, report = run_suite(real_pairs, "--asr-max-wer=0.9")
    assert (result.ret, report["outcome"]["measured_only"]) == (0, False)


@pytest.mark.parametrize(
    ("faulty_count", "total", "flags", "exit_code"),
    [(3, 3, [], 0), (8, 11, [], 0), (11, 11, [], 1), (2, 3, ["--asr-max-ragged=0.5"], 1)],
)
def test_only_the_default_boundary_limit_needs_significance(
    run_suite, real_pairs, faulty_count, total, flags, exit_code
):
    pairs = [
        (text, text.rpartition(" ")[0] if index < faulty_count else text)
        for index, (text, _) in enumerate(real_pairs[:total])
    ]
    result, report = run_suite(pairs, *flags)
    assert result.ret == exit_code
    assert (f"{faulty_count} of {total}" in report["outcome"]["cause"]) == bool(exit_code)
    assert report["checks"][0]["reason"] == ("boundary_errors" if exit_code else "measured")


def test_a_phrase_appended_to_every_utterance_fails_on_three(run_suite, real_pairs):
    result, report = run_suite((text, f"{text} thanks for watching") for text, _ in real_pairs[:3])
    assert (result.ret, report["checks"][0]["reason"]) == (1, "boundary_errors")


@pytest.mark.parametrize(
    ("flags", "failed_count"),
    [
        (["--asr-limit=3"], 0),
        ([], 2),
        (["--asr-limit=3", "--asr-max-wer=0.15", "--asr-max-witnessed=0.1"], 2),
    ],
)
def test_default_rate_limits_need_significance_on_few_sentences(project, flags, failed_count):
    project.write_file(
        "weak.py",
        "import fakes\n"
        "def transcribe(samples):\n"
        "    first, _, _, *rest = fakes.perfect(samples).split()\n"
        "    return ' '.join([first, 'blah', 'blah', *rest])\n",
    )
    result, report = project.run_with_report(
        "--asr=weak=py:weak:transcribe,py:fakes:perfect", *flags
    )
    assert report["scores"][0]["wer"] > 0.15
    result.assert_outcomes(failed=failed_count, passed=3 - failed_count)


@pytest.mark.parametrize(
    ("with_text", "flags", "exit_code"),
    [(0, [], 0), (0, ["--asr-max-wer=0.1"], 0), (1, ["--asr-max-wer=0.1"], 1), (3, [], 1)],
)
def test_a_set_with_no_speech_is_valid(run_suite, with_text, flags, exit_code):
    pairs = [("", "thank you" * (index < with_text)) for index in range(3)]
    result, report = run_suite(pairs, "--asr-blank=no-speech", "--asr=silent=column:copy", *flags)
    assert (result.ret, report["complete"], report["scores"]) == (exit_code, True, [])
    row = report["no_speech"][0]
    assert (row["utterances"], row["with_text"], row["insertions"]) == (3, with_text, 2 * with_text)


def build_rows(references, hypothesis):
    return [("en", reference, hypothesis) for reference in references]


RECOGNITION_CASES = {
    "five words": (build_rows(["yes", "no", "stop", "left", "right"], "banana"), "5 of 5"),
    "one command": (build_rows(COMMANDS * 20, COMMANDS[0]), "4 distinct"),
    "majority class": (build_rows(["yes"] * 70 + ["no"] * 30, "yes"), "2 distinct"),
    "one exception": (
        [*build_rows(COMMANDS * 20, COMMANDS[0]), ("en", "stop", "stop")],
        "80 of 81",
    ),
    "failed language": (ENGLISH_ROWS + [GERMAN_ROW] * 5, "'de'"),
    "one failed utterance of a language": ([*ENGLISH_ROWS, GERMAN_ROW], None),
    "one error in three": (build_rows(["yes", "yes", "no"], "yes"), None),
    "one phrase, one consistent error": (build_rows(COMMANDS[:1] * 9, "turn on a light"), None),
    "one phrase with rare variants": (build_rows(["hey you"] * 95 + ["you"] * 5, "hey you"), None),
}


@pytest.mark.parametrize(("rows", "expected"), RECOGNITION_CASES.values(), ids=RECOGNITION_CASES)
def test_recognition_failure_needs_no_limit(project, rows, expected):
    project.write_file("data.csv", "\n".join(["language,text,hyp", *map(",".join, rows)]))
    result, report = project.run_with_report("--asr-data=data.csv", "--asr=m=column:hyp")
    assert result.ret == bool(expected)
    assert report["checks"][0]["reason"] == ("recognition_failure" if expected else "measured")
    if expected:
        assert expected in report["outcome"]["cause"]
