"""Properties of all perturbations: labels, recipes, laziness, seeds and strategies."""

from functools import partial

import numpy as np
import pytest
from hypothesis import find, given, settings

from pytest_asrdiff import perturb, score
from pytest_asrdiff.audio.noise import generate_background
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.property_testing import audio_strategies as strategies
from pytest_asrdiff.runtime.context import session_providers
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.types import ArrayAudio, Utterance, to_wav

SIGNAL = generate_background("white", 0.5)


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(strategies.perturbations(max_steps=3))
def test_chain_is_deterministic_and_predicts_length(chain):
    for signal in (SIGNAL[:160].copy(), SIGNAL.copy(), np.zeros(160, "f4")):
        original, audio = signal.copy(), chain(ArrayAudio(signal))
        perturbed = chain(signal)
        assert perturbed.dtype == np.float32 and np.abs(perturbed).max() <= 1
        assert np.array_equal(perturbed, audio.samples()) and np.array_equal(signal, original)
        assert audio.seconds == len(perturbed) / 16000


def test_equality_follows_canonical_label():
    chain = perturb.noise(10.0, "pink") | perturb.telephone()
    assert str(chain) == "noise(snr=10, kind='pink') | telephone()"
    assert len({chain, perturb.noise(10, kind="pink") | perturb.telephone()}) == 1
    assert perturb.codec("mp3", 32) == perturb.codec(32, name="mp3") != perturb.codec(32)


@pytest.mark.parametrize(
    ("perturbation", "label"),
    [
        (perturb.noise(5, "white", seed=2), "noise(snr=5, seed=2)"),
        (perturb.gain(np.float32(-2.5)), "gain(db=-2.5)"),
        (perturb.clipping(0.1), "clipping(share=0.1)"),
        (perturb.speed(2.0, keep_pitch=False), "speed(factor=2, keep_pitch=False)"),
        (perturb.reverb(0.3), "reverb(rt60=0.3)"),
        (perturb.silence(), "silence(before=0)"),
        (perturb.silence(after=1), "silence(after=1)"),
        (perturb.telephone(landline=True), "telephone(landline=True)"),
        (perturb.codec(16), "codec(name='opus', bitrate=16)"),
        (perturb.packet_loss(0.1, burst=3), "packet_loss(rate=0.1, burst=3)"),
    ],
)
def test_labels_match_those_stored_in_baselines(perturbation, label):
    assert str(perturbation) == label


def test_noise_is_independent_across_signals_seeds_and_steps():
    noise = perturb.noise(10)
    noisy = noise(SIGNAL)
    residuals = [
        noisy - SIGNAL,
        noise(-SIGNAL) + SIGNAL,
        perturb.noise(10, seed=1)(SIGNAL) - SIGNAL,
    ]
    residuals.append((noise | noise)(SIGNAL) - noisy)
    assert np.abs(np.corrcoef(residuals) - np.eye(4)).max() < 0.06


def test_perturbed_utterance_changes_dataset_without_decoding():
    class UndecodableAudio(ArrayAudio):
        def samples(self):
            raise AssertionError("decoded")

    make_utterance = partial(
        Utterance, id="a", text="hi", dataset="recordings", source_location="row 1", speaker="s"
    )
    perturbed = perturb.gain(3)(make_utterance(audio=UndecodableAudio(SIGNAL)))
    assert (perturbed.dataset, perturbed.speaker) == ("recordings under gain(db=3)", "s")
    assert perturbed.audio.digest != perturb.gain(4)(UndecodableAudio(SIGNAL)).digest
    with pytest.raises(DataError, match="row 1 has no audio"):
        perturb.gain(3)(make_utterance(audio=None))


def test_noise_files_are_identified_by_content(tmp_path):
    (file := tmp_path / "hum.WAV").write_bytes(to_wav(SIGNAL))
    (tmp_path / "._hum.wav").write_text("not audio")
    first = perturb.noise(5, files=tmp_path)
    assert first.recipe == perturb.noise(5, files=[str(file)]).recipe
    assert not np.array_equal(first(SIGNAL), SIGNAL)
    file.write_bytes(to_wav(-SIGNAL))
    second = perturb.noise(5, files=tmp_path)
    assert first != second and first.recipe != second.recipe


def test_custom_recipe_is_stable_only_with_version():
    def make_scaler(level, **options):
        return perturb.custom(lambda samples: samples * level, name="scale", **options)

    assert perturb.custom(np.flip).recipe != perturb.custom(np.flip).recipe
    assert (
        make_scaler(2, version="1").recipe
        == make_scaler(2, version="1").recipe
        != make_scaler(2, version="2").recipe
    )
    assert make_scaler(2, version="1").recipe != make_scaler(3, version="1").recipe
    assert make_scaler(2) != make_scaler(3)
    assert np.array_equal(make_scaler(2)(SIGNAL), SIGNAL * 2)
    with pytest.raises(DataError, match="no usable audio"):
        make_scaler(np.nan)(SIGNAL)


@pytest.mark.parametrize(
    "name", ["noise", "gain", "clipping", "speed", "reverb", "silence", "codec", "packet_loss"]
)
@pytest.mark.parametrize("level", [float("nan"), 1e9, -1e9, "10", None, True])
def test_invalid_severity_is_rejected(name, level):
    with pytest.raises(SettingError, match=name):
        getattr(perturb, name)(level)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (strategies.noises(), perturb.noise(40)),
        (strategies.speeds(), perturb.speed(1)),
        (strategies.codecs(), perturb.codec("opus", 64)),
        (strategies.reverbs(), perturb.reverb(0.1)),
        (strategies.perturbations(), perturb.gain(0)),
    ],
)
def test_strategies_shrink_to_lowest_severity(strategy, expected):
    assert find(strategy, lambda _: True, settings=settings(database=None)) == expected


@pytest.mark.models
def test_real_model_tolerates_mild_perturbation_but_not_loud_babble(make_session, model_cache):
    session = Session(make_session(cache=str(model_cache)).settings)
    session_providers.append(lambda: session)
    try:
        asr = session.load_asr("wav2vec")
        utterance = session.voices["piper"]("Please open the window in the morning.")
        mild = perturb.speed(1.1) | perturb.noise(30, "babble") | perturb.telephone()
        assert score(utterance.text, asr(mild(utterance))).errors <= 1
        assert score(utterance.text, asr(perturb.noise(-10, "babble")(utterance))).errors >= 4
    finally:
        session_providers.pop()
