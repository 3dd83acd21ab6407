"""Before tests run: adding the built-in suite, and showing the plan."""

from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pytest

from pytest_asrdiff.errors import AsrdiffError, escape_ci_commands
from pytest_asrdiff.formatting import escape_controls, format_count
from pytest_asrdiff.plugin.fixtures import ASR_INPUTS, get_inputs
from pytest_asrdiff.plugin.recording import Recorder
from pytest_asrdiff.plugin.suite import (
    Suite,
    create_test,
    get_checks,
    get_enabled_checks,
    get_test_inputs,
)

if TYPE_CHECKING:
    from pytest_asrdiff.runtime.session import Session


class Collector:
    def __init__(self, config: pytest.Config, recorder: Recorder) -> None:
        self._config, self._recorder, self._settings = config, recorder, recorder.settings

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        """Validate the specs and options, without loading a model."""
        settings = self._settings
        if self._recorder.is_worker or not (settings.asr or settings.tts or settings.from_flags):
            return
        with _raise_usage_errors():
            session = self._recorder.session
            if settings.asr or settings.tts:
                session.asrs, session.voices  # noqa: B018
            if "corpus" in settings.from_flags:
                session.corpus  # noqa: B018
            get_enabled_checks(session)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self) -> None:
        """The controller collects nothing, so it plans for the whole built-in suite."""
        if not self._settings.asr:
            return
        checks = get_enabled_checks(self._recorder.session)
        inputs = {name for check in checks for name in get_test_inputs(check)}
        try:
            self._show_plan(inputs | ({"recordings"} if self._settings.data else {"tts", "corpus"}))
        except pytest.UsageError:
            # No test may need the config's ASRs, and any that does will raise this itself.
            if "asr" in self._settings.from_flags:
                raise

    def pytest_ignore_collect(self) -> bool | None:
        return True if self._settings.suite == "only" else None

    # Outermost, so that -k, -m and --lf see the built-in tests.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        settings = self._settings
        inputs = {name for item in items for name in get_inputs(item)}
        inputs |= {"default_probe" for item in items if _takes_default_probe(item)}
        # Checks requested in the config apply to whole runs, and those from flags to any run.
        is_whole_run = settings.asr and not any("::" in argument for argument in self._config.args)
        options = settings.explicit if is_whole_run else settings.from_flags
        adds_all = settings.suite != "auto" or (is_whole_run and not inputs)
        if settings.suite != "never" and (adds_all or options):
            if settings.suite == "only" and items:
                self._config.hook.pytest_deselected(items=items[:])
                items.clear()
            tests = [
                create_test(check, self._recorder.session)
                for check in get_enabled_checks(self._recorder.session)
                if adds_all
                or (check.requesting_options & options and not check.is_superseded(inputs, options))
            ]
            if tests:
                items += Suite.collect_into(session, {test.__name__: test for test in tests})
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        inputs = {name for item in session.items for name in get_inputs(item)}
        will_run = not (self._config.option.collectonly or session.testsfailed)
        is_selected = self._settings.asr or self._settings.speechglue
        if inputs and will_run and is_selected and not self._recorder.is_worker:
            self._show_plan(inputs)

    def _show_plan(self, inputs: Collection[str]) -> None:
        with _raise_usage_errors():
            rows = list(_build_plan(self._recorder.session, inputs))
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line("asrdiff plan:")
            for label, text in rows:
                terminal.write_line(escape_ci_commands(f"  {label:<7}{escape_controls(text)}"))


@contextmanager
def _raise_usage_errors() -> Iterator[None]:
    try:
        yield
    except AsrdiffError as error:
        raise pytest.UsageError(str(error)) from None


def _takes_default_probe(item: pytest.Item) -> bool:
    """Whether it runs on the tasks of --speechglue."""
    marker = item.get_closest_marker("speechglue")
    return "probe" in get_inputs(item) and not (marker and marker.args)


def _build_plan(session: Session, inputs: Collection[str]) -> Iterator[tuple[str, str]]:
    """Describe `inputs`. Resolving them here raises usage errors before any test runs."""
    from pytest_asrdiff.runtime.handle import format_summary

    settings = session.settings
    session.get_scorer(None)
    uses_data = "recordings" in inputs and settings.data is not None
    if "corpus" in inputs:
        count, source = len(session.corpus), settings.corpus or "the built-in corpus"
        yield (
            "speech",
            f"{format_count(count * len(settings.voices), 'utterance')}, from "
            f"{format_count(count, 'sentence')} of {source}",
        )
    if uses_data:
        data = session.recordings
        yield (
            "data",
            f"{len(data):,} of {format_count(data.total_count, 'utterance')} in {data.name}",
        )
        if languages := sorted({utterance.language for utterance in data if utterance.language}):
            yield "data", f"in the languages that its rows give: {', '.join(languages)}"
    for asr in session.asrs.values() if ASR_INPUTS.intersection(inputs) else ():
        yield "ASR", format_summary(asr)
        if uses_data and not asr.needs_audio:
            asr.get_transcripts(session.recordings)  # Raises if a transcript is missing.
    if "tts" in inputs or "voices" in inputs:
        yield from (("voice", format_summary(voice)) for voice in session.voices.values())
    for check in get_checks():
        yield from check.plan(session, inputs)
    if session.workers:
        yield "work", session.workers.title
    yield "cache", str(session.cache_directory or "off")
    if settings.config_file:
        yield "config", str(settings.config_file)
