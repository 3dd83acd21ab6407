"""Mapping a language to a model's own code for it, such as `deu`, `de-DE` or `deu_latn`."""

from collections.abc import Collection

import langcodes

from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.errors import BackendError

# CLDR's distance between `nb` and `no`. Languages that are only mutually intelligible are further.
_MAX_LANGUAGE_DISTANCE = 1
_MAX_LISTED_CODES = 40


def match_language(language: str, codes: Collection[str]) -> str:
    """Return the one of `codes` that denotes `language`, in the closest script and region."""
    if language in codes:
        return language
    base = _standardize(get_primary_language(language))
    bases = {code: _standardize(get_primary_language(code)) for code in codes}
    matches = [code for code in codes if base and bases[code] == base] or [
        code for code in codes if _get_distance(base, bases[code]) <= _MAX_LANGUAGE_DISTANCE
    ]
    if not matches:
        known = ", ".join(sorted(codes)[:_MAX_LISTED_CODES])
        raise BackendError(
            f"it has no language {language!r}. Correct the data's language, or set the ASR's "
            f"`language` option to one of its {len(codes)} codes, such as: {known}."
        )
    ranks = {
        code: (_get_distance(language, code), code.lower() != get_primary_language(code))
        for code in matches
    }
    best = sorted(code for code in matches if ranks[code] == min(ranks.values()))
    if len(best) > 1:
        raise BackendError(
            f"it has several codes for {language!r}: {', '.join(best)}. "
            "Set the ASR's `language` option to one of them."
        )
    return best[0]


def _standardize(code: str) -> str:
    """Return `de` for `deu`, `zh` for `cmn`, `fil` for `tl`, and "" for `auto`."""
    return langcodes.standardize_tag(code, macro=True) if langcodes.tag_is_valid(code) else ""


def _get_distance(language: str, code: str) -> float:
    try:
        desired, supported = (
            langcodes.standardize_tag(tag, macro=True) for tag in (language, code)
        )
        return langcodes.tag_distance(desired, supported)
    except ValueError:
        return float("inf")
