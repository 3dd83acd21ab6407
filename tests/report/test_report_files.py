import json
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import av
import fakes
import jsonschema
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pytest_asrdiff.audio.files import FileAudio
from pytest_asrdiff.report.schema import render_schema
from pytest_asrdiff.types import SAMPLE_RATE, from_wav, to_wav

ROOT = Path(__file__).parents[2]
PAIR = "--asr=good=py:fakes:perfect,bad=py:fakes:kitten"
TEXTS = ["the first kitchen", "a second kitchen here", "no error"]
# A second each, so that they can be cut from one recording.
SAMPLES = [fakes.voice(text.ljust(SAMPLE_RATE - 1)) for text in TEXTS]


def read_audio_copy(project, row):
    return from_wav((project.path / "out" / row["audio"]).read_bytes())


def write_tone(path, codec):
    samples = 0.5 * np.sin(np.arange(44_100, dtype=np.float32) / 20)
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = 44_100
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=frame.sample_rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize("data", ["data.csv", "data.parquet"])
def test_only_the_utterances_segment_or_embedded_audio_is_copied(project, write_rows, data):
    project.write_file("long.wav", to_wav(np.concatenate(SAMPLES)))
    segments = [
        {"audio": "long.wav", "offset": n, "duration": 1, "text": t} for n, t in enumerate(TEXTS)
    ]
    write_rows(segments)
    embedded = [{"bytes": to_wav(samples), "path": None} for samples in SAMPLES]
    pq.write_table(pa.table({"audio": embedded, "text": TEXTS}), project.path / "data.parquet")
    _, report = project.run_with_report(
        PAIR, f"--asr-data={data}", subprocess=data == "data.parquet"
    )
    hypotheses = [
        fakes.perfect(read_audio_copy(project, finding)).strip() for finding in report["findings"]
    ]
    assert hypotheses == TEXTS[:2]
    assert len(list((project.path / "out" / "report-audio").iterdir())) == 2


def test_any_format_becomes_a_wav(project, write_rows):
    codecs = {"a.m4a": "aac", "b.mp3": "mp3", "c.flac": "flac"}
    paths = [write_tone(project.path / name, codec) for name, codec in codecs.items()]
    write_rows([{"audio": p, "text": "a b", "x": "a c", "y": "a b"} for p in [*paths, "gone.wav"]])
    _, report = project.run_with_report("--asr=column:x,column:y", "--asr-data=data.csv")
    *existing, gone = report["findings"]
    for finding, path in zip(existing, paths, strict=True):
        assert read_audio_copy(project, finding) == pytest.approx(
            FileAudio(path).samples(), abs=1e-3
        )
    assert gone["audio"] is None


def test_audio_copies_are_limited_and_removed_with_their_report(project):
    out = project.path / "out"
    for max_count, expected in ((3, "holds the audio of 3 utterances"), (0, "No audio was copied")):
        run = ["--asr=py:fakes:perfect,py:fakes:substitute_words", "--asr-limit=8"]
        _, report = project.run_with_report(*run, f"--asr-report-clips={max_count}")
        assert len(list(out.rglob("*.wav"))) == max_count
        assert expected in (out / "index.html").read_text()
        assert all((out / f["audio"]).is_file() for f in report["findings"] if f["audio"])


def test_a_gate_shows_the_utterances_that_changed(project, write_rows):
    rows = [("one", "a b", "a b", "x y"), ("two", "c d", "c x", "c d"), ("same", "e", "x", "x")]
    write_rows([dict(zip(("id", "text", "v1", "v2"), row, strict=True)) for row in rows])
    gate = ["--asr-data=data.csv", "--asr-baseline=asr.json"]
    project.run("--asr=prod=column:v1", *gate, "--asr-update")
    _, report = project.run_with_report("--asr=prod=column:v2", *gate)
    examples = [
        (
            example["reasons"],
            example["change"],
            [(t["earlier"], t["heard"]) for t in example["transcripts"]],
        )
        for example in report["clips"]
    ]
    assert examples == [
        (["worse"], 2, [("baseline", "a b"), (None, "x y")]),
        (["better"], -1, [("baseline", "c x"), (None, "c d")]),
    ]


def test_the_tables_add_up_to_the_report(project, transcripts_path, read_rows):
    run = ["--asr=a=column:wav2vec,b=column:wav2vec_int8", "--asr-group=condition"]
    _, report = project.run_with_report(*run, f"--asr-data={transcripts_path}")
    utterances, texts = read_rows("per-utterance.csv"), read_rows("per-text.csv")
    assert len(utterances) == sum(int(row["cases"]) for row in texts) == 512
    asrs = zip(report["scores"], report["differentials"], read_rows("per-asr.csv"), strict=True)
    for score, differential, row in asrs:
        errors = sum(int(u["errors"]) for u in utterances if u["asr"] == score["asr"])
        assert errors == score["errors"] == int(row["errors"])
        assert [float(row["interval_low"]), float(row["interval_high"])] == score["interval"]
        assert int(row["failed"]) == differential["failed_sentences"]
    groups = {r["group"]: float(r["wer"]) for r in read_rows("per-group.csv") if r["asr"] == "a"}
    assert groups == {name: group["wer"] for name, group in report["bias"][0]["groups"].items()}


def test_confusions_are_counted_once_per_utterance(project, write_rows):
    write_rows(
        [{"text": "red car now", "x": x, "y": "red car now"} for x in ("bed car", "bed car now")]
    )
    _, report = project.run_with_report("--asr=column:x,column:y", "--asr-data=data.csv")
    confusions = [(c["said"], c["heard"], c["times"]) for c in report["confusions"]]
    assert confusions == [("red", "bed", 2), ("now", "", 1)]


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_junit_carries_each_tests_figures(project, workers):
    _, report = project.run_with_report(PAIR, "--junitxml=out/junit.xml", workers, subprocess=True)
    cases = ElementTree.parse(project.path / "out" / "junit.xml").iter("testcase")
    properties = {
        c.get("name"): {p.get("name"): p.get("value") for p in c.iter("property")} for c in cases
    }
    accuracy = properties["test_accuracy[bad-fake]"]
    assert float(accuracy["asrdiff.bad.corpus.wer"]) == pytest.approx(
        report["scores"][1]["wer"], 1e-5
    )
    assert accuracy["asrdiff.accuracy.verdict"] == "pass"
    assert properties["test_differential[fake]"]["asrdiff.bad.differential.witnessed_errors"] == "1"


def test_the_summary_fits_a_comment_and_is_appended_to_the_steps(project, write_rows, monkeypatch):
    step = project.write_file("step.md", "Earlier.\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(step))
    write_rows(
        [
            {"text": "a", "x": "b", **{f"g{g}": "語" * 200 + str(n) for g in range(16)}}
            for n in range(12)
        ]
    )
    groups = [f"--asr-group=g{g}" for g in range(16)]
    project.run_with_report("--asr=column:x", "--asr-data=data.csv", *groups)
    summary = (project.path / "out" / "summary.md").read_text()
    assert len(summary.encode()) < 65_536
    assert summary.endswith("*The rest is in index.html.*\n")
    assert step.read_text() == f"Earlier.\n\n{summary}"


def test_the_published_schema_is_current_and_strict(project):
    published = (ROOT / "docs" / "report.schema.json").read_text()
    command = "python -m pytest_asrdiff.report.schema > docs/report.schema.json"
    assert json.loads(published) == json.loads(render_schema()), f"Run: {command}"
    _, report = project.run_with_report(PAIR)
    jsonschema.validate(report, json.loads(published))
    del report["scores"][0]["wer"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, json.loads(published))


def test_the_example_hook_keeps_a_history(project):
    project.write_file("conftest.py", (ROOT / "examples" / "wer_history.py").read_text())
    for _ in range(2):
        _, report = project.run_with_report(PAIR)
    with closing(sqlite3.connect(project.path / "asr-history.db")) as database:
        rows = database.execute("select verdict, wer from scores where asr = 'bad'").fetchall()
    assert rows == [("pass", report["scores"][1]["wer"])] * 2


def test_the_users_matplotlib_settings_are_ignored(project, write_rows, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    project.write_file("matplotlibrc", "text.usetex: True\nsvg.fonttype: path\n")
    write_rows([{"text": "open the door", "a": "open the door"}])
    result, _ = project.run_with_report("--asr=column:a", "--asr-data=data.csv", subprocess=True)
    assert result.ret == 0
    assert "CI</text>" in (project.path / "out" / "index.html").read_text()
