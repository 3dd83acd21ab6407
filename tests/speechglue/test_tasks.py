"""Text preparation, task names and the built-in tasks."""

import re
from collections import Counter
from pathlib import Path

import pytest

from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.metrics.phonemes import get_phonemes
from pytest_asrdiff.speechglue.task_readers import load_task, resolve_task_names
from pytest_asrdiff.speechglue.tasks import prepare_text


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("it 's odd , but i do n't and ca n't care . ", "it's odd, but i don't and can't care."),
        ("He doesn 't like the firms ' plans .", "He doesn't like the firms' plans."),
        ("a -LRB- very -RRB- `` big '' cat\\/dog", 'a (very) "big" cat dog'),
        ('He called it " the end " , twice .', 'He called it "the end", twice.'),
        ("We won , ' ' she said .", 'We won," she said.'),
        ("It cost $ 5 , up 3 % .", "It cost five dollars, up three percent."),
        ("Is [math]x^2[/math] even?", "Is x to the power of two even?"),
        ("It grew.[citation needed]", "It grew."),
        ("say [[ h@loU ]] or [ [x] ]", "say (h at loU) or ((x))"),
        ("the cafÃ© isn\u201aÄôt open", "the café isn't open"),
        ("Florida \u2019 s index <.IXIC> isn \u2019 t up .", "Florida's index IXIC isn't up."),
        ("Up 0.6 to 9 yen < JPY = > today", "Up zero point six to nine yen JPY today"),
        ("Them was go to store.", "Them was go to store."),
    ],
)
def test_text_is_prepared_for_synthesis(raw, expected):
    assert prepare_text(raw) == expected


@pytest.mark.parametrize("raw", ["", ". . .", "-LRB- -RRB-", "word " * 500, "\x1b[31mred"])
def test_unsynthesizable_text_is_rejected(raw):
    with pytest.raises(DataError):
        prepare_text(raw)


def test_names_are_canonical():
    names = ["SST-2", "sts-b", "mnli_matched", "sst2", "Sentiment", "Mine=a b.csv"]
    assert resolve_task_names(names, None) == ["sst2", "stsb", "mnli", "sentiment", "Mine=a b.csv"]
    assert resolve_task_names(["mnli"], None) == ["mnli", "mnli-mm"]
    assert resolve_task_names(["mnli-mismatched"], None) == ["mnli-mm"]
    assert len(resolve_task_names(["all", "glue"], None)) == 10
    assert resolve_task_names(["Intent"], "intents.csv") == ["Intent"]


@pytest.mark.parametrize(
    ("names", "source", "error", "message"),
    [
        (["sst3"], None, SettingError, "Did you mean 'sst2'.*wnli.*sentiment"),
        (["sst2:test"], None, DataError, "test split private"),
        (["sst2:train"], None, SettingError, "split can't be chosen"),
        (["mine="], None, SettingError, "NAME=FILE"),
        (["a=x.csv", "a=y.csv"], None, SettingError, "two tasks with one name"),
        (["all"], "x.csv", SettingError, "one table"),
    ],
)
def test_invalid_names_are_rejected(names, source, error, message):
    with pytest.raises(error, match=message):
        resolve_task_names(names, source)


def get_pronunciation(text):
    return tuple(get_phonemes(word) for word in re.findall(r"[\w']+", text.lower()))


def load_built_in(name, train=None, test=None):
    return load_task(name, None, base_directory=Path(), train=train, test=test, seed=0)


@pytest.mark.parametrize("name", ["acceptability", "sentiment"])
def test_built_in_tasks_are_complete_pairs_with_distinct_phonemes(name):
    task = load_built_in(name)
    assert (len(task.train), len(task.test)) == (120, 80)
    assert "model-written" in task.title
    assert "GLUE" not in task.title
    assert not {e.cluster for e in task.train} & {e.cluster for e in task.test}
    pairs = {}
    for example in (*task.train, *task.test):
        pairs.setdefault(example.cluster, {})[example.label] = example.texts[0]
    assert len(pairs) == 100
    assert all(len(set(map(get_pronunciation, pair.values()))) == 2 for pair in pairs.values())
    assert set(Counter(e.cluster for e in load_built_in(name, train=20).train).values()) == {2}


def test_acceptability_word_counts_are_equal_across_labels():
    task, word_counts = load_built_in("acceptability"), [Counter(), Counter()]
    for example in (*task.train, *task.test):
        word_counts[example.label].update(re.findall(r"[\w']+", example.texts[0].lower()))
    assert word_counts[0] == word_counts[1]
