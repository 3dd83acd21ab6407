"""Properties of normalisation and scoring that hold for any text."""

import jiwer
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from pytest_asrdiff.metrics.normalizers.english_reading import (
    tokenize_plain_text,
    tokenize_with_rules,
)
from pytest_asrdiff.metrics.scoring import Scorer, score, spell_out

FRAGMENTS = """
    0 1 2 5 00 05 12 30 100 250 1999 1,000 3.5 10:30 555-0142 1/2 ½ ² $ € £ % ° & + - . , : / ' " (
    ) # st th s am p.m. kg mm m k million hundred and a one five oh double March May Jan. Mr. Dr.
    St. No. etc. U.S. ER er um uh huh hmm it it's isn't is not dog's to day today colour color é
    <unk> [noise] com x 天 氣 दि ５ ’
"""
texts = st.lists(
    st.tuples(st.sampled_from(FRAGMENTS.split()), st.sampled_from(["", " ", " "])).map("".join),
    max_size=8,
).map("".join)
any_texts = texts | st.text(max_size=20)
short_texts = st.lists(st.sampled_from(["a", "b", "cat", "Cat", "é"]), max_size=12).map(" ".join)
property_settings = settings(max_examples=300, deadline=None, database=None)


@seed(1)
@property_settings
@given(texts, st.sampled_from(["en", "de"]))
def test_normalising_is_idempotent(text, language):
    scorer = Scorer(language=language)
    words = scorer.tokenize(text)
    assert scorer.tokenize(" ".join(words)) == words


@seed(2)
@property_settings
@given(short_texts.filter(bool), short_texts)
def test_counts_match_jiwer(reference, hypothesis):
    actual = score(reference, hypothesis, normalizer="none")
    expected = jiwer.process_words(reference, hypothesis)
    assert (actual.substitutions, actual.deletions, actual.insertions) == (
        expected.substitutions,
        expected.deletions,
        expected.insertions,
    )
    assert actual.cer == jiwer.cer(reference, hypothesis)


@seed(3)
@property_settings
@given(any_texts, any_texts)
def test_reference_words_depend_on_the_reference_alone(reference, hypothesis):
    result = score(reference, hypothesis)
    assert result.reference_words == Scorer().tokenize(reference)
    assert result.words == len(result.reference_words)


@seed(4)
@property_settings
@given(any_texts, any_texts)
def test_the_alignment_reproduces_both_texts_and_agrees_with_the_counts(reference, hypothesis):
    result = score(reference, hypothesis)
    steps = result.alignment
    assert tuple(step.reference for step in steps if step.op != "insert") == result.reference_words
    assert tuple(s.hypothesis for s in steps if s.op != "delete") == result.hypothesis_words
    assert sum(step.op == "insert" for step in steps) == result.insertions
    assert sum(step.op != "equal" for step in steps) == result.errors


@seed(5)
@property_settings
@given(any_texts)
def test_spelling_out_adds_no_errors(text):
    assert score(text, spell_out(text)).errors == 0


@seed(6)
@property_settings
@given(
    st.integers(0, 10**7),
    st.integers(0, 10**7),
    st.sampled_from(["{}", "{:,}", "${:,}", "{}%", "{} kg", "-{}", "0.{}", "{}th"]),
)
def test_a_number_matches_only_its_spoken_form(first, second, form):
    spoken = spell_out(form.format(second))
    assert not any(map(str.isdigit, spoken))
    assert (score(form.format(first), spoken).errors == 0) == (first == second)
    assert score(spoken, form.format(second)).errors == 0


@seed(7)
@property_settings
@given(
    st.lists(
        st.sampled_from([*"aUs '.-,!’“—…", "um", "Mr", "hm", "com", "www", "etc", "No", "Jan"]),
        max_size=8,
    ).map("".join)
)
def test_plain_text_fast_path_matches_the_rules(text):
    assert tokenize_plain_text(text) in (None, tokenize_with_rules(text).words)


@seed(8)
@property_settings
@given(st.text(max_size=12), st.sampled_from(["en", "de", "zh"]))
def test_normalising_any_characters_is_idempotent(text, language):
    scorer = Scorer(language=language)
    words = scorer.tokenize(text)
    assert scorer.tokenize(" ".join(words)) == words


@seed(9)
@property_settings
@given(texts, texts)
def test_counts_of_normalised_words_match_jiwer(reference, hypothesis):
    actual = score(reference, hypothesis)
    expected = jiwer.process_words(
        " ".join(actual.reference_words), " ".join(actual.hypothesis_words)
    )
    assert (actual.substitutions, actual.deletions, actual.insertions) == (
        expected.substitutions,
        expected.deletions,
        expected.insertions,
    )
