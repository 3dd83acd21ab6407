"""The TTS handle that tests use: cached synthesis of utterances."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller
from pathlib import Path

from pytest_asrdiff.backends.base import TTSBackend
from pytest_asrdiff.datasets.corpus import Corpus, check_synthesizable
from pytest_asrdiff.errors import BackendError, SettingError, wrap_backend_errors
from pytest_asrdiff.formatting import escape_controls, quote_text
from pytest_asrdiff.metrics.scoring import spell_out
from pytest_asrdiff.runtime.cache import StoredAudio
from pytest_asrdiff.runtime.handle import Handle
from pytest_asrdiff.types import Samples, Utterance, to_wav

_COUNTER_LOCK = threading.Lock()


class SynthesizedAudio(StoredAudio):
    """Cached audio, with the TTS that synthesized it."""

    def __init__(self, tts: TTS, path: Path, read_wav: Callable[[], bytes]) -> None:
        super().__init__(path, read_wav)
        self.tts = tts


class TTS(Handle[TTSBackend]):
    """A voice, from the `tts` fixture or `load_tts`. Call it with a text to get an utterance."""

    _store = ("speech", ".wav")
    _activity = "Synthesizing"

    def __call__(self, text: str) -> Utterance:
        return self.speak_all([text])[0]

    def speak_all(self, texts: Iterable[str]) -> list[Utterance]:
        """Return an utterance for each text, in order. Cache misses run concurrently.

        Args:
            texts: The sentences to synthesize. Each becomes its utterance's id and reference.
        """
        if isinstance(texts, str):
            raise SettingError(
                f"speak_all({quote_text(texts)}) would synthesize each character. Pass a list."
            )
        dataset = "corpus" if isinstance(texts, Corpus) else "custom"
        texts = list(texts)
        prepared_texts = list(map(self._prepare_text, texts))
        keys = list(map(self._compute_key, prepared_texts))
        self._fill_cache(
            dict(zip(keys, prepared_texts, strict=True)), partial(map, self._synthesize_wav)
        )
        return [
            Utterance(
                id=text,
                text=text,
                audio=SynthesizedAudio(
                    self, self._cache.get_path(key), partial(self._read_cached, key)
                ),
                dataset=dataset,
                source_location=f'"{escape_controls(text)}" spoken by {self.label}',
                voice=self.label,
            )
            for text, key in zip(texts, keys, strict=True)
        ]

    def _prepare_text(self, text: str) -> str:
        if not isinstance(text, str):
            raise SettingError(f"{self.label} can't synthesize {text!r:.80}. Give it a str.")
        check_synthesizable(text, self.label)
        needs_expansion = self.session.settings.is_english and not self._backend.expands_numbers
        return spell_out(text) if needs_expansion else text

    def _synthesize_wav(self, text: str) -> bytes:
        with wrap_backend_errors(f"{self.label} failed to synthesize {quote_text(text)}:"):
            samples: Samples = self._call_backend(methodcaller("speak", text))
            if not samples.any():
                raise BackendError(
                    "it returned silence, which would count as every ASR's error. Check the voice."
                )
        with _COUNTER_LOCK:
            self.session.log.synthesized_count += 1
        return to_wav(samples)
