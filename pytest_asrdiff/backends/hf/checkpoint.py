"""Resolving a checkpoint to its sources: its own files, an adapter's base model, a processor."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_asrdiff.backends.weights import (
    MMS_ADAPTERS,
    Component,
    FileSelector,
    Weights,
    locate_weights,
)
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, wrap_backend_errors

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
_CONFIG, _PROCESSOR_CONFIG = "config.json", "processor_config.json"
# These act only through the layers that they replace. Prompt tuning, for one, needs a PeftModel.
_PEFT_TYPES = ("LORA", "ADALORA", "IA3")
# In a subdirectory, it is unknown whether an adapter is part of the model, or an experiment on it.
_STRAY_ADAPTER = Component(
    f"PEFT adapter files but no top-level {ADAPTER_CONFIG}",
    (ADAPTER_CONFIG, "adapter_model.*"),
    "Give the directory of that config to test the adapter, move the files out to test without it",
    unless=ADAPTER_CONFIG,
)
# In order of preference, as in transformers.
_WEIGHT_FORMATS = (
    ("model.safetensors", "model-*.safetensors", "model.safetensors-*"),
    ("pytorch_model.bin", "pytorch_model-*.bin"),
)
_ADAPTER_FORMATS = (("adapter_model.safetensors",), ("adapter_model.bin",))
# A source has a part if it has one of these files, and then supplies all of that part.
_PART_PATTERNS = {
    "tokenizer": (
        *("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*"),
        *("*.tiktoken", "*.spm", "*.codes", "*.tokenizer"),
    ),
    "feature extractor": ("preprocessor_config.json", _PROCESSOR_CONFIG),
    "chat template": ("chat_template.*", "additional_chat_templates/*"),
    "generation config": (GENERATION_CONFIG,),
}
_PROCESSOR_PATTERNS = (
    *("*.json", "*.txt", "*.jinja", "*tokenizer/*", "*processor/*", "*extractor/*"),
    *_PART_PATTERNS["tokenizer"],
    *_PART_PATTERNS["chat template"],
)


class Checkpoint(Weights):
    """The union of a checkpoint's sources, keyed by role: "model", "base" and "processor"."""

    def __init__(
        self,
        spec: Spec,
        revision: str | None,
        processor: Spec | None,
        unsupported: Sequence[Component],
        upload_directory: Path | None,
    ) -> None:
        self._unsupported, self._upload_directory = unsupported, upload_directory
        self._sources: dict[str, Weights] = {}
        self._own = self._add_source("model", spec, revision, (_CONFIG, ADAPTER_CONFIG))
        self._base = self._own
        self.adapter_config = _read_adapter_config(self._own)
        if processor:
            with wrap_backend_errors(f"processor = {processor.target!r}:"):
                names = (*_PART_PATTERNS["feature extractor"], "tokenizer_config.json", _CONFIG)
                self._add_source("processor", processor, None, names, _select_processor_files)
        if self.adapter_config and not _select_format(self._own.names, _WEIGHT_FORMATS):
            self._base = self._add_base(spec)

        self._part_sources: dict[str, Weights] = {}
        for part, patterns in _PART_PATTERNS.items():
            preferred = (self._own, self._base) if part == "generation config" else ()
            for source in (*preferred, *self._sources.values()):
                if _match_files(source.names, patterns):
                    self._part_sources.setdefault(part, source)
        if processor and self._sources["processor"] not in self._part_sources.values():
            raise BackendError(
                f"processor = {processor.target!r} has no tokenizer, feature extractor or chat "
                "template that the checkpoint lacks, so it would be ignored. Remove that option."
            )

        # With one source these equal its own, and baselines store the identity.
        self.identity, self.title = self._own.identity, self._own.title
        for role, source in list(self._sources.items())[1:]:
            self.identity += f", {role} {source.identity}"
            self.title += f", {role} {source.title}"
        self.download_bytes = sum(source.download_bytes for source in self._sources.values())
        self.local_files = {
            f"{role}/{name}": path
            for role, source in self._sources.items()
            for name, path in source.local_files.items()
        }

    def fetch(self) -> Path:
        """Return a directory with the configs and the full weights, but no adapter."""
        directory = self._base.fetch()
        if not self.adapter_config:
            return directory
        # transformers would apply an adapter that it finds, and not report missing base weights.
        files = {name: directory / name for name in self._base.names if name != ADAPTER_CONFIG}
        return self._link_files(files | _fetch_files(self._own, (_CONFIG, GENERATION_CONFIG)))

    def fetch_adapter(self) -> Path | None:
        return self._own.fetch() if self.adapter_config else None

    def fetch_processor(self) -> Path:
        """Return a directory with each part of the processor, from the first source that has it."""
        if len(self._sources) == 1:
            return self._own.fetch()
        tokenizer_source = self._part_sources.get("tokenizer", self._own)
        files = _fetch_files(tokenizer_source, _PROCESSOR_PATTERNS)
        for part, source in self._part_sources.items():
            for name in _match_files(files, _PART_PATTERNS[part]):
                del files[name]
            files |= _fetch_files(source, _PART_PATTERNS[part])
        directory = self._link_files(files | {_CONFIG: self._fetch_config()})
        if _PROCESSOR_CONFIG in set(tokenizer_source.names) - files.keys():
            # Keep the processor's own arguments, but not its nested feature extractor.
            config = read_json(tokenizer_source.fetch_file(_PROCESSOR_CONFIG))
            for key in ("feature_extractor", "audio_processor"):
                config.pop(key, None)
            (directory / _PROCESSOR_CONFIG).write_text(json.dumps(config))
        return directory

    def fetch_tokenizer_source(self) -> Path | None:
        """Return the tokenizer's original directory, if that is not the model config's."""
        source = self._part_sources.get("tokenizer")
        return source.fetch() if source and source is not self._get_config_source() else None

    def list_language_adapters(self) -> list[str]:
        return _match_files(sorted({*self._own.names, *self._base.names}), MMS_ADAPTERS.patterns)

    def fetch_file(self, name: str) -> Path:
        return (self._own if name in self._own.names else self._base).fetch_file(name)

    def check_unchanged(self) -> None:
        for source in self._sources.values():
            source.check_unchanged()

    def fetch_architectures(self) -> list[str]:
        """Return the name of the model class that the adapter, or else the weights, came from."""
        if name := (self.adapter_config.get("auto_mapping") or {}).get("base_model_class"):
            return [name]
        return read_json(self._fetch_config()).get("architectures") or []

    def reject_ngram_processor(self) -> None:
        """A processor class can declare an n-gram decoder whose files are stored elsewhere."""
        for source in self._sources.values():
            for name, path in _fetch_files(source, ["*config.json"]).items():
                if str(class_name := read_json(path).get("processor_class")).endswith("WithLM"):
                    raise BackendError(
                        f"{name} of {source.title} sets processor_class to {class_name}, whose "
                        "n-gram language model decoder would not be loaded. Set it to "
                        "Wav2Vec2Processor to test greedy decoding, or wrap the complete model "
                        "with py:MODULE:NAME."
                    )

    def _get_config_source(self) -> Weights:
        return self._own if _CONFIG in self._own.names else self._base

    def _fetch_config(self) -> Path:
        if _CONFIG not in (source := self._get_config_source()).names:
            raise BackendError(f"{source.title} has no {_CONFIG}. Save it beside the weights.")
        return source.fetch() / _CONFIG

    def _add_source(
        self,
        role: str,
        spec: Spec,
        revision: str | None,
        required_files: Sequence[str],
        select_files: FileSelector | None = None,
    ) -> Weights:
        if self._upload_directory and (self._upload_directory / role).is_dir():
            spec, revision = replace(spec, target=str(self._upload_directory / role)), None
        self._sources[role] = source = locate_weights(
            spec,
            revision,
            required_files,
            select_files or _select_model_files,
            [*self._unsupported, _STRAY_ADAPTER] if role == "model" else self._unsupported,
            subdirectories=True,
        )
        return source

    def _add_base(self, spec: Spec) -> Weights:
        name = self.adapter_config.get("base_model_name_or_path")
        with wrap_backend_errors(f"{ADAPTER_CONFIG} has base_model_name_or_path = {name!r}:"):
            if not name or not isinstance(name, str):
                raise BackendError(
                    "the adapter has no base model. Set it to a hub id or directory."
                )
            base = replace(spec, target=name)
            if not (base.path / _CONFIG).is_file() and (spec.path / name / _CONFIG).is_file():
                base = replace(base, base_directory=spec.path)
            # peft, too, ignores the revision of a directory.
            revision = None if base.path.is_dir() else self.adapter_config.get("revision")
            source = self._add_source("base", base, revision, (_CONFIG, ADAPTER_CONFIG))
            if ADAPTER_CONFIG in source.names:
                raise BackendError("that model has an adapter too. Merge it into its weights.")
        return source

    def _link_files(self, files: Mapping[str, Path]) -> Path:
        """Return a temporary directory of `files`, since transformers loads from one directory."""
        directory = Path(tempfile.mkdtemp(prefix="asrdiff-"))
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        for name, path in files.items():
            if path.is_file():
                (directory / name).parent.mkdir(exist_ok=True)
                try:
                    (directory / name).symlink_to(path.absolute())
                except OSError:  # Windows needs a privilege for symbolic links.
                    shutil.copyfile(path, directory / name)
        return directory


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8")))
    except (TypeError, ValueError) as error:
        raise BackendError(f"{path} is not a JSON object in UTF-8 ({error}). Correct it.") from None


def _read_adapter_config(source: Weights) -> dict[str, Any]:
    """Return {} if `source` has no adapter, and reject one that can't be applied."""
    if ADAPTER_CONFIG not in source.names:
        return {}
    config = read_json(path := source.fetch_file(ADAPTER_CONFIG))
    if config.get("peft_type") not in _PEFT_TYPES or config.get("alora_invocation_tokens"):
        raise BackendError(
            f"{path} has peft_type = {config.get('peft_type')!r}, but only "
            f"{', '.join(_PEFT_TYPES)} without alora_invocation_tokens can be applied. Save the "
            "result of merge_and_unload(), or wrap the model with py:MODULE:NAME."
        )
    if not _select_format(source.names, _ADAPTER_FORMATS):
        raise BackendError(f"{path} has no adapter_model.safetensors beside it. Save it again.")
    return config


def _match_files(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(map(PurePosixPath(name).full_match, patterns))]


def _fetch_files(source: Weights, patterns: Sequence[str]) -> dict[str, Path]:
    directory = source.fetch()
    return {name: directory / name for name in _match_files(source.names, patterns)}


def _select_format(names: Sequence[str], formats: Iterable[Sequence[str]]) -> list[str]:
    return next(filter(None, (_match_files(names, patterns) for patterns in formats)), [])


def _select_processor_files(names: Sequence[str]) -> list[str]:
    return _match_files(names, _PROCESSOR_PATTERNS)


def _select_model_files(names: Sequence[str]) -> list[str]:
    """Select the configs, the processor, and one format of the weights and of the adapter."""
    weights = _select_format(names, _WEIGHT_FORMATS) + _select_format(names, _ADAPTER_FORMATS)
    return _select_processor_files(names) + weights
