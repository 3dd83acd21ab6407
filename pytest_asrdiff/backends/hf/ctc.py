"""Greedy decoding of CTC models."""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import batched, groupby
from typing import Any

import torch

from pytest_asrdiff.backends.base import split_with_context
from pytest_asrdiff.backends.hardware import release_freed_memory
from pytest_asrdiff.backends.hf.decoder import WINDOW_SECONDS, Decoder, reject_nan
from pytest_asrdiff.backends.hf.kernels import is_using_default_kernels, use_reference_kernels
from pytest_asrdiff.types import SAMPLE_RATE, Samples

_MAX_CTC_PASS_SECONDS = 60
_CTC_CONTEXT_SECONDS = 5
# Our kernels changed a frame's top-2 logit gap by up to 0.0042, in wav2vec2-base.
_NEAR_TIE_MARGIN = 1e-2
# Without an adapter, these mask padding in every layer but a group norm.
_MASKABLE_TYPES = ("wav2vec2", "hubert", "wavlm")
_GPU_BATCH_SIZE = 64
_SAMPLES_PER_PASS = 100 * SAMPLE_RATE
_BUCKETS_PER_OCTAVE = 4
_MIN_PADDING = SAMPLE_RATE // 20


class CTCDecoder(Decoder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self._model.main_input_name != "input_values":
            self.min_length = SAMPLE_RATE // 10

    def get_batch_size(self, language: str) -> int:
        """On a CPU, one utterance already keeps a core busy."""
        config = self._model.config
        is_maskable = config.model_type in _MASKABLE_TYPES and not any(
            getattr(config, key, 0) for key in ("add_adapter", "conv_pos_batch_norm")
        )
        if self._has_fixed_shapes and is_maskable:
            return self._options.batch_size or _GPU_BATCH_SIZE
        return 1

    def _decode_utterance(self, model: Any, samples: Samples, language: str) -> str:
        return str(self._tokenizer.decode(self._predict_frames(model, samples)))

    def _decode_batch(
        self, model: Any, batch: list[Samples], language: str, drafts: list[str]
    ) -> list[str]:
        """Run each utterance in a tensor whose shape depends on its own length alone."""
        inputs = [self._extract_features([samples])["input_values"][0] for samples in batch]
        buckets = defaultdict(list)
        for index, values in enumerate(inputs):
            buckets[_get_padded_length(len(values))].append(index)
        frames: dict[int, list[int]] = {}
        for length, bucket in buckets.items():
            row_count = max(1, min(self.get_batch_size(language), _SAMPLES_PER_PASS // length))
            for indices in batched(bucket, row_count, strict=False):
                rows = _predict_padded(model, [inputs[i] for i in indices], (row_count, length))
                frames.update(zip(indices, rows, strict=True))
        return [self._tokenizer.decode(frames[index]) for index in range(len(batch))]

    def _predict_frames(self, model: Any, samples: Samples) -> list[int]:
        """Return the best token id of each frame."""
        if len(samples) <= _MAX_CTC_PASS_SECONDS * SAMPLE_RATE:
            inputs = self._extract_features([samples])
            if self._has_decisive_near_tie(logits := model(**inputs).logits[0]):
                with use_reference_kernels():
                    logits = model(**inputs).logits[0]
            return _decode_greedy(logits)
        tokens: list[int] = []
        for window, start, stop in split_with_context(
            samples, WINDOW_SECONDS, _CTC_CONTEXT_SECONDS
        ):
            release_freed_memory()
            frames = self._predict_frames(model, window)
            tokens += frames[round(start * len(frames)) : round(stop * len(frames))]
        return tokens

    def _has_decisive_near_tie(self, logits: torch.Tensor) -> bool:
        """Whether rounding could swap a frame's two best tokens, and so change the text."""
        if not logits.is_cpu or logits.dtype != torch.float32 or is_using_default_kernels():
            return False
        scores, tokens = logits.topk(2)
        best, second = tokens.T.tolist()
        tie_indices = (scores[:, 0] - scores[:, 1] < _NEAR_TIE_MARGIN).nonzero().flatten().tolist()
        decode = self._tokenizer.decode
        return any(
            decode([*best[:index], second[index], *best[index + 1 :]]) != decode(best)
            for index in tie_indices
        )


def _get_padded_length(length: int) -> int:
    """Always add some padding, since a batch with none would run without its mask."""
    exponent = math.ceil(_BUCKETS_PER_OCTAVE * math.log2(length / SAMPLE_RATE + 1))
    return round(SAMPLE_RATE * (2 ** (exponent / _BUCKETS_PER_OCTAVE) - 1)) + _MIN_PADDING


def _predict_padded(
    model: Any, rows: list[torch.Tensor], shape: tuple[int, int]
) -> list[list[int]]:
    """Return the best token ids of each row's own frames, with repeats merged."""
    inputs = rows[0].new_zeros(shape)
    for index, row in enumerate(rows):
        inputs[index, : len(row)] = row
    lengths = torch.tensor([len(rows[min(index, len(rows) - 1)]) for index in range(shape[0])])
    mask = torch.arange(shape[1], device=model.device) < lengths.to(model.device)[:, None]
    config = model.config
    with ExitStack() as hooks:
        if config.feat_extract_norm == "group":
            norm = model.base_model.feature_extractor.conv_layers[0].layer_norm
            counts = (lengths[: len(rows)] - config.conv_kernel[0]) // config.conv_stride[0] + 1
            hooks.enter_context(norm.register_forward_hook(partial(_renormalize, counts.tolist())))
        logits = model(inputs, attention_mask=mask).logits.cpu()
    frame_counts = model._get_feat_extract_output_lengths(lengths[: len(rows)]).tolist()
    return [
        [token for token, _ in groupby(_decode_greedy(logits[index, :frame_count]))]
        for index, frame_count in enumerate(frame_counts)
    ]


def _renormalize(frame_counts: list[int], norm: Any, inputs: Any, output: torch.Tensor) -> None:
    """Group norm takes its statistics over time, so it must not see a row's padding."""
    for index, frame_count in enumerate(frame_counts):
        region = slice(index, index + 1), slice(None), slice(frame_count)
        output[region] = norm.forward(inputs[0][region])


def _decode_greedy(logits: torch.Tensor) -> list[int]:
    return reject_nan(logits).argmax(-1).tolist()
