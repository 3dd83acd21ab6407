"""Verdicts on speed, with a clock that the fake ASRs advance."""

import fakes
import pytest

import pytest_asrdiff as ad


@pytest.fixture
def compare_speed(make_session, monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setattr("pytest_asrdiff.runtime.asr.perf_counter", lambda: clock[0])
    session = make_session()

    def load_timed_asr(label, seconds):
        def transcribe(samples):
            clock[0] += seconds(len(calls)) if label in calls else 100  # the first call is slow
            calls.append(label)
            return ""

        return session.load_asr(transcribe, label)

    def compare_speed(seconds, utterance_count=8):
        utterances = session.load_tts(fakes.voice).speak_all(
            f"utterance {n}" for n in range(utterance_count)
        )
        result = ad.measure_speed(
            load_timed_asr("n", seconds), utterances, baseline=load_timed_asr("o", lambda _: 1)
        )
        return result, "".join(calls)

    return compare_speed


def test_calls_are_interleaved_after_a_warm_up(compare_speed):
    result, calls = compare_speed(lambda call: 1.1)
    assert (result.verdict, result.ratio) == ("pass", pytest.approx(1.1))
    assert calls == "no" + "noon" * 4


@pytest.mark.parametrize(
    ("seconds", "utterance_count", "verdict"),
    [
        (lambda c: 1.5, 8, "fail"),
        (lambda c: c % 3, 8, "inconclusive"),
        (lambda c: 1, 2, "inconclusive"),
    ],
)
def test_verdicts(compare_speed, seconds, utterance_count, verdict):
    assert compare_speed(seconds, utterance_count)[0].verdict == verdict
