"""The utterances on the page, and their audio. Tests propose them, and the controller selects."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from heapq import nlargest
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
from msgspec.structs import replace

from pytest_asrdiff.audio.files import EncodedAudio, FileAudio, FileBlob
from pytest_asrdiff.checks.base import Result
from pytest_asrdiff.checks.evaluation import ComparisonKind, Evaluation
from pytest_asrdiff.checks.findings import Finding
from pytest_asrdiff.checks.metamorphic import TRANSFORMED_DATASET, Relation
from pytest_asrdiff.checks.robustness import NO_SPEECH_DATASET
from pytest_asrdiff.checks.sections import AsrRank
from pytest_asrdiff.errors import AsrdiffError
from pytest_asrdiff.failure_search.search import HUNT
from pytest_asrdiff.metrics.scoring import Score
from pytest_asrdiff.metrics.token_units import DatasetKey
from pytest_asrdiff.report.index import ResultIndex
from pytest_asrdiff.report.model import Example, ExampleKind, ExampleTranscript
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.types import Audio, to_wav

# Not `audio`, which could collide with a project's data.
AUDIO_DIRECTORY = "report-audio"
MAX_AUDIO_SECONDS = 120
MAX_EXAMPLES = 500
_KINDS: tuple[ExampleKind, ...] = get_args(ExampleKind.__value__)
# For each ASR and data set of a check.
_MAX_PROPOSALS: dict[ExampleKind, int] = {"worse": 100, "better": 20, "perturbed": 5, "errors": 20}


class AudioLocation(msgspec.Struct, frozen=True):
    """Where another process can read an utterance's audio."""

    path: str
    start: float = 0
    end: float | None = None
    channel: int | None = None


class Proposal(msgspec.Struct, frozen=True):
    example: Example
    """With one reason."""
    dataset: str
    weight: int
    audio: AudioLocation | None = None


def propose_examples(results: Iterable[Result], session: Session) -> list[Proposal]:
    """In-memory audio is saved now, because only this process has it."""
    pairs = [
        pair
        for result in results
        for pair in chain(_propose_findings(result), _propose_scores(result))
    ]
    audios = {proposal.example.clip: audio for proposal, audio in pairs if audio}
    max_copies = session.settings.report_clips if session.settings.report else 0
    proposals = []
    for index, (name, group) in enumerate(
        _select_proposals(proposal for proposal, _ in pairs).items()
    ):
        audio = audios.get(name) if max_copies else None
        location = audio and _locate_audio(audio, session, may_save=index < max_copies)
        proposals += [replace(proposal, audio=location) for proposal in group]
    return proposals


def select_examples(
    proposals: Iterable[Proposal], index: ResultIndex, rank: AsrRank
) -> list[tuple[Example, AudioLocation | None]]:
    """Return them in the order in which their audio should be copied."""
    return [_merge_proposals(group, index, rank) for group in _select_proposals(proposals).values()]


def get_page_order(example: Example) -> tuple[int, int, int, str]:
    errors = sum(transcript.errors for transcript in example.transcripts)
    return _KINDS.index(example.reasons[0]), -abs(example.change or 0), -errors, example.clip


def _select_proposals(proposals: Iterable[Proposal]) -> dict[str, list[Proposal]]:
    """Select round-robin by kind, so that no kind takes the whole limit. Group by utterance."""
    queues: dict[ExampleKind, list[Proposal]] = {kind: [] for kind in _KINDS}
    for proposal in sorted(proposals, key=lambda o: (-o.weight, o.example.clip, repr(o.example))):
        queues[proposal.example.reasons[0]].append(proposal)
    selected: dict[str, list[Proposal]] = {}
    for proposal in chain.from_iterable(zip_longest(*queues.values())):
        if proposal and (proposal.example.clip in selected or len(selected) < MAX_EXAMPLES):
            selected.setdefault(proposal.example.clip, []).append(proposal)
    return selected


def _merge_proposals(
    proposals: Sequence[Proposal], index: ResultIndex, rank: AsrRank
) -> tuple[Example, AudioLocation | None]:
    examples = [proposal.example for proposal in proposals]
    first, kinds = examples[0], {example.reasons[0] for example in examples}
    transcripts = {(t.asr, t.earlier): t for example in examples for t in example.transcripts}
    proposed_asrs = {asr for asr, _ in transcripts}
    for dataset, by_asr in index.datasets.items():
        for asr, entries in by_asr.items() if dataset.name == proposals[0].dataset else ():
            if asr not in proposed_asrs and first.clip in entries:
                transcripts[asr, None] = _to_transcript(asr, entries[first.clip].score)
    merged = replace(
        first,
        reasons=tuple(kind for kind in _KINDS if kind in kinds),
        change=max((example.change for example in examples if example.change), default=None),
        transcripts=tuple(sorted(transcripts.values(), key=lambda t: (rank(t.asr), not t.earlier))),
    )
    return merged, next((proposal.audio for proposal in proposals if proposal.audio), None)


def _propose_scores(result: Result) -> Iterator[tuple[Proposal, Audio | None]]:
    broken = {
        (r.asr, r.voice, r.follow_up): len(r.broken)
        for r in result.rows.select(Relation)
        if r.broken
    }
    for combined in result.evaluations:
        for dataset, evaluation in combined.split_by_dataset().items():
            weights: dict[ExampleKind, Any] = {"errors": evaluation.errors}
            if broken and dataset.name == TRANSFORMED_DATASET:
                keys = ((evaluation.asr, u.voice or "", u.text) for u in evaluation.utterances)
                weights = {"broken": np.array([broken.get(key, 0) for key in keys])}
            elif evaluation.compared_with:
                earlier, previous = evaluation.compared_with
                deltas = evaluation.errors - previous.errors
                weights = (
                    {"worse": deltas, "better": -deltas}
                    if earlier == "baseline"
                    else {"perturbed": deltas}
                )
            for kind, values in weights.items():
                yield from _propose_largest(evaluation, dataset, kind, values.tolist())


def _propose_largest(
    evaluation: Evaluation, dataset: DatasetKey, kind: ExampleKind, weights: Sequence[int]
) -> Iterator[tuple[Proposal, Audio | None]]:
    max_count = _MAX_PROPOSALS.get(kind, MAX_EXAMPLES)
    for index in nlargest(max_count, range(len(weights)), key=weights.__getitem__):
        if weights[index] <= 0:
            return
        utterance, score = evaluation.utterances[index], evaluation.scores[index]
        transcripts, change = [_to_transcript(evaluation.asr, score)], None
        if evaluation.compared_with:
            earlier, previous = evaluation.compared_with
            transcripts.append(_to_transcript(previous.asr, previous.scores[index], earlier))
            change = score.errors - previous.scores[index].errors
        name, text = utterance.source_location, utterance.text
        example = Example(name, str(dataset), text, (kind,), change, tuple(transcripts))
        yield Proposal(example, dataset.name, weights[index]), utterance.audio


def _propose_findings(result: Result) -> Iterator[tuple[Proposal, Audio | None]]:
    findings: defaultdict[str, list[Finding]] = defaultdict(list)
    weights: Counter[str] = Counter()
    for finding in result.rows.select(Finding):
        findings[finding.clip].append(finding)
        weights[finding.clip] += 0 if finding.sound_alike else len(finding.words)
    kinds = {name: min(map(_get_kind, group), key=_KINDS.index) for name, group in findings.items()}
    names = nlargest(
        MAX_EXAMPLES, findings, key=lambda name: (kinds[name] != "finding", weights[name])
    )
    scores: dict[str, dict[str, Score]] = {name: {} for name in names}
    audios = {}
    for evaluation in (*result.evaluations, *result.evidence) if names else ():
        for utterance, score in zip(evaluation.utterances, evaluation.scores, strict=True):
            if (name := utterance.source_location) in scores:
                scores[name][evaluation.asr], audios[name] = score, utterance.audio
    for name in filter(scores.get, names):
        first = findings[name][0]
        transcripts = tuple(_to_transcript(*item) for item in scores[name].items())
        example = Example(name, first.origin, first.text, (kinds[name],), None, transcripts)
        yield Proposal(example, first.origin, weights[name]), audios[name]


def _get_kind(finding: Finding) -> ExampleKind:
    if finding.origin == NO_SPEECH_DATASET:
        return "silence"
    return "hunt" if finding.origin == HUNT else "confirmed" if finding.confirmed else "finding"


def _to_transcript(
    asr: str, score: Score, earlier: ComparisonKind | None = None
) -> ExampleTranscript:
    normalized = score.normalized_reference, score.normalized_hypothesis
    return ExampleTranscript(asr, score.hypothesis, score.errors, *normalized, earlier)


def _locate_audio(audio: Audio, session: Session, *, may_save: bool) -> AudioLocation | None:
    if isinstance(audio, EncodedAudio) and isinstance(audio.encoded, FileBlob):
        try:
            return AudioLocation(audio.encoded.name, audio.start, audio.end, audio.channel)
        except AsrdiffError:  # Recorded transcripts may refer to missing audio.
            return None
    with suppress(AsrdiffError, OSError):
        if audio.path is None and may_save and audio.seconds <= MAX_AUDIO_SECONDS:
            audio = session.save_audio(audio)
    return AudioLocation(str(audio.path)) if audio.path else None


class AudioCopies:
    """WAV copies of up to `max_count` examples. Unreadable audio is skipped."""

    def __init__(
        self,
        examples: Iterable[tuple[Example, AudioLocation | None]],
        max_count: int,
        run_directory: Path | None,
    ) -> None:
        self.files: dict[str, bytes] = {}
        self._by_location: dict[str, str] = {}
        self._by_path: dict[str | None, str] = {}
        self._run_directory = run_directory
        for example, source in examples:
            if source and len(self._by_location) < max_count and (wav := _read_wav(source)):
                name = f"{AUDIO_DIRECTORY}/{hashlib.sha256(wav).hexdigest()[:16]}.wav"
                self.files[name], self._by_location[example.clip] = wav, name
                if source == AudioLocation(source.path):
                    self._by_path[source.path] = name

    def get_link(self, source_location: str | None, path: str | None) -> str | None:
        """Return the copy's path, or else `path` if that file outlasts the run."""
        if copy := self._by_location.get(source_location or "") or self._by_path.get(path):
            return copy
        if path is None or (
            self._run_directory and path.startswith(f"{self._run_directory}{os.sep}")
        ):
            return None
        return path if os.path.isfile(path) else None


def _read_wav(source: AudioLocation) -> bytes | None:
    audio = FileAudio(source.path, source.start, source.end)
    if source.channel is not None:
        audio = audio.select_channel(source.channel)
    with suppress(AsrdiffError, OSError):
        if os.path.isfile(source.path) and audio.seconds <= MAX_AUDIO_SECONDS:
            return to_wav(audio.samples())
    return None
