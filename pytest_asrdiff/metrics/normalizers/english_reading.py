"""The default normalizer for English, which converts written forms to their spoken words.

A written form is a token that is not spoken as it is spelled, such as "$5" or "Dr.".
"""

import re
import string
from collections.abc import Iterator
from functools import cache

import regex

from pytest_asrdiff.metrics.normalizers.english_abbreviations import (
    ABBREVIATION_RULES,
    ABBREVIATIONS,
    QUANTITY_RULES,
    SYMBOL_RULES,
)
from pytest_asrdiff.metrics.normalizers.english_matching import (
    Span,
    TokenizedText,
    reconcile_hypothesis,
)
from pytest_asrdiff.metrics.normalizers.english_numbers import (
    NUMBER_RULES,
    SCALES,
    TIME_RULES,
    WORD_END,
    WORD_START,
    Match,
    Readings,
    get_cardinal_words,
    get_previous_word,
)
from pytest_asrdiff.metrics.normalizers.tokenization import (
    UnicodeNormalizer,
    clean_text,
    split_words,
)

# Where two rules match at one position, the first takes precedence.
_RULES = (*TIME_RULES, *QUANTITY_RULES, *NUMBER_RULES, *SYMBOL_RULES, *ABBREVIATION_RULES)
_RULES_BY_GROUP = {f"rule{index}": rule for index, rule in enumerate(_RULES)}
_LATIN_LETTER = regex.compile(r"\p{Latin}")
_ANY_LETTER = regex.compile(r"\p{L}")

# "um" and "uh" are dropped, but not the answers, acronyms and units that resemble them.
_FILLER = "u{1,3}m{1,4}|u{1,3}h{1,4}m{0,2}|erm{0,2}|h{1,2}m{1,4}|m{2,5}"
_HESITATION = regex.compile(
    rf"{WORD_START}(?:(?P<yes>m{{1,3}}[ -]?hm{{1,3}})|(?P<no>uh-uh)|(?P<kept>uh[ -](?:huh|oh))"
    rf"|(?P<dotted>e\.r|u\.[mh]|h\.m|m\.m)(?!\.\w)|(?P<filler>{_FILLER})){WORD_END}",
    regex.IGNORECASE,
)
_BEFORE_UNIT = frozenset({"half", "in", "per", "few"})
_MAYBE_ACRONYM = regex.compile(r"(?i)\b(?:erm?|um|hm|e\.r)\b")

# A superset of the words that `_HESITATION` matches, for the fast path.
_HESITATION_WORDS = frozenset(
    {"er", "erm", "ermm"}
    | {
        first * a + second * b + "m" * c
        for first, second in ("um", "uh", "hm", "mh")
        for a in range(1, 4)
        for b in range(5)
        for c in range(5)
        if a + b + c > 1
    }
)

_SENTINEL = "\0"
_SEPARATORS = string.whitespace + '.,;:!?"-'
_ASCII_TRANSLATION = "".join(
    c.lower() if c.isalpha() or c == "'" else " " if c in _SEPARATORS else _SENTINEL
    for c in map(chr, range(128))
).encode() + bytes(128)
_TYPOGRAPHIC_MARKS = {"‘": "'", "’": "'", "“": '"', "”": '"', "—": ";", "…": "..."}
_RULE_TRIGGERS = ABBREVIATIONS | _HESITATION_WORDS
_INNER_PERIOD = re.compile(r"\.[A-Za-z']|www\.")


class EnglishNormalizer(UnicodeNormalizer):
    """Also ignores hesitations, and differences between equivalent English forms."""

    def __init__(self) -> None:
        super().__init__("en")

    def tokenize_text(self, reference: str) -> list[str]:
        if not _may_be_english(reference):
            return super().tokenize_text(reference)
        return _tokenize_english(reference).words

    def _split_pair(self, reference: str, hypothesis: str) -> tuple[list[str], list[str]]:
        if not _may_be_english(reference):
            return super()._split_pair(reference, hypothesis)
        words = tokenize_plain_text(reference)
        expected = tokenize_with_rules(reference) if words is None else TokenizedText(words, ())
        if hypothesis == reference:
            return expected.words, expected.words
        if words is None:
            hypothesis = _match_acronyms(reference, hypothesis)
        actual = _tokenize_english(hypothesis)
        if actual.words == expected.words:
            return expected.words, expected.words
        return expected.words, reconcile_hypothesis(expected, actual)


def _may_be_english(reference: str) -> bool:
    """English is the default language, so a reference in another script overrides it."""
    if reference.isascii():
        return True
    text = clean_text(reference)
    return bool(_LATIN_LETTER.search(text) or not _ANY_LETTER.search(text))


def _tokenize_english(text: str) -> TokenizedText:
    words = tokenize_plain_text(text)
    return tokenize_with_rules(text) if words is None else TokenizedText(words, ())


def tokenize_plain_text(text: str) -> list[str] | None:
    """The fast path: return the words of `text`, or None if any rule may apply."""
    if not text.isascii():
        for mark, replacement in _TYPOGRAPHIC_MARKS.items():
            text = text.replace(mark, replacement)
        if not text.isascii():
            return None
    letters = text.encode().translate(_ASCII_TRANSLATION).decode()
    if _SENTINEL in letters or ("." in text and _INNER_PERIOD.search(text)):
        return None
    if "'" in letters:
        letters = f" {letters} ".replace(" '", " ").replace("' ", " ")
        if "''" in text:
            return None
    words = letters.split()
    return words if _RULE_TRIGGERS.isdisjoint(words) else None


def tokenize_with_rules(text: str) -> TokenizedText:
    text = _HESITATION.sub(_replace_hesitation, clean_text(text))
    words: list[str] = []
    spans = []
    offset = 0
    for start, stop, readings in find_written_forms(text):
        words += split_words(text[offset:start])
        first_index = len(words)
        words += split_words(readings[0])
        spans.append(Span(first_index, len(words), readings))
        offset = stop
    return TokenizedText(words + split_words(text[offset:]), spans)


def find_written_forms(text: str) -> Iterator[tuple[int, int, Readings]]:
    """Yield the start, the stop and the readings of each written form in `text`."""
    for match in _compile_rules().finditer(text):
        readings = next(rule for name, rule in _RULES_BY_GROUP.items() if match[name]).read(match)
        previous_word = get_previous_word(match).lower()
        if previous_word.isdigit() or previous_word in get_cardinal_words():
            # 100 can be a bare "hundred", but "2 100" is not "two hundred".
            readings = [reading for reading in readings if not reading.startswith(tuple(SCALES))]
        yield match.start(), match.end(), readings


@cache
def _compile_rules() -> regex.Pattern[str]:
    rules = "|".join(f"(?P<{name}>{rule.pattern})" for name, rule in _RULES_BY_GROUP.items())
    # The lookahead is for speed: no form starts inside a word, or at a space not before a dash.
    return regex.compile(rf"(?!(?<=[A-Za-z])[A-Za-z]| [^-\u2013])(?:{rules})")


def _match_acronyms(reference: str, hypothesis: str) -> str:
    """Make "er" in `hypothesis` an acronym or a hesitation, as it is in `reference`."""
    for word in _MAYBE_ACRONYM.findall(reference):
        letters = word.replace(".", "").lower()
        spelled = " ".join(letters) if _is_acronym(word, reference) else letters
        hypothesis = regex.sub(rf"(?i)\b{letters}\b", spelled, hypothesis)
    return hypothesis


def _is_acronym(word: str, text: str) -> bool:
    return "." in word or (word.isupper() and not text.isupper())


def _replace_hesitation(match: Match) -> str:
    word = match[0]
    if match["yes"]:
        return "mhm"
    if match["no"]:
        return "uhuh"
    if match["kept"]:
        return word
    if match["dotted"] or (_MAYBE_ACRONYM.fullmatch(word) and _is_acronym(word, match.string)):
        return " ".join(word.replace(".", ""))
    if word.lower() == "mm":
        previous_word = get_previous_word(match).lower()
        if previous_word[-1:].isnumeric() or previous_word in get_cardinal_words() | _BEFORE_UNIT:
            return word
    return " "
