"""The one context object of a run: its settings, cache, scorer, models and data."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pytest_asrdiff.backends.piper import DEFAULT_VOICE, SECOND_VOICE
from pytest_asrdiff.backends.python import PythonASR, PythonTTS, import_object
from pytest_asrdiff.backends.registry import create_backend
from pytest_asrdiff.config.settings import Settings, get_primary_language
from pytest_asrdiff.config.spec import Role, Spec
from pytest_asrdiff.datasets.corpus import Corpus, load_corpus, load_keywords
from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.phrases import Phrase, read_phrases
from pytest_asrdiff.datasets.recordings import Recordings, read_recordings
from pytest_asrdiff.errors import AsrdiffError, SettingError
from pytest_asrdiff.formatting import format_count
from pytest_asrdiff.metrics.scoring import Score, Scorer
from pytest_asrdiff.runtime.asr import ASR, create_asr
from pytest_asrdiff.runtime.cache import (
    Cache,
    Store,
    StoredAudio,
    compute_cache_key,
    evict_entries,
    pin_entries,
)
from pytest_asrdiff.runtime.context import ResultSink
from pytest_asrdiff.runtime.progress import Progress, WorkLog
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.runtime.workers import ClusterWorkers, LocalWorkers, Workers
from pytest_asrdiff.types import Audio, Utterance, to_wav


class Session:
    """The state of one run in one process. Models and data are created on first use."""

    def __init__(
        self,
        settings: Settings,
        progress: Progress | None = None,
        create_run_directory: Callable[[], Path] | None = None,
        sink: ResultSink | None = None,
    ) -> None:
        """`create_run_directory` returns a directory that only this run's processes share."""
        self.settings = settings
        self.progress = progress or Progress()
        self.sink = sink or ResultSink()
        self.log = WorkLog()
        self._capture_stack: list[list[Any]] = []
        self._components: dict[object, Any] = {}
        self.get_scorer = cache(self._create_scorer)
        # Several checks score the same pairs.
        self.score = cache(self._score_pair)
        self._create_run_directory = cache(create_run_directory or self._create_temporary_directory)
        self._run_directory_lock = threading.Lock()
        self._caches: dict[Path, Cache] = {}
        self._exit_stack = ExitStack()
        # Outside pytest, this runs on garbage collection or at exit.
        self.close = weakref.finalize(self, self._exit_stack.close)

    def get_component[T](self, factory: Callable[[Session], T]) -> T:
        """Return `factory(self)`, created once. Higher layers keep their per-run state here."""
        if factory not in self._components:
            self._components[factory] = factory(self)
        component: T = self._components[factory]
        return component

    def record(self, result: Any) -> None:
        (self._capture_stack[-1].append if self._capture_stack else self.sink.add_result)(result)

    @contextmanager
    def capture_results(self) -> Iterator[list[Any]]:
        """Yield the results that are recorded meanwhile, which the sink does not receive."""
        self._capture_stack.append([])
        try:
            yield self._capture_stack[-1]
        finally:
            self._capture_stack.pop()

    @cached_property
    def run_directory(self) -> Path:
        # `cached_property` has no lock, and concurrent calls to pytest's `getbasetemp` fail.
        with self._run_directory_lock:
            return self._create_run_directory()

    @cached_property
    def _normalizer(self) -> str | Callable[[str], str]:
        name = self.settings.normalizer
        if not name.startswith("py:"):
            return name
        try:
            function: Callable[[str], str] = import_object(
                name[3:], self.settings.get_base_directory("normalizer")
            )
            if not callable(function):
                raise SettingError("this is not callable. Name a function from str to str.")
        except AsrdiffError as error:
            raise SettingError(f"--asr-normalizer={name}: {error}") from error
        return function

    def _create_scorer(self, language: str | None = None) -> Scorer:
        return Scorer(self._normalizer, language or self.settings.language)

    def _score_pair(self, reference: str, hypothesis: str, language: str | None) -> Score:
        return self.get_scorer(language).score(reference, hypothesis)

    def is_english(self, utterance: Utterance) -> bool:
        return get_primary_language(utterance.language or self.settings.language) == "en"

    @cached_property
    def cache_directory(self) -> Path | None:
        """The persistent cache's directory, or None if it is off or unusable."""
        if (directory := self.settings.cache_directory) is None:
            return None
        try:
            self._exit_stack.enter_context(pin_entries(directory))
        except OSError as error:
            # An explicit --asr-cache may be read-only. Writing to it raises an error.
            if self.settings.cache is not None:
                return directory
            self.log.notes.append(
                f"Nothing was cached, since {directory} can't be written ({error.strerror}). "
                "Give another directory with --asr-cache=DIR."
            )
            return None
        # The callback must not refer to `self`, or the finalizer would keep it alive.
        caches, max_bytes = self._caches, self.settings.cache_limit

        @self._exit_stack.callback
        def enforce_cache_limit() -> None:
            if any(store.has_grown for store in caches.values()):
                evict_entries(directory, max_bytes)

        return directory

    def get_cache(self, store: Store, suffix: str, *, persistent: bool) -> Cache:
        directory = ((self.cache_directory if persistent else None) or self.run_directory) / store
        return self._caches.setdefault(directory, Cache(directory, suffix))

    @cached_property
    def workers(self) -> Workers | None:
        if (value := self.settings.workers) is None:
            return None
        workers = LocalWorkers(value) if isinstance(value, int) else ClusterWorkers(value)
        self._exit_stack.callback(workers.close)
        return workers

    def save_audio(self, audio: Audio, *, persistent: bool = False) -> Audio:
        """Store `audio` as a WAV file: by default for this run only, as speech is personal data."""
        store, key = (
            self.get_cache("saved", ".wav", persistent=persistent),
            compute_cache_key(audio.digest),
        )
        if (wav := store.read(key)) is None:
            store.write(key, wav := to_wav(audio.samples()))
        return StoredAudio(store.get_path(key), lambda: wav)

    def take_log(self) -> WorkLog:
        log, self.log = self.log, WorkLog()
        return log

    def _create_temporary_directory(self) -> Path:
        directory = tempfile.mkdtemp(prefix="asrdiff-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return Path(directory)

    @cached_property
    def asrs(self) -> dict[str, ASR]:
        """The selected ASRs, by label."""
        return {
            spec.label: create_asr(spec, create_backend(spec, self.settings), self)
            for spec in self.settings.asr
        }

    @property
    def model_labels(self) -> list[str]:
        """The labels of the selected ASRs that can transcribe new audio."""
        return [label for label, asr in self.asrs.items() if asr.needs_audio]

    @cached_property
    def voices(self) -> dict[str, TTS]:
        return {spec.label: self._create_tts(spec) for spec in self.settings.voices}

    @cached_property
    def corpus(self) -> Corpus:
        return load_corpus(self.settings)

    @cached_property
    def keywords(self) -> list[str]:
        return load_keywords(self.settings)

    @cached_property
    def phrases(self) -> list[Phrase]:
        return read_phrases(self.settings.phrases) if self.settings.phrases else []

    @cached_property
    def recordings(self) -> Recordings:
        settings = self.settings
        if settings.data is None:
            raise SettingError(
                "This test needs recordings, and there are none. Pass --asr-data=SOURCE, or set "
                "`data` in [tool.asrdiff]."
            )
        options = DataOptions(
            base_directory=settings.get_base_directory("data"),
            columns=settings.columns,
            blank=settings.blank,
            config=settings.data_config,
            split=settings.data_split,
            revision=settings.data_revision,
            streaming=settings.data_streaming,
            limit=settings.limit,
            seed=settings.seed,
            hypothesis_columns=frozenset(s.target for s in settings.asr if s.kind == "column"),
        )
        audio = any(asr.needs_audio for asr in self.asrs.values()) if self.asrs else None
        return open_recordings(self, settings.data, options, audio=audio)

    def require_asrs(self) -> dict[str, ASR]:
        if not self.asrs:
            raise SettingError(
                "This test needs an ASR, and none is selected. Pass --asr=whisper, set `asr` in "
                '[tool.asrdiff], or deselect such tests with -m "not asr".'
            )
        return self.asrs

    def load_asr(self, source: object, label: str | None = None) -> ASR:
        """Create a handle from a spec, or from the caller's function or object."""
        return source if isinstance(source, ASR) else self._load_handle("asr", source, label)

    def load_tts(self, source: object, label: str | None = None) -> TTS:
        return source if isinstance(source, TTS) else self._load_handle("tts", source, label)

    def _load_handle(self, role: Role, source: object, label: str | None) -> Any:
        if isinstance(source, str):
            spec = self.settings.parse_spec(role, f"{label}={source}" if label else source)
            backend = create_backend(spec, self.settings)
        else:
            name = getattr(source, "__name__", type(source).__name__)
            spec = Spec(role, label or name, "py", name, self.settings.working_directory)
            backend = (PythonASR if role == "asr" else PythonTTS)(spec, self.settings, source)
        handle = (create_asr if role == "asr" else TTS)(spec, backend, self, private=True)
        handle.description  # noqa: B018 (an invalid spec must fail now, not on first use)
        return handle

    def _create_tts(self, spec: Spec) -> TTS:
        return TTS(spec, create_backend(spec, self.settings), self)

    def get_second_voice(self, first_voice: TTS) -> TTS | None:
        """Return the voice that confirms findings made with `first_voice`, if there is one."""
        name = self.settings.second_voice
        if name == "off":
            return None
        if not name:
            candidates = [*self.voices.values(), *self._second_voices]
        elif _is_same_voice(self._second_voices[0], first_voice) and len(self.voices) == 1:
            raise SettingError(
                f"--asr-second-voice={name}: that is the first voice, which can't confirm itself. "
                "Name another."
            )
        else:
            candidates = [*self._second_voices, *self.voices.values()]
        return next((tts for tts in candidates if not _is_same_voice(tts, first_voice)), None)

    @cached_property
    def _second_voices(self) -> list[TTS]:
        """The voice of --asr-second-voice, or else the defaults."""
        settings = self.settings
        if settings.second_voice:
            directory = settings.get_base_directory("second_voice")
            return [self._create_tts(settings.parse_spec("tts", settings.second_voice, directory))]
        names = (SECOND_VOICE, DEFAULT_VOICE) if settings.is_english else ()
        return [self._create_tts(settings.parse_spec("tts", f"piper:{name}")) for name in names]


def open_recordings(
    session: Session, source: Any, options: DataOptions, *, audio: bool | None
) -> Recordings:
    """`audio`: whether every utterance needs valid audio. None: only if the data names any."""
    options = replace(
        options,
        needs_audio=audio,
        duration_cache=session.get_cache("clips", ".txt", persistent=True),
        get_spool_directory=lambda: session.run_directory,
    )
    recordings = read_recordings(source, options)
    session.log.notes += [
        f"Left out of {recordings.name}: {format_count(count, 'row')} ({reason})."
        for reason, count in recordings.excluded_counts.items()
    ]
    language = session.settings.language
    data_languages = {get_primary_language(u.language) for u in recordings if u.language}
    # An explicit setting overrides the column, unless the data has several languages.
    is_overridden = "language" in session.settings.explicit and len(data_languages) == 1
    if is_overridden and get_primary_language(language) not in data_languages:
        session.log.notes.append(
            f"The data's language is {data_languages.pop()}, but --asr-language={language} is used."
        )
        columns = {**options.columns, "language": ""}
        return read_recordings(source, replace(options, columns=columns))
    return recordings


def _is_same_voice(first: TTS, second: TTS) -> bool:
    if identity := first.description.identity:
        return identity == second.description.identity
    return first.spec.body == second.spec.body
