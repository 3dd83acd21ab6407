"""Devices, cores and memory, detected without importing torch where possible."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import threading
import time
from functools import cache
from importlib import metadata
from pathlib import Path

# Beyond this, the GIL is the bottleneck.
_MAX_CONCURRENCY = 8
# What wav2vec2 needs, besides its weights, for a minute of audio.
_BYTES_PER_UTTERANCE = 1 << 30
# After each release the pages fault in again, which would slow short utterances.
_RELEASE_INTERVAL_SECONDS = 1

_thread_state = threading.local()
_last_release_time = 0.0


def get_thread_cores() -> int:
    """Return the number of cores allotted to the calling thread."""
    return getattr(_thread_state, "core_count", 0) or get_process_cores()


def get_process_cores() -> int:
    """Return the number of cores allotted to this process. xdist's workers split them evenly."""
    from loky import cpu_count  # It respects a container's CPU quota.

    cores, limit = cpu_count() // get_xdist_worker_count(), os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(limit)) if limit.isdecimal() else cores)


def set_thread_cores(core_count: int) -> None:
    _thread_state.core_count = core_count


def get_max_concurrency() -> int:
    """Return one utterance per core, memory permitting, which beats intra-op parallelism."""
    import psutil

    memory_limit = (
        psutil.virtual_memory().available // get_xdist_worker_count() // _BYTES_PER_UTTERANCE
    )
    return max(1, min(get_thread_cores(), memory_limit, _MAX_CONCURRENCY))


def get_xdist_worker_count() -> int:
    return int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))


def resolve_device(requested: str) -> str:
    if requested != "auto":
        return requested
    if metadata.version("torch").endswith("+cpu") or not _has_gpu_driver():
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _has_gpu_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # ROCm, which torch also calls cuda.
    return True


@cache
def import_transformers() -> None:
    """Set what torch reads from the environment, and import the model code."""
    # By default oneDNN caches a kernel for every input length, which costs over 600 MB.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # With huge pages, large tensors cause far fewer page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "torch" in sys.modules or not gc.isenabled():
        return  # The user's own models must stay collectable.
    # The import creates mostly permanent objects, which the collector would scan for seconds.
    gc.disable()
    try:
        import transformers.modeling_utils  # noqa: F401

        gc.freeze()
        atexit.register(gc.unfreeze)
    finally:
        gc.enable()


def release_freed_memory(*, force: bool = False) -> None:
    """Trim glibc's arenas, each of which would stay at its peak size. Rate-limited by default."""
    global _last_release_time
    is_due = force or time.monotonic() - _last_release_time > _RELEASE_INTERVAL_SECONDS
    if is_due and (glibc := _load_glibc()):
        glibc.malloc_trim(0)
        _last_release_time = time.monotonic()


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
