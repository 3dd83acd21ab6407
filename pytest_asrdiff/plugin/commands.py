"""Parsing pytest's command line, and formatting the commands that messages suggest."""

import os
import re
import shlex
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_asrdiff.config.redaction import Redactor
from pytest_asrdiff.config.settings import OPTIONS, Settings
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.plugin.flags import get_flags
from pytest_asrdiff.plugin.suite import get_checks, is_built_in

_SAFE_FOR_K = re.compile(r"[\w:+\-.\[\]/]+")
# Repeating one test shouldn't replace the whole run's report.
_OMITTED_FLAGS = {"--asr-report", "--asr-suite"}
# These control output paths and parallelism, and affect no result.
_INCIDENTAL_FLAG = re.compile(
    r"(?:--(?:asr-(?:report|workers)|junit-?xml|basetemp|numprocesses|maxprocesses|dist)(?:$|=)|-n)(.*)",
    re.DOTALL,
)
_ROOT_MARKERS = (
    "pyproject.toml",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "tox.ini",
    "setup.cfg",
    "setup.py",
)


def format_repeat_command(item: pytest.Item, satisfied_options: Collection[str]) -> str:
    """Return the command that reruns `item`, omitting the options of other checks."""
    config = item.config
    directory = config.invocation_params.dir
    arguments = ["pytest"]
    if is_built_in(item):
        # Its id isn't a path, so pytest can't take it as an argument.
        name = item.name if _SAFE_FOR_K.fullmatch(item.name) else item.name.partition("[")[0]
        arguments += ["--asr-suite=only", "-k", name]
        if config.rootpath not in (directory, *directory.parents):
            arguments += config.args  # pytest found its config through these.
    else:
        path = os.path.relpath(item.path, directory)
        arguments.append(f"{path}::{item.nodeid.partition('::')[2]}")
    options = {
        name for check in get_checks() for name in (*check.requesting_options, *check.modifiers)
    }
    omitted = {OPTIONS[name].flag for name in options if name not in satisfied_options}
    if "baseline" not in satisfied_options:
        omitted.add("--asr-update")
    return shlex.join([*arguments, *_iter_flags(config, _OMITTED_FLAGS | omitted)])


def format_command_with(config: pytest.Config, flags: list[str]) -> str:
    """Omit limits: they apply to the candidate, and a failure would block a baseline update."""
    replaced = {flag.partition("=")[0] for flag in flags} | {
        OPTIONS[name].flag for check in get_checks() for name in check.limits
    }
    paths = config.option.file_or_dir
    return shlex.join(["pytest", *paths, *_iter_flags(config, {"--asr-report", *replaced}), *flags])


def _iter_flags(config: pytest.Config, omitted: Collection[str]) -> Iterator[str]:
    if config.option.inifilename:
        yield from ("-c", config.option.inifilename)
    if config.option.rootdir:
        yield f"--rootdir={config.option.rootdir}"
    for option, value in get_flags(config).items():
        if option not in omitted:
            # addopts applies again, and an ASR can't be selected twice.
            values = value if isinstance(value, list) else [value]
            yield from (
                f"{option}={item}" for item in values if _is_on_command_line(config, option, item)
            )


def _is_on_command_line(config: pytest.Config, option: str, value: object) -> bool:
    arguments = config.invocation_params.args
    return f"{option}={value}" in arguments or (option in arguments and value in arguments)


def reject_moved_root(config: pytest.Config) -> None:
    """Raise if a flag such as `--asr-corpus ../x` changed which config file pytest found.

    pytest finds its config before it loads plugins, so it parses such a value as a test path.
    """
    if config.option.inifilename:
        return
    directory = config.invocation_params.dir
    arguments = _get_arguments(config)
    flags = {option.flag for option in OPTIONS.values()}
    spaced_flags = [
        (option, str(value))
        for option, value in pairwise(arguments)
        if option in flags and _resolve_directories([str(value)], directory)
    ]
    if not spaced_flags:
        return
    test_directories = _resolve_directories(config.option.file_or_dir, directory)
    value_directories = _resolve_directories([value for _, value in spaced_flags], directory)
    expected = _find_root_markers(test_directories or [directory])
    actual = _find_root_markers(test_directories + value_directories)
    # With no config above them all, pytest goes on to look above each path in turn.
    if not actual:
        actual = {marker for item in value_directories for marker in _find_root_markers([item])}
    if actual != expected:
        fixed = " ".join(shlex.quote(f"{option}={value}") for option, value in spaced_flags)
        raise SettingError(
            f"{' '.join(spaced_flags[0])}: pytest takes a path after a space for a test path, and "
            f"so looks for its config in another directory. Write {fixed}"
        )


def _resolve_directories(arguments: list[str], directory: Path) -> list[Path]:
    paths = (os.path.abspath(directory / argument.partition("::")[0]) for argument in arguments)
    return [
        Path(path if os.path.isdir(path) else os.path.dirname(path))
        for path in paths
        if os.path.exists(path)
    ]


def _find_root_markers(directories: list[Path]) -> set[Path]:
    ancestors = set.intersection(*({directory, *directory.parents} for directory in directories))
    return {
        directory / name
        for directory in ancestors
        for name in _ROOT_MARKERS
        if (directory / name).exists()
    }


def create_redactor(config: pytest.Config, settings: Settings) -> Redactor:
    return Redactor(settings, _get_arguments(config), os.environ)


def format_full_command(config: pytest.Config, redact: Redactor) -> str:
    kept, arguments = [], iter(_get_arguments(config))
    for argument in arguments:
        if not (incidental := _INCIDENTAL_FLAG.fullmatch(argument)):
            kept.append(argument)
        elif not incidental[1]:
            next(arguments, None)  # Skip its value.
    return shlex.join(["pytest", *redact.redact_command(kept)])


def _get_arguments(config: pytest.Config) -> list[str]:
    added = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    return [*added, *map(str, config.invocation_params.args)]
