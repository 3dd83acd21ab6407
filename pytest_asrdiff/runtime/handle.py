"""The base class of model handles: look up the cache, lock the misses, compute and store them."""

import copy
import pickle
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

from pytest_asrdiff.backends.base import Backend, Description
from pytest_asrdiff.backends.hardware import get_max_concurrency, release_freed_memory
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, wrap_backend_errors
from pytest_asrdiff.runtime.cache import Cache, Store, compute_cache_key, lock_keys
from pytest_asrdiff.runtime.workers import (
    BackendSpec,
    Task,
    Workers,
    compute_fingerprint,
    parallel_map,
)

if TYPE_CHECKING:
    from pytest_asrdiff.runtime.session import Session

_MAX_IN_FLIGHT = 256


class Handle[BackendT: Backend]:
    """A backend behind the cache. Its model is loaded on the first cache miss."""

    _store: ClassVar[tuple[Store, str]]
    """The cache's subdirectory and file suffix."""
    _activity: ClassVar[str]
    """The first word of the progress bar's title."""

    def __init__(
        self, spec: Spec, backend: BackendT, session: Session, *, private: bool = False
    ) -> None:
        """A `private` handle with no identity shares no entries: its code may be redefined."""
        self.spec = spec
        self.session = session
        self._backend = backend
        self._picklable_backend = copy.copy(backend)
        self._nonce = secrets.token_hex(8) if private else ""
        self._load_lock = threading.Lock()
        self._is_loaded = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label}>"

    @property
    def label(self) -> str:
        return self.spec.label

    @cached_property
    def description(self) -> Description:
        with wrap_backend_errors(f"{self.spec}:"):
            return self._backend.describe()

    def load(self) -> None:
        """Download and load the model now, unless it is loaded already."""
        with self._load_lock:
            if self._is_loaded:
                return
            verb = "Downloading" if self.description.download_bytes else "Loading"
            with (
                self.session.progress.show_loading(f"{verb} {self.label}"),
                wrap_backend_errors(f"{self.spec} could not be loaded:"),
            ):
                if self._workers:
                    # A worker loads the model for its first task, whatever the function.
                    tasks = [Task(self._backend_spec, id, ())] * self._workers.get_slot_count()
                    run_task = partial(self._workers.run_task, files=self.description.files)
                    list(parallel_map(run_task, tasks, min(len(tasks), _MAX_IN_FLIGHT)))
                else:
                    self._backend.load()
            self._is_loaded = True

    def get_concurrency(self) -> int:
        """Return the maximum number of concurrent calls to the backend."""
        if self._workers:
            # Two for each slot, so that a worker's next input is already decoded and queued.
            return min(2 * self._workers.get_slot_count(), _MAX_IN_FLIGHT)
        return self._backend.concurrency or get_max_concurrency()

    @property
    def _is_persistent(self) -> bool:
        """Whether `_cache` outlives the run."""
        return self.description.identity is not None

    @cached_property
    def _cache(self) -> Cache:
        return self.session.get_cache(*self._store, persistent=self._is_persistent)

    @cached_property
    def _identity(self) -> str:
        if self._is_persistent:
            return compute_cache_key(self.description.identity)
        spec = self.spec
        return compute_cache_key(
            [spec.label, spec.body, str(spec.base_directory), repr(spec.options), self._nonce]
        )

    @property
    def _workers(self) -> Workers | None:
        return self.session.workers if self._backend.portable else None

    @cached_property
    def _backend_spec(self) -> BackendSpec:
        fingerprint = compute_fingerprint(self._backend, self.description.identity)
        pickled = pickle.dumps(self._picklable_backend)
        return BackendSpec(secrets.token_hex(8), pickled, fingerprint, bool(self.description.files))

    def _compute_key(self, content_key: str) -> str:
        return compute_cache_key(self._identity, content_key)

    def _fill_cache[Job](
        self,
        jobs: Mapping[str, Job],
        compute: Callable[[list[Job]], Iterable[bytes]],
        create_batches: Callable[[list[str]], list[list[str]]] | None = None,
    ) -> None:
        """Compute and store the value of each key of `jobs` that the cache does not have."""
        missing_keys = [key for key in jobs if self._cache.read(key) is None]
        self.session.log.read_keys.update(jobs.keys() - set(missing_keys))
        if not missing_keys:
            return
        self.load()
        release_freed_memory(force=len(missing_keys) > 1)

        def fill_batch(keys: list[str], *, blocking: bool) -> tuple[int, list[str]]:
            """Return the number of keys completed, and those that another process has locked."""
            with lock_keys(self.session.run_directory, keys, blocking=blocking) as locked_keys:
                if due_keys := [key for key in locked_keys if self._cache.read(key) is None]:
                    values = compute([jobs[key] for key in due_keys])
                    for key, value in zip(due_keys, values, strict=True):
                        self._cache.write(key, value)
                        self.session.log.computed_keys.add(key)
            release_freed_memory()
            return len(locked_keys), [key for key in keys if key not in locked_keys]

        concurrency = min(self.get_concurrency(), len(missing_keys))
        batches = create_batches(missing_keys) if create_batches else [[k] for k in missing_keys]
        title = f"{self._activity} with {self.label}"
        with self.session.progress.show_count(title, len(missing_keys)) as advance:
            # Keys that another process has locked wait for a second pass, which splits the work.
            for blocking in (False, True):
                results = parallel_map(partial(fill_batch, blocking=blocking), batches, concurrency)
                batches = []
                with closing(results):
                    for completed_count, contended_keys in results:
                        batches += [[key] for key in contended_keys]
                        for _ in range(completed_count):
                            advance()

    def _call_backend[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function(backend, *arguments)` in the process that has the model."""
        if self._workers is None:
            return function(self._backend, *arguments)
        task = Task(self._backend_spec, function, arguments)
        result: T = self._workers.run_task(task, self.description.files)
        return result

    def _read_cached(self, key: str) -> bytes:
        if (value := self._cache.read(key)) is None:
            raise BackendError(
                f"{self._cache.get_path(key)} was removed or corrupted during the run. Run again."
            )
        return value


def format_summary(handle: Handle[Any]) -> str:
    """Return the handle's line in the plan."""
    description = handle.description
    text = description.title
    if handle.label != handle.spec.body or not (handle.spec.target or handle.label in text):
        text = f"{handle.label}: {text}"
    if description.download_bytes:
        text += f", {description.download_bytes / 1e6:,.0f} MB to download"
    return text
