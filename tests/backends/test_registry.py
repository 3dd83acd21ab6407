import os
import sys

import fakes
import numpy as np
import pytest

from pytest_asrdiff.errors import BackendError, SettingError

SAMPLES = fakes.voice("hello")
PLUGIN_SOURCE = """
import fakes
from pytest_asrdiff.backends.base import ASRBackend, Description, Options, TTSBackend, read_options

class AcmeOptions(Options, frozen=True):
    end_mark: str = ""

class AcmeASR(ASRBackend):
    def __init__(self, spec, settings):
        self.target, self.options = spec.target, read_options(spec, AcmeOptions)

    def describe(self):
        return Description(f"Acme {self.target}", identity=None)

    def transcribe(self, samples, language):
        return f"{fakes.perfect(samples)} {self.target} {language}{self.options.end_mark}"

class AcmeTTS(TTSBackend):
    def __init__(self, spec, settings):
        pass

    def describe(self):
        return Description("Acme", identity=None)

    def speak(self, text):
        return fakes.voice(text)
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Write a distribution with one entry point into a directory on `sys.path`."""

    def write_distribution(role, entry_point, name="acme"):
        directory = tmp_path / f"site-{name}"
        dist_info = directory / f"{name}-1.0.dist-info"
        dist_info.mkdir(parents=True)
        (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (dist_info / "entry_points.txt").write_text(f"[pytest_asrdiff.{role}]\n{entry_point}\n")
        (directory / "acme_plugin.py").write_text(PLUGIN_SOURCE)
        (directory / "acme_exiting.py").write_text("raise SystemExit(0)")
        monkeypatch.syspath_prepend(directory)

    yield write_distribution
    sys.modules.pop("acme_plugin", None)


def test_asr_plugin_receives_its_target_and_options(install_plugin, load_backend):
    install_plugin("asr", "acme = acme_plugin:AcmeASR")
    assert load_backend("asr", "acme:large", end_mark="!")(SAMPLES) == "hello large en!"
    with pytest.raises(SettingError, match="'beams'"):
        load_backend("asr", "acme:large", beams=2)


def test_tts_plugin_is_registered_for_its_role_only(install_plugin, load_backend):
    install_plugin("tts", "acme = acme_plugin:AcmeTTS")
    assert np.array_equal(load_backend("tts", "acme")("hello").audio.samples(), SAMPLES)
    with pytest.raises(SettingError, match="no such ASR"):
        load_backend("asr", "acme")


def test_unknown_kind_lists_plugins_without_importing_them(install_plugin, load_backend):
    install_plugin("asr", "acme = acme_plugin:AcmeASR")
    with pytest.raises(SettingError, match=r"'acme'\?.*column:NAME, acme"):
        load_backend("asr", "acmee:large")
    assert "acme_plugin" not in sys.modules


def test_built_in_kind_reads_no_entry_points(load_backend, monkeypatch):
    monkeypatch.setattr("pytest_asrdiff.backends.registry.entry_points", pytest.fail)
    assert load_backend("asr", "py:fakes:perfect")(SAMPLES) == "hello"


@pytest.mark.parametrize(
    ("class_path", "message"),
    [
        ("acme_missing:AcmeASR", "acme_missing"),
        ("acme_exiting:AcmeASR", "SystemExit"),
        ("acme_plugin:Missing", "Missing"),
        ("acme_plugin:AcmeTTS", "acme_plugin:AcmeTTS.*ASRBackend"),
    ],
)
def test_broken_plugin_is_an_error(install_plugin, load_backend, class_path, message):
    install_plugin("asr", f"acme = {class_path}")
    with pytest.raises(BackendError, match=message):
        load_backend("asr", "acme")


def test_kind_registered_twice_is_an_error(install_plugin, load_backend):
    install_plugin("asr", "acme = acme_plugin:AcmeASR")
    install_plugin("asr", "acme = other_plugin:OtherASR", name="other")
    with pytest.raises(SettingError, match="acme_plugin:AcmeASR, other_plugin:OtherASR"):
        load_backend("asr", "acme")


def test_plugin_that_ends_the_process_is_an_error(install_plugin, load_backend, monkeypatch):
    install_plugin("asr", "acme = acme_plugin:AcmeASR")
    asr = load_backend("asr", "acme")
    monkeypatch.setattr("acme_plugin.AcmeASR.transcribe", lambda *_: os._exit(0))
    with pytest.raises(BackendError, match="SystemExit"):
        asr(SAMPLES)
