"""A kill or a full disk while a baseline is written."""

import json
import signal

import pytest

BASELINE = "--asr-baseline=asr.json"
OLD, NEW = "--asr=prod=py:fakes:perfect", "--asr=prod=py:fakes:substitute_words"
KILL = """
import os, signal
def pytest_runtest_logfinish():
    {} = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
"""
# The kernel then stops the write halfway through the file.
FULL_DISK = """
import resource, pytest
@pytest.hookimpl(wrapper=True)
def pytest_sessionfinish():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        return (yield)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
"""
LOCK_FAILURE = """
import errno, os, filelock
def raise_no_space(*args, **kwargs):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
def pytest_runtest_logfinish():
    filelock.FileLock.acquire = raise_no_space
"""


@pytest.mark.parametrize(
    ("fault", "exit_code"),
    [
        (KILL.format("os.fsync"), -signal.SIGKILL),
        (KILL.format("os.replace"), -signal.SIGKILL),
        (FULL_DISK, pytest.ExitCode.TESTS_FAILED),
        (LOCK_FAILURE, pytest.ExitCode.TESTS_FAILED),
    ],
    ids=["killed writing", "killed renaming", "full disk", "lock failure"],
)
def test_a_failed_write_keeps_the_file_and_a_rerun_succeeds(project, fault, exit_code):
    baseline = project.path / "asr.json"
    project.write_file("pyproject.toml", "[tool.asrdiff.asr.prod]\nversion = 1")
    project.run(OLD, BASELINE, "--asr-update")
    saved = baseline.read_bytes()

    project.write_file("pyproject.toml", "[tool.asrdiff.asr.prod]\nversion = 2")
    project.write_file("conftest.py", fault)
    result = project.run(NEW, BASELINE, "--asr-update=force", subprocess=True)
    assert result.ret == exit_code
    if exit_code > 0:
        result.stdout.fnmatch_lines(["Partial: *", "ERROR: *asr.json: can't be written*as it was*"])
    assert baseline.read_bytes() == saved

    project.write_file("conftest.py", "")
    project.run(NEW, BASELINE).stdout.fnmatch_lines(["Gate: FAIL*", "Work: *, 0 transcribed*"])
    project.run(NEW, BASELINE, "--asr-update=force").assert_outcomes(passed=1)
    assert json.loads(baseline.read_text())["asrs"]["prod"]["models"][0]["options"] == {
        "version": 2
    }
    assert list(project.path.glob("*asr.json*")) == [baseline]
