"""English parts of speech and inflections, from libraries that are loaded on first use."""

from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from pytest_asrdiff.metrics.phonemes import get_phonemes


def parse_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


SUBJECT_PRONOUNS = parse_word_set("i we you they he she it there")
RELATIVE_PRONOUNS = parse_word_set("that which who")
BARE_INFINITIVE_VERBS = parse_word_set("let make help see hear watch feel")
# Tags of the British National Corpus (CLAWS5).
NOUNS = parse_word_set("NN0 NN1 NN2 NP0")
ADJECTIVES = parse_word_set("AJ0 AJC AJS")
PRESENT_SINGULAR = parse_word_set("VBZ VDZ VHZ VVZ")
PRESENT_PLURAL = parse_word_set("VBB VDB VHB VVB")
PAST = parse_word_set("VBD VDD VHD VVD")
FINITE = PRESENT_SINGULAR | PRESENT_PLURAL | PAST | {"VM0"}


def tag_tokens(tokens: list[str], *, cased: bool) -> list[str]:
    return list(_load_tagger().tag_sent(tokens, taglevel=0, casesensitive=cased)) if tokens else []


@lru_cache(maxsize=65536)
def get_tag_scores(word: str) -> dict[str, float]:
    """Return the log probability of each tag out of context, relative to the most probable."""
    scores = dict(_load_tagger().tag_word(word, cutoff=8, casesensitive=False))
    return {name: score - max(scores.values()) for name, score in scores.items()}


def is_likely_verb(word: str) -> bool:
    return any(get_tag_scores(word).get(form, -9) > -2 for form in ("VVB", "VVI", "VVZ"))


@lru_cache(maxsize=65536)
def get_lemmas(word: str) -> dict[str, tuple[str, ...]]:
    """Return the lemmas by part of speech (NOUN, VERB, ADJ, ADV). A proper noun has none."""
    import lemminflect

    return dict(lemminflect.getAllLemmas(word))


def inflect_verb(lemma: str, form: str) -> tuple[str, ...]:
    """`form` is a Penn tag, such as VBD."""
    import lemminflect

    return tuple(lemminflect.getAllInflections(lemma, "VERB").get(form, ()))


def get_noun_plurals(noun: str) -> tuple[str, ...]:
    """The result includes `noun` itself if it can be a mass noun."""
    import lemminflect

    return tuple(lemminflect.getAllInflections(noun, "NOUN").get("NNS", ()))


def pluralize_noun(noun: str) -> str:
    return str(_load_inflector().plural_noun(noun))


def get_indefinite_article(word: str) -> str:
    if pronunciation := get_phonemes(word):
        return "an" if pronunciation[0][0] in "AEIOU" else "a"
    return str(_load_inflector().a(word)).split()[0]


def load_resources() -> None:
    (
        tag_tokens(["warm"], cased=False),
        get_lemmas("warm"),
        inflect_verb("warm", "VBD"),
        get_phonemes("warm"),
    )
    _load_inflector()


@cache
def _load_tagger() -> Any:
    from HanTa.HanoverTagger import HanoverTagger

    # Given a bare name, it would unpickle a file of that name in the working directory.
    return HanoverTagger(str(files("HanTa") / "morphmodel_en.pgz"))


@cache
def _load_inflector() -> Any:
    import inflect

    return inflect.engine()


def lemmatize_verb(word: str, form: str) -> str | None:
    """Return the lemma if `word` has the Penn tag `form`: "carry" for "carries" and VBZ."""
    verbs = get_lemmas(word).get("VERB", ())
    return next((verb for verb in verbs if word in inflect_verb(verb, form)), None)


def lemmatize_present_verb(word: str) -> str | None:
    """Return the lemma if `word` can be a present-tense form."""
    return lemmatize_verb(word, "VBZ") or lemmatize_verb(word, "VB")


def is_form_of(word: str, verbs: frozenset[str]) -> bool:
    return not verbs.isdisjoint(get_lemmas(word).get("VERB", ()))
