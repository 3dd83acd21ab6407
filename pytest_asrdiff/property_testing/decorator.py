"""`speech_settings`: Hypothesis tests with a failure rate and a budget for shrinking.

Beneath `@given`, a decorator sees single examples and never the end of the run. So, in either
decorator order, Hypothesis is set to make one call, and the whole property runs inside that call.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import TracebackType
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.errors import InvalidArgument

from pytest_asrdiff.checks.base import validate_rate
from pytest_asrdiff.errors import SettingError, suggest_name
from pytest_asrdiff.property_testing import hypothesis_internals as internals
from pytest_asrdiff.property_testing.runner import GivenTest, PropertyRunner, RunOptions

__tracebackhide__ = True

MAX_SHRINK_CALLS = 30
_WRAPPED_MARKER = "_asrdiff_property"


def speech_settings[TestT: Callable[..., Any]](
    *,
    max_examples: int | None = None,
    max_failure_rate: float = 0,
    max_shrink_calls: int = MAX_SHRINK_CALLS,
    **settings: Any,
) -> Callable[[TestT], TestT]:
    """Replace Hypothesis's `settings` on a test that calls speech models, above or below `@given`.

    Args:
        max_examples: How many distinct examples to run. The default is the Hypothesis profile's.
        max_failure_rate: The fraction of those examples that may fail, under 1. At 0, the first
            failure ends the run.
        max_shrink_calls: How many model calls may be spent on shrinking the reported failure.
        **settings: Passed to `hypothesis.settings`. There is no `deadline` by default, and each
            run draws the same examples unless `derandomize=False`.
    """
    validate_rate("max_failure_rate", max_failure_rate)
    if max_failure_rate is None or max_failure_rate == 1:
        raise SettingError(
            f"max_failure_rate={max_failure_rate}: the test could never fail. Give a fraction "
            "under 1."
        )
    if type(max_shrink_calls) is not int or max_shrink_calls < 0:
        raise SettingError(f"max_shrink_calls={max_shrink_calls!r}: expected a count, 0 or more.")
    # Hypothesis's derandomize would turn its database off.
    options = RunOptions(max_failure_rate, max_shrink_calls, settings.pop("derandomize", True))
    if max_examples is not None:
        settings["max_examples"] = max_examples
    stage_settings = _parse_settings({"deadline": None, "derandomize": False, **settings})

    def decorate_test(test: TestT) -> TestT:
        handle = getattr(test, "hypothesis", None)
        function = handle.inner_test if handle else test
        if not inspect.isfunction(function) or inspect.iscoroutinefunction(function):
            raise SettingError(
                f"speech_settings can't run {test!r:.80}. Put it on a plain function or method "
                "that has @given."
            )
        wrapper = _wrap_function(function, stage_settings, options)
        if handle:
            handle.inner_test = wrapper
        return _make_single_call_settings()(test if handle else wrapper)

    return decorate_test


@contextmanager
def apply_speech_defaults(test: Any) -> Iterator[None]:
    """Give a plain `@given` test the shrink budget, and no deadline unless it sets one."""
    test = getattr(test, "__func__", test)
    function = test.hypothesis.inner_test
    if hasattr(function, _WRAPPED_MARKER) or inspect.iscoroutinefunction(function):
        yield
        return
    stage_settings = original_settings = internals.get_settings(test)
    if original_settings.deadline == hypothesis.settings().deadline:
        stage_settings = hypothesis.settings(original_settings, deadline=None)
    options = RunOptions(0, MAX_SHRINK_CALLS, derandomize=False)
    test.hypothesis.inner_test = _wrap_function(function, stage_settings, options)
    internals.set_settings(test, _make_single_call_settings())
    try:
        yield
    finally:
        test.hypothesis.inner_test = function
        internals.set_settings(test, original_settings)


def _wrap_function(
    function: Callable[..., Any], settings: hypothesis.settings, options: RunOptions
) -> Any:
    last_failure: list[tuple[BaseException, TracebackType | None]] = []

    @wraps(function)
    def run_property(*args: Any, **kwargs: Any) -> Any:
        if not hypothesis.currently_in_test_context():
            raise SettingError(
                f"{function.__name__} has speech_settings and nothing to draw. Add @given."
            )
        if internals.is_final_replay():
            if not last_failure:  # Only @reproduce_failure starts with the final replay.
                return function(*args, **kwargs)
            failure, traceback = last_failure.pop()
            raise failure.with_traceback(traceback)
        try:
            return PropertyRunner(GivenTest(function, settings, args, kwargs), options).run()
        except BaseException as error:
            last_failure[:] = [(error, error.__traceback__)]
            raise

    setattr(run_property, _WRAPPED_MARKER, True)
    return run_property


def _make_single_call_settings() -> hypothesis.settings:
    return hypothesis.settings(
        max_examples=1,
        phases=[Phase.generate],
        verbosity=Verbosity.quiet,
        derandomize=False,
        database=None,
        deadline=None,
        print_blob=False,
        suppress_health_check=list(HealthCheck),
    )


def _parse_settings(options: dict[str, Any]) -> hypothesis.settings:
    valid_names = [*inspect.signature(hypothesis.settings).parameters, "max_failure_rate"]
    for name in options.keys() - valid_names:
        raise SettingError(
            f"speech_settings({name}=...): no such setting.{suggest_name(name, valid_names)}"
        )
    try:
        return hypothesis.settings(**options)
    except InvalidArgument as error:
        raise SettingError(f"speech_settings: {error}") from None
