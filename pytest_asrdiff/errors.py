"""The errors that users see. Each message gives the value, the reason and the fix."""

import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

# GitHub's `::cmd::` must start a line, after any white space. Its legacy `##[cmd]`, Azure's
# `##vso[cmd]` and TeamCity's `##teamcity[cmd]` work anywhere in one.
_CI_COMMAND = r"((?:\A|[\r\n])[^\S\r\n]*):(?=:)|#(?=#\w*\[)"
_original_exit = os._exit
# One entry for each active `intercept_exit`, since calls on different threads can overlap.
_intercepted_pids: list[int] = []


def escape_ci_commands(text: str) -> str:
    """Keep CI services from running terminal output as a command, as in `\\x3a:error::`."""
    return re.sub(_CI_COMMAND, lambda match: f"{match[1] or ''}\\x{ord(match[0][-1]):02x}", text)


class AsrdiffError(Exception):
    """Something could not be measured, so there is no verdict."""

    def __str__(self) -> str:
        return escape_ci_commands(super().__str__())


class SettingError(AsrdiffError):
    """A flag, config key or argument is invalid."""


class DataError(AsrdiffError):
    """A corpus, recording or stored file can't be used."""


class BackendError(AsrdiffError):
    """An ASR or TTS could not be loaded, or failed on an utterance."""


class CheckFailed(AssertionError):  # noqa: N818 (a verdict, not an error)
    """Something was measured, and it didn't pass. `result` has the metrics."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(escape_ci_commands(message))
        self.result = result


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" if one of `known_names` is close to `name`, else ''."""
    import difflib

    closest = difflib.get_close_matches(name.lower(), list(known_names), n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""


def format_exception(error: BaseException) -> str:
    """Format `error` as one line, for use inside another message."""
    text = " ".join(str(error).split())
    if isinstance(error, AsrdiffError):
        return text
    name = type(error).__name__
    return f"{name}: {text[:400]}" if text else name


@contextmanager
def wrap_backend_errors(prefix: str) -> Iterator[None]:
    """Convert whatever a backend raises to a one-line error that starts with `prefix`."""
    try:
        with intercept_exit():
            yield
    except KeyboardInterrupt:
        raise
    except AsrdiffError as error:
        raise type(error)(f"{prefix} {error}") from error
    except BaseException as error:  # sys.exit() or a skip must not let the run pass.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise BackendError(
            f"{prefix} {format_exception(error)} (at {frame.filename}:{frame.lineno})"
        ) from error


@contextmanager
def intercept_exit() -> Iterator[None]:
    """Turn `os._exit(0)` into `SystemExit`, since it would end pytest as if every test had passed.

    It runs no `atexit` handler, `finally` block or audit hook, so only a patch can observe it.
    """
    _intercepted_pids.append(os.getpid())
    os._exit = _exit_or_raise
    try:
        yield
    finally:
        _intercepted_pids.pop()
        if not _intercepted_pids:
            os._exit = _original_exit


def _exit_or_raise(status: int) -> NoReturn:
    # POSIX keeps only the low byte of `status`. A forked child has another pid, and may exit.
    if status % 256 == 0 and os.getpid() in _intercepted_pids:
        raise SystemExit(status)
    _original_exit(status)
