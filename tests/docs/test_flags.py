import re

from manual import PAGES, ROOT

from pytest_asrdiff.config.settings import OPTIONS

FLAGS = {option.flag for option in OPTIONS.values()}
FLAG = re.compile(r"--(?:asr|tts|speechglue)\b(?:-[a-z]+)*(?![a-z*-])")


def find_flags(files):
    return {flag for file in files for flag in FLAG.findall(file.read_text(encoding="utf-8"))}


def test_help_explains_every_flag(project, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    shown = project.run("--help", fake_voices=False, relations=True).stdout.str()
    section = shown.partition("speech recognition testing")[2].partition("\n\n")[0]
    entries = [entry.split() for entry in re.split(r"\n  (?=--)", section)[1:]]
    explained = {FLAG.match(usage)[0] for usage, *words in entries if len(words) >= 4}
    assert explained == FLAGS


def test_the_manual_names_every_flag():
    assert FLAGS - find_flags(PAGES) == set()


def test_no_page_example_or_benchmark_names_a_flag_that_does_not_exist():
    scripts = [*ROOT.glob("examples/*.*"), *ROOT.glob("benchmarks/*.py")]
    assert find_flags([*PAGES, *scripts]) - FLAGS == set()
