"""Text inputs with one item per line: the corpus of sentences to synthesize, and keywords."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import overload

from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.filesystem import read_text
from pytest_asrdiff.formatting import quote_text
from pytest_asrdiff.stats.sampling import sample_indices

BUILT_IN_CORPUS_PATH = Path(__file__).with_name("corpus.txt")
DEFAULT_SAMPLE_SIZE = 60
MAX_SENTENCE_LENGTH = 2_000
_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl"}


class Corpus(Sequence[str]):
    """Distinct sentences. The report lists speech synthesized from them as the `corpus` set."""

    def __init__(self, sentences: Sequence[str], *, is_built_in: bool) -> None:
        self._sentences = tuple(sentences)
        self.is_built_in = is_built_in

    def __len__(self) -> int:
        return len(self._sentences)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Corpus: ...
    def __getitem__(self, index: int | slice) -> str | Corpus:
        if isinstance(index, slice):
            return Corpus(self._sentences[index], is_built_in=self.is_built_in)
        return self._sentences[index]

    def __repr__(self) -> str:
        return f"<Corpus of {len(self)} sentences>"


def load_corpus(settings: Settings) -> Corpus:
    is_built_in, sentences = settings.corpus is None, load_all_sentences(settings)
    sample_size = settings.limit or (DEFAULT_SAMPLE_SIZE if is_built_in else None)
    indexes = sample_indices(sentences, sample_size, settings.seed)
    return Corpus([sentences[index] for index in indexes], is_built_in=is_built_in)


def load_full_corpus(settings: Settings) -> list[str]:
    """Like `load_corpus`, but without the default sample size of the built-in corpus."""
    return list(load_corpus(settings)) if settings.limit else load_all_sentences(settings)


def load_all_sentences(settings: Settings) -> list[str]:
    """Return the sentences of `settings.corpus` or the built-in ones, ignoring the limit."""
    if settings.corpus is None and not settings.is_english:
        raise SettingError(
            f"--asr-language={settings.language}: the built-in corpus is English. "
            "Pass sentences in that language with --asr-corpus=FILE."
        )
    return read_sentences(settings.corpus or BUILT_IN_CORPUS_PATH)


def read_sentences(path: Path) -> list[str]:
    return read_unique_lines(path, "--asr-corpus", "sentence")


def read_unique_lines(path: Path, flag: str, noun: str) -> list[str]:
    """Return the distinct lines of a file that has one `noun` per line."""
    name = f"{flag}={path}"
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise DataError(
            f"{name}: a table's header and other columns would be read as {noun}s too. "
            f"Use a .txt file with one {noun} per line."
        )
    lines: dict[str, None] = {}
    for line_number, line in enumerate(read_text(path, name).split("\n"), start=1):
        if text := clean_text(line):
            check_synthesizable(text, f"{name}, line {line_number}")
            lines[text] = None
    if not lines:
        raise DataError(f"{name}: the file has no {noun}s. Write one per line.")
    return list(lines)


def clean_text(text: str) -> str:
    """Remove invisible characters, collapse white space, and normalize to NFC."""
    visible = text.replace("\ufeff", "").replace("\u200b", "").replace("\x1a", "")
    return unicodedata.normalize("NFC", " ".join(visible.split()))


def check_synthesizable(text: str, name: str) -> None:
    if not any(character.isalnum() for character in text):
        raise DataError(f"{name}: {quote_text(text)} has no words to synthesize. Remove it.")
    if "\x1b" in text:
        raise DataError(f"{name}: {quote_text(text)} contains ANSI escape codes. Remove them.")
    if len(text) > MAX_SENTENCE_LENGTH:
        raise DataError(
            f"{name}: {len(text):,} characters exceeds the limit of {MAX_SENTENCE_LENGTH:,} "
            "per utterance. Split it into sentences."
        )


def load_keywords(settings: Settings) -> list[str]:
    if isinstance(settings.keywords, Path):
        return read_unique_lines(settings.keywords, "--asr-keywords", "term")
    return list(settings.keywords)
