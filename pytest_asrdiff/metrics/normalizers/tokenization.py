"""The default normalizer for any script: Unicode folding, tag removal and tokenization."""

import unicodedata
from functools import cache
from typing import Any

import regex
from rapidfuzz.distance import Levenshtein

_CONFUSABLES = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201b\u02bc\u2032`\u00b4", "'")
    | dict.fromkeys("\u2010\u2011\u2012\u2013", "-")
    | {"\u2033": '"', "\u2044": "/", "\u200b": " ", "\u2122": " ", "\u00ba": "\u00b0"}
    | {"\u066a": "%", "\u066b": ".", "\u066c": ","}
)
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}\u0640]")
# Folding "1½" or "10²" would change their values, to 11/2 and 102.
_FOLDABLE = regex.compile(r"\P{No}+")
_NON_ASCII_DIGIT = regex.compile(r"(?![0-9])\d")

_SOUND_NAME = (
    "noises?|music|applause|laugh(?:s|ter|ing)?|chuckles?|cough(?:s|ing)?|sigh(?:s|ing)?"
    "|silence|inaudible|unintelligible|indistinct|crosstalk|breath(?:s|ing)?|clears throat"
    "|clapping|cheering|gasps?|sniffs?|no speech|blank audio"
    "|speaking (?:in )?(?:a )?foreign language"
)
_SOUND_EVENT = (
    rf"(?:(?:background|upbeat|soft|gentle|dramatic|audience|vocalized)[ -])?(?:{_SOUND_NAME})"
    "(?: play(?:s|ing)| [0-9:]{4,8})?"
)
_TAG_NAME = (
    "unk|oov|sil|spn|nsn|pad|blank|eps|/?s|other|pause|static|foreign|overlap|lipsmack|sound|filler"
    "|comma|period|questionmark|exclamation(?:point|mark)|[a-z]+(?:_[a-z]+)+"
)
_TAG = regex.compile(
    rf"<\|[^<>|\s]*\|>|<\s*(?:{_SOUND_EVENT}|{_TAG_NAME})\s*/?>|\[\s*(?:{_SOUND_EVENT}|{_TAG_NAME})\s*\]"
    rf"|\(\s*{_SOUND_EVENT}\s*\)|\*{_SOUND_EVENT}\*|\{{{_SOUND_EVENT}\}}",
    regex.IGNORECASE,
)

UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
_LETTER = rf"(?:(?!{UNSPACED_SCRIPT})[\p{{L}}\p{{Nl}}]\p{{M}}*)"
# A hyphen before a digit is a sign, unless it joins the digit to the preceding token.
SIGN_CONTEXT = rf"(?<!{_LETTER}|[\d%°)\-])"
# Elsewhere, < and > are brackets or mark a change of speaker.
COMPARISON = r"(?:(?<![\p{L}<>-])[<>](?= ?\d)|(?<=\w )[<>](?= \w))"

_WORD = regex.compile(
    rf"[a-z]++(?![^\x00-\x7f]|')|{_LETTER}+(?:'{_LETTER}+)*"
    rf"|(?=[\p{{L}}\p{{Nl}}]){UNSPACED_SCRIPT}\p{{M}}*"
    rf"|(?:{SIGN_CONTEXT}-)?(?:(?<![\w.,])[.,])?\d+(?:[.,:/]\d+)*"
    rf"|{SIGN_CONTEXT}-\p{{Sc}}|{COMPARISON}"
    r"|(?![<>|~])[\p{Sc}\p{Sm}\p{No}%‰°&@#§]"
)
_DOTTED_LETTERS = regex.compile(r"(?<![\w.'])(?:\p{Ll}\.)+\p{Ll}(?:\.(?='s)|(?!\w))")
_REDUNDANT_SPACE = regex.compile(rf" (?:(?={UNSPACED_SCRIPT})|(?<={UNSPACED_SCRIPT}\p{{M}}* ))")

_HAN = regex.compile(r"\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")


class UnicodeNormalizer:
    """Ignores case, punctuation, annotation tags and Unicode variants."""

    def __init__(self, language: str) -> None:
        self._language = language

    def tokenize_text(self, reference: str) -> list[str]:
        return self._split_text(reference)

    def tokenize_pair(self, reference: str, hypothesis: str) -> tuple[list[str], list[str]]:
        reference_words, hypothesis_words = self._split_pair(reference, hypothesis)
        if (
            not reference.isascii()
            and self._language != "ja"
            and reference_words != hypothesis_words
        ):
            hypothesis_words = _match_han_variants(reference_words, hypothesis_words)
        return reference_words, hypothesis_words

    def get_characters(self, normalized: str) -> str:
        return normalized if normalized.isascii() else _REDUNDANT_SPACE.sub("", normalized)

    def _split_pair(self, reference: str, hypothesis: str) -> tuple[list[str], list[str]]:
        return self._split_text(reference), self._split_text(hypothesis)

    def _split_text(self, text: str) -> list[str]:
        text = clean_text(text)
        if self._language in ("tr", "az"):
            text = text.replace("I", "\N{LATIN SMALL LETTER DOTLESS I}")
        return split_words(text)


def clean_text(text: str) -> str:
    """Fold Unicode variants and remove annotation tags. Case and punctuation are preserved."""
    if not text.isascii():
        text = _INVISIBLE.sub("", text.translate(_CONFUSABLES))
        text = _FOLDABLE.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
        text = _NON_ASCII_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], 0)), text)
    return _TAG.sub(" ", text.replace("`", "'"))


def split_words(text: str) -> list[str]:
    """Split into case-folded words, numbers and symbols; an unspaced script, into characters."""
    text = text.casefold()
    if not text.isascii():
        text = text.replace("i\u0307", "i").replace("\N{MINUS SIGN}", "-")
        text = unicodedata.normalize("NFC", text)
    if "." in text:
        text = _DOTTED_LETTERS.sub(lambda acronym: acronym[0].replace(".", ""), text)
    words: list[str] = _WORD.findall(text)
    return words


def _match_han_variants(reference: list[str], hypothesis: list[str]) -> list[str]:
    """Convert each character of `hypothesis` to the reference's form, Simplified or Traditional."""
    reference_text = "".join(reference)
    # Japanese distinguishes characters that Simplified Chinese merges.
    if not _HAN.search(reference_text) or _KANA.search(reference_text):
        return hypothesis
    simplified = (
        [_simplify_character(word) if len(word) == 1 else word for word in words]
        for words in (reference, hypothesis)
    )
    matched = hypothesis.copy()
    for i, j, size in Levenshtein.editops(*simplified).as_matching_blocks():
        for offset in range(size):
            expected, actual = reference[i + offset], hypothesis[j + offset]
            # Two different Traditional characters can have the same Simplified form.
            if len(actual) == 1 and _simplify_character(actual) in (expected, actual):
                matched[j + offset] = expected
    return matched


@cache
def _simplify_character(character: str) -> str:
    return str(_load_opencc().convert(character))


@cache
def _load_opencc() -> Any:
    from opencc import OpenCC

    return OpenCC("t2s")
