"""The current session, and the sink that receives its results.

pytest imports this module at every start, so it imports the session on first use.
"""

import shlex
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_asrdiff.runtime.session import Session


class ResultSink:
    """The interface to the test runner. The plugin overrides these defaults for plain Python."""

    def add_result(self, result: Any) -> None:
        """Add a `Result` to the report."""

    def get_test_id(self) -> str | None:
        return None

    def format_repeat_command(self, satisfied_options: Collection[str]) -> str | None:
        """Return the command that runs the current test alone."""
        return None

    def format_command(self, flags: list[str]) -> str:
        """Return this run's command, with `flags` replacing its flags of the same names."""
        return shlex.join(["pytest", *flags])


# A plain stack, since a ContextVar is empty in the threads that a user's test starts.
session_providers: list[Callable[[], Session]] = []


def get_session() -> Session:
    return session_providers[-1]() if session_providers else _create_session(Path.cwd())


@cache
def _create_session(directory: Path) -> Session:
    from pytest_asrdiff.config.settings import load_settings
    from pytest_asrdiff.runtime.session import Session

    return Session(load_settings({}, working_directory=directory, root_directory=directory))
