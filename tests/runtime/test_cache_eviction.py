import errno
import os
import subprocess
import sys
from pathlib import Path

import fakes
import pytest

from pytest_asrdiff.errors import DataError
from pytest_asrdiff.runtime.cache import evict_entries, scan_entries

# Beside its transcripts, a versioned backend stores the digests of its source files, once.
SOURCE_RECORD_COUNT = 1


@pytest.fixture
def count_calls(make_session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(fakes.VERSIONED_SETTINGS)
    sessions = []

    def count(*texts, close=True, **flags):
        """Age existing entries by an hour, and return the number of uncached ASR calls."""
        for entry in scan_entries(tmp_path / "cache"):
            os.utime(entry.path, (entry.last_used - 3600,) * 2)
        session = make_session(**flags)
        assert session.asrs["x"].transcribe_all(map(fakes.voice, texts)) == list(texts)
        if close:
            session.close()
        sessions.append(session)  # Garbage collection would close it.
        return len(session.log.calls)

    return count


def run_cache_command(*arguments):
    command = [sys.executable, "-m", "pytest_asrdiff", "cache", *arguments, "--asr-cache=cache"]
    return subprocess.run(command, capture_output=True, text=True)


def test_least_recently_used_entry_is_evicted(count_calls):
    limit = f"{4 * (2 + SOURCE_RECORD_COUNT)}KiB"
    assert [
        count_calls("a"),
        count_calls("b"),
        count_calls("a"),
        count_calls("c", cache_limit=limit),
    ] == [1, 1, 0, 1]
    assert [count_calls("a", "c"), count_calls("b")] == [0, 1]


def test_entries_of_a_live_run_are_not_evicted(count_calls, tmp_path):
    count_calls("old")
    count_calls("a", "b", close=False, cache_limit="1kB")
    evict_entries(tmp_path / "cache", 0)
    assert len(list(scan_entries(tmp_path / "cache"))) == 2 + SOURCE_RECORD_COUNT
    assert run_cache_command("clear").returncode == 1


def test_show_and_clear_ignore_other_files(count_calls, tmp_path):
    count_calls("a", "b")
    other_file = Path(next(scan_entries(tmp_path / "cache")).path).with_name("notes.txt")
    other_file.write_text("mine")
    expected = ["transcripts", str(2 + SOURCE_RECORD_COUNT), "entries"]
    assert run_cache_command("show").stdout.split()[-5:-2] == expected
    assert run_cache_command("clear").returncode == 0
    assert (count_calls("a", "b"), other_file.read_text()) == (2, "mine")


def test_full_disk_is_an_error_and_a_rerun_resumes(count_calls, tmp_path, monkeypatch):
    real_open, remaining_writes = Path.open, [2 + SOURCE_RECORD_COUNT]

    def open_on_full_disk(path, mode="r", *args, **options):
        file = real_open(path, mode, *args, **options)
        if mode == "xb" and path.is_relative_to(tmp_path / "cache"):
            if not remaining_writes[0]:
                file.write(b"cl"), file.close()
                raise OSError(errno.ENOSPC, "No space left on device")
            remaining_writes[0] -= 1
        return file

    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"No space.*--asr-cache"):
        patch.setattr(Path, "open", open_on_full_disk)
        count_calls("a", "b", "c", "d")
    assert not list(tmp_path.rglob("*.tmp"))
    assert count_calls("a", "b", "c", "d") == 2


def test_unwritable_home_only_disables_the_cache(project, monkeypatch):
    project.write_file("pyproject.toml", fakes.VERSIONED_SETTINGS)
    # Under a file, since root may write to any directory.
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.write_file("home", "") / ".cache"))
    result, report = project.run_with_report("--asr-limit=5", fake_voices=False)
    result.assert_outcomes(passed=1)
    assert any("Nothing was cached" in note for note in report["notes"])


def test_two_runs_share_a_cache(project):
    project.write_file("pyproject.toml", fakes.VERSIONED_SETTINGS)
    command = [sys.executable, "-m", "pytest", "-k", "accuracy", "--asr-cache-limit=1kB"]
    runs = [
        subprocess.Popen([*command, "--asr-max-wer=0"], stdout=subprocess.DEVNULL) for _ in range(2)
    ]
    assert [run.wait() for run in runs] == [0, 0]
    _, report = project.run_with_report(fake_voices=False)
    assert (report["work"]["transcribed"], report["scores"][0]["errors"]) == (0, 0)
