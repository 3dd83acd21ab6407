"""Rendering a report into blocks, and the sections that pool results across checks."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import nlargest
from itertools import chain, groupby, takewhile
from typing import NamedTuple

from msgspec.structs import astuple

from pytest_asrdiff.checks.base import rank_verdict
from pytest_asrdiff.checks.evaluation import FEW_SPEAKERS_NOTE
from pytest_asrdiff.checks.findings import Finding, format_confusion, format_status
from pytest_asrdiff.checks.metamorphic import TRANSFORMED_DATASET
from pytest_asrdiff.checks.robustness import NO_SPEECH_DATASET
from pytest_asrdiff.checks.sections import (
    MAX_CHART_ROWS,
    BarChart,
    Block,
    Caption,
    IntervalChart,
    Point,
    Rows,
    Section,
    Summary,
    Table,
    Verdict,
)
from pytest_asrdiff.formatting import format_count, format_percent_range, quote_text
from pytest_asrdiff.registry import SECTIONS
from pytest_asrdiff.report.index import MAX_CONFUSION_UTTERANCES, UNALTERED_DATASETS
from pytest_asrdiff.report.model import (
    Cases,
    Confusion,
    FailedText,
    NoSpeechScore,
    Report,
    SetScore,
)

_MAX_CAUSES_PER_ASR = 5
_MAX_TEXTS_CHARTED, _MAX_TEXT_LENGTH = 10, 23


class RenderedSection(NamedTuple):
    section: Section
    blocks: list[Block]
    worst: Verdict | None
    """The worst verdict of the section's rows, unless that is `pass`."""


def render_sections(report: Report) -> Iterator[RenderedSection]:
    """Yield the non-empty sections in order.

    Rows are sorted by severity, so a renderer that truncates drops passes before failures.
    """
    lists = (value for value in astuple(report) if isinstance(value, list))
    rows = Rows(sorted(chain(*lists), key=lambda row: rank_severity(_get_shortfall(row))))
    shortfalls = list(takewhile(_get_shortfall, rows))
    for section in sorted([*_COMMON_SECTIONS, *SECTIONS], key=lambda section: section.order):
        if blocks := list(filter(_has_content, section.render(rows))):
            structs = {row_type.struct for row_type in section.row_types}
            worst = next((row.verdict for row in shortfalls if type(row) in structs), None)
            yield RenderedSection(section, blocks, worst)


def rank_severity(verdict: Verdict | None) -> int:
    """A sort key that puts the worst first, and ranks no verdict as `pass`."""
    return rank_verdict(verdict or "pass")


def format_speeds(report: Report) -> dict[str, str]:
    """By ASR. Timings are in no section, because they vary between runs."""
    return {
        s.asr: f"RTFx {1 / s.real_time_factor:,.1f}; "
        f"latency median {s.median_seconds:.2f} s, p95 {s.p95_seconds:.2f} s"
        for s in report.speeds
        if s.real_time_factor
    }


def _get_shortfall(row: object) -> Verdict | None:
    """Return the row's verdict, if it has one other than `pass`."""
    verdict = getattr(row, "verdict", None)
    return verdict if verdict in ("fail", "inconclusive") else None


def _has_content(block: Block) -> bool:
    return all(getattr(block, name, True) for name in ("rows", "points", "series"))


def _render_scores(rows: Rows) -> Iterator[Block]:
    scores = [score for score in rows.select(SetScore) if score.dataset in UNALTERED_DATASETS]
    # The CI of a test's few custom sentences would dominate the axis.
    charted = [score for score in scores if score.dataset != "custom"] or scores
    has_one_set = len({score.set for score in charted}) == 1
    points = []
    for score in charted:
        label = score.asr if has_one_set else f"{score.asr}, {score.set}"
        points.append(Point(label + " (partial)" * score.partial, score.wer, score.interval))
    yield IntervalChart("WER of each ASR", "WER in %, with its 95% CI", points)
    yield Table(
        "WER of each ASR",
        ("ASR", "set", "utterances", "WER", "95% CI", "CER", "sub/del/ins"),
        [
            (
                s.asr,
                s.set,
                f"{s.utterances:,}" + " (partial)" * s.partial,
                f"{s.wer:.1%}",
                format_percent_range(s.interval),
                f"{s.cer:.1%}",
                f"{s.substitutions}/{s.deletions}/{s.insertions}",
            )
            for s in scores
        ],
    )
    if any(score.unit == "utterance" for score in rows.select(SetScore)):
        yield Caption(FEW_SPEAKERS_NOTE)
    yield Table(
        "Text on audio with no speech",
        ("ASR", "set with no speech", "utterances", "with text", "inserted words"),
        [
            (r.asr, r.set, f"{r.utterances:,}", f"{r.with_text:,}", f"{r.insertions:,}")
            for r in rows.select(NoSpeechScore)
        ],
    )


def _render_findings(rows: Rows) -> Iterator[Block]:
    by_asr: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in rows.select(Finding):
        if finding.origin != NO_SPEECH_DATASET:
            by_asr[finding.asr].append(finding)
    for asr, findings in by_asr.items():
        confirmed = [finding for finding in findings if finding.confirmed]
        causes: defaultdict[str, list[Finding]] = defaultdict(list)
        for finding in confirmed or findings:
            causes[format_confusion(finding)].append(finding)
        top_causes = nlargest(_MAX_CAUSES_PER_ASR, causes, key=lambda cause: len(causes[cause]))
        width, lines = max(map(len, top_causes)), []
        for cause in top_causes:
            first, *others = causes[cause]
            status = "" if first.confirmed else f" ({format_status(first)})"
            more = f" and {len(others):,} more" if others else ""
            lines.append(f"{cause:<{width}}  in {quote_text(first.text, 64)}{more}{status}")
        total = format_count(len(findings), "finding")
        yield Summary(f"{asr}: {total}, {len(confirmed):,} confirmed in a second voice", lines)
    if by_asr:
        yield Caption(
            "A finding is an error where another ASR was right. It fails no test.", is_detail=True
        )


def _render_confusions(rows: Rows) -> Iterator[Block]:
    confusions = rows.select(Confusion)
    for asr, group in groupby(confusions, lambda row: row.asr):
        cells = [(r.said or "(inserted)", r.heard or "(deleted)", f"{r.times:,}") for r in group]
        yield Table(
            "Commonest errors", ("REF", f"HYP of {asr}", "count"), cells[:10], is_detail=True
        )
    if any(row.sampled for row in confusions):
        yield Caption(
            f"Counted in a sample of {MAX_CONFUSION_UTTERANCES:,} utterances with errors.",
            is_detail=True,
        )


def _render_failures(rows: Rows) -> Iterator[Block]:
    """ASDF's first two charts. They need two ASRs, since a failure needs corroboration."""
    if not (texts := rows.select(FailedText)[:_MAX_TEXTS_CHARTED]):
        return
    cases = [
        c for c in rows.select(Cases) if c.dataset in (*UNALTERED_DATASETS, TRANSFORMED_DATASET)
    ]
    compared = {row.set for row in cases if row.failed}
    if cases := [row for row in cases if row.set in compared][:MAX_CHART_ROWS]:
        labels = [row.asr if len(compared) == 1 else f"{row.asr}, {row.set}" for row in cases]
        yield BarChart("Failures per ASR", "failed cases", labels, {"": [c.failed for c in cases]})
    labels = [t.text[:_MAX_TEXT_LENGTH] + "…" * (len(t.text) > _MAX_TEXT_LENGTH) for t in texts]
    counts = {"failed cases": [t.failed for t in texts], "word errors": [t.errors for t in texts]}
    yield BarChart("Failures per text: the worst", "count", labels, counts)


_COMMON_SECTIONS = (
    Section("wer", "WER", _render_scores, order=20),
    Section("findings", "Findings", _render_findings, order=40),
    Section("confusions", "Confusions", _render_confusions, order=45),
    Section("failures", "Failures, as in ASDF", _render_failures, order=46),
)
