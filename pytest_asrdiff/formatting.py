"""Formatting of numbers and untrusted text for messages."""

import re
from collections.abc import Sequence

# Control characters and direction overrides could rewrite the terminal around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_surrogates(text: str) -> str:
    """File names and arguments may contain bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def quote_text(text: str, max_length: int = 120) -> str:
    text = text.strip()
    return (
        f'"{escape_controls(text if len(text) <= max_length else text[: max_length - 3] + "...")}"'
    )


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent_range(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def format_list(names: Sequence[str], max_count: int = 5) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_points(rate: float) -> str:
    """Format a difference of rates in percentage points, without the unit."""
    return f"{100 * rate:+.2f}"
