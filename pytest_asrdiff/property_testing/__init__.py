"""Hypothesis properties. This module has the verdict on one, and does not import Hypothesis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from pytest_asrdiff.checks.base import Check, Reason, Result, get_limit_reason, merge_report_data
from pytest_asrdiff.checks.sections import Block, Rows, RowType, Section, Table, Verdict
from pytest_asrdiff.formatting import format_count


class PropertyRate(msgspec.Struct, frozen=True):
    """How often a Hypothesis property failed. Attempts made while shrinking are left out."""

    test: str
    examples: int
    failures: int
    rate: float
    max_failure_rate: float
    verdict: Verdict


@dataclass(frozen=True, kw_only=True, repr=False)
class PropertyResult(Result):
    check = "property"
    examples: int
    """The distinct examples that passed or failed."""
    failures: int
    inconclusive: int


def check_property(
    test: str, verdicts: Sequence[Verdict], results: Sequence[Result], *, max_failure_rate: float
) -> PropertyResult:
    """Judge one verdict for each distinct example. `results` are what those examples recorded."""
    failures, inconclusive = verdicts.count("fail"), verdicts.count("inconclusive")
    examples = len(verdicts) - inconclusive
    rate = failures / examples if examples else 0.0
    counts = f"{failures:,} of {format_count(examples, 'example')} failed ({rate:.1%})"
    limit = f"the limit of {max_failure_rate:.1%}"
    note = f" Another {inconclusive:,} had no verdict." if inconclusive else ""

    verdict: Verdict = "inconclusive"
    if failures and not max_failure_rate:
        verdict, message = "fail", f"{counts}, and none may.{note}"
    elif inconclusive > examples:
        message = (
            f"{inconclusive:,} of {format_count(len(verdicts), 'example')} had no verdict, so the "
            "property was not measured. Check that the ASR recognises these texts."
        )
    elif not examples:
        message = "No example was run. Check the strategies, `assume` and `phases`."
    elif rate > max_failure_rate:
        verdict, message = "fail", f"{counts}, over {limit}.{note}"
    elif (failures + inconclusive) / len(verdicts) > max_failure_rate:
        message = (
            f"{counts}.{note} Had those failed, it would be over {limit}. Check that the ASR "
            "recognises these texts, or raise max_failure_rate."
        )
    elif (examples - 1) / examples < max_failure_rate:
        message = (
            f"{counts}, but with so few, only all of them failing could be over {limit}. "
            "Raise max_examples, or give the strategies more to draw from."
        )
    else:
        verdict, message = "pass", f"{counts}, within {limit}.{note}"

    reason: Reason = (
        "insufficient_data"
        if verdict == "inconclusive"
        else get_limit_reason(verdict == "fail", max_failure_rate)
    )
    result = PropertyResult(
        verdict=verdict,
        reason=reason,
        message=message,
        examples=examples,
        failures=failures,
        inconclusive=inconclusive,
    )
    result = merge_report_data(result, results)
    if examples:
        result.rows.append(
            PropertyRate(test, examples, failures, rate, float(max_failure_rate), verdict)
        )
    return result


def _render_section(rows: Rows) -> Iterator[Block]:
    yield Table(
        "Properties",
        ("property", "failing examples", "allowed", "verdict"),
        [
            (
                r.test,
                f"{r.failures:,} of {r.examples:,} ({r.rate:.0%})",
                f"{r.max_failure_rate:.0%}",
                r.verdict,
            )
            for r in rows.select(PropertyRate)
        ],
    )


CHECK = Check(
    section=Section(
        "properties",
        "Properties",
        _render_section,
        [
            RowType(
                "properties", PropertyRate, lambda row, rank: row.test, lambda row: ("property",)
            )
        ],
    )
)
