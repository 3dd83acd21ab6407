"""`faster-whisper:ID_OR_DIRECTORY`: a Whisper model that was converted for CTranslate2."""

import ast
import copy
import json
import math
import os
import re
import runpy
import threading
import typing
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from pytest_asrdiff.backends.base import (
    NAN_OUTPUT_MESSAGE,
    ASRBackend,
    Description,
    Options,
    PositiveInt,
    get_library_versions,
    read_options,
    require_whisper_language,
)
from pytest_asrdiff.backends.hardware import get_thread_cores, resolve_device
from pytest_asrdiff.backends.passthrough import merge_options
from pytest_asrdiff.backends.weights import ASR_COMPONENTS, locate_weights
from pytest_asrdiff.config.settings import Settings, get_primary_language
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.datasets.languages import get_whisper_code
from pytest_asrdiff.errors import BackendError, SettingError, suggest_name
from pytest_asrdiff.types import Samples

# Increment this whenever a change to decoding or chunking could alter a transcript.
_DECODING_VERSION = "3"
_WEIGHTS_FILE = "model.bin"
_CONVERT_COMMAND = (
    "ct2-transformers-converter --model MODEL --output_dir DIRECTORY "
    "--copy_files tokenizer.json preprocessor_config.json"
)
_OPTION_NAMES = {"beam_size": "beams", "initial_prompt": "prompt", "language": "language"}
# Timestamps stay on: they let decoding resume when a window runs out of tokens.
_DEFAULT_KEYWORDS: dict[str, Any] = {
    "beam_size": 1,
    "temperature": 0.0,
    "condition_on_previous_text": False,
}
# Each keyword has no effect at the default value of the one that it maps to.
_PREREQUISITES = {
    "best_of": "temperature",
    "compression_ratio_threshold": "temperature",
    "hallucination_silence_threshold": "word_timestamps",
    "patience": "beam_size",
    "prompt_reset_on_temperature": "condition_on_previous_text",
    "vad_parameters": "vad_filter",
}
# The library ignores the first keyword of each pair if the second is set.
_OVERRIDES = {"hotwords": "prefix", "vad_filter": "clip_timestamps", "language": "multilingual"}
# Each utterance supplies the audio and the language.
_RESERVED_KEYWORDS = (
    "self",
    "audio",
    "language_detection_threshold",
    "language_detection_segments",
)
# In 4.9.1, `set_random_seed` has no effect on a model that has already sampled.
_MIN_RESEEDABLE_VERSION = (4, 9, 4)
# CTranslate2 has one seed for all the models in a process.
_seed_lock = threading.Lock()


class FasterWhisperOptions(Options, frozen=True):
    revision: str | None = None
    language: str | None = None
    dtype: Literal[
        "float32", "float16", "bfloat16", "int16",
        "int8", "int8_float32", "int8_float16", "int8_bfloat16",
    ] = "float32"  # fmt: skip
    beams: PositiveInt | None = None
    device: str | None = None
    prompt: str | None = None
    transcribe: dict[str, Any] = {}


class FasterWhisperASR(ASRBackend):
    portable = True

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec = spec
        self._options = read_options(spec, FasterWhisperOptions)
        self._device = self._options.device or settings.device

    def set_model_directory(self, directory: Path) -> None:
        self._spec = replace(self._spec, target=str(directory))

    def describe(self) -> Description:
        options = self._options
        libraries = ("faster-whisper", "ctranslate2", "tokenizers", "numpy")
        versions = get_library_versions(*libraries, extra="faster-whisper")
        self._keywords = _DEFAULT_KEYWORDS | _read_keywords(options)
        if self._keywords.get("vad_filter"):
            versions |= get_library_versions("onnxruntime")
        self._device = resolve_device(self._device)
        device_type = self._device.partition(":")[0]
        if device_type not in ("cpu", "cuda"):
            raise SettingError(f"it can't run on {self._device}. Set its `device` to cpu or cuda.")
        spec = _resolve_short_name(self._spec)
        self._weights = locate_weights(
            spec, options.revision, _WEIGHTS_FILE, _select_files, ASR_COMPONENTS
        )
        identity = {
            "weights": self._weights.identity,
            "dtype": options.dtype,
            "transcribe": json.dumps(self._keywords, sort_keys=True, ensure_ascii=False),
            "device": device_type,
            "decoding": _DECODING_VERSION,
            **versions,
        }
        title = f"faster-whisper {self._weights.title} in {options.dtype} on {self._device}"
        description = self._weights.build_description(title, identity)
        self._is_sampling = bool(np.any(self._keywords["temperature"]))
        version = tuple(map(int, re.findall(r"\d+", versions["ctranslate2"])))
        # A GPU has separate generators, for which reseeding has not been verified.
        if self._is_sampling and (device_type != "cpu" or version < _MIN_RESEEDABLE_VERSION):
            title += ", with unseeded sampling, so it is not cached between runs"
            return replace(description, title=title, identity=None, external=True)
        return description

    def load(self) -> None:
        # Otherwise onnxruntime, which runs the VAD, keeps a device id and reports to Microsoft.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        from faster_whisper import WhisperModel

        device_type, _, index = self._device.partition(":")
        self._model = WhisperModel(
            str(self._weights.fetch()),
            device=device_type,
            device_index=int(index or 0),
            compute_type=self._options.dtype,
            cpu_threads=get_thread_cores(),
        )
        self._weights.check_unchanged()
        # Without tokenizer.json the library falls back to whisper-tiny's, which has no token for
        # large-v3's Cantonese, so every later token id would be off by one.
        if self._model.model.num_languages == 100 and not self._has_token("yue"):
            raise BackendError(
                f"its tokenizer.json is missing. Convert it with: {_CONVERT_COMMAND}"
            )

    def transcribe(self, samples: Samples, language: str) -> str:
        # For an unsupported language, the library would only log a warning and decode as English.
        supported = list(filter(self._has_token, self._model.supported_languages))
        language = get_primary_language(self._keywords.get("language") or language)
        language = get_whisper_code(language, supported)
        require_whisper_language(language, supported)
        # A deep copy, since the library appends to `suppress_tokens`.
        keywords = copy.deepcopy(self._keywords) | {"language": language}
        with _seed_sampling(samples) if self._is_sampling else nullcontext():
            segments = list(self._model.transcribe(samples, **keywords)[0])
        if any(math.isnan(segment.avg_logprob) for segment in segments):
            raise BackendError(NAN_OUTPUT_MESSAGE)
        return "".join(segment.text for segment in segments).strip()

    def _has_token(self, language: str) -> bool:
        return (
            language == "en" or self._model.hf_tokenizer.token_to_id(f"<|{language}|>") is not None
        )


@contextmanager
def _seed_sampling(samples: Samples) -> Iterator[None]:
    """Seed from the audio. With one constant, all utterances would share their random draws."""
    import ctranslate2  # type: ignore[import-untyped]

    with _seed_lock:
        # The seed 2**32 - 1 would mean unseeded.
        ctranslate2.set_random_seed(zlib.crc32(samples.tobytes()) >> 1)
        yield


def _read_keywords(options: FasterWhisperOptions) -> dict[str, Any]:
    """Return the validated keywords for `WhisperModel.transcribe` that `options` sets."""
    keywords = merge_options(options.transcribe, "transcribe", options, _OPTION_NAMES)
    if not options.transcribe:
        return keywords
    method = _find_definition("transcribe.py", "WhisperModel", "transcribe")
    annotations = {
        parameter.arg: parameter.annotation
        for parameter in (*method.args.args, *method.args.kwonlyargs)
        if parameter.arg not in _RESERVED_KEYWORDS
    }
    for name in keywords.keys() & _RESERVED_KEYWORDS:
        raise SettingError(
            f"`transcribe.{name}` would be ignored: each utterance supplies the audio and its "
            "language. Remove it. `multilingual = true` detects the language of each window."
        )
    keywords = _convert_table(keywords, "transcribe", annotations)
    if vad_parameters := keywords.get("vad_parameters"):
        body = _find_definition("vad.py", "VadOptions").body
        fields = {ast.unparse(n.target): n.annotation for n in body if isinstance(n, ast.AnnAssign)}
        _convert_table(vad_parameters, "transcribe.vad_parameters", fields)
    for name in keywords:
        if (prerequisite := _PREREQUISITES.get(name, name)) not in keywords:
            raise SettingError(
                f"`transcribe.{name}` has no effect without `transcribe.{prerequisite}`. "
                "Set both, or neither."
            )
    for name, override in _OVERRIDES.items():
        # "0" is the default of `clip_timestamps`.
        if keywords.get(name) and keywords.get(override) not in (None, False, "", "0"):
            raise SettingError(
                f"faster-whisper ignores `{name}` when `transcribe.{override}` is set. Remove one."
            )
    if np.min(keywords.get("temperature", 0), initial=0) < 0 or keywords.get("temperature") == []:
        raise SettingError(
            f"`transcribe.temperature` is {keywords['temperature']}. Give a number that is 0 or "
            "more, or a list of them for fallback."
        )
    return keywords


def _convert_table(
    table: Mapping[str, Any], path: str, annotations: Mapping[str, Any]
) -> dict[str, Any]:
    for name in table:
        if name not in annotations:
            raise SettingError(
                f"`{path}` has no keyword {name!r}.{suggest_name(name, annotations)} "
                f"Known: {', '.join(annotations)}."
            )
    return {
        name: _convert_value(value, f"{path}.{name}", ast.unparse(annotations[name]))
        for name, value in table.items()
    }


def _convert_value(value: object, path: str, annotation: str) -> object:
    """Check `value` against the library's `annotation`. TOML has no None, so false means None."""
    expected_type = eval(annotation, vars(typing) | {"Iterable": list, "VadOptions": dict})
    is_union = typing.get_origin(expected_type) is typing.Union
    members = typing.get_args(expected_type) if is_union else (expected_type,)
    for member in members:  # msgspec rejects a union of several sequence types.
        with suppress(msgspec.ValidationError):
            return msgspec.convert(value, member)
    if value is False and type(None) in members:
        return None
    raise SettingError(f"`{path}` is {value!r}. Give a value of type {annotation}.")


def _get_module_path(file_name: str) -> Path:
    """Importing the package would load CTranslate2 and torch, which a cached run never needs."""
    package = find_spec("faster_whisper")
    assert package is not None and package.origin is not None
    return Path(package.origin).with_name(file_name)


def _find_definition(file_name: str, *names: str) -> Any:
    """Return the AST of a class or method of the library, by the parts of its qualified name."""
    node: Any = ast.parse(_get_module_path(file_name).read_bytes())
    for name in names:
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    return node


def _resolve_short_name(spec: Spec) -> Spec:
    """Turn a short name such as `tiny` into its hub id. A directory of that name wins."""
    if (spec.path / "config.json").is_file() and not (spec.path / _WEIGHTS_FILE).is_file():
        raise BackendError(
            f"{spec.path} has no {_WEIGHTS_FILE}. Use hf: for a transformers model, or convert it "
            f"with: {_CONVERT_COMMAND}"
        )
    if "/" in spec.target or spec.path.is_dir():
        return spec
    hub_ids = runpy.run_path(str(_get_module_path("utils.py")))["_MODELS"]
    if spec.target not in hub_ids:
        raise SettingError(
            f"{spec.target!r} is not a directory or a model's name. Give a hub id, or one of "
            f"{', '.join(hub_ids)}."
        )
    return replace(spec, target=hub_ids[spec.target])


def _select_files(names: Sequence[str]) -> list[str]:
    required = {_WEIGHTS_FILE, "config.json", "preprocessor_config.json", "tokenizer.json"}
    return [name for name in names if name in required or name.startswith("vocabulary.")]
