"""On the controller: merging every test's results, and writing the report and the baseline."""

import os
import signal
import threading
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_asrdiff.errors import AsrdiffError, escape_ci_commands, format_exception
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.plugin.commands import create_redactor, format_full_command
from pytest_asrdiff.plugin.hookspecs import PAYLOAD_ATTRIBUTE
from pytest_asrdiff.plugin.recording import DATA_ATTRIBUTE, FAILURE_ATTRIBUTE, Recorder
from pytest_asrdiff.plugin.suite import explain_unsatisfied, get_checks, get_requested_options

if TYPE_CHECKING:
    from pytest_asrdiff.checks.sections import Rows, Verdict
    from pytest_asrdiff.report.builder import ReportBuilder
    from pytest_asrdiff.report.model import Report, TestStatus
    from pytest_asrdiff.report.payload import WorkerPayload

_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_LISTINGS = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")
_STATUS_ORDER: tuple[TestStatus, ...] = ("passed", "skipped", "xfailed", "errored", "failed")
_ALWAYS_WRITTEN = ("index.html", "report.json", "summary.md")


class Reporter:
    def __init__(self, config: pytest.Config, recorder: Recorder) -> None:
        self._config, self._recorder, self._settings = config, recorder, recorder.settings
        self._payloads: list[WorkerPayload] = []
        self._outcomes: dict[str, tuple[TestStatus, str, Verdict | None]] = {}
        self._satisfied_options: set[str] = set()
        self._has_errored = self._has_stopped = self._is_usage_error = False
        self._report: Report | None = None
        self._closing_lines: list[str] = []
        self._errors: list[str] = []
        self._notes: list[str] = []

    def add_test_report(self, report: pytest.TestReport) -> None:
        # xdist reports a crashed worker's test in no known phase.
        crashed = report.failed and report.when not in ("setup", "call", "teardown")
        default = str(report.longrepr) if crashed else "", None, crashed
        cause, verdict, is_error = getattr(report, FAILURE_ATTRIBUTE, default)
        self._has_errored |= is_error
        if report.failed:
            is_failure = report.when == "call" and not is_error
            self._set_outcome(report.nodeid, "failed" if is_failure else "errored", cause, verdict)
        elif report.skipped:
            self._set_outcome(
                report.nodeid, "xfailed" if hasattr(report, "wasxfail") else "skipped"
            )
        elif report.passed and report.when == "call":
            self._set_outcome(report.nodeid, "passed")
        if hasattr(report, DATA_ATTRIBUTE):
            self._satisfied_options.add("data")
        self._add_payload(vars(report).pop(PAYLOAD_ATTRIBUTE, None))

    def _set_outcome(
        self, test: str, status: TestStatus, cause: str = "", verdict: Verdict | None = None
    ) -> None:
        """A test's outcome is the worst of its phases'."""
        previous = self._outcomes.get(test)
        if previous is None or _STATUS_ORDER.index(status) > _STATUS_ORDER.index(previous[0]):
            self._outcomes[test] = status, cause, verdict

    def _add_payload(self, text: str | None) -> None:
        if text:
            from pytest_asrdiff.report.payload import decode_payload

            self._payloads.append(payload := decode_payload(text))
            self._satisfied_options |= payload.satisfied_options

    def pytest_sessionstart(self) -> None:
        if self._settings.report is not None and not self._is_listing():
            _validate_report_directory(self._settings.report)
            _interrupt_on_termination(self._config)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._has_errored = True
            self._set_outcome(report.nodeid, "errored", "It could not be collected.")

    def pytest_keyboard_interrupt(self) -> None:
        """pytest.exit() comes here too, and may give the exit code 0."""
        self._has_stopped = True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Read audio before pytest deletes it, and report after other plugins set the exit code."""
        builder = self._create_builder(session)
        yield
        if builder is None:
            return
        self._write_report(session, builder)
        try:
            self._config.hook.pytest_asrdiff_report(report=self._report, config=self._config)
        except Exception as error:
            self._errors.append(f"The pytest_asrdiff_report hook raised {format_exception(error)}")
            self._write_report(session, builder)
        if self._settings.report is not None and self._report is not None:
            self._closing_lines += _append_to_step_summary(self._report)

    def _create_builder(self, session: pytest.Session) -> ReportBuilder | None:
        recorder, settings = self._recorder, self._settings
        # An interrupted test has no test report to carry its results.
        self._add_payload(recorder.take_payload(recorder.get_test_id() or ""))
        requested = get_requested_options(settings, self._config)
        is_expected = requested or settings.report or settings.from_flags & {"asr", "update"}
        if not (self._payloads or is_expected) or self._is_listing():
            return None
        from pytest_asrdiff.report.builder import ReportBuilder

        redact = create_redactor(self._config, settings)
        builder = ReportBuilder(self._payloads, settings, redact, recorder.find_run_directory())
        self._is_usage_error = session.exitstatus == pytest.ExitCode.USAGE_ERROR
        self._has_stopped |= session.exitstatus not in _FINISHED or self._has_errored
        self._has_stopped |= bool(session.shouldfail or session.shouldstop)
        if not self._has_stopped and (unsatisfied := requested - self._satisfied_options):
            self._errors, self._notes = explain_unsatisfied(recorder.session, unsatisfied)
        if any(payload.checks for payload in self._payloads):
            self._notes += filter(None, (c.get_note(settings, builder.rows) for c in get_checks()))
        if "asr" in settings.from_flags and not (self._payloads or self._has_errored):
            self._notes.append(
                "No test used --asr. To run the built-in ones, add --asr-suite=always."
            )
        try:
            self._update_baseline(builder.rows, has_failed=bool(session.testsfailed))
        except AsrdiffError as error:
            self._errors.append(str(error))
        return builder

    def _write_report(self, session: pytest.Session, builder: ReportBuilder) -> None:
        self._report = self._build_report(session, builder)
        if (directory := self._settings.report) is None:
            return
        try:
            from pytest_asrdiff.report.directory import render_files, write_directory

            write_directory(directory, render_files(self._report, builder))
            if (line := f"Report: {directory / 'index.html'}") not in self._closing_lines:
                self._closing_lines.append(line)
        except Exception as error:  # The terminal summary must survive any failure here.
            self._errors.append(f"No report was written. {format_exception(error)}")
            self._report = self._build_report(session, builder)

    def _build_report(self, session: pytest.Session, builder: ReportBuilder) -> Report:
        from pytest_asrdiff.report.model import TestOutcome

        if self._errors and session.exitstatus in _FINISHED:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        return builder.build_report(
            [TestOutcome(test, *outcome) for test, outcome in self._outcomes.items()],
            command=format_full_command(self._config, builder.redact),
            notes=self._notes,
            errors=self._errors,
            exit_code=int(session.exitstatus),
            complete=not (self._has_stopped or self._errors or not session.testscollected),
        )

    def _is_listing(self) -> bool:
        return any(self._config.getoption(name, False) for name in _LISTINGS)

    def _update_baseline(self, rows: Rows, *, has_failed: bool) -> None:
        from pytest_asrdiff.datasets.baseline_file import BaselineUpdate, update_baseline

        path, mode = self._settings.baseline, self._settings.update
        if path is None or mode is None:
            return
        recorded = rows.select(BaselineUpdate)
        if not (recorded or self._has_stopped or has_failed):
            self._errors.append(
                "--asr-update recorded nothing: no test ran the gate on this baseline. "
                "Check -k, -m, --lf, skips and --asr-suite."
            )
        # A partial update, or one from a failing model, would silently lower the standard.
        if self._has_stopped or has_failed or self._errors:
            cause = "a test failed" if has_failed else "the run was incomplete"
            self._closing_lines.append(f"Baseline: not written, as {cause}. {path} is as it was.")
            return
        changed = update_baseline(path, recorded, only_new=mode == "new")
        self._closing_lines.append(f"Baseline: {changed:,} transcripts added or changed in {path}.")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._report is None or self._is_usage_error:
            return
        from pytest_asrdiff.report.terminal import Line, render_terminal

        terminalreporter.section("ASR report")
        for text, bold in (*render_terminal(self._report), *map(Line, self._closing_lines)):
            terminalreporter.write_line(escape_ci_commands(escape_controls(text)), bold=bold)
        for error in self._report.errors:
            text = "\n".join(map(escape_controls, error.split("\n")))
            terminalreporter.write_line(escape_ci_commands(f"ERROR: {text}"), red=True, bold=True)


def _validate_report_directory(directory: Path) -> None:
    """Fail before the tests run, and not only when the report is written."""
    from pytest_asrdiff.report.directory import validate_directory

    try:
        validate_directory(directory, _ALWAYS_WRITTEN)
    except (AsrdiffError, OSError) as error:
        prefix = "" if isinstance(error, AsrdiffError) else f"--asr-report={directory}: "
        raise pytest.UsageError(escape_ci_commands(f"{prefix}{error}")) from None


def _interrupt_on_termination(config: pytest.Config) -> None:
    """CI sends SIGTERM on a timeout, whose default handler would leave no report."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        process = os.getpid()

        def interrupt(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if os.getpid() != process:  # A forked child inherits this, and should terminate.
                signal.raise_signal(signal.SIGTERM)
            raise KeyboardInterrupt("terminated")

        signal.signal(signal.SIGTERM, interrupt)
        config.add_cleanup(partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))  # type: ignore[arg-type]


def _append_to_step_summary(report: Report) -> list[str]:
    """Return notes for the terminal. The report is already written, so a failure is not fatal."""
    from pytest_asrdiff.report.markdown import render_markdown

    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(f"\n{render_markdown(report)}")
        except OSError as error:
            return [f"Note: GITHUB_STEP_SUMMARY={path} can't be written ({error.strerror})."]
    return []
