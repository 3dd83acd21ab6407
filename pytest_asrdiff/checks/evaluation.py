"""The first step of every check: get the transcripts of utterances, and score them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from textwrap import indent
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from pytest_asrdiff.backends.python import import_object
from pytest_asrdiff.errors import (
    AsrdiffError,
    DataError,
    SettingError,
    format_exception,
    suggest_name,
)
from pytest_asrdiff.formatting import escape_controls, format_count, quote_text
from pytest_asrdiff.metrics.metric import (
    HALLUCINATION_RATE,
    WER,
    Metric,
    ScoredTranscript,
    get_known_metrics,
)
from pytest_asrdiff.metrics.scoring import Counts, Score, pool_counts
from pytest_asrdiff.metrics.token_units import (
    WORDS,
    DatasetKey,
    Reference,
    classify_references,
    has_unspaced_script,
)
from pytest_asrdiff.runtime.asr import ASR, TranscriptSource
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.stats.jackknife import Integers, estimate_rate
from pytest_asrdiff.types import Transcript, Utterance

type ComparisonKind = Literal["baseline", "unchanged audio"]
type SentenceVerdict = Literal["passed", "failed", "indeterminable"]

MIN_SPEAKERS = 5
FEW_SPEAKERS_NOTE = f"With under {MIN_SPEAKERS} named speakers, this holds for these speakers only."


class Clusters(NamedTuple):
    """The groups of utterances that a confidence interval treats as independent."""

    kind: Literal["sentence", "speaker", "utterance"]
    indices: Integers
    """The cluster of each utterance."""


class Measurement(NamedTuple):
    """One metric on each utterance."""

    errors: Integers
    totals: Integers
    descriptions: Mapping[int, Sequence[str]]
    """The descriptions of the errors by utterance index, if the metric returns any."""

    @property
    def rate(self) -> float:
        return int(self.errors.sum()) / max(1, int(self.totals.sum()))


@dataclass(frozen=True)
class Evaluation:
    """One source's transcripts of some utterances, each scored against its reference."""

    asr: str
    utterances: Sequence[Utterance]
    transcripts: Sequence[ScoredTranscript]
    compared_with: tuple[ComparisonKind, Evaluation] | None = None
    """An earlier evaluation of the same utterances, which the report shows beside this one."""
    sampled_from: int = 0
    """After an early stop, the number of utterances that this is a sample of."""

    @cached_property
    def scores(self) -> list[Score]:
        return [transcript.score for transcript in self.transcripts]

    @cached_property
    def counts(self) -> Counts:
        return pool_counts([score.counts for score in self.scores])

    @property
    def errors(self) -> Integers:
        return np.array([score.counts.errors for score in self.scores], np.int64)

    @property
    def words(self) -> Integers:
        return np.array([score.counts.words for score in self.scores], np.int64)

    @cached_property
    def clusters(self) -> Clusters:
        return assign_clusters(self.utterances)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% CI of the WER."""
        return estimate_interval(self.errors, self.words, self.clusters)

    @cached_property
    def datasets(self) -> list[DatasetKey]:
        keys = {(utterance.dataset, utterance.token_unit) for utterance in self.utterances}
        return sorted(map(DatasetKey._make, keys), key=str)

    @property
    def dataset_name(self) -> str:
        return "+".join(map(str, self.datasets))

    @property
    def token_unit(self) -> str | None:
        """None unless this is one part of a data set that mixes words and characters."""
        return self.utterances[0].token_unit

    @cached_property
    def voice(self) -> str | None:
        return "+".join(sorted({u.voice for u in self.utterances if u.voice})) or None

    def select(self, indices: Iterable[int]) -> Evaluation:
        indices = list(indices)
        comparison = self.compared_with
        return Evaluation(
            self.asr,
            [self.utterances[index] for index in indices],
            [self.transcripts[index] for index in indices],
            comparison and (comparison[0], comparison[1].select(indices)),
        )

    def split_by_dataset(self) -> dict[DatasetKey, Evaluation]:
        if len(self.datasets) == 1:
            return {self.datasets[0]: self}
        indices: defaultdict[DatasetKey, list[int]] = defaultdict(list)
        for index, utterance in enumerate(self.utterances):
            indices[DatasetKey(utterance.dataset, utterance.token_unit)].append(index)
        return {key: self.select(selected) for key, selected in indices.items()}

    def measure_metric(self, metric: Metric) -> Measurement:
        errors, totals = [], []
        descriptions: dict[int, Sequence[str]] = {}
        for index, pair in enumerate(zip(self.utterances, self.transcripts, strict=True)):
            try:
                count, total = metric.count(*pair)
                if isinstance(count, list | tuple):
                    if count:
                        descriptions[index] = list(map(str, count))
                    count = len(count)
                if not (_is_count(count) and _is_count(total)):
                    raise ValueError(f"expected two non-negative integers, got {count, total}")
            except AsrdiffError:
                raise
            except Exception as error:
                raise SettingError(
                    f"The metric {metric.name!r} failed on {pair[0].source_location}: "
                    f"{format_exception(error)}. It must return (errors, total)."
                ) from error
            errors.append(count)
            totals.append(total)
        return Measurement(np.array(errors, np.int64), np.array(totals, np.int64), descriptions)

    def format_utterance(self, index: int) -> str:
        """Return the utterance's source, its diff and the path of its audio."""
        utterance = self.utterances[index]
        details = indent(format_score(self.scores[index], utterance), "  ")
        return f"{utterance.source_location}\n{details}"


def _is_count(value: Any) -> bool:
    return (type(value) is int or isinstance(value, Integral | np.bool_)) and int(value) >= 0


def evaluate_source(source: TranscriptSource, utterances: Sequence[Utterance]) -> Evaluation:
    transcripts = source.get_transcripts(utterances)
    return score_transcripts(source.session, source.label, utterances, transcripts)


def score_transcripts(
    session: Session, label: str, utterances: Sequence[Utterance], transcripts: Iterable[Transcript]
) -> Evaluation:
    scored = [
        ScoredTranscript(
            transcript.text,
            transcript.words,
            score=session.score(utterance.text, transcript.text, utterance.language),
            scorer=session.get_scorer(utterance.language),
        )
        for utterance, transcript in zip(utterances, transcripts, strict=True)
    ]
    return Evaluation(label, utterances, scored)


def resolve_metric(
    session: Session,
    metric: Metric | str,
    option: str | None = None,
    keywords: Sequence[str] | None = None,
) -> Metric:
    """Look up a name, or import `py:MODULE:NAME` relative to the source of `option`."""
    resolved: object = metric
    settings = session.settings
    if isinstance(metric, str) and metric.startswith("py:"):
        directory = settings.get_base_directory(option) if option else settings.working_directory
        try:
            resolved = import_object(metric[3:], directory)
        except AsrdiffError as error:
            raise SettingError(f"metric={metric!r}: {error}") from error
    known = get_known_metrics(session.keywords if keywords is None else keywords)
    if isinstance(resolved, str):
        resolved = known.get(resolved.lower())
    if not isinstance(resolved, Metric):
        raise SettingError(
            f"metric={metric!r:.80}: no such metric.{suggest_name(str(metric), known)} "
            f"Known: {', '.join(known)}, or an ad.Metric (py:MODULE:NAME)."
        )
    return resolved


def require_total(evaluation: Evaluation, metric: Metric, measurement: Measurement) -> None:
    if not measurement.totals.any():
        raise DataError(
            f"{metric} is undefined on {evaluation.dataset_name}: its total is 0 on "
            f"{format_count(len(evaluation.utterances), 'utterance')}. Use data that it applies to."
        )


def require_paired_totals(metric_name: str, baseline: Any, candidate: Any) -> None:
    if not np.array_equal(baseline, candidate):
        raise SettingError(
            f"The metric {metric_name!r} gives the baseline and the candidate different totals, so "
            "their errors can't be paired. Make the total depend on the utterance alone."
        )


class _Clustered(Protocol):
    @property
    def cluster(self) -> str | None: ...

    @property
    def voice(self) -> str | None: ...


def assign_clusters(utterances: Sequence[_Clustered], min_speakers: int = MIN_SPEAKERS) -> Clusters:
    """Cluster by source sentence or by speaker. An utterance with no speaker is a singleton."""
    names = [utterance.cluster for utterance in utterances]
    if all(utterance.voice is not None for utterance in utterances):
        return Clusters("sentence", assign_indices(names))
    if len(set(names) - {None}) < min_speakers:
        return Clusters("utterance", np.arange(len(names)))
    return Clusters("speaker", assign_indices(i if n is None else n for i, n in enumerate(names)))


def estimate_interval(errors: Any, totals: Any, clusters: Clusters) -> tuple[float, float]:
    low, high = estimate_rate(errors, totals, clusters.indices).interval
    return max(0.0, low), high


def judge_sentences[Key](
    errors: Mapping[str, Mapping[Key, int]],
) -> dict[str, dict[Key, SentenceVerdict]]:
    """CrossASR++'s verdicts, by ASR and utterance: a mismatch fails only if another ASR matched."""
    matched = {key for counts in errors.values() for key, count in counts.items() if not count}
    return {
        asr: {
            key: "passed" if not count else "failed" if key in matched else "indeterminable"
            for key, count in counts.items()
        }
        for asr, counts in errors.items()
    }


class TokenUnits(NamedTuple):
    utterances: Sequence[Utterance]
    """In the original order. If there are two units, these are copies with `token_unit` set."""
    indices: dict[str, list[int]]
    """The indices of the utterances of `words`, then of `characters`. Neither is empty."""

    def split(self, evaluation: Evaluation) -> dict[str, Evaluation]:
        if len(self.indices) == 1:
            return dict.fromkeys(self.indices, evaluation)
        whole = replace(evaluation, utterances=self.utterances)
        return {unit: whole.select(indices) for unit, indices in self.indices.items()}

    @property
    def parts(self) -> dict[str, list[Utterance]]:
        return {unit: [self.utterances[i] for i in part] for unit, part in self.indices.items()}


def tag_token_units(session: Session, utterances: Sequence[Utterance]) -> TokenUnits:
    units = [utterance.token_unit or WORDS for utterance in utterances]
    is_tagged = all(utterance.token_unit for utterance in utterances)
    if not is_tagged and any(has_unspaced_script(utterance.text) for utterance in utterances):
        language = session.settings.language
        units = classify_references(
            [
                Reference(u.language or language, session.get_scorer(u.language).tokenize(u.text))
                for u in utterances
            ]
        )
    indices = {
        unit: [index for index, value in enumerate(units) if value == unit]
        for unit in sorted(set(units), reverse=True)
    }
    if len(indices) > 1:
        # Utterances compare by identity, so a repeated one must remain a single object.
        copies = {u: u.replace(token_unit=unit) for u, unit in zip(utterances, units, strict=True)}
        utterances = [copies[utterance] for utterance in utterances]
    return TokenUnits(utterances, indices)


def format_score(score: Score, utterance: Utterance) -> str:
    lines = [score.diff(), f"transcript: {quote_text(score.hypothesis, 200)}"]
    if utterance.audio is not None and utterance.audio.path is not None:
        lines.append(f"audio: {escape_controls(str(utterance.audio.path))}")
    return "\n".join(lines)


def require_asr(asr: object) -> ASR:
    if not isinstance(asr, ASR):
        raise SettingError(
            f"{asr!r:.80} is not an ASR. Use the `asr` fixture, or wrap yours with load_asr()."
        )
    return asr


def as_list(value: object) -> list[Any]:
    """A string counts as one item, so that an error can quote it whole."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def as_utterances(value: Utterance | Iterable[Utterance]) -> list[Utterance]:
    utterances = as_list(value)
    for utterance in utterances:
        if not isinstance(utterance, Utterance):
            raise SettingError(
                f"{utterance!r:.80} is not an utterance. Pass recordings, or tts(text)."
            )
    if not utterances:
        raise DataError("There are no utterances to measure. Pass at least one.")
    return utterances


def is_no_speech(utterances: Iterable[Utterance]) -> bool:
    """Whether every reference is blank, as opposed to emptied by the normaliser."""
    return not any(utterance.text.strip() for utterance in utterances)


def require_words(evaluation: Evaluation) -> None:
    if evaluation.counts.words == 0:
        raise DataError(
            "WER is undefined: the normalised references have 0 words in "
            f"{format_count(len(evaluation.utterances), 'utterance')}, starting at "
            f"{evaluation.utterances[0].source_location}. Check the references and the normalizer."
        )


def assign_indices(names: Iterable[Hashable]) -> Integers:
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(name, len(indices)) for name in names], np.int64)


def get_default_metric(evaluation: Evaluation) -> Metric:
    return WER if evaluation.counts.words else HALLUCINATION_RATE
