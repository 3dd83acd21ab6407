"""Speech-recognition regression testing for pytest.

pytest imports this package at every start, so each public name is loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_asrdiff import perturb, strategies, transform
    from pytest_asrdiff.assertions import (
        assert_agree,
        assert_heard,
        assert_invariant,
        assert_joinable,
        assert_keywords,
        assert_metamorphic,
        assert_no_bias,
        assert_no_regression,
        assert_not_slower,
        assert_repeatable,
        assert_silent,
        measure_agreement,
        measure_bias,
        measure_heard,
        measure_invariance,
        measure_joining,
        measure_keywords,
        measure_metamorphic,
        measure_regression,
        measure_repeatability,
        measure_silence,
        measure_speed,
        sweep,
    )
    from pytest_asrdiff.checks.base import Result
    from pytest_asrdiff.errors import AsrdiffError, CheckFailed
    from pytest_asrdiff.failure_search import hunt
    from pytest_asrdiff.loaders import load_asr, load_recordings, load_tts
    from pytest_asrdiff.metrics.metric import Metric
    from pytest_asrdiff.metrics.scoring import Score, score
    from pytest_asrdiff.property_testing.decorator import speech_settings
    from pytest_asrdiff.report.model import Report
    from pytest_asrdiff.runtime.asr import ASR
    from pytest_asrdiff.runtime.tts import TTS
    from pytest_asrdiff.speechglue import (
        assert_no_probe_regression,
        measure_probe,
        measure_probe_regression,
    )
    from pytest_asrdiff.types import Transcript, Utterance, Word


__all__ = [
    "ASR",
    "TTS",
    "AsrdiffError",
    "CheckFailed",
    "Metric",
    "Report",
    "Result",
    "Score",
    "Transcript",
    "Utterance",
    "Word",
    "assert_agree",
    "assert_heard",
    "assert_invariant",
    "assert_joinable",
    "assert_keywords",
    "assert_metamorphic",
    "assert_no_bias",
    "assert_no_probe_regression",
    "assert_no_regression",
    "assert_not_slower",
    "assert_repeatable",
    "assert_silent",
    "hunt",
    "load_asr",
    "load_recordings",
    "load_tts",
    "measure_agreement",
    "measure_bias",
    "measure_heard",
    "measure_invariance",
    "measure_joining",
    "measure_keywords",
    "measure_metamorphic",
    "measure_probe",
    "measure_probe_regression",
    "measure_regression",
    "measure_repeatability",
    "measure_silence",
    "measure_speed",
    "perturb",
    "score",
    "speech_settings",
    "strategies",
    "sweep",
    "transform",
]

_MODULES = ("perturb", "strategies", "transform")
# Lightest first, so that `score` doesn't load the session, nor an assertion Hypothesis.
_HOMES = (
    "errors",
    "metrics.scoring",
    "types",
    "metrics.metric",
    "loaders",
    "assertions",
    "speechglue",
    "failure_search",
    "report.model",
    "property_testing.decorator",
)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        for home in _HOMES:
            module = import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
