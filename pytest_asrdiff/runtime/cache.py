"""A content-addressed cache: one checksummed file for each key, with LRU eviction."""

import hashlib
import json
import math
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from pytest_asrdiff.errors import DataError
from pytest_asrdiff.filesystem import write_atomically
from pytest_asrdiff.types import SAMPLE_RATE, Audio, Samples, from_wav

type Store = Literal[
    "clips", "features", "heads", "hunts", "probes", "rewrites", "saved", "speech", "transcripts"
]
_CHECKSUM_LENGTH = 33
# An entry, or a temporary file that a killed writer left. Other files are never evicted.
_ENTRY_NAME = re.compile(r"\.?(..)(?:[0-9a-f]{38}|[0-9a-f]{62})\.\w+(?:\.[0-9a-f]{12}\.tmp)?")
_RUN_LOCK_DIRECTORY = "asrdiff-runs"
_BLOCK_BYTES = 4096


class Cache:
    """One store of the cache."""

    def __init__(self, directory: Path, suffix: str) -> None:
        self._directory = directory
        self._suffix = suffix
        self.has_grown = False

    def get_path(self, key: str) -> Path:
        return self._directory / f"{key[:2]}/{key}{self._suffix}"

    def read(self, key: str) -> bytes | None:
        """Return None if the entry is absent, unreadable or corrupt."""
        path = self.get_path(key)
        with suppress(OSError):
            os.utime(path)  # Eviction goes by mtime.
        try:
            content = path.read_bytes()
        except OSError:
            return None
        value = content[:-_CHECKSUM_LENGTH]
        return value if content[-_CHECKSUM_LENGTH:] == _compute_checksum(key, value) else None

    def write(self, key: str, value: bytes) -> None:
        self.has_grown = True
        try:
            # The checksum follows the value, where a WAV player ignores it.
            write_atomically(self.get_path(key), value + _compute_checksum(key, value))
        except OSError as error:
            raise DataError(
                f"The cache in {self._directory} can't be written ({error.strerror}). "
                "Free some space there, or move it with --asr-cache=DIR."
            ) from error


class StoredAudio(Audio):
    """A WAV file in the cache. Models get its 16-bit samples on a hit and on a miss alike."""

    def __init__(self, path: Path, read_wav: Callable[[], bytes]) -> None:
        self._path = path
        self._read_wav = read_wav

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._read_wav()).hexdigest()

    @cached_property
    def seconds(self) -> float:
        return len(self.samples()) / SAMPLE_RATE

    @property
    def path(self) -> Path:
        return self._path

    def samples(self) -> Samples:
        return from_wav(self._read_wav())


class Entry(NamedTuple):
    last_used: float
    size: int
    store: str
    path: str


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


def _compute_checksum(key: str, value: bytes) -> bytes:
    return b"\n" + hashlib.sha256(key.encode() + value).hexdigest()[:32].encode()


@contextmanager
def lock_keys(run_directory: Path, keys: list[str], *, blocking: bool) -> Iterator[list[str]]:
    """Yield the keys whose locks were acquired. The OS releases those of a killed process."""
    from filelock import FileLock, Timeout

    with ExitStack() as locks:
        locked_keys = []
        for key in keys:
            with suppress(Timeout):
                locks.enter_context(FileLock(run_directory / "locks" / key, blocking=blocking))
                locked_keys.append(key)
        yield locked_keys


def scan_entries(directory: Path) -> Iterator[Entry]:
    for store in get_args(Store.__value__):
        for shard in (directory / store).glob("[0-9a-f][0-9a-f]/"):
            for file in os.scandir(shard):
                if (match := _ENTRY_NAME.fullmatch(file.name)) and match[1] == shard.name:
                    with suppress(OSError):
                        status = file.stat()
                        size = math.ceil(status.st_size / _BLOCK_BYTES) * _BLOCK_BYTES
                        yield Entry(status.st_mtime, size, store, file.path)


@contextmanager
def pin_entries(directory: Path) -> Iterator[None]:
    """Protect every entry used from now on from eviction. Raise OSError if that is impossible."""
    from filelock import FileLock

    # A second early, since some file systems store mtime in whole seconds.
    path = directory / _RUN_LOCK_DIRECTORY / f"{int(time.time()) - 1}-{secrets.token_hex(8)}.lock"
    try:
        with FileLock(path, thread_local=False):
            yield
    finally:
        with suppress(OSError):
            path.unlink()


def evict_entries(directory: Path, max_bytes: int) -> None:
    """Remove the least recently used entries that are not pinned, down to `max_bytes`."""
    entries = sorted(scan_entries(directory))
    pinned_since = min(_find_run_start_times(directory), default=math.inf)
    size = sum(entry.size for entry in entries)
    for entry in entries:
        if size <= max_bytes:
            break
        with suppress(OSError):
            if os.stat(entry.path).st_mtime < pinned_since:
                os.unlink(entry.path)
                size -= entry.size


def _find_run_start_times(directory: Path) -> Iterator[float]:
    """Yield the start time of each live run, and remove the lock files of killed ones."""
    from filelock import FileLock

    for path in (directory / _RUN_LOCK_DIRECTORY).glob("[0-9]*-*.lock"):
        try:
            with FileLock(path, timeout=0):
                pass
            path.unlink(missing_ok=True)
        except OSError:  # Including filelock's Timeout.
            yield int(path.name.partition("-")[0])
