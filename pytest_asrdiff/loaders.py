"""Public loaders of models and data, for use without fixtures. Under pytest, its flags apply."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.recordings import Recordings
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.runtime.session import open_recordings
from pytest_asrdiff.runtime.tts import TTS


def load_asr(spec: object, *, label: str | None = None) -> ASR:
    """Return an ASR. Its model is loaded on the first cache miss.

    Args:
        spec: A value of --asr, such as `"whisper"` or `"hf:./model"`; a function from 16 kHz mono
            float32 samples to a `str` or `Transcript`; or an object whose `transcribe` method is
            such a function.
        label: Its name in messages, reports and baselines. Default: the spec or function name.
    """
    return get_session().load_asr(spec, label)


def load_tts(spec: object = "piper", *, label: str | None = None) -> TTS:
    """Return a voice. Its model is loaded on the first cache miss.

    Args:
        spec: A value of --tts, such as `"espeak"`; a function from text to audio; or an object
            whose `speak` method is such a function.
        label: Its name in messages, reports and baselines. Default: the spec or function name.
    """
    return get_session().load_tts(spec, label)


def load_recordings(
    source: object,
    *,
    columns: Mapping[str, str] | None = None,
    blank: Literal["no-speech", "unlabelled"] | None = None,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    streaming: bool = False,
    limit: int | None = None,
    seed: int = 0,
    audio: bool | None = None,
) -> Recordings:
    """Return the utterances of a manifest, a directory or a Hugging Face data set.

    Args:
        source: A value of --asr-data, or a `datasets.Dataset` or `IterableDataset`.
        columns: The column for each role that is not detected, such as `{"text": "sentence"}`.
        blank: Whether a blank reference means no speech, or an unlabelled row to exclude.
        config: The config of a Hugging Face data set.
        split: Its split.
        revision: Its revision on the hub.
        streaming: Whether to stream it instead of downloading it.
        limit: The size of a random sample. Default: all utterances.
        seed: The seed of that sample.
        audio: True requires valid audio for every utterance, and False checks none. By default,
            any audio that the data names is validated immediately.
    """
    options = DataOptions(
        base_directory=Path.cwd(),
        columns=columns or {},
        blank=blank,
        config=config,
        split=split,
        revision=revision,
        streaming=streaming,
        limit=limit,
        seed=seed,
    )
    return open_recordings(get_session(), source, options, audio=audio)
