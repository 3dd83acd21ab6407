"""Progress output that bypasses pytest's capture: bars on a TTY, and plain lines otherwise."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import override

import pytest

from pytest_asrdiff.errors import escape_ci_commands
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.runtime.progress import Progress

_SECONDS_BETWEEN_LINES = 15
_MIN_TOTAL = 3
_COUNT_FORMAT = "{n}/{total} {unit}, {elapsed} so far, {remaining} left"


class TerminalProgress(Progress):
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        self._is_counting = False

    @override
    @contextmanager
    def show_loading(self, title: str) -> Iterator[None]:
        self._write_line(title)
        # Let huggingface_hub show its download bar.
        with self._suspend_capture() if self._supports_bars() else nullcontext():
            yield

    @override
    @contextmanager
    def show_count(
        self, title: str, total: int, noun: str = "utterances"
    ) -> Iterator[Callable[[], object]]:
        # A nested bar would overwrite the outer one.
        if total < _MIN_TOTAL or self._is_counting:
            yield lambda: None
            return
        self._is_counting = True
        try:
            yield from (self._show_bar if self._supports_bars() else self._show_lines)(
                title, total, noun
            )
        finally:
            self._is_counting = False

    def _show_bar(self, title: str, total: int, noun: str) -> Iterator[Callable[[], object]]:
        from tqdm import tqdm

        self._start_line()
        with self._suspend_capture():
            width = os.get_terminal_size(sys.stdout.fileno()).columns - 1
        bar_format = "{desc} {bar} " + _COUNT_FORMAT
        bar = tqdm(
            desc=escape_controls(title),
            total=total,
            file=self,
            ncols=width,
            unit=noun,
            bar_format=bar_format,
        )
        with bar:
            yield bar.update

    def _show_lines(self, title: str, total: int, noun: str) -> Iterator[Callable[[], object]]:
        from tqdm import tqdm

        start = last_written = time.monotonic()
        completed = 0

        def advance() -> None:
            nonlocal completed, last_written
            completed += 1
            now = time.monotonic()
            if completed == total or now - last_written >= _SECONDS_BETWEEN_LINES:
                last_written = now
                count = tqdm.format_meter(
                    completed, total, now - start, unit=noun, bar_format=_COUNT_FORMAT
                )
                self._write_line(f"{title}: {count}")

        yield advance

    def write(self, text: str) -> None:
        with self._suspend_capture():
            # xdist discards a worker's stdout.
            stream = sys.stderr if self._is_worker else sys.stdout
            stream.write(escape_ci_commands(text))
            stream.flush()

    def flush(self) -> None:
        """tqdm calls this, but `write` has already flushed."""

    def _write_line(self, text: str) -> None:
        if self._config.get_verbosity() >= 0:
            self._start_line()
            self.write(f"asrdiff: {escape_controls(text)}\n")

    def _start_line(self) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None and not self._is_worker:
            with self._suspend_capture():
                terminal.ensure_newline()
                terminal.flush()

    def _supports_bars(self) -> bool:
        if self._is_worker or os.environ.get("CI") or self._config.get_verbosity() < 0:
            return False
        with self._suspend_capture():
            return sys.stdout.isatty()

    def _suspend_capture(self) -> AbstractContextManager[None]:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        return capture.global_and_fixture_disabled() if capture else nullcontext()
