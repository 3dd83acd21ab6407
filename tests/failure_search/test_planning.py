from types import SimpleNamespace

from pytest_asrdiff.failure_search.planning import (
    BatchScheduler,
    CandidateQueue,
    Plan,
    compute_min_rate,
)
from pytest_asrdiff.failure_search.queries import Budget, Candidate, Query


def make_plan(asr, rate, max_seconds=1):
    return Plan(Candidate("", []), Query(asr, 0), {}, rate, 1, max_seconds)


def make_scheduler(seconds):
    runner = SimpleNamespace(fill_batch=lambda queue, _: (queue[:4], len(queue) > 4))
    return BatchScheduler(runner, Budget(seconds, clock=lambda: 0))


def get_asrs(batch):
    return [query.asr for _, query in batch]


def test_queue_holds_back_candidates_below_the_rate_of_a_new_text():
    plans = {plan.candidate: plan for plan in (make_plan("a", rate) for rate in (1, 5, 3))}
    queue = CandidateQueue({}, plans.get)
    for candidate in plans:
        queue.update_candidate(candidate)
    min_rate = compute_min_rate([make_plan("a", rate) for rate in (1, 2, 9)])
    assert [plan.rate for plan in queue.pop_plans(min_rate)] == [5, 3]
    assert [plan.rate for plan in queue.pop_plans(compute_min_rate([]))] == [1]


def test_scheduler_defers_a_partial_batch_three_times():
    scheduler = make_scheduler(seconds=100)
    new_plans, pending_plans = [make_plan("a", 1) for _ in range(6)], [make_plan("b", 5)]
    batches = [get_asrs(scheduler.select_batch(new_plans, pending_plans)) for _ in range(4)]
    assert batches == [["a"] * 4] * 3 + [["b"]]


def test_scheduler_runs_a_full_pending_batch_first():
    new_plans, pending_plans = ([make_plan(asr, 1) for _ in range(6)] for asr in "ab")
    assert get_asrs(make_scheduler(seconds=100).select_batch(new_plans, pending_plans)) == ["b"] * 4


def test_scheduler_skips_plans_that_cannot_finish_before_the_deadline():
    new_plans, pending_plans = [make_plan("a", 9, max_seconds=10)], [make_plan("b", 1)]
    assert get_asrs(make_scheduler(seconds=1.5).select_batch(new_plans, pending_plans)) == ["b"]
