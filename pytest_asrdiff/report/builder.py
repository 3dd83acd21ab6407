"""Merging the tests' payloads into a report that is independent of their order."""

import platform
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from pytest_asrdiff.backends.base import get_library_versions
from pytest_asrdiff.checks.findings import Finding
from pytest_asrdiff.checks.sections import Rows, RowType
from pytest_asrdiff.config.redaction import Redactor
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.formatting import escape_surrogates, format_count
from pytest_asrdiff.registry import ROW_TYPES, SECTIONS
from pytest_asrdiff.report.examples import AudioCopies, get_page_order, select_examples
from pytest_asrdiff.report.index import ResultIndex
from pytest_asrdiff.report.model import (
    Backend,
    CheckOutcome,
    Outcome,
    Provenance,
    Report,
    RunVerdict,
    Speed,
    TestOutcome,
    TestStatus,
    Work,
)
from pytest_asrdiff.report.payload import WorkerPayload, format_values, map_strings
from pytest_asrdiff.runtime.progress import Call, WorkLog

_NO_TESTS_COLLECTED = 5
_MAX_CAUSE_LENGTH = 200
_ALWAYS_LISTED_OPTIONS = {"seed", "normalizer", "language", "report_clips"}
# Backends have their own list, and the other two affect no result.
_UNLISTED_OPTIONS = {"asr", "tts", "report", "workers"}


class ReportBuilder:
    """The constructor reads the audio, because pytest may delete `run_directory` afterwards."""

    def __init__(
        self,
        payloads: Sequence[WorkerPayload],
        settings: Settings,
        redact: Redactor,
        run_directory: Path | None,
    ) -> None:
        self._payloads, self._settings, self._run_directory = payloads, settings, run_directory
        self._labels = [spec.label for spec in settings.asr]
        self.redact = redact
        self.rows = Rows(row for payload in payloads for row in payload.rows)
        self.index = ResultIndex((batch for p in payloads for batch in p.batches), self._rank_asr)
        proposals = (proposal for payload in payloads for proposal in payload.proposals)
        self._examples = select_examples(proposals, self.index, self._rank_asr)
        self._audio = AudioCopies(self._examples, settings.report_clips, run_directory)
        self.files = dict(self._audio.files)
        for section in SECTIONS:
            self.files |= section.export(self.rows, settings)

    def _rank_asr(self, asr: str | None) -> tuple[int, str]:
        """The selected ASRs come first."""
        labels = self._labels
        return (labels.index(asr) if asr in labels else len(labels)), asr or ""

    def build_report(
        self,
        tests: Iterable[TestOutcome],
        *,
        command: str,
        notes: Iterable[str],
        errors: Iterable[str],
        exit_code: int,
        complete: bool,
    ) -> Report:
        payloads, index, rank = self._payloads, self.index, self._rank_asr
        log = WorkLog(notes=[*notes, *index.notes])
        for payload in payloads:
            log.extend(payload.log)
        checks = self._sort_by_test(check for payload in payloads for check in payload.checks)
        tests = self._sort_by_test(tests)
        errors = list(map(self._clean_message, errors))
        checked_tests = {check.test for check in checks}
        backends = {(b.role, rank(b.label)): b for payload in payloads for b in payload.backends}
        scores, no_speech = index.pool_scores()
        measured = bool(checks or log.calls or log.read_keys)
        report = Report(
            complete=complete and not any(score.partial for score in scores),
            outcome=decide_outcome(
                tests, checks, errors, exit_code=exit_code, complete=complete, measured=measured
            ),
            scores=scores,
            no_speech=no_speech,
            findings=sorted(
                map(self._link_audio, _deduplicate_findings(self.rows.select(Finding))),
                key=lambda f: (not f.confirmed, f.sound_alike, rank(f.asr), f.clip, f.position),
            ),
            clips=sorted(
                (self._link_audio(example) for example, _ in self._examples), key=get_page_order
            ),
            confusions=list(index.count_confusions()),
            cases=list(index.count_cases()),
            failed_texts=index.list_failed_texts(),
            tests=[
                t for t in tests if t.test in checked_tests or t.outcome in ("failed", "errored")
            ],
            checks=checks,
            errors=errors,
            speeds=sorted(_summarize_speeds(log.calls), key=lambda speed: rank(speed.asr)),
            work=Work(
                log.synthesized_count, len(log.calls), len(log.read_keys - log.computed_keys)
            ),
            notes=sorted(map(self._clean_message, set(log.notes))),
            provenance=_build_provenance(
                self._settings, command, [backends[key] for key in sorted(backends)]
            ),
            **{row_type.key: self._merge_rows(row_type) for row_type in ROW_TYPES},
        )
        return map_strings(report, lambda text: self.redact(escape_surrogates(text)))

    def _merge_rows(self, row_type: RowType) -> Any:
        """Return the distinct rows of all tests, in a deterministic order."""
        rows = set(self.rows.select(row_type.struct))
        ordered = sorted(rows, key=lambda row: (row_type.sort_key(row, self._rank_asr), repr(row)))
        return [self._link_audio(row) if hasattr(row, "audio") else row for row in ordered]

    def _link_audio(self, row: Any) -> Any:
        return replace(row, audio=self._audio.get_link(getattr(row, "clip", None), row.audio))

    def _sort_by_test[RowT: (CheckOutcome, TestOutcome)](self, rows: Iterable[RowT]) -> list[RowT]:
        """Also redact, because a secret that `decide_outcome` truncated would not be matched."""
        cleaned = (
            replace(r, test=self.redact(r.test), message=self._clean_message(r.message))
            for r in rows
        )
        return sorted(cleaned, key=lambda row: row.test)

    def _clean_message(self, message: str) -> str:
        if self._run_directory:
            message = message.replace(str(self._run_directory), "(the run's temporary directory)")
        return self.redact.redact_message(message)


def _deduplicate_findings(findings: Iterable[Finding]) -> Iterable[Finding]:
    """Two tests may make the same finding. Keep the better corroborated one."""
    ranked = sorted(findings, key=lambda f: (f.confirmed, f.witnesses, f.origin, f.others_heard))
    return {(f.asr, f.clip, f.position, f.kind == "inserted"): f for f in ranked}.values()


def _summarize_speeds(calls: Sequence[Call]) -> list[Speed]:
    by_asr: defaultdict[str, list[Call]] = defaultdict(list)
    for call in calls:
        by_asr[call.asr].append(call)
    speeds = []
    for asr, asr_calls in by_asr.items():
        seconds = [call.seconds for call in asr_calls]
        factor = sum(seconds) / sum(call.audio_seconds for call in asr_calls)
        speeds.append(
            Speed(asr, len(asr_calls), factor, *np.percentile(seconds, [50, 95]).tolist())
        )
    return speeds


def _build_provenance(settings: Settings, command: str, backends: list[Backend]) -> Provenance:
    names = sorted((settings.explicit | _ALWAYS_LISTED_OPTIONS) - _UNLISTED_OPTIONS)
    values = {name.replace("_", "-"): getattr(settings, name) for name in names}
    prefix = f"{settings.working_directory}/"
    return Provenance(
        command=command,
        date=datetime.now(UTC).date().isoformat(),
        platform=f"{platform.system()} {platform.machine()}",
        versions={
            **get_library_versions("pytest-asrdiff", "pytest"),
            "python": platform.python_version(),
        },
        settings={name: text.removeprefix(prefix) for name, text in format_values(values).items()},
        backends=backends,
    )


def decide_outcome(
    tests: Sequence[TestOutcome],
    checks: Sequence[CheckOutcome],
    errors: Sequence[str],
    *,
    exit_code: int,
    complete: bool,
    measured: bool,
) -> Outcome:
    """`tests` are all that ran, and `errors` belong to no test."""
    counts = Counter(test.outcome for test in tests)
    failed = [test for test in tests if test.outcome == "failed"]
    decided = [test for test in failed if test.verdict != "inconclusive"]
    errored = [test for test in tests if test.outcome == "errored"]
    total = format_count(len(tests), "test")
    verdict: RunVerdict
    measured_only = False
    if failed:
        verdict = "fail" if decided else "inconclusive"
        label, predicate = ("Failed", "failed") if decided else ("Inconclusive", "could not decide")
        partial = "" if complete else ", and the run is partial"
        headline = f"{label}: {len(failed):,} of {total} {predicate}{partial}"
        cause = _format_cause((decided or failed)[0], checks)
    elif errored or errors:
        verdict = "partial"
        subject = f"{len(errored):,} of {total}" if errored else "the run"
        headline = f"Partial: {subject} ended in an error"
        cause = _format_cause(errored[0], checks) if errored else errors[0]
    elif not measured and exit_code in (0, _NO_TESTS_COLLECTED):
        verdict, cause = "empty", ""
        headline = "Nothing was measured: no test that ran used an ASR"
    elif not complete:
        verdict, cause = "partial", ""
        headline = f"Partial: the run was cut short after {total}"
    elif exit_code:
        verdict, cause = "fail", ""
        headline = f"Failed: no test failed, but pytest ended with exit code {exit_code}"
    else:
        verdict, cause = "pass", ""
        measured_count = len(find_measured_tests(tests, checks))
        # The default limits on relations say nothing about a WER that has none.
        measured_only = measured_count > 0 and not any(
            check.limit == "explicit" or (check.check, check.limit) == ("accuracy", "default")
            for check in checks
        )
        headline = _format_success(counts, checks, measured_count, measured_only)
    cause = cause.strip().partition("\n")[0].partition(". ")[0].removesuffix(".")
    cause = cause if len(cause) <= _MAX_CAUSE_LENGTH else f"{cause[:_MAX_CAUSE_LENGTH]}…"
    sentence = f"{headline}; {cause}." if cause else f"{headline}."
    by_outcome = dict(sorted(counts.items()))
    return Outcome(verdict, sentence, headline, cause, exit_code, by_outcome, measured_only)


def find_measured_tests(tests: Sequence[TestOutcome], checks: Sequence[CheckOutcome]) -> set[str]:
    """Return the tests that passed with no explicit limit and with some unlimited check."""
    passed = {test.test for test in tests if test.outcome == "passed"}
    explicit = {check.test for check in checks if check.limit == "explicit"}
    with_default = {check.test for check in checks if check.limit == "default"}
    # test_robustness always measures hallucinations on silence, next to its limited checks.
    unlimited = {
        check.test
        for check in checks
        if check.limit == "none" and not (check.check == "silence" and check.test in with_default)
    }
    return passed & unlimited - explicit


def _format_success(
    counts: Counter[TestStatus],
    checks: Sequence[CheckOutcome],
    measured_count: int,
    measured_only: bool,
) -> str:
    passed_count, total = counts["passed"] - measured_count, format_count(counts.total(), "test")
    if measured_only:
        parts = [f"Measured, no limit set: {measured_count:,} of {total}"]
        parts += [f"{passed_count:,} more found no fault"] if passed_count else []
    else:
        parts = [f"Passed: {passed_count:,} of {total}"]
        parts += [f"{measured_count:,} measured, no limit set"] if measured_count else []
    if counts["xfailed"]:
        parts.append(f"{counts['xfailed']:,} failed as expected")
    if counts["skipped"]:
        parts.append(f"{counts['skipped']:,} did not run")
    if unenforced := sum(check.verdict != "pass" for check in checks):
        parts.append(
            f"though {format_count(unenforced, 'result')} that no test enforces fell short"
        )
    return ", ".join(parts)


def _format_cause(test: TestOutcome, checks: Sequence[CheckOutcome]) -> str:
    message = test.message
    if test.verdict == "inconclusive":  # Drop the message's prefix, which the headline repeats.
        messages = [c.message for c in checks if (c.test, c.verdict) == (test.test, test.verdict)]
        message = next((text for text in messages if text in message), message)
    return f"{test.test.rpartition('::')[2]}: {message}".rstrip(": ")
