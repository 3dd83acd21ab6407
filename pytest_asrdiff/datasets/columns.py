"""Column conventions: the names that identify each role, and the placeholders for no value."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import product

from pytest_asrdiff.datasets.tables import Table
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.formatting import escape_controls, format_list


def _build_names(prefixes: str, stems: str, suffixes: str) -> str:
    """Return each stem with an optional prefix and suffix, in snake case and concatenated."""
    combinations = product(["", *prefixes.split()], stems.split(), ["", *suffixes.split()])
    return " ".join(
        separator.join(filter(None, parts)) for parts in combinations for separator in ("_", "")
    )


LANGUAGE_NAMES = ("language", "locale", "lang")
# Groups of names, in order of precedence.
_NAMES_BY_ROLE = {
    "audio": (
        "audio audio_filepath audio_path audio_file audio_filename file file_name filename "
        "filepath file_path path wav wav_file wav_filename wav_path",
        "clip recording",
    ),
    "text": (
        "text sentence transcript transcription reference ref ground_truth",
        "normalized_text raw_text raw_transcription reference_text wrd",
    ),
    "id": ("id utt_id uttid utterance_id", "utt key audio_id clip_id segment_id"),
    "speaker": ("speaker speaker_id client_id spk spk_id", "speaker_name"),
    "language": (
        " ".join(LANGUAGE_NAMES),
        _build_names("spoken speech audio source src", "language lang", "code name id"),
    ),
    "channel": (
        "channel",
        _build_names("audio", "channel chan", "id idx index number num no selector"),
    ),
    "offset": ("offset", "start start_time"),
    "duration": ("duration",),
    "end": ("end end_time",),
}
ROLES = tuple(_NAMES_BY_ROLE)
SEGMENT_ROLES = ("offset", "duration", "end")
STANDARD_NAMES = frozenset(" ".join(map(" ".join, _NAMES_BY_ROLE.values())).split())
REFERENCE_NAMES = ("reference", "ref", "ground_truth", "reference_text")
REFERENCE_VARIANTS = ("normalized_text", "raw_text", "raw_transcription", "wrd")
"""The columns in which data sets store a second spelling of their references."""

# Other spellings of time columns, without punctuation: begin_time, Start (s), segment_end_ms.
_TIME_COLUMN = re.compile(
    r"(?:segment|seg|audio|clip|utterance|utt|time|t)?"
    r"(?:(?P<offset>start|begin|beg|onset|offset|tmin)|(?P<end>end|stop|tmax)"
    r"|(?P<duration>duration|dur))"
    r"(?:time|timestamp)?(?:offset)?(?:in)?"
    r"(?:s|secs?|seconds?|(?P<milliseconds>ms|msec|millis|milliseconds)|(?P<count>samples?|frames?))?"
)

# A word, or one letter from U+0E00 (Thai) up, where the unspaced scripts are.
_TOKEN = re.compile(r"[^\W\d_\u0e00-\U0010ffff]+|[^\W\d_]")
_MIN_VARIANT_OVERLAP = 0.8

# Compared without case, spacing or punctuation: `na` covers N/A, #N/A, n.a. and <NA>.
_PLACEHOLDERS = frozenset(
    {"", "na", "nan", "null", "nil", "unk", "unknown", "undefined", "unspecified", "missing"}
    | {"notavailable", "notapplicable", "notspecified", "notprovided", "\\n"}  # \N is SQL's NULL
)
# These identify no speaker, but are valid labels in other columns: noise=none, snr=-1.
_SPEAKER_PLACEHOLDER = re.compile(
    r"(speaker|spk)?(none|anon|anonymous|unidentified|unk|unknown)(speaker|spk)?|nospeaker"
)
_IGNORED_CHARACTERS = re.compile(r"[\s\ufeff\u200b\-–—_?./#<>()\[\]]")


def find_role_columns(role: str, columns: Collection[str]) -> list[str]:
    """Return those of `columns` whose names best match `role`."""
    if (matches := _find_standard_columns(role, columns)) or role not in SEGMENT_ROLES:
        return matches
    return [column for column in columns if (match := match_time_name(column)) and match[role]]


def _find_standard_columns(role: str, columns: Collection[str]) -> list[str]:
    for names in map(str.split, _NAMES_BY_ROLE[role]):
        if matches := [column for column in columns if column.replace("-", "_") in names]:
            return matches
    return []


def require_unambiguous(role: str, matches: list[str], table_name: str) -> str:
    """Return the only column in `matches`, or "" if there is none."""
    if len(matches) > 1:
        raise DataError(
            f"{table_name}: more than one column could be the {role}: {format_choices(matches)}. "
            f"Select one, as in {format_column_option(role, matches[0])}."
        )
    return matches[0] if matches else ""


def find_segment_roles(columns: Collection[str], table_name: str) -> dict[str, str]:
    """Return the columns that define each row's segment, by role.

    Without an offset, a duration only describes the file, often rounded or in milliseconds.
    A `start` column alone is ambiguous: it may be the time of day.
    """
    if "onset" in columns and "offset" in columns:  # in this convention, the offset is the end
        return {"offset": "onset", "end": "offset"}
    for find_matches in (_find_standard_columns, find_role_columns):
        matches = {role: names for role in SEGMENT_ROLES if (names := find_matches(role, columns))}
        if "offset" in matches and len(matches) > 1:
            break
    if "offset" not in matches or (len(matches) == 1 and "offset" not in matches["offset"][0]):
        return {}
    return {role: require_unambiguous(role, names, table_name) for role, names in matches.items()}


def has_standard_times(roles: Mapping[str, str]) -> bool:
    """Whether `roles` has `offset`, or `start` with `end` or `duration`, under a standard name."""
    standard = {r for r in SEGMENT_ROLES if _find_standard_columns(r, [roles.get(r, "")])}
    return roles.get("offset") == "offset" or ("offset" in standard and len(standard) > 1)


@lru_cache(maxsize=64)
def get_units_per_second(column: str) -> int | None:
    """Return None for a count of samples or frames, whose rate the data doesn't state."""
    if match := match_time_name(column):
        return None if match["count"] else 1000 if match["milliseconds"] else 1
    return 1


def match_time_name(column: str) -> re.Match[str] | None:
    return _TIME_COLUMN.fullmatch(re.sub(r"[\W_]", "", column))


def is_reference_column(column: str, text_column: str, table: Table) -> bool:
    """Whether `column` contains references, although `text_column` was detected for that role."""
    if column in REFERENCE_NAMES:
        return True
    if not find_role_columns("text", [column]):
        return False
    pairs = ((row.cells.get(text_column, ""), row.cells.get(column, "")) for row in table.rows)
    if column in REFERENCE_VARIANTS or text_column in REFERENCE_VARIANTS:
        return is_spelling_variant(pairs)
    return (
        text_column not in REFERENCE_NAMES
        and column in ("text", "sentence")
        and all(reference == hypothesis for reference, hypothesis in pairs)
    )


def is_spelling_variant(pairs: Iterable[tuple[str, str]]) -> bool:
    """Whether the texts share most words. Digits are ignored, as a variant may spell them out."""
    shared_count = total_count = 0
    for pair in pairs:
        first, second = (Counter(_TOKEN.findall(text.casefold())) for text in pair)
        shared_count += (first & second).total()
        total_count += min(first.total(), second.total())
    return shared_count >= _MIN_VARIANT_OVERLAP * total_count


@lru_cache(maxsize=4096)
def is_missing(cell: str) -> bool:
    """Whether `cell` is blank or a placeholder, whichever column it is in."""
    return _normalize_cell(cell) in _PLACEHOLDERS


@lru_cache(maxsize=4096)
def is_missing_speaker(cell: str) -> bool:
    is_anonymous = bool(_SPEAKER_PLACEHOLDER.fullmatch(_normalize_cell(cell)))
    return is_anonymous or cell == "-1" or is_missing(cell)


def _normalize_cell(cell: str) -> str:
    return _IGNORED_CHARACTERS.sub("", cell).casefold()


def format_choices(names: Iterable[str], max_count: int = 30) -> str:
    """Format names from the user's data for an error message."""
    return format_list([escape_controls(name[:80]) for name in names], max_count)


def format_column_option(role: str, column: str = "") -> str:
    """Format both the flag and the `load_recordings` argument that assign `column` to `role`."""
    return escape_controls(f"--asr-columns={role}={column} (columns={ {role: column} })")
