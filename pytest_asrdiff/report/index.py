"""A run's scores, deduplicated across tests, and the statistics pooled from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from heapq import nsmallest

import msgspec

from pytest_asrdiff.checks.evaluation import (
    SentenceVerdict,
    assign_clusters,
    estimate_interval,
    judge_sentences,
)
from pytest_asrdiff.checks.sections import AsrRank
from pytest_asrdiff.metrics.scoring import Score, pool_counts
from pytest_asrdiff.metrics.token_units import (
    DatasetKey,
    Reference,
    classify_references,
    has_unspaced_script,
)
from pytest_asrdiff.report.model import Cases, Confusion, FailedText, NoSpeechScore, SetScore
from pytest_asrdiff.stats.sampling import sample_indices

UNALTERED_DATASETS = ("corpus", "recordings", "custom")
MAX_CONFUSION_UTTERANCES = 10_000
_MAX_CONFUSIONS_PER_ASR = 15
_MAX_FAILED_TEXTS = 15


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One utterance's score, with the metadata that the report needs."""

    source_location: str
    id: str
    speaker: str | None
    voice: str | None
    cluster: str | None
    language: str
    score: Score


class Batch(msgspec.Struct, frozen=True):
    asr: str
    dataset: DatasetKey
    entries: list[Entry]
    sampled_from: int


class TextCounts(msgspec.Struct, gc=False):
    """A case is one ASR on one utterance. `Cases` explains its three verdicts."""

    cases: int = 0
    words: int = 0
    errors: int = 0
    passed: int = 0
    failed: int = 0
    indeterminable: int = 0


class ResultIndex:
    def __init__(self, batches: Iterable[Batch], rank: AsrRank) -> None:
        self.notes: set[str] = set()
        self._sampled_from: Counter[tuple[DatasetKey, str]] = Counter()
        merged: defaultdict[tuple[DatasetKey, str], dict[str, Entry]] = defaultdict(dict)
        for batch in _split_by_token_unit(batches):
            entries = merged[key := (batch.dataset, batch.asr)]
            self._sampled_from[key] = max(self._sampled_from[key], batch.sampled_from)
            for entry in batch.entries:
                if (other := entries.setdefault(entry.source_location, entry)) is not entry:
                    entries[entry.source_location] = self._select_worse(batch, entry, other)
        self.datasets: dict[DatasetKey, dict[str, dict[str, Entry]]] = {}
        """By ASR and source location, in a deterministic order."""
        for dataset, asr in sorted(merged, key=lambda key: (str(key[0]), rank(key[1]))):
            entries = merged[dataset, asr]
            self.datasets.setdefault(dataset, {})[asr] = {k: entries[k] for k in sorted(entries)}

    def _select_worse(self, batch: Batch, *entries: Entry) -> Entry:
        if entries[0].score.counts != entries[1].score.counts:
            self.notes.add(
                f"Different ASRs or utterances share a name in the {batch.dataset} figures of "
                f"{batch.asr}, which count the worst. Give each ASR its own label."
            )
        return max(entries, key=lambda entry: (entry.score.errors, repr(entry)))

    def __iter__(self) -> Iterator[tuple[str, DatasetKey, list[Entry]]]:
        for dataset, by_asr in self.datasets.items():
            for asr, entries in by_asr.items():
                yield asr, dataset, list(entries.values())

    def pool_scores(self) -> tuple[list[SetScore], list[NoSpeechScore]]:
        scores, no_speech = [], []
        for asr, dataset, entries in self:
            counts = [entry.score.counts for entry in entries]
            errors, total = [count.errors for count in counts], pool_counts(counts)
            if not total.words:
                with_text = sum(map(bool, errors))
                no_speech.append(
                    NoSpeechScore(asr, str(dataset), len(errors), with_text, sum(errors))
                )
                continue
            clusters = assign_clusters(entries)
            scores.append(
                SetScore(
                    asr=asr,
                    set=str(dataset),
                    utterances=len(counts),
                    words=total.words,
                    errors=total.errors,
                    wer=total.wer,
                    interval=estimate_interval(errors, [count.words for count in counts], clusters),
                    unit=clusters.kind,
                    substitutions=total.substitutions,
                    deletions=total.deletions,
                    insertions=total.insertions,
                    cer=total.cer,
                    cer_interval=estimate_interval(
                        [c.character_errors for c in counts],
                        [c.characters for c in counts],
                        clusters,
                    ),
                    # Another test may have transcribed what a gate skipped.
                    partial=len(counts) < self._sampled_from[dataset, asr],
                    dataset=dataset.name,
                )
            )
        return scores, no_speech

    def count_confusions(self) -> Iterator[Confusion]:
        """Count only unaltered audio, or a sweep would count each error at every level."""
        with_errors: defaultdict[str, dict[str, Score]] = defaultdict(dict)
        for asr, dataset, entries in self:
            if dataset.name in UNALTERED_DATASETS:
                with_errors[asr].update(
                    (e.source_location, e.score) for e in entries if e.score.counts.errors
                )
        for asr, scores in with_errors.items():
            keys = list(scores)
            sample = [scores[keys[i]] for i in sample_indices(keys, MAX_CONFUSION_UTTERANCES, 0)]
            counts = Counter(pair for score in sample for pair in score.alignment.confusions)
            ranked = ((-count, pair) for pair, count in counts.items())
            for _, pair in nsmallest(_MAX_CONFUSIONS_PER_ASR, ranked):
                yield Confusion(asr, *pair, counts[pair], len(sample) < len(keys))

    @cached_property
    def _verdicts(self) -> dict[DatasetKey, dict[str, dict[str, SentenceVerdict]]]:
        return {
            dataset: judge_sentences(
                {
                    asr: {key: e.score.counts.errors for key, e in entries.items()}
                    for asr, entries in by_asr.items()
                }
            )
            for dataset, by_asr in self.datasets.items()
        }

    def count_cases(self) -> Iterator[Cases]:
        for dataset, by_asr in self._verdicts.items():
            for asr, verdicts in by_asr.items():
                counts = Counter(verdicts.values())
                cases = counts["passed"], counts["failed"], counts["indeterminable"]
                yield Cases(asr, str(dataset), *cases, dataset.name)

    @cached_property
    def text_counts(self) -> dict[tuple[str, str], TextCounts]:
        """By set and reference text."""
        texts: defaultdict[tuple[str, str], TextCounts] = defaultdict(TextCounts)
        for asr, dataset, entries in self:
            name = str(dataset)
            for entry, verdict in zip(entries, self._verdicts[dataset][asr].values(), strict=True):
                text, counts = texts[name, entry.score.reference], entry.score.counts
                text.cases += 1
                text.words += counts.words
                text.errors += counts.errors
                setattr(text, verdict, getattr(text, verdict) + 1)
        return texts

    def list_failed_texts(self) -> list[FailedText]:
        texts = self.text_counts
        failed = ((-text.failed, -text.errors, key) for key, text in texts.items() if text.failed)
        return [
            FailedText(*key, texts[key].cases, texts[key].failed, texts[key].errors)
            for *_, key in nsmallest(_MAX_FAILED_TEXTS, failed)
        ]


def _split_by_token_unit(batches: Iterable[Batch]) -> Iterator[Batch]:
    """A test of a single utterance can't detect that its dataset has two token units."""
    by_name: defaultdict[str, list[Batch]] = defaultdict(list)
    for batch in batches:
        by_name[batch.dataset.name].append(batch)
    for name, group in by_name.items():
        units = _classify_entries(group)
        for batch in group:
            by_unit: defaultdict[str | None, list[Entry]] = defaultdict(list)
            for entry in batch.entries:
                by_unit[units.get(entry.source_location)].append(entry)
            for unit, entries in by_unit.items():
                yield Batch(batch.asr, DatasetKey(name, unit), entries, batch.sampled_from)


def _classify_entries(batches: list[Batch]) -> dict[str, str]:
    """Map source locations to token units, if there are several. A check's assignment wins."""
    assigned = sorted(
        (entry.source_location, unit)
        for batch in batches
        if (unit := batch.dataset.token_unit)
        for entry in batch.entries
    )
    entries = {entry.source_location: entry for batch in batches for entry in batch.entries}
    if not (
        assigned or any(has_unspaced_script(e.score.normalized_reference) for e in entries.values())
    ):
        return {}
    references = [Reference(e.language, e.score.reference_words) for e in entries.values()]
    units = dict(zip(entries, classify_references(references), strict=True)) | dict(assigned)
    return units if assigned or len(set(units.values())) > 1 else {}
