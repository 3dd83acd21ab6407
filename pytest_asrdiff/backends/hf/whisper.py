"""Decoding of Whisper, with its language, task and prompt."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Any

import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from pytest_asrdiff.backends.base import require_whisper_language
from pytest_asrdiff.backends.hf.decoder import Decoder
from pytest_asrdiff.backends.hf.generation import generate_sequences
from pytest_asrdiff.backends.hf.greedy import (
    DynamicPredictor,
    FixedShapePredictor,
    GreedySearch,
    SearchResult,
    install_absorption,
    prepare_search,
)
from pytest_asrdiff.backends.hf.kernels import use_reference_kernels
from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.datasets.languages import get_whisper_code
from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.types import SAMPLE_RATE, Samples

_MIN_MULTILINGUAL_VOCAB_SIZE = 51865
# Our kernels changed a token's top-2 logit gap by up to 0.00006, in whisper-tiny and whisper-base.
_NEAR_TIE_MARGIN = 2e-3
_CPU_BATCH_SIZE = 12
# Drafts are tried until the rejected ones outnumber the accepted ones by this many.
_INITIAL_DRAFT_CREDIT = 6
_MAX_GPU_BATCH_SIZE = 64
_GPU_CACHE_BYTES = 2 << 30
_GPU_ENCODER_BATCH_SIZE = 4


class WhisperDecoder(Decoder):
    min_length = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        options = self._options
        self._prompt = WhisperPrompt(self._model, self._tokenizer, options.language, options.task)
        self._searches: dict[str, GreedySearch | None] = {}
        self._draft_credit = _INITIAL_DRAFT_CREDIT
        install_absorption(self._model)

    def get_batch_size(self, language: str) -> int:
        # In half precision, rounding is too coarse for the near-tie check that a CPU relies on.
        is_supported = self._has_fixed_shapes or self._model.dtype == torch.float32
        is_disabled = self._options.batch_size == 1 or self._extractor.dither
        if is_disabled or not is_supported or not self._get_search(language):
            return 1
        if not self._has_fixed_shapes:
            return self._options.batch_size or _CPU_BATCH_SIZE
        config = self._model.config
        position_count = config.max_source_positions + config.max_target_positions
        element_count = 2 * config.decoder_layers * position_count * config.d_model
        row_count: int = _GPU_CACHE_BYTES // (element_count * self._model.dtype.itemsize)
        return self._options.batch_size or max(2, min(row_count, _MAX_GPU_BATCH_SIZE))

    def _is_batchable(self, samples: Samples) -> bool:
        return bool(len(samples) <= self._extractor.chunk_length * SAMPLE_RATE)

    def _decode_utterance(self, model: Any, samples: Samples, language: str) -> str:
        arguments: dict[str, object] = {}
        padding: dict[str, object] = {}
        if not self._is_batchable(samples):
            arguments = {"return_timestamps": True}
            padding = {"truncation": False, "padding": "longest"}
        inputs = self._extract_features([samples], return_attention_mask=True, **padding)
        (tokens,) = self._generate_tokens(model, language, **inputs, **arguments)
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _decode_batch(
        self, model: Any, batch: list[Samples], language: str, drafts: list[str]
    ) -> list[str]:
        search, encodings = self._searches[language], self._encode_batch(model, batch)
        assert search is not None
        if self._has_fixed_shapes:
            predictor = FixedShapePredictor(model, encodings, self.get_batch_size(language))
            results, margin = search.run(predictor, len(batch)), 0.0
        else:
            results = self._search_with_drafts(model, search, encodings, drafts)
            margin = _NEAR_TIE_MARGIN
        texts = []
        for samples, (tokens, gap) in zip(batch, results, strict=True):
            # After a timestamp token, `generate` may decode the rest of the window again.
            if gap >= margin and max(tokens) <= self._tokenizer.eos_token_id:
                texts.append(self._tokenizer.decode(tokens, skip_special_tokens=True))
            else:
                with use_reference_kernels():
                    texts.append(self._decode_utterance(model, samples, language))
        return texts

    def _search_with_drafts(
        self, model: Any, search: GreedySearch, encodings: torch.Tensor, drafts: list[str]
    ) -> list[SearchResult]:
        results = {}
        for row, draft in enumerate(drafts):
            if draft and self._draft_credit > 0:
                # Whisper starts its text with a space, which a transcript has lost.
                tokens = self._tokenizer.encode(f" {draft}", add_special_tokens=False)
                if result := search.verify_draft(model, encodings[row], tokens):
                    results[row] = result
                self._draft_credit += 1 if result else -1
        if rows := [row for row in range(len(drafts)) if row not in results]:
            predictor = DynamicPredictor(model, encodings[rows])
            results.update(zip(rows, search.run(predictor, len(rows)), strict=True))
        return [results[row] for row in range(len(drafts))]

    def _encode_batch(self, model: Any, batch: Sequence[Samples]) -> torch.Tensor:
        row_count = _GPU_ENCODER_BATCH_SIZE if self._has_fixed_shapes else 1
        encodings = []
        for group in batched(batch, row_count, strict=False):
            padded = [*group, *group[:1] * (row_count - len(group))]
            inputs = self._extract_features(padded, device=str(model.device))
            output = model.get_encoder()(inputs["input_features"])
            encodings.append(output.last_hidden_state[: len(group)])
        return torch.cat(encodings)

    def _get_search(self, language: str) -> GreedySearch | None:
        if language not in self._searches:
            with self._shared_model.acquire_replica() as model:
                generate = partial(self._generate_tokens, model, language)
                self._searches[language] = prepare_search(model, generate)
        return self._searches[language]

    def _generate_tokens(self, model: Any, language: str, **arguments: Any) -> Any:
        arguments |= self._prompt.build_generate_arguments(language)
        if prompt := self._options.prompt:
            prompt_ids = self._tokenizer.get_prompt_ids(prompt, return_tensors="pt")
            arguments["prompt_ids"] = prompt_ids.to(model.device)
        return generate_sequences(model, {}, self._options, **arguments)


class WhisperPrompt:
    """Whisper's language and task: the user's options, else the checkpoint's, else the data's."""

    def __init__(self, model: Any, tokenizer: Any, language: str | None, task: str | None) -> None:
        config = self._generation_config = model.generation_config
        self._language_option = language and get_primary_language(language)
        self._task_option = task
        self._language_ids = {
            token.strip("<|>"): token_id
            for token, token_id in (getattr(config, "lang_to_id", None) or {}).items()
        }
        self._is_multilingual = getattr(
            config, "is_multilingual", model.config.vocab_size >= _MIN_MULTILINGUAL_VOCAB_SIZE
        )
        self._forced_ids = _get_forced_ids(model)
        forced_tokens = [
            str(tokenizer.convert_ids_to_tokens(token_id)).strip("<|>")
            for _, token_id in self._forced_ids
            if token_id is not None
        ]
        self._checkpoint_language = getattr(config, "language", None) or next(
            (token for token in forced_tokens if token in {*LANGUAGES, *self._language_ids}), None
        )
        self._checkpoint_task = getattr(config, "task", None) or (
            "translate" if "translate" in forced_tokens else "transcribe"
        )

    def build_generate_arguments(self, data_language: str) -> dict[str, Any]:
        language = get_whisper_code(self._language_option or data_language, self._language_ids)
        if not self._is_multilingual:
            require_whisper_language(language, ["en"])
            return {}
        self._reject_conflict(language)
        # The library discards forced_decoder_ids when it is passed `language` or `task`.
        if self._forced_ids and not (self._language_option or self._task_option):
            if self._forced_ids[0][1] is not None:
                return {}
            config = copy.deepcopy(self._generation_config)
            config.forced_decoder_ids = [
                [1, self._get_language_id(language)],
                *self._forced_ids[1:],
            ]
            return {"generation_config": config}
        self._get_language_id(language)
        return {"language": language, "task": self._task_option or self._checkpoint_task}

    def _reject_conflict(self, data_language: str) -> None:
        if self._language_option:
            return
        source = "forced_decoder_ids set" if self._forced_ids else "generation config sets"
        if self._checkpoint_language:
            name = str(self._checkpoint_language).lower().strip("<|>")
            code = TO_LANGUAGE_CODE.get(name, name)
            if code != data_language:
                raise BackendError(
                    f"the checkpoint's {source} the language to {_format_language(code)}, but the "
                    f"data's language is {_format_language(data_language)}. Correct the checkpoint "
                    "or --asr-language, or override it with the ASR's `language` option."
                )
        if self._checkpoint_task == "translate" and data_language != "en" and not self._task_option:
            raise BackendError(
                f"the checkpoint's {source} the task to 'translate', which outputs "
                f"{_format_language('en')}, but the data's language is "
                f"{_format_language(data_language)}. Correct the checkpoint, or override it with "
                'the ASR\'s option task = "transcribe".'
            )

    def _get_language_id(self, language: str) -> int:
        if not self._language_ids:
            raise BackendError(
                "its generation_config.json is missing or lists no languages, so the language "
                "can't be set. Copy that file from the Whisper model that it was tuned from."
            )
        require_whisper_language(language, list(self._language_ids))
        return int(self._language_ids[language])


def _get_forced_ids(model: Any) -> list[Any]:
    """Return the (position, token id) pairs that `generate` applies, by its own precedence."""
    config = model.generation_config
    if getattr(config, "language", None) or getattr(config, "task", None):
        return []
    forced_ids = getattr(config, "forced_decoder_ids", None)
    if forced_ids is None:
        forced_ids = getattr(model.config, "forced_decoder_ids", None)
    return list(forced_ids) if forced_ids and forced_ids[0][0] == 1 else []


def _format_language(code: str) -> str:
    return f"{code!r} ({LANGUAGES[code].title()})" if code in LANGUAGES else repr(code)
