"""`Alignment`, and the diffs built from it."""

import pytest
from wcwidth import wcswidth

from pytest_asrdiff.metrics.alignment import (
    Alignment,
    Cell,
    Site,
    Step,
    build_diff_columns,
    count_edits,
)
from pytest_asrdiff.metrics.scoring import score


def align_texts(reference, hypothesis):
    return Alignment(reference.split(), hypothesis.split())


def test_alignment_is_a_sequence_of_steps():
    alignment = align_texts("a b", "a x y")
    steps = (
        Step("equal", "a", "a", 0),
        Step("insert", "", "x", 1),
        Step("substitute", "b", "y", 1),
    )
    assert (tuple(alignment), len(alignment), alignment[1:]) == (steps, 3, steps[1:])
    assert alignment == steps == align_texts("a b", "a x y") != align_texts("a b", "a b")
    assert hash(alignment) == hash(steps)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "edits", "sites", "confusions"),
    [
        ("", "", (0, 0, 0), [], []),
        ("a b", "a b", (0, 0, 0), [], []),
        ("a b c", "a x c", (1, 0, 0), [(1, True)], [("b", "x")]),
        ("a b", "", (0, 2, 0), [(0, True), (1, True)], [("a", ""), ("b", "")]),
        ("", "x", (0, 0, 1), [(0, False)], [("", "x")]),
        ("a", "a x y", (0, 0, 2), [(1, False), (1, False)], [("", "x"), ("", "y")]),
    ],
)
def test_errors_agree_across_views(reference, hypothesis, edits, sites, confusions):
    alignment = align_texts(reference, hypothesis)
    errors = [step for step in alignment if step.op != "equal"]
    assert count_edits(reference.split(), hypothesis.split()) == edits
    assert alignment.error_sites == [step.site for step in errors] == sites
    assert alignment.confusions == [(s.reference, s.hypothesis) for s in errors] == confusions


def test_insertion_site_sorts_before_the_word_that_it_precedes():
    assert Site(0, True) < Site(1, False) < Site(1, True)


@pytest.mark.parametrize(
    ("hypothesis", "expected"),
    [
        ("a b c d", (0, 0)),
        ("a d", (0, 0)),
        ("x b c y", (0, 0)),
        ("c d", (-2, 0)),
        ("x a b c", (1, -1)),
        ("a b c x y z", (0, 2)),
        ("", (0, -4)),
    ],
)
def test_boundary_surplus(hypothesis, expected):
    assert align_texts("a b c d", hypothesis).boundary_surplus == expected


def test_diff_columns_align_several_hypotheses():
    padding, match = Cell("equal", ""), Cell("equal", "a")
    assert build_diff_columns([align_texts("a b", "x a b"), align_texts("a b", "a")]) == [
        [padding, Cell("insert", "x"), padding],
        [match, match, match],
        [Cell("equal", "b"), Cell("equal", "b"), Cell("delete", "b")],
    ]


def test_diff_shows_a_deletion_as_an_asterisk():
    assert score("b c d", "b d").diff() == "REF: b c d\nHYP: b * d\n       D"


def test_diff_of_equal_texts_has_no_marker_line():
    assert score("b c", "b c").diff() == "REF: b c\nHYP: b c"


def test_steps_carry_reference_positions():
    assert score("b c d e f", "a b x d f g").alignment[0] == Step("insert", "", "a", 0)
    assert score("b c", "b c d").alignment[-1] == Step("insert", "", "d", 2)
    assert score("b c d", "b d").alignment[1] == Step("delete", "c", "", 1)
    assert score("b c d", "b x d").alignment[1] == Step("substitute", "c", "x", 1)


def test_diff_aligns_columns_and_marks_each_error():
    assert score("turn off the light", "turn of the light now").diff().splitlines() == [
        "REF: turn off the light *",
        "HYP: turn of  the light now",
        "          S             I",
    ]


def test_diff_aligns_columns_wide_characters():
    reference, hypothesis, markers = (
        score("天气 good", "天 bad", normalizer="none").diff().splitlines()
    )
    assert wcswidth(reference.removesuffix("good")) == wcswidth(hypothesis.removesuffix("bad"))
    assert wcswidth(reference.removesuffix("good")) == markers.rindex("S")


def test_diff_wraps_and_elides():
    assert max(map(len, score("word " * 200, "").diff().splitlines())) <= 100
    assert "[188 words]" in score("word " * 200 + "end", "word " * 200).diff()


def test_diff_shows_control_characters_as_text():
    diff = score("red", "\x1b[31mred\x07\u202e", normalizer="none").diff()
    assert r"\x1b[31mred\x07\u202e" in diff
