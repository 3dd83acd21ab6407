"""One probe: its request, its run, and its test against chance.

Every run that uses an ASR imports this module, so tasks and encoders are imported on first use.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import msgspec

from pytest_asrdiff.checks.base import Reason, Result
from pytest_asrdiff.checks.evaluation import evaluate_source
from pytest_asrdiff.checks.sections import Rows, Verdict
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.errors import SettingError, suggest_name
from pytest_asrdiff.formatting import escape_controls, format_count
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.speechglue.metrics import (
    CORRELATIONS,
    Statistic,
    compute_metric,
    jackknife_chance,
    jackknife_metric,
)
from pytest_asrdiff.stats.jackknife import Estimate, Floats
from pytest_asrdiff.stats.sampling import sample_indices

if TYPE_CHECKING:
    from pytest_asrdiff.speechglue.heads import HeadOutput
    from pytest_asrdiff.speechglue.tasks import Task
    from pytest_asrdiff.speechglue.upstreams import EncoderInput, Upstream

ALPHA = 0.025
_UPSTREAM_KINDS = ("encoder", "transcript", "fbank", "phoneme", "random", "text")
_QUICK_TRAIN_SIZE, _QUICK_TEST_SIZE, _MAX_QUICK_SIZE = 500, 200, 10_000
_DEFAULT_STEPS = 50_000
_STEPS_BY_TASK = dict.fromkeys(("qqp", "mnli", "mnli-mm"), 150_000)
# A probe fails only if its CI lies below this fraction of the range from chance to a perfect score.
_MIN_EFFECT_FRACTION = 0.2
# The speech check transcribes one utterance in 25, so that it adds little to the cost.
_UTTERANCES_PER_CHECK, _MIN_CHECKED_COUNT, _MAX_CHECKED_COUNT = 25, 3, 200
_MAX_SPEECH_WER = 0.5
_OUTCOMES: dict[Reason, tuple[Verdict, str]] = {
    "within_limit": ("pass", "above chance"),
    "at_chance": ("fail", "at chance"),
    "insufficient_data": ("inconclusive", "too few examples"),
    "unrecognized_speech": ("inconclusive", "speech not recognized"),
}


class ProbeOptions(TypedDict, total=False):
    upstream: str | Iterable[str]
    data: str | Path
    protocol: str
    train: int
    test: int
    steps: int


@dataclass(frozen=True)
class ProbeRequest:
    task: str
    upstream: str | None
    """None means the ASR's encoder, or its transcripts if it is a black box."""
    data: str | None
    base_directory: Path
    protocol: str
    train_size: int | None
    test_size: int | None
    steps: int
    from_settings: bool
    """Whether the task comes from the `speechglue` option."""

    @property
    def needs_asr(self) -> bool:
        return self.upstream in (None, "encoder", "transcript", "random")

    @property
    def needs_tts(self) -> bool:
        return self.upstream not in ("text", "phoneme")

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.task.partition("=")[0], self.upstream]))


class SpeechCheck(msgspec.Struct, frozen=True):
    """An ASR's WER on the synthesized speech of a probe."""

    asr: str
    clips: int
    wer: float
    interval: tuple[float, float]


class ProbeScore(msgspec.Struct, frozen=True, kw_only=True):
    """One metric of one probe."""

    asr: str | None
    """None for a reference that depends on no model."""
    task: str
    upstream: str
    metric: str
    value: float
    interval: tuple[float, float]
    chance: float
    above_chance: bool
    """Decided by the probe's primary metric."""
    too_few: bool
    """It is not above chance, and the sample is too small to show that it is at chance."""
    p_value: float
    data: str
    voice: str | None
    protocol: str
    train: int
    test: int
    layer: int | None
    """The layer that cross-validation selected. None for a combination of all layers."""
    by_layer: tuple[float, ...]
    """The metric with each layer alone. The full protocol has `layer_weights` instead."""
    layer_weights: tuple[float, ...]
    speech: SpeechCheck | None

    @property
    def name(self) -> str:
        model = f" of {self.asr}" if self.asr else ""
        voice = "" if self.voice in (None, "piper") else f", voice {self.voice}"
        return f"{self.task}, {self.upstream}{model}{voice}"

    @property
    def reason(self) -> Reason:
        if not _is_intelligible(self.speech):
            return "unrecognized_speech"
        if self.above_chance:
            return "within_limit"
        return "insufficient_data" if self.too_few else "at_chance"

    @property
    def outcome_label(self) -> str:
        return _OUTCOMES[self.reason][1]


@dataclass(frozen=True, kw_only=True, repr=False)
class Probe(Result):
    """True if above chance. `value`, `interval` and `chance` are those of the primary metric."""

    check = "speechglue"
    task: Task
    upstream: Upstream
    steps: int | None
    predictions: Floats

    @property
    def figures(self) -> ProbeScore:
        return self.rows.select(ProbeScore)[0]

    @property
    def metrics(self) -> dict[str, float]:
        return {row.metric: row.value for row in self.rows.select(ProbeScore)}

    @property
    def labels(self) -> Floats:
        return self.task.test_labels

    @property
    def above_chance(self) -> bool:
        return self.figures.above_chance

    @property
    def value(self) -> float:
        return self.figures.value

    @property
    def interval(self) -> tuple[float, float]:
        return self.figures.interval

    @property
    def chance(self) -> float:
        return self.figures.chance

    @property
    def by_layer(self) -> tuple[float, ...]:
        return self.figures.by_layer

    @property
    def speech_wer(self) -> float | None:
        return self.figures.speech.wer if self.figures.speech else None

    @property
    def unintelligible(self) -> bool:
        return self.reason == "unrecognized_speech"


def build_requests(
    settings: Settings, tasks: Iterable[object] = (), options: ProbeOptions | None = None
) -> list[ProbeRequest]:
    """Return a request per task and upstream. `tasks` and `options` override `settings`."""
    from pytest_asrdiff.speechglue.task_readers import resolve_task_names

    options, option_names = options or {}, list(ProbeOptions.__annotations__)
    if unknown := sorted(options.keys() - option_names):
        raise SettingError(
            f"A probe has no option {unknown[0]!r}.{suggest_name(unknown[0], option_names)} "
            f"Known: {', '.join(option_names)}."
        )
    names = _parse_names("task", tasks)
    if not (names or settings.speechglue):
        raise SettingError(
            'This probe has no task. Name one, as in @pytest.mark.speechglue("sst2"), or pass '
            "--speechglue=sst2."
        )
    protocol = options.get("protocol", settings.speechglue_protocol)
    if protocol not in ("quick", "full"):
        raise SettingError(f"protocol={protocol!r}: no such protocol. Known: quick, full.")
    upstreams = _parse_upstreams(options.get("upstream", settings.speechglue_upstream))
    sizes = _resolve_sample_sizes(settings, options, protocol)
    steps = _validate_count("steps", options.get("steps", settings.speechglue_steps))
    # A path in an argument is relative to the working directory, not to the config file.
    data, data_directory = settings.speechglue_data, settings.get_base_directory("speechglue_data")
    if "data" in options:
        data, data_directory = str(options["data"]), settings.working_directory
    task_directory = settings.get_base_directory("speechglue")
    if names:
        task_directory = settings.working_directory
    return [
        ProbeRequest(
            task,
            upstream,
            data,
            task_directory if "=" in task else data_directory,
            protocol,
            *sizes,
            steps=steps or _STEPS_BY_TASK.get(task, _DEFAULT_STEPS),
            from_settings=not names,
        )
        for task in resolve_task_names(names or settings.speechglue, data, data_directory)
        for upstream in upstreams
    ]


def _parse_names(parameter: str, values: Iterable[object]) -> list[str]:
    """Each value is a comma-separated string, or a list of those."""
    names: list[str] = []
    for value in values:
        for name in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(name, str):
                raise SettingError(f"{parameter}={name!r:.80}: expected a name or a list of names.")
            names += map(str.strip, name.split(","))
    return names


def _parse_upstreams(value: object) -> list[str | None]:
    upstreams = _parse_names("upstream", [value])
    for upstream in upstreams:
        kind, colon, model = upstream.partition(":")
        if kind not in _UPSTREAM_KINDS or (colon and not (model and kind in ("encoder", "random"))):
            raise SettingError(
                f"{upstream!r} is not an upstream.{suggest_name(kind, _UPSTREAM_KINDS)} "
                f"Known: {', '.join(_UPSTREAM_KINDS)}, encoder:MODEL, random:MODEL."
            )
    return [*dict.fromkeys(upstreams)] or [None]


def _resolve_sample_sizes(
    settings: Settings, options: ProbeOptions, protocol: str
) -> tuple[int | None, int | None]:
    limit = settings.limit
    train = _validate_count("train", options.get("train", settings.speechglue_train)) or limit
    test = _validate_count("test", options.get("test", settings.speechglue_test))
    if protocol == "full":
        return train, test or limit
    train = train or _QUICK_TRAIN_SIZE
    test = test or min(_QUICK_TEST_SIZE, limit or _QUICK_TEST_SIZE)
    if max(train, test) > _MAX_QUICK_SIZE:
        raise SettingError(
            f"{max(train, test):,} examples exceed the quick protocol's limit of "
            f"{_MAX_QUICK_SIZE:,}. Use fewer, or the full protocol."
        )
    return train, test


def _validate_count(parameter: str, value: object) -> int | None:
    if value is not None and not (type(value) is int and value > 0):
        raise SettingError(f"{parameter}={value!r}: expected a positive integer.")
    return value


def get_task(session: Session, request: ProbeRequest) -> Task:
    """Return the request's task, which is read once per session for all upstreams."""
    if not session.settings.is_english:
        raise SettingError(
            f"language={session.settings.language!r}: the probes are English-only. "
            "Run them without --asr-language."
        )
    load_cached = session.get_component(_create_task_loader)
    sizes = request.train_size, request.test_size
    return load_cached(request.task, request.data, request.base_directory, *sizes)


def _create_task_loader(session: Session) -> Callable[..., Task]:
    from pytest_asrdiff.speechglue.task_readers import load_task

    seed = session.settings.seed
    return cache(
        lambda name, source, directory, train, test: load_task(
            name, source, base_directory=directory, train=train, test=test, seed=seed
        )
    )


def check_probe(session: Session, request: ProbeRequest, asr: ASR | None, tts: TTS | None) -> Probe:
    """Train and score a head. `tts` defaults to the session's first voice."""
    from pytest_asrdiff.speechglue.heads import run_full_protocol, run_quick_protocol
    from pytest_asrdiff.speechglue.upstreams import Encoders

    if request.needs_tts:
        tts = tts or next(iter(session.voices.values()))
    task, seed = get_task(session, request), session.settings.seed
    upstream = session.get_component(Encoders).create_upstream(request.upstream, asr, tts)
    upstream.encoder.description  # noqa: B018 (reports a missing model before any synthesis)
    columns, speech = prepare_inputs(task, upstream)
    if request.protocol == "quick":
        output = run_quick_protocol(task, upstream.encoder, columns, seed)
    else:
        output = run_full_protocol(task, upstream.encoder, columns, seed, request.steps)

    gain, p_value = compare_with_chance(task, output)
    chances = {m: jackknife_chance(m, task.test_labels, task.test_clusters) for m in task.metrics}
    min_effect = _MIN_EFFECT_FRACTION * (1 - chances[task.metrics[0]].value)
    scores = []
    for metric in task.metrics:
        estimate = score_predictions(task, metric, output.predictions).estimate
        low, high = estimate.interval
        by_layer = (compute_metric(metric, p, task.test_labels) for p in output.layer_predictions)
        scores.append(
            ProbeScore(
                asr=upstream.label,
                task=task.name,
                upstream=upstream.kind,
                metric=metric,
                value=estimate.value,
                interval=(max(low, -1.0 if metric in CORRELATIONS else 0.0), min(high, 1.0)),
                chance=chances[metric].value,
                above_chance=p_value < ALPHA and _is_intelligible(speech),
                too_few=p_value >= ALPHA and gain.interval[1] > min_effect,
                p_value=p_value,
                data=task.title,
                voice=upstream.tts.label if upstream.tts else None,
                protocol=request.protocol,
                train=len(task.train),
                test=len(task.test),
                layer=output.layer,
                by_layer=tuple(by_layer),
                layer_weights=tuple(output.layer_weights),
                speech=speech,
            )
        )
    return Probe(
        verdict=_OUTCOMES[scores[0].reason][0],
        reason=scores[0].reason,
        message=_format_message(scores, gain, min_effect),
        rows=Rows(scores),
        notes=[f"{task.name}: {note}" for note in task.notes],
        satisfied_options=frozenset(["speechglue"] if request.from_settings else []),
        task=task,
        upstream=upstream,
        steps=request.steps if request.protocol == "full" else None,
        predictions=output.predictions,
    )


def prepare_inputs(
    task: Task, upstream: Upstream
) -> tuple[list[list[EncoderInput]], SpeechCheck | None]:
    """Return a column of encoder inputs per text of an example, and the WER of any speech."""
    from pytest_asrdiff.speechglue.upstreams import Encoders

    texts = [text for example in (*task.train, *task.test) for text in example.texts]
    inputs: list[EncoderInput] = []
    speech = None
    if upstream.tts:
        session = upstream.tts.session
        asr = upstream.asr or session.get_component(Encoders).get_asr("wav2vec")
        utterances = upstream.tts.speak_all(texts)
        checked = list({utterance.text: utterance for utterance in utterances}.values())
        if upstream.kind == "transcript":
            texts = asr.transcribe_all(utterances)
        else:
            inputs = [utterance.audio for utterance in utterances if utterance.audio]
            count = max(len(checked) // _UTTERANCES_PER_CHECK, _MIN_CHECKED_COUNT)
            keys = [utterance.text for utterance in checked]
            indices = sample_indices(keys, min(count, _MAX_CHECKED_COUNT), session.settings.seed)
            checked = [checked[index] for index in indices]
        evaluation = evaluate_source(asr, checked)
        speech = SpeechCheck(asr.label, len(checked), evaluation.counts.wer, evaluation.interval)
    # Some ASRs write in upper case, which must not affect a cased text model.
    inputs = inputs or [(" ".join(text.lower().split()),) for text in texts]
    column_count = len(task.train[0].texts)
    return [inputs[index::column_count] for index in range(column_count)], speech


def _is_intelligible(speech: SpeechCheck | None) -> bool:
    return speech is None or speech.wer <= _MAX_SPEECH_WER


def score_predictions(task: Task, metric: str, predictions: Floats) -> Statistic:
    """Score `predictions` against the test labels of `task`."""
    return jackknife_metric(metric, predictions, task.test_labels, task.test_clusters)


def compare_with_chance(task: Task, output: HeadOutput) -> tuple[Estimate, float]:
    """Return the primary metric's gain over chance, and its one-sided p-value."""
    metric, labels = task.metrics[0], task.test_labels
    statistic = score_predictions(task, metric, output.predictions)
    gain = statistic.estimate_difference(jackknife_chance(metric, labels, task.test_clusters))
    # If the features encode the label, even a head trained on noise may correlate with it.
    null_values = [compute_metric(metric, null, labels) for null in output.null_predictions]
    extreme_count = sum(value >= statistic.value for value in null_values)
    permutation_p_value = (1 + extreme_count) / (1 + len(null_values)) if null_values else 0
    return gain, max(gain.one_sided_p_value, permutation_p_value)


def _format_message(scores: Sequence[ProbeScore], gain: Estimate, min_effect: float) -> str:
    primary = scores[0]
    metrics = "; ".join(
        f"{score.metric} {score.value:.3f} (95% CI {score.interval[0]:.3f} to "
        f"{score.interval[1]:.3f}), chance {score.chance:.3f}"
        for score in scores
    )
    lines = [
        f"{primary.name}: {primary.outcome_label} (p = {primary.p_value:.2g}). {metrics}.",
        f"The {primary.protocol} protocol, on {primary.train:,} training and "
        f"{format_count(primary.test, 'test example')}. {primary.data}",
    ]
    if primary.too_few:
        factor = math.ceil(
            (gain.compute_detectable_effect(2 * ALPHA) / max(gain.value, min_effect)) ** 2
        )
        lines.append(f"A verdict needs about {max(2, factor):,} times as many test examples.")
    if speech := primary.speech:
        lines.append(
            f"{speech.asr} has {speech.wer:.1%} WER on "
            f"{format_count(speech.clips, 'synthesized utterance')}."
        )
    if not _is_intelligible(speech):
        lines.append(
            f"A probe needs a WER of at most {_MAX_SPEECH_WER:.0%}. Check the voice and the ASR."
        )
    return "\n".join(map(escape_controls, lines))
