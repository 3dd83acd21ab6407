import pytest

import pytest_asrdiff as ad

pytestmark = pytest.mark.models

WRAPPER = """
import os

import pytest_asrdiff as ad

class Model:
    def __init__(self):
        self.transcribe = ad.load_asr(os.environ["WRAPPED_MODEL"]).transcribe
"""


def test_swapping_the_wrapped_model_invalidates_the_cache(
    make_session, tmp_path, monkeypatch, model_cache
):
    (tmp_path / "swapped_model.py").write_text(WRAPPER)
    (tmp_path / "pyproject.toml").write_text(
        '[tool.asrdiff.asr.x]\nspec = "py:swapped_model:Model"\nversion = 1'
    )
    session = make_session(cache=str(model_cache))
    utterances = session.load_tts("piper").speak_all(session.corpus[:6])
    for name in ("wav2vec", "whisper-tiny"):
        monkeypatch.setenv("WRAPPED_MODEL", name)
        expected = ad.load_asr(name).transcribe_all(utterances)
        assert make_session().asrs["x"].transcribe_all(utterances) == expected
