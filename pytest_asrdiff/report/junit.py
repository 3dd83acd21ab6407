"""A test's results as JUnit properties."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from pytest_asrdiff.checks.base import Result
from pytest_asrdiff.checks.findings import Finding
from pytest_asrdiff.checks.metamorphic import Relation
from pytest_asrdiff.registry import ROW_TYPES

_MAX_PROPERTIES = 200


def build_properties(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """Yield names and values. A name with several distinct values gets a numeric suffix."""
    properties = list(
        dict.fromkeys(item for result in results for item in _iter_properties(result))
    )
    if len(properties) > _MAX_PROPERTIES:  # Truncation must not drop a failure and keep a pass.
        properties.sort(key=lambda item: (item[1] != "fail", item[1] != "inconclusive"))
    name_counts: Counter[str] = Counter()
    for parts, value in properties[:_MAX_PROPERTIES]:
        name = ".".join(["asrdiff", *filter(None, parts)])
        name_counts[name] += 1
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
        yield (name if name_counts[name] == 1 else f"{name}.{name_counts[name]}"), text


def _iter_properties(result: Result) -> Iterator[tuple[tuple[str | None, ...], object]]:
    rows = result.rows
    yield (result.check, "verdict"), result.verdict
    if result.limit == "none":
        yield (result.check, "limit"), result.limit
    totals: dict[tuple[str, str], Counter[str]] = {}
    for combined in result.evaluations:
        for dataset, evaluation in combined.split_by_dataset().items():
            counts = evaluation.counts
            totals.setdefault((evaluation.asr, str(dataset)), Counter()).update(
                utterances=len(evaluation.scores), words=counts.words, errors=counts.errors
            )
        if combined.sampled_from:
            yield (combined.asr, combined.dataset_name, "partial"), True
    for relation in rows.select(Relation):
        counter = totals.setdefault((relation.asr, "metamorphic"), Counter())
        counter.update(kept=relation.kept, broken=len(relation.broken), missed=len(relation.missed))
    for prefix, total in totals.items():
        yield from (((*prefix, key), count) for key, count in total.items())
        if total["words"]:
            yield (*prefix, "wer"), total["errors"] / total["words"]
    for asr, count in Counter(finding.asr for finding in rows.select(Finding)).items():
        yield (asr, "findings"), count
    for row_type in ROW_TYPES:
        if (get_name := row_type.junit_name) is None:
            continue
        for row in rows.select(row_type.struct):
            for key, value in asdict(row).items():
                if key == "interval":
                    yield (*get_name(row), "low"), value[0]
                    yield (*get_name(row), "high"), value[1]
                elif key == "verdict" or isinstance(value, int | float):
                    yield (*get_name(row), key), value
