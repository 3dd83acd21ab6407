"""--asr-update: the entries that a run records, and the updates that it rejects."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pytest_asrdiff.checks.baseline import (
    Baseline,
    compute_spectral_fingerprint,
    create_blank_entries,
    get_provenance,
    get_redacted_spec,
    has_same_fingerprint,
)
from pytest_asrdiff.checks.evaluation import Evaluation, get_default_metric, score_transcripts
from pytest_asrdiff.checks.limits import describe_recognition_failure
from pytest_asrdiff.config.parsers import Margin
from pytest_asrdiff.datasets.baseline_file import (
    BaselineUpdate,
    Entry,
    HistoryRow,
    Provenance,
    Section,
)
from pytest_asrdiff.errors import SettingError
from pytest_asrdiff.formatting import format_count
from pytest_asrdiff.runtime.asr import ASR
from pytest_asrdiff.runtime.tts import SynthesizedAudio
from pytest_asrdiff.stats.gate import estimate_resolvable_margin, pool_rate
from pytest_asrdiff.types import Transcript, Utterance

# A server's transcripts may vary a little from call to call.
_MAX_MISMATCH_FRACTION = 0.02


def require_recorded_model(asr: ASR, utterances: Sequence[Utterance], baseline: Baseline) -> None:
    """Reject a candidate under --asr-update=new: its entries would compare it with itself."""
    recorded, current = baseline.get_section(asr).models[0], get_provenance(asr)
    is_identified = has_same_fingerprint(recorded, current)
    if "weights" in recorded.identity and "weights" in current.identity:
        if is_identified:
            return
        evidence = "its weights or options differ"
    elif expected := _find_recorded_hypotheses(asr, utterances, baseline):
        # A `version` is only a claim, so it allows for nondeterminism and no more.
        pairs = zip(asr.transcribe_all(expected), expected.values(), strict=True)
        mismatch_count = sum(actual != hypothesis for actual, hypothesis in pairs)
        if mismatch_count <= (_MAX_MISMATCH_FRACTION * len(expected) if is_identified else 0):
            return
        total = format_count(len(expected), "recorded utterance")
        evidence = f"it differs on {mismatch_count:,} of {total}"
    elif is_identified:
        return
    elif recorded.fingerprint:
        evidence = f"that was {recorded.spec}, whose version, code or options differ"
    else:
        raise SettingError(
            f"--asr-update=new: nothing shows that {asr.spec.body} is the model that "
            f"{baseline.path} was recorded with: that has no weights or `version`, and none of its "
            "utterances is in this test or in --asr-data. Put some recorded utterances beside the "
            "new ones. Or, if you are sure that this is the old model, record with it: "
            f"{baseline.format_update_command(asr)}"
        )
    raise SettingError(
        f"--asr-update=new: {asr.spec.body} is not the model that {baseline.path} was recorded "
        f"with ({evidence}), and adding utterances must not approve a candidate. Add them with the "
        f"old model: {baseline.format_update_command(asr, '--asr-update=new')}"
    )


def _find_recorded_hypotheses(
    asr: ASR, utterances: Sequence[Utterance], baseline: Baseline
) -> dict[Utterance, str]:
    """Return the newest model's hypotheses for `utterances` and for the run's recordings."""
    session = asr.session
    datasets = [utterances, [phrase.recording for phrase in session.phrases if phrase.recording]]
    if session.settings.data is not None:
        datasets.append(session.recordings)
    by_key = {
        entry.key: (utterance, entry.hypothesis)
        for dataset in datasets
        for utterance, entry in zip(dataset, baseline.find_entries(asr, dataset), strict=True)
        if entry and entry.model == 0
    }
    return dict(by_key.values())


def select_best_outputs[Output](
    label: str,
    baseline: Baseline,
    stored: Sequence[tuple[Output, Output | None]],
    outputs: Sequence[Output],
    compute_error_rate: Callable[[Sequence[Output]], float],
    margin: Margin,
) -> list[Output | None]:
    """Return each entry's new `best`, or reject `outputs` if they are too far from the best.

    This keeps successive updates from drifting. `stored` has each entry's output and `best`.
    Outputs are kept, and not only a rate, so that the comparison survives edits to the data.
    """
    best_outputs = [output if best is None else best for output, best in stored]
    rate, best_rate = compute_error_rate(outputs), compute_error_rate(best_outputs)
    if rate <= best_rate:
        return [None] * len(outputs)
    max_increase = margin.resolve(best_rate)
    if (
        baseline.update != "force"
        and rate - best_rate > max_increase
        # A model that was forced in may be recorded again, or improved on.
        and rate > compute_error_rate([output for output, _ in stored])
    ):
        raise SettingError(
            f"--asr-update: {label} has an error rate of {rate:.2%}, and the best model recorded "
            f"in {baseline.path} has {best_rate:.2%} on the same data. That is "
            f"{100 * (rate - best_rate):.2f} pp worse, past the margin of "
            f"{100 * max_increase:.2f} pp. Keep the baseline, or accept the loss with "
            "--asr-update=force. To forget that model, record a new file."
        )
    return [None if best == new else best for best, new in zip(best_outputs, outputs, strict=True)]


def record_utterances(
    asr: ASR, utterances: Sequence[Utterance], baseline: Baseline
) -> tuple[Section, list[Transcript]]:
    """Return what to merge into the file, and the transcripts that it will then hold."""
    kept: Sequence[Entry | None] = [None] * len(utterances)
    if baseline.is_appending(asr):
        # Even with nothing to add: a failure here also stops what other tests would add.
        require_recorded_model(asr, utterances, baseline)
        kept = baseline.find_entries(asr, utterances)
    missing = [u for u, entry in zip(utterances, kept, strict=True) if entry is None]
    blanks, transcripts = create_blank_entries(asr, missing), asr.get_transcripts(missing)
    section = Section([get_provenance(asr)], {}, [])
    for utterance, blank, transcript in zip(missing, blanks, transcripts, strict=True):
        entry = replace(blank, hypothesis=transcript.text, words=tuple(transcript.words))
        if isinstance(audio := utterance.audio, SynthesizedAudio):
            section.voices[audio.tts.label] = get_redacted_spec(audio.tts)
            entry = replace(
                entry, spectral_fingerprint=compute_spectral_fingerprint(audio.samples())
            )
        section.utterances.append(entry)
    added = iter(transcripts)
    return section, [entry.transcript if entry else next(added) for entry in kept]


def record_dataset(
    asr: ASR, utterances: Sequence[Utterance], baseline: Baseline, margin: Margin
) -> tuple[BaselineUpdate, Evaluation, str]:
    """As `record_utterances`, with the history and the best hypotheses. Also return a message."""
    section, transcripts = record_utterances(asr, utterances, baseline)
    evaluation = score_transcripts(asr.session, asr.label, utterances, transcripts)
    rate = _compute_rate(evaluation)
    section.history.append(_create_history_row(section.models[0], evaluation, asr))
    previous_rate_text = ""
    entries = [] if baseline.is_appending(asr) else baseline.find_comparable(asr, utterances)
    if stored := {index: entry for index, entry in enumerate(entries) if entry}:
        common = [utterances[index] for index in stored]

        def score_hypotheses(hypotheses: Sequence[str]) -> Evaluation:
            return score_transcripts(asr.session, asr.label, common, map(Transcript, hypotheses))

        best_hypotheses = select_best_outputs(
            asr.label,
            baseline,
            [(entry.hypothesis, entry.best) for entry in stored.values()],
            [transcripts[index].text for index in stored],
            lambda hypotheses: _compute_rate(score_hypotheses(hypotheses)),
            margin,
        )
        for index, best in zip(stored, best_hypotheses, strict=True):
            section.utterances[index] = replace(section.utterances[index], best=best)
        previous = score_hypotheses([entry.hypothesis for entry in stored.values()])
        if len(stored) == len(utterances) and (previous_rate := _compute_rate(previous)) != rate:
            previous_rate_text = f", in place of {previous_rate:.2%}"
        stored_section = baseline.get_section(asr)
        if not stored_section.history:  # A version 1 file has none.
            section.history.insert(0, _create_history_row(stored_section.models[0], previous, asr))
    is_guarded = baseline.update != "force" and not baseline.is_appending(asr)
    if is_guarded and (reason := describe_recognition_failure(evaluation)):
        raise SettingError(
            f"--asr-update: no candidate could fail against this baseline, since {reason} To "
            "record it anyway, pass --asr-update=force."
        )
    message = (
        f"Recorded {format_count(len(section.utterances), 'utterance')} for {asr.label}, whose "
        f"baseline {get_default_metric(evaluation)} is {rate:.2%}{previous_rate_text}. "
        f"{_format_resolvable_margin(evaluation, margin)}"
    )
    return BaselineUpdate({asr.label: section}), evaluation, message


def _compute_rate(evaluation: Evaluation) -> float:
    return evaluation.measure_metric(get_default_metric(evaluation)).rate


def _create_history_row(model: Provenance, evaluation: Evaluation, asr: ASR) -> HistoryRow:
    counts = evaluation.counts
    return HistoryRow(
        date=model.date,
        spec=model.spec,
        fingerprint=model.fingerprint,
        set=evaluation.dataset_name,
        normalizer=asr.session.settings.normalizer,
        utterances=len(evaluation.scores),
        words=counts.words,
        errors=counts.errors,
        wer=round(counts.wer, 6) if counts.words else None,
    )


def _format_resolvable_margin(evaluation: Evaluation, margin: Margin) -> str:
    errors, totals, _ = evaluation.measure_metric(get_default_metric(evaluation))
    rate = pool_rate(errors, totals)
    configured = margin.resolve(rate)
    resolvable = estimate_resolvable_margin(errors, totals, evaluation.clusters.indices)
    advised = round(resolvable + 0.0005, 3)
    # A wider margin would pass a model that recognises nothing.
    if not (rate + advised < 1 or resolvable <= configured):
        return "This data is too little to resolve any useful margin: add data."
    text = (
        f"This data can resolve a margin of about {100 * resolvable:.2f} pp, and "
        f"the margin is {100 * configured:.2f} pp."
    )
    if resolvable > configured:
        text += (
            " A different model that is just as good will often be inconclusive: "
            f"add data, or gate with --asr-margin={100 * advised:.1f}pp."
        )
    return text
