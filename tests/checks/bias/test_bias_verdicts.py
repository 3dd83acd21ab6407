import random

import jiwer
import numpy as np
import pytest
from scipy import stats

import pytest_asrdiff as ad
from pytest_asrdiff.checks.bias import CHECK

SENTENCE_ERROR_RATE = ad.Metric("ser", lambda _, transcript: (transcript.score.errors > 0, 1))


def make_speakers(group, errors, utterance_count=1):
    return [
        (count, {"speaker": f"{group}{number}", "accent": group})
        for number, count in enumerate(errors)
        for _ in range(utterance_count)
    ]


LOW, HIGH = [0, 1, 1, 2, 1, 0, 2, 1], [4, 5, 3, 5, 4, 6, 4, 5]


def test_failure_reports_the_group_its_statistics_and_its_errors(make_dataset):
    asr, utterances = make_dataset(make_speakers("north", LOW) + make_speakers("south", HIGH))
    with pytest.raises(ad.CheckFailed) as failure:
        ad.assert_no_bias(asr, utterances, by="accent")
    assert "south is worse, at 45.0% WER against 10.0%" in str(failure.value)
    assert 'for south: "red" deleted (8)' in str(failure.value)
    row = failure.value.result.by_column["accent"]
    assert (row.gap, row.ratio, row.pairs[0].differs) == (pytest.approx(0.35), 4.5, True)
    south = row.groups["south"]
    assert (south.speakers, south.utterances, south.words) == (8, 8, 80)
    assert (south.minimum, south.median, south.maximum) == (0.3, 0.45, 0.6)
    assert south.standard_deviation == pytest.approx(np.std(HIGH, ddof=1) / 10)


def test_p_value_equals_an_explicit_jackknife(make_dataset):
    groups = {"a": LOW, "b": HIGH[:5], "c": [2, 3, 1, 2, 4, 2]}
    asr, utterances = make_dataset(
        [row for name, errors in groups.items() for row in make_speakers(name, errors)]
    )
    errors = np.concatenate(list(groups.values())) / 10
    names = np.repeat(list(groups), list(map(len, groups.values())))
    p_values = []
    for name in groups:

        def compute_gap(mask, name=name):
            return errors[mask & (names == name)].mean() - errors[mask & (names != name)].mean()

        count, smaller = len(errors), len(groups[name])
        shifts = np.array([compute_gap(np.arange(count) != i) for i in range(count)]) - compute_gap(
            True
        )
        variance = (count - 1) / count * (shifts**2).sum() + (2 / (10 * smaller)) ** 2
        p_values.append(2 * stats.t.sf(abs(compute_gap(True)) / variance**0.5, smaller - 1))
    assert ad.measure_bias(asr, utterances, by="accent").p_value == pytest.approx(3 * min(p_values))


@pytest.mark.parametrize("options", [{}, {"test": "kruskal", "unit": "utterance"}, {"max_gap": 1}])
def test_two_speakers_per_group_is_inconclusive(make_dataset, options):
    unnamed = [(1, {"speaker": "", "accent": accent}) for accent in ["north", "south"] * 3]
    asr, utterances = make_dataset(
        make_speakers("north", [1, 1], 50) + make_speakers("south", [1, 1], 50) + unnamed
    )
    result = ad.measure_bias(asr, utterances, by="accent", **options)
    assert (result.verdict, result.p_value) == ("inconclusive", None)
    assert result.reason == "insufficient_data"
    assert "add at least 3 speakers to north and 3 speakers to south" in result.message


def test_empty_hypotheses_are_inconclusive(make_dataset):
    asr, utterances = make_dataset(
        make_speakers("north", [10] * 6) + make_speakers("south", [10] * 6)
    )
    result = ad.measure_bias(asr, utterances, by="accent")
    assert (result.verdict, result.reason) == ("inconclusive", "unrecognized_speech")


@pytest.mark.parametrize("test", ["jackknife", "kruskal", "mannwhitney"])
@pytest.mark.parametrize(("utterance_count", "verdict"), [(1, "inconclusive"), (3, "pass")])
def test_an_error_free_model_passes_if_5_pp_is_detectable(
    make_dataset, test, utterance_count, verdict
):
    asr, utterances = make_dataset(
        make_speakers("north", [0] * 6, utterance_count)
        + make_speakers("south", [0] * 6, utterance_count)
    )
    result = ad.measure_bias(asr, utterances, by="accent", test=test)
    assert (result.verdict, result.p_value) == (verdict, 1)
    assert (result.by_column["accent"].detectable_gap <= 0.05) == (verdict == "pass")


def test_labels_are_folded_and_untested_utterances_are_listed(make_dataset):
    spellings = ["North", " north ", "NORTH", "North", "North", "NA", "", "n/a", "west"]
    rows = [(1, {"speaker": f"s{n}", "accent": label}) for n, label in enumerate(spellings)]
    asr, utterances = make_dataset(rows + make_speakers("south", LOW))
    result = ad.measure_bias(asr, utterances, by="Accent")
    assert {name: (g.speakers, g.tested) for name, g in result.groups.items()} == {
        "North": (5, True),
        "south": (8, True),
        "west": (1, False),
    }
    assert "under 5 speakers: west (1)" in result.message
    assert "no label: 3 utterances" in result.message


def test_a_group_may_vary_within_a_speaker(make_dataset):
    """Speakers differ by far more than noise adds, which only the paired view shows."""
    rows = [
        (base_errors + added, {"speaker": f"s{base_errors}", "room": room})
        for base_errors in range(8)
        for room, added in (("quiet", 0), ("noisy", 1))
        for _ in range(5)
    ]
    asr, utterances = make_dataset(rows)
    result = ad.measure_bias(asr, utterances, by="room")
    assert (result.reason, result.by_column["room"].worst) == ("disparity", "noisy")


def test_without_speakers_the_unit_is_the_utterance(make_dataset):
    asr, utterances = make_dataset([(n % 2, {"accent": "ab"[n < 6]}) for n in range(12)])
    assert (
        "utterances were treated as independent"
        in ad.measure_bias(asr, utterances, by="accent").message
    )


def test_bins_and_intersections(make_dataset):
    ages = ["7", "17.5", "18", "59", "60", "NA"]
    asr, utterances = make_dataset([(1, {"speaker": a, "age": a, "sex": "f"}) for a in ages])
    groups = ad.measure_bias(asr, utterances, by="sex+age", bins={"Age": [18, 60]}).groups
    assert {name: group.utterances for name, group in groups.items()} == {
        "f+under 18": 2,
        "f+18 to under 60": 2,
        "f+60 and over": 1,
    }
    with pytest.raises(ad.AsrdiffError, match='sex is "f", which can\'t be put in a bin'):
        ad.measure_bias(asr, utterances, by="sex", bins={"sex": [1]})


def test_columns_share_one_family_wise_error_rate(make_dataset):
    rows = make_speakers("north", LOW) + make_speakers("south", [1, 2, 2, 3, 2, 2, 3, 2])
    asr, utterances = make_dataset(
        [(e, {**cells, "a": cells["accent"], "b": cells["accent"]}) for e, cells in rows]
    )
    alone = ad.measure_bias(asr, utterances, by="accent")
    together = ad.measure_bias(asr, utterances, by=["accent", "a", "b"])
    assert (alone.verdict, together.verdict) == ("fail", "inconclusive")
    assert together.p_value == pytest.approx(3 * alone.p_value)


@pytest.mark.parametrize(
    ("limit", "verdict"), [(0.1, "fail"), (0.33, "inconclusive"), (0.5, "pass")]
)
def test_a_bounded_gap(make_dataset, limit, verdict):
    asr, utterances = make_dataset(make_speakers("north", LOW) + make_speakers("south", HIGH))
    assert ad.measure_bias(asr, utterances, by="accent", max_gap=limit).verdict == verdict


@pytest.mark.parametrize(
    ("before", "verdict"), [((0, 0), "fail"), ((0, 4), "pass"), ((0, 6), "pass"), ((4, 0), "pass")]
)
def test_whether_a_gap_has_widened(make_dataset, before, verdict):
    """The gap is now four errors. One that has only changed sides is no wider."""
    rows = make_speakers("north", LOW * 3, 3) + make_speakers("south", [e + 4 for e in LOW * 3], 3)
    for errors, cells in rows:
        south = cells["accent"] == "south"
        cells["old_errors"] = errors - 4 * south + before[south]
    asr, utterances = make_dataset(rows)
    result = ad.measure_bias(asr, utterances, by="accent", baseline=ad.load_asr("column:old"))
    assert result.verdict == verdict
    assert result.by_column["accent"].baseline_gap == pytest.approx(abs(before[0] - before[1]) / 10)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"by": "acent"}, "no column 'acent'. Did you mean 'accent'.*Columns:.*speaker"),
        ({"by": None}, "nothing to group by"),
        ({"max_gap": 5}, "fraction"),
        ({"max_gap": 0.1, "test": "kruskal"}, "kruskal.*max_gap=0.1"),
        ({"test": "kruskall"}, "Did you mean 'kruskal'"),
        ({"test": lambda *groups: float("nan")}, "finite number"),
        ({"test": lambda *groups: 12.5}, "p-value"),
        ({"metric": lambda reference, hypothesis: None}, "returned None on .*data.csv"),
        ({"bins": {"accent": [3, 2]}}, "increasing edges"),
        ({"unit": "word"}, "unit='word'"),
        ({"metric": "wre"}, "'wre'.*Did you mean 'wer'.*--asr-bias-metric"),
        ({"metric": ["wer"]}, r"metric=\['wer'\]"),
        ({"metric": "py:math:pi"}, "metric=3.14"),
        ({"metric": "numbers"}, "numbers.*total is 0"),
        ({"metric": ad.Metric("half", lambda *_: (0.5, 1))}, "'half'.*data.csv"),
        ({"baseline": 3}, "3 is not an ASR"),
        ({"baseline": "asr.json", "max_gap": 0.1}, "baseline=.*max_gap="),
    ],
)
def test_bad_arguments_are_rejected(make_dataset, options, pattern):
    asr, utterances = make_dataset(make_speakers("north", LOW) + make_speakers("south", HIGH))
    with pytest.raises(ad.AsrdiffError, match=pattern):
        ad.measure_bias(asr, utterances, **{"by": "accent", **options})


def test_artie_has_an_accent_gap_and_no_gender_gap(artie_path):
    asr, utterances = ad.load_asr("column:ds_0_7_3"), ad.load_recordings(artie_path)
    for metric in (
        "wer",
        "cer",
        jiwer.wer,
        lambda reference, hypothesis: jiwer.wer(reference, hypothesis) / 1e6,
    ):
        with pytest.raises(ad.CheckFailed, match="indian is worse"):
            ad.assert_no_bias(asr, utterances, by="accent", metric=metric)
    assert (
        "could have detected a gap of 8.1 pp"
        in ad.assert_no_bias(asr, utterances, by="gender").message
    )


@pytest.mark.parametrize(
    "options", [{}, {"test": "kruskal"}, {"metric": "cer"}, {"metric": jiwer.wer}]
)
def test_small_samples_never_pass_arties_accent_gap(artie_path, options):
    asr, utterances = ad.load_asr("column:ds_0_7_3"), list(ad.load_recordings(artie_path))
    samples = [
        random.Random(seed).sample(utterances, size) for size in (60, 100) for seed in range(15)
    ]
    verdicts = {ad.measure_bias(asr, sample, by="accent", **options).verdict for sample in samples}
    assert verdicts == {"fail", "inconclusive"}


def test_widening_needs_power_unless_the_scores_are_identical(artie_path):
    asr, utterances = ad.load_asr("column:ds_0_7_3"), list(ad.load_recordings(artie_path))
    baseline, sample = ad.load_asr("column:ds_0_6_0"), random.Random(0).sample(utterances, 60)
    assert ad.measure_bias(asr, utterances, by="accent", baseline=baseline).verdict == "pass"
    assert ad.measure_bias(asr, sample, by="accent", baseline=baseline).verdict == "inconclusive"
    assert ad.measure_bias(asr, sample, by="accent", baseline=asr).verdict == "pass"


@pytest.mark.parametrize("options", [{}, {"max_gap": 0.5}, {"baseline": "column:old"}])
@pytest.mark.parametrize(("errors", "verdict"), [([1, 1], "pass"), ([10] * 3, "inconclusive")])
def test_a_rare_group_blocks_a_pass_only_if_severely_worse(make_dataset, options, errors, verdict):
    rows = (
        make_speakers("north", LOW * 20)
        + make_speakers("south", LOW * 20)
        + make_speakers("west", errors)
    )
    asr, utterances = make_dataset(rows)
    if "baseline" in options:
        options = {"baseline": ad.load_asr(options["baseline"])}
    assert ad.measure_bias(asr, utterances, by="accent", **options).verdict == verdict


@pytest.mark.parametrize("options", [{}, {"max_gap": 0.05}, {"baseline": "column:old"}])
@pytest.mark.parametrize(
    ("label", "errors", "verdict", "expected"),
    [
        ("unknown", [1] * 8, "inconclusive", "no label: 160 utterances at 10.0% WER"),
        ("unknown", [1, 0, 0, 0] * 2, "pass", "no label: 160 utterances at 2.5% WER"),
        ("unknown", [2] * 4, "inconclusive", "no label: 80 utterances at 20.0% WER"),
        ("west", [2] * 4, "inconclusive", "west (4) at 20.0% WER"),
        ("west", [1, 0], "pass", "west (2) at 5.0% WER"),
    ],
)
def test_untested_utterances_with_a_large_gap_block_a_pass(
    make_dataset, options, label, errors, verdict, expected
):
    rows = make_speakers("north", [1, 0, 0, 0] * 20) + make_speakers("south", [1, 0, 0, 0] * 20)
    asr, utterances = make_dataset(rows + make_speakers(label, errors, utterance_count=20))
    if "baseline" in options:
        options = {"baseline": ad.load_asr(options["baseline"])}
    result = ad.measure_bias(asr, utterances, by="accent", **options)
    assert result.verdict == verdict
    assert result.reason == ("within_limit" if result.passed else "severe_damage")
    assert expected in result.message


@pytest.mark.parametrize(
    ("background", "errors"),
    [([1, 0, 0, 0], [10] * 3 + [0] * 17), ([1], [2] * 40)],
    ids=["not significant", "only twice the rate"],
)
def test_one_speakers_moderate_gap_does_not_block_a_pass(make_dataset, background, errors):
    rows = make_speakers("north", background * 40) + make_speakers("south", background * 40)
    asr, utterances = make_dataset(
        rows + [(count, {"speaker": "w", "accent": "west"}) for count in errors]
    )
    assert ad.measure_bias(asr, utterances, by="accent").verdict == "pass"


@pytest.mark.parametrize(("speaker_count", "verdict"), [(5, "pass"), (30, "inconclusive")])
def test_only_a_rare_group_may_lack_power(make_dataset, speaker_count, verdict):
    variable = make_speakers("west", [0, 0, 0, 0, 5] * (speaker_count // 5))
    asr, utterances = make_dataset(
        make_speakers("north", LOW * 20) + make_speakers("south", LOW * 20) + variable
    )
    result = ad.measure_bias(asr, utterances, by="accent")
    assert result.by_column["accent"].detectable_gap > 0.05
    assert result.verdict == verdict
    assert result.reason == ("within_limit" if result.passed else "insufficient_data")


@pytest.mark.parametrize("unit", ["speaker", "utterance"])
@pytest.mark.parametrize(
    ("test", "by", "scipy_test"),
    [
        ("kruskal", "condition+cohort", stats.kruskal),
        ("Mann-Whitney", "cohort", stats.mannwhitneyu),
        (stats.f_oneway, "condition+cohort", stats.f_oneway),
    ],
)
def test_p_values_match_scipy(transcripts_path, unit, test, by, scipy_test):
    asr, utterances = ad.load_asr("column:wav2vec"), ad.load_recordings(transcripts_path)
    result = ad.measure_bias(asr, utterances, by=by, test=test, unit=unit)
    sums = {name: {} for name in result.groups}
    for utterance, hypothesis in zip(utterances, asr.transcribe_all(utterances), strict=True):
        group = sums["+".join(utterance.metadata[column] for column in by.split("+"))]
        score = ad.score(utterance.text, hypothesis)
        key = utterance.speaker if unit == "speaker" else utterance.id
        group[key] = group.get(key, 0) + np.array([score.errors, score.words])
    samples = [[errors / words for errors, words in group.values()] for group in sums.values()]
    assert result.p_value == pytest.approx(scipy_test(*samples).pvalue, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("metric", "count"),
    [
        ("wer", lambda score: (score.errors, score.words)),
        ("CER", lambda score: (score.counts.character_errors, score.counts.characters)),
        (SENTENCE_ERROR_RATE, lambda score: (score.errors > 0, 1)),
        (jiwer.wer, lambda score: (score.wer, 1)),
    ],
)
def test_each_kind_of_metric_is_pooled_on_real_transcripts(transcripts_path, metric, count):
    asr, utterances = ad.load_asr("column:wav2vec"), ad.load_recordings(transcripts_path)
    sums = {"clean": 0, "telephone": 0}
    for utterance, hypothesis in zip(utterances, asr.transcribe_all(utterances), strict=True):
        counts = np.array(count(ad.score(utterance.text, hypothesis)))
        sums[utterance.metadata["condition"]] += counts
    result = ad.measure_bias(asr, utterances, by="condition", metric=metric)
    assert result.reason == "disparity"
    assert {name: group.value for name, group in result.groups.items()} == pytest.approx(
        {name: errors / total for name, (errors, total) in sums.items()}
    )
    assert result.by_column["condition"].is_rate == (metric is not jiwer.wer)
    assert ad.measure_bias(asr, utterances, by="cohort", metric=metric).verdict != "fail"


def test_small_samples_never_pass_a_real_gap(transcripts_path):
    asr, utterances = ad.load_asr("column:wav2vec"), list(ad.load_recordings(transcripts_path))
    samples = [random.Random(seed).sample(utterances, 20) for seed in range(15)]
    reasons = {ad.measure_bias(asr, sample, by="condition").reason for sample in samples}
    assert reasons == {"disparity", "insufficient_data"}


def test_sparse_metric_counts_only_speakers_with_a_total(transcripts_path):
    asr, utterances = ad.load_asr("column:wav2vec"), ad.load_recordings(transcripts_path)
    result = ad.measure_bias(asr, utterances, by="condition", metric="negations")
    assert not result.passed
    assert all(0 < group.speakers < 16 for group in result.groups.values())


def test_failure_quotes_the_descriptions_of_a_metric(make_dataset):
    asr, utterances = make_dataset(make_speakers("north", [0] * 8) + make_speakers("south", HIGH))
    metric = ad.Metric("cuts", lambda _, transcript: (["cut"] * bool(transcript.score.errors), 1))
    assert "south: cut (8)" in ad.measure_bias(asr, utterances, by="accent", metric=metric).message


def test_rate_over_100_percent_does_not_loosen_the_power_requirement(make_dataset):
    rows = make_speakers("north", [2, 3] * 6) + make_speakers("south", [2, 3] * 6)
    asr, utterances = make_dataset(rows)
    metric = ad.Metric("loops", lambda _, transcript: (transcript.score.errors * 20, 10))
    result = ad.measure_bias(asr, utterances, by="accent", metric=metric)
    assert 0.5 < result.by_column["accent"].detectable_gap < result.groups["north"].value / 2
    assert result.reason == "insufficient_data"


def test_small_group_without_speech_can_block_a_pass(make_dataset):
    rows = make_speakers("north", [0] * 100) + make_speakers("south", [0] * 100)
    asr, utterances = make_dataset(rows + make_speakers("west", [0], 30))
    utterances = [u.replace(text="") if u.speaker == "west0" else u for u in utterances]
    result = ad.measure_bias(asr, utterances, by="accent", metric="hallucinations", max_gap=0.2)
    assert (result.reason, result.groups["west"].value) == ("severe_damage", 1)


def test_baseline_with_other_totals_is_rejected(make_dataset):
    asr, utterances = make_dataset(make_speakers("north", LOW) + make_speakers("south", HIGH))
    metric = ad.Metric("precision", lambda _, transcript: (1, len(transcript.text.split())))
    baseline = ad.load_asr("column:old")
    with pytest.raises(ad.AsrdiffError, match=r"'precision'.*total"):
        ad.measure_bias(asr, utterances, by="accent", metric=metric, baseline=baseline)


def test_section_marks_only_the_lines_that_its_table_repeats(make_dataset):
    rows = make_speakers("Pairs that differ", LOW) + make_speakers("south", HIGH)
    summary, *_ = CHECK.section.render(ad.measure_bias(*make_dataset(rows), by="accent").rows)
    assert list(summary.table_lines) == list(summary.lines[1:3])


def test_failure_names_a_better_group_that_gave_the_p_value(make_dataset):
    rows = make_speakers("north", [0] * 20) + make_speakers("south", [0, 9] * 4)
    asr, utterances = make_dataset(rows + make_speakers("west", [0, 9] * 4))
    result = ad.measure_bias(asr, utterances, by="accent")
    assert result.reason == "disparity"
    assert "p-value is for north" in result.message
