"""`recorded:FILE` and `column:NAME`: backends that return existing transcripts."""

from abc import abstractmethod
from collections.abc import Sequence

from pytest_asrdiff.backends.base import Backend, Description, Options, read_options
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.datasets.columns import format_column_option
from pytest_asrdiff.datasets.transcripts import is_reference_copy, normalize_id, read_transcripts
from pytest_asrdiff.errors import DataError, suggest_name
from pytest_asrdiff.formatting import format_count, format_list, quote_text
from pytest_asrdiff.types import ReferenceSource, Utterance, normalize_column_name


class RecordedBackend(Backend):
    def __init__(self, spec: Spec, settings: Settings) -> None:
        read_options(spec, Options)
        self._spec = spec

    def load(self) -> None:
        """There is no model."""

    @abstractmethod
    def get_hypotheses(self, utterances: Sequence[Utterance]) -> list[str]: ...


class RecordedColumn(RecordedBackend):
    def describe(self) -> Description:
        return Description(f"the data's column {self._spec.target}", None)

    def get_hypotheses(self, utterances: Sequence[Utterance]) -> list[str]:
        column = normalize_column_name(self._spec.target)
        if missing := [utterance for utterance in utterances if column not in utterance.metadata]:
            columns = list(missing[0].metadata)
            raise DataError(
                f"no {quote_text(self._spec.target)} in "
                f"{format_list([u.source_location for u in missing])}."
                f"{suggest_name(column, columns)} Columns: "
                f"{', '.join(columns) or 'none; see --asr-data'}."
            )
        if any(source.column == column for source in _get_reference_sources(utterances)):
            raise DataError(
                f"the column {quote_text(column)} contains the references, which would be scored "
                "against themselves. Select the hypothesis column."
            )
        return [utterance.metadata[column] for utterance in utterances]


class RecordedFile(RecordedBackend):
    def describe(self) -> Description:
        self._file = read_transcripts(self._spec.path)
        self._checked_sources: set[ReferenceSource] = set()
        self._utterances_by_id: dict[str, Utterance] = {}
        transcript_count = format_count(len(self._file.texts), "transcript")
        return Description(f"{transcript_count} in {self._spec.path}", None)

    def get_hypotheses(self, utterances: Sequence[Utterance]) -> list[str]:
        for source in _get_reference_sources(utterances) - self._checked_sources:
            if is_reference_copy(self._file, source):
                raise DataError(
                    "this file contains the data's references, which would be scored against "
                    "themselves. Use the ASR's output. If this is its output, write it as a "
                    "table with a column named hypothesis."
                )
            self._checked_sources.add(source)
        texts = self._file.texts
        if missing := [u.source_location for u in utterances if normalize_id(u.id) not in texts]:
            raise DataError(
                f"no transcript for {format_list(missing)}. The file's ids look like "
                f"{quote_text(next(iter(texts), ''))}. Add a line for each utterance; "
                "an id alone is an empty hypothesis."
            )
        for utterance in utterances:
            first = self._utterances_by_id.setdefault(normalize_id(utterance.id), utterance)
            if first.source_location != utterance.source_location and first.voice is None:
                raise DataError(
                    f"{first.source_location} and {utterance.source_location} share an id, so one "
                    "transcript would match both. Select a column of unique ids with "
                    f"{format_column_option('id', 'NAME')}."
                )
        return [texts[normalize_id(utterance.id)] for utterance in utterances]


def _get_reference_sources(utterances: Sequence[Utterance]) -> set[ReferenceSource]:
    return {utterance.reference_source for utterance in utterances if utterance.reference_source}
