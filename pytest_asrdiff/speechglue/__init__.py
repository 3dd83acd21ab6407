"""SpeechGLUE: train a small head on a frozen model, to test whether it encodes meaning and grammar.

This module has the public functions, the built-in test and the report section.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from pytest_asrdiff.checks.base import Check, Result, record_result, require_pass, resolve_margin
from pytest_asrdiff.checks.baseline import Baseline, get_run_baseline, require_baseline
from pytest_asrdiff.checks.evaluation import require_asr
from pytest_asrdiff.checks.sections import (
    AsrRank,
    Block,
    Caption,
    IntervalChart,
    LineChart,
    Point,
    Rows,
    RowType,
    Section,
    Summary,
    Table,
)
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.formatting import format_list
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.runtime.handle import format_summary
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.speechglue.gate import ProbeGate, ProbeGateResult, check_probe_gate
from pytest_asrdiff.speechglue.probe import (
    Probe,
    ProbeOptions,
    ProbeScore,
    build_requests,
    check_probe,
    get_task,
)

__tracebackhide__ = True


def measure_probe(
    task: str, asr: ASR | None = None, tts: TTS | None = None, **options: Unpack[ProbeOptions]
) -> Probe:
    """Run one task on one upstream, as the `probe` fixture does.

    Args:
        task: A GLUE task such as `sst2`, `acceptability`, `sentiment`, or `NAME=FILE`.
        asr: The model under test. The `encoder`, `transcript` and `random` upstreams need one.
        tts: The voice that synthesizes the texts. Defaults to the run's first voice.
        **options: The marker's options, each of which defaults to its `--speechglue-*` flag:
            `upstream` (what the head reads), `data` (a GLUE directory, hub id or table),
            `protocol` (`quick` or `full`), `train` and `test` (sample sizes), and `steps`
            (of the full protocol's training).

    Returns:
        A result that is true if the probe is above chance.
    """
    session = get_session()
    task = "mnli-matched" if task == "mnli" else task
    requests = build_requests(session.settings, [task], options)
    if len(requests) > 1:
        names = format_list([request.name for request in requests])
        raise SettingError(f"Expected one task and one upstream, but got the probes {names}.")
    return record_result(check_probe(session, requests[0], asr and require_asr(asr), tts))


def measure_probe_regression(
    probe: Probe,
    *,
    baseline: Baseline | Probe | str | os.PathLike[str],
    margin: float | str | None = None,
) -> ProbeGateResult:
    """Like `assert_no_probe_regression`, but return the result whatever its verdict."""
    session = get_session()
    if isinstance(baseline, str | os.PathLike):
        baseline = require_baseline(session, Path(baseline))
    if not (isinstance(probe, Probe) and isinstance(baseline, Baseline | Probe)):
        raise SettingError(
            f"{probe!r:.60} can't be gated against baseline={baseline!r:.60}. Pass a probe, and as "
            "`baseline` the `asr_baseline` fixture, a path or another probe."
        )
    result = check_probe_gate(probe, baseline, resolve_margin(margin))
    satisfied_options = {"margin"}
    # Where the file has transcripts too, those still need their own gate.
    if baseline is get_run_baseline(session) and isinstance(baseline, Baseline):
        satisfied_options |= set() if baseline.file.asrs and not baseline.update else {"baseline"}
    return record_result(replace(result, satisfied_options=frozenset(satisfied_options)))


def assert_no_probe_regression(
    probe: Probe,
    *,
    baseline: Baseline | Probe | str | os.PathLike[str],
    margin: float | str | None = None,
) -> ProbeGateResult:
    """Assert that a probe's primary metric has not regressed by more than a margin.

    With `--asr-update`, record the probe's predictions in the run's baseline instead.

    Args:
        probe: The `probe` fixture, or the result of `measure_probe`.
        baseline: The `asr_baseline` fixture, the path of a baseline file, or another probe with
            the same samples, protocol and voice.
        margin: The allowed loss, in the format of `--asr-margin`, which is the default. A relative
            margin is a fraction of one minus the baseline's metric.

    Raises:
        CheckFailed: The verdict is `fail` or `inconclusive`.
    """
    return require_pass(measure_probe_regression(probe, baseline=baseline, margin=margin))


def test_speechglue(session: Session, probe: Probe) -> Iterable[Result]:
    """Yield no result, because the `probe` fixture and the gate record theirs."""
    # Even good encoders are at chance on several tasks, so by default that is only reported.
    is_under_test = probe.upstream.kind in ("encoder", "transcript")
    if probe.unintelligible or (is_under_test and session.settings.speechglue_above_chance):
        require_pass(probe)
    if is_under_test and (baseline := get_run_baseline(session)):
        assert_no_probe_regression(probe, baseline=baseline)
    return ()


def _describe_plan(session: Session, inputs: Collection[str]) -> list[tuple[str, str]]:
    """Read each task, so that invalid data is a usage error before any test runs."""
    if not (session.settings.speechglue and "probe" in inputs):
        return []
    from pytest_asrdiff.speechglue.upstreams import Encoders

    requests, lines = build_requests(session.settings), []
    for request in {request.task: request for request in requests}.values():
        task = get_task(session, request)
        steps = f", {request.steps:,} steps" if request.protocol == "full" else ""
        lines.append(
            f"{task.name}: {len(task.train):,} training and {len(task.test):,} test examples, "
            f"by the {request.protocol} protocol{steps}"
        )
    if any(request.upstream in ("text", "transcript") for request in requests):
        lines.append(
            f"{format_summary(session.get_component(Encoders).text_encoder)}, to encode text"
        )
    return [("probe", line) for line in lines]


def _render_section(rows: Rows) -> Iterator[Block]:
    for gate in rows.select(ProbeGate):
        yield Summary(gate.summary[0], gate.summary[1:], gate.verdict)
    groups: defaultdict[tuple[object, ...], list[ProbeScore]] = defaultdict(list)
    for row in rows.select(ProbeScore):
        groups[row.protocol, row.task, row.data, row.train, row.test].append(row)
    for group in groups.values():
        yield Summary(f"{group[0].task}, {group[0].protocol} protocol", [group[0].data])
        yield from _render_charts(group)
        yield Table(
            "Probes",
            ("probe", "metric", "95% CI", "chance", "", "speech WER", "protocol, train/test"),
            [
                (
                    row.name,
                    f"{row.metric} {row.value:.3f}",
                    f"{row.interval[0]:.3f} to {row.interval[1]:.3f}",
                    f"{row.chance:.3f}",
                    row.outcome_label,
                    f"{row.speech.wer:.1%}" if row.speech else "",
                    f"{row.protocol}, {row.train:,}/{row.test:,}",
                )
                for row in group
            ],
        )
    if any(row.protocol == "quick" for row in rows.select(ProbeScore)):
        yield Caption("Quick-protocol scores are comparable with each other, not with the paper's.")


def _render_charts(rows: Sequence[ProbeScore]) -> Iterator[Block]:
    """`rows` are comparable: they have the same task, protocol and sample."""
    metric, chance = rows[0].metric, rows[0].chance
    scores = {r.upstream + (f" of {r.asr}" if r.asr else ""): r for r in rows if r.metric == metric}
    points = [Point(name, r.value, r.interval, mark=r.chance) for name, r in scores.items()]
    yield IntervalChart(
        f"Each upstream's {metric}", f"{metric}, with its 95% CI", points, "chance", 1
    )
    layered = {name: row for name, row in scores.items() if len(row.by_layer) > 1}
    # Reference upstreams are horizontal lines, unless no encoder has layers.
    layered = {name: row for name, row in layered.items() if row.upstream == "encoder"} or layered
    levels = {name: row.value for name, row in scores.items() if name not in layered}
    series = {name: list(enumerate(row.by_layer)) for name, row in layered.items()}
    yield LineChart(f"Each layer's {metric}", "layer", series, {"chance": chance, **levels})
    weights = {
        name: list(enumerate(row.layer_weights))
        for name, row in scores.items()
        if len(row.layer_weights) > 1
    }
    yield LineChart("Learned layer weights", "layer", weights)


def _get_sort_key(row: ProbeScore | ProbeGate, rank: AsrRank) -> object:
    return row.task, rank(row.asr), row.upstream


CHECK = Check(
    test=test_speechglue,
    is_enabled=lambda session: session.settings.speechglue and build_requests(session.settings),
    options=("speechglue",),
    is_superseded=lambda inputs, options: "default_probe" in inputs,
    plan=_describe_plan,
    section=Section(
        "probes",
        "Probes",
        _render_section,
        [
            RowType(
                "probes",
                ProbeScore,
                _get_sort_key,
                lambda r: (r.asr, r.task, r.upstream, r.protocol, r.metric),
            ),
            RowType(
                "probe_gates",
                ProbeGate,
                _get_sort_key,
                lambda r: (r.asr, r.task, r.upstream, "gate"),
            ),
        ],
        order=60,
    ),
)
