"""The accuracy check with metrics other than WER, and its reason codes."""

import re

import fakes
import jiwer
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.checks.accuracy import MetricScore
from pytest_asrdiff.errors import DataError, SettingError

SENTENCE_ERROR_RATE = ad.Metric("ser", lambda _, transcript: (transcript.score.errors > 0, 1))


@pytest.fixture
def measure_real(transcripts_path):
    """`measure_heard` on wav2vec's transcripts, which have a WER of 31.1%."""
    asr, utterances = ad.load_asr("column:wav2vec"), ad.load_recordings(transcripts_path)
    return lambda **options: ad.measure_heard(asr, utterances, **options)


def measure_fake(transcribe, texts, **options):
    utterances = ad.load_tts(fakes.voice).speak_all(texts)
    return ad.measure_heard(ad.load_asr(transcribe), utterances, **options)


def test_cer_matches_jiwer_and_is_limited_exactly(measure_real):
    result = measure_real(metric="cer", max_rate=None)
    references = [score.normalized_reference for score in result.scores]
    cer = jiwer.cer(references, [score.normalized_hypothesis for score in result.scores])
    assert result.rates == {"cer": pytest.approx(cer)}
    assert (result.reason, result.limit, result.counts.errors) == ("measured", "none", 672)
    (row,) = result.rows.select(MetricScore)
    assert row.interval[0] < row.value < row.interval[1]
    assert measure_real(metric="cer", max_rate=row.value).reason == "within_limit"
    assert measure_real(metric="CER", max_rate=row.value - 1e-9).reason == "over_limit"


def test_wer_as_a_metric_equals_the_built_in_wer(measure_real):
    result = measure_real(metric="wer", max_rate=0.5)
    (row,) = result.rows.select(MetricScore)
    assert (row.errors, row.value, row.interval) == (672, result.wer, result.interval)


@pytest.mark.parametrize(
    ("options", "reason", "leading_metric"),
    [
        ({}, "over_limit", "CER"),
        ({"max_rate": 0.3}, "within_limit", "CER"),
        ({"max_rate": 0.3, "max_wer": 0.3}, "over_limit", "WER"),
        ({"max_rate": 0.01, "max_wer": 0.4}, "over_limit", "CER"),
        ({"max_rate": None, "max_wer": 0.4}, "within_limit", "WER"),
    ],
)
def test_each_limit_applies_and_the_deciding_one_leads(
    measure_real, options, reason, leading_metric
):
    result = measure_real(metric="cer", **options)
    assert (result.reason, result.limit) == (reason, "explicit")
    assert re.search("[CW]ER", result.message)[0] == leading_metric
    assert result.message.count("transcript:") == (0 if result else 3)


def test_a_failure_shows_the_errors_of_the_metric():
    texts = ["the kitchen kitchen kitchen", "take 15 tablets"]
    result = measure_fake(lambda x: fakes.kitten(x).replace("15", "50"), texts, metric="numbers")
    assert (result.reason, result.rates) == ("over_limit", {"numbers": 1})
    assert '"fifteen" -> "fifty"' in result.message
    assert "kitten" not in result.message


def test_a_custom_metric_is_pooled():
    result = measure_fake(fakes.kitten, ["the kitchen", "the hall"], metric=SENTENCE_ERROR_RATE)
    assert (result.reason, result.rates) == ("over_limit", {"ser": 0.5})


def test_only_a_wer_limit_overrides_a_recognition_failure():
    texts = ["open the front door", "close the back window", "play some music"]
    result = measure_fake(fakes.empty, texts, metric="hallucinations")
    assert (result.reason, result.rates) == ("recognition_failure", {"hallucinations": 0})
    assert measure_fake(fakes.empty, texts, metric="hallucinations", max_wer=1)


def test_a_metric_is_limited_for_each_token_unit():
    texts = ["please open the front door now", "打开前门"]
    result = measure_fake(fakes.make_replacing_asr("前", "后"), texts, metric="cer", max_rate=0.2)
    rates = {unit: part.rates["cer"] for unit, part in result.by_token_unit.items()}
    assert (result.reason, rates) == ("over_limit", {"words": 0, "characters": 0.25})
    with pytest.raises(DataError, match="by_token_unit"):
        _ = result.rates


@pytest.mark.parametrize(
    ("options", "error_type", "expected"),
    [
        ({"metric": "cre"}, SettingError, "metric='cre'"),
        ({"metric": "cer", "max_rate": 5}, SettingError, "max_rate=5"),
        ({"metric": "cer", "max_rate": float("nan")}, SettingError, "max_rate=nan"),
        ({"max_rate": 0.1}, SettingError, "metric="),
        ({"metric": "numbers"}, DataError, "numbers"),
        ({"metric": ad.Metric("float", lambda *_: (0.5, 1))}, SettingError, "0.5"),
        ({"metric": ad.Metric("negative", lambda *_: (-1, 1))}, SettingError, "-1"),
        ({"metric": ad.Metric("raises", lambda *_: 1 / 0)}, SettingError, "ZeroDivisionError"),
    ],
)
def test_invalid_metric_options_are_rejected(options, error_type, expected):
    with pytest.raises(error_type, match=expected):
        measure_fake(fakes.perfect, ["open the door"], **options)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [("cer=30%", "within_limit"), ("cer=5%", "over_limit"), ("cer=5%,CER=30%", "over_limit")],
)
def test_max_rate_flag_limits_the_built_in_test(project, transcripts_path, limits, reason):
    flags = [f"--asr-data={transcripts_path}", "--asr=m=column:wav2vec", f"--asr-max-rate={limits}"]
    result, report = project.run_with_report(*flags)
    assert result.ret == (reason == "over_limit")
    assert [(check["reason"], check["limit"]) for check in report["checks"]] == [
        (reason, "explicit")
    ]
    (row,) = report["metrics"]
    assert (row["asr"], row["metric"]) == ("m", "cer")
    assert row["value"] == pytest.approx(row["errors"] / row["total"])


def test_max_rate_flag_imports_a_metric_and_reports_one_utterance(project):
    project.write_file("data.csv", "text,hyp\nopen the door,open the floor\n")
    project.write_file(
        "custom.py", "import pytest_asrdiff as ad\nHALF = ad.Metric('half', lambda *_: (1, 2))\n"
    )
    flags = ["--asr-data=data.csv", "--asr=m=column:hyp", "--asr-max-rate=py:custom:HALF=40%"]
    result, report = project.run_with_report(*flags)
    assert result.ret == 1
    assert [(row["metric"], row["value"]) for row in report["metrics"]] == [("half", 0.5)]
