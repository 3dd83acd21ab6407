"""Languages scored by word and by character are never pooled."""

import csv

import fakes
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.checks.bias.measurement import Bias
from pytest_asrdiff.checks.invariance import Invariance

DATA = ["--asr-data=data.csv", "--asr=m=column:hypothesis"]
WORDS, CHARACTERS = "recordings (words)", "recordings (characters)"
NOUNS = {
    "Bahnhof": "火车站",
    "Flughafen": "飞机场",
    "Markt": "市场",
    "Park": "公园",
    "Hafen": "港口",
}
TEMPLATES = [
    ("Wir fahren morgen früh zum {}.", "我们明天早上一起去{}。"),
    ("Wie komme ich am besten zum {}?", "请问从这里怎么走到{}。"),
]


@pytest.fixture
def write_data(project):
    """10 German and 10 Chinese references. Each Chinese hypothesis lacks 4 inner characters."""
    references = [("de", template.format(noun)) for template, _ in TEMPLATES for noun in NOUNS]
    references += [("zh-CN", t.format(noun)) for _, t in TEMPLATES for noun in NOUNS.values()]

    def write(*, has_language=True, start=0, extra_texts=()):
        rows = [
            {"text": text, "speaker": f"speaker{index}", "language": language}
            for index, (language, text) in enumerate(references)
        ]
        for row in rows:
            text = row["text"]
            row["hypothesis"] = text if row["language"] == "de" else text[0] + text[5:]
        rows += [{"text": text, "hypothesis": text, "language": "zh-CN"} for text in extra_texts]
        columns = ["text", "speaker", "hypothesis", *["language"] * has_language]
        with (project.path / "data.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows[start:])
        return ad.load_recordings(project.path / "data.csv")

    return write


@pytest.mark.parametrize("has_language", [True, False])
def test_each_unit_has_its_own_row_and_limit(project, write_data, has_language):
    write_data(has_language=has_language)
    _, report = project.run_with_report(*DATA, "--asr=other=column:speaker")
    scores = {row["set"]: row for row in report["scores"] if row["asr"] == "m"}
    assert {name: row["utterances"] for name, row in scores.items()} == {WORDS: 10, CHARACTERS: 10}
    assert scores[WORDS]["errors"] == 0
    assert {row["set"] for row in report["differentials"]} == {WORDS, CHARACTERS}
    cer = scores[CHARACTERS]["wer"]
    # The pooled rate would be within this limit.
    assert project.run(*DATA, f"--asr-max-wer={cer - 0.01}").ret == 1
    assert project.run(*DATA, f"--asr-max-wer={cer + 0.01}").ret == 0


@pytest.mark.parametrize("has_language", [True, False])
def test_latin_outliers_and_code_switching_stay_in_one_set(project, write_data, has_language):
    extra_texts = ["Thank you", "我们 review the quarterly report"]
    write_data(has_language=has_language, start=10, extra_texts=extra_texts)
    _, report = project.run_with_report(*DATA)
    assert [(row["set"], row["utterances"]) for row in report["scores"]] == [("recordings", 12)]


def test_tests_of_single_utterances_are_not_pooled_in_the_report(project, write_data):
    write_data()
    project.write_file(
        "test_each.py",
        "import pytest_asrdiff as ad\n"
        "def test_each(asr, recordings):\n"
        "    for utterance in recordings: ad.measure_heard(asr, utterance)\n",
    )
    _, report = project.run_with_report(*DATA)
    assert {row["set"]: row["utterances"] for row in report["scores"]} == {
        WORDS: 10,
        CHARACTERS: 10,
    }


def test_a_result_has_no_pooled_rate_and_bias_compares_no_wer_with_a_cer(write_data):
    asr, data = ad.load_asr("column:hypothesis"), write_data()
    result = ad.measure_heard(asr, data)
    assert {unit: part.verdict for unit, part in result.by_token_unit.items()} == {
        "words": "pass",
        "characters": "fail",
    }
    with pytest.raises(ad.AsrdiffError, match="by_token_unit"):
        _ = result.wer
    bias = ad.measure_bias(asr, data, by="language")
    assert (bias.verdict, bias.p_value) == ("inconclusive", None)
    assert [list(row.groups) for row in bias.rows.select(Bias)] == [["de"], ["zh-CN"]]


def test_a_perturbation_is_limited_for_each_unit():
    speech = ad.load_tts(fakes.voice).speak_all(["please open the front door now", "打开前门"])
    truncate = ad.perturb.custom(lambda samples: samples[:-3], name="truncate")
    result = ad.measure_invariance(
        ad.load_asr(fakes.perfect), speech, under=truncate, max_increase=0.22
    )
    assert result.verdict == "fail"
    assert [row.delta for row in result.rows.select(Invariance)] == [1 / 6, 1 / 4]
