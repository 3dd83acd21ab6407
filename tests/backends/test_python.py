from pathlib import Path

import fakes
import numpy as np
import pytest

from pytest_asrdiff.backends.python import PythonASR
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.types import Transcript, Word, to_wav

SAMPLES = fakes.voice("hello")
EXITING_MODULES = {
    "import": "{statement}",
    "constructor": "class model:\n    def __init__(self): {statement}",
    "call": "def model(samples): {statement}",
}


def test_transcript_is_passed_through(tmp_path):
    transcript = Transcript("hello", words=[Word("hello", 0.1, 0.5, 0.9, "A")])
    spec = Spec.parse("asr", "py:unused:model", tmp_path)
    backend = PythonASR(spec, Settings(working_directory=tmp_path), lambda samples: transcript)
    backend.load()
    assert backend.transcribe_batch([SAMPLES], "en", [""])[0] is transcript


@pytest.mark.parametrize(
    ("stage", "statement"),
    [
        *((stage, "os._exit(0)") for stage in EXITING_MODULES),
        ("call", "os._exit(256)"),
        ("call", "sys.exit(0)"),
    ],
)
def test_backend_that_exits_fails_the_run(project, stage, statement):
    source = EXITING_MODULES[stage].format(statement=statement)
    project.write_file("exiting.py", f"import os, sys\n{source}")
    result = project.run("--asr=py:exiting:model", "--asr-limit=1", subprocess=True)
    assert result.ret != 0
    assert "SystemExit" in result.stdout.str() + result.stderr.str()


@pytest.mark.parametrize("form", [Path.read_bytes, str, Path])
def test_tts_may_return_a_file(make_session, tmp_path, form):
    (tmp_path / "voice.wav").write_bytes(to_wav(SAMPLES))
    tts = make_session().load_tts(lambda text: form(tmp_path / "voice.wav"))
    assert np.array_equal(tts("hello").audio.samples(), SAMPLES)
