"""Error counts against known answers: derived from the definition, from jiwer, or published."""

import csv
import itertools
from functools import cache

import jiwer
import pytest

from pytest_asrdiff import score
from pytest_asrdiff.metrics.scoring import spell_out

# Reference, hypothesis, (substitutions, deletions, insertions), character errors. The counts are
# model-labelled, and each pair has only one minimal split into the three types of error.
VERBATIM_PAIRS = [
    ("the ferry leaves at noon", "the ferry leaves at noon", (0, 0, 0), 0),
    ("the ferry leaves at noon", "the berry leaves at noon", (1, 0, 0), 1),
    ("the ferry leaves at noon", "the ferry leaves noon", (0, 1, 0), 3),
    ("the ferry leaves at noon", "the old ferry leaves at noon", (0, 0, 1), 4),
    ("please lock the back gate tonight", "lock the black gate tonight then", (1, 1, 1), 13),
    ("red green blue white", "green blue white red", (0, 1, 1), 8),
    ("go go go go", "go go", (0, 2, 0), 6),
    ("ice cream", "icecream", (1, 1, 0), 1),
    ("Stop now.", "stop now", (2, 0, 0), 2),
    ("no signal", "", (0, 2, 0), 9),
    ("yes", "oh well maybe", (1, 0, 2), 12),
]


def count_edits(result):
    return result.substitutions, result.deletions, result.insertions


def compute_edit_distance(reference, hypothesis):
    """Levenshtein's recurrence, independent of the library that both we and jiwer use."""

    @cache
    def compute_prefix_distance(i, j):
        if not i or not j:
            return i + j
        return min(
            compute_prefix_distance(i - 1, j) + 1,
            compute_prefix_distance(i, j - 1) + 1,
            compute_prefix_distance(i - 1, j - 1) + (reference[i - 1] != hypothesis[j - 1]),
        )

    return compute_prefix_distance(len(reference), len(hypothesis))


def pool_counts(pairs, normalizer):
    first, *rest = (score(*pair, normalizer=normalizer).counts for pair in pairs)
    return sum(rest, first)


def read_pairs(path, column):
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row[column]) for row in csv.DictReader(file)]


@pytest.mark.parametrize(("reference", "hypothesis", "edits", "character_errors"), VERBATIM_PAIRS)
def test_counts_match_definition_and_jiwer(reference, hypothesis, edits, character_errors):
    result = score(reference, hypothesis, normalizer="none")
    assert count_edits(result) == edits == count_edits(jiwer.process_words(reference, hypothesis))
    assert sum(edits) == compute_edit_distance(reference.split(), hypothesis.split())
    assert character_errors == compute_edit_distance(reference, hypothesis)
    assert result.wer == sum(edits) / len(reference.split())
    assert result.cer == character_errors / len(reference) == jiwer.cer(reference, hypothesis)


def test_pooled_rate_is_ratio_of_sums():
    pairs = [row[:2] for row in VERBATIM_PAIRS]
    references, hypotheses = map(list, zip(*pairs, strict=True))
    counts = pool_counts(pairs, "none")
    assert (counts.words, *count_edits(counts)) == (41, 6, 8, 5)
    assert counts.wer == 19 / 41 == jiwer.wer(references, hypotheses)
    assert counts.cer == jiwer.cer(references, hypotheses)


def test_error_count_is_minimal_for_all_short_sequences():
    sequences = [words for size in range(5) for words in itertools.product("ab", repeat=size)]
    for reference, hypothesis in itertools.product(sequences, repeat=2):
        result = score(" ".join(reference), " ".join(hypothesis), normalizer="none")
        assert result.errors == compute_edit_distance(reference, hypothesis)
        assert result.insertions - result.deletions == len(hypothesis) - len(reference)


@pytest.mark.parametrize(
    ("normalizer", "expected_reference", "expected_hypothesis", "edits"),
    [
        ("none", "Um, Dr. Li won't pay $20.", "doctor lee will not pay twenty dollars", (5, 0, 1)),
        ("whisper", "doctor li will not pay $20", "doctor lee will not pay $20", (1, 0, 0)),
        (
            "default",
            "doctor li won't pay twenty dollars",
            "doctor lee won't pay twenty dollars",
            (1, 0, 0),
        ),
    ],
)
def test_counts_after_normalization(normalizer, expected_reference, expected_hypothesis, edits):
    pair = "Um, Dr. Li won't pay $20.", "doctor lee will not pay twenty dollars"
    result = score(*pair, normalizer=normalizer)
    assert " ".join(result.reference_words) == expected_reference
    assert " ".join(result.hypothesis_words) == expected_hypothesis
    assert count_edits(result) == edits
    assert count_edits(jiwer.process_words(expected_reference, expected_hypothesis)) == edits


@pytest.mark.parametrize(
    "text", ["", "The ferry leaves at noon.", "No, I won't march in May!", "A well-lit  room, um?"]
)
def test_spell_out_preserves_text_without_written_forms(text):
    assert spell_out(text) == text


@pytest.mark.parametrize(("column", "errors"), [("b1", 1921), ("b2", 1467), ("s5", 1042)])
def test_librispeech_counts_match_published_values(shared, column, errors):
    pairs = read_pairs(shared / "transcripts" / "librispeech-test-clean.csv", column)
    counts = pool_counts(pairs, "none")
    assert (counts.words, counts.errors) == (52576, errors)


@pytest.mark.parametrize(
    ("column", "wer"), [("ds_0_5_1", 0.487), ("ds_0_6_0", 0.422), ("ds_0_7_3", 0.409)]
)
def test_artie_wer_with_whisper_normalizer(shared, column, wer):
    pairs = read_pairs(shared / "transcripts" / "artie.csv", column)
    assert round(pool_counts(pairs, "whisper").wer, 3) == wer


def test_shared_scoring_cases_in_both_directions(shared):
    lines = (shared.parent / "scoring-cases.tsv").read_text(encoding="utf-8").split("\n")
    rows = [line.split("\t") for line in lines[1:] if line]
    mismatches = []
    for reference, hypothesis, expected, kind in rows:
        for errors in score(reference, hypothesis).errors, score(hypothesis, reference).errors:
            if not (errors >= 1 if expected == "1+" else errors == int(expected)):
                mismatches.append((kind, reference, hypothesis, errors))
    assert rows
    assert not mismatches


def test_spell_out_preserves_harvard_sentences(shared):
    sentences = (shared / "text" / "harvard.txt").read_text(encoding="utf-8").splitlines()
    assert [*map(spell_out, sentences)] == sentences
