"""Run a property in stages: explicit examples, sampling, shrinking, and a replay to report.

Each stage is a nested Hypothesis run. Only sampled examples are counted, so neither stored
failures nor shrinking can move the failure rate.
"""

import pickle
import secrets
import sys
import unittest
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, NamedTuple, NoReturn

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import Flaky, HypothesisException, Unsatisfiable

from pytest_asrdiff.checks.base import Result, record_result, require_pass
from pytest_asrdiff.checks.sections import Verdict
from pytest_asrdiff.errors import AsrdiffError, CheckFailed, SettingError
from pytest_asrdiff.property_testing import PropertyResult, check_property
from pytest_asrdiff.property_testing import hypothesis_internals as internals
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.runtime.tts import TTS

__tracebackhide__ = True

_STAGE_DATABASE_KEY = b"example"
_SUPPRESSED_HEALTH_CHECKS = (
    HealthCheck.too_slow,
    HealthCheck.filter_too_much,
    HealthCheck.differing_executors,
    HealthCheck.nested_given,
)


class RunOptions(NamedTuple):
    max_failure_rate: float
    max_shrink_calls: int
    derandomize: bool


@dataclass
class Stage:
    """The state that the sampling or shrinking stage shares with the text strategies."""

    is_sampling: bool = False
    """Examples are being counted, so sentences must be complete."""
    allowed_sentences: frozenset[str] | None = None
    """The sentences of the failure being shrunk. Trying others would spend the budget."""
    drawn_sentences: set[str] = field(default_factory=set)
    """The sentences that the current example was made from."""


class ActiveStage:
    """The session component through which strategies find the running stage."""

    def __init__(self, session: Session) -> None:
        self.stage: Stage | None = None


class _StopStage(BaseException):
    """Ends a stage. Hypothesis would treat an `Exception` as a failure."""


class _StageDatabase(InMemoryExampleDatabase):
    """Holds the example that a stage starts from, which Hypothesis replaces as it shrinks it."""

    def __init__(self, choices: bytes) -> None:
        super().__init__()
        self.was_fetched = False
        self.save(_STAGE_DATABASE_KEY, choices)

    def fetch(self, key: bytes) -> list[bytes]:
        self.was_fetched |= key == _STAGE_DATABASE_KEY
        return list(super().fetch(key))

    def save(self, key: bytes, value: bytes) -> None:
        super().save(key, value)
        if key == _STAGE_DATABASE_KEY:
            self.smallest_choices = value


class GivenTest:
    """The `@given` test that is calling `function` now, with `args` and `kwargs`."""

    def __init__(
        self,
        function: Callable[..., Any],
        settings: hypothesis.settings,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.function = function
        self.settings = settings
        self.wrapper = internals.get_current_test()
        self.strategies = internals.get_strategies(self.wrapper)
        self.explicit_examples = internals.get_explicit_examples(self.wrapper)
        self.fixtures = {k: v for k, v in kwargs.items() if k not in self.strategies}
        self._args = args

    def run_stage(
        self,
        body: Callable[..., None],
        phases: Collection[Phase],
        *,
        stage: Stage | None = None,
        seed: Any = 0,
        database: _StageDatabase | None = None,
    ) -> None:
        """Run `body` instead of the function, until Hypothesis ends or it raises `_StopStage`."""
        was_stopped = False

        @wraps(self.function, updated=())
        def call_body(*args: Any, **kwargs: Any) -> None:
            nonlocal was_stopped
            try:
                body(*args, **kwargs)
            except _StopStage:
                was_stopped = True
                raise

        test = hypothesis.seed(seed)(hypothesis.given(**self.strategies)(call_body))
        internals.set_explicit_examples(test, self.explicit_examples)
        internals.set_database_key(test, _STAGE_DATABASE_KEY)
        suppressed = [*self.settings.suppress_health_check, *_SUPPRESSED_HEALTH_CHECKS]
        settings = hypothesis.settings(
            self.settings,
            phases=phases,
            derandomize=False,
            database=database,
            report_multiple_bugs=False,
            suppress_health_check=suppressed,
        )
        active = get_session().get_component(ActiveStage)
        outer_stage, active.stage = active.stage, stage
        try:
            settings(test)(*self._args, **self.fixtures)
        except _StopStage, Flaky:
            # An interrupted example may look inconsistent with the earlier ones.
            if not was_stopped:
                raise
        except unittest.SkipTest:
            # Hypothesis skips a run that finds no example, which would hide the failure.
            if database is not None and not database.was_fetched:
                raise internals.make_database_key_error() from None
            raise
        finally:
            active.stage = outer_stage


@dataclass(frozen=True, eq=False)
class _Outcome:
    """The outcome of calling the test function on one example."""

    exception: BaseException | None
    results: list[Result]
    call_count: int
    """Model calls. A cached transcript, or a model that the session doesn't run, counts as one."""

    @property
    def verdict(self) -> Verdict:
        if self.exception is None:
            return "pass"
        result = self.exception.result if isinstance(self.exception, CheckFailed) else None
        return "inconclusive" if getattr(result, "verdict", None) == "inconclusive" else "fail"


class _Failure(NamedTuple):
    choices: bytes
    exception: BaseException
    sentences: frozenset[str] = frozenset()


class PropertyRunner:
    """One run of a property. It calls the test function once for each distinct example."""

    def __init__(self, test: GivenTest, options: RunOptions) -> None:
        self._test = test
        self._options = options
        self._is_strict = not options.max_failure_rate
        self._phases = set(test.settings.phases)
        self._session = get_session()
        self._outcomes: dict[bytes, _Outcome] = {}
        self._max_calls_per_example = 1
        function_name = f"{test.function.__module__}.{test.function.__qualname__}"
        self._test_id = self._session.sink.get_test_id() or function_name
        labels = [model.label for model in test.fixtures.values() if isinstance(model, ASR | TTS)]
        self._database_key = repr(["asrdiff", self._test_id, function_name, labels]).encode()

    def run(self) -> None:
        if self._test.explicit_examples and Phase.explicit in self._phases:
            self._test.run_stage(self._test.function, [Phase.explicit])
            if self._is_strict and Phase.generate not in self._phases:
                return
        if self._is_strict and (stored := self._replay_stored_failures()):
            message = "A failure from an earlier run happened again."
            result = replace(self._check_outcomes([]), verdict="fail", message=message)
            self._raise_failure(result, stored.exception)
        outcomes, failures = self._sample_examples()
        result = self._check_outcomes(outcomes)
        if result.verdict != "fail":
            require_pass(record_result(result))
            return
        shortest = min(failures, key=lambda failure: sum(map(len, failure.sentences)))
        failure = self._replay_stored_failures() or self._shrink_failure(shortest)
        self._raise_failure(result, failure.exception)

    def _sample_examples(self) -> tuple[list[_Outcome], list[_Failure]]:
        outcomes: list[_Outcome] = []
        failures: list[_Failure] = []
        stage = Stage(is_sampling=True)

        def count_example(*args: Any, **kwargs: Any) -> None:
            outcome = self._get_cached_outcome(kwargs)
            if outcome in outcomes and not internals.is_final_replay():
                hypothesis.reject()
            outcome = outcome or self._run_example(args, kwargs)
            if outcome.exception and self._is_fatal(outcome.exception):
                raise outcome.exception
            outcomes.append(outcome)
            if outcome.exception and outcome.verdict == "fail":
                sentences = frozenset(stage.drawn_sentences)
                failures.append(_Failure(internals.get_choices(), outcome.exception, sentences))
                if self._is_strict:
                    raise _StopStage

        if Phase.generate in self._phases:
            phases = self._phases & {Phase.generate, Phase.target}
            self._test.run_stage(count_example, phases, stage=stage, seed=self._choose_seed())
        return outcomes, failures

    def _shrink_failure(self, failure: _Failure) -> _Failure:
        stage_database = _StageDatabase(internals.mark_unshrunk(failure.choices))
        smallest, remaining_calls = failure, self._options.max_shrink_calls
        exceptions = {failure.choices: failure.exception}

        def try_example(*args: Any, **kwargs: Any) -> None:
            nonlocal smallest, remaining_calls
            if (choices := stage_database.smallest_choices) in exceptions:
                smallest = _Failure(choices, exceptions[choices])
            if internals.is_final_replay():
                raise _StopStage
            if (outcome := self._get_cached_outcome(kwargs)) is None:
                if remaining_calls < self._max_calls_per_example:
                    raise _StopStage
                # Counted first: an example that `assume` rejects may have called the model too.
                remaining_calls -= 1
                outcome = self._run_example(args, kwargs)
                remaining_calls -= outcome.call_count - 1
            if outcome.exception and self._is_fatal(outcome.exception):
                smallest = _Failure(internals.get_choices(), outcome.exception)
                raise _StopStage
            if outcome.exception and outcome.verdict == "fail":
                exceptions[internals.get_choices()] = outcome.exception
                raise outcome.exception

        if Phase.shrink in self._phases:
            self._test.run_stage(
                try_example,
                [Phase.reuse, Phase.shrink],
                stage=Stage(allowed_sentences=failure.sentences),
                database=stage_database,
            )
        if (database := self._test.settings.database) is not None:
            database.save(self._database_key, smallest.choices)
        return self._replay_choices(smallest.choices) or smallest

    def _replay_stored_failures(self) -> _Failure | None:
        """Return the first that still fails, and delete those before it."""
        database = self._test.settings.database
        if database is None or Phase.reuse not in self._phases:
            return None
        for choices in sorted(database.fetch(self._database_key)):
            if failure := self._replay_choices(choices):
                return failure
            database.delete(self._database_key, choices)
        return None

    def _replay_choices(self, choices: bytes) -> _Failure | None:
        """If the example fails, Hypothesis adds its arguments to the exception's notes."""
        exceptions: list[BaseException] = []

        def replay_example(*args: Any, **kwargs: Any) -> None:
            # The final call is uncached, to collect its notes and its traceback.
            outcome = None if internals.is_final_replay() else self._get_cached_outcome(kwargs)
            outcome = outcome or self._run_example(args, kwargs)
            if outcome.exception and outcome.verdict == "fail":
                exceptions.append(outcome.exception)
            if exceptions:
                raise exceptions[-1]

        try:
            self._test.run_stage(replay_example, [Phase.reuse], database=_StageDatabase(choices))
        except Unsatisfiable:
            return None
        except BaseException as error:
            if error not in exceptions or isinstance(error, AsrdiffError):
                raise
            return _Failure(choices, error)
        return None

    def _get_cached_outcome(self, kwargs: dict[str, Any]) -> _Outcome | None:
        return self._outcomes.get(self._make_example_key(kwargs))

    def _make_example_key(self, kwargs: dict[str, Any]) -> bytes:
        # Not repr, which truncates arrays and may show only an address.
        try:
            return pickle.dumps([kwargs[name] for name in self._test.strategies])
        except Exception:
            return internals.get_choices()

    def _run_example(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Outcome:
        key, choices = self._make_example_key(kwargs), internals.get_choices()
        calls = self._session.log.calls
        initial_call_count = len(calls)
        with self._session.capture_results() as results:
            exception = self._call_function(args, kwargs)
        outcome = _Outcome(exception, results, max(1, len(calls) - initial_call_count))
        self._max_calls_per_example = max(self._max_calls_per_example, outcome.call_count)
        # The arguments don't identify an example that draws more, as with st.data().
        if choices == internals.get_choices():
            self._outcomes[key] = outcome
        return outcome

    def _call_function(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BaseException | None:
        try:
            return_value = self._test.function(*args, **kwargs)
        except HypothesisException, unittest.SkipTest:
            raise
        except BaseException as error:
            if isinstance(error, Exception) or _is_assertion(error):
                return error
            raise
        if return_value is None:
            return None
        return SettingError(
            f"{self._test.function.__name__} returned {return_value!r:.80}, which nothing checks. "
            "Assert it, and return None."
        )

    def _is_fatal(self, exception: BaseException) -> bool:
        """Whether it ends the run. At rate 0, all but an `AsrdiffError` are shrunk first."""
        if _is_assertion(exception):
            return False
        return not self._is_strict or isinstance(exception, AsrdiffError)

    def _check_outcomes(self, outcomes: list[_Outcome]) -> PropertyResult:
        return check_property(
            self._test_id,
            [outcome.verdict for outcome in outcomes],
            [result for outcome in outcomes for result in outcome.results],
            max_failure_rate=self._options.max_failure_rate,
        )

    def _raise_failure(self, result: PropertyResult, exception: BaseException) -> NoReturn:
        # Drop the stages' frames, so that the traceback starts in the test function.
        traceback = exception.__traceback__
        while traceback and traceback.tb_frame.f_code is not self._test.function.__code__:
            traceback = traceback.tb_next
        exception = exception.with_traceback(traceback or exception.__traceback__)
        result = record_result(replace(result, message=f"{result.message}\n\n{exception}".strip()))
        if self._is_strict or not isinstance(exception, AssertionError):
            exception.add_note(result.message.partition("\n")[0])
            raise exception
        error = CheckFailed(result.message, result)
        error.__notes__ = getattr(exception, "__notes__", [])
        raise error.with_traceback(exception.__traceback__)

    def _choose_seed(self) -> Any:
        if (seed := internals.get_seed(self._test.wrapper)) is not None:
            return seed
        if self._options.derandomize or self._test.settings.derandomize:
            # The same for each ASR, so that rates are comparable and audio is synthesized once.
            return f"{self._session.settings.seed} {self._test.function.__qualname__}"
        return secrets.randbits(64)


def _is_assertion(error: BaseException) -> bool:
    """`pytest.fail` and `pytest.raises` don't raise an `AssertionError`."""
    pytest = sys.modules.get("pytest")
    is_pytest_failure = pytest is not None and type(error) is pytest.fail.Exception
    return isinstance(error, AssertionError) or is_pytest_failure
