"""Progress reporting, and the log of a session's work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec


class Progress:
    """The silent default. The plugin's subclass writes to the terminal."""

    @contextmanager
    def show_loading(self, title: str) -> Iterator[None]:
        yield

    @contextmanager
    def show_count(
        self, title: str, total: int, noun: str = "utterances"
    ) -> Iterator[Callable[[], object]]:
        """Yield a function to call after each item."""
        yield lambda: None


class Call(msgspec.Struct, frozen=True, array_like=True):
    """The latency of one uncached transcription."""

    asr: str
    seconds: float
    audio_seconds: float


class WorkLog(msgspec.Struct):
    """What a process has computed and read, which is merged into the report."""

    synthesized_count: int = 0
    calls: list[Call] = []
    computed_keys: set[str] = set()
    read_keys: set[str] = set()
    """Keys read from the cache. Those that another process computed in this run aren't hits."""
    notes: list[str] = []

    def extend(self, other: WorkLog) -> None:
        self.synthesized_count += other.synthesized_count
        self.calls += other.calls
        self.computed_keys |= other.computed_keys
        self.read_keys |= other.read_keys
        self.notes += other.notes

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))
