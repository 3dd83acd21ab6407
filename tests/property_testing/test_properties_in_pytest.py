import pytest

TESTS = """
import time
from hypothesis import given
import pytest_asrdiff as ad
from pytest_asrdiff import strategies as speech

TEXTS = ["Please turn off all of the kitchen lights now.", "Stop it.", "Go home.", "Call me."]

@given(text=speech.sentences(TEXTS))
def test_plain(asr, tts, text):
    time.sleep(0.3 * (text == "Stop it."))
    ad.assert_heard(asr, tts(text))

class TestMethods:
    @given(text=speech.sentences(TEXTS))
    @ad.speech_settings(max_failure_rate=0.25)
    def test_allowed(self, asr, tts, text, tmp_path):
        ad.assert_heard(asr, tts(text))
"""


@pytest.mark.parametrize("extra", [[], ["-n2", "--hypothesis-profile=ci"]])
def test_each_asr_has_a_rate_and_a_failure_is_reported_once(project, extra):
    project.write_file("test_it.py", TESTS)
    asrs = "--asr=good=py:fakes:perfect,bad=py:fakes:kitten"
    result, report = project.run_with_report(asrs, *extra, subprocess=True)
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.re_match_lines([r".*text='(\S+ ){0,2}kitchen( \S+){0,2}',"])
    assert [check["verdict"] for check in report["checks"]].count("fail") == 1
    assert [score["utterances"] for score in report["scores"]] == [4, 4]
    rates = {row["test"].rpartition("::")[2]: row["rate"] for row in report["properties"]}
    assert (rates["test_allowed[good-fake]"], rates["test_allowed[bad-fake]"]) == (0, 0.25)
