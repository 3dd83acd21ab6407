"""What the bias test measures: the metric on each utterance, and the statistics of each group."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from numbers import Real
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt

from pytest_asrdiff.backends.python import import_object
from pytest_asrdiff.checks.evaluation import (
    Clusters,
    Evaluation,
    assign_clusters,
    require_paired_totals,
    require_total,
    resolve_metric,
)
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.errors import AsrdiffError, SettingError, format_exception, suggest_name
from pytest_asrdiff.metrics.metric import Metric
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.stats.disparity import (
    ALPHA,
    MIN_CLUSTERS_PER_GROUP,
    Disparity,
    apply_holm_correction,
)
from pytest_asrdiff.stats.jackknife import ClusterSums, Floats, Integers, estimate_from_shifts

type BiasMetric = str | Metric | Callable[[str, str], float]
type BiasTest = str | Callable[..., Any]

_TESTS = ("jackknife", "kruskal", "mannwhitney")
_UNITS = ("speaker", "utterance")
_MAX_GROUPS = 100


class Group(msgspec.Struct, frozen=True):
    tested: bool
    speakers: int
    """Voices if the speech is synthetic, and utterances if no speaker is named."""
    utterances: int
    words: int
    wer: float | None
    """None for a group without words."""
    value: float | None = None
    """The pooled metric, which the fields below describe. None if the group's total is 0."""
    interval: tuple[float, float] | None = None
    mean: float | None = None
    median: float | None = None
    standard_deviation: float | None = None
    minimum: float | None = None
    maximum: float | None = None
    baseline_value: float | None = None


class GroupPair(msgspec.Struct, frozen=True):
    worse: str
    better: str
    gap: float
    interval: tuple[float, float]
    p_value: float
    """Corrected for the number of pairs and of columns."""
    differs: bool


class Bias(msgspec.Struct, frozen=True, kw_only=True):
    asr: str
    set: str
    by: str
    verdict: Literal["pass", "fail", "inconclusive"]
    summary: tuple[str, ...]
    metric: str
    test: str
    unit: str
    unlabelled: int
    groups: dict[str, Group]
    p_value: float | None = None
    """Corrected for the number of columns. None with under two groups to test."""
    worst: str | None = None
    best: str | None = None
    gap: float | None = None
    ratio: float | None = None
    """None where the best group has no errors."""
    detectable_gap: float | None = None
    baseline_gap: float | None = None
    pairs: tuple[GroupPair, ...] = ()
    token_unit: str | None = None
    is_rate: bool = True
    """False for a function of two texts, whose scale is unknown."""

    def __hash__(self) -> int:
        return hash((self.asr, self.set, self.by, self.summary))


def sort_groups(groups: Mapping[str, Group]) -> dict[str, Group]:
    """Put tested groups first, in descending order of the metric."""
    return dict(sorted(groups.items(), key=lambda g: (not g[1].tested, -(g[1].value or 0))))


class MetricValues(NamedTuple):
    """The metric on each utterance. It pools as Σcounts / Σtotals."""

    counts: Floats
    totals: Floats
    descriptions: Mapping[int, Sequence[str]] = {}
    error_size: float = 1

    def compute_rate(self, indices: Integers) -> float:
        return float(self.counts[indices].sum() / self.totals[indices].sum())


@dataclass(frozen=True)
class BiasMethod:
    """The metric, the significance test, and the unit that the test treats as independent."""

    metric: Metric | Callable[[str, str], float]
    test: BiasTest
    unit: str

    @property
    def is_rate(self) -> bool:
        return isinstance(self.metric, Metric)

    @property
    def metric_name(self) -> str:
        return _get_name(self.metric)

    @property
    def test_name(self) -> str:
        return _get_name(self.test)

    def format_gap(self, gap: float, suffix: str = " pp") -> str:
        return f"{100 * gap:.1f}{suffix}" if self.is_rate else f"{gap:.4g}"

    def measure_utterances(self, evaluation: Evaluation) -> MetricValues:
        if isinstance(self.metric, Metric):
            errors, totals, descriptions = measurement = evaluation.measure_metric(self.metric)
            require_total(evaluation, self.metric, measurement)
            return MetricValues(errors.astype(float), totals.astype(float), descriptions)
        values = np.zeros(len(evaluation.scores))
        for index, score in enumerate(evaluation.scores):
            texts = score.normalized_reference, score.normalized_hypothesis
            location = evaluation.utterances[index].source_location
            values[index] = _call_user_function(self.metric, texts, location)
        # The function's scale is unknown, so its range serves as the size of one error.
        return MetricValues(values, np.ones(len(values)), error_size=float(np.ptp(values)) or 1)

    def test_samples(self, samples: Sequence[Floats]) -> float:
        """Return the p-value of any test but the jackknife, given one sample per group."""
        if isinstance(self.test, str):
            from scipy import stats

            if np.ptp(np.concatenate(samples)) == 0:
                return 1.0  # Rank tests are undefined when all values are tied.
            scipy_test = stats.kruskal if self.test == "kruskal" else stats.mannwhitneyu
            with warnings.catch_warnings(action="ignore"):
                return float(scipy_test(*samples).pvalue)
        p_value = _call_user_function(self.test, samples, f"{len(samples)} groups")
        if not 0 <= p_value <= 1:
            raise SettingError(f"{self.test_name} returned {p_value}. Return a p-value, 0 to 1.")
        return p_value


def resolve_method(
    session: Session,
    metric: BiasMetric | None = None,
    test: BiasTest | None = None,
    unit: str | None = None,
) -> BiasMethod:
    """An argument that is None is read from the settings."""
    settings = session.settings
    unit = settings.bias_unit if unit is None else unit
    if unit not in _UNITS:
        raise SettingError(f"unit={unit!r}: no such unit. Known: {', '.join(_UNITS)}.")
    loaded_metric, _ = _load_argument(settings, "metric", metric)
    if not callable(loaded_metric):
        try:
            loaded_metric = resolve_metric(session, loaded_metric)
        except SettingError as error:
            hint = "--asr-bias-metric and metric= also take a function of two texts."
            raise SettingError(f"{error} {hint}") from None
    loaded_test, source = _load_argument(settings, "test", test)
    if isinstance(loaded_test, str):
        # Also accept Kruskal-Wallis and mannwhitneyu.
        letters = "".join(filter(str.isalpha, loaded_test.lower()))
        loaded_test = letters.removesuffix("wallis").removesuffix("u")
    if not (callable(loaded_test) or loaded_test in _TESTS):
        raise SettingError(
            f"{source}: no such test.{suggest_name(str(loaded_test), _TESTS)} Known: "
            f"{', '.join(_TESTS)}, or a function (py:MODULE:NAME)."
        )
    return BiasMethod(loaded_metric, loaded_test, unit)


def _load_argument(settings: Settings, name: str, value: Any) -> tuple[Any, str]:
    """Apply the default and import `py:MODULE:NAME`. Also return the source, for messages."""
    directory, source = settings.working_directory, f"{name}={value!r:.80}"
    if value is None:
        value = getattr(settings, f"bias_{name}")
        directory = settings.get_base_directory(f"bias_{name}")
        source = f"--asr-bias-{name}={value}"
    if isinstance(value, str) and value.startswith("py:"):
        try:
            value = import_object(value[3:], directory)
        except AsrdiffError as error:
            raise SettingError(f"{source}: {error}") from error
    return value, source


def _get_name(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def _call_user_function(
    function: Callable[..., Any], arguments: Sequence[object], subject: str
) -> float:
    try:
        result = function(*arguments)
    except Exception as error:
        raise SettingError(
            f"{_get_name(function)} failed on {subject}: {format_exception(error)}"
        ) from error
    value = getattr(result, "pvalue", result)
    if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
        raise SettingError(
            f"{_get_name(function)} returned {value!r:.80} on {subject}. Return a finite number."
        )
    return float(value)


class BiasSample:
    """The measurements of one token unit's utterances, which all columns share."""

    def __init__(
        self, method: BiasMethod, evaluation: Evaluation, baseline: Evaluation | None
    ) -> None:
        self.method, self.evaluation = method, evaluation
        self.errors, self.words = evaluation.errors, evaluation.words
        self.values = method.measure_utterances(evaluation)
        self.baseline = method.measure_utterances(baseline) if baseline else None
        if self.baseline:
            require_paired_totals(method.metric_name, self.baseline.totals, self.values.totals)
        # No fallback to utterances when speakers are few, since they can't represent a group.
        self.speakers = assign_clusters(evaluation.utterances, min_speakers=1)
        self.clusters = self.speakers
        if method.unit == "utterance":
            self.clusters = Clusters("utterance", np.arange(len(self.words)))
        has_speaker = np.array([u.cluster is not None for u in evaluation.utterances])
        # An utterance with no speaker may belong to a named one, so it does not add a speaker.
        self._is_countable: npt.NDArray[np.bool_] = (self.values.totals > 0) & (
            has_speaker | ~has_speaker.any()
        )

    def count_speakers(self, indices: Integers) -> int:
        """Count the speakers who contribute to the metric's total."""
        return len(np.unique(self.speakers.indices[indices][self._is_countable[indices]]))

    def sum_by_cluster(self, values: MetricValues, indices: Integers) -> ClusterSums:
        clusters = self.clusters.indices[indices]
        return ClusterSums.from_counts(values.counts[indices], values.totals[indices], clusters)


@dataclass(frozen=True)
class Grouping:
    """A sample, partitioned by one column."""

    sample: BiasSample
    column: str
    members: Mapping[str, Integers]
    is_constant: bool
    """Whether one label covers the data, in every token unit."""
    test_count: int
    """The columns times the token units. They share one family-wise error rate."""

    @cached_property
    def unlabelled_indices(self) -> Integers:
        is_unlabelled = np.ones(len(self.sample.words), bool)
        for indices in self.members.values():
            is_unlabelled[indices] = False
        return np.flatnonzero(is_unlabelled)

    @cached_property
    def speaker_counts(self) -> dict[str, int]:
        return {name: self.sample.count_speakers(part) for name, part in self.members.items()}

    @cached_property
    def tested_names(self) -> list[str]:
        names = [name for name, n in self.speaker_counts.items() if n >= MIN_CLUSTERS_PER_GROUP]
        if len(names) > _MAX_GROUPS:
            raise SettingError(
                f"The column {self.column!r} has {len(names):,} groups, over the limit of "
                f"{_MAX_GROUPS}. Merge some, or bin a numeric column with bins= or --asr-bins."
            )
        return names

    def build_disparity(self, values: MetricValues) -> Disparity:
        sums = {n: self.sample.sum_by_cluster(values, self.members[n]) for n in self.tested_names}
        return Disparity(sums, values.error_size)

    @cached_property
    def disparity(self) -> Disparity:
        return self.build_disparity(self.sample.values)

    @cached_property
    def p_value(self) -> float:
        """For any group differing from the others, with the Bonferroni correction."""
        match self.sample.method.test:
            case "jackknife":
                p_value = self.disparity.p_value
            case "mannwhitney":
                pairs = list(combinations(self.tested_names, 2))
                p_value = len(pairs) * min(map(self._test_groups, pairs))
            case _:
                p_value = self._test_groups(self.tested_names)
        return min(1.0, self.test_count * p_value)

    def _test_groups(self, names: Sequence[str]) -> float:
        groups = (self.disparity.groups[name] for name in names)
        rates = [counts[totals > 0] / totals[totals > 0] for _, counts, totals in groups]
        return self.sample.method.test_samples(rates)

    def _compare_pairs(self) -> tuple[GroupPair, ...]:
        gaps, is_jackknife = self.disparity.pairwise_gaps, self.sample.method.test == "jackknife"
        raw = {
            p: gap.compute_p_value() if is_jackknife else self._test_groups(p)
            for p, gap in gaps.items()
        }
        adjusted = {
            pair: min(1.0, p * self.test_count) for pair, p in apply_holm_correction(raw).items()
        }
        return tuple(
            GroupPair(*pair, gaps[pair].value, gaps[pair].interval, p_value, p_value <= ALPHA)
            for pair, p_value in adjusted.items()
        )

    def _summarize_group(self, name: str) -> Group:
        sample, indices = self.sample, self.members[name]
        values, speaker_count = sample.values, self.speaker_counts[name]
        if sample.speakers.kind == "sentence":
            speaker_count = len({sample.evaluation.utterances[index].voice for index in indices})
        errors, words = int(sample.errors[indices].sum()), int(sample.words[indices].sum())
        wer = errors / words if words else None
        group = Group(name in self.tested_names, speaker_count, len(indices), words, wer)
        measurable = indices[values.totals[indices] > 0]
        if not len(measurable):
            return group
        rates = values.counts[measurable] / values.totals[measurable]
        sums = sample.sum_by_cluster(values, indices)
        low, high = estimate_from_shifts(
            sums.rate, sums.compute_shifts(), sums.totals, values.error_size
        ).interval
        baseline_sums = sample.sum_by_cluster(sample.baseline, indices) if sample.baseline else None
        return msgspec.structs.replace(
            group,
            value=sums.rate,
            interval=(low if rates.min() < 0 else max(0.0, low), high),
            mean=float(rates.mean()),
            median=float(np.median(rates)),
            standard_deviation=float(rates.std(ddof=1)) if len(rates) > 1 else None,
            minimum=float(rates.min()),
            maximum=float(rates.max()),
            baseline_value=baseline_sums.rate if baseline_sums else None,
        )

    def build_row(self) -> Bias:
        """Return the statistics, with placeholders for `verdict` and `summary`."""
        sample, method, evaluation = self.sample, self.sample.method, self.sample.evaluation
        row = Bias(
            asr=evaluation.asr,
            set=evaluation.dataset_name,
            by=self.column,
            token_unit=evaluation.token_unit,
            is_rate=method.is_rate,
            verdict="inconclusive",
            summary=(),
            metric=method.metric_name,
            test=method.test_name,
            unit=sample.clusters.kind,
            unlabelled=len(self.unlabelled_indices),
            groups=sort_groups({name: self._summarize_group(name) for name in self.members}),
        )
        if len(self.tested_names) < 2:
            return row
        worst, *_, best = self.disparity.names_by_descending_rate
        max_rate, min_rate = (self.disparity.groups[name].rate for name in (worst, best))
        baseline_rates = [row.groups[name].baseline_value or 0 for name in self.tested_names]
        return msgspec.structs.replace(
            row,
            p_value=self.p_value,
            worst=worst,
            best=best,
            gap=max_rate - min_rate,
            ratio=max_rate / min_rate if min_rate > 0 else None,
            detectable_gap=max(
                self.disparity.compute_detectable_gaps(ALPHA / self.test_count).values()
            ),
            baseline_gap=float(np.ptp(baseline_rates)) if sample.baseline else None,
            pairs=self._compare_pairs(),
        )
