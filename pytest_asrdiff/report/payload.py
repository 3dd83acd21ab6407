"""The results that a test report carries to the xdist controller, as JSON."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from pytest_asrdiff.checks.base import Result
from pytest_asrdiff.checks.baseline import get_provenance
from pytest_asrdiff.checks.evaluation import Evaluation
from pytest_asrdiff.checks.findings import Finding
from pytest_asrdiff.checks.sections import Rows
from pytest_asrdiff.datasets.baseline_file import BaselineUpdate
from pytest_asrdiff.formatting import escape_surrogates
from pytest_asrdiff.metrics.scoring import Score
from pytest_asrdiff.metrics.token_units import DatasetKey
from pytest_asrdiff.registry import ROW_TYPES
from pytest_asrdiff.report.examples import Proposal, propose_examples
from pytest_asrdiff.report.index import Batch, Entry
from pytest_asrdiff.report.model import Backend, CheckOutcome, get_row_fields
from pytest_asrdiff.runtime.handle import Handle
from pytest_asrdiff.runtime.progress import WorkLog
from pytest_asrdiff.runtime.session import Session

_ROW_KEYS: dict[type, str] = {Finding: "findings", BaselineUpdate: "recorded"} | {
    t.struct: t.key for t in ROW_TYPES
}
_RowLists = msgspec.defstruct(
    "_RowLists",
    [("findings", list[Finding], []), ("recorded", list[BaselineUpdate], []), *get_row_fields()],
    omit_defaults=True,
)


class WorkerPayload(msgspec.Struct):
    checks: list[CheckOutcome]
    row_lists: _RowLists  # type: ignore[valid-type]
    batches: list[Batch]
    proposals: list[Proposal]
    backends: list[Backend]
    log: WorkLog
    satisfied_options: set[str]

    @property
    def rows(self) -> Rows:
        return Rows(row for rows in msgspec.structs.astuple(self.row_lists) for row in rows)


class PayloadEncoder:
    """Encodes one process's results. A score is sent once, however many tests use it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._sent: defaultdict[tuple[str, DatasetKey], dict[str, Score]] = defaultdict(dict)

    def encode_results(self, test: str, results: Sequence[Result]) -> str:
        session, rows, log = self._session, defaultdict(list), self._session.take_log()
        for result in results:
            log.notes += result.notes
            for row in result.rows:
                rows[_ROW_KEYS[type(row)]].append(row)
        payload = WorkerPayload(
            checks=[
                CheckOutcome(test, r.check, r.verdict, r.message, r.limit, r.reason)
                for r in results
            ],
            row_lists=_RowLists(**rows),
            batches=[
                Batch(part.asr, dataset, self._list_unsent(part, dataset), evaluation.sampled_from)
                for result in results
                for evaluation in result.evaluations
                for dataset, part in evaluation.split_by_dataset().items()
            ],
            proposals=propose_examples(results, session),
            backends=_describe_backends(session),
            log=log,
            satisfied_options={option for result in results for option in result.satisfied_options},
        )
        try:
            return msgspec.json.encode(payload).decode()
        except UnicodeEncodeError:
            return msgspec.json.encode(map_strings(payload, escape_surrogates)).decode()

    def _list_unsent(self, evaluation: Evaluation, dataset: DatasetKey) -> list[Entry]:
        sent, entries = self._sent[evaluation.asr, dataset], []
        for u, score in zip(evaluation.utterances, evaluation.scores, strict=True):
            if sent.get(u.source_location) != score:
                sent[u.source_location] = score
                language = u.language or self._session.settings.language
                entries.append(
                    Entry(u.source_location, u.id, u.speaker, u.voice, u.cluster, language, score)
                )
        return entries


def decode_payload(text: str) -> WorkerPayload:
    return msgspec.json.decode(text, type=WorkerPayload)


def _describe_backends(session: Session) -> list[Backend]:
    """Describe the selected backends that this process has used, without loading any other."""
    handles: list[Handle[Any]] = [
        handle for role in ("asrs", "voices") for handle in vars(session).get(role, {}).values()
    ]
    described = ((h.spec, get_provenance(h)) for h in handles if "description" in vars(h))
    return [
        Backend(
            spec.role, spec.label, spec.body, provenance.identity, format_values(provenance.options)
        )
        for spec, provenance in described
    ]


def format_values(values: dict[str, Any]) -> dict[str, str]:
    return {
        name: ", ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        for name, value in values.items()
    }


def map_strings[T](value: T, transform: Callable[[str], str]) -> T:
    """Return a deep copy of `value` with `transform` applied to every string."""

    def map_value(part: Any) -> Any:
        if isinstance(part, str):
            return transform(part)
        if isinstance(part, msgspec.Struct):
            fields = msgspec.structs.asdict(part)
            return type(part)(**{name: map_value(item) for name, item in fields.items()})
        if isinstance(part, dict):
            return {map_value(key): map_value(item) for key, item in part.items()}
        if isinstance(part, DatasetKey):
            return DatasetKey._make(map(map_value, part))
        return type(part)(map(map_value, part)) if isinstance(part, list | tuple | set) else part

    return map_value(value)  # type: ignore[no-any-return]
