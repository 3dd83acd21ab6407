from pathlib import Path

import pytest
import real_faults

import pytest_asrdiff as ad
from pytest_asrdiff.checks.robustness import check_robustness

pytestmark = pytest.mark.models


@pytest.fixture
def session(make_session, model_cache):
    return make_session(cache=str(model_cache))


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("sound", "pass"), ("truncate_at_3_s", "fail"), ("delete_30_to_60_s", "fail")],
)
def test_concatenation_detects_a_model_that_truncates_long_audio(
    session, monkeypatch, fault, verdict
):
    model = session.load_asr("wav2vec")
    monkeypatch.setattr(real_faults, "_load_model", lambda: model)
    asr, tts = session.load_asr(getattr(real_faults, fault)), session.load_tts("piper")
    _, concatenation, _ = check_robustness(
        asr, tts.speak_all(session.corpus), ad.perturb.gain(0), max_increase=0.15
    )
    assert concatenation.verdict == verdict


def test_whispers_text_on_silence_is_reported_with_its_audio(session):
    findings = ad.measure_silence(session.load_asr("whisper")).findings
    assert findings[0].words == ("you",)
    assert Path(findings[0].audio).is_file()


def test_wer_increases_as_snr_falls(session):
    utterances = session.load_tts("piper").speak_all(session.corpus[:4])
    curve = ad.sweep(session.load_asr("wav2vec"), utterances, ad.perturb.noise, [30, -5])
    assert curve[30].delta < 0.1 < 0.3 < curve[-5].delta
