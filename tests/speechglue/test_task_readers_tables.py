"""Tasks from users' tables."""

import json
from collections import Counter

import pytest

from pytest_asrdiff.errors import DataError
from pytest_asrdiff.speechglue.task_readers import load_task


@pytest.fixture
def load_table(tmp_path):
    def load_table(lines, file="mine.csv"):
        (tmp_path / file).write_text("\n".join(lines), encoding="utf-8")
        return load_task(
            f"mine={file}", None, base_directory=tmp_path, train=None, test=None, seed=0
        )

    return load_table


def make_lines(labels):
    return ["Text,Label", *(f"line {n},{labels[n % len(labels)]}" for n in range(60))]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["yes", "No", "Yes", "no"], ("no", "yes")),
        (["happy", "unhappy"], ("unhappy", "happy")),
        (["duplicate", "not_duplicate"], ("not_duplicate", "duplicate")),
        (["1", "-1", "1.0"], ("-1", "1")),
        (["10", "2", "3"], ("2", "3", "10")),
        (["0.5", "1", "2"], ()),
        (list(range(20)), ()),
    ],
)
def test_labels_are_classes_or_scores(load_table, labels, classes):
    task = load_table(make_lines(labels))
    assert (task.name, task.classes) == ("mine", classes)
    assert task.metrics[0] == ("accuracy" if classes else "pearson")
    assert len(task.train) + len(task.test) == 60


def test_seeded_split_is_stratified_and_keeps_premises_together(load_table):
    assert Counter(e.label for e in load_table(make_lines("aab")).test) == {0: 12, 1: 6}
    rows = [{"premise": f"p {n // 2}", "hypothesis": f"h {n}", "label": n % 2} for n in range(40)]
    task = load_table(map(json.dumps, rows), "mine.jsonl")
    assert (len(task.train), len(task.test)) == (28, 12)
    assert not {e.texts[0] for e in task.train} & {e.texts[0] for e in task.test}


def test_split_column_overrides_seeded_split(load_table):
    rows = ["a,0,train", "b,1,Train", "C!,0,train", "c,0,dev", "d,1,dev", "e,-1,test", "f,,train"]
    task = load_table(["sentence,label,split", *rows])
    assert [e.texts for e in task.train] == [("a",), ("b",)]
    assert [e.texts for e in task.test] == [("c",), ("d",)]
    assert "Excluded 2 rows with no label." in task.notes


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["words,label", "a,1"], "no text column, only words, label"),
        (["text,kind", "a,1"], "no label column"),
        (["text,label"], "no rows"),
        (["text,label,split", "a,1,trian"], 'row 2: its split is "trian"'),
        (["text,label,split", "a,1,train"], "leaves a split empty"),
        (make_lines([1.5, 2, 3, "n/a"]), 'row 5: its label "n/a" is not a number'),
        (make_lines(["x"]), "at least two classes"),
        (make_lines([-1]), "no labelled rows"),
    ],
)
def test_invalid_tables_are_rejected(load_table, lines, message):
    with pytest.raises(DataError, match=message):
        load_table(lines)
