"""Decoding of MMS: a CTC model with an adapter and a vocabulary for each language."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file

from pytest_asrdiff.backends.hf import ModelPaths
from pytest_asrdiff.backends.hf.ctc import CTCDecoder
from pytest_asrdiff.backends.hf.execution import SharedModel
from pytest_asrdiff.backends.hf.language_codes import match_language
from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.types import Samples


class MMSDecoder(CTCDecoder):
    """Keeps a model for each language, since `load_adapter` overwrites shared weights."""

    def __init__(self, paths: ModelPaths, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._paths = paths
        self._decoders: dict[str, CTCDecoder] = {}
        self._decoders_lock = threading.Lock()

    def transcribe_all(
        self, audios: Sequence[Samples], language: str, drafts: Sequence[str]
    ) -> list[str]:
        language = self._options.language or language
        with self._decoders_lock:
            if language not in self._decoders:
                code = match_language(language, self._tokenizer.vocab)
                self._decoders[language] = self._load_decoder(code)
        return self._decoders[language].transcribe_all(audios, language, drafts)

    def _load_decoder(self, code: str) -> CTCDecoder:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.set_target_lang(code)
        name = f"adapter.{code}.safetensors"
        try:
            model = _copy_with_adapter(self._model, load_file(self._paths.fetch_file(name)), name)
        except FileNotFoundError:
            has_pickle = f"adapter.{code}.bin" in self._paths.language_adapters
            if has_pickle or code != self._tokenizer.target_lang:
                raise BackendError(
                    f"it has a vocabulary for {code!r}, but no {name}. Add that file."
                ) from None
            return CTCDecoder(self._shared_model, self._extractor, tokenizer, self._options)
        if self._paths.adapter:
            raise BackendError(
                f"{name} would overwrite weights that the PEFT adapter may have changed. Merge the "
                "PEFT adapter into the model, and save the result without that file."
            )
        shared_model = SharedModel(model, str(self._model.device))
        return CTCDecoder(shared_model, self._extractor, tokenizer, self._options)


def _copy_with_adapter(original: Any, weights: dict[str, torch.Tensor], file_name: str) -> Any:
    """Return a model that shares all other weights with `original`."""
    parameters = dict(original.named_parameters())
    expected = {key for key in parameters if ".adapter_layer." in key or key.startswith("lm_head.")}
    if mismatched := sorted(expected ^ set(weights)):
        raise BackendError(
            f"{file_name} and the model differ in {len(mismatched)} weights, such as "
            f"{mismatched[0]}. Give the adapter that was trained with this model."
        )
    model = copy.deepcopy(original, memo={id(value): value for value in parameters.values()})
    # New layers, since the head's size differs, and a copied layer shares its packed weight.
    for key, weight in weights.items():
        if weight.ndim == 2:
            layer = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            model.set_submodule(key.removesuffix(".weight"), layer)
    weights = {key: weight.to(parameters[key], copy=True) for key, weight in weights.items()}
    model.load_state_dict(weights, strict=False, assign=True)
    return model
