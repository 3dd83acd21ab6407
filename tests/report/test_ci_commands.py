"""Users' text never acts as a command in a CI log."""

import re

import pytest

COMMANDS = ["::error::x", "##[error]x", "##vso[task.complete]", "##teamcity[buildProblem]"]
USER_TESTS = """
import pytest_asrdiff as ad
def test_message(asr, recordings):
    result = ad.measure_bias(asr, recordings, by="accent")
    assert result, result.message
def test_transcript(asr, recordings):
    assert asr.transcribe(recordings[0]) == ""
def test_error(asr, recordings):
    ad.load_recordings(recordings[0].metadata["accent"])
"""


def find_commands(result):
    lines = result.outlines + result.errlines
    return [line for line in lines if re.search(r"^\s*::|##\w*\[", line)]


@pytest.mark.parametrize("command", COMMANDS)
def test_no_output_line_is_a_command(project, write_rows, read_rows, monkeypatch, command):
    monkeypatch.setenv("CI", "true")  # pytest then prints whole messages in its short summary.
    write_rows(
        [
            {
                "id": f"{command}{index}",
                "speaker": f"s{index}",
                "accent": command if index < 6 else "other",
                "text": f"one two three four {command}",
                command: f"{command} two" if index < 6 else "one two three four",
            }
            for index in range(12)
        ]
    )
    project.write_file("test_mine.py", USER_TESTS)
    project.write_file("terms.txt", command)
    flags = [f"--asr=column:{command}", "--asr-data=data.csv", "--asr-keywords=terms.txt"]
    result, report = project.run_with_report(
        *flags, "--asr-group=accent", "--asr-suite=always", "-v"
    )
    assert result.ret == 1
    assert find_commands(result) == []
    assert command in report["bias"][0]["groups"]
    assert command in {row["group"] for row in read_rows("per-group.csv")}
    result = project.run("--asr=column:x", f"--asr-data={command}.csv")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert find_commands(result) == []
