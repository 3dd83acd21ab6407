"""No renderer's size limit hides a failed verdict behind passed ones."""

import os

import pytest

from pytest_asrdiff.checks.base import Result
from pytest_asrdiff.checks.bias.measurement import Bias
from pytest_asrdiff.checks.sections import BarChart, Rows, RowType, Section, Table
from pytest_asrdiff.checks.speed import SpeedRatio
from pytest_asrdiff.config.redaction import Redactor
from pytest_asrdiff.report import model, sections
from pytest_asrdiff.report.builder import ReportBuilder
from pytest_asrdiff.report.html import render_html
from pytest_asrdiff.report.junit import build_properties
from pytest_asrdiff.report.markdown import render_markdown
from pytest_asrdiff.report.payload import PayloadEncoder, decode_payload
from pytest_asrdiff.report.terminal import render_terminal

RENDERERS = {
    "html": lambda report: render_html(report)["index.html"],
    "markdown": render_markdown,
    "terminal": lambda report: "\n".join(line.text for line in render_terminal(report)),
}


class StubResult(Result):
    check = "stub"


def create_result(rows=(), verdict="pass", message=""):
    return StubResult(verdict=verdict, reason="measured", message=message, rows=Rows(rows))


def create_speed_row(asr, verdict):
    return SpeedRatio(asr, "baseline", 10, 1.0, (0.9, 1.1), 1.2, verdict)


def create_bias_row(asr, verdict):
    summary = (f"{asr} by accent", *["x" * 400] * 9)
    labels = {"set": "recordings", "by": "accent", "metric": "WER", "test": "", "unit": "speaker"}
    return Bias(asr=asr, verdict=verdict, summary=summary, unlabelled=0, groups={}, **labels)


@pytest.fixture
def build_report(make_session):
    def build(**results_by_test):
        session = make_session()
        encode = PayloadEncoder(session).encode_results
        payloads = [decode_payload(encode(test, [r])) for test, r in results_by_test.items()]
        redact = Redactor(session.settings, [], os.environ)
        tests = [model.TestOutcome(test, "passed", "") for test in results_by_test]
        return ReportBuilder(payloads, session.settings, redact, None).build_report(
            tests, command="pytest", notes=[], errors=[], exit_code=0, complete=True
        )

    return build


@pytest.mark.parametrize("renderer", RENDERERS)
@pytest.mark.parametrize("create_row", [create_speed_row, create_bias_row])
def test_passed_rows_are_truncated_before_failed_rows(build_report, renderer, create_row):
    rows = [create_row(f"passing{index}", "pass") for index in range(100)]
    rows += [create_row("undecided", "inconclusive"), create_row("worse", "fail")]
    text = RENDERERS[renderer](build_report(test=create_result(rows)))
    assert text.index("worse") < text.index("undecided") < text.index("passing0")


def test_markdown_keeps_a_later_sections_failure_within_its_size_limit(build_report):
    rows = [create_bias_row(f"passing{index}", "pass") for index in range(100)]
    text = render_markdown(build_report(test=create_result([*rows, create_speed_row("z", "fail")])))
    assert len(text.encode()) < 65_536
    assert "passing99" not in text
    assert "| z | baseline |" in text


def test_page_lists_an_unenforced_failure_before_passed_tests(build_report):
    results = {f"test_{index}": create_result() for index in range(250)}
    report = build_report(**results, test_unenforced=create_result(verdict="fail"))
    assert "test_unenforced" in RENDERERS["html"](report)


def test_junit_keeps_a_failed_verdict_within_its_property_limit():
    passed = create_result(create_speed_row(f"passing{index}", "pass") for index in range(100))
    failed = create_result([create_speed_row("worse", "fail")], "fail")
    properties = dict(build_properties([passed, failed]))
    assert len(properties) == 200
    assert properties["asrdiff.stub.verdict"] == properties["asrdiff.worse.speed.verdict"] == "fail"


@pytest.mark.parametrize("renderer", ["html", "markdown"])
def test_titles_and_headers_are_escaped(build_report, monkeypatch, renderer):
    text = "</summary><blink>@name"
    blocks = [
        BarChart(text, text, [text], {text: [1], "other": [2]}),
        Table(text, ["__bold__", text, "c", "d"], [list("abcd")]),
        Table(text, [text], [["a"]]),
    ]
    section = Section("stub", "Stub", lambda rows: blocks, [RowType("speed_ratios", SpeedRatio)])
    monkeypatch.setattr(sections, "SECTIONS", [section])
    output = RENDERERS[renderer](build_report(test=create_result()))
    assert "&lt;/summary&gt;&lt;blink&gt;@name" in output
    assert "<blink>" not in output.replace(f"`{text}`", "")
    assert "| __bold__" not in output
