import itertools
import re
from pathlib import Path

import fakes
import numpy as np
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.checks.robustness import Repeatability, check_robustness
from pytest_asrdiff.types import to_wav

TEXTS = ["one small step", "a giant leap", "for all of us", "over the moon"]


def truncate_by(count):
    return ad.perturb.custom(lambda samples: samples[:-count], name=f"cut{count}")


def transcribe_segments(samples):
    """Transcribe fake speech that contains pauses."""
    edges = np.flatnonzero(np.diff(np.r_[0, samples != 0, 0]))
    return " ".join(fakes.perfect(samples[start:end]) for start, end in edges.reshape(-1, 2))


@pytest.fixture
def utterances():
    return ad.load_tts(fakes.voice).speak_all(TEXTS)


def test_the_increase_is_pooled_and_limited(utterances):
    asr = ad.load_asr(fakes.make_replacing_asr("giant", "gent"))
    result = ad.assert_invariant(asr, utterances, under=truncate_by(1), max_increase=0.31)
    assert (result.clean_wer, result.wer, result.delta) == (1 / 13, 5 / 13, 4 / 13)
    assert [evaluation.dataset_name for evaluation in result.evaluations] == [
        "custom",
        f"custom under {result.row.under}",
    ]
    with pytest.raises(ad.CheckFailed, match=r"7.7% -> 38.5%") as failure:
        ad.assert_invariant(asr, utterances, under=truncate_by(1), max_increase=0.30)
    perturbed_path = Path(re.findall(r"audio: (.*)", str(failure.value))[1])
    assert ad.load_asr(fakes.perfect)(perturbed_path) in [text[:-1] for text in TEXTS]


@pytest.mark.parametrize("is_unlabelled", [False, True])
def test_empty_hypotheses_are_inconclusive(utterances, is_unlabelled):
    asr, speech = (
        ad.load_asr(fakes.empty),
        [u.audio.samples() for u in utterances] if is_unlabelled else utterances,
    )
    results = [
        ad.measure_invariance(asr, speech, under=truncate_by(1)),
        ad.measure_joining(asr, speech),
        ad.measure_repeatability(asr, speech),
    ]
    assert {(r.verdict, r.reason) for r in results} == {("inconclusive", "unrecognized_speech")}


def test_unlabelled_audio_is_its_own_reference_and_enters_no_score(utterances):
    paths = [utterance.audio.path for utterance in utterances]
    result = ad.measure_invariance(ad.load_asr(fakes.substitute_words), paths, under=truncate_by(1))
    assert (result.verdict, result.clean_wer, result.delta) == ("fail", 0, 4 / 13)
    assert not list(result.evaluations)


def test_a_sweep_gives_wer_by_level(utterances):
    curve = ad.sweep(
        ad.load_asr(fakes.perfect), utterances, truncate_by, np.array([1, 7]), name="cut"
    )
    assert {level: point.wer for level, point in curve.items()} == {1: 4 / 13, 7: 9 / 13}
    assert (curve[7].row.curve, curve[7].row.level) == ("cut", 7)


def test_joined_utterances_give_all_their_texts(utterances):
    ad.assert_joinable(
        ad.load_asr(transcribe_segments), [utterance.audio.samples() for utterance in utterances]
    )
    result = ad.measure_joining(ad.load_asr(lambda x: transcribe_segments(x[:1000])), utterances)
    assert (result.reason, result.delta) == ("over_limit", 10 / 13)
    assert "truncated" in result.message


def test_words_on_silence_are_findings_with_their_audio():
    ad.assert_silent(ad.load_asr(lambda samples: " ... "))
    result = ad.measure_silence(ad.load_asr(lambda samples: "" if samples.any() else "you"))
    (finding,) = result.findings
    assert (result.verdict, finding.words, finding.origin) == ("fail", ("you",), "silence")
    assert Path(finding.audio).read_bytes().startswith(b"RIFF")


def test_repeatability_bypasses_the_cache(utterances):
    ad.assert_repeatable(ad.load_asr(fakes.perfect), utterances)
    calls = itertools.count()
    asr = ad.load_asr(lambda samples: "later" if next(calls) > 1 else "first")
    asr.transcribe(utterances[0])
    with pytest.raises(ad.CheckFailed, match='"first", and then "later"') as failure:
        ad.assert_repeatable(asr, utterances[0])
    result = failure.value.result
    assert (result.reason, result.differing_count, result.utterance_count) == ("over_limit", 1, 1)
    assert result.rows == [Repeatability(asr.label, 1, 1, "fail")]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            lambda asr, speech: ad.measure_invariance(asr, speech, under=ad.perturb.telephone),
            "under=",
        ),
        (
            lambda asr, speech: ad.measure_invariance(
                asr, speech, under=truncate_by(1), max_increase=15
            ),
            "max_increase=15",
        ),
        (lambda asr, speech: ad.measure_invariance(asr, [], under=truncate_by(1)), "no utterances"),
        (lambda asr, speech: ad.sweep(asr, speech, ad.perturb.noise, []), "levels="),
        (lambda asr, speech: ad.sweep(asr, speech, ad.perturb.noise(3), [1]), "perturb.noise"),
        (lambda asr, speech: ad.measure_joining(asr, speech[0]), "two or more"),
        (lambda asr, speech: ad.measure_silence(asr, speech), "without speech"),
    ],
)
def test_bad_arguments_are_rejected(utterances, call, expected):
    with pytest.raises(ad.AsrdiffError, match=expected):
        call(ad.load_asr(fakes.perfect), utterances)


def test_a_baseline_keeps_clean_and_perturbed_speech_apart(project):
    project.write_file(
        "test_gate.py",
        "import pytest_asrdiff as ad\n"
        "cut = ad.perturb.custom(lambda samples: samples[:-3], name='cut', version='1')\n"
        "def test_gate(asr, tts, corpus, asr_baseline):\n"
        "    clean = tts.speak_all(corpus)\n"
        "    for speech in (clean, list(map(cut, clean))):\n"
        "        ad.assert_no_regression(asr, speech, baseline=asr_baseline)\n",
    )
    arguments = ["--asr=py:fakes:perfect", "--asr-baseline=asr.json"]
    assert project.run(*arguments, "--asr-update").ret == 0
    _, report = project.run_with_report(*arguments)
    assert [(gate["delta"], gate["wer"] > 0) for gate in report["gates"]] == [(0, False), (0, True)]


@pytest.mark.parametrize(
    ("reference", "degraded_text", "flags", "exit_code"),
    [
        ("open the door", "open the floor", [], 0),
        ("open the door", "open the floor", ["--asr-max-increase=0.15"], 1),
        ("open the door", "", [], 1),
        ("", "", [], 0),
        ("", "thank you", ["--asr-max-increase=0.15"], 1),
    ],
)
def test_built_in_robustness_on_two_recordings(project, reference, degraded_text, flags, exit_code):
    """The ASR is right on a 6 kHz tone, which the telephone channel removes."""
    tone = 0.3 * np.sin(2 * np.pi * 6000 * np.arange(16000) / 16000)
    for index in range(2):
        project.write_file(f"{index}.wav", to_wav((tone / (index + 1)).astype(np.float32)))
    project.write_file("data.csv", f"audio,text\n0.wav,{reference}\n1.wav,{reference}\n")
    project.write_file(
        "tonal.py",
        "import numpy as np\n"
        "def transcribe(samples):\n"
        "    spectrum = abs(np.fft.rfft(samples))\n"
        "    is_clean = spectrum.argmax() > 0.7 * len(spectrum) and spectrum.max() > 100\n"
        f"    return {reference + ' '!r} * (len(samples) // 16000) if is_clean else "
        f"{degraded_text!r}\n",
    )
    arguments = [
        "--asr=py:tonal:transcribe",
        "--asr-data=data.csv",
        "--asr-blank=no-speech",
        *flags,
    ]
    result, report = project.run_with_report(*arguments, relations=True)
    assert (result.ret, report["complete"]) == (exit_code, True)
    if reference and not exit_code:  # The increase over the default limit is not significant.
        _, report = project.run_with_report(*arguments, "-k", "robustness", relations=True)
        assert report["outcome"]["measured_only"]


@pytest.mark.parametrize(
    ("loops_on", "ignore_loops", "verdict"),
    [("moo", False, "fail"), ("moo", True, "pass"), ("", True, "fail")],
)
def test_ignore_loops_tolerates_one_looping_utterance(utterances, loops_on, ignore_loops, verdict):
    def transcribe(samples):
        text = transcribe_segments(samples)
        return text + " again" * 20 * (text not in TEXTS and text.endswith(loops_on))

    channel = ad.perturb.custom(
        lambda samples: samples[:-1] if len(samples) == 14 or not loops_on else samples, name="line"
    )
    results = check_robustness(
        ad.load_asr(transcribe), utterances, channel, max_increase=0.35, ignore_loops=ignore_loops
    )
    assert next(results).verdict == verdict
