"""Reading GLUE from directories and through `datasets`, and sampling it."""

import os
import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.speechglue.task_readers import load_task, resolve_task_names

REVIEWS = [(f"film {n} was n't long . ", int(n % 4 == 0)) for n in range(240)]
MNLI_HEADER = "index\tsentence1\tsentence2\tlabel1\tgold_label"


def load_sample(name, source, train=None, test=None, seed=0):
    return load_task(name, str(source), base_directory=Path(), train=train, test=test, seed=seed)


def write_splits(directory, header, **splits):
    directory.mkdir(exist_ok=True)
    for split, rows in splits.items():
        lines = [header, *("\t".join(map(str, row)) for row in rows)]
        (directory / f"{split}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return directory


def write_hub_copy(directory, **splits):
    import pyarrow
    from pyarrow import parquet

    (directory / "sst2").mkdir(parents=True)
    card = "---\nconfigs:\n- config_name: sst2\n  data_files:\n"
    for split, rows in splits.items():
        table = pyarrow.Table.from_pylist([{"sentence": s, "label": n} for s, n in rows])
        parquet.write_table(table, directory / "sst2" / f"{split}.parquet")
        card += f"  - split: {split}\n    path: sst2/{split}.parquet\n"
    (directory / "README.md").write_text(card + "---\n")
    return directory


@pytest.fixture
def sst2(tmp_path):
    return write_splits(
        tmp_path / "SST-2", "sentence\tlabel", train=REVIEWS[:200], dev=REVIEWS[200:]
    )


@pytest.fixture
def isolated_cache(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("name", [n for n in resolve_task_names(["all"], None) if n != "mnli-mm"])
def test_real_glue_is_read_and_prepared_for_synthesis(name, shared):
    task = load_sample(name, shared / "glue", train=60, test=40)
    assert (len(task.train), len(task.test)) == (60, 40)
    assert not {e.cluster for e in task.train} & {e.cluster for e in task.test}
    if task.classes:
        assert {e.label for e in task.test} == set(range(len(task.classes)))
    for example in (*task.train, *task.test):
        assert len(example.texts) == (1 if name in ("cola", "sst2") else 2)
        assert not re.search(r"[0-9\[\]\\$%]| n't| 's\b| ,|-[lL][rR][bB]-", " ".join(example.texts))


@pytest.mark.parametrize("name", resolve_task_names(["all"], None))
def test_every_glue_layout_is_read(name, glue_directory):
    task = load_sample(name, glue_directory)
    assert (len(task.train), len(task.test)) == (12, 6)
    assert len({example.label for example in task.test}) == (len(task.classes) or 6)
    subjects = ["Box"] if name in ("cola", "sst2") else ["Box", "Door"]
    for example in (*task.train, *task.test):
        assert [text.split()[0] for text in example.texts] == subjects
        assert not re.search(r"\d| n't", " ".join(example.texts))


def test_mnli_is_matched_set_alone_if_mismatched_file_is_missing(glue_directory):
    (glue_directory / "MNLI" / "dev_mismatched.tsv").unlink()
    source = str(glue_directory)
    assert resolve_task_names(["mnli"], source) == ["mnli"]
    assert "dev_mismatched.tsv" in load_sample("mnli", source).notes[0]
    assert resolve_task_names(["mnli", "mnli-mm"], source) == ["mnli", "mnli-mm"]
    with pytest.raises(DataError, match=r"dev_mismatched\.tsv: no such file"):
        load_sample("mnli-mm", source)


def test_samples_are_stratified_nested_and_seeded(sst2):
    small, large = load_sample("sst2", sst2, 20, 8), load_sample("sst2", sst2.parent, 100, 999)
    assert Counter(e.label for e in small.train) == {0: 15, 1: 5}
    assert large.train[:20] == small.train
    assert len(large.test) == 40
    assert load_sample("sst2", sst2, 20, 8, seed=1).train != small.train
    with pytest.raises(SettingError, match="2 or more"):
        load_sample("sst2", sst2, train=1)


def test_scores_are_stratified_by_quantile(tmp_path):
    rows = [(f"first {n}", f"second {n}", n % 100 / 20) for n in range(200)]
    write_splits(tmp_path, "sentence1\tsentence2\tscore", train=rows[:100], dev=rows[100:])
    task = load_sample("stsb", tmp_path, 10, 10)
    assert Counter(int(e.label) for e in task.train) == dict.fromkeys(range(5), 2)


def test_invalid_and_leaking_rows_are_excluded_and_counted(tmp_path):
    def make_rows(*premises):
        labels = ("entailment", "neutral", "contradiction")
        return [(0, text, f"It is {label}.", "", label) for text in premises for label in labels]

    train = make_rows('"An open quote', "Matched!", "mismatched", "?")
    train += [train[0], (0, "a", "b", "", "-"), (0, "cut short")]
    write_splits(
        tmp_path,
        MNLI_HEADER,
        train=train,
        dev_matched=make_rows("matched"),
        dev_mismatched=make_rows("mismatched"),
    )
    matched, mismatched = load_sample("mnli", tmp_path), load_sample("mnli-mm", tmp_path)
    assert matched.train == mismatched.train
    assert [e.texts[0] for e in matched.train] == ['"An open quote'] * 3
    assert [e.texts[0] for e in mismatched.test] == ["mismatched"] * 3
    assert set(matched.notes) == {
        "Excluded 1 training row with the wrong number of cells.",
        "Excluded 1 training row with no label.",
        "Excluded 1 training row with a duplicate text.",
        "Excluded 6 training rows with the text, premise or group of a test row.",
        "Excluded 3 training rows with no words, or too long to synthesize.",
    }


@pytest.mark.usefixtures("isolated_cache")
def test_hub_and_tsv_files_give_same_sample(sst2, tmp_path):
    rows = [(text.strip(), label) for text, label in reversed(REVIEWS)]
    copy = write_hub_copy(tmp_path / "hub", train=rows[40:], validation=rows[:40])
    from_hub, from_tsv = load_sample("sst2", copy, 30, 10), load_sample("sst2", sst2, 30, 10)
    assert (from_hub.train, from_hub.test) == (from_tsv.train, from_tsv.test)


@pytest.mark.usefixtures("isolated_cache")
def test_unlabelled_test_split_is_rejected(sst2, tmp_path):
    (sst2 / "dev.tsv").unlink()
    write_splits(sst2, "index\tsentence", test=[(0, "fine"), (1, "dull")])
    copy = write_hub_copy(tmp_path / "hub", train=REVIEWS, validation=[("fine", -1), ("dull", -1)])
    for source in (sst2, sst2 / "test.tsv", copy):
        with pytest.raises(DataError, match="test split private"):
            load_sample("sst2", source)


def test_invalid_directories_and_labels_are_rejected(sst2):
    for name, source, message in [
        ("rte", sst2, "another task than RTE"),
        ("rte", sst2.parent, "no RTE directory"),
        ("rte", sst2 / "typo", "no such directory"),
    ]:
        with pytest.raises(DataError, match=message):
            load_sample(name, source)
    for labels, message in [((1, 1), 'only the class "positive"'), ((0, 7), 'the label "7"')]:
        write_splits(sst2, "sentence\tlabel", dev=zip("ab", labels, strict=True))
        with pytest.raises(DataError, match=message):
            load_sample("sst2", sst2)


def test_unreachable_hub_error_names_data_option(tmp_path):
    code = "import pytest_asrdiff as ad; ad.measure_probe('sst2', upstream='phoneme')"
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "HF_HUB_OFFLINE": "0",
            "HF_DATASETS_CACHE": str(tmp_path),
            "XDG_CACHE_HOME": str(tmp_path),
            "no_proxy": "127.0.0.1",
        }
        process = subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
    assert re.search("DataError: .*nyu-mll/glue.*--speechglue-data", process.stderr)
    assert "Retrying" not in process.stderr
