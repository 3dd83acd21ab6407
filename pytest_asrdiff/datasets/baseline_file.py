"""The baseline file: a model's raw transcripts and probe predictions, as reviewable JSON.

Users commit these files, so a change to a Struct here needs a migration.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pytest_asrdiff.errors import DataError
from pytest_asrdiff.filesystem import (
    lock_for_writing,
    read_text,
    remove_temporary_files,
    write_atomically,
)
from pytest_asrdiff.formatting import quote_text
from pytest_asrdiff.types import Transcript, Word

FORMAT = "pytest-asrdiff baseline"
VERSION = 2
"""Version 1 lacks `Entry.best`, `Entry.words`, `Section.history` and `BaselineFile.probes`."""

_NOT_A_BASELINE = (
    "this is not a baseline file. Give the JSON file that --asr-update wrote, or a new path for "
    "it. Recordings go in --asr-data."
)
_RESTORE = "Restore it from version control, or record a new file with --asr-update."

# Version 1 stored each probe among the ASRs, with its setup in the model's identity.
_V1_PROBE_LABEL = re.compile(
    r"(?P<asr>.*?) speechglue:(?P<task>.*?):"
    r"(?P<upstream>encoder|transcript|random|(?P<no_asr>fbank|text|phoneme))(?::(?P<voice>.*))?",
    re.DOTALL,
)
_V1_SETUP_KEYS = ("protocol", "steps", "voice", "text model", "training sample", "test sample")


class Provenance(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One recording of a model."""

    spec: str
    fingerprint: str | None
    """Equal only for the same weights and options. None if the backend has no identity."""
    identity: dict[str, str]
    options: dict[str, Any]
    language: str
    libraries: dict[str, str]
    date: str

    def equals_ignoring_date(self, other: Provenance) -> bool:
        return replace(self, date=other.date) == other


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    id: str
    """The utterance's id in the data, or its text if it is synthetic."""
    hypothesis: str = msgspec.field(name="heard")
    reference: str | None = msgspec.field(name="said", default=None)
    """Never scored: it detects an id that is reused for another utterance."""
    audio: str | None = None
    """A digest of the source file's bytes and the segment."""
    voice: str | None = None
    spectral_fingerprint: tuple[int, ...] | None = msgspec.field(name="sound", default=None)
    """Of synthetic speech. Unlike a digest, it tolerates rounding differences."""
    model: int = 0
    """An index into `Section.models`."""
    best: str | None = None
    """The hypothesis of the best model recorded so far, where that differs."""
    words: tuple[Word, ...] = ()

    @property
    def transcript(self) -> Transcript:
        return Transcript(self.hypothesis, self.words)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.voice or "", self.id, self.audio or ""


class HistoryRow(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One model on one data set, as it was scored when it was recorded."""

    date: str
    spec: str
    fingerprint: str | None
    set: str
    normalizer: str
    utterances: int
    words: int
    errors: int
    wer: float | None


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One ASR's transcripts."""

    models: list[Provenance]
    """Newest first. There are several only if a partial update left older entries."""
    voices: dict[str, str]
    """The spec of each voice, by label."""
    utterances: list[Entry]
    history: list[HistoryRow] = []
    """Oldest first."""


class ProbeKey(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    asr: str | None
    """None if the upstream depends on no ASR."""
    task: str
    upstream: str
    voice: str | None

    def __str__(self) -> str:
        asr, voice = self.asr and f" of {self.asr}", self.voice and f", voice {self.voice}"
        return f"{self.task} ({self.upstream}{asr or ''}{voice or ''})"


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    id: str
    """The test example's."""
    value: float
    best: float | None = None
    """The prediction of the best model recorded so far, where that differs."""


class ProbeSection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One probe's predictions on its test examples."""

    key: ProbeKey
    model: Provenance
    setup: dict[str, str]
    """What a candidate's probe must share with it to be paired."""
    predictions: list[Prediction]


class BaselineFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: str = FORMAT
    version: int = VERSION
    asrs: dict[str, Section] = {}
    probes: list[ProbeSection] = []

    @property
    def is_empty(self) -> bool:
        return not (self.asrs or self.probes)


class BaselineUpdate(msgspec.Struct, frozen=True):
    """What one check adds to the file. Each section has one model, whose history row is last."""

    asrs: dict[str, Section] = {}
    probes: list[ProbeSection] = []


class _Header(msgspec.Struct):
    format: object = None
    version: object = None


def read_baseline(path: Path) -> BaselineFile:
    """Return the file in the current format. An absent or blank file is empty."""
    name = f"--asr-baseline={path}"
    text = read_text(path, name) if path.exists() else ""
    if not text.strip():
        return BaselineFile()
    if FORMAT not in text:
        raise DataError(f"{name}: {_NOT_A_BASELINE}")
    if conflict := re.search("^<{7}", text, re.MULTILINE):
        line_number = text.count("\n", 0, conflict.start()) + 1
        raise DataError(f"{name}: line {line_number} starts a merge conflict. Resolve it.")
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise DataError(f"{name}: {_NOT_A_BASELINE}")
        if header.version not in range(1, VERSION + 1):
            raise DataError(
                f"{name}: its version is {header.version!r}, and this release reads up to "
                f"{VERSION}. Upgrade pytest-asrdiff."
            )
        file = msgspec.json.decode(text, type=BaselineFile)
    except msgspec.DecodeError as error:
        raise DataError(f"{name}: invalid baseline file ({error}). {_RESTORE}") from None
    for section in file.asrs.values():
        _validate_section(section, name)
    file = _migrate_probes(file)
    for probe in file.probes:
        if sum(other.key == probe.key for other in file.probes) > 1:
            raise DataError(f"{name}: the probe {probe.key} is listed twice. Keep one.")
        if len({p.id for p in probe.predictions}) < len(probe.predictions):
            raise DataError(f"{name}: the probe {probe.key} has a duplicate id. {_RESTORE}")
    return file


def _validate_section(section: Section, name: str) -> None:
    if not section.models:
        raise DataError(f"{name}: an ASR has no model. {_RESTORE}")
    hypotheses: dict[tuple[str, str, str], str] = {}
    for entry in section.utterances:
        if hypotheses.setdefault(entry.key, entry.hypothesis) != entry.hypothesis:
            raise DataError(f"{name}: {quote_text(entry.id)} has two transcripts. Keep one.")
        if not 0 <= entry.model < len(section.models):
            raise DataError(f"{name}: {quote_text(entry.id)} names an unknown model. {_RESTORE}")


def _migrate_probes(file: BaselineFile) -> BaselineFile:
    asrs, probes = {}, list(file.probes)
    for label, section in file.asrs.items():
        if not (match := _V1_PROBE_LABEL.fullmatch(label)):
            asrs[label] = section
            continue
        asr = None if match["no_asr"] else match["asr"]
        key = ProbeKey(asr, *match.group("task", "upstream", "voice"))
        identity = dict(section.models[0].identity)
        setup = {name: identity.pop(name, "") for name in _V1_SETUP_KEYS}
        # Older models' entries are of another sample. The gate reports any that is left out.
        predictions = {}
        for entry in section.utterances:
            with suppress(ValueError):
                if entry.model == 0 and math.isfinite(value := float(entry.hypothesis)):
                    best = float(entry.best) if entry.best else None
                    predictions[entry.id] = Prediction(entry.id, value, best)
        model = replace(section.models[0], identity=identity)
        probes.append(ProbeSection(key, model, setup, list(predictions.values())))
    return replace(file, asrs=asrs, probes=probes)


def write_baseline(path: Path, file: BaselineFile) -> None:
    """Write one utterance or prediction per line, so that diffs are readable."""
    asrs = ",\n".join(
        f'  {_encode_line(label)}: {{\n   "models": {_encode_list(section.models)},\n'
        f'   "history": {_encode_list(section.history)},\n'
        f'   "voices": {_encode_line(section.voices)},\n'
        f'   "utterances": {_encode_list(section.utterances)}\n  }}'
        for label, section in sorted(file.asrs.items())
    )
    probes = ",\n".join(
        f'  {{\n   "key": {_encode_line(probe.key)},\n'
        f'   "model": {_encode_line(probe.model)},\n'
        f'   "setup": {_encode_line(probe.setup)},\n'
        f'   "predictions": {_encode_list(probe.predictions)}\n  }}'
        for probe in sorted(file.probes, key=lambda probe: repr(probe.key))
    )
    parts = [f'"format": "{FORMAT}"', f'"version": {VERSION}', f'"asrs": {{\n{asrs}\n }}']
    if probes:
        parts.append(f'"probes": [\n{probes}\n ]')
    text = "{\n " + ",\n ".join(parts) + "\n}\n"
    write_atomically(path.resolve(), text.encode(), durable=True)


def _encode_line(value: object) -> str:
    encoded = msgspec.json.encode(value, order="deterministic")
    return msgspec.json.format(encoded, indent=0).decode()


def _encode_list(values: Sequence[object]) -> str:
    return "[" + ",".join(f"\n    {_encode_line(value)}" for value in values) + "\n   ]"


def update_baseline(path: Path, updates: Iterable[BaselineUpdate], *, only_new: bool) -> int:
    """Merge `updates` into the file. Return the number of entries that were added or changed."""
    sections: defaultdict[str, list[Section]] = defaultdict(list)
    probe_sections: defaultdict[ProbeKey, list[ProbeSection]] = defaultdict(list)
    for update in updates:
        for label, section in update.asrs.items():
            sections[label].append(section)
        for probe in update.probes:
            probe_sections[probe.key].append(probe)
    try:
        with lock_for_writing(path):
            remove_temporary_files(path.resolve())
            # Read under the lock, since a concurrent run may have added another ASR.
            stored = read_baseline(path)
            asrs, probes = dict(stored.asrs), {probe.key: probe for probe in stored.probes}
            changed_count = 0
            for label, parts in sections.items():
                stored_section = asrs.get(label, Section([], {}, []))
                combined = _combine_sections(label, parts)
                asrs[label], count = _merge_section(stored_section, combined, only_new=only_new)
                changed_count += count
            for key, probe_parts in probe_sections.items():
                if not (only_new and key in probes):
                    probes[key], count = _merge_probe(probes.get(key), probe_parts)
                    changed_count += count
            if (asrs, list(probes.values())) != (stored.asrs, stored.probes):
                write_baseline(path, BaselineFile(asrs=asrs, probes=list(probes.values())))
            return changed_count
    except OSError as error:
        raise DataError(
            f"--asr-baseline={path}: can't be written ({error.strerror}), and is left as it was. "
            "Free some space, or give a writable path."
        ) from error


def _combine_sections(label: str, parts: Sequence[Section]) -> Section:
    """Combine what several tests recorded, in an order that doesn't depend on theirs."""
    model = max((part.models[0] for part in parts), key=lambda model: model.date)
    entries: dict[tuple[str, str, str], Entry] = {}
    for part in parts:
        if not part.models[0].equals_ignoring_date(model):
            raise DataError(
                f"{model.spec} and {part.models[0].spec} were both recorded as {label!r}. "
                "Give each its own label."
            )
        for entry in part.utterances:
            if entries.setdefault(entry.key, entry).hypothesis != entry.hypothesis:
                raise DataError(
                    f"Two different utterances of {label!r} have the id {quote_text(entry.id)}, "
                    "and no audio to distinguish them. Give them distinct ids, or separate "
                    "baselines."
                )
            if entry.best is not None:
                entries[entry.key] = entry
    voices = {voice: spec for part in parts for voice, spec in part.voices.items()}
    rows = {(row is part.history[-1], repr(row)): row for part in parts for row in part.history}
    return Section([model], voices, list(entries.values()), [rows[key] for key in sorted(rows)])


def _merge_section(stored: Section, update: Section, *, only_new: bool) -> tuple[Section, int]:
    """No entry is ever dropped. Recording the same model again changes nothing, even the date."""
    (model,), models, history, voices = update.models, stored.models, stored.history, update.voices
    kept, added = ({entry.key: entry for entry in part.utterances} for part in (stored, update))
    changed_count = sum(
        key not in kept or kept[key].transcript != entry.transcript for key, entry in added.items()
    )
    is_identified = model.fingerprint is not None or not changed_count
    if only_new and models:
        added = {key: entry for key, entry in added.items() if key not in kept}
        voices, changed_count = voices | stored.voices, len(added)
    elif not (models and is_identified and models[0].equals_ignoring_date(model)):
        models = [model, *models]
        kept = {key: replace(entry, model=entry.model + 1) for key, entry in kept.items()}
    if changed_count or models is not stored.models:
        history = history + update.history
    entries = [entry for _, entry in sorted((kept | added).items())]
    used_indices = sorted({0, *(entry.model for entry in entries)})
    entries = [replace(entry, model=used_indices.index(entry.model)) for entry in entries]
    models = [models[index] for index in used_indices]
    return Section(models, stored.voices | voices, entries, history), changed_count


def _merge_probe(
    stored: ProbeSection | None, parts: Sequence[ProbeSection]
) -> tuple[ProbeSection, int]:
    """A probe is replaced whole, since its predictions come from one trained head."""
    probe = max(parts, key=lambda part: (part.model.date, repr(part.predictions)))

    def get_values(section: ProbeSection) -> set[tuple[str, float]]:
        return {(prediction.id, prediction.value) for prediction in section.predictions}

    def is_same_probe(other: ProbeSection) -> bool:
        is_same_model = other.model.equals_ignoring_date(probe.model)
        return is_same_model and (other.setup, get_values(other)) == (probe.setup, values)

    values = get_values(probe)
    if not all(map(is_same_probe, parts)):
        raise DataError(
            f"The probe {probe.key} was recorded twice, with different models or setups. Give "
            "each its own task name or ASR label."
        )
    if stored and is_same_probe(stored):
        return stored, 0
    return probe, len(values - get_values(stored) if stored else values)
