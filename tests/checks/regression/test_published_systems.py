"""The gate, with real systems' transcripts as the models."""

import random
import re

import pytest
from planted import add_candidate_column


@pytest.mark.parametrize(
    ("baseline", "new", "margin", "verdict", "headline"),
    [
        ("ds_0_5_1", "ds_0_6_0", None, "pass", "is better"),
        ("ds_0_5_1", "ds_0_7_3", None, "pass", "is better"),
        ("ds_0_7_3", "ds_0_6_0", None, "pass", "significantly worse than its baseline, but within"),
        ("ds_0_7_3", "ds_0_6_0", 0.01, "fail", "is worse"),
        ("ds_0_7_3", "ds_0_7_3", None, "pass", "no worse"),
    ],
)
def test_deepspeech_releases(gate, artie, baseline, new, margin, verdict, headline):
    result = gate(artie, baseline, new, normalizer="whisper", margin=margin, by="accent")
    assert result.verdict == verdict
    assert headline in result.message


@pytest.mark.parametrize(("better", "worse"), [("s5", "b2"), ("b2", "b1")])
def test_librispeech_systems(gate, librispeech, better, worse):
    assert gate(librispeech, better, worse).verdict == "fail"
    assert gate(librispeech, worse, better).verdict == "pass"


def test_lost_negations_fail(gate, librispeech):
    data = add_candidate_column(librispeech, lambda u: re.sub(r"\bnot\b", "", u.metadata["s5"]))
    result = gate(data, "s5", "new", margin=0.05)
    assert result.verdict == "fail"
    assert re.search(r'Failed on negations.*"not" deleted', result.message)


def test_a_few_emptied_utterances_fail(gate, librispeech):
    emptied = set(random.Random(0).sample(list(librispeech), 13))
    data = add_candidate_column(librispeech, lambda u: "" if u in emptied else u.metadata["s5"])
    result = gate(data, "s5", "new", margin=0.05)
    assert result.verdict == "fail"
    assert [(h.name, h.worse, h.better) for h in result.gate.harms if h.failed] == [
        ("catastrophic-failures", 13, 0)
    ]


def test_a_loss_in_one_accent_fails_a_model_that_is_better_overall(gate, artie):
    def plant(utterance):
        if utterance.metadata["accent"] != "england":
            return utterance.metadata["ds_0_7_3"]
        words = utterance.metadata["ds_0_5_1"].split()
        return " ".join("x" if index % 4 == 0 else word for index, word in enumerate(words))

    result = gate(add_candidate_column(artie, plant), "ds_0_5_1", "new", by="accent")
    assert result.gate.interval[1] < 0
    assert (result.verdict, result.gate.failed_slices) == ("fail", ("accent=england",))
    assert "Failed slice accent=england" in result.message


def test_a_loss_on_long_utterances_alone_fails(gate, librispeech):
    def plant(utterance):
        words = utterance.metadata["s5"].split()
        return " ".join(words if len(words) < 75 else words[:-5])

    result = gate(add_candidate_column(librispeech, plant), "s5", "new")
    assert result.gate.failed_slices == ("length=75+ words",)


def test_too_little_data_is_inconclusive_and_says_how_much_more(gate, librispeech):
    result = gate(librispeech[:25], "b2", "b1")
    assert (result.verdict, result.reason) == ("inconclusive", "insufficient_data")
    assert int(re.search(r"would take about (\d+) speakers", result.message)[1]) > 20
