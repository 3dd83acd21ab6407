"""Atomic writes, write locks, and reading of users' text files."""

import glob
import hashlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_asrdiff.errors import DataError


def write_atomically(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write by rename. `durable`, for users' files, adds an fsync and keeps the permissions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if durable and path.exists():
                _copy_permissions(path, temporary_path)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    if sys.platform != "win32":
        status = source.stat()
        # Only root can set the owner, so the group is set by itself.
        with suppress(PermissionError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    shutil.copymode(source, destination)


def remove_temporary_files(path: Path) -> None:
    """Remove the temporary files of killed writers. The caller must hold the lock of `path`."""
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.tmp"):
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_for_writing(path: Path) -> Iterator[None]:
    """Wait for other runs that write `path`. The lock file is outside the user's directory."""
    from filelock import FileLock

    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir(), f"asrdiff-{name}.lock"), mode=0o666):
        yield


def read_text(path: Path, name: str) -> str:
    """Return the file with `\\n` line endings. `name` is how errors refer to it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise DataError(f"{name}: no such file. Check the path.") from None
    except OSError as error:
        raise DataError(f"{name}: can't be read ({error.strerror}). Give a text file.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{name}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise DataError(f"{name}: contains NUL bytes, as UTF-16 does. Save the file as UTF-8.")
    return text
