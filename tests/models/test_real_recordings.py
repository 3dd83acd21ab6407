from itertools import groupby

import numpy as np
import pytest

import pytest_asrdiff as ad

pytestmark = pytest.mark.models


@pytest.fixture
def session(make_session, model_cache):
    return make_session(cache=str(model_cache))


def test_transcript_is_independent_of_the_encoding(session, shared):
    asr = session.load_asr("wav2vec")
    hypotheses = asr.transcribe_all(sorted((shared / "formats").glob("LJ001*")))
    assert len(hypotheses) == 4
    assert len(set(hypotheses)) == 1
    assert hypotheses[0].startswith("PRINTING")


@pytest.fixture
def long_audio(shared):
    """The samples of over a minute of utterances, and their reference."""
    utterances = ad.load_recordings(shared / "librispeech", limit=11)
    samples = np.concatenate([utterance.audio.samples() for utterance in utterances])
    assert len(samples) > 61 * 16000
    return samples, " ".join(utterance.text for utterance in utterances)


def test_long_form_ctc_deletes_no_span_of_speech(session, long_audio):
    samples, reference = long_audio
    score = ad.score(reference, session.load_asr("wav2vec").transcribe(samples))
    runs = [len(list(run)) for op, run in groupby(s.op for s in score.alignment) if op == "delete"]
    assert max(runs, default=0) < 5
    assert score.wer < 0.3


def test_whisper_skips_only_the_speech_that_the_library_skips(session, long_audio):
    """Whisper's long-form decoding skips a span of this audio, which is the model's error."""
    import transformers

    samples, reference = long_audio
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = processor(
        samples,
        sampling_rate=16000,
        return_tensors="pt",
        truncation=False,
        padding="longest",
        return_attention_mask=True,
    )
    tokens = model.generate(**inputs, language="en", return_timestamps=True)
    hypothesis = session.load_asr("whisper-tiny").transcribe(samples)
    assert hypothesis == processor.decode(tokens[0], skip_special_tokens=True).strip()
    assert ad.score(reference, hypothesis).wer < 0.3


def test_each_rows_language_reaches_the_decoder(session, shared):
    utterances = ad.load_recordings(shared / "multilingual")
    asr = session.load_asr("whisper")
    for language in ("de", "zh"):
        subset = [utterance for utterance in utterances if utterance.language.startswith(language)][
            :3
        ]
        ad.assert_heard(asr, subset, max_wer=0.6)
    with pytest.raises(ad.AsrdiffError, match="English-only"):
        session.load_asr("wav2vec").transcribe(utterances[0])
