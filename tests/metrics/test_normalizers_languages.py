"""The default normalizer in languages other than English."""

import pytest

from pytest_asrdiff.metrics.scoring import Scorer, score


@pytest.mark.parametrize(
    ("language", "reference", "hypothesis", "expected"),
    [
        ("de", "Er kommt um acht.", "kommt acht", 2),
        ("de", "Die Straße", "DIE STRASSE", 0),
        ("de", "schön", "schon", 1),
        ("de", "3,5 Grad", "35 Grad", 1),
        ("de", "-5 Grad", "5 Grad", 1),
        ("de", "5 €", "5", 1),
        ("de", "12%", "12 %", 0),
        ("de", "5", "five", 1),
        ("fr", "L\u2019été", "l'e\u0301te\u0301", 0),
        ("tr", "IŞIK İyi", "\u0131ş\u0131k iyi", 0),
        ("hi", "मेल", "माल", 1),
        ("hi", "५ दिन।", "5 दिन", 0),
        ("ta", "கால்", "கல்", 1),
        ("en", "กิน ข้าว", "กินข้าว", 0),
        ("en", "กิน", "กัน", 1),
        ("en", "温度是-5度", "温度是5度", 1),
        ("en", "我用iPhone打电话", "我用 iphone 打電話。", 0),
        ("zh-TW", "頭髮", "头发", 0),
        ("zh", "頭髮", "頭發", 1),
        ("ja", "機", "机", 1),
        ("en", "その機", "その机", 1),
        ("ja", "ｺｰﾋｰ", "コーヒー", 0),
        ("ja", "かき", "かぎ", 1),
        ("en-US", "5", "five", 0),
    ],
)
def test_error_count_in_both_directions(language, reference, hypothesis, expected):
    assert score(reference, hypothesis, language=language).errors == expected
    assert score(hypothesis, reference, language=language).errors == expected


@pytest.mark.parametrize("language", ["en", "zh", "de"])
def test_scripts_without_spaces_are_split_by_character(language):
    assert Scorer(language=language).tokenize("打开wifi吧") == ("打", "开", "wifi", "吧")
    assert Scorer(language=language).tokenize("有3个") == ("有", "3", "个")


def test_spaces_between_characters_do_not_dilute_cer():
    assert score("打开电灯", "打开电视").cer == 0.25
