"""The gate on a probe: its metric against a baseline's, paired by test example."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from pytest_asrdiff.checks.base import Reason, Result
from pytest_asrdiff.checks.baseline import Baseline, get_provenance, has_same_fingerprint
from pytest_asrdiff.checks.baseline_update import require_recorded_model, select_best_outputs
from pytest_asrdiff.checks.sections import Rows, Verdict
from pytest_asrdiff.config.parsers import Margin
from pytest_asrdiff.datasets.baseline_file import BaselineUpdate, Prediction, ProbeKey, ProbeSection
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.formatting import escape_controls, format_count, format_list
from pytest_asrdiff.runtime.cache import compute_cache_key
from pytest_asrdiff.speechglue.probe import Probe, score_predictions
from pytest_asrdiff.stats.gate import OVERALL_ALPHA, estimate_required_clusters
from pytest_asrdiff.stats.jackknife import Floats

_MIN_EXAMPLES = 30
"""Required to pass only because no example got worse."""
_RECORD_HINT = "Record it with the old model and --asr-update."


class ProbeGate(msgspec.Struct, frozen=True, kw_only=True):
    asr: str | None
    task: str
    upstream: str
    metric: str
    verdict: Verdict
    summary: tuple[str, ...]
    baseline_value: float
    value: float
    loss: float
    interval: tuple[float, float]
    """Of `loss`."""
    margin: float


@dataclass(frozen=True, kw_only=True, repr=False)
class ProbeGateResult(Result):
    check = "speechglue gate"


def check_probe_gate(probe: Probe, baseline: Baseline | Probe, margin: Margin) -> ProbeGateResult:
    if probe.unintelligible:
        return ProbeGateResult(
            verdict="inconclusive", reason="unrecognized_speech", message=probe.message
        )
    if isinstance(baseline, Probe):
        _require_same_setup(probe, _get_setup(baseline), "the baseline's probe")
        return _compare_predictions(probe, baseline.predictions, margin)
    row = probe.figures
    key = ProbeKey(row.asr, row.task, row.upstream, row.voice)
    section = next((section for section in baseline.file.probes if section.key == key), None)
    if baseline.update and (baseline.update != "new" or section is None):
        return _record_probe(probe, key, section, baseline, margin)
    if section is None:
        raise DataError(f"{baseline.path} has no probe {key}. {_RECORD_HINT}")
    _require_same_setup(probe, section.setup, str(baseline.path), _RECORD_HINT)
    if not (stored := _match_predictions(section, probe)):
        raise DataError(f"{baseline.path} lacks predictions of the probe {key}. {_RECORD_HINT}")
    return _compare_predictions(probe, np.array([p.value for p in stored]), margin)


def _match_predictions(section: ProbeSection, probe: Probe) -> list[Prediction] | None:
    """Return the stored prediction for each test example, or None if any is missing."""
    by_id = {prediction.id: prediction for prediction in section.predictions}
    ids = [example.id for example in probe.task.test]
    return [by_id[example_id] for example_id in ids] if by_id.keys() >= set(ids) else None


def _get_setup(probe: Probe) -> dict[str, str]:
    """What must be equal on both sides for a difference to be attributable to the model."""
    task, source = probe.task, probe.upstream
    return {
        "protocol": probe.figures.protocol,
        "steps": str(probe.steps or ""),
        "voice": source.tts.spec.body if source.tts else "",
        "text model": source.encoder.spec.body if source.kind in ("text", "transcript") else "",
        **{
            f"{name} sample": f"{len(split)} "
            f"{compute_cache_key([(e.id, e.label) for e in split])[:12]}"
            for name, split in (("training", task.train), ("test", task.test))
        },
    }


def _require_same_setup(probe: Probe, setup: dict[str, str], name: str, hint: str = "") -> None:
    if differing := [key for key, value in _get_setup(probe).items() if setup.get(key) != value]:
        raise SettingError(
            f"This probe can't be paired with {name}, which differs in: {format_list(differing)}. "
            f"Run both with the same data, sizes, seed and voice. {hint}".rstrip()
        )


def _require_recorded_model(probe: Probe, label: str, baseline: Baseline) -> None:
    """A probe added by the candidate would compare it with itself."""
    asr = probe.upstream.asr
    if asr and asr.label == label and baseline.is_appending(asr):
        require_recorded_model(asr, [], baseline)
        return
    current = get_provenance(probe.upstream.model)
    models = [section.model for section in baseline.file.probes if section.key.asr == label]
    if models and not any(has_same_fingerprint(model, current) for model in models):
        raise SettingError(
            f"--asr-update=new: nothing shows that {label} is the model that {baseline.path} was "
            f"recorded with, so it can't add a probe. {_RECORD_HINT}"
        )


def _record_probe(
    probe: Probe, key: ProbeKey, section: ProbeSection | None, baseline: Baseline, margin: Margin
) -> ProbeGateResult:
    def compute_error_rate(predictions: Sequence[float]) -> float:
        return 1 - score_predictions(probe.task, probe.figures.metric, np.array(predictions)).value

    if baseline.update == "new" and key.asr:
        _require_recorded_model(probe, key.asr, baseline)
    if not np.isfinite(probe.predictions).all():
        raise DataError(f"The probe {key} has NaN or infinite predictions. Check its upstream.")
    setup, values = _get_setup(probe), probe.predictions.astype(float).tolist()
    best_values: Sequence[float | None] = [None] * len(values)
    if section and section.setup == setup and (stored := _match_predictions(section, probe)):
        pairs = [(prediction.value, prediction.best) for prediction in stored]
        best_values = select_best_outputs(
            str(key), baseline, pairs, values, compute_error_rate, margin
        )
    ids = [example.id for example in probe.task.test]
    predictions = list(map(Prediction, ids, values, best_values, strict=True))
    section = ProbeSection(key, get_provenance(probe.upstream.model), setup, predictions)
    return ProbeGateResult(
        verdict="pass",
        message=f"Recorded {format_count(len(values), 'prediction')} of {key} for {baseline.path}.",
        reason="recorded",
        rows=Rows([BaselineUpdate(probes=[section])]),
    )


def _compare_predictions(probe: Probe, baseline: Floats, margin: Margin) -> ProbeGateResult:
    row, labels, candidate = probe.figures, probe.labels, probe.predictions
    baseline_score, score = (
        score_predictions(probe.task, row.metric, p) for p in (baseline, candidate)
    )
    # One minus the metric takes the role of the WER.
    loss, max_loss = (
        baseline_score.estimate_difference(score),
        margin.resolve(1 - baseline_score.value),
    )
    is_worse = np.abs(candidate - labels) > np.abs(baseline - labels) + 1e-9
    if len(probe.task.classes) > 2:
        is_worse = (baseline == labels) & (candidate != labels)
    is_never_worse = len(labels) >= _MIN_EXAMPLES and not is_worse.any()
    lines = [
        f"{row.name}: {row.metric} {baseline_score.value:.3f} -> {score.value:.3f}, a loss of "
        f"{loss.value:.3f} (95% CI {loss.interval[0]:.3f} to {loss.interval[1]:.3f}) on "
        f"{format_count(len(labels), 'example')}; the margin is {max_loss:.3f}."
    ]
    verdict: Verdict
    reason: Reason
    if loss.one_sided_p_value < OVERALL_ALPHA and loss.value > max_loss:
        verdict, reason = "fail", "worse_overall"
    elif loss.interval[1] <= max_loss or is_never_worse or np.allclose(baseline, candidate):
        verdict, reason = "pass", "within_limit"
    else:
        verdict, reason = "inconclusive", "insufficient_data"
        count = estimate_required_clusters(loss.value, max_loss, loss.standard_error, len(labels))
        if count:
            lines.append(f"About {count:,} test examples would settle it: see --speechglue-test.")
    gate = ProbeGate(
        asr=row.asr,
        task=row.task,
        upstream=row.upstream,
        metric=row.metric,
        verdict=verdict,
        summary=tuple(map(escape_controls, lines)),
        baseline_value=baseline_score.value,
        value=score.value,
        loss=loss.value,
        interval=loss.interval,
        margin=max_loss,
    )
    return ProbeGateResult(
        verdict=verdict,
        message="\n".join(gate.summary),
        reason=reason,
        rows=Rows([gate]),
        waivable=loss.value <= max_loss,
    )
