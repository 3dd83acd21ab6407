"""The keyword check: the recall and the false insertions of each term."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from pytest_asrdiff.checks.base import Check, Names, Reason, Result, validate_rate
from pytest_asrdiff.checks.evaluation import (
    Evaluation,
    as_utterances,
    evaluate_source,
    require_asr,
    score_transcripts,
    tag_token_units,
)
from pytest_asrdiff.checks.limits import describe_recognition_failure
from pytest_asrdiff.checks.sections import Block, Rows, RowType, Section, Table
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.formatting import format_count, format_list, quote_text
from pytest_asrdiff.metrics.terms import Occurrence, TermMatcher
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.types import Transcript, Utterance

_MAX_FAILURES_SHOWN = 5
_MAX_ABSENT_TERMS_SHOWN = 50
_LIMIT_OPTIONS = ("min_recall", "max_insertions")


class Keyword(msgspec.Struct, frozen=True):
    """One term's occurrences in the references (`said`), and how many were recognised (`heard`)."""

    asr: str
    set: str
    term: str
    said: int
    heard: int
    recall: float | None
    """None if no reference contains the term."""
    false_insertions: int


@dataclass(frozen=True, kw_only=True, repr=False)
class KeywordResult(Result):
    check = "keywords"

    @property
    def by_term(self) -> dict[str, Keyword]:
        return {row.term: row for row in self.rows.select(Keyword)}


def check_keywords(
    asr: ASR,
    speech: Utterance | Iterable[Utterance],
    terms: Iterable[str],
    *,
    min_recall: float | None,
    max_insertions: int | None,
) -> KeywordResult:
    validate_rate("min_recall", min_recall)
    if max_insertions is not None and not (isinstance(max_insertions, int) and max_insertions >= 0):
        raise SettingError(f"max_insertions={max_insertions!r}: expected an integer, 0 or more.")
    terms = list(dict.fromkeys(terms))
    if not terms:
        raise SettingError("There are no keywords. Pass terms=, or list them with --asr-keywords.")
    evaluation = evaluate_source(require_asr(asr), as_utterances(speech))
    rows, first_errors = _count_terms(evaluation, terms)
    cause, lines = _judge_terms(evaluation, rows, first_errors, min_recall, max_insertions)
    absent_terms = [row.term for row in rows if not row.said]
    if min_recall and absent_terms and not cause:
        cause = "insufficient_data"
        lines = [
            f"{_format_absent_terms(absent_terms)}, so recall is undefined. Add an utterance with "
            "each term, or remove it from the list."
        ]
    parts = tag_token_units(asr.session, evaluation.utterances).split(evaluation).values()
    has_limit = min_recall is not None or max_insertions is not None
    if not has_limit and (failures := list(filter(None, map(describe_recognition_failure, parts)))):
        cause, lines = "recognition_failure", failures + lines
    return KeywordResult.from_cause(
        cause,
        lines,
        has_limit=has_limit,
        rows=Rows(rows),
        evaluations=list(parts),
        notes=[f"{_format_absent_terms(absent_terms)}."] if absent_terms else [],
        satisfied_options=frozenset({"keywords"} if {*asr.session.keywords} <= {*terms} else ()),
    )


def find_terms(
    evaluation: Evaluation, terms: Sequence[str]
) -> Iterator[tuple[int, str, Occurrence]]:
    """Yield each occurrence, with the index of its utterance and the term as the user wrote it."""
    matcher = TermMatcher(terms)
    for index, transcript in enumerate(evaluation.transcripts):
        for term, occurrence in matcher.find_occurrences(transcript.score, transcript.scorer):
            yield index, term, occurrence


def _count_terms(
    evaluation: Evaluation, terms: Sequence[str]
) -> tuple[list[Keyword], dict[str, int]]:
    """Return a row for each term, and the index of the first utterance with an error on it."""
    totals, hits, insertions = Counter[str](), Counter[str](), Counter[str]()
    first_errors: dict[str, int] = {}
    for index, term, occurrence in find_terms(evaluation, terms):
        is_insertion = occurrence.position is None
        (insertions if is_insertion else totals)[term] += 1
        if occurrence.is_recognized and not is_insertion:
            hits[term] += 1
        else:
            first_errors.setdefault(term, index)
    key = evaluation.asr, evaluation.dataset_name
    recalls = {term: hits[term] / total for term, total in totals.items()}
    rows = [Keyword(*key, t, totals[t], hits[t], recalls.get(t), insertions[t]) for t in terms]
    return rows, first_errors


def _judge_terms(
    evaluation: Evaluation,
    rows: list[Keyword],
    first_errors: dict[str, int],
    min_recall: float | None,
    max_insertions: int | None,
) -> tuple[Reason | None, list[str]]:
    failed_rows = [
        row
        for row in rows
        if (min_recall is not None and row.recall is not None and row.recall < min_recall)
        or (max_insertions is not None and row.false_insertions > max_insertions)
    ]
    limits = [] if min_recall is None else [f"recall of {min_recall:.0%} or more"]
    limits += [] if max_insertions is None else [f"at most {max_insertions} false insertions"]
    requirement = f"Required: {' and '.join(limits)}." if limits else "No limit is set."
    if not failed_rows:
        return None, [f"{evaluation.asr} {_format_counts(rows)}. {requirement}"]
    failed_terms = format_list([quote_text(row.term) for row in failed_rows])
    examples = (
        f"\n{quote_text(row.term)}: {_format_counts([row])}, as in "
        + evaluation.format_utterance(first_errors[row.term])
        for row in failed_rows[:_MAX_FAILURES_SHOWN]
    )
    return "over_limit", [f"{evaluation.asr} failed on {failed_terms}. {requirement}", *examples]


def _format_counts(rows: Sequence[Keyword]) -> str:
    total = format_count(sum(row.said for row in rows), "keyword occurrence")
    insertions = format_count(sum(row.false_insertions for row in rows), "false insertion")
    return f"recognised {sum(row.heard for row in rows):,} of {total}, with {insertions}"


def validate_keywords(
    session: Session, utterances: Sequence[Utterance], terms: Sequence[str]
) -> list[str]:
    """Return a note on the terms that no reference contains. Raise if that is all of them."""
    if not terms:
        return []
    references = score_transcripts(
        session, "", utterances, (Transcript(utterance.text) for utterance in utterances)
    )
    present_terms = {term for _, term, _ in find_terms(references, terms)}
    if not present_terms:
        raise DataError(
            f"{_format_absent_terms(terms)}, so there is no keyword for the gate to check. Write "
            "one term on each line, spelt as in the references, or add utterances with them."
        )
    absent = [term for term in terms if term not in present_terms]
    return [f"{_format_absent_terms(absent)}, which the gate cannot check."] if absent else []


def _format_absent_terms(terms: Sequence[str]) -> str:
    quoted_terms = [quote_text(term) for term in terms]
    return f"No reference contains {format_list(quoted_terms, _MAX_ABSENT_TERMS_SHOWN)}"


def test_keywords(session: Session, asr: ASR, utterances: Sequence[Utterance]) -> Iterator[Result]:
    settings = session.settings
    result = check_keywords(
        asr,
        utterances,
        session.keywords,
        min_recall=settings.min_recall,
        max_insertions=settings.max_insertions,
    )
    yield replace(result, satisfied_options=CHECK.requesting_options)


def _describe_plan(session: Session, inputs: Names) -> Iterator[tuple[str, str]]:
    if session.settings.keywords:
        yield "terms", format_count(len(session.keywords), "keyword")


def _render_section(rows: Rows) -> Iterator[Block]:
    worst_first = sorted(rows.select(Keyword), key=lambda r: r.heard - r.said - r.false_insertions)
    cells = [
        (
            row.asr,
            row.term,
            f"{row.heard:,} of {row.said:,}",
            "no occurrence" if row.recall is None else f"{row.recall:.0%}",
            f"{row.false_insertions:,}",
        )
        for row in worst_first
    ]
    yield Table("Keywords", ("ASR", "keyword", "recognised", "recall", "false insertions"), cells)


_ROW_TYPE = RowType(
    "keywords",
    Keyword,
    sort_key=lambda row, rank: (row.set, row.term, rank(row.asr)),
    junit_name=lambda row: (row.asr, "keyword", row.term),
)
CHECK = Check(
    test=test_keywords,
    is_enabled=lambda session: (
        session.settings.explicit.intersection(_LIMIT_OPTIONS)
        or (session.settings.keywords and session.settings.baseline is None)
    ),
    options=("keywords",),
    limits=_LIMIT_OPTIONS,
    plan=_describe_plan,
    section=Section("keywords", "Keywords", _render_section, [_ROW_TYPE]),
)
