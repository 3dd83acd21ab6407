"""The built-in suite, made from `Check`s, and the rule that a requested check must run."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_asrdiff.config.settings import OPTIONS, Settings
from pytest_asrdiff.plugin.hookspecs import FIXTURE_PREFIX

if TYPE_CHECKING:
    from pytest_asrdiff.checks.base import Check
    from pytest_asrdiff.runtime.session import Session

SUITE_ID = "asrdiff"
_NARROWING_OPTIONS = ("keyword", "markexpr", "lf", "stepwise", "deselect", "ignore", "ignore_glob")


def get_checks() -> Iterable[Check]:
    """Import lazily: the checks load numpy, which a run with no ASR does not need."""
    from pytest_asrdiff.registry import CHECKS

    return CHECKS


def get_enabled_checks(session: Session) -> list[Check]:
    return [check for check in get_checks() if check.test and check.is_enabled(session)]


def get_test_inputs(check: Check) -> list[str]:
    assert check.test is not None
    return list(inspect.signature(check.test).parameters)


def create_test(check: Check, session: Session) -> Callable[..., None]:
    """Wrap `check.test` in a function that takes its inputs as fixtures, and enforces results."""
    from pytest_asrdiff.checks.base import CheckSkippedError, record_result, require_pass

    function, inputs = check.test, get_test_inputs(check)
    assert function is not None

    def run_test(**fixtures: Any) -> None:
        results = []
        try:
            for result in function(*(fixtures[FIXTURE_PREFIX + name] for name in inputs)):
                options = check.requesting_options
                if result.limit == "explicit" and session.settings.explicit.isdisjoint(options):
                    result = replace(result, limit="default")
                result = replace(result, satisfied_options=result.satisfied_options or options)
                results.append(record_result(result))
        except CheckSkippedError as reason:
            pytest.skip(str(reason))
        for result in results:
            if result.expected_failure:
                pytest.xfail(result.message.splitlines()[0])
            require_pass(result)

    test: Any = run_test
    test.__name__ = function.__name__
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(FIXTURE_PREFIX + name, kind) for name in inputs]
    test.__signature__ = inspect.Signature(parameters)
    for name, cases in check.parametrize(session).items():
        # A label is made into an id by the same hook as in other tests.
        params = [pytest.param(value, id=None if value == id_ else id_) for id_, value in cases]
        pytest.mark.parametrize(FIXTURE_PREFIX + name, params, indirect=name == "asr")(test)
    return run_test


class Suite(pytest.Module):
    tests: dict[str, Any]

    @classmethod
    def collect_into(cls, session: pytest.Session, tests: dict[str, Any]) -> list[pytest.Item]:
        # At the root, so that the hooks of the conftest.py there apply.
        path = session.config.rootpath
        suite = cls.from_parent(session, path=path, name=SUITE_ID, nodeid=SUITE_ID)
        suite.tests = tests
        # Not through the collection hooks, where --lf would skip a file that it doesn't know.
        items = [node for node in suite.collect() if isinstance(node, pytest.Item)]
        for item in items:
            session.config.hook.pytest_itemcollected(item=item)
        report = pytest.CollectReport(suite.nodeid, "passed", None, list(items))
        session.config.hook.pytest_collectreport(report=report)
        return items

    def _getobj(self) -> ModuleType:
        module = ModuleType("pytest_asrdiff.plugin.suite")
        vars(module).update(self.tests)
        return module

    def funcnamefilter(self, name: str) -> bool:
        """Ignore the project's `python_functions`."""
        return name in self.tests


def is_built_in(item: pytest.Item) -> bool:
    return isinstance(item.parent, Suite)


def get_requested_options(settings: Settings, config: pytest.Config) -> set[str]:
    """The options that this run must not ignore: the command line's, and a whole run's config."""
    names = settings.explicit if settings.asr and _is_whole_run(config) else settings.from_flags
    requested = {"data"} & names
    for check in get_checks() if names else ():
        requested |= check.requesting_options & names | settings.from_flags & {*check.modifiers}
    return requested


def explain_unsatisfied(session: Session, names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return errors and notes on the requested options that no result satisfied."""
    settings, errors, notes = session.settings, [], []
    for name in sorted(names):
        is_flag = name in settings.from_flags
        option = OPTIONS[name].flag if is_flag else f"`{name.replace('_', '-')}` in [tool.asrdiff]"
        drop = f"or drop the {'flag' if is_flag else 'key'}."
        if name == "data":
            path = settings.get_base_directory("data") / os.path.expanduser(str(settings.data))
            if str(settings.data).startswith("hf:") or os.path.exists(path):
                notes.append(
                    f"No test used {option}. To run the built-in ones on it, add "
                    "--asr-suite=always."
                )
            else:
                errors.append(
                    f"No test used {option}, and there is no file or directory {path}. Correct "
                    f"it, {drop}"
                )
            continue
        checks = [c for c in get_checks() if name in (*c.requesting_options, *c.modifiers)]
        missing = next(filter(None, (c.explain_missing(settings, name) for c in checks)), None)
        # The config may be meant for other ASRs or data than the command line chose.
        if missing and not is_flag and settings.from_flags & {"asr", "data", "language"}:
            notes.append(f"{option} was not checked in this run. {missing}.")
            continue
        fix = missing or "Check -k, -m, --lf, skips and --asr-suite"
        hints = [c.hints[name] for c in checks if name in c.hints and c.is_enabled(session)]
        error = f"{option} asks for a check, and no test reached its verdict. {fix}, {drop}"
        errors.append(" ".join([error, *hints]))
    return errors, notes


def _is_whole_run(config: pytest.Config) -> bool:
    if any(config.getoption(name, None) for name in _NARROWING_OPTIONS):
        return False
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return True
    # `pytest .` and `pytest tests` may cover every test.
    paths = {(config.invocation_params.dir / path).resolve() for path in config.args}
    roots = ((config.rootpath / path).resolve() for path in config.getini("testpaths") or ["."])
    return all(paths.intersection((root, *root.parents)) for root in roots)
