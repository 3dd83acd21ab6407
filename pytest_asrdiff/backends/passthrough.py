"""Option sub-tables that are passed to a library as keywords, or to a server as form fields."""

from collections.abc import Mapping
from typing import Any

from pytest_asrdiff.errors import SettingError


def normalize_keys(value: Any, path: str) -> Any:
    """Return a deep copy of the table at `path`, with kebab-case identifiers in snake_case."""
    if isinstance(value, list):
        return [normalize_keys(item, path) for item in value]
    if not isinstance(value, Mapping):
        return value
    table: dict[str, Any] = {}
    for key, item in value.items():
        name = key.replace("-", "_") if key.replace("-", "_").isidentifier() else key
        if name in table:
            raise SettingError(f"`{path}.{name}` is set in two spellings. Remove one.")
        table[name] = normalize_keys(item, f"{path}.{name}")
    return table


def merge_options(
    table: Mapping[str, Any], path: str, options: object, option_names: Mapping[str, str]
) -> dict[str, Any]:
    """Return `table`, normalized, plus the `options` that `option_names` maps its keys to."""
    merged: dict[str, Any] = normalize_keys(table, path)
    for key, option_name in option_names.items():
        if (value := getattr(options, option_name)) is None:
            continue
        if key in merged:
            raise SettingError(
                f"`{path}.{key}` conflicts with the option `{option_name}`. Remove one."
            )
        merged[key] = value
    return merged
