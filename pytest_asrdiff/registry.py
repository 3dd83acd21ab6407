"""Every check, in the order of the built-in suite."""

from pkgutil import resolve_name

from pytest_asrdiff.checks.base import Check

_PATHS = (
    "checks.accuracy:CHECK",
    "checks.differential:CHECK",
    "checks.metamorphic:CHECK",
    "checks.robustness:CHECK",
    "checks.keywords:CHECK",
    "checks.regression:CHECK",
    "checks.bias:CHECK",
    "failure_search:CHECK",
    "speechglue:CHECK",
    "checks.phrases:CHECK",
    "checks.phrases:RECORDING_CHECK",
    "property_testing:CHECK",
    "checks.speed:CHECK",
)
CHECKS: tuple[Check, ...] = tuple(resolve_name(f"pytest_asrdiff.{path}") for path in _PATHS)
SECTIONS = [check.section for check in CHECKS if check.section]
ROW_TYPES = [row_type for section in SECTIONS for row_type in section.row_types]
