"""Writing the report directory. A manifest of digests tells the report's files from the user's."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from pytest_asrdiff.errors import DataError
from pytest_asrdiff.filesystem import lock_for_writing
from pytest_asrdiff.report.builder import ReportBuilder
from pytest_asrdiff.report.csv_tables import render_csv_files
from pytest_asrdiff.report.html import render_html
from pytest_asrdiff.report.markdown import render_markdown
from pytest_asrdiff.report.model import Report

MANIFEST = "asrdiff-manifest.json"
_STAGING = ".asrdiff-draft"

type _Digests = dict[str, list[str]]


class _Manifest(msgspec.Struct):
    asrdiff_files: _Digests
    """By relative path, in the order of writing."""


def render_files(report: Report, builder: ReportBuilder) -> dict[str, bytes]:
    """Return the contents by relative path. index.html and report.json come last."""
    texts = {"summary.md": render_markdown(report), **render_html(report)}
    return {
        **builder.files,
        **render_csv_files(report, builder.index, builder.redact),
        **{name: text.encode() for name, text in texts.items()},
        "report.json": msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n",
    }


def validate_directory(directory: Path, names: Iterable[str]) -> None:
    """Raise `DataError` if writing `names` would overwrite a user's file or follow a symlink."""
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    if not existing.is_dir():
        raise DataError(f"--asr-report={directory}: {existing} is a file. Give a directory.")
    digests = _read_manifest(directory)
    for name in (MANIFEST, *names):
        path = directory / name
        if path.parent != directory and (path.parent.is_symlink() or path.parent.is_file()):
            path = path.parent
        elif not os.path.lexists(path) or _is_report_file(directory, name, digests):
            continue
        raise DataError(
            f"--asr-report={directory}: {path.name} exists and is not an unmodified report file, "
            "so it won't be replaced. Move it, or give another directory."
        )


def write_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace the previous report in `directory` with `files`, keyed by relative path."""
    try:
        resolved = Path(os.path.realpath(directory))
        with lock_for_writing(resolved):
            validate_directory(directory, files)
            shutil.rmtree(resolved / _STAGING, ignore_errors=True)  # Left by a killed run.
            try:
                _replace_files(resolved, files)
            finally:
                shutil.rmtree(resolved / _STAGING, ignore_errors=True)
    except OSError as error:
        raise DataError(
            f"--asr-report={directory}: the report can't be written ({error.strerror}). "
            "Free some space, or give a writable directory."
        ) from error


def _replace_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Stage the new files, remove the old ones, then move the new ones in, the manifest first.

    So wherever a kill lands, the files present are of one report, and the manifest lists them.
    """
    staging, old = directory / _STAGING, _read_manifest(directory)
    manifest = _Manifest({name: [_hash_content(content)] for name, content in files.items()})
    files = {MANIFEST: msgspec.json.encode(manifest), **files}
    for name, content in files.items():
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).write_bytes(content)
    stale = [directory / name for name in reversed(old) if _is_report_file(directory, name, old)]
    for path in stale:
        path.unlink()
    for name in files:
        (directory / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(directory / name)
    for subdirectory in {path.parent for path in stale} - {directory}:
        with suppress(OSError):  # It is not empty.
            subdirectory.rmdir()


def _read_manifest(directory: Path) -> _Digests:
    try:
        manifest = msgspec.json.decode((directory / MANIFEST).read_bytes(), type=_Manifest)
    except OSError, msgspec.DecodeError:
        return {}
    resolved = Path(os.path.realpath(directory))
    # The manifest is untrusted input, so ignore paths that lead out of the directory.
    return {
        name: digests
        for name, digests in manifest.asrdiff_files.items()
        if not os.path.isabs(name) and "\0" not in name
        if os.path.realpath(resolved / name) == str(resolved / name)
    }


def _is_report_file(directory: Path, name: str, digests: _Digests) -> bool:
    if name == MANIFEST:
        return bool(digests)
    path = directory / name
    return name in digests and path.is_file() and _hash_content(path.read_bytes()) in digests[name]


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
