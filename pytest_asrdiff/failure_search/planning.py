"""Choosing the next queries, by expected findings per second."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, count
from statistics import median
from typing import NamedTuple

import numpy as np

from pytest_asrdiff.failure_search.prediction import (
    CORROBORATION,
    MISS,
    PendingCandidate,
    compute_concentration,
)
from pytest_asrdiff.failure_search.queries import (
    VOICES,
    Budget,
    Candidate,
    Query,
    QueryRunner,
    Request,
    Response,
)
from pytest_asrdiff.stats.jackknife import Floats

_MAX_REPLANS_PER_BATCH = 128
_MIN_BATCHES_PER_HUNT = 20
_MAX_BATCH_SECONDS = 8
_MAX_DEFERRALS = 3
_MIN_FINAL_RATE_FRACTION = 1 / 4


class Plan(NamedTuple):
    """A candidate's next query, and the expected outcome of its remaining queries."""

    candidate: Candidate
    query: Query
    probabilities: Mapping[str, float]
    """By word: P(it becomes a finding)."""
    rate: float
    """Expected findings per second."""
    expected_seconds: float
    max_seconds: float


class _Stage(NamedTuple):
    """Queries on one utterance, in which `event` must occur for the candidate to survive."""

    event: int
    voice: int
    queries: list[Query]


class Planner:
    """Plans the queries that would confirm a candidate as a finding for `target_asr`."""

    def __init__(
        self, candidate: Candidate, target_asr: str, known: Collection[str], runner: QueryRunner
    ) -> None:
        """`known` has the words that are already confirmed for `target_asr`."""
        self._candidate, self._runner = candidate, runner
        self._is_possible = candidate.is_valid & [word not in known for word in candidate.words]
        # A Beta posterior for each event and word, as pseudo-counts.
        priors = np.array(candidate.priors[target_asr])
        self._trials = compute_concentration(priors)
        self._successes = self._trials * priors
        self._stages: list[_Stage] = []
        self._add_stages(MISS, [target_asr])
        self._add_stages(CORROBORATION, [asr for asr in candidate.priors if asr != target_asr])

    def _add_stages(self, event: int, asrs: Sequence[str]) -> None:
        """Add the stages of `event` that remain, and update the posterior from the others."""
        responses = self._candidate.responses
        for voice in VOICES:
            queries = [Query(asr, voice) for asr in asrs]
            if remaining := [query for query in queries if query not in responses]:
                self._stages.append(_Stage(event, voice, remaining))
                continue
            masks = [
                responses[q].missed if event == MISS else responses[q].correct for q in queries
            ]
            occurred = np.any(masks, axis=0)
            self._successes[event] += occurred
            self._trials[event] += 1
            self._is_possible &= occurred

    def _sort_stages(self) -> list[_Stage]:
        """Order the stages by their cost for each candidate that they reject."""
        probabilities = self._successes / self._trials
        joint = _compute_union(self._is_possible * probabilities.prod(0))
        # By event: P(its next stage rejects the candidate | the other event occurs).
        rejection = [
            max(1 - joint / _compute_union(other), 1e-9)
            for other in self._is_possible * probabilities[::-1]
        ]
        return sorted(
            self._stages, key=lambda s: (self._estimate_seconds(s) / rejection[s.event], s.voice)
        )

    def build_plan(self) -> Plan | None:
        """Return None if no query can give a new finding."""
        if not (self._is_possible.any() and self._stages):
            return None
        stages = self._sort_stages()
        candidate, survival = self._candidate, self._is_possible.astype(float)
        passed, synthesized = [0, 0], set(candidate.utterances)
        expected_seconds = max_seconds = 0.0
        for stage in stages:
            event, seconds = stage.event, self._estimate_seconds(stage)
            if stage.voice not in synthesized:
                synthesized.add(stage.voice)
                seconds += self._runner.estimate_tts_seconds(stage.voice, candidate.text)
            expected_seconds += seconds * _compute_union(survival)
            max_seconds += seconds
            successes, trials = self._successes[event], self._trials[event]
            survival *= (successes + passed[event]) / (trials + passed[event])
            passed[event] += 1
        by_word = {w: p for w, p in zip(candidate.words, survival.tolist(), strict=True) if p}
        rate, query = sum(by_word.values()) / expected_seconds, stages[0].queries[0]
        return Plan(candidate, query, by_word, rate, expected_seconds, max_seconds)

    def _estimate_seconds(self, stage: _Stage) -> float:
        text = self._candidate.text
        return sum(self._runner.estimate_asr_seconds(query, text) for query in stage.queries)


def _compute_union(probabilities: Floats) -> float:
    """Return the probability that at least one of some independent events occurs."""
    return float(1 - (1 - probabilities).prod())


class CandidateQueue:
    """A priority queue of unfinished candidates, mirrored in `pending` for the checkpoint."""

    def __init__(
        self, pending: dict[str, PendingCandidate], make_plan: Callable[[Candidate], Plan | None]
    ) -> None:
        self._pending, self._make_plan = pending, make_plan
        self._heap: list[tuple[float, int, Candidate]] = []
        self._tie_breaker = count()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def restore_pending(self, tokenize: Callable[[str], Sequence[str]]) -> None:
        for text, (rate, responses) in self._pending.items():
            candidate = Candidate(text, tokenize(text))
            for query, masks in responses:
                # Another release may have tokenized the text differently.
                if all(len(mask) == len(candidate.words) for mask in masks):
                    candidate.responses[query] = Response(*np.array(masks, bool))
            self.push_candidate(candidate, rate)

    def update_candidate(self, candidate: Candidate) -> None:
        """Queue `candidate` and store its responses, unless it can give no more findings."""
        if plan := self._replan_candidate(candidate):
            self.push_candidate(candidate, plan.rate)
            responses = [(q, [m.tolist() for m in r]) for q, r in candidate.responses.items()]
            self._pending[candidate.text] = PendingCandidate(plan.rate, responses)

    def push_candidate(self, candidate: Candidate, rate: float) -> None:
        heapq.heappush(self._heap, (-rate, next(self._tie_breaker), candidate))

    def pop_plans(self, min_rate: float) -> list[Plan]:
        plans = []
        for _ in range(_MAX_REPLANS_PER_BATCH):
            if not self._heap or -self._heap[0][0] < min_rate:
                break
            # The rate in the heap dates from the last plan, and may be stale.
            if plan := self._replan_candidate(heapq.heappop(self._heap)[-1]):
                if plan.rate >= min_rate:
                    plans.append(plan)
                else:
                    self.push_candidate(plan.candidate, plan.rate)
        return plans

    def _replan_candidate(self, candidate: Candidate) -> Plan | None:
        if (plan := self._make_plan(candidate)) is None:
            self._pending.pop(candidate.text, None)
        return plan


def compute_min_rate(new_plans: Sequence[Plan]) -> float:
    """Return the opportunity cost of a pending candidate: the rate of a typical new text."""
    return median(plan.rate for plan in new_plans) if new_plans else 0


class BatchScheduler:
    """Defers pending candidates until they fill a batch, so that no thread is idle."""

    def __init__(self, runner: QueryRunner, budget: Budget) -> None:
        self._runner, self._budget = runner, budget
        self._deferral_count = 0

    def select_batch(self, new_plans: list[Plan], pending_plans: list[Plan]) -> Sequence[Request]:
        remaining, fill_batch = self._budget.remaining_seconds, self._runner.fill_batch
        seconds = min(self._budget.seconds / _MIN_BATCHES_PER_HUNT, _MAX_BATCH_SECONDS, remaining)
        plans = new_plans + pending_plans
        if not new_plans or sum(plan.expected_seconds for plan in plans) > remaining:
            return fill_batch(_group_requests(_select_final_plans(plans, remaining))[0], seconds)[0]
        batches = [fill_batch(queue, seconds) for queue in _group_requests(pending_plans)]
        if full_batches := [batch for batch, is_full in batches if is_full]:
            self._deferral_count = 0
            return full_batches[0]
        if batches and self._deferral_count >= _MAX_DEFERRALS:
            return batches[0][0]
        self._deferral_count = self._deferral_count + 1 if batches else 0
        min_rate = compute_min_rate(new_plans)
        for queue in _group_requests([plan for plan in plans if plan.rate >= min_rate]):
            batch, is_full = fill_batch(queue, seconds)
            if is_full:
                return batch
        queue = max(_group_requests(plans), key=lambda q: sum(not c.responses for c, _ in q))
        return fill_batch(queue, seconds)[0]


def _select_final_plans(plans: Sequence[Plan], seconds: float) -> list[Plan]:
    """When time or texts run out, return the best plans that can finish within `seconds`."""
    plans = [plan for plan in plans if plan.max_seconds <= seconds] or plans
    plans = sorted(plans, key=lambda plan: -plan.rate)
    start_times = accumulate((plan.expected_seconds for plan in plans), initial=0)
    return [
        plan
        for plan, start in zip(plans, start_times, strict=False)
        if start <= max(seconds, 0) and plan.rate >= plans[0].rate * _MIN_FINAL_RATE_FRACTION
    ]


def _group_requests(plans: Sequence[Plan]) -> list[list[Request]]:
    """Group the requests that can share a batch, in order of decreasing rate."""
    groups: defaultdict[str, list[Request]] = defaultdict(list)
    for plan in sorted(plans, key=lambda plan: -plan.rate):
        groups[plan.query.asr].append((plan.candidate, plan.query))
    return list(groups.values())
