"""Run with: pytest examples/test_properties.py --asr=wav2vec,whisper"""

from hypothesis import given

import pytest_asrdiff as ad
from pytest_asrdiff import strategies as speech


@ad.speech_settings(max_examples=30, max_failure_rate=0.4)
@given(case=speech.transformed(speech.sentences(), "plurality"))
def test_plurals(asr, tts, case):
    """Correctly recognized words stay correct when a noun's number changes."""
    ad.assert_metamorphic(asr, tts, case)


@ad.speech_settings(max_examples=10, max_failure_rate=0.5)
@given(text=speech.templates("Set a timer for {number} {unit}.", unit=["minutes", "seconds"]))
def test_timers(asr, tts, text):
    """Digits and words score alike, so each ASR may write the number its own way."""
    ad.assert_heard(asr, tts(text))
