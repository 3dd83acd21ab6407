import os
import shutil

import numpy as np
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.errors import BackendError

pytestmark = pytest.mark.models

TEXTS = [
    "Stop.",
    "Send $250 to Maria by 10:30.",
    "The orchestra practices in an empty warehouse behind the old railway station.",
    "Where did I park the car?",
]
STORY = (
    "When the power went out, we lit some candles and told stories until the children fell "
    "asleep. If you miss the last bus, call me from the station and I will come and pick you "
    "up. Before you sign the agreement, read every page carefully and ask about anything that "
    "you do not understand. Although the restaurant was crowded and noisy, the food arrived "
    "quickly and everyone agreed that it was delicious. Please stay on the line, and one of our "
    "agents will answer your call as soon as possible. He looked for his wallet in the car, in "
    "the office and under the sofa, and then found it in his other coat."
)


@pytest.fixture
def session(make_session, model_cache):
    return make_session(cache=str(model_cache))


@pytest.mark.parametrize(
    ("alias", "name", "decoding"),
    [
        ("wav2vec", "facebook/wav2vec2-base-960h", {}),
        ("whisper-tiny", "openai/whisper-tiny", {"num_beams": 1, "language": "en"}),
    ],
)
def test_transcripts_equal_plain_transformers_in_any_order(
    session, make_session, alias, name, decoding
):
    from transformers import pipeline

    utterances = session.load_tts("piper").speak_all(TEXTS)
    reference_pipeline = pipeline("automatic-speech-recognition", name, device="cpu")
    expected = [
        reference_pipeline(utterance.audio.samples(), generate_kwargs=decoding)["text"].strip()
        for utterance in utterances
    ]
    assert session.load_asr(alias).transcribe_all(utterances) == expected
    uncached = make_session(cache="off").load_asr(alias)
    assert [uncached.transcribe(utterance) for utterance in utterances[::-1]] == expected[::-1]


@pytest.mark.parametrize("alias", ["wav2vec", "whisper-tiny"])
def test_durations_from_10_ms_to_over_30_s(session, alias):
    asr, story = session.load_asr(alias), session.load_tts("piper")(STORY)
    samples = story.audio.samples()
    assert len(samples) > 33 * 16000
    assert ad.assert_heard(asr, story, max_wer=0.1).scores[0].hypothesis_words[-1] == "coat"
    assert len(asr.transcribe(samples[8000:8160]).split()) < 5


@pytest.fixture
def local_model(session, tmp_path):
    from huggingface_hub import hf_hub_download

    session.load_asr("wav2vec").transcribe(np.zeros(800))
    config = hf_hub_download("facebook/wav2vec2-base-960h", "config.json")
    yield shutil.copytree(os.path.dirname(config), tmp_path / "model")
    shutil.rmtree(tmp_path / "model")


def rewrite_weights(directory, modify_weights):
    """Keeps the file's size and time, as `cp -p` or a restored archive can."""
    from safetensors.numpy import load_file, save

    file = directory / "model.safetensors"
    stat, weights = file.stat(), load_file(file)
    modify_weights(weights)
    file.write_bytes(save(weights, {"format": "pt"}))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_overwritten_weights_invalidate_the_cache(session, local_model):
    utterance = session.load_tts("piper")(TEXTS[3])
    rewrite_weights(local_model, lambda weights: None)
    first = session.load_asr("hf:model")
    ad.assert_heard(first, utterance, max_wer=0.2)
    size = (local_model / "model.safetensors").stat().st_size

    rewrite_weights(local_model, lambda w: w.update({"lm_head.weight": -w["lm_head.weight"]}))
    assert (local_model / "model.safetensors").stat().st_size == size
    assert ad.measure_heard(session.load_asr("hf:model"), utterance).wer >= 1
    with pytest.raises(BackendError, match="changed while in use"):
        first.transcribe(np.ones(900))


@pytest.mark.parametrize(
    ("corrupt_model", "cause"),
    [
        (
            lambda directory: rewrite_weights(directory, lambda w: w.pop("lm_head.weight")),
            "be random",
        ),
        (
            lambda directory: rewrite_weights(directory, lambda w: w["lm_head.bias"].fill(np.nan)),
            "NaN",
        ),
        (lambda directory: (directory / "vocab.json").unlink(), "tokenizer"),
    ],
    ids=["no head", "NaN", "no vocabulary"],
)
def test_corrupt_model_is_an_error(session, local_model, corrupt_model, cause):
    corrupt_model(local_model)
    with pytest.raises(BackendError, match=cause):
        session.load_asr("hf:model").transcribe(np.zeros(800))


@pytest.mark.parametrize(
    "generation_config", [{"max_length": 30}, {"max_length": 8}, {"max_length": 30, "num_beams": 3}]
)
def test_another_sequence_to_sequence_family_matches_plain_transformers(
    session, tmp_path, generation_config
):
    import torch
    import transformers as tf

    torch.manual_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained("openai/whisper-tiny")
    config = tf.MoonshineConfig(
        vocab_size=2000,
        hidden_size=64,
        intermediate_size=64,
        encoder_num_hidden_layers=1,
        decoder_num_hidden_layers=1,
        initializer_range=0.5,
    )
    model = tf.MoonshineForConditionalGeneration(config).eval()
    model.generation_config.update(**generation_config)
    extractor = tf.Wav2Vec2FeatureExtractor(do_normalize=False)
    for part in (tokenizer, model, extractor):
        part.save_pretrained(tmp_path / "small")
    utterance = session.load_tts("piper")(TEXTS[3])
    tokens = model.generate(torch.from_numpy(utterance.audio.samples())[None])[0]
    asr = session.load_asr("hf:small")
    assert asr.transcribe(utterance) == tokenizer.decode(tokens, skip_special_tokens=True).strip()
    asr.transcribe(np.ones(160))


def test_near_tie_is_resolved_as_in_transformers(make_session, shared, tmp_path):
    from transformers import pipeline

    from pytest_asrdiff.backends.hf.kernels import use_reference_kernels
    from pytest_asrdiff.types import to_wav

    utterance = next(
        u for u in ad.load_recordings(shared / "librispeech") if u.id == "2609-156975-0002"
    )
    samples = utterance.audio.samples()
    samples[0] = 0  # One frame's two best logits are then 0.0001 apart.
    (tmp_path / "tie.wav").write_bytes(to_wav(samples))
    reference_pipeline = pipeline(
        "automatic-speech-recognition", "facebook/wav2vec2-base-960h", device="cpu"
    )
    with use_reference_kernels():
        expected = reference_pipeline(samples)["text"]
    for workers in ("auto", "2"):
        asr = make_session(cache="off", workers=workers).load_asr("wav2vec")
        assert asr.transcribe(tmp_path / "tie.wav") == expected


def test_ctc_windows_delete_no_span_of_speech(real_models, utterances):
    utterances = [*utterances, *utterances[:9]]
    samples = np.concatenate([utterance.audio.samples() for utterance in utterances])
    assert len(samples) > 61 * 16000
    score = ad.score(" ".join(utterance.text for utterance in utterances), real_models.asr(samples))
    assert "delete " * 3 not in "".join(f"{step.op} " for step in score.alignment)
    assert score.wer < 0.2


def test_english_only_alias_rejects_other_languages(real_models, utterances):
    with pytest.raises(BackendError, match=r"English-only.*'de'"):
        real_models.asr(utterances[0].replace(language="de"))
