"""ASRs that inject a fault into a real model: $FAULTY_MODEL, or wav2vec by default."""

import functools
import os

import numpy as np
import soxr

import pytest_asrdiff as ad


@functools.cache
def _load_model():
    return ad.load_asr(os.environ.get("FAULTY_MODEL", "wav2vec"))


def sound(samples):
    return _load_model().transcribe(samples)


def empty(samples):
    return sound(samples)[:0]


def delete_last_word(samples):
    return sound(samples).rpartition(" ")[0]


def resample_to_8_khz(samples):
    return sound(soxr.resample(samples, 16000, 8000))


def append_phrase(samples):
    return sound(samples) + " thanks for watching"


def truncate_at_3_s(samples):
    return sound(samples[: 3 * 16000])


def delete_30_to_60_s(samples):
    return sound(np.delete(samples, slice(30 * 16000, 60 * 16000)))
