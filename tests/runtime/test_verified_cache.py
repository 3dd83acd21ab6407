"""A backend that changes while its `version` does not must never pass from the cache."""

import shutil
import sys
from pathlib import Path

import fakes
import pytest

from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.types import to_wav

# Recorded by release 0.1.0, from MODEL on write_dataset(project, "old", 12).
RELEASED_BASELINE = Path(__file__).with_name("versioned_baseline.json")
CONFIG = '[tool.asrdiff.asr.prod]\nspec = "py:versioned_model:transcribe"\nversion = 1\n'
MODEL = """
from pathlib import Path

import fakes
from text_package.stages import postprocess

def transcribe(samples):
    return postprocess(fakes.logged(samples)).replace("door", Path("weights.txt").read_text())
"""
RULES = "def postprocess(text):\n    return text\n"
# It alters 1 utterance in 60, never the longest, so a sample would usually miss it.
RARE_FAULT = "def postprocess(text):\n    return text.replace('door x now', 'door')\n"
BASELINE = "--asr-baseline=asr.json"


@pytest.fixture
def model_project(project):
    project.write_file("pyproject.toml", CONFIG)
    project.write_file("versioned_model.py", MODEL)
    project.write_file("text_package/stages/__init__.py", "from .rules import postprocess")
    project.write_file("text_package/stages/rules.py", RULES)
    project.write_file("weights.txt", "door")
    return project


def write_dataset(project, name, row_count):
    rows = ["audio,text"]
    for index in range(row_count):
        text = f"open the {name} door {'x' * (index + 1)} now"
        project.write_file(f"{name}{index}.wav", to_wav(fakes.voice(text)))
        rows.append(f"{name}{index}.wav,{text}")
    project.write_file(f"{name}.csv", "\n".join(rows))
    return f"--asr-data={name}.csv"


def count_errors_and_calls(project, *flags, **options):
    log = project.write_file("calls.log", "")
    _, report = project.run_with_report(*flags, **options)
    return report["scores"][0]["errors"], len(log.read_text().splitlines())


def test_unchanged_backend_transcribes_only_a_sample(model_project):
    data = write_dataset(model_project, "old", 30)
    results = [count_errors_and_calls(model_project, data) for _ in range(3)]
    assert results[1:] == [(0, 5), (0, 5)]


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("versioned_model.py", MODEL + RARE_FAULT),
        ("text_package/stages/rules.py", RARE_FAULT),
    ],
    ids=["module", "transitive import"],
)
def test_code_edit_invalidates_the_cache(model_project, path, source):
    data = write_dataset(model_project, "old", 60)
    assert count_errors_and_calls(model_project, data)[0] == 0
    model_project.write_file(path, source)
    assert count_errors_and_calls(model_project, data)[0] == 2


DYNAMIC_MODEL = """
import importlib.util
import sys

import fakes

sys.path.insert(0, "src")
{at_import}

def transcribe(samples):
    return {helper}.postprocess(fakes.logged(samples))
"""
PATH_IMPORT = {"at_import": "import helper", "helper": "helper"}
LAZY_IMPORT = {"at_import": "", "helper": "importlib.import_module('hel' + 'per')"}
FILE_IMPORT = {
    "at_import": "spec = importlib.util.spec_from_file_location('helper', 'src/helper.py')\n"
    "helper = importlib.util.module_from_spec(spec)\n"
    "spec.loader.exec_module(helper)",
    "helper": "helper",
}
IMPORTING_TEST = "import versioned_model\nimport helper\ndef test_other():\n    pass\n"


@pytest.mark.parametrize(
    ("style", "test_source"),
    [(PATH_IMPORT, ""), (LAZY_IMPORT, ""), (FILE_IMPORT, ""), (LAZY_IMPORT, IMPORTING_TEST)],
    ids=["sys.path", "importlib", "file path", "imported by a test first"],
)
def test_edit_to_a_dynamic_import_invalidates_the_cache(model_project, style, test_source):
    model_project.write_file("versioned_model.py", DYNAMIC_MODEL.format(**style))
    model_project.write_file("src/helper.py", RULES)
    model_project.write_file("test_other.py", test_source)
    flags = [write_dataset(model_project, "old", 60), "--asr-suite=always"]
    assert count_errors_and_calls(model_project, *flags)[0] == 0
    model_project.write_file("src/helper.py", RARE_FAULT)
    error_count, call_count = count_errors_and_calls(model_project, *flags)
    assert (error_count, call_count >= 60) == (2, True)


def test_cache_is_shared_across_process_modes_and_test_modules(model_project):
    model_project.write_file("versioned_model.py", DYNAMIC_MODEL.format(**PATH_IMPORT))
    model_project.write_file("src/helper.py", RULES)
    model_project.write_file("test_other.py", IMPORTING_TEST)
    flags = [write_dataset(model_project, "old", 20), "--asr-suite=always"]
    count_errors_and_calls(model_project, *flags, subprocess=True)
    for mode, test_source in [("--asr-workers=1", IMPORTING_TEST + "x = 1"), ("-n2", "")]:
        model_project.write_file("test_other.py", test_source)
        assert count_errors_and_calls(model_project, *flags, mode, subprocess=True) == (0, 5)
    model_project.write_file("src/helper.py", RARE_FAULT)
    assert count_errors_and_calls(model_project, *flags, "--asr-workers=1", subprocess=True)[0] == 2


def test_script_edit_invalidates_the_cache(make_session, tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        f'[tool.asrdiff.asr.x]\nspec = "cmd:{sys.executable} asr.py"\nversion = 1'
    )
    call_counts = []
    for source in ("print('a')", "print('a')", "print('a')  # edited"):
        (tmp_path / "asr.py").write_text(source)
        session = make_session()
        session.asrs["x"].transcribe(fakes.voice("a"))
        call_counts.append(len(session.log.calls))
    assert call_counts == [1, 0, 1]


@pytest.mark.parametrize("flags", [[], ["--asr-workers=1"], ["-n2"]], ids=str)
def test_changed_weights_invalidate_the_cache(model_project, flags):
    data = write_dataset(model_project, "old", 20)
    assert count_errors_and_calls(model_project, data)[0] == 0
    model_project.write_file("weights.txt", "floor")
    model_project.write_file(
        "test_parts.py",
        "import pytest\n"
        "@pytest.mark.parametrize('start', range(4))\n"
        "def test_part(asr, recordings, start):\n"
        "    for text in asr.transcribe_all(list(recordings)[start::4]):\n"
        "        assert 'floor' in text",
    )
    model_project.run(data, "test_parts.py", *flags, subprocess=True).assert_outcomes(passed=4)
    (model_project.path / "test_parts.py").unlink()
    assert count_errors_and_calls(model_project, data)[0] == 20


@pytest.fixture
def load_model(make_session, tmp_path, monkeypatch):
    """Start a run in which the same versioned backend behaves as `function`."""
    (tmp_path / "pyproject.toml").write_text(fakes.VERSIONED_SETTINGS)

    def load(function):
        monkeypatch.setattr(fakes, "logged", function)
        asr = make_session().asrs["x"]
        return lambda texts: asr.transcribe_all(map(fakes.voice, texts))

    return load


KITCHEN = [f"kitchen {index}" for index in range(20)]
KITTEN = [f"kitten {index}" for index in range(20)]
UNAFFECTED = [f"a longer sentence without that word {index}" for index in range(200)]


def test_mismatch_invalidates_entries_that_the_run_did_not_request(load_model):
    load_model(fakes.perfect)([*KITCHEN, *UNAFFECTED])
    assert load_model(fakes.kitten)(KITCHEN[:1]) == KITTEN[:1]
    assert load_model(fakes.kitten)([*KITCHEN[1:2], *UNAFFECTED])[0] == KITTEN[1]


def test_fresh_entries_do_not_verify_stale_ones(load_model):
    load_model(fakes.perfect)(KITCHEN)
    load_model(fakes.kitten)(UNAFFECTED)
    assert load_model(fakes.kitten)([*UNAFFECTED, *KITCHEN])[-20:] == KITTEN


def test_mismatch_after_entries_were_scored_is_an_error(load_model):
    load_model(fakes.perfect)(UNAFFECTED)
    load_model(fakes.perfect)(KITCHEN)
    transcribe = load_model(fakes.kitten)
    transcribe(UNAFFECTED)
    with pytest.raises(BackendError):
        transcribe(KITCHEN)
    assert load_model(fakes.kitten)(KITCHEN) == KITTEN


def test_small_first_request_does_not_verify_the_rest(load_model):
    load_model(fakes.perfect)([*KITCHEN, "hello"])
    transcribe = load_model(fakes.kitten)
    assert [*transcribe(["hello"]), *transcribe(KITCHEN)] == ["hello", *KITTEN]


def test_empty_transcripts_verify_nothing(load_model):
    silences = [" " * length for length in range(8)]
    load_model(lambda samples: fakes.perfect(samples).strip())([*silences, *KITCHEN])
    transcribe = load_model(fakes.empty)
    assert transcribe(silences) + transcribe(KITCHEN) == [""] * 28


def test_released_baseline_still_gates_and_accepts_new_utterances(model_project):
    shutil.copy(RELEASED_BASELINE, model_project.path / "asr.json")
    old, new = write_dataset(model_project, "old", 12), write_dataset(model_project, "new", 3)
    assert model_project.run_with_report(old, BASELINE)[1]["gates"][0]["verdict"] == "pass"
    assert model_project.run(new, BASELINE, "--asr-update=new").ret == 0
    assert "open the new door" in (model_project.path / "asr.json").read_text()
    model_project.write_file("weights.txt", "wrong words")
    assert model_project.run_with_report(old, BASELINE)[1]["gates"][0]["verdict"] == "fail"


@pytest.mark.parametrize(
    ("path", "content", "dataset"),
    [
        ("weights.txt", "floor", ("old", 15)),
        ("text_package/stages/rules.py", RARE_FAULT, ("new", 3)),
    ],
    ids=["weights", "code"],
)
def test_changed_backend_cannot_add_utterances(model_project, path, content, dataset):
    model_project.run(write_dataset(model_project, "old", 12), BASELINE, "--asr-update")
    recorded = (model_project.path / "asr.json").read_bytes()
    model_project.write_file(path, content)
    result = model_project.run(write_dataset(model_project, *dataset), BASELINE, "--asr-update=new")
    assert result.ret != 0
    assert (model_project.path / "asr.json").read_bytes() == recorded
