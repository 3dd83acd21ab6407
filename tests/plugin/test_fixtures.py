def test_a_test_runs_once_for_each_asr_and_voice(project):
    project.write_file(
        "test_mine.py",
        "import pytest_asrdiff as ad\n"
        "def test_command(asr, tts): ad.assert_heard(asr, tts('the kitchen lights'))\n",
    )
    result = project.run(
        "--asr=a=py:fakes:perfect",
        "--asr=b=py:fakes:kitten",
        "--tts=two=py:fakes:second_voice",
        "-v",
    )
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["*the*kitchen*lights*", "*the*kitten*lights*", "*audio: *.wav"])


def test_a_missing_asr_is_an_error_unless_the_marker_deselects_the_test(project):
    project.write_file(
        "test_mine.py",
        "import pytest\n"
        "@pytest.fixture\ndef wrapped(asrs): return asrs\n"
        "def test_one(asr): pass\ndef test_all(wrapped): pass\ndef test_plain(): pass\n",
    )
    result = project.run()
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(["*none is selected*--asr=*"])
    project.run("-m", "not asr", "--strict-markers").assert_outcomes(passed=1, deselected=2)


def test_user_overrides_are_not_parametrized_and_dont_reach_the_suite(project):
    project.write_file(
        "conftest.py",
        "import pytest\n"
        + "".join(
            f"@pytest.fixture\ndef {name}(): return 'mine'\n" for name in ("asr", "tts", "corpus")
        ),
    )
    project.write_file(
        "test_mine.py",
        "import pytest\n"
        "def test_fixtures(asr, tts, corpus): assert asr == tts == corpus == 'mine'\n"
        "@pytest.mark.parametrize('asrs', [1])\ndef test_parameter(asrs): assert asrs == 2\n",
    )
    project.run().assert_outcomes(passed=1, failed=1)
    project.run("--asr=a=py:fakes:perfect,b=py:fakes:perfect").assert_outcomes(passed=4, failed=1)


def test_fixtures_work_under_hypothesis(project):
    project.write_file(
        "test_mine.py",
        """
from hypothesis import given, settings, strategies as st
import pytest_asrdiff as ad
class TestWords:
    @settings(deadline=None)
    @given(word=st.sampled_from(["red", "green"]))
    def test_word(self, asr, tts, word):
        ad.assert_heard(asr, tts(word))
""",
    )
    result = project.run("--asr=a=py:fakes:perfect,b=py:fakes:kitten", subprocess=True)
    result.assert_outcomes(passed=2)


def test_results_from_a_thread_and_from_loaded_asrs_reach_the_report(project):
    project.write_file(
        "test_mine.py",
        """
from concurrent.futures import ThreadPoolExecutor
import fakes, pytest_asrdiff as ad
def test_threaded():
    asr, tts = ad.load_asr(fakes.kitten, label="mine"), ad.load_tts(fakes.voice)
    with ThreadPoolExecutor() as pool:
        assert not pool.submit(ad.measure_heard, asr, tts("the kitchen")).result()
""",
    )
    for workers in ("-n0", "-n2"):  # With no flag, the test initializes the plugin.
        result = project.run(workers, fake_voices=False, subprocess=True)
        result.stdout.fnmatch_lines(["mine*custom*50.0%*"])
    result, report = project.run_with_report(fake_voices=False)
    result.assert_outcomes(passed=1)
    assert [(s["asr"], s["set"], s["wer"]) for s in report["scores"]] == [("mine", "custom", 0.5)]
