"""Concurrent and batched inference. A GPU's fixed shapes are forced on the CPU."""

import json

import numpy as np
import pytest
import torch
import transformers

import pytest_asrdiff as ad
from pytest_asrdiff.backends.hf import ctc, execution, greedy, whisper
from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.types import ArrayAudio

pytestmark = pytest.mark.models

WHISPER = "openai/whisper-tiny"


@pytest.fixture
def audios(utterances):
    return [utterance.audio.samples() for utterance in utterances[:3]]


@pytest.fixture
def load_asr(load_backend, monkeypatch):
    """With one thread, a call's utterances share a batch."""

    def load_with_options(spec, concurrency=1, **options):
        monkeypatch.setattr(
            "pytest_asrdiff.runtime.handle.get_max_concurrency", lambda: concurrency
        )
        return load_backend("asr", spec, {"cache": "off", "device": "cpu"}, **options)

    return load_with_options


@pytest.fixture
def fixed_shapes(monkeypatch):
    monkeypatch.setattr(execution, "_needs_fixed_shapes", lambda device: True)
    monkeypatch.setattr(whisper, "_GPU_ENCODER_BATCH_SIZE", 2)
    monkeypatch.setattr(ctc, "_SAMPLES_PER_PASS", 12 * 16000)


@pytest.fixture
def record_calls(monkeypatch):
    def patch_function(owner, name):
        calls, original = [], getattr(owner, name)

        def record_call(*arguments):
            calls.append(arguments)
            return original(*arguments)

        monkeypatch.setattr(owner, name, record_call)
        return calls

    return patch_function


@pytest.fixture(scope="module")
def processor():
    return transformers.WhisperProcessor.from_pretrained(WHISPER)


def transcribe_with_library(processor, samples, source=WHISPER, **arguments):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    inputs = processor(samples, sampling_rate=16000, return_tensors="pt")
    tokens = model.generate(**inputs, language="en", **arguments)
    return processor.decode(tokens[0], skip_special_tokens=True).strip()


def add_noise(samples):
    """On clean speech, different decoding settings give the same transcript."""
    return samples + np.random.default_rng(0).normal(0, 0.25, len(samples)).astype(np.float32)


@pytest.mark.parametrize("has_fixed_shapes", [False, True])
def test_whisper_batches_equal_the_library(
    request, load_asr, audios, processor, record_calls, has_fixed_shapes
):
    if has_fixed_shapes:
        request.getfixturevalue("fixed_shapes")
    audios = [np.concatenate(audios), *audios[:2], np.zeros(100, np.float32)]
    searches = record_calls(greedy.GreedySearch, "run")
    library_calls = record_calls(whisper.WhisperDecoder, "_decode_utterance")
    hypotheses = load_asr("whisper-tiny", batch_size=3).transcribe_all(audios)
    assert ([row_count for *_, row_count in searches], library_calls) == ([2, 2], [])
    assert hypotheses == [transcribe_with_library(processor, samples) for samples in audios]


def test_whisper_has_one_shape_in_half_precision(load_asr, audios, fixed_shapes, monkeypatch):
    shapes = set()

    def record_shape(model, tokens, encodings, cache):
        shapes.add((len(tokens), len(encodings)))
        return compute_logits(model, tokens, encodings, cache)

    compute_logits = greedy._compute_logits
    monkeypatch.setattr(greedy, "_compute_logits", record_shape)
    # AVX2 has no fast half-precision kernels, so the encoder stays in float32.
    monkeypatch.setattr(whisper.WhisperDecoder, "_encode_batch", encode_in_float32)
    asr = load_asr("whisper-tiny", dtype="bfloat16", batch_size=2, generate={"max_new_tokens": 3})
    assert asr.transcribe_all(audios[:2])[1] == asr.transcribe_uncached(audios[1]) != ""
    assert shapes == {(2, 2)}


def encode_in_float32(decoder, model, batch):
    encoder = transformers.WhisperModel.from_pretrained(WHISPER).encoder
    features = decoder._extract_features(batch)["input_features"].float()
    return torch.cat([encoder(row[None]).last_hidden_state for row in features]).to(model.dtype)


def test_absorbed_attention_is_well_within_the_near_tie_margin(audios, processor):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    inputs = processor(add_noise(audios[0]), sampling_rate=16000, return_tensors="pt")
    tokens = processor.tokenizer("A few words of text", return_tensors="pt").input_ids
    with torch.inference_mode():
        expected = model(**inputs, decoder_input_ids=tokens)
        greedy.install_absorption(model)
        predict = greedy.DynamicPredictor(model, expected.encoder_last_hidden_state)
        logits = [
            predict(tokens[:, :end], torch.arange(1)) for end in range(2, tokens.shape[1] + 1)
        ]
    error = (torch.cat(logits) - expected.logits[0, 1:]).abs().max()
    assert 0 < error < whisper._NEAR_TIE_MARGIN / 8


@pytest.mark.parametrize("cause", ["near tie", "timestamp token"])
def test_whisper_falls_back_to_the_library(load_asr, audios, processor, monkeypatch, cause):
    tokens, gap = ([100, 50257], 1e-4) if cause == "near tie" else ([50400, 100, 50257], 5.0)
    monkeypatch.setattr(greedy.GreedySearch, "run", lambda *_: [(tokens, gap)])
    expected = transcribe_with_library(processor, audios[0])
    assert load_asr("whisper-tiny").transcribe(audios[0]) == expected


def test_drafts_save_decoding_and_change_no_transcript(load_asr, utterances, record_calls):
    sample = utterances[:4]
    expected = load_asr("whisper-tiny").transcribe_all(sample)
    asr, searches = load_asr("whisper-tiny"), record_calls(greedy.DynamicPredictor, "__init__")
    truncated, extended, too_long = expected[1].rsplit(" ", 1)[0], expected[2] + " Yes.", "a " * 500
    asr.set_drafts(sample, [expected[0], truncated, extended, too_long])
    assert asr.transcribe_all(sample) == expected
    # The search ends inside the extended draft, which therefore serves too.
    assert [len(encodings) for *_, encodings in searches] == [2]


def test_drafts_stop_once_most_are_rejected(load_asr, utterances, record_calls, monkeypatch):
    monkeypatch.setattr(whisper, "_INITIAL_DRAFT_CREDIT", 1)
    asr, drafts = load_asr("whisper-tiny"), []
    monkeypatch.setattr(greedy.GreedySearch, "verify_draft", lambda *call: drafts.append(call))
    asr.set_drafts(utterances[:2], ["WRONG", "WRONG"])
    asr.transcribe_all(utterances[:2])
    assert len(drafts) == 1


def test_gate_offers_the_baseline_as_drafts(load_asr, utterances, record_calls):
    baseline = load_asr("whisper-tiny", prompt="A")
    verifications = record_calls(greedy.GreedySearch, "verify_draft")
    ad.measure_regression(load_asr("whisper-tiny"), utterances[:2], baseline=baseline)
    assert len(verifications) == 2


def test_search_reports_the_smallest_gap_of_each_row():
    criteria = transformers.StoppingCriteriaList([transformers.EosTokenCriteria(0)])
    search = greedy.GreedySearch(torch.tensor([[2]]), transformers.LogitsProcessorList(), criteria)
    steps = torch.tensor(
        [[[0, 5, 4.5], [3, 0, 1], [torch.nan, 0, 0]], [[9, 0, 0], [0, 0, 0], [0, 0, 0]]]
    )
    first, second, third = search.run(lambda tokens, rows: steps[tokens.shape[1] - 1][rows], 3)
    assert (first, second, np.isnan(third[1])) == (([1, 0], 0.5), ([0], 2.0), True)


@pytest.mark.parametrize(
    ("generate", "is_batched"),
    [
        ({"max_new_tokens": 3}, True),
        ({"no_repeat_ngram_size": 1, "repetition_penalty": 3.0}, True),
        ({"min_new_tokens": 25, "max_new_tokens": 30}, False),
        ({"temperature": [0.0, 1.0], "logprob_threshold": 0.0}, False),
        ({"temperature": [0.0, 1.0], "compression_ratio_threshold": 0.0}, False),
    ],
    ids=["length", "repetition", "other processor", "logprob fallback", "compression fallback"],
)
def test_generate_option_reaches_whisper(load_asr, audios, processor, generate, is_batched):
    samples = add_noise(np.concatenate([audios[1], audios[1]]))
    torch.manual_seed(0)
    expected = transcribe_with_library(processor, samples, **generate)
    assert expected != transcribe_with_library(processor, samples)
    asr = load_asr("whisper-tiny", generate=generate)
    assert asr.transcribe(samples) == expected
    assert (asr._backend.get_batch_size("en") > 1) == is_batched


@pytest.mark.parametrize("batch_size", [1, 4])
def test_prompt_option_reaches_whisper(load_asr, audios, processor, batch_size):
    prompt = "so this is all in lower case and it has no punctuation at all so is the next one"
    prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt")
    expected = transcribe_with_library(processor, audios[0], prompt_ids=prompt_ids)
    assert expected != transcribe_with_library(processor, audios[0])
    assert "lower case" not in expected
    asr = load_asr("whisper-tiny", prompt=prompt, batch_size=batch_size)
    assert asr.transcribe(audios[0]) == expected


@pytest.mark.parametrize(
    ("generate", "message"),
    [
        ({"compression_ratio_threshold": 2.4}, "needs generate.temperature"),
        ({"logprob_threshold": -1.0}, "needs generate.temperature"),
        ({"no_speech_threshold": 0.6}, "needs generate.logprob_threshold"),
        ({"num_beams": 2, "temperature": 0.4}, "no beams at temperature 0.4"),
        ({"num_segment_frames": 100}, "can't be set"),
    ],
)
def test_whisper_rejects_a_key_with_no_effect(load_asr, audios, generate, message):
    with pytest.raises(BackendError, match=message):
        load_asr("whisper-tiny", generate=generate).transcribe(audios[0])


def test_padded_prompt_is_left_to_the_library(load_asr):
    generate = {"condition_on_prev_tokens": True, "cache_implementation": "static"}
    asr = load_asr("whisper-tiny", prompt="Acme", generate=generate)
    asr.load()
    assert asr._backend.get_batch_size("en") == 1


def test_checkpoint_may_return_a_dict(load_asr, audios, processor, tmp_path):
    transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).save_pretrained(
        directory := tmp_path / "model"
    )
    processor.save_pretrained(directory)
    path = directory / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"return_dict_in_generate": True}))
    expected = transcribe_with_library(processor, audios[0])
    for batch_size in (1, 4):
        assert load_asr("hf:./model", batch_size=batch_size).transcribe(audios[0]) == expected


def test_out_of_memory_names_the_option(load_asr, audios, monkeypatch):
    def raise_error(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(whisper.WhisperDecoder, "_encode_batch", raise_error)
    with pytest.raises(BackendError, match=r"batch size of 4.*`batch-size`"):
        load_asr("whisper-tiny", batch_size=4).transcribe_all(audios)


def test_batch_size_is_in_the_cache_key(load_asr):
    first, second = (load_asr("whisper-tiny", batch_size=size).description for size in (2, 4))
    assert first.identity != second.identity


@pytest.mark.parametrize("alias", ["wav2vec", "whisper-tiny"])
def test_concurrent_transcripts_equal_sequential_ones(load_asr, audios, alias):
    asr = load_asr(alias, concurrency=3)
    assert asr.transcribe_all(audios) == [asr.transcribe_uncached(samples) for samples in audios]


def test_padding_does_not_change_wav2vec2_base(request, load_asr, audios, record_calls):
    """Speech that is cut off and played backwards has a text that any change disturbs."""
    audios = [samples[::-1][:20000].copy() for samples in audios]
    expected = load_asr("wav2vec").transcribe_all(audios)
    request.getfixturevalue("fixed_shapes")
    passes = record_calls(ctc, "_predict_padded")
    assert load_asr("wav2vec", batch_size=3).transcribe_all(audios) == expected
    assert [len(rows) for _, rows, _ in passes] == [3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ctc, "_renormalize", lambda *_: None)
        assert load_asr("wav2vec", batch_size=3).transcribe_all(audios) != expected


@pytest.mark.parametrize("family", ["Wav2Vec2", "Hubert", "WavLM"])
@pytest.mark.parametrize("norm", ["layer", "group"])
def test_ctc_shape_depends_on_the_utterance_alone(
    load_asr, audios, fixed_shapes, record_calls, tmp_path, family, norm
):
    """With random weights, almost every frame is a near tie."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        conv_dim=[16] * 7,
        feat_extract_norm=norm,
        do_stable_layer_norm=norm == "layer",
    )
    getattr(transformers, f"{family}ForCTC")(config).save_pretrained(tmp_path / "model")
    transformers.Wav2Vec2Processor.from_pretrained("facebook/wav2vec2-base-960h").save_pretrained(
        tmp_path / "model"
    )
    audios = [*audios, audios[0][:-400], np.concatenate(audios), np.full(100, 0.1, np.float32)]
    passes, asr = record_calls(ctc, "_predict_padded"), load_asr("hf:./model")
    batched = asr.transcribe_all(audios)
    shapes = {len(row): shape for _, rows, shape in passes for row in rows}
    assert len(passes) < len(audios) <= len(set(batched)) + 1
    passes.clear()
    assert batched == [asr.transcribe_uncached(samples) for samples in audios]
    assert shapes == {len(row): shape for _, (row,), shape in passes}
    assert batched == load_asr("hf:./model", batch_size=1).transcribe_all(audios)


def test_batches_are_even_and_of_one_language(make_session, utterances, monkeypatch):
    batches = []

    def transcribe_batch(self, batch, language, drafts):
        batches.append((language, [len(samples) // 16000 for samples in batch]))
        return ["text"] * len(batch)

    asr = make_session().load_asr(lambda samples: "text", "fake")
    monkeypatch.setattr(type(asr._backend), "transcribe_batch", transcribe_batch)
    monkeypatch.setattr(type(asr._backend), "get_batch_size", lambda *_: 4)
    monkeypatch.setattr(asr, "get_concurrency", lambda: 2)
    durations = [("en", seconds) for seconds in (1, 5, 31, 3, 2, 4, 6)] + [("de", 7)]
    asr.transcribe_all(
        utterances[0].replace(audio=ArrayAudio(np.zeros(seconds * 16000)), language=language)
        for language, seconds in durations
    )
    assert sorted(batches) == [("de", [7]), ("en", [3, 2, 1]), ("en", [6, 5, 4]), ("en", [31])]
