import shlex
from pathlib import Path

import pytest
import yaml

import pytest_asrdiff as ad

pytestmark = pytest.mark.models

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = ["Turn off the kitchen lights.", "Where did I park the car?", "Open the window."]


def test_voice_commands(project, model_cache):
    project.write_file("test_example.py", (EXAMPLES / "test_voice_commands.py").read_text())
    flags = ["--asr=wav2vec,whisper", "--asr-limit=20", f"--asr-cache={model_cache}"]
    project.run(*flags, fake_voices=False, subprocess=True).assert_outcomes(passed=5)


def test_properties(project, model_cache):
    project.write_file("test_example.py", (EXAMPLES / "test_properties.py").read_text())
    flags = ["--asr=wav2vec", f"--asr-cache={model_cache}", "-k", "plurals"]
    project.run(*flags, fake_voices=False, subprocess=True).assert_outcomes(passed=1)


def test_workflows_gate_command(project, make_session, model_cache):
    steps = yaml.safe_load((EXAMPLES / "github-workflow.yml").read_text())["jobs"]["gate"]["steps"]
    command = next(step["run"] for step in steps if step.get("name") == "Gate")
    (project.path / "model").symlink_to(ad.load_asr("wav2vec")._backend._weights.fetch())
    utterances = make_session(cache=str(model_cache)).load_tts("piper").speak_all(TEXTS)
    rows = (f"{utterance.audio.path},{utterance.text}\n" for utterance in utterances)
    project.write_file("data/test.csv", "audio,text\n" + "".join(rows))
    for extra_flags in (["--asr-update"], []):
        result = project.run(
            *shlex.split(command)[1:], *extra_flags, fake_voices=False, subprocess=True
        )
        assert result.ret == 0
    result.stdout.fnmatch_lines(["Gate: PASS*"])
