"""Parsers of one option's value, from the command line or TOML. Each raises ValueError.

pytest imports this module at every start, so it compiles no regex on import.
"""

import math
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pytest_asrdiff.errors import suggest_name

type Parser = Callable[[object], Any]

_DECIMAL = r"[0-9]*\.?[0-9]+"
_FLOAT = rf"{_DECIMAL}(?:e-?[0-9]+)?"
# Nobody gates at 20 pp, and many write 0.2 or 0.5 to mean percentage points.
_MAX_UNITLESS_MARGIN = 0.2
_MAX_WORKER_COUNT = 256


class Margin(NamedTuple):
    """How much worse than its baseline a model may be. The larger of the two parts applies."""

    absolute: float = 0
    """A difference of rates."""
    relative: float = 0
    """A fraction of the baseline's rate."""

    def resolve(self, baseline_rate: float) -> float:
        return max(self.absolute, self.relative * baseline_rate)

    def __str__(self) -> str:
        relative, absolute = f"{100 * self.relative:g}%", f"{100 * self.absolute:g}pp"
        if self.relative and self.absolute:
            return f"{relative}, and at least {absolute}"
        return relative if self.relative else absolute

    @classmethod
    def parse(cls, value: object) -> Margin:
        match = re.fullmatch(rf"({_FLOAT})\s*(%|pp|)", str(value).strip().lower())
        if match is None or (match[2] == "pp" and float(match[1]) >= 100):
            raise ValueError(
                "expected percentage points under 100, such as 0.5pp, or a percentage of the "
                "baseline's WER, such as 10%."
            )
        number, unit = float(match[1]), match[2]
        if not unit and number >= _MAX_UNITLESS_MARGIN:
            raise ValueError(
                f"a value with no unit is a fraction, so this would allow {100 * number:g} pp. "
                f"Write {number:g}pp for percentage points, or {number:g}% for a percentage of "
                "the baseline's WER."
            )
        if unit == "%":
            return cls(relative=number / 100)
        return cls(absolute=number / 100 if unit else number)


def parse_string(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a string. Put the value in quotes.")
    if not value.strip():
        raise ValueError("the value is empty. Give one, or omit the setting.")
    return value.strip()


def parse_strings(value: object) -> tuple[str, ...]:
    return tuple(map(parse_string, value if isinstance(value, list) else [value]))


def parse_names(value: object) -> tuple[str, ...]:
    parts = (part for item in parse_strings(value) for part in item.split(","))
    return tuple(dict.fromkeys(map(parse_string, parts)))


def parse_update_mode(value: object) -> object:
    if value not in ("all", "new", "force"):
        raise ValueError(
            "expected --asr-update, alone or with =new or =force. Put test paths before it."
        )
    return value


def parse_path(value: object) -> Path:
    """`load_settings` resolves a relative path."""
    return Path(parse_string(value)).expanduser()


def parse_path_or_off(value: object) -> Path | str:
    return "off" if str(value).lower() == "off" else parse_path(value)


def parse_path_or_list(value: object) -> Path | tuple[str, ...]:
    return parse_strings(value) if isinstance(value, list) else parse_path(value)


def parse_bool(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("expected true or false.")
    return str(value).lower() == "true"


def parse_columns(value: object) -> dict[str, str]:
    """`text=sentence,audio=file` on the command line, or a table."""
    if isinstance(value, dict) and all(isinstance(name, str) for name in value.values()):
        return value
    columns: dict[str, str] = {}
    for pair in ",".join(parse_strings(value)).split(","):
        role, separator, name = map(str.strip, pair.partition("="))
        if not separator:
            raise ValueError("expected ROLE=COLUMN pairs, such as text=sentence,audio=file.")
        if columns.setdefault(role, name) != name:
            raise ValueError(
                f"the role {role!r} has two columns, {columns[role]!r} and {name!r}. Give one."
            )
    return columns


def parse_bin_edges(value: object) -> dict[str, tuple[float, ...]]:
    """`age=18,30,60` on the command line, or a table of lists."""
    message = 'expected a column and increasing edges: age=18,30,60, or {"age": [18, 30, 60]}.'
    try:
        if not isinstance(value, Mapping):
            pairs = (item.split("=") for item in parse_strings(value))
            value = {name: edges.split(",") for name, edges in pairs}
        bins = {name.strip(): tuple(map(float, edges)) for name, edges in value.items()}
    except AttributeError, TypeError, ValueError:
        raise ValueError(message) from None
    for raw_edges, edges in zip(value.values(), bins.values(), strict=True):
        is_increasing = all(low < high for low, high in pairwise([-math.inf, *edges, math.inf]))
        if isinstance(raw_edges, str) or not (edges and is_increasing):
            raise ValueError(message)
    return bins


def parse_seconds(value: object) -> float:
    match = re.fullmatch(rf"({_DECIMAL})\s*(s?|m|min|h)", str(value).strip())
    if match is None or not float(match[1]):
        raise ValueError("expected a positive duration, in seconds or with a unit: 300, 5m or 1h.")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1)


def parse_size(value: object) -> int:
    match = re.fullmatch(rf"({_DECIMAL})\s*([kmgt])(i?)b?", str(value).strip().lower())
    if match is None:
        raise ValueError("expected a size with its unit, such as 500MB or 20GB.")
    unit: int = (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1)
    return round(float(match[1]) * unit)


def parse_workers(value: object) -> int | str | None:
    if (text := str(value).strip()) == "auto":
        return None
    if re.fullmatch("[0-9]+", text) and 1 <= int(text) <= _MAX_WORKER_COUNT:
        return int(text)
    if not re.fullmatch(r"([a-z]+://)?[^\s/@]+:[0-9]+/?", text):
        raise ValueError(
            f"expected auto, 1 to {_MAX_WORKER_COUNT} processes, or a Dask scheduler's address "
            "such as tcp://host:8786."
        )
    return text.removesuffix("/")


def parse_rate(value: object) -> float:
    match = re.fullmatch(rf"({_FLOAT})\s*(%?)", str(value).strip())
    if match is None or (rate := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise ValueError("expected a fraction from 0 to 1, such as 0.15, or a percentage: 15%.")
    return rate


def parse_rate_limits(value: object) -> dict[str, float]:
    """`cer=5%,numbers=0.1` on the command line, or a table."""
    if not isinstance(value, Mapping):
        pairs = [pair.rpartition("=") for pair in parse_names(value)]
        value = {name.strip(): limit for name, _, limit in pairs}
        if "" in value or len(value) < len(pairs):
            raise ValueError("expected one METRIC=RATE pair for each metric, such as cer=5%.")
    return {name: parse_rate(limit) for name, limit in value.items()}


def make_int_parser(minimum: int) -> Parser:
    def parse_int(value: object) -> int:
        if not re.fullmatch("[0-9]+", str(value)) or int(str(value)) < minimum:
            raise ValueError(f"expected an integer, {minimum} or more.")
        return int(str(value))

    return parse_int


def make_choice_parser(*choices: str) -> Parser:
    def parse_choice(value: object) -> object:
        if value not in choices:
            raise ValueError(
                f"no such choice.{suggest_name(str(value), choices)} Known: {', '.join(choices)}."
            )
        return value

    return parse_choice


def make_regex_parser(pattern: str, expected: str) -> Parser:
    def parse_match(value: object) -> str:
        if not re.fullmatch(pattern, text := parse_string(value)):
            raise ValueError(f"expected {expected}.")
        return text

    return parse_match
