"""A user's tests that run every check that the built-in suite doesn't, on very little speech."""

import numpy as np
from hypothesis import given

import pytest_asrdiff as ad
from pytest_asrdiff import strategies as speech
from pytest_asrdiff.types import to_wav


def test_update(asrs, tts, corpus):
    ad.measure_regression(asrs[0], tts.speak_all(corpus), baseline=asrs[1])


def test_noise(asrs, tts, corpus):
    ad.sweep(asrs[0], tts.speak_all(corpus[:2]), ad.perturb.noise, [20, 5, -5])


def test_keywords(asr, tts, corpus):
    ad.measure_keywords(asr, tts.speak_all(corpus), ["fog", "television"])


@ad.speech_settings(max_examples=2, max_failure_rate=0.5)
@given(text=speech.templates("Close the {thing}.", thing=["door", "window"]))
def test_commands(asrs, tts, text):
    ad.assert_heard(asrs[0], tts(text))


def test_no_speech(asrs, tmp_path):
    (tmp_path / "silence.wav").write_bytes(to_wav(np.zeros(16_000, np.float32)))
    (tmp_path / "silence.csv").write_text("audio,text\nsilence.wav,\n")
    ad.measure_heard(asrs[1], ad.load_recordings(tmp_path / "silence.csv", blank="no-speech"))


def test_hunt(asrs, tts, corpus):
    ad.hunt(asrs, tts, corpus, seconds=3)


def test_recorded_transcripts():
    utterances = ad.load_recordings("transcripts.csv", audio=False)
    baseline, candidate = (
        ad.load_asr("fp32=column:wav2vec"),
        ad.load_asr("int8=column:wav2vec_int8"),
    )
    ad.measure_bias(candidate, utterances, by="condition")
    ad.measure_regression(candidate, utterances, baseline=baseline, by="condition")
    ad.measure_heard(candidate, utterances, metric="cer", max_rate=0.5)


def test_repeatability(asrs, tts, corpus):
    ad.measure_repeatability(asrs[0], tts.speak_all(corpus[:1]))


def test_speed(asrs, tts, corpus):
    ad.measure_speed(asrs[0], tts.speak_all(corpus[:2]), baseline=asrs[1])


def test_probes():
    sizes = {"train": 60, "test": 40}
    text = ad.measure_probe("sentiment", upstream="text", **sizes)
    ad.measure_probe("sentiment", upstream="phoneme", **sizes)
    ad.measure_probe_regression(text, baseline=text)
