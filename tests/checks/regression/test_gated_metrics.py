"""The gate on metrics other than WER, and on several at once."""

import fakes
import pytest
from planted import add_candidate_column

import pytest_asrdiff as ad
from pytest_asrdiff.checks.regression import run_gate
from pytest_asrdiff.errors import DataError, SettingError


def count_lowercase(utterance, transcript):
    return [repr(word) for word in transcript.text.split() if word.islower()][:1], 1


LOWERCASE = ad.Metric("lowercase", count_lowercase)


@pytest.fixture
def lowercased(transcripts):
    """A candidate with the baseline's WER, which fails `LOWERCASE` on every utterance."""
    return add_candidate_column(transcripts, lambda u: u.metadata["wav2vec"].lower())


def test_cer_on_real_transcripts(gate, transcripts):
    def compute_cer(column):
        counts = [ad.score(u.text, u.metadata[column]).counts for u in transcripts]
        return sum(c.character_errors for c in counts) / sum(c.characters for c in counts)

    result = gate(transcripts, "wav2vec", "wav2vec_int8", metric="cer", margin="0.2pp")
    row = result.gate
    assert (result.reason, row.metric, row.failed_metrics[0]) == ("worse_overall", "cer", "cer")
    assert (row.baseline_wer, row.wer) == (compute_cer("wav2vec"), compute_cer("wav2vec_int8"))
    (wer,) = (guard for guard in row.harms if guard.name == "wer")
    assert (wer.baseline_errors, wer.errors, wer.failed) == (672, 736, True)
    assert gate(transcripts, "wav2vec_int8", "wav2vec", metric="cer").passed


def test_a_custom_metric_fails_and_quotes_its_errors(gate, lowercased):
    assert gate(lowercased, "wav2vec", "new").passed
    result = gate(lowercased, "wav2vec", "new", metric=LOWERCASE)
    assert (result.reason, result.gate.failed_metrics) == ("worse_overall", ("lowercase",))
    assert (result.gate.baseline_wer, result.gate.wer) == (0, pytest.approx(1, abs=0.02))
    assert "'the' (" in result.message


def test_only_the_second_metric_fails(gate, lowercased):
    result = gate(lowercased, "wav2vec", "new", metric=["wer", LOWERCASE], by="cohort")
    row = result.gate
    assert (result.verdict, result.waivable) == ("fail", False)
    assert (row.metric, row.failed_metrics) == ("lowercase", ("lowercase",))
    assert {"cohort=a", "cohort=b"} <= set(row.failed_slices)
    assert "wer" not in [guard.name for guard in row.harms]


def test_the_row_has_the_failed_slices_of_every_metric(gate, transcripts):
    def transcribe(utterance):
        text = utterance.metadata["wav2vec"]
        return text.lower() if utterance.metadata["cohort"] == "a" else text[::-1]

    data = add_candidate_column(transcripts, transcribe)
    row = gate(data, "wav2vec", "new", metric=["wer", LOWERCASE], by="cohort").gate
    assert {"cohort=a", "cohort=b"} <= set(row.failed_slices)
    assert row.failed_metrics[:2] == ("wer", "lowercase")


def test_wer_guards_a_gate_on_another_metric(gate, transcripts):
    result = gate(transcripts, "wav2vec", "wav2vec_int8", metric=LOWERCASE, margin="1pp")
    assert (result.reason, result.gate.delta) == ("worse_guard", 0)
    assert "wer" in result.gate.failed_metrics


def test_the_guards_do_not_depend_on_the_gated_metric(gate, transcripts):
    def transcribe(utterance):
        return "" if utterance.id.endswith("0") else utterance.metadata["wav2vec"]

    def get_failed_guards(metric):
        row = gate(
            add_candidate_column(transcripts, transcribe), "wav2vec", "new", metric=metric
        ).gate
        return [guard for guard in row.harms if guard.failed and guard.name != "wer"]

    assert get_failed_guards("wer") == get_failed_guards(LOWERCASE) != []


def test_metrics_share_the_false_positive_budget(gate, lowercased):
    # With 6 speakers the smallest p is 1/64: under 2/64, and over a third of that.
    speakers = sorted({utterance.speaker for utterance in lowercased})[:6]
    data = [utterance for utterance in lowercased if utterance.speaker in speakers]
    assert gate(data, "wav2vec", "new", metric=LOWERCASE).verdict == "fail"
    result = gate(data, "wav2vec", "new", metric=["wer", "cer", LOWERCASE])
    assert (result.verdict, result.waivable) == ("inconclusive", False)


@pytest.mark.parametrize(
    ("metric", "error", "pattern"),
    [
        (ad.Metric("unpaired", lambda u, t: (0, len(t.text))), SettingError, "'unpaired'.*totals"),
        (ad.Metric("empty", lambda u, t: (0, 0)), DataError, "empty.*total is 0"),
        (["cer", ad.Metric("cer", count_lowercase)], SettingError, "'cer'.*two different"),
    ],
)
def test_a_metric_that_cannot_be_gated_is_an_error(gate, transcripts, metric, error, pattern):
    with pytest.raises(error, match=pattern):
        gate(transcripts, "wav2vec", "wav2vec_int8", metric=metric)


def test_a_repeated_metric_is_gated_once(gate, transcripts):
    once, twice = (
        gate(transcripts, "wav2vec", "wav2vec_int8", metric=["keywords"] * n, keywords=["the"]).gate
        for n in (1, 2)
    )
    assert once == twice


def test_a_misspelt_name_fails_before_any_transcription(project):
    run = ["--asr=py:fakes:logged", "--asr-baseline=asr.json", "--asr-update"]
    assert "'numbers'" in project.get_usage_error(*run, "--asr-metric=nubmers")
    assert not (project.path / "calls.log").exists()

    asr, speech = ad.load_asr(fakes.raise_error), ad.load_tts(fakes.voice)("open the door")
    with pytest.raises(SettingError, match="nubmers"):
        ad.measure_regression(asr, speech, baseline=asr, metric="nubmers")


def test_the_flag_requires_a_baseline(project):
    result = project.run("--asr=py:fakes:perfect", "--asr-metric=cer")
    assert result.ret != 0
    assert "--asr-baseline" in result.stdout.str() + result.stderr.str()


def test_the_flag_gates_against_a_baseline_file(project, transcripts_path):
    project.write_file(
        "custom.py",
        "import pytest_asrdiff as ad\nLENGTH = ad.Metric('length', lambda u, t: "
        "(int(len(t.text.split()) != len(u.text.split())), 1))",
    )
    run = [f"--asr-data={transcripts_path}", "--asr-baseline=asr.json", "--asr-margin=0.2pp"]
    assert project.run("--asr=prod=column:wav2vec", *run, "--asr-update").ret == 0
    run += ["--asr-metric=py:custom:LENGTH", "--asr-metric=cer"]
    assert project.run("--asr=prod=column:wav2vec", *run).ret == 0
    result, report = project.run_with_report("--asr=prod=column:wav2vec_int8", *run)
    assert result.ret == 1
    assert {"cer", "wer"} <= set(report["gates"][0]["failed_metrics"])


@pytest.mark.parametrize("ignored", [[], ["wer"]])
def test_wer_guards_each_slice_of_a_gate_on_another_metric(make_session, transcripts, ignored):
    speaker = next(
        u.speaker
        for u in transcripts
        if u.metadata["condition"] == "clean" and not u.speaker.startswith("espeak")
    )

    def transcribe(utterance):
        words = utterance.metadata["wav2vec"].split()
        return " ".join(words[::2] if utterance.speaker == speaker else words)

    session = make_session(**({"ignore_metric": ignored} if ignored else {}))
    old, new = session.load_asr("column:wav2vec"), session.load_asr("column:new")
    data = add_candidate_column(transcripts, transcribe)
    margin = session.settings.margin
    result = run_gate(session, new, data, old, margin, by=["speaker"], metrics=[LOWERCASE])
    assert result.reason == ("within_limit" if ignored else "severe_damage")
    assert result.gate.damaged_slices == (() if ignored else (f"speaker={speaker}",))
    assert result.waivable == bool(ignored)


def test_a_metric_need_not_apply_to_both_token_units(tmp_path):
    english = [f"en,do not open door {word}" for word in ("one", "two", "six", "ten", "nine")]
    chinese = [f"zh,请打开{word}的门" for word in ("厨房", "卧室", "车库", "花园", "书房")]
    rows = [f"{row},{row[3:]},{row[3:].replace('not ', '')}" for row in english + chinese]
    (tmp_path / "data.csv").write_text("\n".join(["language,text,same,negated", *rows]))
    data = ad.load_recordings(tmp_path / "data.csv")
    same, negated = ad.load_asr("column:same"), ad.load_asr("column:negated")

    assert ad.measure_heard(same, data, metric="negations").passed
    assert ad.measure_heard(negated, data, metric="negations").reason == "over_limit"
    assert ad.measure_regression(same, data, baseline=same, metric="negations").passed
    assert ad.measure_regression(negated, data, baseline=same, metric="negations").verdict != "pass"
