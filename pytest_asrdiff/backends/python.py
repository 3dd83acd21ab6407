"""`py:MODULE:NAME`: the user's function or object as a backend, run in this process."""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NoReturn

from pytest_asrdiff.audio.decoding import decode_audio
from pytest_asrdiff.backends.base import (
    ASRBackend,
    Backend,
    Description,
    ExternalOptions,
    Seconds,
    TTSBackend,
    read_options,
)
from pytest_asrdiff.backends.source_code import LoadedSources, compute_module_digest
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, SettingError, format_exception, intercept_exit
from pytest_asrdiff.types import Samples, Transcript, as_samples


class PythonOptions(ExternalOptions, frozen=True):
    timeout: Seconds = 600


class _PythonBackend(Backend):
    method_name: str

    def __init__(self, spec: Spec, settings: Settings, source: object = ...) -> None:
        """`source`, if passed, is the function or object to use instead of `spec.target`."""
        self._spec = spec
        self._source = source
        self._options = read_options(spec, PythonOptions)
        self.portable = source is ...

    def describe(self) -> Description:
        spec, digest = self._spec, None
        if self._options.version is None:
            self._target  # noqa: B018 (a wrong name must fail before the first test)
        else:
            digest = self.compute_code_digest()
        # Projects share the cache, and two of them may both have a `model:transcribe`.
        return self._options.build_description(
            spec.body, python=spec.target, folder=spec.base_directory, code=digest
        )

    def load(self) -> None:
        with intercept_exit():
            instance = self._target() if isinstance(self._target, type) else self._target
        self._function: Callable[[Any], Any] = getattr(instance, self.method_name, instance)

    def compute_code_digest(self) -> str:
        _prepend_sys_path(self._spec.base_directory)
        return compute_module_digest(self._spec.target.partition(":")[0], self._spec.base_directory)

    def _call_function(self, argument: object) -> Any:
        is_main_thread = threading.current_thread() is threading.main_thread()
        can_use_alarm = is_main_thread and hasattr(signal, "setitimer")
        call_with_timeout = _call_with_alarm if can_use_alarm else _call_in_thread
        timeout = self._options.timeout
        try:
            with intercept_exit():
                return call_with_timeout(partial(self._function, argument), timeout)
        except _Timeout:
            raise BackendError(
                f"it timed out after {timeout:g} s. Check it, or raise the option `timeout`."
            ) from None

    @cached_property
    def _target(self) -> Any:
        target = self._source
        if target is ...:
            target = import_object(self._spec.target, self._spec.base_directory)
        if not callable(getattr(target, self.method_name, target)):
            raise SettingError(
                f"this is a {type(target).__name__}. "
                f"Name a function, or an object with a `{self.method_name}` method."
            )
        return target


class PythonASR(_PythonBackend, ASRBackend):
    method_name = "transcribe"

    def load(self) -> None:
        if self._options.version is None:
            return super().load()
        self.loaded_sources = LoadedSources()
        with self.loaded_sources.track_loading():
            return super().load()

    def transcribe(self, samples: Samples, language: str) -> str | Transcript:
        return self._call_function(samples)  # type: ignore[no-any-return]  # The caller validates.


class PythonTTS(_PythonBackend, TTSBackend):
    method_name = "speak"

    def speak(self, text: str) -> Samples:
        audio = self._call_function(text)
        if isinstance(audio, bytes | bytearray | memoryview):
            return decode_audio(bytes(audio))
        if isinstance(audio, str | os.PathLike):
            return decode_audio(Path(audio))
        return as_samples(*audio) if isinstance(audio, tuple) else as_samples(audio)


def import_object(target: str, directory: Path) -> Any:
    """Import `MODULE:NAME`, searching `directory` first, as `python -m` would."""
    module_name, _, name = target.partition(":")
    if not name or module_name.endswith(".py") or "/" in module_name:
        raise SettingError(
            "expected py:MODULE:NAME, such as py:my_model:transcribe for my_model.py."
        )
    _prepend_sys_path(directory)
    try:
        with intercept_exit():
            module = importlib.import_module(module_name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit() or a skip must not let the run pass.
        raise BackendError(
            f"importing {module_name} from {directory} failed ({format_exception(error)}). "
            f"Check that `python -c 'import {module_name}'` works there."
        ) from error
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise SettingError(f"{module.__file__} has no {name!r}. Check the name.") from None


def _prepend_sys_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    importlib.invalidate_caches()


class _Timeout(BaseException):
    """Not an `Exception`, which the code that hangs may be catching in a loop."""


def _call_with_alarm(function: Callable[[], object], timeout: float) -> object:
    """Call `function` on the current thread, which some models require."""
    if 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= timeout:
        return function()  # Another timer, such as pytest-timeout's, expires first.

    def raise_timeout(*_: object) -> NoReturn:
        raise _Timeout

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    previous_delay, interval = signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        return function()
    finally:
        elapsed = timeout - signal.setitimer(signal.ITIMER_REAL, 0)[0]
        signal.signal(signal.SIGALRM, previous_handler or signal.SIG_DFL)
        if previous_delay:
            signal.setitimer(signal.ITIMER_REAL, previous_delay - elapsed, interval)


def _call_in_thread(function: Callable[[], object], timeout: float) -> object:
    future: Future[object] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # Not an executor, whose threads are joined at exit even if they hang.
    thread = threading.Thread(target=resolve_future, daemon=True)
    thread.start()
    thread.join(timeout)
    if not future.done():
        raise _Timeout
    return future.result()
