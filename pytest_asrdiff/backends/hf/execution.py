"""Running a torch model from several threads."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from logging import ERROR
from typing import Any

import torch
from transformers.utils import logging

from pytest_asrdiff.backends.hardware import get_thread_cores
from pytest_asrdiff.backends.hf.kernels import install_cpu_kernels, limit_threads

_RANDOM_FUNCTIONS = (torch.multinomial, torch.Tensor.multinomial, torch.randn, torch.randn_like)

_silence_lock = threading.Lock()
_silence_stack = ExitStack()
_silence_depth = 0


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress warnings that users can't act on, and that `-W error` would turn into failures."""
    global _silence_depth
    # These settings are process-wide, so the last thread to exit restores them.
    with _silence_lock:
        if not _silence_depth:
            _silence_stack.enter_context(warnings.catch_warnings(action="ignore"))
            _silence_stack.callback(logging.set_verbosity, logging.get_verbosity())
            if logging.is_progress_bar_enabled():
                _silence_stack.callback(logging.enable_progress_bar)
            logging.set_verbosity(ERROR)
            logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        _silence_depth += 1
    try:
        yield
    finally:
        with _silence_lock:
            _silence_depth -= 1
            if not _silence_depth:
                _silence_stack.close()


class SharedModel:
    """A pool of replicas that share weights, since a model keeps state between calls."""

    def __init__(self, model: Any, device: str) -> None:
        self.original = model.to(device).eval().requires_grad_(False)
        if device == "cpu":
            install_cpu_kernels(self.original)
        self._idle_replicas: list[Any] = []
        self._pool_lock = threading.Lock()
        self.has_fixed_shapes = _needs_fixed_shapes(device)
        # A GPU runs one call at a time, while another thread decodes the next audio.
        self._device_lock: AbstractContextManager[Any] = (
            threading.Lock() if self.has_fixed_shapes else nullcontext()
        )

    @contextmanager
    def acquire_replica(self) -> Iterator[Any]:
        """Yield a replica for the calling thread's exclusive use, in inference mode."""
        with self._device_lock, silence_transformers(), limit_threads(get_thread_cores()):
            with self._pool_lock:
                model = self._idle_replicas.pop() if self._idle_replicas else self._create_replica()
            try:
                with torch.inference_mode():
                    yield model
            finally:
                self._idle_replicas.append(model)

    def _create_replica(self) -> Any:
        parameters = {id(parameter): parameter for parameter in self.original.parameters()}
        return copy.deepcopy(self.original, memo=parameters)


def _needs_fixed_shapes(device: str) -> bool:
    """A GPU selects its kernels by shape, and they round too coarsely for a near-tie check."""
    return device != "cpu"


class SeededRandomness(torch.overrides.TorchFunctionMode):
    """Draw as after `torch.manual_seed(0)`, without the generator that all threads share."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = {"generator": self._generator} if func in _RANDOM_FUNCTIONS else {}
        return func(*args, **generator | (kwargs or {}))
