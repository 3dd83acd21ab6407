"""Scoring a hypothesis against its reference, and spelling out text as the scorer reads it."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

import msgspec
from rapidfuzz.distance import Levenshtein

from pytest_asrdiff.errors import AsrdiffError
from pytest_asrdiff.metrics.alignment import Alignment, count_edits, format_diff
from pytest_asrdiff.metrics.normalizers import load_normalizer


class Counts(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The size of a reference and the edits to it. Pool with `sum(counts, Counts())`."""

    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    characters: int = 0
    character_errors: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def wer(self) -> float:
        """Word errors over reference words. Insertions can take it past 1."""
        return _compute_rate("WER", self.errors, self.words, "words")

    @property
    def cer(self) -> float:
        """Character errors over reference characters, spaces between words included."""
        return _compute_rate("CER", self.character_errors, self.characters, "characters")

    def __add__(self, other: Counts) -> Counts:
        if not isinstance(other, Counts):
            return NotImplemented
        return Counts(
            self.words + other.words,
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
            self.characters + other.characters,
            self.character_errors + other.character_errors,
        )


def pool_counts(counts: Sequence[Counts]) -> Counts:
    """Equal to `sum(counts, Counts())`, and faster on many."""
    return Counts(*(sum(map(attrgetter(name), counts)) for name in Counts.__struct_fields__))


def _compute_rate(name: str, errors: int, total: int, unit: str) -> float:
    if not total:
        raise AsrdiffError(
            f"{name} is undefined: the reference has 0 {unit} once normalised (errors: {errors}). "
            f"Use the error count, or pool with references that have {unit}."
        )
    return errors / total


class Score(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One pair's texts and counts. Words and alignment are built on each use, to save memory."""

    reference: str
    hypothesis: str
    normalized_reference: str
    normalized_hypothesis: str
    counts: Counts

    @property
    def reference_words(self) -> tuple[str, ...]:
        return tuple(self.normalized_reference.split())

    @property
    def hypothesis_words(self) -> tuple[str, ...]:
        """The hypothesis, in the reference's spelling wherever the two are equivalent."""
        return tuple(self.normalized_hypothesis.split())

    @property
    def alignment(self) -> Alignment:
        return Alignment(self.normalized_reference.split(), self.normalized_hypothesis.split())

    @property
    def words(self) -> int:
        return self.counts.words

    @property
    def errors(self) -> int:
        return self.counts.errors

    @property
    def substitutions(self) -> int:
        return self.counts.substitutions

    @property
    def deletions(self) -> int:
        return self.counts.deletions

    @property
    def insertions(self) -> int:
        return self.counts.insertions

    @property
    def wer(self) -> float:
        return self.counts.wer

    @property
    def cer(self) -> float:
        return self.counts.cer

    def get_missed_indices(self) -> set[int]:
        """Return the indices of the reference words that were substituted or deleted."""
        sites = self.alignment.error_sites if self.counts.errors else ()
        return {site.word_index for site in sites if site.is_word}

    def diff(self) -> str:
        """Return REF above HYP, in columns, with S, D or I under each error."""
        return format_diff(self.alignment)

    def __repr__(self) -> str:
        return (
            f"Score(errors={self.errors}, words={self.words}, "
            f"reference={self.reference!r}, hypothesis={self.hypothesis!r})"
        )


class Scorer:
    """Scores transcripts under one normaliser: "default", "whisper", "none" or a function."""

    def __init__(
        self, normalizer: str | Callable[[str], str] = "default", language: str = "en"
    ) -> None:
        self.normalizer = normalizer
        self.language = language
        self._normalizer = load_normalizer(normalizer, language)

    def tokenize(self, text: str) -> tuple[str, ...]:
        """Return the words of `text` as a reference, which are independent of the hypothesis."""
        require_text("text", text)
        return tuple(self._normalizer.tokenize_text(text))

    def score(self, reference: str, hypothesis: str) -> Score:
        require_text("reference", reference)
        require_text("hypothesis", hypothesis)
        reference_words, hypothesis_words = self._normalizer.tokenize_pair(reference, hypothesis)
        reference_text = " ".join(reference_words)
        characters = self._normalizer.get_characters(reference_text)
        if reference_words == hypothesis_words:
            counts = Counts(len(reference_words), 0, 0, 0, len(characters), 0)
            return Score(reference, hypothesis, reference_text, reference_text, counts)
        hypothesis_text = " ".join(hypothesis_words)
        # The hint makes RapidFuzz search near the diagonal first, which long texts need.
        character_errors = Levenshtein.distance(
            characters, self._normalizer.get_characters(hypothesis_text), score_hint=31
        )
        edits = count_edits(reference_words, hypothesis_words)
        counts = Counts(len(reference_words), *edits, len(characters), character_errors)
        return Score(reference, hypothesis, reference_text, hypothesis_text, counts)

    def score_all(self, references: Iterable[str], hypotheses: Iterable[str]) -> list[Score]:
        """Score each hypothesis against the reference at the same index."""
        if isinstance(references, str) or isinstance(hypotheses, str):
            raise AsrdiffError("score_all takes two lists of texts. For one pair, use score.")
        references, hypotheses = list(references), list(hypotheses)
        if len(references) != len(hypotheses):
            raise AsrdiffError(
                f"{len(references)} references but {len(hypotheses)} hypotheses: they are "
                'scored in pairs. Give one for each, and "" for an empty one.'
            )
        return list(map(self.score, references, hypotheses, strict=True))

    def __repr__(self) -> str:
        return f"Scorer(normalizer={self.normalizer!r}, language={self.language!r})"


def score(
    reference: str,
    hypothesis: str,
    *,
    normalizer: str | Callable[[str], str] = "default",
    language: str = "en",
) -> Score:
    """Normalise and align two texts, and count the errors.

    Args:
        reference: The correct text.
        hypothesis: The ASR's output.
        normalizer: "default", "whisper", "none", or a function that rewrites a text, which is then
            split on white space.
        language: The ISO 639 code of both texts, such as "en" or "zh-CN".

    Returns:
        A score with `errors`, `words`, `wer`, `cer`, `alignment` and `diff()`.
    """
    return Scorer(normalizer, language).score(reference, hypothesis)


def require_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise AsrdiffError(
            f"{name}={value!r:.80}: expected text, got {type(value).__name__}. "
            'Pass one str; an empty transcript is "".'
        )


def spell_out(text: str) -> str:
    """Write numbers, money, times, dates, symbols, units and titles as words; keep the rest.

    The result always scores no errors against `text`.
    """
    from pytest_asrdiff.metrics.normalizers.tokenization import clean_text

    require_text("text", text)
    # The scorer reads cleaned text, which may have more written forms, such as full-width digits.
    for source in (text, clean_text(text)):
        spoken = _replace_written_forms(source)
        if not score(text, spoken).errors and (spoken != source or source == clean_text(text)):
            return text if spoken == source else spoken
    return text


def _replace_written_forms(text: str) -> str:
    from pytest_asrdiff.metrics.normalizers.english_reading import find_written_forms

    spoken, offset = "", 0
    for start, stop, readings in find_written_forms(text):
        spoken = _join_words(_join_words(spoken, text[offset:start]), readings[0])
        offset = stop
    return _join_words(spoken, text[offset:])


def _join_words(left: str, right: str) -> str:
    return f"{left} {right}" if left[-1:].isalnum() and right[:1].isalnum() else left + right
