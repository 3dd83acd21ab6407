import csv
import re

import fakes
import pytest

import pytest_asrdiff as ad


@pytest.mark.parametrize(
    ("reference", "hypothesis", "term", "expected"),
    [
        ("take Aspirin.", "TAKE ASPIRIN", "aspirin", (1, 1, 0)),
        ("the aspirin is", "aspirin it is", "aspirin", (1, 1, 0)),
        ("aspirin and aspirin", "aspirin and aspen", "aspirin", (2, 1, 0)),
        ("a cat", "a category", "cat", (1, 0, 0)),
        ("new york", "new big york", "New York", (1, 0, 0)),
        ("take 5 mg", "take five milligrams", "5 mg", (1, 1, 0)),
        ("take ibuprofen", "take aspirin", "aspirin", (0, 0, 1)),
        ("aspirin for me and tea for you", "tea for me and aspirin for you", "aspirin", (1, 0, 1)),
    ],
)
def test_counts(make_session, reference, hypothesis, term, expected):
    session = make_session()
    utterance = session.load_tts(fakes.voice)(reference)
    row = ad.measure_keywords(
        session.load_asr(lambda samples: hypothesis), utterance, [term]
    ).by_term[term]
    assert (row.said, row.heard, row.false_insertions) == expected


def test_an_absent_term_is_inconclusive_under_a_recall_limit(make_session):
    session = make_session()
    utterance = session.load_tts(fakes.voice)("take aspirin")
    with pytest.raises(ad.CheckFailed, match='"asprin"') as failure:
        ad.assert_keywords(session.load_asr(fakes.perfect), utterance, ["aspirin", "asprin"])
    result = failure.value.result
    assert (result.verdict, result.reason) == ("inconclusive", "insufficient_data")


def test_recall_matches_a_plain_count_on_real_transcripts(transcripts_path):
    with transcripts_path.open() as file:
        counts = [
            [len(re.findall(r"\bkitchen\b", row[key].lower())) for key in ("text", "wav2vec")]
            for row in csv.DictReader(file)
        ]
    asr, utterances = ad.load_asr("column:wav2vec"), ad.load_recordings(transcripts_path)
    result = ad.measure_keywords(asr, utterances, ["Kitchen"])
    row = result.by_term["Kitchen"]
    assert (row.said, row.heard) == (sum(count for count, _ in counts), sum(map(min, counts)))
    assert (row.recall < 1, result.reason) == (True, "over_limit")
    assert ad.measure_keywords(asr, utterances, ["Kitchen"], min_recall=row.recall)


def test_recall_matches_a_plain_count_on_public_data(shared):
    path = shared / "transcripts" / "librispeech-test-clean.csv"
    with path.open() as file:
        pairs = [
            [row[column].replace("'s", "").split().count("rodolfo") for column in ("text", "b1")]
            for row in csv.DictReader(file)
        ]
    result = ad.measure_keywords(ad.load_asr("column:b1"), ad.load_recordings(path), ["Rodolfo"])
    row = result.by_term["Rodolfo"]
    assert (row.said, row.heard) == (sum(count for count, _ in pairs), sum(map(min, pairs)))
    assert row.heard < row.said
    assert result.verdict == "fail"


@pytest.mark.parametrize("normalizer", ["default", "whisper"])
@pytest.mark.parametrize(
    ("reference", "hypothesis", "term", "expected"),
    [
        ("take 5 mg", "take 5 grams", "mg", (1, 0, 0)),
        ("take 1 mg or 20 mg", "take 1 mg or 20 mg", "mg", (2, 2, 0)),
        ("take 5 g", "take 5 mg", "mg", (0, 0, 1)),
        ("at 30 mph now", "at 30 mph now", "mph", (1, 1, 0)),
        ("go to St Paul", "go to St Paul", "St", (1, 1, 0)),
        ("Xarelto's label", "the relto's label", "Xarelto", (1, 0, 0)),
        ("Xarelto's label", "Xarelto label", "Xarelto", (1, 1, 0)),
        ("AT&T's plan", "AT&T's plan", "AT&T", (1, 1, 0)),
    ],
)
def test_a_term_matches_as_a_unit_or_a_possessive(
    make_session, normalizer, reference, hypothesis, term, expected
):
    session = make_session(normalizer=normalizer)
    utterance = session.load_tts(fakes.voice)(reference)
    row = ad.measure_keywords(
        session.load_asr(lambda samples: hypothesis), utterance, [term]
    ).by_term[term]
    assert (row.said, row.heard, row.false_insertions) == expected
