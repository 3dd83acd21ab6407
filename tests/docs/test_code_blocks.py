"""Every code block of the manual runs, in a reader's directory and with stubs for the models.

| Block     | How it is tested                                                              |
|-----------|-------------------------------------------------------------------------------|
| `python`  | by pytest if it defines a test, as conftest.py if a hook, or else as a script |
| `toml`    | as pyproject.toml: the settings load, and each backend takes its options      |
| `console` | each `$` line in turn, by the entry of `PROGRAMS` for its first word          |
| `text`    | as the output of the block before it                                          |

A word after the language changes that: `exit=1` expects pytest to fail, and `no-run` only checks
the flags and settings of commands that need a server. Files that blocks name are in conftest.py.
"""

import ast
import re
import subprocess
import sys
import tomllib
from itertools import takewhile
from pkgutil import resolve_name

import model_stubs
import pytest
from manual import PAGES, ROOT, blocks, tokens

from pytest_asrdiff.backends.registry import create_backend
from pytest_asrdiff.runtime import rewriting

BLOCKS = [block for page in PAGES for block in blocks(page)]


def parametrize_blocks(language):
    selected = [block for block in BLOCKS if block.language == language]
    return pytest.mark.parametrize("block", selected, ids=str)


def list_flags(words):
    return [word.partition("=")[0] for word in words if word.startswith("--")]


def assert_shown(block, output):
    """A run's figures vary, so look for the shape of the first line that the manual shows."""

    def shape(text):
        return " ".join(re.sub(r"\d[\d.,]*", "0", text).split())

    assert block.output is None or shape(block.output.splitlines()[0]) in shape(output)


def assert_backends_take_their_options(settings):
    for spec in (*settings.asr, *settings.tts):
        create_backend(spec, settings)


def test_no_block_is_left_out():
    assert {block.language for block in BLOCKS} == {"python", "toml", "console"}
    assert [str(b) for b in BLOCKS if b.marks and b.language != "console"] == []
    assert {mark for block in BLOCKS for mark in block.marks} <= {"exit=1", "no-run"}


@pytest.mark.models  # DistilBERT has no stub.
@parametrize_blocks("python")
def test_python(block, reader, monkeypatch, capfd):
    monkeypatch.setattr(rewriting, "_custom_transformations", {})
    flags = ["--asr=wav2vec,whisper"]
    if tests := re.findall(r"^def test_", block.code, re.MULTILINE):
        reader.write("test_block.py", block.code)
        flags += ["--asr-data=test.csv", "--asr-suite=never"]
        if "asr_baseline" in block.code:
            flags.append("--asr-baseline=asr.json")
            assert reader.pytest(*flags, "--asr-update").exit_code == 0
        run = reader.pytest(*flags)
        assert run.exit_code == 0, run.output
        assert run.outcomes["passed"] >= len(tests)
        assert_shown(block, run.output)
    elif re.search(r"^def pytest_", block.code, re.MULTILINE):
        reader.write("conftest.py", block.code)
        run = reader.pytest(*flags, "-k", "test_accuracy")
        assert run.exit_code == 0, run.output
        assert_shown(block, run.output)
    else:
        model_stubs.install_stubs(monkeypatch)
        exec(compile(block.code, str(block), "exec"), {"__name__": "__main__"})
        assert block.output in (None, capfd.readouterr().out)


@parametrize_blocks("toml")
def test_toml(block, reader):
    reader.write("pyproject.toml", block.code)
    settings = reader.settings()
    assert settings.explicit, "it sets nothing in [tool.asrdiff]"
    assert_backends_take_their_options(settings)
    assert block.output is None


def run_pytest(words, block, reader):
    if words == ["scripts/pytest", "-n", "2"]:  # That is this very run.
        return subprocess.check_output(["bash", "-n", ROOT / words[0]], text=True)
    arguments = words[1:]
    if "no-run" in block.marks:
        assert_backends_take_their_options(reader.settings(*arguments))
        return ""
    assert not any("://" in word for word in words), "never call a server: mark it `no-run`"
    if any("cmd:" in word for word in words):
        arguments += ["--asr-corpus=sentence.txt", "-k", "test_accuracy"]
    if any(word.startswith("--speechglue=") for word in words):
        arguments += ["--speechglue-train=20", "--speechglue-test=10"]
    run = reader.pytest(*arguments)
    assert run.exit_code == ("exit=1" in block.marks), run.output
    return run.output


def run_python(words, block=None, reader=None):
    if words[1] == "-m":
        reader.write("pyproject.toml", "[tool.asrdiff]\ncache = 'own'")  # It may clear the cache.
        arguments = takewhile(lambda word: word != ">", words[1:])
        output = subprocess.check_output([sys.executable, *arguments], text=True)
        assert words[-2] != ">" or output == (ROOT / words[-1]).read_text(encoding="utf-8")
        return output
    # A benchmark is too slow to run, and test_example_files.py answers for an example.
    source = (ROOT / words[1]).read_text(encoding="utf-8")
    for flag in list_flags(words):
        assert f'"{flag}"' in source or flag.startswith("--asr")  # test_flags.py has those.
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pytest_asrdiff"):
            for name in node.names:
                resolve_name(f"{node.module}.{name.name}")
    return ""


def check_pip(words, *_):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert words[1] == "install"
    for extras in re.findall(r"(?:asrdiff|\.)\[(.*?)\]", " ".join(words)):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])
    return ""


def check_dask(words, *_):
    """It would start a server, so look for its flags in its help."""
    usage = subprocess.check_output([sys.executable, "-m", *words[:2], "--help"], text=True)
    assert set(list_flags(words)) <= set(re.findall(r"--[\w-]+", usage))
    return ""


PROGRAMS = {
    "pytest": run_pytest,
    "scripts/pytest": run_pytest,
    "python": run_python,
    "env": lambda words, *rest: PROGRAMS[words[2]](words[2:], *rest),
    "pip": check_pip,
    "dask": check_dask,
}


@pytest.mark.models
@parametrize_blocks("console")
def test_console(block, reader):
    outputs = [PROGRAMS[words[0]](words, block, reader) for words in block.commands]
    assert_shown(block, "\n".join(outputs))


def test_commands_in_the_prose():
    spans = (t.content for page in PAGES for t in tokens(page) if t.type == "code_inline")
    commands = [span.split() for span in spans if re.match(r"pip install |python \S+\.py", span)]
    assert commands
    for words in commands:
        PROGRAMS[words[0]](words)
