"""The fixtures.

Each public fixture forwards a private one. Only private fixtures are parametrized, so a user's
override of `asr` is not, and never reaches the built-in suite. A private fixture is an *input*:
a built-in test requests it by its name without the prefix.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_asrdiff.plugin.hookspecs import FIXTURE_PREFIX

if TYPE_CHECKING:
    from pytest_asrdiff.checks.baseline import Baseline
    from pytest_asrdiff.config.settings import Settings
    from pytest_asrdiff.config.spec import Spec
    from pytest_asrdiff.datasets.corpus import Corpus
    from pytest_asrdiff.datasets.recordings import Recordings
    from pytest_asrdiff.runtime.asr import ASR
    from pytest_asrdiff.runtime.session import Session
    from pytest_asrdiff.runtime.tts import TTS
    from pytest_asrdiff.speechglue.probe import Probe
    from pytest_asrdiff.types import Utterance


ASR_INPUTS = frozenset({"asr", "asrs"})
_INPUTS = ASR_INPUTS | {"tts", "voices", "corpus", "recordings", "baseline", "rewriter", "probe"}


def get_inputs(item: pytest.Item) -> frozenset[str]:
    """The inputs that a test takes, directly or through its own fixtures."""
    fixtures = getattr(item, "fixturenames", ())
    return frozenset(name for name in _INPUTS if FIXTURE_PREFIX + name in fixtures)


def create_fixtures(get_session: Callable[[], Session], settings: Settings | None) -> ModuleType:
    """Return a plugin whose fixtures are parametrized by this run's settings."""

    @pytest.fixture(scope="session", params=_get_params(settings.asr if settings else ()))
    def _asrdiff_asr(request: pytest.FixtureRequest) -> ASR:
        return get_session().require_asrs()[request.param]

    @pytest.fixture(scope="session")
    def _asrdiff_session() -> Session:
        return get_session()

    @pytest.fixture(scope="session")
    def _asrdiff_asrs() -> tuple[ASR, ...]:
        return tuple(get_session().require_asrs().values())

    @pytest.fixture(scope="session", params=_get_params(settings.tts if settings else ()))
    def _asrdiff_tts(request: pytest.FixtureRequest) -> TTS:
        return get_session().voices[request.param or "piper"]

    @pytest.fixture(scope="session")
    def _asrdiff_voices() -> list[TTS]:
        return list(get_session().voices.values())

    @pytest.fixture(scope="session")
    def _asrdiff_corpus() -> Corpus:
        return get_session().corpus

    @pytest.fixture(scope="session")
    def _asrdiff_recordings() -> Recordings:
        return get_session().recordings

    @pytest.fixture(scope="session")
    def _asrdiff_baseline() -> Baseline:
        from pytest_asrdiff.checks.baseline import require_baseline

        return require_baseline(get_session())

    @pytest.fixture(scope="session")
    def _asrdiff_rewriter() -> None:
        """Tells the plan that the transformations' model is needed."""

    def synthesize_corpus(_asrdiff_tts: TTS, _asrdiff_corpus: Corpus) -> Sequence[Utterance]:
        return _asrdiff_tts.speak_all(_asrdiff_corpus)

    def get_recordings(_asrdiff_recordings: Recordings) -> Sequence[Utterance]:
        return _asrdiff_recordings

    def synthesize_in_all_voices(
        _asrdiff_voices: list[TTS], _asrdiff_corpus: Corpus
    ) -> Sequence[Utterance]:
        return [
            utterance for voice in _asrdiff_voices for utterance in voice.speak_all(_asrdiff_corpus)
        ]

    # The built-in tests' utterances: of all voices together, or parametrized by voice.
    _asrdiff_all_utterances = pytest.fixture(
        get_recordings if settings and settings.data else synthesize_in_all_voices,
        scope="session",
        name="_asrdiff_all_utterances",
    )
    _asrdiff_utterances = pytest.fixture(
        get_recordings if settings and settings.data else synthesize_corpus,
        scope="session",
        name="_asrdiff_utterances",
    )

    @pytest.fixture(scope="session")
    def asr(_asrdiff_asr: ASR) -> ASR:
        """Each ASR of --asr in turn."""
        return _asrdiff_asr

    @pytest.fixture(scope="session")
    def asrs(_asrdiff_asrs: tuple[ASR, ...]) -> tuple[ASR, ...]:
        """All the ASRs of --asr together."""
        return _asrdiff_asrs

    @pytest.fixture(scope="session")
    def tts(_asrdiff_tts: TTS) -> TTS:
        """Each voice of --tts in turn. Call it with a text to get an utterance."""
        return _asrdiff_tts

    @pytest.fixture(scope="session")
    def corpus(_asrdiff_corpus: Corpus) -> Corpus:
        """The sentences of --asr-corpus, or a sample of the built-in ones."""
        return _asrdiff_corpus

    @pytest.fixture(scope="session")
    def recordings(_asrdiff_recordings: Recordings) -> Recordings:
        """The utterances of --asr-data."""
        return _asrdiff_recordings

    @pytest.fixture(scope="session")
    def asr_baseline(_asrdiff_baseline: Baseline) -> Baseline:
        """The file of --asr-baseline, to pass to `assert_no_regression`."""
        return _asrdiff_baseline

    @pytest.fixture
    def _asrdiff_probe(request: pytest.FixtureRequest) -> Probe:
        from pytest_asrdiff.plugin.probing import run_probe

        return run_probe(request, get_session())

    @pytest.fixture
    def probe(_asrdiff_probe: Probe) -> Probe:
        """The result of each probe that the `speechglue` marker, or --speechglue, names."""
        return _asrdiff_probe

    plugin = ModuleType(__name__)
    vars(plugin).update(locals())
    return plugin


def _get_params(specs: Sequence[Spec]) -> list[Any]:
    # An empty list would make pytest skip the test, which is a false green.
    return [spec.label for spec in specs] or [pytest.param(None, id=pytest.HIDDEN_PARAM)]
