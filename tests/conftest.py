"""Fixtures for the whole suite, and its policy on skipped and deselected tests."""

import json
import os
import re
from functools import partial
from importlib.resources import files
from pathlib import Path

import pytest

# pytester unloads the modules that an in-process run imports, and an extension module cannot be
# imported twice, so these are imported first.
import av  # isort: skip
import soxr  # noqa: F401  # isort: skip
import filelock  # noqa: F401  # isort: skip
import hypothesis  # isort: skip
import marisa_trie  # noqa: F401  # isort: skip
import loky  # noqa: F401  # isort: skip
import psutil  # noqa: F401  # isort: skip
import fakes  # isort: skip
import pytest_asrdiff.registry  # isort: skip
import matplotlib.backends.backend_svg  # isort: skip
import pytest_asrdiff.report.directory  # noqa: F401  # isort: skip
from huggingface_hub import constants as hub  # isort: skip
from pytest_asrdiff import score  # isort: skip
from pytest_asrdiff.datasets.hub import clamp_hub_timeout  # isort: skip
from pytest_asrdiff.runtime.session import Session  # isort: skip
from pytest_asrdiff.runtime.context import session_providers  # isort: skip
from pytest_asrdiff.metrics.phonemes import are_homophones  # isort: skip
from pytest_asrdiff.config.settings import load_settings  # isort: skip

# Trigger the lazy imports, for the same reason.
score("打开 $1.50 colour", "打開 one fifty color"), are_homophones(["a"], ["b"])
# Some tests download through transformers directly, which needs a valid timeout too.
clamp_hub_timeout()
# Hypothesis's plugin opts `hypothesis` out of assertion rewriting, but only after pytest has marked
# it for rewriting. A nested in-process run marks it again, and warns that it is already imported
# unless it has pytest's own opt-out marker.
hypothesis.__doc__ = f"{hypothesis.__doc__}\nPYTEST_DONT_REWRITE"

IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_XDIST_WORKER:
    # torch's threads synchronize often, which is slow when other workers occupy the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
SUPPORT_DIRECTORY = Path(fakes.__file__).parent
FAKE_VOICE_FLAGS = ["--tts=fake=py:fakes:voice", "--asr-second-voice=py:fakes:second_voice"]
SPEECH_UTTERANCE_COUNT = 12
DESELECTED_COUNT = pytest.StashKey[int]()


def pytest_addoption(parser):
    # An option, because nested pytest runs would inherit an environment variable.
    parser.addoption(
        "--fail-on-skip", action="store_true", help="report skipped tests and modules as failures"
    )


def pytest_configure(config):
    # Hooks defined in this file would miss a skip raised by a subdirectory's conftest.py.
    if config.getoption("fail_on_skip"):
        config.pluginmanager.register(FailOnSkipPlugin())


class FailOnSkipPlugin:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        report = yield
        # pytest reports an xfail as skipped too.
        if report.skipped and not hasattr(report, "wasxfail"):
            path, line_number, reason = report.longrepr
            report.outcome = "failed"
            report.longrepr = f"--fail-on-skip: {path}:{line_number}: {reason}"
        return report

    pytest_make_collect_report = pytest_runtest_makereport


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Deselect the tests that depend on `shared` if SHARED_DIRECTORY does not exist."""
    if SHARED_DIRECTORY.is_dir():
        return
    selected, deselected = [], []
    for item in items:
        (deselected if "shared" in getattr(item, "fixturenames", ()) else selected).append(item)
    items[:] = selected
    config.hook.pytest_deselected(items=deselected)
    config.stash[DESELECTED_COUNT] = len(deselected)
    if hasattr(config, "workeroutput"):
        config.workeroutput["deselected_count"] = len(deselected)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    # xdist does not forward deselections. Every worker has the same count, unless it crashed.
    if count := getattr(node, "workeroutput", {}).get("deselected_count"):
        node.config.stash[DESELECTED_COUNT] = count


def pytest_terminal_summary(terminalreporter, config):
    if count := config.stash.get(DESELECTED_COUNT, 0):
        terminalreporter.write_line(f"{count} deselected: no public data in {SHARED_DIRECTORY}")


@pytest.fixture(scope="session")
def shared():
    """The directory of public data, for additional checks that are deselected without it."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip(
            f"{SHARED_DIRECTORY} does not exist. Declare `shared` as a parameter so that the test "
            "is deselected: request.getfixturevalue() is not visible at collection."
        )
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def transcripts_path():
    """A manifest without audio that has two real ASRs' hypotheses. See fixtures/README.md."""
    return Path(__file__).with_name("fixtures") / "transcripts.csv"


@pytest.fixture(scope="session")
def model_cache(tmp_path_factory):
    """The cache directory for real models, so that no worker repeats another's inference."""
    base_directory = tmp_path_factory.getbasetemp()
    return (base_directory.parent if IS_XDIST_WORKER else base_directory) / "model-cache"


@pytest.fixture(scope="session")
def speech_directory(tmp_path_factory, model_cache):
    """A LibriSpeech tree of long sentences in the default Piper voice, for `models` tests."""
    corpus = files("pytest_asrdiff.datasets").joinpath("corpus.txt").read_text("utf-8")
    # LibriSpeech's references have no digits or punctuation.
    sentences = re.findall(r"^[A-Za-z ,]+\.$", corpus, re.MULTILINE)
    sentences = sorted(sentences, key=len)[-SPEECH_UTTERANCE_COUNT:]
    directory = tmp_path_factory.mktemp("speech")
    tts = create_session(directory, cache=str(model_cache)).load_tts("piper", None)
    chapter_directory = directory / "test-clean" / "1" / "1"
    chapter_directory.mkdir(parents=True)
    with (chapter_directory / "1-1.trans.txt").open("w") as references:
        for index, utterance in enumerate(tts.speak_all(sentences)):
            utterance_id = f"1-1-{index:04}"
            write_flac(chapter_directory / f"{utterance_id}.flac", utterance.audio.samples())
            print(utterance_id, re.sub("[,.]", "", utterance.text).upper(), file=references)
    return directory


def write_flac(path, samples):
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = 16_000
    with av.open(path, "w") as container:
        stream = container.add_stream("flac", rate=frame.sample_rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])


def create_session(directory, **flags):
    return Session(load_settings(flags, working_directory=directory, root_directory=directory))


@pytest.fixture(autouse=True)
def isolated_session(tmp_path_factory):
    """Keep the tests' results out of the outer run's report and the user's cache."""
    base_directory = tmp_path_factory.getbasetemp()
    session = Session(
        load_settings({"cache": "off"}, working_directory=Path.cwd(), root_directory=base_directory)
    )
    session_providers.append(lambda: session)
    yield
    session_providers.pop()


@pytest.fixture
def make_session(tmp_path):
    """A factory that takes flags as keywords and returns a Session that caches in `tmp_path`."""
    return partial(create_session, tmp_path, cache=str(tmp_path / "cache"))


class Project:
    """A user's project directory, with a separate cache."""

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path

    def write_file(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def run(self, *args, subprocess=False, fake_voices=True, relations=False):
        """Run pytest. `relations` is off by default, because perturbations corrupt fake audio."""
        args = [*(FAKE_VOICE_FLAGS if fake_voices else []), *args]
        if not relations:
            args += [f"--deselect=asrdiff::test_{name}" for name in ("metamorphic", "robustness")]
        run_pytest = self.pytester.runpytest_subprocess if subprocess else self.pytester.runpytest
        return run_pytest(*args)

    def run_with_report(self, *args, **options):
        """Run pytest, and return its result and the parsed report.json."""
        result = self.run(*args, "--asr-report=out", **options)
        return result, json.loads((self.path / "out" / "report.json").read_text())

    def get_usage_error(self, *args, **options):
        """Run pytest, assert that it exits with a usage error, and return the one-line message."""
        result = self.run(*args, **options)
        assert result.ret == pytest.ExitCode.USAGE_ERROR, result.stdout.str()
        assert "Traceback" not in result.stdout.str()
        (message,) = [line for line in result.errlines if line]
        return message


@pytest.fixture
def project(pytester, monkeypatch):
    # pytester changes HOME, which would cause the models to be downloaded again.
    monkeypatch.setenv("HF_HOME", hub.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pytester.path / ".cache"))
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT_DIRECTORY), prepend=os.pathsep)
    monkeypatch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    return Project(pytester)
