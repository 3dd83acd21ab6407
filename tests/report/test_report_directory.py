import os
import subprocess
import sys

import pytest

from pytest_asrdiff.errors import DataError
from pytest_asrdiff.report.directory import MANIFEST, write_directory

OLD = {"report-audio/a.wav": b"old", "per-group.csv": b"old", "index.html": b"old"}
NEW = {"report-audio/b.wav": b"new", "per-asr.csv": b"new", "index.html": b"new"}
# For each index on stdin, a child exits without cleanup before that file operation.
WRITER_SCRIPT = f"""
import itertools, os, sys
from pathlib import Path
import filelock
from pytest_asrdiff.report.directory import write_directory

WRITES = "open", "os.rename", "os.remove", "os.mkdir", "os.link", "os.rmdir"
for line in sys.stdin:
    if os.fork() == 0:
        calls = itertools.count(int(line), -1)
        sys.addaudithook(lambda event, _: event in WRITES and next(calls) == 0 and os._exit(9))
        write_directory(Path(sys.argv[1]), {NEW!r})
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.parametrize("user_file", ["notes.txt", "report-audio/mine.wav", "src/code.py"])
def test_a_kill_never_mixes_reports_or_loses_a_users_file(tmp_path, user_file):
    directory = tmp_path / "out"
    write_directory(directory, OLD)
    write_files(directory, {user_file: b"mine"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, directory], **pipes) as writer:
        for call_index in range(200):
            print(call_index, file=writer.stdin, flush=True)
            exit_code = int(writer.stdout.readline())
            remaining = {
                name: data for name, data in read_files(directory).items() if name[0] != "."
            }
            assert remaining.pop(user_file) == b"mine"
            assert len(set(remaining.values())) <= 1
            assert "index.html" not in remaining or remaining in (OLD, NEW)
            write_directory(directory, OLD)
            assert read_files(tmp_path) == {
                f"out/{n}": d for n, d in (OLD | {user_file: b"mine"}).items()
            }
            if exit_code != 9:
                break
    assert (exit_code, remaining) == (0, NEW)
    assert call_index > 10


def test_the_working_directory_keeps_its_inode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"pyproject.toml": b"mine"})
    for files in (OLD, NEW):
        write_directory(tmp_path, files)
    assert os.path.samefile(".", tmp_path)
    assert read_files(tmp_path) == NEW | {"pyproject.toml": b"mine"}


def test_a_symlink_is_preserved(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    for files in (OLD, NEW):
        write_directory(tmp_path / "link", files)
    assert (tmp_path / "link").is_symlink()
    assert read_files(tmp_path / "real") == NEW


def test_a_users_open_file_stays_writable(tmp_path):
    write_directory(tmp_path / "out", OLD)
    with (tmp_path / "out" / "run.log").open("w") as log:
        write_directory(tmp_path / "out", NEW)
        log.write("after")
    assert (tmp_path / "out" / "run.log").read_text() == "after"


@pytest.mark.parametrize("reported_before", [False, True])
@pytest.mark.parametrize("name", ["index.html", "per-asr.csv", MANIFEST])
def test_a_users_file_is_never_replaced(tmp_path, name, reported_before):
    directory = tmp_path / "out"
    if reported_before:
        write_directory(directory, OLD)
    write_files(directory, {name: b"mine"})
    before = read_files(tmp_path)
    with pytest.raises(DataError, match=f"{name} exists"):
        write_directory(directory, NEW)
    assert read_files(tmp_path) == before
    assert (directory / name).read_bytes() == b"mine"


def test_an_edited_report_file_is_kept(tmp_path):
    write_directory(tmp_path / "out", OLD)
    write_files(tmp_path / "out", {"per-group.csv": b"edited"})
    write_directory(tmp_path / "out", NEW)
    assert read_files(tmp_path / "out") == NEW | {"per-group.csv": b"edited"}


def test_manifest_paths_outside_the_directory_are_ignored(tmp_path):
    write_files(tmp_path, {"mine.txt": b"old", "out/src/code.py": b""})
    write_directory(tmp_path / "out", OLD)
    manifest = tmp_path / "out" / MANIFEST
    manifest.write_text(manifest.read_text().replace("per-group.csv", "../mine.txt"))
    write_directory(tmp_path / "out", NEW)
    assert (tmp_path / "mine.txt").read_bytes() == b"old"


def test_a_symlinked_subdirectory_is_rejected(tmp_path):
    write_files(tmp_path, {"data/a.wav": b"mine", "out/notes.txt": b"mine"})
    (tmp_path / "out" / "report-audio").symlink_to(tmp_path / "data")
    with pytest.raises(DataError, match="report-audio exists"):
        write_directory(tmp_path / "out", NEW)
    assert read_files(tmp_path / "data") == {"a.wav": b"mine"}


def test_a_conflicting_file_is_rejected_before_the_run(project):
    page = project.write_file("index.html", "my site")
    assert "index.html exists" in project.get_usage_error("--asr=py:fakes:logged", "--asr-report=.")
    assert page.read_text() == "my site"
    assert not (project.path / "calls.log").exists()
