"""Finding terms, such as keywords, in a reference, and whether the hypothesis has each in place."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from rapidfuzz.distance import LCSseq

from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.formatting import quote_text
from pytest_asrdiff.metrics.scoring import Score, Scorer

type Term = tuple[str, ...]
"""Normalised words."""
type _Spans = dict[tuple[Term, int], int]
"""The length of each match, by its term and start index."""

# The contexts that change how a term is normalised: "5 mg", "1 mg", "St Paul" and "Elm Dr".
_CONTEXTS = (("5", ""), ("1", ""), ("", "Paul"), ("on Elm", ""))


class Occurrence(NamedTuple):
    term: Term
    position: int | None
    """Its start index in the reference. None for an insertion."""
    is_recognized: bool
    """Whether the hypothesis has it."""


class TermMatcher:
    """Finds a user's terms under the scorer of each utterance's language."""

    def __init__(self, terms: Iterable[str]) -> None:
        self.terms = tuple(terms)

    def find_occurrences(self, score: Score, scorer: Scorer) -> list[tuple[str, Occurrence]]:
        """Return each occurrence, paired with its term as the user spelt it."""
        index = _get_term_index(scorer, self.terms)
        occurrences = index.find_occurrences(score)
        return [(term, item) for item in occurrences for term in index.spellings[item.term]]


class _TermIndex:
    def __init__(self, scorer: Scorer, terms: Sequence[str]) -> None:
        self.spellings: defaultdict[Term, list[str]] = defaultdict(list)
        forms: set[tuple[Term, Term]] = set()
        for spelling in terms:
            if not (term := scorer.tokenize(spelling)):
                raise SettingError(
                    f"The keyword {quote_text(spelling)} has no words to score. Remove it."
                )
            self.spellings[term].append(spelling)
            forms.update((term, form) for form in _generate_forms(spelling, scorer))
        self._by_first_word: defaultdict[str, list[tuple[Term, Term]]] = defaultdict(list)
        for term, form in sorted(forms):
            self._by_first_word[form[0]].append((term, form))

    def find_occurrences(self, score: Score) -> list[Occurrence]:
        expected = self._find_spans(score.reference_words)
        if score.normalized_hypothesis == score.normalized_reference:
            return [Occurrence(term, start, True) for term, start in expected]
        unmatched = self._find_spans(score.hypothesis_words)
        if not (expected or unmatched):
            return []
        # A Levenshtein alignment may skip a word that both texts have. The LCS never does.
        edits = LCSseq.editops(
            _canonicalize_terms(score.reference_words, expected),
            _canonicalize_terms(score.hypothesis_words, unmatched),
        )
        aligned = {
            block.a + offset: block.b + offset
            for block in edits.as_matching_blocks()
            for offset in range(block.size)
        }
        occurrences = []
        for (term, start), length in expected.items():
            starts = {aligned[start + i] - i for i in range(length) if start + i in aligned}
            match = next(((term, i) for i in sorted(starts) if (term, i) in unmatched), None)
            if match:
                del unmatched[match]
            occurrences.append(Occurrence(term, start, match is not None))
        return occurrences + [Occurrence(term, None, True) for term, _ in sorted(unmatched)]

    def _find_spans(self, words: Sequence[str]) -> _Spans:
        if self._by_first_word.keys().isdisjoint(words):
            return {}
        return {
            (term, start): len(form)
            for start, word in enumerate(words)
            for term, form in self._by_first_word.get(word, ())
            if tuple(words[start : start + len(form)]) == form
        }


_get_term_index = lru_cache(maxsize=32)(_TermIndex)


def _generate_forms(term: str, scorer: Scorer) -> set[Term]:
    """Return the normalised forms of `term`: in isolation, in context and as a possessive."""
    isolated = scorer.tokenize(term)
    forms = {isolated}
    for left, right in _CONTEXTS:
        phrase, prefix, suffix = map(
            scorer.tokenize, (f"{left} {term} {right}".strip(), left, right)
        )
        form = phrase[len(prefix) : len(phrase) - len(suffix)]
        if form and phrase == (*prefix, *form, *suffix):
            forms.add(form)
    possessives = (scorer.tokenize(f"{term}{mark}s") for mark in "'\N{RIGHT SINGLE QUOTATION MARK}")
    return forms | {form for form in possessives if len(form) == len(isolated)}


def _canonicalize_terms(words: Sequence[str], spans: _Spans) -> list[str]:
    """Replace each form with its term, so that different forms align."""
    canonical = list(words)
    for (term, start), length in spans.items():
        if length == len(term):
            canonical[start : start + length] = term
    return canonical
