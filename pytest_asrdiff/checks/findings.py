"""Corroborated errors, and the findings that list them.

An ASR's error is corroborated if another ASR is correct at the same site of the same audio. A
finding is confirmed if the error is corroborated again in a second voice.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec

from pytest_asrdiff.checks.evaluation import Evaluation, evaluate_source
from pytest_asrdiff.formatting import quote_text
from pytest_asrdiff.metrics.alignment import Site, Step, get_site
from pytest_asrdiff.metrics.phonemes import are_homophones
from pytest_asrdiff.metrics.scoring import Score
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.tts import TTS, SynthesizedAudio
from pytest_asrdiff.stats.sampling import sample_indices
from pytest_asrdiff.types import Utterance

MAX_UTTERANCES = 5_000
_MAX_QUOTE_LENGTH = 32


class Finding(msgspec.Struct, frozen=True, gc=False):
    """A span of one utterance where an ASR has errors and another ASR is correct."""

    asr: str
    text: str
    heard: str
    words: tuple[str, ...]
    """The reference words; for a pure insertion, the inserted words."""
    heard_as: tuple[str, ...]
    kind: Literal["misheard", "dropped", "inserted"]
    position: int
    confirmed: bool
    sound_alike: bool
    witnesses: tuple[str, ...]
    origin: str
    """The utterance's data set."""
    clip: str
    audio: str | None
    others_heard: tuple[tuple[str, str], ...] = ()
    """Each other ASR, and its hypothesis."""


class _Error(NamedTuple):
    step: Step
    corroborators: tuple[str, ...]
    is_homophone: bool


type _Span = list[_Error]
"""Adjacent corroborated errors."""
type _SpansByKey = dict[tuple[int, str], list[_Span]]
type _SitesByKey = dict[tuple[int, str], set[Site]]
"""Both are keyed by the index of an utterance and the label of an ASR."""


def count_corroborated_errors(
    evaluations: Mapping[str, Evaluation],
) -> tuple[dict[str, Counter[int]], list[int]]:
    """Count by utterance index each ASR's corroborated errors, and the words that all missed."""
    errors = {asr: Counter[int]() for asr in evaluations}
    missed_words = []
    for index, scores in enumerate(zip(*(e.scores for e in evaluations.values()), strict=True)):
        counts, missed_count = [score.counts.errors for score in scores], 0
        if all(counts):  # Otherwise, a correct ASR corroborates every error.
            error_sites = [score.alignment.error_sites for score in scores]
            indeterminable = set.intersection(*map(_get_unreliable_sites, error_sites))
            counts = [len([s for s in sites if s not in indeterminable]) for sites in error_sites]
            missed_count = sum(site.is_word for site in indeterminable)
        missed_words.append(missed_count)
        for counter, count in zip(errors.values(), counts, strict=True):
            if count:
                counter[index] = count
    return errors, missed_words


def _get_unreliable_sites(error_sites: list[Site]) -> set[Site]:
    """A gap needs correct words on both sides, or an empty hypothesis would corroborate it."""
    sites = set(error_sites)
    for word_index, is_word in error_sites:
        if is_word:
            sites.add(get_site(word_index, False))
            sites.add(get_site(word_index + 1, False))
    return sites


def _find_spans(scores: Mapping[str, Score], *, is_english: bool) -> Iterator[tuple[str, _Span]]:
    """Yield the errors that `count_corroborated_errors` counts, with the label of their ASR."""
    alignments = {asr: score.alignment for asr, score in scores.items()}
    unreliable = {asr: _get_unreliable_sites(a.error_sites) for asr, a in alignments.items()}
    for asr, alignment in alignments.items():
        steps = alignment if scores[asr].errors else ()
        for run in (list(run) for is_error, run in groupby(steps, _is_error) if is_error):
            is_homophone = is_english and _is_homophone(run)
            errors = (
                _Error(
                    step,
                    tuple(label for label, sites in unreliable.items() if step.site not in sites),
                    is_homophone or (is_english and len(run) > 1 and _is_homophone([step])),
                )
                for step in run
            )
            for is_corroborated, span in groupby(errors, lambda error: bool(error.corroborators)):
                if is_corroborated:
                    yield asr, list(span)


def _is_error(step: Step) -> bool:
    return step.op != "equal"


def _is_homophone(steps: list[Step]) -> bool:
    return are_homophones(
        [step.reference for step in steps if step.reference],
        [step.hypothesis for step in steps if step.hypothesis],
    )


def list_findings(
    asrs: Sequence[ASR],
    evaluations: Mapping[str, Evaluation],
    error_indices: Mapping[str, Collection[int]],
    *,
    confirm: bool,
) -> tuple[list[Finding], list[str]]:
    """Return findings and notes. `error_indices` has each ASR's utterances to examine."""
    session, utterances = asrs[0].session, evaluations[asrs[0].label].utterances
    indices = sorted(set[int]().union(*error_indices.values()))
    notes = []
    if len(indices) > MAX_UTTERANCES:
        notes.append(
            f"Findings are listed for a sample of {MAX_UTTERANCES:,} of the {len(indices):,} "
            "utterances that have them. The rates count every utterance."
        )
        ids = [utterances[index].id for index in indices]
        indices = [indices[i] for i in sample_indices(ids, MAX_UTTERANCES, session.settings.seed)]
    spans: _SpansByKey = defaultdict(list)
    for index in indices:
        scores = {asr: evaluation.scores[index] for asr, evaluation in evaluations.items()}
        for asr, span in _find_spans(scores, is_english=session.is_english(utterances[index])):
            spans[index, asr].append(span)
    confirmed = _confirm_errors(asrs, utterances, spans, notes) if confirm else {}
    findings: list[Finding] = []
    for (index, asr), asr_spans in spans.items():
        findings += _build_findings(
            evaluations, index, asr, asr_spans, confirmed.get((index, asr), ())
        )
    return findings, notes


def _confirm_errors(
    asrs: Sequence[ASR], utterances: Sequence[Utterance], spans: _SpansByKey, notes: list[str]
) -> _SitesByKey:
    """Return the confirmed sites. Append to `notes` if a voice has no second voice."""
    candidates = {
        key: sites
        for key, key_spans in spans.items()
        if (sites := {e.step.site for span in key_spans for e in span if not e.is_homophone})
    }
    by_voice: defaultdict[TTS, _SitesByKey] = defaultdict(dict)
    for (index, asr), sites in candidates.items():
        if isinstance(audio := utterances[index].audio, SynthesizedAudio):
            by_voice[audio.tts][index, asr] = sites
    confirmed = _confirm_across_speakers(utterances, candidates)
    for tts, voice_candidates in by_voice.items():
        if second_voice := tts.session.get_second_voice(tts):
            confirmed |= _confirm_in_voice(second_voice, asrs, utterances, voice_candidates)
        else:
            notes.append("With no second voice, no finding is confirmed: see --asr-second-voice.")
    return confirmed


def _confirm_in_voice(
    tts: TTS, asrs: Sequence[ASR], utterances: Sequence[Utterance], candidates: _SitesByKey
) -> _SitesByKey:
    indices = sorted({index for index, _ in candidates})
    retries = dict(zip(indices, tts.speak_all(utterances[i].text for i in indices), strict=True))
    # To save inference, the other ASRs transcribe only the utterances where an error recurs.
    recurring: set[int] = set()
    for asr in asrs:
        selected = [index for index in indices if (index, asr.label) in candidates]
        evaluation = evaluate_source(asr, [retries[index] for index in selected])
        for index, score in zip(selected, evaluation.scores, strict=True):
            if candidates[index, asr.label].intersection(score.alignment.error_sites):
                recurring.add(index)
    indices = sorted(recurring)
    evaluations = [evaluate_source(asr, [retries[index] for index in indices]) for asr in asrs]
    confirmed: _SitesByKey = defaultdict(set)
    for offset, index in enumerate(indices):
        scores = {evaluation.asr: evaluation.scores[offset] for evaluation in evaluations}
        for label, span in _find_spans(scores, is_english=tts.session.settings.is_english):
            sites = {error.step.site for error in span if not error.is_homophone}
            confirmed[index, label] |= sites.intersection(candidates.get((index, label), ()))
    return confirmed


def _confirm_across_speakers(
    utterances: Sequence[Utterance], candidates: _SitesByKey
) -> _SitesByKey:
    """The second voice of a recording is another speaker with the same reference."""
    speakers: defaultdict[tuple[str, str, Site], set[str]] = defaultdict(set)
    for (index, asr), sites in candidates.items():
        if (speaker := utterances[index].speaker) is not None:
            for site in sites:
                speakers[asr, utterances[index].text, site].add(speaker)
    return {
        (index, asr): {s for s in sites if len(speakers[asr, utterances[index].text, s]) > 1}
        for (index, asr), sites in candidates.items()
        if utterances[index].speaker is not None
    }


def _build_findings(
    evaluations: Mapping[str, Evaluation],
    index: int,
    asr: str,
    spans: list[_Span],
    confirmed: Collection[Site],
) -> Iterator[Finding]:
    utterance = evaluations[asr].utterances[index]
    path = utterance.audio.path if utterance.audio else None
    hypotheses = {label: e.scores[index].hypothesis for label, e in evaluations.items()}
    others = tuple(item for item in hypotheses.items() if item[0] != asr)
    for errors in (part for span in spans for part in _split_span(span, confirmed)):
        reference = tuple(error.step.reference for error in errors if error.step.reference)
        hypothesis = tuple(error.step.hypothesis for error in errors if error.step.hypothesis)
        first = next((error for error in errors if error.step.reference), errors[0])
        yield Finding(
            asr=asr,
            text=utterance.text,
            heard=hypotheses[asr],
            words=reference or hypothesis,
            heard_as=hypothesis,
            kind="inserted" if not reference else "misheard" if hypothesis else "dropped",
            position=first.step.position,
            confirmed=first.step.site in confirmed and not first.is_homophone,
            sound_alike=first.is_homophone,
            witnesses=first.corroborators,
            origin=utterance.dataset,
            clip=utterance.source_location,
            audio=str(path) if path else None,
            others_heard=others,
        )


def _split_span(span: _Span, confirmed: Collection[Site]) -> Iterator[_Span]:
    """Split where the status changes. An insertion is confirmed or not with its neighbour."""
    for _, errors in groupby(span, lambda error: error.is_homophone):
        part: _Span = []
        was_confirmed = None
        for error in errors:
            if error.step.reference:
                is_confirmed = error.step.site in confirmed
                if was_confirmed not in (None, is_confirmed):
                    yield part
                    part = []
                was_confirmed = is_confirmed
            part.append(error)
        yield part


def format_confusion(finding: Finding) -> str:
    words = quote_text(" ".join(finding.words), _MAX_QUOTE_LENGTH)
    if finding.kind == "misheard":
        return f"{words} -> {quote_text(' '.join(finding.heard_as), _MAX_QUOTE_LENGTH)}"
    return f"{words} {'deleted' if finding.kind == 'dropped' else 'inserted'}"


def format_status(finding: Finding) -> str:
    if finding.sound_alike:
        return "homophone"
    return "confirmed" if finding.confirmed else "unconfirmed"
