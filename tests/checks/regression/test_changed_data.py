"""The gate on data that changed after the baseline was recorded."""

import csv

import pytest

RUN = ["--asr-baseline=asr.json", "--asr-data=data.csv"]
OLD = "--asr=prod=column:old"
COMMANDS = [f"turn on the {room} light" for room in ("hall", "desk", "porch", "garden", "attic")]


def write_rows(project, rows, header=("id", "text", "old")):
    with (project.path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def number_rows(texts):
    return [(n, text, text) for n, text in enumerate(texts)]


def test_renumbered_real_rows_are_counted(project, shared):
    with (shared / "transcripts" / "librispeech-test-clean.csv").open() as file:
        rows = [(row["text"], row["s5"]) for row in csv.DictReader(file)][:300]
    write_rows(project, [(n, *row) for n, row in enumerate(rows)])
    project.run(OLD, *RUN, "--asr-update")
    del rows[200]
    write_rows(project, [(n, *row) for n, row in enumerate(rows)])
    for update in ([], ["--asr-update=new"]):
        result = project.run(OLD, *RUN, *update)
        result.assert_outcomes(failed=1)
        result.stdout.fnmatch_lines(["*99 of 299 ids now name other utterances*"])
    project.run(OLD, *RUN, "--asr-update")
    assert project.run(OLD, *RUN).ret == 0


@pytest.mark.parametrize(
    ("texts", "count"),
    [
        ([*COMMANDS[:3], COMMANDS[4]], 1),
        ([COMMANDS[1], COMMANDS[0], *COMMANDS[2:]], 2),
        (["what is the weather like", *COMMANDS[1:]], 1),
        (["turn off the hall lights", *COMMANDS[1:]], 0),
        ([f"{text.upper()}." for text in COMMANDS], 0),
    ],
)
def test_a_reused_id_is_distinguished_from_a_correction(project, texts, count):
    write_rows(project, number_rows(COMMANDS))
    project.run(OLD, *RUN, "--asr-update")
    write_rows(project, number_rows(texts))
    result = project.run(OLD, *RUN, "--asr-normalizer=none")
    result.stdout.fnmatch_lines([f"*{count} of * ids now name other*" if count else "Gate: *"])


def test_without_ids_a_corrected_reference_is_named_as_the_cause(project):
    write_rows(project, zip(COMMANDS, COMMANDS, strict=True), ("text", "old"))
    project.run(OLD, *RUN, "--asr-update")
    write_rows(project, zip(["turn it on", *COMMANDS[1:]], COMMANDS, strict=True), ("text", "old"))
    project.run(OLD, *RUN).stdout.fnmatch_lines(["*lacks 1 of*references have changed*"])


def test_a_model_that_nothing_identifies_cannot_add_utterances(project):
    write_rows(project, number_rows(COMMANDS))
    project.run(OLD, *RUN, "--asr-update")
    write_rows(project, [("new", "play music", "pay music")])
    result = project.run(OLD, *RUN, "--asr-update=new")
    result.stdout.fnmatch_lines(
        ["*nothing shows that*Put some recorded utterances*", "*not written*"]
    )
    write_rows(project, [*number_rows(COMMANDS), ("new", "play music", "pay music")])
    assert project.run(OLD, *RUN, "--asr-update=new").ret == 0


def test_keywords_that_no_reference_holds(project):
    write_rows(project, number_rows(COMMANDS))
    project.run(OLD, *RUN, "--asr-update")
    project.write_file("terms.txt", "hall, desk\n")
    result = project.run(OLD, *RUN, "--asr-keywords=terms.txt")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(['*No reference contains "hall, desk", so there is no keyword*'])
    project.write_file("terms.txt", "hall\ncellar\n")
    result = project.run(OLD, *RUN, "--asr-keywords=terms.txt")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(['*No reference contains "cellar"*'])


def test_only_a_usable_margin_is_advised(project):
    write_rows(project, [(1, "hi", "x y z"), (2, "yo", "yo")])
    result = project.run(OLD, *RUN, "--asr-update")
    result.stdout.fnmatch_lines(["*too little to resolve any useful margin*"])
    result.stdout.no_fnmatch_line("*--asr-margin*")


def test_rows_that_were_dropped_are_counted(project):
    rows = number_rows([f"open door {'x' * n}" for n in range(1, 51)])
    write_rows(project, rows)
    project.run(OLD, *RUN, "--asr-update")
    project.run(OLD, *RUN).stdout.no_fnmatch_line("*this gate lacks*")
    write_rows(project, rows[:35])
    project.run(OLD, *RUN).stdout.fnmatch_lines(["*has 15 utterances that this gate lacks."])


def test_an_update_reports_the_previous_wer(project):
    write_rows(project, number_rows(COMMANDS))
    project.run(OLD, *RUN, "--asr-update").stdout.fnmatch_lines(["*baseline WER is 0.00%. *"])
    write_rows(
        project, [(n, text, text.replace("turn", "burn")) for n, text in enumerate(COMMANDS)]
    )
    result = project.run(OLD, *RUN, "--asr-update=force")
    result.stdout.fnmatch_lines(["*baseline WER is 20.00%, in place of 0.00%. *"])


def test_a_missing_data_flag_is_named(project):
    write_rows(project, number_rows(COMMANDS))
    project.run(OLD, *RUN, "--asr-update")
    result = project.run("--asr=prod=py:fakes:perfect", RUN[0])
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*has only recordings for prod*--asr-data*"])
    result.stdout.no_fnmatch_line("*needs a corroborating ASR*")
