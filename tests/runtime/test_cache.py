import signal
import subprocess
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import fakes
import numpy as np
import pytest

from pytest_asrdiff.errors import BackendError, DataError
from pytest_asrdiff.runtime.session import Session


@pytest.fixture
def run_once(make_session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(fakes.VERSIONED_SETTINGS)

    def run(**flags):
        """Return the hypothesis, and the numbers of TTS and ASR calls."""
        session = make_session(**flags)
        text = session.asrs["x"].transcribe(session.voices["v"]("open the door"))
        return text, session.log.synthesized_count, len(session.log.calls)

    return run


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-40], lambda data: data[:4] + b"X" + data[5:]],
    ids=["emptied", "truncated", "altered"],
)
def test_corrupt_entry_is_a_miss(run_once, tmp_path, corrupt):
    assert run_once() == ("open the door", 1, 1)
    assert run_once() == ("open the door", 0, 0)
    for entry in (tmp_path / "cache").glob("*/*/*"):
        entry.write_bytes(corrupt(entry.read_bytes()))
    assert run_once() == ("open the door", 1, 1)


def test_off_neither_reads_nor_writes(run_once, tmp_path):
    assert run_once(cache="off") == run_once(cache="off") == ("open the door", 1, 1)
    assert not (tmp_path / "off").exists()


def test_unwritable_cache_error_names_the_flag(run_once, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(DataError, match="--asr-cache"):
        run_once()


def test_cached_wav_equals_the_model_input(make_session):
    audio = make_session().load_tts(fakes.voice)("open the door").audio
    with wave.open(str(audio.path)) as file:
        stored = np.frombuffer(file.readframes(10**6), np.int16) / 32768
        assert file.getframerate() == 16000
    assert np.array_equal(stored, audio.samples())


def test_functions_with_the_same_name_share_no_entries(make_session):
    session = make_session()
    utterance = session.load_tts(fakes.voice)("a b")
    hypotheses = [
        session.load_asr(fakes.make_replacing_asr("a", new)).transcribe(utterance) for new in "xy"
    ]
    assert hypotheses == ["x b", "y b"]


def test_backend_cannot_mutate_the_callers_samples(make_session):
    def zero_samples(samples):
        samples[:] = 0
        return ""

    session, samples = make_session(), fakes.voice("a b")
    session.load_asr(zero_samples).transcribe(samples)
    assert session.load_asr(fakes.perfect).transcribe(samples) == "a b"


@pytest.mark.parametrize(
    "samples", [[], [np.nan], [[0.1, 0.2]], [20000.0], np.ones(3, np.int32), None]
)
def test_invalid_samples_are_rejected(make_session, samples):
    with pytest.raises(DataError):
        make_session().load_asr(fakes.constant).transcribe(samples)


def test_silent_tts_output_is_an_error(make_session):
    with pytest.raises(BackendError, match="silence"):
        make_session().load_tts(lambda text: np.zeros(100))("hello")


def test_killed_run_resumes_from_the_cache(project):
    project.write_file("pyproject.toml", fakes.VERSIONED_SETTINGS)
    log = project.write_file("calls.log", "")
    command = [sys.executable, "-m", "pytest", "--asr-limit=300"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and log.read_text().count("\n") < 20:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    call_count = log.read_text().count("\n")
    result, report = project.run_with_report("--asr-limit=300", fake_voices=False)
    result.assert_outcomes(passed=1)
    assert report["scores"][0]["errors"] == 0
    assert report["work"]["transcribed"] in (300 - call_count, 301 - call_count)


def test_concurrent_threads_create_the_run_directory_once(make_session, tmp_path):
    def create_directory():
        time.sleep(0.05)
        (tmp_path / "run").mkdir()
        return tmp_path / "run"

    session = Session(make_session().settings, create_run_directory=create_directory)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: session.run_directory, range(4))) == {tmp_path / "run"}
