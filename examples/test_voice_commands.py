"""Run with: pytest examples/test_voice_commands.py --asr=wav2vec,whisper"""

import pytest

import pytest_asrdiff as ad


@pytest.mark.parametrize("command", ["Turn off the kitchen lights.", "Set a timer for 10 minutes."])
def test_command(asr, tts, command):
    """Runs once for each ASR and voice. Every word must be recognised."""
    ad.assert_heard(asr, tts(command))


def test_keeps_up(asrs, tts, corpus):
    """No ASR may have errors on over 10% of the words where another ASR is correct."""
    ad.assert_agree(asrs, tts.speak_all(corpus), max_failure_rate=0.10)
