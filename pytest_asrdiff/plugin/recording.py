"""While a test runs: taking its results, and attaching them to its report."""

from collections.abc import Callable, Collection, Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.errors import AsrdiffError, CheckFailed, escape_ci_commands
from pytest_asrdiff.formatting import escape_controls, escape_surrogates
from pytest_asrdiff.plugin.commands import (
    create_redactor,
    format_command_with,
    format_repeat_command,
    reject_moved_root,
)
from pytest_asrdiff.plugin.fixtures import get_inputs
from pytest_asrdiff.plugin.flags import get_flags
from pytest_asrdiff.plugin.hookspecs import FIXTURE_PREFIX, PAYLOAD_ATTRIBUTE
from pytest_asrdiff.plugin.suite import is_built_in
from pytest_asrdiff.runtime.context import ResultSink

if TYPE_CHECKING:
    from pytest_asrdiff.checks.base import Result
    from pytest_asrdiff.report.payload import PayloadEncoder
    from pytest_asrdiff.runtime.session import Session

FAILURE_ATTRIBUTE = "asrdiff_failure"
"""On a failed test's report: its cause, its check's verdict, and whether it is an error."""
DATA_ATTRIBUTE = "asrdiff_read_data"
"""Marks the report of a test that ran on --asr-data."""
_MAX_CAUSE_LENGTH = 2000


class Recorder(ResultSink):
    def __init__(self, config: pytest.Config, get_item: Callable[[], pytest.Item | None]) -> None:
        """`get_item` returns the test that is running."""
        try:
            reject_moved_root(config)
            self.settings = load_settings(
                get_flags(config),
                working_directory=config.invocation_params.dir,
                root_directory=config.rootpath,
            )
        except AsrdiffError as error:
            raise pytest.UsageError(str(error)) from None
        self.is_worker = hasattr(config, "workerinput")
        self._config, self._get_item = config, get_item
        self._results: list[Result] = []

    @cached_property
    def session(self) -> Session:
        from pytest_asrdiff.plugin.progress import TerminalProgress
        from pytest_asrdiff.runtime.session import Session

        has_tmpdir = self._config.pluginmanager.has_plugin("tmpdir")
        make_directory = self._get_run_directory if has_tmpdir else None
        session = Session(self.settings, TerminalProgress(self._config), make_directory, self)
        self._config.add_cleanup(session.close)
        return session

    def add_result(self, result: Result) -> None:
        self._results.append(result)

    def get_test_id(self) -> str | None:
        item = self._get_item()
        return item.nodeid if item else None

    def format_repeat_command(self, satisfied_options: Collection[str]) -> str | None:
        item = self._get_item()
        return format_repeat_command(item, satisfied_options) if item else None

    def format_command(self, flags: list[str]) -> str:
        return format_command_with(self._config, flags)

    def find_run_directory(self) -> Path | None:
        """Return the run directory, or None if no process can have created it."""
        is_distributed = self._config.pluginmanager.has_plugin("dsession")
        if is_distributed and hasattr(self._config, "_tmp_path_factory"):
            return self._get_run_directory()
        return vars(self.session).get("run_directory") if "session" in vars(self) else None

    def _get_run_directory(self) -> Path:
        """Under pytest's temporary directory: workers share it, and pytest clears out old ones."""
        base: Path = self._config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]
        return (base.parent if self.is_worker else base) / "asrdiff"

    def pytest_make_parametrize_id(self, val: object, argname: str) -> str | None:
        """Our parameters are users' labels, and pytest prints them in node ids."""
        if argname.startswith(FIXTURE_PREFIX) and isinstance(val, str):
            escaped = escape_ci_commands(escape_controls(val))
            return escaped if escaped != escape_controls(val) else None
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        __tracebackhide__ = True
        test = pyfuncitem.obj
        if not (get_inputs(pyfuncitem) and hasattr(test, "hypothesis")):
            return (yield)
        from pytest_asrdiff.property_testing.decorator import apply_speech_defaults

        with apply_speech_defaults(test):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        inputs = get_inputs(item)
        uses_plugin = bool(inputs or self._results)
        if call.excinfo is not None and report.failed:
            error = call.excinfo.value
            is_asrdiff_error = isinstance(error, AsrdiffError)
            is_error = is_asrdiff_error or bool(inputs and not isinstance(error, AssertionError))
            verdict = (
                getattr(error.result, "verdict", None) if isinstance(error, CheckFailed) else None
            )
            # xdist can't serialize lone surrogates.
            cause = escape_surrogates(_format_cause(error, quotable=uses_plugin))
            setattr(report, FAILURE_ATTRIBUTE, (cause, verdict, is_error))
            if (
                is_asrdiff_error or (verdict and is_built_in(item))
            ) and not item.config.option.fulltrace:
                # The message is self-contained, so omit the plugin's frames.
                report.longrepr = call.excinfo.getrepr(style="value", chain=False)
        if uses_plugin:
            _escape_report(report)
        if report.when == "call" and "recordings" in inputs:
            setattr(report, DATA_ATTRIBUTE, True)
        if self._results and item.config.getoption("xmlpath", None):
            self._add_junit_properties(item, report)
        if payload := self.take_payload(item.nodeid):
            setattr(report, PAYLOAD_ATTRIBUTE, payload)
        return report

    def take_payload(self, test: str) -> str | None:
        if not (self._results or ("session" in vars(self) and self.session.log)):
            return None
        results, self._results = self._results, []
        return self._encoder.encode_results(test, results)

    @cached_property
    def _encoder(self) -> PayloadEncoder:
        from pytest_asrdiff.report.payload import PayloadEncoder

        return PayloadEncoder(self.session)

    def _add_junit_properties(self, item: pytest.Item, report: pytest.TestReport) -> None:
        from pytest_asrdiff.report.junit import build_properties

        redact = create_redactor(item.config, self.settings)
        pairs = build_properties(self._results)
        properties = [(escape_controls(redact(name)), value) for name, value in pairs]
        # JUnit reads the teardown report: either this one, or a later copy of the item's list.
        item.user_properties += properties
        report.user_properties += properties


def _escape_report(report: pytest.TestReport) -> None:
    """pytest's tracebacks and rewritten assertions quote values, which may be users' text."""
    if hasattr(report, "wasxfail"):
        report.wasxfail = escape_ci_commands(report.wasxfail)
    if report.failed:
        text = report.longreprtext
        # The short summary prints this without the traceback's "E" before each line.
        crash = getattr(report.longrepr, "reprcrash", None)
        if crash is not None:
            crash.message = escape_ci_commands(crash.message)
        if (escaped := escape_ci_commands(text)) != text:
            report.longrepr = escaped


def _format_cause(error: BaseException, *, quotable: bool) -> str:
    """Unless `quotable`, omit the message: unrelated tests' output must not enter the report."""
    name = type(error).__name__
    if isinstance(error, AsrdiffError | CheckFailed):
        return str(error)
    return f"{name}: {str(error)[:_MAX_CAUSE_LENGTH]}".rstrip(": ") if quotable else name
