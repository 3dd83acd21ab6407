"""The latency of one ASR against another. Machine load drifts, so their calls are interleaved."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from pytest_asrdiff.checks.base import Check, Result, get_limit_reason
from pytest_asrdiff.checks.evaluation import as_utterances, require_asr
from pytest_asrdiff.checks.sections import Block, Rows, RowType, Section, Table, Verdict
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.formatting import format_count
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.stats.jackknife import estimate_rate
from pytest_asrdiff.types import Utterance

_MIN_UTTERANCES = 5


class SpeedRatio(msgspec.Struct, frozen=True):
    """An ASR's compute time over its baseline's."""

    asr: str
    baseline: str
    utterances: int
    ratio: float
    interval: tuple[float, float]
    max_ratio: float
    verdict: Verdict


@dataclass(frozen=True, kw_only=True, repr=False)
class SpeedResult(Result):
    check = "speed"
    ratio: float
    """The ASR's time over the baseline's."""
    interval: tuple[float, float]


def check_speed(
    asr: ASR, speech: Utterance | Iterable[Utterance], baseline: ASR, *, max_ratio: float
) -> SpeedResult:
    if not (isinstance(max_ratio, int | float) and 0 < max_ratio < math.inf):
        raise SettingError(f"max_ratio={max_ratio!r}: expected a ratio of times, such as 1.2.")
    pair = (require_asr(asr), require_asr(baseline))
    utterances = as_utterances(speech)
    for model in pair:
        model.measure_latency(utterances[0], is_warmup=True)
    seconds = np.zeros((2, len(utterances)))
    with asr.session.progress.show_count(f"Timing {asr.label}", len(utterances)) as advance:
        for index, utterance in enumerate(utterances):
            # Alternate which ASR goes first.
            for side in (index % 2, 1 - index % 2):
                seconds[side, index] = pair[side].measure_latency(utterance)
            advance()
    estimate = estimate_rate(seconds[0] * 1e9, seconds[1] * 1e9, np.arange(len(utterances)))
    low, high = max(0.0, estimate.interval[0]), estimate.interval[1]
    verdict: Verdict = "inconclusive"
    if len(utterances) >= _MIN_UTTERANCES:
        verdict = "pass" if high <= max_ratio else "fail" if low > max_ratio else "inconclusive"
    lines = [
        f"{asr.label} took {estimate.value:.2f} times as long as {baseline.label} (95% CI "
        f"{low:.2f} to {high:.2f}) on {format_count(len(utterances), 'utterance')}; the limit is "
        f"{max_ratio}."
    ]
    lines += [
        f"{model.label}: median {np.median(times):.3f} s, p95 {np.percentile(times, 95):.3f} s "
        "per utterance."
        for model, times in zip(pair, seconds, strict=True)
    ]
    if verdict == "inconclusive":
        size_factor = ((high - estimate.value) / max(abs(max_ratio - estimate.value), 0.01)) ** 2
        required_count = max(_MIN_UTTERANCES, math.ceil(len(utterances) * size_factor))
        lines.append(
            f"Settling it would take about {required_count:,} utterances, or an idle machine."
        )
    interval, reason = (low, high), get_limit_reason(verdict == "fail", max_ratio)
    row = SpeedRatio(
        asr.label,
        baseline.label,
        len(utterances),
        estimate.value,
        interval,
        float(max_ratio),
        verdict,
    )
    return SpeedResult(
        verdict=verdict,
        message="\n".join(lines),
        reason="insufficient_data" if verdict == "inconclusive" else reason,
        rows=Rows([row]),
        ratio=estimate.value,
        interval=interval,
    )


def _render_section(rows: Rows) -> Iterator[Block]:
    yield Table(
        "Speed against a baseline",
        ("ASR", "baseline", "time ratio", "95% CI", "limit", "verdict"),
        [
            (
                r.asr,
                r.baseline,
                f"{r.ratio:.2f}",
                f"{r.interval[0]:.2f} to {r.interval[1]:.2f}",
                f"{r.max_ratio:g}",
                r.verdict,
            )
            for r in rows.select(SpeedRatio)
        ],
    )


CHECK = Check(
    section=Section(
        "speed",
        "Speed",
        _render_section,
        [RowType("speed_ratios", SpeedRatio, junit_name=lambda row: (row.asr, "speed"))],
    )
)
