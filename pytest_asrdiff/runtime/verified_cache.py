"""Transcripts kept between runs for a backend whose identity is only the user's `version`.

Weights, a server or an environment variable can change while that identity stays the same. So each
entry records the run that wrote it, and a later run reuses a writer's entries only after the
backend has reproduced a sample of them. One mismatch invalidates every entry of the backend.

An entry also records the source files that were loaded when it was written, and is not reused once
one of them has changed. They can't be in the key: a call may import a module that no other does.
"""

import random
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

import msgspec

from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.runtime.cache import compute_cache_key, lock_keys
from pytest_asrdiff.types import Transcript

if TYPE_CHECKING:
    from pytest_asrdiff.runtime.session import Session

_SAMPLE_SIZE = 5


class _Entry(msgspec.Struct, array_like=True):
    generation: str
    """The entry is valid while this equals the backend's current generation."""
    writer: str
    transcript: Transcript
    sources_key: str
    """The key of the source files' digests, which many entries share."""


class _RunState(msgspec.Struct):
    """Shared by the run's processes, so that they verify once and reach the same decision."""

    writer: str
    match_counts: dict[str, int] = {}
    """For each writer, how many of its non-empty transcripts this run has reproduced."""
    has_reused_unsampled: bool = False


class VerifiedCache:
    def __init__(self, session: Session, label: str, identity: str, state_key: str) -> None:
        """`identity` is the same in every run. `state_key` names the handle within this run."""
        self._session = session
        self._label = label
        self._entries = session.get_cache("transcripts", ".json", persistent=True)
        self._run_store = session.get_cache("transcripts", ".json", persistent=False)
        self._identity = identity
        self._generation_key = compute_cache_key(identity, "generation")
        self._state_key = state_key
        self._writer = secrets.token_hex(8)
        self._written_sources_keys: set[str] = set()

    def read_verified(
        self,
        content_keys: Iterable[str],
        is_same_code: Callable[[dict[str, str]], bool],
        is_reproduced: Callable[[str, Transcript], bool],
    ) -> dict[str, Transcript]:
        """Return the reusable transcripts. `is_reproduced` calls the backend."""
        with lock_keys(self._session.run_directory, [self._state_key], blocking=True):
            stored = self._run_store.read(self._state_key)
            state = (
                msgspec.json.decode(stored, type=_RunState) if stored else _RunState(self._writer)
            )
            was_reusing = state.has_reused_unsampled
            by_writer = self._read_entries(content_keys, is_same_code)
            if all(_verify_sample(state, *item, is_reproduced) for item in by_writer.items()):
                self._write_state(state)
            else:
                self.invalidate()
                self._write_state(_RunState(secrets.token_hex(8)))
                if was_reusing:
                    raise BackendError(
                        f"{self._label} no longer reproduces its cached transcripts, and this run "
                        "has already scored some of them. They are now discarded. Run again."
                    )
                return {}
        return {key: value for entries in by_writer.values() for key, value in entries.items()}

    def write(
        self, content_key: str, transcript: Transcript, source_digests: dict[str, str]
    ) -> None:
        sources_key = compute_cache_key("sources", source_digests)
        if sources_key not in self._written_sources_keys:
            self._entries.write(sources_key, msgspec.json.encode(source_digests))
            self._written_sources_keys.add(sources_key)
        entry = _Entry(self._get_generation(), self._writer, transcript, sources_key)
        self._entries.write(self._get_entry_key(content_key), msgspec.json.encode(entry))

    def invalidate(self) -> None:
        self._entries.write(self._generation_key, secrets.token_hex(8).encode())

    def _get_generation(self) -> str:
        """Reading marks it as used, so it is evicted after the entries that it invalidated."""
        return (self._entries.read(self._generation_key) or b"").decode()

    def _get_entry_key(self, content_key: str) -> str:
        return compute_cache_key(self._identity, "transcript", content_key)

    def _read_entries(
        self, content_keys: Iterable[str], is_same_code: Callable[[dict[str, str]], bool]
    ) -> dict[str, dict[str, Transcript]]:
        @cache
        def has_same_sources(sources_key: str) -> bool:
            stored = self._entries.read(sources_key)
            return stored is not None and is_same_code(msgspec.json.decode(stored))

        generation = self._get_generation()
        by_writer: defaultdict[str, dict[str, Transcript]] = defaultdict(dict)
        for content_key in content_keys:
            if stored := self._entries.read(self._get_entry_key(content_key)):
                entry = msgspec.json.decode(stored, type=_Entry)
                if entry.generation == generation and has_same_sources(entry.sources_key):
                    by_writer[entry.writer][content_key] = entry.transcript
        return by_writer

    def _write_state(self, state: _RunState) -> None:
        self._writer = state.writer
        self._run_store.write(self._state_key, msgspec.json.encode(state))


def _verify_sample(
    state: _RunState,
    writer: str,
    entries: dict[str, Transcript],
    is_reproduced: Callable[[str, Transcript], bool],
) -> bool:
    """Until the run has a full sample of `writer`'s entries, each one requested is checked."""
    for content_key in _order_for_sampling(entries):
        match_count = state.match_counts.get(writer, 0)
        if match_count >= _SAMPLE_SIZE:
            # Adding to a verified writer's entries keeps the number of samples small.
            state.writer, state.has_reused_unsampled = writer, True
            break
        if not is_reproduced(content_key, entries[content_key]):
            return False
        # A broken backend reproduces an empty transcript too.
        state.match_counts[writer] = match_count + bool(entries[content_key].text.strip())
    return True


def _order_for_sampling(entries: dict[str, Transcript]) -> list[str]:
    """Put first the longest, which a change most likely alters; shuffle the rest in each run."""
    keys = random.Random().sample(list(entries), len(entries))
    longest = max(keys, key=lambda key: len(entries[key].text))
    return sorted(keys, key=lambda key: (key != longest, not entries[key].text.strip()))
