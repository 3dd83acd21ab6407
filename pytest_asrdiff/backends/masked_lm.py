"""DistilBERT, which proposes insertions and scores ambiguous rewrites."""

import gc
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_asrdiff.backends.hardware import get_thread_cores, get_xdist_worker_count
from pytest_asrdiff.backends.weights import Weights, locate_pinned_weights
from pytest_asrdiff.errors import BackendError, format_exception
from pytest_asrdiff.text_transforms.base import Gap

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import torch


_REPOSITORY = "distilbert/distilbert-base-uncased"
_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_CONTEXT_TOKENS = 8
_TOP_K = 15


class MaskedLM:
    def __init__(self, show_loading: Callable[[str], AbstractContextManager[None]]) -> None:
        self._show_loading = show_loading

    @cached_property
    def weights(self) -> Weights:
        return locate_pinned_weights(_REPOSITORY, _FILES)

    def score_gaps(self, gaps: Sequence[Gap]) -> list[Callable[[str], float | None]]:
        def build_scorer(row: torch.Tensor) -> Callable[[str], float | None]:
            return lambda word: float(row[ids[word]]) if word in ids else None

        if not gaps:
            return []
        ids = self._vocabulary
        return [build_scorer(row) for row in self._compute_logits(gaps).log_softmax(-1)]

    def propose_insertions(self, gap: Gap, seed: int) -> list[str]:
        import torch

        bert, tokenizer = self._nlpaug, self._tokenizer_and_model[0]
        masked = tokenizer.decode(self._encode_gap(gap)[1:-1])
        # nlpaug draws from torch's global generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed % 2**63)
            return list(bert.predict([masked])[0])

    def unload(self) -> None:
        if vars(self).pop("_tokenizer_and_model", None):
            vars(self).pop("_nlpaug", None)
            gc.collect()  # The model has reference cycles.

    def _encode_gap(self, gap: Gap) -> list[int]:
        tokenizer = self._tokenizer_and_model[0]
        # Lowercasing stops a literal "[MASK]" in the text from becoming a special token.
        sides = [side.lower() for side in gap]
        left, right = tokenizer(sides, add_special_tokens=False, verbose=False).input_ids
        middle = [*left[-_CONTEXT_TOKENS:], tokenizer.mask_token_id, *right[:_CONTEXT_TOKENS]]
        return [tokenizer.cls_token_id, *middle, tokenizer.sep_token_id]

    def _compute_logits(self, gaps: Sequence[Gap]) -> torch.Tensor:
        import torch

        tokenizer, model = self._tokenizer_and_model
        rows = [torch.tensor(self._encode_gap(gap)) for gap in gaps]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, tokenizer.pad_token_id)
        with torch.inference_mode():
            hidden = model.distilbert(ids, attention_mask=ids != tokenizer.pad_token_id)[0]
            # Projecting only the gaps onto the vocabulary saves a third of the work.
            hidden = model.activation(model.vocab_transform(hidden[ids == tokenizer.mask_token_id]))
            logits: torch.Tensor = model.vocab_projector(model.vocab_layer_norm(hidden))
        return logits

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer_and_model[0].get_vocab())

    @cached_property
    def _tokenizer_and_model(self) -> tuple[Any, Any]:
        verb = "Downloading" if self.weights.download_bytes else "Loading"
        with self._show_loading(f"{verb} {_REPOSITORY}"):
            try:
                return _load_model(self.weights.fetch())
            except Exception as error:
                raise BackendError(
                    f"{_REPOSITORY} could not be loaded: {format_exception(error)}"
                ) from error

    @cached_property
    def _nlpaug(self) -> Any:
        return _build_nlpaug_model(*self._tokenizer_and_model)


def _load_model(directory: Path) -> tuple[Any, Any]:
    import torch
    from transformers import AutoTokenizer, DistilBertForMaskedLM

    from pytest_asrdiff.backends.hf.execution import silence_transformers

    if get_xdist_worker_count() > 1:
        torch.set_num_threads(get_thread_cores())
    with silence_transformers(), torch.random.fork_rng(devices=[]):
        tokenizer = AutoTokenizer.from_pretrained(directory)
        return tokenizer, DistilBertForMaskedLM.from_pretrained(directory)


def _build_nlpaug_model(tokenizer: Any, model: Any) -> Any:
    """Build the model behind nlpaug's contextual augmenter, on weights that are already loaded."""
    from pytest_asrdiff.backends.hf.execution import silence_transformers

    with silence_transformers():
        from nlpaug.model.lang_models import Bert, LanguageModels

    class Adapter(Bert):  # type: ignore[misc]
        def __init__(self) -> None:
            # Bert's own constructor calls a tokenizer method that transformers 5 dropped.
            LanguageModels.__init__(self, "cpu", model_type="bert", top_k=_TOP_K, top_p=None)
            self.tokenizer, self.model = tokenizer, model
            self.mask_id, self.pad_id = tokenizer.mask_token_id, tokenizer.pad_token_id

        def id2token(self, token_id: int) -> str:
            return str(tokenizer.convert_ids_to_tokens(token_id))

    return Adapter()
