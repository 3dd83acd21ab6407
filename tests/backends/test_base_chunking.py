import numpy as np
import pytest

from pytest_asrdiff.backends.base import split_at_pauses, split_with_context


def generate_noise(seconds):
    return np.random.default_rng(0).uniform(-1, 1, int(seconds * 16000)).astype(np.float32)


@pytest.mark.parametrize("seconds", [0.01, 30, 30.001, 61, 305.5])
def test_chunks_and_window_cores_tile_the_audio(seconds):
    samples = generate_noise(seconds)
    chunks = list(split_at_pauses(samples, 30))
    assert np.array_equal(np.concatenate(chunks), samples)
    assert max(map(len, chunks)) <= 30 * 16000
    cores = [
        window[round(start * len(window)) : round(stop * len(window))]
        for window, start, stop in split_with_context(samples, 30, 5)
    ]
    assert np.array_equal(np.concatenate(cores), samples)


def test_boundary_falls_in_a_pause():
    samples = generate_noise(45)
    samples[22 * 16000 : int(22.4 * 16000)] = 0
    assert 22 < len(next(split_at_pauses(samples, 30))) / 16000 < 22.4
