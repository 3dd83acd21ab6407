"""Reading pinned phrases from a text file with one per line, or from a table."""

from pathlib import Path
from typing import NamedTuple

from pytest_asrdiff.datasets.corpus import check_synthesizable, clean_text, read_unique_lines
from pytest_asrdiff.datasets.manifest import AudioResolver, DataOptions
from pytest_asrdiff.datasets.tables import TABLE_SUFFIXES, Row, Table, read_table
from pytest_asrdiff.errors import DataError, suggest_name
from pytest_asrdiff.formatting import escape_controls, quote_text
from pytest_asrdiff.types import Utterance

_COLUMNS = ("text", "accept", "say", "audio", "note")


class Phrase(NamedTuple):
    spellings: tuple[str, ...]
    """The reference, followed by the other accepted hypotheses."""
    say: str = ""
    """The input to the TTS, if it is not the reference."""
    recording: Utterance | None = None

    @property
    def text(self) -> str:
        return self.spellings[0]

    @property
    def tts_text(self) -> str:
        return self.say or self.text


def read_phrases(path: Path) -> list[Phrase]:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return [Phrase((text,)) for text in read_unique_lines(path, "--asr-phrases", "phrase")]
    table, option = read_table(path, _COLUMNS), f"--asr-phrases={path}"
    for column in table.columns:
        if column not in _COLUMNS:
            raise DataError(
                f"{option}: no such column: {quote_text(column)}.{suggest_name(column, _COLUMNS)} "
                f"The header must name some of: {', '.join(_COLUMNS)}."
            )
    resolver = AudioResolver(table, {"audio": "audio"}, DataOptions())
    phrases = []
    for row in table.rows:
        try:
            phrases.append(_parse_phrase(table, row, resolver))
        except DataError as error:
            table.add_error(row, str(error))
    table.errors.raise_if_any(option)
    if not phrases:
        raise DataError(f"{option}: the file has no phrases. Write one per row.")
    return list(dict.fromkeys(phrases))


def _parse_phrase(table: Table, row: Row, resolver: AudioResolver) -> Phrase:
    nested = row.nested or {}
    for column in ("text", "say", "audio"):
        if column in nested:
            raise DataError(f"its `{column}` is a list or an object. Write one string.")
    text, say = (clean_text(row.cells.get(column, "")) for column in ("text", "say"))
    check_synthesizable(text, "its text")
    accepted = nested.get("accept", row.cells.get("accept", "").split("|"))
    if not (isinstance(accepted, list) and all(isinstance(item, str) for item in accepted)):
        raise DataError("its `accept` is not text. Write a string, or a list of strings.")
    spellings = (text, *filter(None, map(clean_text, accepted)))
    if not row.cells.get("audio"):
        return Phrase(spellings, say)
    if say:
        raise DataError("has both `say` and `audio`, which are mutually exclusive. Remove one.")
    audio = resolver.get_segment(row)
    assert audio is not None
    audio.check_decodable()
    location = escape_controls(table.format_location(row))
    utterance = Utterance(
        id=text, text=text, audio=audio, dataset="phrases", source_location=location
    )
    return Phrase(spellings, recording=utterance)
