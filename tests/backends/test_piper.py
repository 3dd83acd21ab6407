import subprocess
import sys

import pytest

pytestmark = pytest.mark.models
SYNTHESIZE_SCRIPT = "import pytest_asrdiff as ad; ad.load_tts()('Good morning.')"


def test_synthesis_writes_no_telemetry_id(project, monkeypatch):
    # onnxruntime disables telemetry by itself when it detects CI.
    for name in ("ORT_DISABLE_TELEMETRY", "CI", "GITHUB_ACTIONS"):
        monkeypatch.delenv(name, raising=False)
    subprocess.run([sys.executable, "-c", SYNTHESIZE_SCRIPT], check=True)
    assert list(project.path.rglob("speech/*/*"))
    assert not list(project.path.rglob(".onnxruntime"))


def test_is_deterministic_and_reads_brackets_as_text(make_session):
    def synthesize(text):
        return make_session(cache="off").load_tts("piper")(text)

    assert synthesize("Good morning.").audio.digest == synthesize("Good morning.").audio.digest
    assert "KITCHEN" in make_session().load_asr("wav2vec").transcribe(
        synthesize("The [[kitchen]] door.")
    )
