"""Spoken forms of English numbers, times and dates, and the rules that find them in text.

A reading is one spoken form of a written token: "nineteen oh five" for 1905. Every list of
readings starts with the canonical one.
"""

import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from itertools import islice, product
from typing import NamedTuple

import regex


def escape_words(*options: str) -> str:
    """Return a pattern that matches the longest of the literal `options`."""
    return "(?:" + "|".join(map(regex.escape, sorted(options, key=len, reverse=True))) + ")"


Readings = list[str]
Match = regex.Match[str]

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_MAX_READINGS = 400
_MAX_CARDINAL_DIGITS = 15
_DENOMINATOR_NAMES = {2: ("half",), 4: ("quarter", "fourth")}

WORD_START = r"(?<![\p{Cased_Letter}\p{M}]'?)"
WORD_END = r"(?![\p{Cased_Letter}\p{M}]|'\p{Cased_Letter})"
INTEGER = r"(?:[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?:,[0-9]{2})+,[0-9]{3})(?![0-9])|[0-9]++)"
NUMBER = rf"(?:{INTEGER}(?:\.[0-9]++)?+|(?<![\w.])\.[0-9]++)"

_PREVIOUS_WORD = regex.compile(r"(?r)(\w+)[ -]*\Z")
_NEXT_WORD = regex.compile(r"[ -]*(\w+)")

_DIGITS = regex.compile("[0-9]+")
_SLASHED = r"[0-9]{1,3}/[0-9]{1,4}(?![0-9]|/[0-9])"
_VULGAR = "[¼-¾⅐-⅞]"
_DENOMINATORS = frozenset((*range(2, 11), 12, 16, 20, 32, 64, 100, 1000))
_ROUND_RANGE = r"[0-9]{2}0-[0-9]{2}00(?![0-9-])"
_PHONE = (
    rf"(?!{_ROUND_RANGE})(?:1-)?(?:\([0-9]{{3}}\) ?|[0-9]{{3}}-)?[0-9]{{3}}-[0-9]{{4}}(?![0-9])"
    r"|[0-9]{3}\.[0-9]{3}\.[0-9]{4}(?![0-9])|[0-9]+(?:-[0-9]+){2,}"
)

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTH_NAMES = {month[:3].lower(): month for month in _MONTHS}
_SHORT_MONTHS = escape_words(*(month[:3] for month in _MONTHS if month != "May"), "Sept")
_MONTH = (
    rf"{WORD_START}(?P<month>(?i:{escape_words(*_MONTHS)}){WORD_END}"
    rf"|(?i:{_SHORT_MONTHS}){WORD_END}(?:\.(?= [0-9]))?)"
)
_DAY = r"(?P<day>3[01]|[12][0-9]|0?[1-9])(?P<suffix>(?i:st|nd|rd|th))?(?![\w%]|[.,:/][0-9])"
_HOUR = r"(?P<hour>2[0-4]|[01]?[0-9])"
_MINUTE = r"(?P<minute>[0-5][0-9])(?![0-9])"
_MERIDIEM = r"\s?(?P<meridiem>[AaPp](?:\. ?)?[Mm])(?!\w)(?P<period>\.)?"
_TIME_LOOKBEHIND = r"(?<=\b(?i:at|until|till|by|before|after|from) )"
_TIME_LOOKAHEAD = r"(?=$|[.,;!?](?![0-9])| (?i:on|in|to|and|or|today|tonight|tomorrow|this)\b)"


class Rule(NamedTuple):
    """A regular expression, and a function that returns the readings of a match."""

    pattern: str
    read: Callable[[Match], Readings]


def join_readings(*parts: Iterable[str]) -> Readings:
    """Return the Cartesian product of `parts`, each joined by spaces."""
    phrases = islice(product(*map(dict.fromkeys, parts)), _MAX_READINGS)
    return [" ".join(filter(None, phrase)) for phrase in phrases]


def read_cardinal(number: int) -> Readings:
    readings = _add_variants(_spell_number(number, "cardinal"))
    hundreds, remainder = divmod(number, 100)
    if 10 < hundreds < 100 and hundreds % 10:
        suffixes = join_readings(["", "and"], read_cardinal(remainder)) if remainder else [""]
        readings += join_readings(read_cardinal(hundreds), ["hundred"], suffixes)
    return readings


def read_ordinal(number: int) -> Readings:
    return _add_variants(_spell_number(number, "ordinal"))


def read_digits(digits: str) -> Readings:
    spoken = " ".join(DIGIT_WORDS[int(digit)] for digit in digits)
    return [spoken, spoken.replace("zero", "oh")] if "0" in digits else [spoken]


def read_two_digits(digits: str) -> Readings:
    """Read part of a year or a time: "forty two", "oh five"."""
    return read_digits(digits)[::-1] if digits[0] == "0" else read_cardinal(int(digits))


def read_digit_pairs(digits: str) -> Readings:
    """Read as in "nineteen oh five" or "two fifty". Return [] if that is not idiomatic."""
    if len(digits) not in (3, 4, 6) or digits.endswith("00"):
        return []
    prefix_length = len(digits) % 2
    pairs = [read_two_digits(digits[i : i + 2]) for i in range(prefix_length, len(digits), 2)]
    return join_readings(read_digits(digits[:prefix_length]), *pairs)


def _read_year(digits: str) -> Readings:
    cardinals = read_cardinal(int(digits))
    if digits[1:3] == "00":
        return cardinals + read_digit_pairs(digits)
    return (read_digit_pairs(digits) or cardinals[-1:]) + cardinals


def read_integer(written: str) -> Readings:
    """Read a quantity, with or without thousands separators."""
    digits = written.replace(",", "")
    if len(digits) > _MAX_CARDINAL_DIGITS:
        return read_digits(digits)
    readings = read_cardinal(int(digits))
    for scale in ("million", "billion", "trillion"):
        integer_part, decimals = digits[: -SCALES[scale]], digits[-SCALES[scale] :].rstrip("0")
        if 0 < len(integer_part) <= 3 and 0 < len(decimals) <= 2:
            readings += join_readings(read_decimal(f"{integer_part}.{decimals}"), [scale])
    return readings


def read_bare_number(digits: str) -> Readings:
    """Read digits with no separator or unit, which may be a quantity, a year or a code."""
    as_code = read_digits(digits) + read_digit_pairs(digits)
    if digits[0] == "0":
        return as_code + (read_integer(digits) if len(digits) == 2 else [])
    if len(digits) == 4 and "1500" <= digits < "2100":
        return _read_year(digits) + as_code
    if digits == "911" or (len(digits) >= 7 and not digits.endswith("000")):
        return as_code + read_integer(digits)
    return read_integer(digits) + as_code


def read_decimal(written: str) -> Readings:
    """Read a number with an optional decimal point."""
    integer, point, decimals = written.partition(".")
    if not point:
        return read_integer(integer)
    heads = read_integer(integer) if integer.strip("0") else ["zero", "", "oh", "nought"]
    tails = read_digits(decimals) + (read_two_digits(decimals) if len(decimals) == 2 else [])
    readings = join_readings(heads if integer else ["", *heads], ["point"], tails)
    if decimals == "5" and integer.strip("0"):
        readings += join_readings(heads, ["and a half"])
    return readings


def _pluralize_number(reading: str) -> str:
    if reading.endswith("half"):
        return reading[:-1] + "ves"
    if reading.endswith("y"):
        return reading[:-1] + "ies"
    return reading + ("es" if reading.endswith("x") else "s")


@cache
def get_cardinal_words() -> frozenset[str]:
    small = (_spell_number(number, "cardinal") for number in (*range(20), *range(20, 100, 10)))
    return frozenset((*small, *SCALES))


@cache
def get_ordinal_words() -> frozenset[str]:
    numbers = (*range(1, 20), *range(20, 100, 10), *(10**power for power in SCALES.values()))
    return frozenset(_spell_number(number, "ordinal").split()[-1] for number in numbers)


def _add_variants(spoken: str) -> Readings:
    readings = list(dict.fromkeys([spoken.replace(" and ", " "), spoken]))
    if spoken.startswith("one "):
        # "a hundred days", and "the hundred days".
        readings += join_readings(["a", ""], [reading.removeprefix("one ") for reading in readings])
    return readings


@lru_cache(maxsize=16384)
def _spell_number(number: int, kind: str) -> str:
    # The import loads every language, and most texts have no numbers.
    from num2words import num2words  # type: ignore[import-untyped]

    spoken: str = num2words(number, lang="en", to=kind)
    return spoken.replace(",", "").replace("-", " ")


def get_previous_word(match: Match) -> str:
    """Return the word before `match`, or "" after punctuation or at the start of the text."""
    word_match = _PREVIOUS_WORD.match(match.string, 0, match.start())
    return word_match[1] if word_match else ""


def get_next_word(match: Match) -> str:
    word_match = _NEXT_WORD.match(match.string, match.end())
    return word_match[1] if word_match else ""


def _read_digit_groups(match: Match) -> Readings:
    groups = _DIGITS.findall(match[0])
    grouped = (
        read_digits(group)[:1] + read_digit_pairs(group)[:1] + read_bare_number(group)[:1]
        for group in groups
    )
    return join_readings(*grouped) + read_digits("".join(groups))


def _read_spaced_thousands(match: Match) -> Readings:
    return read_integer(match[0].replace(" ", "")) + _read_digit_groups(match)


def _read_dotted_number(match: Match) -> Readings:
    """Read a version number or an IP address, such as 3.11.2."""
    first, *parts = map(read_bare_number, match[0].split("."))
    readings = []
    for separator in ("point", "dot"):
        readings += join_readings(first, *(join_readings([separator], part) for part in parts))
    return readings


def _read_fraction(match: Match) -> Readings:
    digits = _DIGITS.findall(unicodedata.normalize("NFKC", match["fraction"]))
    numerator, denominator = map(int, digits)
    numerators, denominators = map(read_bare_number, digits)
    ratios = join_readings(numerators, ["over", "out of", "slash"], denominators)
    integers = read_integer(match["integer"]) if match["integer"] else [""]
    if not 0 < numerator < denominator or denominator not in _DENOMINATORS:  # 24/7, 9/11
        return join_readings(integers, join_readings(numerators, denominators) + ratios)
    ordinal = read_ordinal(denominator)[0].removeprefix("one ")
    names = _DENOMINATOR_NAMES.get(denominator, (ordinal,))
    if numerator == 1:
        readings = join_readings(["one", "a", "an"] if names[0][0] == "e" else ["one", "a"], names)
    else:
        readings = join_readings(read_cardinal(numerator), [*map(_pluralize_number, names), *names])
    if match["integer"]:
        readings.sort(key=lambda reading: not reading.startswith("a "))
        return join_readings(integers, ["and"], readings)
    if digits == ["1", "2"]:
        readings += ["half", "half a", "half an"]
    suffixes = ["of a", "of an"] if get_next_word(match) else []
    return readings + ratios + join_readings(readings, suffixes)


def _read_ordinal_match(match: Match) -> Readings:
    readings = read_ordinal(int(match["number"].replace(",", "")))
    return [reading + (match["plural"] or "") for reading in readings]


def _read_number(match: Match) -> Readings:
    written = match["number"]
    readings = read_bare_number(written) if written.isdigit() else read_decimal(written)
    if match["plural"]:
        return [f"{reading}'s" for reading in readings] + [*map(_pluralize_number, readings)]
    return readings


def _read_time(match: Match) -> Readings:
    hour, minute, meridiem = match["hour"], match["minute"], match["meridiem"]
    hours = read_cardinal(int(hour)) + (read_two_digits(hour) if len(hour) == 2 else [])
    if not minute:
        minutes = [""]
    elif minute != "00":
        minutes = read_two_digits(minute)
    elif meridiem or get_next_word(match).lower() in ("o", "oclock"):
        minutes = ["", "o'clock"]
    elif 1 <= int(hour) <= 12:
        minutes = ["o'clock", "", "o clock"] + ["hundred"] * hour.startswith("0")
    else:
        minutes = ["hundred", "hundred hours", "o'clock", ""]
    if not meridiem:
        return join_readings(hours, minutes)
    letter = meridiem[0].lower()
    return join_readings(hours, minutes, [f"{letter}.m.", f"{letter} m"])


def _read_month(match: Match) -> Readings:
    name = _MONTH_NAMES[match["month"][:3].lower()]
    return [match["month"]] if match["month"].lower() == name.lower() else [name, match["month"]]


def _order_day_readings(match: Match, ordinals: Readings) -> Readings:
    if match["suffix"]:
        return ordinals
    cardinals = read_cardinal(int(match["day"]))
    return cardinals + ordinals if match["month"] in ("may", "march") else ordinals + cardinals


def _read_month_day(match: Match) -> Readings:
    ordinals = join_readings(["", "the"], read_ordinal(int(match["day"])))
    return join_readings(_read_month(match), _order_day_readings(match, ordinals))


def _read_day_month(match: Match) -> Readings:
    article = [""] if get_previous_word(match).lower() in ("the", "of") else ["the", ""]
    ordinals = join_readings(article, read_ordinal(int(match["day"])), ["of", ""])
    return join_readings(_order_day_readings(match, ordinals), _read_month(match))


def _read_date(month: str, day: str, digits: str) -> Readings:
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        return []
    name, days = [_MONTHS[int(month) - 1]], read_ordinal(int(day))
    dates = join_readings(name, ["", "the"], days) + join_readings(["the", ""], days, ["of"], name)
    return join_readings(dates, _read_year(digits) if len(digits) == 4 else read_two_digits(digits))


def _read_numeric_date(match: Match) -> Readings:
    first, second, third = match.captures("part")
    as_numbers = join_readings(*map(read_bare_number, (first, second, third)))
    if len(first) == 4:
        return _read_date(second, third, first) + as_numbers
    # The month comes first in some countries and second in others.
    month_first, day_first = _read_date(first, second, third), _read_date(second, first, third)
    if month_first and day_first:
        return as_numbers + month_first + day_first
    return month_first + day_first + as_numbers


def _read_decade(match: Match) -> Readings:
    digits = match["digits"]
    years = _read_year(digits) if len(digits) == 4 else read_cardinal(int(digits))
    readings = [*map(_pluralize_number, years)]
    if match[0].endswith("'s"):
        return readings + [f"{year}'s" for year in years]
    return readings + join_readings(years, ["seconds"] if len(digits) < 4 else [])


NUMBER_RULES = (
    Rule(_PHONE, _read_digit_groups),
    Rule(r"(?<![0-9] )[1-9][0-9]{0,2}(?: [0-9]{3})? 000(?! ?[0-9])", _read_spaced_thousands),
    Rule(r"[0-9]+(?:\.[0-9]+){2,}", _read_dotted_number),
    Rule(
        rf"(?:(?P<integer>[0-9]{{1,3}})(?:[ -]|(?={_VULGAR})))?(?P<fraction>{_SLASHED}|{_VULGAR})",
        _read_fraction,
    ),
    Rule(
        rf"(?![0-9,]{{16}})(?P<number>{INTEGER})(?i:st|nd|rd|th)(?P<plural>s)?{WORD_END}",
        _read_ordinal_match,
    ),
    Rule(rf"(?P<number>{NUMBER})(?P<plural>'s{WORD_END})?", _read_number),
)
TIME_RULES = (
    Rule(rf"{_HOUR}(?:[:.]{_MINUTE})?{_MERIDIEM}", _read_time),
    Rule(rf"{_HOUR}:{_MINUTE}", _read_time),
    # In "at 10.30", the point may be silent.
    Rule(
        rf"{_TIME_LOOKBEHIND}{_HOUR}\.{_MINUTE}{_TIME_LOOKAHEAD}",
        lambda match: read_decimal(match[0]) + _read_time(match),
    ),
    Rule(
        r"(?P<part>[12][0-9]{3})-(?P<part>[01][0-9])-(?P<part>[0-3][0-9])(?![0-9])"
        r"|(?P<part>[0-9]{1,2})/(?P<part>[0-9]{1,2})/(?P<part>[12][0-9]{3}|[0-9]{2})(?![0-9])",
        _read_numeric_date,
    ),
    Rule(rf"{_MONTH} {_DAY}", _read_month_day),
    Rule(rf"{_DAY} {_MONTH}", _read_day_month),
    Rule(rf"(?={_SHORT_MONTHS}\.? [0-9]{{4}}){_MONTH}", _read_month),
    Rule(
        rf"(?:{WORD_START}['\u2019](?=[0-9]0s))?"
        rf"(?P<digits>[1-9][0-9]{{0,2}}0)['\u2019]?[sS]{WORD_END}",
        _read_decade,
    ),
)
