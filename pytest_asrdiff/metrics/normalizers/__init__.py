"""Text normalizers: their interface, and the loading of one by name.

`tokenization` has the default normalizer for any script. English adds to it in `english_reading`,
with the rules of `english_numbers` and `english_abbreviations` and the search of
`english_matching`. All are imported on first use, because their patterns are slow to compile.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Protocol

from pytest_asrdiff.errors import AsrdiffError, SettingError, format_exception, suggest_name

NAMES = ("default", "whisper", "none")
UNSPACED_LANGUAGES = frozenset({"zh", "yue", "ja", "th", "lo", "km", "my"})
_LANGUAGE_CODE = re.compile(r"([a-z]{2,3})(?:[-_][a-z0-9]{2,8})*")


class Normalizer(Protocol):
    def tokenize_text(self, reference: str) -> list[str]:
        """Return the normalized words of `reference`."""

    def tokenize_pair(self, reference: str, hypothesis: str) -> tuple[list[str], list[str]]:
        """Return the normalized words of both. The reference's don't depend on `hypothesis`."""

    def get_characters(self, normalized: str) -> str:
        """Return the characters that count towards CER, given words joined by spaces."""


class FunctionNormalizer(NamedTuple):
    """Applies `function` to each text independently, then splits on whitespace."""

    function: Callable[[str], str]
    ignore_spaces: bool = False

    def tokenize_text(self, reference: str) -> list[str]:
        return self.function(reference).split()

    def tokenize_pair(self, reference: str, hypothesis: str) -> tuple[list[str], list[str]]:
        words = self.tokenize_text(reference)
        return words, words if hypothesis == reference else self.tokenize_text(hypothesis)

    def get_characters(self, normalized: str) -> str:
        return normalized.replace(" ", "") if self.ignore_spaces else normalized


def load_normalizer(normalizer: str | Callable[[str], str], language: str) -> Normalizer:
    match = _LANGUAGE_CODE.fullmatch(language.lower()) if isinstance(language, str) else None
    if not match:
        raise SettingError(
            f"language={language!r}: not a language code. Use an ISO code such as en, de or en-US."
        )
    if callable(normalizer):
        return FunctionNormalizer(partial(_call_custom_normalizer, normalizer))
    if normalizer not in NAMES:
        raise SettingError(
            f"normalizer={normalizer!r}: no such normaliser.{suggest_name(str(normalizer), NAMES)} "
            f"Known: {', '.join(NAMES)}, or a function from text to text."
        )
    return _load_built_in(normalizer, "en" if match[1] == "eng" else match[1])


@cache
def _load_built_in(name: str, language: str) -> Normalizer:
    match name, language:
        case "default", "en":
            from pytest_asrdiff.metrics.normalizers.english_reading import EnglishNormalizer

            return EnglishNormalizer()
        case "default", _:
            from pytest_asrdiff.metrics.normalizers.tokenization import UnicodeNormalizer

            return UnicodeNormalizer(language)
        case "whisper", "en":
            from whisper_normalizer import english  # type: ignore[import-untyped]

            return FunctionNormalizer(english.EnglishTextNormalizer(compat="whisper"))
        case "whisper", _:
            from whisper_normalizer import basic

            is_unspaced = language in UNSPACED_LANGUAGES
            return FunctionNormalizer(
                basic.BasicTextNormalizer(split_letters=is_unspaced), is_unspaced
            )
    return FunctionNormalizer(str)


def _call_custom_normalizer(function: Callable[[str], object], text: str) -> str:
    name = getattr(function, "__qualname__", type(function).__name__)
    try:
        result = function(text)
    except Exception as error:
        raise AsrdiffError(
            f"The normaliser {name} failed on {text[:80]!r}: {format_exception(error)}. "
            "It must accept any text, including an empty one."
        ) from error
    if not isinstance(result, str):
        raise AsrdiffError(
            f"The normaliser {name} returned {type(result).__name__} for {text[:80]!r}. "
            "It must return a str, with words separated by spaces."
        )
    return result
