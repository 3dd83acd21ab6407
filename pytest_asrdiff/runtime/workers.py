"""Where models run: threads, local processes or a Dask cluster.

A worker process receives samples and returns transcripts. It never accesses the cache.
"""

import os
import pickle
import secrets
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pytest_asrdiff.backends.base import Backend, get_library_versions
from pytest_asrdiff.backends.hardware import (
    get_process_cores,
    get_thread_cores,
    get_xdist_worker_count,
    set_thread_cores,
)
from pytest_asrdiff.backends.source_code import is_library_path
from pytest_asrdiff.errors import AsrdiffError, BackendError, format_exception, wrap_backend_errors
from pytest_asrdiff.formatting import format_count

# `Executor.map` submits only this far past its oldest unfinished item, so a small buffer would
# idle the other threads behind a slow one. A pending item costs about 2 kB.
_MAP_BUFFER_SIZE = 8192
# A killed run never releases its models.
_RUN_EXPIRY_SECONDS = 1800
_CONNECT_TIMEOUT_SECONDS = 20
_NO_WORKER_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 2
_UPLOAD_CHUNK_BYTES = 32 << 20
_UPLOAD_COMPLETE_MARKER = ".complete"
# Dask warns of a task over 10 MB, which is under three minutes of audio.
_DASK_CONFIG = {"distributed.admin.large-graph-warning-threshold": "2GB"}

# A worker's state: loaded backends by run id and then by key, and when each run last used them.
_backends_by_run: dict[str, dict[str, tuple[Backend, AbstractContextManager[Any]]]] = {}
_last_used_by_run: dict[str, float] = {}
_load_lock = threading.Lock()


class BackendSpec(NamedTuple):
    """A backend before `describe` and `load`, and the fingerprint that it must have on a worker."""

    key: str
    pickled: bytes
    fingerprint: Mapping[str, str]
    has_files: bool


class Task(NamedTuple):
    """A call of `function(backend, *arguments)` on a worker."""

    backend_spec: BackendSpec
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class _NeedsFiles:
    """The result from a worker that has no matching copy of the model's files."""


def parallel_map[Item, T](
    function: Callable[[Item], T], items: Iterable[Item], concurrency: int
) -> Generator[T]:
    """Map in order, on threads that split the cores. No call starts after an error or `close`."""
    if concurrency <= 1:
        yield from map(function, items)  # Some models must run on the calling thread.
        return
    stopped = threading.Event()

    # `Executor.map` alone would go on starting calls until the consumer reaches the failed one.
    def call_unless_stopped(item: Item) -> list[T]:
        try:
            return [] if stopped.is_set() else [function(item)]
        except BaseException:
            stopped.set()
            raise

    core_count = max(1, get_thread_cores() // concurrency)
    with ThreadPoolExecutor(
        concurrency, initializer=set_thread_cores, initargs=(core_count,)
    ) as pool:
        try:
            results = pool.map(call_unless_stopped, items, buffersize=_MAP_BUFFER_SIZE)
            yield from chain.from_iterable(results)
        finally:
            stopped.set()


def compute_fingerprint(backend: Backend, identity: Mapping[str, str] | None) -> dict[str, str]:
    return dict(identity or {}, code=backend.compute_code_digest()) | get_library_versions(
        "pytest-asrdiff"
    )


class LocalWorkers:
    """`--asr-workers=N`: a process pool, started by the first task."""

    def __init__(self, count: int) -> None:
        self.title = format_count(count, "local worker")
        self._count = max(1, count // get_xdist_worker_count())
        self._core_count = max(1, get_thread_cores() // self._count)
        self._pool: Any = None
        self._lock = threading.Lock()

    def get_slot_count(self) -> int:
        return self._count

    def run_task(self, task: Task, files: Mapping[str, Path]) -> Any:
        # One retry, since the OS may have killed the worker for a reason unrelated to this task.
        for _ in range(2):
            pool = self._get_pool()
            try:
                result = pool.submit(_execute_task, "local", task).result()
            except BrokenExecutor as error:
                last_error = error
                with self._lock:
                    self._pool = None if self._pool is pool else self._pool
                continue
            if isinstance(result, _NeedsFiles):
                raise BackendError("its files changed during the run. Run again.")
            return result
        raise BackendError(
            "its worker process died twice, on this utterance or a concurrent one. Check the "
            "backend or, if memory ran out, lower --asr-workers."
        ) from last_error

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)

    def _get_pool(self) -> Any:
        from loky import ProcessPoolExecutor

        # loky would mistake a loaded model for a memory leak, and restart its worker.
        env = {"OMP_NUM_THREADS": str(self._core_count), "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        with self._lock:
            self._pool = self._pool or ProcessPoolExecutor(
                self._count, initializer=_watch_parent, initargs=(os.getpid(),), env=env
            )
            return self._pool


class ClusterWorkers:
    """`--asr-workers=SCHEDULER_URL`: Dask workers, which need no shared file system."""

    def __init__(self, address: str) -> None:
        get_library_versions("distributed", extra="dask")
        self.title = f"Dask at {address}"
        self._address, self._run_id = address, secrets.token_hex(8)
        self._client: Any = None
        self._connect_lock, self._upload_lock = threading.Lock(), threading.Lock()

    def get_slot_count(self) -> int:
        return max(1, sum(self._get_client().nthreads().values()))

    def run_task(self, task: Task, files: Mapping[str, Path]) -> Any:
        while True:
            worker_address, result = self._submit_and_wait(task)
            if not isinstance(result, _NeedsFiles):
                return result
            with self._upload_lock:
                self._upload_files(worker_address, task.backend_spec.key, files)

    def close(self) -> None:
        if self._client is not None:
            with suppress(Exception):  # The results are complete, even if the cluster is gone.
                self._client.run(_clean_up_run, self._run_id, on_error="ignore")
            self._client.close()

    def _get_client(self) -> Any:
        import dask
        from distributed import Client

        with self._connect_lock:
            if self._client is None:
                dask.config.set(_DASK_CONFIG)
                try:
                    self._client = Client(  # type: ignore[no-untyped-call]
                        self._address, set_as_default=False, timeout=_CONNECT_TIMEOUT_SECONDS
                    )
                except (OSError, RuntimeError, TypeError, ValueError) as error:
                    raise BackendError(
                        f"--asr-workers={self._address}: can't connect to a Dask scheduler "
                        f"({format_exception(error)}). Start one, or correct the address."
                    ) from error
            return self._client

    def _submit_and_wait(self, task: Task) -> Any:
        """Dask reschedules a dead worker's task, but with no workers it would wait forever."""
        from distributed import KilledWorker

        client, last_seen = self._get_client(), time.monotonic()
        # Pickled, or Dask would traverse it in search of nested tasks.
        future = client.submit(_execute_dask_task, self._run_id, pickle.dumps(task), pure=False)
        while time.monotonic() - last_seen < _NO_WORKER_TIMEOUT_SECONDS:
            try:
                return future.result(_POLL_INTERVAL_SECONDS)
            except TimeoutError:
                last_seen = time.monotonic() if client.nthreads() else last_seen
            except KilledWorker as error:
                raise BackendError(
                    "every worker that ran it died. Check the backend, and the workers' logs."
                ) from error
        raise BackendError(
            f"{self.title} has had no worker for {_NO_WORKER_TIMEOUT_SECONDS} s. Start some."
        )

    def _upload_files(self, address: str, key: str, files: Mapping[str, Path]) -> None:
        def call_on_worker(function: Any, *arguments: object) -> Any:
            results = self._client.run(function, self._run_id, key, *arguments, workers=[address])
            return results[address]

        try:
            if call_on_worker(_find_upload):
                return
            for name, file in files.items():
                with file.open("rb") as stream:
                    call_on_worker(_append_chunk, name, b"")
                    while chunk := stream.read(_UPLOAD_CHUNK_BYTES):
                        call_on_worker(_append_chunk, name, chunk)
            call_on_worker(_append_chunk, _UPLOAD_COMPLETE_MARKER, b"")
        except OSError, KeyError:
            if address in self._client.nthreads():
                raise


type Workers = LocalWorkers | ClusterWorkers

# The rest runs in a worker process. Dask supplies each `dask_worker` argument.


def _execute_task(run_id: str, task: Task, upload_directory: Path | None = None) -> Any:
    with wrap_backend_errors(f"in a worker on {socket.gethostname()},"):
        with _load_lock:
            if run_id not in _backends_by_run:
                _start_run(run_id)
            _last_used_by_run[run_id] = time.monotonic()
            backends, key = _backends_by_run[run_id], task.backend_spec.key
            if key not in backends:
                if (backend := _unpickle_backend(task.backend_spec, upload_directory)) is None:
                    return _NeedsFiles()
                backend.load()
                limit = backend.concurrency
                backends[key] = backend, threading.Semaphore(limit) if limit else nullcontext()
            backend, semaphore = backends[key]
        with semaphore:
            return task.function(backend, *task.arguments)


def _unpickle_backend(spec: BackendSpec, upload_directory: Path | None) -> Backend | None:
    """Verify its fingerprint. Return None if uploading the model's files may fix a mismatch."""
    backend: Backend = pickle.loads(spec.pickled)
    if upload_directory:
        backend.set_model_directory(upload_directory)
    try:
        fingerprint = compute_fingerprint(backend, backend.describe().identity)
        for name, expected in spec.fingerprint.items():
            if fingerprint.get(name) != expected:
                fix = "Set --asr-device." if name == "device" else "Make them the same."
                raise BackendError(
                    f"its `{name}` is {fingerprint.get(name)}, but pytest's is {expected}, so it "
                    f"would test a different model. {fix}"
                )
    except AsrdiffError:
        if spec.has_files and not upload_directory:
            return None
        raise
    return backend


@cache
def _get_initial_state() -> tuple[frozenset[str], tuple[str, ...], float]:
    """Return the module names, `sys.path` and time from before the worker's first run."""
    return frozenset(sys.modules), tuple(sys.path), time.time()


def _start_run(run_id: str) -> None:
    """Unload user modules, since a cluster's workers outlive a run and must not use stale code."""
    for other_id, last_used in list(_last_used_by_run.items()):
        if time.monotonic() - last_used > _RUN_EXPIRY_SECONDS:
            _end_run(other_id)
    initial_modules, initial_path, start_time = _get_initial_state()
    for name in sys.modules.keys() - initial_modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not (isinstance(file, str) and os.path.isabs(file)) or name.startswith("pytest_asrdiff"):
            continue
        if file.endswith(".py") and not is_library_path(file):
            del sys.modules[name]
        elif not Path(file).exists() or os.stat(file).st_ctime > start_time:
            # A library can't be imported twice safely.
            raise BackendError(f"{file} has changed since it was imported. Restart the workers.")
    sys.path[:] = [entry for entry in sys.path if entry in initial_path or is_library_path(entry)]
    _backends_by_run[run_id] = {}


def _end_run(run_id: str) -> None:
    _backends_by_run.pop(run_id, None)
    _last_used_by_run.pop(run_id, None)


def _watch_parent(pytest_pid: int) -> None:
    """Leave Ctrl-C to pytest's process, and exit when it does, even if it is killed."""
    import psutil

    def exit_when_orphaned() -> None:
        while psutil.pid_exists(pytest_pid) and psutil.Process().ppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    parent_pid = psutil.Process().ppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_orphaned, daemon=True).start()


def _execute_dask_task(run_id: str, pickled_task: bytes) -> tuple[str, Any]:
    from distributed import get_worker

    task, worker = pickle.loads(pickled_task), get_worker()
    set_thread_cores(max(1, get_process_cores() // worker.state.nthreads))
    upload_directory = _find_upload(run_id, task.backend_spec.key, worker)
    return worker.address, _execute_task(run_id, task, upload_directory)


def _get_run_directory(run_id: str, dask_worker: Any) -> Path:
    return Path(dask_worker.local_directory, f"asrdiff-{run_id}")


def _find_upload(run_id: str, key: str, dask_worker: Any) -> Path | None:
    directory = _get_run_directory(run_id, dask_worker) / key
    return directory if (directory / _UPLOAD_COMPLETE_MARKER).exists() else None


def _append_chunk(run_id: str, key: str, file_name: str, chunk: bytes, dask_worker: Any) -> None:
    path = _get_run_directory(run_id, dask_worker) / key / file_name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(chunk)


def _clean_up_run(run_id: str, dask_worker: Any) -> None:
    _end_run(run_id)
    shutil.rmtree(_get_run_directory(run_id, dask_worker), ignore_errors=True)
