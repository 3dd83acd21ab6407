"""Damage that the overall WER hides, planted in real systems' transcripts."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from planted import add_candidate_column

from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.recordings import read_recordings

NUMBERS = "one two three four five six seven eight nine ten twenty hundred thousand".split()  # noqa: SIM905
INT8_LOOP = Path(__file__).parent / "fixtures" / "int8-loop.csv"


class Scenario(NamedTuple):
    utterances: list
    baseline: str
    background: str
    """The candidate's transcripts before the damage. They pass the gate."""


@pytest.fixture(
    params=[
        ("artie", "ds_0_7_3", "ds_0_7_3"),
        ("artie", "ds_0_6_0", "ds_0_7_3"),
        ("librispeech", "s5", "s5"),
        ("librispeech", "b1", "b2"),
    ],
    ids="-".join,
)
def scenario(request, shared):
    name, baseline, background = request.param
    return Scenario(list(request.getfixturevalue(name)), baseline, background)


@pytest.fixture
def gate_with(gate, scenario):
    def gate_with(damage, utterances=scenario.utterances, **options):
        data = add_candidate_column(
            utterances, lambda u: damage(u, u.metadata[scenario.background])
        )
        return gate(data, scenario.baseline, "new", **options)

    return gate_with


def assert_blocked(result, name):
    assert result.verdict != "pass"
    assert not result.waivable
    gate = result.gate
    assert result.reason in ("worse_overall", "worse_slice", "worse_guard", "severe_damage")
    flagged = [*gate.failed_slices, *gate.damaged_slices, *gate.damaged_keywords]
    flagged += [*gate.stock_phrases, *get_flagged_guards(result)]
    assert name in flagged + ["hallucinations"] * bool(gate.stock_phrases)


def get_flagged_guards(result):
    return [guard.name for guard in result.gate.harms if guard.failed or guard.damaged]


def add_rows(scenario, texts):
    """Append utterances that both systems transcribe correctly, all by one speaker."""
    template = scenario.utterances[0]
    return scenario.utterances + [
        template.replace(
            id=f"added{index}",
            source_location=f"added {index}",
            text=text,
            metadata={scenario.baseline: text, scenario.background: text},
        )
        for index, text in enumerate(texts)
    ]


def test_the_background_passes(gate_with):
    assert gate_with(lambda _, text: text, by="gender").verdict == "pass"


@pytest.mark.parametrize("speaker_count", [1, 4, 9])
def test_a_destroyed_group_is_blocked(gate_with, scenario, speaker_count):
    speakers = list(dict.fromkeys(u.speaker for u in scenario.utterances))[:speaker_count]
    members = [u for u in scenario.utterances if u.speaker in speakers][: 2 * speaker_count]
    utterances = [
        u.replace(metadata={**u.metadata, "site": "remote" if u in members else "office"})
        for u in scenario.utterances
    ]

    def destroy(utterance, text):
        is_member = utterance.metadata["site"] == "remote"
        return "blah " * len(utterance.text.split()) if is_member else text

    result = gate_with(destroy, utterances, by="site")
    assert "site=remote" in result.gate.failed_slices + result.gate.damaged_slices
    assert_blocked(result, "site=remote")


@pytest.mark.parametrize("background", ["ds_0_7_3", "ds_0_6_0"])
def test_each_destroyed_accent_is_blocked(gate, artie, background):
    accents = Counter(u.metadata["accent"] for u in artie)
    small = [accent for accent, utterance_count in accents.items() if utterance_count < 25]
    assert len(small) == 13
    data = add_candidate_column(
        artie, lambda u: "" if u.metadata["accent"] in small else u.metadata[background]
    )
    row = gate(data, "ds_0_7_3", "new", by="accent").gate
    assert {*row.failed_slices, *row.damaged_slices} >= {f"accent={accent}" for accent in small}


def test_wrong_numbers_are_blocked(gate_with):
    shifted = dict(zip(NUMBERS, NUMBERS[1:] + NUMBERS[:1], strict=True))
    result = gate_with(lambda _, text: " ".join(shifted.get(w, w) for w in text.split()))
    assert get_flagged_guards(result) == ["numbers"]
    assert result.verdict == "fail"
    assert '"one" -> "two"' in result.message


def test_inserted_negations_are_blocked(gate_with, scenario):
    utterances = add_rows(scenario, ["do take the tablets with food"] * 50)
    result = gate_with(
        lambda u, text: text.replace("do", "do not") if u.id.startswith("added") else text,
        utterances,
    )
    assert_blocked(result, "negations")
    assert '"not" inserted' in result.message


@pytest.mark.parametrize(("phrase", "offset"), [("thanks for watching", 0), ("thank you", 53)])
def test_a_stock_phrase_on_one_percent_is_blocked(gate_with, scenario, phrase, offset):
    damaged = {utterance.id for utterance in scenario.utterances[offset::100]}
    result = gate_with(lambda u, text: f"{text} {phrase}" if u.id in damaged else text)
    assert_blocked(result, "hallucinations")
    assert " ".join(phrase.split()[:2]) in result.gate.stock_phrases


def test_deleted_words_do_not_hide_a_stock_phrase(gate, librispeech):
    damaged = set(librispeech[::100])

    def replace_ending(utterance):
        words = utterance.metadata["b2"].split()
        return " ".join([*words[:-3], "thank", "you"] if utterance in damaged else words)

    result = gate(add_candidate_column(librispeech, replace_ending), "b2", "new")
    assert_blocked(result, "thank you")


def test_a_repeated_confusion_is_not_a_stock_phrase(gate, librispeech):
    utterances = add_rows(
        Scenario(list(librispeech), "s5", "s5"),
        ["go to the front desk and ask for mister quilter"] * 20,
    )
    data = add_candidate_column(
        utterances, lambda u: u.metadata["s5"].replace("mister quilter", "miss kilter")
    )
    assert gate(data, "s5", "new").verdict == "pass"


@pytest.mark.parametrize(
    ("guard", "pattern", "replacement"),
    [
        ("hallucinations", r"((?:\S+ ){600})", r"\1thanks for watching "),
        ("numbers", r"\bfive\b", "nine"),
        ("catastrophic-failures", r"((?:\S+ ){1500})(?:\S+ ){12}", r"\1"),
    ],
)
def test_damage_in_long_recordings_is_blocked(gate, shared, guard, pattern, replacement):
    calls = read_recordings(shared / "earnings21" / "calls.jsonl", DataOptions(needs_audio=False))
    data = add_candidate_column(
        calls, lambda u: re.sub(pattern, replacement, u.metadata["rev_espnet"])
    )
    result = gate(data, "rev_espnet", "new", margin="2pp")
    assert result.gate.interval[1] < result.gate.margin
    assert_blocked(result, guard)


def test_a_destroyed_group_is_blocked_even_if_it_was_served_badly(gate, librispeech):
    def plant(index, utterance):
        words = utterance.text.split()
        old = " ".join(w if index > 3 or i % 5 == 0 else "blah" for i, w in enumerate(words))
        site, new = ("office", old) if index > 3 else ("remote", "")
        return utterance.replace(metadata={"old": old, "new": new, "site": site})

    result = gate([plant(*item) for item in enumerate(librispeech)], "old", "new", by="site")
    assert_blocked(result, "site=remote")


def test_hundreds_of_tiny_groups_do_not_block_a_better_system(gate, artie):
    assert gate(artie, "ds_0_5_1", "ds_0_7_3", by="speaker").verdict == "pass"


def test_text_on_all_no_speech_audio_is_blocked(gate_with, scenario):
    result = gate_with(lambda u, text: text if u.text else "you", add_rows(scenario, [""] * 7))
    assert_blocked(result, "text-on-no-speech")


def test_a_lost_keyword_is_blocked(gate_with, scenario):
    utterances = add_rows(scenario, ["she takes xarelto daily"] * 7)
    result = gate_with(
        lambda _, text: text.replace("xarelto", "zarelto"), utterances, keywords=["xarelto", "the"]
    )
    assert result.gate.damaged_keywords == ("xarelto",)
    assert_blocked(result, "xarelto")


def test_one_bad_utterance_is_not_severe_damage(gate_with, scenario):
    first = scenario.utterances[0].id
    result = gate_with(lambda u, text: text + " no more" * 10 if u.id == first else text)
    assert result.verdict == "pass"


def record_int8_baseline(project):
    run = [f"--asr-data={INT8_LOOP}", "--asr-baseline=asr.json"]
    project.run("--asr=prod=column:old", *run, "--asr-update")
    return run


@pytest.mark.parametrize("column", ["int8", "int8_noloop"])
def test_a_loop_does_not_soften_a_failure(project, column):
    run = record_int8_baseline(project)
    result, report = project.run_with_report(
        f"--asr=prod=column:{column}", *run, "--asr-inconclusive=warn"
    )
    assert (result.ret, report["gates"][0]["verdict"]) == (1, "fail")


def test_warn_does_not_waive_a_change_past_the_margin(project):
    run = [*record_int8_baseline(project), "--asr-limit=4", "--asr-inconclusive=warn"]
    result, report = project.run_with_report("--asr=prod=column:int8", *run)
    (row,) = report["gates"]
    assert row["delta"] > row["margin"]
    assert (result.ret, row["verdict"]) == (1, "inconclusive")


def test_warn_does_not_waive_severe_damage(project):
    rows = [f"{n},open the door now,open the door now,open the door now,a" for n in range(900)]
    rows += [f"x{n},shut the gate now,shut the gate now,,b" for n in range(2)]
    project.write_file("data.csv", "\n".join(["id,text,old,new,accent", *rows]))
    run = [
        "--asr-data=data.csv",
        "--asr-baseline=asr.json",
        "--asr-group=accent",
        "-k",
        "regression",
    ]
    project.run("--asr=prod=column:old", *run, "--asr-update")
    result, report = project.run_with_report(
        "--asr=prod=column:new", *run, "--asr-inconclusive=warn"
    )
    (row,) = report["gates"]
    assert row["delta"] < row["margin"]
    assert (result.ret, row["verdict"], row["damaged_slices"]) == (1, "inconclusive", ["accent=b"])


@pytest.mark.parametrize(("hypothesis", "verdict"), [("", "pass"), ("thank you", "fail")])
def test_no_speech_audio_alone_can_be_gated(project, hypothesis, verdict):
    project.write_file(
        "data.csv", "id,text,old,new\n" + "".join(f"{n},,,{hypothesis}\n" for n in range(7))
    )
    run = ["--asr-data=data.csv", "--asr-blank=no-speech", "--asr-baseline=asr.json"]
    assert project.run("--asr=prod=column:old", *run, "--asr-update").ret == 0
    result, report = project.run_with_report("--asr=prod=column:new", *run)
    assert (result.ret, report["gates"][0]["verdict"]) == (verdict != "pass", verdict)


def test_a_guard_can_be_ignored_by_name(project):
    rows = [f"{n},go to gate,go to gate,go to gate" for n in range(900)]
    rows += [f"x{n},go to gate six,go to gate six,go to gate ten" for n in range(10)]
    project.write_file("data.csv", "\n".join(["id,text,old,new", *rows]))
    run = ["--asr-data=data.csv", "--asr-baseline=asr.json", "--asr-margin=2pp"]
    project.run("--asr=prod=column:old", *run, "--asr-update")
    run.append("--asr=prod=column:new")
    assert project.run(*run, "--asr-ignore-metric=negations").ret == 1
    assert project.run(*run, "--asr-ignore-metric=numbers").ret == 0
    assert "Did you mean 'numbers'" in project.get_usage_error(*run, "--asr-ignore-metric=number")


def test_words_and_characters_are_gated_apart(project):
    rows = [f"d{n},de,mach das licht an,mach das licht an,mach das licht aus" for n in range(10)]
    rows += [f"z{n},zh,请打开厨房的灯,请打开出房的等,请打开厨房的灯" for n in range(10)]
    project.write_file("data.csv", "\n".join(["id,language,text,old,new", *rows]))
    run = ["--asr-data=data.csv", "--asr-baseline=asr.json"]
    project.run("--asr=prod=column:old", *run, "--asr-update")
    result, report = project.run_with_report("--asr=prod=column:new", *run)
    assert result.ret == 1
    assert {row["set"]: (row["verdict"], row["wer"]) for row in report["gates"]} == {
        "recordings (words)": ("fail", 0.25),
        "recordings (characters)": ("pass", 0),
    }


@pytest.mark.parametrize(("margin", "expected"), [("0.5pp", 0.005), ("2 pp", 0.02), ("0.01", 0.01)])
def test_a_margin_is_read_and_printed_with_its_unit(project, margin, expected):
    run = [*record_int8_baseline(project), f"--asr-margin={margin}"]
    result, report = project.run_with_report("--asr=prod=column:old", *run)
    assert report["gates"][0]["margin"] == pytest.approx(expected)
    assert re.search(rf"margin of {100 * expected:.2f} pp", result.stdout.str())


@pytest.mark.parametrize("margin", ["0.5", "0.2", "1", "5", "100pp", "-1pp", "nan"])
def test_a_margin_that_is_implausible_is_rejected(project, margin):
    assert (
        "pp"
        in project.get_usage_error("--asr=column:old", f"--asr-margin={margin}").partition(": ")[2]
    )


def test_unlabelled_utterances_are_a_slice(gate, librispeech):
    data = [
        u.replace(metadata={**u.metadata, "gender": "unknown", "new": ""}) if index < 3 else u
        for index, u in enumerate(add_candidate_column(librispeech, lambda u: u.metadata["s5"]))
    ]
    assert gate(data, "s5", "new", by="gender").gate.damaged_slices == ("no gender",)


@pytest.mark.parametrize("has_user_test", [False, True])
@pytest.mark.parametrize(("column", "exit_code"), [("half", 0), ("speaker", 1)])
def test_a_column_with_no_testable_group_is_not_green(project, has_user_test, column, exit_code):
    rows = [f"{n},s{n},{n % 2},open the door,open the door" for n in range(20)]
    project.write_file("data.csv", "\n".join(["id,speaker,half,text,hyp", *rows]))
    if has_user_test:
        project.write_file(
            "test_user.py",
            "import pytest_asrdiff as ad\ndef test_gate(asr, recordings, asr_baseline):\n"
            "    ad.assert_no_regression(asr, recordings, baseline=asr_baseline)",
        )
    run = ["--asr=column:hyp", "--asr-data=data.csv", "--asr-baseline=asr.json"]
    project.run(*run, "--asr-update")
    assert project.run(*run, f"--asr-group={column}").ret == exit_code


@pytest.mark.parametrize(
    ("reference", "hypothesis", "name"),
    [
        ("go to gate six", "go to gate ten", "numbers"),
        ("do take the tablets", "do not take the tablets", "negations"),
        ("she takes xarelto daily", "she takes zarelto daily", "keywords"),
        ("open the door", "open the door thanks for watching", "hallucinations"),
        ("open the door", "", "catastrophic-failures"),
        ("", "you", "text-on-no-speech"),
    ],
)
def test_each_guard_blocks_within_the_wer_margin(gate, transcripts, reference, hypothesis, name):
    utterances = add_rows(Scenario(transcripts, "wav2vec", "wav2vec"), [reference] * 20)
    data = add_candidate_column(
        utterances, lambda u: hypothesis if u.id.startswith("added") else u.metadata["wav2vec"]
    )
    result = gate(data, "wav2vec", "new", keywords=["xarelto"] * (name == "keywords"))
    assert result.gate.delta < result.gate.margin
    assert_blocked(result, name)


@pytest.mark.parametrize(("label", "name"), [("remote", "site=remote"), ("", "no site")])
@pytest.mark.parametrize(("step", "reason"), [(8, "worse_slice"), (128, "severe_damage")])
def test_a_destroyed_slice_is_blocked(gate, transcripts, label, name, step, reason):
    def plant(index, utterance):
        site, hypothesis = "office", utterance.text
        if index % step == 0:
            site, hypothesis = (
                label,
                " ".join(f"blah{c}" for c in "abcdefghijklmnop"[: len(hypothesis.split())]),
            )
        return utterance.replace(metadata={"old": utterance.text, "new": hypothesis, "site": site})

    result = gate(
        [plant(*pair) for pair in enumerate(transcripts)], "old", "new", by="site", margin="30pp"
    )
    assert (result.reason, result.gate.tested_columns) == (reason, ("site",))
    assert [row.column for row in result.gate.slices if row.name == name] == ["site"]
    assert_blocked(result, name)


def test_a_loss_on_short_utterances_alone_fails(gate, transcripts):
    def plant(utterance):
        words = utterance.text.split()
        new = words[:-2] if len(words) < 8 else words
        return utterance.replace(metadata={"old": utterance.text, "new": " ".join(new)})

    result = gate(list(map(plant, transcripts)), "old", "new", margin="15pp")
    assert result.gate.failed_slices == ("length=under 8 words",)
