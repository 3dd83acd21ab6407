"""The `speechglue` marker and the `probe` fixture."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import cast

import pytest

from pytest_asrdiff.checks.base import record_result
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import AsrdiffError, escape_ci_commands
from pytest_asrdiff.plugin.suite import is_built_in
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.speechglue.probe import Probe, ProbeOptions, build_requests, check_probe

__tracebackhide__ = True


def parametrize_probes(metafunc: pytest.Metafunc, settings: Settings) -> None:
    """Add a case per task and upstream, and per ASR and voice if the upstream depends on them."""
    if "_asrdiff_probe" not in metafunc.fixturenames:
        pytest.fail(
            f"{metafunc.definition.nodeid} has the speechglue marker, and would run no probe. "
            "Add the `probe` fixture to its parameters.",
            pytrace=False,
        )
    marked_nodes = list(metafunc.definition.iter_markers_with_node("speechglue"))
    # A test's markers override those of its class or module.
    markers = [marker for node, marker in marked_nodes if node is marked_nodes[0][0]]
    params = []
    try:
        requests = [
            request
            for marker in markers or [pytest.mark.speechglue.mark]
            for request in build_requests(settings, marker.args, cast(ProbeOptions, marker.kwargs))
        ]
    except AsrdiffError as error:
        # The fixture raises it, so that one invalid marker doesn't abort collection.
        requests, params = [], [pytest.param(error, id=pytest.HIDDEN_PARAM)]

    def get_labels(specs: Sequence[Spec], is_needed: bool, fixture_name: str) -> list[str | None]:
        """A test that also takes `fixture_name` is already parametrized over `specs`."""
        if specs and is_needed and fixture_name not in metafunc.fixturenames:
            return [spec.label for spec in specs]
        return [None]

    for request in requests:
        for labels in product(
            get_labels(settings.asr, request.needs_asr, "_asrdiff_asr"),
            get_labels(settings.tts, request.needs_tts, "_asrdiff_tts"),
        ):
            test_id = escape_ci_commands("-".join(filter(None, [request.name, *labels])))
            marks = [pytest.mark.asr] if request.needs_asr else []
            params.append(pytest.param((request, *labels), id=test_id, marks=marks))
    metafunc.parametrize("_asrdiff_probe", params, indirect=True)


def run_probe(fixture: pytest.FixtureRequest, session: Session) -> Probe:
    if isinstance(fixture.param, AsrdiffError):
        raise fixture.param
    request, asr_label, tts_label = fixture.param
    asr, tts = (
        fixture.getfixturevalue(name) if name in fixture.fixturenames else None
        for name in ("_asrdiff_asr", "_asrdiff_tts")
    )
    if asr is None:
        asr = session.asrs[asr_label] if asr_label else next(iter(session.asrs.values()), None)
    probe = check_probe(session, request, asr, session.voices[tts_label] if tts_label else tts)
    if is_built_in(fixture.node) and not session.settings.speechglue_above_chance:
        probe = replace(probe, limit="none")
    return record_result(probe)
