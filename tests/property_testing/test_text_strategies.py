import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pytest_asrdiff as ad
from pytest_asrdiff import strategies as speech
from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH, read_sentences
from pytest_asrdiff.metrics.phonemes import get_phonemes
from pytest_asrdiff.metrics.scoring import spell_out
from pytest_asrdiff.runtime.context import get_session


def draw_examples(strategy, count=100):
    """Draw with Hypothesis's default health checks and deadline."""
    values = []

    @settings(settings.get_profile("default"), max_examples=count, database=None)
    @given(strategy)
    def collect_value(value):
        values.append(value)

    collect_value()
    return values


def test_sentences_are_complete():
    assert set(draw_examples(speech.sentences())) <= set(read_sentences(BUILT_IN_CORPUS_PATH))
    texts = ["The cat sat on the mat.", "Cats sleep.", "A cat."]
    assert set(draw_examples(speech.sentences(texts, containing="CAT", min_words=3))) == {texts[0]}


@pytest.mark.parametrize("name", ["numbers", "dates", "times", "money", "codes"])
def test_written_and_spoken_forms_score_alike(name):
    for text in draw_examples(getattr(speech, name)()):
        spoken = spell_out(text)
        assert not any(map(str.isdigit, spoken))
        assert not ad.score(text, spoken).errors


def test_codes_are_spelled_and_may_be_written_joined():
    for code in draw_examples(speech.codes(), 300):
        assert spell_out(code) == " ".join(map(spell_out, code.split()))
        assert not ad.score(code, code.replace(" ", "")).errors


def test_minimal_pairs_differ_in_one_phoneme():
    for first, second in draw_examples(speech.minimal_pairs()):
        assert (
            sum(a != b for a, b in zip(get_phonemes(first), get_phonemes(second), strict=True)) == 1
        )
    assert ("bat", "pat") in draw_examples(speech.minimal_pairs(contrast=("B", "P")))


def test_templates_fill_their_slots():
    texts = draw_examples(speech.templates("call {name} at {time}", name=["home"]))
    assert all(text.startswith("call home at ") and text.endswith(".m.") for text in texts)


@pytest.mark.parametrize(
    ("make_strategy", "reason"),
    [
        (lambda: speech.sentences("one text"), "texts='one text'"),
        (lambda: speech.sentences(containing="zzz"), "containing='zzz'"),
        (lambda: speech.numbers(min_value=5, max_value=1), "min_value=5 .* max_value=1"),
        (lambda: speech.templates("call {nmae}"), "Did you mean 'name'"),
        (
            lambda: speech.transformed(["Yes."], "adjacent_deletion"),
            "adjacent_deletion applies to none",
        ),
    ],
)
def test_invalid_options_are_rejected(make_strategy, reason):
    with pytest.raises(ad.AsrdiffError, match=reason):
        draw_examples(make_strategy())


@pytest.mark.parametrize("name", ["sentences", "numbers", "minimal_pairs", "tenses"])
def test_english_strategies_reject_another_language(name, tmp_path):
    get_session().settings = load_settings(
        {"language": "de"}, working_directory=tmp_path, root_directory=tmp_path
    )
    with pytest.raises(ad.AsrdiffError, match="--asr-language=de"):
        draw_examples(getattr(speech, name)())


def test_settings_are_read_when_the_test_starts(make_session):
    strategy = st.lists(speech.numbers().map(str).filter(bool) | speech.dates().flatmap(st.just))
    get_session().settings = make_session(language="de").settings
    with pytest.raises(ad.AsrdiffError, match="--asr-language=de"):
        draw_examples(strategy)


@pytest.mark.models
@pytest.mark.parametrize(
    "name", ["homophones", "augmentations", "adjacent_deletions", "pluralities", "tenses"]
)
def test_transformations_raise_no_health_check(name):
    assert all(case.source != case.follow_up for case in draw_examples(getattr(speech, name)(), 12))
