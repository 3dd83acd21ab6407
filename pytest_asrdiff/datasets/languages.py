"""Converting the cells of a language column to language codes."""

import re
import unicodedata
from collections.abc import Container
from functools import cache, lru_cache
from typing import Any

from pytest_asrdiff.datasets.columns import format_column_option, is_missing
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.formatting import quote_text

# A language tag, or a POSIX locale with its encoding.
_TAG = re.compile(r"([a-z]{2,3})((?:[-_][a-z0-9]{2,8})*)(?:\.utf-?8)?", re.IGNORECASE)
_QUALIFIED_NAME = re.compile(r"(.{4,}?)\s*[(_-]\s*(.+?)\)?")
# ISO 639's codes for an undetermined language and for no linguistic content.
_NO_LANGUAGE = ("und", "zxx")
# ISO 639's codes for several languages, and words that it happens to assign to rare ones.
_NO_SINGLE_LANGUAGE = ("mul", "mis", "mix", "all", "any", "etc", "tbd", "var")
# langcodes has no Toki Pona, and replaces Tagalog with Filipino.
_CODE_OVERRIDES = {"tok": "tok", "tgl": "tl"}
_DEMONYM_SUFFIXES = ("n", "an", "ian", "i", "ese")
_TERRITORY_SUFFIXES = ("", "a", "e", "o")
# The languages for which Whisper uses a different code.
_WHISPER_CODES = {
    "fil": "tl", "jv": "jw", "nb": "no", "cmn": "zh",
    "iw": "he", "in": "id", "ji": "yi", "mo": "ro",
}  # fmt: skip


@lru_cache(maxsize=4096)
def parse_language(cell: str) -> str | None:
    """Return the code for a code, locale or language name, or None for a missing value."""
    if cell == "nan":
        raise DataError(
            'the language "nan" is either Min Nan or a missing value. '
            "Write nan-TW, or leave it blank."
        )
    if is_missing(cell) or cell.casefold() in ("none", *_NO_LANGUAGE):
        return None
    code = _parse_tag(cell) or _parse_tag(_find_language(cell) or "")
    if code is None or code.lower() in (*_NO_LANGUAGE, *_NO_SINGLE_LANGUAGE):
        raise DataError(
            f"the language {quote_text(cell)} is not the code or name of one language. Write a "
            f"code such as de or zh-CN, or use {format_column_option('language')} if the column is "
            "not the language of the speech."
        )
    return code


def _parse_tag(text: str) -> str | None:
    import langcodes

    match = _TAG.fullmatch(text)
    if match is None:
        return None
    language, subtags = match.groups()
    if override := _CODE_OVERRIDES.get(language.lower()):
        return override + subtags
    if not langcodes.tag_is_valid(language):
        return None
    # Models use two-letter codes, including deprecated ones such as Whisper's jw.
    if len(language) == 3:
        standard = langcodes.standardize_tag(language, macro=True).partition("-")[0]
        language = standard if len(standard) == 2 else language
    return language + subtags


def _find_language(name: str) -> str | None:
    if code := _find_code("language", name):
        return code
    if match := _QUALIFIED_NAME.fullmatch(name):  # English (US), Serbian (Latin)
        language_name, qualifier = match.groups()
        subtag = (
            _find_code("territory", qualifier)
            or _find_code("script", qualifier)
            or _find_territory(qualifier.upper())
        )
    else:  # Indian English
        qualifier, _, language_name = name.rpartition(" ")
        subtag = _find_territory(qualifier)
    language = _find_code("language", language_name)
    return f"{language}-{subtag}" if language and subtag else None


def _find_territory(text: str) -> str | None:
    """Return the code for a territory's English name, regular demonym or upper-case code."""
    import langcodes

    if len(text) == 2 and not text.isupper():
        return None  # "de English", "no English"
    if code := _find_code("territory", text, english_only=True):
        return code
    if len(text) == 2:
        return text if langcodes.tag_is_valid(f"und-{text}") else None
    if _find_code("language", text, english_only=True):
        return None  # "Chinese English" may be two languages
    stems = (text[: -len(suffix)] for suffix in _DEMONYM_SUFFIXES if text.lower().endswith(suffix))
    names = (stem + suffix for stem in stems for suffix in _TERRITORY_SUFFIXES)
    codes = (_find_code("territory", name, english_only=True) for name in names)
    return next(filter(None, codes), None)


def _find_code(category: str, name: str, *, english_only: bool = False) -> str | None:
    """Exact matches only: `langcodes.find` matches prefixes, as in "German and English"."""
    from language_data.names import normalize_name

    # normalize_name deletes commas, which would turn "en,de" into the language Ende.
    words = re.sub("[_,]", " ", name).split()
    key = normalize_name(unicodedata.normalize("NFC", " ".join(words)))
    for name_language in ("en",) if english_only else ("en", "und"):
        if codes := _load_names(name_language, category).get(key):
            return str(codes[0].decode())
    return None


@cache
def _load_names(name_language: str, category: str) -> Any:
    """`und` has the names in every language, except those that are ambiguous among them."""
    from language_data.names import load_trie
    from language_data.util import data_filename

    return load_trie(data_filename(f"trie/{name_language}/name_to_{category}.marisa"))


def get_whisper_code(language: str, supported: Container[str]) -> str:
    """`supported` has the checkpoint's codes. A fine-tuned one may have a token for `language`."""
    return language if language in supported else _WHISPER_CODES.get(language, language)
