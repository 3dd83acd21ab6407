"""`hf:ID_OR_DIRECTORY`: any transformers CTC or sequence-to-sequence speech model."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from pytest_asrdiff.backends.base import (
    ASRBackend,
    Backend,
    Description,
    Options,
    PositiveInt,
    get_library_versions,
    read_options,
)
from pytest_asrdiff.backends.hardware import import_transformers, resolve_device
from pytest_asrdiff.backends.hf.checkpoint import Checkpoint
from pytest_asrdiff.backends.weights import NGRAM_DECODER, Component
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, wrap_backend_errors
from pytest_asrdiff.types import Samples

# Increment this whenever a change to decoding or chunking could alter a transcript.
_DECODING_VERSION = "4"
# A CTC config has no language, so this is known only for the model behind the `wav2vec` alias.
_ENGLISH_ONLY = {"facebook/wav2vec2-base-960h"}
# One thread runs the model while the other decodes audio.
_GPU_CONCURRENCY = 2
# Some processors use these if they are installed.
_OPTIONAL_LIBRARIES = ("torchaudio", "mistral_common")


class TransformersOptions(Options, frozen=True):
    """None leaves `language`, `task` and `beams` to the checkpoint's generation config."""

    revision: str | None = None
    processor: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    language: str | None = None
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    task: Literal["transcribe", "translate"] | None = None
    beams: PositiveInt | None = None
    device: str | None = None
    batch_size: PositiveInt | None = None
    prompt: str | None = None
    generate: dict[str, Any] = {}


class ModelPaths(NamedTuple):
    """The directories that a model is loaded from."""

    model: Path
    processor: Path
    fetch_file: Callable[[str], Path]
    """Returns a file of the model, downloading it if needed, or raises FileNotFoundError."""
    adapter: Path | None = None
    tokenizer_source: Path | None = None
    """The tokenizer's original directory, if it was not saved with the model's config."""
    language_adapters: Sequence[str] = ()
    """The file names of MMS's adapters, which are downloaded on demand."""


class TransformersModel(Backend):
    """A model's files, options and identity, for use as an ASR or as an encoder."""

    portable = True
    _unsupported: Sequence[Component] = ()
    _upload_directory: Path | None = None

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec = spec
        self._options = read_options(spec, TransformersOptions)
        self._device = self._options.device or settings.device
        # An option's path is relative to the config, even if a flag gave the spec.
        directory = settings.config_file.parent if settings.config_file else spec.base_directory
        name = self._options.processor
        self._processor = replace(spec, target=name, base_directory=directory) if name else None

    def set_model_directory(self, directory: Path) -> None:
        self._upload_directory = directory

    def _fetch_paths(self) -> ModelPaths:
        checkpoint = self._weights
        if NGRAM_DECODER in self._unsupported:
            checkpoint.reject_ngram_processor()
        return ModelPaths(
            checkpoint.fetch(),
            checkpoint.fetch_processor(),
            checkpoint.fetch_file,
            checkpoint.fetch_adapter(),
            checkpoint.fetch_tokenizer_source(),
            checkpoint.list_language_adapters(),
        )

    def _describe_model(self, task_identity: Mapping[str, str]) -> Description:
        versions = get_library_versions("torch", "transformers", "tokenizers", "numpy")
        self._weights = Checkpoint(
            self._spec,
            self._options.revision,
            self._processor,
            self._unsupported,
            self._upload_directory,
        )
        if self._weights.adapter_config:
            with wrap_backend_errors("it has a PEFT adapter, but"):
                versions |= get_library_versions("peft", extra="peft")
        self._device = resolve_device(self._device)
        self.concurrency = None if self._device == "cpu" else _GPU_CONCURRENCY
        identity = {
            "weights": self._weights.identity,
            "dtype": self._options.dtype,
            "device": self._device.partition(":")[0],
            **task_identity,
            **versions,
        }
        return self._weights.build_description(f"{self._weights.title} on {self._device}", identity)


class TransformersASR(TransformersModel, ASRBackend):
    _unsupported = (NGRAM_DECODER,)

    def describe(self) -> Description:
        identity = {
            "language": self._options.language or "",
            "task": self._options.task or "",
            "beams": str(self._options.beams or ""),
            "prompt": self._options.prompt or "",
            "generate": json.dumps(self._options.generate, sort_keys=True, default=str),
            # On a GPU it sets the tensors' shapes, and so their rounding.
            "batch-size": str(self._options.batch_size or ""),
            "decoding": _DECODING_VERSION,
            **{name: metadata.version(name) for name in _OPTIONAL_LIBRARIES if find_spec(name)},
        }
        return self._describe_model(identity)

    def load(self) -> None:
        import_transformers()
        from pytest_asrdiff.backends.hf.families import load_decoder

        self._decoder = load_decoder(self._fetch_paths(), self._device, self._options)

    def get_batch_size(self, language: str) -> int:
        return self._decoder.get_batch_size(language)

    def transcribe(self, samples: Samples, language: str) -> str:
        """Use the library's own path, since ours speeds up some checkpoints more than others."""
        from pytest_asrdiff.backends.hf.kernels import use_default_kernels

        with use_default_kernels():
            return self.transcribe_batch([samples], language, [""])[0]

    def transcribe_batch(
        self, batch: Sequence[Samples], language: str, drafts: Sequence[str]
    ) -> list[str]:
        if language != "en" and self._spec.target in _ENGLISH_ONLY and not self._options.language:
            raise BackendError(
                f"{self._spec.target} is English-only, and the utterance's language is "
                f"{language!r}. Choose a model of that language, such as whisper."
            )
        texts = self._decoder.transcribe_all(batch, language, drafts)
        # Weights are memory-mapped, so overwriting the file can change a loaded model.
        self._weights.check_unchanged()
        return texts
