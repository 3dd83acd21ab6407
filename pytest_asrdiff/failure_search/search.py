"""The search loop, and the confirmed findings that it collects and exports."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from pytest_asrdiff.checks.evaluation import evaluate_source
from pytest_asrdiff.checks.findings import Finding, list_findings
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.failure_search.planning import (
    BatchScheduler,
    CandidateQueue,
    Plan,
    Planner,
    compute_min_rate,
)
from pytest_asrdiff.failure_search.prediction import (
    Checkpoint,
    ErrorPredictor,
    Objective,
    PendingCandidate,
    Ranker,
    extract_spans,
)
from pytest_asrdiff.failure_search.queries import (
    Budget,
    Candidate,
    Cost,
    Query,
    QueryRunner,
    Request,
    is_spelling_variant,
    is_valid_word,
)
from pytest_asrdiff.filesystem import write_atomically
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.types import Utterance, from_wav, to_wav

HUNT = "hunt"
"""The dataset name of a hunt's findings."""

_CHUNK_CHARACTERS_PER_SECOND, _MAX_CHUNK_CHARACTERS = 10_000, 3_000_000
_MAX_RECHECK_FRACTION = 0.5
_MIN_NEW_TEXTS, _MAX_NEW_TEXTS = 8, 64
_MIN_RESERVATION_PROBABILITY = 0.2
# Confirmation often stops before every ASR has transcribed both voices.
_CONFIRMATION_COST_FRACTION = 0.75


class ConfirmedFailures:
    """The actionable findings, with each word reported once for each ASR."""

    def __init__(self, asrs: Sequence[ASR]) -> None:
        self._asrs = asrs
        self.findings: list[Finding] = []
        self.words: dict[str, set[str]] = {asr.label: set() for asr in asrs}

    def check_utterance(self, utterance: Utterance) -> bool:
        """Apply the differential test's confirmation rule, and return whether a word was added."""
        utterances = [utterance.replace(dataset=HUNT)]
        evaluations = {asr.label: evaluate_source(asr, utterances) for asr in self._asrs}
        indices = {label: [0] for label in evaluations}
        initial_count = len(self.findings)
        for finding in list_findings(self._asrs, evaluations, indices, confirm=True)[0]:
            if (
                finding.confirmed
                and finding.kind != "inserted"
                and all(map(is_valid_word, finding.words))
                and not is_spelling_variant(finding.words, finding.heard_as)
                and not self.words[finding.asr].issuperset(finding.words)
            ):
                self.findings.append(finding)
                self.words[finding.asr].update(finding.words)
        return len(self.findings) > initial_count


class Search:
    """Spends `budget` on the new texts and pending candidates with the highest expected yield."""

    def __init__(
        self, asrs: Sequence[ASR], voices: tuple[TTS, TTS], checkpoint: Checkpoint, budget: Budget
    ) -> None:
        self._asrs, self._tts, self._checkpoint, self._budget = asrs, voices[0], checkpoint, budget
        self._labels = [asr.label for asr in asrs]
        self._tokenize = self._tts.session.get_scorer(None).tokenize
        self._runner = QueryRunner(asrs, voices, budget)
        self._scheduler = BatchScheduler(self._runner, budget)
        self._queue = CandidateQueue(checkpoint.pending, self._make_plan)
        self._new_text_count = _MIN_NEW_TEXTS
        self._rejected_texts: set[str] = set()
        self.failures = ConfirmedFailures(asrs)
        self.tried_texts: set[str] = set()
        self.unchecked_texts = list(checkpoint.finding_texts)

    def run_batches(self, sentences: Sequence[str], *, is_fingerprinted: bool) -> Iterator[None]:
        """Search `sentences`, and yield after each batch.

        Unless the models are known to be those of the checkpoint, its texts are retried last.
        """
        checkpoint = self._checkpoint
        self._recheck_findings(_MAX_RECHECK_FRACTION * self._budget.seconds)
        self._queue.restore_pending(self._tokenize)
        passes = [(checkpoint.completed_sentence_count, checkpoint.tried_texts)]
        if checkpoint.tried_texts and not is_fingerprinted:
            passes.append((0, self.tried_texts))
        for start, tried_texts in passes:
            for chunk in _iter_chunks(sentences, start, self._budget.seconds):
                self._budget.require_time()
                self._ranker = Ranker(extract_spans(sentences[chunk]), self._tokenize)
                self._predictor = ErrorPredictor(self._labels, self._ranker.vocabulary, checkpoint)
                yield from self._search_chunk(tried_texts)
                if chunk.stop > checkpoint.completed_sentence_count:
                    checkpoint.completed_sentence_count = chunk.stop
        self._recheck_findings(math.inf)

    def _recheck_findings(self, deadline: float) -> None:
        """Confirm the checkpoint's findings again. The next hunt starts with any that remain."""
        while self.unchecked_texts and self._budget.elapsed_seconds < deadline:
            self._budget.require_time()
            self.failures.check_utterance(self._tts(text := self.unchecked_texts[0]))
            self._checkpoint.finding_texts.append(self.unchecked_texts.pop(0))
            self._checkpoint.finding_texts.remove(text)

    def _search_chunk(self, tried_texts: set[str]) -> Iterator[None]:
        pending: list[Plan] = []
        while (new := self._plan_new_texts(tried_texts, pending if self._queue else [])) or (
            self._queue
        ):
            self._budget.require_time()
            if new and not self.tried_texts:
                self._calibrate_costs([plan.candidate for plan in new])
            elif (pending := self._queue.pop_plans(compute_min_rate(new))) or new:
                self._run_next_batch(new, pending)
            yield

    def _plan_new_texts(self, tried_texts: set[str], pending: Sequence[Plan]) -> list[Plan]:
        """Plan the best untried texts, ignoring words that `pending` is likely to confirm."""
        reserved_words = {
            word
            for plan in pending
            for word, probability in plan.probabilities.items()
            if probability > _MIN_RESERVATION_PROBABILITY
        }
        objectives = [self._build_objective(asr, reserved_words) for asr in self._labels]
        while texts := self._ranker.select_texts(
            self._new_text_count, objectives, tried_texts | self._rejected_texts
        ):
            plans = {text: self._make_plan(Candidate(text, self._tokenize(text))) for text in texts}
            # The ranker normalizes token by token, which can differ from the whole text: numbers.
            self._rejected_texts.update(text for text, plan in plans.items() if not plan)
            if new := [plan for plan in plans.values() if plan]:
                return new
            self._budget.require_time()
        return []

    def _build_objective(self, asr: str, reserved: Collection[str]) -> Objective:
        runner = self._runner
        finding, miss = self._predictor.predict_findings(
            asr, {*reserved, *self.failures.words[asr]}
        )
        screening = np.add(runner.get_tts_cost(0), runner.get_asr_cost(asr))
        asr_costs = [runner.get_asr_cost(label) for label in self._labels]
        confirmation = np.sum([runner.get_tts_cost(1), *asr_costs, *asr_costs], axis=0)
        confirmation *= _CONFIRMATION_COST_FRACTION
        return Objective(finding, miss, Cost(*screening), Cost(*confirmation))

    def _make_plan(self, candidate: Candidate) -> Plan | None:
        """Return the plan with the highest rate, or None if no word can be a new finding."""
        self._predictor.update_priors(candidate)
        plans = (
            Planner(candidate, asr, known, self._runner).build_plan()
            for asr, known in self.failures.words.items()
        )
        return max(filter(None, plans), key=lambda plan: plan.rate, default=None)

    def _calibrate_costs(self, candidates: Sequence[Candidate]) -> None:
        """Time one small batch on every ASR."""
        candidates = candidates[: min(asr.get_concurrency() for asr in self._asrs)]
        for asr in self._labels:
            self._run_batch([(candidate, Query(asr, 0)) for candidate in candidates])
        for candidate in candidates:
            self._queue.update_candidate(candidate)

    def _run_next_batch(self, new: list[Plan], pending: list[Plan]) -> None:
        batch = self._scheduler.select_batch(new, pending)
        selected = [candidate for candidate, _ in batch]
        for plan in pending:
            if plan.candidate not in selected:
                self._queue.push_candidate(plan.candidate, plan.rate)
        if started_count := sum(plan.candidate in selected for plan in new):
            self._new_text_count = min(max(_MIN_NEW_TEXTS, started_count * 3 // 2), _MAX_NEW_TEXTS)
        self._run_batch(batch)
        for candidate in selected:
            text = candidate.text
            is_finding = candidate.is_complete and self.failures.check_utterance(self._tts(text))
            if is_finding and text not in self._checkpoint.finding_texts:
                self._checkpoint.finding_texts.append(text)
            self._queue.update_candidate(candidate)

    def _run_batch(self, batch: Sequence[Request]) -> None:
        for (candidate, query), response in self._runner.run_batch(batch):
            # If the hunt stops here, the next one must resume this text and not skip it.
            self._checkpoint.pending.setdefault(candidate.text, PendingCandidate(1, []))
            self._predictor.record_response(candidate, query, response)
            self.tried_texts.add(candidate.text)
            self._checkpoint.tried_texts.add(candidate.text)


def _iter_chunks(sentences: Sequence[str], start: int, seconds: float) -> Iterator[slice]:
    """Split the corpus, so that ranking a chunk takes a small fraction of `seconds`."""
    chunk_size = min(_CHUNK_CHARACTERS_PER_SECOND * max(seconds, 5), _MAX_CHUNK_CHARACTERS)
    character_count = 0
    for stop in range(start + 1, len(sentences) + 1):
        character_count += len(sentences[stop - 1])
        if character_count >= chunk_size or stop == len(sentences):
            yield slice(start, stop)
            start, character_count = stop, 0


def build_export_files(findings: Iterable[Finding], *, audio: bool = True) -> dict[str, bytes]:
    """Return an audiofolder dataset and phrases.txt, by file name. Empty without `findings`."""
    by_utterance: defaultdict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        by_utterance[finding.text, finding.audio or ""].append(finding)
    files, rows = {}, []
    # Names are numeric, since `datasets` infers a split from a word such as "test".
    for number, ((text, path), group) in enumerate(sorted(by_utterance.items()), start=1):
        if audio and Path(path).is_file():
            file_name = f"{number:05}.wav"
            files[file_name] = to_wav(from_wav(Path(path).read_bytes()))
            rows.append(
                {
                    "file_name": file_name,
                    "transcription": text,
                    "missed_by": " ".join(sorted({finding.asr for finding in group})),
                    "missed_words": " ".join(sorted({word for f in group for word in f.words})),
                }
            )
    if rows:
        files["metadata.jsonl"] = msgspec.json.Encoder().encode_lines(rows)
    if texts := sorted({text for text, _ in by_utterance}):
        files["phrases.txt"] = "".join(f"{text}\n" for text in texts).encode()
    return files


def write_export(findings: Iterable[Finding], directory: Path) -> None:
    try:
        if directory.exists() and any(directory.iterdir()):
            raise DataError(
                f"{directory} is not empty, and the export could overwrite its files. "
                "Pass a new directory."
            )
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, content in build_export_files(findings).items():
            write_atomically(directory / file_name, content)
    except OSError as error:
        raise DataError(
            f"Cannot export the findings to {directory}: {error}. Pass another directory."
        ) from error
