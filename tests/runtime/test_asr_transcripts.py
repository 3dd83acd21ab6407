"""A `py:` backend's word times survive the caches, worker processes and baseline files."""

import math

import fakes
import numpy as np
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.datasets.baseline_file import read_baseline
from pytest_asrdiff.errors import BackendError

MODEL = """
import os

import fakes
import numpy as np
import pytest_asrdiff as ad

def transcribe(samples):
    text = fakes.logged(samples)
    step = np.float32(os.environ.get("WORD_SECONDS", 0.5))
    words = [
        ad.Word(word, index * step, (index + 1) * step, confidence=0.9, speaker="a")
        for index, word in enumerate(text.split())
    ]
    return ad.Transcript(text, words)
"""
CONFIG = '[tool.asrdiff.asr.x]\nspec = "py:timed_model:transcribe"\n'
TEXTS = [f"open door {index}" for index in range(8)]


def create_transcript(text, step=0.5):
    words = enumerate(text.split())
    return ad.Transcript(text, [ad.Word(w, i * step, (i + 1) * step, 0.9, "a") for i, w in words])


@pytest.fixture
def start_run(make_session, tmp_path, monkeypatch):
    """Return a factory of the timed ASR, each in a new session."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "timed_model.py").write_text(MODEL)
    sessions = []

    def start(options="", **flags):
        (tmp_path / "pyproject.toml").write_text(CONFIG + options)
        sessions.append(make_session(**flags))
        return sessions[-1].asrs["x"]

    yield start
    for session in sessions:
        session.close()


def get_transcripts(asr):
    return asr.get_transcripts(map(fakes.voice, TEXTS))


@pytest.mark.parametrize("workers", ["auto", "1"])
def test_words_survive_workers_and_the_run_cache(start_run, workers):
    asr = start_run(workers=workers)
    assert get_transcripts(asr) == get_transcripts(asr) == list(map(create_transcript, TEXTS))
    assert asr.transcribe_all(map(fakes.voice, TEXTS)) == TEXTS
    assert len(asr.session.log.calls) == len(TEXTS)


def test_words_survive_the_persistent_cache(start_run, tmp_path):
    get_transcripts(start_run("version = 1"))
    (tmp_path / "calls.log").write_text("")
    asr = start_run("version = 1")
    assert get_transcripts(asr) == list(map(create_transcript, TEXTS))
    assert (asr.session.log.calls, asr.session.log.notes) == ([], [])
    # Only the verification sample.
    assert len((tmp_path / "calls.log").read_text().splitlines()) == 5


def test_changed_word_times_invalidate_the_persistent_cache(start_run, monkeypatch):
    get_transcripts(start_run("version = 1"))
    monkeypatch.setenv("WORD_SECONDS", "0.25")
    asr = start_run("version = 1")
    assert get_transcripts(asr) == [create_transcript(text, 0.25) for text in TEXTS]
    (note,) = asr.session.log.notes
    assert "`words`" in note


def test_words_survive_a_baseline_file(project):
    project.write_file("timed_model.py", MODEL)
    project.write_file("pyproject.toml", CONFIG)
    flags = ["--asr-baseline=asr.json", "--asr-limit=40"]
    assert project.run(*flags, "--asr-update").ret == 0
    entries = read_baseline(project.path / "asr.json").asrs["x"].utterances
    assert len(entries) == 40
    assert [entry.transcript for entry in entries] == [create_transcript(e.id) for e in entries]
    assert project.run_with_report(*flags)[1]["gates"][0]["verdict"] == "pass"


def transcribe_with(output):
    return ad.load_asr(lambda samples: output).get_transcripts([fakes.voice("hello")])[0]


@pytest.mark.parametrize("number_type", [np.float16, np.float32, np.float64, np.int64, int])
def test_numpy_scalars_become_builtins(number_type):
    text, numbers = np.str_("hello"), map(number_type, (0, 2, 1))
    transcript = transcribe_with(ad.Transcript(text, [ad.Word(text, *numbers)]))
    assert transcript == ad.Transcript("hello", [ad.Word("hello", 0.0, 2.0, 1.0)])
    assert (type(transcript.text), type(transcript.words[0].end)) == (str, float)


@pytest.mark.parametrize(
    ("start", "end"),
    [(math.nan, 1), (0, np.float32("nan")), (0, math.inf), (-0.5, 1), (None, -1), (2, 1)],
)
def test_invalid_times_are_rejected(start, end):
    with pytest.raises(BackendError, match=r"Word\(text='hello'.*0 <= start <= end"):
        transcribe_with(ad.Transcript("hello", [ad.Word("hello", start, end)]))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ({"text": "hello"}, "{'text': 'hello'}"),
        (b"hello", "b'hello'"),
        (ad.Transcript(None), "$.text"),
        (ad.Transcript("hello", ["hello"]), "$.words[0]"),
        (ad.Transcript("hello", [("hello", 0, 1)]), "$.words[0]"),
        (ad.Transcript("hello", [ad.Word("hello", "0.5")]), "$.words[0].start"),
        (ad.Transcript("hello", [ad.Word("hello", speaker=1)]), "$.words[0].speaker"),
        (ad.Transcript("hello", [ad.Word("hello", np.zeros(2))]), "array("),
    ],
)
def test_wrong_types_are_rejected(output, expected):
    with pytest.raises(BackendError) as caught:
        transcribe_with(output)
    assert expected in str(caught.value)
