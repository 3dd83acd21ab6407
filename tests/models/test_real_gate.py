import numpy as np
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.checks.baseline import compute_spectral_fingerprint, is_same_spectrum

pytestmark = pytest.mark.models


def test_baseline_of_real_speech_gates_a_real_fault(project, model_cache):
    project.write_file("phrases.txt", "Turn off the kitchen lights.")

    def run_gate(spec, *args):
        flags = ["--asr-baseline=asr.json", "--asr-phrases=phrases.txt", "--asr-limit=20"]
        flags.append(f"--asr-cache={model_cache}")
        return project.run(f"--asr=prod={spec}", *flags, *args, fake_voices=False, subprocess=True)

    run_gate("wav2vec", "--asr-update").assert_outcomes(passed=2)
    run_gate("wav2vec").assert_outcomes(passed=2)
    run_gate("py:real_faults:delete_last_word").assert_outcomes(failed=2)


def test_spectral_fingerprint_separates_voices_and_ignores_rounding(make_session, model_cache):
    session = make_session(cache=str(model_cache))
    voices = [session.load_tts(spec) for spec in ("piper", "piper:en_US-john-medium")]
    for text in ("Stop.", "Where did I park the car?"):
        first, second = (voice(text).audio.samples() for voice in voices)
        noise = np.random.default_rng(0).integers(-2, 3, len(first)) / 32768
        assert is_same_spectrum(
            compute_spectral_fingerprint(first), compute_spectral_fingerprint(first + noise)
        )
        assert not is_same_spectrum(
            compute_spectral_fingerprint(first), compute_spectral_fingerprint(second)
        )


def test_speed_is_measured_on_real_calls_even_when_cached(make_session, model_cache):
    session = make_session(cache=str(model_cache))
    asr, utterances = (
        session.load_asr("wav2vec"),
        session.load_tts("piper").speak_all(["Stop.", "Go."]),
    )
    asr.transcribe_all(utterances)
    session.take_log()
    assert ad.measure_speed(asr, utterances, baseline=asr).ratio > 0
    assert len(session.log.calls) == 4
