"""The entry point. This package is the only code that imports pytest.

Every pytest run in the environment loads this module, and may have to compile whatever it
imports. So the rest is loaded only when a flag, the config or a test needs it.
"""

from typing import TYPE_CHECKING

import pytest

from pytest_asrdiff.plugin import hookspecs
from pytest_asrdiff.plugin.fixtures import ASR_INPUTS, create_fixtures, get_inputs
from pytest_asrdiff.plugin.flags import add_flags, get_flags, reject_repeated_flags
from pytest_asrdiff.runtime.context import session_providers

if TYPE_CHECKING:
    from pytest_asrdiff.plugin.recording import Recorder


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_flags(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "asr: needs an ASR; given to tests that take asr or asrs.")
    config.addinivalue_line(
        "markers",
        "speechglue(*tasks, upstream, data, protocol, train, test, steps): the probes that the "
        "`probe` fixture gives.",
    )
    if flags := get_flags(config):
        reject_repeated_flags(config)
    plugin = LazyPlugin(config)
    session_providers.append(lambda: plugin.initialize().session)
    config.add_cleanup(session_providers.pop)  # type: ignore[arg-type]
    files = (path / "pyproject.toml" for path in (config.rootpath, *config.rootpath.parents))
    is_configured = flags or any(f.is_file() and b"asrdiff" in f.read_bytes() for f in files)
    settings = plugin.initialize().settings if is_configured else None
    config.pluginmanager.register(plugin, "asrdiff-lazy")
    fixtures = create_fixtures(lambda: plugin.initialize().session, settings)
    config.pluginmanager.register(fixtures, "asrdiff-fixtures")


class LazyPlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._recorder: Recorder | None = None
        self._item: pytest.Item | None = None

    def initialize(self) -> Recorder:
        if self._recorder is None:
            from pytest_asrdiff.plugin.collection import Collector
            from pytest_asrdiff.plugin.recording import Recorder
            from pytest_asrdiff.plugin.reporting import Reporter

            self._recorder = recorder = Recorder(self._config, lambda: self._item)
            self._reporter = Reporter(self._config, recorder)
            register = self._config.pluginmanager.register
            register(recorder, "asrdiff-recorder")
            register(Collector(self._config, recorder), "asrdiff-collector")
            if not recorder.is_worker:
                register(self._reporter, "asrdiff-reporter")
        return self._recorder

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        is_marked = metafunc.definition.get_closest_marker("speechglue")
        if is_marked or "_asrdiff_probe" in metafunc.fixturenames:
            from pytest_asrdiff.plugin.probing import parametrize_probes

            parametrize_probes(metafunc, self.initialize().settings)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if get_inputs(item) & ASR_INPUTS:
            item.add_marker("asr")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item = item

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_used = self._recorder or hasattr(report, hookspecs.PAYLOAD_ATTRIBUTE)
        if is_used and not self.initialize().is_worker:
            self._reporter.add_test_report(report)
