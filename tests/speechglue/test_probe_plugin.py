"""The flags, marker, fixture and gate, on the `phoneme` upstream, which needs no model."""

import dataclasses
import json
import random
import re
import subprocess
import sys

import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH, read_sentences
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.speechglue.training import Trainer

RUN = ["--speechglue=zoo=zoo.csv", "--speechglue-upstream=phoneme"]


def write_task(path, signal_fraction=1.0):
    """Write 200 rows. In `signal_fraction` of them, the last words determine the label."""
    rng = random.Random(0)
    texts = [
        text.replace('"', "") for text in read_sentences(BUILT_IN_CORPUS_PATH) if len(text) < 60
    ][:200]
    suffixes = ["zoo zoo zoo zoo", "fifth fifth fifth"]
    lines = ["text,label"]
    for index, text in enumerate(texts):
        suffix = suffixes[index % 2 if rng.random() < signal_fraction else rng.randrange(2)]
        lines.append(f'"{text} {suffix}",{"ab"[index % 2]}')
    path.write_text("\n".join(lines))
    return f"zoo={path}"


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "zoo.csv")


def test_flag_runs_user_task_without_asr(project):
    write_task(project.path / "zoo.csv")
    result, report = project.run_with_report(*RUN)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["*probe*zoo: 140 training and 60 test*", "*above chance*quick, 140/60"]
    )
    row = report["probes"][0]
    assert (row["task"], row["upstream"], row["metric"]) == ("zoo", "phoneme", "accuracy")
    assert row["interval"][0] > 0.85 > row["chance"] == 0.5
    result = project.run(*RUN, "-k", "nothing")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*--speechglue asks for a check*"])


def test_marker_parametrizes_probe_fixture(project):
    write_task(project.path / "zoo.csv")
    project.write_file(
        "test_mine.py",
        "import pytest\n"
        '@pytest.mark.speechglue("zoo=zoo.csv", "sentiment", upstream="phoneme", test=50)\n'
        "def test_named(probe): assert probe.above_chance and len(probe.predictions) == 50\n"
        "def test_default_task(probe): assert probe.value > 0.9\n"
        '@pytest.mark.speechglue("sst3")\n'
        "def test_unknown(probe): pass\n"
        '@pytest.mark.speechglue("sentiment", upstream="encoder")\n'
        "def test_no_asr(probe): pass\n",
    )
    result = project.run(*RUN, "-v")
    result.assert_outcomes(passed=2, failed=1, errors=2)
    result.stdout.fnmatch_lines(["*test_named?sentiment-phoneme*FAILED*", "*Did you mean 'sst2'*"])
    result.stdout.fnmatch_lines(["*needs an ASR, and none is selected*"])


def test_marker_without_fixture_is_an_error(project):
    project.write_file(
        "test_mine.py", 'import pytest\n@pytest.mark.speechglue("sst2")\ndef test(): pass'
    )
    result = project.run()
    assert result.ret != 0
    result.stdout.fnmatch_lines(["*`probe` fixture*"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--speechglue=sst3"], "Did you mean 'sst2'"),
        (["--speechglue=sst2", "--speechglue-upstream=encoders"], "Did you mean 'encoder'"),
        (["--speechglue=sst2", "--speechglue-data=nowhere"], "nowhere: no such directory"),
        (["--speechglue=sst2:test"], "test split"),
        (["--speechglue=sst2", "--speechglue-train=99999"], "99,999 examples"),
        (["--speechglue=sentiment", "--asr-language=de"], "English-only"),
    ],
)
def test_invalid_options_are_usage_errors(project, flags, expected):
    assert expected in project.get_usage_error(*flags)


def test_small_sample_is_inconclusive(tmp_path):
    task = write_task(tmp_path / "weak.csv", signal_fraction=0.3)
    probe = ad.measure_probe(task, upstream="phoneme", test=10)
    assert (probe.verdict, probe.reason) == ("inconclusive", "insufficient_data")
    assert not probe.above_chance
    assert re.search(r"\d+ times as many", probe.message)


def test_every_glue_task_runs(project, glue_directory):
    result, report = project.run_with_report(
        "--speechglue=all", f"--speechglue-data={glue_directory}", "--speechglue-upstream=phoneme"
    )
    result.assert_outcomes(passed=10)
    assert len(report["probes"]) == 13


def test_importing_registry_loads_no_task_or_encoder():
    code = "import sys, pytest_asrdiff.registry; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    lazy_modules = ("heads", "task_readers", "tasks", "training", "upstreams")
    assert modules.isdisjoint(f"pytest_asrdiff.speechglue.{name}" for name in lazy_modules)


def test_measure_probe_rejects_several_probes():
    with pytest.raises(ad.AsrdiffError, match="sentiment-text, sentiment-phoneme"):
        ad.measure_probe("sentiment", upstream="text,phoneme")


def test_recorded_transcripts_cannot_be_probed(project, transcripts_path):
    flags = [f"--asr-data={transcripts_path}", "--asr=column:wav2vec", "-k", "speechglue"]
    result = project.run("--speechglue=sentiment", *flags)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*--asr=column:wav2vec*no model*"])


def test_black_box_has_no_encoder():
    with pytest.raises(ad.AsrdiffError, match="black box"):
        ad.measure_probe("sentiment", ad.load_asr(lambda samples: ""), upstream="encoder")


def test_the_gate_is_paired_with_a_baseline_file(project):
    write_task(project.path / "zoo.csv")
    project.write_file(
        "test_mine.py",
        "import pytest_asrdiff as ad\n"
        "def test_gate(probe, asr_baseline):\n"
        "    ad.assert_no_probe_regression(probe, baseline=asr_baseline)\n",
    )
    run = [*RUN, "--asr-baseline=asr.json"]
    project.run(*run).stdout.fnmatch_lines(["*has no probe*--asr-update*"])
    assert project.run(*run, "--asr-update").ret == 0
    result, report = project.run_with_report(*run)
    assert (result.ret, report["probe_gates"][0]["loss"]) == (0, 0)
    result = project.run(*run, "--speechglue-train=50")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*differs in: training sample*"])
    (stored,) = json.loads((project.path / "asr.json").read_text())["probes"]
    assert len(stored["predictions"]) == 60


@pytest.mark.parametrize(
    ("flip_count", "verdict"), [(0, "pass"), (2, "inconclusive"), (20, "fail")]
)
def test_gate_verdict_depends_on_flipped_predictions(task, flip_count, verdict):
    baseline = ad.measure_probe(task, upstream="phoneme")
    predictions = baseline.predictions.copy()
    predictions[:flip_count] = 1 - baseline.labels[:flip_count]
    candidate = dataclasses.replace(baseline, predictions=predictions)
    assert ad.measure_probe_regression(candidate, baseline=baseline).verdict == verdict
    assert ad.measure_probe_regression(baseline, baseline=candidate).verdict == "pass"


def test_full_protocol_learns_and_resumes_after_interrupt(task, tmp_path, monkeypatch):
    def run_probe(cache_name):
        options = {"cache": str(tmp_path / cache_name)}
        session = Session(
            load_settings(options, working_directory=tmp_path, root_directory=tmp_path)
        )
        monkeypatch.setattr("pytest_asrdiff.speechglue.get_session", lambda: session)
        return ad.measure_probe(task, upstream="phoneme", protocol="full", steps=150, train=40)

    def read_checkpoint(cache_name):
        return next((tmp_path / cache_name / "heads").rglob("*.safetensors")).read_bytes()

    probe = run_probe("uninterrupted")
    assert (probe.above_chance, probe.figures.protocol) == (True, "full")
    run_step, completed_steps = Trainer._run_step, []

    def run_step_and_interrupt(self, step):
        run_step(self, step)
        completed_steps.append(step)
        if len(completed_steps) == 100:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_run_step", run_step_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_probe("interrupted")
    run_probe("interrupted")
    run_probe("interrupted")  # Its predictions are cached, so it runs no step.
    assert completed_steps == [*range(100), *range(99, 150)]
    assert read_checkpoint("interrupted") == read_checkpoint("uninterrupted")


def test_stacked_markers_all_run(project):
    marker = '@pytest.mark.speechglue("{}", upstream="phoneme")\n'
    markers = marker.format("sentiment") + marker.format("acceptability")
    project.write_file("test_mine.py", f"import pytest\n{markers}def test_both(probe): pass")
    project.run().assert_outcomes(passed=2)


def test_probe_gate_does_not_satisfy_transcript_gate(project):
    write_task(project.path / "zoo.csv")
    run = ["--asr=py:fakes:perfect", "--asr-baseline=asr.json"]
    assert project.run(*run, "--asr-update").ret == 0
    project.write_file(
        "test_mine.py",
        "import pytest_asrdiff as ad\n"
        "def test_gate(probe, asr_baseline):\n"
        "    ad.assert_no_probe_regression(probe, baseline=asr_baseline)\n",
    )
    assert project.run(*run, *RUN, "--asr-update=new").ret == 0
    result = project.run(*run, *RUN)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*must call assert_no_regression*"])
    assert project.run(*run, *RUN, "--asr-suite=always").ret == 0
