"""Predicting which words an ASR will miss, and ranking untried texts by those predictions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pytest_asrdiff.failure_search.queries import (
    Candidate,
    Cost,
    Query,
    Response,
    get_likeliest_tag,
    get_zipf_frequency,
    is_valid_word,
)
from pytest_asrdiff.metrics.phonemes import get_phonemes
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.cache import compute_cache_key
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.stats.jackknife import Floats
from pytest_asrdiff.text_transforms.lexicon import get_lemmas, parse_word_set

type WordCounts = dict[str, tuple[int, int]]
"""By word: the number of events, and the number of trials."""

MISS, CORROBORATION = range(2)
"""The two events that make a finding, as indices into pairs of probabilities."""

_CHECKPOINT_VERSION = 3

# Log-odds of (MISS, CORROBORATION) by feature, rounded from a fit to wav2vec and whisper.
_PRIOR_WEIGHTS = {
    "intercept": (-3.4, 1.1),
    "rarity": (1.4, -0.4),
    "extreme rarity": (0.6, -1.1),
    "not in dictionary": (1.0, -0.2),
    "loanword ending": (1.3, -0.1),
    "verb": (-0.5, 0.1),
    "lemma frequency gap": (-0.4, -0.3),
    "long": (-0.3, 0.9),
    "short": (0.6, -1.1),
}
_COMMON_WORD_ZIPF = 4.8
_NGRAM_LENGTH = 4
_STEM_LENGTH = 5
# The hunt selects rare words, so missing one is weak evidence that an ASR is unusable.
_RARE_WORD_ZIPF, _RARE_NAME_ZIPF = 4.0, 4.7
_RARE_MISS_WEIGHT = 0.2

_MAX_TEXTS_PER_WORD = 3
# Spans of one sentence overlap, so a word's next text often resembles its last.
_RETRY_DISCOUNT = 0.6
_INVALID_WORD_DISCOUNT = 0.6
_SHORTLIST_FACTOR = 30

_MIN_SPAN_WORDS, _MAX_SPAN_WORDS = 3, 12
_MAX_PHRASE_WORDS = 8
# For a span that ends before its object, such as "we should support".
_INCOMPLETE_SPAN_DISCOUNT = 0.7
_CLAUSE_PUNCTUATION = tuple(".,;:?!")
_NOUN_PHRASE_START_TAGS = parse_word_set("AT0 DPS PNP EX0")
_PREPOSITION_TAGS = parse_word_set("PRF PRP")
_FUNCTION_WORD_TAGS = {
    *_NOUN_PHRASE_START_TAGS,
    *_PREPOSITION_TAGS,
    *parse_word_set("AVQ CJC CJS CJT DT0 DTQ PNQ TO0 VM0 XX0"),
    *(f"V{verb}{form}" for verb in "BDH" for form in "BDGINZ"),
}


class PendingCandidate(NamedTuple):
    rate: float
    responses: list[tuple[Query, list[list[bool]]]]


class Checkpoint(msgspec.Struct):
    """The observations so far, from which the next hunt resumes."""

    model_key: str
    miss_counts: dict[str, WordCounts] = {}
    """By ASR."""
    corroboration_counts: dict[str, WordCounts] = {}
    """By ASR: how often another ASR recognized a word that this one missed."""
    accuracy_margins: tuple[dict[str, float], ...] = msgspec.field(default_factory=lambda: ({}, {}))
    """By voice and ASR: correct words minus wrong words."""
    completed_sentence_count: int = 0
    tried_texts: set[str] = set()
    pending: dict[str, PendingCandidate] = {}
    """By text: the candidates that can still give a finding."""
    finding_texts: list[str] = []
    """These are transcribed again on resuming, so that no stale finding is reported."""


class CheckpointFile:
    """The cache entry that holds the checkpoint for these models and sentences."""

    def __init__(
        self, asrs: Sequence[ASR], voices: Sequence[TTS], sentences: Sequence[str]
    ) -> None:
        session, models = asrs[0].session, [*sorted(asrs, key=lambda asr: asr.label), *voices]
        normalizer, seed = session.settings.normalizer, session.settings.seed
        specs = [(model.label, model.spec.body, str(model.spec.base_directory)) for model in models]
        identities = [model.description.identity for model in models]
        self._cache = session.get_cache("hunts", ".json", persistent=True)
        self._key = compute_cache_key(_CHECKPOINT_VERSION, specs, sentences, normalizer, seed)
        # An external ASR or a user's normalizer can change while its identity does not.
        self.is_fingerprinted = (
            all(identities)
            and not any(asr.description.external for asr in asrs)
            and not normalizer.startswith("py:")
        )
        self.checkpoint = Checkpoint(compute_cache_key(identities))
        if content := self._cache.read(self._key):
            stored = msgspec.json.decode(content, type=Checkpoint)
            # New weights may miss words that the previous ones recognized.
            if stored.model_key == self.checkpoint.model_key:
                self.checkpoint = stored
            self.checkpoint.finding_texts = stored.finding_texts
        if not self.is_fingerprinted:
            self.checkpoint.accuracy_margins, self.checkpoint.pending = ({}, {}), {}

    def save_checkpoint(self) -> None:
        self._cache.write(self._key, msgspec.json.encode(self.checkpoint))


def _extract_features(word: str) -> Iterator[tuple[str, float]]:
    word_phonemes, zipf = get_phonemes(word) or (), get_zipf_frequency(word)
    yield "intercept", 1
    if (rarity := _COMMON_WORD_ZIPF - zipf) > 0:
        lemmas_by_tag = get_lemmas(word)
        forms = [word, *(lemma for group in lemmas_by_tag.values() for lemma in group)]
        yield "rarity", min(rarity, 1.8)
        yield "extreme rarity", max(0, rarity - 1.8)
        # Names and neologisms, which only some training sets contain.
        yield "not in dictionary", not lemmas_by_tag
        yield "loanword ending", word[-1] in "aio"
        yield "verb", "VERB" in lemmas_by_tag
        yield "lemma frequency gap", max(map(get_zipf_frequency, forms)) - zipf
        yield "long", len(word_phonemes) >= 8
        yield "short", len(word_phonemes) <= 4
    yield f"word {word}", 1.2
    yield f"stem {word[:_STEM_LENGTH]}", 0.8
    for phoneme in set(word_phonemes):
        yield f"phoneme {phoneme}", 0.15
    padded = f"<{word}>"
    for start in range(len(padded) - _NGRAM_LENGTH + 1):
        yield f"ngram {padded[start : start + _NGRAM_LENGTH]}", 0.25


def _build_sparse_matrix(rows: Sequence[Mapping[str, float]], columns: dict[str, int]) -> Any:
    """Return a CSR matrix of `rows`, and add their new keys to the index `columns`."""
    from scipy.sparse import csr_array

    indices = [columns.setdefault(name, len(columns)) for row in rows for name in row]
    values = [value for row in rows for value in row.values()]
    offsets = np.cumsum([0, *map(len, rows)])
    return csr_array((values, indices, offsets), shape=(len(rows), len(columns)), dtype=float)


class Vocabulary:
    """A feature matrix with a row for each word, and a last row for unknown words."""

    def __init__(self, words: Iterable[str]) -> None:
        self.indices = {word: index for index, word in enumerate(words)}
        rows = [dict(_extract_features(word)) for word in self.indices]
        columns = {name: index for index, name in enumerate(_PRIOR_WEIGHTS)}
        self.features = _build_sparse_matrix([*rows, {"intercept": 1}], columns)

    def get_indices(self, words: Iterable[str]) -> list[int]:
        return [self.indices.get(word, -1) for word in words]


class LogisticModel:
    """The probability of `event` by word: a regression on `counts`, with a Gaussian prior."""

    def __init__(self, vocabulary: Vocabulary, counts: WordCounts, event: int) -> None:
        self._vocabulary, self._counts = vocabulary, counts
        self._prior = np.zeros(vocabulary.features.shape[1])
        self._prior[: len(_PRIOR_WEIGHTS)] = [pair[event] for pair in _PRIOR_WEIGHTS.values()]
        self._weights = self._prior.copy()
        self._probabilities: Floats | None = None

    def add_trial(self, word: str, *, occurred: bool) -> None:
        event_count, trial_count = self._counts.get(word, (0, 0))
        self._counts[word] = event_count + occurred, trial_count + 1
        self._probabilities = None

    def predict_probabilities(self) -> Floats:
        if self._probabilities is None:
            from scipy.special import expit

            self._fit_weights()
            self._probabilities = expit(self._vocabulary.features @ self._weights).clip(1e-4, 0.98)
        return self._probabilities

    def _fit_weights(self) -> None:
        from scipy.optimize import minimize
        from scipy.special import expit

        if not (words := [word for word in self._counts if word in self._vocabulary.indices]):
            return
        features = self._vocabulary.features[self._vocabulary.get_indices(words)]
        columns = np.unique(features.indices)
        features, prior = features[:, columns], self._prior[columns]
        transposed = features.T
        events, trials = np.array([self._counts[word] for word in words], float).T

        def compute_loss(weights: Floats) -> tuple[float, Floats]:
            logits, shift = features @ weights, weights - prior
            loss = trials @ np.logaddexp(0, logits) - events @ logits + shift @ shift / 2
            return loss, transposed @ (trials * expit(logits) - events) + shift

        fit = minimize(compute_loss, self._weights[columns], jac=True, method="L-BFGS-B", tol=1e-4)
        self._weights[columns] = fit.x


def compute_concentration(probabilities: Floats) -> Floats:
    """Return the pseudo-count of a Beta prior. Likely errors recur, and unlikely ones do not."""
    return np.asarray(0.6 / np.sqrt(np.minimum(probabilities, 1 - probabilities)))


def _predict_in_both_voices(probabilities: Floats) -> Floats:
    concentration = compute_concentration(probabilities)
    return probabilities * (concentration * probabilities + 1) / (concentration + 1)


def _is_rare(word: str) -> bool:
    return get_zipf_frequency(word) < (_RARE_WORD_ZIPF if get_lemmas(word) else _RARE_NAME_ZIPF)


class ErrorPredictor:
    """For each ASR, the probabilities of MISS and CORROBORATION, learned from the responses."""

    def __init__(self, asrs: Sequence[str], vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
        self._vocabulary, self._checkpoint = vocabulary, checkpoint
        counts = checkpoint.miss_counts, checkpoint.corroboration_counts
        self._miss_models, self._corroboration_models = (
            {a: LogisticModel(vocabulary, counts[event].setdefault(a, {}), event) for a in asrs}
            for event in (MISS, CORROBORATION)
        )

    def update_priors(self, candidate: Candidate) -> None:
        """An ASR's priors are frozen once it has responded, or the response would count twice."""
        indices = self._vocabulary.get_indices(candidate.words)
        queried = {query.asr for query in candidate.responses}
        for asr in self._miss_models:
            if asr not in queried or asr not in candidate.priors:
                candidate.priors[asr] = self._predict_events(asr, indices)

    def predict_findings(self, asr: str, excluded_words: Collection[str]) -> tuple[Floats, Floats]:
        """Return, by word, P(it is a finding) and P(`asr` misses it in both voices)."""
        miss, corroboration = map(_predict_in_both_voices, self._predict_events(asr, slice(None)))
        miss[self._vocabulary.get_indices(excluded_words)] = 0
        return miss * corroboration, miss

    def _predict_events(self, asr: str, indices: list[int] | slice) -> tuple[Floats, Floats]:
        misses = {
            a: model.predict_probabilities()[indices] for a, model in self._miss_models.items()
        }
        miss = misses.pop(asr)
        # A miss by `asr` cannot make the other ASRs more likely to recognize the word.
        upper_bound = 1 - np.prod(list(misses.values()), axis=0)
        corroboration = self._corroboration_models[asr].predict_probabilities()[indices]
        return miss, corroboration.clip(max=upper_bound)

    def record_response(self, candidate: Candidate, query: Query, response: Response) -> None:
        candidate.responses[query] = response
        asr, voice = query
        words = np.array(candidate.words, object)
        # Words that another ASR missed are a biased sample, so they train only its model.
        is_unbiased = candidate.is_valid.copy()
        for other in self._miss_models.keys() - {asr}:
            missed = candidate.get_missed_mask(other, voice)
            is_unbiased &= ~missed
            for index in np.flatnonzero(missed & candidate.is_valid):
                is_correct = bool(response.correct[index])
                self._corroboration_models[other].add_trial(words[index], occurred=is_correct)
        for index in np.flatnonzero(is_unbiased):
            self._miss_models[asr].add_trial(words[index], occurred=bool(response.missed[index]))
        is_wrong = ~response.correct
        if voice:
            # The second voice is queried because of these misses, so they are expected.
            is_wrong &= ~candidate.get_missed_mask(asr, 0)
        penalty = sum(_RARE_MISS_WEIGHT if _is_rare(word) else 1 for word in words[is_wrong])
        margins = self._checkpoint.accuracy_margins[voice]
        margins[asr] = margins.get(asr, 0) + int(response.correct.sum()) - penalty


class Objective(NamedTuple):
    """The benefit and cost of searching for one ASR's errors. Arrays are by word."""

    utility: Floats
    """The expected number of new findings."""
    miss_probability: Floats
    screening_cost: Cost
    confirmation_cost: Cost
    """Incurred only if a word is missed."""


class Ranker:
    """Ranks the texts of `weights` by expected utility per second, times their weight."""

    def __init__(
        self, weights: Mapping[str, float], tokenize: Callable[[str], Sequence[str]]
    ) -> None:
        @cache
        def parse_token(token: str) -> tuple[list[str], bool]:
            words = tokenize(token)
            valid_words = list(filter(is_valid_word, words))
            return valid_words, len(valid_words) < len(words)

        self._texts = list(weights)
        self._indices = {text: index for index, text in enumerate(weights)}
        parsed = [list(map(parse_token, text.split())) for text in weights]
        rows = [{word: 1 for words, _ in tokens for word in words} for tokens in parsed]
        columns: dict[str, int] = {}
        self._incidence = _build_sparse_matrix(rows, columns)
        self._incidence.resize((len(rows), len(columns) + 1))  # For the unknown word.
        self.vocabulary = Vocabulary(columns)
        invalid_counts = np.array([sum(invalid for _, invalid in tokens) for tokens in parsed])
        discounts = _INVALID_WORD_DISCOUNT**invalid_counts
        self._weights = np.fromiter(weights.values(), float) * discounts
        self._lengths = np.fromiter(map(len, weights), float)

    def select_texts(
        self, count: int, objectives: Iterable[Objective], tried_texts: Collection[str]
    ) -> list[str]:
        """Greedily select up to `count` untried texts, counting each word's utility once."""
        tried = [self._indices[text] for text in tried_texts if text in self._indices]
        attempt_counts = self._incidence[tried].sum(axis=0)
        discounts = (attempt_counts < _MAX_TEXTS_PER_WORD) * _RETRY_DISCOUNT**attempt_counts
        weights = self._weights.copy()
        weights[tried] = 0
        utilities, scales = [], []
        for utility, miss_probability, screening_cost, confirmation_cost in objectives:
            any_miss = -np.expm1(self._incidence @ np.log1p(-miss_probability))
            seconds = screening_cost.estimate_seconds(self._lengths)
            seconds += any_miss * confirmation_cost.estimate_seconds(self._lengths)
            utilities.append(utility * discounts)
            scales.append(weights / seconds)
        utility, scale = np.transpose(utilities), np.transpose(scales)
        rates = (self._incidence @ utility * scale).max(axis=1)
        size = min(count * _SHORTLIST_FACTOR, len(rates))
        shortlist = np.argpartition(-rates, size - 1)[:size] if size else np.arange(0)
        incidence, scale, selected = self._incidence[shortlist], scale[shortlist], []
        for _ in range(min(count, size)):
            rates = (incidence @ utility * scale).max(axis=1)
            if rates[index := rates.argmax()] <= 0:
                break
            selected.append(self._texts[shortlist[index]])
            utility[incidence.indices[incidence.indptr[index] : incidence.indptr[index + 1]]] = 0
        return selected


def extract_spans(sentences: Iterable[str]) -> dict[str, float]:
    """Return short spans of whole phrases, each with a weight of up to 1 for its completeness."""
    return {
        " ".join(span).rstrip(",;:"): weight
        for sentence in sentences
        for span, weight in _iter_spans(sentence.split())
    }


def _iter_spans(tokens: Sequence[str]) -> Iterator[tuple[Sequence[str], float]]:
    if len(tokens) <= _MAX_SPAN_WORDS:
        yield tokens, 1
    tags = [get_likeliest_tag(token) for token in tokens]
    ends_clause = [token.endswith(_CLAUSE_PUNCTUATION) for token in tokens[:-1]] + [True]
    # A phrase is a run of function words, and the content words that follow it.
    boundaries = [0]
    for index, (previous, tag) in enumerate(pairwise(tags), start=1):
        starts_phrase = tag in _FUNCTION_WORD_TAGS and previous not in _FUNCTION_WORD_TAGS
        if starts_phrase or ends_clause[index - 1] or index - boundaries[-1] == _MAX_PHRASE_WORDS:
            boundaries.append(index)
    boundaries.append(len(tokens))
    for index, (start, stop) in enumerate(pairwise(boundaries), start=1):
        preferred_start = start if ends_clause[start - 1] else _find_span_start(tags, start, stop)
        for end in boundaries[index : index + _MAX_SPAN_WORDS]:
            first = max(start, min(preferred_start, end - _MIN_SPAN_WORDS))
            if _MIN_SPAN_WORDS <= end - first <= _MAX_SPAN_WORDS:
                is_complete = ends_clause[end - 1] or tags[end] not in ("AT0", "DPS", "DT0", "PRF")
                yield tokens[first:end], 1 if is_complete else _INCOMPLETE_SPAN_DISCOUNT


def _find_span_start(tags: Sequence[str], start: int, stop: int) -> int:
    """Return the most natural start within a phrase: "the" in "and to the market"."""
    for preferred_tags in (_NOUN_PHRASE_START_TAGS, _PREPOSITION_TAGS):
        if indices := [index for index in range(start, stop) if tags[index] in preferred_tags]:
            return indices[-1]
    return start
