"""The five transformations, with the real tagger, dictionaries and masked language model."""

import random
from pathlib import Path

import numpy as np
import pytest

from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.metrics.phonemes import are_homophones
from pytest_asrdiff.runtime.rewriting import apply_transformation
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.text_transforms.lexical import HOMOPHONE_BANK

BUILT_IN_CORPUS_PATH = ("homophone", "augmentation", "adjacent_deletion", "plurality", "tense")


@pytest.fixture(scope="module")
def session():
    return Session(
        load_settings({"cache": "off"}, working_directory=Path.cwd(), root_directory=Path.cwd())
    )


@pytest.fixture
def get_follow_ups(session):
    return lambda name, text, **options: [
        c.follow_up for c in apply_transformation(session, name, text, **options)
    ]


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("The red fox ran home.", "fox", ["The fox home."]),
        ("The red fox ran home.", "red", ["Red ran home."]),
        ("The red fox ran home.", "home", ["The red fox home."]),
        ("Well, I don't see it.", "see", ["Well, I see."]),
        ("Well, I don't see it.", "i", ["I see it."]),
        ("We need 2 big eggs", "two", ["We 2 eggs"]),
        ("we go and we stay", "we", ["we and we stay", "we go we"]),
        ("The red fox", "red", []),
        ("The red fox ran home.", "dog", []),
    ],
)
def test_adjacent_deletion(get_follow_ups, text, word, expected):
    assert sorted(get_follow_ups("adjacent_deletion", text, words=[word])) == expected


def test_homophone_returns_different_sentence(session):
    cases = apply_transformation(session, "homophone", "Sift the flour twice.", words=["flour"])
    assert "A bee landed on the yellow flower." in [case.follow_up for case in cases]
    assert {(c.aimed_at, c.changed, c.keeps_source) for c in cases} == {
        (("flour",), ("flower",), False)
    }


def test_corpus_homophones_exclude_names_and_spelling_variants(make_session, tmp_path):
    (tmp_path / "corpus.txt").write_text(
        "A boulder blocked the path.\nWe met Mr Browne.\nWhat a nice colour.\nInsert the disc.\n"
    )
    session = make_session(corpus="corpus.txt")
    text = "The brown disk has a bolder color."
    cases = apply_transformation(
        session, "homophone", text, words=["bolder", "brown", "disk", "color"]
    )
    assert [case.follow_up for case in cases] == ["A boulder blocked the path."]


def test_every_marked_word_has_homophone_in_bank():
    marked = {
        word.strip("*.,?").lower() for word in HOMOPHONE_BANK.read_text().split() if word[0] == "*"
    }
    assert len(marked) > 300
    assert [w for w in marked if not any(are_homophones([w], [o]) for o in marked - {w})] == []


@pytest.mark.models
@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("The box is held by a clip.", "box", "The boxes are held by a clip."),
        ("A good book informs us.", "book", "Good books inform us."),
        ("These pills do no harm.", "pills", "This pill does no harm."),
        ("The women wear jeans.", "women", "The woman wears jeans."),
        ("Acid burns holes in cloth.", "holes", "Acid burns a hole in cloth."),
        ("THE DOG IS HUNGRY", "dog", "THE DOGS ARE HUNGRY"),
        ("i voted against this report", "report", "i voted against these reports"),
    ],
)
def test_plurality_preserves_agreement(get_follow_ups, text, word, expected):
    assert get_follow_ups("plurality", text, words=[word])[0] == expected


@pytest.mark.models
@pytest.mark.parametrize(
    "text",
    [
        "this has been done in no less than fifteen member states",
        "We need the information and the legislation.",
        "The cat and the dog are here.",
        "Each of the boys has one.",
        "The report is a success.",
        "We chose between the plans.",
        "I like the dog that barks.",
        "There is a cat.",
        "all the problems we have had with this tax stem from fear",
        "The dog barks and bites.",
    ],
)
def test_plurality_skips_ambiguous_nouns(get_follow_ups, text):
    assert get_follow_ups("plurality", text) == []


@pytest.mark.models
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "this has been done in no less than fifteen member states",
            "this had been done in no less than fifteen member states",
        ),
        (
            "It's easy, and I don't think we can't go.",
            "It was easy, and I didn't think we couldn't go.",
        ),
        ("They've left and he won't come.", "They had left and he wouldn't come."),
        ("we must also act if we cannot wait", "we also had to act if we could not wait"),
        ("Does the bus stop here?", "Did the bus stop here?"),
        ("we must go and see the reports", "we had to go and see the reports"),
        ("we want to go and see the reports", None),  # "and saw" or "and see"
        ("Green moss grows on the rock.", "Green moss grew on the rock."),
        ("Close the door when you leave.", None),
        ("If you want, take the bus.", None),
        ("Call Anna when you arrive.", None),
        ("She saw a cat.", None),
        ("there are many problems which crop up again and again", None),
        ("We leave tomorrow.", None),
        ("we should ensure that it is done", None),
    ],
)
def test_tense_converts_all_verbs_or_none(get_follow_ups, text, expected):
    assert get_follow_ups("tense", text) == ([expected] if expected else [])


@pytest.mark.models
def test_augmentation_inserts_one_word_next_to_target(session):
    cases = apply_transformation(
        session, "augmentation", "He lent his coat to Anna.", words=["coat"]
    )
    assert cases
    for case in cases:
        (word,) = case.changed
        assert case.follow_up == f"He lent his {word} coat to Anna."


@pytest.mark.models
def test_augmentation_is_seeded_and_preserves_global_rng_state(make_session):
    import torch

    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def sample_cases(session):
        text = "He lent his coat to the stranger."
        return [
            tuple(apply_transformation(session, "augmentation", text, seed=seed))
            for seed in range(3)
        ]

    initial_states = get_rng_states()
    first = sample_cases(make_session(cache="off"))
    assert get_rng_states() == initial_states
    torch.rand(1)
    assert sample_cases(make_session(cache="off")) == first
    assert len(set(first)) > 1


@pytest.mark.models
@pytest.mark.parametrize("name", BUILT_IN_CORPUS_PATH)
def test_follow_up_differs_from_source_on_edge_cases(session, name):
    texts = ["", " ", "...", "a", "[MASK] is the \0 dog", "'s", "打开 the door", "we see " * 300]
    normalize = session.get_scorer(None).tokenize
    targets = ["see", "dog", "door"]
    cases = [
        case for text in texts for case in apply_transformation(session, name, text, words=targets)
    ]
    assert [case for case in cases if normalize(case.follow_up) == normalize(case.source)] == []


@pytest.mark.models
def test_plurality_applies_to_over_one_third_of_public_sentences(session, shared):
    files = (shared / "text" / name for name in ("europarl.txt", "harvard.txt"))
    texts = [text for file in files for text in file.read_text().splitlines()[-50:]]
    assert (
        sum(bool(apply_transformation(session, "plurality", text)) for text in texts)
        > len(texts) / 3
    )
