import os
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import model_stubs
import pytest

from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH, read_sentences
from pytest_asrdiff.plugin.flags import get_flags
from pytest_asrdiff.types import to_wav

# The programs of the `cmd:` examples. Each checks its arguments, and knows one sentence.
SENTENCE = "Open the window in the morning."
PROGRAMS = {
    "whisper-cli": f'[ "$5" = en ] && [ -s "$7" ] && echo "{SENTENCE}"',
    "flite": f'[ "$2" = "{SENTENCE}" ] && cp sentence.wav "$4"',
}


class Run(NamedTuple):
    exit_code: int
    outcomes: Counter
    output: str


@pytest.fixture(scope="session")
def manual_files():
    """Every file that the manual's commands name, by its path."""
    sentences = [
        text for text in read_sentences(BUILT_IN_CORPUS_PATH) if not {'"', ","} & set(text)
    ]
    utterances = list(enumerate(sentences[:100]))
    manifest = "audio,text,speaker,accent,gender\n" + "".join(
        f"{n}.wav,{text},s{n},{['us', 'uk'][n % 2]},{'fm'[n // 50]}\n" for n, text in utterances
    )
    labelled = [(text, n % 2) for n, text in enumerate(sentences)]
    files = {
        "test.csv": manifest,
        "calls/manifest.csv": manifest,
        "sentences.txt": "\n".join(sentences),
        "tests/sentences.txt": "\n".join(sentences),
        "sentence.txt": SENTENCE,
        "sentence.wav": to_wav(model_stubs.voice(SENTENCE)),
        **{f"bin/{name}": f"#!/bin/sh\n{script}\n" for name, script in PROGRAMS.items()},
    }
    for n, text in utterances:
        files[f"{n}.wav"] = files[f"calls/{n}.wav"] = to_wav(model_stubs.voice(text))
    for split, rows in {"train": labelled[:20], "dev": labelled[20:40]}.items():
        sst2 = "".join(f"{text}\t{label}\n" for text, label in rows)
        files[f"glue/SST-2/{split}.tsv"] = f"sentence\tlabel\n{sst2}"
        files[f"glue/CoLA/{split}.tsv"] = "".join(f"x\t{n}\t\t{text}\n" for text, n in rows)
    return files


class Reader:
    """The directory of someone who follows the manual.

    pytester would unload torch after each test, and it can't be loaded twice.
    """

    def __init__(self, path, capfd):
        self.path = path
        self._capfd = capfd

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def pytest(self, *arguments):
        """Runs it with stubs for the models."""
        outcomes = Counter()

        class Counting:
            def pytest_terminal_summary(self, terminalreporter):
                outcomes.update({k: len(v) for k, v in terminalreporter.stats.items() if k})

        before = set(sys.modules)
        # That plugin's five collections of garbage take seconds once torch is loaded.
        plugins = ["-p", "model_stubs", "-p", "no:unraisableexception"]
        exit_code = pytest.main([*plugins, *arguments], plugins=[Counting()])
        for name in set(sys.modules) - before:
            if str(vars(sys.modules[name]).get("__file__")).startswith(str(self.path)):
                del sys.modules[name]
        return Run(exit_code, outcomes, "".join(self._capfd.readouterr()))

    def settings(self, *arguments):
        """What those flags and the directory's config come to. Nothing runs."""
        flags = {}

        class Parsing:
            @pytest.hookimpl(tryfirst=True)
            def pytest_cmdline_main(self, config):
                flags.update(get_flags(config))
                return pytest.ExitCode.OK

        assert pytest.main(list(arguments), plugins=[Parsing()]) == pytest.ExitCode.OK
        return load_settings(flags, working_directory=self.path, root_directory=self.path)


@pytest.fixture
def reader(tmp_path, manual_files, model_cache, monkeypatch, capfd):
    reader = Reader(tmp_path, capfd)
    for name, content in manual_files.items():
        reader.write(name, content).chmod(0o755)
    reader.write(
        "pyproject.toml",
        f"[tool.asrdiff]\ncache = '{model_cache}'\nfollow-ups = 4\nspeechglue-data = 'glue'\n",
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # This also undoes what a run adds to the path.
    monkeypatch.delitem(sys.modules, "conftest", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    for variable in ("GITHUB_STEP_SUMMARY", "PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(variable, raising=False)
    return reader
