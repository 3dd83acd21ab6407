"""The hook that a conftest.py can implement, and constants shared across the plugin."""

# pluggy evaluates the annotations of a hook, and `Report` is too slow to import here.
from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_asrdiff.report.model import Report


FIXTURE_PREFIX = "_asrdiff_"
PAYLOAD_ATTRIBUTE = "asrdiff_payload"
"""The attribute of a test report that carries results to the controller, as a JSON string."""


def pytest_asrdiff_report(report: Report, config: pytest.Config) -> None:
    """Receive the report. Called once, on the controller, at the end of a run that used ASRs.

    An exception from an implementation fails the run.

    Args:
        report: The typed form of report.json. With `--asr-report`, the files are already written.
        config: pytest's config object.
    """
