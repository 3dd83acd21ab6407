"""The general decoding path: the processor, the model's `generate`, the processor's `decode`."""

import inspect
import math
import re
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from datetime import date
from functools import cache
from typing import Any, NamedTuple

import torch
from transformers.utils.import_utils import is_torchaudio_available

from pytest_asrdiff.backends.base import split_at_pauses
from pytest_asrdiff.backends.hf import TransformersOptions
from pytest_asrdiff.backends.hf.decoder import WINDOW_SECONDS, Decoder
from pytest_asrdiff.backends.hf.execution import SharedModel
from pytest_asrdiff.backends.hf.generation import (
    build_generate_arguments,
    generate_sequences,
)
from pytest_asrdiff.backends.hf.language_codes import match_language
from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.types import SAMPLE_RATE, Samples, resample

# With no limit, transformers stops after 20 tokens. These are high enough to stop only a loop.
_MIN_TOKEN_LIMIT = 440
_MAX_TOKENS_PER_SECOND = 40
_LENGTH_KEYS = ("max_new_tokens", "max_length")
_POSITION_KEYS = ("max_text_positions", "max_target_positions", "max_position_embeddings")
_LANGUAGE_PARAMETERS = ("language", "source_language")
# Granite's chat template inserts today's date, on which a transcript must not depend.
_DATE_CALL = re.compile(r"strftime_now\((.*?)\)")
_PROMPT_DATE = date(2026, 1, 1)


class Family(NamedTuple):
    """What the signatures of a family's processor and model don't tell."""

    max_seconds: int | None = WINDOW_SECONDS
    """Longer audio is split at pauses. None leaves it to the processor and the model."""
    is_frame_synchronous: bool = False
    """Whether `generate` stops by itself at the end of the audio."""
    adds_noise: bool = False
    """Whether the encoder samples its latents."""
    instruction: str | None = None
    """The default `prompt`, if the processor has no `apply_transcription_request`."""
    decode_arguments: Mapping[str, Any] = {}


class ProcessorDecoder(Decoder):
    min_length = SAMPLE_RATE // 10

    def __init__(
        self, model: SharedModel, processor: Any, family: Family, options: TransformersOptions
    ) -> None:
        extractor = getattr(processor, "audio_processor", None) or processor.feature_extractor
        super().__init__(model, extractor, processor.tokenizer, options)
        self._processor, self._family = processor, family
        # A tokenizer stores each call's padding settings.
        self._processor_lock = threading.Lock()
        self._request = getattr(processor, "apply_transcription_request", processor)
        self._request_parameters = inspect.signature(self._request).parameters
        self._get_language_code = cache(self._find_language_code)
        self._validate_options()

    def _validate_options(self) -> None:
        options, model_type = self._options, self._model.config.model_type
        arguments = build_generate_arguments(self._model, options)
        if options.prompt and not (
            self._family.instruction or "prompt" in self._request_parameters
        ):
            raise BackendError(f"prompt is set, but a {model_type} model takes none. Remove it.")
        # A transducer advances on the argmax of its raw logits, whatever token `generate` selects.
        alters_search = arguments.get("num_beams", 1) > 1 or set(options.generate) - {*_LENGTH_KEYS}
        if alters_search and hasattr(self._model.config, "max_symbols_per_step"):
            raise BackendError(
                f"a {model_type} model is decoded greedily. Remove `beams`, and every key of "
                "`generate` but max_new_tokens or max_length."
            )
        # Without torchaudio, this extractor draws from numpy's generator, which threads share.
        is_dithering = model_type == "speech_to_text" and self._extractor.dither
        if is_dithering and not is_torchaudio_available():
            raise BackendError(
                "its feature extractor's dither is not repeatable. Run: pip install torchaudio"
            )

    def _decode_utterance(self, model: Any, samples: Samples, language: str) -> str:
        max_seconds = self._family.max_seconds
        if max_duration := getattr(self._processor, "max_audio_len", None):
            # The processor discards the audio after its last whole window.
            max_seconds = int(max_duration - max_duration % self._extractor.chunk_length)
        chunks = split_at_pauses(samples, max_seconds) if max_seconds else [samples]
        code = self._get_language_code(self._options.language or language)
        return " ".join(filter(None, (self._transcribe(model, chunk, code) for chunk in chunks)))

    def _transcribe(self, model: Any, samples: Samples, code: str | None) -> str:
        dtype = getattr(model, "codec_model", model).dtype  # Kyutai's codec stays in float32.
        inputs = self._build_inputs(samples, code).to(device=model.device, dtype=dtype)
        decode_arguments = _select_arguments(
            self._processor.decode,
            audio_chunk_index=inputs.pop("audio_chunk_index", None),
            language=code,
            return_format="transcription_only",
        )
        arguments = _select_arguments(model.generate, tgt_lang=code)
        if token_id := getattr(self._tokenizer, "lang_code_to_id", {}).get(code):
            arguments["forced_bos_token_id"] = token_id
        arguments |= self._get_default_limit(inputs, len(samples) / SAMPLE_RATE)
        sequences = generate_sequences(
            model, inputs, self._options, adds_noise=self._family.adds_noise, **arguments
        )
        if "input_ids" in inputs:  # A decoder-only model returns its prompt too.
            sequences = sequences[:, inputs["input_ids"].shape[1] :]
        with self._processor_lock:
            texts = self._processor.decode(
                sequences,
                skip_special_tokens=True,
                **decode_arguments,
                **self._family.decode_arguments,
            )
        return str(texts[0]).strip()

    def _build_inputs(self, samples: Samples, code: str | None) -> Any:
        rate = self._extractor.sampling_rate
        arguments = _select_arguments(
            self._request,
            **dict.fromkeys(_LANGUAGE_PARAMETERS, code),
            prompt=self._options.prompt or None,
            sampling_rate=rate,
            # Voxtral encodes the audio as a request to Mistral's API.
            model_id=self._model.config.model_type,
            format="wav",
        )
        if self._request is self._processor:
            arguments["sampling_rate"] = rate
        # Some extractors modify their input in place.
        audio = resample(samples, SAMPLE_RATE, rate).copy()
        with (
            self._processor_lock,
            self._seed_dither(),
        ):
            if self._family.instruction:
                arguments["text"] = self._format_chat(
                    self._options.prompt or self._family.instruction
                )
            return self._request(audio=audio, return_tensors="pt", **arguments)

    def _format_chat(self, instruction: str) -> Any:
        template = _DATE_CALL.sub(
            lambda call: _PROMPT_DATE.strftime(call[1]), self._tokenizer.get_chat_template()
        )
        return self._tokenizer.apply_chat_template(
            [{"role": "user", "content": self._processor.audio_token + instruction}],
            tokenize=False,
            add_generation_prompt=True,
            chat_template=template,
        )

    def _get_default_limit(self, inputs: Any, duration: float) -> dict[str, int]:
        settings = vars(self._model.generation_config) | self._options.generate
        if self._family.is_frame_synchronous or any(settings.get(key) for key in _LENGTH_KEYS):
            return {}
        limit = max(_MIN_TOKEN_LIMIT, math.ceil(duration * _MAX_TOKENS_PER_SECOND))
        if self._model.config.is_encoder_decoder:
            config = self._model.get_decoder().config
            prompt_length = inputs.get("decoder_input_ids", torch.empty(1)).shape[-1]
            for position_count in filter(None, (getattr(config, key, 0) for key in _POSITION_KEYS)):
                # `generate` may prepend a start token.
                limit = min(limit, position_count - prompt_length - 1)
        return {"max_new_tokens": limit}

    def _find_language_code(self, language: str) -> str | None:
        """Return the model's code for `language`, or None if it is to be given no language."""
        config = self._model.generation_config
        if "tgt_lang" in inspect.signature(self._model.generate).parameters:
            return match_language(language, getattr(config, "text_decoder_lang_to_code_id", {}))
        if any(name in self._request_parameters for name in _LANGUAGE_PARAMETERS):
            codes = _list_languages(self._processor)
            return match_language(language, codes) if codes else get_primary_language(language)
        token_ids = getattr(self._tokenizer, "lang_code_to_id", {})
        settings = vars(config) | self._options.generate
        forced_ids = settings["forced_bos_token_id"], settings["decoder_start_token_id"]
        is_forced = any(token_id in forced_ids for token_id in token_ids.values())
        if len(token_ids) > 1 and (self._options.language or not is_forced):
            return match_language(language, token_ids)
        if self._options.language:
            raise BackendError(
                f"language = {language!r}, but a {self._model.config.model_type} model takes no "
                "language. Remove that option."
            )
        return None


def _list_languages(processor: Any) -> Collection[str]:
    """Processors have no common interface for this, and Voxtral's lists none."""
    constants = vars(sys.modules[type(processor).__module__])
    return (
        getattr(processor, "prompt_dictionary", None)
        or constants.get("LANGUAGE_CODE_TO_NAME")
        or constants.get("LANGUAGES")
        or [
            token.removeprefix("<|lang:").removesuffix("|>")
            for token in processor.tokenizer.get_vocab()
            if token.startswith("<|lang:")
        ]
    )


def _select_arguments(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Keep the arguments that `function` names. Its `**kwargs` would swallow the others."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}
