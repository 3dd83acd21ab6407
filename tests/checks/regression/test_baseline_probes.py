"""Probe predictions in a baseline file, and their migration from format version 1."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_asrdiff.datasets.baseline_file import (
    BaselineUpdate,
    ProbeKey,
    read_baseline,
    update_baseline,
    write_baseline,
)
from pytest_asrdiff.errors import DataError

FIXTURES = Path(__file__).parent / "fixtures"
RUN = ["--speechglue=zoo=probe-task.csv", "--asr-baseline=asr.json"]
PHONEME = [*RUN, "--speechglue-upstream=phoneme"]


@pytest.fixture
def path(project):
    shutil.copy(FIXTURES / "probe-task.csv", project.path)
    project.write_file(
        "test_gate.py",
        "import pytest_asrdiff as ad\ndef test_gate(probe, asr_baseline):\n"
        "    ad.assert_no_probe_regression(probe, baseline=asr_baseline)\n",
    )
    return Path(shutil.copy(FIXTURES / "release-0.1.0" / "probes.json", project.path / "asr.json"))


def test_a_version_1_file_is_read_whole(path):
    original, file = json.loads(path.read_text())["asrs"], read_baseline(path)
    labels = {
        ProbeKey(
            "prod", "zoo", "transcript", "py:fakes:voice"
        ): "prod speechglue:zoo:transcript:py:fakes:voice",
        ProbeKey(None, "zoo", "phoneme", None): "reference speechglue:zoo:phoneme",
    }
    assert (list(file.asrs), [probe.key for probe in file.probes]) == (["prod"], list(labels))
    for probe in file.probes:
        section = original[labels[probe.key]]
        assert probe.model.identity | probe.setup == section["models"][0]["identity"]
        assert [(p.id, repr(p.value)) for p in probe.predictions] == [
            (entry["id"], entry["heard"]) for entry in section["utterances"]
        ]
    write_baseline(path, file)
    assert "speechglue:" not in path.read_text()
    assert read_baseline(path) == replace(file, version=2)


@pytest.mark.parametrize(
    "upstream", ["phoneme", pytest.param("transcript", marks=pytest.mark.models)]
)
def test_a_version_1_file_gates_the_same(project, path, upstream):
    run = ["--asr=prod=py:fakes:kitten", "--tts=py:fakes:voice", *RUN, "-k", "test_gate"]
    run.append(f"--speechglue-upstream={upstream}")
    # An in-process run would unload torch, which can't be imported twice.
    _, report = project.run_with_report(
        *run, fake_voices=False, subprocess=upstream == "transcript"
    )
    (gate,) = report["probe_gates"]
    assert (gate["verdict"], gate["baseline_value"], gate["loss"]) == ("pass", 1, 0)


def test_an_update_keeps_the_other_sections_and_is_idempotent(project, path):
    original = read_baseline(path)
    assert project.run(*PHONEME, "--asr-update").ret == 0
    saved, updated = path.read_bytes(), read_baseline(path)
    assert (updated.asrs, updated.probes[0]) == (original.asrs, original.probes[0])
    assert project.run(*PHONEME, "--asr-update").ret == 0
    assert path.read_bytes() == saved


def test_a_worse_probe_is_recorded_only_by_force(project, path):
    path.unlink()
    assert project.run(*PHONEME, "--asr-update").ret == 0
    saved = path.read_bytes()
    project.write_file(
        "test_gate.py",
        "import dataclasses, pytest_asrdiff as ad\ndef test_gate(probe, asr_baseline):\n"
        "    worse = dataclasses.replace(probe, predictions=1 - probe.predictions)\n"
        "    ad.assert_no_probe_regression(worse, baseline=asr_baseline)\n",
    )
    assert project.run_with_report(*PHONEME)[1]["probe_gates"][0]["verdict"] == "fail"
    assert project.run(*PHONEME, "--asr-update").ret == 1
    assert path.read_bytes() == saved
    assert project.run(*PHONEME, "--asr-update=force").ret == 0
    (probe,) = read_baseline(path).probes
    assert [p.best for p in probe.predictions] == [1 - p.value for p in probe.predictions]


@pytest.mark.parametrize("damaged", ["nan", "yes"])
def test_a_damaged_version_1_prediction_is_an_error(project, path, damaged):
    path.write_text(path.read_text().replace('"heard": "1.0"', f'"heard": "{damaged}"'))
    result = project.run(*PHONEME)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*lacks predictions*zoo*--asr-update*"])


def test_a_duplicate_probe_is_an_error(path):
    file = read_baseline(path)
    probe = file.probes[0]
    updates = [BaselineUpdate(probes=[p]) for p in (probe, replace(probe, setup={}))]
    with pytest.raises(DataError, match=r"zoo.*recorded twice"):
        update_baseline(path, updates, only_new=False)
    write_baseline(path, replace(file, probes=[probe, probe]))
    with pytest.raises(DataError, match=r"zoo.*listed twice"):
        read_baseline(path)


@pytest.mark.parametrize(("asr", "is_accepted"), [("prod", False), ("other", True)])
def test_an_unidentified_model_cannot_add_a_probe(project, path, asr, is_accepted):
    project.write_file(
        "test_gate.py",
        "import msgspec, pytest_asrdiff as ad\ndef test_gate(probe, asr_baseline):\n"
        f"    probe.rows[0] = msgspec.structs.replace(probe.rows[0], asr={asr!r})\n"
        "    ad.assert_no_probe_regression(probe, baseline=asr_baseline)\n",
    )
    assert project.run(*PHONEME, "--asr-update=new").ret == (not is_accepted)
    assert len(read_baseline(path).probes) == 2 + is_accepted
