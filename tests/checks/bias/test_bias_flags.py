import csv

import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.checks.bias.measurement import Bias


def get_reasons(report):
    return [check["reason"] for check in report["checks"] if check["check"] == "bias"]


def test_group_flag_runs_the_test_and_fills_the_report(project, transcripts_path):
    flags = ["--asr=column:wav2vec", f"--asr-data={transcripts_path}", "--asr-group=condition"]
    result, report = project.run_with_report(*flags, "--asr-group=cohort")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["Bias: FAIL.*telephone is worse*"])
    cohort, condition = report["bias"]
    assert (condition["verdict"], condition["worst"]) == ("fail", "telephone")
    assert (cohort["verdict"], cohort["groups"]["a"]["speakers"]) == ("inconclusive", 16)
    assert get_reasons(report) == ["disparity"]
    result = project.run(*flags, "-k", "accuracy")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*--asr-group asks for a check*"])


def test_artie_fails_by_accent_and_passes_by_gender(project, artie_path):
    flags = ["--asr=column:ds_0_7_3", f"--asr-data={artie_path}"]
    result, report = project.run_with_report(*flags, "--asr-group=accent", "--asr-group=gender")
    result.stdout.fnmatch_lines(["Bias: FAIL.*indian is worse*", "Bias: PASS*"])
    accent, gender = report["bias"]
    assert (accent["by"], accent["verdict"], gender["verdict"]) == ("accent", "fail", "pass")
    assert accent["groups"]["indian"]["speakers"] == 154
    assert "NA" not in accent["groups"]


@pytest.mark.parametrize(("spec", "name"), [("CER", "CER"), ("py:user_metrics:SER", "ser")])
def test_metric_flag_takes_a_name_or_a_metric_object(project, transcripts_path, spec, name):
    project.write_file(
        "user_metrics.py",
        "import pytest_asrdiff as ad\n"
        "SER = ad.Metric('ser', lambda _, transcript: (transcript.score.errors > 0, 1))",
    )
    flags = ["--asr=column:wav2vec", f"--asr-data={transcripts_path}", "--asr-group=condition"]
    _, report = project.run_with_report(*flags, f"--asr-bias-metric={spec}", "-k", "bias")
    (row,) = report["bias"]
    assert (row["metric"], row["is_rate"], row["worst"]) == (name, True, "telephone")


def test_config_selects_the_test_and_the_metric(project, transcripts_path):
    project.write_file(
        "mine.py", "def always(*groups): return 0.001\ndef size(a, b): return len(b)"
    )
    project.write_file(
        "pyproject.toml",
        '[tool.asrdiff]\ngroup = "cohort"\nbias-test = "py:mine:always"\n'
        'bias-metric = "py:mine:size"\n',
    )
    _, report = project.run_with_report("--asr=column:wav2vec", f"--asr-data={transcripts_path}")
    (row,) = report["bias"]
    assert (row["verdict"], row["test"], row["metric"]) == ("fail", "always", "size")


def test_max_gap_flag_accepts_a_known_gap(project, transcripts_path):
    flags = ["--asr=column:wav2vec", f"--asr-data={transcripts_path}"]
    assert project.run(*flags, "--asr-group=condition", "--asr-max-gap=70%").ret == 0
    assert project.run(*flags, "--asr-group=condition", "--asr-max-gap=5%").ret == 1
    assert project.run(*flags, "--asr-max-gap=70%").ret == 1


def test_passing_gate_accepts_an_existing_gap(project, make_dataset):
    rows = [(0, {"speaker": f"n{i}", "accent": "north", "old_errors": 1}) for i in range(40)]
    rows += [(4, {"speaker": f"s{i}", "accent": "south", "old_errors": 6}) for i in range(40)]
    result, report = project.run_with_report(*record_baseline(project, make_dataset, rows))
    (row,) = report["bias"]
    assert (result.ret, row["verdict"], row["p_value"] < 1e-6) == (0, "pass", True)
    assert (row["gap"], row["baseline_gap"]) == pytest.approx((0.4, 0.5))
    assert row["groups"]["south"]["baseline_value"] == pytest.approx(0.6)


def test_with_a_baseline_the_gate_decides(project, artie_path):
    flags = [f"--asr-data={artie_path}", "--asr-baseline=asr.json", "--asr-group=accent"]
    assert project.run("--asr=m=column:ds_0_6_0", *flags, "--asr-update").ret == 0
    result, report = project.run_with_report("--asr=m=column:ds_0_7_3", *flags)
    result.assert_outcomes(passed=2)
    (row,) = report["bias"]
    assert (row["verdict"], row["p_value"] < 1e-6) == ("pass", True)
    assert row["groups"]["indian"]["baseline_value"] > row["groups"]["indian"]["wer"]
    assert row["baseline_gap"] > 0.2
    result, report = project.run_with_report("--asr=m=column:ds_0_5_1", *flags)
    result.assert_outcomes(failed=2)
    assert report["bias"][0]["verdict"] == "fail"


def test_bias_is_skipped_after_an_early_stop(project):
    flags = ["--asr-baseline=asr.json", "--asr-group=voice", "--asr-limit=305"]
    assert project.run("--asr=m=py:fakes:perfect", *flags, "--asr-update").ret == 0
    result, report = project.run_with_report("--asr=m=py:fakes:empty", *flags)
    result.assert_outcomes(failed=1, skipped=1)
    assert report["work"]["transcribed"] < 305


def record_baseline(project, make_dataset, rows):
    """Record a baseline of the column `old`, and return the flags that gate `new` against it."""
    rows = [(errors, {"id": cells["speaker"], **cells}) for errors, cells in rows]
    make_dataset(rows, name=project.path / "data.csv")
    flags = ["--asr-data=data.csv", "--asr-baseline=asr.json", "--asr-group=accent"]
    assert project.run("--asr=m=column:old", *flags, "--asr-update").ret == 0
    return ["--asr=m=column:new", *flags]


def test_a_column_with_no_testable_group_is_inconclusive_beside_a_gate(project, make_dataset):
    rows = [(0, {"speaker": f"s{index}", "accent": f"a{index // 2}"}) for index in range(100)]
    result, report = project.run_with_report(*record_baseline(project, make_dataset, rows))
    assert (result.ret, report["outcome"]["verdict"]) == (1, "inconclusive")
    assert get_reasons(report) == ["insufficient_data"]


@pytest.mark.parametrize("flags", [[], ["--asr-max-gap=1"]])
def test_bias_does_not_pass_beside_a_failed_slice(project, make_dataset, flags):
    rows = [(0, {"speaker": f"n{i}", "accent": "north", "old_errors": 2}) for i in range(80)]
    rows += [(4, {"speaker": f"s{i}", "accent": "south", "old_errors": 0}) for i in range(30)]
    _, report = project.run_with_report(*record_baseline(project, make_dataset, rows), *flags)
    assert report["gates"][0]["failed_slices"] == ["accent=south"]
    assert [row["verdict"] for row in report["bias"]] == ["fail"]
    assert get_reasons(report) == ["worse_slice"]


@pytest.mark.parametrize(("label", "slice_name"), [("west", "accent=west"), ("N/A", "no accent")])
def test_bias_does_not_pass_beside_a_small_damaged_group(project, make_dataset, label, slice_name):
    rows = [(1, {"speaker": f"s{i}", "accent": "ab"[i % 2], "old_errors": 1}) for i in range(400)]
    rows += [(10, {"speaker": f"w{i}", "accent": label, "old_errors": 0}) for i in range(3)]
    _, report = project.run_with_report(*record_baseline(project, make_dataset, rows))
    assert report["gates"][0]["damaged_slices"] == [slice_name]
    assert get_reasons(report) == ["severe_damage"]
    assert [row["verdict"] for row in report["bias"]] == ["inconclusive"]


def test_a_constant_column_is_inconclusive_beside_a_gate(project, make_dataset):
    rows = [(0, {"speaker": f"s{index}", "accent": "north"}) for index in range(20)]
    result, report = project.run_with_report(*record_baseline(project, make_dataset, rows))
    assert (result.ret, report["outcome"]["verdict"]) == (1, "inconclusive")


@pytest.mark.parametrize(("column", "exit_code"), [("language", 0), ("site", 1)])
def test_a_column_is_constant_only_across_token_units(project, column, exit_code):
    texts = {"en": "open the door", "zh": "请把门打开"}
    rows = [f"{k}{i},{k},a,{text},{text}" for k, text in texts.items() for i in range(10)]
    project.write_file("data.csv", "\n".join(["id,language,site,text,hyp", *rows]))
    flags = ["--asr=m=column:hyp", "--asr-data=data.csv", "--asr-baseline=asr.json"]
    assert project.run(*flags, "--asr-update").ret == 0
    assert project.run(*flags, f"--asr-group={column}").ret == exit_code


def test_identical_transcripts_pass_on_groups_of_five_speakers(project, make_dataset):
    rows = [(1, {"speaker": f"s{i}", "accent": "ab"[i % 2], "old_errors": 1}) for i in range(10)]
    assert project.run(*record_baseline(project, make_dataset, rows)).ret == 0


def test_voices_are_groups_but_not_demographic_ones(project):
    project.write_file(
        "lossy.py",
        "import fakes\ntranscribe = fakes.make_replacing_asr(' the ', ' ', only_voice=2)",
    )
    flags = ["--asr=py:lossy:transcribe", "--tts=other=py:fakes:second_voice", "--asr-group=voice"]
    result, report = project.run_with_report(*flags, "-k", "bias")
    result.stdout.fnmatch_lines(["*other is worse*", "*voices are not demographic groups*"])
    assert report["bias"][0]["unit"] == "sentence"


@pytest.mark.models
def test_a_manifest_and_a_data_set_give_the_same_result(
    make_session, model_cache, shared, tmp_path
):
    import pyarrow
    import pyarrow.parquet

    manifest = shared / "speechocean" / "manifest.csv"
    with manifest.open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["audio"] = {
            "bytes": (manifest.parent / row["audio"]).read_bytes(),
            "path": row["audio"],
        }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data.parquet")
    asr = make_session(cache=str(model_cache)).load_asr("wav2vec")
    first, second = (
        ad.measure_bias(asr, ad.load_recordings(source), by="age_group")
        for source in (manifest, tmp_path / "data.parquet")
    )
    assert first.rows.select(Bias) == second.rows.select(Bias)
    assert [group.speakers for group in first.groups.values()] == [24, 24]
    assert first.groups["child"].wer > first.groups["adult"].wer
