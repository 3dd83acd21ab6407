"""Whisper's greedy search over a batch, with the prompt and logits processors of `generate`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.modeling_whisper import WhisperAttention

type Predictor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From the unfinished sequences and their row indices to the logits of their next tokens."""

# Each has no state, and looks at one row at a time.
_ROW_WISE_TYPES = (
    transformers.SuppressTokensLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.MaxLengthCriteria,
    transformers.EosTokenCriteria,
)


class SearchResult(NamedTuple):
    tokens: list[int]
    min_gap: float
    """The smallest difference between a step's two best scores. NaN if any score was."""


@dataclass(frozen=True)
class GreedySearch:
    prompt: torch.Tensor
    processors: Any
    criteria: Any

    def run(self, predict: Predictor, row_count: int) -> list[SearchResult]:
        sequences = self.prompt.repeat(row_count, 1)
        rows = torch.arange(row_count, device=sequences.device)
        gaps = torch.full((row_count,), torch.inf, device=sequences.device)
        tokens: dict[int, list[int]] = {}
        while len(rows):
            scores = self.processors(sequences, predict(sequences, rows).float())
            best_scores, best_tokens = scores.max(-1, keepdim=True)
            second_scores = scores.scatter(-1, best_tokens, -torch.inf).amax(-1)
            gaps[rows] = gaps[rows].minimum(best_scores[:, 0] - second_scores)
            sequences = torch.cat([sequences, best_tokens], -1)
            if (is_finished := self.criteria(sequences, None)).any():
                new_tokens = sequences[is_finished, self.prompt.shape[1] :].tolist()
                tokens.update(zip(rows[is_finished].tolist(), new_tokens, strict=True))
                rows, sequences = rows[~is_finished], sequences[~is_finished]
        return [SearchResult(tokens[row], gap) for row, gap in enumerate(gaps.tolist())]

    def verify_draft(
        self, model: Any, encoding: torch.Tensor, draft: list[int]
    ) -> SearchResult | None:
        """Search with the logits of one decoder pass over `draft`, or return None if it differs."""
        tokens = torch.cat([self.prompt, torch.tensor([draft], dtype=torch.long)], -1)
        tokens = tokens[:, : model.config.max_target_positions]
        first_index = self.prompt.shape[1] - 1
        logits = _compute_logits(model, tokens, encoding[None], _AbsorptionCache(), first_index)

        def look_up_logits(sequences: torch.Tensor, rows: torch.Tensor) -> Any:
            if not torch.equal(sequences, tokens[:, : sequences.shape[1]]):
                raise _StopGeneration
            return logits[:, sequences.shape[1] - self.prompt.shape[1]]

        with suppress(_StopGeneration):
            return self.run(look_up_logits, 1)[0]
        return None


class _StopGeneration(Exception):  # noqa: N818
    """Ends a search from inside one of its callbacks."""


def prepare_search(model: Any, generate: Callable[..., object]) -> GreedySearch | None:
    """Return the search that `generate` would run on one window, or None if it is not greedy."""
    searches = []

    def capture_search(
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_arguments: Any,
    ) -> None:
        # The plain function among them is the NaN check, which the gaps make redundant.
        processors = [p for p in logits_processor if isinstance(p, transformers.LogitsProcessor)]
        if (
            generation_config.get_generation_mode() == "greedy_search"
            and generation_config.compression_ratio_threshold is None
            and generation_config.logprob_threshold is None
            and len(input_ids) == 1
            and model_arguments.get("decoder_attention_mask") is None
            and all(type(item) in _ROW_WISE_TYPES for item in (*processors, *stopping_criteria))
        ):
            processor_list = transformers.LogitsProcessorList(processors)
            searches.append(GreedySearch(input_ids, processor_list, stopping_criteria))
        raise _StopGeneration

    def stop_language_detection(*_: object) -> None:
        raise _StopGeneration

    shape = 1, model.config.max_source_positions, model.config.d_model
    encoding: Any = torch.zeros(shape, dtype=model.dtype, device=model.device)
    with (
        suppress(_StopGeneration),
        model.get_decoder().register_forward_pre_hook(stop_language_detection),
    ):
        generate(encoder_outputs=BaseModelOutput(encoding), custom_generate=capture_search)
    return searches[0] if searches else None


def _compute_logits(
    model: Any, tokens: torch.Tensor, encodings: torch.Tensor, cache: Any, first_index: int = -1
) -> Any:
    decoder = model.get_decoder()
    output = decoder(tokens, encoder_hidden_states=encodings, cache=cache, use_cache=True)
    return model.proj_out(output.last_hidden_state[:, first_index:])


class DynamicPredictor:
    """Runs the decoder on the unfinished rows only. The model needs `install_absorption`."""

    def __init__(self, model: Any, encodings: torch.Tensor) -> None:
        self._model, self._encodings = model, encodings
        self._rows = torch.arange(len(encodings))
        self._cache = _AbsorptionCache()

    def __call__(self, sequences: torch.Tensor, rows: torch.Tensor) -> Any:
        if len(rows) < len(self._rows):
            indices = torch.searchsorted(self._rows, rows)
            self._cache.batch_select_indices(indices)
            self._rows, self._encodings = rows, self._encodings[indices]
        tokens = sequences[:, self._cache.get_seq_length() :]
        return _compute_logits(self._model, tokens, self._encodings, self._cache)[:, 0]


class _AbsorptionCache(EncoderDecoderCache):
    """Selects absorption in `_CrossAttention`."""

    def __init__(self) -> None:
        super().__init__(DynamicCache(), DynamicCache())


class _CrossAttention(WhisperAttention):
    """Absorbs the key and value projections into the query and the output.

    Projecting a few tokens costs less than projecting 1,500 frames, and each step then reads one
    encoding instead of the keys and values of every layer.
    """

    def forward(self, hidden_states: torch.Tensor, **arguments: Any) -> Any:
        if not isinstance(arguments["cache"], _AbsorptionCache):
            return super().forward(hidden_states, **arguments)
        encodings, heads = arguments["key_value_states"], (self.num_heads, self.head_dim)
        key_weight, value_weight = (p.weight.view(*heads, -1) for p in (self.k_proj, self.v_proj))
        queries = (self.q_proj(hidden_states) * self.scaling).unflatten(-1, heads)
        queries = torch.einsum("bthd,hdc->bthc", queries, key_weight)
        # Every head attends to the same frames, so the heads become extra queries of one head.
        contexts = torch.nn.functional.scaled_dot_product_attention(
            queries.flatten(1, 2)[:, None], encodings[:, None], encodings[:, None], scale=1.0
        ).reshape(queries.shape)
        values = torch.einsum("bthc,hdc->bthd", contexts, value_weight).flatten(2)
        return self.out_proj(values + self.v_proj.bias), None


def install_absorption(model: Any) -> None:
    for layer in model.get_decoder().layers:
        attention = layer.encoder_attn
        # An unmerged adapter wraps the projection, so its weight is not the whole of it.
        if all(isinstance(p, torch.nn.Linear) for p in (attention.k_proj, attention.v_proj)):
            attention.__class__ = _CrossAttention


class FixedShapePredictor:
    """Runs the decoder on a fixed number of rows, so that no row's rounding depends on another."""

    def __init__(self, model: Any, encodings: torch.Tensor, row_count: int) -> None:
        self._model = model
        self._encodings = encodings.new_zeros(row_count, *encodings.shape[1:])
        self._encodings[: len(encodings)] = encodings
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

    def __call__(self, sequences: torch.Tensor, rows: torch.Tensor) -> Any:
        new_tokens = sequences[:, self._cache.get_seq_length() :]
        tokens = new_tokens.new_zeros(len(self._encodings), new_tokens.shape[1])
        tokens[rows] = new_tokens
        return _compute_logits(self._model, tokens, self._encodings, self._cache)[rows, 0]
