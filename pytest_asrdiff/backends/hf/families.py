"""Selecting the decoder of a model family, and rejecting a family that can't be run correctly."""

from functools import partial
from typing import Any

import transformers

from pytest_asrdiff.backends.hf import ModelPaths, TransformersOptions
from pytest_asrdiff.backends.hf.ctc import CTCDecoder
from pytest_asrdiff.backends.hf.decoder import Decoder
from pytest_asrdiff.backends.hf.execution import SharedModel, silence_transformers
from pytest_asrdiff.backends.hf.loading import (
    has_vocabulary,
    load_config,
    load_extractor,
    load_model,
    load_tokenizer,
)
from pytest_asrdiff.backends.hf.mms import MMSDecoder
from pytest_asrdiff.backends.hf.processing import Family, ProcessorDecoder
from pytest_asrdiff.backends.hf.whisper import WhisperDecoder
from pytest_asrdiff.errors import BackendError, format_exception

# A FastConformer encoder has 5,000 positions of 80 ms.
_MAX_CONFORMER_SECONDS = 390
_TRANSDUCER = Family(_MAX_CONFORMER_SECONDS, is_frame_synchronous=True)
_GRANITE = Family(instruction="can you transcribe the speech into a written format?")
# Besides CTC models and Whisper. An unlisted family may need a prompt or parsing that we omit.
FAMILIES = {
    "audioflamingo3": Family(decode_arguments={"strip_prefix": True}),
    "canary": Family(),
    "cohere_asr": Family(None),
    "cohere_asr_v2": Family(None),
    "fun_asr_nano": Family(),
    "glmasr": Family(),
    "granite_speech": _GRANITE,
    "granite_speech_plus": _GRANITE,
    "kyutai_speech_to_text": Family(None, is_frame_synchronous=True),
    "moonshine": Family(),
    "moonshine_streaming": Family(),
    "moss_transcribe_diarize": Family(None),
    "nemo_speechlm": Family(_MAX_CONFORMER_SECONDS),
    "nemotron3_5_asr": _TRANSDUCER,
    "nemotron_asr_streaming": _TRANSDUCER,
    "omniasr": Family(),
    "parakeet_rnnt": _TRANSDUCER,
    "parakeet_tdt": _TRANSDUCER,
    "qwen3_asr": Family(None),
    "seamless_m4t": Family(),
    "seamless_m4t_v2": Family(),
    "speech-encoder-decoder": Family(),
    "speech_to_text": Family(),
    "speecht5": Family(),
    "vibevoice_asr": Family(None, adds_noise=True),
    "voxtral": Family(None),
    "voxtral_realtime": Family(None, is_frame_synchronous=True),
}
# Their subsampling crashes on fewer samples.
_MIN_CTC_LENGTHS = {"lasr_ctc": 2400, "sew": 800, "sew-d": 800}
_AUTO_CLASSES = (
    "AutoModelForCTC",
    "AutoModelForTDT",
    "AutoModelForRNNT",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
)


def load_decoder(paths: ModelPaths, device: str, options: TransformersOptions) -> Decoder:
    config = load_config(paths)
    is_ctc, is_whisper = (
        type(config) in transformers.MODEL_FOR_CTC_MAPPING,
        config.model_type == "whisper",
    )
    family = FAMILIES.get(config.model_type)
    if not (is_ctc or is_whisper or family):
        raise BackendError(
            f"{config.model_type} is not a speech recognition family that hf: can run as it ships. "
            "Give another model, or wrap this one with py:MODULE:NAME."
        )
    if options.task and not is_whisper:
        raise BackendError(f"task = {options.task!r}, but only Whisper has tasks. Remove it.")
    if is_ctc:
        _reject_generation_options(options)
    auto_classes = (getattr(transformers, name) for name in _AUTO_CLASSES)
    auto_class = next(cls for cls in auto_classes if type(config) in cls._model_mapping)
    model = SharedModel(
        load_model(auto_class, paths, options.dtype, "for speech recognition"), device
    )
    try:
        if family:
            return ProcessorDecoder(model, _load_processor(config, paths), family, options)
        extractor, tokenizer = load_extractor(paths.processor), load_tokenizer(paths.processor)
    except ImportError as error:
        raise BackendError(
            f"its processor needs another library ({format_exception(error)}). "
            "Run: pip install 'pytest-asrdiff[audio-lm]'"
        ) from error
    if is_whisper:
        return WhisperDecoder(model, extractor, tokenizer, options)
    return _build_ctc_decoder(paths, model, extractor, tokenizer, options)


def _reject_generation_options(options: TransformersOptions) -> None:
    for name in ("beams", "prompt", "generate"):
        if (value := getattr(options, name)) and value != 1:
            raise BackendError(
                f"{name} = {value!r}, but a CTC model is decoded greedily. Remove it."
            )


def _build_ctc_decoder(
    paths: ModelPaths,
    model: SharedModel,
    extractor: Any,
    tokenizer: Any,
    options: TransformersOptions,
) -> Decoder:
    has_adapters = getattr(model.original.config, "adapter_attn_dim", None)
    if getattr(tokenizer, "target_lang", None) and (has_adapters or len(tokenizer.vocab) > 1):
        return MMSDecoder(paths, model, extractor, tokenizer, options)
    if paths.language_adapters:
        raise BackendError(
            f"{paths.language_adapters[0]} would not be loaded, since the tokenizer has no "
            "vocabulary for each language. Save the tokenizer with its `target_lang`, or remove "
            "that file."
        )
    if hasattr(model.original, "generate"):
        # These are documented with this argument. OmniASR's blank is a special token, not padding.
        tokenizer.decode = partial(tokenizer.decode, skip_special_tokens=True)
    decoder = CTCDecoder(model, extractor, tokenizer, options)
    decoder.min_length = _MIN_CTC_LENGTHS.get(model.original.config.model_type, decoder.min_length)
    return decoder


def _load_processor(config: Any, paths: ModelPaths) -> Any:
    """Unlike `AutoProcessor`, this never falls back to a tokenizer that would omit the prompt."""
    if type(config) not in transformers.PROCESSOR_MAPPING:
        parts = load_extractor(paths.processor), load_tokenizer(paths.processor)
        return transformers.Wav2Vec2Processor(*parts)  # type: ignore[no-untyped-call]
    processor_class: Any = transformers.PROCESSOR_MAPPING[type(config)]
    try:
        with silence_transformers():
            processor = processor_class.from_pretrained(paths.processor)
        if not has_vocabulary(processor.tokenizer):
            raise ValueError("the tokenizer has no vocabulary")
    except (OSError, TypeError, ValueError) as error:
        raise BackendError(
            f"its processor can't be read ({format_exception(error)}). Save it beside the model, "
            "or name its directory in the ASR's `processor` option."
        ) from error
    return processor
