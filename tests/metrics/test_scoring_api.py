"""Scores, counts, pronunciations and input validation."""

import pickle
import subprocess
import sys

import pytest

from pytest_asrdiff.errors import AsrdiffError, SettingError
from pytest_asrdiff.metrics.phonemes import are_homophones, get_phonemes
from pytest_asrdiff.metrics.scoring import Counts, Scorer, score


def test_counts_pool_and_are_uncapped():
    total = score("go", "no no no").counts + score("a b c", "a c").counts
    assert total == Counts(4, 1, 1, 2, 7, 9)
    assert (total.errors, total.wer) == (4, 1.0)
    assert score("go", "no no no").wer == 3


@pytest.mark.parametrize("rate", ["wer", "cer"])
def test_an_empty_reference_has_errors_but_no_rate(rate):
    result = score("", "thank you")
    assert result.errors == 2
    with pytest.raises(AsrdiffError, match="the reference has 0"):
        getattr(result, rate)


def test_a_score_pickles_whatever_its_normaliser():
    result = score("A b", "a c", normalizer=lambda text: text.lower())
    assert pickle.loads(pickle.dumps(result)).alignment == result.alignment


def test_none_splits_on_white_space_only():
    assert Scorer("none").tokenize(" Hi,\tthere\u00a0你好 ") == ("Hi,", "there", "你好")


def test_whisper_normalizer_matches_upstream():
    assert Scorer("whisper").tokenize("The cause: twenty colours") == (
        "the",
        "cause",
        "20",
        "colors",
    )
    assert Scorer("whisper", "de").tokenize("Um (so) zwölf!") == ("um", "zwölf")
    assert score("你好吗", "你好", normalizer="whisper", language="zh").counts.words == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Scorer("wisper"), SettingError, "Did you mean 'whisper'"),
        (lambda: Scorer(language="English"), SettingError, "ISO code"),
        (lambda: score("a", None), AsrdiffError, "hypothesis=None: expected text"),
        (lambda: score(["a"], "a"), AsrdiffError, "reference=.*got list"),
        (lambda: score("a", "b", normalizer=int), AsrdiffError, "int failed on 'a': ValueError"),
        (lambda: score("a", "b", normalizer=str.split), AsrdiffError, "returned list"),
        (lambda: Scorer().score_all(["a"], []), AsrdiffError, "1 references but 0 hypotheses"),
        (lambda: Scorer().score_all("ab", "ab"), AsrdiffError, "two lists"),
    ],
)
def test_error_names_the_invalid_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("mare", "mayor", True),
        ("knight", "night", True),
        ("ice cream", "I scream", True),
        ("Jon", "John", True),
        ("read", "red", True),
        ("the " * 60, "the " * 60, True),
        ("fifteen", "fifty", False),
        ("bit", "beat", False),
        ("night", "night time", False),
        ("night time", "night", False),
        ("zzxq", "zzxq", False),
        ("", "", False),
        ("night", "", False),
    ],
)
def test_homophone_detection(reference, hypothesis, expected):
    assert are_homophones(reference.split(), hypothesis.split()) is expected


def test_phonemes():
    assert get_phonemes("Knight") == ("N", "AY", "T")
    assert get_phonemes("aalborg") == ("AO", "L", "B", "AO", "R", "G")  # Its entry has a comment.
    assert get_phonemes("zzxq") is None
    assert get_phonemes("") is None


def test_scoring_imports_nothing_slow():
    program = (
        "import sys; from pytest_asrdiff import score; score('$5 colour', 'five color');"
        "slow = {'inflect', 'numpy', 'pytest', 'torch', 'opencc', 'whisper_normalizer'};"
        "print(*slow & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
