"""Queries to the models: their cost, their execution in batches, and their per-word responses."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from pytest_asrdiff.checks.evaluation import evaluate_source
from pytest_asrdiff.metrics.alignment import Step
from pytest_asrdiff.metrics.phonemes import are_homophones, get_phonemes
from pytest_asrdiff.metrics.scoring import Score
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.stats.jackknife import Floats
from pytest_asrdiff.text_transforms.lexicon import get_lemmas, get_tag_scores
from pytest_asrdiff.types import Utterance

type Mask = NDArray[np.bool_]
type Request = tuple[Candidate, Query]

VOICES = range(2)

# Zipf 2 is once in ten million words. Rarer dictionary entries are mostly surnames and typos.
_MIN_WORD_ZIPF = 2.0
_MIN_NAME_ZIPF = 3.0
_MIN_FUNCTION_WORD_ZIPF = 4.3
_MIN_SPELLING_VARIANT_LENGTH = 8

_MAX_TIMED_BATCHES = 40
_MIN_UTTERANCE_SECONDS = 1e-6
_INITIAL_BATCH_CHARACTERS = 30
# A cost estimate is extrapolated to at most this multiple of the largest timed batch.
_MAX_BATCH_GROWTH = 3
_MAX_BATCH_SIZE = 64


class BudgetExhausted(Exception):  # noqa: N818 (the normal end of a hunt)
    """The budget does not cover the next piece of work."""


class Cost(NamedTuple):
    """The seconds that one utterance of a full batch takes, linear in the length of its text."""

    per_utterance: float
    per_character: float

    def estimate_seconds(self, character_count: Any, utterance_count: int = 1) -> Any:
        return self.per_utterance * utterance_count + self.per_character * character_count


class CostModel:
    """One model's cost, fitted to its timings. Whisper's is nearly constant; CTC's is linear."""

    def __init__(self, model: ASR | TTS) -> None:
        self.cost = Cost(_MIN_UTTERANCE_SECONDS, 0)
        self.concurrency = model.get_concurrency()
        self.max_batch_characters: float = _INITIAL_BATCH_CHARACTERS * self.concurrency
        # A pseudo-observation: an ASR's cost is per utterance and a TTS's is per character.
        self._prior = (0, 10, 0) if isinstance(model, ASR) else (1, 0, 0)
        self._timings: deque[tuple[float, float, float]] = deque(maxlen=_MAX_TIMED_BATCHES)

    def record_batch(self, utterance_count: int, character_count: float, seconds: float) -> None:
        from scipy.optimize import nnls

        self._timings.append((utterance_count, character_count, seconds))
        self.max_batch_characters = max(
            self.max_batch_characters, _MAX_BATCH_GROWTH * character_count
        )
        timings = np.array([*self._timings, self._prior])
        per_utterance, per_character = nnls(timings[:, :2], timings[:, 2])[0].tolist()
        self.cost = Cost(max(per_utterance, _MIN_UTTERANCE_SECONDS), per_character)


class Budget:
    """A time limit of `seconds`, which starts now."""

    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self.seconds = seconds
        self._clock, self._start = clock, clock()

    @property
    def elapsed_seconds(self) -> float:
        return self._clock() - self._start

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - self.elapsed_seconds

    def require_time(self, seconds: float = 0) -> None:
        """Raise unless work of `seconds` would end closer to the deadline than stopping now."""
        if self.remaining_seconds <= seconds / 2:
            raise BudgetExhausted


@lru_cache(maxsize=1 << 17)
def get_zipf_frequency(word: str) -> float:
    """Return 3 for a word that occurs once in a million, and 6 for once in a thousand."""
    from wordfreq import zipf_frequency

    return zipf_frequency(word, "en")


def _normalize_token(token: str) -> str:
    """Remove the capitals and punctuation that the user's normalizer may have kept."""
    return re.sub(r"^\W+|\W+$", "", token).lower()


@lru_cache(maxsize=1 << 17)
def get_likeliest_tag(token: str) -> str:
    """Return the most likely part of speech, or "" if `token` is too rare for a function word."""
    word = _normalize_token(token)
    tags = get_tag_scores(word) if get_zipf_frequency(word) >= _MIN_FUNCTION_WORD_ZIPF else {}
    return max(tags, key=tags.__getitem__, default="")


@lru_cache(maxsize=1 << 17)
def is_valid_word(token: str) -> bool:
    """Return False for a typo, a stray letter or an obscure name, where an error is no finding."""
    word = _normalize_token(token)
    if not (re.fullmatch(r"a|i|[a-z]{2,}('[a-z]+)?", word) and get_phonemes(word)):
        return False
    zipf = get_zipf_frequency(word)
    return zipf >= _MIN_NAME_ZIPF or (zipf >= _MIN_WORD_ZIPF and bool(get_lemmas(word)))


def is_spelling_variant(reference: Sequence[str], hypothesis: Sequence[str]) -> bool:
    """Whether only spaces, apostrophes, doubled letters or one vowel of a long word differ."""
    reference = list(map(_normalize_token, reference))
    hypothesis = list(map(_normalize_token, hypothesis))
    is_substitution = len(reference) == len(hypothesis) == 1 and reference != hypothesis
    if is_substitution and all(
        get_lemmas(w) and get_phonemes(w) for w in (*reference, *hypothesis)
    ):
        return are_homophones(reference, hypothesis)  # "good" and "god" are distinct words.
    first, second = (
        re.sub(r"(.)\1+", r"\1", "".join(words).replace("'", ""))
        for words in (reference, hypothesis)
    )
    return first == second or (
        Levenshtein.distance(first, second) == 1
        and re.sub("[aeiou]", "", first) == re.sub("[aeiou]", "", second)
        and len(first) >= _MIN_SPELLING_VARIANT_LENGTH
        and min(map(get_zipf_frequency, hypothesis)) >= _MIN_WORD_ZIPF
    )


def _is_equivalent(steps: Sequence[Step]) -> bool:
    reference = [step.reference for step in steps if step.reference]
    hypothesis = [step.hypothesis for step in steps if step.hypothesis]
    return are_homophones(reference, hypothesis) or is_spelling_variant(reference, hypothesis)


class Query(NamedTuple):
    asr: str
    voice: int


class Response(NamedTuple):
    """Masks over the reference words. A homophone or a spelling variant is in neither."""

    correct: Mask
    missed: Mask

    @classmethod
    def from_score(cls, score: Score) -> Response:
        missed: list[int] = []
        for is_equal, run in groupby(score.alignment, lambda step: step.op == "equal"):
            if not (is_equal or _is_equivalent(steps := list(run))):
                missed += [s.position for s in steps if s.reference and not _is_equivalent([s])]
        indices = np.arange(score.words)
        return cls(~np.isin(indices, list(score.get_missed_indices())), np.isin(indices, missed))


class Candidate:
    """A text that may give a finding, and the responses to it so far."""

    def __init__(self, text: str, words: Sequence[str]) -> None:
        self.text, self.words = text, words
        self.is_valid = np.array([is_valid_word(word) for word in words], bool)
        self.priors: dict[str, tuple[Floats, Floats]] = {}
        """By ASR, for each word: P(the ASR misses it) and P(another ASR then corroborates)."""
        self.utterances: dict[int, Utterance] = {}
        """By voice."""
        self.responses: dict[Query, Response] = {}

    @property
    def is_complete(self) -> bool:
        """Whether every ASR has transcribed it in both voices."""
        return len(self.responses) == len(self.priors) * len(VOICES)

    def get_missed_mask(self, asr: str, voice: int) -> Mask:
        response = self.responses.get(Query(asr, voice))
        return response.missed if response else np.zeros(len(self.words), bool)


class QueryRunner:
    """Runs batches of queries within the budget, and estimates their cost."""

    def __init__(self, asrs: Sequence[ASR], voices: tuple[TTS, TTS], budget: Budget) -> None:
        self._asrs, self._voices, self._budget = {asr.label: asr for asr in asrs}, voices, budget
        models: list[ASR | TTS] = [*asrs, *voices]
        self._cost_models = {model: CostModel(model) for model in models}

    def get_asr_cost(self, asr: str) -> Cost:
        return self._cost_models[self._asrs[asr]].cost

    def get_tts_cost(self, voice: int) -> Cost:
        return self._cost_models[self._voices[voice]].cost

    def estimate_asr_seconds(self, query: Query, text: str) -> float:
        return float(self.get_asr_cost(query.asr).estimate_seconds(len(text)))

    def estimate_tts_seconds(self, voice: int, text: str) -> float:
        return float(self.get_tts_cost(voice).estimate_seconds(len(text)))

    def fill_batch(
        self, queue: Sequence[Request], seconds: float
    ) -> tuple[Sequence[Request], bool]:
        """Return the prefix of `queue` that takes about `seconds`, and whether it is a full batch.

        The requests of `queue` are all for one ASR.
        """
        cost_model = self._cost_models[self._asrs[queue[0][1].asr]]
        capacity, concurrency = cost_model.max_batch_characters, cost_model.concurrency
        size = 0
        for candidate, query in queue[:_MAX_BATCH_SIZE]:
            capacity -= len(candidate.text)
            seconds -= self.estimate_asr_seconds(query, candidate.text)
            if query.voice not in candidate.utterances:
                seconds -= self.estimate_tts_seconds(query.voice, candidate.text)
            if size and (capacity < 0 or seconds < 0):
                break
            size += 1
        # A multiple of the concurrency leaves no thread idle.
        return queue[: max(size - size % concurrency, concurrency)], size < len(queue)

    def run_batch(self, batch: Sequence[Request]) -> list[tuple[Request, Response]]:
        # Longest first, so that the threads finish together.
        batch = sorted(batch, key=lambda request: -len(request[0].text))
        for voice, tts in enumerate(self._voices):
            pending = [
                c for c, query in batch if query.voice == voice and voice not in c.utterances
            ]
            if texts := [candidate.text for candidate in pending]:
                with self._time_batch(tts, list(map(len, texts))):
                    for candidate, utterance in zip(pending, tts.speak_all(texts), strict=True):
                        candidate.utterances[voice] = utterance
        asr = self._asrs[batch[0][1].asr]
        utterances = [candidate.utterances[query.voice] for candidate, query in batch]
        with self._time_batch(asr, [len(utterance.text) for utterance in utterances]):
            scores = evaluate_source(asr, utterances).scores
        return list(zip(batch, map(Response.from_score, scores), strict=True))

    @contextmanager
    def _time_batch(self, model: ASR | TTS, text_lengths: Sequence[int]) -> Iterator[None]:
        """Check the budget before a batch, and update the cost model from its cache misses."""
        cost_model, computed = self._cost_models[model], model.session.log.computed_keys
        character_count, size = sum(text_lengths), len(text_lengths)
        self._budget.require_time(cost_model.cost.estimate_seconds(character_count, size))
        start, initial_count = self._budget.elapsed_seconds, len(computed)
        yield
        if miss_count := len(computed) - initial_count:
            seconds = self._budget.elapsed_seconds - start
            cost_model.record_batch(miss_count, character_count * miss_count / size, seconds)
