import runpy
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("pocketsphinx")
pytestmark = pytest.mark.models

EXAMPLE = Path(__file__).parents[2] / "examples" / "pocketsphinx_asr.py"


def test_example_runs_through_pytest(project, model_cache):
    project.write_file("examples/pocketsphinx_asr.py", EXAMPLE.read_text())
    flags = ["--asr=sphinx=py:examples.pocketsphinx_asr:transcribe", f"--asr-cache={model_cache}"]
    limits = ["--asr-limit=4", "--asr-max-wer=0.9", "-k", "test_accuracy"]
    _, report = project.run_with_report(*flags, *limits, fake_voices=False, subprocess=True)
    (score,) = report["scores"]
    assert (score["asr"], score["utterances"]) == ("sphinx", 4)
    assert score["wer"] < 0.5


def test_transcript_is_independent_of_order(real_models):
    transcribe = runpy.run_path(str(EXAMPLE))["transcribe"]
    # A shared decoder transcribes this quiet utterance differently after loud noise.
    quiet = real_models.tts("Where did I park the car?").audio.samples() / 300
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 16000).astype(np.float32)
    before, _, after = map(transcribe, (quiet, noise, quiet))
    assert "car" in before
    assert after == before
