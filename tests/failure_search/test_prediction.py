from pytest_asrdiff.failure_search.prediction import (
    Checkpoint,
    ErrorPredictor,
    Objective,
    Ranker,
    extract_spans,
)
from pytest_asrdiff.failure_search.queries import Cost


def test_spans_are_whole_phrases_of_the_sentence():
    sentence = (
        "we have said that the new government of kosovo should respect the rights of all "
        "minorities and of the press"
    )
    spans = extract_spans([sentence])
    assert all(text in sentence and 3 <= len(text.split()) <= 12 for text in spans)
    assert {word for text in spans for word in text.split()} >= {"said", "kosovo", "press"}
    assert not {text.split()[-1] for text in spans} & {"the", "of", "should", "new"}
    assert spans["the new government of kosovo"] > spans["of kosovo should respect"]


def test_ranker_selects_one_text_for_a_word_and_none_for_an_excluded_word():
    ranker = Ranker(dict.fromkeys(["pagoda", "pagoda pagoda", "tundra"], 1), str.split)
    predictor = ErrorPredictor(["a", "b"], ranker.vocabulary, Checkpoint(""))

    def select_texts(excluded_words):
        objective = Objective(
            *predictor.predict_findings("a", excluded_words), Cost(0, 1), Cost(0, 1)
        )
        return sorted(ranker.select_texts(3, [objective], tried_texts=[]))

    assert select_texts([]) == ["pagoda", "tundra"]
    assert select_texts(["pagoda"]) == ["tundra"]
