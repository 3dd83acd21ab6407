"""The report of a run. report.json is `Report`, field for field. Rates are fractions."""

from types import GenericAlias
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from pytest_asrdiff.checks.base import LimitSource, Reason
from pytest_asrdiff.checks.evaluation import ComparisonKind
from pytest_asrdiff.checks.findings import Finding
from pytest_asrdiff.checks.sections import Verdict
from pytest_asrdiff.registry import ROW_TYPES

type RunVerdict = Literal["pass", "fail", "inconclusive", "partial", "empty"]
type TestStatus = Literal["passed", "failed", "errored", "skipped", "xfailed"]
type ExampleKind = Literal[
    "worse", "confirmed", "hunt", "broken", "finding", "silence", "perturbed", "better", "errors"
]
"""Why an utterance is shown, most informative first."""


class Outcome(msgspec.Struct, frozen=True):
    """The run's verdict. `pass` needs a complete run that measured something, and exit code 0."""

    verdict: RunVerdict
    sentence: str
    headline: str
    """The sentence up to its `cause`. It contains no user text."""
    cause: str
    exit_code: int
    tests: dict[TestStatus, int]
    measured_only: bool = False
    """True if the verdict is `pass` only because no limit is set."""


class SetScore(msgspec.Struct, frozen=True):
    """One ASR on one set. An utterance counts once, however many tests used it."""

    asr: str
    set: str
    utterances: int
    words: int
    errors: int
    wer: float
    interval: tuple[float, float]
    unit: str
    """The cluster that the CIs treat as independent: `speaker`, `sentence` or `utterance`."""
    substitutions: int
    deletions: int
    insertions: int
    cer: float
    cer_interval: tuple[float, float]
    partial: bool = False
    """True if a gate stopped early, so that these are the figures of a sample."""
    dataset: str = ""
    """`set`, without the token unit that a split set's name ends in."""


class NoSpeechScore(msgspec.Struct, frozen=True):
    """One ASR on a set with no reference words, which has no WER."""

    asr: str
    set: str
    utterances: int
    with_text: int
    insertions: int


class Speed(msgspec.Struct, frozen=True):
    """Timings of inference calls, excluding cache hits and model loading."""

    asr: str
    calls: int
    real_time_factor: float
    """Seconds of compute for each second of audio."""
    median_seconds: float
    p95_seconds: float


class CheckOutcome(msgspec.Struct, frozen=True):
    test: str
    check: str
    verdict: Verdict
    message: str
    limit: LimitSource = "explicit"
    reason: Reason | None = None


class TestOutcome(msgspec.Struct, frozen=True):
    """How a test ended."""

    test: str
    outcome: TestStatus
    message: str
    verdict: Verdict | None = None
    """The verdict of the check that failed the test, if any."""


class ExampleTranscript(msgspec.Struct, frozen=True):
    asr: str
    heard: str
    errors: int
    normalized_text: str
    normalized_heard: str
    earlier: ComparisonKind | None = None


class Example(msgspec.Struct, frozen=True):
    """An utterance that the page shows."""

    clip: str
    set: str
    text: str
    reasons: tuple[ExampleKind, ...]
    change: int | None
    """The change in errors from the `earlier` transcript."""
    transcripts: tuple[ExampleTranscript, ...]
    audio: str | None = None


class Confusion(msgspec.Struct, frozen=True):
    """A frequent error. `said` is empty for an insertion, and `heard` for a deletion."""

    asr: str
    said: str
    heard: str
    times: int
    sampled: bool


class Cases(msgspec.Struct, frozen=True):
    """Counts of utterances that this ASR matched exactly, only another did, and none did."""

    asr: str
    set: str
    passed: int
    failed: int
    indeterminable: int
    dataset: str = ""


class FailedText(msgspec.Struct, frozen=True):
    set: str
    text: str
    cases: int
    failed: int
    errors: int


class Backend(msgspec.Struct, frozen=True):
    role: str
    label: str
    spec: str
    identity: dict[str, str]
    options: dict[str, str]


class Provenance(msgspec.Struct, frozen=True):
    command: str
    date: str
    platform: str
    versions: dict[str, str]
    settings: dict[str, str]
    backends: list[Backend]


class Work(msgspec.Struct, frozen=True):
    synthesized: int
    transcribed: int
    cache_hits: int
    """Synthesized utterances and transcripts that an earlier run had cached."""


class _CommonFields(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    complete: bool
    """False if figures are missing: after an error, an interruption or a gate's early stop."""
    outcome: Outcome
    scores: list[SetScore]
    no_speech: list[NoSpeechScore] = []
    findings: list[Finding]
    clips: list[Example]
    confusions: list[Confusion]
    cases: list[Cases]
    failed_texts: list[FailedText]
    tests: list[TestOutcome]
    """The tests that ran a check, failed or ended in an error."""
    checks: list[CheckOutcome]
    errors: list[str]
    """Errors that belong to no test."""
    speeds: list[Speed]
    work: Work
    notes: list[str]
    provenance: Provenance


def get_row_fields() -> list[tuple[str, Any, Any]]:
    """Return a struct field for each row type in the registry."""
    return [(t.key, GenericAlias(list, t.struct), []) for t in ROW_TYPES]


if TYPE_CHECKING:

    class Report(_CommonFields, frozen=True, kw_only=True):
        def __getattr__(self, key: str) -> list[Any]: ...

else:
    Report = msgspec.defstruct(
        "Report", get_row_fields(), bases=(_CommonFields,), module=__name__, kw_only=True
    )
