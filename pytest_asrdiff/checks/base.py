"""`Check` declares a check, and `Result` is the outcome of running one."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from pytest_asrdiff.checks.evaluation import Evaluation
from pytest_asrdiff.checks.sections import Rows, Section, Verdict
from pytest_asrdiff.config.parsers import Margin
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.errors import CheckFailed, DataError, SettingError, escape_ci_commands
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.runtime.session import Session

__tracebackhide__ = True

type Cases = Sequence[tuple[str, object]]
type Names = Collection[str]
type LimitSource = Literal["explicit", "default", "none"]
"""Who set a check's limit: the user or the built-in suite. With `none`, it only measured."""
type Reason = Literal[
    # pass
    "within_limit",
    "measured",
    "recorded",
    # fail
    "over_limit",
    "boundary_errors",
    "recognition_failure",
    "worse_overall",
    "worse_slice",
    "worse_guard",
    "disparity",
    "at_chance",
    # inconclusive
    "insufficient_data",
    "severe_damage",
    "unrecognized_speech",
]
_INCONCLUSIVE_REASONS = ("insufficient_data", "severe_damage", "unrecognized_speech")


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """The outcome of a check. It is true only if `verdict` is `pass`."""

    check: ClassVar[str]
    verdict: Verdict
    reason: Reason
    """The cause of the verdict, for code. `message` is for people, and its wording may change."""
    message: str
    rows: Rows = field(default_factory=Rows)
    evaluations: Sequence[Evaluation] = ()
    """The scored transcripts, which the report pools."""
    evidence: Sequence[Evaluation] = ()
    """Transcripts that support findings, and are excluded from the report's scores."""
    notes: Sequence[str] = ()
    limit: LimitSource = "explicit"
    satisfied_options: frozenset[str] = frozenset()
    """The options, such as `baseline`, whose request for a check this result satisfies."""
    waivable: bool = False
    """Whether a gate is inconclusive only for insufficient data, and may become a warning."""
    expected_failure: bool = False
    by_token_unit: Mapping[str, Self] = field(default_factory=dict)
    """The results for `words` and for `characters`, if the utterances have both."""

    @classmethod
    def from_cause(
        cls, cause: Reason | None, lines: Iterable[str], *, has_limit: bool = True, **fields: Any
    ) -> Self:
        """Derive the verdict from `cause`: why the check did not pass, or None if it did."""
        verdict: Verdict = "inconclusive" if cause in _INCONCLUSIVE_REASONS else "fail"
        return cls(
            verdict=verdict if cause else "pass",
            reason=cause or ("within_limit" if has_limit else "measured"),
            message="\n".join(lines),
            limit="explicit" if has_limit else "none",
            **fields,
        )

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        """So that `assert measure_...()` can't pass on a failure."""
        return self.passed

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.verdict}: {self.message.splitlines()[0]}>"


@dataclass(frozen=True, kw_only=True)
class Check:
    """A check's interface to the plugin and the report. `registry.CHECKS` lists them."""

    test: Callable[..., Iterable[Result]] | None = None
    """The built-in test. Its parameters name its inputs, which `plugin/fixtures.py` defines.

    Every result that it yields is recorded, and then required to pass.
    """
    is_enabled: Callable[[Session], object] = lambda session: True
    """Whether the built-in suite has `test`. It raises if the check's options are invalid."""
    parametrize: Callable[[Session], Mapping[str, Cases]] = lambda session: {}
    """For an input, the test id and the value of each case."""
    options: Collection[str] = ()
    """The options that request it. The run fails unless some result satisfies each."""
    limits: Collection[str] = ()
    """Requesting options that are omitted from the command that records a baseline."""
    modifiers: Collection[str] = ()
    """Options that only adjust it. As flags, they must be satisfied too."""
    is_superseded: Callable[[Names, Names], bool] = lambda inputs, options: False
    """Whether tests that take `inputs` satisfy the requested `options` in place of `test`."""
    explain_missing: Callable[[Settings, str], str | None] = lambda settings, option: None
    """The missing prerequisite of an option, whichever tests are selected."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """By option, a suggestion to append to the error when it was not satisfied."""
    plan: Callable[[Session, Names], Iterable[tuple[str, str]]] = lambda session, inputs: ()
    """Its labelled lines of the plan, given the inputs of the tests that will run."""
    get_note: Callable[[Settings, Rows], str | None] = lambda settings, rows: None
    """A note for the report, given the rows of the whole run."""
    section: Section | None = None

    @property
    def requesting_options(self) -> frozenset[str]:
        return frozenset([*self.options, *self.limits])


class CheckSkippedError(Exception):
    """A built-in test raises this to be skipped."""


def rank_verdict(verdict: Verdict) -> int:
    """A sort key that puts the worst first."""
    return ("fail", "inconclusive", "pass").index(verdict)


def merge_results[ResultT: Result](parts: Mapping[str, ResultT]) -> ResultT:
    """Combine each token unit's result. The worst gives the verdict and leads the message."""
    worst_first = sorted(parts, key=lambda unit: rank_verdict(parts[unit].verdict))
    worst = parts[worst_first[0]]
    if len(parts) == 1:
        return worst
    return replace(
        merge_report_data(worst, parts.values()),
        message="\n\n".join(f"Scored by {unit}, {parts[unit].message}" for unit in worst_first),
        limit="none" if any(part.limit == "none" for part in parts.values()) else worst.limit,
        by_token_unit=parts,
    )


def merge_report_data[ResultT: Result](result: ResultT, parts: Collection[Result]) -> ResultT:
    """Return `result` with its report data replaced by the union of that of `parts`."""
    return replace(
        result,
        rows=Rows(row for part in parts for row in part.rows),
        evaluations=[evaluation for part in parts for evaluation in part.evaluations],
        evidence=[evaluation for part in parts for evaluation in part.evidence],
        notes=[note for part in parts for note in part.notes],
        satisfied_options=frozenset().union(*(part.satisfied_options for part in parts)),
    )


def record_result[ResultT: Result](result: ResultT) -> ResultT:
    get_session().record(result)
    return result


def require_pass[ResultT: Result](result: ResultT) -> ResultT:
    """Raise `CheckFailed` unless `result` passed, or `inconclusive = "warn"` waives it."""
    if result.passed:
        return result
    session, message = get_session(), result.message
    if result.verdict == "inconclusive":
        message = f"Inconclusive: {message}"
        if result.waivable and session.settings.inconclusive == "warn":
            warnings.warn(escape_ci_commands(message), stacklevel=3)
            return result
    command = session.sink.format_repeat_command(result.satisfied_options)
    raise CheckFailed(f"{message}\n\nRepeat with: {command}" if command else message, result)


def require_one_token_unit(result: Result) -> None:
    if result.by_token_unit:
        raise DataError(
            "These utterances are scored partly by word and partly by character, so they have no "
            'single rate. Use result.by_token_unit["words"] and ["characters"].'
        )


def validate_rate(name: str, value: float | None) -> None:
    """Reject a limit such as 15 or NaN, which no rate would exceed."""
    if value is not None and not (isinstance(value, int | float) and 0 <= value <= 1):
        raise SettingError(f"{name}={value!r}: expected a fraction from 0 to 1. 15% is 0.15.")


def resolve_margin(margin: float | str | None) -> Margin:
    try:
        return get_session().settings.margin if margin is None else Margin.parse(margin)
    except ValueError as error:
        raise SettingError(f"margin={margin!r}: {error}") from None


def get_limit_reason(failed: bool, limit: float | None) -> Reason:
    return "over_limit" if failed else "measured" if limit is None else "within_limit"
