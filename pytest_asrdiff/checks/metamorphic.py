"""The metamorphic check, and ASDF's experiment, which is its built-in test.

After a sentence is transformed, the change must be recognised, and so must the unchanged words that
were recognised in the source. ASDF transforms the failed texts at their misrecognised words.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import nlargest
from itertools import groupby, islice, takewhile
from textwrap import indent
from typing import Any

import msgspec

from pytest_asrdiff.checks.base import Check, Names, Result, rank_verdict, validate_rate
from pytest_asrdiff.checks.evaluation import (
    Evaluation,
    as_list,
    assign_indices,
    evaluate_source,
    judge_sentences,
    require_asr,
    require_words,
)
from pytest_asrdiff.checks.findings import count_corroborated_errors, list_findings
from pytest_asrdiff.checks.invariance import (
    LOW_RECALL_NOTE,
    describe_low_recall,
    is_low_recall_tolerated,
)
from pytest_asrdiff.checks.limits import (
    UNENFORCED_NOTE,
    compare_estimate,
    explain_missing_model,
    get_limit,
    runs_beside_gate,
)
from pytest_asrdiff.checks.sections import (
    MAX_CHART_SERIES,
    BarChart,
    Block,
    Rows,
    RowType,
    Section,
    Summary,
    Table,
)
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.datasets.corpus import Corpus
from pytest_asrdiff.errors import DataError, SettingError
from pytest_asrdiff.formatting import escape_controls, format_count, quote_text
from pytest_asrdiff.metrics.alignment import Alignment
from pytest_asrdiff.metrics.phonemes import get_phonemes
from pytest_asrdiff.metrics.scoring import Score
from pytest_asrdiff.runtime import rewriting
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.runtime.tts import TTS
from pytest_asrdiff.stats.jackknife import Estimate, estimate_rate
from pytest_asrdiff.stats.sampling import shuffle_indices
from pytest_asrdiff.text_transforms.base import Case
from pytest_asrdiff.types import Utterance

TRANSFORMED_DATASET = "transformed"
"""The data set of the follow-ups."""
_MAX_CASES_SHOWN = 3
# Per text and transformation, so that one badly recognised text does not use all the follow-ups.
_MAX_TARGETED_CASES = 2
_MAX_ROUNDS = 4
_MIN_FOLLOW_UPS = 30
_MAX_PHONEMES_LISTED, _MAX_PHONEMES_CHARTED = 4, 10
_MIN_PHONEME_COUNT = 20
_PHONEME_PSEUDOCOUNT = 10


class Relation(msgspec.Struct, frozen=True):
    """One ASR's hypotheses for a sentence and its transformation."""

    asr: str
    voice: str
    transformation: str
    source: str
    follow_up: str
    source_heard: str
    follow_up_heard: str
    kept: int
    """The number of unchanged words that were recognised in the source."""
    broken: tuple[str, ...]
    """Those of them that were not recognised in the follow-up."""
    missed: tuple[str, ...]
    """Changed words that were not recognised, and removed words that were still transcribed."""
    audio: str | None


class AsdfMetrics(msgspec.Struct, frozen=True):
    """ASDF's ten, under its names. A text has failed when some ASRs, not all, matched it."""

    voice: str
    total_corpus_text: int
    total_corpus_failed_text: int
    total_corpus_failed_cases: int
    corpus_failed_text_percentage: float
    corpus_failed_cases_percentage: float
    total_transformed_text: int
    total_transformed_failed_text: int
    total_transformed_failed_cases: int
    transformed_failed_text_percentage: float | None
    transformed_failed_cases_percentage: float | None


class TransformationYield(msgspec.Struct, frozen=True):
    """The outcome of applying one transformation to the failed texts."""

    voice: str
    transformation: str
    tried: int
    applied: int
    texts: int
    """The number of follow-ups that were synthesized."""
    failed_texts: int
    failed_cases: int
    new_failures: int
    """Failed cases with an error on a word that the ASR had not missed in the source."""


class PhonemeRate(msgspec.Struct, frozen=True):
    """A phoneme's occurrences in the references (`said`), and in misrecognised words (`missed`)."""

    asr: str
    voice: str
    set: str
    phoneme: str
    said: int
    missed: int
    rate: float


@dataclass(frozen=True, kw_only=True, repr=False)
class MetamorphicResult(Result):
    check = "metamorphic"

    @property
    def relations(self) -> list[Relation]:
        return self.rows.select(Relation)


def check_metamorphic(
    asr: ASR,
    tts: TTS,
    cases: Case | Iterable[Case],
    *,
    max_broken: float | None,
    max_missed: float | None,
) -> MetamorphicResult:
    validate_rate("max_broken", max_broken)
    validate_rate("max_missed", max_missed)
    require_asr(asr)
    if not isinstance(tts, TTS):
        raise SettingError(f"{tts!r:.80} is not a voice. Use the `tts` fixture, or load_tts().")
    cases = _as_cases(cases)
    sources = evaluate_source(asr, tts.speak_all(case.source for case in cases))
    follow_ups = evaluate_source(asr, _synthesize_follow_ups(tts, cases))
    result = _judge_cases(cases, sources, follow_ups, max_broken, max_missed)
    return replace(result, evaluations=[sources, follow_ups])


def _as_cases(value: Case | Iterable[Case]) -> list[Case]:
    cases = as_list(value)
    for case in cases:
        if not isinstance(case, Case):
            raise SettingError(
                f"{case!r:.80} is not a case. Draw one from strategies.transformed(), or create "
                "one with a function of `transform`."
            )
    if not cases:
        raise DataError(
            "There are no cases to measure: the transformation does not apply to that text. "
            "Pass another text."
        )
    return cases


def _synthesize_follow_ups(tts: TTS, cases: Sequence[Case]) -> list[Utterance]:
    utterances = tts.speak_all(case.follow_up for case in cases)
    return [utterance.replace(dataset=TRANSFORMED_DATASET) for utterance in utterances]


def _judge_cases(
    cases: Sequence[Case],
    sources: Evaluation,
    follow_ups: Evaluation,
    max_broken: float | None,
    max_missed: float | None,
) -> MetamorphicResult:
    """`sources` and `follow_ups` have one utterance for each case."""
    require_words(sources)
    relations = [_build_relation(case, sources, follow_ups, i) for i, case in enumerate(cases)]
    build_result = partial(MetamorphicResult.from_cause, rows=Rows(relations))
    if message := describe_low_recall(sources):
        if is_low_recall_tolerated(sources, max_broken):
            return build_result(None, [LOW_RECALL_NOTE, message], has_limit=False)
        return build_result("unrecognized_speech", [message])
    kept = sum(relation.kept for relation in relations)
    broken = sum(len(relation.broken) for relation in relations)
    missed = sum(bool(relation.missed) for relation in relations)
    status = compare_estimate(_estimate_broken_rate(relations), max_broken) if kept else None
    exceeds_broken = status == "exceeded"
    exceeds_missed = max_missed is not None and missed / len(cases) > max_missed
    lines = [
        f"{sources.asr} lost {_format_fraction(broken, kept, 'unchanged word', max_broken)} that "
        f"it recognised in the source, and missed "
        f"{_format_fraction(missed, len(cases), 'change', max_missed)}."
    ]
    if exceeds_broken or exceeds_missed:
        weights = [
            exceeds_broken * len(r.broken) + exceeds_missed * len(r.missed) for r in relations
        ]
        for index in nlargest(_MAX_CASES_SHOWN, range(len(cases)), key=weights.__getitem__):
            if weights[index]:
                lines += [
                    f"\n{_format_violation(relations[index])}",
                    indent(f"source: {sources.format_utterance(index)}", "  "),
                    indent(f"follow-up: {follow_ups.format_utterance(index)}", "  "),
                ]
        return build_result("over_limit", lines)
    if not kept and max_missed is None:
        message = "No unchanged word was recognised, so nothing was compared. Add sentences."
        return build_result("unrecognized_speech", [message, *lines])
    has_limit = status == "within" or max_missed is not None
    if not has_limit and max_broken is not None:
        lines.append(UNENFORCED_NOTE)
    return build_result(None, lines, has_limit=has_limit)


def _estimate_broken_rate(relations: Sequence[Relation]) -> Estimate:
    """The cluster is the source sentence."""
    return estimate_rate(
        [len(relation.broken) for relation in relations],
        [relation.kept for relation in relations],
        assign_indices(relation.source for relation in relations),
    )


def _format_fraction(count: int, total: int, noun: str, limit: float | None) -> str:
    rate = f" ({count / total:.1%}; the limit is {limit:.1%})" if limit and total else ""
    return f"{count:,} of {format_count(total, noun)}{rate}"


def _format_violation(relation: Relation) -> str:
    errors = {"no longer recognised": relation.broken, "change missed": relation.missed}
    parts = (f"{name}: {quote_text(' '.join(words))}" for name, words in errors.items() if words)
    return "; ".join([escape_controls(relation.transformation), *parts])


def _build_relation(
    case: Case, sources: Evaluation, follow_ups: Evaluation, index: int
) -> Relation:
    source, follow_up = sources.scores[index], follow_ups.scores[index]
    words = follow_up.reference_words
    source_errors, follow_up_errors = source.get_missed_indices(), follow_up.get_missed_indices()
    # `kept` and `changed` are indices into `words`.
    if case.keeps_source:
        edits = Alignment(source.reference_words, words)
        removed_words = {step.reference for step in edits if step.op == "delete"}
        steps = list(enumerate(step for step in edits if step.op != "delete"))
        kept = [i for i, step in steps if step.op == "equal" and step.position not in source_errors]
        changed = [i for i, step in steps if step.op != "equal"]
    else:
        kept, removed_words = [], set()
        changed = [i for i, word in enumerate(words) if word in case.changed] or [
            *range(len(words))
        ]
    insertions = (step.hypothesis for step in follow_up.alignment if step.op == "insert")
    missed = [words[i] for i in changed if i in follow_up_errors]
    missed += [word for word in insertions if word in removed_words]
    utterance = follow_ups.utterances[index]
    assert utterance.audio is not None and utterance.voice is not None
    return Relation(
        asr=sources.asr,
        voice=utterance.voice,
        transformation=case.transformation,
        source=case.source,
        follow_up=case.follow_up,
        source_heard=source.hypothesis,
        follow_up_heard=follow_up.hypothesis,
        kept=len(kept),
        broken=tuple(words[i] for i in kept if i in follow_up_errors),
        missed=tuple(missed),
        audio=str(utterance.audio.path),
    )


def check_follow_ups(
    asrs: Sequence[ASR],
    tts: TTS,
    texts: Iterable[str],
    *,
    round_size: int | None,
    max_broken: float | None,
    confirm: bool = True,
) -> MetamorphicResult:
    """Test `round_size` follow-ups per round, starting with those of the failed texts.

    With `round_size=None`, test all those of the failed texts and no others, as ASDF does.
    """
    utterances = tts.speak_all(texts)
    corpus = [evaluate_source(asr, utterances) for asr in asrs]
    require_words(corpus[0])
    corpus_failures = _count_failed_cases(corpus)
    attempts: defaultdict[str, list[bool]] = defaultdict(list)
    candidates = _generate_cases(tts.session, corpus, corpus_failures, attempts)
    if round_size is None:
        candidates = takewhile(lambda candidate: corpus_failures[candidate[0]], candidates)
    selected: list[tuple[int, Case]] = []
    for _ in range(_MAX_ROUNDS):
        selected += islice(candidates, round_size)
        rewriting.unload_model(tts.session)
        if not selected:
            message = "No transformation applies to these texts. Use complete sentences."
            return MetamorphicResult.from_cause("insufficient_data", [message])
        source_indices, cases = zip(*selected, strict=True)
        utterances = _synthesize_follow_ups(tts, cases)
        follow_ups = [evaluate_source(asr, utterances) for asr in asrs]
        pairs = list(zip((e.select(source_indices) for e in corpus), follow_ups, strict=True))
        results = [_judge_cases(cases, *pair, max_broken, None) for pair in pairs]
        if not any(_is_borderline(result.relations, max_broken) for result in results):
            break
    rows = Rows(relation for result in results for relation in result.relations)
    rows.extend(row for e in (*corpus, *follow_ups) for row in _compute_phoneme_rates(e))
    notes: list[str] = []
    if len(asrs) > 1:
        new_errors = {pair[0].asr: _find_new_errors(*pair) for pair in pairs}
        failures = _count_failed_cases(follow_ups)
        # ASDF's metrics count only the follow-ups of failed texts.
        counted = {i: case for i, (source, case) in enumerate(selected) if corpus_failures[source]}
        corpus_metrics = _compute_asdf_metrics(corpus_failures, len(asrs))
        follow_up_metrics = _compute_asdf_metrics([failures[i] for i in counted], len(asrs))
        rows.append(AsdfMetrics(tts.label, *corpus_metrics, *follow_up_metrics))
        rows.extend(_compute_yields(tts.label, attempts, counted, failures, new_errors.values()))
        evaluations = {evaluation.asr: evaluation for evaluation in follow_ups}
        corroborated, _ = count_corroborated_errors(evaluations)
        indices = {asr: new_errors[asr] & corroborated[asr].keys() for asr in evaluations}
        findings, notes = list_findings(asrs, evaluations, indices, confirm=confirm)
        rows.extend(findings)
    results.sort(key=lambda result: rank_verdict(result.verdict))
    failed_results = [result for result in results if not result.passed]
    return MetamorphicResult.from_cause(
        failed_results[0].reason if failed_results else None,
        ["\n\n".join(result.message for result in failed_results or results)],
        has_limit=all(result.limit != "none" for result in results),
        rows=rows,
        evaluations=[*corpus, *follow_ups],
        notes=notes,
    )


def _generate_cases(
    session: Session,
    corpus: Sequence[Evaluation],
    failures: Sequence[int],
    attempts: defaultdict[str, list[bool]],
) -> Iterator[tuple[int, Case]]:
    """Yield each case with the index of its source, the failed texts first.

    `attempts` records, by transformation, whether it applied to each failed text so far.
    """
    seed, texts = session.settings.seed, [utterance.text for utterance in corpus[0].utterances]
    missed_words = [
        set[str]().union(*map(_get_missed_words, scores))
        for scores in zip(*(evaluation.scores for evaluation in corpus), strict=True)
    ]
    seen_texts = set(texts)
    order = shuffle_indices(texts, seed)
    for index in sorted(order, key=lambda index: (not failures[index], not missed_words[index])):
        words = missed_words[index]
        for name in rewriting.get_transformation_names():
            cases = rewriting.apply_transformation(
                session, name, texts[index], words=words, seed=seed
            )
            if failures[index]:
                attempts[name].append(bool(cases))
            # Cases are ranked. Take the best for each missed word, or else the best overall.
            best = {case.aimed_at: case for case in cases[::-1] if words & {*case.aimed_at}}
            targeted = [case for case in cases if case in best.values()]
            for case in targeted[:_MAX_TARGETED_CASES] or cases[:1]:
                if case.follow_up not in seen_texts:
                    seen_texts.add(case.follow_up)
                    yield index, case


def _is_borderline(relations: Sequence[Relation], limit: float | None) -> bool:
    """The failed texts are the hardest, so a good model can exceed `limit` by chance on a few."""
    if limit is None or not any(relation.kept for relation in relations):
        return False
    rate = _estimate_broken_rate(relations)
    return rate.interval[0] <= limit < rate.value


def _get_missed_words(score: Score) -> set[str]:
    return {step.reference for step in score.alignment if step.op in ("substitute", "delete")}


def _find_new_errors(sources: Evaluation, follow_ups: Evaluation) -> set[int]:
    """Return the indices of the follow-ups that miss a word which their source did not."""
    pairs = enumerate(zip(sources.scores, follow_ups.scores, strict=True))
    return {i for i, (old, new) in pairs if _get_missed_words(new) - _get_missed_words(old)}


def _count_failed_cases(evaluations: Sequence[Evaluation]) -> list[int]:
    """Return the number of ASRs that failed on each text."""
    verdicts = judge_sentences({e.asr: dict(enumerate(e.errors.tolist())) for e in evaluations})
    by_text = zip(*(by_index.values() for by_index in verdicts.values()), strict=True)
    return [row.count("failed") for row in by_text]


def _compute_asdf_metrics(failures: list[int], asr_count: int) -> tuple[Any, ...]:
    """Return the five fields of `AsdfMetrics` that describe one set of texts."""
    total, failed_texts, failed_cases = len(failures), sum(map(bool, failures)), sum(failures)
    rates = (failed_texts / total, failed_cases / (total * asr_count)) if total else (None, None)
    return total, failed_texts, failed_cases, *rates


def _compute_yields(
    voice: str,
    attempts: Mapping[str, list[bool]],
    cases: Mapping[int, Case],
    failures: Sequence[int],
    new_errors: Collection[set[int]],
) -> Iterator[TransformationYield]:
    for name, was_applied in attempts.items():
        indices = [index for index, case in cases.items() if case.transformation == name]
        failed_indices = {index for index in indices if failures[index]}
        yield TransformationYield(
            voice=voice,
            transformation=name,
            tried=len(was_applied),
            applied=sum(was_applied),
            texts=len(indices),
            failed_texts=len(failed_indices),
            failed_cases=sum(failures[index] for index in indices),
            new_failures=sum(len(failed_indices & asr_indices) for asr_indices in new_errors),
        )


def _compute_phoneme_rates(evaluation: Evaluation) -> list[PhonemeRate]:
    """Words that are not in the English pronouncing dictionary are excluded."""
    totals, errors = Counter[str](), Counter[str]()
    for score in evaluation.scores:
        for step in score.alignment:
            pronunciation = get_phonemes(step.reference) or ()
            totals.update(pronunciation)
            if step.op != "equal":
                errors.update(pronunciation)
    key = evaluation.asr, evaluation.voice or "", evaluation.dataset_name
    return [
        PhonemeRate(*key, p, total, errors[p], errors[p] / total) for p, total in totals.items()
    ]


def test_metamorphic(
    session: Session, asrs: Sequence[ASR], tts: TTS, corpus: Corpus, rewriter: None
) -> Iterator[Result]:
    round_size = session.settings.follow_ups or max(_MIN_FOLLOW_UPS, len(corpus) // 2)
    max_broken = get_limit(session.settings, "max_broken", corpus)
    yield check_follow_ups(asrs, tts, corpus, round_size=round_size, max_broken=max_broken)


def _rewrites_corpus(settings: Settings) -> bool:
    return (
        runs_beside_gate(settings, "max_broken") and settings.data is None and settings.is_english
    )


def _explain_missing(settings: Settings, option: str) -> str | None:
    if not _rewrites_corpus(settings):
        return "It transforms English sentences: run in English, and without --asr-data"
    return explain_missing_model(settings, option)


def _describe_plan(session: Session, inputs: Names) -> Iterator[tuple[str, str]]:
    if "rewriter" in inputs:
        yield "text", f"{rewriting.describe_model(session)}, to transform sentences"


def _get_note(settings: Settings, rows: Rows) -> str | None:
    if settings.corpus and not (settings.is_english or settings.data or settings.baseline):
        return "The text transformations are English-only: there is no test_metamorphic."
    return None


def _render_section(rows: Rows) -> Iterator[Block]:
    relations, phoneme_rates = rows.select(Relation), rows.select(PhonemeRate)
    # Follow-ups are excluded, since they repeat the words that failed.
    yield from _chart_phonemes([row for row in phoneme_rates if row.set != TRANSFORMED_DATASET])
    yield Table(
        "Yield of each transformation",
        (
            "transformation",
            "voice",
            "applied to failed texts",
            "follow-ups",
            "failed",
            "new failures",
        ),
        [
            (
                row.transformation,
                row.voice,
                f"{row.applied:,} of {row.tried:,}",
                *(f"{count:,}" for count in (row.texts, row.failed_texts, row.new_failures)),
            )
            for row in rows.select(TransformationYield)
        ],
    )
    for asr, group in groupby(relations, lambda relation: relation.asr):
        cases = list(group)
        broken, kept = sum(len(r.broken) for r in cases), sum(r.kept for r in cases)
        yield Summary(
            f"{asr} lost {broken:,} of {format_count(kept, 'unchanged word')} in "
            f"{format_count(len(cases), 'transformed sentence')}.",
            list(_list_worst_phonemes(asr, phoneme_rates)),
        )
    header = ("texts", "failed texts", "failed cases", "failed texts, %", "failed cases, %")
    for metrics in rows.select(AsdfMetrics):
        cells = [
            "" if value is None else f"{value:.1%}" if isinstance(value, float) else f"{value:,}"
            for value in msgspec.structs.astuple(metrics)[1:]
        ]
        table_rows = [("corpus", *cells[:5]), ("transformed", *cells[5:])]
        yield Table("ASDF's ten metrics", (metrics.voice, *header), table_rows, is_detail=True)
    yield Table(
        "Violated relations",
        ("ASR", "transformation", "source", "follow-up", "no longer recognised", "change missed"),
        [
            (r.asr, r.transformation, r.source, r.follow_up, " ".join(r.broken), " ".join(r.missed))
            for r in sorted(relations, key=lambda row: -len(row.broken))
            if r.broken or r.missed
        ],
        is_detail=True,
    )


def _list_worst_phonemes(asr: str, rows: Sequence[PhonemeRate]) -> Iterator[str]:
    frequent = (
        row
        for row in rows
        if (row.asr, row.set) == (asr, "corpus") and row.said >= _MIN_PHONEME_COUNT and row.missed
    )
    for voice, group in groupby(frequent, lambda row: row.voice):
        counts = (f"{r.phoneme} {r.missed}/{r.said}" for r in islice(group, _MAX_PHONEMES_LISTED))
        yield f"Most missed phonemes of {voice}: {', '.join(counts)}"


def _chart_phonemes(rows: Sequence[PhonemeRate]) -> Iterator[Block]:
    totals, missed = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for row in rows:
        totals[row.asr, row.phoneme] += row.said
        missed[row.asr, row.phoneme] += row.missed
    asrs = list(dict.fromkeys(asr for asr, _ in totals))[:MAX_CHART_SERIES]
    counts = {phoneme: count for (_, phoneme), count in totals.items()}
    rates = {p: [100 * missed[asr, p] / (totals[asr, p] or 1) for asr in asrs] for p in counts}
    # Smoothed, or a phoneme that occurred once and was missed would always rank first.
    weights = {p: sum(rates[p]) * n / (n + _PHONEME_PSEUDOCOUNT) for p, n in counts.items()}
    ranked = sorted(counts, key=lambda p: (-weights[p], p))[:_MAX_PHONEMES_CHARTED]
    if worst := sorted([p for p in ranked if weights[p]] or ranked, key=lambda p: -sum(rates[p])):
        yield BarChart(
            "Failures per phoneme: the worst",
            "% of its occurrences that are in a missed word",
            [f"{phoneme} ({counts[phoneme]:,}×)" for phoneme in worst],
            dict(zip(asrs, zip(*map(rates.__getitem__, worst), strict=True), strict=True)),
            "phonemes.svg",
        )


_ROW_TYPES = (
    RowType("relations", Relation),
    RowType("asdf", AsdfMetrics, lambda row, rank: row.voice, lambda row: ("asdf",)),
    RowType("yields", TransformationYield, lambda row, rank: row.voice),
    RowType("phonemes", PhonemeRate, lambda r, rank: (r.set, rank(r.asr), r.voice, -r.rate)),
)
CHECK = Check(
    test=test_metamorphic,
    is_enabled=lambda session: _rewrites_corpus(session.settings) and session.model_labels,
    limits=("max_broken",),
    explain_missing=_explain_missing,
    plan=_describe_plan,
    get_note=_get_note,
    section=Section("metamorphic", "Transformed sentences", _render_section, _ROW_TYPES),
)
