"""Faster float32 CPU kernels than torch's defaults, which change only the last bits of a sum."""

import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# Up to this many rows, repacking the weight on each call costs more than the product.
_MAX_DEFAULT_KERNEL_ROWS = 16
# Packed weights are a second copy.
_MAX_PACKED_PARAMETERS = 500_000_000
_MIN_ATTENTION_FRAMES = 600
# Small enough for a block's attention scores to stay in the CPU cache.
_QUERY_BLOCK_SIZE = 256
_FRAME_BLOCK_SIZE = 1920
_STANDARD_TYPES = ("whisper", "wav2vec2", "hubert")
_ATTENTION_NAME = "asrdiff_sdpa"

_uses_default_kernels = ContextVar("uses_default_kernels", default=False)


@contextmanager
def limit_threads(max_threads: int) -> Iterator[None]:
    # The current count is the user's or torch's default, so it is never raised.
    previous_count = torch.get_num_threads()
    with ExitStack() as stack:
        if max_threads < previous_count:
            torch.set_num_threads(max_threads)
            stack.callback(torch.set_num_threads, previous_count)
        yield


def use_default_kernels() -> AbstractContextManager[object]:
    return _uses_default_kernels.set(True)


def is_using_default_kernels() -> bool:
    return _uses_default_kernels.get()


@contextmanager
def use_reference_kernels() -> Iterator[None]:
    """Use torch's default kernels on one thread, since summation order depends on both."""
    with use_default_kernels(), limit_threads(1):
        yield


def install_cpu_kernels(model: Any) -> None:
    for module in list(model.modules()):
        # wav2vec2 would recompute its weight-normalised positional convolution on each call.
        if parametrize.is_parametrized(module, "weight"):
            with use_reference_kernels():
                parametrize.remove_parametrizations(module, "weight")
    if model.dtype != torch.float32 or not _has_onednn():
        return
    config = model.config
    is_standard = config.model_type in _STANDARD_TYPES
    if is_standard and config._attn_implementation == "sdpa" and _is_mkl_slow():
        AttentionInterface.register(_ATTENTION_NAME, _compute_attention)
        AttentionMaskInterface.register(_ATTENTION_NAME, sdpa_mask)
        config._attn_implementation = _ATTENTION_NAME
    should_pack = is_standard and model.num_parameters() <= _MAX_PACKED_PARAMETERS
    for module in model.modules():
        if type(module) is torch.nn.Linear and (should_pack or _is_mkl_slow()):
            module.__class__ = _FastLinear
            module.packed = _PackedKernel() if should_pack else None  # type: ignore[assignment]
        elif should_pack and _is_dense_convolution(module):
            module.__class__ = _FastConv1d
            module.packed = _PackedKernel()
        elif should_pack and type(module) is torch.nn.GroupNorm:
            module.__class__ = _ChannelsLastGroupNorm


def _has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _has_fbgemm() -> bool:
    has_engine = torch.backends.quantized.engine in ("x86", "fbgemm")
    return has_engine and hasattr(torch.ops.quantized, "linear_dynamic_fp16")


@cache
def _is_mkl_slow() -> bool:
    """torch's MKL runs at half of oneDNN's speed on AMD with AVX-512, but is faster without it."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    cpuinfo = Path("/proc/cpuinfo")
    processor = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    return "AuthenticAMD" in processor


class _PackedKernel:
    """A linear function with a lazily packed weight, which replicas share."""

    def __init__(self) -> None:
        self._function: Callable[[torch.Tensor], Any] | None = None
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: Any) -> _PackedKernel:
        return self

    def apply(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        with self._lock:
            self._function = self._function or _pack_linear(weight.flatten(1), bias)
        return self._function(rows)


def _pack_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], Any]:
    # Many float32 checkpoints hold float16 values. Storing them so halves the memory traffic, and
    # loses nothing: FBGEMM widens them, and computes in float32.
    if _has_fbgemm() and weight.half().eq(weight).all():
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return lambda rows: torch.ops.quantized.linear_dynamic_fp16(rows, packed)
    packed = _pack_weight(weight)
    return lambda rows: _apply_linear(rows, packed, bias)


class _FastLinear(torch.nn.Linear):
    packed: _PackedKernel | None

    def forward(self, input: torch.Tensor) -> Any:
        has_few_rows = input.numel() <= _MAX_DEFAULT_KERNEL_ROWS * self.in_features
        if _uses_default_kernels.get() or (has_few_rows and self.packed is None):
            return super().forward(input)
        if self.packed is None:
            return _apply_linear(input, self.weight, self.bias)
        return self.packed.apply(input, self.weight, self.bias)


def _is_dense_convolution(module: Any) -> bool:
    is_plain = type(module) is torch.nn.Conv1d and module.padding_mode == "zeros"
    return is_plain and module.groups == module.dilation[0] == 1


class _FastConv1d(torch.nn.Conv1d):
    """A convolution as a matrix product. Its output has the channels adjacent in memory."""

    packed: _PackedKernel

    def forward(self, input: torch.Tensor) -> Any:
        if _uses_default_kernels.get():
            return super().forward(input)
        if padding := int(self.padding[0]):
            input = torch.nn.functional.pad(input, (padding, padding))
        width, stride = self.kernel_size[0], self.stride[0]
        frame_count = (input.shape[-1] - width) // stride + 1
        output = input.new_empty(len(input), frame_count, self.out_channels)
        for start in range(0, frame_count, _FRAME_BLOCK_SIZE):
            stop = start + _FRAME_BLOCK_SIZE
            frames = input[..., start * stride : (stop - 1) * stride + width].mT.contiguous()
            rows = frames.unfold(1, width, stride).mT.flatten(2).contiguous()
            output[:, start:stop] = self.packed.apply(rows, self.weight.mT, self.bias)
        return output.mT


class _ChannelsLastGroupNorm(torch.nn.GroupNorm):
    """torch would transpose this layout, or else sum it with 500 times the rounding error."""

    def forward(self, input: torch.Tensor) -> Any:
        if _uses_default_kernels.get() or self.num_groups != self.num_channels:
            return super().forward(input)
        deviations = input.mT - input.mT.mean(1, keepdim=True)
        scales = self.weight * (deviations.square().mean(1, keepdim=True) + self.eps).rsqrt()
        return deviations.mul_(scales).add_(self.bias).mT


def _compute_attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    """Compute blockwise attention with oneDNN, on tensors of shape (batch, heads, frames, dim)."""
    is_masked = attention_mask is not None or getattr(module, "is_causal", True)
    if is_masked or _uses_default_kernels.get() or query.shape[2] < _MIN_ATTENTION_FRAMES:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    output = torch.empty_like(query)
    for head in product(*map(range, query.shape[:2])):
        keys, values = _pack_weight(key[head]), _pack_weight(value[head].T)
        for start in range(0, query.shape[2], _QUERY_BLOCK_SIZE):
            block: Any = (*head, slice(start, start + _QUERY_BLOCK_SIZE))
            scores = _apply_linear(query[block].contiguous(), keys)
            output[block] = _apply_linear(scores.softmax(-1), values)
    return output.transpose(1, 2).contiguous(), None


def _pack_weight(weight: torch.Tensor) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def _apply_linear(rows: torch.Tensor, weight: Any, bias: Any = None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
