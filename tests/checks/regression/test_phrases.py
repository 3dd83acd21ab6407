import shlex

import fakes
import pytest

from pytest_asrdiff.datasets.phrases import read_phrases
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.types import to_wav

PHRASES = "--asr-phrases=phrases.txt"
BASELINE = "--asr-baseline=asr.json"


def test_one_test_for_each_phrase_asr_and_voice(project):
    project.write_file("phrases.txt", "the kitchen, please\nthe hall\n")
    asrs = "--asr=a=py:fakes:perfect,b=py:fakes:kitten"
    result = project.run(asrs, "--tts=py:fakes:second_voice", PHRASES, "-k", "phrase")
    result.assert_outcomes(passed=6, failed=2)
    command = result.stdout.str().partition("Repeat with: ")[2].splitlines()[0]
    project.run(*shlex.split(command)[1:], fake_voices=False).assert_outcomes(failed=1)
    deselected = project.run(asrs, PHRASES, "-k", "accuracy")
    assert deselected.ret == pytest.ExitCode.TESTS_FAILED
    deselected.stdout.fnmatch_lines(["ERROR: --asr-phrases asks for a check*"])


def test_spellings_spoken_forms_and_recordings(project):
    project.write_file("good.wav", to_wav(fakes.voice("call home")))
    project.write_file("bad.wav", to_wav(fakes.voice("call rome")))
    project.write_file(
        "phrases.csv",
        "Text;Accept;Say;Audio\nthe kitchen;the chicken|the kitten;;\nkitten;;kitchen;\n"
        "call home;;;good.wav\ncall home;;;bad.wav\n",
    )
    result = project.run("--asr=py:fakes:kitten", "--asr-phrases=phrases.csv", "-k", "phrase")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*audio: *bad.wav"])


def test_known_failures_new_failures_and_fixes(project):
    project.write_file("phrases.txt", "the kitchen\nthe hall\n")
    project.write_file("models.py", "import fakes\nnew = fakes.make_replacing_asr('hall', 'hole')")
    old, run = "--asr=prod=py:fakes:kitten", [PHRASES, BASELINE]
    project.run(old, *run, "--asr-update").assert_outcomes(passed=2, xfailed=1)
    project.run(old, *run).assert_outcomes(passed=2, xfailed=1)
    result = project.run("--asr=prod=py:models:new", *run, "--asr-margin=0.1")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(
        ['*"the hall", which its baseline passed*', '*Fixed:*"the kitchen"*']
    )

    project.write_file("phrases.txt", "my kitchen\n")
    project.run(old, *run).assert_outcomes(passed=1, failed=1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,acept\nhello,hullo\n", "Did you mean 'accept'?"),
        ("text,audio\nhello,gone.wav\n", "row 2"),
        ("text,say\n,hello\n", "has no words"),
        ("text,say\n", "no phrases"),
        ('text\n"lights\noff"\n', "row 2: an unclosed quote"),
    ],
)
def test_an_invalid_table_is_rejected(project, content, cause):
    project.write_file("phrases.csv", content)
    result = project.run("--asr=py:fakes:perfect", "--asr-phrases=phrases.csv")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert cause in result.stderr.str()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.jsonl", '{"text": "a b", "accept": ["a|c", " d ", 4]}', [("a b", "a|c", "d", "4")]),
        ("p.csv", "text\nlights off, please\nstop\n", [("lights off, please",), ("stop",)]),
        ("p.csv", 'Mine\nText\n"a, b"\nc; d\n', [("a, b",), ("c; d",)]),
    ],
)
def test_json_lists_and_single_columns(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert [phrase.spellings for phrase in read_phrases(tmp_path / name)] == expected


@pytest.mark.parametrize("cell", ['"say": ["b"]', '"accept": {"b": 1}', '"accept": [["b"]]'])
def test_json_that_is_not_text_is_never_dropped(tmp_path, cell):
    (tmp_path / "p.jsonl").write_text(f'{{"text": "a", {cell}}}')
    with pytest.raises(DataError, match=r"row 1: its `\w+` .* string"):
        read_phrases(tmp_path / "p.jsonl")


@pytest.mark.parametrize("config", ["", "version = 1"])
def test_a_candidate_cannot_add_a_phrase_that_it_fails(project, config):
    project.write_file("pyproject.toml", f"[tool.asrdiff.asr.prod]\n{config}")
    # The weights change, while the code and the `version` do not.
    project.write_file(
        "m.py",
        "import fakes, pathlib\ndef t(samples):\n"
        "    return fakes.perfect(samples).replace('kitchen', pathlib.Path('weights').read_text())",
    )
    project.write_file("weights", "kitchen")
    project.write_file("corpus.txt", "".join(f"door {n}\n" for n in range(8)) + "the kitchen\n")
    project.write_file("phrases.txt", "play music\n")
    run = ["--asr=prod=py:m:t", PHRASES, BASELINE, "--asr-corpus=corpus.txt", "--asr-cache=off"]
    project.run(*run, "--asr-update")
    saved = (project.path / "asr.json").read_text()
    project.write_file("phrases.txt", "play music\nturn off the kitchen lights\n")
    project.write_file("weights", "kitten")
    project.run(*run, "--asr-update=new").stdout.fnmatch_lines(["*differs on 1 of 9 recorded*"])
    assert (project.path / "asr.json").read_text() == saved

    project.write_file("weights", "kitchen")
    project.run(*run, "--asr-update=new").assert_outcomes(passed=3)
    project.write_file("weights", "kitten")
    project.run(*run).stdout.fnmatch_lines(["FAILED*turn_off_the_kitchen_lights*"])


@pytest.mark.parametrize(
    ("old", "corpus", "config", "excused"),
    [
        ("perfect", "the door", "", False),
        ("kitten", "the kitchen door", "", False),
        ("kitten", "the door", "[tool.asrdiff.asr.prod]\nversion = 1", True),
    ],
)
def test_recording_a_new_phrases_failure_requires_an_equal_fingerprint(
    project, old, corpus, config, excused
):
    project.write_file("pyproject.toml", config)
    project.write_file("corpus.txt", corpus)
    project.write_file("m.py", f"from fakes import {old} as t")
    run = ["--asr=prod=py:m:t", BASELINE, "--asr-corpus=corpus.txt"]
    project.run(*run, "--asr-update")
    project.write_file("m.py", "from fakes import kitten as t  # again")
    project.write_file("phrases.txt", "turn off the kitchen lights\n")
    result = project.run(*run, PHRASES, "--asr-update=new")
    result.assert_outcomes(passed=1, xfailed=excused, failed=not excused)
    assert ("lights" in (project.path / "asr.json").read_text()) == excused
