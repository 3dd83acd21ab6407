"""The command line's flags, one for each option of `Settings`."""

import argparse
import os
import shlex
from typing import Any

import pytest

from pytest_asrdiff.config.settings import OPTIONS


def add_flags(parser: pytest.Parser) -> None:
    group = parser.getgroup("asrdiff", "speech recognition testing (also keys of [tool.asrdiff])")
    for name, option in OPTIONS.items():
        extra: dict[str, Any] = {"action": "append"} if option.repeat == "append" else {}
        extra |= {"nargs": "?", "const": option.const} if option.const else {}
        group.addoption(
            option.flag, dest=f"asrdiff_{name}", metavar=option.metavar, help=option.help, **extra
        )


def get_flags(config: pytest.Config) -> dict[str, object]:
    """The raw value of each flag that was given."""
    values = {option.flag: config.getoption(option.flag) for option in OPTIONS.values()}
    return {flag: value for flag, value in values.items() if value is not None}


def reject_repeated_flags(config: pytest.Config) -> None:
    """Check each source of arguments separately, so that a later one can override an earlier."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, fromfile_prefix_chars="@")
    for flag in (option.flag for option in OPTIONS.values() if option.repeat == "error"):
        parser.add_argument(flag, dest=flag, action="append", nargs="?")
    sources = {
        "in addopts": config.getini("addopts"),
        "in PYTEST_ADDOPTS": shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
        "on the command line": map(str, config.invocation_params.args),
    }
    for source, arguments in sources.items():
        for option, values in vars(parser.parse_known_args(list(arguments))[0]).items():
            if len(set(values or ())) > 1:
                flags = shlex.join(f"{option}={value}" for value in values)
                raise pytest.UsageError(
                    f"{flags}: {option} takes one value, but is repeated {source}, so only the "
                    "last would be tested. Keep one, and run pytest once for each value."
                )
