"""The gate stops early only to save work, and marks what it then reports as partial."""

import csv
import shutil
import statistics
from pathlib import Path

import fakes
import pytest
from planted import add_candidate_column

import pytest_asrdiff as ad
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.types import ArrayAudio

RUN = ["--asr-baseline=asr.json", "--asr-limit=300"]
GOOD, BAD = "--asr=prod=py:fakes:perfect", "--asr=prod=py:fakes:substitute_words"


@pytest.fixture
def gate_live(make_session):
    """Gate a column through a backend, so that row of its transcripts has a cost."""

    def gate_live(utterances, baseline, candidate, seed, **options):
        session = make_session(seed=seed, cache="off")
        data = [u.replace(audio=ArrayAudio(fakes.voice(u.metadata[candidate]))) for u in utterances]
        asrs = session.load_asr("py:fakes:perfect"), session.load_asr(f"column:{baseline}")
        return ad.measure_regression(asrs[0], data, baseline=asrs[1], **options).gate

    return gate_live


def test_a_clear_loss_fails_early(gate_live, librispeech):
    gates = [gate_live(librispeech, "s5", "b1", seed) for seed in range(3)]
    assert {(gate.verdict, gate.partial) for gate in gates} == {("fail", True)}
    assert statistics.median(gate.evaluated / gate.total for gate in gates) <= 0.2


def test_a_loss_just_within_the_margin_passes_with_every_seed(gate_live, librispeech):
    gates = [gate_live(librispeech, "b2", "b1", seed, margin="1.1pp") for seed in (0, 3)]
    assert {(gate.verdict, gate.evaluated, gate.interval) for gate in gates} == {
        ("pass", len(librispeech), gates[0].interval)
    }


def test_an_unsampled_baseline_failure_prevents_an_early_stop(gate_live, librispeech):
    def plant(index, utterance):
        baseline = utterance.text + " blah" * 2000 * (index == 0)
        return utterance.replace(metadata={"baseline": baseline, "new": f"blah {utterance.text}"})

    data = [plant(index, utterance) for index, utterance in enumerate(librispeech[:200])]
    gates = [gate_live(data, "baseline", "new", seed, margin="0.5pp") for seed in range(3)]
    assert all(gate.delta < 0 and not gate.partial for gate in gates)


def test_recorded_transcripts_are_all_scored_in_any_order(gate, artie):
    gates = [gate(data, "ds_0_7_3", "ds_0_5_1").gate for data in (artie, list(artie)[::-1])]
    assert {(row.verdict, row.evaluated, row.interval) for row in gates} == {
        ("fail", len(artie), gates[0].interval)
    }


def test_cached_transcripts_are_all_scored(project):
    project.write_file("pyproject.toml", "[tool.asrdiff.asr.prod]\nversion = 1")
    project.run(GOOD, *RUN, "--asr-update")
    project.run(BAD, "--asr-limit=300", "-k", "accuracy")
    _, report = project.run_with_report(BAD, *RUN)
    assert (report["gates"][0]["evaluated"], report["gates"][0]["partial"]) == (300, False)
    assert report["complete"]


def test_results_from_an_early_stop_are_marked_everywhere(project):
    project.run(GOOD, *RUN, "--asr-update")
    shutil.copy(Path(__file__).parents[3] / "examples/wer_history.py", project.path / "conftest.py")
    result, report = project.run_with_report(BAD, *RUN, "--junitxml=junit.xml")
    (gate,), (score,) = report["gates"], report["scores"]
    assert (gate["evaluated"], gate["total"], report["work"]["transcribed"]) == (64, 300, 64)
    assert (gate["partial"], score["partial"], report["complete"]) == (True, True, False)
    assert report["outcome"]["verdict"] == "fail"
    assert not (project.path / "asr-history.db").exists()

    result.stdout.fnmatch_lines(["prod *corpus *64 (partial) *"])
    for name in ("summary.md", "index.html"):
        assert "64 (partial)" in (project.path / "out" / name).read_text()
    with (project.path / "out" / "per-asr.csv").open() as table:
        assert [row["partial"] for row in csv.DictReader(table)] == ["True"]
    junit = (project.path / "junit.xml").read_text()
    assert '"asrdiff.prod.corpus.partial" value="True"' in junit


@pytest.mark.parametrize("metric", ["wer", "cer"])
def test_any_metric_stops_early(gate_live, transcripts, metric):
    data = add_candidate_column(transcripts, lambda utterance: "blah")
    gate = gate_live(data, "wav2vec", "new", 0, metric=metric)
    assert (gate.verdict, gate.evaluated, gate.partial) == ("fail", 64, True)
    assert gate.failed_metrics == (metric,)


def test_a_total_that_depends_on_the_transcript_is_no_early_failure(gate_live, transcripts):
    metric = ad.Metric("unpaired", lambda u, t: (t.score.errors, len(t.text.split())))
    with pytest.raises(SettingError, match=r"'unpaired'.*totals"):
        gate_live(
            add_candidate_column(transcripts, lambda u: "blah"), "wav2vec", "new", 0, metric=metric
        )
