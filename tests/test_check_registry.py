"""One declaration gives a check its built-in test, its plan line and a section in every report."""

import inspect

from pytest_asrdiff.config.settings import OPTIONS
from pytest_asrdiff.plugin.fixtures import create_fixtures
from pytest_asrdiff.registry import CHECKS, ROW_TYPES, SECTIONS
from pytest_asrdiff.report.model import Report

# It registers itself before the report model is built, as a line in registry.py would.
LENGTH_CHECK = """
import msgspec

from pytest_asrdiff import registry
from pytest_asrdiff.checks.base import Check, Result
from pytest_asrdiff.checks.sections import Rows, RowType, Section, Table


class Length(msgspec.Struct, frozen=True):
    asr: str
    characters: int


class LengthResult(Result):
    check = "length"


def check_length(asr, utterances):
    row = Length(asr.label, sum(map(len, asr.transcribe_all(utterances))))
    yield LengthResult(verdict="fail", reason="over_limit", message="Too long.", rows=Rows([row]))


def render(rows):
    cells = [(row.asr, str(row.characters)) for row in rows.select(Length)]
    yield Table("Lengths", ("ASR", "output length"), cells)


check_length.__name__ = "test_length"
row_type = RowType("lengths", Length, junit_name=lambda row: (row.asr, "length"))
section = Section("length", "Length", render, [row_type])
registry.CHECKS += (
    Check(test=check_length, plan=lambda *_: [("length", "of all output")], section=section),
)
registry.SECTIONS.append(section)
registry.ROW_TYPES.append(row_type)
"""


def test_a_declared_check_reaches_the_suite_and_every_report(project):
    project.write_file("conftest.py", LENGTH_CHECK)
    project.write_file("data.csv", "id,text,output\n1,open the door,open the door\n")
    flags = ["--asr=x=column:output", "--asr-data=data.csv", "--junitxml=junit.xml"]
    result, report = project.run_with_report(*flags, subprocess=True)

    result.assert_outcomes(passed=1, failed=1)
    assert report["lengths"] == [{"asr": "x", "characters": 13}]
    result.stdout.fnmatch_lines(["  length of all output", "ASR*output length", "x*13"])
    for name in ("summary.md", "index.html"):
        assert "output length" in (project.path / "out" / name).read_text()
    assert '"asrdiff.x.length.characters" value="13"' in (project.path / "junit.xml").read_text()


def test_checks_name_only_options_and_inputs_that_exist():
    fixtures = vars(create_fixtures(None, None))
    for check in CHECKS:
        assert {*check.requesting_options, *check.modifiers, *check.hints} <= OPTIONS.keys()
        inputs = inspect.signature(check.test).parameters.keys() if check.test else set()
        assert all(f"_asrdiff_{name}" in fixtures for name in inputs - {"phrase"})


def test_sections_and_report_keys_are_distinct():
    assert len({section.name for section in SECTIONS}) == len(SECTIONS)
    keys = [row_type.key for row_type in ROW_TYPES]
    assert len(set(keys)) == len(keys)
    assert set(keys) < set(Report.__struct_fields__)
