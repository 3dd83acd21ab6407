"""A baseline file as a source of transcripts: matching a run's utterances to its entries."""

import copy
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace
from rapidfuzz.distance import Indel, Levenshtein

from pytest_asrdiff.audio.perturbation import PerturbedAudio
from pytest_asrdiff.backends.base import get_library_versions
from pytest_asrdiff.checks.evaluation import require_asr
from pytest_asrdiff.config.redaction import Redactor
from pytest_asrdiff.config.settings import get_primary_language
from pytest_asrdiff.datasets.baseline_file import (
    BaselineFile,
    Entry,
    Provenance,
    Section,
    read_baseline,
)
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.formatting import format_count, format_list, quote_text
from pytest_asrdiff.metrics.scoring import Scorer
from pytest_asrdiff.runtime.asr import ASR, TranscriptSource
from pytest_asrdiff.runtime.cache import compute_cache_key
from pytest_asrdiff.runtime.handle import Handle
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.runtime.tts import SynthesizedAudio
from pytest_asrdiff.types import SAMPLE_RATE, Samples, Transcript, Utterance

# Keys of an identity. The path is specific to one machine, and the file is shared. Version 1 files
# lack the code's digest, so it is compared apart from the fingerprint.
_LOCAL_PATH_KEY = "folder"
_CODE_DIGEST_KEY = "code"

# A changed reference that is this similar is a correction, and not another utterance.
_MIN_WORD_SIMILARITY = 0.5
_MIN_CHARACTER_SIMILARITY = 0.6

_BAND_STARTS_HZ = np.array([0, 150, 250, 500, 1000, 2000, 3500, 5000])
_POWER_FLOOR = 1e-7
_LEVEL_TOLERANCE_DB = 2
# Rounding on another processor can lengthen synthetic speech by a frame or two.
_DURATION_TOLERANCE_MS = 30
_DURATION_TOLERANCE_FRACTION = 0.01
_MAX_CHANGED_AUDIO_FRACTION = 0.1

type _Match = tuple[Utterance, Entry]


@dataclass(eq=False, repr=False)
class Baseline:
    """The file of --asr-baseline. Pass it to `assert_no_regression`."""

    path: Path
    update: Literal["all", "new", "force"] | None
    _format_command: Callable[[list[str]], str]
    """Returns the run's command, with the given flags overriding its own."""

    def __repr__(self) -> str:
        return f"<Baseline {self.path}>"

    @cached_property
    def file(self) -> BaselineFile:
        return read_baseline(self.path)

    def format_plan(self, asrs: Iterable[ASR]) -> str:
        """Describe what the run will do with the file, or raise the error that would stop it."""
        file = self.file
        if self.update:
            return f"none: {'recording' if file.is_empty else 'updating'} {self.path}"
        probe_models = {p.key.asr: p.model for p in file.probes if p.key.asr not in file.asrs}
        models = (probe_models.get(asr.label) or self.get_section(asr).models[0] for asr in asrs)
        return f"{self.path}, with {format_list([f'{m.spec} of {m.date}' for m in models])}"

    def is_appending(self, asr: ASR) -> bool:
        """Whether this run only adds utterances to those recorded under the label of `asr`."""
        return self.update == "new" and asr.label in self.file.asrs

    def get_section(self, asr: ASR) -> Section:
        if asr.label in self.file.asrs:
            return self.file.asrs[asr.label]
        if not self.file.asrs:
            state = "it has no transcripts" if self.path.exists() else "no such file"
            raise DataError(
                f"--asr-baseline={self.path}: {state}. Check the path, or record it: run the "
                "model that you trust with --asr-update."
            )
        raise DataError(
            f"--asr-baseline={self.path} has no ASR labelled {asr.label!r}, only "
            f"{format_list(list(map(repr, self.file.asrs)))}. Give the candidate the label of the "
            f"model that it replaces, as in --asr=LABEL={asr.spec.body}, or record it with "
            "--asr-update."
        )

    def format_update_command(self, asr: ASR, flag: str = "--asr-update") -> str:
        """Return the command that runs the recorded model with `flag`."""
        spec = self.get_section(asr).models[0].spec
        selector = spec if spec == asr.label else f"{asr.label}={spec}"
        return self._format_command([f"--asr={selector}", f"--asr-baseline={self.path}", flag])

    def find_entries(self, asr: ASR, utterances: Sequence[Utterance]) -> list[Entry | None]:
        """Return each utterance's entry, or None. A reused id or a changed voice is an error."""
        entries, reused = self._match_entries(asr, utterances)
        if reused:
            utterance, entry = reused[0]
            raise DataError(
                f"{len(reused):,} of {format_count(len(utterances), 'id')} now name other "
                f"utterances than in {self.path}: "
                f"{format_list([u.source_location for u, _ in reused], 3)}. The first was "
                f"{quote_text(entry.reference or '')}, and is {quote_text(utterance.text)}. Rows "
                "with no audio are matched by id. Restore the ids, or record again with the old "
                f"model: {self.format_update_command(asr)}"
            )
        for label, change in self._find_changed_voices(asr, utterances, entries).items():
            raise DataError(
                f"The voice {label} has changed since {self.path} was recorded: {change}. Restore "
                f"the voice, or record again with the old model: {self.format_update_command(asr)}"
            )
        return entries

    def find_comparable(self, asr: ASR, utterances: Sequence[Utterance]) -> list[Entry | None]:
        """As `find`, but a reused id or a changed voice gives None."""
        if asr.label not in self.file.asrs:
            return [None] * len(utterances)
        entries, reused = self._match_entries(asr, utterances)
        excluded = {utterance for utterance, _ in reused}
        changed_voices = self._find_changed_voices(asr, utterances, entries)
        comparable = [
            None if utterance in excluded or utterance.voice in changed_voices else entry
            for utterance, entry in zip(utterances, entries, strict=True)
        ]
        if comparable.count(None) <= len(utterances) / 2:
            return comparable
        # With new ids or re-encoded audio, the references still show that it is the same data.
        unused: defaultdict[str | None, list[Entry]] = defaultdict(list)
        for entry in sorted(self.get_section(asr).utterances, key=lambda entry: -entry.model):
            unused[entry.reference].append(entry)
        by_text = [
            unused[u.text].pop() if unused[u.text] and not u.voice else None for u in utterances
        ]
        return by_text if by_text.count(None) < len(utterances) / 2 else comparable

    def require_entries(self, asr: ASR, utterances: Sequence[Utterance]) -> list[Entry]:
        entries = self.find_entries(asr, utterances)
        missing = [u for u, entry in zip(utterances, entries, strict=True) if entry is None]
        if not missing:
            return [entry for entry in entries if entry]
        section = self.get_section(asr)
        cause, flag = "They are new, or their audio has changed.", "--asr-update=new"
        if without_audio := [u for u in missing if not (u.voice or asr.get_audio_digest(u))]:
            cause = "They are new, or their ids have changed."
            if not all(u.has_id for u in without_audio):
                cause = (
                    "They are new, or their references have changed: a row with no id and no audio "
                    "is matched by its reference. An id column would let you correct references."
                )
        if not (any(entries) or section.voices) and all(u.voice for u in missing):
            raise DataError(
                f"{self.path} has only recordings for {asr.label}, and this run synthesizes its "
                "utterances. Give the recorded data with --asr-data, or add synthetic speech with "
                f"the old model: {self.format_update_command(asr)}"
            )
        if new_voices := sorted({u.voice for u in missing if u.voice} - section.voices.keys()):
            cause = (
                f"The voice has changed: this run speaks with {format_list(new_voices)}, and the "
                f"baseline has {format_list(sorted(section.voices)) or 'no synthetic speech'}."
            )
        if not (any(entries) or section.models[0].fingerprint):
            flag = "--asr-update"  # `new` would have nothing to identify the model by.
        raise DataError(
            f"{self.path} lacks {len(missing):,} of the "
            f"{format_count(len(utterances), 'utterance')} for {asr.label}: "
            f"{format_list([u.source_location for u in missing], 3)}. {cause} Add them with the "
            f"old model: {self.format_update_command(asr, flag)}"
        )

    def _match_entries(
        self, asr: ASR, utterances: Sequence[Utterance]
    ) -> tuple[list[Entry | None], list[_Match]]:
        """Also return the matches whose id now names another utterance."""
        recorded = self.get_section(asr).utterances
        by_audio: dict[str | None, dict[str, Entry]] = defaultdict(dict)
        by_id: dict[tuple[str | None, str], list[Entry]] = defaultdict(list)
        for entry in sorted(recorded, key=lambda entry: entry.model):
            by_id[entry.voice, entry.id].append(entry)
            if entry.audio:
                by_audio[entry.audio][entry.id] = entry

        def match_entry(query: Entry) -> Entry | None:
            if same_audio := by_audio.get(query.audio):
                return same_audio.get(query.id) or next(iter(same_audio.values()))
            # An id is sufficient only where one side has no audio digest.
            same_id = by_id.get((query.voice, query.id), ())
            matches = [entry for entry in same_id if not (entry.audio and query.audio)]
            return matches[0] if len(matches) == 1 else None

        queries = create_blank_entries(asr, utterances)
        entries = list(map(match_entry, queries))
        id_matches = [
            (utterance, entry)
            for utterance, query, entry in zip(utterances, queries, entries, strict=True)
            if entry and not (entry.audio and query.audio)
        ]
        return entries, _find_reused_ids(id_matches, recorded, asr.session.settings.language)

    def _find_changed_voices(
        self, asr: ASR, utterances: Sequence[Utterance], entries: Sequence[Entry | None]
    ) -> dict[str, str]:
        """Return a description of each change, by the voice's label."""
        by_voice: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)
        for utterance, entry in zip(utterances, entries, strict=True):
            audio = utterance.audio
            if entry and entry.spectral_fingerprint and isinstance(audio, SynthesizedAudio):
                is_same = is_same_spectrum(
                    entry.spectral_fingerprint, compute_spectral_fingerprint(audio.samples())
                )
                by_voice[audio.tts.label, get_redacted_spec(audio.tts)].append(is_same)
        changes = {}
        for (label, spec), matches in by_voice.items():
            recorded_spec = self.get_section(asr).voices.get(label)
            if recorded_spec != spec:
                changes[label] = f"it was {recorded_spec}, and is now {spec}"
            elif (count := matches.count(False)) > _MAX_CHANGED_AUDIO_FRACTION * len(matches):
                total = format_count(len(matches), "utterance")
                changes[label] = f"{count:,} of {total} sound different"
        return changes


def create_blank_entries(asr: ASR, utterances: Sequence[Utterance]) -> list[Entry]:
    """Return the entry that identifies each utterance, with an empty hypothesis."""
    entries = []
    by_id: dict[str, Utterance] = {}
    for utterance in utterances:
        reference = utterance.text if utterance.has_id else None
        if isinstance(audio := utterance.audio, PerturbedAudio):
            # By the perturbation's name, since its digest changes with library versions.
            (clean,) = create_blank_entries(asr, [utterance.replace(audio=audio.source)])
            suffix = f" under {audio.perturbation}"
            digest = clean.audio and clean.audio + suffix
            entries.append(replace(clean, id=clean.id + suffix, audio=digest))
        elif utterance.voice is not None:
            entries.append(Entry(utterance.text, "", voice=utterance.voice))
        elif digest := asr.get_audio_digest(utterance):
            entries.append(
                Entry(utterance.id if utterance.has_id else "", "", reference, digest[:32])
            )
        else:
            # A row number would identify another row once the data is edited.
            entry_id = utterance.id if utterance.has_id else utterance.text
            if (first := by_id.setdefault(entry_id, utterance)) is not utterance:
                raise DataError(
                    f"{first.source_location} and {utterance.source_location} are both known as "
                    f"{quote_text(entry_id)}, with no audio to distinguish them. Give the data a "
                    "column of distinct ids."
                )
            entries.append(Entry(entry_id, "", reference))
    return entries


def _find_reused_ids(
    matches: Sequence[_Match], recorded: Sequence[Entry], language: str
) -> list[_Match]:
    """Return the `matches` whose reference was replaced, as opposed to corrected."""
    # Not the run's normaliser, under which a change of case might be a change of every word.
    get_scorer = cache(lambda code: Scorer("default", code))

    @cache
    def split_words(text: str | None, code: str | None) -> tuple[str, ...]:
        return get_scorer(code or language).tokenize(text or "")

    changed = [
        (u, entry)
        for u, entry in matches
        if entry.reference not in (None, u.text)
        and split_words(entry.reference, u.language) != split_words(u.text, u.language)
    ]
    if not changed:
        return []
    ids_by_reference = defaultdict(set)
    for entry in recorded:
        if entry.reference is not None:
            ids_by_reference[split_words(entry.reference, None)].add(entry.id)
    matched_ids, changed_ids = ({entry.id for _, entry in pairs} for pairs in (matches, changed))

    @cache
    def has_moved(text: str) -> bool:
        """Whether another id had this reference, and no longer does."""
        ids = ids_by_reference.get(split_words(text, None), set())
        return bool(ids) and (not ids.isdisjoint(changed_ids) or ids.isdisjoint(matched_ids))

    def is_correction(utterance: Utterance, entry: Entry) -> bool:
        words, reference, hypothesis = (
            split_words(text, utterance.language)
            for text in (utterance.text, entry.reference, entry.hypothesis)
        )
        is_similar = any(
            Indel.normalized_similarity(words, other) >= _MIN_WORD_SIMILARITY
            or Levenshtein.normalized_similarity("".join(words), "".join(other))
            >= _MIN_CHARACTER_SIMILARITY
            for other in (reference, hypothesis)
        )
        return words == hypothesis or (is_similar and not has_moved(utterance.text))

    return [match for match in changed if not is_correction(*match)]


def compute_spectral_fingerprint(samples: Samples) -> tuple[int, ...]:
    """Return the duration in milliseconds, then each band's level in decibels below full scale."""
    power = np.abs(np.fft.rfft(samples.astype(float)) / len(samples)) ** 2
    bands = np.add.reduceat(power, _BAND_STARTS_HZ * len(samples) // SAMPLE_RATE)
    levels = -10 * np.log10(bands + _POWER_FLOOR)
    return round(1000 * len(samples) / SAMPLE_RATE), *(round(level) for level in levels)


def is_same_spectrum(recorded: Sequence[int], current: Sequence[int]) -> bool:
    """Whether two spectral fingerprints differ by no more than two machines' output would."""
    tolerances = [_LEVEL_TOLERANCE_DB] * len(_BAND_STARTS_HZ)
    duration_tolerance = _DURATION_TOLERANCE_MS + _DURATION_TOLERANCE_FRACTION * recorded[0]
    return len(recorded) == len(current) and bool(
        (np.abs(np.subtract(recorded, current)) <= [duration_tolerance, *tolerances]).all()
    )


def get_provenance(handle: Handle[Any]) -> Provenance:
    identity = dict(handle.description.identity or {})
    identity.pop(_LOCAL_PATH_KEY, None)
    options = {key.replace("_", "-"): value for key, value in handle.spec.options.items()}
    language = get_primary_language(handle.session.settings.language)
    # Libraries and devices differ between a laptop and CI, while the model is the same.
    model = identity.get("weights") or {k: v for k, v in identity.items() if k != _CODE_DIGEST_KEY}
    fingerprint = compute_cache_key(model, {**options, "device": None}, language)[:16]
    return Provenance(
        spec=get_redacted_spec(handle),
        fingerprint=fingerprint if identity else None,
        identity={key: _redact_secrets(handle, value) for key, value in identity.items()},
        options=options,
        language=language,
        libraries={"python": platform.python_version(), **get_library_versions("pytest-asrdiff")},
        date=datetime.now(UTC).date().isoformat(),
    )


def has_same_fingerprint(recorded: Provenance, current: Provenance) -> bool:
    return (
        recorded.fingerprint is not None
        and recorded.fingerprint == current.fingerprint
        and recorded.identity.get(_CODE_DIGEST_KEY)
        in (None, current.identity.get(_CODE_DIGEST_KEY))
    )


def get_redacted_spec(handle: Handle[Any]) -> str:
    return _redact_secrets(handle, handle.spec.body)


def _redact_secrets(handle: Handle[Any], text: str) -> str:
    """The file is committed, and a command may contain an API key."""
    if handle.spec.kind != "cmd":
        return text
    settings = copy.replace(handle.session.settings, asr=(handle.spec,), tts=(), tables={})
    return Redactor(settings, [], os.environ)(text)


@dataclass
class BaselineSource:
    """The transcripts that a baseline file holds under a candidate's label."""

    baseline: Baseline
    candidate: ASR
    session: Session
    label: str
    notes: list[str] = field(default_factory=list)

    def get_transcripts(self, utterances: Sequence[Utterance]) -> list[Transcript]:
        entries = self.baseline.require_entries(self.candidate, utterances)
        section = self.baseline.get_section(self.candidate)
        gated = {entry.key for entry in entries if not entry.voice}
        ungated = {entry.key for entry in section.utterances if not entry.voice} - gated
        if gated and ungated and not self.session.settings.limit:
            self.notes.append(
                f"The baseline has {format_count(len(ungated), 'utterance')} that this gate lacks."
            )
        models = [section.models[index] for index in sorted({entry.model for entry in entries})]
        if len(models) > 1:
            recordings = [f"{model.spec} on {model.date}" for model in models]
            self.notes.append(f"The baseline mixes recordings of {format_list(recordings)}.")
        return [entry.transcript for entry in entries]


class Comparand(NamedTuple):
    """What a candidate is compared with."""

    source: TranscriptSource
    name: str
    notes: Sequence[str] = ()
    """Filled in when `source` is read."""
    is_reported: bool = True
    """Whether its scores have a row of their own in the report."""
    to_update: Baseline | None = None
    """The baseline file, if this run records it."""


def open_comparand(baseline: object, candidate: ASR) -> Comparand:
    """`baseline` is a baseline file, or another ASR."""
    if isinstance(baseline, Baseline):
        source = BaselineSource(baseline, candidate, candidate.session, candidate.label)
        to_update = baseline if baseline.update else None
        return Comparand(
            source, baseline.path.name, source.notes, is_reported=False, to_update=to_update
        )
    baseline_asr = require_asr(baseline)
    return Comparand(baseline_asr, baseline_asr.label)


def get_run_baseline(session: Session) -> Baseline | None:
    return session.get_component(_open_run_baseline)


def _open_run_baseline(session: Session) -> Baseline | None:
    path, update = session.settings.baseline, session.settings.update
    return Baseline(path, update, session.sink.format_command) if path else None


def require_baseline(session: Session, path: Path | None = None) -> Baseline:
    """Return the run's baseline, or that at `path`. Only the run's is ever written."""
    baseline = get_run_baseline(session)
    if baseline and (path is None or path.resolve() == baseline.path.resolve()):
        return baseline
    if path is None:
        raise SettingError(
            "This test needs a baseline, and there is none. Pass --asr-baseline=FILE, or set "
            "`baseline` in [tool.asrdiff]."
        )
    return Baseline(path, None, session.sink.format_command)
