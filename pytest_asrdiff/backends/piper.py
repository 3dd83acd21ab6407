"""`piper[:VOICE]`: offline, deterministic neural TTS."""

import glob
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from pytest_asrdiff.backends.base import (
    Description,
    Options,
    TTSBackend,
    get_library_versions,
    read_options,
)
from pytest_asrdiff.backends.weights import LocalWeights, Weights, locate_pinned_weights
from pytest_asrdiff.config.settings import Settings, get_primary_language
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, SettingError
from pytest_asrdiff.types import Samples, as_samples

DEFAULT_VOICE = "en_US-ljspeech-medium"
SECOND_VOICE = "en_US-john-medium"
_REPOSITORY = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)")
# Silence around each sentence: an ASR misses a phoneme that starts on the first sample.
_PAUSE_SECONDS = 0.15
# Piper peaks at full scale, which resampling would push into clipping.
_VOLUME = 0.9


class PiperOptions(Options, frozen=True):
    speaker: int | None = None


class PiperTTS(TTSBackend):
    expands_numbers = False
    concurrency = None
    portable = True

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec = spec
        self._language = settings.language
        self._options = read_options(spec, PiperOptions)
        self._name = spec.target or DEFAULT_VOICE

    def set_model_directory(self, directory: Path) -> None:
        self._spec = replace(self._spec, target=str(directory / self._spec.path.name))

    def describe(self) -> Description:
        is_local = self._name.endswith(".onnx")
        self._weights = self._locate_local_voice() if is_local else self._locate_hub_voice()
        identity = {
            "voice": self._model_file,
            "weights": self._weights.identity,
            "speaker": str(self._options.speaker),
            "shaping": f"pause {_PAUSE_SECONDS}, volume {_VOLUME}",
            **get_library_versions("piper-tts", "onnxruntime", "soxr"),
        }
        return self._weights.build_description(f"Piper {self._name}", identity)

    def load(self) -> None:
        # Otherwise onnxruntime keeps a device id and reports to Microsoft.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime
        from piper_tts import PiperConfig, PiperVoice, SynthesisConfig

        model = self._weights.fetch() / self._model_file
        config = PiperConfig.from_dict(json.loads(Path(f"{model}.json").read_bytes()))
        # One thread per utterance, so that the audio does not depend on the core count.
        options = onnxruntime.SessionOptions()
        options.enable_cpu_mem_arena = False  # It never shrinks from its peak size.
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._weights.check_unchanged()
        self._voice = PiperVoice(session, config)
        self._synthesis = SynthesisConfig(
            speaker_id=self._options.speaker, noise_scale=0.0, noise_w_scale=0.0
        )

    def speak(self, text: str) -> Samples:
        # Piper would read [[...]] as raw phonemes.
        text = text.replace("[", "(").replace("]", ")")
        phoneme_ids = self._voice.config.phoneme_id_map
        phonemes = {phoneme for sentence in self._voice.phonemize(text) for phoneme in sentence}
        if missing := sorted(filter(str.isalpha, phonemes - phoneme_ids.keys())):
            raise BackendError(
                f"this voice has no phonemes {' '.join(missing)}, and would skip them. "
                "Reword the text, or choose a voice of its language."
            )
        rate = self._voice.config.sample_rate
        pause = np.zeros(round(_PAUSE_SECONDS * rate), np.float32)
        chunks = [
            chunk
            for sentence in self._voice.synthesize(text, self._synthesis)
            for chunk in (pause, sentence.audio_float_array * _VOLUME, pause)
        ]
        if not chunks:
            raise BackendError("Piper produced no audio for it. Reword the text.")
        return as_samples(np.concatenate(chunks), rate)

    def _locate_local_voice(self) -> Weights:
        path = self._spec.path
        if not (path.is_file() and Path(f"{path}.json").is_file()):
            raise BackendError(f"{path} or the .onnx.json beside it is missing. Check the path.")
        self._model_file = path.name
        return LocalWeights(path.parent, f"{glob.escape(path.name)}*")

    def _locate_hub_voice(self) -> Weights:
        match = _VOICE_NAME.fullmatch(self._name)
        if match is None:
            raise SettingError(
                f"{self._name!r} is not a Piper voice. Give a name such as {DEFAULT_VOICE} "
                f"from huggingface.co/{_REPOSITORY}, or the path of an .onnx file."
            )
        locale, language, speaker, quality = match.groups()
        if language != get_primary_language(self._language):
            raise SettingError(
                f"the voice {self._name} doesn't speak --asr-language={self._language}. "
                "Change one to match the other: --tts=piper:VOICE."
            )
        self._model_file = f"{language}/{locale}/{speaker}/{quality}/{self._name}.onnx"
        return locate_pinned_weights(_REPOSITORY, [self._model_file, f"{self._model_file}.json"])
