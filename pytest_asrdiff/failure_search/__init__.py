"""The hunt: a search, within a time budget, for words that an ASR gets wrong in two voices."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import msgspec

from pytest_asrdiff.audio.files import FileAudio
from pytest_asrdiff.checks.base import Check, Result, record_result, require_pass
from pytest_asrdiff.checks.differential import (
    SINGLE_ASR_MESSAGE,
    explain_missing_asr,
    require_distinct_labels,
)
from pytest_asrdiff.checks.evaluation import Evaluation, require_asr, score_transcripts
from pytest_asrdiff.checks.findings import Finding
from pytest_asrdiff.checks.sections import Block, Caption, Rows, RowType, Section, Table, Verdict
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.datasets.corpus import check_synthesizable, load_full_corpus
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.failure_search.prediction import Checkpoint, CheckpointFile
from pytest_asrdiff.failure_search.queries import (
    Budget,
    BudgetExhausted,
    get_likeliest_tag,
    is_valid_word,
)
from pytest_asrdiff.failure_search.search import HUNT, Search, build_export_files, write_export
from pytest_asrdiff.formatting import format_count, quote_text
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.stats.sampling import shuffle_indices
from pytest_asrdiff.text_transforms.lexicon import get_lemmas
from pytest_asrdiff.types import Transcript, Utterance

__tracebackhide__ = True

_MAX_FINDINGS_SHOWN = 10


class Hunt(msgspec.Struct, frozen=True):
    """One ASR's result of a hunt. Its findings have the origin `hunt`."""

    asr: str
    words: tuple[str, ...]
    """The distinct words that it misses in two voices, earlier hunts' included."""
    texts: int
    texts_in_all: int
    """Including those of the earlier hunts that this one resumed."""
    seconds: float
    ended: str
    """`out of time`, `out of texts` or `interrupted`."""


@dataclass(frozen=True, kw_only=True, repr=False)
class HuntResult(Result):
    check = "hunt"

    @property
    def findings(self) -> list[Finding]:
        return self.rows.select(Finding)

    @property
    def causes(self) -> dict[tuple[str, str], list[Finding]]:
        """The findings by their reference words and hypothesis words."""
        causes = defaultdict(list)
        for finding in self.findings:
            causes[" ".join(finding.words), " ".join(finding.heard_as)].append(finding)
        return dict(causes)

    @property
    def words(self) -> dict[str, tuple[str, ...]]:
        """The distinct words that each ASR misses."""
        return {row.asr: row.words for row in self.rows.select(Hunt)}

    @property
    def interrupted(self) -> bool:
        return self.rows.select(Hunt)[0].ended == "interrupted"

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write an audiofolder data set, and phrases.txt, into the new directory `folder`."""
        write_export(self.findings, Path(folder))


def check_hunt(
    asrs: Iterable[ASR],
    tts: TTS,
    sentences: Sequence[str],
    seconds: float,
    clock: Callable[[], float] = time.monotonic,
) -> HuntResult:
    """Ctrl-C ends it with what it has: see `interrupted`."""
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise SettingError(f"seconds={seconds!r}: expected a time over 0, such as 300.")
    asrs, voices = prepare_models(asrs, tts)
    session, file = tts.session, CheckpointFile(asrs, voices, sentences)
    budget, seed = Budget(seconds, clock), session.settings.seed
    search, ended = Search(asrs, voices, file.checkpoint, budget), "out of texts"
    try:
        with session.progress.show_count("Hunting", math.ceil(seconds), "s") as advance:
            shown, shuffled = 0, [sentences[index] for index in shuffle_indices(sentences, seed)]
            for _ in search.run_batches(shuffled, is_fingerprinted=file.is_fingerprinted):
                if shown < budget.elapsed_seconds:
                    file.save_checkpoint()
                while shown < min(budget.elapsed_seconds, seconds):
                    shown += 1
                    advance()
    except BudgetExhausted:
        ended = "out of time"
    except KeyboardInterrupt:
        ended = "interrupted"
    finally:
        file.save_checkpoint()
    tried = len(search.tried_texts), len(file.checkpoint.tried_texts)
    rows = [
        Hunt(asr, tuple(sorted(words)), *tried, budget.elapsed_seconds, ended)
        for asr, words in search.failures.words.items()
    ]
    verdict, message = _decide_hunt(
        rows, search.failures.findings, file.checkpoint, len(search.unchecked_texts)
    )
    return HuntResult(
        verdict=verdict,
        message=message,
        reason="measured" if verdict == "pass" else "insufficient_data",
        rows=Rows([*search.failures.findings, *rows]),
        evidence=list(_evaluate_findings(session, search.failures.findings)),
        limit="none",
    )


def prepare_models(selected: Iterable[ASR], tts: TTS) -> tuple[list[ASR], tuple[TTS, TTS]]:
    """Validate the ASRs and voices, and load them. Loading is not charged to the budget."""
    asrs = [
        require_asr(asr) for asr in (selected if isinstance(selected, Iterable) else [selected])
    ]
    if len(asrs) < 2:
        raise SettingError(SINGLE_ASR_MESSAGE)
    require_distinct_labels(asrs)
    session = tts.session
    if not session.settings.is_english:
        raise SettingError(
            f"--asr-language={session.settings.language}: the hunt knows English words only. "
            "Compare the ASRs with test_differential."
        )
    second = session.get_second_voice(tts)
    if second is None:
        raise SettingError(
            "A hunt keeps what a second voice confirms. Name one: --asr-second-voice."
        )
    for asr in asrs:
        asr.require_model()
    for handle in (*asrs, tts, second):
        handle.load()
    import_module("scipy.optimize"), import_module("scipy.sparse")
    get_lemmas("warm"), is_valid_word("warm"), get_likeliest_tag("warm")
    session.score("Warm up at 10:30.", "warm up", None)
    return asrs, (tts, second)


def _decide_hunt(
    rows: list[Hunt], findings: list[Finding], checkpoint: Checkpoint, unchecked: int
) -> tuple[Verdict, str]:
    first = rows[0]
    word_counts = ", ".join(f"{format_count(len(row.words), 'word')} for {row.asr}" for row in rows)
    lines = [
        f"Tried {format_count(first.texts, 'text')} in {first.seconds:,.0f} s ({first.ended}), and "
        f"{first.texts_in_all:,} in all. Confirmed: {word_counts}."
    ]
    for finding in findings[:_MAX_FINDINGS_SHOWN]:
        reference, hypothesis = (
            quote_text(" ".join(words)) for words in (finding.words, finding.heard_as)
        )
        lines.append(f"  {finding.asr}: {reference} -> {hypothesis} in {quote_text(finding.text)}")
    if unchecked:
        lines.append(f"There was no time to recheck {format_count(unchecked, 'earlier finding')}.")
    if explanation := _explain_inconclusive(rows, checkpoint):
        return "inconclusive", "\n".join([*lines, explanation])
    return "pass", "\n".join(lines)


def _explain_inconclusive(rows: list[Hunt], checkpoint: Checkpoint) -> str | None:
    if not rows[0].texts_in_all:
        return "Nothing was tried. Give it more time, and sentences of English words."
    if unqueried := [row.asr for row in rows if row.asr not in checkpoint.accuracy_margins[0]]:
        return f"There was no time to ask {', '.join(unqueried)}. Give it more."
    # An ASR that misses most words can't corroborate, so a lack of findings means nothing.
    for voice, margins in zip(("first", "second"), checkpoint.accuracy_margins, strict=True):
        failing = [asr for asr, margin in margins.items() if margin < 0]
        if len(rows) - len(failing) < 2:
            return (
                f"{', '.join(failing)} recognised under half of the {voice} voice's words, and "
                "can't corroborate. Check the audio."
            )
    return None


def hunt(
    asrs: Iterable[ASR],
    tts: TTS,
    texts: Iterable[str] | None = None,
    *,
    seconds: float | None = None,
) -> HuntResult:
    """Search `texts` for words that one ASR misses and another recognises, in two voices.

    Findings fail nothing: assert on the result.

    Args:
        asrs: Two or more ASRs that run a model.
        tts: The first voice. The second is that of --asr-second-voice.
        texts: English sentences. The default is the whole corpus.
        seconds: The time budget. The default is --asr-hunt.
    """
    settings = get_session().settings
    budget = settings.hunt if seconds is None else seconds
    if budget is None:
        raise SettingError("A hunt needs a budget. Give seconds=60, or pass --asr-hunt=60.")
    if not isinstance(tts, TTS):
        raise SettingError(f"{tts!r:.80} is not a voice. Use the `tts` fixture, or load_tts().")
    sentences = load_full_corpus(settings) if texts is None else list(texts)
    if isinstance(texts, str) or not all(isinstance(text, str) for text in sentences):
        raise SettingError(f"texts={texts!r:.80}: expected a list of sentences.")
    for text in sentences:
        check_synthesizable(text, "hunt")
    result = check_hunt(asrs, tts, sentences, budget)
    result = record_result(
        replace(result, satisfied_options=frozenset({"hunt"} if seconds is None else ()))
    )
    if result.interrupted:
        raise KeyboardInterrupt
    return require_pass(result)


def _evaluate_findings(session: Session, findings: Iterable[Finding]) -> Iterator[Evaluation]:
    for finding in findings:
        audio = FileAudio(finding.audio) if finding.audio else None
        utterance = Utterance(
            id=finding.text,
            text=finding.text,
            audio=audio,
            dataset=HUNT,
            source_location=finding.clip,
        )
        for asr, text in ((finding.asr, finding.heard), *finding.others_heard):
            yield score_transcripts(session, asr, [utterance], [Transcript(text)])


def test_hunt(session: Session, asrs: Sequence[ASR], voices: Sequence[TTS]) -> Iterable[Result]:
    hunt(asrs, voices[0])  # It records its result, also when it is interrupted.
    return ()


def _render_section(rows: Rows) -> Iterator[Block]:
    hunts = rows.select(Hunt)
    yield Table(
        "Hunts",
        ("ASR", "words confirmed by the hunt", "texts tried", "in all hunts", "ended"),
        [
            (
                r.asr,
                f"{len(r.words):,}",
                f"{r.texts:,} in {r.seconds:,.0f} s",
                f"{r.texts_in_all:,}",
                r.ended,
            )
            for r in hunts
        ],
    )
    if hunts or any(finding.origin == HUNT for finding in rows.select(Finding)):
        yield Caption(
            "Hunted findings are a biased sample: the hunt looks where an ASR is likely to fail, "
            "so they say what fails and not how often. They count in no WER."
        )


def _export_findings(rows: Rows, settings: Settings) -> dict[str, bytes]:
    findings = (finding for finding in rows.select(Finding) if finding.origin == HUNT)
    files = build_export_files(findings, audio=settings.report_clips > 0)
    return {f"hunt/{name}": content for name, content in files.items()}


CHECK = Check(
    test=test_hunt,
    is_enabled=lambda session: session.settings.hunt,
    options=("hunt",),
    explain_missing=explain_missing_asr,
    section=Section(
        "hunt",
        "Hunt",
        _render_section,
        [RowType("hunts", Hunt, junit_name=lambda row: (row.asr, "hunt"))],
        order=35,
        export=_export_findings,
    ),
)
