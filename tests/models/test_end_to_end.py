import pytest

pytestmark = pytest.mark.models

NO_TORCH = """
import sys
def pytest_asrdiff_report(report):
    print("torch imported:", "torch" in sys.modules)
"""


def test_main_job_finds_errors_and_reruns_from_the_cache(project, model_cache):
    project.write_file("conftest.py", NO_TORCH)
    flags = ["--asr=wav2vec,whisper", "--asr-limit=20", f"--asr-cache={model_cache}"]
    first, report = project.run_with_report(*flags, "-Werror", fake_voices=False, subprocess=True)
    first.assert_outcomes(passed=3)
    assert [score["asr"] for score in report["scores"]] == ["wav2vec", "whisper"]
    assert any(finding["confirmed"] for finding in report["findings"])

    second, repeated = project.run_with_report(*flags, fake_voices=False, subprocess=True)
    second.stdout.fnmatch_lines(["*torch imported: False"])
    assert (repeated["work"]["synthesized"], repeated["work"]["transcribed"]) == (0, 0)
    assert (repeated["scores"], repeated["findings"]) == (report["scores"], report["findings"])


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("empty", "transcript is empty"),
        ("delete_last_word", "last word is deleted"),
        ("resample_to_8_khz", "sample rate"),
        ("append_phrase", "appended*thanks for watching"),
    ],
)
def test_fault_injected_into_a_real_model_is_diagnosed(project, model_cache, fault, symptom):
    flags = [f"--asr=py:real_faults:{fault}", "--asr-limit=8", f"--asr-cache={model_cache}"]
    result = project.run(*flags, fake_voices=False, subprocess=True)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*{symptom}*"])


def test_downloaded_models_work_offline(project, make_session, monkeypatch):
    flags = ["--asr=wav2vec", "--asr-limit=4", "--asr-max-wer=0.3"]
    session = make_session()
    session.load_asr("wav2vec").load(), session.load_tts("piper").load()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = project.run(*flags, "--asr-cache=off", fake_voices=False, subprocess=True)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*as last downloaded*"])
