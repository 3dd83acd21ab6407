"""Spoken forms of English abbreviations: currencies, units, symbols and titles."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import regex

from pytest_asrdiff.metrics.normalizers.english_numbers import (
    NUMBER,
    SCALES,
    WORD_END,
    WORD_START,
    Match,
    Readings,
    Rule,
    escape_words,
    get_next_word,
    get_previous_word,
    join_readings,
    read_cardinal,
    read_decimal,
    read_digit_pairs,
    read_integer,
    read_two_digits,
)
from pytest_asrdiff.metrics.normalizers.tokenization import COMPARISON, SIGN_CONTEXT


class Currency(NamedTuple):
    names: tuple[str, ...]
    minor_unit: str = ""


CURRENCIES = {
    "$": Currency(("dollar",), "cent"),
    "US$": Currency(("US dollar", "dollar"), "cent"),
    "USD": Currency(("US dollar", "dollar"), "cent"),
    "€": Currency(("euro",), "cent"),
    "EUR": Currency(("euro",), "cent"),
    "£": Currency(("pound",), "penny"),
    "GBP": Currency(("pound",), "penny"),
    "¥": Currency(("yen", "yuan")),
    "JPY": Currency(("yen",)),
    "₹": Currency(("rupee",), "paisa"),
    "INR": Currency(("rupee",), "paisa"),
    "₩": Currency(("won",)),
    "₽": Currency(("ruble",), "kopeck"),
    "CHF": Currency(("Swiss franc", "franc"), "centime"),
}

# Singular names by abbreviation. A one-letter abbreviation is a unit only after a number.
UNITS = {
    "%": ("percent", "per cent"),
    "‰": ("per mille",),
    "°": ("degree",),
    "°c": ("degree Celsius", "degree centigrade", "degree c"),
    "°f": ("degree Fahrenheit", "degree f"),
    "¢": ("cent",),
    "p": ("penny",),
    "k": ("thousand",),
    "bn": ("billion",),
    "nm": ("nanometer",),
    "μm": ("micrometer", "micron"),
    "mm": ("millimeter",),
    "cm": ("centimeter",),
    "m": ("meter",),
    "km": ("kilometer",),
    "ft": ("foot",),
    "yd": ("yard",),
    "mi": ("mile",),
    "cm²": ("square centimeter",),
    "m²": ("square meter",),
    "km²": ("square kilometer",),
    "sq ft": ("square foot",),
    "m³": ("cubic meter",),
    "μg": ("microgram",),
    "mcg": ("microgram",),
    "mg": ("milligram",),
    "g": ("gram",),
    "kg": ("kilogram", "kilo"),
    "oz": ("ounce",),
    "lb": ("pound",),
    "lbs": ("pound",),
    "ml": ("milliliter",),
    "cl": ("centiliter",),
    "l": ("liter",),
    "tsp": ("teaspoon",),
    "tbsp": ("tablespoon",),
    "ms": ("millisecond",),
    "s": ("second",),
    "sec": ("second",),
    "secs": ("second",),
    "min": ("minute",),
    "mins": ("minute",),
    "h": ("hour",),
    "hr": ("hour",),
    "hrs": ("hour",),
    "yr": ("year",),
    "yrs": ("year",),
    "mph": ("mile per hour", "mile an hour"),
    "kph": ("kilometer per hour", "kilometer an hour"),
    "km/h": ("kilometer per hour", "kilometer an hour"),
    "m/s": ("meter per second", "meter a second"),
    "rpm": ("revolution per minute",),
    "bpm": ("beat per minute",),
    "hz": ("hertz",),
    "khz": ("kilohertz",),
    "mhz": ("megahertz",),
    "ghz": ("gigahertz",),
    "kb": ("kilobyte",),
    "mb": ("megabyte",),
    "gb": ("gigabyte",),
    "tb": ("terabyte",),
    "mbps": ("megabit per second",),
    "v": ("volt",),
    "w": ("watt",),
    "kw": ("kilowatt",),
    "kwh": ("kilowatt hour",),
    "db": ("decibel",),
    "kcal": ("kilocalorie",),
}


_IRREGULAR_PLURALS = {"foot": "feet", "inch": "inches", "penny": "pence", "paisa": "paise"}
_INVARIANT_SUFFIXES = ("hertz", "percent", "per", "yen", "yuan", "won", "thousand", "illion")

_SHORT_SCALES = {"k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion"}
# Before these an amount is a noun ("$5 for it"). Before others it may be a modifier ("$5 bill").
_FUNCTION_WORD = re.compile(
    "|an?|the|and|f?or|but|of|to|in|on|at|by|from|with|per|each|is|was|are|were"
)

_CURRENCY_SIGN = escape_words(*(sign for sign in CURRENCIES if not sign[0].isalpha()))
_CURRENCY_CODE = escape_words(*(code for code in CURRENCIES if code[0].isalpha()))
_CURRENCY = rf"(?:{_CURRENCY_SIGN}|{WORD_START}{_CURRENCY_CODE})"
_LONG_SCALE = rf"[ -](?P<scale>(?i:{escape_words(*SCALES)})){WORD_END}"
_SCALE = rf"(?:{_LONG_SCALE}|(?P<scale>(?i:{escape_words(*_SHORT_SCALES)})| bn| m){WORD_END})"
# "5G" and "3M" are names, so most one-letter units are lower-case.
_UNIT = "(?:(?i:{})|° ?[CF]|{})".format(
    escape_words(*(unit for unit in UNITS if len(unit) > 1)),
    escape_words(*(unit for unit in UNITS if len(unit) == 1), "K", "L", "V", "W"),
)

_SYMBOLS = {
    "&": ["and"],
    "@": ["at"],
    "+": ["plus"],
    "=": ["equals", "equal", "is equal to", "equal to"],
    "\N{MINUS SIGN}": ["minus", "negative"],
    "±": ["plus or minus", "plus minus"],
    "\N{MULTIPLICATION SIGN}": ["times", "by"],
    "÷": ["divided by"],
    "≤": ["less than or equal to"],
    "≥": ["greater than or equal to"],
    "%": ["percent", "per cent"],
    "°": ["degrees", "degree"],
    "§": ["section"],
    "²": ["squared"],
    "³": ["cubed"],
    "₂": ["two"],
    "#": ["hash", "hashtag", "pound", "number"],
}
_NUMERIC_SYMBOLS = {
    "x": ["by", "times", "x"],
    "*": ["times"],
    "<": ["less than", "is less than"],
    ">": ["greater than", "is greater than", "more than"],
    "~": ["about", "approximately", "around"],
    ",": ["point", "comma"],
    ":": ["to", ""],
    "/": ["slash", "over", ""],
}
_DASH = r"[-\u2013]"
_RANGE_START = regex.compile(r"(?P<between>(?i:between) )?(?P<low>[0-9][0-9,.:]*+)\D{0,6}\Z")
_IDENTIFIER_START = regex.compile(r"\b\p{L}(-[0-9])+\Z")
_IDENTIFIER_END = regex.compile(r"([0-9]-)+\p{L}\b")
_RANGE_END = regex.compile(r"\D*([0-9]+)")

_TITLES = {
    "mr": ["Mister"],
    "mrs": ["Missus", "Missis"],
    "ms": ["Miz", "Miss"],
    "dr": ["Doctor"],
    "prof": ["Professor"],
    "st": ["Saint"],
    "mt": ["Mount"],
    "capt": ["Captain"],
    "lt": ["Lieutenant"],
    "sgt": ["Sergeant"],
}
# These are titles only if a period and a name follow.
_AMBIGUOUS_TITLES = {
    "gen": ["General"],
    "col": ["Colonel"],
    "maj": ["Major"],
    "rev": ["Reverend"],
    "fr": ["Father"],
    "gov": ["Governor"],
    "sen": ["Senator"],
    "rep": ["Representative"],
    "pres": ["President"],
    "hon": ["Honorable"],
}
_NAME_SUFFIXES = {
    "st": ["Street"],
    "dr": ["Drive"],
    "rd": ["Road"],
    "ave": ["Avenue"],
    "blvd": ["Boulevard"],
    "jr": ["Junior"],
    "sr": ["Senior"],
    "esq": ["Esquire"],
    "ltd": ["Limited"],
    "dept": ["Department"],
}
_GENERAL_ABBREVIATIONS = {
    "vs": ["versus"],
    "etc": ["et cetera", "etcetera"],
    "approx": ["approximately"],
}
_NUMBER_PREFIXES = {"no": ["number"], "vol": ["volume"], "fig": ["figure"], "apt": ["apartment"]}

ABBREVIATIONS = frozenset((*_TITLES, *_AMBIGUOUS_TITLES, *_NAME_SUFFIXES, *_GENERAL_ABBREVIATIONS))

# A period that may end the sentence is not consumed.
_INNER_PERIOD = r"(?:\.(?=,| [\p{Ll}0-9]))?"


def pluralize_unit(name: str) -> str:
    words = name.split()
    head_index = 0 if words[0] == "degree" or "per" in words or len(words) == 3 else -1
    if not words[head_index].endswith(_INVARIANT_SUFFIXES):
        words[head_index] = _IRREGULAR_PLURALS.get(words[head_index], words[head_index] + "s")
    return " ".join(words)


def _read_scaled_amount(amount: str, scale: str | None) -> Readings:
    """Read as in "two point five million" or "two million five hundred thousand"."""
    if not scale:
        return read_decimal(amount)
    scale = scale.strip().lower()
    scale = _SHORT_SCALES.get(scale, scale)
    readings = join_readings(read_decimal(amount) + ["a"] * (amount == "1"), [scale])
    if len(amount) < 12:
        total = Decimal(amount.replace(",", "")) * 10 ** SCALES[scale]
        readings += read_integer(str(int(total))) if total == int(total) else []
    return readings


def _append_unit(amounts: Readings, names: Sequence[str], match: Match | None = None) -> Readings:
    """Append the unit in agreement: "five dollars", but "a five dollar bill"."""
    if amounts == ["one"]:
        article = "an" if names[0].startswith(("hour", "ounce")) else "a"
        return join_readings(["one", article], names)
    plurals = [*map(pluralize_unit, names)]
    next_word = get_next_word(match).lower() if match else ""
    if not match or _FUNCTION_WORD.fullmatch(next_word):
        return join_readings(amounts, plurals)
    is_attributive = get_previous_word(match).lower() in ("a", "an")
    return join_readings(amounts, [*names, *plurals] if is_attributive else [*plurals, *names])


def _read_money(match: Match) -> Readings:
    currency, amount = CURRENCIES[match["currency"]], match["amount"]
    readings = _append_unit(_read_scaled_amount(amount, match["scale"]), currency.names, match)
    integer_part, _, cents = amount.partition(".")
    if len(cents) == 2 and currency.minor_unit and not match["scale"]:
        return _read_with_cents(integer_part or "0", cents, currency, match) + readings
    return readings


def _read_with_cents(integer_part: str, cents: str, currency: Currency, match: Match) -> Readings:
    context = match if cents == "00" else None
    major_units = _append_unit(read_integer(integer_part), currency.names, context)
    if cents == "00":
        return major_units
    minor_units = _append_unit(read_cardinal(int(cents)), [currency.minor_unit], match)
    if currency.minor_unit == "penny":
        minor_units += join_readings(read_cardinal(int(cents)), ["p"])
    bare_cents = read_cardinal(int(cents)) + read_two_digits(cents)
    readings = join_readings(major_units, join_readings(["and", ""], minor_units) + bare_cents)
    return readings if integer_part.strip("0") else minor_units + readings


def _read_money_range(match: Match) -> Readings:
    names = CURRENCIES[match["currency"]].names
    low, high = read_decimal(match["low"]), _read_scaled_amount(match["amount"], match["scale"])
    separators = ["and", "to"] if get_previous_word(match).lower() == "between" else ["to"]
    return join_readings(
        low + _append_unit(low, names), separators, _append_unit(high, names, match)
    )


def _read_measure(match: Match) -> Readings:
    unit = match["unit"].casefold().replace("° ", "°")
    amounts = read_decimal(match["amount"])
    # An abbreviation can be read as a word or letter by letter.
    as_written = [unit, " ".join(unit)] if unit.isalpha() else []
    readings = _append_unit(amounts, UNITS[unit], match) + join_readings(amounts, as_written)
    if match["repeated"]:
        readings += amounts  # In 50%-60%, the unit may be spoken only once.
    if unit in ("k", "bn") or match[0] == match["amount"] + "m":
        readings += _read_scaled_amount(match["amount"], unit)
    if unit == "p" and len(match["amount"]) > 2:
        return join_readings(read_digit_pairs(match["amount"]) + amounts, ["p"])  # 1080p
    return readings


def _read_unit(match: Match) -> Readings:
    """Read a unit whose amount another rule matched: "1/2 tsp", "2 million km"."""
    names = UNITS[match["unit"]]
    plurals = [*map(pluralize_unit, names)]
    return [*plurals, *names, match[0]] if match["plural"] else [*names, *plurals, match[0]]


def _read_inches(match: Match) -> Readings:
    amounts = read_decimal(match["amount"])
    as_inches = _append_unit(amounts, ["inch"], match)
    as_written = join_readings(amounts, ["in"])
    # "Let the 3 in." ends in a preposition.
    return as_written + as_inches if " " in match[0] else as_inches + as_written


def _read_height(match: Match) -> Readings:
    feet, inches = read_cardinal(int(match["feet"])), read_cardinal(int(match["inches"]))
    return join_readings(feet, ["foot", "feet"], inches, ["", "inches"])


def _read_currency_sign(match: Match) -> Readings:
    name = CURRENCIES[match[0]].names[0]
    return [pluralize_unit(name), name]


def _read_dash(match: Match) -> Readings:
    """A dash is spoken in a range. In a score, such as 3-2, it may be silent."""
    prefix = match.string[max(0, match.start() - 40) : match.start()]
    start, end = _RANGE_START.search(prefix), _RANGE_END.match(match.string, match.end())
    if not start or not end:
        return ["to"]
    if start["between"]:
        return ["and", "to"]
    if match[0] != match[0].strip():
        return [" to ", "minus", ""]
    low, high = start["low"], end[1]
    is_identifier = _IDENTIFIER_END.match(match.string, match.end())
    if low == high or is_identifier or _IDENTIFIER_START.search(prefix):
        return [" ", "to"]
    is_ascending = (len(low), low) < (len(high), high)
    return ["to", "through"] if is_ascending else ["to", "through", ""]


def get_expansions(word: str) -> Readings:
    """Return the context-independent expansions of a lower-case `word`."""
    tables = _TITLES, _NAME_SUFFIXES, _GENERAL_ABBREVIATIONS
    return [name for table in tables for name in table.get(word, ())]


def _read_title(match: Match) -> Readings:
    abbreviation = match["word"].lower()
    titles = (_TITLES | _AMBIGUOUS_TITLES)[abbreviation]
    previous_word = get_previous_word(match)
    if abbreviation not in _NAME_SUFFIXES or not previous_word or previous_word.islower():
        return [*titles, abbreviation]
    # "Elm St. Then we left", but "Visit St. Paul": the first word is capitalized anyway.
    prefix = match.string[: match.start()].rstrip().removesuffix(previous_word)
    if not prefix.strip() or abbreviation == "dr":
        return [*titles, *_NAME_SUFFIXES[abbreviation], abbreviation]
    return [*_NAME_SUFFIXES[abbreviation], *titles, abbreviation]


def _read_abbreviation(match: Match) -> Readings:
    abbreviation = match["word"].lower()
    return [*_NAME_SUFFIXES.get(abbreviation, ()), *get_expansions(abbreviation), abbreviation]


def _build_word_pattern(*words: str) -> str:
    return rf"{WORD_START}(?P<word>{escape_words(*words)}){WORD_END}"


def _build_capitalized_pattern(*words: str) -> str:
    return _build_word_pattern(*map(str.capitalize, words))


QUANTITY_RULES = (
    Rule(
        rf"(?P<currency>{_CURRENCY_SIGN})(?P<low>{NUMBER})[-\u2013](?P=currency)?"
        rf"(?P<amount>{NUMBER}){_SCALE}?",
        _read_money_range,
    ),
    Rule(rf"(?P<currency>{_CURRENCY})\s?(?P<amount>{NUMBER}){_SCALE}?", _read_money),
    Rule(
        rf"(?P<amount>{NUMBER}){_SCALE}?\s?"
        rf"(?P<currency>{_CURRENCY_SIGN}|{_CURRENCY_CODE}{WORD_END})(?!\s?[0-9])",
        _read_money,
    ),
    Rule(
        rf"(?P<amount>{NUMBER}){_LONG_SCALE}",
        lambda match: _read_scaled_amount(match["amount"], match["scale"]),
    ),
    Rule(
        rf"(?P<amount>{NUMBER})(?:in{WORD_END}| in(?=\.|$| (?:long|wide|tall|high|deep|thick)\b))",
        _read_inches,
    ),
    Rule(
        rf"(?<=(?:(?P<plural>[0-9] [bm]illion|[0-9] ?[¼-¾]|[0-9] [0-9]/[0-9])|[¼-¾]|[0-9]/[0-9]) )"
        rf"(?P<unit>{escape_words(*filter(str.isalpha, UNITS))}){WORD_END}",
        _read_unit,
    ),
    Rule(r"(?P<feet>[1-9])' ?(?P<inches>1[01]|[0-9])(?:\"|''|(?![0-9]))", _read_height),
    Rule(
        rf"(?P<amount>{NUMBER})[\s-]?(?P<unit>{_UNIT})(?:(?<=[%‰¢])|{WORD_END}(?!\.\p{{L}}\b))"
        r"(?=(?P<repeated>[-\u2013][0-9.,]+ ?(?P=unit))?)",
        _read_measure,
    ),
)
SYMBOL_RULES = (
    Rule(
        rf"(?<=[0-9](?:[%°]|st|nd|rd|th|s| ?[ap]\.?m\.?|[kcm][gm])?)(?:{_DASH}| {_DASH} )(?=[0-9])",
        _read_dash,
    ),
    Rule(rf"{SIGN_CONTEXT}{_DASH}(?=\p{{Sc}}?\.?[0-9])", lambda _: ["minus", "negative"]),
    Rule(
        r"(?<=[0-9])(?P<symbol>[:/])(?=[0-9])|(?<=[0-9] ?)(?P<symbol>[x*])(?= ?[0-9])"
        rf"|(?P<symbol>{COMPARISON})|(?P<symbol>~)(?=[0-9])"
        r"|(?<=(?<![0-9,])[0-9]+)(?P<symbol>,)(?=[0-9]{1,2}(?![0-9]|,[0-9]))",
        lambda match: _NUMERIC_SYMBOLS[match["symbol"]],
    ),
    Rule(rf"(?<=[0-9])x{WORD_END}", lambda _: ["times", "x"]),
    Rule(r"#(?=[0-9])", lambda _: ["number", "hash", "pound"]),
    Rule(r"(?<=\b[A-Ga-g])#", lambda _: ["sharp"]),
    Rule(rf"(?<=\w)\.(?=(?:com|org|net|edu|gov|io|co|uk){WORD_END})|(?<=www)\.", lambda _: ["dot"]),
    Rule(escape_words(*_SYMBOLS), lambda match: _SYMBOLS[match[0]]),
    Rule(_CURRENCY_SIGN, _read_currency_sign),
)
ABBREVIATION_RULES = (
    Rule(
        rf"(?:{_build_capitalized_pattern(*_TITLES)}\.?"
        rf"|{_build_capitalized_pattern(*_AMBIGUOUS_TITLES)}\.)"
        r"(?= ?\p{Lu})",
        _read_title,
    ),
    Rule(
        rf"(?<![\p{{Lu}}0-9]\w* ){_build_capitalized_pattern('dr')}{_INNER_PERIOD}",
        lambda _: ["Doctor", "dr"],
    ),
    Rule(_build_capitalized_pattern(*_TITLES, *_NAME_SUFFIXES) + _INNER_PERIOD, _read_abbreviation),
    Rule(_build_word_pattern("vs") + r"\.?", _read_abbreviation),
    Rule(_build_word_pattern(*_GENERAL_ABBREVIATIONS) + _INNER_PERIOD, _read_abbreviation),
    Rule(
        rf"(?i:{_build_word_pattern(*_NUMBER_PREFIXES)})\.(?= ?[0-9])",
        lambda match: [*_NUMBER_PREFIXES[match["word"].lower()], match["word"]],
    ),
)
