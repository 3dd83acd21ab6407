"""Each perturbation, checked by measuring the signal that it returns."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.signal import correlate, welch

from pytest_asrdiff import perturb
from pytest_asrdiff.audio.noise import generate_background
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.types import ArrayAudio, from_wav, to_wav

PINK_NOISE = generate_background("pink", 4, level_db=-20, seed=1)


def make_tone(frequency, seconds=1.0, level=0.3):
    return (level * np.sin(2 * np.pi * frequency * np.arange(seconds * 16000) / 16000)).astype("f4")


def measure_db(samples):
    return 10 * np.log10(np.mean(np.square(samples, dtype=float)))


def measure_pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples)


@pytest.mark.parametrize("kind", ["white", "pink", "babble", None])
@pytest.mark.parametrize("seconds", [0.01, 2])
@pytest.mark.parametrize("level", [1e-4, 0.3, 1])
def test_noise_has_requested_snr(kind, seconds, level):
    signal = make_tone(440, seconds, level)
    files = None if kind in ("white", "pink") else ArrayAudio(np.pad(PINK_NOISE[:4000], 30000))
    for snr in (-20, -5, 0, 10, 60):
        noisy = perturb.noise(snr, kind, files=files)(signal)
        assert measure_db(signal) - measure_db(noisy - signal) == pytest.approx(snr, abs=0.01)


def test_loud_signal_keeps_snr_after_wav_round_trip():
    signal = make_tone(440, level=0.99)
    decoded = from_wav(to_wav(perturb.noise(5)(ArrayAudio(signal)).samples()))
    assert measure_db(signal) - measure_db(decoded - signal) == pytest.approx(5, abs=0.01)
    decoded = from_wav(to_wav(perturb.noise(-10)(ArrayAudio(signal)).samples()))
    speech = signal * (decoded @ signal) / (signal @ signal)
    assert measure_db(speech) - measure_db(decoded - speech) == pytest.approx(-10, abs=0.7)


def test_silence_has_no_snr():
    assert not perturb.noise(0)(generate_background("silence", 1)).any()
    with pytest.raises(DataError, match="is silent"):
        perturb.noise(0, files=ArrayAudio(np.zeros(99)))(PINK_NOISE)


@pytest.mark.parametrize(("kind", "per_octave"), [("white", 0), ("pink", -3.01)])
def test_noise_spectral_slope(kind, per_octave):
    noise = generate_background(kind, 10, level_db=-26)
    frequency, power = (values[10:-10] for values in welch(noise, 16000, nperseg=2048))
    slope = np.polyfit(np.log2(frequency), 10 * np.log10(power), 1)[0]
    assert (slope, measure_db(noise)) == pytest.approx((per_octave, -26), abs=0.1)


def test_babble_mixes_six_talkers():
    residual = (
        perturb.noise(0, "babble", files=ArrayAudio(make_tone(1000)))(PINK_NOISE) - PINK_NOISE
    )
    frequency, power = welch(residual, 16000, nperseg=800)
    assert list(frequency[power > power.max() / 2]) == [860, 920, 980, 1040, 1100, 1160]


def test_gain_clipping_and_silence():
    assert measure_db(perturb.gain(-7)(PINK_NOISE)) - measure_db(PINK_NOISE) == pytest.approx(
        -7, abs=0.001
    )
    assert perturb.gain(40)(PINK_NOISE).max() == 1
    assert np.mean(perturb.clipping(0.2)(PINK_NOISE) != PINK_NOISE) == pytest.approx(0.2, abs=0.001)
    assert np.array_equal(perturb.silence(0.5, 1)(PINK_NOISE), np.pad(PINK_NOISE, (8000, 16000)))


@pytest.mark.parametrize("factor", [0.3, 0.8, 1.25, 3])
@pytest.mark.parametrize("keep_pitch", [True, False])
def test_speed_changes_length_and_pitch(factor, keep_pitch):
    output = perturb.speed(factor, keep_pitch=keep_pitch)(make_tone(400, 3))
    assert len(output) == round(48000 / factor)
    assert measure_pitch(output) == pytest.approx(400 if keep_pitch else 400 * factor, rel=0.01)
    assert measure_db(output[-len(output) // 10 :]) == pytest.approx(
        measure_db(make_tone(400)), abs=2
    )


@pytest.mark.parametrize("rt60", [0.2, 0.6, 2])
def test_reverb_rt60_matches_schroeder_integration(rt60):
    tail = perturb.reverb(rt60)(np.pad([0.5], (0, 48000)))[1 : int(rt60 * 16000)].astype(float)
    decay = 10 * np.log10(np.cumsum(tail[::-1] ** 2)[::-1] / (tail @ tail))
    (fitted,) = np.nonzero((decay < -5) & (decay > -35))
    assert -60 / np.polyfit(fitted / 16000, decay[fitted], 1)[0] == pytest.approx(rt60, rel=0.05)


def test_telephone_band_and_companding():
    assert measure_db(perturb.telephone()(make_tone(5000))) + 30 < measure_db(
        perturb.telephone()(make_tone(200))
    )
    landline = perturb.telephone(landline=True)
    for frequency in (100, 200, 3600, 5000):
        assert measure_db(landline(make_tone(frequency))) < measure_db(make_tone(frequency)) - 30
    for signal in (make_tone(407), make_tone(1013, level=0.03), make_tone(3211)):
        assert 30 < measure_db(signal) - measure_db((landline(signal) - signal)[800:-800]) < 45


@pytest.mark.parametrize("name", ["mp3", "opus", "aac"])
def test_codecs_are_aligned_and_lossy(name):
    low_rate, high_rate = (perturb.codec(name, bitrate)(PINK_NOISE) for bitrate in (16, 64))
    assert len(low_rate) == len(high_rate) == len(PINK_NOISE)
    assert correlate(high_rate, PINK_NOISE).argmax() == len(PINK_NOISE) - 1
    assert (
        measure_db(high_rate - PINK_NOISE) + 3
        < measure_db(low_rate - PINK_NOISE)
        < measure_db(PINK_NOISE)
    )


@pytest.mark.parametrize("burst", [1, 5])
def test_packet_loss_zeroes_whole_bursts(burst):
    is_lost = (perturb.packet_loss(0.2, burst=burst)(PINK_NOISE) != PINK_NOISE).reshape(
        -1, 320 * burst
    )
    assert is_lost.mean() == is_lost.all(axis=1).mean() == 0.2


def test_pink_noise_imports_no_scipy():
    """The silence check generates it in every run, even one that is fully cached."""
    program = (
        "import sys; from pytest_asrdiff.audio.noise import generate_background;"
        "generate_background('pink', 1); print('scipy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
