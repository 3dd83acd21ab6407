import shutil

import pytest

from pytest_asrdiff.errors import BackendError, SettingError

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not on PATH")


@needs_espeak
@pytest.mark.models
@pytest.mark.parametrize(
    "spec", ["espeak", "cmd:espeak-ng --stdout", "cmd:espeak-ng -w {audio} {text}"]
)
def test_speech_is_intelligible(load_backend, real_models, spec):
    hypothesis = real_models.asr(
        load_backend("tts", spec)("--help me to open the window in the morning")
    )
    assert "MORNING" in hypothesis


@needs_espeak
def test_markup_is_not_interpreted(make_session):
    tts = make_session().load_tts("espeak")
    assert tts("The [[kitchen]] door").audio.digest == tts("The ((kitchen)) door").audio.digest
    assert tts('Wait <break time="30s"/> here').audio.seconds < 10
    assert tts("Pay $1.50").audio.digest == tts("Pay one dollar and fifty cents").audio.digest


@needs_espeak
@pytest.mark.parametrize(
    ("language", "voice"), [("de-AT", "de"), ("en_US", "en-us"), ("en", "en-gb"), ("no", "nb")]
)
def test_default_voice_follows_the_language(make_session, language, voice):
    session = make_session(language=language)
    default, named, variant = (
        session.load_tts(spec) for spec in ("espeak", f"espeak:{voice}", f"espeak:{voice}+f3")
    )
    assert default.description == named.description
    assert default("Hallo").audio.digest != variant("Hallo").audio.digest


@needs_espeak
def test_plan_flags_a_voice_of_another_language(make_session):
    assert "--asr-language=en" in make_session().load_tts("espeak:de").description.title
    assert "--asr-language" not in make_session().load_tts("espeak:en-us").description.title


@needs_espeak
@pytest.mark.parametrize("voice", ["nope", "en-xx", "en-us+nope", "--help"])
def test_unknown_voice_is_rejected(make_session, voice):
    with pytest.raises(SettingError, match="espeak-ng --voices"):
        make_session().load_tts(f"espeak:{voice}")


def test_missing_program_names_the_fix(make_session, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="apt install espeak-ng"):
        make_session().load_tts("espeak")
