"""The only module that uses Hypothesis's private names.

The public API can't read a test's strategies, seed or settings, record an example's choices, or
force a choice. Each name is looked up when it is used, so a rename affects only the tests that
need it, and raises an error that says what to install.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from time import perf_counter
from typing import Any

import hypothesis
from hypothesis.strategies import SearchStrategy

from pytest_asrdiff.errors import AsrdiffError

__tracebackhide__ = True

TESTED_VERSION = "6.187.2"

_SETTINGS = "_hypothesis_internal_use_settings"
_SEED = "_hypothesis_internal_use_seed"
_DATABASE_KEY = "_hypothesis_internal_database_key"
_EXPLICIT_EXAMPLES = "hypothesis_explicit_examples"

_get_attrgetter = cache(attrgetter)


def _make_error(name: str) -> AsrdiffError:
    return AsrdiffError(
        f"Hypothesis {hypothesis.__version__} lacks the private name {name!r}, which "
        "pytest-asrdiff needs to run this test. Upgrade pytest-asrdiff, or run: "
        f"pip install hypothesis=={TESTED_VERSION}"
    )


def _get_private(owner: object, name: str) -> Any:
    try:
        return _get_attrgetter(name)(owner)
    except AttributeError:
        raise _make_error(name) from None


def _get_context_attribute(name: str) -> Any:
    return _get_private(_get_private(hypothesis, "control.current_build_context")(), name)


def get_current_test() -> Any:
    """Return the `@given` wrapper that is running."""
    return _get_context_attribute("wrapped_test")


def get_strategies(test: Any) -> dict[str, SearchStrategy[Any]]:
    return dict(_get_private(test.hypothesis, "_given_kwargs"))


def get_seed(test: Any) -> Any:
    """Return the seed of `@seed` or --hypothesis-seed, or None."""
    seed = _get_private(test, _SEED)
    return _get_private(hypothesis, "core.global_force_seed") if seed is None else seed


def get_settings(test: Any) -> hypothesis.settings:
    settings: hypothesis.settings = _get_private(test, _SETTINGS)
    return settings


def set_settings(test: Any, settings: hypothesis.settings) -> None:
    """Replace the settings of `test`. The decorator rejects a test that already has some."""
    setattr(test, _SETTINGS, settings)


def get_explicit_examples(test: Any) -> list[Any]:
    # A test with no @example lacks the attribute too, so a rename would skip them silently.
    _get_private(hypothesis.example(None)(lambda value: None), _EXPLICIT_EXAMPLES)
    return getattr(test, _EXPLICIT_EXAMPLES, [])


def set_explicit_examples(test: Any, examples: list[Any]) -> None:
    setattr(test, _EXPLICIT_EXAMPLES, examples)


def set_database_key(test: Any, key: bytes) -> None:
    """Hypothesis ignores the attribute if it is renamed. See `make_database_key_error`."""
    setattr(test, _DATABASE_KEY, key)


def make_database_key_error() -> AsrdiffError:
    """Make the error for a run that never fetched the key given to `set_database_key`."""
    return _make_error(_DATABASE_KEY)


def is_final_replay() -> bool:
    """Whether the user sees this call's exception and notes."""
    return bool(_get_context_attribute("is_final"))


def get_choices() -> bytes:
    """Return the current example's choices so far, as a database entry."""
    choices = _get_context_attribute("data.choices")
    return bytes(_get_private(hypothesis, "database.choices_to_bytes")(choices))


def mark_unshrunk(choices: bytes) -> bytes:
    """Append an unused choice: Hypothesis doesn't shrink an entry that replays exactly."""
    decoded = _get_private(hypothesis, "database.choices_from_bytes")(choices) or ()
    return bytes(_get_private(hypothesis, "database.choices_to_bytes")([*decoded, False]))


def draw_boolean(probability: float = 0.5, *, forced: bool | None = None) -> bool:
    """Unlike `weighted_booleans`, this adds no span for Hypothesis's mutator to duplicate."""
    return bool(_get_context_attribute("data.draw_boolean")(probability, forced=forced))


def draw_integer(max_value: int, *, forced: int | None) -> int:
    return int(_get_context_attribute("data.draw_integer")(0, max_value, forced=forced))


def validate_strategy(strategy: SearchStrategy[Any]) -> None:
    _get_private(strategy, "validate")()


def call_after_example(callback: Callable[[], None]) -> None:
    """Call `callback` when the current example ends, even if it is rejected while drawing."""
    _get_private(hypothesis, "control.cleanup")(callback)


@contextmanager
def exclude_from_draw_time() -> Iterator[None]:
    """Keep the time spent in this block out of the `too_slow` health check."""
    start = perf_counter()
    yield
    draw_times, key = _get_context_attribute("data.draw_times"), "generate:asrdiff models"
    draw_times[key] = draw_times.get(key, 0) - (perf_counter() - start)
