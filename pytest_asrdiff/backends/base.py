"""The backend protocols, and the options, checks and audio chunking that backends share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Annotated, Protocol

import msgspec
import numpy as np

from pytest_asrdiff.backends.source_code import LoadedSources
from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, SettingError, suggest_name
from pytest_asrdiff.types import SAMPLE_RATE, Samples, Transcript

type Seconds = Annotated[float, msgspec.Meta(gt=0, le=86_400)]
type NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
type PositiveInt = Annotated[int, msgspec.Meta(ge=1)]

NAN_OUTPUT_MESSAGE = 'the model output NaN. Check its weights, or set dtype = "float32".'
_SAMPLES_PER_FRAME = SAMPLE_RATE // 100
_FRAMES_PER_PAUSE = 30


@dataclass(frozen=True)
class Description:
    """What a backend knows about itself before it is loaded.

    Attributes:
        title: One line for the plan.
        identity: Everything that can change the output, as the cache key. With None, outputs are
            cached for one run only.
        download_bytes: The size of the files that `load` will download.
        external: Whether it runs third-party code, which may not be deterministic.
        files: A local model's files, by their relative paths in a remote worker's copy.
    """

    title: str
    identity: Mapping[str, str] | None
    download_bytes: int = 0
    external: bool = False
    files: Mapping[str, Path] = field(default_factory=dict)


class Backend(Protocol):
    """The life cycle of every backend: `describe`, then `load` on the first cache miss."""

    concurrency: int | None = 1
    """The maximum number of concurrent calls. None derives it from the cores and free memory."""
    portable: bool = False
    """Whether --asr-workers runs it. If so, it must be picklable until `describe` is called."""

    def describe(self) -> Description:
        """Validate the configuration and identify the model, without loading it."""

    def load(self) -> None:
        """Download and load the model."""
        return

    def set_model_directory(self, directory: Path) -> None:
        """On a worker, before `describe`: read `Description.files` from `directory`."""
        return

    def compute_code_digest(self) -> str:
        """Hash the user's code that the backend runs, which must be equal on every worker."""
        return ""


class ASRBackend(Backend, Protocol):
    """A speech recogniser."""

    loaded_sources: LoadedSources | None = None
    """After `load`, the user's code that its cached transcripts depend on."""

    def transcribe(self, samples: Samples, language: str) -> str | Transcript:
        """Transcribe one utterance. Speed checks time this call.

        Args:
            samples: 16 kHz mono float32 audio.
            language: The utterance's ISO 639 code. A backend's `language` option overrides it.
        """

    def get_batch_size(self, language: str) -> int:
        """After `load`, return the most utterances that `transcribe_batch` should be given."""
        return 1

    def transcribe_batch(
        self, batch: Sequence[Samples], language: str, drafts: Sequence[str]
    ) -> Sequence[str | Transcript]:
        """Transcribe several utterances, each to the transcript that it would have alone.

        Args:
            batch: Each utterance's samples.
            language: As for `transcribe`.
            drafts: A likely transcript of each, or "". It may save time, but never change a result.
        """
        return [self.transcribe(samples, language) for samples in batch]

    def explain_empty_output(self) -> str | None:
        """Return an error message if a batch of only empty transcripts means that it is broken."""
        return None


class TTSBackend(Backend, Protocol):
    """A speech synthesiser."""

    expands_numbers: bool = True
    """False if English text such as "$1.50" must be expanded to words first."""

    def speak(self, text: str) -> Samples:
        """Synthesize `text` as 16 kHz mono float32 audio."""


class Options(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    """Each backend declares the keys of its config table as a subclass."""


class ExternalOptions(Options, frozen=True):
    """The options of a program, a server or user code, whose model we can't fingerprint."""

    version: str | int | None = None

    def build_description(self, title: str, **identity: object) -> Description:
        """Describe the backend. `identity` applies only if the user has set `version`."""
        if self.version is None:
            return Description(title, None, external=True)
        fields = {name: str(value) for name, value in {**identity, "version": self.version}.items()}
        return Description(f"{title}, version {self.version}", fields, external=True)


def read_options[OptionsT: Options](spec: Spec, options_type: type[OptionsT]) -> OptionsT:
    """Validate a backend's config table.

    Args:
        spec: The backend's spec, which holds the table's values.
        options_type: The subclass of `Options` that declares the keys and their types.
    """
    table = f"[tool.asrdiff.{spec.role}.{spec.label}]"
    values = {key.replace("_", "-"): value for key, value in spec.options.items()}
    known_keys = options_type.__struct_encode_fields__
    for key in values:
        if key not in known_keys:
            raise SettingError(
                f"{table}: {spec.kind} has no option {key!r}.{suggest_name(key, known_keys)} "
                f"Known: {', '.join(known_keys) or 'none'}."
            )
    try:
        return msgspec.convert(values, options_type)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`$.", "`")
        raise SettingError(f"{table}: {reason}. Correct that value.") from None


def get_library_versions(*distributions: str, extra: str | None = None) -> dict[str, str]:
    """Read versions without importing the libraries. `extra` is the extra that installs them."""
    try:
        return {name: metadata.version(name) for name in distributions}
    except metadata.PackageNotFoundError as error:
        package = f"'pytest-asrdiff[{extra}]'" if extra else error.name
        raise BackendError(f"{error.name} is not installed. Run: pip install {package}") from None


def require_whisper_language(language: str, supported: Sequence[str]) -> None:
    if language in supported:
        return
    if list(supported) == ["en"]:
        raise BackendError(
            f"this Whisper is English-only, and the utterance's language is {language!r}. "
            "Choose a multilingual model."
        )
    raise BackendError(f"it has no language {language!r}. Known: {', '.join(supported)}.")


def normalize_language_tag(code: str) -> str:
    """Return `en-us` for `en_US`."""
    return code.replace("_", "-").lower()


def format_language_warning(voice_languages: Iterable[str], language: str) -> str:
    """Return a note for the plan. A mismatch is no error, since it may simulate an accent."""
    if get_primary_language(language) in map(get_primary_language, voice_languages):
        return ""
    return f" (not a voice of --asr-language={language}, so expect errors)"


def split_at_pauses(samples: Samples, max_seconds: int) -> Iterator[Samples]:
    """Split at energy minima, into chunks of between a third of `max_seconds` and all of it."""
    max_length = max_seconds * SAMPLE_RATE
    min_length = max_length // 3
    while len(samples) > max_length:
        region = samples[min_length : min(max_length, len(samples) - min_length)]
        frames = region[: len(region) - len(region) % _SAMPLES_PER_FRAME]
        energies = np.square(frames.reshape(-1, _SAMPLES_PER_FRAME)).sum(axis=1)
        pause_start = int(np.convolve(energies, np.ones(_FRAMES_PER_PAUSE), "valid").argmin())
        boundary = min_length + (pause_start + _FRAMES_PER_PAUSE // 2) * _SAMPLES_PER_FRAME
        yield samples[:boundary]
        samples = samples[boundary:]
    yield samples


def split_with_context(
    samples: Samples, max_seconds: int, context_seconds: int
) -> Iterator[tuple[Samples, float, float]]:
    """Yield overlapping windows, each with the bounds of its core as fractions of its length.

    A core is a window without its context. The cores tile `samples`.
    """
    context_length = context_seconds * SAMPLE_RATE
    start = 0
    for core in split_at_pauses(samples, max_seconds - 2 * context_seconds):
        offset, stop = max(0, start - context_length), start + len(core)
        window = samples[offset : stop + context_length]
        yield window, (start - offset) / len(window), (stop - offset) / len(window)
        start = stop
