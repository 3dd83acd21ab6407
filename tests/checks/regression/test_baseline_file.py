"""Recording a baseline and gating against it, through the command line."""

import json
import shlex

import fakes
import pytest

from pytest_asrdiff.types import to_wav

BASELINE = "--asr-baseline=asr.json"
GOOD, BAD = "--asr=prod=py:fakes:perfect", "--asr=prod=py:fakes:substitute_words"


def read_entries(project, label="prod"):
    return json.loads((project.path / "asr.json").read_text())["asrs"][label]["utterances"]


def write_recordings(project, texts, name="data.csv"):
    for utterance_id, text in texts.items():
        project.write_file(f"{utterance_id}.wav", to_wav(fakes.voice(text)))
    project.write_file(name, "audio,text\n" + "".join(f"{u}.wav,{t}\n" for u, t in texts.items()))
    return f"--asr-data={name}"


def create_references(count):
    return {f"u{n}": f"open the kitchen door {'x' * (n + 1)}" for n in range(count)}


def parse_suggested_command(result):
    command = result.stdout.str().partition("old model: ")[2].splitlines()[0]
    return shlex.split(command)[1:]


def test_record_then_gate(project):
    recording = project.run(GOOD, BASELINE, "--asr-update")
    recording.assert_outcomes(passed=1)
    recording.stdout.fnmatch_lines(["*can resolve a margin of about*", "Baseline: 60 transcripts*"])
    saved = (project.path / "asr.json").read_text()
    ids = [entry["id"] for entry in read_entries(project)]
    assert ids == sorted(ids)
    assert sum('"heard"' in line for line in saved.splitlines()) == 60
    assert str(project.path) not in saved

    project.run(GOOD, BASELINE).assert_outcomes(passed=1)
    result, report = project.run_with_report(BAD, BASELINE)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["WER 0.00% -> *", "Newly missed: *", "*baseline:", "*audio: *.wav"]
    )
    assert report["gates"][0]["verdict"] == "fail"
    project.run(GOOD, BASELINE, "--asr-update")
    assert (project.path / "asr.json").read_text() == saved


def test_xdist_writes_the_same_file(project):
    project.write_file("phrases.txt", "open the door\nclose the door\n")
    run = [
        "--asr=a=py:fakes:perfect,b=py:fakes:kitten",
        "--asr-phrases=phrases.txt",
        "--asr-update",
    ]
    for name, workers in (("serial", "-n0"), ("shared", "-n2")):
        result = project.run(*run, f"--asr-baseline={name}.json", workers, subprocess=True)
        result.assert_outcomes(passed=6)
    assert (project.path / "serial.json").read_text() == (project.path / "shared.json").read_text()


def test_failed_and_partial_updates_lose_no_entry(project):
    project.run("--asr=prod=py:fakes:perfect,other=py:fakes:perfect", BASELINE, "--asr-update")
    recorded = read_entries(project)
    failed = project.run(
        "--asr=prod=py:fakes:substitute_words,other=py:fakes:raise_error",
        BASELINE,
        "--asr-update=force",
    )
    failed.stdout.fnmatch_lines(["Baseline: not written*"])
    assert read_entries(project) == recorded

    project.run(BAD, BASELINE, "--asr-update=force", "--asr-limit=10").assert_outcomes(passed=1)
    assert sum(entry.get("model", 0) for entry in read_entries(project)) == 50
    assert read_entries(project, "other") == recorded
    project.run(GOOD, BASELINE).stdout.fnmatch_lines(["*The baseline mixes recordings of*"])


def test_new_and_altered_audio_must_be_added_by_the_old_model(project):
    data = write_recordings(project, create_references(40))
    project.run(GOOD, BASELINE, data, "--asr-update")
    write_recordings(project, create_references(42) | {"u0": "another sentence"})
    result = project.run(BAD, BASELINE, data)
    result.stdout.fnmatch_lines(["*lacks 3 of the 42 utterances*--asr=prod=py:fakes:perfect*"])

    rejected = project.run(BAD, BASELINE, data, "--asr-update=new")
    rejected.stdout.fnmatch_lines(["*must not approve a candidate*"])
    assert rejected.ret != 0
    assert len(read_entries(project)) == 40

    project.run(*parse_suggested_command(result), fake_voices=False).assert_outcomes(passed=1)
    project.run(GOOD, BASELINE, data).assert_outcomes(passed=1)
    project.run(BAD, BASELINE, data).stdout.fnmatch_lines(["Gate: FAIL*"])


def test_a_candidate_under_the_old_name_cannot_add_utterances(project):
    project.write_file("model.py", "from fakes import perfect as transcribe")
    project.run(
        "--asr=py:model:transcribe",
        BASELINE,
        write_recordings(project, create_references(5)),
        "--asr-update",
    )
    project.write_file("model.py", "from fakes import kitten as transcribe  # retrained")
    data = write_recordings(project, create_references(9))
    result = project.run("--asr=py:model:transcribe", BASELINE, data, "--asr-update=new")
    result.stdout.fnmatch_lines(["*differs on 5 of 5 recorded utterances*"])


def test_utterances_are_matched_by_their_bytes_and_both_sides_are_scored_now(project):
    texts = create_references(40)
    project.run(
        "--asr=prod=py:fakes:kitten", BASELINE, write_recordings(project, texts), "--asr-update"
    )
    renamed = {f"moved/{utterance_id}-b": text for utterance_id, text in reversed(texts.items())}
    data = write_recordings(project, renamed, "moved.csv")
    assert project.run_with_report(GOOD, BASELINE, data)[1]["gates"][0]["delta"] == pytest.approx(
        -0.2
    )
    manifest = project.path / "moved.csv"
    manifest.write_text(manifest.read_text().replace("kitchen", "kitten"))
    assert project.run_with_report(GOOD, BASELINE, data)[1]["gates"][0]["delta"] == pytest.approx(
        0.2
    )


def test_rows_without_ids_are_never_matched_by_their_number(project):
    rows = [f"door {'x' * n},door {'x' * n}\n" for n in range(1, 41)]
    project.write_file("data.csv", "text,heard\n" + "".join(rows))
    run = ["--asr=column:heard", BASELINE, "--asr-data=data.csv"]
    project.run(*run, "--asr-update")
    project.write_file("data.csv", "text,heard\n" + "".join(reversed(rows)))
    (gate,) = project.run_with_report(*run)[1]["gates"]
    assert (gate["baseline_wer"], gate["verdict"]) == (0, "pass")


@pytest.mark.parametrize(
    ("change", "tts", "outcome"),
    [
        ("samples + 1 / 32768", "v=py:custom_tts:speak", "Gate: PASS*"),
        ("samples * 0.5", "v=py:custom_tts:speak", "*The voice v has changed*sound different*"),
        ("samples", "v=py:fakes:second_voice", "*The voice v has changed*is now py:fakes:second*"),
        ("samples", "w=py:custom_tts:speak", "*The voice has changed: this run speaks with w*"),
    ],
)
def test_a_changed_voice_is_named_and_rounding_is_tolerated(project, change, tts, outcome):
    voice = "import fakes\ndef speak(text):\n    samples = fakes.voice(text)\n    return {}\n"
    project.write_file("custom_tts.py", voice.format("samples"))
    project.run(GOOD, BASELINE, "--tts=v=py:custom_tts:speak", "--asr-update", fake_voices=False)
    project.write_file("custom_tts.py", voice.format(change))
    project.run(GOOD, BASELINE, f"--tts={tts}", fake_voices=False).stdout.fnmatch_lines([outcome])


def test_inconclusive_fails_unless_told_to_warn(project):
    # Each model misses a word that the other recognises, so the measured change is 0.
    rows = [f"{n},open door {n},open door {n},open door {n}" for n in range(8)]
    rows += ["a,open the door,open the drawer,open the door", "b,go home,go home,go foam"]
    project.write_file("data.csv", "\n".join(["id,text,old,new", *rows]))
    project.run("--asr=prod=column:old", BASELINE, "--asr-data=data.csv", "--asr-update")
    run = ["--asr=prod=column:new", BASELINE, "--asr-data=data.csv"]
    result = project.run(*run)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Inconclusive*", "Settling it would take about * utterances*"])
    result, report = project.run_with_report(*run, "--asr-inconclusive=warn")
    result.assert_outcomes(passed=1, warnings=1)
    assert report["gates"][0]["verdict"] == "inconclusive"


@pytest.mark.parametrize("limit", [1, 4, 20])
def test_identical_transcripts_pass_on_few_utterances(project, limit):
    project.run(BAD, BASELINE, "--asr-update", f"--asr-limit={limit}")
    project.run(BAD, BASELINE, f"--asr-limit={limit}").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:-200], "invalid baseline file"),
        (lambda text: '{"name": "my package"}', "not a baseline file"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "Upgrade pytest-asrdiff"),
        (lambda text: text.replace("\n", "\n<<<<<<< HEAD\n", 1), "line 2 starts a merge conflict"),
        (lambda text: text.replace('"heard"', '"herd"', 1), "herd"),
    ],
)
def test_a_file_that_is_unreadable_is_rejected_and_never_overwritten(project, edit, cause):
    project.run(GOOD, BASELINE, "--asr-update")
    damaged = edit((project.path / "asr.json").read_text())
    project.write_file("asr.json", damaged)
    assert cause in project.get_usage_error(GOOD, BASELINE)
    assert cause in project.get_usage_error(GOOD, BASELINE, "--asr-update")
    assert (project.path / "asr.json").read_text() == damaged


def test_a_file_saved_on_windows_reads_the_same(project):
    project.run(GOOD, BASELINE, "--asr-update")
    project.write_file(
        "asr.json", "\ufeff" + (project.path / "asr.json").read_text().replace("\n", "\r\n")
    )
    project.run(GOOD, BASELINE).assert_outcomes(passed=1)


def test_errors_name_the_missing_input(project):
    assert "asr.json: no such file" in project.get_usage_error(GOOD, BASELINE)
    assert "Add --asr-baseline" in project.get_usage_error(GOOD, "--asr-update")
    assert "Write 1pp" in project.get_usage_error(GOOD, BASELINE, "--asr-margin=1")
    project.run(GOOD, BASELINE, "--asr-update")
    assert "no ASR labelled 'new', only 'prod'" in project.get_usage_error(
        "--asr=new=py:fakes:kitten", BASELINE
    )
    project.run(GOOD, BASELINE, "--asr-group=accent").stdout.fnmatch_lines(["*no column 'accent'*"])
    project.write_file("pyproject.toml", "[tool.asrdiff]\nupdate = 'all'")
    assert "every run would record" in project.get_usage_error(GOOD, BASELINE)


@pytest.mark.parametrize(
    ("config", "mismatch_count", "is_accepted"),
    [("", 0, True), ("", 1, False), ("version = 1", 2, True), ("version = 1", 3, False)],
)
def test_only_a_versioned_backend_may_differ_on_two_percent(
    project, config, mismatch_count, is_accepted
):
    project.write_file("pyproject.toml", f"[tool.asrdiff.asr.prod]\n{config}")
    project.write_file(
        "model.py",
        "import fakes, pathlib\ndef transcribe(samples):\n    text = fakes.perfect(samples)\n"
        "    return 'blah' if text.count('x') <= int(pathlib.Path('state').read_text()) else text",
    )
    run = ["--asr=prod=py:model:transcribe", BASELINE, "--asr-cache=off"]
    project.write_file("state", "0")
    project.run(*run, write_recordings(project, create_references(100)), "--asr-update")
    project.write_file("state", str(mismatch_count))
    data = write_recordings(project, create_references(101))
    assert project.run(*run, data, "--asr-update=new").ret == (not is_accepted)
    assert len(read_entries(project)) == 100 + is_accepted
