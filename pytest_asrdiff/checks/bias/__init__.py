"""The bias test: whether an ASR's error rate differs between groups of speakers."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pytest_asrdiff.checks.base import (
    Check,
    CheckSkippedError,
    Reason,
    Result,
    merge_results,
    rank_verdict,
    validate_rate,
)
from pytest_asrdiff.checks.baseline import (
    Baseline,
    get_run_baseline,
    open_comparand,
    require_baseline,
)
from pytest_asrdiff.checks.bias.decision import (
    decide_column,
    format_details,
    format_group_lines,
    format_value,
)
from pytest_asrdiff.checks.bias.measurement import (
    Bias,
    BiasMethod,
    BiasMetric,
    BiasSample,
    BiasTest,
    Group,
    Grouping,
    resolve_method,
    sort_groups,
)
from pytest_asrdiff.checks.evaluation import (
    as_utterances,
    evaluate_source,
    require_asr,
    require_words,
    tag_token_units,
)
from pytest_asrdiff.checks.groups import Bins, group_utterances
from pytest_asrdiff.checks.regression import Gate, get_built_in_gate
from pytest_asrdiff.checks.sections import (
    MAX_CHART_ROWS,
    Block,
    IntervalChart,
    Point,
    Rows,
    RowType,
    Section,
    Summary,
    Table,
)
from pytest_asrdiff.config.parsers import parse_bin_edges
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.metrics.token_units import label_token_unit
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.stats.jackknife import Integers
from pytest_asrdiff.types import Utterance


@dataclass(frozen=True, kw_only=True, repr=False)
class BiasResult(Result):
    """With several columns, `p_value`, `gap` and `groups` are of the one with the smallest p."""

    check = "bias"

    @property
    def by_column(self) -> dict[str, Bias]:
        """The row of each column. With two token units, the one with the worse verdict."""
        rows: dict[str, Bias] = {}
        for row in self.rows.select(Bias):
            rows[row.by] = min(rows.get(row.by, row), row, key=lambda r: rank_verdict(r.verdict))
        return rows

    @property
    def _most_significant_row(self) -> Bias:
        return min(
            self.rows.select(Bias), key=lambda row: 2 if row.p_value is None else row.p_value
        )

    @property
    def p_value(self) -> float | None:
        return self._most_significant_row.p_value

    @property
    def gap(self) -> float | None:
        return self._most_significant_row.gap

    @property
    def groups(self) -> dict[str, Group]:
        return self._most_significant_row.groups


def run_bias_test(
    session: Session,
    asr: ASR,
    utterances: Sequence[Utterance],
    *,
    by: Sequence[str] | None,
    bins: Bins | None,
    max_gap: float | None,
    baseline: Baseline | ASR | str | os.PathLike[str] | None,
    metric: BiasMetric | None,
    test: BiasTest | None,
    unit: str | None,
) -> BiasResult:
    """Run `check_bias` with the session's options, which the arguments override."""
    settings = session.settings
    if baseline is None:
        max_gap = settings.max_gap if max_gap is None else max_gap
    elif max_gap is not None or test is not None:
        raise SettingError(
            "baseline= asks whether a gap has widened, by the default test. Assert max_gap= or "
            "test= in a separate call."
        )
    else:
        test = "jackknife"
    if isinstance(baseline, str | os.PathLike):
        baseline = require_baseline(session, Path(baseline))
    if not isinstance(baseline, Baseline | None):
        require_asr(baseline)
    # A baseline that is being recorded will hold this model's transcripts.
    elif baseline and baseline.update:
        is_complete = baseline.is_appending(asr) and None not in baseline.find_entries(
            asr, utterances
        )
        baseline = baseline if is_complete else asr
    try:
        edges = parse_bin_edges({} if bins is None else bins)
    except ValueError as error:
        raise SettingError(f"bins={bins!r:.80}: {error}") from None
    columns = settings.group if by is None else by
    method = resolve_method(session, metric, test, unit)
    bins = {**settings.bins, **edges}
    result = check_bias(asr, utterances, columns, method, bins, max_gap, baseline)
    satisfied = {
        "group": set(settings.group) <= set(columns),
        "max_gap": max_gap == settings.max_gap,
    }
    return replace(result, satisfied_options=frozenset(filter(satisfied.get, satisfied)))


def check_bias(
    asr: ASR,
    utterances: Sequence[Utterance],
    columns: Sequence[str],
    method: BiasMethod,
    bins: Bins,
    max_gap: float | None,
    baseline: Baseline | ASR | None,
    gates: Sequence[Gate] = (),
) -> BiasResult:
    """Test each column for a gap. With `baseline`, for a wider one, unless `gates` cover it."""
    _validate_arguments(columns, method, max_gap)
    utterances = list(dict.fromkeys(utterances))
    # Before any model runs, so that a misspelt column fails early.
    groups = {column: group_utterances(utterances, column, bins)[0] for column in columns}
    previous = (
        evaluate_source(open_comparand(baseline, asr).source, utterances) if baseline else None
    )
    token_units = tag_token_units(asr.session, utterances)
    test_count = len(groups) * len(token_units.indices)
    results = {}
    for token_unit, evaluation in token_units.split(evaluate_source(asr, utterances)).items():
        require_words(evaluation)
        indices = token_units.indices[token_unit]
        sample = BiasSample(method, evaluation, previous.select(indices) if previous else None)
        gate = next((gate for gate in gates if gate.token_unit in (None, token_unit)), None)
        outcomes = []
        for column, members in groups.items():
            is_constant = [*map(len, members.values())] == [len(utterances)]
            selected = _select_members(members, indices)
            grouping = Grouping(sample, column, selected, is_constant, test_count)
            outcomes.append(_test_column(grouping, max_gap, gate))
        worst_first = sorted(outcomes, key=lambda outcome: rank_verdict(outcome[0].verdict))
        worst_row, reason = worst_first[0]
        results[token_unit] = BiasResult(
            verdict=worst_row.verdict,
            reason=reason,
            message="\n\n".join("\n  ".join(row.summary) for row, _ in worst_first),
            rows=Rows(row for row, _ in outcomes),
            evaluations=[evaluation],
        )
    return merge_results(results)


def _validate_arguments(columns: Sequence[str], method: BiasMethod, max_gap: float | None) -> None:
    if not columns:
        raise SettingError('There is nothing to group by. Give by="COLUMN", or --asr-group=COLUMN.')
    if max_gap is None:
        return
    if method.is_rate:
        validate_rate("max_gap", max_gap)
    elif not (isinstance(max_gap, int | float) and 0 <= max_gap < math.inf):
        raise SettingError(f"max_gap={max_gap!r}: expected a number, 0 or more.")
    if method.test != "jackknife":
        raise SettingError(
            f"test={method.test_name} estimates no gap to compare with max_gap={max_gap}. Remove "
            "one of them."
        )


def _select_members(members: Mapping[str, list[int]], indices: list[int]) -> dict[str, Integers]:
    """Restrict each group to `indices`, and renumber its members as indices into that list."""
    renumbered = {index: new_index for new_index, index in enumerate(indices)}
    return {
        name: np.array(selected)
        for name, group in members.items()
        if (selected := [renumbered[index] for index in group if index in renumbered])
    }


def _test_column(
    grouping: Grouping, max_gap: float | None, gate: Gate | None
) -> tuple[Bias, Reason]:
    row = grouping.build_row()
    verdict, reason, headline, worst_group = decide_column(grouping, max_gap, gate)
    headline = f"{row.asr} by {label_token_unit(row.by, row.token_unit)}: {headline}"
    summary = tuple(map(escape_controls, [headline, *format_details(grouping, row, worst_group)]))
    return msgspec.structs.replace(row, verdict=verdict, summary=summary), reason


def test_bias(session: Session, asr: ASR, all_utterances: Sequence[Utterance]) -> Iterator[Result]:
    """With a baseline, it reports both models' gaps, and the gate's slices decide."""
    settings = session.settings
    baseline = None if settings.update else get_run_baseline(session)
    gates = get_built_in_gate(session, asr, all_utterances).rows.select(Gate) if baseline else []
    if settings.max_gap is None and any(gate.partial for gate in gates):
        raise CheckSkippedError(
            "The gate stopped early, so the other utterances are not transcribed."
        )
    method, utterances = resolve_method(session), as_utterances(all_utterances)
    yield check_bias(
        asr, utterances, settings.group, method, settings.bins, settings.max_gap, baseline, gates
    )


def _render_section(rows: Rows) -> Iterator[Block]:
    for row in rows.select(Bias):
        yield Summary(row.summary[0], row.summary[1:], row.verdict, list(format_group_lines(row)))
        points, table_rows = [], []
        for name, group in sort_groups(row.groups).items():
            value = "" if group.value is None else format_value(group.value, row.is_rate)
            interval, status = "", "not tested"
            if group.tested and group.value is not None and group.interval:
                points.append(Point(name, group.value, group.interval, mark=group.baseline_value))
                interval = " to ".join(format_value(bound, row.is_rate) for bound in group.interval)
                status = ""
            counts = f"{group.speakers:,}", f"{group.utterances:,}"
            table_rows.append((name, value, interval, *counts, status))
        title, half = f"{row.metric} of each tested group", MAX_CHART_ROWS // 2
        if len(points) > MAX_CHART_ROWS:
            points[half:-half], title = [], f"{row.metric} of the {half} worst and best groups"
        axis = f"{row.metric}{' in %' * row.is_rate}, with its 95% CI"
        yield IntervalChart(title, axis, points, "baseline", 100 if row.is_rate else 1)
        header = "group", row.metric, "95% CI", "speakers", "utterances", ""
        yield Table("Groups", header, table_rows, is_detail=True)


def _build_group_records(row: Bias) -> Iterator[dict[str, Any]]:
    common = {"asr": row.asr, "set": row.set, "check": "bias", "by": row.by}
    for name, group in row.groups.items():
        yield common | {"group": name, "metric": row.metric} | msgspec.structs.asdict(group)


_ROW_TYPE = RowType(
    "bias",
    Bias,
    sort_key=lambda row, rank: (rank(row.asr), row.set, row.by),
    junit_name=lambda row: (row.asr, "bias", row.by, row.token_unit),
    to_group_records=_build_group_records,
)
CHECK = Check(
    test=test_bias,
    is_enabled=lambda session: (
        session.settings.group
        and (session.settings.update is None or "max_gap" in session.settings.explicit)
    ),
    options=("group",),
    limits=("max_gap",),
    # The groups are then slices of that test's gate, which may be on other data than the run's.
    is_superseded=lambda inputs, options: "baseline" in inputs and "max_gap" not in options,
    explain_missing=lambda settings, option: (
        None if settings.group else "It compares groups: add --asr-group"
    ),
    section=Section("bias", "Bias", _render_section, [_ROW_TYPE], order=15),
)
