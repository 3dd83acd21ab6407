"""The tense transformation: every present verb to the past, or no case if one is ambiguous."""

from collections.abc import Iterator
from enum import Enum, auto

import regex

from pytest_asrdiff.text_transforms.base import Request, Rewrite, Sentence
from pytest_asrdiff.text_transforms.lexicon import (
    BARE_INFINITIVE_VERBS,
    FINITE,
    NOUNS,
    PAST,
    RELATIVE_PRONOUNS,
    SUBJECT_PRONOUNS,
    get_lemmas,
    get_tag_scores,
    inflect_verb,
    is_form_of,
    is_likely_verb,
    lemmatize_present_verb,
    lemmatize_verb,
    parse_word_set,
)

_ALWAYS_PRESENT = parse_word_set("am is are has does 'm 're 've 'll shall must")
_MODALS = parse_word_set("can ca may will wo sha")
_COORDINATORS = parse_word_set("and or but , then nor")
_IDIOMS = {("as", "regards"), ("as", "follows"), ("as", "concerns")}
_DO_FORMS = parse_word_set("do does did")

_PAST_FORMS = {
    "am": "was",
    "is": "was",
    "are": "were",
    "'m": " was",
    "'re": " were",
    "'ve": " had",
    "can": "could",
    "ca": "could",
    "may": "might",
    "'ll": " would",
    **dict.fromkeys(("will", "wo", "shall", "sha"), "would"),
}
_FUTURE_MODALS = {"will", "wo", "shall", "sha", "'ll"}
_CONDITIONAL_MODALS = {"would", "should", "could", "might", "ought", "'d"}
# Words that tie a sentence to the present, idioms, and contractions without their apostrophe.
_PRESENT_ONLY = regex.compile(
    r"\b(tomorrow|tonight|nowadays|these days|at present|presently|currently|right now|hereby"
    r"|at the moment|the present|(?<!the )next \w+|please|thank you|let|that is to say|what is more"
    r"|i (mean|quote)|you (know|see)|(has|have|ve|s) got|needs? (not|only|n't|hardly)|ai n't"
    r"|polluter pays|(may|shall) (i|we)|(can|will) you|how do you do|be it|like to"
    r"|(do|does|is|are|ca|wo|has|have)nt|im|ive|thats|lets)\b"
)
# Log odds of the past form against the present one, once the other verbs are in the past.
_LIKELY_VERB_THRESHOLD = -2.0
_POSSIBLE_VERB_THRESHOLD = -1.0


class _Confidence(Enum):
    """The confidence that a token is a present-tense verb."""

    CERTAIN = auto()
    LIKELY = auto()
    POSSIBLE = auto()
    """Not tagged as a verb, but in a position where a present verb is possible."""
    AMBIGUOUS = auto()
    """An imperative, or a form that may be an infinitive or a subjunctive."""


def generate_past_tense(request: Request) -> Iterator[Rewrite]:
    sentence = request.sentence
    if _PRESENT_ONLY.search(" ".join(sentence.tokens)):
        return
    confidences: dict[int, _Confidence] = {}
    for index in sentence.indices:
        if confidence := _classify_token(sentence, index, confidences):
            confidences[index] = confidence
    verbs = [i for i in confidences if confidences[i] in (_Confidence.CERTAIN, _Confidence.LIKELY)]
    if _Confidence.AMBIGUOUS in confidences.values() or not _is_present_tense(sentence, verbs):
        return
    edits: dict[int, str] = {}
    for index in verbs:
        if (verb_edits := _get_past_edits(sentence, index)) is None:
            return
        edits |= {i: token for i, token in verb_edits.items() if token != sentence[i]}
    if edits and _is_confirmed_by_model(request, confidences, edits):
        yield request.build_rewrite(edits)


def _is_present_tense(sentence: Sentence, verbs: list[int]) -> bool:
    """Under "should" or "would", a past clause is wrong: "we should see that it was done"."""
    finite = [i for i in sentence.indices if i in verbs or sentence.get_tag(i) in FINITE]
    if all(sentence[i] in _FUTURE_MODALS for i in verbs):
        return False
    return not any(sentence[i] in _CONDITIONAL_MODALS for i in finite if i < verbs[-1])


def _get_past_edits(sentence: Sentence, index: int) -> dict[int, str] | None:
    word, verb = sentence[index], sentence.skip_adverbs(index, 1)
    if word == "must":
        adverbs = [sentence[i] for i in range(index + 1, verb)]
        is_epistemic = sentence[verb] == "have" and sentence.get_tag(verb + 1).endswith("N")
        can_move_adverb = len(adverbs) < 2 and not {"not", "n't", "never"} & set(adverbs)
        if is_epistemic or not can_move_adverb or not lemmatize_verb(sentence[verb], "VB"):
            return None
        return {index: adverbs[0], index + 1: "had to"} if adverbs else {index: "had to"}
    if word == "'s":
        if sentence[verb] == "been":
            return {index: " had"}
        tag = sentence.get_tag(verb)
        return None if tag[:1] == "V" and tag[2] != "G" else {index: " was"}
    if word == "can" and sentence.is_clitic(index + 1):
        return {index: "could "}
    is_question = sentence.is_initial(index) and "i" in (sentence[index + 1], sentence[index + 2])
    if word == "are" and is_question:
        return {index: "was"}
    return {index: past} if (past := _get_past_form(word)) else None


def _get_past_form(word: str) -> str | None:
    if word in _PAST_FORMS:
        return _PAST_FORMS[word]
    return next(iter(inflect_verb(lemmatize_present_verb(word) or "", "VBD")), None)


def _is_confirmed_by_model(
    request: Request, confidences: dict[int, _Confidence], edits: dict[int, str]
) -> bool:
    """In a past-tense context, the model prefers the past form of a verb but not of a noun."""
    sentence = request.sentence
    uncertain = (index for index in confidences if confidences[index] is not _Confidence.CERTAIN)
    forms = ((index, _get_past_form(sentence[index])) for index in uncertain)
    past_forms = {index: form for index, form in forms if form and form != sentence[index]}
    gaps = [request.mask_token(index, edits) for index in past_forms]
    for index, likelihood in zip(past_forms, request.model.score_gaps(gaps), strict=True):
        present, past = likelihood(sentence[index]), likelihood(past_forms[index])
        is_verb = confidences[index] is _Confidence.LIKELY
        threshold = _LIKELY_VERB_THRESHOLD if is_verb else _POSSIBLE_VERB_THRESHOLD
        if present is None or past is None:
            if is_verb and "NOUN" in get_lemmas(sentence[index]):
                return False
        elif (past - present > threshold) != is_verb:
            return False
    return True


def _classify_token(
    sentence: Sentence, index: int, confidences: dict[int, _Confidence]
) -> _Confidence | None:
    if sentence.is_name(index):
        return None
    word, tag = sentence[index], sentence.get_tag(index)
    previous = sentence.skip_adverbs(index, -1)
    if word == "am" and "i" not in (sentence[previous], sentence[index + 1]):
        return None
    if word in _ALWAYS_PRESENT:
        return _Confidence.AMBIGUOUS if sentence.has_tag(index - 1, "AT0") else _Confidence.CERTAIN
    if word == "'s":
        if sentence[previous] in SUBJECT_PRONOUNS | {"that", "what", "who", "here", "where"}:
            return _Confidence.CERTAIN
        return None if tag == "POS" else _Confidence.AMBIGUOUS
    if word in _MODALS:
        return _classify_modal(sentence, index)
    if (sentence[index - 1], word) in _IDIOMS:
        return None
    if word == "be":
        return _Confidence.AMBIGUOUS if sentence.is_initial(index) else None
    if not lemmatize_present_verb(word):
        return _Confidence.AMBIGUOUS if tag in ("VVZ", "VVB") and not get_lemmas(word) else None
    if lemmatize_verb(word, "VBD") not in (None, word):  # "found", "saw" and "lay"
        return None
    if lemmatize_verb(word, "VBZ"):
        return _classify_s_form(sentence, index, previous)
    return _classify_base_form(sentence, index, previous, confidences)


def _classify_modal(sentence: Sentence, index: int) -> _Confidence | None:
    verb_follows = lemmatize_verb(sentence[sentence.skip_adverbs(index, 1)], "VB")
    if not sentence.has_tag(index, "VM0"):
        in_noun_phrase = sentence.has_tag(index - 1, "AT", "AJ", "DP", "PR", "CR")
        return None if in_noun_phrase else _Confidence.AMBIGUOUS
    has_subject = {sentence[index - 1], sentence[index + 1]} & SUBJECT_PRONOUNS
    return _Confidence.CERTAIN if verb_follows or has_subject else _Confidence.AMBIGUOUS


def _classify_s_form(sentence: Sentence, index: int, previous: int) -> _Confidence | None:
    if sentence[previous] in ("he", "she"):
        return _Confidence.CERTAIN
    if sentence.has_tag(index, "VVZ"):
        if sentence.has_tag(previous, "AT", "DP", "PO") or not sentence[previous]:
            return _Confidence.AMBIGUOUS
        if "NOUN" in get_lemmas(sentence[index]) and sentence[previous] not in (
            "it",
            "which",
            "who",
        ):
            return _Confidence.LIKELY
        return _Confidence.CERTAIN
    if sentence[previous] in ("it", "this", "which", "who"):
        return _Confidence.AMBIGUOUS
    # "the aim that we wish to achieve demands new measures"
    precedes_object = sentence.has_tag(index + 1, "AT0", "DPS", "AJ0")
    follows_verb = sentence.has_tag(previous, "V")
    if follows_verb and precedes_object and "VVZ" in get_tag_scores(sentence[index]):
        return _Confidence.AMBIGUOUS
    return _classify_non_verb(sentence, index, previous, "VVZ")


def _classify_base_form(
    sentence: Sentence, index: int, previous: int, confidences: dict[int, _Confidence]
) -> _Confidence | None:
    word, tag, previous_word = sentence[index], sentence.get_tag(index), sentence[previous]
    is_verb = tag[0] == "V" and tag[2] in "BI"
    if sentence.is_initial(index) or not previous_word:
        if word in ("do", "have") and _is_inverted(sentence, index):
            return _Confidence.CERTAIN
        return _Confidence.AMBIGUOUS if is_verb or _may_be_imperative(sentence, index) else None
    if previous_word == "to" or _follows_auxiliary(sentence, index):
        return None
    if previous_word in ("i", "we", "they") and (is_verb or "VVB" in get_tag_scores(word)):
        return _Confidence.CERTAIN if is_verb or previous == index - 1 else _Confidence.AMBIGUOUS
    if tag[0] == "V" and not is_verb:
        return None
    takes_object = sentence.has_tag(index + 1, "AT0", "DPS") and tag[:2] in ("NN", "AJ", "AV")
    if previous_word in (",", "then", ";", ":") and (is_verb or takes_object):
        return _Confidence.AMBIGUOUS
    if not is_verb:
        if previous_word in ("which", "who"):
            return _Confidence.AMBIGUOUS
        return _classify_non_verb(sentence, index, previous, "VVB")
    if previous_word in _COORDINATORS:
        return _classify_conjunct(sentence, index, confidences)
    governor = _find_previous_verb(sentence, index)
    takes_infinitive = is_form_of(sentence[governor], BARE_INFINITIVE_VERBS)
    if takes_infinitive and previous_word not in RELATIVE_PRONOUNS:
        return _Confidence.AMBIGUOUS
    if word == "do" and _is_inverted(sentence, index):
        return _Confidence.CERTAIN
    if previous_word == "you" or _has_plural_subject(sentence, index, previous, governor):
        is_unambiguous = word in ("have", "do") or previous_word in ("you", "who", "which")
        return _Confidence.CERTAIN if is_unambiguous and tag[2] == "B" else _Confidence.LIKELY
    return _Confidence.AMBIGUOUS


def _is_inverted(sentence: Sentence, verb: int) -> bool:
    """Return whether the subject follows the verb, as in a question."""
    return sentence[sentence.skip_adverbs(verb, 1)] in SUBJECT_PRONOUNS - {"it"}


def _may_be_imperative(sentence: Sentence, index: int) -> bool:
    """The tagger misses many sentence-initial imperatives, but no main verb follows one."""
    for tag in sentence.tags[index + 1 :]:
        if tag in FINITE:
            return False
        if tag in ("CJS", "CJT", "DTQ", "AVQ", "PNQ", "PNP"):
            break
    return True


def _classify_conjunct(
    sentence: Sentence, index: int, confidences: dict[int, _Confidence]
) -> _Confidence | None:
    """After "and", a base form continues either a present verb or an infinitive."""
    verbs = [i for i in confidences if confidences[i] is not _Confidence.POSSIBLE]
    has_present = any(
        sentence[i] in ("am", "are", "'m", "'re", "'ve") or sentence.get_tag(i)[2:] == "B"
        for i in verbs
    )
    has_infinitive = any(tag[::2] == "VI" for tag in sentence.tags[:index])
    if has_present == has_infinitive:
        return _Confidence.AMBIGUOUS
    return _Confidence.LIKELY if has_present else None


def _has_plural_subject(sentence: Sentence, index: int, previous: int, governor: int) -> bool:
    """Without one it is a noun or a subjunctive, as in "we ask that the council act"."""
    if sentence[previous] in RELATIVE_PRONOUNS:
        return sentence[previous] != "that" or sentence.has_tag(previous - 1, "NN2", "NN0", "DT0")
    return sentence.get_tag(previous) in NOUNS | {"DT0", "PNP", "CRD"} and any(
        sentence.has_tag(i, "NN2") or sentence[i] in ("people", "these", "those", "many")
        for i in range(governor + 1, index)
    )


def _follows_auxiliary(sentence: Sentence, index: int) -> bool:
    """Return whether a modal or "do" precedes, with at most a subject between."""
    verb = _find_previous_verb(sentence, index)
    if sentence.skip_adverbs(index, -1) == verb:
        return sentence.has_tag(verb, "VM0") or sentence[verb] in _DO_FORMS
    if sentence[verb] in _DO_FORMS:
        is_question = sentence.skip_adverbs(verb, -1) < 0 or sentence.has_tag(
            verb - 1, "AVQ", "DTQ"
        )
        return is_question or _is_inverted(sentence, verb)
    return sentence.has_tag(verb, "VM0")


def _find_previous_verb(sentence: Sentence, index: int) -> int:
    return max((i for i in range(index) if sentence.has_tag(i, "V")), default=-1)


def _classify_non_verb(
    sentence: Sentence, index: int, previous: int, verb_tag: str
) -> _Confidence | None:
    follows_subject = sentence.get_tag(previous) in NOUNS | {"PNP", "PNI"}
    if verb_tag == "VVB":
        follows_subject = sentence.has_tag(previous, "NN2", "NN0")
        follows_subject |= sentence[previous] in ("you", "these")
        # "the problems with this tax stem from it"
        follows_subject |= (
            sentence.get_tag(previous) in NOUNS
            and is_likely_verb(sentence[index])
            and "NN2" in sentence.tags[:index]
        )
    is_verb_position = follows_subject or sentence[previous] in _COORDINATORS | RELATIVE_PRONOUNS
    is_subject = sentence.get_tag(index + 1) in FINITE - PAST or sentence[index + 1] == "of"
    can_be_verb = verb_tag in get_tag_scores(sentence[index])
    return _Confidence.POSSIBLE if is_verb_position and can_be_verb and not is_subject else None
