"""Rewriting an English hypothesis to its reference's form wherever the two are equivalent.

Around each difference, a local search picks the readings of both sides that minimize the edit
distance. Only the hypothesis is rewritten, so a reference's words never depend on it.
"""

import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from importlib import metadata
from itertools import accumulate, chain, groupby, islice, pairwise, product
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from pytest_asrdiff.metrics.normalizers.english_abbreviations import (
    UNITS,
    get_expansions,
    pluralize_unit,
)
from pytest_asrdiff.metrics.normalizers.english_numbers import (
    DIGIT_WORDS,
    SCALES,
    get_cardinal_words,
    join_readings,
    read_cardinal,
    read_ordinal,
)
from pytest_asrdiff.metrics.normalizers.tokenization import split_words
from pytest_asrdiff.metrics.phonemes import Pronunciation, get_pronunciations, strip_stress

Phrase = tuple[str, ...]

_EQUIVALENTS = {
    "can't": ["can not", "cannot"],
    "cannot": ["can not"],
    "won't": ["will not"],
    "shan't": ["shall not"],
    "sha'n't": ["shall not", "shan't"],
    "ain't": [],
    "let's": ["let us"],
    "y'all": ["you all"],
    "gonna": ["going to"],
    "wanna": ["want to"],
    "gotta": ["got to"],
    "kinda": ["kind of"],
    "sorta": ["sort of"],
    "lemme": ["let me"],
    "gimme": ["give me"],
    "dunno": ["don't know", "do not know"],
    "o'clock": ["o clock", "oclock"],
    "ok": ["okay"],
    "alright": ["all right"],
    "awhile": ["a while"],
    "eg": ["for example"],
    "ie": ["that is"],
    "inc": ["incorporated"],
    "corp": ["corporation"],
    # Spellings that are missing from Whisper's list.
    "judgement": ["judgment"],
    "judgements": ["judgments"],
    "acknowledgement": ["acknowledgment"],
    "doughnut": ["donut"],
    "doughnuts": ["donuts"],
    "adviser": ["advisor"],
    "advisers": ["advisors"],
}
_CONTRACTED_SUFFIXES = {
    "n't": ["not"],
    "'re": ["are"],
    "'ve": ["have"],
    "'m": ["am"],
    "'ll": ["will"],
    "'d": ["would", "had"],
}
_QUESTION_WORDS = ("what", "where", "when", "why", "how", "who")
_NEVER_POSSESSIVE = (
    *("he", "she", "it", "that", "there", "here", "something", "nothing", "everything"),
    *_QUESTION_WORDS,
)
_INDEFINITE_PRONOUNS = ("someone", "somebody", "everyone", "everybody", "nobody")
# A noun's "'s" is a possessive, unless one of these follows.
_AFTER_HAS = ("been", "got")
_AFTER_IS = re.compile("an?|the|not|t?here|going|gonna|coming|my|y?our|his|her|their")
_ROMAN_DIGITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_ROMAN_NUMERALS = {
    "x" * (n // 10) + _ROMAN_DIGITS[n % 10]: n for n in range(2, 30) if n not in (5, 10)
}
_REPEAT_COUNTS = {"double": 1, "triple": 2}
_NUMBER_PARTICLES = frozenset(("a", "and", "oh", "o", "nought", "nil", *_REPEAT_COUNTS))
_BRITISH_ISE = re.compile(r"(?<=[a-z]{3}[^aeiouvc])is(?=(?:e[dsr]?|ers|ing|ations?)$)")
_LIGATURES = str.maketrans({"æ": "ae", "œ": "oe", "ø": "o", "ł": "l"})

_MAX_COMPOUND_PARTS = 8
# Words whose vowel is reduced in a compound, as in "today" and "postman". Others must keep theirs,
# which distinguishes "no table" from "notable".
_REDUCIBLE_PARTS = frozenset(
    {"to", "be", "for", "an", "can", "up", "man", "men", "land", "body", "re"}
)
_REDUCED_VOWELS = frozenset({"AH0", "IH0"})
# Before any other word, "in" would be a negation: "in justice", "injustice".
_AFTER_IN = re.compile("to|side|deed|stead|doors?|land|box|put|as|so|let")
_VOWEL_MERGERS = {"AO": "AA"}

_CONTEXT_SIZE = 2
_WINDOW_SIZE = 60


class Span(NamedTuple):
    """The word range of one written form, such as "$5", and all its readings."""

    start: int
    stop: int
    readings: list[str]


class TokenizedText(NamedTuple):
    words: list[str]
    spans: Sequence[Span]


class Token(NamedTuple):
    """The readings of a word or a written form, with the canonical one first."""

    readings: tuple[Phrase, ...]
    is_written_form: bool


def reconcile_hypothesis(reference: TokenizedText, hypothesis: TokenizedText) -> list[str]:
    """Return the words of `hypothesis`, written as in `reference` wherever equivalent."""
    has_spans = reference.spans or hypothesis.spans
    if not has_spans and not _may_be_equivalent(reference.words, hypothesis.words):
        return hypothesis.words
    rewritten: list[str] = []
    start = hyp_start = 0
    for stop, hyp_stop in _find_split_points(reference, hypothesis):
        words = hypothesis.words[hyp_start:hyp_stop]
        if words != reference.words[start:stop]:
            words = _rewrite_segment(
                _build_tokens(reference, start, stop),
                _build_tokens(hypothesis, hyp_start, hyp_stop),
            )
        rewritten += words
        start, hyp_start = stop, hyp_stop
    return rewritten


def _may_be_equivalent(reference: list[str], hypothesis: list[str]) -> bool:
    """A cheap prefilter that lets most real errors skip the search."""
    for edit in Levenshtein.editops(reference, hypothesis):
        i, j = edit.src_pos, edit.dest_pos
        if edit.tag != "insert" and _has_alternative(reference, i, hypothesis, j):
            return True
        if edit.tag != "delete" and _has_alternative(hypothesis, j, reference, i):
            return True
    return False


def _has_alternative(words: list[str], i: int, other_words: list[str], j: int) -> bool:
    """Return whether `words[i]` has variants, or is a compound of words near `other_words[j]`."""
    if _get_variants(words, i):
        return True
    word, window = words[i], other_words[max(0, j - 7) : j + 8]
    return word in "".join(window) and any(word.startswith(a + b) for a, b in pairwise(window))


def _find_split_points(
    reference: TokenizedText, hypothesis: TokenizedText
) -> Iterator[tuple[int, int]]:
    """Yield index pairs in matching text, outside any written form, that divide the search."""
    ref_excluded, hyp_excluded = (
        {i for s in text.spans for i in range(s.start - _CONTEXT_SIZE, s.stop + _CONTEXT_SIZE + 1)}
        for text in (reference, hypothesis)
    )
    for i, j, size in Levenshtein.editops(reference.words, hypothesis.words).as_matching_blocks():
        offsets = [
            offset
            for offset in range(_CONTEXT_SIZE, size - _CONTEXT_SIZE + 1)
            if i + offset not in ref_excluded and j + offset not in hyp_excluded
        ]
        for offset in offsets[:1] + offsets[-1:]:
            yield i + offset, j + offset
    yield len(reference.words), len(hypothesis.words)


def _build_tokens(text: TokenizedText, start: int, stop: int) -> list[Token]:
    def build_word_tokens(indices: range) -> list[Token]:
        return [Token(((text.words[i],), *_get_variants(text.words, i)), False) for i in indices]

    tokens: list[Token] = []
    for index in range(bisect_left(text.spans, start, key=lambda s: s.start), len(text.spans)):
        span = text.spans[index]
        if span.stop > stop:
            break
        tokens += build_word_tokens(range(start, span.start))
        tokens.append(Token(tuple(dict.fromkeys(map(_parse_reading, span.readings))), True))
        start = span.stop
    return tokens + build_word_tokens(range(start, stop))


@lru_cache(maxsize=16384)
def _parse_reading(reading: str) -> Phrase:
    return tuple(split_words(reading))


def _rewrite_segment(reference: list[Token], hypothesis: list[Token]) -> list[str]:
    """The search is quadratic, so a long segment is processed in a sliding window."""
    rewritten: list[str] = []
    i = j = 0
    while i < len(reference) or j < len(hypothesis):
        window = reference[i : i + _WINDOW_SIZE]
        readings, hyp_readings = _choose_readings(window, hypothesis[j : j + _WINDOW_SIZE])
        if max(len(reference) - i, len(hypothesis) - j) > _WINDOW_SIZE:
            readings, hyp_readings = _truncate_at_match(readings, hyp_readings)
        words = _match_compounds(_get_words(readings), _get_words(hyp_readings))
        rewritten += _restore_canonical_readings(window[: len(readings)], readings, words)
        i, j = i + len(readings), j + len(hyp_readings)
    return rewritten


def _truncate_at_match(
    reference: list[Phrase], hypothesis: list[Phrase]
) -> tuple[list[Phrase], list[Phrase]]:
    """Keep the readings up to a match in the window's first half, where they are reliable."""
    ref_ends, hyp_ends = (
        {end: count for count, end in enumerate(accumulate(map(len, side)), start=1)}
        for side in (reference, hypothesis)
    )
    edits = Levenshtein.editops(_get_words(reference), _get_words(hypothesis))
    counts = (
        (ref_ends[i + offset], hyp_ends[j + offset])
        for i, j, size in edits.as_matching_blocks()
        for offset in range(1, size + 1)
        if i + offset in ref_ends and j + offset in hyp_ends
    )
    midpoint = _WINDOW_SIZE // 2
    in_range = [pair for pair in counts if midpoint // 4 < max(pair) <= midpoint]
    ref_count, hyp_count = in_range[-1] if in_range else (midpoint, midpoint)
    return reference[:ref_count], hypothesis[:hyp_count]


def _get_variants(words: list[str], index: int) -> tuple[Phrase, ...]:
    """Return the phrases that are equivalent to `words[index]` in its context."""
    word = words[index]
    if word in _NUMBER_PARTICLES:
        return _get_particle_variants(words, index)
    variants = _get_context_free_variants(word)
    if word.endswith("'s") and word != "let's" and index + 1 < len(words):
        stem, next_word = word[:-2], words[index + 1]
        if next_word in _AFTER_HAS:
            return (*variants, (stem, "has"))
        is_progressive = stem in _INDEFINITE_PRONOUNS and next_word.endswith("ing")
        if is_progressive or _AFTER_IS.fullmatch(next_word):
            return (*variants, (stem, "is"))
    return variants


def _get_particle_variants(words: list[str], index: int) -> tuple[Phrase, ...]:
    word, next_words = words[index], words[index + 1 : index + 3]
    left, right = words[index - 1] if index else "", next_words[0] if next_words else ""
    if word == "a":
        return (("one",),) if right in SCALES else ()
    if word == "and":
        # "two hundred and five" is one number; "two hundred and five hundred" is two.
        is_one_number = left in SCALES and right in get_cardinal_words() and left not in next_words
        return ((),) if is_one_number else ()
    if word in _REPEAT_COUNTS:
        return ((right,) * _REPEAT_COUNTS[word],) if right in (*DIGIT_WORDS, "oh", "o") else ()
    is_numeric = (
        left in get_cardinal_words() or right in get_cardinal_words() or "point" in (left, right)
    )
    return (("zero",), ("oh",)) if is_numeric or left in _REPEAT_COUNTS else ()


@lru_cache(maxsize=65536)
def _get_context_free_variants(word: str) -> tuple[Phrase, ...]:
    stem, apostrophe, suffix = word.partition("'")
    american = (_load_spellings().get(stem) or _BRITISH_ISE.sub("iz", stem)) + apostrophe + suffix
    phrases = [*_expand_contraction(word), *get_expansions(word), american, _strip_accents(word)]
    if len(word) > 1 and word in UNITS:
        phrases += [*map(pluralize_unit, UNITS[word]), *UNITS[word]]
    if word in _ROMAN_NUMERALS:
        phrases += read_cardinal(_ROMAN_NUMERALS[word])
        phrases += join_readings(["the"], read_ordinal(_ROMAN_NUMERALS[word]))
    return tuple(tuple(text.lower().split()) for text in dict.fromkeys(phrases) if text != word)


def _expand_contraction(word: str) -> list[str]:
    if word in _EQUIVALENTS:
        return _EQUIVALENTS[word]
    if word.endswith("'s") and word[:-2] in _NEVER_POSSESSIVE:
        return join_readings([word[:-2]], ["is", "has"])
    for suffix, expansions in _CONTRACTED_SUFFIXES.items():
        stem = word.removesuffix(suffix)
        if stem and stem != word and word.count("'") <= 3:
            past_auxiliary = ["did"] if suffix == "'d" and stem in _QUESTION_WORDS else []
            return join_readings([*_expand_contraction(stem), stem], expansions + past_auxiliary)
    return []


def _strip_accents(word: str) -> str:
    if word.isascii():
        return word
    letters = unicodedata.normalize("NFD", word.translate(_LIGATURES))
    stripped = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return stripped if stripped.isascii() and stripped else word


@cache
def _load_spellings() -> dict[str, str]:
    """Load Whisper's British-to-American map, without the entries that change the word."""
    # Importing the package would load its normalizers for every language.
    package = metadata.distribution("whisper-normalizer")
    path = package.locate_file("whisper_normalizer/normalizers/english.json")
    return {
        british: american.removesuffix("</span>")
        for british, american in json.loads(path.read_text("utf-8")).items()
        if british != "mhm"
        and all(british.endswith(end) == american.endswith(end) for end in ("s", "ed", "ing"))
    }


def _choose_readings(
    reference: list[Token], hypothesis: list[Token]
) -> tuple[list[Phrase], list[Phrase]]:
    """Choose each token's reading by coordinate descent on the edit distance between the sides."""
    solutions = []
    for ref_readings, hyp_readings in _generate_initial_readings(reference, hypothesis):
        cost = Levenshtein.distance(_get_words(ref_readings), _get_words(hyp_readings))
        previous_cost = cost + 1
        while 0 < cost < previous_cost:
            previous_cost = cost
            cost = _improve_readings(hypothesis, hyp_readings, _get_words(ref_readings), cost)
            cost = _improve_readings(reference, ref_readings, _get_words(hyp_readings), cost)
        solutions.append((cost, ref_readings, hyp_readings))
        if not cost:
            break
    return min(solutions, key=lambda solution: solution[0])[1:]


def _generate_initial_readings(
    reference: list[Token], hypothesis: list[Token]
) -> Iterator[tuple[list[Phrase], list[Phrase]]]:
    """Yield several starting points, because the search can stop in a local minimum."""
    first, second = _get_canonical_readings(reference), _get_canonical_readings(hypothesis)
    yield first.copy(), second.copy()
    if any(token.is_written_form for token in reference + hypothesis):
        # Adjacent numbers compete for the same words.
        yield _match_greedily(reference, _get_words(second)), second.copy()
        yield first, _match_greedily(hypothesis, _get_words(first))
    if all(any(len(token.readings) > 1 for token in side) for side in (reference, hypothesis)):
        # "it isn't" and "it's not" match only if both are expanded at once.
        first, second = (
            [t.readings[0] if t.is_written_form else t.readings[:2][-1] for t in side]
            for side in (reference, hypothesis)
        )
        yield first, second


def _get_canonical_readings(tokens: list[Token]) -> list[Phrase]:
    return [token.readings[0] for token in tokens]


def _match_greedily(tokens: list[Token], target_words: list[str]) -> list[Phrase]:
    """Pick for each token in turn the reading that is closest to the next `target_words`."""

    def rank_reading(reading: Phrase) -> tuple[int, int]:
        distance = Levenshtein.distance(reading, target_words[start : start + len(reading)])
        return distance, -len(reading)

    readings, start = [], 0
    for token in tokens:
        readings.append(min(token.readings, key=rank_reading))
        start += len(readings[-1])
    return readings


def _improve_readings(
    tokens: list[Token], readings: list[Phrase], target_words: list[str], cost: int
) -> int:
    """Update `readings` in place, one token at a time, and return the new edit distance."""
    vocabulary = set(target_words)
    for index, token in enumerate(tokens):
        if len(token.readings) == 1:
            continue
        # A reading that is merely shorter would lower the cost without matching any word.
        candidates = [r for r in token.readings if not r or not vocabulary.isdisjoint(r)]
        if candidates and cost:
            prefix, suffix = _get_words(readings[:index]), _get_words(readings[index + 1 :])
            for reading in candidates:
                new_cost = Levenshtein.distance([*prefix, *reading, *suffix], target_words)
                if new_cost < cost:
                    cost, readings[index] = new_cost, reading
    return cost


def _restore_canonical_readings(
    reference: list[Token], readings: list[Phrase], hypothesis: list[str]
) -> list[str]:
    """Rewrite `hypothesis`, which was matched to `readings`, for the canonical readings."""
    if readings == _get_canonical_readings(reference):
        return hypothesis
    # The hypothesis index before and after each reference word. Insertions lie in between.
    starts: list[int] = []
    stops: list[int] = []
    for tag, i, end, j, _ in Levenshtein.opcodes(_get_words(readings), hypothesis).as_list():
        width = int(tag != "delete")
        starts += (j + width * offset for offset in range(end - i))
        stops += (j + width * (offset + 1) for offset in range(end - i))

    rewritten: list[str] = []
    index = consumed = 0
    for token, reading in zip(reference, readings, strict=True):
        start = stop = consumed
        if reading:
            start, stop = starts[index], stops[index + len(reading) - 1]
        rewritten += hypothesis[consumed:start]
        rewritten += _transfer_edits(token, reading, hypothesis[start:stop])
        index, consumed = index + len(reading), stop
    return rewritten + hypothesis[consumed:]


def _transfer_edits(token: Token, reading: Phrase, hypothesis: list[str]) -> list[str]:
    """Apply the edits from `reading` to `hypothesis` to the canonical reading of `token`."""
    canonical = list(token.readings[0])
    edits = list(Levenshtein.editops(reading, hypothesis))
    if not edits:
        return canonical
    is_partial_match = token.is_written_form and 2 * len(edits) <= len(reading)
    if not is_partial_match or len(edits) >= Levenshtein.distance(canonical, hypothesis):
        return hypothesis
    edited = canonical.copy()
    for edit in reversed(edits):
        index = round(edit.src_pos * (len(canonical) - 1) / max(1, len(reading) - 1))
        replacement = [] if edit.tag == "delete" else [hypothesis[edit.dest_pos]]
        edited[index : index + (edit.tag != "insert")] = replacement
    return hypothesis if edited == canonical else edited


def _get_words(readings: list[Phrase]) -> list[str]:
    return [*chain.from_iterable(readings)]


def _match_compounds(reference: list[str], hypothesis: list[str]) -> list[str]:
    """Join or split the compounds of `hypothesis` as in `reference`, if pronounced the same."""
    while cost := Levenshtein.distance(reference, hypothesis):
        for candidate in _generate_respacings(reference, hypothesis):
            if Levenshtein.distance(reference, candidate) < cost:
                hypothesis = candidate
                break
        else:
            break
    return hypothesis


def _generate_respacings(reference: list[str], hypothesis: list[str]) -> Iterator[list[str]]:
    for start, stop in _find_compound_spans(hypothesis, set(reference)):
        yield [*hypothesis[:start], "".join(hypothesis[start:stop]), *hypothesis[stop:]]
    for start, stop in _find_compound_spans(reference, set(hypothesis)):
        compound = "".join(reference[start:stop])
        for index, word in enumerate(hypothesis):
            if word == compound:
                yield [*hypothesis[:index], *reference[start:stop], *hypothesis[index + 1 :]]


def _find_compound_spans(words: list[str], targets: set[str]) -> Iterator[tuple[int, int]]:
    for start, joined in enumerate(words):
        for stop, word in enumerate(words[start + 1 : start + _MAX_COMPOUND_PARTS], start + 2):
            joined += word
            if joined in targets and _is_compound(tuple(words[start:stop])):
                yield start, stop


@lru_cache(maxsize=4096)
def _is_compound(parts: tuple[str, ...]) -> bool:
    compound = "".join(parts)
    if not compound.isascii():
        return False
    if all(len(part.removesuffix("'s")) == 1 for part in parts):
        return True  # An acronym.
    if parts[0] == "a":
        return False  # "a part" is not "apart", nor "a typical" "atypical".
    if parts[0] == "in" and not _AFTER_IN.fullmatch(parts[1]):
        return False
    part_pronunciations = [_get_part_pronunciations(part) for part in parts]
    compound_pronunciations = get_pronunciations(compound)
    if not compound_pronunciations or not all(part_pronunciations):
        return True  # Without a pronunciation to compare, equal spelling decides.
    return any(
        _is_same_pronunciation(joined, chain.from_iterable(separate))
        for separate in islice(product(*part_pronunciations), 64)
        for joined in compound_pronunciations
    )


def _get_part_pronunciations(part: str) -> tuple[Pronunciation, ...]:
    full_forms = get_pronunciations(part)
    if part not in _REDUCIBLE_PARTS or not full_forms:
        return full_forms
    reduced = tuple("AH0" if phoneme.endswith("1") else phoneme for phoneme in full_forms[0])
    return (*full_forms, reduced)


def _is_same_pronunciation(joined: Iterable[str], separate: Iterable[str]) -> bool:
    # The M of "room mate" is pronounced once.
    first, second = ([phoneme for phoneme, _ in groupby(side)] for side in (joined, separate))
    return len(first) == len(second) and all(
        _REDUCED_VOWELS.issuperset(pair)
        or len({_VOWEL_MERGERS.get(phoneme, phoneme) for phoneme in strip_stress(pair)}) == 1
        for pair in zip(first, second, strict=True)
    )
