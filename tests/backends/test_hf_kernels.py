"""The CPU kernels, including those that are otherwise used only on AMD with AVX-512."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from backend_helpers import save_ctc_model

from pytest_asrdiff.backends.hf import ctc, execution, greedy, kernels
from pytest_asrdiff.errors import BackendError

pytestmark = pytest.mark.models


@pytest.fixture
def kernel_calls(monkeypatch):
    """Enables the oneDNN kernels, and counts the calls of each function behind them."""
    calls = Counter()

    def count_call(function, *args, **kwargs):
        calls[function.__name__] += 1
        return function(*args, **kwargs)

    for name in ("_apply_linear", "_pack_weight", "sdpa_attention_forward"):
        monkeypatch.setattr(kernels, name, partial(count_call, getattr(kernels, name)))
    monkeypatch.setattr(kernels, "_is_mkl_slow", lambda: True)
    return calls


def generate_noise(seconds):
    return np.random.default_rng(0).uniform(-0.5, 0.5, int(seconds * 16000)).astype(np.float32)


@pytest.mark.parametrize(
    ("seconds", "max_packed", "packs_weights", "uses_sdpa"),
    [(2, 10**9, True, True), (2, 0, False, True), (13, 0, True, False)],
    ids=["prepacked linear", "linear", "blockwise attention"],
)
def test_onednn_logits_match_the_default_kernels(
    tmp_path, monkeypatch, kernel_calls, seconds, max_packed, packs_weights, uses_sdpa
):
    monkeypatch.setattr(kernels, "_MAX_PACKED_PARAMETERS", max_packed)
    directory = save_ctc_model(tmp_path, initializer_range=0.3)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(directory)
    inputs = torch.from_numpy(generate_noise(seconds))[None]
    with kernels.use_reference_kernels(), torch.inference_mode():
        expected = model(inputs).logits
    with execution.SharedModel(model, "cpu").acquire_replica() as replica:
        with kernels.use_reference_kernels():
            assert torch.equal(replica(inputs).logits, expected)
        kernel_calls.clear()
        torch.testing.assert_close(replica(inputs).logits, expected, atol=1e-3, rtol=0)
    assert kernel_calls["_apply_linear"] > 0
    assert ("_pack_weight" in kernel_calls) == packs_weights
    assert ("sdpa_attention_forward" in kernel_calls) == uses_sdpa


@pytest.mark.parametrize("has_half_values", [False, True])
@pytest.mark.parametrize("norm", ["group", "layer"])
def test_packed_weights_lose_no_precision(
    tmp_path, monkeypatch, kernel_calls, has_half_values, norm
):
    """Rounding these weights to float16 would change the logits by far more than the tolerance."""
    monkeypatch.setattr(kernels, "_FRAME_BLOCK_SIZE", 50)
    directory = save_ctc_model(
        tmp_path, initializer_range=0.3, feat_extract_norm=norm, conv_bias=True
    )
    model = transformers.Wav2Vec2ForCTC.from_pretrained(directory)
    model = model.half().float() if has_half_values else model
    inputs = torch.from_numpy(generate_noise(2)).view(2, -1)
    with torch.inference_mode():
        expected = model(inputs).logits
    with execution.SharedModel(model, "cpu").acquire_replica() as replica:
        torch.testing.assert_close(replica(inputs).logits, expected, atol=2e-4, rtol=0)
    assert ("_apply_linear" in kernel_calls) != has_half_values


def test_group_norm_is_accurate_over_a_minute_of_frames():
    torch.manual_seed(0)
    frames = (torch.randn(1, 190_000, 16) * torch.rand(1, 190_000, 1) ** 8).mT
    expected = torch.nn.functional.group_norm(frames.double().contiguous(), 16)
    actual = kernels._ChannelsLastGroupNorm(16, 16).requires_grad_(False)(frames)
    assert (actual - expected).abs().max() < 1e-6 * expected.abs().max()


@pytest.mark.parametrize("alias", ["wav2vec", "whisper-tiny"])
def test_latency_is_that_of_the_library(load_backend, utterances, monkeypatch, alias):
    """Otherwise a fine-tuned model would seem slower than its base, whose weights pack smaller."""
    asr = load_backend("asr", alias, {"cache": "off"})
    monkeypatch.setattr(kernels._PackedKernel, "apply", None)
    monkeypatch.setattr(greedy.GreedySearch, "run", None)
    assert asr.measure_latency(utterances[0]) > 0
    with pytest.raises(BackendError, match="not callable"):
        asr.transcribe_uncached(utterances[0])


def test_whisper_transcript_is_unchanged_by_onednn(load_backend, utterances, kernel_calls):
    asr = load_backend("asr", "whisper-tiny", {"cache": "off"})
    with kernels.use_reference_kernels():
        expected = asr.transcribe_uncached(utterances[0])
    assert kernel_calls["_apply_linear"] == 0
    assert asr.transcribe_uncached(utterances[0]) == expected != ""
    assert kernel_calls["_apply_linear"] > 0


@pytest.mark.parametrize(("margin", "is_recomputed"), [(0, False), (float("inf"), True)])
def test_near_tie_is_recomputed_with_reference_kernels(
    load_backend, tmp_path, monkeypatch, kernel_calls, margin, is_recomputed
):
    save_ctc_model(tmp_path / "model")
    asr, samples = load_backend("asr", "hf:./model", {"cache": "off"}), generate_noise(1)
    monkeypatch.setattr(ctc, "_NEAR_TIE_MARGIN", margin)
    with kernels.use_reference_kernels():
        expected = asr.transcribe_uncached(samples)
    apply_linear = kernels._apply_linear
    monkeypatch.setattr(kernels, "_apply_linear", lambda *args: -apply_linear(*args))
    assert (asr.transcribe_uncached(samples) == expected) == is_recomputed
