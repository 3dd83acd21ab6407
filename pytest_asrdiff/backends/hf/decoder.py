"""What the decoders of all model families share: batching and feature extraction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import batched
from typing import Any

import numpy as np
import torch

from pytest_asrdiff.backends.base import NAN_OUTPUT_MESSAGE
from pytest_asrdiff.backends.hf import TransformersOptions
from pytest_asrdiff.backends.hf.execution import SeededRandomness, SharedModel
from pytest_asrdiff.backends.hf.kernels import is_using_default_kernels
from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.types import SAMPLE_RATE, Samples, resample

WINDOW_SECONDS = 30


class Decoder(ABC):
    # Convolutions and spectrograms crash on fewer samples, so shorter audio is zero-padded.
    min_length = 400

    def __init__(
        self, model: SharedModel, extractor: Any, tokenizer: Any, options: TransformersOptions
    ) -> None:
        self._shared_model, self._model = model, model.original
        self._extractor, self._tokenizer, self._options = extractor, tokenizer, options
        self._has_fixed_shapes = model.has_fixed_shapes

    def get_batch_size(self, language: str) -> int:
        """Return the most utterances for one call. Above 1, `_decode_batch` is used."""
        return 1

    def transcribe_all(
        self, audios: Sequence[Samples], language: str, drafts: Sequence[str]
    ) -> list[str]:
        audios = [
            np.pad(audio, (0, self.min_length - len(audio)))
            if len(audio) < self.min_length
            else audio
            for audio in audios
        ]
        batch_size = 1 if is_using_default_kernels() else self.get_batch_size(language)
        # The route depends on the utterance alone, so that its transcript does too.
        batchable = [i for i, a in enumerate(audios) if batch_size > 1 and self._is_batchable(a)]
        texts: dict[int, str] = {}
        with self._shared_model.acquire_replica() as model:
            for indices in batched(batchable, batch_size, strict=False):
                batch = [audios[index] for index in indices]
                try:
                    results = self._decode_batch(
                        model, batch, language, [drafts[i] for i in indices]
                    )
                except torch.OutOfMemoryError as error:
                    raise BackendError(
                        f"{model.device} ran out of memory at a batch size of {batch_size}. "
                        "Set the ASR's `batch-size` option to a lower value."
                    ) from error
                texts.update(zip(indices, results, strict=True))
            for index in range(len(audios)):
                if index not in texts:
                    texts[index] = self._decode_utterance(model, audios[index], language)
        return [texts[index].strip() for index in range(len(audios))]

    @abstractmethod
    def _decode_utterance(self, model: Any, samples: Samples, language: str) -> str: ...

    def _is_batchable(self, samples: Samples) -> bool:
        return len(samples) <= WINDOW_SECONDS * SAMPLE_RATE

    def _decode_batch(
        self, model: Any, batch: list[Samples], language: str, drafts: list[str]
    ) -> list[str]:
        """Decode up to `get_batch_size` utterances, none of which may affect another's text."""
        raise NotImplementedError

    def _extract_features(self, batch: list[Samples], **arguments: object) -> Any:
        rate = self._extractor.sampling_rate
        batch = [resample(samples, SAMPLE_RATE, rate) for samples in batch]
        audio = batch if len(batch) > 1 else batch[0]
        with self._seed_dither():
            inputs = self._extractor(audio, sampling_rate=rate, return_tensors="pt", **arguments)
        return inputs.to(device=self._model.device, dtype=self._model.dtype)

    def _seed_dither(self) -> AbstractContextManager[object]:
        return SeededRandomness() if getattr(self._extractor, "dither", 0) else nullcontext()


def reject_nan(logits: torch.Tensor) -> torch.Tensor:
    """The argmax of NaN is an arbitrary token, which would be scored as a real hypothesis."""
    if logits.isnan().any():
        raise BackendError(NAN_OUTPUT_MESSAGE)
    return logits
