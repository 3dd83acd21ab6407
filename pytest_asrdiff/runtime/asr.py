"""The ASR handle that tests use: batched, cached and validated transcription."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import msgspec
import numpy as np

from pytest_asrdiff.audio.files import FileAudio
from pytest_asrdiff.backends.base import ASRBackend
from pytest_asrdiff.backends.recorded import RecordedBackend
from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, DataError, SettingError, wrap_backend_errors
from pytest_asrdiff.formatting import format_count, quote_text
from pytest_asrdiff.runtime.cache import compute_cache_key
from pytest_asrdiff.runtime.handle import Handle
from pytest_asrdiff.runtime.progress import Call
from pytest_asrdiff.runtime.verified_cache import VerifiedCache
from pytest_asrdiff.types import SAMPLE_RATE, ArrayAudio, Audio, Samples, Transcript, Utterance

if TYPE_CHECKING:
    from pytest_asrdiff.runtime.session import Session

type AudioInput = Utterance | Audio | Samples | str | os.PathLike[str]

_REPEAT_COUNT = 3
# With fewer utterances, the repeats would be most of the cost.
_MIN_UTTERANCES_TO_REPEAT = 10
_MAX_BATCHED_SECONDS = 30
_DECODER = msgspec.json.Decoder(Transcript)


class _Request(NamedTuple):
    audio: Audio
    language: str
    name: str
    has_speech: bool
    content_key: str
    draft: str


class _Response(NamedTuple):
    transcripts: list[Transcript]
    seconds: float
    source_digests: dict[str, str]


class TranscriptSource(Protocol):
    """A model, a file of transcripts or a baseline."""

    @property
    def session(self) -> Session: ...

    @property
    def label(self) -> str: ...

    def get_transcripts(self, utterances: Sequence[Utterance], /) -> list[Transcript]: ...


class ASR(Handle[Any]):
    """A speech recogniser, from the `asr` fixture or `load_asr`. Calling it calls `transcribe`."""

    needs_audio = True
    _store = ("transcripts", ".json")
    _activity = "Transcribing"
    _has_repeated = False
    _has_returned_text = False
    _drafts: Mapping[str, str] = {}

    def transcribe(self, audio: AudioInput) -> str:
        """Return the hypothesis, without normalization.

        Args:
            audio: An utterance, the path of an audio file, or 16 kHz mono samples.
        """
        return self.transcribe_all([audio])[0]

    __call__ = transcribe

    def transcribe_all(self, audios: Iterable[AudioInput]) -> list[str]:
        """Return the hypotheses in order. Cache misses are batched and run concurrently.

        Args:
            audios: Inputs of any type that `transcribe` accepts.
        """
        return [transcript.text for transcript in self.get_transcripts(audios)]

    def get_transcripts(self, audios: Iterable[AudioInput]) -> list[Transcript]:
        """Like `transcribe_all`, but with the words and times of a backend that returns them.

        Args:
            audios: Inputs of any type that `transcribe` accepts.
        """
        requests = list(map(self._create_request, audios))
        keys = [self._compute_key(request.content_key) for request in requests]
        jobs = dict(zip(keys, requests, strict=True))
        self._restore_verified(jobs)
        self._fill_cache(jobs, self._transcribe_and_persist, partial(self._create_batches, jobs))
        transcripts = [_DECODER.decode(self._read_cached(key)) for key in keys]
        self._has_returned_text |= any(transcript.text.strip() for transcript in transcripts)
        if not self._has_returned_text and any(request.has_speech for request in requests):
            self._reject_empty_output(self._backend, jobs)
        if self.description.external and len(jobs) >= _MIN_UTTERANCES_TO_REPEAT:
            self._check_repeatability(jobs)
        return transcripts

    def transcribe_uncached(self, audio: AudioInput) -> str:
        """Like `transcribe`, but neither read nor write the cache."""
        self.require_model()
        return self._transcribe_batch([self._create_request(audio)]).transcripts[0].text

    def measure_latency(self, audio: AudioInput, *, is_warmup: bool = False) -> float:
        """Return the seconds that one uncached call takes. A warm-up is not in the report."""
        self.require_model()
        requests = [self._create_request(audio)]
        return self._transcribe_batch(requests, log=not is_warmup, is_timed=True).seconds

    def set_drafts(self, utterances: Iterable[Utterance], texts: Iterable[str]) -> None:
        """Offer likely transcripts, which a backend may verify faster than it decodes."""
        self._drafts = {u.source_location: text for u, text in zip(utterances, texts, strict=True)}

    def require_model(self) -> None:
        """Raise SettingError unless it can transcribe new audio."""

    def get_audio_digest(self, utterance: Utterance) -> str | None:
        return utterance.audio.digest if utterance.audio else None

    def measure_lengths(self, utterances: Iterable[Utterance]) -> tuple[list[float], str]:
        """Return each utterance's length, and the unit of those lengths."""
        return [u.audio.seconds if u.audio else 0 for u in utterances], "s"

    def has_transcripts(self, utterances: Iterable[Utterance]) -> bool:
        """Return whether all are recorded or cached, so that transcribing them costs nothing."""
        jobs = {self._compute_key(r.content_key): r for r in map(self._create_request, utterances)}
        self._restore_verified(jobs)
        return all(self._cache.get_path(key).exists() for key in jobs)

    @property
    def _is_persistent(self) -> bool:
        return super()._is_persistent and not self.description.external

    @cached_property
    def _verified_cache(self) -> VerifiedCache | None:
        if not (self.description.external and self.description.identity):
            return None
        identity = compute_cache_key(self.description.identity)
        return VerifiedCache(self.session, self.label, identity, self._compute_key("verification"))

    def _create_request(self, source: AudioInput) -> _Request:
        language, name, has_speech = self.session.settings.language, "the audio", False
        draft = ""
        if isinstance(source, Utterance):
            name, has_speech = source.source_location, bool(source.text.strip())
            draft = self._drafts.get(name, "")
            if source.audio is None:
                raise DataError(
                    f"{name} has no audio for {self.label} to transcribe. Give data with audio, "
                    "or score its transcripts with column:NAME."
                )
            language = source.language or language
            source = source.audio
        audio, language = as_audio(source), get_primary_language(language)
        name = f"{name} ({audio.path})" if audio.path else name
        return _Request(audio, language, name, has_speech, f"{audio.digest} {language}", draft)

    def _create_batches(self, jobs: Mapping[str, _Request], keys: list[str]) -> list[list[str]]:
        """Group by language and duration. The longest go first, so that an OOM comes early."""
        keys_by_language = defaultdict(list)
        for key in keys:
            keys_by_language[jobs[key].language].append(key)
        batches: list[list[str]] = []
        for language, group in keys_by_language.items():
            with wrap_backend_errors(f"{self.label} failed on {jobs[group[0]].name}:"):
                max_size = self._call_backend(_get_batch_size, language)
            if max_size == 1:
                batches += [[key] for key in group]
                continue
            seconds = {key: jobs[key].audio.estimate_seconds() for key in group}
            batches += [[key] for key in group if seconds[key] > _MAX_BATCHED_SECONDS]
            short_keys = [key for key in group if seconds[key] <= _MAX_BATCHED_SECONDS]
            short_keys.sort(key=seconds.__getitem__, reverse=True)
            batches += _split_evenly(short_keys, max_size, self.get_concurrency())
        return batches

    def _transcribe_batch(
        self, requests: list[_Request], *, log: bool = True, is_timed: bool = False
    ) -> _Response:
        self.load()
        others = f", or one of {len(requests) - 1} in its batch" if len(requests) > 1 else ""
        with wrap_backend_errors(f"{self.label} failed on {requests[0].name}{others}:"):
            batch = [request.audio.samples() for request in requests]
            durations = [len(samples) / SAMPLE_RATE for samples in batch]
            drafts = None if is_timed else [request.draft for request in requests]
            response = self._call_backend(_run_inference, batch, requests[0].language, drafts)
        if log:
            seconds = response.seconds / len(requests)
            self.session.log.calls.extend([Call(self.label, seconds, d) for d in durations])
        return response

    def _transcribe_and_persist(self, requests: list[_Request]) -> list[bytes]:
        transcripts, _, source_digests = self._transcribe_batch(requests)
        if self._verified_cache:
            for request, transcript in zip(requests, transcripts, strict=True):
                self._verified_cache.write(request.content_key, transcript, source_digests)
        return list(map(msgspec.json.encode, transcripts))

    def _restore_verified(self, jobs: Mapping[str, _Request]) -> None:
        """Copy earlier runs' transcripts into this run's cache, if the backend reproduces them."""
        if self._verified_cache is None:
            return
        missing = {r.content_key: r for key, r in jobs.items() if self._cache.read(key) is None}
        if not missing:
            return

        def is_same_code(source_digests: dict[str, str]) -> bool:
            self.load()
            with wrap_backend_errors(f"{self.spec}:"):
                return self._call_backend(_matches_sources, source_digests)

        def is_reproduced(content_key: str, cached: Transcript) -> bool:
            request = missing[content_key]
            (transcript,) = self._transcribe_batch([request], log=False).transcripts
            if transcript != cached:
                detail = " with other `words`" if transcript.text == cached.text else ""
                self.session.log.notes.append(
                    f"The cached transcripts of {self.label} were discarded: it now transcribes "
                    f"{request.name} as {quote_text(transcript.text)}, and the cache had "
                    f"{quote_text(cached.text)}{detail}. It has changed while its `version` has "
                    "not, or it is not deterministic."
                )
            return transcript == cached

        verified = self._verified_cache.read_verified(missing, is_same_code, is_reproduced)
        for content_key, transcript in verified.items():
            self._cache.write(self._compute_key(content_key), msgspec.json.encode(transcript))

    def _reject_empty_output(self, backend: ASRBackend, jobs: Mapping[str, _Request]) -> None:
        """Raise if only empty hypotheses mean that `backend` is broken, and uncache them."""
        if backend.explain_empty_output() is None:
            return
        # Another process may have computed them, so call it again to capture its stderr.
        self.load()
        request = next(iter(jobs.values()))
        with wrap_backend_errors(f"{self.label} failed on {request.name}:"):
            reason = self._call_backend(
                _diagnose_empty_output, request.audio.samples(), request.language
            )
        for key in jobs:
            self._cache.get_path(key).unlink(missing_ok=True)
        if self._verified_cache:
            self._verified_cache.invalidate()
        raise BackendError(
            f"{self.label} returned no text for {format_count(len(jobs), 'utterance')}: {reason}"
        )

    def _check_repeatability(self, jobs: Mapping[str, _Request]) -> None:
        """Once in a run, add a note if the backend is not deterministic."""
        computed_keys = [key for key in jobs if key in self.session.log.computed_keys]
        if self._has_repeated or not computed_keys:
            return
        self._has_repeated = True
        for key in computed_keys[:_REPEAT_COUNT]:
            first_text = _DECODER.decode(self._read_cached(key)).text
            second_text = self._transcribe_batch([jobs[key]], log=False).transcripts[0].text
            if first_text != second_text:
                self.session.log.notes.append(
                    f"{self.label} is not repeatable: it transcribed {jobs[key].name} as "
                    f"{quote_text(first_text)} and then as {quote_text(second_text)}. "
                    "Its results may differ from run to run."
                )
                return


class RecordedASR(ASR):
    """Hypotheses from a column or a file. The utterances need no audio."""

    needs_audio = False
    _backend: RecordedBackend

    def get_transcripts(self, audios: Iterable[Any]) -> list[Transcript]:
        self.description  # noqa: B018 (`describe` reads the file)
        utterances = list(audios)
        with wrap_backend_errors(f"{self.spec}:"):
            if not all(isinstance(utterance, Utterance) for utterance in utterances):
                raise DataError("it has no model to run on audio. Give it utterances of the data.")
            return list(map(Transcript, self._backend.get_hypotheses(utterances)))

    def has_transcripts(self, utterances: Iterable[Utterance]) -> bool:
        return True

    def require_model(self) -> None:
        raise SettingError(
            f"{self.spec} has only stored transcripts, and no model to run on audio. "
            "Give an ASR that runs."
        )

    def get_audio_digest(self, utterance: Utterance) -> str | None:
        with suppress(DataError):
            return super().get_audio_digest(utterance)
        return None

    def measure_lengths(self, utterances: Iterable[Utterance]) -> tuple[list[float], str]:
        get_scorer = self.session.get_scorer
        return [len(get_scorer(u.language).tokenize(u.text)) for u in utterances], "words"


def create_asr(spec: Spec, backend: Any, session: Session, *, private: bool = False) -> ASR:
    handle_type = RecordedASR if isinstance(backend, RecordedBackend) else ASR
    return handle_type(spec, backend, session, private=private)


def as_audio(source: Audio | Samples | str | os.PathLike[str]) -> Audio:
    if isinstance(source, str | os.PathLike):
        return FileAudio(Path(source))
    return source if isinstance(source, Audio) else ArrayAudio(source)


def _split_evenly(keys: list[str], max_size: int, concurrency: int) -> list[list[str]]:
    """Make the number of batches a multiple of `concurrency`, so that no thread ends up idle."""
    count = min(len(keys), concurrency * math.ceil(len(keys) / (concurrency * max_size)))
    return [keys[len(keys) * i // count : len(keys) * (i + 1) // count] for i in range(count)]


def _get_batch_size(backend: ASRBackend, language: str) -> int:
    return backend.get_batch_size(language)


def _run_inference(
    backend: ASRBackend, batch: list[Samples], language: str, drafts: list[str] | None
) -> _Response:
    start = perf_counter()
    if drafts is None:
        outputs: Sequence[object] = [backend.transcribe(samples, language) for samples in batch]
    else:
        outputs = backend.transcribe_batch(batch, language, drafts)
    seconds = perf_counter() - start
    # Read after the call, and in its process, since a call can import more modules.
    source_digests = backend.loaded_sources.get_digests() if backend.loaded_sources else {}
    return _Response(list(map(_validate_output, outputs)), seconds, source_digests)


def _validate_output(output: object) -> Transcript:
    """Return `output` exactly as it will be read from the cache."""
    if not isinstance(output, str | Transcript):
        raise BackendError(
            f"it returned {output!r:.80}, which is not text. Return a str or an ad.Transcript; "
            '"" for no speech.'
        )
    try:
        fields = Transcript(output) if isinstance(output, str) else output
        transcript = msgspec.convert(msgspec.to_builtins(fields, enc_hook=_to_builtin), Transcript)
        encoded = msgspec.json.encode(transcript)
    except (ValueError, TypeError) as error:
        raise BackendError(
            f"it returned an invalid Transcript ({error}). Give it a str and a list of ad.Word."
        ) from None
    for word in transcript.words:
        times = [time for time in (word.start, word.end) if time is not None]
        if not all(0 <= time < math.inf for time in times) or times != sorted(times):
            raise BackendError(
                f"it returned {word!r:.120}. Give finite times in seconds, with 0 <= start <= end."
            )
    return _DECODER.decode(encoded)


def _to_builtin(value: object) -> object:
    """Convert the NumPy scalars and `str` subclasses that models return."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str):
        return "".join(value)
    raise TypeError(f"{value!r:.40} is neither a number nor text")


def _matches_sources(backend: ASRBackend, source_digests: dict[str, str]) -> bool:
    return not backend.loaded_sources or backend.loaded_sources.matches_digests(source_digests)


def _diagnose_empty_output(backend: ASRBackend, samples: Samples, language: str) -> str | None:
    backend.transcribe(samples, language)
    return backend.explain_empty_output()
