"""Phrases that a user has pinned: each must be recognised, unless the baseline failed it too."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from textwrap import indent

from pytest_asrdiff.checks.base import Check, Result
from pytest_asrdiff.checks.baseline import (
    Baseline,
    get_provenance,
    get_run_baseline,
    has_same_fingerprint,
)
from pytest_asrdiff.checks.baseline_update import record_utterances
from pytest_asrdiff.checks.evaluation import format_score
from pytest_asrdiff.checks.sections import Rows
from pytest_asrdiff.datasets.baseline_file import BaselineUpdate
from pytest_asrdiff.datasets.phrases import Phrase
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.formatting import quote_text
from pytest_asrdiff.metrics.scoring import Score
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.types import Utterance


@dataclass(frozen=True, kw_only=True, repr=False)
class PhraseResult(Result):
    check = "phrase"


def check_phrase(
    asr: ASR, utterance: Utterance, phrase: Phrase, baseline: Baseline | None
) -> PhraseResult:
    """`utterance` is the phrase's recording, or its synthetic speech."""
    name = quote_text(phrase.text)

    def score_closest_spelling(hypothesis: str) -> Score:
        scores = [asr.session.score(s, hypothesis, utterance.language) for s in phrase.spellings]
        if not all(score.words for score in scores):
            raise DataError(
                f"--asr-phrases: {name}, or a spelling of it, has no words once normalised, so "
                "silence would pass. Reword it, or change --asr-normalizer."
            )
        return min(scores, key=lambda score: score.errors)

    score = score_closest_spelling(asr.transcribe(utterance))
    recorded, rows = None, Rows()
    if baseline and baseline.update:
        recorded, update = _record_phrase(asr, utterance, score, baseline)
        rows.append(update)
    elif baseline and (entry := baseline.find_entries(asr, [utterance])[0]):
        recorded = entry.hypothesis
    has_baseline_failed = recorded is not None and score_closest_spelling(recorded).errors > 0
    notes = []
    if score.errors:
        history = ", as its baseline did" if has_baseline_failed else ", which its baseline passed"
        message = (
            f"{asr.label} failed the pinned phrase {name}{'' if recorded is None else history}.\n"
            f"{indent(format_score(score, utterance), '  ')}"
        )
    elif has_baseline_failed:
        message = f"Fixed: {asr.label} now recognises {name}, which its baseline failed."
        notes.append(message)
    else:
        message = f"{asr.label} recognised {name}."
    return PhraseResult(
        verdict="fail" if score.errors else "pass",
        message=message,
        reason="over_limit" if score.errors else "within_limit",
        rows=rows,
        notes=notes,
        satisfied_options=frozenset({"phrases", "baseline"} if rows else {"phrases"}),
        expected_failure=has_baseline_failed and score.errors > 0,
    )


def _record_phrase(
    asr: ASR, utterance: Utterance, score: Score, baseline: Baseline
) -> tuple[str | None, BaselineUpdate]:
    """Return the hypothesis that the file will hold, if any, and the update."""
    if baseline.is_appending(asr):
        if entry := baseline.find_entries(asr, [utterance])[0]:
            return entry.hypothesis, BaselineUpdate()
        # A recorded failure is excused from then on, and other utterances say nothing about it.
        if not has_same_fingerprint(baseline.get_section(asr).models[0], get_provenance(asr)):
            if not score.errors:
                return None, BaselineUpdate()  # With no entry, it must be recognised all the same.
            raise SettingError(
                f"--asr-update=new: {asr.spec.body} transcribes the new phrase "
                f"{quote_text(score.reference)} as {quote_text(score.hypothesis)}, and no weights "
                f"or `version` show that it is the model that {baseline.path} was recorded with. "
                "If you are sure, record the failure with the old model: "
                f"{baseline.format_update_command(asr)}"
            )
    section, (transcript,) = record_utterances(asr, [utterance], baseline)
    return transcript.text, BaselineUpdate({asr.label: section})


def test_phrase(session: Session, asr: ASR, tts: TTS, phrase: Phrase) -> Iterator[Result]:
    yield check_phrase(asr, tts(phrase.tts_text), phrase, get_run_baseline(session))


def test_phrase_recording(session: Session, asr: ASR, phrase: Phrase) -> Iterator[Result]:
    assert phrase.recording is not None
    yield check_phrase(asr, phrase.recording, phrase, get_run_baseline(session))


def _create_check(test: Callable[..., Iterator[Result]], *, has_recording: bool) -> Check:
    def list_cases(session: Session) -> list[tuple[str, Phrase]]:
        # Only characters that -k accepts.
        return [
            (re.sub(r"\W+", "_", phrase.text).strip("_")[:60], phrase)
            for phrase in session.phrases
            if (phrase.recording is not None) == has_recording
        ]

    return Check(
        test=test,
        is_enabled=list_cases,
        parametrize=lambda session: {"phrase": list_cases(session)},
        options=("phrases",),
    )


CHECK = _create_check(test_phrase, has_recording=False)
RECORDING_CHECK = _create_check(test_phrase_recording, has_recording=True)
