"""Strategies for text to synthesize: sentences, their transformations, numbers and templates."""

import calendar
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from random import Random
from string import Formatter
from typing import Any

import regex
from hypothesis import Phase, assume, currently_in_test_context, find, reject, settings
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import DrawFn, SearchStrategy, composite, deferred
from num2words import num2words  # type: ignore[import-untyped]

from pytest_asrdiff.datasets.corpus import (
    MAX_SENTENCE_LENGTH,
    check_synthesizable,
    clean_text,
    load_all_sentences,
)
from pytest_asrdiff.errors import DataError, SettingError, suggest_name
from pytest_asrdiff.metrics.phonemes import are_homophones, get_phonemes
from pytest_asrdiff.metrics.scoring import require_text, score, spell_out
from pytest_asrdiff.property_testing import hypothesis_internals as internals
from pytest_asrdiff.property_testing.runner import ActiveStage
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.runtime.rewriting import apply_transformation, preload_transformation
from pytest_asrdiff.text_transforms.base import Case

type Texts = SearchStrategy[str] | Iterable[str] | None
type Sampler[T] = Callable[[DrawFn], T]

# An isolated synthesized word is often misrecognized, which would mimic the failure being shrunk.
_MIN_EXCERPT_WORDS = 3
_COMPLETE_SENTENCE_PROBABILITY = 1 - 1e-9
_PADDING_CHOICE_COUNT = 24
_WORD_CHARACTER = r"[[\w'’]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"

_MAX_TEXTS_PER_DRAW = 50
_MAX_TEXTS_TO_SEARCH = 2_000

# Common words with no common homophone, so that an ASR has one way to write each.
_PAIR_WORDS_PATH = Path(__file__).with_name("pair_words.txt")

_VALUE_RANGE = range(10**12)
# The calendar module's names follow the locale.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August", "September"),
    *("October", "November", "December"),
)
_CURRENCIES = ("$", "£", "€")
# Beside a digit, the other letters are read as units ("7 K", "4 V") or as digits ("O", "I").
_CODE_LETTERS = "ABCDEFGHJMNPQRTUXYZ"
# First names with one usual spelling.
_FIRST_NAMES = (
    *("Adam", "Alice", "Amanda", "Andrew", "Angela", "Benjamin", "Daniel", "David", "Edward"),
    *("Emma", "George", "Grace", "Henry", "James", "Jennifer", "Jessica", "Kevin", "Linda"),
    *("Margaret", "Maria", "Michael", "Nancy", "Olivia", "Patrick", "Richard", "Robert", "Susan"),
)


def sentences(
    texts: Iterable[str] | None = None,
    *,
    min_words: int = 1,
    max_words: int = MAX_SENTENCE_LENGTH,
    containing: str | None = None,
) -> SearchStrategy[str]:
    """Complete sentences. A failing one shrinks to consecutive words that still meet the options.

    Args:
        texts: The sentences to draw from. The default is all of --asr-corpus, or else the
            built-in corpus.
        min_words: The minimum word count.
        max_words: The maximum word count.
        containing: A word or phrase that each sentence must contain, in any case.
    """
    word_counts = _parse_range("words", min_words, max_words, range(1, MAX_SENTENCE_LENGTH + 1))
    user_texts = None if texts is None else _parse_texts(texts)
    pattern = None
    if containing is not None:
        if not isinstance(containing, str) or not clean_text(containing):
            raise SettingError(f"containing={containing!r:.80}: expected a word or a phrase.")
        phrase = regex.escape(clean_text(containing))
        pattern = regex.compile(rf"(?iV1)(?<!{_WORD_CHARACTER}){phrase}(?!{_WORD_CHARACTER})")

    def is_allowed(text: str) -> bool:
        return (
            any(map(str.isalnum, text))
            and len(text.split()) in word_counts
            and (pattern is None or bool(pattern.search(text)))
        )

    def make_sampler() -> Sampler[str]:
        corpus = user_texts or load_all_sentences(get_session().settings)
        if not (allowed := [text for text in corpus if is_allowed(text)]):
            raise DataError(
                f"sentences(min_words={min_words}, max_words={max_words}, "
                f"containing={containing!r}): none of the {len(corpus):,} sentences matches. "
                "Loosen the options, or give other texts."
            )
        return lambda _: _draw_sentence(allowed, is_allowed)

    return _defer_strategy("sentences", make_sampler)


def _draw_sentence(texts: list[str], is_allowed: Callable[[str], bool]) -> str:
    sentence = _draw_element(texts)
    stage = get_session().get_component(ActiveStage).stage
    if stage:
        assume(stage.allowed_sentences is None or sentence in stage.allowed_sentences)
        stage.drawn_sentences.add(sentence)
        internals.call_after_example(stage.drawn_sentences.clear)
    # Without these unused choices, Hypothesis would cut a sentence rather than repeat it.
    for _ in range(_PADDING_CHOICE_COUNT):
        internals.draw_boolean(forced=False if stage else None)
    is_complete = internals.draw_boolean(
        _COMPLETE_SENTENCE_PROBABILITY, forced=True if stage and stage.is_sampling else None
    )
    # The excerpt is the overlap of a suffix and a prefix, whose lengths shrink towards 0.
    words = sentence.split()
    forced_length = len(words) if is_complete else None
    suffix_length = internals.draw_integer(len(words), forced=forced_length)
    prefix_length = internals.draw_integer(len(words), forced=forced_length)
    excerpt_words = words[len(words) - suffix_length : prefix_length]
    if len(excerpt_words) == len(words):
        return sentence
    excerpt = " ".join(excerpt_words).rstrip(",;:")
    assume(len(excerpt_words) >= _MIN_EXCERPT_WORDS and is_allowed(excerpt))
    return excerpt


def transformed(
    texts: Texts, name: str, *, words: Iterable[str] | None = None, seed: int = 0
) -> SearchStrategy[Case]:
    """Cases with a `source` text and the `follow_up` that a transformation makes of it.

    Args:
        texts: A strategy or a list of source texts, or None for `sentences()`. Those that the
            transformation doesn't apply to are skipped. If it applies to none, that is an error.
        name: A built-in or registered transformation.
        words: The words to target. The default is any word.
        seed: The seed of the transformation's random choices.
    """
    sources = texts if isinstance(texts, SearchStrategy) else sentences(texts)
    target_words = [] if words is None else _parse_list("words", words)

    def make_sampler() -> Sampler[Case]:
        session = get_session()

        @cache
        def get_cases(text: str) -> list[Case]:
            return apply_transformation(session, name, text, words=target_words, seed=seed)

        def draw_case(draw: DrawFn) -> Case:
            # Retrying avoids the `filter_too_much` health check, which a stage suppresses.
            for _ in range(1 if session.get_component(ActiveStage).stage else _MAX_TEXTS_PER_DRAW):
                text = draw(sources)
                with internals.exclude_from_draw_time():
                    cases = get_cases(text)
                if cases:
                    return _draw_element(cases)
            return reject()

        preload_transformation(session, name)
        if not currently_in_test_context():
            _require_applicable(name, sources, lambda text: bool(get_cases(text)))
        return draw_case

    return _defer_strategy("transformed", make_sampler)


def _require_applicable(
    name: str, sources: SearchStrategy[str], is_applicable: Callable[[str], bool]
) -> None:
    search = settings(max_examples=_MAX_TEXTS_TO_SEARCH, phases=[Phase.generate], database=None)
    try:
        find(sources, is_applicable, settings=search, random=Random(0))
    except NoSuchExample:
        raise DataError(
            f"{name} applies to none of the texts drawn from {sources!r:.80}, so nothing would be "
            "tested. Give texts that it can change, or target other words."
        ) from None


def homophones(
    texts: Texts = None, *, words: Iterable[str] | None = None, seed: int = 0
) -> SearchStrategy[Case]:
    """Cases whose follow-up is another sentence, with a homophone of a word of the source.

    Args:
        texts: A strategy or a list of source texts. The default is `sentences()`.
        words: The words to target. The default is any word.
        seed: The seed of the transformation's random choices.
    """
    return transformed(texts, "homophone", words=words, seed=seed)


def augmentations(
    texts: Texts = None, *, words: Iterable[str] | None = None, seed: int = 0
) -> SearchStrategy[Case]:
    """Cases whose follow-up has an inserted word that suits its context.

    Args:
        texts: A strategy or a list of source texts. The default is `sentences()`.
        words: The words to target. The default is any word.
        seed: The seed of the transformation's random choices.
    """
    return transformed(texts, "augmentation", words=words, seed=seed)


def adjacent_deletions(
    texts: Texts = None, *, words: Iterable[str] | None = None, seed: int = 0
) -> SearchStrategy[Case]:
    """Cases whose follow-up lacks the neighbours of one word.

    Args:
        texts: A strategy or a list of source texts. The default is `sentences()`.
        words: The words to target. The default is any word.
        seed: The seed of the transformation's random choices.
    """
    return transformed(texts, "adjacent_deletion", words=words, seed=seed)


def pluralities(
    texts: Texts = None, *, words: Iterable[str] | None = None, seed: int = 0
) -> SearchStrategy[Case]:
    """Cases whose follow-up changes a noun's number, and the words that agree with it.

    Args:
        texts: A strategy or a list of source texts. The default is `sentences()`.
        words: The words to target. The default is any word.
        seed: The seed of the transformation's random choices.
    """
    return transformed(texts, "plurality", words=words, seed=seed)


def tenses(
    texts: Texts = None, *, words: Iterable[str] | None = None, seed: int = 0
) -> SearchStrategy[Case]:
    """Cases whose follow-up is in the past tense.

    Args:
        texts: A strategy or a list of source texts. The default is `sentences()`.
        words: The words to target. The default is any word.
        seed: The seed of the transformation's random choices.
    """
    return transformed(texts, "tense", words=words, seed=seed)


def minimal_pairs(
    *, words: Iterable[str] | None = None, contrast: Iterable[str] | None = None
) -> SearchStrategy[tuple[str, str]]:
    """Pairs of words that differ in one phoneme, such as ("bat", "pat").

    Args:
        words: The words to pair. The default is a list of common ones.
        contrast: The two phonemes in ARPAbet, such as `("B", "P")`. The default is any two.
    """
    user_words = None if words is None else _parse_texts(words)
    symbols = None
    if contrast is not None:
        symbols = {str(symbol).upper() for symbol in _parse_list("contrast", contrast)}

    def make_sampler() -> Sampler[tuple[str, str]]:
        _require_english("minimal_pairs")
        if not (pairs := _find_pairs(user_words or _PAIR_WORDS_PATH.read_text().split(), symbols)):
            difference = " and ".join(sorted(symbols)) if symbols else "one phoneme"
            raise DataError(
                f"minimal_pairs: no two of the words differ only by {difference}. Give other "
                'words, or a contrast of two ARPAbet phonemes such as ("B", "P").'
            )
        return lambda _: _draw_element(pairs)

    return _defer_strategy("minimal_pairs", make_sampler)


def _find_pairs(words: list[str], contrast: set[str] | None) -> list[tuple[str, str]]:
    by_context: defaultdict[object, list[tuple[str, str]]] = defaultdict(list)
    for word in words:
        pronunciation = get_phonemes(word) or ()
        for index, phoneme in enumerate(pronunciation):
            by_context[pronunciation[:index], pronunciation[index + 1 :]].append((word, phoneme))
    return sorted(
        (first, second)
        for entries in by_context.values()
        for (first, first_phoneme), (second, second_phoneme) in combinations(sorted(entries), 2)
        if contrast in (None, {first_phoneme, second_phoneme})
        and not are_homophones([first], [second])
    )


def numbers(*, min_value: int = 0, max_value: int = 9_999) -> SearchStrategy[str]:
    """Integers such as "1,204", with each digit count equally likely.

    Args:
        min_value: The smallest value, 0 or more.
        max_value: The largest value, under 10**12.
    """
    values = _parse_range("value", min_value, max_value, _VALUE_RANGE)
    return _make_english_strategy("numbers", lambda: f"{_draw_by_digit_count(values):,}")


def dates(*, min_year: int = 1950, max_year: int = 2050, years: bool = True) -> SearchStrategy[str]:
    """Valid dates such as "March 3rd, 2021".

    Args:
        min_year: The earliest year, from 1100.
        max_year: The latest year, up to 2099.
        years: Whether to write the year. If False, a date is like "March 3rd".
    """
    year_range = _parse_range("year", min_year, max_year, range(1100, 2100))

    def draw_date() -> str:
        year = _draw_element(year_range) if years else 2000  # A leap year.
        month = _draw_element(range(1, 13))
        day = _draw_element(range(1, calendar.monthrange(year, month)[1] + 1))
        date = f"{_MONTHS[month - 1]} {num2words(day, to='ordinal_num')}"
        return f"{date}, {year}" if years else date

    return _make_english_strategy("dates", draw_date)


def times(*, step_minutes: int = 5) -> SearchStrategy[str]:
    """Times of day such as "10:05 a.m." and "7 p.m.".

    Args:
        step_minutes: The minutes are a multiple of this, which is from 1 to 60.
    """
    if type(step_minutes) is not int or not 1 <= step_minutes <= 60:
        raise SettingError(f"step_minutes={step_minutes!r}: expected an integer from 1 to 60.")

    def draw_time() -> str:
        hour, minute = _draw_element(range(1, 13)), _draw_element(range(0, 60, step_minutes))
        time = f"{hour}:{minute:02}" if minute else str(hour)
        return f"{time} {_draw_element(('a.m.', 'p.m.'))}"

    return _make_english_strategy("times", draw_time)


def money(
    *,
    min_value: int = 1,
    max_value: int = 999,
    currencies: Iterable[str] = ("$",),
    cents: bool = True,
) -> SearchStrategy[str]:
    """Amounts such as "$12" and "$12.50".

    Args:
        min_value: The smallest amount, an integer.
        max_value: The largest amount, an integer.
        currencies: Any of "$", "£" and "€".
        cents: Whether an amount may have a fractional part.
    """
    values = _parse_range("value", min_value, max_value, _VALUE_RANGE)
    symbols = _parse_list("currencies", currencies)
    if not all(symbol in _CURRENCIES for symbol in symbols):
        raise SettingError(f"currencies={symbols!r:.80}: choose from {', '.join(_CURRENCIES)}.")

    def draw_amount() -> str:
        symbol, amount = _draw_element(symbols), _draw_by_digit_count(values)
        if cents and amount < max_value and _draw_element((False, True)):
            return f"{symbol}{amount:,}.{_draw_element(range(1, 100)):02}"
        return f"{symbol}{amount:,}"

    return _make_english_strategy("money", draw_amount)


def codes(*, min_size: int = 4, max_size: int = 6, letters: bool = True) -> SearchStrategy[str]:
    """Codes that are spelled one character at a time, such as "B 4 7 Q".

    Args:
        min_size: The minimum character count, from 1.
        max_size: The maximum character count, up to 12.
        letters: Whether to draw letters as well as digits.
    """
    sizes = _parse_range("size", min_size, max_size, range(1, 13))
    alphabets = ("0123456789", _CODE_LETTERS) if letters else ("0123456789",)

    def draw_code() -> str:
        characters = [_draw_element(_draw_element(alphabets)) for _ in range(_draw_element(sizes))]
        code = " ".join(characters)
        # A few runs of letters mean something else once joined, such as the hesitation "HM".
        with internals.exclude_from_draw_time():
            is_spelled = spell_out(code) == " ".join(map(spell_out, characters))
            matches_joined = not score(code, "".join(characters)).errors
        assume(is_spelled and matches_joined)
        return code

    return _make_english_strategy("codes", draw_code)


_BUILT_IN_SLOTS: dict[str, Callable[[], SearchStrategy[str]]] = {
    "name": lambda: _make_english_strategy(
        "first_names", lambda: _draw_element(_FIRST_NAMES), "the built-in {name} slot of templates"
    ),
    "time": times,
    "date": dates,
    "number": numbers,
    "money": money,
    "code": codes,
}


def templates(
    template: str, /, **slots: SearchStrategy[object] | Iterable[object]
) -> SearchStrategy[str]:
    """Texts made by filling the slots of a template.

    Args:
        template: A format string with named slots, such as "call {name} at {time}".
        **slots: A list or a strategy for each slot. `name`, `time`, `date`, `number`, `money`
            and `code` are built in.
    """
    slot_names = _parse_slot_names(template)
    for name in sorted(slots.keys() - slot_names):
        raise SettingError(f"{template!r} has no slot {{{name}}}.{suggest_name(name, slot_names)}")
    for name in sorted(set(slot_names) - slots.keys() - _BUILT_IN_SLOTS.keys()):
        raise SettingError(
            f"{template!r}: nothing fills {{{name}}}.{suggest_name(name, _BUILT_IN_SLOTS)} "
            f"Pass {name}=[...], or use a built-in slot: {', '.join(_BUILT_IN_SLOTS)}."
        )
    strategies = {
        name: _parse_slot(name, slots[name]) if name in slots else _BUILT_IN_SLOTS[name]()
        for name in slot_names
    }

    def draw_text(draw: DrawFn) -> str:
        text = clean_text(
            template.format_map({name: draw(strategies[name]) for name in slot_names})
        )
        check_synthesizable(text, f"templates({template!r})")
        return text

    def make_sampler() -> Sampler[str]:
        for strategy in strategies.values():
            internals.validate_strategy(strategy)
        return draw_text

    return _defer_strategy("templates", make_sampler)


def _parse_slot_names(template: str) -> list[str]:
    require_text("template", template)
    try:
        names = [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError as error:
        raise SettingError(f"{template!r}: {error}. Write each slot as {{name}}.") from None
    if not all(name.isidentifier() for name in names):
        raise SettingError(f"{template!r}: each slot needs an identifier, as in {{name}}.")
    return list(dict.fromkeys(names))


def _parse_slot(name: str, values: Any) -> SearchStrategy[Any]:
    if isinstance(values, SearchStrategy):
        return values
    elements = _parse_list(name, values)
    return _defer_strategy("slot_values", lambda: lambda _: _draw_element(elements))


def _defer_strategy[T](name: str, make_sampler: Callable[[], Sampler[T]]) -> SearchStrategy[T]:
    """Call `make_sampler` when a test starts: after flags are parsed, before draws are timed."""

    def make_strategy() -> SearchStrategy[T]:
        sampler = make_sampler()

        def draw_value(draw: DrawFn) -> T:
            return sampler(draw)

        draw_value.__name__ = name
        return composite(draw_value)()

    make_strategy.__name__ = name
    return deferred(make_strategy)


def _make_english_strategy(
    name: str, draw_text: Callable[[], str], description: str | None = None
) -> SearchStrategy[str]:
    def make_sampler() -> Sampler[str]:
        _require_english(description or name)
        return lambda _: draw_text()

    return _defer_strategy(name, make_sampler)


def _require_english(strategy_name: str) -> None:
    run_settings = get_session().settings
    if not run_settings.is_english:
        raise SettingError(
            f"--asr-language={run_settings.language}: {strategy_name}() generates only English. "
            "Give texts in that language to sentences() or templates()."
        )


def _draw_element[T](values: Sequence[T]) -> T:
    """Draw uniformly, and shrink towards the first element.

    It bisects with booleans because Hypothesis mixes constants from the imported modules into its
    integers, so that one seed would give different draws in different runs.
    """
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        if internals.draw_boolean((high - middle) / (high - low)):
            low = middle
        else:
            high = middle
    return values[low]


def _draw_by_digit_count(values: range) -> int:
    digit_count = _draw_element(range(len(str(values[0])), len(str(values[-1])) + 1))
    smallest = 10 ** (digit_count - 1) if digit_count > 1 else 0
    return _draw_element(range(max(smallest, values.start), min(10**digit_count, values.stop)))


def _parse_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise SettingError(f"{name}={values!r:.80}: expected a list. Put a single value in [...].")
    # A set's order changes from run to run.
    elements = sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)
    if not elements:
        raise SettingError(f"{name} is empty, so there is nothing to draw. Give at least one.")
    return elements


def _parse_texts(texts: Iterable[str]) -> list[str]:
    text_list = _parse_list("texts", texts)
    for text in text_list:
        require_text("texts", text)
        check_synthesizable(text, "texts")
    return list(dict.fromkeys(map(clean_text, text_list)))


def _parse_range(suffix: str, minimum: int, maximum: int, valid: range) -> range:
    """Validate the parameters `min_SUFFIX` and `max_SUFFIX`."""
    for name, value in ((f"min_{suffix}", minimum), (f"max_{suffix}", maximum)):
        if type(value) is not int or value not in valid:
            raise SettingError(
                f"{name}={value!r}: expected an integer from {valid[0]:,} to {valid[-1]:,}."
            )
    if minimum > maximum:
        raise SettingError(f"min_{suffix}={minimum} exceeds max_{suffix}={maximum}. Swap them.")
    return range(minimum, maximum + 1)
